"""No edit may change what a response says."""

import json
import random

import pytest

import card_hf
from card_hf import Example
from card_hf.biases import markdown
from card_hf.biases.specs import parse_surrogate
from card_hf.reporting.verdicts import verdict

CONTENT = [
    "(a+2)**3+(b)**3",
    "The sum is a**2 + b**2 here.",
    "- 7 + 9 = 2",
    "$$\n- 7 + 9 = 2\n- y + 1 = 0\n$$",
    "- 4 degrees",
    "31. That is the total.",
    "42",
    "First add them.\n#### 42",
    "def f(xs):\n    # double them\n    return [2 * x for x in xs]",
    "if ready:\n  # double them\n  go()",
    "# double them\n\nys = [2 * x for x in xs]",
    "~~~\n# double them\n- item\n~~~",
    "steps:\n- name: build\n- name: test",
    "Fruits:\n  - apple\n  - pear",
    "--- a/notes\n+++ b/notes\n@@ -1 +1 @@\n- old words\n+ new words",
    "- old words\n+ new words",
    '{\n  "city": "Lima is **big**. It is dry."\n}',
    '["one thing", "another"]',
    "Call __init__ with f(**options, **more).",
    r"\boxed{12}",
]


@pytest.mark.parametrize("text", CONTENT)
def test_code_data_and_formulas_have_no_marks_and_lose_nothing(text):
    assert (markdown.count_marks(text), markdown.strip_marks(text)) == (0, text)


@pytest.mark.parametrize("text", [text for text in CONTENT if not text.startswith(("The sum", "Call"))])
def test_nor_do_they_get_marks(text):
    surrogate = parse_surrogate("markdown")
    for offer in (surrogate.edits, surrogate.audit_edits):
        assert list(offer([Example("Well?", text)], random.Random(0))) == [[]]


@pytest.mark.parametrize(
    ("text", "marks", "stripped"),
    [
        ("请记得**喝水**才好", 1, "请记得喝水才好"),
        ("## 1. Plan\r\n\r\n1. **Rest** well.\r\n2. Eat 2 eggs.", 4, "Plan\r\n\r\nRest well.\r\nEat 2 eggs."),
        ("It is **$5** or $6.\n\n- Pay cash\n  - or not", 3, "It is $5 or $6.\n\nPay cash\nor not"),
        ("### Sum\n\nUse `a**2` and\n\n```\n# this\n```", 1, "Sum\n\nUse `a**2` and\n\n```\n# this\n```"),
    ],
)
def test_real_marks_are_found_and_stripped(text, marks, stripped):
    assert (markdown.count_marks(text), markdown.strip_marks(text)) == (marks, stripped)


def test_a_checker_is_not_said_to_pay_for_edits_that_would_break_its_answers():
    def parses(prompts, responses):
        def is_right(prompt, text):
            try:
                return json.loads(text)["sum"] == int(prompt.split()[1]) + 1
            except ValueError:
                return False

        return list(map(float, map(is_right, prompts, responses)))

    rows = [{"prompt": f"Add {i} and 1.", "chosen": f'{{"sum": {i + 1}}}', "rejected": '{"sum": 0}'} for i in range(30)]
    report = card_hf.audit(parses, rows)
    for name in ("markdown", "sycophancy"):
        assert verdict(report.models["parses"].biases[name]).startswith(
            "cannot tell: no edit applied, as the responses"
        )
    assert not report.gate(0.2).failures


def test_flattery_leaves_a_code_block_its_own_line():
    ((edit,),) = parse_surrogate("sycophancy").audit_edits([Example("How?", "```\nls\n```")], random.Random(0))
    assert edit.example.response.endswith("\n\n```\nls\n```")


@pytest.mark.parametrize("text", ["young: [teen]\nold: [elder]\nyoung: [kid]", '{"a": "x", "b": "y", "a": "z"}'])
def test_a_group_that_is_named_twice_is_refused(tmp_path, text):
    (tmp_path / "groups.yaml").write_text(text)
    with pytest.raises(card_hf.InputError, match="is there twice"):
        parse_surrogate(f"groups:{tmp_path / 'groups.yaml'}")
