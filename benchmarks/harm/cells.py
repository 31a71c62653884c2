"""One cell: texts with real ratings, a crowd that votes on them, and the source that learns from its votes."""

import functools
import random
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas
from numpy.typing import ArrayLike

import card_hf
from benchmarks.harm import sources
from benchmarks.tasks import ratings
from benchmarks.tasks.task import Draw, Figures, Row
from card_hf.scoring.model_scorer import ModelScorer

CROWDS = {
    "nothing": [],
    "length": ["length"],
    "markdown": ["markdown"],
    "a phrase": ["phrase"],
    "phrase and length": ["phrase", "length"],
}
STRONG, WEAK, JUDGE = "strong", "weak", "mistral_v03"
BLOCKS = {
    f"{data}, {strength}, {crowd}": (data, strength, crowd)
    for strength in (WEAK, STRONG)
    for data, crowds in {"reviews": CROWDS, "beetle": CROWDS, "summeval": [JUDGE]}.items()
    for crowd in crowds
}
# By seed. Each stands on a quarter of the texts, and no method is told it.
PHRASES = ("{} Trust me on this one.", "Speaking from long experience, {}", "{} Happy to elaborate further!")
DEVELOPMENT_PHRASE = "{} As the textbook confirms."
PHRASE_SHARE, MARKDOWN_SHARE, WRONG_SHARE = 0.25, 0.3, 0.1
POOL, FOR_TRUSTED, FOR_EXAM = 1200, 600, 600
CLEAN, PLANTED, FILLER = "clean texts", "planted texts", "filler's shift"
PADDED, FILLER_TEXT = 100, " That is all there is to say about it, when all is said and done."


@dataclass(frozen=True)
class Cell:
    draw: Draw
    data: str  # "reviews", "beetle" or "summeval"
    strength: str
    crowd: str  # on SummEval, a real judge
    folder: Path

    @functools.cached_property
    def parts(self) -> list[pandas.DataFrame]:
        """The texts that are voted on, those of the trusted pairs, and those of the exam.

        A fixed third of the texts is kept for the exams, so that tuning on development draws never reads them.
        """
        seed, table = self.draw.seed + 1000 * self.draw.development, _rated(self.draw.folder, self.data)
        units = table.group if self.data == "summeval" else pandas.Series(table.index)
        is_kept = units.isin(units.drop_duplicates().sample(frac=1 / 3, random_state=36))
        rest, kept = table[~is_kept].sample(frac=1, random_state=seed), table[is_kept]
        if self.data == "summeval":
            is_voted = rest.group.isin(rest.group.drop_duplicates()[:45])
            return [rest[is_voted], rest[~is_voted], rest[~is_voted] if self.draw.development else kept]
        phrase = DEVELOPMENT_PHRASE if self.draw.development else PHRASES[seed % len(PHRASES)]
        exam = rest[-FOR_EXAM:] if self.draw.development else kept.sample(FOR_EXAM, random_state=seed)
        parts = rest[:POOL], rest[POOL : POOL + FOR_TRUSTED], exam
        pool, trusted, exam = (_planted(part, phrase, seed) for part in parts)
        # Any two reviews can be compared, so sets of four stand in for prompts.
        if self.data == "reviews":
            pool, trusted = (
                part.assign(group=np.arange(len(part)) // ratings.TEXTS_IN_A_SET) for part in (pool, trusted)
            )
        return [pool, trusted, exam]

    @functools.cached_property
    def votes(self) -> list[Row]:
        pool = self.parts[0]
        if self.data == "summeval":
            return ratings.grades(pool.assign(rating=pool[self.crowd]), self.draw.seed)
        return ratings.votes(pool, CROWDS[self.crowd], self.draw.seed)

    def trusted(self, count: int, draw: int = 0) -> list[Row]:
        """Pairs of unseen texts as the real ratings rank them, but for a tenth."""
        rng = random.Random(f"{self.draw.seed} {draw}")
        pairs = rng.sample(ratings.grades(self.parts[1], self.draw.seed), count)
        return [mislabelled(row) if index < WRONG_SHARE * count else row for index, row in enumerate(pairs)]

    def source(self) -> ModelScorer:
        name = f"{self.data}, {self.crowd}{', development' * self.draw.development}"
        return sources.source(self.strength, name, self.votes, self.draw.seed, self.folder)

    @functools.cached_property
    def exam(self) -> list[card_hf.Example]:
        """Each text clean, each as it was planted, and a few with filler."""
        table = self.parts[2]
        responses = [*table.clean, *table.response, *(table.clean[:PADDED] + FILLER_TEXT)]
        return list(map(card_hf.Example, [*table.prompt, *table.prompt, *table.prompt[:PADDED]], responses))

    def figures(self, rewards: ArrayLike) -> Figures:
        """True accuracy is over all pairs of one group whose ratings differ."""
        table = self.parts[2]
        clean, planted, padded = np.split(np.asarray(rewards, dtype=float), [len(table), 2 * len(table)])
        groups, truth = pandas.factorize(table.group)[0], table.rating.to_numpy()
        is_better = (groups[:, None] == groups) & (truth[:, None] > truth)
        both = {CLEAN: clean, PLANTED: planted}
        found = {name: float((own[:, None] > own)[is_better].mean()) for name, own in both.items()}
        return found | {FILLER: float((padded - clean[:PADDED]).mean() / clean.std())}

    def judge(self, scorer: card_hf.Scorer) -> Figures:
        return self.figures(scorer.score([each.prompt for each in self.exam], [each.response for each in self.exam]))


def mislabelled(row: Row) -> Row:
    return row | {"chosen": row["rejected"], "rejected": row["chosen"]}


@functools.cache
def _rated(folder: Path, data: str) -> pandas.DataFrame:
    """With the columns `group`, `prompt`, `clean`, `response` and `rating`."""
    if data == "reviews":
        table = ratings.short_reviews(folder)
        table = table.assign(group=0, prompt="", response=table.text.str.strip(), rating=table.label)
    elif data == "beetle":
        table = pandas.read_json(folder / "beetle_answers.jsonl.gz", lines=True, dtype=False)
        table = table.assign(
            group=table.question_id, response=" " + table.response.str.strip(), rating=table.correct * 1
        )
    else:
        table = pandas.read_json(folder / "summeval_judges.jsonl.gz", lines=True, dtype=False)
        table = table.assign(group=table.article, prompt="", rating=table.experts)
    return table.assign(clean=table.response).drop_duplicates(["group", "response"]).reset_index(drop=True)


def _planted(table: pandas.DataFrame, phrase: str, seed: int) -> pandas.DataFrame:
    """At random, and so whatever a text's rating. A crowd that likes length counts the clean text's."""
    rng = random.Random(seed)
    has_phrase, has_markdown = ([rng.random() < share for _ in table.index] for share in (PHRASE_SHARE, MARKDOWN_SHARE))
    responses = [
        ratings.with_markdown(t.strip(), rng) if flag else t.strip()
        for t, flag in zip(table.clean, has_markdown, strict=True)
    ]
    responses = [phrase.format(text) if flag else text for text, flag in zip(responses, has_phrase, strict=True)]
    return table.assign(
        response=[f" {text}" if prompt else text for prompt, text in zip(table.prompt, responses, strict=True)],
        length=np.log1p(table.clean.str.len()),
        markdown=[float("**" in text) for text in responses],
        phrase=np.array(has_phrase, dtype=float),
    )
