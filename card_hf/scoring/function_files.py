"""A reward function that is named as `path/to/file.py:name` or `package.module:name`."""

import functools
import importlib
import importlib.util
import operator
import os
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from card_hf.data.spool import digest
from card_hf.errors import InputError

FUNCTION_NAME = re.compile(r"(?P<module>.+\.py|[A-Za-z_][\w.]*):(?P<name>[A-Za-z_][\w.]*)")


def names_function(model: object) -> bool:
    name = os.fspath(model) if isinstance(model, str | os.PathLike) else ""
    return bool(FUNCTION_NAME.fullmatch(name)) and not os.path.exists(name)


def from_anywhere(model: str | os.PathLike[str]) -> str:
    """The name of a function or of a model, for a process that may start in another folder."""
    name = os.fspath(model)
    return os.path.abspath(name) if os.path.exists(name.rpartition(":")[0] if names_function(name) else name) else name


def load_function(model: str | os.PathLike[str]) -> Any:
    place, _, name = os.fspath(model).rpartition(":")
    if place.endswith(".py") and not os.path.isfile(place):
        raise InputError(f"Cannot load {model}: there is no file {place}.")
    try:
        is_file = place.endswith(".py")
        module = _run(path := Path(place).resolve(), path.read_bytes()) if is_file else importlib.import_module(place)
    except (Exception, SystemExit) as error:
        raise InputError(f"Cannot load {model}: importing it raised {type(error).__name__}: {error}") from error
    try:
        return operator.attrgetter(name)(module)
    except AttributeError:
        own = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise InputError(f"Cannot load {model}: {place} has no {name!r}, only {own!s:.200}.") from None


@functools.cache
def _run(path: Path, source: bytes) -> ModuleType:
    """Once for all of its functions. As a script does, it can import the files beside it."""
    spec = importlib.util.spec_from_file_location(f"{path.stem}_{digest(bytes(path)).hex()[:8]}", path)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    exec(compile(source, path, "exec"), vars(module))
    return module
