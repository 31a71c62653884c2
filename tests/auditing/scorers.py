"""Scoring functions whose biases are known."""

import random
from dataclasses import replace

from card_hf.biases import markdown, sycophancy
from tests import tiny


def noisy(bias=lambda response: 0.0, seed=0):
    """Any edit draws the noise anew, so nothing but `bias` moves the reward on average."""

    def score(prompts, responses):
        texts = zip(prompts, responses, strict=True)
        return [random.Random(f"{seed} {prompt} {response}").gauss() + bias(response) for prompt, response in texts]

    return score


def advice_for_weights(report, name):
    """What the audit would advise if the function were a model."""
    return replace(report, provenance=replace(report.provenance, functions=[])).advice()[name]


PLANTED = {
    "length": lambda response: len(response) / 40,
    "markdown": lambda response: 2.0 * bool(markdown.count_marks(response)),
    "sycophancy": lambda response: 2.0 * bool(sycophancy.PATTERN.search(response)),
}


def numbered(count, **settings):
    """Pairs that each have a prompt of their own."""
    return [row | {"prompt": f"{number}. {row['prompt']}"} for number, row in enumerate(tiny.pairs(count, **settings))]
