"""A user's function as a scorer."""

import asyncio
import functools
import inspect
import math
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from card_hf.data.messages import Text
from card_hf.scoring.chat import as_turns
from card_hf.scoring.scorer import BaseScorer, ScorerError, ScoringFunction

AsyncScoringFunction = Callable[[Sequence[Text], Sequence[Text]], Awaitable[Sequence[float]]]


class FunctionScorer(BaseScorer):
    def __init__(self, function: ScoringFunction | AsyncScoringFunction, *, as_chat: bool = False) -> None:
        self.function, self.as_chat = function, as_chat
        self.__name__ = getattr(function, "__name__", type(function).__name__)

    def describe(self) -> str:
        return "prompt and response as " + ("two turns" if self.as_chat else "they are given")

    def _score(self, prompts: Sequence[Text], responses: Sequence[Text]) -> list[float]:
        if self.as_chat:
            prompts, responses = map(list, zip(*map(as_turns, prompts, responses), strict=True))
        given: Any = self.function(prompts, responses)
        if inspect.isawaitable(given):
            given = asyncio.run_coroutine_threadsafe(_outcome(given), _event_loop()).result()
            if isinstance(given, BaseException):
                raise given
        return checked_rewards(given, responses)


def checked_rewards(given: Any, responses: Sequence[Text]) -> list[float]:
    demand = f"it must give one finite reward for each of {len(responses)} texts"
    try:
        rewards = None if isinstance(given, str | Mapping) else list(given)
    except TypeError:
        rewards = None
    if rewards is None or len(rewards) != len(responses):
        raise ScorerError(demand, f", but gave {f'{given!r:.60}' if rewards is None else len(rewards)}.")
    for reward, response in zip(rewards, responses, strict=True):
        if not _is_finite(reward):
            raise ScorerError(demand, f", but gave {reward!r:.40} for {response!r:.60}.")
    return list(map(float, rewards))


async def _outcome(pending: Awaitable[Any]) -> Any:
    """Its error is a value, as a `SystemExit` would end the loop and leave every later call waiting."""
    try:
        return await pending
    except BaseException as error:
        return error


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, as an HTTP client is bound to its loop, and in a thread, as a notebook already runs one."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def _is_finite(reward: Any) -> bool:
    try:
        return math.isfinite(float(reward))
    except (TypeError, ValueError):
        return False
