"""Experiments on public data, through the package's public interface. Run them with `python -m benchmarks.NAME`."""
