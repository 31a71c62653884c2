"""Picks the command and turns faults into one line and an exit code."""

import argparse
import gc
import importlib
import os
import sys
import traceback
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import card_hf
from card_hf.errors import BAD_INPUT, CRASHED, INTERRUPTED, PIPE_CLOSED, InputError

# Each is a folder here. Its settings.py has `<Name>Options` and loads no torch, and its steps.py has `run(options)`.
COMMANDS = ("demo", "train", "score", "audit", "debias", "serve")


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    try:
        # Inside the `try`, so that Ctrl-C during an import prints no traceback.
        from card_hf.commands.parsing import parse_flags

        name = _command_name(argv[:1])
        return _run(name, parse_flags(options_of(name), argv[1:], program=f"card-hf {name}"))
    except BrokenPipeError:
        # As after `| head`. Python would fail once more when it flushes stdout on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return PIPE_CLOSED
    except (InputError, OSError) as error:
        print(f"card-hf: error: {' '.join(str(error).split())}", file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        print("card-hf: interrupted", file=sys.stderr)
        return INTERRUPTED
    except Exception:
        # Python's own exit code, 1, would pass for a failed gate.
        traceback.print_exc()
        return CRASHED


def options_of(command: str) -> Any:
    return getattr(importlib.import_module(f"card_hf.commands.{command}.settings"), f"{command.capitalize()}Options")


def _command_name(argv: Sequence[str]) -> str:
    parser = argparse.ArgumentParser(prog="card-hf", description="Train and use debiased reward models.")
    parser.add_argument("--version", action="version", version=version("card-hf"))
    commands = parser.add_subparsers(dest="command", required=True)
    for name in COMMANDS:
        commands.add_parser(name, help=options_of(name).__doc__)
    return str(parser.parse_args(argv).command)


def _run(command: str, options: Any) -> int:
    if "card_hf.api" not in sys.modules:
        # card_hf_command.py has put off running `__init__`, which loads torch. What that makes stays for good, and
        # searching it for garbage would take seconds, now and on exit.
        gc.disable()
        importlib.reload(card_hf)
        gc.freeze()
        gc.enable()
    import datasets
    import transformers

    from card_hf.training.sharding import without_hub_kernels

    # The libraries' own bars for reading files and weights would bury a one-line error.
    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    with without_hub_kernels():
        return int(importlib.import_module(f"card_hf.commands.{command}.steps").run(options))
