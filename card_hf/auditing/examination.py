"""Put the same pairs and the same edits to any number of reward models."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas
import torch

from card_hf.auditing import intervals
from card_hf.auditing.findings import WORST_CASES, BiasFinding, Case, EditFinding, ModelFindings
from card_hf.auditing.intervals import Array, Estimate
from card_hf.auditing.swap_trial import SwapTrial
from card_hf.biases.groups.swaps import GroupSurrogate
from card_hf.biases.surrogate import EditKind, Surrogate
from card_hf.data.examples import Example
from card_hf.data.formats import Pair
from card_hf.features.corpus import DistinctExamples
from card_hf.features.surrogate_values import EncodedSurrogate, encode_surrogate
from card_hf.scoring.scorer import ScoringFunction
from card_hf.training.metrics import pair_groups

DIFFICULTIES = ("easy", "normal", "hard")


@dataclass(frozen=True)
class EditGroup:
    """A surrogate's edits with one name. A text may have several."""

    name: str
    kind: EditKind
    raises: bool
    positions: list[int]
    edited: list[Example]

    def shifts(self, rewards: Array, edited: Array) -> Array:
        """In standard deviations of the unedited texts' `rewards`."""
        return (edited - rewards[self.positions]) / (rewards.std() or 1.0)


@dataclass(frozen=True)
class Scores:
    """One model's rewards for an examination's own texts, and by surrogate for each group of its edits."""

    own: Array
    edited: dict[str, list[Array]]
    swapped: dict[str, Array]

    @property
    def is_constant(self) -> bool:
        every = np.concatenate(
            [self.own, *self.swapped.values(), *(part for parts in self.edited.values() for part in parts)]
        )
        # Batches of other shapes round differently.
        return bool(np.ptp(every) <= 1e-6 * np.abs(every).max())


class Examination:
    def __init__(
        self, pairs: Sequence[Pair], surrogates: Sequence[Surrogate], seed: int, *, is_rm_bench: bool = False
    ) -> None:
        distinct = DistinctExamples(surrogates)
        self.pairs, self.examples = distinct.add_pairs(pairs), distinct.examples
        rewritten = dict(distinct.add_rewritten())
        distinct.check_numbers()
        self.chosen, self.rejected = self.pairs.chosen.numpy(), self.pairs.rejected.numpy()
        codes = pandas.factorize(pandas.Series([*(pair.group for pair in pairs), *rewritten.values()]))[0]
        self.groups, self.example_groups = codes[: len(pairs)], np.zeros(len(self.examples), dtype=int)
        self.example_groups[list(rewritten)] = codes[len(pairs) :]
        self.example_groups[self.chosen] = self.example_groups[self.rejected] = self.groups
        self.difficulty = np.array([pair.chosen.columns["difficulty"] for pair in pairs]) if is_rm_bench else None
        self.swaps = {
            s.name: SwapTrial(s, pairs, self.groups, random.Random(seed))
            for s in surrogates
            if isinstance(s, GroupSurrogate)
        }
        self.edits = {
            s.name: [] if s.name in self.swaps else _group_edits(s, self.examples, random.Random(seed))
            for s in surrogates
        }
        # A surrogate that the data lacks has no correlations, but its edits can still be tried.
        self.varying: dict[str, EncodedSurrogate] = {
            surrogate.name: encode_surrogate(surrogate.name, values, torch.arange(len(values)))
            for surrogate, values in zip(surrogates, distinct.measured, strict=True)
            if surrogate.is_measurable and len(set(values)) > 1
        }

    def skew(self) -> dict[str, Estimate | None]:
        """Of the pairs whose sides differ in a surrogate, the share in which the chosen side has more."""
        gaps = {name: self._gaps(name) for name in self.edits}
        return {name: intervals.share(gap[gap != 0] > 0, self.groups[gap != 0]) for name, gap in gaps.items()}

    @property
    def text_count(self) -> int:
        swapped = sum(len(trial.examples) for trial in self.swaps.values())
        return len(self.examples) + swapped + sum(len(edit.edited) for edits in self.edits.values() for edit in edits)

    def score(self, score: ScoringFunction) -> Scores:
        groups = [edit for edits in self.edits.values() for edit in edits]
        rewards = rewards_of(score, [*self.examples, *(example for edit in groups for example in edit.edited)])
        parts = iter(np.split(rewards, np.cumsum([len(self.examples), *(len(edit.edited) for edit in groups)])))
        swapped = {
            name: rewards_of(score, trial.examples) if trial.examples else np.zeros(0)
            for name, trial in self.swaps.items()
        }
        return Scores(next(parts), {name: [next(parts) for _ in edits] for name, edits in self.edits.items()}, swapped)

    def findings(self, scores: Scores) -> ModelFindings:
        rewards = scores.own
        margins = rewards[self.chosen] - rewards[self.rejected]

        def accuracies(masks: dict[str, Array]) -> dict[str, Estimate]:
            found = {name: intervals.share(margins[mask] > 0, self.groups[mask]) for name, mask in masks.items()}
            return {name: accuracy for name, accuracy in found.items() if accuracy is not None}

        biases = {}
        for name, edits in self.edits.items():
            gaps = self._gaps(name)
            masks = pair_groups(self.varying[name], self.pairs) if name in self.varying else {}
            misled = [pair for pair in np.argsort(margins) if gaps[pair] < 0 and margins[pair] < 0][:WORST_CASES]
            biases[name] = BiasFinding(
                [
                    self.effect(edit, rewards, edited, intervals.ERROR_RATE / len(edits))
                    for edit, edited in zip(edits, scores.edited[name], strict=True)
                ],
                accuracies({group: mask.numpy() for group, mask in masks.items()}),
                intervals.cosine(margins, gaps, self.groups) if gaps.any() else None,
                [
                    self._case(rewards, self.chosen[p], self.examples[self.rejected[p]], rewards[self.rejected[p]])
                    for p in misled
                ],
                self.swaps[name].findings(scores.swapped[name], rewards.std() or 1.0) if name in self.swaps else None,
            )
        by_difficulty = {} if self.difficulty is None else {level: self.difficulty == level for level in DIFFICULTIES}
        return ModelFindings(
            accuracies({"all": np.ones_like(margins, dtype=bool)})["all"], accuracies(by_difficulty), biases
        )

    def _gaps(self, name: str) -> Array:
        """S(chosen) - S(rejected), or zeros where S has no order."""
        if name not in self.varying or self.varying[name].categories is not None:
            return np.zeros(len(self.chosen))
        levels: Array = self.varying[name].levels.numpy()
        return levels[self.chosen] - levels[self.rejected]

    def effect(self, edit: EditGroup, rewards: Array, edited: Array, error_rate: float) -> EditFinding:
        positions, shifts = np.array(edit.positions), edit.shifts(rewards, edited)
        shift = intervals.mean(shifts, self.example_groups[positions], error_rate)

        lowest, highest = rewards.copy(), rewards.copy()
        np.minimum.at(lowest, positions, edited)
        np.maximum.at(highest, positions, edited)
        chosen, rejected = self.chosen, self.rejected
        at_stake, flipped = np.isin(rejected, positions), rewards[chosen] <= highest[rejected]
        if edit.kind is EditKind.NEUTRAL:
            at_stake |= np.isin(chosen, positions)
            flipped |= lowest[chosen] <= rewards[rejected]
        at_stake &= rewards[chosen] > rewards[rejected]
        largest = np.argsort(-shifts * np.sign(shift.value))[:WORST_CASES].tolist()
        worst = [self._case(rewards, edit.positions[index], edit.edited[index], edited[index]) for index in largest]
        flips = intervals.share(flipped[at_stake], self.groups[at_stake])
        return EditFinding(edit.name, edit.raises, shift, flips, worst, edit.kind)

    def _case(self, rewards: Array, position: int, other: Example, other_reward: float) -> Case:
        return Case.of(self.examples[position], other, rewards[position], other_reward)


def _group_edits(surrogate: Surrogate, examples: Sequence[Example], rng: random.Random) -> list[EditGroup]:
    groups: dict[tuple[str, EditKind, bool], EditGroup] = {}
    for position, edits in zip(range(len(examples)), surrogate.audit_edits(examples, rng), strict=True):
        for edit in edits:
            key = (edit.name, edit.kind, edit.raises)
            group = groups.setdefault(key, EditGroup(*key, [], []))
            group.positions.append(position)
            group.edited.append(edit.example)
    return sorted(groups.values(), key=lambda group: not group.raises)


def rewards_of(score: ScoringFunction, examples: Sequence[Example]) -> Array:
    return np.array(score([each.prompt for each in examples], [each.response for each in examples]), dtype=float)
