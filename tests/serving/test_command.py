import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import urllib3

import card_hf
from card_hf import InputError
from card_hf.cli.main import main
from tests import tiny
from tests.serving.test_routes import post

SLOW_SERVER = """
import time, card_hf
def slow(prompts, responses):
    time.sleep(1)
    if "a private text" in responses:
        raise ValueError(responses)
    return [float(len(text)) for text in responses]
card_hf.serve(slow, port=0, monitor=False)
"""


def test_sigterm_finishes_what_was_accepted_and_no_text_is_logged(server_process):
    process, url = server_process("-c", SLOW_SERVER, CARD_HF_API_KEY="key")
    assert post(f"{url}/score", {"responses": ["a"]}).status == 401
    assert post(f"{url}/score", {"responses": ["a private text"]}, Authorization="Bearer key").status == 500
    with ThreadPoolExecutor(3) as pool:
        futures = []
        for size in (1, 2, 3):
            futures.append(pool.submit(post, f"{url}/score", {"responses": ["a" * size]}, Authorization="Bearer key"))
            time.sleep(0.1)
        while not urllib3.request("GET", f"{url}/health").json()["waiting"]:
            time.sleep(0.01)
        process.send_signal(signal.SIGTERM)
        assert [future.result().json()["rewards"] for future in futures] == [[1], [2], [3]]
    assert process.wait(30) == 0
    log = process.stderr.read()
    assert "ValueError" in log
    assert "a private text" not in log


def test_an_open_address_without_a_key_and_a_port_in_use_are_refused_before_the_model_loads(capsys):
    assert main(["serve", "--model", "/no/such/model", "--host", "0.0.0.0"]) == 2
    assert "allow_unauthenticated" in capsys.readouterr().err
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "--model", "/no/such/model", "--port", str(taken.getsockname()[1])]) == 2
    assert "Cannot listen" in capsys.readouterr().err
    with pytest.raises(InputError, match="must not be empty"):
        card_hf.serve("/no/such/model", api_key="")


def test_two_replicas_on_a_local_ray_give_the_same_rewards(server_process, saved_model):
    model, texts = saved_model("gpt2"), tiny.TEXTS[:24]
    process, url = server_process("-m", "card_hf", "serve", "--model", model, "--port", 0, "--replicas", 2)
    with ThreadPoolExecutor(8) as pool:
        rewards = [reward for (reward,) in pool.map(lambda text: card_hf.load_scorer(url).score(None, [text]), texts)]
    assert rewards == pytest.approx(card_hf.load_scorer(model).score(None, texts), abs=1e-4)
    process.send_signal(signal.SIGTERM)
    assert process.wait(90) == 0
