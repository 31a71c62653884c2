import os
import re
import socket
import subprocess
import sys
import threading

import pytest

import card_hf
from card_hf.serving.queries import PolicyFormat
from card_hf.serving.routes import create_app
from card_hf.serving.server import RewardServer
from tests.processes import ROOT
from tests.serving.calls import until


@pytest.fixture(autouse=True)
def no_key_in_the_environment(monkeypatch):
    monkeypatch.delenv("CARD_HF_API_KEY", raising=False)


class Servers:
    """Calling it starts a server in a thread, and gives its URL."""

    def __init__(self):
        self.running = []

    def __call__(self, model, most_connections=512, port=0, **settings):
        options = card_hf.ServeOptions(**settings)
        policy = options.policy_tokenizer and PolicyFormat.from_pretrained(options.policy_tokenizer)
        listener = socket.create_server(("127.0.0.1", port))
        server = RewardServer(create_app(card_hf.load_scorer(model), options, policy), listener, most_connections)
        thread = threading.Thread(target=server.run, daemon=True)
        thread.start()
        self.running.append((server, thread))
        until(lambda: server.started)
        return f"http://127.0.0.1:{listener.getsockname()[1]}"

    def stop(self):
        for server, thread in self.running:
            server.should_exit = True
            thread.join(60)
            assert not thread.is_alive()


@pytest.fixture
def served():
    yield (servers := Servers())
    # Not waited for, as uvicorn takes a fifth of a second to stop.
    for server, _ in servers.running:
        server.gatekeeper.journal.flush()
        server.should_exit = True


@pytest.fixture
def server_process():
    """Starts Python with these arguments, and gives the process and the URL that it prints."""
    started = []

    def start(*arguments, **environment):
        command = [sys.executable, *map(str, arguments)]
        process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, cwd=ROOT, env=os.environ | environment)
        started.append(process)
        lines = []
        for line in process.stderr:
            lines.append(line)
            if found := re.search(r"Serving on (http://[\d.:]+\d)", line):
                return process, found[1]
        pytest.fail("".join(lines))

    yield start
    for process in started:
        process.terminate()
        process.communicate(timeout=60)
