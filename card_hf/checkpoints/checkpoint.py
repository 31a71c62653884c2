"""Where the files of another's model are, in a folder or on the Hub."""

import os
import zipfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, HFValidationError, RepositoryNotFoundError, RevisionNotFoundError
from peft import PeftConfig
from safetensors.torch import load_file
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME

from card_hf.checkpoints.model_files import ADAPTER_WEIGHTS, TOKENIZER_CONFIG, WEIGHTS, read_json, shards_of

# PEFT puts this before the name of each tensor in an adapter's file.
ADAPTER_PREFIX = "base_model.model."


def read_tensors(path: Path) -> dict[str, Tensor]:
    """The file is mapped, so a tensor takes memory only once it is used."""
    if path.suffix == ".safetensors":
        return load_file(path)
    return dict(torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path)))


@dataclass(frozen=True)
class Checkpoint:
    """A whole model, or an adapter with its `base`."""

    model_id: str | os.PathLike[str]
    revision: str | None = None

    def own_file(self, *names: str) -> Path | None:
        """Where the first of these files that it has is on disk."""
        if os.path.isdir(self.model_id):
            return next((path for name in names if (path := Path(self.model_id, name)).is_file()), None)
        for name in names:
            try:
                return Path(hf_hub_download(os.fspath(self.model_id), name, revision=self.revision))
            except EntryNotFoundError:
                continue
            except (RepositoryNotFoundError, HFValidationError) as error:
                raise FileNotFoundError(f"{self.model_id} is no folder, and no Hub model in reach.") from error
            except RevisionNotFoundError as error:
                raise FileNotFoundError(f"it has no revision {self.revision}.") from error
        return None

    def file(self, *names: str) -> Path | None:
        """Its own, or else its base's."""
        return self.own_file(*names) or (self.base.own_file(*names) if self.adapter else None)

    def json(self, name: str) -> Any:
        """The content of such a file, which is empty if there is none."""
        path = self.file(name)
        return read_json(path) if path else {}

    @cached_property
    def adapter(self) -> PeftConfig | None:
        if self.own_file(ADAPTER_CONFIG_NAME) is None:
            return None
        return PeftConfig.from_pretrained(os.fspath(self.model_id), revision=self.revision)

    @cached_property
    def base(self) -> "Checkpoint":
        return Checkpoint(self.adapter.base_model_name_or_path, self.adapter.revision) if self.adapter else self

    @cached_property
    def config(self) -> dict[str, Any]:
        """OpenRLHF saves the model's config beside an adapter too, with what training has added."""
        owner = self if self.adapter and self.own_file(CONFIG_NAME) else self.base
        config: dict[str, Any] = PreTrainedConfig.get_config_dict(owner.model_id, revision=owner.revision)[0]
        return config

    @property
    def tokenizer_owner(self) -> "Checkpoint":
        return self if self.own_file(TOKENIZER_CONFIG) else self.base

    @cached_property
    def weights_file(self) -> Path:
        """Or the index of its shards."""
        names = ADAPTER_WEIGHTS if self.adapter else WEIGHTS
        if (path := self.own_file(*names)) is None:
            raise FileNotFoundError(f"it lacks its weights' file, such as {names[0]}.")
        return path

    def tensors(self) -> dict[str, Tensor]:
        """Its own, by their names in the model. A Hub model's shards are on disk once it has been loaded."""
        shards = map(read_tensors, shards_of(self.weights_file))
        return {key.removeprefix(ADAPTER_PREFIX): tensor for shard in shards for key, tensor in shard.items()}

    @property
    def commit(self) -> str | None:
        """The Hub's cache names a snapshot's folder after it."""
        path = self.own_file(ADAPTER_CONFIG_NAME, CONFIG_NAME) or Path()
        return path.parent.name if path.parent.parent.name == "snapshots" else None
