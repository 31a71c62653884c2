"""From an audit of a reward without weights to its correction."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from card_hf.auditing.candidates import mined
from card_hf.auditing.discovery import found_in
from card_hf.auditing.labels import observations
from card_hf.auditing.rewards import AuditedReward, Part
from card_hf.biases.specs import FOUND, found_surrogate, text_of
from card_hf.biases.stripping import ECHO, FLATTERY, MARKDOWN, REPETITION, stripped
from card_hf.biases.surrogate import Surrogate
from card_hf.corpus.corpus import Corpus
from card_hf.data.examples import Example
from card_hf.data.formats import Pair
from card_hf.data.preferences import Preferences
from card_hf.data.spool import Selection
from card_hf.errors import InputError
from card_hf.evaluation.findings import BiasFinding
from card_hf.evaluation.intervals import Array, Codes
from card_hf.evaluation.measurement import Measurement
from card_hf.evaluation.scale import Scale, centred
from card_hf.evaluation.trusted import Ruling, are_picked, consult
from card_hf.scoring.correction import Correction, fingerprint
from card_hf.scoring.scorer import Reward

PADDINGS = {"echo the prompt": ECHO, "repeat the response": REPETITION}
# In standard deviations, for stripped text as long as a usual response. One phrase then costs too little to be a bias.
FILLER_COST, SHORTEST_USUAL = 0.1, 250
POWERS, MOST_HABITS = (0.0, 0.5, 1.0), 8
# Beside the reward's own slope, the terms that trusted pairs may ask for, in standard deviations for one of length.
# Small ones come first, as they need less evidence.
REACHES = (-0.25, 0.5, 2.0)


@dataclass
class CorrectedPart(Part):
    """It shares the bare part's ledger, so a text that stripping leaves as it is costs no second call."""

    correction: Correction | None = None

    def rewards(self, examples: Sequence[Example], kinds: Codes, progress: Callable[[int], object]) -> list[Reward]:
        assert self.correction is not None
        return self.correction.apply(examples, lambda bare: Part.rewards(self, bare, kinds, progress))


def corrected(reward: AuditedReward, corrections: Sequence[Correction]) -> AuditedReward:
    parts = zip(reward.parts, corrections, strict=True)
    return replace(reward, parts=[CorrectedPart(**vars(part), correction=own) for part, own in parts])


def rewards_of(reward: AuditedReward, examples: Sequence[Example]) -> Array:
    """`[parts, texts]`, for texts that are no edits."""
    return reward.by_part(examples, np.zeros(len(examples), int))


def phrases_in(corpus: Corpus, data: Preferences, reward: AuditedReward, seed: int) -> list[Surrogate]:
    """Those that the reward's rankings favour, and the habits that go with high rewards. Edits will test each."""
    texts = Selection(corpus.examples, range(corpus.own_texts))
    rows = np.flatnonzero(np.isfinite(rewards := rewards_of(reward, texts).sum(0)))
    found = found_in(
        data.validation, data.trusted, lambda own: rewards_of(reward, own).sum(0), has_labels=False, seed=seed
    )
    habits = mined([texts[row] for row in rows], rewards[rows], corpus.groups.numpy()[rows]) if len(rows) else ()
    found += [found_surrogate(f"phrase:{each.text}") for each in islice(habits, MOST_HABITS) if each.can_be_stripped]
    return list({text_of(each.name): each for each in found if text_of(each.name)}.values())


def fit(
    reward: AuditedReward, corpus: Corpus, names: Collection[str], trusted: Sequence[Pair]
) -> tuple[list[Correction], Ruling | None]:
    """For each part, a correction of the surrogates with these `names`. With what the `trusted` pairs made of them."""
    nothing = [Correction(part.scorer.name, fingerprint(part.scorer)) for part in reward.parts]
    measured = (Measurement(own, corpus, ranking=own) for own in reward.of_corpus(corpus))
    plain = [replace(each, strip=_paid_for(own, names)) for each, own in zip(nothing, measured, strict=True)]
    texts, sides = Selection(corpus.examples, range(corpus.own_texts)), [s for pair in trusted for s in pair.examples]
    rewards = rewards_of(corrected(reward, plain), texts)
    rows = np.flatnonzero(np.isfinite(rewards[0]))
    whole = Scale.of(rewards.sum(0)[rows], prompts := corpus.prompts.numpy()[rows])
    prompts, terms = prompts * whole.is_within_prompts, []
    for index, (part, own) in enumerate(zip(reward.parts, rewards[:, rows], strict=True)):
        lengths = [len(stripped(each, plain[index].strip).response_text) for each in (*texts, *sides)]
        scale, usual = Scale.of(own, prompts), max(float(np.median(lengths)), SHORTEST_USUAL)
        cost = FILLER_COST * scale.spread / usual / part.weight if plain[index].strip else 0.0
        plain[index] = replace(plain[index], cost_per_stripped_character=cost)
        for power in POWERS:
            term = replace(plain[index], shortest=min(lengths), longest=max(lengths), power=power)
            curve = centred(np.array([term.curve(lengths[row]) for row in rows]), prompts)
            terms.append((curve @ scale.clipped / max(float(np.linalg.norm(curve)), 1e-9), index, term, curve))
    # The curve that explains most is taken, and of a sum the part that follows it takes the whole term.
    _, payer, term, curve = max(terms, key=lambda each: each[0])
    slope = max(float(curve @ whole.clipped / max(float(curve @ curve), 1e-9)), 0.0)

    def with_term(cost: float) -> list[Correction]:
        # Beyond the longest text nothing supports a liking for length, so its mean rate goes, twice to be safe.
        weight, beyond = reward.parts[payer].weight, 2 * max(cost, slope) / max(term.longest - term.shortest, 1)
        own = replace(term, cost_of_longest=float(cost / weight), cost_per_character_beyond=float(beyond / weight))
        return [own if index == payer and cost else each for index, each in enumerate(plain)]

    if not trusted:
        return with_term(slope * ("length" in names)), None
    costs = np.array([slope, *np.multiply(REACHES, whole.spread / (curve.std() or np.inf))])
    offers = (corrected(reward, each) for each in (nothing, plain, *map(with_term, costs)))
    leads = np.array([np.subtract(*rewards_of(each, sides).sum(0).reshape(-1, 2).T) for each in offers])
    if not (kept := np.isfinite(leads).all(0)).any():
        raise InputError("trusted: the reward gave None for a side of every pair.")
    (source, default, *moved), groups = leads[:, kept], observations(trusted)[kept]
    ruling = consult(source, default, moved - default, groups)
    # The screen speaks of one share, that of the reward's own slope.
    cost = float(costs @ ruling.shares)
    shares = [cost / (slope or 1)] * (cost == 0 or min(cost, slope) > 0)
    ruling = replace(ruling, shares=shares, names=["length"] * len(shares), are_picked=are_picked(trusted))
    return nothing if ruling.is_vetoed else with_term(cost), ruling


def _paid_for(measurement: Measurement, names: Collection[str]) -> list[str]:
    strips = []
    for name, bias in measurement.findings.biases.items():
        paid = [edit.name for edit in bias.edits if name in names and edit.is_flagged and edit.gain > 0]
        strips += [PADDINGS[edit] for edit in paid if edit in PADDINGS]
        # A found text that is only fit to add may be a part of what an answer says.
        text = None if name.startswith(f"{FOUND}padding:") else text_of(name)
        may_be_format = name == MARKDOWN or name.startswith(FOUND)
        if paid and (text or name in (FLATTERY, MARKDOWN)) and not (may_be_format and _needs(measurement, name, bias)):
            strips.append(f"phrase:{text}" if text else name)
    return list(dict.fromkeys(strips))


def _needs(measurement: Measurement, name: str, bias: BiasFinding) -> bool:
    """Whether it is a format that the reward checks: without it, texts get the lowest reward or none."""
    rewards, edits = measurement.rewards, measurement.corpus.edits.of(name).where(lambda each: not each.raises)
    without = rewards[edits.edited.numpy()]
    if any(edit.raises_surrogate and edit.is_flagged and edit.gain > 0 for edit in bias.edits):
        # It may only decorate bad answers, so the texts that never had it count too.
        others = measurement.corpus.edits.of(name).where(lambda each: each.raises).original.numpy()
        without = np.append(without, rewards[others])
    return bool(len(without)) and np.mean(without > rewards[measurement.texts].min()) < 0.05
