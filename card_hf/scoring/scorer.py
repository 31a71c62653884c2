"""What the audit, the commands and the recipes ask of a reward model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

from card_hf.data.examples import Example
from card_hf.data.messages import Text, defines_tools, with_tools
from card_hf.errors import InputError

ScoringFunction = Callable[[Sequence[Text], Sequence[Text]], Sequence[float]]
# None where a reward function does not apply to a row.
Reward = float | None
# What TRL gives a reward function beside the texts and the data's columns.
FROM_THE_TRAINER = ("completion_ids", "trainer_state", "log_metric", "log_extra", "environments")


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

    # TRL logs a reward function under its name.
    __name__ = "reward"
    revision: str | None = None  # the commit, for a model from the Hub
    reads_whole_texts = True  # so that its time grows with a text's length, without bound
    required_columns: tuple[str, ...] | None = None  # None if it reads no other column of a row at all

    def score(self, prompts: Sequence[Text | None] | None, responses: Sequence[Text]) -> list[float]:
        """One reward for each prompt with its response. Both are strings or message lists."""
        if isinstance(prompts, str) or isinstance(responses, str):
            raise InputError("score takes lists of prompts and responses, not one string.")
        prompts = [None] * len(responses) if prompts is None else prompts
        if len(prompts) != len(responses):
            raise InputError(f"Got {len(prompts)} prompts but {len(responses)} responses.")
        return self._score(["" if prompt is None else prompt for prompt in prompts], responses) if len(prompts) else []

    def score_examples(self, examples: Sequence[Example]) -> Sequence[Reward]:
        """As `score`, for texts that come with the other columns of their rows."""
        return self.score([each.prompt for each in examples], [each.response for each in examples])

    def check_columns(self, present: Collection[str]) -> None:
        if missing := [name for name in self.required_columns or () if name not in present]:
            there = f"the columns are {list(present)!s:.300}" if present else "the texts came without columns"
            raise InputError(f"{self.__name__} needs a column {missing[0]!r}, and {there}.")

    def __call__(self, prompts: Sequence[Text], completions: Sequence[Text], **kwargs: Any) -> list[float]:
        return self.score(self.with_their_tools(prompts, kwargs), completions)

    @staticmethod
    def with_their_tools(prompts: Sequence[Text], columns: Mapping[str, Any]) -> Sequence[Text]:
        """TRL passes the data set's other columns too, of which `tools` goes to the chat template."""
        if (tools := columns.get("tools")) is None:
            return prompts
        return [with_tools(each, own) if defines_tools(own) else each for each, own in zip(prompts, tools, strict=True)]

    @abstractmethod
    def describe(self) -> str:
        """How it reads a text, as a phrase such as "prompt and response as one text"."""

    def notes(self) -> list[str]:
        """What a user should know about the texts scored so far, as phrases such as "3 read in several windows"."""
        return []

    @abstractmethod
    def _score(self, prompts: Sequence[Text], responses: Sequence[Text]) -> list[float]: ...


def examples_of(
    prompts: Sequence[Text] | None, responses: Sequence[Text], keywords: Mapping[str, Any]
) -> list[Example]:
    """Each text with its entry in each of the `keywords` that is a column."""
    columns = {
        name: values
        for name, values in keywords.items()
        if name not in FROM_THE_TRAINER and isinstance(values, list | tuple) and len(values) == len(responses)
    }
    return [
        Example("" if prompts is None else prompts[row], response, {name: own[row] for name, own in columns.items()})
        for row, response in enumerate(responses)
    ]


def columns_in(examples: Sequence[Example]) -> dict[str, list[Any]]:
    """The other way round, without the texts themselves. A row that lacks a column has None, as in a data set."""
    names = dict.fromkeys(name for each in examples for name in each.columns)
    ours = ("prompt", "prompts", "completion", "completions", "responses", *FROM_THE_TRAINER)
    return {name: [each.columns.get(name) for each in examples] for name in names if name not in ours}
