import os
import re
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager

import pytest
import uvicorn

import card_hf
from card_hf.serving.queries import PolicyFormat
from card_hf.serving.routes import create_app
from tests.processes import ROOT


@pytest.fixture(autouse=True)
def no_key_in_the_environment(monkeypatch):
    monkeypatch.delenv("CARD_HF_API_KEY", raising=False)


@pytest.fixture
def served():
    """Starts a server in a thread, and gives its URL."""

    @contextmanager
    def running(model, **settings):
        options = card_hf.ServeOptions(**settings)
        policy = options.policy_tokenizer and PolicyFormat.from_pretrained(options.policy_tokenizer)
        server = uvicorn.Server(
            uvicorn.Config(create_app(card_hf.load_scorer(model), options, policy), port=0, log_level="warning")
        )
        thread = threading.Thread(target=server.run, daemon=True)
        thread.start()
        while not server.started:
            assert thread.is_alive()
            time.sleep(0.01)
        yield f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}"
        server.should_exit = True
        thread.join()

    with ExitStack() as stack:
        yield lambda model, **settings: stack.enter_context(running(model, **settings))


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
