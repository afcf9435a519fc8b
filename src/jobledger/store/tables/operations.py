"""What operators look at, and how long history is kept."""
