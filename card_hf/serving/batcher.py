"""Score the requests that are waiting as one batch. None waits for a batch to fill."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

from card_hf.data.messages import Text
from card_hf.scoring.scorer import ScoringFunction
from card_hf.serving.metrics import ServerMetrics

# Near enough for a budget. Tokenising here would hold up the event loop, and a function has no tokenizer.
CHARACTERS_PER_TOKEN = 4


class QueueFull(Exception):
    pass


@dataclass(frozen=True)
class _Job:
    prompts: Sequence[Text]
    responses: Sequence[Text]
    tokens: int
    result: asyncio.Future[Sequence[float]]


class Batcher:
    def __init__(
        self, score: ScoringFunction, metrics: ServerMetrics, *, most_tokens: int, most_waiting: int, workers: int = 1
    ) -> None:
        self._score, self._metrics = score, metrics
        self._most_tokens, self._most_waiting, self._workers = most_tokens, most_waiting, workers
        self._jobs: deque[_Job] = deque()
        self._has_jobs = asyncio.Event()
        self.waiting = 0  # texts

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        workers = [asyncio.create_task(self._work()) for _ in range(self._workers)]
        yield
        for worker in workers:
            worker.cancel()

    async def score(self, prompts: Sequence[Text], responses: Sequence[Text]) -> Sequence[float]:
        """An empty queue takes any request, or one that is larger than the queue could never be scored."""
        if self.waiting and self.waiting + len(responses) > self._most_waiting:
            raise QueueFull
        tokens = 1 + sum(len(str(text)) for text in (*prompts, *responses)) // CHARACTERS_PER_TOKEN
        job = _Job(prompts, responses, tokens, asyncio.get_running_loop().create_future())
        self._jobs.append(job)
        self.waiting += len(responses)
        self._has_jobs.set()
        return await job.result

    async def _work(self) -> None:
        while True:
            while not self._jobs:
                self._has_jobs.clear()
                await self._has_jobs.wait()
            # Each worker leaves the others their share.
            budget = min(self._most_tokens, sum(job.tokens for job in self._jobs) // self._workers)
            batch = [self._jobs.popleft()]
            budget -= batch[0].tokens
            while self._jobs and self._jobs[0].tokens <= budget:
                batch.append(self._jobs.popleft())
                budget -= batch[-1].tokens
            self.waiting -= sum(len(job.responses) for job in batch)
            await self._settle(batch)

    async def _settle(self, batch: list[_Job]) -> None:
        """A batch that fails is halved until the fault is one request's alone."""
        prompts = [prompt for job in batch for prompt in job.prompts]
        responses = [response for job in batch for response in job.responses]
        try:
            rewards = iter(await asyncio.to_thread(self._score, prompts, responses))
        except Exception as error:
            if len(batch) == 1:
                if not batch[0].result.done():
                    batch[0].result.set_exception(error)
                return
        else:
            self._metrics.batch_texts.observe(len(responses))
            for job in batch:
                own = [next(rewards) for _ in job.responses]
                if not job.result.done():
                    job.result.set_result(own)
            return
        # Outside the handler, whose traceback would keep the failed batch's tensors alive.
        await self._settle(batch[: len(batch) // 2])
        await self._settle(batch[len(batch) // 2 :])
