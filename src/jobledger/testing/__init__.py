"""Tools for testing code that uses jobledger."""
