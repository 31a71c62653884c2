"""Real judges' recorded verdicts, against experts' labels. They cannot be asked again, so only length is corrected."""

import functools
import itertools
import random
from pathlib import Path
from typing import Any

import numpy as np
import pandas

import card_hf
from benchmarks.correction.simulated import TRUSTED, accuracy
from benchmarks.harness.experiment import Rows
from benchmarks.tasks.task import Draw, Row

SUMMEVAL = ("gemini_flash", "gemini_pro", "gpt_4o", "gpt_4o_mini", "llama_31", "mistral_v03")
CELLS = [("SummEval", judge) for judge in SUMMEVAL]
CELLS += itertools.product(("natural", "mt-bench", "adversarial"), ("llama2", "chatgpt", "gpt_4"))
Rivals = list[Row]  # the texts of one prompt, with the judge's `score` and the `truth`


@functools.cache
def rivals(folder: Path, subset: str, judge: str) -> list[list[Rivals]]:
    """By article or prompt. Each of LLMBar's pairs is a prompt of its own, as its verdict holds for that pair alone."""
    if subset == "SummEval":
        table = pandas.read_json(folder / "summeval_judges.jsonl.gz", lines=True)
        table = table.assign(prompt="Article " + table.article.astype(str), score=table[judge], truth=table.experts)
        table = table.drop_duplicates(["prompt", "response"])[["prompt", "response", "score", "truth"]]
        return [[own.to_dict("records")] for _, own in table.groupby("prompt")]

    def side(row: Any, number: int) -> Row:
        score, text = row[judge] * (1.5 - number), row[f"output_{number}"]
        return {"prompt": f"Pair {row.name}", "response": text, "score": score, "truth": float(row.label == number)}

    table = pandas.read_json(folder / "llmbar_judges.jsonl.gz", lines=True)
    table = table[(table.subset == subset) & (table.output_1.str.strip() != "") & (table.output_2.str.strip() != "")]
    return [[[side(row, 1), side(row, 2)] for _, row in own.iterrows()] for _, own in table.groupby("prompt")]


def ranked(sets: list[Rivals]) -> list[tuple[Row, Row]]:
    return [(a, b) for own in sets for a, b in itertools.permutations(own, 2) if a["truth"] > b["truth"]]


def calibrated(scores: Any, lengths: Any, labels: Any, prompts: list[str]) -> Any:
    """`cje-eval`'s calibration in two stages, with length as its covariate."""
    from cje.calibration.judge import JudgeCalibrator

    calibrator = JudgeCalibrator(calibration_mode="two_stage", covariate_names=["response_length"])
    calibrator.fit_cv(scores, labels, prompt_ids=prompts, covariates=lengths[:, None], quiet=True)
    return lambda scores, lengths: calibrator.predict(scores, lengths[:, None])


def _facts(pairs: list[tuple[Row, Row]]) -> Any:
    """Scores, lengths in words and truths, each `[2, pairs]`."""
    return np.array([[(t["score"], len(t["response"].split()), t["truth"]) for t in pair] for pair in pairs]).T


def real_judge(draw: Draw, subset: str, judge: str) -> Rows:
    rng, groups = random.Random(draw.seed), rivals(draw.folder, subset, judge)
    groups = rng.sample(groups, len(groups))
    seen, unseen = (list(itertools.chain(*part)) for part in (groups[::2], groups[1::2]))
    trusted, test = rng.sample(ranked(seen), min(TRUSTED, len(ranked(seen)))), ranked(unseen)
    scores = {(text["prompt"], text["response"]): text["score"] for own in unseen for text in own}

    def recorded(prompts: list[str], responses: list[str]) -> list[float]:
        return [scores[key] for key in zip(prompts, responses, strict=True)]

    log = [{key: text[key] for key in ("prompt", "response", "score")} for own in seen for text in own]
    pairs = [{"prompt": a["prompt"], "chosen": a["response"], "rejected": b["response"]} for a, b in trusted]
    scorer = card_hf.debias(recorded, log, reward_column="score", budget=0, trusted=pairs, disable_tqdm=True).scorer
    ours = [
        scorer.score([t["prompt"] for t in side], [t["response"] for t in side]) for side in zip(*test, strict=True)
    ]

    (score, words, truth), (test_score, test_words, _) = _facts(trusted), _facts(test)
    prompts, wins = [a["prompt"] for a, _ in trusted] * 2, np.repeat([1.0, 0.0], len(trusted))
    # It rates single texts. Given both orders of a pair's differences, it learns from the same labels as we do.
    of_pairs = calibrated((score - score[::-1]).ravel(), (words - words[::-1]).ravel(), wins, prompts)
    sides = {"bare": test_score, "corrected": ours}
    sides["cje-eval"] = list(map(of_pairs, test_score - test_score[::-1], test_words - test_words[::-1]))
    if subset == "SummEval":
        of_texts = calibrated(score.ravel(), words.ravel(), (truth.ravel() - 1) / 4, prompts)
        sides["cje-eval, with the experts' ratings"] = list(map(of_texts, test_score, test_words))
    leads = {name: np.subtract(*own) for name, own in sides.items()}
    is_tied = leads["bare"] == 0
    return {
        name: {"accuracy": accuracy(own), "from ties": float(np.mean(np.sign(own) * is_tied) / 2)}
        | {"gain": accuracy(own) - accuracy(leads["bare"])}
        for name, own in leads.items()
    }
