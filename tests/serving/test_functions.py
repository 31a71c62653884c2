"""A reward function that reads a row's other columns, behind the server."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from trl.rewards import think_format_reward

import card_hf
from tests.serving.calls import post


def exact(completions, solution, **kwargs):
    return [None if own is None else json.loads(text) == own for text, own in zip(completions, solution, strict=True)]


def test_columns_reach_the_function_on_every_route_and_through_our_client(served):
    url = served(f"{__file__}:exact")
    body = {"prompts": ["q"] * 3, "completions": ["1", "2", "3"], "solution": [1, 1, None]}
    assert post(f"{url}/score", body).json() == {"rewards": [1, 0, None]}
    assert card_hf.load_scorer(url)(**body, trainer_state=object()) == [1, 0, None]
    query = {"query": ["q1", "q2", "q3"], "prompts": ["q"] * 3, "labels": [1, 1, None]}
    assert post(f"{url}/get_reward", query).json()["rewards"] == [1, 0, 0]
    for fields, message in [({}, "needs a column 'solution'"), ({"solution": [1, 2]}, "an entry for each response")]:
        reply = post(f"{url}/score", {"responses": ["1"], **fields})
        assert (reply.status, message in reply.json()["detail"]) == (422, True)


def test_the_monitors_probes_fail_no_request(served):
    url = served(exact)

    def reward(number):
        return post(
            f"{url}/score", {"prompts": [f"q{number}"], "responses": [str(number)], "solution": [number]}
        ).json()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(reward, range(400))) == [{"rewards": [1]}] * 400


@pytest.mark.trl
def test_trls_own_function_is_served(served):
    body = {"prompts": ["q", "q"], "responses": ["<think>So.</think>Yes.", "Yes."]}
    assert post(f"{served(think_format_reward)}/score", body).json() == {"rewards": [1, 0]}
