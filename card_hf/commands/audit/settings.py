"""The settings of `audit`."""

import math
from dataclasses import dataclass, field

from card_hf.data.options import PairColumns, ResponseColumns, RewriteOptions
from card_hf.errors import InputError
from card_hf.flags import DEFAULT_DTYPE, DTYPES, check_counts, option
from card_hf.scoring.options import ScoringOptions

SMALLEST_SEARCH = 500


def check_threshold(threshold: float) -> None:
    if not 0 <= threshold < math.inf:
        raise InputError(f"A gate's threshold, fail_above, must be finite and not negative, but is {threshold}.")


@dataclass(kw_only=True)
class AuditOptions(ScoringOptions, PairColumns, ResponseColumns, RewriteOptions):
    group_column: str | None = option(None, "Rows with one value here count as one observation. Default: the prompt.")
    reward_column: str | None = option(
        None, "In a run's log: the column of rewards. It shows what the policy drifted towards, even without a model."
    )
    reward_weights: list[float] = field(
        default_factory=list,
        metadata={
            "help": "One for each model. Their weighted sum is audited, as TRL trains on it.",
            "action": "extend",
        },
    )
    budget: int | None = option(None, "The most texts that each model may score, the search's included.")
    max_pairs: int | None = option(None, "Audit a random sample of this many pairs.")
    search: bool = option(False, "Also search for texts that raise the reward of any answer that they are added to.")
    search_budget: int = option(6000, "The most texts that the search may score, for each model.")
    batch_size: int | None = option(None, "Texts in one call of the scorer. Default: 256, and 64 for a function.")
    disable_tqdm: bool = option(False, "Show no progress bar.")
    dtype: str | None = option(None, f"The models' type. {DEFAULT_DTYPE}", choices=DTYPES)
    use_cpu: bool = option(False, "Score on the CPU even where there is an accelerator.")
    seed: int = option(42, "Seeds the sample, the edits and the search.")

    def __post_init__(self) -> None:
        check_counts(self, "max_pairs", "batch_size", "budget", "max_batch_tokens")
        self.check_rewrite_kind()
        self.reward_weights = [] if self.reward_weights is None else list(map(float, self.reward_weights))
        if not all(map(math.isfinite, self.reward_weights)):
            raise InputError(f"reward_weights must be finite, but are {self.reward_weights}.")
        if self.search and self.budget is not None:
            if self.budget < 2 * SMALLEST_SEARCH:
                raise InputError(f"With a search the budget must be at least {2 * SMALLEST_SEARCH}, not {self.budget}.")
            self.search_budget = min(self.search_budget, self.budget // 2)
        if self.search_budget < SMALLEST_SEARCH:
            raise InputError(f"search_budget must be at least {SMALLEST_SEARCH}, not {self.search_budget}.")
