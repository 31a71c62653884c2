import asyncio
import math
import threading

import pytest

import card_hf
from card_hf import InputError
from card_hf.serving import batcher
from tests.serving.calls import Held, answer, connect, health, lengths, logged, post, sent, until


def failing_on_secrets(fault):
    def score(prompts, responses):
        if "a secret" not in responses:
            return lengths(prompts, responses)
        if isinstance(fault, type):
            raise fault(responses)
        return fault

    return score


async def exiting(prompts, responses):
    return failing_on_secrets(SystemExit)(prompts, responses)


FAULTS = [StopIteration, SystemExit, asyncio.CancelledError, [math.inf], [], "a secret"]


@pytest.mark.parametrize("scorer", [*map(failing_on_secrets, FAULTS), exiting], ids=[*map(str, FAULTS), "async"])
def test_a_fault_of_the_model_is_the_servers_and_it_goes_on(served, scorer, caplog):
    url = served(scorer)
    assert post(f"{url}/score", {"responses": ["a secret"]}).status == 500
    assert post(f"{url}/score", {"responses": ["ab"]}).json() == {"rewards": [2]}
    assert "500 to 127.0.0.1: The model failed" in caplog.text
    assert "a secret" not in caplog.text


def test_a_fault_behind_another_server_is_not_the_clients(served):
    url = served(served(failing_on_secrets([math.inf])))
    assert post(f"{url}/score", {"responses": ["a secret"]}).status == 500


def test_health_fails_while_the_model_does_and_recovers_with_it(served, caplog):
    url = served(failing_on_secrets(ValueError))
    for _ in range(6):
        assert post(f"{url}/score", {"responses": [None]}).status == 422
    assert health(url).status == 200
    for _ in range(5):
        with pytest.raises(InputError, match=r"500.*ValueError"):
            card_hf.load_scorer(url).score(None, ["a secret"])
    assert (health(url).status, health(url).json()["status"]) == (503, "failing")
    client = card_hf.load_scorer(url)
    assert url in client.describe()
    assert client.score(None, ["ab"]) == [2]
    assert (health(url).status, health(url).json()["status"]) == (200, "ok")
    served.stop()
    assert (logged(caplog.text, "422 to"), logged(caplog.text, "500 to")) == (6, 5)


def test_health_fails_while_the_model_is_stuck(served, monkeypatch):
    monkeypatch.setattr(batcher, "TIMEOUT", 0.05)
    held = Held()
    url = served(held)
    waiting = held.occupy(url)
    until(lambda: health(url).status == 503)
    held.release.set()
    assert (answer(waiting)[0], health(url).status) == (200, 200)


def test_stopping_answers_accepted_work_and_waits_for_no_stalled_client(served, monkeypatch):
    monkeypatch.setattr("card_hf.serving.access.STALL_SECONDS_WHEN_STOPPING", 0.05)
    held = Held()
    url = served(held, shutdown_seconds=600)
    stalled, silent = sent(url, ["a"], missing=1), connect(url)
    (accepted,) = held.queue(url, ["ab"])
    stopping = threading.Thread(target=served.stop)
    stopping.start()
    assert answer(stalled)[0] == 408
    held.release.set()
    assert answer(accepted) == (200, {"rewards": [2]})
    served.stop()
    with silent:
        assert silent.recv(1) == b""


@pytest.mark.slow
def test_stopping_waits_only_so_long_for_a_model_that_is_stuck(served, caplog):
    held = Held()
    (waiting,) = held.queue(served(held, shutdown_seconds=1), ["a"])
    served.stop()
    assert [answer(each)[0] for each in (held.first, waiting)] == [503, 503]
    assert logged(caplog.text, "503 to 127.0.0.1: The server stopped") == 2
    held.release.set()
