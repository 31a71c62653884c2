"""Flags from a dataclass or a YAML file, with errors of one line."""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import yaml
from transformers.hf_argparser import HfArgumentParser, string_to_bool

from card_hf.errors import InputError
from card_hf.flags import OTHER, SECTIONS


class CommandParser(HfArgumentParser):
    """Shows each flag in the section that `option` gave it, and raises its errors."""

    @cached_property
    def sections(self) -> dict[str, Any]:
        return {title: self.add_argument_group(title) for title in SECTIONS}

    def add_argument(self, *names: str, section: str = OTHER, **settings: Any) -> Any:
        if settings.get("type") is Any:
            settings["type"] = str
        elif settings.get("type") is string_to_bool:
            settings |= {"nargs": "?", "const": True}  # The flag alone means true, even if its default is None.
        if settings.get("nargs") == "+":
            settings["action"] = "extend"
        return self.sections[section].add_argument(*names, **settings)

    def error(self, message: str) -> NoReturn:
        raise InputError(message)


def parse_flags(options: type, argv: Sequence[str], *, program: str) -> Any:
    style: dict[str, Any] = {"formatter_class": argparse.HelpFormatter, "allow_abbrev": False}
    config_parser = CommandParser([], add_help=False, **style)
    config_parser.add_argument("--config", type=Path)
    found, flags = config_parser.parse_known_args(argv)
    if found.config is not None:
        flags = [*_flags_in(found.config, overridden_by=flags), *flags]
    required = (flag.name for flag in fields(options) if flag.metadata.get("required"))
    usage = " ".join([program, *(f"--{name} {name.upper()}" for name in required), "[flags]"])
    parser = CommandParser(options, prog=program, usage=usage, description=options.__doc__, **style)
    parser.add_argument("--config", help="Read any of these flags from a YAML file.")
    settings = vars(parser.parse_args(flags))
    del settings["config"]
    return options(**settings)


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
