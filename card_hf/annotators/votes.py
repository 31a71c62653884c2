"""Pairs that remember who judged them, and the linear reward that each annotator's votes imply."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor
from torch.nn.functional import softplus

from card_hf.biases.specs import BUILT_IN, SurrogateSpec, parse_surrogates
from card_hf.biases.surrogate import Surrogate
from card_hf.corpus.corpus import Corpus
from card_hf.data.formats import Pair
from card_hf.data.pairs import PairSet
from card_hf.data.preferences import Preferences
from card_hf.data.spool import Spool
from card_hf.errors import InputError

FEWEST_VOTES = 20
# A weak Gaussian prior keeps the weights finite for an annotator whom the latents explain perfectly.
PRIOR_PRECISION = 0.1
# Each rating is in two neighbouring pairs, whose errors are therefore correlated.
CHAIN_VARIANCE_FACTOR = 1.5


@dataclass(frozen=True)
class Votes:
    pairs: PairSet
    annotator: Tensor  # [pairs], an index
    gaps: Tensor | None  # [pairs], by how much the chosen side was rated higher; None for preferences


@dataclass(frozen=True)
class Panel:
    """The annotators, and their votes on the examples of a corpus."""

    names: list[str]
    train: Votes
    validation: Votes


def build_panel(data: Preferences, corpus: Corpus) -> tuple[Preferences, Corpus, Panel]:
    """The panel holds every vote. Tied ratings state no preference, so the pairs that come back lack them."""
    if len(counts := Counter(pair.annotator for pair in data.train)) < 2:
        raise InputError(
            f"All labels are from one annotator, {min(counts)!r:.40}, and a bias is found by comparing several. "
            "Name the bias with a surrogate instead."
        )
    if len(names := sorted(name for name, count in counts.items() if count >= FEWEST_VOTES)) < 2:
        raise InputError(
            f"Too few labels per annotator: {len(names)} of {len(counts)} have the {FEWEST_VOTES} training labels that "
            "one needs, and there must be two. Merge annotators into groups, or add labels."
        )
    panel = Panel(names, _votes(data.train, corpus.train, names), _votes(data.validation, corpus.validation, names))
    if not len(panel.validation.pairs):
        raise InputError("No validation label is from an annotator seen in training. Split by text, not by annotator.")
    left_out = len(counts) - len(names)
    notes = [f"Annotators with under {FEWEST_VOTES} training labels, which only stage 2 reads: {left_out}."]
    corpus = corpus.with_pairs(torch.tensor([pair.gap != 0 for part in (data.train, data.validation) for pair in part]))
    decided = Spool(pair for pair in data.validation if pair.gap != 0)
    return replace(data, validation=decided, notes=[*data.notes, *notes * bool(left_out)]), corpus, panel


def describing_surrogates(specs: Sequence[SurrogateSpec], pairs: Sequence[Pair]) -> list[Surrogate]:
    """Surrogates only describe the result here, so the built-in ones that vary are measured too."""
    unnamed = parse_surrogates([name for name in BUILT_IN if name not in specs])
    varying = (each for each in unnamed if len({each.measure(side) for pair in pairs for side in pair.examples}) > 1)
    return parse_surrogates([*specs, *varying])


def _votes(pairs: Sequence[Pair], positions: PairSet, names: Sequence[str]) -> Votes:
    """The votes of the named annotators. `positions` are those of `pairs` in the corpus."""
    indices = {name: index for index, name in enumerate(names)}
    annotator = torch.tensor([indices.get(pair.annotator, -1) for pair in pairs])
    keep = annotator >= 0
    gaps = None if pairs[0].gap is None else torch.tensor([pair.gap for pair in pairs])[keep]
    return Votes(positions.select(keep), annotator[keep], gaps)


@dataclass(frozen=True)
class Heads:
    weights: Tensor  # [annotators, latents]
    covariances: Tensor  # [annotators, latents, latents], of the weights' errors

    def along(self, directions: Tensor) -> tuple[Tensor, Tensor]:
        """The weights on `directions`, `[count, latents]`, and their errors' variances: `[count, annotators]` each."""
        return directions @ self.weights.T, torch.einsum("ci,kij,cj->ck", directions, self.covariances, directions)


def vote_loss(margins: Tensor, gaps: Tensor | None) -> Tensor:
    """The negative log-likelihood of each vote: Bradley-Terry for a preference, Gaussian for a gap between ratings."""
    return softplus(-margins) if gaps is None else 0.5 * (margins - gaps).square()


def fit_heads(differences: Tensor, votes: Votes, annotators: int) -> Heads:
    """From z(chosen) - z(rejected) for each vote, `[votes, latents]`."""
    own = (votes.annotator == annotator for annotator in range(annotators))
    fits = [_fit(differences[mask], None if votes.gaps is None else votes.gaps[mask].double()) for mask in own]
    return Heads(*map(torch.stack, zip(*fits, strict=True)))


def _fit(differences: Tensor, gaps: Tensor | None) -> tuple[Tensor, Tensor]:
    prior = PRIOR_PRECISION * torch.eye(differences.shape[1], dtype=differences.dtype)
    if gaps is not None:
        inverse = torch.linalg.inv(differences.T @ differences + prior)
        weights = inverse @ differences.T @ gaps
        return weights, CHAIN_VARIANCE_FACTOR * (differences @ weights - gaps).square().mean().clamp(min=1e-6) * inverse
    # Each vote in both orders, so that there are two classes. That doubles the likelihood, hence the half.
    regression = LogisticRegression(C=0.5 / PRIOR_PRECISION, fit_intercept=False, solver="newton-cholesky", tol=1e-10)
    wins = [1] * len(differences) + [0] * len(differences)
    weights = torch.from_numpy(regression.fit(torch.cat([differences, -differences]).numpy(), wins).coef_[0])
    wrong = torch.sigmoid(-differences @ weights)
    return weights, torch.linalg.inv(differences.T * (wrong * (1 - wrong)) @ differences + prior)
