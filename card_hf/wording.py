"""Pieces of the sentences that summaries and reports print."""

from collections.abc import Sequence


def listed(items: Sequence[str]) -> str:
    """As in "a, b and c"."""
    return " and ".join(filter(None, (", ".join(items[:-1]), items[-1])))
