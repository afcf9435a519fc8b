"""Steps that may have to wait: for a time, for a signal or for children."""
