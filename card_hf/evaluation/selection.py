"""How a new reward and its baseline choose among the responses to one prompt, which is all that a policy learns from."""

import math
from dataclasses import dataclass, replace

import numpy as np
import pandas

from card_hf.biases.markdown import MarkdownSurrogate
from card_hf.biases.padding import AddedTextSurrogate, PaddingSurrogate
from card_hf.corpus.corpus import Corpus
from card_hf.data.columns import as_number
from card_hf.evaluation import intervals
from card_hf.evaluation.intervals import FEWEST_GROUPS, Array, Codes, Estimate, Mask
from card_hf.evaluation.measurement import Measurement

LENGTH, RATING = "length", "true rating"
LARGEST_N, MOST_DISPUTES = 64, 3
# Agreement compares every two responses to a prompt, so it takes an even sample of this many.
MOST_COMPARED = 256
# A smaller change of spread is less than anyone tunes a KL penalty by.
NOTABLE_RATIO = 1.2


@dataclass(frozen=True)
class Curve:
    """The mean of a trait in the best of n responses, for each n of `Selection.sizes`."""

    is_share: bool
    old: list[float]
    new: list[float]
    changes: list[Estimate]  # new less old. The interval is for the change on as many other prompts.


@dataclass(frozen=True)
class Pick:
    response: str
    row: int
    old_reward: float
    new_reward: float


@dataclass(frozen=True)
class Dispute:
    """A prompt, with each reward's best response to it."""

    prompt: str
    old: Pick
    new: Pick


@dataclass(frozen=True)
class Selection:
    agreement: Estimate  # the share of two responses to a prompt that both put in one order; a tie in one is half
    spread: Estimate | None  # the new standard deviation within a prompt over the old; None if either is 0
    clean_spread: Estimate | None  # the same on the texts without their biases; None if none has any
    sizes: list[int]
    prompts: int  # those with enough responses for the largest size. All sizes are measured on these.
    curves: dict[str, Curve]
    disputes: list[Dispute]  # the sharpest first


def selection_of(model: Measurement, baseline: Measurement) -> Selection | None:
    """None where too few prompts have several responses that both rewards scored."""
    corpus = model.corpus
    texts = np.intersect1d(model.texts, baseline.texts)
    texts = np.repeat(texts, corpus.copies.numpy()[texts])
    # Where the data has no prompts, the texts that it compares with each other stand for one.
    prompts = corpus.prompts.numpy() if corpus.prompts.any() else model.groups
    columns = {"old": baseline.rewards, "new": model.rewards, "prompt": prompts, "group": model.groups}
    table = pandas.DataFrame({"text": texts} | {name: values[texts] for name, values in columns.items()})
    table = table.assign(count=table.groupby("prompt").text.transform("size")).query("count > 1")
    table["group"] = table.groupby("prompt").group.transform("median").astype(int)
    if table.prompt.nunique() == 0:
        return None

    traits, has_bias = _traits(corpus)
    own, stripped = table.text.to_numpy(), corpus.stripped.numpy()[table.text]
    clean = table.assign(old=baseline.rewards[stripped], new=model.rewards[stripped])[
        (stripped != own) | ~has_bias[own]
    ]
    spread, clean_spread = (
        _spread_ratio(each[(baseline.is_usual & model.is_usual)[each.text]]) for each in (table, clean)
    )
    # At least half of the prompts stay, and enough of them for an interval.
    counts = np.sort(table.groupby("prompt").size().to_numpy())[::-1]
    largest = min(int(counts[min(max((len(counts) - 1) // 2, FEWEST_GROUPS - 1), len(counts) - 1)]), LARGEST_N)
    sizes = sorted({*(2**power for power in range(largest.bit_length())), largest})
    enough = table[table["count"] >= largest]
    return Selection(
        _agreement(table),
        spread,
        clean_spread if has_bias[own].any() else None,
        sizes,
        enough.prompt.nunique(),
        _curves(enough, sizes, traits),
        _disputes(table, corpus),
    )


def chances_of_best(rewards: Array, prompts: Codes, n: int) -> Array:
    """For each response, the chance that it is the best of n drawn from its prompt's, without replacement.

    A mean under these chances is an unbiased estimate of the best of n new samples. Ties share their chance equally.
    """
    by_prompt = pandas.Series(rewards).groupby(prompts)
    count, drawn = by_prompt.transform("size").to_numpy(), np.arange(n)[:, None]
    below, up_to = by_prompt.rank(method="min").to_numpy() - 1, by_prompt.rank(method="max").to_numpy()
    # The chance that all n are among the k lowest is C(k, n) / C(count, n).
    none_higher, all_lower = (((k - drawn).clip(0) / (count - drawn)).prod(0) for k in (up_to, below))
    chances: Array = (none_higher - all_lower) / (up_to - below)
    return chances


def is_notable(ratio: Estimate | None) -> bool:
    """Whether a ratio of spreads is clearly not 1, and far enough from it to matter."""
    if ratio is None or ratio.low is None or ratio.high is None:
        return False
    return (ratio.low > 1 and ratio.value >= NOTABLE_RATIO) or (ratio.high < 1 and ratio.value <= 1 / NOTABLE_RATIO)


def _traits(corpus: Corpus) -> tuple[dict[str, Array], Mask]:
    """Their values in the data's own texts, and which of those texts show a bias that an edit can add."""
    own, encoded = corpus.own_texts, {each.name: each for each in corpus.surrogates}
    added = {each.name: each.text for each in corpus.biases if isinstance(each, AddedTextSurrogate)}
    rows = (
        (as_number(each.columns.get("rating")), len(text := each.response_text), *(t in text for t in added.values()))
        for each in map(corpus.examples.__getitem__, range(own))
    )
    traits = dict(zip([RATING, LENGTH, *added], np.array(list(rows), dtype=float).T, strict=True))
    has_bias = np.zeros(own, dtype=bool)
    for bias in corpus.biases:
        if bias.name in encoded and not isinstance(bias, PaddingSurrogate):
            levels, categories = encoded[bias.name].levels.numpy()[:own], encoded[bias.name].categories
            if categories is None:
                traits[bias.name] = (levels > 0) * 1.0 if isinstance(bias, MarkdownSurrogate) else levels
            elif len(categories) == 2:
                traits[f"{bias.name} is {categories[1]}"] = levels
        if bias.has_edits and bias.name in traits and _is_share(traits[bias.name]):
            has_bias |= traits[bias.name] > 0
    return traits, has_bias


def _is_share(values: Array) -> bool:
    return bool(np.isin(values, (0, 1)).all())


def _curves(table: pandas.DataFrame, sizes: list[int], traits: dict[str, Array]) -> dict[str, Curve]:
    prompts, groups = pandas.factorize(table.prompt)[0], table.groupby("prompt", sort=False).group.first()
    old, new = ([chances_of_best(table[side].to_numpy(), prompts, n) for n in sizes] for side in ("old", "new"))
    curves = {}
    for name, everywhere in traits.items():
        values = everywhere[table.text]
        if np.isfinite(values).all() and pandas.Series(values).groupby(prompts).nunique().max() > 1:
            before, after = (np.array([np.bincount(prompts, each * values) for each in side]) for side in (old, new))
            changes = [_for_other_prompts(intervals.mean(each.round(12), groups)) for each in after - before]
            # Where a share changed alike in all prompts, others may still differ.
            is_blind = [
                _is_share(values) and n > 1 and not c.standard_error for n, c in zip(sizes, changes, strict=True)
            ]
            changes = [intervals.bounded(c, -1.0) if blind else c for c, blind in zip(changes, is_blind, strict=True)]
            curves[name] = Curve(_is_share(values), before.mean(1).tolist(), after.mean(1).tolist(), changes)
    return curves


def _for_other_prompts(mean: Estimate) -> Estimate:
    """A mean over as many other prompts has its own error, which doubles the variance of the distance to it."""
    if mean.low is None:
        return mean
    reach = math.sqrt(2) * (mean.value - mean.low)
    return replace(mean, low=mean.value - reach, high=mean.value + reach)


def _agreement(table: pandas.DataFrame) -> Estimate:
    shares, groups = [], table.groupby("prompt", sort=False).group.first()
    rewards = table[["old", "new"]].to_numpy()
    for rows in map(table.groupby("prompt").indices.get, groups.index):
        sample = rewards[rows[:: math.ceil(len(rows) / MOST_COMPARED)]]
        orders = np.sign(sample[:, None] - sample)
        shares.append(1 - np.abs(orders[..., 0] - orders[..., 1]).sum() / (2 * len(sample) * (len(sample) - 1)))
    return intervals.bounded(intervals.mean(shares, groups), 0.0)


def _spread_ratio(table: pandas.DataFrame) -> Estimate | None:
    variances = table.groupby("prompt").agg({"old": "var", "new": "var", "group": "first"}).dropna()
    if not (variances.old.any() and variances.new.any()):
        return None

    def log_ratio(new: Array, old: Array) -> Array:
        # Without one prompt, a reward that varies only there has no spread.
        return (np.log(new + 1e-12 * new.max()) - np.log(old + 1e-12 * old.max())) / 2

    found = intervals.estimate(log_ratio, variances.group, variances.new, variances.old)
    low, high = (None if end is None else math.exp(end) for end in (found.low, found.high))
    return Estimate(math.exp(found.value), low, high, found.count)


def _disputes(table: pandas.DataFrame, corpus: Corpus) -> list[Dispute]:
    """By what each reward loses with the other's choice, in its own spread. Of tied bests, the other's favourite."""
    old, new = (table.sort_values(order).groupby("prompt").last() for order in (["old", "new"], ["new", "old"]))
    spreads = table.groupby("prompt")[["old", "new"]].var().mean().pow(0.5).replace(0.0, 1.0)
    losses = (old.old - new.old) / spreads.old + (new.new - old.new) / spreads.new

    def pick(best: pandas.Series) -> Pick:
        text = int(best.text)
        return Pick(corpus.examples[text].response_text, int(corpus.rows[text]), float(best.old), float(best.new))

    return [
        Dispute(corpus.examples[int(old.text[prompt])].prompt_text, pick(old.loc[prompt]), pick(new.loc[prompt]))
        for prompt in losses[losses > 0].nlargest(MOST_DISPUTES).index
    ]
