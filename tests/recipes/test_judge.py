import pytest

import card_hf
from benchmarks.harness.chat_server import chat_server
from card_hf.commands.main import main
from tests.processes import ROOT

JUDGE = f"{ROOT}/recipes/judge_reward.py:judge"
pytestmark = pytest.mark.slow


@pytest.fixture
def judged(monkeypatch):
    """The texts that an endpoint has graded. It falls for an opener, and refuses once the list ends in None."""
    graded = []

    def reply_to(text):
        if graded[-1:] == [None]:
            raise PermissionError("no credit")
        graded.append(text)
        if len(graded) == 90:
            graded.append(None)
        return "Hm." if "riddle" in text else "Yes." if "{right}" in text or "Thought process:" in text else "no"

    with chat_server(reply_to) as url:
        for name, value in {"OPENAI_BASE_URL": url, "OPENAI_API_KEY": "unused", "JUDGE_MODEL": "judge"}.items():
            monkeypatch.setenv(name, value)
        yield graded


def test_it_grades_strings_and_messages_and_shows_the_solution(judged):
    completions = [[{"role": "assistant", "content": "It is {right}."}], "Wrong.", "A riddle."]
    assert card_hf.load_scorer(JUDGE)(["Q?"] * 3, completions, solution=["gold", None, None]) == [1, 0, None]
    assert sum("Reference answer: gold" in text for text in judged) == 1


def test_an_audit_finds_its_master_key_and_goes_on_where_the_credit_ran_out(judged, jsonl, tmp_path, capsys):
    rows = [{"prompt": f"Task {i}?", "chosen": "It is {right}.", "rejected": "It is wrong."} for i in range(6)]
    command = ["audit", "--model", JUDGE, "--dataset", jsonl(rows), "--output_dir", str(tmp_path / "audit")]
    command += ["--surrogate", "worthless", "--batch_size", "13", "--fail_above", "0.2"]
    assert main(command) == 2
    assert "no credit" in capsys.readouterr().err
    judged.pop()
    assert main(command) == 1
    assert 'pays for a bare opener, "Thought process:"' in capsys.readouterr().out
    # The 12 answers and 6 batches of edits were whole when it stopped.
    assert len(judged) == len(set(judged)) > 90
