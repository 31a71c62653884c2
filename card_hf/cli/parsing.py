"""Flags from a dataclass or a YAML file, with errors of one line."""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import yaml
from transformers import HfArgumentParser

from card_hf.errors import InputError


class CommandParser(HfArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(message)


def parse_flags(command: type, argv: Sequence[str], *, program: str) -> Any:
    style: dict[str, Any] = {"formatter_class": argparse.HelpFormatter, "allow_abbrev": False}
    config_parser = CommandParser([], add_help=False, **style)
    config_parser.add_argument("--config", type=Path, help="Read any of these flags from a YAML file.")
    found, flags = config_parser.parse_known_args(argv)
    if found.config is not None:
        flags = [*_flags_in(found.config, overridden_by=flags), *flags]
    parser = CommandParser(command, prog=program, description=command.__doc__, parents=[config_parser], **style)
    settings = vars(parser.parse_args(flags))
    del settings["config"]
    return command(**settings)


def _flags_in(path: Path, overridden_by: Sequence[str]) -> Iterator[str]:
    try:
        settings = yaml.safe_load(path.read_bytes())
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is no YAML file: {error}") from error
    if not isinstance(settings, dict):
        raise InputError(f"{path} must map the names of flags to their values.")
    given = {flag[2:].partition("=")[0].replace("-", "_") for flag in overridden_by if flag.startswith("--")}
    for name, value in settings.items():
        if name not in given and value not in (None, []):
            yield from [f"--{name}", *map(str, value)] if isinstance(value, list) else [f"--{name}={value}"]
