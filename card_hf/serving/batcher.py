"""Score the requests that are waiting as one batch. None waits for a batch to fill, or for all of a larger one."""

import asyncio
import heapq
import threading
import time
import traceback
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager
from queue import SimpleQueue

from card_hf.data.examples import Example
from card_hf.errors import InputError
from card_hf.scoring.remote import TIMEOUT
from card_hf.scoring.scorer import Reward, ScorerError, checked_rewards

# Near enough for a budget. Tokenising here would hold up the event loop, and a function has no tokenizer.
CHARACTERS_PER_TOKEN = 4
# Texts have a limit too, as even an empty one takes time.
TOKENS_IN_A_BATCH, TEXTS_IN_A_BATCH = 32768, 256
FAILURES_OF_A_BROKEN_SCORER = 5

Scoring = Callable[[Sequence[Example]], Sequence[Reward]]
Outcome = list[Reward] | InputError


def characters(example: Example) -> int:
    """Messages count with their roles and other fields, which a chat template writes out too."""
    return len(str(example.prompt)) + len(str(example.response))


class _Job:
    """A request. Its texts from `taken` on still wait, and have `tokens` in all."""

    def __init__(self, examples: Sequence[Example], sizes: list[int]) -> None:
        self.examples, self.sizes, self.taken, self.tokens = examples, sizes, 0, sum(sizes)
        self.rewards: dict[int, Reward] = {}
        self.result: asyncio.Future[list[Reward]] = asyncio.get_running_loop().create_future()


class _Worker(threading.Thread):
    """A daemon and no executor, as Python waits for an executor's threads when it exits, and a scorer may hang."""

    def __init__(self, score: Scoring) -> None:
        super().__init__(daemon=True)
        self._score = score
        self.calls: SimpleQueue[tuple[Future[Outcome], list[Example]] | None] = SimpleQueue()
        self.busy_since: float | None = None

    def run(self) -> None:
        for future, examples in iter(self.calls.get, None):
            if future.set_running_or_notify_cancel():
                self.busy_since = time.monotonic()
                outcome, self.busy_since = self._attempt(examples), None
                future.set_result(outcome)

    def _attempt(self, examples: Sequence[Example]) -> Outcome:
        """An error is a `ScorerError` unless a text is to blame. It is a copy, as a traceback keeps tensors alive."""
        try:
            return checked_rewards(self._score(examples), [each.response for each in examples])
        except ScorerError as error:
            return ScorerError(error.cause, error.quote)
        except InputError as error:
            return InputError(str(error))
        except BaseException as error:
            # Without its message, which may quote a text.
            failure = ScorerError(f"it raised {type(error).__name__}")
            failure.add_note("".join(traceback.format_tb(error.__traceback__)[1:][-3:]).rstrip())
            return failure


class Batcher:
    def __init__(self, score: Scoring, most_tokens: int | None, workers: int) -> None:
        self._most_tokens = most_tokens or TOKENS_IN_A_BATCH
        self.workers = [_Worker(score) for _ in range(workers)]
        self._jobs: dict[_Job, None] = {}  # the oldest first
        self._has_jobs = asyncio.Event()
        self._was_oldest_served = False
        self._failures_in_a_row = self._waiting_tokens = self.waiting_texts = 0

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        tasks = [asyncio.create_task(self._feed(worker)) for worker in self.workers]
        yield
        for task, worker in zip(tasks, self.workers, strict=True):
            task.cancel()
            worker.calls.put(None)
            worker.join(0.5)

    @property
    def trouble(self) -> str | None:
        """Why a new request would probably get no reward."""
        if self._failures_in_a_row >= FAILURES_OF_A_BROKEN_SCORER:
            return f"The model failed on the last {self._failures_in_a_row} requests."
        if any((since := each.busy_since) and time.monotonic() - since > TIMEOUT for each in self.workers):
            return f"The model has been on one batch for over {TIMEOUT:g} seconds."
        return None

    def submit(self, examples: Sequence[Example], lengths: Sequence[int]) -> asyncio.Future[list[Reward]]:
        """`lengths` are in `characters`. Once the result fails or is cancelled, the texts that wait are dropped."""
        least = -(-self._most_tokens // TEXTS_IN_A_BATCH)
        job = _Job(examples, [max(1 + length // CHARACTERS_PER_TOKEN, least) for length in lengths])
        job.result.add_done_callback(lambda _: self._take(job, job.tokens))
        self._jobs[job] = None
        self.waiting_texts += len(examples)
        self._waiting_tokens += job.tokens
        self._has_jobs.set()
        return job.result

    async def _feed(self, worker: _Worker) -> None:
        worker.start()
        while True:
            while not self._jobs:
                self._has_jobs.clear()
                await self._has_jobs.wait()
            await self._settle(self._next_batch(), worker)

    def _next_batch(self) -> list[tuple[_Job, range]]:
        """The smallest requests and the oldest take turns, so that neither kind can starve the other."""
        oldest = next(iter(self._jobs))
        order: Iterable[_Job] = self._jobs
        if self._was_oldest_served:
            order = heapq.nsmallest(TEXTS_IN_A_BATCH, self._jobs, key=lambda job: job.tokens)
        # Each worker leaves the others their share.
        budget = left = min(self._most_tokens, self._waiting_tokens // len(self.workers))
        chosen: list[_Job] = []
        for job in order:
            if (left := left - job.tokens) < 0 and chosen:
                break
            chosen.append(job)
        self._was_oldest_served = oldest in chosen
        return [(job, self._take(job, budget)) for job in chosen]

    def _take(self, job: _Job, budget: int) -> range:
        """Out of the queue: as many of the job's texts as fit the budget, and at least one if any is left."""
        start, tokens = job.taken, 0
        while job.taken < len(job.sizes) and (not tokens or tokens + job.sizes[job.taken] <= budget):
            tokens += job.sizes[job.taken]
            job.taken += 1
        job.tokens -= tokens
        self._waiting_tokens -= tokens
        self.waiting_texts -= job.taken - start
        if not job.tokens:
            self._jobs.pop(job, None)
        return range(start, job.taken)

    async def _settle(self, batch: list[tuple[_Job, range]], worker: _Worker) -> None:
        """A batch that fails is halved until the fault is one request's alone."""
        if not (batch := [(job, positions) for job, positions in batch if not job.result.done()]):
            return
        places = [(job, position) for job, positions in batch for position in positions]
        worker.calls.put((call := Future[Outcome](), [job.examples[position] for job, position in places]))
        if not isinstance(outcome := await asyncio.wrap_future(call), InputError):
            self._failures_in_a_row = 0
            for (job, position), reward in zip(places, outcome, strict=True):
                job.rewards[position] = reward
                if len(job.rewards) == len(job.examples) and not job.result.done():
                    job.result.set_result([job.rewards[position] for position in range(len(job.examples))])
        elif len(batch) > 1:
            await self._settle(batch[: len(batch) // 2], worker)
            await self._settle(batch[len(batch) // 2 :], worker)
        elif not (result := batch[0][0].result).done():
            self._failures_in_a_row += isinstance(outcome, ScorerError)
            result.set_exception(outcome)
