"""Picks the command and turns faults into one line and an exit code."""

import argparse
import gc
import os
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from importlib.metadata import version

from card_hf.commands.exit_codes import BAD_INPUT, CRASHED, INTERRUPTED, PIPE_CLOSED
from card_hf.errors import InputError


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    try:
        # Inside the `try`, so that Ctrl-C during an import prints no traceback.
        from card_hf.commands.flags import COMMANDS
        from card_hf.commands.parsing import parse_flags

        name = _command_name(argv[:1], COMMANDS)
        command = parse_flags(COMMANDS[name], argv[1:], program=f"card-hf {name}")
        # Only now, as it takes seconds to load torch.
        with _without_collecting() if "card_hf.commands.running" not in sys.modules else nullcontext():
            from card_hf.commands.running import run

        return run(command)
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


@contextmanager
def _without_collecting() -> Iterator[None]:
    """What the imports make stays for good. Searching it for garbage would take seconds, now and on exit."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _command_name(argv: Sequence[str], known: Mapping[str, type]) -> str:
    parser = argparse.ArgumentParser(prog="card-hf", description="Train and use debiased reward models.")
    parser.add_argument("--version", action="version", version=version("card-hf"))
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in known.items():
        commands.add_parser(name, help=command.__doc__)
    return str(parser.parse_args(argv).command)
