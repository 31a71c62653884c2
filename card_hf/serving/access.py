"""Let a request in: check its key, and receive its body within the limits on size, time and memory."""

import asyncio
import base64
import hmac
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from fastapi import Request
from starlette.requests import ClientDisconnect

from card_hf.scoring.remote import TIMEOUT
from card_hf.serving.options import ServerOptions

# What a waiting request holds: its connection and tasks, each byte in the body and in a string, each parsed object.
MEMORY_PER_REQUEST, MEMORY_PER_BYTE, MEMORY_PER_OBJECT = 40_000, 4, 400
UPLOAD_SECONDS, STALL_SECONDS_WHEN_STOPPING = TIMEOUT, 2.0


class Refusal(Exception):
    """`reason` goes to the log. The client gets `detail`, which may quote its own texts."""

    def __init__(self, status: int, reason: str, detail: str | None = None) -> None:
        self.status, self.reason, self.detail = status, reason, detail or reason


class Entrance:
    def __init__(self, options: ServerOptions, is_stopping: Callable[[], bool]) -> None:
        self._options, self._is_stopping = options, is_stopping
        self._memory = 0  # of all requests that have been let in

    @asynccontextmanager
    async def admitted(self, request: Request) -> AsyncIterator[bytearray]:
        """Gives the body, whose memory counts towards the limit until the block ends."""
        if (key := self._options.api_key) and not hmac.compare_digest(_offered_key(request), key.encode()):
            raise Refusal(401, "This server needs its API key as a Bearer token.")
        # A web page can post any other type to a loopback address.
        if not request.headers.get("content-type", "").partition(";")[0].strip().casefold().endswith("json"):
            raise Refusal(422, "The Content-Type must be application/json.")
        body, held, most = bytearray(), 0, self._options.max_request_bytes
        deadline, has_more = time.monotonic() + UPLOAD_SECONDS, True
        try:
            while has_more:
                chunk, has_more = await self._next_chunk(request, deadline)
                body += chunk
                if len(body) > most:
                    raise Refusal(413, f"A request may have {most:,} bytes. Send less, or raise --max_request_bytes.")
                memory = MEMORY_PER_BYTE * len(chunk) + MEMORY_PER_OBJECT * (chunk.count(b"{") + chunk.count(b"["))
                memory += 0 if held else MEMORY_PER_REQUEST
                held, self._memory = held + memory, self._memory + memory
                # A request must leave as much room as it takes, so that large ones never shut out a small one.
                if self._memory > held > self._options.max_queue_bytes - self._memory:
                    raise Refusal(503, "The queue's memory is full. Raise --max_queue_bytes, or add --replicas.")
            yield body
        finally:
            self._memory -= held

    async def _next_chunk(self, request: Request, deadline: float) -> tuple[bytes, bool]:
        while time.monotonic() < deadline:
            try:
                async with asyncio.timeout(STALL_SECONDS_WHEN_STOPPING):
                    message = await request.receive()
            except TimeoutError:
                if self._is_stopping():
                    break
            else:
                if message["type"] == "http.disconnect":
                    raise ClientDisconnect
                return message.get("body", b""), message.get("more_body", False)
        raise Refusal(408, "The request's body did not arrive in time.")


def _offered_key(request: Request) -> bytes:
    """OpenRLHF sets no header, but its client sends a password in the URL as Basic authentication."""
    scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
    if scheme.casefold() == "basic":
        with suppress(ValueError):
            return base64.b64decode(credentials).partition(b":")[2]
    return credentials.strip().encode("latin-1") if scheme.casefold() == "bearer" else b""
