"""`CardScorer` beside the usual ways to run the same backbone."""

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
TIME = "time beside ours"


def seconds(function: Callable[..., object], *arguments: object) -> float:
    """Of this process on a CPU, which other jobs disturb less than the clock."""
    accelerated = torch.accelerator.is_available()
    clock = time.perf_counter if accelerated else time.process_time
    start = clock()
    function(*arguments)
    if accelerated:
        torch.accelerator.synchronize()
    return clock() - start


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
    return {name: {TIME: taken / times["card"]} for name, taken in times.items()}
