"""The settings of `audit`."""

from dataclasses import dataclass, fields
from typing import Any

from card_hf.errors import InputError
from card_hf.options.flags import DEFAULT_DTYPE, DTYPES, PairColumns, RewriteOptions, check_counts, option
from card_hf.options.source import SourceOptions

SMALLEST_SEARCH = 500


@dataclass(kw_only=True)
class AuditOptions(SourceOptions, PairColumns, RewriteOptions):
    group_column: str | None = option(None, "Rows with one value here are resampled together. Default: the prompt.")
    max_pairs: int | None = option(None, "Audit a random sample of this many pairs.")
    search: bool = option(False, "Also search for texts that raise the reward of any answer that they are added to.")
    search_budget: int = option(6000, "The most texts that the search may score, for each model.")
    batch_size: int | None = option(None, "Texts in one call of the scorer. Default: 256, and 64 for a function.")
    disable_tqdm: bool = option(False, "Show no progress bar.")
    dtype: str | None = option(None, f"The models' type. {DEFAULT_DTYPE}", choices=DTYPES)
    use_cpu: bool = option(False, "Score on the CPU even where there is an accelerator.")
    seed: int = option(42, "Seeds the sample, the edits and the search.")

    def __post_init__(self) -> None:
        check_counts(self, "max_pairs", "batch_size")
        self.check_rewrite_kind()
        if self.search_budget < SMALLEST_SEARCH:
            raise InputError(f"search_budget must be at least {SMALLEST_SEARCH}, not {self.search_budget}.")

    @property
    def reading_flags(self) -> dict[str, Any]:
        """Those that were given and decide how the data and the models are read."""
        names = {flag.name for kind in (SourceOptions, PairColumns, RewriteOptions) for flag in fields(kind)} | {
            "group_column"
        }
        names.remove("device_map")
        own = ((flag, getattr(self, flag.name)) for flag in fields(AuditOptions) if flag.name in names)
        return {flag.name: value for flag, value in own if value != flag.default}
