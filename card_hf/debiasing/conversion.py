"""A corrected source as a CARD model: its backbone, an encoder that holds the correction, and its reward on z_c."""

import heapq
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from card_hf.corpus.corpus import VALIDATION
from card_hf.data.examples import Example
from card_hf.data.spool import Selection
from card_hf.debiasing.fitting import Repair
from card_hf.debiasing.last_layer import LastLayer
from card_hf.errors import InputError
from card_hf.evaluation.intervals import Array
from card_hf.features.shared_work import encode_examples, map_texts
from card_hf.model.backbones import describe_backbone, without_pooler
from card_hf.model.configuration_card import POOLINGS, CardConfig
from card_hf.model.heads import HeadLayer
from card_hf.model.modeling_card import CardRewardModel
from card_hf.model.windows import split_into_windows
from card_hf.scoring.batching import pad
from card_hf.scoring.card_scorer import FORMAT_FIELDS, CardScorer
from card_hf.scoring.model_scorer import ModelScorer
from card_hf.scoring.training_format import blank_token_ids
from card_hf.training.amending import add_to_reward

PROBES = 3
ACTIVATIONS = ("tanh", "relu", "gelu", "gelu_new", "silu")
REMEDY = "Pass keep_architecture."


@dataclass(frozen=True)
class HeadLayout:
    """How a CARD model arrives at the input of the source's last layer."""

    fields: dict[str, Any]  # of its config
    head_layer: HeadLayer | None = None
    # The weights of a layer norm after it, which the encoder takes over.
    scale: Any = 1.0
    offset: Any = 0.0


@torch.no_grad()
def find_head_layout(source: ModelScorer, layer: LastLayer, examples: Sequence[Example]) -> HeadLayout:
    """Try each way of pooling, and each usual hidden layer, until one gives that input for a few of `examples`."""
    backbone = source.model.base_model
    if source.format.text_pair:
        raise InputError(f"it reads prompt and response as a pair of texts, and a CARD model reads one text. {REMEDY}")
    if type(backbone).__module__.partition(".")[0] != "transformers" or backbone is source.model:
        raise InputError(f"its backbone is not one of transformers' own, which a CARD model needs. {REMEDY}")
    if len(layer.module.weight) > 2:
        raise InputError(f"the log-odds of one among more than two labels are not linear. {REMEDY}")

    answered = (example for example in examples if example.response_text)
    probes = heapq.nsmallest(PROBES, answered, key=lambda example: example.characters)
    expected = layer.inputs(*(part.to(backbone.device) for part in pad(layer.encode(probes)))).cpu()
    tolerance = max(8 * torch.finfo(backbone.dtype).eps, 1e-4) * expected.norm(dim=1)
    fields = describe_backbone(backbone, source.tokenizer)
    fields |= {"feature_layers": [-1]} | {name: getattr(source.format, name) for name in FORMAT_FIELDS}
    poolings = [name for name in POOLINGS if name != "pooler" or getattr(backbone, "pooler", None) is not None]
    # Whether there are boundary tokens depends on the template, and for a causal head on its padding id.
    prefixes, suffixes = ([fields[name], list[int]()] for name in ("prefix_token_ids", "suffix_token_ids"))
    if source.family.strips_ending:
        ending = source.tokenizer("" if source.format.as_chat else " ", add_special_tokens=False)["input_ids"]
        suffixes.append([*ending, source.tokenizer.eos_token_id])
        fields["trailing_token_ids"] = sorted({*fields["trailing_token_ids"], *blank_token_ids(source.tokenizer)})
    for prefix, suffix, pooling in itertools.product(prefixes, suffixes, reversed(poolings)):
        fields = fields | {"pooling": pooling, "prefix_token_ids": prefix, "suffix_token_ids": suffix}
        extractor = CardRewardModel(CardConfig(**fields, encoder_type="identity"), backbone).eval()
        token_ids = CardScorer(extractor, source.tokenizer).encode(probes)
        features = extractor.features(*(part.to(backbone.device) for part in pad(token_ids)))
        for layout in _with_hidden_layers(fields, source, layer):
            found = (features if layout.head_layer is None else layout.head_layer(features)).cpu()
            found = found * layout.scale + layout.offset
            if found.shape == expected.shape and ((found - expected).norm(dim=1) <= tolerance).all():
                return layout
    raise InputError(
        "its head reads neither the pooler's output nor the first token, the last token or the mean of the last layer, "
        f"with at most one dense layer between. {REMEDY}"
    )


@torch.no_grad()
def to_card_model(
    layout: HeadLayout, layer: LastLayer, repair: Repair, bias_free_size: int, spurious_size: int
) -> CardRewardModel:
    """z_c is the layer's reward and then the corrected leading components. z_s is what was taken out of those."""
    weights, correction, width = layer.weights, repair.settled.correction, len(repair.settled.correction.scale)
    size = min(bias_free_size, width)
    outputs = torch.cat([torch.zeros(1, len(weights.weight)), torch.eye(len(weights.weight))])
    at_zero, *at_one = layer.scorer.reward_from(outputs)
    reward = (torch.stack(at_one) - at_zero).double() @ weights.weight
    reward = reward / (reward * correction.scale).norm().clamp(min=1e-12)
    removed = correction.by_fold[VALIDATION].shares(repair.settled.strength, 1.0)[1] * correction.removed
    z_c = torch.cat([reward[None], (correction.components - removed).T[: size - 1] / correction.scale])
    z_s = removed.T[:spurious_size] / correction.scale

    backbone = layer.scorer.model.base_model
    config = CardConfig(**layout.fields, bias_free_size=size, spurious_size=len(z_s))
    model = CardRewardModel(config, backbone if config.pooling == "pooler" else without_pooler(backbone))
    encoder = model.latent_encoder
    if layout.head_layer is not None:
        encoder.head_layer.load_state_dict(layout.head_layer.state_dict())
    for head, rows in ((encoder.bias_free, z_c), (encoder.spurious, z_s)):
        head.output.weight.zero_()[: len(rows)] = rows * layout.scale
        head.output.bias.zero_()[: len(rows)] = rows @ (layout.offset - correction.mean)
    # The other units have no say until someone trains them.
    model.score.get_parameter("layers.2.weight").zero_()
    add_to_reward(model.score, latent=0, units=slice(0, 2))
    latents = ((repair.unedited_features - correction.mean) @ z_c.T).float()
    model.calibrate(model.score(latents))
    return model.to(backbone.device).eval()


def converted_rewards(scorer: CardScorer, layer: LastLayer, repair: Repair, examples: Sequence[Example]) -> Array:
    """What the CARD model gives. Where its backbone gets the source's tokens, the cached features stand in for it."""
    theirs, config = layer.encode(examples), scorer.model.config
    spread, mean = torch.std_mean(layer.rewards(repair.unedited_features), correction=0)
    rewards = ((layer.rewards(layer.features(theirs)) - mean) / spread.clamp(min=1e-12)).numpy()

    def is_read_alike(own: Tensor, other: Tensor) -> bool:
        ids, *later = split_into_windows(*pad([own]), config).input_ids.tolist()
        return (
            not later
            and ids == other[: len(ids)].tolist()
            and {*other[len(ids) :].tolist()} <= {layer.scorer.padding_id}
        )

    ours = encode_examples(scorer, examples)
    if others := [row for row, pair in enumerate(zip(ours, theirs, strict=True)) if not is_read_alike(*pair)]:
        rewards[others] = map_texts(
            scorer.rewards, Selection(ours, others), scorer.device, scorer.model.backbone
        ).numpy()
    return rewards


def _with_hidden_layers(fields: dict[str, Any], source: ModelScorer, layer: LastLayer) -> list[HeadLayout]:
    inside = {*source.model.base_model.modules(), layer.module}
    outside = [module for module in source.model.modules() if module not in inside]
    dense = [module for module in outside if isinstance(module, nn.Linear)]
    if len(dense) != 1 or dense[0].in_features != dense[0].out_features:
        return [HeadLayout(fields)]
    norm = next((module for module in outside if isinstance(module, nn.LayerNorm)), None)
    weights = {} if norm is None else {name: each.cpu().double() for name, each in norm.named_parameters()}
    layouts, eps, affine = [], getattr(norm, "eps", None), (weights.get("weight", 1.0), weights.get("bias", 0.0))
    for activation in ACTIVATIONS:
        head_layer = HeadLayer(dense[0].in_features, activation, eps).to(dense[0].weight.device)
        head_layer.dense.load_state_dict(dense[0].state_dict(), strict=False)
        layouts.append(HeadLayout(fields | {"head_activation": activation, "head_norm_eps": eps}, head_layer, *affine))
    return layouts
