"""Flags from a dataclass or a YAML file, with errors of one line."""

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

import yaml
from trl import TrlParser

from card_hf.errors import InputError


class Repeatable(argparse.Action):
    """Collects a flag that is given several times. The flags replace a YAML file's list rather than add to it."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: Any, option: str | None = None
    ) -> None:
        earlier = getattr(namespace, self.dest)
        setattr(namespace, self.dest, [*([] if earlier is self.default else earlier), *values])


class CommandParser(TrlParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(message)


def parse_flags(arguments_type: type, argv: Sequence[str], *, program: str, description: str | None) -> Any:
    parser = CommandParser(
        arguments_type,
        prog=program,
        description=description,
        epilog="--config FILE reads any of these from a YAML file.",
        formatter_class=argparse.HelpFormatter,
        allow_abbrev=False,
    )
    if argv and argv[-1] == "--config":
        raise InputError("--config needs a YAML file.")
    try:
        return parser.parse_args_and_config(argv)[0]
    except (ValueError, TypeError, yaml.YAMLError) as error:
        raise InputError(str(error)) from error
