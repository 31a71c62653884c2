"""A reward function that reads a row's other columns, behind the server."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import urllib3
from trl.rewards import think_format_reward

import card_hf
from tests.serving.calls import logged, post


def exact(completions, solution, **kwargs):
    return [None if own is None else json.loads(text) == own for text, own in zip(completions, solution, strict=True)]


def test_columns_reach_the_function_on_every_route_and_through_our_client(served):
    url = served(f"{__file__}:exact")
    body = {"prompts": ["q"] * 3, "completions": ["1", "2", "3"], "solution": [1, 1, None]}
    assert post(f"{url}/score", body).json() == {"rewards": [1, 0, None]}
    assert card_hf.load_scorer(url)(**body, trainer_state=object()) == [1, 0, None]
    query = {"query": ["q1", "q2", "q3"], "prompts": ["q"] * 3, "labels": [1, 1, None]}
    assert post(f"{url}/get_reward", query).json()["rewards"] == [1, 0, -1e6]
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


def number(completions, **_):
    return [json.loads(text) for text in completions]


def rewards_on_each_route(url, text):
    return [
        post(f"{url}/get_reward", {"query": [text]}).json()["rewards"][0],
        post(f"{url}/compute_score", {"prompt": "", "solution_str": text}).json()["rewards"][0],
        post(f"{url}/classify", {"input": text, "use_activation": False}).json()["data"][0]["probs"][0],
    ]


@pytest.mark.parametrize("nothing", ["null", "NaN"])
def test_none_is_worse_than_a_later_negative_reward_and_is_counted_and_logged(served, caplog, nothing):
    url = served(number)
    assert rewards_on_each_route(url, nothing) == [-1e6] * 3
    reply = post(f"{url}/get_reward", {"query": ["-5000", nothing]}).json()
    assert (reply["rewards"], reply["scores"]) == ([-5000, -1e6], [0, 0])
    assert reply["extra_logs"]["none_share"] == [0, 1]
    assert card_hf.load_scorer(url).score(None, [nothing, "-1"]) == [None, -1]
    assert b"card_hf_none_rewards_total 5.0" in urllib3.request("GET", f"{url}/metrics").data
    served.stop()
    assert logged(caplog.text, "The function gave None") == 4


@pytest.mark.parametrize(("real", "expected"), [(["0", "1"], -1), (["-3", "4"], -10), (["7", "8"], 0), (["0"] * 2, -1)])
def test_once_the_rewards_range_is_known_none_lies_just_below_it(served, real, expected):
    url = served(number, monitor=False)
    post(f"{url}/score", {"responses": real * 499})
    assert rewards_on_each_route(url, "null") == [-1e6] * 3
    post(f"{url}/score", {"responses": real})
    assert rewards_on_each_route(url, "null") == [expected] * 3
    assert post(f"{url}/get_reward", {"query": ["null", "-500"]}).json()["rewards"][0] < -500


def test_a_chosen_reward_for_none_gives_way_to_a_lower_real_one(served):
    url = served(number, reward_for_none=0)
    assert rewards_on_each_route(url, "null") == [0] * 3
    assert post(f"{url}/get_reward", {"query": ["null", "-3"]}).json()["rewards"] == [-3, -3]
    assert rewards_on_each_route(url, "null") == [-3] * 3


def test_two_servers_have_two_names_in_trls_log_and_neither_holds_the_key():
    scorers = [card_hf.load_scorer(f"http://:s3cret@127.0.0.1:{port}") for port in (8000, 8001)]
    names = {each.__name__ for each in scorers}
    assert len(names) == 2
    assert "s3cret" not in "".join(names)
