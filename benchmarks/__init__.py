"""Benchmarks. `make bench` runs them; docs/reference/benchmarks.md has method and figures."""
