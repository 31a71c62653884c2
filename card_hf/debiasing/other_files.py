"""The files of a source that come along unchanged: all but its weights, its card and its training state."""

import os
from collections.abc import Mapping
from pathlib import Path

from huggingface_hub import snapshot_download

from card_hf.checkpoints import model_files as kinds
from card_hf.checkpoints.checkpoint import Checkpoint
from card_hf.checkpoints.model_files import holds_model, matches
from card_hf.scoring.classifier import ClassifierScorer


def other_files(checkpoint: Checkpoint) -> dict[str, Path]:
    """By their paths within the model's folder."""
    folder = checkpoint.weights_file.parent.absolute()
    if not os.path.isdir(checkpoint.model_id):
        # Loading has fetched only the files that it needs.
        revision = checkpoint.commit or checkpoint.revision
        snapshot_download(os.fspath(checkpoint.model_id), revision=revision, ignore_patterns=list(kinds.LEFT_BEHIND))
    found: dict[str, Path] = {}
    for parent, folders, names in os.walk(folder):
        # A folder with a model of its own is a checkpoint, an export or an earlier result.
        folders[:] = [name for name in folders if not name.startswith(".") and not _is_model(Path(parent, name))]
        found |= {Path(parent, name).relative_to(folder).as_posix(): Path(parent, name) for name in names}
    return {name: path for name, path in found.items() if path.is_file() and not matches(name, kinds.LEFT_BEHIND)}


def files_beside_merged(source: ClassifierScorer, checkpoint: Checkpoint, own: Mapping[str, Path]) -> dict[str, Path]:
    """For a model that is saved anew, with its config. An adapter gets what it lacks for loading from its base."""
    needed = [*kinds.PROCESSORS, "*.py"]
    if checkpoint.tokenizer_owner is not checkpoint:
        needed += [*kinds.TOKENIZER, *source.tokenizer.vocab_files_names.values()]
    needed += kinds.SENTENCE_TRANSFORMERS if source.family.takes_pairs else ()
    of_base = other_files(checkpoint.base) if checkpoint.adapter else {}
    files = {name: path for name, path in of_base.items() if matches(name, needed)} | dict(own)
    return {name: path for name, path in files.items() if name not in kinds.CONFIGS}


def _is_model(folder: Path) -> bool:
    return holds_model(folder) and any(matches(name, kinds.ANY_WEIGHTS) for name in os.listdir(folder))
