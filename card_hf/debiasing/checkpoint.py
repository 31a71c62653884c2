"""Save a changed model as its source was saved: the same files, tensor names and types, with only the changes new."""

import json
import os
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from peft import PeftConfig
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase, utils
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import load_state_dict

from card_hf.scoring.checkpoint import ModelId, find_file

# In the order in which transformers looks for them.
WEIGHT_FILES = (utils.SAFE_WEIGHTS_NAME, utils.SAFE_WEIGHTS_INDEX_NAME, utils.WEIGHTS_NAME, utils.WEIGHTS_INDEX_NAME)
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)


class SourceFiles:
    """Where a source's files are. Its config and tokenizer are copied, as older stacks cannot read rewritten ones."""

    def __init__(self, model_id: ModelId, revision: str | None) -> None:
        self.is_adapter = find_file(model_id, utils.ADAPTER_CONFIG_NAME, revision) is not None
        tokenizer = find_file(model_id, "tokenizer_config.json", revision)
        if self.is_adapter:
            adapter = PeftConfig.from_pretrained(os.fspath(model_id), revision=revision)
            model_id, revision = adapter.base_model_name_or_path, adapter.revision
        self.entry = Path(next(filter(None, (find_file(model_id, name, revision) for name in WEIGHT_FILES))))
        self.folder = self.entry.parent
        self.tokenizer_folder = Path(tokenizer).parent if tokenizer else self.folder
        self.shards = [self.entry]
        if self.entry.suffix == ".json":
            names = json.loads(self.entry.read_text(encoding="utf-8"))["weight_map"].values()
            self.shards = [self.folder / Path(name).name for name in sorted(set(names))]
        stored = {name: tensor for shard in self.shards for name, tensor in load_state_dict(shard, "meta").items()}
        self.dtypes = {name: tensor.dtype for name, tensor in stored.items()}
        self.main_dtype = max(stored.values(), key=Tensor.numel).dtype

    @torch.no_grad()
    def round(self, weights: Mapping[str, Tensor]) -> None:
        """Round weights as saving will, so that what is measured is what is saved."""
        for name, weight in weights.items():
            dtype = self.main_dtype if self.is_adapter else self.dtypes.get(name, self.main_dtype)
            weight.copy_(weight.to(dtype))

    def save(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, changed: Mapping[str, Tensor], directory: Path
    ) -> None:
        replacements = revert_weight_conversion(model, dict(changed))
        if self.is_adapter or not replacements.keys() <= self.dtypes.keys():
            self._save_whole(model, directory)
        else:
            self._save_changes(model, replacements, directory)
        for name in {*TOKENIZER_FILES, *tokenizer.vocab_files_names.values()}:
            if (self.tokenizer_folder / name).exists():
                shutil.copyfile(self.tokenizer_folder / name, directory / name)

    def _save_changes(self, model: PreTrainedModel, replacements: Mapping[str, Tensor], directory: Path) -> None:
        for shard in self.shards:
            names = replacements.keys() & load_state_dict(shard, "meta").keys()
            changes = ((name, replacements[name].detach().to("cpu", self.dtypes[name]).contiguous()) for name in names)
            if names and shard.suffix != ".safetensors":
                torch.save(load_state_dict(shard) | dict(changes), directory / shard.name)
                continue
            copy = Path(shutil.copyfile(shard, directory / shard.name))
            if names:
                _overwrite(copy, changes)
        config = json.loads((self.folder / utils.CONFIG_NAME).read_text(encoding="utf-8"))
        code = self.folder.glob("*.py") if "auto_map" in config else ()
        for path in {self.entry, self.folder / utils.CONFIG_NAME, *code}.difference(self.shards):
            shutil.copyfile(path, directory / path.name)
        if len(model.config.id2label) == 1 and not {"id2label", "num_labels"} & config.keys():
            # Stock transformers would assume two labels, and refuse the head.
            config |= {"id2label": model.config.id2label, "label2id": model.config.label2id}
            (directory / utils.CONFIG_NAME).write_text(json.dumps(config, indent=2), encoding="utf-8")

    def _save_whole(self, model: PreTrainedModel, directory: Path) -> None:
        tensors = model.state_dict()
        rounded = {name: tensor.to(self.main_dtype) for name, tensor in tensors.items() if tensor.is_floating_point()}
        model.save_pretrained(directory, state_dict=tensors | rounded)
        config = type(model.config).from_pretrained(directory)
        config.dtype = self.main_dtype
        config.save_pretrained(directory)


def _overwrite(path: Path, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """In a safetensors file. The library writes only whole files, for which a second model would be in memory."""
    with path.open("r+b") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data_start = file.tell()
        for name, tensor in tensors:
            if list(tensor.shape) != header[name]["shape"]:
                raise RuntimeError(f"{name} has the shape {list(tensor.shape)}, not the source's.")
            file.seek(data_start + header[name]["data_offsets"][0])
            file.write(tensor.view(-1).view(torch.uint8).numpy().data)
