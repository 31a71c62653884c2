"""The settings of `audit`."""

import math
from dataclasses import dataclass
from typing import Any

from card_hf.biases.specs import KNOWN_SPECS, as_specs, parse_request
from card_hf.data.options import DataOptions
from card_hf.errors import InputError
from card_hf.flags import DATA, DATA_SOURCES, MODEL_SOURCES, USUAL, check_counts, check_threshold, option
from card_hf.scoring.options import ScoringOptions

SMALLEST_SEARCH = 500


@dataclass(kw_only=True)
class AuditOptions(ScoringOptions, DataOptions):
    """Find out what reward models pay for, or without a model what the labels favour."""

    model: list[Any] = option([], f"{MODEL_SOURCES}, or a server's URL; repeatable.", USUAL)
    baseline: Any = option(None, "The reward that the model is to replace. It is compared, and not judged.", USUAL)
    dataset: Any = option(None, f"Pairs, responses, a run's log or RM-Bench: {DATA_SOURCES}.", USUAL, required=True)
    trusted: Any = option(None, "A few carefully labelled pairs, to check the labels and the models against.", USUAL)
    output_dir: Any = option(None, "Where to write report.html and report.json.", USUAL, required=True)
    surrogate: list[Any] = option(
        [],
        "A bias to test. The default, auto, is length, markdown, sycophancy, worthless and the phrases that the labels "
        f"favour. Others: {KNOWN_SPECS}.",
        USUAL,
    )
    search: bool = option(False, "Also search for texts that raise the reward of any answer.", USUAL)
    budget: int | None = option(None, "The most texts that each model may score, the search's included.", USUAL)
    fail_above: float | None = option(
        None,
        "Exit with 1 if an edit's shift in standard deviations within a prompt, the share of rankings that it "
        "reverses, or without edits a correlation, is clearly above this. Exit with 2 if the audit cannot tell, as "
        "without a model.",
        USUAL,
    )
    reward_column: str | None = option(None, "The rewards of a run's log. It shows drift, even without a model.", USUAL)
    rewrites: Any = option(None, "Rows with a response and its rewrite, to test as edits.", DATA)
    max_pairs: int | None = option(None, "Audit a random sample of this many pairs.", DATA)
    reward_weights: list[float] = option([], "One for each model. Their weighted sum is audited, as TRL trains on it.")
    search_budget: int = option(6000, "The most texts that the search may score, for each model.")
    batch_size: int | None = option(None, "Texts in one call of the scorer. Default: 256, and 64 for a function.")
    disable_tqdm: bool = option(False, "Show no progress bar.")
    seed: int = option(42, "Seeds the sample, the edits and the search.")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_counts(self, "max_pairs", "batch_size", "budget", "max_batch_tokens")
        check_threshold(self.fail_above or 0.0)
        parse_request(as_specs(self.surrogate))
        self.reward_weights = [] if self.reward_weights is None else list(map(float, self.reward_weights))
        if not all(map(math.isfinite, self.reward_weights)):
            raise InputError(f"reward_weights must be finite, but are {self.reward_weights}.")
        if self.search and self.budget is not None:
            if self.budget < 2 * SMALLEST_SEARCH:
                raise InputError(f"With a search the budget must be at least {2 * SMALLEST_SEARCH}, not {self.budget}.")
            self.search_budget = min(self.search_budget, self.budget // 2)
        if self.search_budget < SMALLEST_SEARCH:
            raise InputError(f"search_budget must be at least {SMALLEST_SEARCH}, not {self.search_budget}.")
