"""Put a model in a folder or a repository, so that it is the only one there and nothing private comes along."""

import os
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi
from huggingface_hub.errors import HFValidationError
from transformers.utils import ADAPTER_CONFIG_NAME

from card_hf.checkpoints import model_files as files
from card_hf.errors import InputError
from card_hf.reporting.published import hub_id_of

STAGING = ".saving"
# The keys under which libraries note where a model was loaded from. Loading needs none of them.
ORIGIN = re.compile(r"(name_or_path|_file|cache_dir)$")


@contextmanager
def replacing_model(directory: str | os.PathLike[str]) -> Iterator[Path]:
    """Gives a folder to save into. An older model in `directory` stays whole until the new one is on disk."""
    target, staging = Path(directory), Path(directory, STAGING)
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    try:
        yield staging
        for path in files.files_in(staging, files.NAMING).values():
            if (public := _without_origins(content := files.read_json(path))) != content:
                files.write_json(path, public)
    except BaseException:
        shutil.rmtree(staging, ignore_errors=True)
        raise
    new, old_code = files.files_in(staging), files.code_files(target)
    if files.holds_model(staging) and files.holds_model(target) and not _is_base_of(target, staging):
        _remove_model(target, files.replaced_by(new))
    # A config marks a folder as a model, so it moves last.
    for name in sorted(new, key=files.CONFIGS.__contains__):
        # safetensors writes for the owner alone, but a serving account must read the weights too.
        new[name].chmod(staging.stat().st_mode & 0o666)
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        new[name].replace(target / name)
    for name in old_code.keys() - files.code_files(target).keys() - new.keys():
        old_code[name].unlink()
    shutil.rmtree(staging)


def open_repository(api: HfApi, name: str, private: bool | None) -> str:
    """Its full id. It is made if it does not exist."""
    try:
        repo_id: str = api.create_repo(name, private=private, exist_ok=True).repo_id
    except HFValidationError as error:
        raise InputError(f"{name!r} is no valid hub_model_id: {error}") from error
    # Creating it again leaves a public repository public.
    if private and api.model_info(repo_id).private is False:
        raise InputError(f"{repo_id} is public, and a private one was asked for. Make it private, or name another.")
    return repo_id


def upload_model(api: HfApi, repo_id: str, folder: str | Path, names: Collection[str], **commit: Any) -> Any:
    """Upload the named files of a folder, in one commit that also deletes an older model's."""
    stale = files.replaced_by(names)
    return api.upload_folder(
        repo_id=repo_id, folder_path=folder, allow_patterns=list(names), delete_patterns=stale, **commit
    )


def _without_origins(content: Any) -> Any:
    if not isinstance(content, dict):
        return content
    return {
        key: _without_origins(value)
        for key, value in content.items()
        if not (ORIGIN.search(key) and isinstance(value, str) and value and hub_id_of(value) is None)
    }


def _is_base_of(folder: Path, adapter: Path) -> bool:
    config = adapter / ADAPTER_CONFIG_NAME
    base = config.exists() and files.read_json(config).get("base_model_name_or_path")
    return bool(base) and Path(base).resolve() == folder.resolve()


def _remove_model(folder: Path, patterns: list[str]) -> None:
    paths = list(files.files_in(folder, patterns).values())
    for index in [path for path in paths if path.name.endswith(".index.json")]:
        # An index that is damaged must not keep its model from being replaced.
        with suppress(ValueError, KeyError):
            paths += files.shards_of(index)
    for path in paths:
        path.unlink(missing_ok=True)
