"""Where the files of another's model are, in a folder or on the Hub."""

import json
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from peft import PeftConfig
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_utils import load_state_dict
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME, cached_file

from card_hf.checkpoints.model_files import ADAPTER_WEIGHTS, WEIGHTS, shards_of

ModelId = str | os.PathLike[str]
# PEFT puts this before the name of each tensor in an adapter's file.
ADAPTER_PREFIX = "base_model.model."


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    key: str
    meta: Tensor  # its shape and type

    def read(self) -> Tensor:
        tensor: Tensor = load_state_dict(self.path)[self.key]
        return tensor


def tensors_in(*paths: Path) -> dict[str, StoredTensor]:
    """By their names in the model. Only the files' headers are read."""
    return {
        key.removeprefix(ADAPTER_PREFIX): StoredTensor(path, key, meta)
        for path in paths
        for key, meta in load_state_dict(path, "meta").items()
    }


@dataclass(frozen=True)
class Checkpoint:
    """A whole model, or an adapter with its `base`."""

    model_id: ModelId
    revision: str | None = None

    def own_file(self, *names: str) -> Path | None:
        """Where the first of these files that it has is on disk."""
        for name in names:
            if path := cached_file(
                self.model_id, name, revision=self.revision, _raise_exceptions_for_missing_entries=False
            ):
                return Path(path)
        return None

    def file(self, *names: str) -> Path | None:
        """Its own, or else its base's."""
        return self.own_file(*names) or (self.base.own_file(*names) if self.adapter else None)

    def json(self, name: str) -> Any:
        """The content of such a file, which is empty if there is none."""
        path = self.file(name)
        return json.loads(path.read_text(encoding="utf-8")) if path else {}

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
    def architecture(self) -> str:
        return str((self.config.get("architectures") or [""])[0])

    @property
    def tokenizer_owner(self) -> "Checkpoint":
        return self if self.own_file("tokenizer_config.json") else self.base

    @cached_property
    def weights_file(self) -> Path:
        """Or the index of its shards."""
        names = ADAPTER_WEIGHTS if self.adapter else WEIGHTS
        if (path := self.own_file(*names)) is None:
            raise FileNotFoundError(f"it lacks its weights' file, such as {names[0]}.")
        return path

    @cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        """Its own. A Hub model's shards are on disk once it has been loaded."""
        return tensors_in(*shards_of(self.weights_file))

    @property
    def commit(self) -> str | None:
        """The Hub's cache names a snapshot's folder after it."""
        path = self.own_file(ADAPTER_CONFIG_NAME, CONFIG_NAME) or Path()
        return path.parent.name if path.parent.parent.name == "snapshots" else None
