"""Experiments on public data. docs/benchmarks.md has their commands and results."""
