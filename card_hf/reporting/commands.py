"""A command to suggest, as one line, as a few, or as a file of flags."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from card_hf.wording import WIDTH

# For what has no name on the command line: a function, a server's weights, rows in memory.
PLACEHOLDERS = ("MODEL", "PAIRS", "SPEC", "REWRITES")
FLAGS_FILE = "next.yaml"
MOST_LINES, INDENT = 3, "    "


@dataclass(frozen=True)
class Command:
    name: str
    flags: dict[str, Any]

    def __str__(self) -> str:
        return " ".join(self._parts)

    def lines(self, step: str, folder: str | None = None) -> list[str]:
        """`step` and the command, if that runs as typed. One too long for a screen reads the file in `folder`."""
        values = (each for value in self.flags.values() for each in (value if isinstance(value, list) else [value]))
        lines = self._short_lines or (folder and Command(self.name, {"config": Path(folder, FLAGS_FILE)})._short_lines)
        return [step, *lines] if lines and not any(value in PLACEHOLDERS for value in values) else []

    def save(self, folder: Path) -> None:
        """Write the file, if the command is too long for a screen."""
        if not self._short_lines:
            flags = {name: value for name, value in self.flags.items() if value not in (None, [])}
            text = yaml.safe_dump(flags, sort_keys=False, allow_unicode=True)
            (folder / FLAGS_FILE).write_text(text, encoding="utf-8")

    @property
    def _parts(self) -> list[str]:
        return [f"card-hf {self.name}", *(part for flag in self.flags.items() for part in _flag_parts(*flag))]

    @property
    def _short_lines(self) -> list[str]:
        lines: list[str] = []
        for part in self._parts:
            if lines and len(lines[-1]) + len(part) + len("  \\") <= WIDTH:
                lines[-1] += f" {part}"
            else:
                lines.append(INDENT * min(len(lines) + 1, 2) + part)
        lines = [*(f"{line} \\" for line in lines[:-1]), lines[-1]]
        fits = len(lines) <= MOST_LINES and all(len(line) <= WIDTH and line.isprintable() for line in lines)
        return lines if fits else []


def _flag_parts(name: str, value: Any) -> list[str]:
    if isinstance(value, list | None):
        return [part for item in value or () for part in _flag_parts(name, item)]
    if isinstance(value, bool):
        return [f"--{name}" if value else f"--{name} false"]
    return [shlex.join([f"--{name}={value}"] if str(value).startswith("-") else [f"--{name}", str(value)])]
