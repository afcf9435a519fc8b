"""What outside agents have reported."""
