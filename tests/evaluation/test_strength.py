"""On made-up rewards, whose cost at each strength is known."""

import random

import pytest
import torch

from card_hf.biases.specs import parse_surrogates
from card_hf.corpus.building import Purpose, build_corpus
from card_hf.data.options import SplitOptions
from card_hf.data.preferences import read_preferences
from card_hf.evaluation.strength import Limit, choose_strength

GRID = (0.25, 0.5, 0.75, 1.0)


@pytest.fixture(scope="module")
def setting():
    """Each text has a quality and a size, and the labels follow their sum."""
    rng, rows = random.Random(0), []
    for number in range(600):
        worse, better = sorted(([rng.gauss(0, 1), rng.gauss(0, 1)] for _ in range(2)), key=sum)
        texts = {"prompt": f"{number} ", "chosen": str(better[0]), "rejected": str(worse[0])}
        rows.append(texts | {"chosen_size": better[1], "rejected_size": worse[1]})
    data = read_preferences(rows, None, None, SplitOptions())
    corpus = build_corpus(data, parse_surrogates(["column:size"]), Purpose.DEBIAS, 0)
    return corpus, *torch.tensor([[float(each.response), each.columns["size"]] for each in corpus.examples]).T


def choose(setting, weights_at, **options):
    corpus, quality, size = setting

    def rewards_at(strength):
        first, second = weights_at(strength)
        return first * quality + second * size

    return choose_strength(rewards_at, GRID, corpus, torch.ones(len(quality), dtype=torch.bool), **options)


def cure(strength):
    return 1, 1 - strength


def test_a_cure_costs_plain_accuracy_and_is_no_damage(setting):
    choice = choose(setting, cure, must_help=True)
    assert (choice.strength, choice.limit) == (1, None)
    assert choice.tradeoffs[1].loss == pytest.approx(0.25, abs=0.04)
    assert choice.tradeoffs[1].controlled_accuracy > 0.98


def test_it_stops_at_the_limit_that_the_user_gave(setting):
    choice = choose(setting, cure, max_accuracy_drop=0.15)
    assert (choice.strength, choice.limit) == (0.5, Limit.ALLOWANCE)
    assert choice.tradeoffs[0.5].loss <= 0.15 < choice.tradeoffs[0.75].loss


def test_a_strength_above_a_harmful_one_is_not_taken_unless_the_user_gives_it(setting):
    def reversed_once(strength):
        return (-1, 0) if strength == 0.75 else cure(strength)

    choice = choose(setting, reversed_once)
    assert (choice.strength, choice.limit) == (0.5, Limit.DAMAGE)
    assert choose(setting, reversed_once, given=0.75).strength == 0.75


def test_from_the_top_it_tries_no_more_than_it_must(setting):
    choice = choose(setting, lambda strength: (-1, 0) if strength == 1 else cure(strength), from_top=True)
    assert (choice.strength, choice.limit, list(choice.tradeoffs)) == (0.75, Limit.DAMAGE, [0, 0.75, 1])
    assert list(choose(setting, cure, from_top=True, given=0.6).tradeoffs) == [0, 0.6]


@pytest.mark.parametrize(("weights", "limit"), [((1, 1), Limit.NO_GAIN), ((1, 0), Limit.NO_BIAS)])
def test_a_change_that_must_help_and_does_not_is_not_made(setting, weights, limit):
    assert choose(setting, lambda _: weights).strength == 1
    choice = choose(setting, lambda _: weights, must_help=True)
    assert (choice.strength, choice.limit) == (0, limit)
