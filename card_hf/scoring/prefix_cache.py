"""Let a causal backbone skip the tokens that it has read in another text, without its head noticing.

Prefixes are found among the very ids that reach the backbone, so it does not matter where a prompt ends, or whether
tokens merge across that joint.
"""

import bisect
import inspect
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache, PreTrainedModel

from card_hf.scoring.prefix_plan import as_key, common_length

# Other layers, such as linear attention, hold one state for the whole text, which cannot be cut at a prefix.
CUTTABLE_LAYERS = {"full_attention", "sliding_attention"}
# These rotate by the length of the whole text, so a prefix's keys differ from text to text.
LENGTH_DEPENDENT_ROPE = ("dynamic", "longrope")

_VERDICTS: weakref.WeakKeyDictionary[PreTrainedModel, bool] = weakref.WeakKeyDictionary()

# What is kept of each token, by name: a layer's keys or values, or one of the backbone's outputs. `[tokens, ...]`.
Tables = dict[Any, Tensor]


class _Past(DynamicCache):
    """Fetches a layer's prefixes only while that layer runs. A plain cache would hold a copy of all for each row."""

    def __init__(self, tables: Tables, slots: Tensor, *, keeps: bool) -> None:
        super().__init__()
        self.tables, self.slots, self.keeps = tables, slots, keeps
        self.new: Tables = {}
        for layer in sorted(name[1] for name in tables if name[0] == "keys") if slots.numel() else ():
            self._count(slots.shape[1], layer)

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        self._count(key_states.shape[2], layer_idx)
        joined = []
        for name, states in ((("keys", layer_idx), key_states), (("values", layer_idx), value_states)):
            if self.keeps:
                self.new[name] = states.transpose(1, 2)
            if self.slots.numel():
                states = torch.cat([self.tables[name][self.slots.to(states.device)].transpose(1, 2), states], dim=2)
            joined.append(states)
        return tuple(joined)

    def _count(self, tokens: int, layer: int) -> None:
        """The base class sizes the attention masks, and needs only the lengths for that."""
        super().update(*torch.zeros(2, 1, 1, tokens, 1), layer)


@dataclass(frozen=True)
class _Call:
    rows: list[Tensor]  # each one's ids, without padding
    slots: list[Tensor]  # where its shared tokens are in the tables
    is_shared: Tensor  # [batch, tokens], over the batch as it was given
    is_text: Tensor  # the same
    is_new: Tensor  # [batch, new tokens], over the batch as it was read
    past: _Past


class PrefixCache:
    """While `attached`, the backbone reads only what no kept text starts with. It keeps texts while `keeps` is set."""

    def __init__(self, backbone: PreTrainedModel) -> None:
        self.backbone, self.keeps = backbone, False
        self.most_positions = getattr(backbone.config.get_text_config(), "max_position_embeddings", None) or torch.inf
        # transformers is renaming this argument.
        self._argument = "cache" if "cache" in inspect.signature(backbone.forward).parameters else "past_key_values"
        self._thread = threading.get_ident()
        self._tables: Tables = {}
        self._kept: list[tuple[bytes, Tensor]] = []  # sorted: a text's ids, and its tokens' slots in the tables
        self._call: _Call | None = None

    @contextmanager
    def attached(self) -> Iterator["PrefixCache"]:
        with (
            self.backbone.register_forward_pre_hook(self._shorten, with_kwargs=True),
            self.backbone.register_forward_hook(self._restore),
        ):
            yield self

    def _shorten(self, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        kwargs = dict(zip(["input_ids"], args, strict=False)) | kwargs
        tensors = {name for name, value in kwargs.items() if isinstance(value, Tensor)}
        is_plain = (
            len(args) < 2 and tensors == {"input_ids", "attention_mask"} and kwargs.get("return_dict") is not False
        )
        # Two models may share a backbone, and another thread may be scoring with the other.
        if threading.get_ident() != self._thread or not is_plain:
            return None
        given, is_text = kwargs["input_ids"], kwargs["attention_mask"].bool().cpu()
        rows = [ids[: int(own.sum())] for ids, own in zip(given.cpu(), is_text, strict=True)]
        slots = [self._longest_prefix(ids[:-1]) for ids in rows]
        longest_new = max(len(ids) - len(own) for ids, own in zip(rows, slots, strict=True))
        if max(map(len, slots)) + longest_new > self.most_positions:
            slots = [own[:0] for own in slots]

        # Prefixes are padded on the left and the rest on the right, so that distances between tokens stay right.
        shared = torch.tensor([len(own) for own in slots])[:, None]
        past = _Past(self._tables, pad_sequence(slots, batch_first=True, padding_side="left"), keeps=self.keeps)
        ids = pad_sequence([ids[len(own) :] for ids, own in zip(rows, slots, strict=True)], batch_first=True)
        positions = shared + torch.arange(ids.shape[1])
        is_new = positions < is_text.sum(1, keepdim=True)
        mask = torch.cat([torch.arange(past.slots.shape[1]).flip(0) < shared, is_new], dim=1)
        self._call = _Call(rows, slots, torch.arange(is_text.shape[1]) < shared, is_text, is_new, past)
        inputs = {"input_ids": ids, "attention_mask": mask.long(), "position_ids": positions * is_new}
        inputs = {name: tensor.to(given.device) for name, tensor in inputs.items()}
        return (), kwargs | inputs | {self._argument: past, "use_cache": True}

    def _restore(self, _: Any, __: Any, outputs: Any) -> None:
        if threading.get_ident() != self._thread or self._call is None:
            return
        call, self._call = self._call, None
        if call.past.get_seq_length() != call.past.slots.shape[1] + call.is_new.shape[1]:
            raise RuntimeError("The backbone did not use the cache that it was given.")
        layers = outputs.get("hidden_states") or ()
        states = {("states", index): each for index, each in enumerate((*layers, outputs.last_hidden_state))}
        states = {name: each for name, each in states.items() if each is not None}
        whole = {name: self._whole(name, each, call) for name, each in states.items()}
        if self.keeps:
            self._keep(call, call.past.new | states)
        outputs.last_hidden_state = whole["states", len(layers)]
        if layers:
            outputs.hidden_states = tuple(whole.get(("states", index)) for index in range(len(layers)))

    def _longest_prefix(self, ids: Tensor) -> Tensor:
        key = as_key(ids)
        place = bisect.bisect(self._kept, key, key=lambda kept: kept[0])
        found = (slots[: common_length(key, other)] for other, slots in self._kept[max(place - 1, 0) : place + 1])
        return max(found, key=len, default=torch.arange(0))

    def _whole(self, name: Any, new: Tensor, call: _Call) -> Tensor:
        whole = new.new_zeros(*call.is_text.shape, *new.shape[2:])
        whole[call.is_text & ~call.is_shared] = new[call.is_new]
        if call.past.slots.numel():
            whole[call.is_shared] = self._tables[name][torch.cat(call.slots)]
        return whole

    def _keep(self, call: _Call, new: Tables) -> None:
        start, counts = len(next(iter(self._tables.values()), ())), call.is_new.sum(1).tolist()
        for ids, shared, own in zip(call.rows, call.slots, torch.arange(sum(counts)).split(counts), strict=True):
            bisect.insort(self._kept, (as_key(ids), torch.cat([shared, start + own])), key=lambda kept: kept[0])
        for name, table in new.items():
            added = table[call.is_new]
            self._tables[name] = torch.cat([self._tables[name], added]) if start else added


def can_share_prefixes(backbone: PreTrainedModel | None) -> bool:
    if backbone is None:
        return False
    if backbone not in _VERDICTS:
        config = backbone.config.get_text_config()
        rope = str(getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None))
        _VERDICTS[backbone] = (
            not backbone.config.is_encoder_decoder
            and any(getattr(module, "is_causal", False) for module in backbone.modules())
            and set(getattr(config, "layer_types", None) or ()) <= CUTTABLE_LAYERS
            and not any(kind in rope for kind in LENGTH_DEPENDENT_ROPE)
            and _agrees_with_plain_reading(backbone)
        )
    return _VERDICTS[backbone]


@torch.no_grad()
def _agrees_with_plain_reading(backbone: PreTrainedModel) -> bool:
    """No config says whether a model uses its cache in the usual way, so try it, on prefixes of two lengths."""
    ids = torch.tensor([[11, 12, 13, 14, 15, 16], [11, 12, 13, 14, 17, 18], [11, 19, 20, 21, 22, 23]])
    inputs = {"input_ids": ids.to(backbone.device), "attention_mask": torch.ones_like(ids).to(backbone.device)}
    was_training = backbone.training
    try:
        expected = backbone.eval()(**inputs).last_hidden_state[1:].float()
        with PrefixCache(backbone).attached() as cache:
            cache.keeps = True
            for rows in (slice(1), slice(1, None)):
                found = backbone(**{name: tensor[rows] for name, tensor in inputs.items()}).last_hidden_state.float()
    except Exception:  # Whatever a model raises at a cache that it does not know.
        return False
    finally:
        backbone.train(was_training)
    tolerance = max(8 * torch.finfo(backbone.dtype).eps, 1e-4)
    return bool(((found - expected).norm(dim=-1) <= tolerance * expected.norm(dim=-1)).all())
