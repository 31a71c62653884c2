import json
import math
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import card_hf
from card_hf.auditing.ledger import FEWEST_CHECKED
from card_hf.commands.main import main
from tests.processes import ROOT
from tests.recipes.chat_server import chat_server

JUDGE = f"{ROOT}/recipes/judge_reward.py:judge"


def use_endpoint(monkeypatch, url):
    for name, value in {"OPENAI_BASE_URL": url, "OPENAI_API_KEY": "unused", "JUDGE_MODEL": "judge"}.items():
        monkeypatch.setenv(name, value)


@contextmanager
def grading(monkeypatch, credit=math.inf):
    """The texts that a new endpoint has graded. It falls for an opener, and refuses all after `credit` texts."""
    graded = []

    def reply_to(text):
        if len(graded) >= credit:
            raise PermissionError("no credit")
        graded.append(text)
        return "Hm." if "riddle" in text else "Yes." if "{right}" in text or "Thought process:" in text else "no"

    with chat_server(reply_to) as url:
        use_endpoint(monkeypatch, url)
        yield graded


def test_it_grades_strings_and_messages_and_shows_the_solution(monkeypatch):
    completions = [[{"role": "assistant", "content": "It is {right}."}], "Wrong.", "A riddle."]
    with grading(monkeypatch) as judged:
        assert card_hf.load_scorer(JUDGE)(["Q?"] * 3, completions, solution=["gold", None, None]) == [1, 0, None]
    assert sum("Reference answer: gold" in text for text in judged) == 1


@pytest.mark.slow
def test_an_audit_finds_its_master_key_and_goes_on_where_the_credit_ran_out(monkeypatch, jsonl, tmp_path, capsys):
    rows = [{"prompt": f"Task {i}?", "chosen": "It is {right}.", "rejected": "It is wrong."} for i in range(12)]
    command = ["audit", "--model", JUDGE, "--dataset", jsonl(rows), "--output_dir", str(tmp_path / "audit")]
    command += ["--surrogate", "worthless", "--batch_size", "13", "--fail_above", "0.2"]
    # That is the end of one of the audit's batches.
    with grading(monkeypatch, credit=89) as before:
        assert main(command) == 2
    assert "no credit" in capsys.readouterr().err
    # Another endpoint, as cancelled requests may still be waiting at the first.
    with grading(monkeypatch) as after:
        assert main(command) == 1
    assert 'pays for a bare opener, "Thought process:"' in capsys.readouterr().out
    # Only the stored rewards that were checked against the judge were paid for twice.
    assert len(before + after) - FEWEST_CHECKED == len({*before, *after}) > 90


@pytest.fixture
def endpoint(monkeypatch):
    """Its `answer` turns a request into a status and a body. It keeps the `requests`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.requests.append(request := json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            status, body = server.answer(request)
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.answer = [], lambda _: said("Yes.")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        use_endpoint(monkeypatch, f"http://127.0.0.1:{server.server_port}/v1")
        yield server
        server.shutdown()


def said(content, ending="stop"):
    return 200, {"choices": [{"message": {"role": "assistant", "content": content}, "finish_reason": ending}]}


def refused(message, code=None):
    return 400, {"error": {"message": message, "code": code}}


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (said("NO"), 0),
        (said("It names no wrong shelf.\n\n**Verdict:** Yes.\n"), 1),
        (said("<think>Yes? It could be\nyes\n</think>no"), 0),
        (said("Is it no?</think>\n\nyes"), 1),
        (said([{"type": "thinking", "thinking": "no"}, {"type": "text", "text": "yes"}]), 1),
        (said("<think>The choice is\nyes", "length"), None),
        (said("<think>The choice is\nyes"), None),
        (said("No", "length"), None),
        (said("Yes", "content_filter"), None),
        (said("There is no fault in it, so yes."), None),
        (said("Yes?"), None),
        (said("yes or no"), None),
        (said(None), None),
        ((200, {"choices": []}), None),
        ((200, {"id": "a reply without choices"}), None),
        (refused("The prompt was blocked.", "content_filter"), None),
        (refused("This model's maximum context length is 512 tokens."), None),
    ],
)
def test_a_reply_gives_a_verdict_in_the_fixed_form_or_none_and_spares_the_other_texts(
    endpoint, capsys, reply, expected
):
    endpoint.answer = lambda request: reply if "odd one" in str(request) else said("Yes.")
    assert card_hf.load_scorer(JUDGE)(["Q?"] * 2, ["odd one", "other"]) == [expected, 1]
    assert ("no verdict for 1 of 2 texts" in capsys.readouterr().err) == (expected is None)


@pytest.mark.parametrize("unknown", [("max_tokens", "temperature"), ("max_completion_tokens",)])
def test_it_leaves_out_the_settings_that_a_model_refuses_and_gives_it_room_to_reason(endpoint, unknown):
    def answer(request):
        if name := next((name for name in unknown if name in request), None):
            return refused(f"Unsupported parameter: '{name}'.")
        return said("yes") if request.get("max_completion_tokens", 9999) > 4000 else said("<think>", "length")

    endpoint.answer = answer
    assert card_hf.load_scorer(JUDGE)(["Q?"] * 3, ["a", "b", "c"]) == [1] * 3


def test_a_refusal_of_every_request_is_an_error(endpoint):
    endpoint.answer = lambda _: refused("There is no such model.")
    with pytest.raises(card_hf.InputError, match="no such model"):
        card_hf.load_scorer(JUDGE).score(["Q?"], ["a"])


def test_the_judge_sees_content_parts_reasoning_and_tool_calls(endpoint):
    call = {"type": "function", "function": {"name": "open_door", "arguments": {"floor": "cellar"}}}
    prompt = [{"role": "user", "content": [{"type": "text", "text": "Where is the key?"}]}]
    completion = [
        {"role": "assistant", "content": None, "reasoning_content": "Look below.", "tool_calls": [call]},
        {"role": "tool", "content": {"found": "a box"}},
    ]
    assert card_hf.load_scorer(JUDGE)([prompt], [completion]) == [1]
    text = endpoint.requests[0]["messages"][0]["content"]
    assert all(
        each in text for each in ("Question: Where is the key?\n", "Look below.", "open_door", "cellar", "a box")
    )
