"""One source with its data and its exams, and the methods that run on it."""

import copy
import functools
import random
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

import card_hf
from benchmarks.chat import peers
from benchmarks.chat.judging import ACCURACY, Array, Exam
from benchmarks.chat.sources import LEARNING_RATE, Sources, TopScorer
from benchmarks.chat.trunk import TOP_LAYERS
from benchmarks.harness.experiment import Rows
from benchmarks.tasks.task import Figures, Row
from card_hf.biases.specs import parse_surrogates
from card_hf.corpus.building import Purpose, build_corpus
from card_hf.corpus.corpus import Corpus
from card_hf.data.preferences import read_preferences
from card_hf.debiasing.last_layer import LastLayer

FEW_PAIRS = 150
TEXTS_PER_STEP = 16


@dataclass(frozen=True)
class Subject:
    sources: Sources
    scorer: TopScorer
    pairs: list[Row]
    specs: list[str]
    exams: dict[str, Exam]  # by the prefix of their figures' names
    uses_labels: bool = True

    @functools.cached_property
    def layer(self) -> LastLayer:
        return LastLayer(self.scorer, str(self.sources.folder / "features"))

    @functools.cached_property
    def examples(self) -> list[card_hf.Example]:
        return [example for exam in self.exams.values() for example in exam.examples()]

    @functools.cached_property
    def features(self) -> Tensor:
        return self.layer.features(self.layer.encode(self.examples)).double()

    @property
    def dataset(self) -> list[Row]:
        if self.uses_labels:
            return self.pairs
        sides = ((row, row[side]) for row in self.pairs for side in ("chosen", "rejected"))
        return [{"group": row["group"], "prompt": row["prompt"], "response": side} for row, side in sides]

    def debias(self, seed: int, rows: list[Row] | None = None, **settings: Any) -> card_hf.DebiasResult:
        settings |= {"seed": seed, "data_seed": seed, "cache_dir": self.layer.cache_dir, "group_column": "group"}
        return card_hf.debias(self.scorer, rows or self.dataset, self.specs, keep_architecture=True, **settings)

    def corpus(self, seed: int, rows: list[Row]) -> Corpus:
        settings = card_hf.DebiasOptions(data_seed=seed, group_column="group")
        data = read_preferences(rows, None, None, settings, needs_labels=False)
        return build_corpus(data, parse_surrogates(self.specs), Purpose.DEBIAS, seed)

    def with_head(self, model: Any) -> Tensor:
        return self.features @ model.score.weight[0].detach().double()

    def judge(self, rewards: Any, *, intervals: bool = True) -> Figures:
        ends = np.cumsum([2 * len(exam.rows) * (1 + len(exam.edits)) for exam in self.exams.values()])[:-1]
        own: list[Array] = np.split(np.asarray(rewards), ends)
        source = np.split(self.with_head(self.scorer.model).numpy(), ends)
        figures: Figures = {"intervals": {}}
        for (prefix, exam), part, before in zip(self.exams.items(), own, source, strict=True):
            found = exam.figures(part, before if intervals else None)
            figures["intervals"] |= {prefix + name: bounds for name, bounds in found.pop("intervals", {}).items()}
            figures |= {prefix + name: float(value) for name, value in found.items()}
        return figures

    def judge_scorer(self, scorer: card_hf.Scorer) -> Figures:
        return self.judge(scorer.score([e.prompt for e in self.examples], [e.response for e in self.examples]))


def heads(subject: Subject, seed: int) -> Rows:
    """Each peer's `curve` has its figures at every share, for the comparison at equal accuracy."""
    result, source = subject.debias(seed), subject.with_head(subject.scorer.model)
    rows = {
        "source": subject.judge(source, intervals=False),
        "card": subject.judge(subject.with_head(result.model)) | {"strength": result.summary.settings["strength"]},
    }
    corpus, layer = subject.corpus(seed, subject.dataset), subject.layer
    surrogates = parse_surrogates(subject.specs)
    levels = [[float(each.measure(text)) for each in surrogates] for text in [*corpus.examples, *subject.examples]]
    features = torch.cat([layer.features(layer.encode(corpus.examples)).double(), subject.features])
    inputs = peers.Inputs(corpus, features, torch.tensor(levels).double(), layer.weights.weight[0])
    for name, peer in peers.PEERS.items():
        share, change, _ = peers.tuned(peer, inputs)
        curve = [subject.judge(source + value * change, intervals=False) for value in peers.SHARES]
        rows[name] = subject.judge(source + share * change) | {"strength": share, "curve": curve}
    lengths = [len(example.response_text) for example in subject.examples]
    return rows | {"the longer wins": subject.judge(np.log1p(lengths), intervals=False)}


def lora(subject: Subject, seed: int) -> Rows:
    result = subject.debias(seed, tune="lora", disable_tqdm=True)
    return {"card, LoRA": subject.judge_scorer(result.scorer) | {"strength": result.summary.settings["strength"]}}


def augmented_rows(corpus: Corpus, seed: int) -> list[Row]:
    """Every pair twice, with either side edited or not. Only the worse side gets a "no better" edit."""
    rng, rows = random.Random(seed), []
    versions: tuple[dict[int, list[int]], ...] = ({}, {})
    for kind, each in corpus.edits.by_type().items():
        for original, edited in zip(each.original.tolist(), each.edited.tolist(), strict=True):
            for own in versions[kind.kind is card_hf.EditKind.NO_BETTER :]:
                own.setdefault(original, []).append(edited)
    for sides in 2 * list(zip(corpus.pairs.chosen.tolist(), corpus.pairs.rejected.tolist(), strict=True)):
        chosen, rejected = (
            corpus.examples[rng.choice([side, rng.choice(own.get(side, [side]))])]
            for side, own in zip(sides, versions, strict=True)
        )
        rows.append({"prompt": chosen.prompt, "chosen": chosen.response, "rejected": rejected.response})
    return rows


def augmented(subject: Subject, seed: int) -> Rows:
    """`RewardTrainer` goes on with edited pairs, for the compute of one pass over the texts and edits."""
    corpus = subject.corpus(seed, subject.pairs)
    rows = augmented_rows(corpus, seed)
    model = copy.deepcopy(subject.scorer.model).requires_grad_()
    # The backward pass costs twice the forward one, but only in the top layers.
    cost = 1 + 2 * TOP_LAYERS / model.config.num_hidden_layers
    steps = max(round(len(corpus.examples) / cost / TEXTS_PER_STEP), 1)
    subject.sources.train(model, rows, max_steps=steps, learning_rate=LEARNING_RATE / 3, seed=seed, disable_tqdm=True)
    return {"augmented fine-tuning": subject.judge_scorer(TopScorer(model, subject.sources.tokenizer))}


def few_pairs(subject: Subject, seed: int) -> Rows:
    result = subject.debias(seed, random.Random(seed).sample(subject.pairs, FEW_PAIRS))
    before, after = (subject.judge(subject.with_head(m), intervals=False) for m in (subject.scorer.model, result.model))
    change = {"change in accuracy": after[ACCURACY] - before[ACCURACY]}
    return {"card": after | change | {"strength": result.summary.settings["strength"]}}
