"""`CardScorer` beside the usual ways to run the same backbone, and beside one large matrix product."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from sentence_transformers import SentenceTransformer
from transformers import AutoModelForSequenceClassification, AutoTokenizer, pipeline

from benchmarks.harness.experiment import Rows
from card_hf import CardRewardModel, CardScorer
from card_hf.scoring.card_scorer import default_device

WINDOW = 512
CUTTING = {"truncation": True, "max_length": WINDOW}
USUAL_BATCH, LOOP_BATCHES = 32, (32, 8, 2)
MATRIX_SIZE = 4096
TIME, SHARE = "time beside ours", "share of a matrix product's rate"


def seconds(function: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    function(*arguments)
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter() - start


@torch.no_grad()
def sorted_loop(model: Any, tokenizer: Any, texts: list[str], batch_size: int) -> None:
    rows = sorted(tokenizer(texts, **CUTTING).input_ids, key=len)
    for start in range(0, len(rows), batch_size):
        model(**tokenizer.pad({"input_ids": rows[start : start + batch_size]}, return_tensors="pt").to(model.device))


@torch.no_grad()
def scoring(backbone: str, texts: list[str], dtype: str) -> Rows:
    """`texts` must fit the window, as the peers cut a text there and we would read on."""
    device, tokenizer = default_device(), AutoTokenizer.from_pretrained(backbone)
    scorer = CardScorer(CardRewardModel.from_backbone(backbone, dtype=dtype).to(device), tokenizer)
    classifier = AutoModelForSequenceClassification.from_pretrained(backbone, num_labels=1, dtype=dtype).to(device)
    classify = pipeline("text-classification", classifier, tokenizer=tokenizer, device=device)
    encoder = SentenceTransformer(backbone, device=str(device), model_kwargs={"dtype": dtype})
    encoder.max_seq_length = WINDOW

    methods: dict[str, Callable[[list[str]], object]] = {
        "card": partial(scorer.score, None),
        f"pipeline, batches of {USUAL_BATCH}": partial(classify, batch_size=USUAL_BATCH, **CUTTING),
        f"sentence-transformers, batches of {USUAL_BATCH}": partial(encoder.encode, batch_size=USUAL_BATCH),
        **{
            f"sorted loop, batches of {size}": partial(sorted_loop, classifier, tokenizer, batch_size=size)
            for size in LOOP_BATCHES
        },
    }
    for method in methods.values():
        method(texts[:2])
    times = {name: seconds(method, texts) for name, method in methods.items()}

    matrix = torch.randn(MATRIX_SIZE, MATRIX_SIZE, device=device).to(classifier.dtype)
    peak = 2 * MATRIX_SIZE**3 / min(seconds(torch.matmul, matrix, matrix) for _ in range(3))
    rows: Rows = {name: {TIME: taken / times["card"]} for name, taken in times.items()}
    rate = useful_flops(scorer, texts) / times["card"]
    rows["card"] |= {SHARE: rate / peak, "texts per second": len(texts) / times["card"], "GFLOP/s": rate / 1e9}
    return rows


def useful_flops(scorer: CardScorer, texts: list[str]) -> float:
    """Of a BERT's linear layers and attention on the distinct texts' own tokens, without any padding."""
    config, capacity = scorer.model.config.text_config, scorer.model.config.window_capacity
    weights = 4 * config.hidden_size**2 + 2 * config.hidden_size * config.intermediate_size
    lengths = map(len, scorer.tokenizer(list(set(texts)), add_special_tokens=False, verbose=False).input_ids)
    windows = [min(length - start, capacity) + 2 for length in lengths for start in range(0, length, capacity)]
    return float(config.num_hidden_layers * sum(2 * weights * n + 4 * config.hidden_size * n**2 for n in windows))
