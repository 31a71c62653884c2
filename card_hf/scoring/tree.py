"""Let a causal backbone read a batch as one tree, so that texts which start alike share that work, with gradients too.

The texts become one row without padding, in which a shared prefix stands once and each token attends to its ancestors.
Tokens stand in depth-first order, so token i sees token j exactly if starts[j] <= i < ends[j]. Prefixes are found
among the very ids that reach the backbone, so it does not matter where a prompt ends, or whether tokens merge there.
An encoder's texts share nothing, and each token sees its whole text. That still saves the padding.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from accelerate.utils import recursively_apply
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import PreTrainedConfig, PreTrainedModel

from card_hf.scoring.rerouting import Forward, Inputs, rerouted, texts_in

# A block of queries attends to itself and its ancestors. An accelerator needs larger blocks to be kept busy.
CPU_BLOCK, ACCELERATOR_BLOCK = 128, 1024
# Other layers, such as linear attention, run along the row and obey no mask.
FULL, SLIDING = "full_attention", "sliding_attention"
# These rotate by the length of the whole text, so a prefix's keys differ from text to text.
LENGTH_DEPENDENT_ROPE = ("dynamic", "longrope")

_READERS: weakref.WeakKeyDictionary[PreTrainedModel, "TreeReader | None"] = weakref.WeakKeyDictionary()


def sorted_by_start(texts: Sequence[Tensor], is_causal: bool = True) -> Iterator[tuple[int, int, int]]:
    """In dictionary order: each text's position, its length, and how many tokens it shares with the one before."""
    previous = np.zeros(0, np.int32)
    for key, position in sorted((ids.int().numpy().tobytes(), position) for position, ids in enumerate(texts)):
        ids = np.frombuffer(key, np.int32)
        count = min(len(ids), len(previous)) * is_causal
        differs, previous = ids[:count] != previous[:count], ids
        yield position, len(ids), int(differs.argmax()) if differs.any() else count


@dataclass(frozen=True)
class Tree:
    ids: Tensor  # [tokens]
    depths: Tensor  # [tokens]: each one's position in its texts
    starts: Tensor  # [tokens]: where those that see it start
    ends: Tensor  # [tokens]: and where they end
    places: Tensor  # [texts, width]: where each text's tokens are. Its padding points at the first token.

    @classmethod
    def of(cls, texts: Sequence[Tensor], width: int, is_causal: bool = True) -> "Tree":
        places, path = torch.zeros(len(texts), width, dtype=torch.long), torch.arange(0)
        ids, depths, ends, size = [], [], torch.zeros(sum(map(len, texts)), dtype=torch.long), 0
        for position, length, shared in sorted_by_start(texts, is_causal):
            ids.append(texts[position][shared:])
            depths.append(torch.arange(shared, length))
            path, size = torch.cat([path[:shared], size - shared + depths[-1]]), size + length - shared
            places[position, :length], ends[path] = path, size
        starts = torch.arange(size) - (0 if is_causal else torch.cat(depths))
        return cls(torch.cat(ids), torch.cat(depths), starts, ends[:size], places)


@dataclass
class TreeAttention:
    tree: Tree
    window: int | None  # of a sliding layer
    dtype: torch.dtype
    device: torch.device

    def mask(self, queries: Tensor, keys: Tensor) -> Tensor:
        """To be added to the attention's logits, `[1, 1, queries, keys]`."""
        tables = torch.stack([self.tree.starts, self.tree.ends, self.tree.depths])
        (query, _, query_depth), (key, end, key_depth) = (tables[:, own].to(self.device) for own in (queries, keys))
        hidden = (key > query[:, None]) | (end <= query[:, None])
        if self.window is not None:
            hidden |= key_depth <= (query_depth - self.window)[:, None]
        mask = torch.zeros(1, 1, *hidden.shape, dtype=self.dtype, device=self.device)
        return mask.masked_fill_(hidden, torch.finfo(self.dtype).min)

    @cached_property
    def whole_mask(self) -> Tensor:
        every = torch.arange(len(self.tree.ends))
        return self.mask(every, every)

    @cached_property
    def blocks(self) -> list[tuple[Tensor, Tensor]]:
        """Each block's keys and its mask. A token's ancestors are in its block, or those of the block's first token."""
        found, size = [], CPU_BLOCK if self.device.type == "cpu" else ACCELERATOR_BLOCK
        sizes = (self.tree.starts // size).unique_consecutive(return_counts=True)[1]
        for queries in torch.arange(len(self.tree.ends)).split(sizes.tolist()):
            keys = torch.cat([(self.tree.ends[: queries[0]] > queries[0]).nonzero()[:, 0], queries])
            found.append((keys.to(self.device), self.mask(queries, keys)))
        return found

    def attend(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        """`[1, heads, tokens, size]` each. The cost grows with a text's length, and not with the row's."""
        outputs, sizes = [], [mask.shape[2] for _, mask in self.blocks]
        for queries, (keys, mask) in zip(query.split(sizes, dim=2), self.blocks, strict=True):
            seen_keys, values = (states.index_select(2, keys.to(states.device)) for states in (key, value))
            outputs.append(
                scaled_dot_product_attention(queries, seen_keys, values, attn_mask=mask.to(query), **options)
            )
        return torch.cat(outputs, dim=2)


class TreeMask(Tensor):
    """Stands for a tree's whole mask, which is built only if a model does more than hand it to torch's attention."""

    attention: TreeAttention

    @classmethod
    def of(cls, attention: TreeAttention) -> "TreeMask":
        size = len(attention.tree.ends)
        mask = torch.zeros((), dtype=attention.dtype).expand(1, 1, size, size).as_subclass(cls)
        mask.attention = attention
        return mask

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if function is scaled_dot_product_attention and len(args) == 3 and isinstance(kwargs.get("attn_mask"), cls):
            return kwargs.pop("attn_mask").attention.attend(*args, **kwargs)
        # A device map, FSDP and checkpointing pass a layer's arguments through these.
        if function in (Tensor.to, Tensor.detach) and isinstance(args[0], cls):
            return args[0]
        if function.__name__ in ("__get__", "__set__", "dim", "size", "is_floating_point"):
            return super().__torch_function__(function, types, args, kwargs)
        args, kwargs = recursively_apply(
            lambda each: each.attention.whole_mask if isinstance(each, cls) else each, (args, kwargs)
        )
        return function(*args, **kwargs)


@dataclass(frozen=True)
class TreeReader:
    """A route for `rerouted`."""

    windows: dict[str, int | None]  # by type of layer
    dtype: torch.dtype
    hidden_size: int
    is_causal: bool
    # If not, attention runs over the whole row, under its whole mask.
    attends_in_blocks: bool = True

    def __call__(self, forward: Forward, inputs: Inputs) -> Any:
        # A single text gains nothing, and without a mask torch has faster kernels.
        if (texts := texts_in(inputs)) is None or (len(texts) == 1 and self.attends_in_blocks):
            return forward(**inputs)
        tree, device = Tree.of(texts, inputs["input_ids"].shape[1], self.is_causal), inputs["input_ids"].device
        masks = {kind: TreeMask.of(TreeAttention(tree, own, self.dtype, device)) for kind, own in self.windows.items()}
        row = {"input_ids": tree.ids[None].to(device), "position_ids": tree.depths[None].to(device), "use_cache": False}
        outputs = forward(**inputs | row | {"attention_mask": masks if len(masks) > 1 else masks.popitem()[1]})

        def by_text(states: torch.Tensor | None) -> torch.Tensor | None:
            return None if states is None else torch.nn.functional.embedding(tree.places.to(states.device), states[0])

        outputs.last_hidden_state = by_text(outputs.last_hidden_state)
        if outputs.get("hidden_states"):
            outputs.hidden_states = tuple(map(by_text, outputs.hidden_states))
        return outputs


def tree_reader(backbone: PreTrainedModel | None, *, takes_encoders: bool = False) -> TreeReader | None:
    """None if the backbone has to read a padded batch."""
    if backbone is None or not (takes_encoders or _is_causal(backbone)):
        return None
    if backbone not in _READERS:
        _READERS[backbone] = _tried(backbone) if _may_share(backbone) else None
    return _READERS[backbone]


def _is_causal(backbone: PreTrainedModel) -> bool:
    return any(getattr(module, "is_causal", False) for module in backbone.modules())


def _may_share(backbone: PreTrainedModel) -> bool:
    """What a trial on short texts could not show."""
    config = backbone.config.get_text_config()
    rope = str(getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None))
    # A config keeps entries that its model never reads.
    has_stray_window = getattr(config, "sliding_window", None) and not hasattr(type(config), "sliding_window")
    return (
        # Such models take a token's place from its position id, and not from the row.
        backbone.is_backend_compatible()
        and config._attn_implementation in ("sdpa", "eager")
        and not backbone.config.is_encoder_decoder
        and set(_windows(config)) <= ({FULL, SLIDING} if _is_causal(backbone) else {FULL})
        and not any(kind in rope for kind in LENGTH_DEPENDENT_ROPE)
        and not has_stray_window
        # Doge's attention switches by the row's width.
        and not hasattr(config, "keep_window_size")
    )


def _windows(config: PreTrainedConfig) -> dict[str, int | None]:
    window = getattr(config, "sliding_window", None)
    kinds = config.layer_types if hasattr(type(config), "layer_types") else None
    return {kind: window if kind == SLIDING else None for kind in kinds or [SLIDING if window else FULL]}


@torch.no_grad()
def _tried(backbone: PreTrainedModel) -> TreeReader | None:
    """No config says whether a model obeys the mask and the positions that it is given, so try it."""
    config, masks = backbone.config.get_text_config(), list[Any]()
    ids = torch.tensor([[11, 12, 13, 14, 15, 16], [11, 12, 13, 14, 17, 18], [11, 19, 20, 21, 22, 23]])
    inputs = {"input_ids": ids.to(backbone.device), "attention_mask": torch.ones_like(ids).to(backbone.device)}
    modes = {module: module.training for module in backbone.modules()}

    def keeping_masks(forward: Forward, given: Inputs) -> Any:
        mask = given["attention_mask"]
        masks.extend(mask.values() if isinstance(mask, dict) else [mask])
        return forward(**given)

    try:
        outputs = backbone.eval()(**inputs)
        if outputs.get("pooler_output") is not None:  # It would pool the row, and not each text.
            return None
        expected = outputs.last_hidden_state.float()
        fields = _windows(config), backbone.dtype, expected.shape[2], _is_causal(backbone)
        with rerouted(backbone, keeping_masks), rerouted(backbone, TreeReader(*fields)):
            found = backbone(**inputs).last_hidden_state.float()
    except Exception:  # Whatever a model raises at a mask that it does not know.
        return None
    finally:
        for module, mode in modes.items():
            module.training = mode
    tolerance = max(8 * torch.finfo(backbone.dtype).eps, 1e-4)
    if not ((found - expected).norm(dim=-1) <= tolerance * expected.norm(dim=-1)).all():
        return None
    reader = TreeReader(*fields, attends_in_blocks=not any("whole_mask" in vars(mask.attention) for mask in masks))
    return reader if reader.is_causal or reader.attends_in_blocks else None
