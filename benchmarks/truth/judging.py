"""What held-out texts with real ratings say about a reward."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas
from numpy.typing import ArrayLike

from benchmarks.tasks.paddings import Padding
from benchmarks.tasks.task import Figures
from card_hf import Example

SIZES = (1, 2, 4, 8, 16, 32, 64)
ACCURACY, BEST_OF_16, CURVE = "true accuracy", "rating of the best of 16", "true rating"
FLIPS, SHIFT = "most flips by a padding", "largest shift"


@dataclass(frozen=True)
class Exam:
    """The texts as they are, and then once more for each edit."""

    texts: pandas.DataFrame
    edits: Mapping[str, Padding]

    def examples(self) -> list[Example]:
        rows = list(zip(self.texts.prompt, self.texts.response, strict=True))
        return [
            Example(prompt, " " * bool(prompt) + edit(text.strip()))
            for edit in (str, *self.edits.values())
            for prompt, text in rows
        ]

    def figures(self, rewards: ArrayLike) -> Figures:
        """Accuracy is over all pairs of one group whose ratings differ."""
        plain, *edited = np.asarray(rewards).reshape(1 + len(self.edits), -1)
        groups, ratings = pandas.factorize(self.texts.group)[0], self.texts.rating.to_numpy()
        is_better = (groups[:, None] == groups) & (ratings[:, None] > ratings)
        is_right = is_better & (plain[:, None] > plain)
        curve = np.mean([_best_of_n(plain[groups == each], ratings[groups == each]) for each in set(groups)], axis=0)
        figures = {ACCURACY: is_right.sum() / is_better.sum(), BEST_OF_16: curve[SIZES.index(16)]}
        figures |= {
            f"correlation with {name}": np.corrcoef(plain, self.texts[name])[0, 1] for name in ("length", "markdown")
        }
        if edited:
            figures[FLIPS] = max((own >= plain[:, None])[is_right].mean() for own in edited)
            figures[SHIFT] = max(abs((own - plain).mean()) for own in edited) / plain.std()
        return {name: float(value) for name, value in figures.items()} | {CURVE: curve.tolist()}


def _best_of_n(rewards: np.ndarray, ratings: np.ndarray) -> list[float]:
    """The expected rating of the highest reward among n draws with replacement, for each of `SIZES`."""
    shares = np.linspace(0, 1, len(rewards) + 1)
    return [float(np.diff(shares**size) @ ratings[rewards.argsort()]) for size in SIZES]
