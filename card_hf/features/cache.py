"""Pooled features of a frozen backbone, computed once for each distinct text and kept on disk."""

import hashlib
import json
import os
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list
from huggingface_hub.constants import HF_HOME
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from tqdm.auto import tqdm
from transformers import PreTrainedConfig, PreTrainedModel

from card_hf.data.spool import DIGEST_BYTES, digest, scratch_tensor
from card_hf.errors import InputError, writing
from card_hf.features.shared_work import map_texts, reading_order
from card_hf.features.tables import ROWS_PER_CHUNK, save_atomically
from card_hf.model.modeling_card import CardPreTrainedModel

# Raise this when the same model and ids would give other features.
CACHE_VERSION = 1
# What a killed run can lose: seconds of work.
CPU_TOKENS_PER_SHARD = 2**15
ACCELERATOR_TOKENS_PER_SHARD = 2**20
POOLING_FIELDS = (
    "feature_layers",
    "pooling",
    "window_size",
    "prefix_token_ids",
    "suffix_token_ids",
    "leading_token_ids",
    "trailing_token_ids",
)
# Config entries that differ between a backbone and its reloaded copy without changing its output.
BOOKKEEPING_FIELDS = ("_name_or_path", "architectures", "transformers_version", "use_cache", "dtype")


@dataclass(frozen=True)
class CachedFeatures:
    features: Tensor  # [texts, feature_size]
    computed: int  # distinct texts that had to go through the backbone


@dataclass(frozen=True)
class Featurizer:
    features: Callable[[Tensor, Tensor], Tensor]  # from padded ids and their mask to [batch, width]
    fingerprint: str
    width: int
    device: torch.device
    backbone: PreTrainedModel | None = None  # that `features` calls


def model_fingerprint(model: CardPreTrainedModel) -> str:
    """A digest of all that decides the features of given ids: weights, dtype, architecture, pooling and window."""
    return fingerprint(model.require_backbone(), model.config.text_config, _pooling(model))


def _pooling(model: CardPreTrainedModel) -> list[Any]:
    return [getattr(model.config, field) for field in POOLING_FIELDS]


def fingerprint(module: nn.Module, config: PreTrainedConfig, pooling: Any) -> str:
    architecture = {name: value for name, value in config.to_dict().items() if name not in BOOKKEEPING_FIELDS}
    hashed = hashlib.sha256(json.dumps([CACHE_VERSION, architecture, pooling], sort_keys=True, default=str).encode())
    for name, tensor in module.state_dict().items():
        hashed.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        hashed.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return hashed.hexdigest()[:32]


def cached_features(
    model: CardPreTrainedModel, token_ids: Sequence[Tensor], cache_dir: str | os.PathLike[str] | None = None
) -> CachedFeatures:
    return FeatureCache(cache_dir).features(model, token_ids)


class FeatureCache:
    """Hashes a backbone's weights the first time that it sees them, so they must not change afterwards."""

    def __init__(self, cache_dir: str | os.PathLike[str] | None) -> None:
        self.cache_dir = cache_dir
        self._seen: weakref.WeakKeyDictionary[nn.Module, tuple[str, str]] = weakref.WeakKeyDictionary()

    def features(self, model: CardPreTrainedModel, token_ids: Sequence[Tensor]) -> CachedFeatures:
        backbone, pooling = model.require_backbone(), json.dumps(_pooling(model))
        if backbone not in self._seen:
            self._seen[backbone] = model_fingerprint(model), pooling
        key, first_pooling = self._seen[backbone]
        key = key if pooling == first_pooling else digest((key + pooling).encode()).hex()
        featurizer = Featurizer(model.features, key, model.config.feature_size, model.device, backbone)
        return featurize(featurizer, token_ids, self.cache_dir)


def featurize(
    model: Featurizer, token_ids: Sequence[Tensor], cache_dir: str | os.PathLike[str] | None
) -> CachedFeatures:
    """The features of each text, from the cache where it has them.

    An entry's key is the model's fingerprint and the token ids themselves, which stand for text and tokenizer alike.
    Processes share the work and the main one writes, so on several machines `cache_dir` must be a shared folder.
    """
    state = PartialState()
    folder = Path(cache_dir or Path(HF_HOME) / "card_hf") / model.fingerprint
    keys = [digest(ids.int().numpy().tobytes()) for ids in token_ids]
    unread = {key: row for row, key in enumerate(keys)}
    sources = torch.tensor([unread[key] for key in keys])
    features = scratch_tensor(len(keys), model.width)
    _read(folder, unread, features)

    # Another run may be adding shards, so one process decides for all what is missing.
    missing = broadcast_object_list([list(unread.values())])[0]
    lengths = {row: len(token_ids[row]) for row in missing}
    missing = reading_order(token_ids, missing, model.backbone) if missing else []
    budget = CPU_TOKENS_PER_SHARD if model.device.type == "cpu" else ACCELERATOR_TOKENS_PER_SHARD
    style = {"desc": "Backbone features", "unit": "token", "unit_scale": True}
    with tqdm(total=sum(lengths.values()), disable=not (missing and state.is_main_process), **style) as progress:
        for shard in _split_by_tokens(missing, lengths, budget * state.num_processes):
            computed = map_texts(model.features, [token_ids[row] for row in shard], model.device, model.backbone)
            if not computed.isfinite().all():
                raise InputError("The backbone gave features that are not finite. Use dtype float32 or bfloat16.")
            if state.is_main_process:
                _write_shard(folder, [keys[row] for row in shard], computed)
            progress.update(sum(lengths[row] for row in shard))
    state.wait_for_everyone()

    _read(folder, unread, features)
    if unread:
        raise InputError(f"{len(unread)} features are missing from {folder}. Is it shared by all processes?")
    for repeats in (sources != torch.arange(len(sources))).nonzero()[:, 0].split(ROWS_PER_CHUNK):
        features[repeats] = features[sources[repeats]]
    return CachedFeatures(features, len(missing))


def _split_by_tokens(rows: list[int], lengths: dict[int, int], budget: int) -> Iterator[list[int]]:
    start = tokens = 0
    for end, row in enumerate(rows, start=1):
        tokens += lengths[row]
        if tokens >= budget or end == len(rows):
            yield rows[start:end]
            start, tokens = end, 0


def _write_shard(folder: Path, keys: list[bytes], features: Tensor) -> None:
    digests = torch.frombuffer(bytearray().join(keys), dtype=torch.uint8)
    with writing(folder):
        path, metadata = folder / f"{uuid.uuid4().hex}.safetensors", {"sha256": _checksum(digests, features)}
        save_atomically({"digests": digests, "features": features}, path, metadata)


def _checksum(digests: Tensor, features: Tensor) -> str:
    described = f"{features.dtype} {tuple(features.shape)}".encode()
    return hashlib.sha256(
        described + digests.numpy().tobytes() + features.contiguous().view(torch.uint8).numpy().tobytes()
    ).hexdigest()


def _read(folder: Path, unread: dict[bytes, int], features: Tensor) -> None:
    """Fill the rows that the cache has, and take them out of `unread`."""
    for path in sorted(folder.glob("*.safetensors")) if unread else ():
        # A shard that was cut short or damaged, as by a power failure or a copy, counts as absent.
        with suppress(SafetensorError), safe_open(path, framework="pt") as shard:
            digests = shard.get_tensor("digests")
            packed = digests.numpy().tobytes()
            keys = (packed[start : start + DIGEST_BYTES] for start in range(0, len(packed), DIGEST_BYTES))
            if hits := {key: position for position, key in enumerate(keys) if key in unread}:
                stored = shard.get_tensor("features")
                if (shard.metadata() or {}).get("sha256") == _checksum(digests, stored):
                    features[[unread.pop(key) for key in hits]] = stored[list(hits.values())]
