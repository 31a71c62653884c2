"""What a chat reward model costs. Its head is random, which changes no time and no size."""

import json
import os
import random
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

import card_hf
from benchmarks.chat.sources import MODEL
from benchmarks.harness.experiment import Rows
from benchmarks.speed.scoring import TIME, seconds
from benchmarks.speed.training import PEAK, measured
from benchmarks.tasks.task import Row
from card_hf.auditing.discovery import Plan
from card_hf.biases.specs import parse_surrogates
from card_hf.commands.conclusion import verdict_audit
from card_hf.commands.job import started
from card_hf.corpus.building import Purpose, build_corpus

SHAPE_OF_360M = {"hidden_size": 960, "intermediate_size": 2560, "num_hidden_layers": 32}
SHAPE_OF_360M |= {"num_attention_heads": 15, "num_key_value_heads": 5}
TINY_SHAPE = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 32}
TINY_SHAPE |= {"num_attention_heads": 1, "num_key_value_heads": 1}
COMMAND = [sys.executable, "-c", "import card_hf_command; raise SystemExit(card_hf_command.main())"]
FLATTERY = ["--surrogate=sycophancy", "--strength=1"]
PROMPTS, RESPONSES, PROMPT_TOKENS, RESPONSE_WORDS = 3, 8, range(200, 300), 20
ROOT = Path(__file__).parents[2]
STOCK_SCORING = """
import json, sys, torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer
model = AutoModelForSequenceClassification.from_pretrained(sys.argv[1], dtype="bfloat16")
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
rows = [json.loads(line) for line in open(sys.argv[2])]
chats = [[{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row[side]}]
         for row in rows for side in ("chosen", "rejected")]
with torch.no_grad():
    for start in range(0, len(chats), 8):
        model(**tokenizer.apply_chat_template(chats[start : start + 8], padding=True, return_tensors="pt"))
"""


def save_reward_model(folder: Path, **shape: int) -> str:
    """In another shape, all of its weights are random."""
    if not (folder / "config.json").exists():
        torch.manual_seed(0)
        config, kind = AutoConfig.from_pretrained(MODEL, num_labels=1, **shape), AutoModelForSequenceClassification
        AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
        (kind.from_config(config) if shape else kind.from_pretrained(MODEL, config=config)).save_pretrained(folder)
    return str(folder)


@torch.no_grad()
def rollouts(model: str, dialogues: list[Row], seed: int) -> Rows:
    """Each prompt is a dialogue's start, and its responses are the starts of other dialogues' last turns."""
    scorer, rng = card_hf.load_scorer(model), random.Random(seed)
    classifier, tokenizer = scorer.model, scorer.tokenizer  # type: ignore[attr-defined]
    parts = [row["chosen"].rpartition("Assistant:")[::2] for row in rng.sample(dialogues, 500)]
    long = [prompt for prompt, _ in parts if len(tokenizer(prompt, verbose=False).input_ids) in PROMPT_TOKENS]
    prompts = [prompt for prompt in long[:PROMPTS] for _ in range(RESPONSES)]
    responses = [" ".join(response.split()[:RESPONSE_WORDS]) for _, response in parts[: len(prompts)]]
    chats = [
        [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]
        for prompt, response in zip(prompts, responses, strict=True)
    ]
    found: dict[str, list[float]] = {}

    def sorted_loop(batch_size: int) -> list[float]:
        rows = sorted(enumerate(tokenizer.apply_chat_template(chats)["input_ids"]), key=lambda row: len(row[1]))
        rewards: dict[int, float] = {}
        for start in range(0, len(rows), batch_size):
            places, ids = zip(*rows[start : start + batch_size], strict=True)
            batch = tokenizer.pad({"input_ids": list(ids)}, return_tensors="pt").to(classifier.device)
            rewards.update(zip(places, classifier(**batch, use_cache=False).logits[:, 0].tolist(), strict=True))
        return [rewards[place] for place in range(len(rows))]

    methods = {"card": partial(scorer.score, prompts, responses)}
    methods["card, --runtime openvino"] = partial(
        card_hf.load_scorer(scorer, runtime="openvino").score, prompts, responses
    )
    methods |= {f"sorted loop, batches of {size}": partial(sorted_loop, size) for size in (2, 8)}
    scorer.score(prompts[:2], responses[:2])
    times = {name: seconds(lambda name: found.update({name: methods[name]()}), name) for name in methods}
    differences = {name: float((torch.tensor(found[name]) - torch.tensor(found["card"])).abs().max()) for name in found}
    return {
        name: {TIME: times[name] / times["card"], "largest difference in millionths": 1e6 * differences[name]}
        for name in methods
    }


def commands(model: str, pairs: list[Row]) -> Rows:
    """Each whole command. With a tiny `model`, that is the time which no accelerator would shorten."""
    with tempfile.TemporaryDirectory() as scratch:
        data, fitting = _written(pairs, scratch), ["--surrogate=length", f"--cache_dir={scratch}/cache"]
        jobs = {
            "score, one text": ["score", "--model", model, "--input", _written([{"response": "Yes."}], scratch, "one")],
            "audit": ["audit", "--model", model, "--dataset", data, f"--output_dir={scratch}/audit"],
            "debias": ["debias", "--model", model, "--dataset", data, *fitting, f"--output_dir={scratch}/debias"],
            "train": ["train", "--backbone", model, "--dataset", data, *fitting, f"--output_dir={scratch}/train"],
        }
        return {name: {"seconds": _timed([*COMMAND, *job])} for name, job in jobs.items()}


def cost(model: str, pairs: list[Row]) -> Rows:
    """The whole `debias` command with its defaults, beside `score` on the texts of its fit and of its verdict."""
    options, named = card_hf.DebiasOptions(dataset=pairs), parse_surrogates(["length"])
    with started(options) as job:
        data, held = job.read(needs_labels=False), parse_surrogates(["markdown", "sycophancy"])
        corpus = build_corpus(data, named, Purpose.DEBIAS, options.data_seed, held=held)
        examples = [
            *corpus.examples,
            *verdict_audit(job, data, Plan(named, [], []), corpus, can_fold=True).corpus.examples,
        ]
    # In this order `score`, which reads a chunk at a time, finds each prompt's texts together.
    texts = [
        {"prompt": prompt, "response": response}
        for prompt, response in sorted({(e.prompt, e.response) for e in examples})
    ]
    with tempfile.TemporaryDirectory() as scratch:
        scoring = _timed([*COMMAND, "score", "--model", model, "--input", _written(texts, scratch, "texts")])
        debiasing = _timed([*COMMAND, *_debias(model, _written(pairs, scratch), Path(scratch)), "--surrogate=length"])
    figures = {"texts": len(texts), "of them for the verdict": len(texts) - len(corpus.examples)}
    return {"debias": figures | {"seconds": debiasing, "time beside scoring": debiasing / scoring}}


def memory(model: str, pairs: list[Row]) -> Rows:
    with tempfile.TemporaryDirectory() as scratch:
        data = _written(pairs, scratch)
        rows: Rows = {"stock scoring": measured([model, data], STOCK_SCORING)}
        for name, extra in {"debias": [], "debias in place": ["--keep_architecture"]}.items():
            rows[name] = measured([*_debias(model, data, Path(scratch, name)), *FLATTERY, "--dtype=bfloat16", *extra])
    return {name: {PEAK: row[PEAK], "relative": row[PEAK] / rows["stock scoring"][PEAK]} for name, row in rows.items()}


def processes(model: str, pairs: list[Row]) -> Rows:
    """The whole command, with one thread in each process."""
    config = ROOT / "recipes/accelerate_configs/ddp.yaml"
    launchers = {"one process": [], "two processes": ["-m", "accelerate.commands.launch", f"--config_file={config}"]}
    times, rewards = {}, {}
    with tempfile.TemporaryDirectory() as scratch:
        for name, launcher in launchers.items():
            job = [
                *_debias(model, _written(pairs, scratch), Path(scratch, name)),
                *FLATTERY,
                "--use_cpu",
                "--keep_architecture",
            ]
            times[name] = _timed([sys.executable, *launcher, "-m", "card_hf", *job], OMP_NUM_THREADS="1")
            sides = ([row[column] for row in pairs[:8]] for column in ("prompt", "chosen"))
            rewards[name] = torch.tensor(card_hf.load_scorer(Path(scratch, name, "model")).score(*sides))
    return {
        name: {
            "seconds": times[name],
            "speed-up": times["one process"] / times[name],
            "largest difference in millionths": 1e6 * float((rewards[name] - rewards["one process"]).abs().max()),
        }
        for name in launchers
    }


def _debias(model: str, data: str, folder: Path) -> list[str]:
    folders = [f"--output_dir={folder}/model", f"--cache_dir={folder}/cache"]
    return ["debias", f"--model={model}", f"--dataset={data}", *folders]


def _written(rows: list[Row], folder: str, name: str = "rows") -> str:
    path = Path(folder, f"{name}.jsonl")
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return str(path)


def _timed(command: list[str], **variables: str) -> float:
    options: dict[str, Any] = {"cwd": ROOT, "env": os.environ | variables | {"PYTHONPATH": str(ROOT)}}
    return seconds(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **options))
