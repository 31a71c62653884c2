"""The server's routes: our own, OpenRLHF's, and the one of vLLM's that verl calls."""

import asyncio
import logging
import time
import traceback
import uuid
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from fastapi import Depends, FastAPI, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import AliasChoices, BaseModel, ConfigDict, Field
from scipy.special import expit

from card_hf.auditing.monitor import HackingMonitor
from card_hf.data.answers import TURN_HEADER
from card_hf.data.examples import Example, checked
from card_hf.data.messages import Text, read_text
from card_hf.data.row_stream import check_depth
from card_hf.errors import InputError
from card_hf.options.serve import ServeOptions
from card_hf.scoring.remote import ROUTES
from card_hf.scoring.scorer import BaseScorer
from card_hf.serving.access import Gatekeeper, refusal
from card_hf.serving.batcher import Batcher, QueueFull
from card_hf.serving.metrics import ServerMetrics
from card_hf.serving.queries import PolicyFormat, split_query

logger = logging.getLogger(__name__)


class ScoreRequest(BaseModel):
    # A misspelt `prompts` would otherwise be scored as none.
    model_config = ConfigDict(extra="forbid")

    prompts: list[Text | None] | None = None
    responses: list[Text] = Field(validation_alias=AliasChoices("responses", "completions"))


class OpenRLHFRequest(BaseModel):
    query: list[str]
    prompts: list[str | None] | None = None


class ClassifyRequest(BaseModel):
    input: str | list[str]
    model: str | None = None
    use_activation: bool | None = Field(None, validation_alias=AliasChoices("use_activation", "activation"))


def create_app(scorer: BaseScorer, options: ServeOptions, policy: PolicyFormat | None = None) -> FastAPI:
    monitor, metrics = HackingMonitor(scorer, quotes_texts=False) if options.monitor else None, ServerMetrics()
    limits = {"most_tokens": options.max_batch_tokens, "most_waiting": options.max_queue}
    batcher = Batcher((monitor or scorer).score, metrics, workers=options.replicas or 1, **limits)
    app = FastAPI(title="card-hf", version=version("card-hf"), lifespan=lambda _: batcher.running())
    # Only for the OpenAPI page, which then offers to send the key.
    shown = [Depends(HTTPBearer(auto_error=False))] if options.api_key else []
    reads, advised = scorer.describe(), asyncio.Event()

    def monitored() -> dict[str, float]:
        return {} if monitor is None else monitor.metrics

    async def rewards_of(sides: Sequence[tuple[Text, Text]]) -> Sequence[float]:
        for example in (Example(*texts) for texts in sides):
            checked(example.prompt_text + example.response_text)
        try:
            return await batcher.score(*zip(*sides, strict=True)) if sides else []
        except QueueFull as error:
            raise HTTPException(503, "The queue is full.", {"Retry-After": "1"}) from error
        except InputError:
            raise
        except Exception as error:
            # Without its message, which may quote a text.
            logger.error(
                "Scoring failed: %s\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
            )
            raise HTTPException(500, f"Scoring failed with {type(error).__name__}.") from error

    @app.post("/score", dependencies=shown)
    async def score(request: ScoreRequest) -> dict[str, list[float]]:
        """One reward for each prompt with its response. Each is a string or a list of messages."""
        check_depth([request.prompts, request.responses])
        texts = _paired(request.prompts, request.responses)
        sides = [(read_text(prompt or "", "a prompt"), read_text(reply, "a response")) for prompt, reply in texts]
        return {"rewards": list(await rewards_of(sides))}

    @app.post("/get_reward", dependencies=shown)
    async def get_reward(request: OpenRLHFRequest) -> dict[str, Any]:
        """OpenRLHF's remote reward. `scores` are the rewards' sigmoids, and `extra_logs` the monitor's figures."""
        texts, read = _paired(request.prompts, request.query), split_query if policy is None else policy.read
        if policy is None and not advised.is_set() and any(TURN_HEADER.match(query) for query in request.query):
            advised.set()
            logger.warning("Queries hold role markers. If the policy's are not this model's, pass --policy_tokenizer.")
        rewards = await rewards_of([read(query, prompt) for prompt, query in texts])
        logs = {name: [value] * len(rewards) for name, value in monitored().items()}
        return {"rewards": rewards, "scores": expit(rewards).tolist(), "extra_logs": logs}

    @app.post("/classify", dependencies=shown)
    async def classify(request: ClassifyRequest) -> dict[str, Any]:
        """vLLM's route, for texts that are already templated. As there, the default is the reward's sigmoid."""
        texts = [request.input] if isinstance(request.input, str) else request.input
        rewards = await rewards_of([("", text) for text in texts])
        values = rewards if request.use_activation is False else expit(rewards).tolist()
        data = [{"index": i, "label": "reward", "probs": [value], "num_classes": 1} for i, value in enumerate(values)]
        heading = {"id": f"classify-{uuid.uuid4().hex}", "object": "list", "created": int(time.time())}
        return heading | {"model": ascii(request.model or "reward")[1:-1], "data": data}

    @app.get("/health")
    async def health() -> dict[str, Any]:
        return {"status": "ok", "reads": reads, "revision": scorer.revision, "waiting": batcher.waiting}

    @app.get("/metrics", response_class=Response)
    async def prometheus() -> Response:
        return Response(metrics.page(batcher.waiting, monitored()), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(InputError)
    async def unreadable(_: Request, error: InputError) -> Response:
        return refusal(422, str(error))

    @app.exception_handler(RequestValidationError)
    async def malformed(_: Request, error: RequestValidationError) -> Response:
        # FastAPI's own reply repeats the whole body, and fails on one that it cannot encode.
        faults = (f"{'.'.join(map(str, fault['loc'])):.80}: {fault['msg']}" for fault in error.errors()[:3])
        return refusal(422, "; ".join(faults))

    app.add_middleware(
        Gatekeeper,
        api_key=options.api_key,
        most_bytes=options.max_request_bytes,
        open_paths=("/health", "/metrics", "/docs", "/redoc", "/openapi.json"),
        routes=ROUTES,
        metrics=metrics,
    )
    return app


def _paired(prompts: Sequence[Any] | None, texts: Sequence[Any]) -> list[tuple[Any, Any]]:
    if prompts is not None and len(prompts) != len(texts):
        raise InputError(f"Got {len(prompts)} prompts for {len(texts)} texts.")
    return list(zip(prompts or [None] * len(texts), texts, strict=True))
