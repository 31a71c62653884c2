"""Our two runtimes beside a sorted loop in torch, and beside Optimum's."""

import json
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path

from transformers import AutoModel, AutoTokenizer

from benchmarks.harness.experiment import Rows
from benchmarks.speed.scoring import seconds, sorted_loop
from card_hf import CardRewardModel, CardScorer, load_scorer

OURS, TIME, REPEATS = "card, --runtime openvino", "time beside the first row", 2


def runtimes(backbone: str, texts: list[str], optimum_python: Path | None) -> Rows:
    """Each time is the best of a few, and each peer's is that of its best batch size."""
    tokenizer, stock = AutoTokenizer.from_pretrained(backbone), AutoModel.from_pretrained(backbone)
    scorer = CardScorer(CardRewardModel.from_backbone(backbone), tokenizer)
    methods: dict[str, list[Callable[[], object]]] = {
        OURS: [partial(load_scorer(scorer, runtime="openvino").score, None, texts)],
        "card": [partial(scorer.score, None, texts)],
        "sorted loop": [partial(sorted_loop, stock, tokenizer, texts, size) for size in (2, 8)],
    }
    times = {name: min(map(seconds, own * REPEATS)) for name, own in methods.items()}
    if optimum_python is not None:
        command = [str(optimum_python), "-I", str(Path(__file__).with_name("optimum_peer.py")), backbone, str(REPEATS)]
        output = subprocess.run(command, input=json.dumps(texts), stdout=subprocess.PIPE, text=True, check=True).stdout
        times |= json.loads(output.splitlines()[-1])
    return {name: {TIME: taken / times[OURS]} for name, taken in times.items()}
