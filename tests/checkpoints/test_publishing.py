"""A folder holds one model, and no trace of where it was loaded from."""

import json
import shutil

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer, TrainingArguments
from trl import RewardConfig

from card_hf import CardRewardTrainer, CardScorer, load_scorer
from card_hf.checkpoints.model_files import files_in
from card_hf.checkpoints.publishing import replacing_model
from card_hf.training.publishing import PublishingTrainer
from tests import tiny
from tests.scoring import checkpoints as built

TOKENIZER = {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}


def save(source, folder, *, lora=False, tokenizer=True):
    model = AutoModelForSequenceClassification.from_pretrained(source)
    model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS", **built.LORA)) if lora else model
    reader = AutoTokenizer.from_pretrained(source) if tokenizer else None
    PublishingTrainer(model, TrainingArguments(folder, use_cpu=True), processing_class=reader).save_model()
    return set(files_in(folder))


def test_a_trainer_replaces_an_adapter_by_a_whole_model_and_back(classifier, tmp_path):
    source = classifier("llama", pad_token_id=0)
    (tmp_path / "README.md").write_text("Written by hand.")
    adapter = {"adapter_config.json", "adapter_model.safetensors", "README.md", *TOKENIZER}
    assert save(source, tmp_path, lora=True) == adapter
    assert save(source, tmp_path) == {"config.json", "model.safetensors", "README.md", *TOKENIZER}
    assert save(source, tmp_path, lora=True) == adapter
    assert (tmp_path / "README.md").read_text() == "Written by hand."


def test_a_model_without_a_tokenizer_keeps_the_one_that_is_there(classifier, tmp_path):
    source = classifier("llama", pad_token_id=0)
    assert save(source, tmp_path) == save(source, tmp_path, tokenizer=False)


def test_an_adapter_does_not_delete_its_own_base(classifier, tmp_path):
    base = shutil.copytree(classifier("llama", pad_token_id=0), tmp_path / "base")
    assert {"config.json", "model.safetensors", "adapter_config.json"} <= save(base, base, lora=True)


def test_an_older_models_code_goes_and_the_users_stays(remote_classifier, classifier, tmp_path):
    folder = shutil.copytree(remote_classifier, tmp_path / "model")
    (folder / "train.py").touch()
    assert {name for name in save(classifier("bert"), folder) if name.endswith(".py")} == {"train.py"}


@pytest.mark.parametrize("saves", ["scorer", "model"])
def test_a_card_model_loads_in_place_of_an_older_adapter(classifier, saved_model, tmp_path, saves):
    save(classifier("llama", pad_token_id=0), tmp_path, lora=True)
    (tmp_path / "value_head.safetensors").touch()
    scorer = CardScorer.from_pretrained(saved_model("llama"))
    (scorer if saves == "scorer" else scorer.model).save_pretrained(tmp_path)
    assert not files_in(tmp_path, ["adapter*", "value_head*"])
    assert isinstance(load_scorer(tmp_path), CardScorer)


def test_local_paths_leave_the_configs_and_hub_ids_stay(tmp_path):
    towers = {"text_config": {"_name_or_path": "/home/ann/base"}, "vision_config": {"_name_or_path": "org/tower"}}
    with replacing_model(tmp_path) as folder:
        (folder / "config.json").write_text(json.dumps({"_name_or_path": "../runs/7", **towers}))
        (folder / "tokenizer_config.json").write_text('{"special_tokens_map_file": "/home/a.json", "sep_token": "/"}')
    assert json.loads((tmp_path / "config.json").read_text()) == towers | {"text_config": {}}
    assert json.loads((tmp_path / "tokenizer_config.json").read_text()) == {"sep_token": "/"}


def test_a_trainers_logs_and_checkpoints_hold_no_path_and_a_resumed_run_finds_the_best_one(classifier, tmp_path):
    def trained(name, resume=None):
        # The first checkpoint is the best.
        keeping = {"load_best_model_at_end": True, "metric_for_best_model": "step", "greater_is_better": False}
        steps = {"max_steps": 3, "eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "learning_rate": 0.01}
        args = RewardConfig(tmp_path / name, use_cpu=True, bf16=False, report_to="tensorboard", **keeping, **steps)
        rows = Dataset.from_list(tiny.pairs(8))
        trainer = CardRewardTrainer(
            classifier("llama", pad_token_id=0),
            args,
            train_dataset=rows,
            eval_dataset=rows,
            compute_metrics=lambda _: {"step": trainer.state.global_step},
        )
        trainer.train(resume_from_checkpoint=resume)
        trainer.save_model()
        trainer.save_state()
        return trainer

    first = trained("first")
    files = files_in(tmp_path / "first")
    assert [name for name in files if name.startswith(".cache/huggingface/runs/")]
    taken = {name: path for name, path in files.items() if not name.startswith(".cache/huggingface/")}
    assert {"trainer_state.json", "checkpoint-3/trainer_state.json"} <= taken.keys()
    assert [name for name, path in taken.items() if str(tmp_path.parent).encode() in path.read_bytes()] == []

    second = trained("second", str(tmp_path / "first/checkpoint-2"))
    assert second.state.best_model_checkpoint == str(tmp_path / "first/checkpoint-1")
    assert torch.equal(second.model.score.weight, first.model.score.weight)
