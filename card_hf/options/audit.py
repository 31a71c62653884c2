"""The settings of `audit`."""

from dataclasses import dataclass

from card_hf.errors import InputError
from card_hf.options.flags import DTYPES, PairColumns, option
from card_hf.options.source import SourceOptions


@dataclass(kw_only=True)
class AuditOptions(SourceOptions, PairColumns):
    group_column: str | None = option(None, "Rows with one value here are resampled together. Default: the prompt.")
    max_pairs: int | None = option(None, "Audit a random sample of this many pairs.")
    dtype: str = option("float32", "The models' type.", choices=DTYPES)
    use_cpu: bool = option(False, "Score on the CPU even where there is an accelerator.")
    seed: int = option(42, "Seeds the sample and the edits.")

    def __post_init__(self) -> None:
        if self.max_pairs is not None and self.max_pairs < 1:
            raise InputError(f"max_pairs must be positive, not {self.max_pairs}.")
