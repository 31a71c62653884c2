"""A user's function as a scorer, itself or named as `path/to/file.py:name` or `package.module:name`.

It is called by keyword as TRL does, or with prompts and responses by position.
"""

import asyncio
import functools
import importlib
import importlib.util
import inspect
import operator
import os
import re
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from card_hf.data.examples import Example
from card_hf.data.messages import Text, without_template_inputs
from card_hf.data.spool import digest
from card_hf.data.templates import as_turns
from card_hf.errors import InputError
from card_hf.scoring.scorer import (
    FROM_THE_TRAINER,
    BaseScorer,
    Reward,
    Scorer,
    ScorerError,
    checked_rewards,
    columns_in,
)
from card_hf.wording import listed

RewardFunction = Callable[..., Sequence[float | None] | Awaitable[Sequence[float | None]]]
# How TRL's own reward functions annotate their `completions`.
LISTS_OF_MESSAGES = re.compile(r"([\w.]+\[){2}(typing\.)?[dD]ict(\[[^\]]*\])?\]\]")
FUNCTION_NAME = re.compile(r"(?P<module>.+\.py|[A-Za-z_][\w.]*):(?P<name>[A-Za-z_][\w.]*)")


class FunctionScorer(BaseScorer):
    """`source` is a function, an object with `score`, or a function's name as in `file.py:name`."""

    def __init__(self, source: RewardFunction | Scorer | str, *, as_chat: bool | None = None) -> None:
        self._source = from_anywhere(source) if isinstance(source, str) else source
        found = load_function(source) if isinstance(source, str) else source
        if isinstance(found, type) or not (callable(found) or isinstance(found, Scorer)):
            raise InputError(f"A model must be an id, a folder, a function or a Scorer, not {found!r:.60}.")
        self.function = found if callable(found) else found.score
        self.name = function_name(self.function)
        self._keywords, self._takes_any = _trl_keywords(self.function)
        self.as_chat = bool(as_chat)
        if self._keywords is not None:
            self._required = [name for name, each in self._keywords.items() if each.default is each.empty]
            given = ("prompts", "completions", *FROM_THE_TRAINER)
            self.required_columns = tuple(name for name in self._required if name not in given)
            self.optional_columns = tuple(name for name in self._keywords if name not in (*given, *self._required))
            if as_chat is None and "completions" in self._keywords:
                self.as_chat = bool(LISTS_OF_MESSAGES.fullmatch(str(self._keywords["completions"].annotation)))

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process cannot import a function from a file by its module's name."""
        return functools.partial(FunctionScorer, as_chat=self.as_chat), (self._source,)

    @property
    def origin(self) -> bytes:
        """The function's file. One that was typed in has none."""
        function = unwrapped(self.function)
        with suppress(OSError, TypeError):
            return Path(inspect.getfile(function if inspect.isroutine(function) else type(function))).read_bytes()
        return b""

    def describe(self) -> str:
        columns = f", with {listed(list(map(repr, self.required_columns)))}" if self.required_columns else ""
        return "prompt and response as " + ("two turns" if self.as_chat else "they are given") + columns

    def __call__(self, prompts: Sequence[Text], completions: Sequence[Text], **kwargs: Any) -> list[Reward]:
        """A function that is written for TRL gets all that TRL gives, the trainer's own arguments too."""
        if self._keywords is None:
            return super().__call__(prompts, completions, **kwargs)
        return self._rewards(prompts, completions, kwargs)

    def score_examples(self, examples: Sequence[Example]) -> list[Reward]:
        # Rows with other columns go apart, or a row's reward would depend on its batch.
        kinds: dict[frozenset[str], list[int]] = {}
        for position, example in enumerate(examples):
            kinds.setdefault(frozenset(() if self._keywords is None else example.columns), []).append(position)
        rewards: dict[int, Reward] = {}
        for positions in kinds.values():
            own = [examples[position] for position in positions]
            prompts, responses = [each.prompt for each in own], [each.response for each in own]
            if self._keywords is not None:
                # It gets the tools and the template's arguments as columns.
                prompts, responses = (list(map(without_template_inputs, texts)) for texts in (prompts, responses))
            columns = {name: [None] * len(own) for name in self.required_columns or ()} | columns_in(own)
            rewards.update(zip(positions, self._rewards(prompts, responses, columns), strict=True))
        return [rewards[position] for position in range(len(examples))]

    def _rewards(self, prompts: Sequence[Text], responses: Sequence[Text], keywords: Mapping[str, Any]) -> list[Reward]:
        try:
            given = self._call(prompts, responses, keywords)
        except Exception as error:
            if isinstance(error, TypeError) and str(error).startswith("string indices") and not self.as_chat:
                remedy = "Pass as_chat, and it gets those."
                raise ScorerError(f"it took a string for a list of messages. {remedy}") from error
            if isinstance(error, InputError) or not isinstance(self._source, str):
                raise
            # A command would otherwise end as if the fault were its own.
            frames = traceback.extract_tb(error.__traceback__)
            lines = [f" in line {each.lineno}" for each in frames if self._source.startswith(f"{each.filename}:")]
            raise ScorerError(f"it raised {type(error).__name__}{''.join(lines[-1:])}", f": {error}") from error
        return checked_rewards(given, responses)

    def _call(self, prompts: Sequence[Text], responses: Sequence[Text], keywords: Mapping[str, Any]) -> Any:
        if self.as_chat and responses:
            prompts, responses = map(list, zip(*map(as_turns, prompts, responses), strict=True))
        if self._keywords is None:
            given: Any = self.function(prompts, responses)
        else:
            # Outside a trainer a function may name the trainer's arguments, and may log, but cannot read them.
            offered: dict[str, Any] = {name: _Missing(name) for name in FROM_THE_TRAINER if name in self._required}
            offered |= dict.fromkeys(("log_metric", "log_extra"), lambda *_, **__: None)
            offered |= {**keywords, "prompts": prompts, "completions": responses}
            given = self.function(**{key: offered[key] for key in offered if self._takes_any or key in self._keywords})
        if inspect.isawaitable(given):
            given = _awaited(given)
        return list(given) if isinstance(given, Iterator) else given


def unwrapped(function: Any) -> Any:
    return unwrapped(function.func) if isinstance(function, functools.partial) else function


def function_name(function: object) -> str:
    """As TRL calls it in its logs."""
    return getattr(unwrapped(function), "__name__", type(unwrapped(function)).__name__)


def _trl_keywords(function: Callable[..., Any]) -> tuple[dict[str, inspect.Parameter] | None, bool]:
    """The keywords that it names, or None if it takes two lists by position, and whether it takes any others."""
    try:
        signature = inspect.signature(function)
    except ValueError:  # It is compiled.
        return None, False
    every = signature.parameters.values()
    named = {each.name: each for each in every if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)}
    takes_any = any(each.kind is each.VAR_KEYWORD for each in every)
    if not named.keys() & {"completions", "completion_ids"}:
        try:
            signature.bind([], [])
            return None, False
        except TypeError:
            if not takes_any:
                raise InputError(
                    f"{function_name(function)}({', '.join(signature.parameters)}) is no reward function. It must take "
                    "(prompts, responses), or TRL's keywords, as in (completions, **kwargs), and give a reward for "
                    "each text of those lists."
                ) from None
    return named, takes_any


class _Missing:
    def __init__(self, name: str) -> None:
        self._name = name

    def _refuse(self, *_: Any) -> NoReturn:
        raise ScorerError(f"it reads {self._name}, which only a trainer has. Make it read the completions.")

    __getattr__ = __getitem__ = __iter__ = __len__ = _refuse


def _awaited(pending: Awaitable[Any]) -> Any:
    async def outcome() -> Any:
        """An error is a value, as a `SystemExit` would end the loop and leave every later call waiting."""
        try:
            return await pending
        except BaseException as error:
            return error

    running = asyncio.run_coroutine_threadsafe(outcome(), _event_loop())
    try:
        if isinstance(found := running.result(), BaseException):
            raise found
        return found
    finally:
        # After Ctrl-C a judge would go on making calls that nobody reads.
        running.cancel()


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, as an HTTP client is bound to its loop, and in a thread, as a notebook already runs one."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def names_function(model: object) -> bool:
    name = os.fspath(model) if isinstance(model, str | os.PathLike) else ""
    return bool(FUNCTION_NAME.fullmatch(name)) and not os.path.exists(name)


def from_anywhere(model: str | os.PathLike[str]) -> str:
    """The name of a function or of a model, for a process that may start in another folder."""
    name = os.fspath(model)
    return os.path.abspath(name) if os.path.exists(name.rpartition(":")[0] if names_function(name) else name) else name


def load_function(model: str | os.PathLike[str]) -> Any:
    place, _, name = os.fspath(model).rpartition(":")
    if place.endswith(".py") and not os.path.isfile(place):
        raise InputError(f"Cannot load {model}: there is no file {place}.")
    try:
        is_file = place.endswith(".py")
        module = _run(path := Path(place).resolve(), path.read_bytes()) if is_file else importlib.import_module(place)
    except (Exception, SystemExit) as error:
        raise InputError(f"Cannot load {model}: importing it raised {type(error).__name__}: {error}") from error
    try:
        return operator.attrgetter(name)(module)
    except AttributeError:
        own = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise InputError(f"Cannot load {model}: {place} has no {name!r}, only {own!s:.200}.") from None


@functools.cache
def _run(path: Path, source: bytes) -> ModuleType:
    """Once for all of its functions. As a script does, it can import the files beside it."""
    spec = importlib.util.spec_from_file_location(f"{path.stem}_{digest(bytes(path)).hex()[:8]}", path)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    exec(compile(source, path, "exec"), vars(module))
    return module
