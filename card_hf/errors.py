"""The error for faults that the user can mend, and the exit codes."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

GATE_FAILED, BAD_INPUT, CRASHED, INTERRUPTED, PIPE_CLOSED = 1, 2, 3, 130, 141
OUT_OF_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
OUT_OF_MEMORY = re.compile(r"out of memory|not enough memory|(can't|cannot|failed to) allocate|ALLOC_FAILED", re.I)
SMALLER_WEIGHTS = "Pass --dtype bfloat16, or --device_map auto to spread the model over several devices."


class InputError(ValueError):
    """Bad data, settings or names. The message names the cause, and the command line prints it alone."""


def is_out_of_memory(error: BaseException) -> bool:
    """torch has a class for it on CUDA, and elsewhere only words. Accelerate's list lacks those of cuBLAS."""
    is_worded = isinstance(error, RuntimeError | OSError) and OUT_OF_MEMORY.search(str(error))
    return isinstance(error, MemoryError) or bool(is_worded)


@contextmanager
def needing_memory(when: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise InputError(f"Ran out of memory {when}. {remedy}") from error


@contextmanager
def error_context(place: str) -> Iterator[None]:
    """Say where an `InputError` arose, such as in which row."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from error.__cause__


@contextmanager
def loading(model_id: str | os.PathLike[str]) -> Iterator[None]:
    """Report a model that cannot be found or read as an `InputError`."""
    try:
        yield
    except Exception as error:
        # Damaged files raise whatever their reader happens to meet: torch, safetensors, pickle or json.
        if is_out_of_memory(error):
            cause = f"it ran out of memory. {SMALLER_WEIGHTS}"
        elif os.path.isabs(model_id) and not os.path.exists(model_id):
            cause = "there is no such folder."
        elif "trust_remote_code" in str(error):
            cause = "it brings its own code, which runs only with trust_remote_code."
        else:
            cause = str(error).strip().partition("\n")[0]
            if not isinstance(error, OSError | ValueError | ImportError):
                cause = f"{type(error).__name__}: {cause.rstrip('.')}. Is one of its files damaged or cut short?"
        raise InputError(f"Cannot load the model {model_id}: {cause}") from error


@contextmanager
def writing(place: str | os.PathLike[str]) -> Iterator[None]:
    """Report a failed write as an `OSError` that names the place. Any other exception passes as it is."""
    try:
        yield
    except Exception as error:
        if (code := _error_code(error)) is None:
            raise
        hint = "; is the disk full?" if code in OUT_OF_SPACE else ":"
        raise OSError(f"Cannot write to {place}{hint} {error}") from error


def _error_code(error: BaseException) -> int | None:
    if isinstance(error, OSError):
        return error.errno
    # safetensors and tokenizers put the code in their message, and torch.save gives none for a short write.
    if found := re.search(r"\(os error (\d+)\)", str(error)):
        return int(found[1])
    return errno.ENOSPC if re.search("inline_container.cc|iostream error", str(error)) else None
