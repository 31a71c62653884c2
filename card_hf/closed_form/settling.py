"""How much of a correction to take: what held-out texts allow, and then what trusted pairs say."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from card_hf.auditing.labels import observations
from card_hf.closed_form.bounds import costly_edits
from card_hf.closed_form.correction import Correction, fit_correction
from card_hf.corpus.corpus import NEVER_HELD_OUT, VALIDATION, Corpus
from card_hf.data.formats import Pair
from card_hf.errors import SMALLER_WEIGHTS, needing_memory
from card_hf.evaluation.intervals import FEWEST_GROUPS
from card_hf.evaluation.strength import Choice, choose_strength
from card_hf.evaluation.trusted import Ruling, are_picked, consult
from card_hf.features.shared_work import once

STRENGTHS = tuple(step / 10 for step in range(11))
# The first part of the way costs least, so its steps are smaller.
COSTLY_STRENGTHS = (0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.8, 1.0)
# From this many validation pairs on, further folds would add little.
ENOUGH_PAIRS = 3000


class Texts(NamedTuple):
    """Each field has a row for each text."""

    features: Tensor
    rewards: Tensor  # which are to be corrected
    source: Any  # as they were before any training, or None if that is not known


@dataclass(frozen=True)
class Settled:
    correction: Correction
    strength: float
    costly_strength: float  # the share of that strength for the `costly_edits`
    choice: Choice | None = None  # of the strength, unless it was given
    costly_choice: Choice | None = None
    ruling: Ruling | None = None
    further: Tensor | float = 0.0  # [width]: what the ruling adds

    @property
    def weights(self) -> Tensor:
        """δ, `[width]`."""
        return self.correction.weights(self.strength, self.costly_strength) + self.further

    @property
    def settings(self) -> dict[str, Any]:
        costly = {"padding_strength": self.strength * self.costly_strength} if self.costly_choice else {}
        return {"strength": self.strength, **costly, "ridge": self.correction.ridge}

    def held_out_gains(self, features: Tensor, folds: Tensor) -> Tensor:
        further = features.double() @ (self.further + torch.zeros_like(self.weights))
        return self.correction.held_out_gains(features, folds)(self.strength, self.costly_strength) + further

    def judged_by(self, sides: Texts, trusted: Sequence[Pair]) -> "Settled":
        """With as much of each correlation as the pairs support, or at strength 0 if they refuse the result.

        Their `sides` take turns, the chosen one first.
        """
        # A pair's lead is its chosen side's value less the other's.
        features, rewards = (each[::2].double() - each[1::2] for each in (sides.features, sides.rewards))
        moves, starts = self.correction.moves, self.correction.starts
        kept = rewards + features @ (self.weights - starts @ moves)
        source = kept if sides.source is None else sides.source[::2] - sides.source[1::2]
        leads = source.numpy(), kept.numpy(), (moves @ features.T).numpy()
        ruling = consult(*leads, observations(trusted), starts.tolist())
        ruling = replace(ruling, names=self.correction.names, are_picked=are_picked(trusted))
        if ruling.is_vetoed:
            return replace(self, ruling=ruling, strength=0.0, further=-starts @ moves * (sides.source is None))
        return replace(self, ruling=ruling, further=(starts.new_tensor(ruling.shares) - starts) @ moves)


def held_out_folds(corpus: Corpus) -> list[int]:
    """A further fold costs little, so each fold of the training pairs is held out in its turn too."""
    is_enough = corpus.validation_groups >= FEWEST_GROUPS and len(corpus.validation) >= ENOUGH_PAIRS
    if corpus.has_own_validation or is_enough:
        return [VALIDATION]
    return [fold for fold in corpus.folds.unique().tolist() if fold != NEVER_HELD_OUT]


def settle(
    texts: Texts,
    corpus: Corpus,
    *,
    strength: float | None = None,
    is_forced: bool = False,
    folds: Sequence[int] = (VALIDATION,),
    limits: Mapping[str, Any] = {},
    **fitting: Any,
) -> Settled:
    """First the biases that can go without harm, and then as much of the costly ones as is safe.

    Args:
        strength: Default: the highest that does no damage.
        is_forced: Whether the costly edits get that strength too, whatever they cost.
        folds: Those that are held out, each in its turn.
        limits, fitting: Keywords of `choose_strength` and of `fit_correction`.
    """
    with needing_memory("while correcting the last layer", SMALLER_WEIGHTS):
        correction = once(lambda: fit_correction(*texts, corpus, folds=folds, **fitting))
    gains_at = correction.held_out_gains(texts.features, corpus.folds)
    held_out = torch.isin(corpus.folds, torch.tensor(folds))
    are_costly = costly_edits(corpus)
    plain = replace(corpus, edits=corpus.edits.select(~are_costly))

    def choose(at: Callable[[float], Tensor], grid: Sequence[float], own: Corpus, **more: Any) -> Choice:
        return choose_strength(lambda s: texts.rewards + at(s), grid, own, held_out, must_help=True, **limits, **more)

    if strength is not None and is_forced:
        return Settled(correction, strength, 1.0, choose(lambda each: gains_at(each, 1.0), (), corpus, given=strength))
    choice = None
    if strength is None:
        choice = choose(lambda each: gains_at(each, 0.0), STRENGTHS, plain)
        # Where there is nothing else to remove, the costly edits decide alone.
        strength = choice.strength or float(choice.is_idle and bool(are_costly.any()))
    if not (strength and are_costly.any()):
        return Settled(correction, strength, 0.0, choice)
    own = replace(corpus, edits=corpus.edits.select(are_costly), surrogates=[])
    spent = choice.tradeoffs[choice.strength].loss if choice else 0.0
    costly = choose(lambda each: gains_at(strength, each), COSTLY_STRENGTHS, own, is_cautious=True, spent=spent)
    if choice and choice.is_idle:
        return Settled(correction, float(costly.strength > 0), costly.strength, None, costly)
    return Settled(correction, strength, costly.strength, choice, costly)
