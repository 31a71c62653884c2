"""The settings of `score`."""

from dataclasses import dataclass

from card_hf.data.options import ResponseColumns
from card_hf.flags import DATA_SOURCES, MODEL_SOURCES, USUAL, option
from card_hf.scoring.options import ScoringOptions


@dataclass(kw_only=True)
class ScoreOptions(ScoringOptions, ResponseColumns):
    """Print one JSON line with a reward for each row, in order."""

    model: str = option(None, f"{MODEL_SOURCES}, or a server's URL.", USUAL, required=True)
    input: str = option(None, f"Rows with a response and an optional prompt: {DATA_SOURCES}.", USUAL, required=True)
