"""Bounded pools that run handlers: coroutines, threads and child processes."""
