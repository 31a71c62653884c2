"""Texts as one row of tokens, in which what they start with alike stands once, and each token attends to its ancestors.

The row has no padding, and the linear layers read each of its tokens once. Tokens stand in depth-first order, so
token j is an ancestor of token i exactly if j <= i < ends[j].
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from accelerate.utils import recursively_apply
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

# A block of queries attends to itself and its ancestors. An accelerator needs larger blocks to be kept busy.
CPU_BLOCK, ACCELERATOR_BLOCK = 128, 1024


def sorted_by_start(texts: Sequence[Tensor]) -> Iterator[tuple[int, int, int]]:
    """In dictionary order: each text's position, its length, and how many tokens it shares with the one before."""
    previous = np.zeros(0, np.int32)
    for key, position in sorted((ids.int().numpy().tobytes(), position) for position, ids in enumerate(texts)):
        ids = np.frombuffer(key, np.int32)
        count = min(len(ids), len(previous))
        differs, previous = ids[:count] != previous[:count], ids
        yield position, len(ids), int(differs.argmax()) if differs.any() else count


@dataclass(frozen=True)
class Tree:
    ids: Tensor  # [tokens]
    depths: Tensor  # [tokens]: each one's position in its texts
    ends: Tensor  # [tokens]: where its descendants end
    places: Tensor  # [texts, width]: where each text's tokens are. Its padding points at the first token.

    @classmethod
    def of(cls, texts: Sequence[Tensor], width: int) -> "Tree":
        places, path = torch.zeros(len(texts), width, dtype=torch.long), torch.arange(0)
        ids, depths, ends, size = [], [], torch.zeros(sum(map(len, texts)), dtype=torch.long), 0
        for position, length, shared in sorted_by_start(texts):
            ids.append(texts[position][shared:])
            depths.append(torch.arange(shared, length))
            path, size = torch.cat([path[:shared], size - shared + depths[-1]]), size + length - shared
            places[position, :length], ends[path] = path, size
        return cls(torch.cat(ids), torch.cat(depths), ends[:size], places)


@dataclass
class TreeAttention:
    tree: Tree
    window: int | None  # of a sliding layer
    dtype: torch.dtype
    device: torch.device

    def mask(self, queries: Tensor, keys: Tensor) -> Tensor:
        """To be added to the attention's logits, `[1, 1, queries, keys]`."""
        tables = torch.stack([torch.arange(len(self.tree.ends)), self.tree.ends, self.tree.depths])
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
        for queries in torch.arange(len(self.tree.ends)).split(size):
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
