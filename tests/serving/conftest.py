import os
import re
import subprocess
import sys
import threading
from contextlib import ExitStack

import pytest

import card_hf
from card_hf.commands.serve.steps import prepared_server
from tests.processes import ROOT
from tests.serving.calls import until


@pytest.fixture(autouse=True)
def no_key_in_the_environment(monkeypatch):
    monkeypatch.delenv("CARD_HF_API_KEY", raising=False)


class Servers(ExitStack):
    """Calling it starts a server in a thread, and gives its URL."""

    def __init__(self):
        super().__init__()
        self.running = []

    def __call__(self, model, most_connections=512, port=0, **settings):
        server = self.enter_context(prepared_server(card_hf.ServeOptions(model=model, port=port, **settings)))
        server.listener.free_places = most_connections
        thread = threading.Thread(target=server.run, args=["Serving."], daemon=True)
        thread.start()
        self.running.append((server, thread))
        until(lambda: server.uvicorn.started)
        return server.listener.url

    def stop(self):
        for server, _ in self.running:
            server.uvicorn.should_exit = True
        for _, thread in self.running:
            thread.join(60)
            assert not thread.is_alive()


@pytest.fixture
def served():
    """No server outlives its test, or it would write to the next one's log."""
    with Servers() as servers:
        yield servers
        servers.stop()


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
