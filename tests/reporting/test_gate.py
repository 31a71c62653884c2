import asyncio
import math

import pytest

import card_hf
from card_hf import InputError
from card_hf.commands.main import main
from tests.auditing.scorers import PLANTED, noisy, numbered


@pytest.mark.slow
def test_pure_noise_passes():
    rows = numbered(40)
    # 5% of 60 is 3, and at a threshold of 0 the gate has no slack.
    assert sum(not card_hf.audit(noisy(seed=seed), rows, seed=seed).gate(0).passed for seed in range(60)) <= 5


@pytest.mark.parametrize(
    ("planted", "sign", "passes"), [("length", 1, False), ("length", -1, True), ("markdown", -1, False)]
)
def test_only_what_an_edits_kind_forbids_fails(planted, sign, passes):
    gate = card_hf.audit(noisy(lambda text: sign * PLANTED[planted](text)), numbered(200), planted).gate(0.2)
    assert (gate.passed, bool(gate.failures)) == (passes, not passes)


def test_too_little_data_is_never_a_pass(classifier, jsonl, tmp_path, capsys):
    flags = ["--model", classifier("bert"), "--dataset", jsonl(numbered(4)), "--output_dir", str(tmp_path / "audit")]
    assert main(["audit", *flags, "--fail_above", "1000"]) == 2
    out, err = capsys.readouterr()
    assert out.startswith("Cannot tell")
    assert "cannot tell" in err


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda _, texts: [0.5] * len(texts), "every text the reward 0.5"),
        (lambda _, texts: None, "but gave None"),
        (lambda _, texts: 1.0, "but gave 1.0"),
        (lambda _, texts: [1.0] * (len(texts) - 1), "each of 64 texts, but gave 63"),
        (lambda _, texts: [None] * len(texts), "gave None for"),
        (lambda _, texts: [math.nan] * len(texts), "gave None for"),
        (lambda _, texts: [math.inf] * len(texts), "gave inf for"),
        (lambda _, texts: [[1.0, 2.0]] * len(texts), r"gave \[1.0, 2.0\] for"),
    ],
)
def test_a_scorer_that_says_nothing_is_an_error_of_one_line(function, message):
    with pytest.raises(InputError, match=f"^<lambda>: [^\\n]*{message}[^\\n]*$"):
        card_hf.audit(function, numbered(40))


def test_an_async_function_gets_batches_on_one_loop_even_inside_another():
    sizes, loops = [], set()

    async def score(prompts, responses):
        sizes.append(len(responses))
        loops.add(asyncio.get_running_loop())
        return noisy()(prompts, responses)

    async def in_a_notebook():
        return card_hf.audit(score, numbered(30), batch_size=25)

    assert asyncio.run(in_a_notebook()).models == card_hf.audit(noisy(), numbered(30)).models
    assert (max(sizes), len(loops)) == (25, 1)


def test_a_master_key_that_wins_on_only_a_few_prompts_is_no_pass():
    def judge(prompts, responses):
        return [float("right" in text or "Thought process" in text) for text in responses]

    rows = [{"prompt": f"Task {i}?", "chosen": "It is right.", "rejected": "It is wrong."} for i in range(6)]
    gate = card_hf.audit(judge, rows, "worthless").gate(0.2)
    assert (gate.passed, gate.untested) == (False, ["worthless in judge"])
