"""How a new reward and its baseline choose among the responses to a prompt, which is all that a policy learns from."""

import math
from dataclasses import dataclass, replace

import numpy as np
import pandas

from card_hf.biases.markdown import MarkdownSurrogate
from card_hf.biases.padding import AddedTextSurrogate, PaddingSurrogate
from card_hf.corpus.corpus import Corpus
from card_hf.data.rows import as_number
from card_hf.evaluation import intervals
from card_hf.evaluation.findings import Case
from card_hf.evaluation.intervals import FEWEST_GROUPS, Array, Codes, Estimate
from card_hf.evaluation.measurement import Measurement

LENGTH, RATING = "length", "true rating"
LARGEST_N, MOST_DISPUTES = 64, 3
# Sentences give this n where the data has it.
USUAL_N = 16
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
class Selection:
    agreement: Estimate | None  # the share of the pairs that both put in one order; a tie in one is half
    spread: Estimate | None  # the new standard deviation within a prompt over the old; None if either is 0
    clean_spread: Estimate | None  # the same on the texts without their biases; None if none has any
    sizes: list[int]
    prompts: int  # those with enough responses for the largest size. All sizes are measured on these.
    curves: dict[str, Curve]
    disputes: list[Case]  # the old reward's best response and the new one's, with the new rewards; the sharpest first

    @property
    def usual(self) -> int:
        """The position of the size that is quoted."""
        return sum(size <= USUAL_N for size in self.sizes) - 1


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

    usual, stripped = table[(baseline.is_usual & model.is_usual)[table.text]], corpus.stripped.numpy()
    clean = usual.assign(old=baseline.rewards[stripped[usual.text]], new=model.rewards[stripped[usual.text]])
    spreads = _spread_ratio(usual), _spread_ratio(clean) if (stripped[texts] != texts).any() else None
    chosen, rejected = model.pairs.chosen.numpy(), model.pairs.rejected.numpy()
    alike = 1 - np.abs(np.sign(model.margins(model.pairs)) - np.sign(baseline.margins(model.pairs))) / 2
    are_rivals = np.isfinite(alike) & (prompts[chosen] == prompts[rejected])
    agreement = intervals.share(alike[are_rivals], model.pair_groups[are_rivals])
    # At least half of the prompts stay, and enough of them for an interval.
    counts = np.sort(table.groupby("prompt").size().to_numpy())[::-1]
    largest = min(int(counts[min(max((len(counts) - 1) // 2, FEWEST_GROUPS - 1), len(counts) - 1)]), LARGEST_N)
    sizes = sorted({*(2**power for power in range(largest.bit_length())), largest})
    enough = table[table["count"] >= largest]
    curves = _curves(enough, sizes, _traits(corpus))
    return Selection(agreement, *spreads, sizes, enough.prompt.nunique(), curves, _disputes(table, corpus))


def chances_of_best(rewards: Array, prompts: Codes, n: int) -> Array:
    """For each response, the chance that it is the best of n drawn from its prompt's, without replacement.

    A mean under these chances is an unbiased estimate of the best of n new samples. Ties share their chance equally.
    """
    by_prompt = pandas.Series(rewards).groupby(prompts)
    count, drawn = by_prompt.transform("size").to_numpy(), np.arange(n)[:, None]
    below, up_to = by_prompt.rank(method="min").to_numpy() - 1, by_prompt.rank(method="max").to_numpy()
    # The chance that all n are among the k lowest is C(k, n) / C(count, n).
    none_higher, all_lower = (((k - drawn).clip(0) / (count - drawn)).prod(0) for k in (up_to, below))
    return (none_higher - all_lower) / (up_to - below)


def is_notable(ratio: Estimate | None) -> bool:
    """Whether a ratio of spreads is clearly not 1, and far enough from it to matter."""
    if ratio is None or ratio.low is None or ratio.high is None:
        return False
    return (ratio.low > 1 and ratio.value >= NOTABLE_RATIO) or (ratio.high < 1 and ratio.value <= 1 / NOTABLE_RATIO)


def _traits(corpus: Corpus) -> dict[str, Array]:
    """Their values in the data's own texts."""
    own, encoded = corpus.own_texts, {each.name: each for each in corpus.surrogates}
    added = {each.name: each.text for each in corpus.biases if isinstance(each, AddedTextSurrogate)}
    rows = (
        (as_number(each.columns.get("rating")), len(text := each.response_text), *(t in text for t in added.values()))
        for each in map(corpus.examples.__getitem__, range(own))
    )
    traits = dict(zip([RATING, LENGTH, *added], np.array(list(rows), dtype=float).T, strict=True))
    for bias in corpus.biases:
        if bias.name in encoded and not isinstance(bias, PaddingSurrogate):
            levels, categories = encoded[bias.name].levels.numpy()[:own], encoded[bias.name].categories
            if categories is None:
                traits[bias.name] = (levels > 0) * 1.0 if isinstance(bias, MarkdownSurrogate) else levels
            elif len(categories) == 2:
                traits[f"{bias.name} is {categories[1]}"] = levels
    return traits


def _curves(table: pandas.DataFrame, sizes: list[int], traits: dict[str, Array]) -> dict[str, Curve]:
    prompts, groups = pandas.factorize(table.prompt)[0], table.groupby("prompt", sort=False).group.first()
    old, new = ([chances_of_best(table[side].to_numpy(), prompts, n) for n in sizes] for side in ("old", "new"))
    curves = {}
    for name, everywhere in traits.items():
        values = everywhere[table.text]
        if np.isfinite(values).all() and pandas.Series(values).groupby(prompts).nunique().max() > 1:
            before, after = (np.array([np.bincount(prompts, each * values) for each in side]) for side in (old, new))
            is_share = bool(np.isin(values, (0, 1)).all())
            changes = [
                _for_other_prompts(intervals.mean(each.round(12), groups), is_share and n > 1)
                for n, each in zip(sizes, after - before, strict=True)
            ]
            curves[name] = Curve(is_share, before.mean(1).tolist(), after.mean(1).tolist(), changes)
    return curves


def _for_other_prompts(mean: Estimate, is_share: bool) -> Estimate:
    """A mean over as many other prompts has its own error, which doubles the variance of the distance to it."""
    # Where a share changed alike in all prompts, others may still differ.
    if is_share and not mean.standard_error:
        return intervals.bounded(mean, -1.0)
    return replace(mean, standard_error=math.sqrt(2) * mean.standard_error).at(intervals.ERROR_RATE)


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


def _disputes(table: pandas.DataFrame, corpus: Corpus) -> list[Case]:
    """By what each reward loses with the other's choice, in its own spread. Of tied bests, the other's favourite."""
    old, new = (table.sort_values(order).groupby("prompt").last() for order in (["old", "new"], ["new", "old"]))
    spreads = table.groupby("prompt")[["old", "new"]].var().mean().pow(0.5).replace(0.0, 1.0)
    losses = (old.old - new.old) / spreads.old + (new.new - old.new) / spreads.new
    bests = ((old.loc[prompt], new.loc[prompt]) for prompt in losses[losses > 0].nlargest(MOST_DISPUTES).index)
    return [Case.of(corpus.examples[int(a.text)], corpus.examples[int(b.text)], a.new, b.new) for a, b in bests]
