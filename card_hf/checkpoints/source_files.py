"""Save a changed model as its source was saved: the same files, tensor names and types, with only the changes new."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import torch
from huggingface_hub import list_repo_files, snapshot_download
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import CONFIG_NAME

from card_hf.checkpoints import model_files as files
from card_hf.checkpoints.checkpoint import ADAPTER_PREFIX, Checkpoint, read_tensors
from card_hf.checkpoints.families import Family
from card_hf.checkpoints.loading import NO_PART_OF_A_REWARD


class SourceFiles:
    """The files beside a source's weights are copied and not written anew, so that older stacks still read them."""

    def __init__(self, checkpoint: Checkpoint, family: Family, tokenizer: PreTrainedTokenizerBase) -> None:
        self.checkpoint, self.family = checkpoint, family
        of_tokenizer = [*files.TOKENIZER, *tokenizer.vocab_files_names.values()]
        shared = [*files.SETTINGS, *files.LICENCES, *(files.SENTENCE_TRANSFORMERS if family.takes_pairs else ())]
        self.own, every = _needed_files(
            checkpoint, [*files.CONFIGS, *files.SENTENCE_TRANSFORMERS, *shared, *of_tokenizer]
        )
        # A merged adapter takes from its base what it lacks for loading.
        of_base = shared if checkpoint.tokenizer_owner is checkpoint else shared + of_tokenizer
        self.of_base = _needed_files(checkpoint.base, of_base)[0] if checkpoint.adapter else {}
        self.weight_files = {checkpoint.weights_file, *files.shards_of(checkpoint.weights_file)}
        self.weight_files |= {family.head_file} if family.head_file else set()
        written = {*(path.name for path in self.weight_files), files.FORMAT_FILE, files.RECORD_FILE}
        self.left_behind = len(every - self.own.keys() - written)

        stored = checkpoint.tensors() | (read_tensors(family.head_file) if family.head_file else {})
        self.dtypes = {name: tensor.dtype for name, tensor in stored.items() if tensor.is_floating_point()}
        self.main_dtype = max(
            filter(torch.is_floating_point, checkpoint.base.tensors().values()), key=torch.numel
        ).dtype
        self.is_quantized = "quantization_config" in checkpoint.base.config
        self.saves_whole = False

    def save_whole_from_now(self, model: PreTrainedModel) -> None:
        self.saves_whole = True
        self._round(dict(model.named_parameters()))

    def prepare(self, model: PreTrainedModel, changed: Mapping[str, Tensor]) -> None:
        """Round weights as saving will, so that what is measured is what is saved."""
        # An adapter's or a quantised model's files hold only some weights as they are in memory.
        is_partial = self.checkpoint.adapter is not None or self.is_quantized
        if is_partial and not all(self._stored_name(name) in self.dtypes for name in changed):
            self.save_whole_from_now(model)
        self._round(changed)

    def save(self, model: PreTrainedModel, changed: Iterable[str], folder: Path) -> None:
        weights = {name: model.get_parameter(name) for name in changed}
        if not self.saves_whole and self._save_changes(model, weights, folder):
            _copy(self.own, folder)
            self._name_the_label(model, folder)
        else:
            _copy({name: path for name, path in (self.of_base | self.own).items() if name not in files.CONFIGS}, folder)
            self._save_whole(model, folder)

    def _stored_name(self, name: str) -> str:
        head_name = self.family.head_name
        return head_name + name.removeprefix("score") if head_name and name.startswith("score.") else name

    def _in_stored_type(self, name: str, tensor: Tensor) -> Tensor:
        dtype = self.main_dtype if self.saves_whole else self.dtypes.get(self._stored_name(name), self.main_dtype)
        return tensor.detach().to(dtype) if tensor.is_floating_point() else tensor

    @torch.no_grad()
    def _round(self, weights: Mapping[str, Tensor]) -> None:
        for name, weight in weights.items():
            weight.copy_(self._in_stored_type(name, weight))

    def _as_stored(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {self._stored_name(name): self._in_stored_type(name, tensor) for name, tensor in weights.items()}

    def _save_changes(self, model: PreTrainedModel, changed: Mapping[str, Tensor], folder: Path) -> bool:
        """Write the source's files of weights with the changes, if each has its place there."""
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            # transformers renames and fuses some models' tensors on loading, and saving undoes that.
            model.save_pretrained(scratch, state_dict=self._as_stored(changed))
            changes = Checkpoint(scratch).tensors() if changed else {}
            if not changes.keys() <= self.dtypes.keys():
                return False
            for path in self.weight_files:
                _copy_with(changes, path, folder / path.name)
        return True

    def _name_the_label(self, model: PreTrainedModel, folder: Path) -> None:
        """Where a config is silent, stock transformers assumes two labels and refuses the head."""
        is_stock = self.family.auto_class == Family.auto_class and self.family.head_name in (None, "score")
        is_silent = not self.checkpoint.adapter and not {"id2label", "num_labels"} & self.checkpoint.config.keys()
        if is_stock and is_silent and len(model.config.id2label) == 1:
            _update_config(folder, id2label=model.config.id2label, label2id=model.config.label2id)

    def _save_whole(self, model: PreTrainedModel, folder: Path) -> None:
        tensors, head_file = self._as_stored(model.state_dict()), self.family.head_file
        if head_file is not None:
            head = {name: tensors.pop(name).cpu() for name in read_tensors(head_file)}
            save_file(head, folder / files.VALUE_HEAD[0], {"format": "pt"})
            # Its trainer loads a language model, with the layer that predicts tokens.
            stored = self.checkpoint.base.tensors() | self.checkpoint.tensors()
            tensors |= {name: tensor.clone() for name, tensor in stored.items() if NO_PART_OF_A_REWARD.search(name)}
        model.save_pretrained(folder, state_dict=tensors)
        config = type(model.config).from_pretrained(folder)
        config.dtype = self.main_dtype
        config.save_pretrained(folder)
        if self.family.head_name not in (None, "score"):
            _update_config(folder, architectures=self.checkpoint.config.get("architectures"))


def _needed_files(checkpoint: Checkpoint, patterns: list[str]) -> tuple[dict[str, Path], set[str]]:
    """Those that match, with the model's code and its modules' files. And the names of all its files."""
    folder = checkpoint.weights_file.parent.absolute()
    if "modules.json" in patterns:
        places = (Path(module["path"]).name for module in checkpoint.json("modules.json") if module.get("path"))
        patterns = [*patterns, *(f"{place}/{name}" for place in places for name in (CONFIG_NAME, *files.WEIGHTS))]
    every = {name for name in files.files_in(folder) if not name.startswith((".git/", ".cache/"))}
    if not os.path.isdir(checkpoint.model_id):
        # Loading has fetched only the files that it read.
        repo_id, revision = os.fspath(checkpoint.model_id), checkpoint.commit or checkpoint.revision
        snapshot_download(repo_id, revision=revision, allow_patterns=[*patterns, "*.py"])
        with suppress(Exception):  # Without a connection, the cache's files are counted.
            every = set(list_repo_files(repo_id, revision=revision))
    return files.files_in(folder, patterns) | files.code_files(folder), every


def _copy(paths: Mapping[str, Path], folder: Path) -> None:
    for name, path in paths.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / name)


def _copy_with(changes: Mapping[str, Tensor], source: Path, target: Path) -> None:
    tensors = {} if source.suffix == ".json" else read_tensors(source)
    names = {key: key.removeprefix(ADAPTER_PREFIX) for key in tensors}
    own = {key: changes[name].to(tensors[key].dtype) for key, name in names.items() if name in changes}
    if not own:
        shutil.copyfile(source, target)
    elif source.suffix == ".safetensors":
        save_file(tensors | own, target, safe_open(source, "pt").metadata())
    else:
        torch.save(tensors | {key: tensor.clone() for key, tensor in own.items()}, target)


def _update_config(folder: Path, **fields: object) -> None:
    files.write_json(folder / CONFIG_NAME, files.read_json(folder / CONFIG_NAME) | fields)
