import base64
import json
import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import urllib3

import card_hf
from card_hf import InputError
from tests import tiny

ROUTES = {"/score": {"responses": ["a"]}, "/get_reward": {"query": ["a"]}, "/classify": {"input": "a"}}


def post(url, body, **headers):
    data = json.dumps(body) if isinstance(body, dict) else body
    return urllib3.request(
        "POST", url, body=data, headers={"Content-Type": "application/json"} | headers, retries=False
    )


def lengths(prompts, responses):
    return [float(len(response)) for response in responses]


class Held:
    """Keeps the first batch until it is released, so that the others queue."""

    def __init__(self):
        self.batches, self.has_started, self.release = [], threading.Event(), threading.Event()

    def score(self, prompts, responses):
        self.batches.append(list(responses))
        self.has_started.set()
        assert self.release.wait(30)
        if "refuse" in responses:
            raise InputError("refused")
        return [1 / (text != "crash") * len(text) for text in responses]


def queued(url, pool, held, texts):
    """The futures of one request for each text, once all of them wait behind a first one."""
    pool.submit(post, f"{url}/score", {"responses": ["first"]})
    assert held.has_started.wait(30)
    futures = [pool.submit(post, f"{url}/score", {"responses": [text]}) for text in texts]
    while urllib3.request("GET", f"{url}/health").json()["waiting"] < len(texts):
        time.sleep(0.01)
    return futures


@pytest.mark.parametrize("kind", ["card", "stock"])
def test_every_route_gives_the_rewards_of_the_model_in_process(served, saved_model, classifier, kind):
    model = saved_model("gpt2") if kind == "card" else classifier("bert")
    scorer, url, rows = card_hf.load_scorer(model), served(model), tiny.pairs(3)
    for given in (rows, list(map(tiny.as_chat, rows))):
        prompts, responses = [row["prompt"] for row in given], [row["chosen"] for row in given]
        reply = post(f"{url}/score", {"prompts": prompts, "responses": responses}).json()
        assert reply["rewards"] == pytest.approx(scorer.score(prompts, responses), abs=1e-5)

    (reward,) = scorer.score(None, ["How? Rest."])
    sigmoid = 1 / (1 + math.exp(-reward))
    for prompts in (None, ["How?"], ["Something else entirely"]):
        reply = post(f"{url}/get_reward", {"query": ["How? Rest."], "prompts": prompts, "labels": [None]}).json()
        assert [*reply["rewards"], *reply["scores"]] == pytest.approx([reward, sigmoid], abs=1e-5)
    for settings, expected in (({"use_activation": False}, reward), ({}, sigmoid)):
        reply = post(f"{url}/classify", {"model": "m", "input": "How? Rest."} | settings).json()
        assert reply["data"][-1]["probs"][-1] == pytest.approx(expected, abs=1e-5)


def test_health_metrics_and_the_openapi_page_need_no_key_and_hold_no_text(served):
    url = served(lengths, api_key="k")
    reply = post(f"{url}/get_reward", {"query": ["Q? A secret."], "prompts": ["Q?"]}, Authorization="Bearer k").json()
    assert reply["extra_logs"]["monitor/length/level"] == [pytest.approx(math.log1p(9))]
    health, metrics, schema = (
        urllib3.request("GET", f"{url}/{path}") for path in ("health", "metrics", "openapi.json")
    )
    assert health.json()["status"] == "ok"
    assert b'card_hf_requests_total{route="/get_reward",status="200"} 1.0' in metrics.data
    assert b'card_hf_monitor{figure="length/level"} 2.3' in metrics.data
    assert b"secret" not in metrics.data
    assert set(ROUTES) <= set(schema.json()["paths"])


@pytest.mark.parametrize("route", ROUTES)
def test_each_scoring_route_wants_the_key(served, route):
    def basic(credentials):
        return f"Basic {base64.b64encode(credentials).decode()}"

    url = served(lengths, api_key="s3:cret") + route
    for wrong in ("", "Bearer", "Bearer s3:cre", "Bearer s3:cr\xe9t", "s3:cret", "Basic !", basic(b"s3:cret")):
        assert post(url, ROUTES[route], Authorization=wrong).status == 401
    assert post(url, "{not even JSON").status == 401
    for right in ("Bearer s3:cret", "bearer s3:cret", basic(b"anyone:s3:cret")):
        assert post(url, ROUTES[route], Authorization=right).status == 200


def test_a_malformed_body_is_the_clients_fault(served, saved_model):
    url = served(saved_model("llama"))
    bodies = [
        *(
            "",
            "{",
            "[]",
            b"\xff\xfe",
            "[" * 100_000,
            '{"responses": [NaN]}',
            '{"responses": ["\\ud83d"]}',
            '{"\\ud83d": 1}',
        ),
        {"responses": "a"},
        {"responses": [None]},
        {"responses": [[]]},
        {"responses": [[{"content": "no role"}]]},
        {"responses": [[{"role": "assistant", "content": 3}]]},
        {"responses": ["a"], "prompts": ["a", "b"]},
        {"responses": ["a"], "prompt": ["a"]},
        {"query": ["a"], "prompts": []},
        {"input": [1]},
    ]
    assert {post(url + route, body).status for body in bodies for route in ROUTES} <= {400, 422}
    assert post(f"{url}/score", {"responses": []}).json() == {"rewards": []}


def test_a_large_body_is_refused_with_or_without_its_length(served):
    url, body = f"{served(lengths, max_request_bytes=1000)}/score", json.dumps({"responses": ["a" * 1000]})
    assert post(url, body).status == 413
    assert post(url, iter([body[:600], body[600:]])).status == 413


def test_waiting_requests_are_batched_within_the_budget(served):
    held, texts = Held(), [f"{index}" * 396 for index in range(8)]
    url = served(held, max_batch_tokens=400, monitor=False)
    with ThreadPoolExecutor(16) as pool:
        futures = queued(url, pool, held, texts)
        held.release.set()
        assert [future.result().json()["rewards"] for future in futures] == [[396]] * 8
    assert list(map(len, held.batches)) == [1, 4, 4]


def test_a_bad_request_fails_alone(served, caplog):
    held, texts = Held(), ["a", "refuse", "bb", "crash", "ccc"]
    url = served(held)
    with ThreadPoolExecutor(16) as pool:
        futures = queued(url, pool, held, texts)
        held.release.set()
        replies = [future.result() for future in futures]
    assert [reply.status for reply in replies] == [200, 422, 200, 500, 200]
    assert [reply.json()["rewards"] for reply in replies[::2]] == [[1], [2], [3]]
    assert "ZeroDivisionError" in caplog.text


def test_a_full_queue_says_when_to_come_back_and_our_client_does(served):
    held = Held()
    url = served(held, max_queue=2)
    with ThreadPoolExecutor(16) as pool:
        queued(url, pool, held, ["a", "b"])
        reply = post(f"{url}/score", {"responses": ["c"]})
        assert (reply.status, reply.headers["Retry-After"]) == (503, "1")
        patient = pool.submit(card_hf.load_scorer(url).score, None, ["dd"])
        while b'status="503"} 2.0' not in urllib3.request("GET", f"{url}/metrics").data:
            time.sleep(0.01)
        held.release.set()
        assert patient.result() == [2]
