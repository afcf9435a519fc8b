"""Suspended jobs, and the reviews that resume them. Features add their own kinds of wait."""
