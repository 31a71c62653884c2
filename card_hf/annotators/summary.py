"""What the annotators share, and what only some of them reward."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from card_hf.annotators.sharing import Sharing
from card_hf.corpus.corpus import Corpus
from card_hf.evaluation.metrics import reward_correlation
from card_hf.features.tables import in_chunks
from card_hf.model.modeling_card import CardRewardModel
from card_hf.wording import listed

# A latent is named after a surrogate from this correlation up.
NAMING_CORRELATION = 0.4
MOST_NAMES = 12


@dataclass(frozen=True)
class UnsharedLatent:
    weights: dict[str, float]  # of the annotators who rely on it
    correlations: dict[str, float]  # with each surrogate, over the validation texts

    def __str__(self) -> str:
        name, correlation = max(self.correlations.items(), key=lambda item: abs(item[1]), default=("", 0.0))
        subject, sign = name, correlation
        if abs(correlation) < NAMING_CORRELATION:
            subject, sign = "something that no surrogate measures", sum(self.weights.values())
        sentences = []
        for verb, side in (("reward", 1), ("penalise", -1)):
            names = [annotator for annotator, weight in self.weights.items() if side * sign * weight > 0]
            if len(names) == 1:
                sentences.append(f"Annotator {names[0]} {verb}s {subject}.")
            elif names:
                sentences.append(f"Annotators {listed(names, MOST_NAMES)} {verb} {subject}.")
        figures = ", ".join(f"{name} {value:.2f}" for name, value in self.correlations.items())
        return " ".join(sentences or ["No annotator clearly relies on it."]) + (
            f" Correlations: {figures}." if figures else ""
        )


@dataclass(frozen=True)
class AnnotatorSummary:
    annotators: int
    shared_latents: int
    unshared: list[UnsharedLatent]
    erratic: list[str]  # whose votes no latent explains, so that they had no say in what is shared

    def lines(self) -> list[str]:
        total = self.shared_latents + len(self.unshared)
        lines = [f"Latents that the {self.annotators} annotators share: {self.shared_latents} of {total}."]
        lines += [f"Unshared latent {number}: {latent}" for number, latent in enumerate(self.unshared, start=1)]
        if not self.unshared:
            lines.append(
                "Warning: all latents are shared, so nothing was removed. Either the annotators have the same biases, "
                "or they or their labels are too few to show a difference. Name the bias with a surrogate instead."
            )
        if self.erratic:
            lines.append(
                f"Left out of the comparison, as no latent explains their votes: {listed(self.erratic, MOST_NAMES)}."
            )
        return lines


def summarise_annotators(
    sharing: Sharing, names: Sequence[str], model: CardRewardModel, features: Tensor, corpus: Corpus
) -> AnnotatorSummary:
    texts = corpus.validation.examples()
    z_s = in_chunks(lambda chunk: model.encode(features=chunk).z_s, features[texts], model.device)
    unshared = [
        UnsharedLatent(
            {name: weight for name, weight in zip(names, weights.tolist(), strict=True) if weight},
            {surrogate.name: reward_correlation(latent, surrogate.values[texts]) for surrogate in corpus.surrogates},
        )
        for weights, latent in zip(sharing.reliance.T, z_s.T, strict=True)
    ]
    erratic = [name for name, flag in zip(names, sharing.is_erratic.tolist(), strict=True) if flag]
    return AnnotatorSummary(len(names), sharing.shared.shape[1], unshared, erratic)
