"""The settings of `score`."""

from dataclasses import dataclass

from card_hf.data.options import ResponseColumns
from card_hf.flags import DATA_SOURCES, DEFAULT_DTYPE, DTYPES, HARDWARE, MODEL_SOURCES, USUAL, option
from card_hf.scoring.options import ScoringOptions


@dataclass(kw_only=True)
class ScoreOptions(ScoringOptions, ResponseColumns):
    """Print one JSON line with a reward for each row, in order."""

    model: str = option(None, f"{MODEL_SOURCES}, or a server's URL.", USUAL, required=True)
    input: str = option(None, f"Rows with a response and an optional prompt: {DATA_SOURCES}.", USUAL, required=True)
    dtype: str | None = option(None, f"The backbone's type. {DEFAULT_DTYPE}", HARDWARE, choices=("auto", *DTYPES))
    use_cpu: bool = option(False, "Score on the CPU even where there is an accelerator.", HARDWARE)
