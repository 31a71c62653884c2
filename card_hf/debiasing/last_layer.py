"""A reward model's last linear layer: what it reads, and the rewards that other weights in it would give."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from card_hf.data.examples import Example
from card_hf.data.messages import Text
from card_hf.errors import InputError
from card_hf.features.cache import CachedFeatures, fingerprint
from card_hf.features.shared_work import encode_examples
from card_hf.features.tables import ROWS_PER_CHUNK
from card_hf.model.heads import Float32Linear
from card_hf.scoring.batching import pad
from card_hf.scoring.model_scorer import ModelScorer
from card_hf.scoring.probes import PROBES

# One round matches the scale of a linear reward with a bias exactly. Other heads converge within a few.
ROUNDS = 20


@dataclass(frozen=True)
class Weights:
    weight: Tensor  # [labels, width]
    bias: Tensor | None  # [labels]


class LastLayer:
    """Found by watching the model score a text. A change to the backbone needs a new one, for the cache's sake."""

    def __init__(self, scorer: ModelScorer, cache_dir: str | None) -> None:
        self.scorer, self.cache_dir = scorer, cache_dir
        tokens, mask = (part.to(scorer.model.device) for part in pad(scorer.encode(PROBES[:1], Counter())))
        layers = {
            layer: name for name, layer in scorer.model.named_modules() if isinstance(layer, nn.Linear | Float32Linear)
        }
        called: list[nn.Linear] = []
        with ExitStack() as hooks, torch.no_grad():
            for layer in layers:
                hooks.enter_context(layer.register_forward_hook(lambda module, *_: called.append(module)))
            scorer.rewards(tokens, mask)
        self.module, self.name = called[-1], layers[called[-1]]
        self.inputs(tokens, mask)

    @property
    def weights(self) -> Weights:
        weight, bias = self.module.weight, self.module.bias
        return Weights(weight.detach().cpu().double(), None if bias is None else bias.detach().cpu().double())

    @property
    def direction(self) -> Tensor:
        """The change in the layer's outputs, `[labels]`, that adds 1 to a reward."""
        unit = torch.zeros(2, len(self.module.weight))
        unit[1, self.scorer.label_index] = 1
        return (unit[1] / self.scorer.reward_from(unit).diff()).double()

    @torch.no_grad()
    def load(self, weights: Weights) -> None:
        self.module.weight.copy_(weights.weight.to(self.module.weight.dtype))
        if weights.bias is not None:
            self.module.bias.copy_(weights.bias.to(self.module.bias.dtype))

    def add(self, change: Tensor, features: Tensor, source: Tensor, constant: Tensor) -> None:
        """Add `change`, `[width]`, to the reward's weights, and then restore the source's mean and spread.

        An RL run's settings depend on those two. `features` and the `source` rewards are those of unedited texts, and
        `constant` stands in for a missing bias. A head's other outputs stay as they are.
        """
        weight, bias, direction = self.weights.weight, self.weights.bias, self.direction
        weight, centre = weight + torch.outer(direction, change), features.mean(0).double()
        for _ in range(ROUNDS):
            spread = self.rewards(features, weights := Weights(weight, bias)).std(correction=0)
            factor = source.std(correction=0) / spread.clamp(min=1e-12)
            slope = torch.func.grad(lambda point, own: self.rewards(point[None], own)[0])(centre, weights)
            weight = weight + (factor - 1) * torch.outer(direction, slope)
            gap = (source.mean() - self.rewards(features, Weights(weight, bias)).mean()) * direction
            weight, bias = (weight + torch.outer(gap, constant), None) if bias is None else (weight, bias + gap)
            if abs(factor - 1) < 1e-6:
                break
        self.load(Weights(weight, bias))

    def encode(self, examples: Sequence[Example]) -> Sequence[Tensor]:
        return encode_examples(self.scorer, examples)

    def features(self, token_ids: Sequence[Tensor]) -> Tensor:
        """The layer's input for each text, `[texts, width]`, through the feature cache."""
        return self._cache(token_ids)

    def rewards(self, features: Tensor, weights: Weights | None = None) -> Tensor:
        weights = weights or self.weights
        parts = (
            nn.functional.linear(part.double(), weights.weight, weights.bias) for part in features.split(ROWS_PER_CHUNK)
        )
        return self.scorer.reward_from(torch.cat(list(parts))).double()

    def score(self, prompts: Sequence[Text], responses: Sequence[Text]) -> list[float]:
        """What the scorer gives with the layer's present weights. The backbone reads no text twice."""
        return self.rewards_for(list(map(Example, prompts, responses))).tolist()

    def rewards_for(self, examples: Sequence[Example]) -> Tensor:
        return self.rewards(self.features(self.encode(examples)))

    @torch.no_grad()
    def inputs(self, tokens: Tensor, attention_mask: Tensor) -> Tensor:
        seen: list[Tensor] = []
        with self.module.register_forward_pre_hook(lambda _, args: seen.append(args[0])):
            rewards = self.scorer.rewards(tokens, attention_mask)
        rows = [row for batch in seen for row in batch]
        if seen[0].ndim == 3:
            # A causal head runs on every token, and the last one that is no padding counts.
            is_text = attention_mask.bool()
            if self.scorer.padding_id is not None:
                is_text &= (tokens if tokens.ndim == 2 else tokens[..., 0]) != self.scorer.padding_id
            ends = (is_text * torch.arange(is_text.shape[1], device=tokens.device)).argmax(1).tolist()
            rows = [row[min(end, len(row) - 1)] for row, end in zip(rows, ends, strict=False)]
        inputs = torch.stack(rows)
        outputs = self.module(inputs)
        tolerance = max(8 * torch.finfo(outputs.dtype).eps, 1e-3) * (1 + outputs.abs().max().item())
        fits = len(inputs) == len(rewards) and len(self.module.weight) <= max(self.scorer.model.config.num_labels, 1)
        if not fits or (self.scorer.reward_from(outputs).to(rewards) - rewards).abs().max() > tolerance:
            raise InputError("its reward is not the output of one last linear layer, so there is none to correct.")
        return inputs.float()

    @cached_property
    def _cache(self) -> CachedFeatures:
        model = self.scorer.model
        key = fingerprint(model, model.config, [type(model).__name__, self.name])
        return CachedFeatures(self.inputs, self.module.weight.shape[1], model.base_model, key, self.cache_dir)
