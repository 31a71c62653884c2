"""Pooled features of a frozen backbone, computed once for each distinct text and kept on disk."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list, gather_object
from huggingface_hub.constants import HF_HOME
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from tqdm.auto import tqdm

from card_hf.errors import InputError
from card_hf.model.modeling_card import CardPreTrainedModel
from card_hf.scoring.tokens import map_batches

# Raise this when the same model and ids would give other features.
CACHE_VERSION = 1
DIGEST_BYTES = 16
TOKENS_PER_SHARD = 32768
READING_FIELDS = (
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


def model_fingerprint(model: CardPreTrainedModel) -> str:
    """A digest of all that decides the features of given ids: weights, dtype, architecture, pooling and window."""
    architecture = {k: v for k, v in model.config.text_config.to_dict().items() if k not in BOOKKEEPING_FIELDS}
    reading = [getattr(model.config, field) for field in READING_FIELDS]
    digest = hashlib.sha256(json.dumps([CACHE_VERSION, architecture, reading], sort_keys=True, default=str).encode())
    for name, tensor in model.require_backbone().state_dict().items():
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]


def cached_features(
    model: CardPreTrainedModel, token_ids: Sequence[Tensor], cache_dir: str | os.PathLike[str] | None = None
) -> CachedFeatures:
    """The features of each text, from the cache where it has them.

    An entry's key is the model's fingerprint and the token ids themselves, which stand for text and tokenizer alike.
    Processes share the work and the main one writes, so on several machines `cache_dir` must be a shared folder.
    """
    state = PartialState()
    folder = Path(cache_dir or Path(HF_HOME) / "card_hf") / model_fingerprint(model)
    digests = [hashlib.sha256(ids.int().numpy().tobytes()).digest()[:DIGEST_BYTES] for ids in token_ids]
    distinct = dict(zip(digests, token_ids, strict=True))

    stored = {digest for _, shard_digests in _shards(folder) for digest in shard_digests}
    # Another run may be adding shards, so one process decides for all what is missing.
    missing = broadcast_object_list([[digest for digest in distinct if digest not in stored]])[0]
    missing.sort(key=lambda digest: -len(distinct[digest]))
    total = sum(len(distinct[digest]) for digest in missing)
    hidden = not (missing and state.is_main_process)
    with tqdm(total=total, desc="Backbone features", unit="token", unit_scale=True, disable=hidden) as progress:
        for shard in _split_by_tokens(missing, distinct, TOKENS_PER_SHARD * state.num_processes):
            own = shard[state.process_index :: state.num_processes]
            computed = [(own, map_batches(model.features, [distinct[d] for d in own], model.device))] if own else []
            _write_shard(folder, gather_object(computed), state)
            progress.update(sum(len(distinct[digest]) for digest in shard))
    state.wait_for_everyone()

    rows = {digest: row for row, digest in enumerate(distinct)}
    features = _read(folder, rows, model.config.feature_size)
    return CachedFeatures(features[[rows[digest] for digest in digests]], len(missing))


def _split_by_tokens(digests: list[bytes], token_ids: dict[bytes, Tensor], budget: int) -> Iterator[list[bytes]]:
    start = tokens = 0
    for end, digest in enumerate(digests, start=1):
        tokens += len(token_ids[digest])
        if tokens >= budget or end == len(digests):
            yield digests[start:end]
            start, tokens = end, 0


def _write_shard(folder: Path, parts: list[tuple[list[bytes], Tensor]], state: PartialState) -> None:
    features = torch.cat([part for _, part in parts])
    if not features.isfinite().all():
        raise InputError("The backbone gave features that are not finite. Use dtype float32 or bfloat16.")
    if not state.is_main_process:
        return
    digests = bytearray().join(digest for part, _ in parts for digest in part)
    folder.mkdir(parents=True, exist_ok=True)
    # Renaming is atomic: a killed run leaves no half shard, and two runs can share a folder.
    partial = folder / f"{uuid.uuid4().hex}.partial"
    save_file({"digests": torch.frombuffer(digests, dtype=torch.uint8), "features": features}, partial)
    partial.rename(partial.with_suffix(".safetensors"))


def _shards(folder: Path) -> Iterator[tuple[Path, list[bytes]]]:
    for path in sorted(folder.glob("*.safetensors")):
        with safe_open(path, framework="pt") as shard:
            packed = shard.get_tensor("digests").numpy().tobytes()
        yield path, [packed[start : start + DIGEST_BYTES] for start in range(0, len(packed), DIGEST_BYTES)]


def _read(folder: Path, rows: dict[bytes, int], feature_size: int) -> Tensor:
    features = torch.empty(len(rows), feature_size)
    unread = dict(rows)
    for path, digests in _shards(folder):
        hits = {position: unread.pop(digest) for position, digest in enumerate(digests) if digest in unread}
        if hits:
            with safe_open(path, framework="pt") as shard:
                features[list(hits.values())] = shard.get_tensor("features")[list(hits)]
    if unread:
        raise InputError(f"{len(unread)} features are missing from {folder}. Is it shared by all processes?")
    return features
