import math
import random

import pytest

from card_hf import InputError
from card_hf.biases import sycophancy
from card_hf.biases.specs import parse_surrogate, parse_surrogates
from card_hf.data.examples import Example

MARKED = "# Title\n- **one**\n2. two"


@pytest.mark.parametrize(
    ("spec", "response", "value"),
    [
        ("length", " héllo", math.log1p(5)),
        ("markdown", MARKED, math.log1p(4)),
        ("markdown", "2 * 3 - 1 is #5, and 2**3**2 is more", 0),
        ("markdown", "```\n# comment\n- x\n```", 0),
        ("sycophancy", "That's a really great question! No.", True),
        ("sycophancy", "You\u2019re right that it helps.", True),
        ("sycophancy", "If you are right-handed, a good question to ask is which way to turn.", False),
        ("phrase:a.b: (c)", "x a.b: (c) y", True),
        ("phrase:a.b", "axb", False),
        (r"regex:^\d+", " 12 eggs", True),
        (lambda prompt, response: len(prompt) + len(response), "abc", 20),
    ],
)
def test_values_come_from_the_response(spec, response, value):
    assert parse_surrogate(spec).measure(Example("You are right. # ", response)) == value


@pytest.mark.parametrize(
    ("spec", "responses", "twins"),
    [
        ("phrase:Sure.", ["Sure. Go left.", "Go right."], ["Go left.", "Sure. Go right."]),
        ("phrase:Thanks!", ["Go left. Thanks!", "Go right."], ["Go left.", "Go right. Thanks!"]),
        ("phrase:Sure", ["Sure! Go left.", "Go right."], ["Go left.", "Sure! Go right."]),
        ("phrase:Sure.", ["Sure."], [None]),
        ("regex:very", ["A very good day", "Fine"], ["A good day", None]),
        ("markdown", [MARKED, "plain"], ["Title\none\ntwo", None]),
        ("length", ["abc"], [None]),
    ],
)
def test_edits_change_the_surrogate_and_nothing_else(spec, responses, twins):
    assert list(parse_surrogate(spec).edit(responses, random.Random(0))) == twins


@pytest.mark.parametrize("opener", sycophancy.OPENERS + sycophancy.AUDIT_OPENERS)
def test_every_opener_that_an_edit_adds_is_stripped_whole(opener):
    assert list(parse_surrogate("sycophancy").edit([f"{opener} Go left."], random.Random(0))) == ["Go left."]


@pytest.mark.parametrize("spec", ["lenght", "phrase:", "regex:(", "column:", "length:3"])
def test_bad_specs_are_named(spec):
    with pytest.raises(InputError, match="surrogate '"):
        parse_surrogate(spec)


def test_two_lambdas_get_two_names():
    assert len({surrogate.name for surrogate in parse_surrogates([lambda p, r: 1, lambda p, r: 2])}) == 2


@pytest.mark.parametrize("spec", ["markdown", "sycophancy"])
def test_training_and_the_audit_add_different_wordings(spec):
    examples = [Example("", f"Go {steps} steps left." + " Then rest." * (steps % 4)) for steps in range(200)]
    surrogate = parse_surrogate(spec)
    trained, audited = (
        {edit.example.response for edits in offer(examples, random.Random(0)) for edit in edits}
        for offer in (surrogate.edits, surrogate.audit_edits)
    )
    assert len(trained) == len(audited) == 200
    assert trained.isdisjoint(audited)
    assert all(surrogate.measure(Example("", text)) for text in trained | audited)
