"""A scorer that asks `card-hf serve`."""

import functools
import json
import os
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote, urlsplit, urlunsplit

import urllib3

from card_hf.data.examples import Example
from card_hf.data.spool import chunks
from card_hf.errors import InputError
from card_hf.scoring.scorer import BaseScorer, Reward, ScorerError, checked_rewards, columns_in

API_KEY_VARIABLE = "CARD_HF_API_KEY"
ROUTES = ("/score", "/get_reward", "/classify")
# The timeout is OpenRLHF's too.
TIMEOUT, RETRIES = 180.0, 6
FAULTS_OF_THE_TEXTS = (400, 413, 422)


def is_url(model: object) -> bool:
    return isinstance(model, str) and model.casefold().startswith(("http://", "https://"))


def without_password(url: str) -> str:
    scheme, _, rest = url.partition("://")
    return f"{scheme}://{rest.rpartition('@')[2]}"


class RemoteScorer(BaseScorer):
    """The key is the URL's password, or else comes from the environment. Failed requests are retried."""

    def __init__(self, url: str, *, timeout: float = TIMEOUT, retries: int = RETRIES) -> None:
        try:
            parts = urlsplit(url)
        except ValueError as error:
            raise InputError(f"{without_password(url)} is no valid URL.") from error
        path = parts.path.rstrip("/")
        path = next((path.removesuffix(route) for route in ROUTES if path.endswith(route)), path)
        self.url = without_password(urlunsplit((parts.scheme, parts.netloc, path, "", "")))
        self.name = parts.hostname or "server"
        key = unquote(parts.password) if parts.password else os.environ.get(API_KEY_VARIABLE)
        self._headers = {"Authorization": f"Bearer {key}".encode().decode("latin-1")} if key else {}
        self._timeout = urllib3.Timeout(connect=min(timeout, 10), read=timeout)
        self._retry = urllib3.Retry(
            retries,
            allowed_methods=None,
            status_forcelist=(429, 502, 503, 504),
            backoff_factor=0.5,
            raise_on_status=False,
        )

    @functools.cached_property
    def _health(self) -> dict[str, Any]:
        return self._ask("/health")

    @property
    def origin(self) -> bytes:
        return self.url.encode()

    def describe(self) -> str:
        self.revision, columns = self._health.get("revision"), self._health.get("columns")
        self.required_columns = None if columns is None else tuple(columns)
        return f"{self._health.get('reads', 'texts')}, at {self.url}"

    def score_examples(self, examples: Sequence[Example]) -> list[Reward]:
        """A row's other columns go only to a server whose reward function takes them."""
        has_columns = any(each.columns for each in examples) and self._health.get("columns") is not None
        rewards = []
        for chunk in chunks(examples, lambda each: len(str(each if has_columns else (each.prompt, each.response)))):
            body = {"prompts": [each.prompt for each in chunk], "responses": [each.response for each in chunk]}
            reply = self._ask("/score", body | (columns_in(chunk) if has_columns else {}))
            rewards += checked_rewards(reply.get("rewards"), body["responses"])
        return rewards

    def _ask(self, route: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        try:
            reply = urllib3.request(
                "GET" if body is None else "POST",
                self.url + route,
                body=body and json.dumps(body, default=str),
                headers=self._headers | {"Content-Type": "application/json"},
                timeout=self._timeout,
                # A failing server's /health says 503, and still how its model reads texts.
                retries=self._retry if body else self._retry.new(status_forcelist=(429, 502, 504)),
                redirect=False,
            )
        except urllib3.exceptions.HTTPError as error:
            raise ScorerError(f"No answer from {self.url}: {getattr(error, 'reason', error)}") from error
        try:
            content = dict(reply.json())
        except (TypeError, ValueError) as error:
            raise ScorerError(f"{self.url} answered {reply.status}, and not as card-hf serve does.") from error
        if reply.status == 200 or "reads" in content:
            return content
        remedy = f" Set {API_KEY_VARIABLE}." if reply.status == 401 else ""
        cause, detail = f"{self.url} answered {reply.status}", f": {content.get('detail')}{remedy}"
        raise InputError(cause + detail) if reply.status in FAULTS_OF_THE_TEXTS else ScorerError(cause, detail)
