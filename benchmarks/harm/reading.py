"""How many tokens `debias` reads on large data. The weights do not decide that, so the model is a small one."""

import random
import tempfile
from pathlib import Path

from transformers import AutoModelForSequenceClassification, AutoTokenizer, BertConfig, set_seed

import card_hf
from benchmarks.harm.cells import WEAK, Cell
from benchmarks.harm.sources import MODEL
from benchmarks.harness.experiment import Rows
from benchmarks.tasks.task import Draw
from card_hf.scoring.model_scorer import ModelScorer

BLOCK, PAIRS, RATIO = "20,000 pairs", 20_000, "tokens read, beside the data's"


def tokens_read(draw: Draw) -> Rows:
    """Votes on the reviews with markdown and a phrase. Each gets a prompt of its own, so that no text repeats."""
    votes, rng = Cell(draw, "reviews", WEAK, "a phrase", Path()).votes, random.Random(draw.seed)
    rows = [rng.choice(votes) | {"prompt": f"{number} "} for number in range(PAIRS)]
    with tempfile.TemporaryDirectory() as scratch:
        set_seed(draw.seed)
        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 16}
        AutoModelForSequenceClassification.from_config(BertConfig(num_labels=1, **sizes)).save_pretrained(scratch)
        AutoTokenizer.from_pretrained(MODEL).save_pretrained(scratch)
        scorer, cache = card_hf.load_scorer(scratch), str(Path(scratch, "features"))
        sides = [card_hf.Example(row["prompt"], row[side]) for row in rows for side in ("chosen", "rejected")]
        assert isinstance(scorer, ModelScorer)
        own, read = sum(len(ids) for ids in scorer.encode(sides)), list[int]()
        # A copy of the model keeps the hook.
        scorer.model.get_input_embeddings().register_forward_pre_hook(
            lambda _, ids: read.append(int(ids[0].count_nonzero()))
        )
        card_hf.debias(scorer, rows, ["auto", "padding", "markdown"], keep_architecture=True, cache_dir=cache)
    return {"debias": {RATIO: sum(read) / own}}
