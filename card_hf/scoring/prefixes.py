"""Let a causal backbone read a batch as one tree, so that texts which start alike share that work.

Prefixes are found among the very ids that reach the backbone, so it does not matter where a prompt ends, or whether
tokens merge across that joint. It works with gradients too.
"""

import weakref
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from card_hf.scoring.rerouting import Forward, Inputs, rerouted, texts_in
from card_hf.scoring.tree import Tree, TreeAttention, TreeMask

# Other layers, such as linear attention, run along the row and obey no mask.
FULL, SLIDING = "full_attention", "sliding_attention"
# These rotate by the length of the whole text, so a prefix's keys differ from text to text.
LENGTH_DEPENDENT_ROPE = ("dynamic", "longrope")

_READERS: weakref.WeakKeyDictionary[PreTrainedModel, "TreeReader | None"] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class TreeReader:
    """A route for `rerouted`."""

    windows: dict[str, int | None]  # by type of layer
    dtype: torch.dtype
    hidden_size: int
    # If not, attention runs over the whole row, under its whole mask.
    attends_in_blocks: bool = True

    def __call__(self, forward: Forward, inputs: Inputs) -> Any:
        # A single text gains nothing, and without a mask torch has faster kernels.
        if (texts := texts_in(inputs)) is None or (len(texts) == 1 and self.attends_in_blocks):
            return forward(**inputs)
        tree, device = Tree.of(texts, inputs["input_ids"].shape[1]), inputs["input_ids"].device
        masks = {kind: TreeMask.of(TreeAttention(tree, own, self.dtype, device)) for kind, own in self.windows.items()}
        row = {"input_ids": tree.ids[None].to(device), "position_ids": tree.depths[None].to(device), "use_cache": False}
        outputs = forward(**inputs | row | {"attention_mask": masks if len(masks) > 1 else masks.popitem()[1]})

        def by_text(states: torch.Tensor | None) -> torch.Tensor | None:
            return None if states is None else torch.nn.functional.embedding(tree.places.to(states.device), states[0])

        outputs.last_hidden_state = by_text(outputs.last_hidden_state)
        if outputs.get("hidden_states"):
            outputs.hidden_states = tuple(map(by_text, outputs.hidden_states))
        return outputs


def tree_reader(backbone: PreTrainedModel | None) -> TreeReader | None:
    """None if the backbone has to read every text whole."""
    if backbone is None:
        return None
    if backbone not in _READERS:
        _READERS[backbone] = _tried(backbone) if _may_share(backbone) else None
    return _READERS[backbone]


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
        and any(getattr(module, "is_causal", False) for module in backbone.modules())
        and set(_windows(config)) <= {FULL, SLIDING}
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
        expected = backbone.eval()(**inputs).last_hidden_state.float()
        fields = _windows(config), backbone.dtype, expected.shape[2]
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
    return TreeReader(*fields, attends_in_blocks=not any("whole_mask" in vars(mask.attention) for mask in masks))
