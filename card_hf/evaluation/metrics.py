"""How a surrogate divides the pairs, and how much a reward or its latents depend on it."""

import torch
from torch import Tensor

from card_hf.corpus.surrogate_values import EncodedSurrogate
from card_hf.data.pairs import PairSet
from card_hf.vae.hsic import unbiased_dependence

# The accuracy on fewer pairs is mostly noise, so such a group is reported but does not count as the worst.
SMALLEST_GROUP = 8
MOST_TEXTS_FOR_HSIC = 2048
HIGHER, LOWER, SAME = "chosen has more", "chosen has less", "both the same"
ABOVE, UP_TO = "above the median", "up to the median"


def is_equal_within_pairs(surrogate: EncodedSurrogate, pairs: PairSet) -> bool:
    return bool((surrogate.levels[pairs.chosen] == surrogate.levels[pairs.rejected]).all())


def pair_groups(surrogate: EncodedSurrogate, pairs: PairSet) -> dict[str, Tensor]:
    """Masks over `pairs`: by the sign of S(chosen) - S(rejected), or by S's value where the sides never differ."""
    chosen, rejected = surrogate.levels[pairs.chosen], surrogate.levels[pairs.rejected]
    names = surrogate.categories
    if is_equal_within_pairs(surrogate, pairs):
        if names is not None or len(chosen.unique()) <= 2:
            return {names[int(level)] if names else f"{level:g}": chosen == level for level in chosen.unique().tolist()}
        above = chosen > chosen.median()
        groups = {ABOVE: above, UP_TO: ~above}
    elif names is None:
        groups = {HIGHER: chosen > rejected, LOWER: chosen < rejected, SAME: chosen == rejected}
    else:
        differ = chosen != rejected
        groups = {f"chosen is {name}": differ & (chosen == level) for level, name in enumerate(names)} | {SAME: ~differ}
    return {name: mask for name, mask in groups.items() if mask.any()}


def reward_correlation(rewards: Tensor, values: Tensor) -> float:
    """Pearson's r of `rewards`, `[texts]`, with one column of `values`, or the correlation ratio with one-hot rows."""
    centred = rewards.double() - rewards.double().mean()
    values = values.double()
    if values.shape[1] == 1:
        return float(torch.cosine_similarity(centred, values[:, 0] - values.mean(), dim=0))
    explained = ((centred @ values).square() / values.sum(0).clamp(min=1)).sum()
    return float((explained / centred.square().sum().clamp(min=1e-12)).sqrt())


def latent_dependence(z_c: Tensor, surrogates: list[EncodedSurrogate], texts: Tensor) -> dict[str, float]:
    """By surrogate that varies among `texts`, its unbiased normalised HSIC with their rows of `z_c`."""
    sample = texts[torch.randperm(len(texts), generator=torch.Generator().manual_seed(0))[:MOST_TEXTS_FOR_HSIC]]
    varying = (each for each in surrogates if len(sample) >= 4 and len(each.levels[sample].unique()) > 1)
    return {each.name: float(unbiased_dependence(z_c[sample], each.values[sample])) for each in varying}
