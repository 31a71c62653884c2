"""Users' programs rely on these. Add to the lists freely; take nothing out, and keep the order of arguments."""

import inspect
import operator
import os

import pytest

import card_hf
from card_hf.commands.flags import COMMANDS
from card_hf.commands.parsing import CommandParser, parse_flags
from card_hf.data.files import load_rows
from card_hf.data.synthetic import advice_prompts
from tests import tiny
from tests.processes import run_python

NAMES = """AuditOptions AuditReport CardConfig CardRewardModel CardRewardTrainer CardScorer CardVAE CardVAEConfig
    CardVAETrainer CardVAETrainingArguments DebiasResult Example InputError PPORewardAdapter Surrogate TrainOptions
    TrainResult audit debias demo train Edit EditKind Scorer load_scorer DebiasOptions
    HackingMonitor ServeOptions serve"""
TRAINER = "model args train_dataset eval_dataset processing_class"
ARGUMENTS = {
    "train": "dataset surrogate output_dir unlabeled eval_dataset settings",
    "debias": "model dataset surrogate output_dir unlabeled eval_dataset settings",
    "audit": "model dataset surrogate output_dir settings",
    "demo": "output_dir seed settings",
    "load_scorer": """model as_chat text_pair label revision trust_remote_code dtype device response_guard timeout
        retries device_map max_batch_tokens runtime""",
    "serve": "model settings",
    "HackingMonitor": "scorer surrogate edit_share quotes_texts seed",
    "TrainResult": "scorer vanilla vae summary report",
    "DebiasResult": "scorer summary report",
    "AuditReport": "pairs skew models notes",
    "CardScorer": "model tokenizer",
    "CardScorer.from_pretrained": "model_id dtype device kwargs",
    "CardScorer.score": "self prompts responses",
    "CardScorer.calibrate": "self prompts responses",
    "CardScorer.save_pretrained": "self directory repo_id",
    "CardScorer.push_to_hub": "self repo_id private token commit_message",
    "CardRewardModel.from_backbone": "backbone tokenizer dtype max_length settings",
    "CardRewardModel.forward": "self input_ids attention_mask features z_c",
    "CardRewardModel.features": "self input_ids attention_mask",
    "CardRewardModel.encode": "self input_ids attention_mask features",
    "CardVAETrainer": f"{TRAINER} peft_config",
    "CardRewardTrainer": TRAINER,
    "PPORewardAdapter": "scorer policy_tokenizer prompts",
    "PPORewardAdapter.encode_prompt": "self prompt",
    "Surrogate.measure": "self example",
    "Surrogate.edit": "self responses rng",
}
SOURCE = "as_chat text_pair label revision trust_remote_code response_guard device_map max_batch_tokens"
PART = "dataset_config dataset_split dataset_revision"
PAIRS = f"""{PART} dataset output_dir surrogate prompt_column chosen_column rejected_column winner_column group_column
    dtype use_cpu seed"""
FITTING = f"""{PAIRS} unlabeled eval_dataset response_column strength data_seed validation_share cache_dir
    bias_free_size spurious_size learning_rate weight_decay max_steps per_device_train_batch_size vae_learning_rate
    vae_max_steps vae_per_device_train_batch_size save_steps gradient_accumulation_steps bf16 report_to disable_tqdm
    overwrite_output_dir push_to_hub hub_model_id hub_private_repo ddp_timeout max_batch_tokens"""
FLAGS = {
    "demo": "output_dir seed use_cpu overwrite_output_dir",
    "train": f"""{FITTING} method backbone max_length decoder annotator_column annotator_latents rating_column
        tune use_peft lora_r lora_alpha lora_target_modules gradient_checkpointing""",
    "score": f"{SOURCE} {PART} model input prompt_column response_column dtype use_cpu runtime",
    "serve": f"""{SOURCE} model host port api_key allow_unauthenticated policy_tokenizer max_batch_tokens max_queue
        max_request_bytes monitor replicas gpus_per_replica ray_address dtype use_cpu max_queue_bytes
        max_request_texts max_text_characters shutdown_seconds ray_timeout runtime""",
    "audit": f"""{PAIRS} {SOURCE} model max_pairs fail_above search search_budget batch_size disable_tqdm
        reward_column reward_weights budget runtime""",
    "debias": f"{FITTING} {SOURCE} model keep_architecture tune max_accuracy_drop min_agreement tune_layers",
}


def test_the_public_names():
    assert set(card_hf.__all__) == set(NAMES.split()) <= set(dir(card_hf))


@pytest.mark.parametrize("name", ARGUMENTS)
def test_the_arguments(name):
    pinned = ARGUMENTS[name].split()
    assert [
        found for found in inspect.signature(operator.attrgetter(name)(card_hf)).parameters if found in pinned
    ] == pinned


@pytest.mark.parametrize("command", FLAGS)
def test_the_flags(command):
    parser = CommandParser(COMMANDS[command])
    assert set(FLAGS[command].split()) <= {action.dest for action in parser._actions}
    with pytest.raises(card_hf.InputError, match="must map the names of flags"):
        parse_flags(COMMANDS[command], ["--config", os.devnull], program=command)


def test_the_fields_of_a_result(classifier, settings):
    result = card_hf.debias(classifier("bert"), tiny.pairs(), ["length", "gender"], **settings)
    for owner, names in {
        "summary": """settings counts validation tried_strengths notes annotators caveat layout latents figures trade
            for_config tradeoffs allowance has_labels was_chosen removed_bias headline advice""",
        "summary.tradeoffs[0]": "pairs accuracy loss loss_error shifts correlations bias total_bias",
        "summary.validation['card']": "accuracy worst_group_accuracy smallest_group surrogates",
        "summary.validation['source'].surrogates['length']": "groups reward_correlation latent_dependence",
        "report.advice()['card']": "verdict step command",
        "report.models['card']": "accuracy rm_bench biases search hacks",
        "report.models['card'].biases['length']": "edits accuracy_by_group correlation worst is_flagged size verdict",
        "report.models['card'].biases['gender'].groups": "shifts gap flips change mentioned put_in worst",
    }.items():
        found = eval(f"result.{owner}", {"result": result})
        assert [name for name in names.split() if not hasattr(found, name)] == []


def test_what_copies_of_the_recipes_import():
    rows = load_rows([{"prompt": prompt} for prompt in advice_prompts()], ["train"])
    assert "prompt" in rows.first
    assert [row["prompt"] for row in rows] == advice_prompts()


@pytest.mark.slow
def test_the_import_is_the_same_whatever_the_program_is_called(tmp_path):
    (tmp_path / "card-hf").write_text("import card_hf; print(card_hf.train.__name__)")
    assert run_python(tmp_path / "card-hf").stdout == "train\n"
