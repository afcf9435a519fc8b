"""Batches, schedules and streams."""
