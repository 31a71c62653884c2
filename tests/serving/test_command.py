import logging
import os
import resource
import signal
import socket
import threading

import pytest

import card_hf
from card_hf import InputError
from card_hf.commands.main import main
from tests.serving.calls import CARD_MODEL, answer, post, sent, until, until_waiting

GATED_SERVER = """
import os, resource, sys, time, torch, card_hf
def score(prompts, responses):
    while not os.path.exists(sys.argv[1]):
        time.sleep(0.01)
    if "a private text" in responses:
        raise ValueError(responses)
    while "endless" in responses:
        torch.ones(300, 300) @ torch.ones(300, 300)
    return [float(len(text)) for text in responses]
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 1024))
card_hf.serve(score, port=0, monitor=False, max_batch_tokens=1, shutdown_seconds=6)
"""


@pytest.mark.slow
def test_a_burst_beyond_the_soft_limit_of_files_and_then_sigterm_beside_a_stalled_client(server_process, tmp_path):
    process, url = server_process("-c", GATED_SERVER, gate := tmp_path / "gate")
    stalled, burst = sent(url, ["a"], missing=1), [sent(url, ["a" * size]) for size in range(200)]
    failing, endless = sent(url, ["a private text"]), sent(url, ["a" * 900] * 300 + ["endless"])
    until_waiting(url, 501)
    process.send_signal(signal.SIGTERM)
    assert answer(stalled)[0] == 408
    gate.touch()
    assert list(map(answer, burst)) == [(200, {"rewards": [size]}) for size in range(200)]
    assert [answer(failing)[0], answer(endless)[0], process.wait(60)] == [500, 503, 0]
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


@pytest.mark.slow
def test_a_burst_beyond_the_hard_limit_of_files_waits_and_is_answered(server_process, tmp_path):
    process, url = server_process("-c", GATED_SERVER.replace("(64, 1024)", "(128, 128)"), gate := tmp_path / "gate")
    burst = [sent(url, ["a" * size]) for size in range(600)]
    assert any("All connections are in use" in line for line in process.stderr)
    gate.touch()
    assert list(map(answer, burst)) == [(200, {"rewards": [size]}) for size in range(600)]


def test_the_command_ends_on_sigterm_and_leaves_its_process_as_it_was(request):
    class Handler(logging.Handler):
        is_closed = False

        def emit(self, record):
            pass

        def close(self):
            self.is_closed = True

    def state():
        loggers = [logging.getLogger(name) for name in (None, "uvicorn", "uvicorn.error", "uvicorn.access")]
        return (
            [(each.level, each.propagate, list(each.handlers)) for each in loggers],
            [signal.getsignal(each) for each in (signal.SIGTERM, signal.SIGINT)],
            resource.getrlimit(resource.RLIMIT_NOFILE),
            dict(os.environ),
        )

    def ask_and_stop():
        until(is_listening)
        try:
            replies.append(post(f"http://127.0.0.1:{port}/score", {"responses": ["a"]}).status)
        finally:
            os.kill(os.getpid(), signal.SIGTERM)

    def is_listening():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    request.addfinalizer(lambda: resource.setrlimit(resource.RLIMIT_NOFILE, limits))
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(limits[0], 1000), limits[1]))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    card_hf.load_scorer(CARD_MODEL)  # Its imports may set variables.
    handler, before, replies = Handler(), state(), []
    threading.Thread(target=ask_and_stop, daemon=True).start()
    assert main(["serve", "--model", CARD_MODEL, "--port", str(port)]) == 0
    assert (replies, handler.is_closed, state()) == ([200], False, before)
