"""Reward models that do not pay for length, flattery, formatting or a stray concept.

Importing the package registers its models with transformers' Auto classes.
"""

import sys
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

__version__ = version("card-hf")


def _is_the_command() -> bool:
    """Whether Python is starting `card-hf` or `python -m card_hf`, which load torch only once the flags are good."""
    if sys.argv[:1] == ["-m"]:
        return sys.orig_argv[-len(sys.argv)] == __name__
    return any(Path(script).name in ("card-hf", "card-hf.exe") for script in sys.argv[:1])


if TYPE_CHECKING or not _is_the_command():
    from card_hf.api import *  # noqa: F403
    from card_hf.api import __all__ as __all__
