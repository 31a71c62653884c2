"""Turn a scoring request away before its body is parsed: without the key, or if it is too large."""

import base64
import binascii
import hmac
import json
import time
from collections.abc import Collection, Mapping

from fastapi import HTTPException, Response
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from card_hf.serving.metrics import ServerMetrics


def refusal(status: int, detail: str, headers: Mapping[str, str] | None = None) -> Response:
    # As ASCII, since the detail may quote half of a character.
    return Response(json.dumps({"detail": detail}), status, headers, "application/json")


class Gatekeeper:
    """Every path needs the key, apart from `open_paths`."""

    def __init__(
        self,
        app: ASGIApp,
        *,
        api_key: str | None,
        most_bytes: int,
        open_paths: Collection[str],
        routes: Collection[str],
        metrics: ServerMetrics,
    ) -> None:
        self.app, self.api_key, self.most_bytes = app, api_key, most_bytes
        self.open_paths, self.routes, self.metrics = open_paths, routes, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in self.open_paths:
            return await self.app(scope, receive, send)
        headers, start, size = Headers(scope=scope), time.perf_counter(), 0
        too_large = f"A request may have {self.most_bytes} bytes. Send fewer texts, or raise max_request_bytes."

        async def bounded() -> Message:
            nonlocal size
            message = await receive()
            if (size := size + len(message.get("body", b""))) > self.most_bytes:
                raise HTTPException(413, too_large)
            return message

        async def counted(message: Message) -> None:
            if message["type"] == "http.response.start" and scope["path"] in self.routes:
                self.metrics.requests.labels(scope["path"], message["status"]).inc()
                self.metrics.seconds.observe(time.perf_counter() - start)
            await send(message)

        app = self.app
        if self.api_key is not None and not hmac.compare_digest(_offered_key(headers), self.api_key.encode()):
            app = refusal(401, "This server needs its API key as a Bearer token.", {"WWW-Authenticate": "Bearer"})
        elif int(headers.get("content-length", 0)) > self.most_bytes:
            app = refusal(413, too_large)
        return await app(scope, bounded, counted)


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
