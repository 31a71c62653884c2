"""The rewards that an audit has paid for, kept on disk until it ends."""

import inspect
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from card_hf.data.spool import digest
from card_hf.errors import writing
from card_hf.scoring.function_scorer import FunctionScorer, unwrapped
from card_hf.scoring.scorer import BaseScorer, Reward

PATTERN = "rewards-*.jsonl"


def ledger_path(folder: Path, name: str, scorer: BaseScorer) -> Path:
    """Another one once the function's file, or the server's model, has changed."""
    code = b""
    if isinstance(scorer, FunctionScorer):
        function = unwrapped(scorer.function)
        # A function that was typed in has no file.
        with suppress(OSError, TypeError):
            code = Path(inspect.getfile(function if inspect.isroutine(function) else type(function))).read_bytes()
    identity = ascii((name, scorer.describe(), scorer.revision)).encode()
    return folder / PATTERN.replace("*", digest(identity + code).hex()[:12])


def discard_ledgers(folder: Path) -> None:
    """A finished audit leaves none, as a judge may have changed by the next in ways that we cannot see."""
    for path in folder.glob(PATTERN):
        path.unlink()


class Ledger:
    """Rewards by their text's key. Without a `path` they are only in memory."""

    def __init__(self, path: Path | None) -> None:
        self.path, self.rewards = path, dict[str, Reward]()
        for line in path.read_bytes().splitlines() if path and path.exists() else ():
            # A kill may have cut a line short.
            with suppress(ValueError):
                self.rewards |= json.loads(line)

    def add(self, rewards: Mapping[str, Reward]) -> None:
        self.rewards |= rewards
        if self.path is not None:
            with writing(self.path), self.path.open("a", encoding="utf-8") as file:
                file.write(f"\n{json.dumps(rewards)}")
