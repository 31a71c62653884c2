"""A user's function as a scorer."""

import asyncio
import functools
import inspect
import math
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any

from card_hf.data.examples import Example
from card_hf.data.messages import Text
from card_hf.errors import InputError
from card_hf.scoring.chat import as_turns
from card_hf.scoring.function_files import from_anywhere, load_function
from card_hf.scoring.scorer import BaseScorer, Scorer, ScorerError, columns_in, examples_of
from card_hf.scoring.signatures import trl_signature
from card_hf.wording import listed

RewardFunction = Callable[..., Sequence[float | None] | Awaitable[Sequence[float | None]]]


class FunctionScorer(BaseScorer):
    """`source` is a function, an object with `score`, or a function's name as in `file.py:name`."""

    def __init__(self, source: RewardFunction | Scorer | str, *, as_chat: bool | None = None) -> None:
        self._source = from_anywhere(source) if isinstance(source, str) else source
        found = load_function(source) if isinstance(source, str) else source
        if isinstance(found, type) or not (callable(found) or isinstance(found, Scorer)):
            raise InputError(f"A model must be an id, a folder, a function or a Scorer, not {found!r:.60}.")
        self.function = found if callable(found) else found.score
        self.__name__ = function_name(self.function)
        self.signature = trl_signature(self.function, self.__name__)
        self.required_columns = self.signature.required_columns if self.signature else None
        self.as_chat = bool(self.signature and self.signature.wants_messages) if as_chat is None else as_chat

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process cannot import a function from a file by its module's name."""
        return functools.partial(FunctionScorer, as_chat=self.as_chat), (self._source,)

    def __call__(self, prompts: Sequence[Text], completions: Sequence[Text], **kwargs: Any) -> Any:
        """What the function returns. One that is written for TRL gets what TRL would give it."""
        if self.signature is not None:
            return self._call(prompts, completions, kwargs)
        return self._call(self.with_their_tools(prompts, kwargs), completions, {})

    def describe(self) -> str:
        columns = f", with {listed(list(map(repr, self.required_columns)))}" if self.required_columns else ""
        return "prompt and response as " + ("two turns" if self.as_chat else "they are given") + columns

    def score_examples(self, examples: Sequence[Example]) -> list[Any]:
        if self.signature is None or not examples:
            return list(super().score_examples(examples))
        # Rows with other columns go apart, or a row's reward would depend on its batch.
        kinds: dict[frozenset[str], list[int]] = {}
        for position, example in enumerate(examples):
            kinds.setdefault(frozenset(example.columns), []).append(position)
        rewards: dict[int, Any] = {}
        for positions in kinds.values():
            own = [examples[position] for position in positions]
            keywords = {name: [None] * len(own) for name in self.signature.required_columns} | columns_in(own)
            found = self._checked([each.prompt for each in own], [each.completion for each in own], keywords)
            rewards.update(zip(positions, found, strict=True))
        return [rewards[position] for position in range(len(examples))]

    def _score(self, prompts: Sequence[Text], responses: Sequence[Text]) -> list[Any]:
        if self.signature is None:
            return self._checked(prompts, responses, {})
        self.check_columns(())
        return self.score_examples(examples_of(prompts, responses, {}))

    def _checked(self, prompts: Sequence[Text], responses: Sequence[Text], keywords: Mapping[str, Any]) -> list[Any]:
        try:
            given = self._call(prompts, responses, keywords)
        except Exception as error:
            if isinstance(error, TypeError) and str(error).startswith("string indices") and not self.as_chat:
                raise ScorerError(
                    "it took a string for a list of messages. Pass as_chat, and it gets those."
                ) from error
            if isinstance(error, InputError) or not isinstance(self._source, str):
                raise
            # A command would otherwise end as if the fault were its own.
            frames = traceback.extract_tb(error.__traceback__)
            lines = [f" in line {each.lineno}" for each in frames if self._source.startswith(f"{each.filename}:")]
            raise ScorerError(f"it raised {type(error).__name__}{''.join(lines[-1:])}", f": {error}") from error
        return checked_rewards(given, responses, allows_none=self.signature is not None)

    def _call(self, prompts: Sequence[Text], responses: Sequence[Text], keywords: Mapping[str, Any]) -> Any:
        if self.as_chat and responses:
            prompts, responses = map(list, zip(*map(as_turns, prompts, responses), strict=True))
        if self.signature is None:
            given: Any = self.function(prompts, responses)
        else:
            offered = {**self.signature.outside_a_trainer(), **keywords, "prompts": prompts, "completions": responses}
            given = self.function(**self.signature.taken_from(offered))
        if inspect.isawaitable(given):
            given = _awaited(given)
        return list(given) if isinstance(given, Iterator) else given


def unwrapped(function: Any) -> Any:
    return unwrapped(function.func) if isinstance(function, functools.partial) else function


def function_name(function: object) -> str:
    """As TRL calls it in its logs."""
    return getattr(unwrapped(function), "__name__", type(unwrapped(function)).__name__)


def checked_rewards(given: Any, responses: Sequence[Text], *, allows_none: bool = False) -> list[Any]:
    demand = f"it must give one finite reward for each of {len(responses)} texts"
    try:
        rewards = None if isinstance(given, str | Mapping) else list(given)
    except TypeError:
        rewards = None
    if rewards is None or len(rewards) != len(responses):
        raise ScorerError(demand, f", but gave {f'{given!r:.60}' if rewards is None else len(rewards)}.")
    for reward, response in zip(rewards, responses, strict=True):
        if not _is_finite(reward) and not (allows_none and reward is None):
            raise ScorerError(demand, f", but gave {reward!r:.40} for {response!r:.60}.")
    return [None if reward is None else float(reward) for reward in rewards]


def _awaited(pending: Awaitable[Any]) -> Any:
    running = asyncio.run_coroutine_threadsafe(_outcome(pending), _event_loop())
    try:
        outcome = running.result()
    finally:
        # After Ctrl-C a judge would go on making calls that nobody reads.
        running.cancel()
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome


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
