"""Clients and scorers for the tests of the server."""

import json
import re
import socket
import threading
import time
from urllib.parse import urlsplit

import urllib3

from card_hf import InputError
from tests.processes import ROOT

CARD_MODEL = str(ROOT / "tests/compatibility/format-1/gpt2")


def post(url, body, **headers):
    data = json.dumps(body) if isinstance(body, dict) else body
    return urllib3.request(
        "POST", url, body=data, headers={"Content-Type": "application/json"} | headers, retries=False
    )


def health(url):
    return urllib3.request("GET", f"{url}/health", retries=False)


def connect(url):
    return socket.create_connection(("127.0.0.1", urlsplit(url).port), timeout=60)


def sent(url, responses, missing=0):
    """An open connection on which a request went out, but for so many bytes at its end."""
    body, connection = json.dumps({"responses": responses}), connect(url)
    head = f"POST /score HTTP/1.1\r\nHost: a\r\nConnection: close\r\nContent-Length: {len(body)}\r\n"
    connection.sendall(f"{head}Content-Type: application/json\r\n\r\n{body[: len(body) - missing]}".encode())
    return connection


def answer(connection):
    """The status and the body."""
    with connection, connection.makefile("rb") as stream:
        head, _, body = stream.read().partition(b"\r\n\r\n")
    return int(head.split()[1]), json.loads(body)


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def until_waiting(url, count):
    until(lambda: health(url).json()["waiting"] == count)


def logged(log, event):
    """How often it happened, by its own lines and those that count its repeats."""
    return sum(int(count or 1) for count in re.findall(rf"(?:(\d+) more: )?{event}", log))


def lengths(prompts, responses):
    return [float(len(response)) for response in responses]


class Held:
    """Keeps the first batch until it is released, so that the others queue."""

    def __init__(self):
        self.batches, self.has_started, self.release = [], threading.Event(), threading.Event()

    def score(self, prompts, responses):
        self.batches.append(list(responses))
        self.has_started.set()
        assert self.release.wait(60)
        if "refuse" in responses:
            raise InputError("refused")
        return [1 / (text != "crash") * len(text) for text in responses]

    def occupy(self, url, responses=("first",)):
        connection = sent(url, responses)
        assert self.has_started.wait(60)
        return connection

    def queue(self, url, texts):
        """The connections of one request for each text, once all of them wait behind a first one."""
        self.first = self.occupy(url)
        connections = [sent(url, [text]) for text in texts]
        until_waiting(url, len(texts))
        return connections
