"""How to call a reward function: by keyword as TRL does, or with prompts and responses by position."""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from inspect import Parameter
from typing import Any, NoReturn

from card_hf.errors import InputError
from card_hf.scoring.scorer import FROM_THE_TRAINER, ScorerError

TEXTS = ("prompts", "completions")
NAME_FOR_PROMPTS = re.compile(r"prompt|question|quer[yi]|instruct|input|context|^_|^.{1,2}$")


@dataclass(frozen=True)
class TRLSignature:
    named: tuple[str, ...]
    required: tuple[str, ...]
    takes_any: bool  # it has **kwargs
    wants_messages: bool  # by the annotation of its `completions`

    @property
    def required_columns(self) -> tuple[str, ...]:
        return tuple(name for name in self.required if name not in (*TEXTS, *FROM_THE_TRAINER))

    def taken_from(self, offered: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in offered.items() if self.takes_any or name in self.named}

    def outside_a_trainer(self) -> dict[str, Any]:
        """What stands in for the arguments that TRL adds. A function may name them and never use them."""
        missing = {name: _Missing(name) for name in FROM_THE_TRAINER if name in self.required}
        return missing | {"log_metric": _ignore, "log_extra": _ignore}


def trl_signature(function: Callable[..., Any], name: str) -> TRLSignature | None:
    """None for a function of prompts and responses by position, under whatever names."""
    try:
        signature = inspect.signature(function)
    except ValueError:  # It is compiled.
        return None
    every = list(signature.parameters.values())
    named = {each.name: each for each in every if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)}
    takes_any = any(each.kind is Parameter.VAR_KEYWORD for each in every)
    takes_two, by_keyword = _binds(signature, [], []), _binds(signature, **dict.fromkeys(named))
    if takes_two and not (by_keyword and _names_trls_arguments(list(named), takes_any=takes_any)):
        return None
    if not by_keyword or not (takes_any or "completions" in named):
        raise InputError(
            f"{name}({', '.join(signature.parameters)}) is no reward function. It must take (prompts, responses), or "
            "TRL's keywords, as in (completions, **kwargs), and give a reward for each text of those lists."
        )
    required = tuple(key for key, each in named.items() if each.default is Parameter.empty)
    annotation = str(named["completions"].annotation) if "completions" in named else ""
    wants_messages = bool(re.fullmatch(r"([\w.]+\[){2}(typing\.)?[dD]ict(\[[^\]]*\])?\]\]", annotation))
    return TRLSignature(tuple(named), required, takes_any, wants_messages)


def _names_trls_arguments(names: list[str], *, takes_any: bool) -> bool:
    """In `f(questions, completions)` the first are prompts, and in `f(solution, completions, **kwargs)` a column."""
    if names[1:2] == ["completions"] and names[0] != "prompts":
        return takes_any and not NAME_FOR_PROMPTS.search(names[0])
    return "completions" in names or "completion_ids" in names


def _binds(signature: inspect.Signature, /, *values: Any, **keywords: Any) -> bool:
    try:
        signature.bind(*values, **keywords)
    except TypeError:
        return False
    return True


def _ignore(*_: Any, **__: Any) -> None:
    pass


class _Missing:
    def __init__(self, name: str) -> None:
        self._name = name

    def _refuse(self, *_: Any) -> NoReturn:
        raise ScorerError(f"it reads {self._name}, which only a trainer has. Make it read the completions.")

    __getattr__ = __getitem__ = __iter__ = __len__ = _refuse
