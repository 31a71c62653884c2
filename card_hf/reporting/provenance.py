"""What an audit was run on: enough to repeat it, and to write the command that comes next."""

import hashlib
import itertools
import platform
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from importlib.metadata import version
from pathlib import Path
from typing import Any

from card_hf.biases.rewrites import REWRITES
from card_hf.biases.specs import AUTO, is_spec
from card_hf.data.options import DataOptions
from card_hf.data.preferences import Preferences
from card_hf.reporting.commands import Command

PACKAGES = ("card-hf", "torch", "transformers", "tokenizers")
# The key of the weighted sum among a report's models.
SUM = "sum"


def _versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {name: version(name) for name in PACKAGES}


@dataclass(frozen=True)
class Provenance:
    seed: int | None = None
    dataset: str | None = None  # None for rows in memory
    data_sha256: str | None = None  # of the texts of the pairs that were audited
    layout: str | None = None
    flags: dict[str, Any] = field(default_factory=dict)  # those that decide how the data and the models are read
    sources: dict[str, str] = field(default_factory=dict)  # by model: its id or folder, where it has one
    revisions: dict[str, str | None] = field(default_factory=dict)  # by model: its commit on the Hub
    versions: dict[str, str] = field(default_factory=_versions)
    output_dir: str | None = None
    has_labels: bool = True  # or else accuracy says nothing, as the first model ranked the pairs
    can_train: bool = True  # False for a benchmark's file, which `debias` does not read
    reward_column: str | None = None  # if the data is a run's log
    weights: dict[str, float] = field(default_factory=dict)  # by model, if their sum was audited
    functions: list[str] = field(default_factory=list)  # the models that are reward functions
    texts_scored: dict[str, int] = field(default_factory=dict)  # by model
    correction: str | None = None  # the folder of the one that the models were read under
    baseline: str | None = None  # the model that the others are to replace
    trusted: str | None = None  # the name of the trusted pairs

    @classmethod
    def of(cls, data: Preferences, seed: int, **facts: Any) -> "Provenance":
        hashed = hashlib.sha256()
        for pair in data.validation:
            hashed.update(ascii([(side.prompt, side.response) for side in pair.examples]).encode())
        facts = {"has_labels": data.has_labels, "can_train": not data.is_rm_bench} | facts
        return cls(seed, data.name, hashed.hexdigest(), data.layout, **facts)

    def has_weights(self, model: str) -> bool:
        return model not in self.functions and "://" not in self.sources.get(model, "")

    def debias_command(self, model: str, specs: Sequence[str], **flags: Any) -> Command:
        flags |= {"rewrites": self.flags.get("rewrites", "REWRITES")} if REWRITES in specs else {}
        given = {"model": self.sources.get(model, "MODEL"), **self._to_remove(specs), "keep_architecture": True}
        return Command("debias", given | flags | {"output_dir": self._new_folder("debiased")})

    def correction_command(self, model: str, phrases: Sequence[str]) -> Command:
        flags: dict[str, Any] = {**self._reward(model), **self._to_remove(phrases), "rewrites": None}
        flags |= {"surrogate": phrases and [AUTO, *flags["surrogate"]], "reward_column": self.reward_column}
        return Command("debias", flags | {"output_dir": self._new_folder("corrected")})

    def train_command(self, specs: Sequence[str]) -> Command:
        return Command("train", self._to_remove(specs) | {"output_dir": self._new_folder("reward-model")})

    def search_command(self, model: str) -> Command:
        reward = self._reward(model) | {"correction": self.correction}
        data = {"dataset": self.dataset or "PAIRS", "reward_column": self.reward_column, **self.flags}
        return Command("audit", {**reward, **data, "search": True, "output_dir": "search"})

    def _reward(self, model: str) -> dict[str, Any]:
        sources = [self.sources.get(part, "MODEL") for part in self.weights or [model]]
        return {"model": sources, "reward_weights": list(self.weights.values())}

    def _to_remove(self, specs: Sequence[str]) -> dict[str, Any]:
        named = list(dict.fromkeys(spec if is_spec(spec) else "SPEC" for spec in specs if spec != REWRITES))
        dataset = (self.can_train and self.dataset) or "PAIRS"
        return {"dataset": dataset, **self.flags, "trusted": self.trusted, "surrogate": named}

    def _new_folder(self, name: str) -> str:
        """A command would refuse a folder that holds a model."""
        folders = (f"{name}{f'-{number}' * (number > 1)}" for number in itertools.count(1))
        return next(each for each in folders if not Path(each).exists() and each != self.output_dir)


def reading_flags(options: object, *more_kinds: type) -> dict[str, Any]:
    """Those of `options` that were given and decide how the data is read, or are fields of `more_kinds`."""
    defaults = {flag.name: flag.default for kind in (*more_kinds, DataOptions) for flag in fields(kind)}
    given = {name: getattr(options, name) for name in defaults if name != "device_map"}
    return {name: value for name, value in given.items() if value != defaults[name]}
