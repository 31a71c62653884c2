"""Run the app under uvicorn: take as many connections as the system allows while the rest wait, and stop cleanly."""

import asyncio
import atexit
import ipaddress
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import uvicorn

from card_hf.errors import INTERRUPTED, InputError
from card_hf.scoring.remote import API_KEY_VARIABLE, TIMEOUT
from card_hf.scoring.scorer import BaseScorer
from card_hf.serving.models import ModelFacts
from card_hf.serving.options import ServerOptions
from card_hf.serving.routes import Routes

# OpenRLHF opens one for each rollout, of 1,024 prompts by default. The kernel may shorten the backlog.
MOST_CONNECTIONS = BACKLOG = 2**16
# For the model, the scorer's temporary files and Ray.
SPARE_FILES = 256
SILENT_SECONDS = TIMEOUT


@contextmanager
def raised_file_limit() -> Iterator[int]:
    """Gives the number of connections that the limit of open files allows meanwhile."""
    if sys.platform == "win32":
        yield MOST_CONNECTIONS
        return
    import resource

    limits, wanted = resource.getrlimit(resource.RLIMIT_NOFILE), MOST_CONNECTIONS + SPARE_FILES
    soft, hard = (wanted if limit == resource.RLIM_INFINITY else min(limit, wanted) for limit in limits)
    if soft < hard:
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, limits[1]))
    try:
        yield max(hard - SPARE_FILES, hard // 2)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


class Listener(socket.socket):
    """Leaves connections in the kernel's backlog while all places are taken. uvicorn's own limit would refuse them."""

    free_places = MOST_CONNECTIONS
    note: Callable[[str], None]

    def __init__(self, host: str, port: int, *, may_be_public: bool) -> None:
        try:
            found = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
            family, kind, protocol, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
            if not (may_be_public or ipaddress.ip_address(address[0]).is_loopback):
                raise InputError(
                    f"Anyone who can reach {address[0]} could use the model. Pass api_key, set {API_KEY_VARIABLE}, or "
                    "pass allow_unauthenticated."
                )
            super().__init__(family, kind, protocol)
            self.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self.bind(address)
        except (OSError, UnicodeError) as error:
            raise InputError(f"Cannot listen on {host}:{port}: {error}") from error
        host, port = self.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    def accept(self) -> tuple[socket.socket, Any]:
        if self.free_places <= 0:
            self.note("All connections are in use, so more wait. See ulimit -Hn.")
            time.sleep(0.001)  # The event loop asks again in each round, and would take a whole core.
            raise BlockingIOError
        accepted, address = super().accept()
        return _Connection(accepted, self), address


class _Connection(socket.socket):
    """Holds a place until it is closed. uvicorn would wait for ever for a client that sends nothing."""

    def __init__(self, accepted: socket.socket, listener: Listener) -> None:
        super().__init__(accepted.family, accepted.type, accepted.proto, accepted.detach())
        self._listener, self._silence = listener, asyncio.get_running_loop().call_later(SILENT_SECONDS, self._hang_up)
        listener.free_places -= 1

    def recv(self, *arguments: Any) -> bytes:
        self._silence.cancel()
        return super().recv(*arguments)

    def close(self) -> None:
        self._silence.cancel()
        self._listener.free_places += self.fileno() != -1
        super().close()

    def _hang_up(self) -> None:
        self._listener.note(f"Closed a connection that sent no request for {SILENT_SECONDS:g} seconds.")
        with suppress(OSError):
            self.shutdown(socket.SHUT_RDWR)


class RewardServer:
    def __init__(self, scorer: BaseScorer, model: ModelFacts, options: ServerOptions, listener: Listener) -> None:
        self.routes = Routes(scorer, model, options, lambda: self.uvicorn.should_exit)
        config = uvicorn.Config(
            self.routes.app,
            log_config=None,  # Setting one up would close every logging handler of the process.
            loop="asyncio",  # uvloop goes past the listener, and drops connections in silence when the files run out.
            backlog=BACKLOG,
            timeout_graceful_shutdown=options.shutdown_seconds,
            lifespan="on",
            ws="none",
            proxy_headers=False,
        )
        self.uvicorn: uvicorn.Server = uvicorn.Server(config)
        self.listener, listener.note = listener, self.routes.journal.note
        listener.listen(BACKLOG)

    def run(self, announcement: str) -> None:
        """Prints the announcement once a signal would stop the server cleanly."""
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                # uvicorn raises the signal again once it has finished, which would kill the process.
                before = signal.signal(signal.SIGTERM, lambda *_: setattr(self.uvicorn, "should_exit", True))
                stack.callback(signal.signal, signal.SIGTERM, before or signal.SIG_DFL)
                stack.push(self._prepare_exit)
            print(announcement, file=sys.stderr, flush=True)
            self.uvicorn.run([self.listener])

    def _prepare_exit(self, error_type: type[BaseException] | None, *_: object) -> None:
        """Python aborts if it shuts down while a thread is inside torch. So beside a stuck scorer, it must not."""
        workers = self.routes.batcher.workers

        def exit_at_once() -> None:
            if any(worker.is_alive() for worker in workers):
                sys.stdout.flush()
                has_failed = error_type is not None or hasattr(sys, "last_value")
                os._exit(INTERRUPTED if error_type is KeyboardInterrupt else int(has_failed))

        if any(worker.is_alive() for worker in workers):
            atexit.register(exit_at_once)
