"""Other ways to debias a reward on frozen features. Each yields its reward at every setting that it is tuned over."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from concept_erasure import LeaceEraser
from statsmodels.nonparametric.smoothers_lowess import lowess
from torch import Tensor, nn

from benchmarks.methods.head import Penalty, fit_head
from benchmarks.methods.trial import Trial
from card_hf import EditKind
from card_hf.biases.specs import parse_surrogate
from card_hf.corpus.corpus import VALIDATION, Corpus
from card_hf.data.pairs import PairSet
from card_hf.evaluation.measurement import Measurement

CRM_WEIGHTS = (1, 3, 10, 30, 100)
ODIN_WEIGHTS = (0.1, 0.3, 1, 3, 10)
PENALTY_SHARES = (0.25, 0.5, 0.625, 0.75, 1)
CONTINUOUS_BINS = 5
UNLABELED_PER_STEP = 256

Reward = Callable[[Tensor, Tensor], Tensor]  # of texts' features and their levels of S
Candidates = Iterator[tuple[str, Reward]]


class Inputs:
    """The corpus's features and its one surrogate, followed by those of the test texts."""

    def __init__(self, trial: Trial) -> None:
        prepared = trial.prepare()
        self.trial, self.corpus = trial, prepared.stages.corpus
        self.features = torch.cat([prepared.stages.features, prepared.test_features])
        self.spread, self.mean = torch.std_mean(self.features[self.corpus.stage_one], dim=0)
        # CARD also scales each text's features to one norm, so every peer may.
        self.versions = {name: self.scaled(self.features, name) for name in ("standardised", "normalised")}
        self.read_surrogates()

    def read_surrogates(self) -> None:
        (encoded,), surrogate = self.corpus.surrogates, parse_surrogate(self.trial.task.surrogates[0])
        measured = [surrogate.measure(example) for example in self.trial.test_examples]
        levels = [encoded.categories.index(value) if encoded.categories else float(value) for value in measured]
        self.levels = torch.cat([encoded.levels, torch.tensor(levels)]).float()
        seen = self.levels[self.corpus.stage_one]
        self.is_binary = len(seen.unique()) == 2
        edges = seen.quantile(torch.linspace(0, 1, CONTINUOUS_BINS + 1)[1:-1])
        self.bins = self.levels.long() if self.is_binary else torch.bucketize(self.levels, edges)

    def scaled(self, features: Tensor, version: str) -> Tensor:
        features = (features - self.mean) / self.spread.clamp(min=1e-5)
        return nn.functional.rms_norm(features, self.mean.shape) if version == "normalised" else features

    def head(
        self,
        version: str,
        pairs: PairSet | None = None,
        penalty: Penalty | None = None,
        outputs: int = 1,
        eraser: Callable[[Tensor], Tensor] = torch.clone,
    ) -> Reward:
        corpus, seed = self.corpus, self.trial.seed
        network = fit_head(
            eraser(self.versions[version]), pairs or corpus.train, corpus.validation, seed, penalty, outputs
        )
        return lambda features, _: network(eraser(self.scaled(features, version)))[:, 0]

    def with_unlabeled(
        self, features: Tensor, network: nn.Sequential, positions: Tensor, outputs: Tensor
    ) -> tuple[Tensor, Tensor]:
        """A batch's texts or, where there is unlabelled text, a sample of all that CARD's stage 1 reads."""
        if not self.corpus.has_unlabeled:
            return positions.flatten(), outputs.flatten(0, 1)
        texts = self.corpus.stage_one
        sample = texts[torch.randint(len(texts), (UNLABELED_PER_STEP,))]
        return sample, network(features[sample])

    def best(self, rewards: dict[str, Reward]) -> str:
        """The setting with the best worst group on validation pairs. Of equals the last, as the weights rise."""
        size, corpus = len(self.corpus.examples), self.corpus

        def worst_group(setting: str) -> float:
            scores = rewards[setting](self.features[:size], self.levels[:size])
            return Measurement(scores.detach(), corpus, corpus.folds == VALIDATION).findings.worst_group_accuracy

        return max(reversed(rewards), key=worst_group)

    def tuned(self, candidates: Candidates) -> dict[str, object]:
        """The test figures of all settings, and of the best one."""
        rewards, test = dict(candidates), slice(len(self.corpus.examples), None)
        figures = {
            name: self.trial.figures(reward(self.features[test], self.levels[test])) for name, reward in rewards.items()
        }
        best = self.best(rewards)
        return figures[best] | {"setting": best, "settings": figures}


def squared_mmd(rewards: Tensor, bins: Tensor) -> Tensor:
    """Summed over all pairs of the bins that occur, with a Gaussian kernel as wide as the rewards' spread."""
    members = (bins.unique()[:, None] == bins).float()
    members = members / members.sum(1, keepdim=True)
    kernel = torch.exp(-(rewards[:, None] - rewards).square() / (2 * rewards.var(correction=0) + 1e-8))
    means = members @ kernel @ members.T
    return len(means) * means.trace() - means.sum()


def crm(inputs: Inputs, *, conditional: bool) -> Candidates:
    """Wang et al. (2025). The conditional form needs labels, so it cannot read unlabelled text."""

    def penalty(features: Tensor, weight: float, network: nn.Sequential, positions: Tensor, outputs: Tensor) -> Tensor:
        sides = (
            zip(positions, outputs, strict=True)
            if conditional
            else [inputs.with_unlabeled(features, network, positions, outputs)]
        )
        return weight * torch.stack([squared_mmd(rewards[:, 0], inputs.bins[texts]) for texts, rewards in sides]).sum()

    for weight, (version, features) in product(CRM_WEIGHTS, inputs.versions.items()):
        yield f"{version} {weight}", inputs.head(version, penalty=partial(penalty, features, weight))


def odin(inputs: Inputs) -> Candidates:
    """Chen et al. (2024): a second head takes up S, and only the first is kept."""

    def penalty(features: Tensor, weight: float, network: nn.Sequential, positions: Tensor, outputs: Tensor) -> Tensor:
        texts, rewards = inputs.with_unlabeled(features, network, positions, outputs)
        levels = inputs.levels[texts, None]
        quality, spurious = torch.cosine_similarity(rewards - rewards.mean(0), levels - levels.mean(), dim=0)
        first, second = network.get_parameter("2.weight")
        return weight * (quality.abs() - spurious) + torch.cosine_similarity(first, second, dim=0).abs()

    for weight, (version, features) in product(ODIN_WEIGHTS, inputs.versions.items()):
        yield f"{version} {weight}", inputs.head(version, penalty=partial(penalty, features, weight), outputs=2)


def plain_head(inputs: Inputs, *, erased: bool, pairs: PairSet | None = None) -> Candidates:
    """Vanilla, after LEACE (Belrose et al., 2023) if `erased`."""
    texts = inputs.corpus.stage_one
    for version, features in inputs.versions.items():
        eraser = LeaceEraser.fit(features[texts], inputs.corpus.values()[texts]) if erased else torch.clone
        yield version, inputs.head(version, pairs, eraser=eraser)


def fitted_penalty(inputs: Inputs) -> Candidates:
    """Vanilla minus a share of its fit on S. Unlike the other methods, it needs S when scoring."""
    texts = inputs.corpus.stage_one

    def penalised(reward: Reward, share: float, fit: Callable[..., Any], features: Tensor, levels: Tensor) -> Tensor:
        return reward(features, levels) - share * torch.from_numpy(fit(levels.numpy())).float()

    for version, reward in plain_head(inputs, erased=False):
        known = (inputs.levels[texts].numpy(), reward(inputs.features[texts], inputs.levels[texts]).numpy())
        fits: dict[str, Callable[..., Any]] = {"linear": partial(np.polyval, np.polyfit(*known, deg=1))}
        if not inputs.is_binary:
            steps, heights = lowess(*reversed(known), delta=0.02).T
            fits["LOWESS"] = partial(np.interp, xp=steps, fp=heights)
        for share, (name, fit) in product(PENALTY_SHARES, fits.items()):
            yield f"{version} {share} {name}", partial(penalised, reward, share, fit)


def augmented_pairs(corpus: Corpus) -> PairSet:
    """Each pair with either side edited or not: the edit then says nothing about the label."""
    neutral, pairs = corpus.edits.of_kind(EditKind.NEUTRAL), corpus.train
    twins = torch.arange(len(corpus.examples)).index_put((neutral.original,), neutral.edited)
    chosen = torch.cat([pairs.chosen, pairs.chosen, twins[pairs.chosen], twins[pairs.chosen]])
    rejected = torch.cat([pairs.rejected, twins[pairs.rejected]] * 2)
    # A pair that differs by an edit alone states no preference.
    keep = (chosen != rejected) & (twins[chosen] != rejected) & (twins[rejected] != chosen)
    return PairSet(chosen, rejected, pairs.margin.repeat(4)).select(keep) if neutral else pairs
