"""`auto`: the biases that nobody named, from what the labels or a reward's own rankings favour."""

import random
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from card_hf.auditing.labels import examine_labels
from card_hf.biases.specs import bias_labels, found_surrogate, text_of
from card_hf.biases.surrogate import Surrogate
from card_hf.data.examples import Example
from card_hf.data.formats import Pair

# A reward's rankings have no noise, so fewer pairs show as much as the labels do.
RANKED_PAIRS = 2000


def found_in(
    pairs: Sequence[Pair],
    trusted: Sequence[Pair] = (),
    rewards: Callable[[Sequence[Example]], ArrayLike] | None = None,
    *,
    has_labels: bool = True,
    seed: int = 0,
) -> list[Surrogate]:
    """Markdown, flattery and phrases, unless the `trusted` pairs favour them as much. Labels cannot show padding."""
    rankings = [pairs] if has_labels and pairs else []
    if rewards is not None:
        rows = sorted(random.Random(seed).sample(range(len(pairs)), min(len(pairs), RANKED_PAIRS)))
        sample = [pairs[row] for row in rows]
        sides = np.asarray(rewards([side for pair in sample for side in pair.examples]), dtype=float).reshape(-1, 2)
        ranked = [
            pair if lead > 0 else replace(pair, chosen=pair.rejected, rejected=pair.chosen)
            for pair, lead in zip(sample, sides[:, 0] - sides[:, 1], strict=True)
            if abs(lead) > 0
        ]
        rankings += [ranked] if ranked else []
    specs = (spec for each in rankings for spec in examine_labels(each, trusted=trusted, seed=seed).specs)
    distinct = {text_of(spec) or spec: spec for spec in specs if spec != "padding"}
    return list(map(found_surrogate, distinct.values()))


def approved_by(trusted: Sequence[Pair]) -> set[str]:
    """The built-in surrogates that these pairs clearly favour."""
    return {each.name for each in examine_labels(trusted).tastes if each.is_favoured} if trusted else set()


def beside(named: Sequence[Surrogate], found: Sequence[Surrogate]) -> tuple[list[Surrogate], list[Surrogate]]:
    """Those to remove, which are `named` and its further wordings, and the others that were `found`."""
    taken = {text_of(each.name) or each.name for each in named}
    new = [each for each in found if (text_of(each.name) or each.name) not in taken]
    labels = bias_labels(each.name for each in (*named, *new))
    wordings = [each for each in new if labels[each.name] in {labels[own.name] for own in named}]
    return [*named, *wordings], [each for each in new if each not in wordings]
