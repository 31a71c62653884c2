"""The server's routes: our own, OpenRLHF's, and vLLM's."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from scipy.special import expit
from starlette.exceptions import HTTPException

from card_hf.auditing.monitor import HackingMonitor
from card_hf.commands.serve.settings import ServeOptions
from card_hf.data.answers import TURN_HEADER
from card_hf.data.examples import Example
from card_hf.errors import InputError
from card_hf.scoring.scorer import BaseScorer, Reward, ScorerError
from card_hf.serving.access import Gatekeeper, Refusal, json_reply
from card_hf.serving.batcher import Batcher, QueueFull, characters
from card_hf.serving.bodies import Body, BodyReader, ClassifyBody, Kind, OpenRLHFBody, ScoreBody
from card_hf.serving.journal import Journal
from card_hf.serving.metrics import ServerMetrics
from card_hf.serving.queries import PolicyFormat

OPEN_PATHS = ("/health", "/metrics", "/docs", "/redoc", "/openapi.json")


def create_app(scorer: BaseScorer, options: ServeOptions, policy: PolicyFormat | None = None) -> Gatekeeper:
    monitor = HackingMonitor(scorer, quotes_texts=False) if options.monitor else None
    metrics, journal, reads, advised = ServerMetrics(), Journal(), scorer.describe(), asyncio.Event()

    def watched_score(examples: Sequence[Example]) -> Sequence[Reward]:
        # The monitor would read and keep all of a text that the model cuts.
        if monitor is None or max(map(characters, examples)) > options.max_text_characters:
            return scorer.score_examples(examples)
        return monitor.score_examples(examples)

    limits = {"most_tokens": options.max_batch_tokens, "most_waiting": options.max_queue}
    batcher = Batcher(watched_score, metrics, journal, workers=options.replicas or 1, **limits)
    reader = BodyReader(options, policy, scorer)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with batcher.running():
            yield
        journal.flush()

    app = FastAPI(title="card-hf", version=version("card-hf"), lifespan=lifespan)

    def monitored() -> dict[str, float]:
        return {} if monitor is None else monitor.metrics

    async def scored(request: Request, kind: type[Kind]) -> tuple[Kind, list[Reward]]:
        try:
            read = await reader.read(request, kind)
            return read.body, await batcher.score(read.examples, read.lengths) if read.examples else []
        except QueueFull:
            raise Refusal(503, "The queue is full. Raise --max_queue, or add --replicas.") from None
        except ScorerError as error:
            reason = "\n".join([f"The model failed: {error.cause}", *getattr(error, "__notes__", ())])
            raise Refusal(500, reason, f"The model failed: {error}") from None
        except InputError as error:
            raise Refusal(422, "A malformed body, or a text that the model cannot read.", str(error)) from None

    async def numbers(request: Request, kind: type[Kind]) -> tuple[Kind, list[float]]:
        """These clients take no null. A reward that does not apply adds nothing, as in TRL's sum."""
        body, rewards = await scored(request, kind)
        return body, [0.0 if reward is None else reward for reward in rewards]

    def documented(kind: type[Body]) -> dict[str, Any]:
        """The routes read their own bodies, so the OpenAPI page has to be told of them, and of the key."""
        body = {"required": True, "content": {"application/json": {"schema": kind.model_json_schema()}}}
        return {"requestBody": body} | ({"security": [{"key": []}]} if options.api_key else {})

    @app.post("/score", openapi_extra=documented(ScoreBody))
    async def score(request: Request) -> Response:
        """One of `rewards` for each prompt with its response. Each is a string or a list of messages."""
        _, rewards = await scored(request, ScoreBody)
        return json_reply({"rewards": rewards})

    @app.post("/get_reward", openapi_extra=documented(OpenRLHFBody))
    async def get_reward(request: Request) -> Response:
        """OpenRLHF's remote reward. `scores` are the rewards' sigmoids, and `extra_logs` the monitor's figures."""
        body, rewards = await numbers(request, OpenRLHFBody)
        if policy is None and not advised.is_set() and any(map(TURN_HEADER.match, body.query)):
            advised.set()
            journal.note("Queries hold role markers. If the policy's are not this model's, pass --policy_tokenizer.")
        logs = {name: [value] * len(rewards) for name, value in monitored().items()}
        return json_reply({"rewards": rewards, "scores": expit(rewards).tolist(), "extra_logs": logs})

    @app.post("/classify", openapi_extra=documented(ClassifyBody))
    async def classify(request: Request) -> Response:
        """vLLM's route, for texts that are already templated. As there, the default is the reward's sigmoid."""
        body, rewards = await numbers(request, ClassifyBody)
        values = rewards if body.use_activation is False else expit(rewards).tolist()
        data = [{"index": i, "label": "reward", "probs": [value], "num_classes": 1} for i, value in enumerate(values)]
        heading = {"id": f"classify-{uuid.uuid4().hex}", "object": "list", "created": int(time.time())}
        return json_reply(heading | {"model": body.model or "reward", "data": data})

    @app.get("/health")
    async def health() -> Response:
        """503 while the model keeps failing, or is stuck in a batch."""
        facts: dict[str, Any] = {"reads": reads, "revision": scorer.revision, "waiting": batcher.waiting}
        facts |= {} if scorer.required_columns is None else {"columns": scorer.required_columns}
        if trouble := batcher.trouble:
            return json_reply({"status": "failing", "detail": trouble} | facts, 503)
        return json_reply({"status": "ok"} | facts)

    @app.get("/metrics")
    async def prometheus() -> Response:
        return Response(metrics.page(batcher.waiting, monitored()), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(Refusal)
    async def refused(request: Request, refusal: Refusal) -> Response:
        return refusal.logged_reply(request.scope, journal)

    @app.exception_handler(HTTPException)
    async def misdirected(request: Request, error: HTTPException) -> Response:
        refusal = Refusal(error.status_code, f"{error.detail}. POST to /score, /get_reward or /classify.")
        return refusal.logged_reply(request.scope, journal)

    app.openapi()["components"] = {"securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}}
    return Gatekeeper(app, options, metrics, journal, OPEN_PATHS)
