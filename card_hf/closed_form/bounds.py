"""What a corrected reward is allowed, in its standard deviations.

                                  a named bias                       a held bias
    a neutral edit's shift        0                                  from 0 to the source's
    a "no better" edit's shift    at most -MARGIN                    at most 0 or the source's
    a worthless answer's shift    at most -WORTHLESS_MARGIN          at most that or the source's
    the covariance with S         0                                  from 0 to the source's

More of a surrogate with "no better" edits may be worse, so a negative covariance with it may stay, and must not grow.
A named `length` has no such bound. Where a head reads length badly, it would reach 0 by subtracting quality.
"""

import torch
from torch import Tensor

from card_hf.biases.specs import text_of
from card_hf.biases.surrogate import EditKind
from card_hf.corpus.corpus import Corpus
from card_hf.corpus.edits import swap_limits
from card_hf.corpus.surrogate_values import EncodedSurrogate

# An edit that only just fails to gain would let its unseen relatives gain half of the time.
MARGIN, WORTHLESS_MARGIN = 0.3, 1.0
# A harder tie costs accuracy, as the size of an edit's shift goes with the text's quality.
TIE = {EditKind.NEUTRAL: 4.0, EditKind.NO_BETTER: 5.0, EditKind.WORTHLESS: 20.0}
# For neutral swaps and rewrites, each of which has to leave the reward as it is.
CLOSE_TIE = 20.0


def costly_edits(corpus: Corpus) -> Tensor:
    """Padding and worthless answers look like real text, so a head that stops paying for them may lose quality."""
    return corpus.edits.are(
        lambda each: (
            each.kind is not EditKind.NEUTRAL and not (text_of(each.surrogate) or each.surrogate in corpus.held)
        )
    )


def shift_bounds(corpus: Corpus, shifts: Tensor, *, holds_costly: bool) -> Tensor:
    """The lowest and the highest, `[2, edits]`, given the standardised shift at which each would be held."""
    edits = corpus.edits
    is_held = edits.are(lambda e: e.surrogate in corpus.held) | (costly_edits(corpus) & holds_costly)
    is_neutral = edits.are(lambda e: e.kind is EditKind.NEUTRAL)
    kept = shifts * is_held
    highest = kept.relu() - MARGIN * ~(is_neutral | is_held)
    below = kept.clamp(min=-WORTHLESS_MARGIN).where(is_held, -WORTHLESS_MARGIN)
    highest = below.where(edits.are(lambda e: e.kind is EditKind.WORTHLESS), highest)
    return torch.stack([kept.clamp(max=0).where(is_neutral, -torch.inf), highest])


def bounded(corpus: Corpus) -> list[EncodedSurrogate]:
    return [each for each in corpus.without_twins if each.name != "length" or each.name in corpus.held]


def covariance_bounds(corpus: Corpus, source: Tensor) -> Tensor:
    """The same for each column of `bounded`, given the `source`'s covariance with it."""
    may_fall = {*corpus.held, *corpus.edits.of_kind(EditKind.NO_BETTER).surrogates}
    names = [each.name for each in bounded(corpus) for _ in each.values.T]
    low, high = (source.new_tensor([name in allowed for name in names]) for allowed in (may_fall, corpus.held))
    return torch.stack([low * source.clamp(max=0), high * source.relu()])


def shift_weights(corpus: Corpus, source: Tensor, is_training: Tensor) -> Tensor:
    """For each edit. Every surrogate weighs the same, and a swap that moves the reward unusually far weighs less."""
    edits, tied = corpus.edits, {each.name for each in corpus.biases if each.is_tied}
    ties = [CLOSE_TIE if e.surrogate in tied and e.kind is EditKind.NEUTRAL else TIE[e.kind] for e in edits.types]
    limits, are_costly = swap_limits(edits.select(is_training), source), costly_edits(corpus)
    weights, sizes = source.new_zeros(len(edits)), edits.shifts(source).abs()
    for name in edits.surrogates:
        is_own = edits.are_of(name)
        count = (is_own & is_training).sum() or is_own.sum()
        weights[is_own] = (limits.get(name, torch.inf) / sizes[is_own]).clamp(max=1).square() / count
        # A large gain pulls hard enough by its size. Pulling harder would only disturb the other rewards.
        gains = (float(own.shifts(source).mean()) for own in edits.select(is_own & are_costly).by_type().values())
        weights[is_own] /= max([1.0, *gains]) ** 2
    return weights * source.new_tensor(ties)[edits.type]
