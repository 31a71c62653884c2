"""The connections: as many as the system allows, while the rest wait, and an end to all of them when it stops."""

import asyncio
import socket
import sys
from typing import Any

import uvicorn
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from card_hf.scoring.remote import TIMEOUT
from card_hf.serving.access import Gatekeeper

# OpenRLHF opens one for each rollout, of 1,024 prompts by default. The kernel may shorten the backlog.
MOST_CONNECTIONS = BACKLOG = 2**16
# For the model, the scorer's temporary files and Ray.
SPARE_FILES = 256
IDLE_SECONDS = TIMEOUT


def raise_file_limit() -> int:
    """Returns how many connections the limit of open files then allows."""
    if sys.platform == "win32":
        return MOST_CONNECTIONS
    import resource

    limits, wanted = resource.getrlimit(resource.RLIMIT_NOFILE), MOST_CONNECTIONS + SPARE_FILES
    soft, hard = (wanted if limit == resource.RLIM_INFINITY else min(limit, wanted) for limit in limits)
    if soft < hard:
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, limits[1]))
    return max(hard - SPARE_FILES, hard // 2)


class RewardServer(uvicorn.Server):
    """It accepts connections itself, since uvicorn's event loop drops them in silence once the files run out."""

    def __init__(
        self, gatekeeper: Gatekeeper, listener: socket.socket, most_connections: int = MOST_CONNECTIONS
    ) -> None:
        # With a log_config, uvicorn would close every logging handler of the process.
        settings: dict[str, Any] = {"log_config": None, "ws": "none", "lifespan": "on"}
        settings["timeout_graceful_shutdown"] = gatekeeper.options.shutdown_seconds
        super().__init__(uvicorn.Config(gatekeeper, proxy_headers=False, **settings))
        self.gatekeeper, self.listener, self.most_connections = gatekeeper, listener, most_connections
        self.places = asyncio.Semaphore(most_connections)
        listener.listen(BACKLOG)
        listener.setblocking(False)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        self._accepting = asyncio.create_task(self._accept())

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._accepting.cancel()
        await asyncio.wait([self._accepting])
        self.gatekeeper.hurry_uploads()
        await super().shutdown([self.listener])

    async def _accept(self) -> None:
        loop, journal = asyncio.get_running_loop(), self.gatekeeper.journal
        while True:
            if self.places.locked():
                journal.note(f"All {self.most_connections:,} connections are in use, so more wait. See ulimit -Hn.")
            await self.places.acquire()
            try:
                accepted, _ = await loop.sock_accept(self.listener)
                await loop.connect_accepted_socket(lambda: _Connection(self), accepted)
            except OSError as error:
                self.places.release()
                journal.note(f"Could not accept a connection: {error}")
                await asyncio.sleep(0.1)


class _Connection(AutoHTTPProtocol):  # type: ignore[misc, valid-type]
    """Gives its place back, if need be by force: uvicorn waits for ever for a request's headers."""

    def __init__(self, owner: RewardServer) -> None:
        super().__init__(config=owner.config, server_state=owner.server_state, app_state=owner.lifespan.state)
        self._owner = owner

    def connection_made(self, transport: asyncio.Transport) -> None:
        super().connection_made(transport)
        self._idle_timer = self.loop.call_later(IDLE_SECONDS, self._close_if_idle)

    def on_response_complete(self) -> None:
        self._idle_timer.cancel()
        self._idle_timer = self.loop.call_later(IDLE_SECONDS, self._close_if_idle)
        super().on_response_complete()

    def connection_lost(self, error: Exception | None) -> None:
        self._idle_timer.cancel()
        self._owner.places.release()
        super().connection_lost(error)

    def _close_if_idle(self) -> None:
        if self in self.connections and (self.cycle is None or self.cycle.response_complete):
            self._owner.gatekeeper.journal.note(f"Closed a connection that sent no request for {IDLE_SECONDS:g} s.")
            self.transport.abort()
