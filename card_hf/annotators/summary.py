"""What the annotators share, and what only some of them reward."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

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
class AnnotatorSummary:
    annotators: int
    shared_latents: int
    unshared: list[str]  # who relies on each of the others, and for what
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
        describe_latent(
            dict(zip(names, weights.tolist(), strict=True)),
            {surrogate.name: reward_correlation(latent, surrogate.values[texts]) for surrogate in corpus.surrogates},
        )
        for weights, latent in zip(sharing.reliance.T, z_s.T, strict=True)
    ]
    return AnnotatorSummary(len(names), sharing.shared.shape[1], unshared, list(compress(names, sharing.is_erratic)))


def describe_latent(weights: dict[str, float], correlations: dict[str, float]) -> str:
    """From each annotator's weight on it, and its correlation with each surrogate."""
    subject, sign = max(correlations.items(), key=lambda item: abs(item[1]), default=("", 0.0))
    if abs(sign) < NAMING_CORRELATION:
        subject, sign = "something that no surrogate measures", sum(weights.values())
    sentences = []
    for verb, side in (("reward", 1), ("penalise", -1)):
        if names := [annotator for annotator, weight in weights.items() if side * sign * weight > 0]:
            noun, ending = ("Annotator", "s") if len(names) == 1 else ("Annotators", "")
            sentences.append(f"{noun} {listed(names, MOST_NAMES)} {verb}{ending} {subject}.")
    figures = ", ".join(f"{name} {value:.2f}" for name, value in correlations.items())
    return " ".join(sentences or ["No annotator clearly relies on it."]) + (figures and f" Correlations: {figures}.")
