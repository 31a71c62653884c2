"""Find the features that an existing reward model's head reads, by watching it score."""

import heapq
from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from card_hf.data.examples import Example, join
from card_hf.errors import InputError
from card_hf.features.extractor import FeatureExtractor
from card_hf.model.backbones import describe_backbone, without_pooler
from card_hf.model.configuration_card import POOLINGS, CardConfig
from card_hf.scoring.card_scorer import CardScorer
from card_hf.scoring.classifier import ClassifierScorer
from card_hf.scoring.scorer import BaseScorer
from card_hf.scoring.tokens import pad, tokenize

PROBES = 3


def extractor_of(source: BaseScorer, examples: Sequence[Example]) -> FeatureExtractor:
    """The source's own backbone, pooled so that it gives the head's input on `examples`."""
    if isinstance(source, CardScorer):
        plain = {"encoder_type": "identity", "normalize_features": False, "training_summary": None}
        return (
            FeatureExtractor(CardConfig(**source.model.config.settings() | plain), source.model.backbone)
            .to(source.model.device)
            .eval()
        )
    if not isinstance(source, ClassifierScorer):
        raise InputError("it has no weights to change.")
    if source.text_pair:
        raise InputError("it reads the prompt and the response as a pair of texts, and a CARD model reads one text.")
    backbone = source.model.base_model
    if type(backbone).__module__.partition(".")[0] != "transformers" or backbone is source.model:
        raise InputError("its backbone is not one of transformers' own, so the result could not be loaded again.")

    answered = (example for example in examples if example.response_text)
    probes = heapq.nsmallest(PROBES, answered, key=lambda example: len(example.prompt_text + example.response_text))
    token_ids = tokenize(source.tokenizer, [join(probe.prompt, probe.response, source.tokenizer) for probe in probes])
    watched = [_head_inputs(source, probe) for probe in probes]
    fields = describe_backbone(backbone, source.tokenizer)
    fields |= {"feature_layers": [-1], "encoder_type": "identity"}
    poolings = [name for name in POOLINGS if name != "pooler" or getattr(backbone, "pooler", None) is not None]
    # A causal head reads the end token or the text's last one, depending on its template and its padding id.
    suffixes: list[list[int]] = [fields["suffix_token_ids"], []]
    for suffix in suffixes:
        for pooling in reversed(poolings):
            fields |= {"pooling": pooling, "suffix_token_ids": suffix}
            extractor = FeatureExtractor(CardConfig(**fields), backbone).to(backbone.device).eval()
            features = [extractor.features(*(part.to(backbone.device) for part in pad([ids])))[0] for ids in token_ids]
            if all(_is_among(own, inputs, backbone.dtype) for own, inputs in zip(features, watched, strict=True)):
                if pooling != "pooler":
                    without_pooler(backbone)
                return extractor
    raise InputError(
        "its head reads neither the pooler's output nor the first token, the last token or the mean of the last layer."
    )


def _head_inputs(source: ClassifierScorer, example: Example) -> list[Tensor]:
    """The vectors that linear layers outside the backbone read. Of a layer on every token, the one that was scored."""
    calls: list[tuple[Tensor, Tensor]] = []
    inside = set(source.model.base_model.modules())
    with ExitStack() as hooks:
        for layer in source.model.modules():
            if isinstance(layer, nn.Linear) and layer not in inside:
                hooks.enter_context(
                    layer.register_forward_hook(lambda _, args, out: calls.append((args[0][0], out[0])))
                )
        (reward,) = source.score([example.prompt], [example.response])
    vectors = [inputs for inputs, _ in calls if inputs.ndim == 1]
    return vectors + [row for inputs, outputs in calls if inputs.ndim == 2 for row in inputs[outputs[:, 0] == reward]]


def _is_among(features: Tensor, vectors: list[Tensor], dtype: torch.dtype) -> bool:
    tolerance = max(4 * torch.finfo(dtype).eps, 1e-4) * features.norm()
    return any(vector.shape == features.shape and (vector - features).norm() <= tolerance for vector in vectors)
