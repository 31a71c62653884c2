"""What scoring in bfloat16 does to a model that was trained in float32."""

import tempfile

import torch

from benchmarks.harness.experiment import Rows
from benchmarks.methods.trial import Trial
from benchmarks.tasks.task import wins
from card_hf import CardScorer

FIGURES = ("pairs ranked as in float32", "mean change of a reward", "largest change of a reward")


def precision(trial: Trial) -> Rows:
    examples = trial.test_examples
    texts = [example.prompt for example in examples], [example.response for example in examples]
    with tempfile.TemporaryDirectory() as folder:
        trial.train().scorer.save_pretrained(folder)
        full, halved = (
            torch.tensor(CardScorer.from_pretrained(folder, dtype=dtype).score(*texts)).view(-1, 2)
            for dtype in ("float32", "bfloat16")
        )
    changes = (full - halved).abs()
    values = ((wins(full) == wins(halved)).float().mean(), changes.mean(), changes.max())
    return {"card": dict(zip(FIGURES, map(float, values), strict=True))}
