"""Bound the memory of a step by tokens, whatever the batch's size.

The backbone reads a batch in parts. If they do not fit together, none keeps its activations: the backward pass reads
one part after the other again, and adds up their gradients. Unlike accumulating over smaller batches, this leaves the
loss its whole batch, which HSIC needs, and so the gradient is the same.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from card_hf.model.backbones import layers_of
from card_hf.model.modeling_card import is_trainable
from card_hf.scoring.batching import plan_batches
from card_hf.scoring.rerouting import Forward, Inputs, rerouted, texts_in
from card_hf.scoring.tree import tree_reader

# From this many parameters on, each layer recomputes its activations unless the user says otherwise.
LARGE_MODEL = 10**9
CPU_ACTIVATION_BYTES, ACCELERATOR_ACTIVATION_BYTES = 8 * 2**30, 16 * 2**30
# What a layer with LoRA keeps of each token for the backward pass, in hidden states. `benchmarks.speed` measures it.
STATES_PER_LAYER = 40


def recomputes_layers(backbone: PreTrainedModel, chosen: bool | None) -> bool:
    is_large = backbone.num_parameters() >= LARGE_MODEL and backbone.supports_gradient_checkpointing
    return bool(is_large) if chosen is None else chosen


def default_budget(backbone: PreTrainedModel, device: torch.device, *, recomputes: bool) -> int:
    """The tokens whose activations fit the room that is set aside for them."""
    layers = sum(map(is_trainable, layers_of(backbone))) or 1
    states = layers + 2 * STATES_PER_LAYER if recomputes else layers * STATES_PER_LAYER
    width = (
        getattr(backbone.config.get_text_config(), "hidden_size", None) or backbone.get_input_embeddings().embedding_dim
    )
    room = CPU_ACTIVATION_BYTES if device.type == "cpu" else ACCELERATOR_ACTIVATION_BYTES
    fitting = max(room // (states * width * backbone.dtype.itemsize), 1)
    return int(min(fitting, getattr(backbone, "max_batch_tokens", fitting)))


class Parts:
    """Made while the backbone is whole. If it is then sharded, `in_step` makes every process call it equally often."""

    def __init__(self, backbone: PreTrainedModel, budget: int, *, in_step: bool) -> None:
        self.reader, self.budget, self.in_step = tree_reader(backbone), budget, in_step
        self.tokens = self.texts = 0  # read in this step

    @classmethod
    def for_trainer(cls, trainer: Any, backbone: Any, budget: int | None) -> "Parts | None":
        args = trainer.args
        # These take a model over in ways of their own.
        is_fsdp1 = trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2 and not trainer.ends_whole
        if not is_trainable(backbone) or args.torch_compile or is_fsdp1:
            return None
        recomputes = args.activation_checkpointing or backbone.is_activation_checkpointing
        budget = budget or default_budget(backbone, args.device, recomputes=recomputes)
        return cls(backbone, budget, in_step=trainer.may_shard)

    @contextmanager
    def step(self, backbone: PreTrainedModel) -> Iterator[None]:
        self.tokens = self.texts = 0
        with rerouted(backbone, self._read):
            yield

    def shrink(self) -> bool:
        """After a step that ran out of memory. False if that cannot help."""
        self.budget = min(self.budget, self.tokens) // 2
        return self.budget > 0 and self.texts > 1

    def _read(self, forward: Forward, inputs: Inputs) -> Any:
        if (texts := texts_in(inputs, "token_type_ids")) is None:
            return forward(**inputs)
        device, width = inputs["input_ids"].device, inputs["input_ids"].shape[1]
        parts, sizes = zip(*plan_batches(texts, self.budget, device, self.reader), strict=True)
        self.tokens, self.texts = self.tokens + sum(sizes), self.texts + len(texts)
        count, recomputes = len(parts), self.tokens > self.budget and self.texts > 1
        if self.in_step:
            dist.all_reduce(agreed := torch.tensor([count, recomputes], device=device), dist.ReduceOp.MAX)
            count, recomputes = agreed.tolist()

        def read(rows: list[int], length: int) -> Any:
            part = inputs | {name: each[rows, :length] for name, each in inputs.items() if isinstance(each, Tensor)}
            outputs = forward(**part) if self.reader is None else self.reader(forward, part)
            # A product needs a saved tensor, so every process reads the part again before any layer's backward pass.
            return tree_map_only(Tensor, lambda each: each * each.new_ones(()), outputs) if self.in_step else outputs

        # Sharded layers must finish what they start.
        run = partial(checkpoint, read, use_reentrant=False, early_stop=False) if recomputes else read
        lengths = [max(len(texts[row]) for row in rows) for rows in parts]
        outputs = [*map(run, parts, lengths), *(run([0], 1) for _ in range(count - len(parts)))]
        order = torch.tensor([row for rows in parts for row in rows]).argsort()

        def joined(*pieces: Any) -> Any:
            """`order` leaves out what was read only to keep in step, which then gets a gradient of zero."""
            if not isinstance(pieces[0], Tensor) or pieces[0].shape[:1] != (len(parts[0]),):
                return pieces[0]
            if pieces[0].ndim == 3:
                pieces = tuple(torch.nn.functional.pad(each, (0, 0, 0, width - each.shape[1])) for each in pieces)
            return torch.cat(pieces)[order.to(pieces[0].device)]

        return tree_map(joined, *outputs)
