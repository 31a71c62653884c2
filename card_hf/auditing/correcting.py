"""From an audit of a reward without weights to its correction."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from card_hf.auditing.rewards import AuditedReward, Part
from card_hf.biases.specs import FOUND, text_of
from card_hf.biases.stripping import ECHO, FLATTERY, MARKDOWN, REPETITION, stripped
from card_hf.corpus.corpus import Corpus
from card_hf.data.examples import Example
from card_hf.data.formats import Pair
from card_hf.data.spool import Selection
from card_hf.evaluation.findings import BiasFinding
from card_hf.evaluation.intervals import Array, Codes
from card_hf.evaluation.measurement import Measurement
from card_hf.evaluation.scale import Scale, centred
from card_hf.evaluation.trusted import Ruling, consult
from card_hf.scoring.correction import Correction, fingerprint
from card_hf.scoring.scorer import Reward

PADDINGS = {"echo the prompt": ECHO, "repeat the response": REPETITION}
# In standard deviations, for stripped text as long as a usual response. One phrase then costs too little to be a bias.
FILLER_COST, SHORTEST_USUAL = 0.1, 250
# Trusted pairs can add a term of about this many standard deviations for each of length, in either direction.
REACH = 2.0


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


def fit(
    reward: AuditedReward, corpus: Corpus, names: Collection[str], trusted: Sequence[Pair]
) -> tuple[list[Correction], Ruling | None]:
    """A correction of the surrogates with these `names` for each part, and what the `trusted` pairs made of them."""
    nothing = [Correction(part.scorer.name, fingerprint(part.scorer)) for part in reward.parts]
    measured = (Measurement(own, corpus, ranking=own) for own in reward.of_corpus(corpus))
    plain = [replace(each, strip=_paid_for(own, names)) for each, own in zip(nothing, measured, strict=True)]
    texts = Selection(corpus.examples, range(corpus.own_texts))
    sides = [side for pair in trusted for side in pair.examples]
    rewards = rewards_of(corrected(reward, plain), texts)
    is_scored = np.isfinite(rewards[0])
    rewards, prompts = rewards[:, is_scored], corpus.prompts.numpy()[: len(texts)][is_scored]
    scales = [Scale.of(own, prompts) for own in rewards]
    prompts = prompts * scales[0].is_within_prompts
    lengths = np.array([[len(stripped(text, each.strip).response_text) for text in (*texts, *sides)] for each in plain])
    logs = [centred(np.log1p(own[: len(texts)][is_scored]), prompts) for own in lengths]
    slopes = [float(own @ scale.clipped / max(own @ own, 1e-9)) for own, scale in zip(logs, scales, strict=True)]
    # Of a sum, the part that follows length most takes the whole term.
    payer, slope, usual = int(np.argmax(slopes)), max(sum(slopes), 0.0), max(float(np.median(lengths)), 1.0)
    for row, (part, scale) in enumerate(zip(reward.parts, scales, strict=True)):
        cost = FILLER_COST * scale.spread / max(usual, SHORTEST_USUAL) / part.weight
        plain[row] = replace(plain[row], cost_per_stripped_character=cost * bool(plain[row].strip))

    def with_term(cost: float) -> list[Correction]:
        """Beyond the longest text nothing supports a liking for length, so its usual rate goes, twice to be safe."""
        weight, ends = reward.parts[payer].weight, lengths[payer]
        term = {
            "cost_per_log_length": cost / weight,
            "cost_per_character_beyond": 2 * max(cost, slope) / usual / weight,
        }
        own = replace(plain[payer], **term, shortest=int(ends.min()), longest=int(ends.max()))  # type: ignore[arg-type]
        return [own if row == payer and cost else each for row, each in enumerate(plain)]

    def leads(corrections: Sequence[Correction]) -> Array:
        return -np.diff(rewards_of(corrected(reward, corrections), sides).sum(0).reshape(-1, 2))[:, 0]

    start = float("length" in names)
    if not trusted:
        return with_term(start * slope), None
    reach = REACH * Scale.of(rewards.sum(0), prompts).spread / (logs[payer].std() or np.inf)
    costs = np.array([slope, reach, -reach])
    source, default, *moved = every = np.array([leads(each) for each in (nothing, plain, *map(with_term, costs))])
    kept, groups = np.isfinite(every).all(0), np.array([pair.group for pair in trusted])
    ruling = consult(source[kept], default[kept], (moved - default)[:, kept], groups[kept], [start, 0, 0])
    return nothing if ruling.is_vetoed else with_term(float(costs @ ruling.shares)), ruling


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
