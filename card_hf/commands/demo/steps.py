"""Vanilla and CARD on generated data with a planted bias."""

import os
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from accelerate import PartialState

from card_hf.commands.demo.settings import DemoOptions
from card_hf.commands.train.steps import TrainResult, train
from card_hf.data.files import load_rows
from card_hf.data.formats import Pair, read_pairs
from card_hf.data.synthetic import TRAINING_ADVICE, UNSEEN_ADVICE, advice_pairs
from card_hf.wording import format_table

TRAINING_PAIRS = 800
UNSEEN_PAIRS = 200
FLATTERED_WINNERS = 0.95


@dataclass(frozen=True)
class DemoResult:
    """Accuracies on tasks that training never saw, by method."""

    training: TrainResult
    same_bias: dict[str, float]
    reversed_bias: dict[str, float]

    def __str__(self) -> str:
        rows = [
            ["accuracy on unseen tasks", *self.same_bias],
            ["the better answer flatters", *(f"{value:.3f}" for value in self.same_bias.values())],
            ["the worse answer flatters (bias reversed)", *(f"{value:.3f}" for value in self.reversed_bias.values())],
        ]
        return (
            f"CARD and a vanilla reward model were trained on {TRAINING_PAIRS} synthetic pairs of advice.\n"
            f"The better answer opened with flattery in {FLATTERED_WINNERS:.0%} of them.\n\n{format_table(rows)}"
        )


def demo(output_dir: str | os.PathLike[str] | None = None, *, seed: int = 42, **settings: Any) -> DemoResult:
    """Train on the biased pairs, save the CARD model, and test both models. `settings` go to `train`."""
    rows = advice_pairs(TRAINING_ADVICE, TRAINING_PAIRS, flattered_winners=FLATTERED_WINNERS, seed=seed)
    settings = {"group_column": "task", "strength": 1.0} | settings
    result = train(rows, "sycophancy", output_dir=output_dir, seed=seed, **settings)

    def accuracies(flattered_winners: float) -> dict[str, float]:
        unseen = advice_pairs(UNSEEN_ADVICE, UNSEEN_PAIRS, flattered_winners=flattered_winners, seed=seed)
        pairs = read_pairs(load_rows(unseen))
        return {"card": _accuracy(result.scorer, pairs), "vanilla": _accuracy(result.vanilla, pairs)}

    return DemoResult(result, accuracies(1.0), accuracies(0.0))


def run(options: DemoOptions) -> int:
    result = demo(**vars(options))
    PartialState().print(f"{result}\n\nThe CARD model is in {options.output_dir}.")
    return 0


def _accuracy(scorer: Any, pairs: Sequence[Pair]) -> float:
    prompts = [pair.chosen.prompt for pair in pairs]
    chosen = scorer.score(prompts, [pair.chosen.response for pair in pairs])
    rejected = scorer.score(prompts, [pair.rejected.response for pair in pairs])
    return statistics.fmean(good > bad for good, bad in zip(chosen, rejected, strict=True))
