"""What the audit, the commands and the recipes ask of a reward model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Protocol, runtime_checkable

from card_hf.data.messages import Text, defines_tools, with_tools
from card_hf.errors import InputError

ScoringFunction = Callable[[Sequence[Text], Sequence[Text]], Sequence[float]]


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

    def score(self, prompts: Sequence[Text | None] | None, responses: Sequence[Text]) -> list[float]:
        """One reward for each prompt with its response. Both are strings or message lists."""
        if isinstance(prompts, str) or isinstance(responses, str):
            raise InputError("score takes lists of prompts and responses, not one string.")
        prompts = [None] * len(responses) if prompts is None else prompts
        if len(prompts) != len(responses):
            raise InputError(f"Got {len(prompts)} prompts but {len(responses)} responses.")
        return self._score(["" if prompt is None else prompt for prompt in prompts], responses) if len(prompts) else []

    def __call__(self, prompts: Sequence[Text], completions: Sequence[Text], **kwargs: Any) -> list[float]:
        """TRL passes the data set's other columns too, of which `tools` goes to the chat template."""
        if (tools := kwargs.get("tools")) is not None:
            prompts = [
                with_tools(prompt, own) if defines_tools(own) else prompt
                for prompt, own in zip(prompts, tools, strict=True)
            ]
        return self.score(prompts, completions)

    @abstractmethod
    def describe(self) -> str:
        """How it reads a text, as a phrase such as "prompt and response as one text"."""

    def notes(self) -> list[str]:
        """What a user should know about the texts scored so far, as phrases such as "3 read in several windows"."""
        return []

    @abstractmethod
    def _score(self, prompts: Sequence[Text], responses: Sequence[Text]) -> list[float]: ...
