import base64
import json
import math

import pytest
import urllib3

import card_hf
from tests import tiny
from tests.serving.calls import CARD_MODEL, lengths, post

ROUTES = {
    "/score": {"responses": ["a"]},
    "/get_reward": {"query": ["a"]},
    "/classify": {"input": "a"},
    "/compute_score": {"prompt": "", "solution_str": "a"},
}


@pytest.mark.parametrize("kind", ["card", "stock"])
def test_every_route_gives_the_rewards_of_the_model_in_process(served, classifier, kind):
    model = CARD_MODEL if kind == "card" else classifier("bert")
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
    route = schema.json()["paths"]["/get_reward"]["post"]
    assert route["requestBody"]["content"]["application/json"]["schema"]["required"] == ["query"]
    assert list(route["security"][0]) == list(schema.json()["components"]["securitySchemes"])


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


def test_a_malformed_body_is_the_clients_fault(served):
    url = served(CARD_MODEL)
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
        {"responses": [[{"role": [1], "from": "user", "content": "a"}]]},
        *(
            {"prompts": [[{"role": "user", "content": "a", "tools": tools}]], "responses": ["a"]}
            for tools in ("{", "[" * 9999, 3, ["a"], {"a": 1})
        ),
        {"responses": [[{"role": "assistant", "tool_calls": "[" * 9999}]]},
    ]
    assert {post(url + route, body).status for body in bodies for route in ROUTES} <= {400, 422}
    assert post(f"{url}/score", {"responses": []}).json() == {"rewards": []}


def test_a_large_body_is_refused_with_or_without_its_length(served):
    url, body = f"{served(lengths, max_request_bytes=1000)}/score", json.dumps({"responses": ["a" * 1000]})
    assert post(url, body).status == 413
    assert post(url, iter([body[:600], body[600:]])).status == 413


def test_too_many_texts_values_or_characters_are_refused_and_logged(served, caplog):
    url = served(lengths, max_request_texts=3, max_text_characters=10)
    assert post(f"{url}/score", {"responses": ["a" * 10] * 3}).json() == {"rewards": [10] * 3}
    for route, field in (("/score", "responses"), ("/get_reward", "query"), ("/classify", "input")):
        for texts, named in (([""] * 4, "--max_request_texts"), (["a" * 11], "--max_text_characters")):
            reply = post(url + route, {field: texts})
            assert (reply.status, named in reply.json()["detail"], named in caplog.text) == (413, True, True)
    for value in ('""', "[]"):
        reply = post(f"{url}/score", f'{{"responses": [{",".join([value] * 1_100_000)}]}}')
        assert (reply.status, "JSON values" in reply.json()["detail"]) == (413, True)
    assert post(f"{url}/get_reward", {"query": ["a"], "labels": ['\\",[,' * 600_000]}).status == 200


def test_a_wrong_route_key_or_content_type_is_logged_without_what_it_held(served, caplog):
    url, key = served(lengths, api_key="k"), {"Authorization": "Bearer k"}
    assert post(f"{url}/score", ROUTES["/score"], Authorization="Bearer secret").status == 401
    assert post(f"{url}/secret", {}, **key).status == 404
    assert post(f"{url}/score", ROUTES["/score"], **key, **{"Content-Type": "text/secret"}).status == 422
    assert [record.message[:3] for record in caplog.records] == ["401", "404", "422"]
    assert "secret" not in caplog.text


def test_a_bfloat16_model_is_served_on_a_cpu_as_load_scorer_reads_it(served, classifier, tmp_path):
    source, texts = card_hf.load_scorer(classifier("bert"), dtype="bfloat16"), tiny.TEXTS[:8]
    source.model.save_pretrained(tmp_path)
    source.tokenizer.save_pretrained(tmp_path)
    rewards = card_hf.load_scorer(served(tmp_path, use_cpu=True, monitor=False)).score(None, texts)
    assert rewards == pytest.approx(card_hf.load_scorer(tmp_path, device="cpu").score(None, texts), abs=1e-7)
    assert rewards != pytest.approx(source.score(None, texts), abs=1e-7)
