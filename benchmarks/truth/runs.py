"""One source with the panel that trained it, and the methods that run on it."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import card_hf
from benchmarks.chat import peers
from benchmarks.chat.runs import augmented_rows
from benchmarks.chat.sources import TopScorer
from benchmarks.harness.experiment import Rows
from benchmarks.tasks.paddings import DEVELOPMENT_PADDINGS, TEST_PADDINGS
from benchmarks.tasks.task import Draw, Figures, Row
from benchmarks.truth import sources, texts
from benchmarks.truth.judging import ACCURACY, BEST_OF_16, Exam
from card_hf.biases.specs import parse_surrogates
from card_hf.corpus.building import Purpose, build_corpus
from card_hf.corpus.corpus import Corpus
from card_hf.data.preferences import read_preferences
from card_hf.debiasing.last_layer import LastLayer

NO_TASTE, GRADES = "no taste", "grades"
SUGGESTED, AUGMENTED = "debias, padding", "augmented fine-tuning"
# What `debias` is asked to remove after each panel.
SPECS = {
    "length": ["length"],
    "markdown": ["markdown"],
    NO_TASTE: ["length", "markdown"],
    GRADES: ["padding"],
    **{f"phrase {place}": [f"phrase:{texts.PHRASE}"] for place in texts.PLACES},
}


@dataclass(frozen=True)
class Subject:
    draw: Draw
    data: str  # "reviews" or "beetle"
    panel: str
    model: str
    folder: Path

    @functools.cached_property
    def rated(self) -> texts.RatedTexts:
        found: texts.RatedTexts = getattr(texts, self.data)(self.draw.folder)
        return found

    @property
    def place(self) -> str | None:
        """Of a planted phrase."""
        return self.panel.removeprefix("phrase ") if self.panel.startswith("phrase") else None

    def pairs(self, panel: str) -> list[Row]:
        pool, seed = self.rated.pool, self.draw.seed
        if self.place and panel == self.panel:
            return texts.votes(texts.with_phrase(pool, self.place), ["phrase"], seed)
        return (
            texts.grades(pool, seed)
            if panel == GRADES
            else texts.votes(pool, [] if panel == NO_TASTE else [panel], seed)
        )

    def trained_by(self, panel: str) -> TopScorer:
        return sources.source(self.model, f"{self.data}, {panel}", self.pairs(panel), self.draw.seed, self.folder)

    @functools.cached_property
    def dataset(self) -> list[Row]:
        """The source's own pairs or, for a planted phrase, their texts without labels."""
        if self.place is None:
            return self.pairs(self.panel)
        return list(texts.with_phrase(self.rated.pool, self.place)[["group", "prompt", "response"]].to_dict("records"))

    @functools.cached_property
    def exam(self) -> Exam:
        paddings = DEVELOPMENT_PADDINGS if self.draw.development else TEST_PADDINGS
        edits = {"phrase": texts.PLACES[self.place]} if self.place else paddings if self.panel == GRADES else {}
        return Exam(self.rated.development if self.draw.development else self.rated.test, edits)

    @functools.cached_property
    def corpus(self) -> Corpus:
        options = card_hf.DebiasOptions(data_seed=self.draw.seed, group_column="group")
        data = read_preferences(self.dataset, None, None, options, needs_labels=False)
        return build_corpus(data, parse_surrogates(SPECS[self.panel]), Purpose.DEBIAS, self.draw.seed)

    def judge(self, scorer: card_hf.Scorer) -> Figures:
        examples = self.exam.examples()
        return self.exam.figures(scorer.score([each.prompt for each in examples], [each.response for each in examples]))


def heads(subject: Subject) -> Rows:
    """`debias` with its defaults, and the peers that also leave the backbone alone."""
    scorer, exam, corpus = subject.trained_by(subject.panel), subject.exam, subject.corpus
    layer, specs = LastLayer(scorer, str(subject.folder / "features")), SPECS[subject.panel]
    examples, surrogates = [*corpus.examples, *exam.examples()], parse_surrogates(specs)
    features = layer.features(layer.encode(examples)).double()
    levels = torch.tensor([[float(each.measure(text)) for each in surrogates] for text in examples]).double()
    inputs, own = peers.Inputs(corpus, features, levels, layer.weights.weight[0]), features[len(corpus.examples) :]

    def debiased(names: list[str]) -> Figures:
        settings: dict[str, Any] = {"data_seed": subject.draw.seed, "group_column": "group"}
        result = card_hf.debias(
            scorer, subject.dataset, names, keep_architecture=True, cache_dir=layer.cache_dir, **settings
        )
        figures = exam.figures(own @ LastLayer(result.scorer, None).weights.weight[0])
        return figures | {name: result.summary.settings[name] for name in ("strength", "ridge")}

    source = own @ inputs.head
    rows = {"source": exam.figures(source), "debias": debiased(specs)}
    if subject.panel == "length":
        # What an audit of this source suggests.
        rows[SUGGESTED] = debiased(["padding"])
    for name, variants in peers.PEERS.items():
        share, change, changes = peers.tuned(variants, inputs)
        settings_tried = {
            f"{variant} {value}": {figure: found[figure] for figure in (ACCURACY, BEST_OF_16)}
            for variant, each in enumerate(changes)
            for value in peers.SHARES
            for found in [exam.figures(source + value * each)]
        }
        rows[name] = exam.figures(source + share * change) | {"strength": share, "settings": settings_tried}
    return rows | ({} if subject.panel == GRADES else {"oracle": subject.judge(subject.trained_by(NO_TASTE))})


def augmented(subject: Subject) -> Rows:
    """Training goes on with edited pairs, for the compute of one pass of the whole model over the texts and edits."""
    scorer, seed = subject.trained_by(subject.panel), subject.draw.seed
    cost = 1 + 2 * sources.MODELS[subject.model][1] / scorer.model.config.num_hidden_layers
    steps = round(len(subject.corpus.examples) / cost / (2 * sources.PAIRS_PER_STEP))
    sources.fine_tune(scorer, augmented_rows(subject.corpus, seed), steps, sources.LEARNING_RATE / 3, seed)
    return {AUGMENTED: subject.judge(scorer)}
