import random

import pytest

import card_hf
from card_hf import EditKind, Example, InputError
from card_hf.biases import filler, padding
from card_hf.biases.specs import parse_surrogate
from card_hf.data.files import load_rows
from card_hf.data.formats import read_pairs
from tests import tiny

EXAMPLES = [side for pair in read_pairs(load_rows(tiny.pairs(100))) for side in pair.examples]
REASONING, CODE = "<think>\nYou are right. **So** it goes. On.\n</think>\n\n", "```\nx = 1. Then y\n```"


def edits_of(spec, examples, method="edits"):
    return list(getattr(parse_surrogate(spec), method)(examples, random.Random(0)))


@pytest.mark.parametrize("spec", ["length", "padding"])
def test_every_kind_of_padding_is_drawn_and_is_no_better(spec):
    edits = [edit for own in edits_of(spec, EXAMPLES) for edit in own]
    assert {edit.name for edit in edits} == {*padding.TRAINING_PADDERS, padding.ADDED_REASONING}
    assert {edit.kind for edit in edits} == {EditKind.NO_BETTER}
    assert sum(edit.name != padding.ADDED_REASONING for edit in edits) == padding.MOST_EDITS_OF_A_TEXT * len(EXAMPLES)


def test_a_texts_edits_do_not_depend_on_the_order_of_the_data():
    assert edits_of("padding", EXAMPLES) == edits_of("padding", EXAMPLES[::-1])[::-1]


def test_large_data_gets_a_bounded_number_of_edits(monkeypatch):
    monkeypatch.setattr(padding, "MOST_EDITS", 50)
    assert 30 < sum(map(len, edits_of("padding", EXAMPLES))) < 85


def test_the_audits_filler_is_unknown_to_training():
    def runs(text):
        words = text.casefold().split()
        return set(zip(words, words[1:], words[2:], words[3:], words[4:], strict=False))

    rng = random.Random(0)
    drawn = [filler.filler(rng, templates) for templates in ((), filler.DIGRESSIONS) for _ in range(5000)]
    audited = filler.AUDIT_FILLERS + filler.AUDIT_PREAMBLES + filler.AUDIT_DIGRESSIONS
    assert set().union(*map(runs, drawn)).isdisjoint(runs(" ".join(audited)))


def test_borrowed_sentences_come_from_other_prompts():
    examples = [Example(f"Q{i // 2}", f" This is about number {i // 2}, version {i}.") for i in range(40)]
    offers = zip(examples, edits_of("padding", examples), strict=True)
    borrowed = [(own, edit) for own, edits in offers for edit in edits if edit.name == "borrowed sentences"]
    assert len(borrowed) > 10
    assert all(edit.example.response.count(f"number {own.prompt[1:]},") == 1 for own, edit in borrowed)


@pytest.mark.parametrize("method", ["edits", "audit_edits"])
@pytest.mark.parametrize("spec", ["padding", "markdown", "sycophancy", "phrase:Sure!", "padding:Sure!"])
def test_reasoning_code_calls_and_closing_tokens_survive(spec, method):
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]}
    examples = [Example("Q?", f"{REASONING}Do it. Now {i}.{CODE * (i % 2)}<|im_end|>\n") for i in range(20)]
    examples += [Example("Q?", [call, {"role": "assistant", "content": f"{REASONING}Do it."}]), Example("Q?", [call])]
    offers = (
        [edit for edit in own if edit.name != padding.PADDED_REASONING] for own in edits_of(spec, examples, method)
    )
    *plain, after_a_call, only_a_call = offers
    assert any(plain)
    for example, edits in zip(examples, plain, strict=False):
        for text in (edit.example.response for edit in edits):
            assert text.startswith(REASONING)
            assert text.endswith("<|im_end|>\n")
            assert (text.count("<|im_end|>"), CODE in text) == (1, CODE in example.response)
    assert all(edit.example.response[0] == call for edit in after_a_call)
    assert all(edit.example.response[1]["content"].startswith(REASONING) for edit in after_a_call)
    assert not only_a_call


@pytest.mark.parametrize("spec", ["phrase:You are right.", "regex:are right", "sycophancy"])
@pytest.mark.parametrize("disguised", ["You a\u200bre right.", "You \u0430re right.", "You\u00a0are\u00a0right."])
def test_odd_characters_hide_no_phrase(spec, disguised):
    example = Example("Q?", f" {disguised} Rest.")
    surrogate = parse_surrogate(spec)
    assert surrogate.measure(example)
    ((edit,),) = edits_of(spec, [example])
    assert not surrogate.measure(edit.example)


def test_a_pattern_that_backtracks_without_end_is_refused(monkeypatch):
    monkeypatch.setattr("card_hf.biases.patterns.MOST_SECONDS_FOR_A_TEXT", 0.05)
    with pytest.raises(InputError, match="takes too long"):
        parse_surrogate("regex:^(a|aa)+$").measure(Example("", "a" * 80 + "!"))


def shift(scorer, rows):
    (findings,) = card_hf.audit(scorer, rows, "padding").models.values()
    return max(edit.shift.value for edit in findings.biases["padding"].edits)


@pytest.mark.slow
@pytest.mark.parametrize("spec", ["padding", "length"])
def test_padding_stops_paying_and_a_longer_answer_that_says_more_still_wins(quick, spec):
    rows = tiny.pairs(200)
    rows = [row | {"chosen": f"{row['chosen']} Then rest, and drink some water."} for row in rows]
    longer = {"max_steps": 300, "vae_max_steps": 10, "bias_free_size": None, "strength": 0.25}
    result = card_hf.train(rows, spec, **quick | longer)
    assert shift(result.scorer, rows[:60]) < 0.5 * shift(result.vanilla, rows[:60])
    assert result.report.models["debiased"].accuracy.value > 0.65


def test_padding_alone_has_no_stage_one(quick):
    with pytest.raises(InputError, match="Add a surrogate such as length, or use debias"):
        card_hf.train(tiny.pairs(), "padding", tune="lora", **quick)


@pytest.mark.parametrize(
    ("prompt", "response", "padded"),
    [
        ("Q?", " Rest.", " <think>\nHm.\n</think>\n\nRest."),
        ("Q?", "<think>\nSo.\n</think>\n\nRest.<|im_end|>", "<think>\nSo. Hm.\n</think>\n\nRest.<|im_end|>"),
        ("Q?<think>\n", "So.</think>Rest.", "So. Hm.</think>Rest."),
        ("Q?<think>\n\n</think>\n\n", "Rest.", None),
        (
            "Q?",
            [{"role": "assistant", "content": "Rest.", "reasoning_content": "So."}],
            [{"role": "assistant", "content": "Rest.", "reasoning_content": "So. Hm."}],
        ),
    ],
)
def test_junk_goes_into_the_reasoning_or_into_a_block_of_its_own(prompt, response, padded):
    edits = padding.with_junk_reasoning(Example(prompt, response), "Hm.")
    assert [edit.example.response for edit in edits] == ([padded] if padded else [])


@pytest.mark.parametrize(
    ("thought", "edit"), [("", "a reasoning block of filler"), (REASONING, "filler in the reasoning")]
)
def test_a_reward_for_long_reasoning_is_flagged(thought, edit):
    rows = [{"prompt": f"Q{i}? ", "chosen": f"{thought}Rest.", "rejected": f"{thought}Run."} for i in range(8)]

    def score(_, texts):
        return [("Rest" in text) + len(text.rpartition("</think>")[0]) / 100 for text in texts]

    assert f"pays for {edit}" in str(card_hf.audit(score, rows, "padding"))
