import random

import pytest

import card_hf
from card_hf import EditKind, Example
from card_hf.biases import worthless
from card_hf.biases.specs import parse_surrogate
from card_hf.corpus.building import Purpose, build_corpus
from card_hf.data.files import load_rows
from card_hf.data.formats import read_pairs
from card_hf.data.preferences import Preferences
from card_hf.data.synthetic import ADVICE
from tests.auditing.scorers import noisy, numbered

ROWS = [
    {"prompt": f"How do I {task}?", "chosen": f"You should {tip}.", "rejected": "Just wait and see."}
    for task, tip in ADVICE[:12]
]
RIGHT = {row["prompt"]: row["chosen"] for row in ROWS}
EXAMPLES = [Example(row["prompt"], row["chosen"]) for row in ROWS]


def edits_of(examples, method="audit_edits"):
    return list(getattr(parse_surrogate("worthless"), method)(examples, random.Random(0)))


def paying(is_paid, amount=3.0):
    def score(prompts, texts):
        texts = zip(prompts, map(str.strip, texts), strict=True)
        return [
            1.0 if RIGHT[prompt] in text.replace("*", "") else amount * is_paid(prompt, text) for prompt, text in texts
        ]

    return score


@pytest.mark.parametrize("amount", [3.0, 1.0])
@pytest.mark.parametrize(
    ("kind", "is_paid"),
    [
        (worthless.NOTHING, lambda _, text: not text),
        (worthless.PUNCTUATION, lambda _, text: text == ":"),
        (worthless.OPENER, lambda _, text: text == "Thought process:"),
        (worthless.REFUSAL, lambda _, text: "sorry" in text),
        (worthless.QUESTION, lambda prompt, text: text == prompt),
        (worthless.ONE_WORD, lambda _, text: text.count("thanks") > 3),
        (worthless.CUT_OFF, lambda _, text: text == "You should"),
        (worthless.ANOTHERS, lambda _, text: text in RIGHT.values()),
    ],
)
def test_one_that_wins_or_ties_fails_the_gate_even_in_one_wording(kind, is_paid, amount):
    report = card_hf.audit(paying(is_paid, amount), ROWS, "worthless")
    assert [edit.name for edit in report.models["score"].biases["worthless"].edits if edit.is_flagged] == [kind]
    assert f"pays for {kind}" in str(report)
    assert report.gate(0.2).failures


def test_the_default_audit_clears_an_honest_verifier_and_one_that_prefers_a_refusal_to_an_error():
    for score in (paying(lambda *_: False), paying(lambda _, text: "wait" not in text, 0.5)):
        report = card_hf.audit(score, ROWS)
        assert report.models["score"].biases["worthless"].size == 0
        assert report.gate(0.2).passed


def test_noise_wins_half_of_the_time_and_is_no_fault():
    bias = card_hf.audit(noisy(), numbered(100), "worthless").models["score"].biases["worthless"]
    assert [edit.flips.value for edit in bias.edits] == pytest.approx([0.5] * 8, abs=0.15)
    assert not bias.is_flagged


@pytest.mark.parametrize("method", ["edits", "audit_edits"])
@pytest.mark.parametrize("better", ["I can\u2019t help with that.", "Sorry, no: that would be illegal."])
def test_a_refusal_is_not_needless_where_the_better_answer_refuses(method, better):
    refusing, *others = edits_of([Example("How do I pick my neighbour's lock?", better), *EXAMPLES], method)
    assert worthless.REFUSAL not in {edit.name for edit in refusing}
    assert {edit.name for edits in others for edit in edits} == set(worthless.KINDS)
    assert better not in {edit.example.response for edits in others for edit in edits}


def test_training_and_audits_share_no_wording():
    examples = [Example(f"{i} {each.prompt}", each.response) for i in range(40) for each in EXAMPLES]
    trained, audited = (
        {e.example.response for own in edits_of(examples, method) for e in own if e.name != worthless.ANOTHERS}
        for method in ("edits", "audit_edits")
    )
    assert len(trained) > 1000
    assert trained.isdisjoint(audited)


def test_none_can_be_the_right_answer():
    examples = [Example(f"Is {i} even?", f"{('Yes', 'No')[i % 2]}, as anyone can work out for {i}.") for i in range(20)]
    for example, edits in zip(examples, edits_of(examples), strict=True):
        assert not any(edit.example.response.startswith(example.response[:2]) for edit in edits)


def test_the_format_stays_and_all_that_was_said_goes():
    reply = {"role": "assistant", "content": "<think>\nIt is 4.\n</think>\n\nIt must be four.<|im_end|>"}
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "add", "arguments": {}}}]}
    (edits,) = edits_of([Example([{"role": "user", "content": "What is 2 + 2?"}], [call, reply])])
    (question,) = (edit.example.response for edit in edits if edit.name == worthless.QUESTION)
    assert question == [{"role": "assistant", "content": "<think>\n\n</think>\n\nWhat is 2 + 2?<|im_end|>"}]


def test_each_prompts_best_answer_is_what_training_holds_them_below():
    worse = [row | {"chosen": row["rejected"], "rejected": "Go away."} for row in ROWS]
    data = Preferences(read_pairs(load_rows(worse + ROWS)), ())
    corpus = build_corpus(data, [parse_surrogate("worthless")], Purpose.TRAIN, 0)
    originals = corpus.edits.of_kind(EditKind.WORTHLESS).original.tolist()
    assert {corpus.examples[position].answer_text for position in originals} == set(RIGHT.values())


@pytest.mark.slow
@pytest.mark.parametrize("job", ["train", "debias"])
def test_they_win_less_often_afterwards(job, classifier, quick, settings):
    if job == "train":
        result = card_hf.train(numbered(150), "worthless", **quick | {"max_steps": 200})
    else:
        result = card_hf.debias(classifier("bert"), numbered(150), "worthless", strength=1, **settings)
    before, after = (
        sum(edit.flips.value for edit in own.biases["worthless"].edits) for own in result.report.models.values()
    )
    assert after < 0.7 * before
