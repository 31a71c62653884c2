"""What an audit was run on: enough to repeat it, and to write the command that comes next."""

import hashlib
import platform
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from importlib.metadata import version
from typing import Any

from card_hf.data.formats import Pair
from card_hf.data.options import PairColumns, ResponseColumns, RewriteOptions
from card_hf.reporting.commands import Command
from card_hf.scoring.options import SourceOptions
from card_hf.scoring.remote import is_url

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

    def has_weights(self, model: str) -> bool:
        return model not in self.functions and not is_url(self.sources.get(model))

    def command(self, name: str, model: str, **flags: Any) -> Command:
        """On the same data."""
        source, dataset = self.sources.get(model, "MODEL"), self.dataset or "PAIRS"
        given: dict[str, Any] = {"model": source, "dataset": dataset}
        if name == "debias":
            given = {
                "model": source if self.has_weights(model) else "MODEL",
                "dataset": dataset if self.can_train else "PAIRS",
            }
        elif self.weights:
            given["model"] = [self.sources.get(part, "MODEL") for part in self.weights]
            given["reward_weights"] = list(self.weights.values())
        if name == "audit" and self.reward_column is not None:
            given["reward_column"] = self.reward_column
        return Command(name, given | self.flags | flags)


def reading_flags(options: object, *, of_model: bool = True) -> dict[str, Any]:
    """Those of `options` that were given and decide how the data is read, and the model too."""
    kinds = (*[SourceOptions] * of_model, PairColumns, ResponseColumns, RewriteOptions)
    defaults = {flag.name: flag.default for kind in kinds for flag in fields(kind)} | {"group_column": None}
    given = {name: getattr(options, name) for name in defaults if name != "device_map"}
    return {name: value for name, value in given.items() if value != defaults[name]}


def digest_of(pairs: Sequence[Pair]) -> str:
    hashed = hashlib.sha256()
    for pair in pairs:
        hashed.update(ascii([(side.prompt, side.response) for side in (pair.chosen, pair.rejected)]).encode())
    return hashed.hexdigest()
