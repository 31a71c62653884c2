"""What the audit, the commands and the recipes ask of a reward: a model, a function or a URL."""

import functools
import gc
import itertools
import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

from card_hf.data.examples import Example
from card_hf.data.messages import Text, with_template_inputs
from card_hf.errors import InputError

ScoringFunction = Callable[[Sequence[Text], Sequence[Text]], Sequence[float]]
# None where a reward function does not apply to a row.
Reward = float | None
# What TRL gives a reward function beside the texts and the data's columns.
FROM_THE_TRAINER = ("completion_ids", "trainer_state", "log_metric", "log_extra", "environments")

_BY_NAME: weakref.WeakValueDictionary[str, "BaseScorer"] = weakref.WeakValueDictionary()


class ScorerError(InputError):
    """The scorer is at fault, and not the texts. Only `quote`, which ends the message, may hold a part of a text."""

    def __init__(self, cause: str, quote: str = "") -> None:
        super().__init__(cause + quote)
        self.cause, self.quote = cause, quote


@runtime_checkable
class Scorer(Protocol):
    def score(self, prompts: Sequence[Text], responses: Sequence[Text]) -> Sequence[float]:
        """One reward for each prompt with its response. Both are strings or message lists."""


class BaseScorer(ABC):
    """The scorers that `load_scorer` gives. Each is also a reward function for TRL's GRPO and RLOO."""

    name = "reward"  # never a path
    revision: str | None = None  # the commit, for a model from the Hub
    reads_whole_texts = True  # so that its time grows with a text's length, without bound
    required_columns: tuple[str, ...] | None = None  # None if it reads no other column of a row at all
    optional_columns: tuple[str, ...] = ()  # those that it names and can do without

    @property
    def bare(self) -> "BaseScorer":
        """Itself, without any correction."""
        return self

    @property
    def named_columns(self) -> list[str]:
        return [*(self.required_columns or ()), *self.bare.optional_columns]

    @property
    def origin(self) -> bytes:
        """What tells it from another scorer with its name."""
        return (self.revision or "").encode()

    @abstractmethod
    def score_examples(self, examples: Sequence[Example]) -> Sequence[Reward]:
        """One reward for each. `score` and a call from TRL both end here."""

    @abstractmethod
    def describe(self) -> str:
        """How it reads a text, as a phrase such as "prompt and response as one text"."""

    def score(self, prompts: Sequence[Text | None] | None, responses: Sequence[Text]) -> list[Any]:
        """One reward for each prompt with its response. Both are strings or message lists."""
        self.check_columns(())
        return list(self.score_examples(examples_of(prompts, responses, {})))

    def __call__(self, prompts: Sequence[Text], completions: Sequence[Text], **kwargs: Any) -> list[Any]:
        return list(self.score_examples(examples_of(prompts, completions, kwargs)))

    def notes(self) -> list[str]:
        """What a user should know about the texts scored so far, as phrases such as "3 read in several windows"."""
        return []

    def check_columns(self, present: Collection[str]) -> None:
        if missing := [name for name in self.required_columns or () if name not in present]:
            there = f"the columns are {list(present)!s:.300}" if present else "the texts came without columns"
            raise InputError(f"{self.name} needs a column {missing[0]!r}, and {there}.")

    @functools.cached_property
    def __name__(self) -> str:
        """TRL averages the rewards that share a name in its logs, so one that another scorer holds gets a number."""
        if self.name in _BY_NAME:
            gc.collect()  # Its holder may be garbage.
        names = itertools.chain([self.name], (f"{self.name}_{number}" for number in itertools.count(2)))
        return next(name for name in names if _BY_NAME.setdefault(name, self) is self)


def examples_of(
    prompts: Sequence[Text | None] | None, responses: Sequence[Text], keywords: Mapping[str, Any]
) -> list[Example]:
    """Each text with its entry in each of the `keywords` that is a column."""
    if isinstance(prompts, str) or isinstance(responses, str):
        raise InputError("score takes lists of prompts and responses, not one string.")
    if prompts is not None and len(prompts) != len(responses):
        raise InputError(f"Got {len(prompts)} prompts but {len(responses)} responses.")
    columns = {
        name: values
        for name, values in keywords.items()
        if name not in FROM_THE_TRAINER and isinstance(values, list | tuple) and len(values) == len(responses)
    }
    rows = ({name: values[position] for name, values in columns.items()} for position in range(len(responses)))
    asked = [""] * len(responses) if prompts is None else ["" if prompt is None else prompt for prompt in prompts]
    return [
        Example(with_template_inputs(prompt, row), response, row)
        for prompt, response, row in zip(asked, responses, rows, strict=True)
    ]


def columns_in(examples: Sequence[Example]) -> dict[str, list[Any]]:
    """The other way round, without the texts themselves. A row that lacks a column has None, as in a data set."""
    names = dict.fromkeys(name for each in examples for name in each.columns)
    ours = ("prompt", "prompts", "completion", "completions", "responses", *FROM_THE_TRAINER)
    return {name: [each.columns.get(name) for each in examples] for name in names if name not in ours}


def checked_rewards(given: Any, responses: Sequence[Text]) -> list[Reward]:
    """What a function or a server gave, as floats. NaN means None, as it does to TRL."""
    demand = f"it must give one finite reward for each of {len(responses)} texts"
    try:
        values = None if isinstance(given, str | Mapping) else list(given)
    except TypeError:
        values = None
    if values is None or len(values) != len(responses):
        raise ScorerError(demand, f", but gave {f'{given!r:.60}' if values is None else len(values)}.")
    rewards: list[Reward] = []
    for value, response in zip(values, responses, strict=True):
        try:
            number = math.nan if value is None else float(value)
        except (TypeError, ValueError, OverflowError):
            number = math.inf
        if math.isinf(number):
            raise ScorerError(demand, f", but gave {value!r:.40} for {response!r:.60}.")
        rewards.append(None if math.isnan(number) else number)
    return rewards
