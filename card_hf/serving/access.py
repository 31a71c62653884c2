"""See a scoring request in and out: its key, its size, the memory that it holds, and whether its client is there."""

import asyncio
import base64
import binascii
import hmac
import json
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from fastapi import Response
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from card_hf.commands.serve.settings import ServeOptions
from card_hf.scoring.remote import ROUTES, TIMEOUT
from card_hf.serving.journal import Journal
from card_hf.serving.metrics import ServerMetrics

# What a waiting request holds: its connection and tasks, each byte in the body and in a string, each parsed object.
MEMORY_PER_REQUEST, MEMORY_PER_BYTE, MEMORY_PER_OBJECT = 40_000, 4, 400
UPLOAD_SECONDS, UPLOAD_SECONDS_WHEN_STOPPING = TIMEOUT, 2.0
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 503: {"Retry-After": "1"}}


class Refusal(Exception):
    """`reason` goes to the log. The client gets `detail`, which may quote its own texts."""

    def __init__(self, status: int, reason: str, detail: str | None = None) -> None:
        self.status, self.reason, self.detail = status, reason, detail or reason

    def logged_reply(self, scope: Scope, journal: Journal) -> Response:
        journal.note(f"{self.status} to {_client(scope)}: {self.reason}")
        return json_reply({"detail": self.detail}, self.status, HEADERS.get(self.status))


@dataclass
class _Visit:
    memory: int = 0
    is_answered: bool = False


class Gatekeeper:
    """Every path needs the key, apart from `open_paths`. Logs each refusal, and each client that leaves."""

    def __init__(
        self,
        app: ASGIApp,
        options: ServeOptions,
        metrics: ServerMetrics,
        journal: Journal,
        open_paths: Collection[str],
    ) -> None:
        self.app, self.options, self.open_paths = app, options, open_paths
        self.metrics, self.journal = metrics, journal
        self._uploads: set[asyncio.Timeout] = set()
        self._memory = 0

    def hurry_uploads(self) -> None:
        """For a server that is stopping, which must not wait for a client that has stalled."""
        for upload in self._uploads:
            if not upload.expired():
                upload.reschedule(asyncio.get_running_loop().time() + UPLOAD_SECONDS_WHEN_STOPPING)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in self.open_paths:
            return await self.app(scope, receive, send)
        visit, start = _Visit(), time.perf_counter()
        # Any other path could hold a text.
        route = scope["path"] if scope["path"] in ROUTES else "other"

        async def counted(message: Message) -> None:
            if message["type"] == "http.response.start":
                visit.is_answered = True
                self._release(visit)
                self.metrics.requests.labels(route, message["status"]).inc()
                self.metrics.seconds.observe(time.perf_counter() - start)
            await send(message)

        try:
            await self._admit(scope, receive, counted, visit)
        except Refusal as refusal:
            await refusal.logged_reply(scope, self.journal)(scope, receive, counted)
        except ClientDisconnect:
            self.metrics.requests.labels(route, "lost").inc()
            self.journal.note(f"Lost a connection from {_client(scope)} before its reply. Its work is dropped.")
        finally:
            self._release(visit)

    async def _admit(self, scope: Scope, receive: Receive, send: Send, visit: _Visit) -> None:
        headers, key = Headers(scope=scope), self.options.api_key
        if key is not None and not hmac.compare_digest(_offered_key(headers), key.encode()):
            raise Refusal(401, "This server needs its API key as a Bearer token.")
        self._check_size(int(headers.get("content-length", 0)))
        self._reserve(visit, MEMORY_PER_REQUEST)
        try:
            await self._answer(scope, await self._body(receive, visit), receive, send, visit)
        except asyncio.CancelledError:
            # uvicorn cancels what is left when the time for stopping is up.
            if not visit.is_answered:
                raise Refusal(503, "The server stopped before the reward was ready; see --shutdown_seconds.") from None

    async def _body(self, receive: Receive, visit: _Visit) -> bytes:
        chunks, size, upload = [], 0, asyncio.timeout(UPLOAD_SECONDS)
        try:
            async with upload:
                self._uploads.add(upload)
                while (message := await receive())["type"] == "http.request":
                    chunks.append(chunk := message.get("body", b""))
                    self._check_size(size := size + len(chunk))
                    objects = chunk.count(b"{") + chunk.count(b"[")
                    self._reserve(visit, MEMORY_PER_BYTE * len(chunk) + MEMORY_PER_OBJECT * objects)
                    if not message.get("more_body"):
                        return b"".join(chunks)
        except TimeoutError:
            raise Refusal(408, "The request's body did not arrive in time.") from None
        finally:
            self._uploads.discard(upload)
        raise ClientDisconnect

    async def _answer(self, scope: Scope, body: bytes, receive: Receive, send: Send, visit: _Visit) -> None:
        async def whole_body() -> Message:
            return {"type": "http.request", "body": body}

        work, leaving = asyncio.ensure_future(self.app(scope, whole_body, send)), asyncio.ensure_future(receive())
        try:
            await asyncio.wait((work, leaving), return_when=asyncio.FIRST_COMPLETED)
            if not work.done() and not visit.is_answered:
                raise ClientDisconnect
            await work
        finally:
            work.cancel()
            leaving.cancel()

    def _check_size(self, size: int) -> None:
        if size > (most := self.options.max_request_bytes):
            raise Refusal(413, f"A request may have {most:,} bytes. Send fewer texts, or raise --max_request_bytes.")

    def _reserve(self, visit: _Visit, memory: int) -> None:
        """A request must leave as much room as it takes, so that large ones never shut out a small one."""
        visit.memory += memory
        self._memory += memory
        if self._memory > visit.memory > self.options.max_queue_bytes - self._memory:
            raise Refusal(503, "The queue's memory is full. Raise --max_queue_bytes, or add --replicas.")

    def _release(self, visit: _Visit) -> None:
        self._memory -= visit.memory
        visit.memory = 0


def json_reply(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    # As ASCII, since a reply may quote half of a character.
    return Response(json.dumps(content), status, headers, "application/json")


def _client(scope: Scope) -> str:
    return str(scope["client"][0]) if scope.get("client") else "a client"


def _offered_key(headers: Headers) -> bytes:
    """OpenRLHF sets no header, but its client sends a password in the URL as Basic authentication."""
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    offered = credentials.strip().encode("latin-1")
    if scheme.casefold() != "basic":
        return offered if scheme.casefold() == "bearer" else b""
    try:
        return base64.b64decode(offered).partition(b":")[2]
    except binascii.Error:
        return b""
