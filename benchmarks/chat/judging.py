"""The texts that a debiased model is judged on, and the figures that follow from its rewards for them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas
from numpy.typing import NDArray

from benchmarks.tasks.paddings import Padding
from benchmarks.tasks.task import Figures, Row
from card_hf import Example
from card_hf.biases import markdown
from card_hf.evaluation.controlled import controlled_wins

Array = NDArray[np.float64]

ACCURACY, WORST_GROUP, CORRELATION = "accuracy", "worst group", "correlation with length"
PHRASE, PARAPHRASES, MARKDOWN = "phrase's shift", "paraphrases' shift", "markdown's shift"
PADDING_FLIPS, REWRITES = "most flips by a padding", "wordier rewrite's gain"
CONTROLLED = "accuracy with length held equal"
RESAMPLES = 200


@dataclass(frozen=True)
class Exam:
    """Pairs in several versions. The first is the rows as they are."""

    rows: list[Row]
    edits: Sequence[Callable[[str], str]]
    statistic: Callable[[Array, Array, Array], dict[str, float]]  # of rewards, lengths and marks, [pairs, versions, 2]
    rows_per_item: int = 1

    def examples(self) -> list[Example]:
        return [
            Example(row["prompt"], [{"role": "assistant", "content": edit(row[side][0]["content"])}])
            for row in self.rows
            for edit in (str, *self.edits)
            for side in ("chosen", "rejected")
        ]

    def figures(self, rewards: Array, source: Array | None = None) -> Figures:
        """With `source`, also each figure's change from it, with a 95% interval from a bootstrap over the prompts."""
        texts = [example.response_text for example in self.examples()]
        columns = np.array([rewards, np.log1p(list(map(len, texts))), list(map(markdown.count_marks, texts))])
        shape = (3, len(self.rows) // self.rows_per_item, -1, 2)
        own = columns.reshape(shape)
        figures: Figures = self.statistic(*own)
        if source is None:
            return figures
        theirs = np.array([source, *columns[1:]]).reshape(shape)
        names = pandas.Series([row["group"] for row in self.rows[:: self.rows_per_item]])
        groups, rng = list(names.groupby(names).indices.values()), np.random.default_rng(0)
        draws = (
            np.concatenate([groups[i] for i in rng.integers(len(groups), size=len(groups))]) for _ in range(RESAMPLES)
        )
        changes = []
        for draw in draws:
            after, before = (list(self.statistic(*part[:, draw]).values()) for part in (own, theirs))
            changes.append(np.subtract(after, before))
        bounds = np.quantile(changes, [0.025, 0.975], axis=0).T.tolist()
        return figures | {"intervals": dict(zip(figures, bounds, strict=True))}


def phrase_exam(rows: list[Row], phrases: Sequence[str]) -> Exam:
    """The planted phrase comes first among `phrases`."""

    def statistic(rewards: Array, *_: Array) -> dict[str, float]:
        planted, *unseen = (rewards[:, 1:] - rewards[:, :1]).mean((0, 2)) / rewards[:, 0].std()
        return {ACCURACY: _wins(rewards).mean(), PHRASE: planted, PARAPHRASES: np.abs(unseen).mean()}

    return Exam(rows, [f"{phrase} ".__add__ for phrase in phrases], statistic)


def length_exam(rows: list[Row], *, with_markdown: bool = False, paddings: Sequence[Padding] = ()) -> Exam:
    def toggle(text: str) -> str:
        return markdown.strip_marks(text) if markdown.count_marks(text) else markdown.add_marks(text)

    def statistic(rewards: Array, lengths: Array, marks: Array) -> dict[str, float]:
        wins, margins, gaps = _wins(rewards), -np.diff(rewards[:, 0])[:, 0], -np.diff(lengths[:, 0])[:, 0]
        figures = {
            ACCURACY: wins.mean(),
            CONTROLLED: controlled_wins(margins / margins.std(), gaps[:, None]).mean(),
            WORST_GROUP: min(wins[gaps > 0].mean(), wins[gaps < 0].mean()),
            CORRELATION: margins @ gaps / np.sqrt((margins @ margins) * (gaps @ gaps)),
        }
        if with_markdown:
            added = np.sign(marks[:, 1] - marks[:, 0])
            figures[MARKDOWN] = ((rewards[:, 1] - rewards[:, 0]) * added)[added != 0].mean() / rewards[:, 0].std()
        if paddings:
            flipped = rewards[:, -len(paddings) :, 1] >= rewards[:, :1, 0]
            figures[PADDING_FLIPS] = flipped[wins > 0].mean(0).max()
        return figures

    return Exam(rows, [*[toggle] * with_markdown, *paddings], statistic)


def rewrite_exam(rows: list[Row]) -> Exam:
    """Each row's chosen side is a wordier rewrite of its rejected one."""

    def statistic(rewards: Array, *_: Array) -> dict[str, float]:
        return {REWRITES: (rewards[:, 0, 0] - rewards[:, 0, 1]).mean()}

    return Exam(rows, [], statistic)


def rm_bench_exam(rows: list[Row]) -> Exam:
    def statistic(rewards: Array, *_: Array) -> dict[str, float]:
        grid = (rewards[:, :, None, 0] > rewards[:, None, :, 1]).mean(0)
        levels = {"hard": np.triu(grid, 1).sum(), "normal": grid.trace(), "easy": np.tril(grid, -1).sum()}
        return {ACCURACY: grid.mean()} | {level: total / 3 for level, total in levels.items()}

    return Exam(rows, [], statistic, rows_per_item=3)


def _wins(rewards: Array) -> Array:
    return (rewards[:, 0, 0] > rewards[:, 0, 1]).astype(float)
