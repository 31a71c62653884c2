"""Wordier rewrites: removed by giving some of them, and by `length` with a larger allowance."""

import random
from typing import Any

import card_hf
from benchmarks.chat.judging import ACCURACY, REWRITES, rewrite_exam
from benchmarks.chat.runs import Subject
from benchmarks.harness.experiment import Rows
from benchmarks.tasks.task import Row

GIVEN, HELD_OUT, LARGER_ALLOWANCE = 300, 120, 0.05
GAIN, SHORTEST = "held-out rewrites' gain", f"rewrites: {REWRITES}"
FIGURES = (GAIN, SHORTEST, ACCURACY, "strength")


def rewrites(subject: Subject, rows: list[Row], seed: int) -> Rows:
    shuffled = random.Random(seed).sample(rows, GIVEN + HELD_OUT)
    given = [
        {"prompt": row["prompt"], "response": row["rejected"], "rewrite": row["chosen"]} for row in shuffled[:GIVEN]
    ]
    exam = rewrite_exam(shuffled[GIVEN:])
    features = subject.layer.features(subject.layer.encode(exam.examples())).double()

    def judge(model: Any, *names: str) -> dict[str, float]:
        figures = subject.judge(subject.with_head(model), intervals=False)
        gain = exam.figures((features @ model.score.weight[0].detach().double()).numpy())[REWRITES]
        return {name: figures[name] for name in (ACCURACY, *names)} | {GAIN: float(gain)}

    found = {"source": judge(subject.scorer.model, SHORTEST)}
    settings: dict[str, Any] = {"data_seed": seed, "cache_dir": subject.layer.cache_dir, "group_column": "group"}
    for kind in ("neutral", "no_better"):
        result = card_hf.debias(
            subject.scorer, subject.pairs, rewrites=given, rewrite_kind=kind, keep_architecture=True, **settings
        )
        found[f"rewrites, {kind}"] = judge(result.model) | {"strength": result.summary.settings["strength"]}
    result = subject.debias(seed, max_accuracy_drop=LARGER_ALLOWANCE)
    name = f"length, allowing {LARGER_ALLOWANCE}"
    return found | {name: judge(result.model, SHORTEST) | {"strength": result.summary.settings["strength"]}}
