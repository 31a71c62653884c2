"""What else could make scoring faster: another token budget, `torch.compile`, and Optimum's runtimes."""

import json
import subprocess
from pathlib import Path
from unittest.mock import patch

from transformers import AutoTokenizer

from benchmarks.harness.experiment import Rows
from benchmarks.speed.scoring import TIME, seconds
from card_hf import CardRewardModel, CardScorer
from card_hf.model import windows

BUDGETS = (256, 1024, 2048)


def runtimes(backbone: str, texts: list[str], optimum_python: Path | None) -> Rows:
    scorer = CardScorer(CardRewardModel.from_backbone(backbone), AutoTokenizer.from_pretrained(backbone))

    def timed() -> float:
        return min(seconds(scorer.score, None, texts) for _ in range(2))

    times = {"card": timed()}
    for budget in BUDGETS:
        with patch.object(windows, "CPU_TOKENS_PER_BATCH", budget):
            times[f"{budget} tokens in a batch"] = timed()
    if optimum_python is not None:
        command = [str(optimum_python), "-I", str(Path(__file__).with_name("optimum_peer.py")), backbone]
        output = subprocess.run(command, input=json.dumps(texts), stdout=subprocess.PIPE, text=True, check=True).stdout
        times |= json.loads(output.splitlines()[-1])
    scorer.model.require_backbone().compile(dynamic=True)
    times["torch.compile, first pass"] = seconds(scorer.score, None, texts)
    times["torch.compile, later"] = timed()
    return {name: {TIME: taken / times["card"]} for name, taken in times.items()}
