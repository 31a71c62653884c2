"""Experiments on public data. Run one with `python -m benchmarks.NAME DATA_FOLDER`; docs/benchmarks.md has the results."""
