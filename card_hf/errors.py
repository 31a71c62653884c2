"""The error for faults that the user can mend."""

import os
from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Bad data, settings or names. The message names the cause, and the command line prints it alone."""


@contextmanager
def blaming(place: str) -> Iterator[None]:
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
    except (OSError, ValueError) as error:
        if os.path.isabs(model_id) and not os.path.exists(model_id):
            cause = "there is no such folder."
        elif "trust_remote_code" in str(error):
            cause = "it brings its own code, which only audit runs, and only with trust_remote_code."
        else:
            cause = str(error).strip().partition("\n")[0]
        raise InputError(f"Cannot load the model {model_id}: {cause}") from error


@contextmanager
def writing(place: str | os.PathLike[str]) -> Iterator[None]:
    """Report a failed write, such as to a full disk, as an `OSError`. Each library has its own error for it."""
    try:
        yield
    except Exception as error:
        raise OSError(f"Cannot write to {place}; is the disk full? {error}") from error
