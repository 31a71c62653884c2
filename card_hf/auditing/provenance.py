"""What an audit was run on: enough to repeat it, and to write the command that comes next."""

import hashlib
import platform
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any

from card_hf.data.formats import Pair
from card_hf.scoring.remote import is_url

PACKAGES = ("card-hf", "torch", "transformers", "tokenizers")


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

    def command(self, name: str, model: str, **flags: Any) -> str:
        """A shell line on the same data. PAIRS and MODEL stand for what has no name, or no weights here."""
        source = self.sources.get(model, "MODEL")
        given = (
            {"model": "MODEL" if name == "debias" and is_url(source) else source, "dataset": self.dataset or "PAIRS"}
            | self.flags
            | flags
        )
        return shlex.join(["card-hf", name, *(word for flag in given.items() for word in _words(*flag))])


def digest_of(pairs: Sequence[Pair]) -> str:
    hashed = hashlib.sha256()
    for pair in pairs:
        hashed.update(ascii([(side.prompt, side.response) for side in (pair.chosen, pair.rejected)]).encode())
    return hashed.hexdigest()


def _words(name: str, value: Any) -> list[str]:
    if isinstance(value, list):
        return [word for item in value for word in _words(name, item)]
    if isinstance(value, bool):
        return [f"--{name}"] if value else [f"--{name}", "false"]
    return [f"--{name}={value}"] if str(value).startswith("-") else [f"--{name}", str(value)]
