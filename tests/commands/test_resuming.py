"""An interrupted run goes on only with the inputs that it had."""

from dataclasses import dataclass

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import card_hf
from card_hf.training.resuming import identity_of
from tests import tiny

STEPS, FATAL_STEP = 4, 3
ROWS = [row | {"chosen_s": i % 3, "rejected_s": i % 2} for i, row in enumerate(tiny.pairs(10))]
TUNING = {"keep_architecture": True, "tune": "lora", "strength": 1, "max_steps": STEPS, "save_steps": 2}
TUNING |= {"learning_rate": 0.01, "use_cpu": True, "disable_tqdm": True}


class Killed(Exception):
    pass


def run(job, fatal_step=None, **settings):
    """The result, and the number of steps that it took."""
    steps = []

    def count(*_):
        steps.append(1)
        if len(steps) == fatal_step:
            raise Killed

    with register_optimizer_step_post_hook(count):
        return job(**TUNING | {"dataset": ROWS, "surrogate": "column:s"} | settings), len(steps)


def interrupted(job, **settings):
    with pytest.raises(Killed):
        run(job, FATAL_STEP, **settings)


def scores(result):
    return result.scorer.score(None, tiny.TEXTS[:4])


@pytest.mark.parametrize("tune", ["lora", "full"])
def test_another_source_does_not_get_the_first_ones_weights(classifier, settings, tmp_path, tune):
    first, second = classifier("llama", pad_token_id=0), tmp_path / "second"
    model = AutoModelForSequenceClassification.from_pretrained(first)
    # The labels and the unit stay as they were, so only the weights tell the two apart.
    torch.nn.init.normal_(model.model.embed_tokens.weight[-1])
    for part in (model, AutoTokenizer.from_pretrained(first)):
        part.save_pretrained(second)
    given = {"tune": tune, "output_dir": tmp_path / "out", "cache_dir": settings["cache_dir"]}
    interrupted(card_hf.debias, model=first, **given)
    result, steps = run(card_hf.debias, model=second, **given)
    assert steps == STEPS
    assert "Discarded an interrupted run's tuning" in str(result.summary)


@pytest.mark.parametrize(
    "change",
    [
        {"strength": 0.5},
        {"lora_alpha": 4},
        {"dataset": [row | {"chosen_s": 2 - row["chosen_s"]} for row in ROWS]},
        {"surrogate": ["column:s", "padding"]},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_changed_input_starts_training_again(backbone, tmp_path, change):
    given = {"backbone": backbone("llama"), "output_dir": tmp_path}
    interrupted(card_hf.train, **given)
    result, steps = run(card_hf.train, **given | change)
    assert steps == STEPS
    assert "Discarded an interrupted run's classifier" in str(result.summary)


def test_the_same_inputs_resume_to_the_same_model_and_the_screen_says_so(backbone, jsonl, tmp_path):
    given = {"backbone": backbone("llama"), "surrogate": ["column:s", "sycophancy"]}
    interrupted(card_hf.train, output_dir=tmp_path / "out", **given)
    # Neither where the rows are nor how often it saves can change the result.
    resumed, steps = run(card_hf.train, output_dir=tmp_path / "out", **given, dataset=jsonl(ROWS), save_steps=3)
    assert steps == STEPS - 2
    assert "Resumed classifier from step 2" in str(resumed.summary)
    assert scores(resumed) == scores(run(card_hf.train, **given)[0])


def test_a_setting_that_is_added_later_is_part_of_the_identity():
    @dataclass(kw_only=True)
    class Later(card_hf.TrainOptions):
        novelty: float = 0.0

    assert identity_of(Later()) == identity_of(Later(disable_tqdm=True)) != identity_of(Later(novelty=1))
