"""From an audit of a reward without weights to its correction."""

from collections.abc import Collection
from dataclasses import replace
from itertools import islice

import numpy as np

from card_hf.auditing.candidates import mined
from card_hf.auditing.discovery import found_in, tastes_of
from card_hf.auditing.examination import Examination
from card_hf.auditing.labels import observations
from card_hf.auditing.rewards import AuditedReward
from card_hf.biases.specs import FOUND, found_surrogate, text_of
from card_hf.biases.stripping import ECHO, FLATTERY, MARKDOWN, REPETITION, stripped
from card_hf.biases.surrogate import Surrogate
from card_hf.errors import InputError
from card_hf.evaluation.findings import BiasFinding
from card_hf.evaluation.measurement import Measurement
from card_hf.evaluation.scale import Scale, centred
from card_hf.evaluation.trusted import Ruling, are_picked, consult
from card_hf.scoring.correction import Correction, fingerprint

PADDINGS = {"echo the prompt": ECHO, "repeat the response": REPETITION}
# In standard deviations, for stripped text as long as a usual response. One phrase then costs too little to be a bias.
FILLER_COST, SHORTEST_USUAL = 0.1, 250
POWERS, MOST_HABITS = (0.0, 0.5, 1.0), 8
# Beside the reward's own slope, the terms that trusted pairs may ask for, in standard deviations for one of length.
# Small ones come first, as they need less evidence.
REACHES = (-0.25, 0.5, 2.0)


def phrases_in(examination: Examination, reward: AuditedReward, seed: int) -> list[Surrogate]:
    """Those that the reward's rankings favour, and the habits that go with high rewards. Edits will test each."""
    data, texts, groups = examination.data, examination.texts, examination.corpus.groups.numpy()
    rows = np.flatnonzero(np.isfinite(rewards := reward(texts)))
    found = found_in(tastes_of(reward, data.validation, data.trusted, seed))
    habits = mined([texts[row] for row in rows], rewards[rows], groups[rows]) if len(rows) else ()
    found += [found_surrogate(f"phrase:{each.text}") for each in islice(habits, MOST_HABITS) if each.can_be_stripped]
    return list({text_of(each.name): each for each in found if text_of(each.name)}.values())


def fit(
    reward: AuditedReward, examination: Examination, names: Collection[str]
) -> tuple[list[Correction], Ruling | None]:
    """For each part, a correction of the surrogates with these `names`. With what the trusted pairs made of them."""
    corpus, texts, trusted = examination.corpus, examination.texts, examination.data.trusted
    nothing = [Correction(part.scorer.name, fingerprint(part.scorer)) for part in reward.parts]
    measured = (Measurement(own, corpus, ranking=own) for own in examination.by_part(reward))
    plain = [replace(each, strip=_paid_for(own, names)) for each, own in zip(nothing, measured, strict=True)]
    sides = [side for pair in trusted for side in pair.examples]
    rewards = replace(reward, corrections=plain).by_part(texts, np.zeros(len(texts), int))
    rows = np.flatnonzero(np.isfinite(rewards[0]))
    whole = Scale.of(rewards.sum(0)[rows], prompts := corpus.prompts.numpy()[rows])
    prompts, terms = prompts * whole.is_within_prompts, []
    for index, (weight, own) in enumerate(zip(reward.weights, rewards[:, rows], strict=True)):
        lengths = [len(stripped(each, plain[index].strip).response_text) for each in (*texts, *sides)]
        scale, usual = Scale.of(own, prompts), max(float(np.median(lengths)), SHORTEST_USUAL)
        cost = FILLER_COST * scale.spread / usual / weight if plain[index].strip else 0.0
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
        weight, beyond = reward.weights[payer], 2 * max(cost, slope) / max(term.longest - term.shortest, 1)
        own = replace(term, cost_of_longest=float(cost / weight), cost_per_character_beyond=float(beyond / weight))
        return [own if index == payer and cost else each for index, each in enumerate(plain)]

    if not trusted:
        return with_term(slope * ("length" in names)), None
    costs = np.array([slope, *np.multiply(REACHES, whole.spread / (curve.std() or np.inf))])
    offers = (replace(reward, corrections=each) for each in (nothing, plain, *map(with_term, costs)))
    leads = np.array([np.subtract(*each(sides).reshape(-1, 2).T) for each in offers])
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
