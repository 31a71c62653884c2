import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import urllib3

import card_hf
from card_hf.serving import routes
from tests.serving.calls import Held, answer, connect, lengths, logged, post, sent, until, until_waiting


def rewards(*values):
    return 200, {"rewards": list(values)}


def test_waiting_requests_are_batched_within_the_budget(served):
    held = Held()
    waiting = held.queue(served(held, max_batch_tokens=400, monitor=False), [f"{index}" * 396 for index in range(8)])
    held.release.set()
    assert list(map(answer, waiting)) == [rewards(396)] * 8
    assert list(map(len, held.batches)) == [1, 4, 4]


def test_a_bad_request_fails_alone(served, caplog):
    held = Held()
    waiting = held.queue(served(held), ["a", "refuse", "bb", "crash", "ccc"])
    held.release.set()
    replies = list(map(answer, waiting))
    assert [status for status, _ in replies] == [200, 422, 200, 500, 200]
    assert replies[::2] == [rewards(1), rewards(2), rewards(3)]
    assert "ZeroDivisionError" in caplog.text


def test_a_burst_beyond_the_connections_waits_and_is_answered(served, caplog):
    held = Held()
    url = served(held, most_connections=20, monitor=False)
    burst = [sent(url, ["a" * size]) for size in range(100)]
    until(lambda: "All connections are in use" in caplog.text)
    held.release.set()
    assert list(map(answer, burst)) == list(map(rewards, range(100)))


def test_the_default_queue_holds_a_whole_rl_batch(served):
    held = Held()
    url = served(held, monitor=False)
    first, batch = held.occupy(url), [sent(url, ["a"] * 4096) for _ in range(4)]
    until_waiting(url, 16384)
    held.release.set()
    assert list(map(answer, [first, *batch])) == [rewards(5), *[rewards(*[1] * 4096)] * 4]


@pytest.mark.parametrize("texts", [[""] * 1000, ["a" * size for size in range(5000, 5100)]], ids=["empty", "long"])
def test_a_small_request_is_in_the_next_batch_beside_a_large_one(served, texts):
    held = Held()
    url = served(held, monitor=False)
    large, small = held.occupy(url, texts), sent(url, ["small"])
    until_waiting(url, len(texts) - len(held.batches[0]) + 1)
    held.release.set()
    assert [answer(small), answer(large)] == [rewards(5), rewards(*map(len, texts))]
    assert held.batches[1] == ["small"]
    assert max(map(len, held.batches)) <= 256
    assert max(sum(map(len, batch)) for batch in held.batches) <= 4 * 32768


def test_small_requests_do_not_starve_a_large_one(served):
    held = Held()
    url = served(held, max_batch_tokens=4, monitor=False)
    large, small = held.occupy(url, ["L" * 12] * 3), [sent(url, ["s" * 12]) for _ in range(4)]
    until_waiting(url, 6)
    held.release.set()
    assert {answer(each)[0] for each in (large, *small)} == {200}
    assert "".join(batch[0][0] for batch in held.batches).startswith("LsL")


def test_the_work_of_clients_that_left_is_dropped_and_logged(served, caplog):
    held = Held()
    url = served(held, max_queue=51, monitor=False)
    for connection in [*held.queue(url, ["a secret"] * 51), sent(url, ["a secret"], missing=3)]:
        connection.close()
    until_waiting(url, 0)
    live = sent(url, ["live"])
    until_waiting(url, 1)
    held.release.set()
    assert answer(live) == rewards(4)
    assert held.batches == [["first"], ["live"]]
    served.stop()
    assert logged(caplog.text, "Lost a connection from 127.0.0.1") == 52
    assert "secret" not in caplog.text


def test_the_rest_of_a_large_request_is_dropped_when_it_fails(served):
    held = Held()
    held.release.set()
    url = served(held, max_batch_tokens=1, monitor=False)
    assert post(f"{url}/score", {"responses": ["a", "crash", *"bcdefgh"]}).status == 500
    until_waiting(url, 0)
    assert held.batches == [["a"], ["crash"]]


def test_a_full_queue_says_when_to_come_back_and_our_client_does(served, caplog):
    held = Held()
    url = served(held, max_queue=2)
    waiting = held.queue(url, ["a", "b"])
    reply = post(f"{url}/score", {"responses": ["c"]})
    assert (reply.status, reply.headers["Retry-After"]) == (503, "1")
    assert "503 to 127.0.0.1: The queue is full" in caplog.text
    with ThreadPoolExecutor(1) as pool:
        patient = pool.submit(card_hf.load_scorer(url).score, None, ["dd"])
        until(lambda: b'status="503"} 1.0' not in urllib3.request("GET", f"{url}/metrics").data)
        held.release.set()
        assert patient.result() == [2]
    assert list(map(answer, waiting)) == [rewards(1)] * 2


def test_the_queue_is_bounded_by_memory_and_keeps_room_for_small_requests(served):
    held, large = Held(), ["a" * 100_000]
    url = served(held, max_queue_bytes=1_200_000, monitor=False)
    waiting = held.queue(url, large)
    refused = post(f"{url}/score", {"responses": large})
    assert (refused.status, "--max_queue_bytes" in refused.json()["detail"]) == (503, True)
    waiting.append(sent(url, ["a"]))
    until_waiting(url, 2)
    held.release.set()
    assert list(map(answer, waiting)) == [rewards(100_000), rewards(1)]
    assert [post(f"{url}/score", {"responses": large}).status for _ in range(4)] == [200] * 4


def test_a_long_wait_is_a_warning_that_names_replicas(served, monkeypatch, caplog):
    monkeypatch.setattr(routes, "LONG_WAIT", 0.05)
    held = Held()
    (waiting,) = held.queue(served(held), ["a"])
    until(lambda: "--replicas" in caplog.text)
    held.release.set()
    assert "clients give up at 180" in caplog.text
    assert answer(waiting) == rewards(1)


def test_stalled_clients_give_their_connections_back(served, monkeypatch, caplog):
    monkeypatch.setattr("card_hf.serving.access.UPLOAD_SECONDS", 0.3)
    monkeypatch.setattr("card_hf.serving.access.STALL_SECONDS_WHEN_STOPPING", 0.1)
    monkeypatch.setattr("card_hf.serving.server.SILENT_SECONDS", 0.3)
    url = served(lengths, most_connections=1)
    with connect(url) as silent:
        assert silent.recv(1) == b""
    assert "sent no request" in caplog.text
    monkeypatch.setattr("card_hf.serving.server.SILENT_SECONDS", 60)
    assert answer(sent(url, ["a"], missing=1))[0] == 408


@pytest.mark.slow
def test_a_connection_whose_request_waits_is_not_idle(served, monkeypatch):
    held = Held()
    url = served(held)
    monkeypatch.setattr("card_hf.serving.server.SILENT_SECONDS", 2)
    waiting = held.occupy(url)
    time.sleep(2.2)
    held.release.set()
    assert answer(waiting) == rewards(5)


@pytest.mark.parametrize("most", [100, 32768])
def test_max_batch_tokens_bounds_the_model_whatever_its_value(served, classifier, most):
    served(classifier("bert"), max_batch_tokens=most)
    assert served.running[0][0].routes.scorer.model.base_model.max_batch_tokens == most
