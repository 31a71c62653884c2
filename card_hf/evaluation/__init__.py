"""Held-out accuracy and dependence, and the summary of a run."""
