"""Call a scorer beside the event loop, so that nothing that it does can stop the server or keep it from stopping."""

import asyncio
import ctypes
import queue
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress

from card_hf.data.examples import Example
from card_hf.errors import InputError
from card_hf.scoring.function_scorer import checked_rewards
from card_hf.scoring.scorer import Reward, ScorerError

Outcome = list[Reward] | InputError
ExampleScoring = Callable[[Sequence[Example]], Sequence[Reward]]


class ScoringThread(threading.Thread):
    """A daemon, as Python waits at its exit for an executor's threads, and a scorer may never return."""

    def __init__(self, score: ExampleScoring) -> None:
        super().__init__(daemon=True)
        self._score = score
        self._calls: queue.SimpleQueue[tuple[Future[Outcome], Sequence[Example]] | None] = queue.SimpleQueue()
        self.busy_since: float | None = None

    async def outcome(self, examples: Sequence[Example]) -> Outcome:
        """The rewards, or the error. That is a `ScorerError` unless a text is to blame."""
        future, self.busy_since = Future[Outcome](), time.monotonic()
        self._calls.put((future, examples))
        outcome = await asyncio.wrap_future(future)
        self.busy_since = None
        return outcome

    def stop(self) -> None:
        self._calls.put(None)
        if self.busy_since is not None and self.ident is not None:
            # A daemon that is inside torch when Python exits aborts the process.
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self.ident), ctypes.py_object(SystemExit))

    def run(self) -> None:
        with suppress(SystemExit):
            for future, examples in iter(self._calls.get, None):
                if future.set_running_or_notify_cancel():
                    future.set_result(self._attempt(examples))

    def _attempt(self, examples: Sequence[Example]) -> Outcome:
        """Each error is a new one, as a traceback would keep the failed batch's tensors alive."""
        try:
            return checked_rewards(self._score(examples), [each.response for each in examples], allows_none=True)
        except ScorerError as error:
            return ScorerError(error.cause, error.quote)
        except InputError as error:
            return InputError(str(error))
        except BaseException as error:
            # Without its message, which may quote a text.
            failure = ScorerError(f"it raised {type(error).__name__}")
            failure.add_note("".join(traceback.format_tb(error.__traceback__)[1:][-3:]).rstrip())
            return failure
