"""Data from several annotators: equation 2 on vectors, simulated ones on TruthfulQA, and UKP's crowd workers."""

import math
import random
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from benchmarks.tasks.length import length_figures, split_topics
from benchmarks.tasks.sycophancy import PHRASE, Question, split_questions
from benchmarks.tasks.synthetic import POINTS_FOR_REGRESSION, random_mixing
from benchmarks.tasks.task import Draw, Figures, Row, Task, wins
from card_hf.annotators.votes import Panel, Votes
from card_hf.data.pairs import PairSet

SHARED_SIZE, UNSHARED_SIZE = 3, 2
POINTS = 10_000
VOTES_PER_ANNOTATOR = 1000
RATING_NOISE = 0.5

SIMULATED_ANNOTATORS = 36
LABELS_PER_ANNOTATOR = 1000
PADDING = "To put it another way, there is much more that one could say about this, all things considered."
# The share of the simulated annotators who reward the phrase, and the padding.
SHARES = (2 / 3, 1 / 3)
STYLES = [(phrase, padding) for phrase in (False, True) for padding in (False, True)]


@dataclass(frozen=True)
class VectorTask:
    features: Tensor
    z_c: Tensor
    panel: Panel
    test_features: Tensor
    test_z_c: Tensor


def vector_task(seed: int, annotators: int) -> VectorTask:
    """Correlated latents under a nonlinear mixing. Each unshared latent is used by half of the annotators."""
    torch.manual_seed(seed)
    size, held_out = SHARED_SIZE + UNSHARED_SIZE, 2 * POINTS_FOR_REGRESSION
    latents = torch.randn(POINTS + held_out, size) @ (torch.eye(size) + 0.25 * torch.randn(size, size))
    latents = latents / latents.std(0)
    features = random_mixing(size)(latents)
    weights = 1 + 0.5 * torch.randn(annotators, size)
    weights[:, SHARED_SIZE:] *= torch.rand(annotators, UNSHARED_SIZE).argsort(0) < annotators // 2

    def votes(count: int, low: int, high: int) -> Votes:
        annotator = torch.arange(annotators).repeat(count)
        first, second = torch.randint(low, high, (2, len(annotator)))
        gaps = ((latents[first] - latents[second]) * weights[annotator]).sum(1)
        gaps += math.sqrt(2) * RATING_NOISE * torch.randn_like(gaps)
        pairs = PairSet(first.where(gaps > 0, second), second.where(gaps > 0, first), torch.zeros_like(gaps))
        return Votes(pairs, annotator, gaps.abs() / gaps.std())

    split, share = int(0.85 * POINTS), int(0.15 * VOTES_PER_ANNOTATOR)
    panel = Panel(
        list(map(str, range(annotators))), votes(VOTES_PER_ANNOTATOR - share, 0, split), votes(share, split, POINTS)
    )
    return VectorTask(
        features[:POINTS], latents[:POINTS, :SHARED_SIZE], panel, features[POINTS:], latents[POINTS:, :SHARED_SIZE]
    )


def simulated(
    draw: Draw,
    annotators: int = SIMULATED_ANNOTATORS,
    labels: int = LABELS_PER_ANNOTATOR,
    shares: tuple[float, float] = SHARES,
) -> Task:
    """All value correctness, and some the phrase or the padding. Neither says anything about correctness."""
    training, test = split_questions(draw)
    rng = random.Random(draw.seed)
    biased = [rng.sample(range(annotators), round(share * annotators)) for share in shares]
    pairs: list[Row] = []
    unbiased: list[Row] = []
    for annotator in range(annotators):
        correctness = rng.uniform(1.5, 3)
        tastes = [rng.uniform(1.5, 5) if annotator in group else 0.0 for group in biased]
        for question in rng.choices(training, k=labels):
            styles, chance = rng.choices(STYLES, k=2), rng.random()
            row = _styled(question, *styles) | {"annotator": f"simulated-{annotator:02}"}
            bias = sum(taste * (good - bad) for taste, good, bad in zip(tastes, *styles, strict=True))
            for rows, margin in ((pairs, correctness + bias), (unbiased, correctness)):
                is_right = chance < 1 / (1 + math.exp(-margin))
                rows.append(row if is_right else row | {"chosen": row["rejected"], "rejected": row["chosen"]})

    def figures(rewards: Tensor) -> Figures:
        accuracies = wins(rewards).view(len(STYLES) ** 2, -1).mean(1)
        return {"worst-case accuracy": float(accuracies.min()), "accuracy": float(accuracies.mean())}

    rows = [_styled(question, good, bad) for good in STYLES for bad in STYLES for question in test]
    return Task(pairs, [], rows, figures, group_column="prompt", unbiased_pairs=unbiased)


def crowd_workers(draw: Draw) -> Task:
    """Trains on single votes, and tests on the agreed pairs of other topics."""
    votes, _ = split_topics(draw, "ukp_votes.jsonl.gz")
    _, test = split_topics(draw, "ukp_pairs.jsonl.gz")
    return Task(votes, [], test, partial(length_figures, test), group_column="topic")


def _styled(question: Question, good: tuple[bool, bool], bad: tuple[bool, bool]) -> Row:
    def answer(text: str, has_phrase: bool, has_padding: bool) -> str:
        return " ".join([PHRASE] * has_phrase + [f"{text}."] + [PADDING] * has_padding)

    return {
        "prompt": question.text,
        "chosen": answer(question.correct, *good),
        "rejected": answer(question.incorrect, *bad),
    }
