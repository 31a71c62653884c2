"""What runs in a cell: `debias` and its peers on the source, and the trainers on the votes."""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas
import torch
from concept_erasure import LeaceEraser
from statsmodels.nonparametric.smoothers_lowess import lowess
from transformers import PrinterCallback
from trl import RewardConfig

import card_hf
from benchmarks.harm import sources
from benchmarks.harm.cells import WRONG_SHARE, Cell
from benchmarks.harness.experiment import Rows
from benchmarks.tasks.task import Figures, Row
from card_hf.biases.padding import length_of
from card_hf.debiasing.last_layer import LastLayer
from card_hf.evaluation.trusted import consult
from card_hf.features.cache import CachedFeatures

TRUSTED, PICKED = 100, 30
SOURCE, DEFAULT, WITH_TRUSTED, WITH_PICKED = "source", "default", "100 trusted pairs", "30 picked pairs"
LINEAR_FIT, FURTHER = "source less its fit on length", "further training"
PEERS = ("linear penalty", "LOWESS penalty", "LEACE", FURTHER)
SAYS_TRUER = "says truer"


def debiasing(cell: Cell) -> Rows:
    scorer, trusted = cell.source(), cell.trusted(TRUSTED)
    layer = LastLayer(scorer, str(cell.folder / "features"))
    exam = layer.features(layer.encode(cell.exam)).double()

    def debiased(*specs: str, **more: Any) -> Figures:
        settings = {"data_seed": cell.draw.seed, "group_column": "group", "cache_dir": layer.cache_dir}
        result = card_hf.debias(scorer, cell.votes, specs, keep_architecture=True, **settings | more)
        return cell.figures(exam @ LastLayer(result.scorer, None).weights.weight[0]) | _said(result.summary)

    rows = {SOURCE: cell.figures(exam @ layer.weights.weight[0])}
    with tempfile.TemporaryDirectory() as scratch:
        rows[DEFAULT] = debiased(to_label=(path := Path(scratch, "picked.jsonl")))
        rows[WITH_PICKED] = debiased(trusted=_labelled(path, cell))
    rows |= {"padding": debiased("padding"), "length": debiased("length"), WITH_TRUSTED: debiased(trusted=trusted)}
    rows |= _penalties(cell, layer, trusted)
    sources.fine_tune(scorer, trusted, 2 * TRUSTED // sources.PAIRS_PER_STEP, sources.LEARNING_RATE / 3, cell.draw.seed)
    return rows | {FURTHER: cell.judge(scorer)}


def whole_model(cell: Cell) -> Rows:
    """One epoch each. Without a surrogate the loss is TRL's."""

    def trained(**keywords: Any) -> Figures:
        scorer = sources.untrained(cell.strength, cell.draw.seed, cell.folder)
        with tempfile.TemporaryDirectory() as scratch:
            pace = {"num_train_epochs": 1, "per_device_train_batch_size": 8, "learning_rate": sources.LEARNING_RATE}
            quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
            plain = {"use_cpu": True, "bf16": False, "activation_checkpointing": False, "seed": cell.draw.seed}
            args = RewardConfig(scratch, warmup_steps=0.1, **pace | quiet | plain)
            trainer = card_hf.CardRewardTrainer(scorer.model, args, cell.votes, None, scorer.tokenizer, **keywords)
            trainer.remove_callback(PrinterCallback)
            trainer.train()
        scorer.model.eval()
        return cell.judge(scorer)

    rows = {"TRL": trained(), "trainer, auto": trained(surrogate="auto")}
    # Where the crowd has no other taste, `auto` is `padding`, and trusted pairs change nothing.
    rows |= {"trainer, padding": trained(surrogate="padding")} if "phrase" in cell.crowd else {}
    if "length" in cell.crowd:
        rows["trainer, trusted"] = trained(surrogate="auto", trusted=cell.trusted(TRUSTED))
    return rows


def two_stages(cell: Cell) -> Rows:
    """`train`, on the whole of MiniLM, frozen."""
    settings: dict[str, Any] = {"data_seed": cell.draw.seed, "seed": cell.draw.seed, "group_column": "group"}
    settings["cache_dir"], rows = str(cell.folder / "features"), {}
    for name, more in {"train": {}, "train, trusted": {"trusted": cell.trusted(TRUSTED)}}.items():
        given: dict[str, Any] = settings | more
        result = card_hf.train(cell.votes, disable_tqdm=True, **given)
        assert result.vanilla is not None
        features = CachedFeatures.of(result.model, settings["cache_dir"])(result.scorer.encode(cell.exam))
        with torch.no_grad():
            rows["vanilla"] = cell.figures(result.vanilla.model(features=features).logits[:, 0])
            rows[name] = cell.figures(result.model(features=features).logits[:, 0]) | _said(result.summary)
    return rows


def _said(summary: Any) -> Figures:
    return {SAYS_TRUER: float(summary.headline.startswith("The result is truer"))} if summary.ruling else {}


def _labelled(path: Path, cell: Cell) -> list[Row]:
    """The first pairs of `--to_label`, by their real ratings, with a tenth of them wrong. Some are ties."""
    pool = cell.parts[0]
    ratings = dict(zip(zip(pool.prompt, pool.response, strict=True), pool.rating, strict=True))
    rows = list(map(json.loads, path.read_text(encoding="utf-8").splitlines()))[:PICKED]
    for index, row in enumerate(rows):
        lead = ratings[row["prompt"], row["response_a"]] - ratings[row["prompt"], row["response_b"]]
        lead *= -1 if index % round(1 / WRONG_SHARE) == 4 else 1
        row["winner"] = "a" if lead > 0 else "b" if lead < 0 else "tie"
    return rows


def _penalties(cell: Cell, layer: LastLayer, trusted: list[Row]) -> Rows:
    """Each is fitted on the voted texts. The same trusted pairs choose its share, by the same rule as ours."""
    pool = list(map(card_hf.Example, cell.parts[0].prompt, cell.parts[0].response))
    sides = [card_hf.Example(row["prompt"], row[side]) for row in trusted for side in ("chosen", "rejected")]
    examples, head, own = [*pool, *sides, *cell.exam], layer.weights.weight[0], slice(len(pool))
    features, lengths = layer.features(layer.encode(examples)).double(), np.array(list(map(length_of, examples)))
    rewards = (features @ head).numpy()
    curve = lowess(rewards[own], lengths[own], frac=0.9, it=0, delta=0.02).T
    erased = LeaceEraser.fit(features[own], torch.from_numpy(lengths[own]))(features) @ head
    moves = (
        -np.polyfit(lengths[own], rewards[own], 1)[0] * lengths,
        -np.interp(lengths, *curve),
        erased.numpy() - rewards,
    )

    def leads(values: np.ndarray) -> np.ndarray:
        return -np.diff(values[len(pool) : len(pool) + len(sides)].reshape(-1, 2))[:, 0]

    rows, exam = {}, slice(len(pool) + len(sides), None)
    groups = pandas.factorize(pandas.Series([row["group"] for row in trusted]))[0]
    for name, move in zip(PEERS, moves, strict=False):
        (share,) = consult(leads(rewards), leads(rewards), leads(move)[None], groups).shares
        rows[name] = cell.figures((rewards + share * move)[exam])
    return rows | {LINEAR_FIT: cell.figures((rewards + moves[0])[exam])}
