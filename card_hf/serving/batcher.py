"""Score the requests that are waiting as one batch. None waits for a batch to fill, or for all of a larger one."""

import asyncio
import heapq
import time
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from typing import NamedTuple

from card_hf.data.examples import Example
from card_hf.errors import InputError
from card_hf.scoring.remote import TIMEOUT
from card_hf.scoring.scorer import Reward, ScorerError
from card_hf.serving.journal import Journal
from card_hf.serving.metrics import ServerMetrics
from card_hf.serving.scoring_thread import ExampleScoring, ScoringThread

# Near enough for a budget. Tokenising here would hold up the event loop, and a function has no tokenizer.
CHARACTERS_PER_TOKEN = 4
# Even an empty text takes time.
MOST_TEXTS_IN_A_BATCH = 256
FAILURES_OF_A_BROKEN_SCORER = 5
LONG_WAIT, SECONDS_BETWEEN_CHECKS = TIMEOUT * 2 / 3, 10.0


class QueueFull(Exception):
    pass


def characters(example: Example) -> int:
    """Messages count with their roles and other fields, which a chat template writes out too."""
    return len(str(example.prompt)) + len(str(example.response))


class _Job:
    """A request. Its texts from `taken` on still wait, and have `tokens` in all."""

    def __init__(self, examples: Sequence[Example], sizes: list[int]) -> None:
        self.examples, self.sizes = examples, sizes
        self.taken, self.tokens, self.since = 0, sum(sizes), time.monotonic()
        self.rewards: dict[int, Reward] = {}
        self.result: asyncio.Future[list[Reward]] = asyncio.get_running_loop().create_future()


class _Part(NamedTuple):
    job: _Job
    positions: range


class Batcher:
    def __init__(
        self,
        score: ExampleScoring,
        metrics: ServerMetrics,
        journal: Journal,
        *,
        most_tokens: int,
        most_waiting: int,
        workers: int = 1,
    ) -> None:
        self._metrics, self._journal = metrics, journal
        self._most_tokens, self._most_waiting = most_tokens, most_waiting
        self._threads = [ScoringThread(score) for _ in range(workers)]
        self._jobs: dict[_Job, None] = {}  # the oldest first
        self._has_jobs = asyncio.Event()
        self._was_oldest_served = False
        self._failures_in_a_row = self._waiting_tokens = 0
        self.waiting = 0  # texts

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        tasks = [asyncio.create_task(work) for work in (self._watch(), *map(self._work, self._threads))]
        try:
            for thread in self._threads:
                thread.start()
            yield
        finally:
            for task in tasks:
                task.cancel()
            for thread in self._threads:
                thread.stop()
            deadline = time.monotonic() + 2
            for thread in self._threads:
                thread.join(deadline - time.monotonic())

    @property
    def trouble(self) -> str | None:
        """Why a new request would probably get no reward."""
        if self._failures_in_a_row >= FAILURES_OF_A_BROKEN_SCORER:
            return f"The model failed on the last {self._failures_in_a_row} requests."
        if any(each.busy_since and time.monotonic() - each.busy_since > TIMEOUT for each in self._threads):
            return f"The model has been on one batch for over {TIMEOUT:g} seconds."
        return None

    async def score(self, examples: Sequence[Example], lengths: Sequence[int]) -> list[Reward]:
        """The rewards of prompts with their responses, of so many `characters`. Cancelling drops what still waits."""
        # An empty queue takes any request, or one that is larger than the queue could never be scored.
        if self.waiting and self.waiting + len(examples) > self._most_waiting:
            raise QueueFull
        least = -(-self._most_tokens // MOST_TEXTS_IN_A_BATCH)
        job = _Job(examples, [max(1 + length // CHARACTERS_PER_TOKEN, least) for length in lengths])
        self._jobs[job] = None
        self.waiting += len(examples)
        self._waiting_tokens += job.tokens
        self._has_jobs.set()
        try:
            return await job.result
        finally:
            self._take(job, job.tokens)

    async def _work(self, thread: ScoringThread) -> None:
        while True:
            while not self._jobs:
                self._has_jobs.clear()
                await self._has_jobs.wait()
            await self._settle(self._next_batch(), thread)

    def _next_batch(self) -> list[_Part]:
        """The smallest requests and the oldest take turns, so that neither kind can starve the other."""
        oldest = next(iter(self._jobs))
        order: Iterable[_Job] = self._jobs
        if self._was_oldest_served:
            order = heapq.nsmallest(MOST_TEXTS_IN_A_BATCH, self._jobs, key=lambda job: job.tokens)
        # Each worker leaves the others their share.
        budget = left = min(self._most_tokens, self._waiting_tokens // len(self._threads))
        chosen: list[_Job] = []
        for job in order:
            if (left := left - job.tokens) < 0 and chosen:
                break
            chosen.append(job)
        self._was_oldest_served = oldest in chosen
        return [self._take(job, budget) for job in chosen]

    def _take(self, job: _Job, budget: int) -> _Part:
        """Out of the queue: as many of the job's texts as fit the budget, and at least one if any is left."""
        start, tokens = job.taken, 0
        while job.taken < len(job.sizes) and (not tokens or tokens + job.sizes[job.taken] <= budget):
            tokens += job.sizes[job.taken]
            job.taken += 1
        job.tokens -= tokens
        self._waiting_tokens -= tokens
        self.waiting -= job.taken - start
        if not job.tokens:
            self._jobs.pop(job, None)
        return _Part(job, range(start, job.taken))

    async def _settle(self, batch: list[_Part], thread: ScoringThread) -> None:
        """A batch that fails is halved until the fault is one request's alone."""
        if not (batch := [part for part in batch if not part.job.result.done()]):
            return
        places = [(job, position) for job, positions in batch for position in positions]
        outcome = await thread.outcome([job.examples[position] for job, position in places])
        if not isinstance(outcome, InputError):
            self._failures_in_a_row = 0
            self._metrics.batch_texts.observe(len(places))
            for (job, position), reward in zip(places, outcome, strict=True):
                job.rewards[position] = reward
                if len(job.rewards) == len(job.examples) and not job.result.done():
                    job.result.set_result([job.rewards[position] for position in range(len(job.examples))])
        elif len(batch) > 1:
            await self._settle(batch[: len(batch) // 2], thread)
            await self._settle(batch[len(batch) // 2 :], thread)
        elif not batch[0].job.result.done():
            self._failures_in_a_row += isinstance(outcome, ScorerError)
            batch[0].job.result.set_exception(outcome)

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(SECONDS_BETWEEN_CHECKS)
            if self._jobs and (wait := time.monotonic() - next(iter(self._jobs)).since) > LONG_WAIT:
                self._journal.note(
                    f"A request has waited {wait:.0f} seconds, and clients give up at {TIMEOUT:g}. "
                    f"{self.waiting:,} texts wait. Score them faster with --replicas."
                )
