"""To be deleted: import from `findings`."""

from card_hf.evaluation.findings import *  # noqa: F403
