"""Save a changed model as its source was saved: the same files, tensor names and types, with only the changes new."""

import json
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import load_state_dict
from transformers.utils import CONFIG_NAME

from card_hf.checkpoints.checkpoint import tensors_in
from card_hf.checkpoints.families import Family
from card_hf.checkpoints.model_files import VALUE_HEAD, remove_model
from card_hf.checkpoints.weights import NO_PART_OF_A_REWARD
from card_hf.debiasing.other_files import files_beside_merged, other_files
from card_hf.debiasing.reloading import check_saved
from card_hf.errors import InputError
from card_hf.scoring.classifier import ClassifierScorer


class SourceFiles:
    """A source's files. All but its weights are copied, as older stacks cannot read rewritten ones.

    With `may_differ`, the model has been in the caller's hands, so its weights and tokenizer are saved from memory.
    """

    def __init__(self, source: ClassifierScorer, *, may_differ: bool = False) -> None:
        assert source.checkpoint is not None
        self.source, self.checkpoint, self.may_differ = source, source.checkpoint, may_differ
        checkpoint, head_file = self.checkpoint, source.family.head_file
        self.others = other_files(checkpoint)
        self.beside_merged = files_beside_merged(source, checkpoint, self.others)
        self.folder = checkpoint.weights_file.parent.resolve()
        self.stored = checkpoint.tensors | (tensors_in(head_file) if head_file else {})
        floats = [each.meta for each in checkpoint.base.tensors.values() if each.meta.is_floating_point()]
        self.main_dtype = max(floats, key=Tensor.numel).dtype
        # Merged, these would not load where the source did.
        keeps_adapter = head_file is not None or "quantization_config" in checkpoint.base.config
        self.is_rewritten = may_differ or (checkpoint.adapter is not None and not keeps_adapter)
        if self.is_rewritten:
            # What will be saved is the source from here on.
            self.round({})

    @torch.no_grad()
    def round(self, weights: Mapping[str, Tensor]) -> None:
        """Round weights as saving will, so that what is measured is what is saved."""
        fits = self._fit(weights)
        for name, weight in weights.items() if fits else self.source.model.named_parameters():
            stored = self.stored.get(self._stored_name(name)) if fits else None
            weight.copy_(weight.to(self.main_dtype if stored is None else stored.meta.dtype))

    def save(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, changed: Mapping[str, Tensor], directory: Path
    ) -> None:
        """Replace any model in `directory`, and load the new one to compare a few scores."""
        if directory.resolve() in (self.folder, self.checkpoint.base.weights_file.parent.resolve()):
            raise InputError(f"{directory} holds the source, whose files are needed for saving. Choose another folder.")
        remove_model(directory)
        if self._fit(changed):
            _copy(self.others, directory)
            self._save_changes(model, self._as_stored(changed), directory)
        else:
            _copy(self.beside_merged, directory)
            self._save_whole(model, directory)
        if self.may_differ:
            tokenizer.save_pretrained(directory)
        check_saved(self.source, directory)

    def _stored_name(self, name: str) -> str:
        head_name = self.source.family.head_name
        return head_name + name.removeprefix("score") if head_name and name.startswith("score.") else name

    def _as_stored(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        reverted = revert_weight_conversion(self.source.model, dict(weights))
        return {self._stored_name(name): tensor for name, tensor in reverted.items()}

    def _fit(self, weights: Mapping[str, Tensor]) -> bool:
        """Whether each has its place in the source's own files."""
        places = {name: each.meta.shape for name, each in self.stored.items() if each.meta.is_floating_point()}
        return not self.is_rewritten and all(
            places.get(name) == tensor.shape for name, tensor in self._as_stored(weights).items()
        )

    def _save_changes(self, model: PreTrainedModel, replacements: Mapping[str, Tensor], directory: Path) -> None:
        for path in {self.checkpoint.weights_file, *(each.path for each in self.stored.values())}:
            own = [
                (self.stored[name], tensor) for name, tensor in replacements.items() if self.stored[name].path == path
            ]
            changes = ((each.key, tensor.detach().to("cpu", each.meta.dtype).contiguous()) for each, tensor in own)
            if own and path.suffix != ".safetensors":
                torch.save(load_state_dict(path) | dict(changes), directory / path.name)
                continue
            copy = Path(shutil.copyfile(path, directory / path.name))
            if own:
                _overwrite(copy, changes)
        family = self.source.family
        is_stock = family.auto_class == Family.auto_class and family.head_name in (None, "score")
        is_silent = not self.checkpoint.adapter and not {"id2label", "num_labels"} & self.checkpoint.config.keys()
        if is_stock and is_silent and len(model.config.id2label) == 1:
            # Stock transformers would assume two labels, and refuse the head.
            _update_config(directory, id2label=model.config.id2label, label2id=model.config.label2id)

    def _save_whole(self, model: PreTrainedModel, directory: Path) -> None:
        family = self.source.family
        tensors = {
            self._stored_name(name): tensor.to(self.main_dtype) if tensor.is_floating_point() else tensor
            for name, tensor in model.state_dict().items()
        }
        if family.head_file is not None:
            head = {name: tensors.pop(name).cpu() for name in tensors_in(family.head_file)}
            save_file(head, directory / VALUE_HEAD[0], {"format": "pt"})
            # Its trainer loads a language model, with the layer that predicts tokens.
            stored = self.checkpoint.base.tensors | self.checkpoint.tensors
            tensors |= {name: each.read() for name, each in stored.items() if NO_PART_OF_A_REWARD.search(name)}
        model.save_pretrained(directory, state_dict=tensors)
        config = type(model.config).from_pretrained(directory)
        config.dtype = self.main_dtype
        config.save_pretrained(directory)
        if family.head_name not in (None, "score"):
            _update_config(directory, architectures=self.checkpoint.config.get("architectures"))


def _copy(files: Mapping[str, Path], directory: Path) -> None:
    for name, path in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, directory / name)


def _update_config(directory: Path, **fields: object) -> None:
    path = directory / CONFIG_NAME
    path.write_text(json.dumps(json.loads(path.read_text(encoding="utf-8")) | fields, indent=2), encoding="utf-8")


def _overwrite(path: Path, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """In a safetensors file. The library writes only whole files, for which a second model would be in memory."""
    with path.open("r+b") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data_start = file.tell()
        for name, tensor in tensors:
            file.seek(data_start + header[name]["data_offsets"][0])
            file.write(tensor.view(-1).view(torch.uint8).numpy().data)
