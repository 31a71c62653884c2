"""The server's routes: our own, OpenRLHF's, verl's and vLLM's."""

import asyncio
import json
import logging
import math
import time
import uuid
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.security import HTTPBearer
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from scipy.special import expit
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from card_hf.auditing.monitor import HackingMonitor
from card_hf.data.examples import Example
from card_hf.errors import InputError
from card_hf.scoring.remote import TIMEOUT
from card_hf.scoring.scorer import BaseScorer, Reward, ScorerError
from card_hf.serving.access import Entrance, Refusal
from card_hf.serving.batcher import Batcher, characters
from card_hf.serving.bodies import ClassifyBody, Kind, OpenRLHFBody, ScoreBody, VerlBody, read_body
from card_hf.serving.models import ModelFacts
from card_hf.serving.options import ServerOptions

logger = logging.getLogger(__name__)
# A larger body is read in a thread, as the event loop would answer nobody meanwhile.
MOST_BYTES_IN_THE_LOOP = 2**14
LONG_WAIT = TIMEOUT * 2 / 3
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 503: {"Retry-After": "1"}}
# It takes this many real rewards to show their range.
ENOUGH_REWARDS, FAR_BELOW = 1000, -1e6


class Journal:
    """The server's log and its Prometheus figures. Neither holds the text of any request."""

    def __init__(self) -> None:
        self._repeats: dict[str, int] = {}
        own = self._registry = CollectorRegistry()
        ProcessCollector(registry=own)
        self.requests = Counter("card_hf_requests", "Scoring requests.", ["route", "status"], registry=own)
        self.seconds = Histogram("card_hf_request_seconds", "From a scoring request to its reply.", registry=own)
        self.nones = Counter("card_hf_none_rewards", "Texts for which the function gave None.", registry=own)
        sizes = [2**power for power in range(11)]
        self.batch_texts = Histogram("card_hf_batch_texts", "Texts in a scored batch.", buckets=sizes, registry=own)
        self._waiting = Gauge("card_hf_waiting_texts", "Texts in the queue.", registry=own)
        self._monitor = Gauge("card_hf_monitor", "The hacking monitor's figures.", ["figure"], registry=own)

    def figures(self, waiting: int, monitored: Mapping[str, float]) -> bytes:
        self._waiting.set(waiting)
        for name, value in monitored.items():
            self._monitor.labels(name.removeprefix("monitor/")).set(value)
        return generate_latest(self._registry)

    def note(self, event: str) -> None:
        """Logs an event at once, and its repeats as one count a second, as a burst can bring thousands."""
        if event not in self._repeats:
            logger.warning(event)
            asyncio.get_running_loop().call_later(1, self._log_repeats, event)
        self._repeats[event] = self._repeats.get(event, -1) + 1

    def flush(self) -> None:
        for event in list(self._repeats):
            self._log_repeats(event)

    def _log_repeats(self, event: str) -> None:
        if count := self._repeats.pop(event, 0):
            logger.warning("%d more: %s", count, event.partition("\n")[0])


class RewardFloor:
    """The number that stands for None. It is never above a reward that the server has given."""

    def __init__(self, chosen: float | None) -> None:
        self._chosen, self._count, self._lowest, self._highest = chosen, 0, math.inf, -math.inf

    def add(self, rewards: list[float]) -> None:
        self._count += len(rewards)
        self._lowest, self._highest = min([self._lowest, *rewards]), max([self._highest, *rewards])

    @property
    def value(self) -> float:
        if self._chosen is None and self._count >= ENOUGH_REWARDS:
            # Below any reward that is likely to come, but near enough not to swamp the others' advantages.
            return self._lowest - max(self._highest - self._lowest, abs(self._lowest), 1)
        return min(FAR_BELOW if self._chosen is None else self._chosen, self._lowest)


class Routes:
    """The scoring routes read their own bodies. FastAPI would parse one before it had checked the key or the size."""

    def __init__(
        self, scorer: BaseScorer, model: ModelFacts, options: ServerOptions, is_stopping: Callable[[], bool]
    ) -> None:
        self.app = FastAPI(title="card-hf", version=version("card-hf"), lifespan=self._running)
        self.scorer, self.model, self.options = scorer, model, options
        self.monitor = HackingMonitor(scorer, quotes_texts=False) if options.monitor else None
        self.journal, self.entrance = Journal(), Entrance(options, is_stopping)
        self.batcher = Batcher(self._score_batch, options.max_batch_tokens, options.replicas or 1)
        self._reading = asyncio.Lock()  # each further thread would slow the event loop and the scorer
        self._floor = RewardFloor(options.reward_for_none)
        self._add_route("/score", ScoreBody, self.score)
        self._add_route("/get_reward", OpenRLHFBody, self.get_reward)
        self._add_route("/compute_score", VerlBody, self.compute_score)
        self._add_route("/classify", ClassifyBody, self.classify)
        self.app.add_api_route("/health", self.health)
        self.app.add_api_route("/metrics", self.metrics)
        self.app.exception_handler(HTTPException)(self._misdirected)

    def score(self, body: ScoreBody, rewards: list[Reward]) -> dict[str, Any]:
        """One of `rewards` for each prompt with its response. Each is a string or a list of messages."""
        return {"rewards": rewards}

    def get_reward(self, body: OpenRLHFBody, rewards: list[Reward]) -> dict[str, Any]:
        """OpenRLHF's remote reward. `scores` are the rewards' sigmoids, and `extra_logs` the monitor's figures."""
        numbers = self._numbers(rewards)
        logs = {name: [value] * len(rewards) for name, value in self._monitored().items()}
        logs["none_share"] = [float(reward is None) for reward in rewards]
        return {"rewards": numbers, "scores": expit(numbers).tolist(), "extra_logs": logs}

    def compute_score(self, body: VerlBody, rewards: list[Reward]) -> dict[str, Any]:
        """For `recipes/verl_reward.py`: `rewards` holds the one rollout's."""
        return {"rewards": self._numbers(rewards)}

    def classify(self, body: ClassifyBody, rewards: list[Reward]) -> dict[str, Any]:
        """vLLM's route, for texts that are already templated. As there, the default is the reward's sigmoid."""
        values = self._numbers(rewards)
        values = values if body.use_activation is False else expit(values).tolist()
        data = [{"index": i, "label": "reward", "probs": [value], "num_classes": 1} for i, value in enumerate(values)]
        heading = {"id": f"classify-{uuid.uuid4().hex}", "object": "list", "created": int(time.time())}
        return heading | {"model": body.model or "reward", "data": data}

    async def health(self) -> Response:
        """503 while the model keeps failing, or is stuck in a batch."""
        facts = {"reads": self.model.reads, "revision": self.model.revision, "waiting": self.batcher.waiting_texts}
        columns = {} if self.model.columns is None else {"columns": self.model.columns}
        if trouble := self.batcher.trouble:
            return _json({"status": "failing", "detail": trouble, **facts, **columns}, 503)
        return _json({"status": "ok", **facts, **columns})

    async def metrics(self) -> Response:
        page = self.journal.figures(self.batcher.waiting_texts, self._monitored())
        return Response(page, media_type=CONTENT_TYPE_LATEST)

    def _add_route(self, path: str, kind: type[Kind], reply_to: Callable[[Kind, list[Reward]], dict[str, Any]]) -> None:
        async def answer(request: Request) -> Response:
            start = time.perf_counter()
            try:
                reply = _json(reply_to(*await self._scored(request, kind)))
            except Refusal as refusal:
                reply = self._refuse(request, refusal)
            except ClientDisconnect:
                self.journal.requests.labels(path, "lost").inc()
                self.journal.note(f"Lost a connection from {_client(request)} before its reply. Its work is dropped.")
                return Response()
            self.journal.requests.labels(path, reply.status_code).inc()
            self.journal.seconds.observe(time.perf_counter() - start)
            return reply

        body = {"required": True, "content": {"application/json": {"schema": kind.model_json_schema()}}}
        page: dict[str, Any] = {"name": reply_to.__name__, "description": reply_to.__doc__}
        # It only puts the key on the OpenAPI page.
        key = [Depends(HTTPBearer(auto_error=False))] if self.options.api_key else []
        self.app.post(path, dependencies=key, openapi_extra={"requestBody": body}, **page)(answer)

    async def _scored(self, request: Request, kind: type[Kind]) -> tuple[Kind, list[Reward]]:
        try:
            async with self.entrance.admitted(request) as content:
                if len(content) <= MOST_BYTES_IN_THE_LOOP:
                    body, examples, lengths = read_body(content, kind, self.model, self.options)
                else:
                    async with self._reading:
                        body, examples, lengths = await asyncio.to_thread(
                            read_body, content, kind, self.model, self.options
                        )
                return body, await self._rewards(request, examples, lengths) if examples else []
        except ScorerError as error:
            reason = "\n".join([f"The model failed: {error.cause}", *getattr(error, "__notes__", ())])
            raise Refusal(500, reason, f"The model failed: {error}") from None
        except InputError as error:
            raise Refusal(422, "A malformed body, or a text that the model cannot read.", str(error)) from None
        except asyncio.CancelledError:
            # uvicorn cancels what is left when the time for stopping is up.
            raise Refusal(503, "The server stopped before the reward was ready; see --shutdown_seconds.") from None

    async def _rewards(self, request: Request, examples: list[Example], lengths: list[int]) -> list[Reward]:
        # An empty queue takes any request, or one that is larger than the queue could never be scored.
        if (waiting := self.batcher.waiting_texts) and waiting + len(examples) > self.options.max_queue:
            raise Refusal(503, "The queue is full. Raise --max_queue, or add --replicas.")
        # After its body, the only message that a request can bring is that its client has left.
        either = result, _ = self.batcher.submit(examples, lengths), asyncio.ensure_future(request.receive())
        try:
            while not (await asyncio.wait(either, timeout=LONG_WAIT, return_when=asyncio.FIRST_COMPLETED))[0]:
                self.journal.note(
                    f"A request has waited {LONG_WAIT:g} seconds, and clients give up at {TIMEOUT:g}. Add --replicas."
                )
        finally:
            for each in either:
                each.cancel()
        if result.cancelled():
            raise ClientDisconnect
        rewards = result.result()
        self._floor.add([reward for reward in rewards if reward is not None])
        self.journal.nones.inc(rewards.count(None))
        return rewards

    def _numbers(self, rewards: list[Reward]) -> list[float]:
        """For clients that take no null."""
        floor = self._floor.value
        for _ in range(rewards.count(None)):
            self.journal.note(f"The function gave None, so the client got {floor:g}; see --reward_for_none.")
        return [floor if reward is None else reward for reward in rewards]

    def _score_batch(self, examples: Sequence[Example]) -> Sequence[Reward]:
        self.journal.batch_texts.observe(len(examples))
        # The monitor would read and keep all of a text that the model cuts.
        if self.monitor is None or max(map(characters, examples)) > self.options.max_text_characters:
            return self.scorer.score_examples(examples)
        return self.monitor.score_examples(examples)

    def _monitored(self) -> dict[str, float]:
        return {} if self.monitor is None else self.monitor.metrics

    def _refuse(self, request: Request, refusal: Refusal) -> Response:
        self.journal.note(f"{refusal.status} to {_client(request)}: {refusal.reason}")
        return _json({"detail": refusal.detail}, refusal.status, HEADERS.get(refusal.status))

    async def _misdirected(self, request: Request, error: HTTPException) -> Response:
        # Not under its own path, which could hold a text.
        self.journal.requests.labels("other", error.status_code).inc()
        return self._refuse(request, Refusal(error.status_code, f"{error.detail}. /docs lists the routes."))

    @asynccontextmanager
    async def _running(self, _: FastAPI) -> AsyncIterator[None]:
        async with self.batcher.running():
            yield
        self.journal.flush()


def _json(content: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    # As ASCII, since a reply may quote half of a character.
    return Response(json.dumps(content), status, headers, "application/json")


def _client(request: Request) -> str:
    return request.client.host if request.client else "a client"
