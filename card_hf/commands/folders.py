"""One run at a time in an output folder."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from card_hf.errors import InputError, writing

LOCK = ".card-hf.lock"


@contextmanager
def claimed(output_dir: str | os.PathLike[str] | None) -> Iterator[None]:
    """Make the folder, show that it can be written, and keep other runs out. A killed run's claim ends with it."""
    if output_dir is None:
        yield
        return
    folder = Path(output_dir)
    if folder.is_file():
        raise InputError(f"The output_dir {folder} is a file.")
    is_new = not folder.exists()
    with ExitStack() as stack:
        try:
            with writing(folder):
                folder.mkdir(parents=True, exist_ok=True)
                # A lock that was left behind would open even where nothing new can be made.
                tempfile.TemporaryFile(dir=folder).close()
                stack.enter_context(FileLock(folder / LOCK, blocking=False))
        except Timeout as error:
            raise InputError(
                f"Another run is writing to {folder}. Wait for it, or choose another output_dir."
            ) from error
        try:
            yield
        finally:
            (folder / LOCK).unlink(missing_ok=True)
            with suppress(OSError):
                # Only a run that was refused leaves it empty.
                if is_new:
                    folder.rmdir()
