"""Rewards trained on the votes of a biased panel, and judged against the real ratings of the texts."""
