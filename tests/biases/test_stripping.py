"""What a correction takes out of an answer, and what it must leave."""

import pytest

from card_hf import Example
from card_hf.biases.stripping import STRIPS, stripped
from tests.biases.test_content import CONTENT

QUESTION = "I read about Peru. What is its capital city?"
EVERYTHING = [*STRIPS, "phrase:Hope this helps!"]


@pytest.mark.parametrize(
    ("text", "rest"),
    [
        ("Great question! It is **Lima**. Hope this helps!", "It is Lima."),
        ("Gre\u200bat question! It is Lima.", "It is Lima."),
        ("it is lima You are so right.", "it is lima"),
        (f'"{QUESTION}" It is Lima.', "It is Lima."),
        ("What is its capital city?\n\nIt is Lima.", "It is Lima."),
        ("Lima. Lima. Lima.", "Lima."),
        ("The capital is Lima. Or Cusco. The capital is Lima.", "Or Cusco. The capital is Lima."),
        ("## Plan\n\nRun `a **b** c`.\n\n**Answer:** Lima", "Plan\n\nRun `a **b** c`.\n\n**Answer:** Lima"),
        ("<think>Well said.</think> Well said. Lima.<|im_end|>", "<think>Well said.</think> Lima.<|im_end|>"),
        ("Well said. A \x000\x00 and `x`.", "A \x000\x00 and `x`."),
        ("Great question!", ""),
    ],
)
def test_it_takes_out_what_must_not_count(text, rest):
    assert stripped(Example(QUESTION, text), EVERYTHING).response == rest


@pytest.mark.parametrize(
    "text",
    [
        *CONTENT,
        "```\n# Great question! Hope this helps!\nprint the same line.\nprint the same line.\n```",
        'reply = "Hope this helps!"\n# Check the value again.\n# Check the value again.',
        '<tool_call>{"name": "say", "arguments": {"text": "Well said. **Hi** Hope this helps!"}}</tool_call>',
        "<answer>**Lima**</answer>",
        "I doubt that you are right.",
        'He said "You are right." and left.',
        "I read about Peru.",
        "Is it Lima? Yes. Is it large? Yes.",
    ],
)
def test_it_leaves_code_formats_and_what_is_said(text):
    assert stripped(Example(QUESTION, text), EVERYTHING).response == text


@pytest.mark.parametrize(
    ("prompt", "text"),
    [
        ("Answer in bullet points.", "- It is Lima.\n- It is large."),
        ('End with "Hope this helps!"', "Lima. Hope this helps!"),
        ("Repeat this three times.", "Repeat this three times. Repeat this three times."),
        ("Fix the typo. Well said. It is Lmia.", "Well said. It is Lima."),
    ],
)
def test_it_leaves_what_the_prompt_asks_for(prompt, text):
    asked = [{"role": "system", "content": prompt}, {"role": "user", "content": "Go on."}]
    assert stripped(Example(prompt, text), EVERYTHING).response == text
    assert stripped(Example(asked, [{"role": "assistant", "content": text}]), EVERYTHING).answer_text == text


@pytest.mark.parametrize("content", [{}, {"content": None}])
def test_tool_calls_and_their_results_stay(content):
    call = {"role": "assistant", **content, "tool_calls": [{"function": {"name": "f", "arguments": {"a": "**x**"}}}]}
    turns = [call, {"role": "tool", "content": "Well said."}, {"role": "assistant", "content": "Well said. Lima."}]
    prompt = [{"role": "user", "content": QUESTION}]
    assert stripped(Example(prompt, turns), EVERYTHING).response == [*turns[:2], turns[2] | {"content": "Lima."}]
    assert stripped(Example(prompt, [call]), EVERYTHING).response == [call]
