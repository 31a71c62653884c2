"""Features of a frozen backbone, computed once for each distinct text and kept on disk."""

import hashlib
import json
import os
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list
from huggingface_hub.constants import HF_HOME
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn
from tqdm.auto import tqdm
from transformers import PreTrainedConfig, PreTrainedModel

from card_hf.data.spool import DIGEST_BYTES, chunks, digest, scratch_tensor
from card_hf.errors import InputError, writing
from card_hf.features.shared_work import map_texts, reading_order
from card_hf.features.tables import ROWS_PER_CHUNK
from card_hf.model.modeling_card import CardPreTrainedModel

# Raise this when the same model and ids would give other features.
CACHE_VERSION = 2
# What a killed run can lose: seconds of work.
CPU_TOKENS_PER_SHARD = 2**15
ACCELERATOR_TOKENS_PER_SHARD = 2**20
# Config entries that differ between a backbone and its reloaded copy without changing its output.
BOOKKEEPING_FIELDS = ("_name_or_path", "architectures", "transformers_version", "use_cache", "dtype")
# `Trainer.train` sets these to the tokenizer's. A classifier's head reads them, and a backbone under a mask does not.
TOKEN_FIELDS = ("bos_token_id", "eos_token_id", "pad_token_id")


def fingerprint(module: nn.Module, config: PreTrainedConfig, extra: Any, unread: Sequence[str] = ()) -> str:
    """A digest of a model's weights and architecture, and of whatever else decides its output."""
    left_out = {*BOOKKEEPING_FIELDS, *unread}
    architecture = {name: value for name, value in config.to_dict().items() if name not in left_out}
    hashed = hashlib.sha256(json.dumps([CACHE_VERSION, architecture, extra], sort_keys=True, default=str).encode())
    for name, tensor in module.state_dict().items():
        hashed.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        hashed.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return hashed.hexdigest()[:32]


class CachedFeatures:
    """`function` takes padded ids and their mask through `backbone` to `[batch, width]`. `key` is its fingerprint.

    An entry is found by that key and by the token ids, which stand for text and tokenizer alike. Processes share the
    work and the main one writes, so on several machines `cache_dir` must be a shared folder.
    """

    def __init__(
        self,
        function: Callable[[Tensor, Tensor], Tensor],
        width: int,
        backbone: PreTrainedModel,
        key: str,
        cache_dir: str | os.PathLike[str] | None,
    ) -> None:
        self.function, self.width, self.backbone = function, width, backbone
        self.folder = Path(cache_dir or Path(HF_HOME) / "card_hf") / key

    @classmethod
    def of(cls, model: CardPreTrainedModel, cache_dir: str | os.PathLike[str] | None) -> Self:
        """A CARD model's pooled features. Its backbone must not change from now on."""
        backbone, config = model.require_backbone(), model.config
        pooling = [config.feature_layers, config.pooling, config.window_size, config.prefix_token_ids]
        pooling += [config.suffix_token_ids, config.leading_token_ids, config.trailing_token_ids]
        # RoBERTa and its kin do count positions from the padding id, which their layer for that keeps.
        layers = (each for each in backbone.modules() if not isinstance(each, nn.Embedding | PreTrainedModel))
        offsets = [each.padding_idx for each in layers if hasattr(each, "padding_idx")]
        key = fingerprint(backbone, config.text_config, [*pooling, offsets], unread=TOKEN_FIELDS)
        return cls(model.features, config.feature_size, backbone, key, cache_dir)

    def __call__(self, token_ids: Sequence[Tensor]) -> Tensor:
        """`[texts, width]`, from the cache where it has them."""
        keys = [digest(ids.int().numpy().tobytes()) for ids in token_ids]
        unread = {key: row for row, key in enumerate(keys)}
        sources = torch.tensor([unread[key] for key in keys])
        features = scratch_tensor(len(keys), self.width)
        self._read(unread, features)
        # Another run may be adding shards, so one process decides for all what is missing.
        self._compute(token_ids, keys, broadcast_object_list([list(unread.values())])[0])
        self._read(unread, features)
        if unread:
            raise InputError(f"{len(unread)} features are missing from {self.folder}. Is it shared by all processes?")
        for repeats in (sources != torch.arange(len(sources))).nonzero()[:, 0].split(ROWS_PER_CHUNK):
            features[repeats] = features[sources[repeats]]
        return features

    def _compute(self, token_ids: Sequence[Tensor], keys: list[bytes], rows: list[int]) -> None:
        state, device = PartialState(), self.backbone.device
        lengths = {row: len(token_ids[row]) for row in rows}
        budget = (CPU_TOKENS_PER_SHARD if device.type == "cpu" else ACCELERATOR_TOKENS_PER_SHARD) * state.num_processes
        style = {"desc": "Backbone features", "unit": "token", "unit_scale": True}
        with tqdm(total=sum(lengths.values()), disable=not (rows and state.is_main_process), **style) as progress:
            for shard in chunks(reading_order(token_ids, rows, self.backbone), lengths.__getitem__, most=budget):
                computed = map_texts(self.function, [token_ids[row] for row in shard], device, self.backbone)
                if not computed.isfinite().all():
                    raise InputError("The backbone gave features that are not finite. Use dtype float32 or bfloat16.")
                if state.is_main_process:
                    self._write([keys[row] for row in shard], computed)
                progress.update(sum(lengths[row] for row in shard))
        state.wait_for_everyone()

    def _write(self, keys: list[bytes], features: Tensor) -> None:
        """A killed run or a power failure leaves no half of a shard under a name that is read."""
        digests = torch.frombuffer(bytearray().join(keys), dtype=torch.uint8)
        partial = self.folder / f"{uuid.uuid4().hex}.partial"
        with writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            try:
                with partial.open("wb") as file:
                    file.write(save({"digests": digests, "features": features.contiguous()}))
                    file.flush()
                    os.fsync(file.fileno())
                partial.replace(partial.with_suffix(".safetensors"))
            finally:
                partial.unlink(missing_ok=True)

    def _read(self, unread: dict[bytes, int], features: Tensor) -> None:
        """Fill the rows that the cache has, and take them out of `unread`."""
        for path in sorted(self.folder.glob("*.safetensors")) if unread else ():
            # A shard that a copy has cut short counts as absent.
            with suppress(SafetensorError), safe_open(path, framework="pt") as shard:
                packed = shard.get_tensor("digests").numpy().tobytes()
                keys = (packed[start : start + DIGEST_BYTES] for start in range(0, len(packed), DIGEST_BYTES))
                if hits := {key: position for position, key in enumerate(keys) if key in unread}:
                    stored = shard.get_tensor("features")[list(hits.values())]
                    features[[unread.pop(key) for key in hits]] = stored
