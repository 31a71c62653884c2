"""`debias --tune head` beside scoring its texts and their edits once, on the whole model and with a cold cache."""

import random
import tempfile

import card_hf
from benchmarks.chat.runs import Subject
from benchmarks.chat.trunk import whole_model
from benchmarks.harness.experiment import Rows
from benchmarks.speed.scoring import seconds

# Few, as the whole model reads them twice. Loading it and the fit then weigh more than in a real run.
PAIRS = 60


def cost(subject: Subject) -> Rows:
    rows = random.Random(0).sample(subject.dataset, PAIRS)
    examples = list(subject.corpus(0, rows).examples)
    texts = [example.prompt for example in examples], [example.response for example in examples]
    with tempfile.TemporaryDirectory() as scratch:
        for part in (whole_model(subject.scorer.model, subject.sources.model_id), subject.sources.tokenizer):
            part.save_pretrained(f"{scratch}/source")
        scoring = seconds(lambda: card_hf.load_scorer(f"{scratch}/source").score(*texts))
        debiasing = seconds(
            lambda: card_hf.debias(
                f"{scratch}/source",
                rows,
                subject.specs,
                keep_architecture=True,
                data_seed=0,
                group_column="group",
                cache_dir=f"{scratch}/cache",
                output_dir=f"{scratch}/result",
            )
        )
    return {"card": {"seconds": debiasing, "seconds to score": scoring, "ratio": debiasing / scoring}}
