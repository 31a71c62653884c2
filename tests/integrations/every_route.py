"""Makes and pushes a model in every way there is, from inputs that all hold a secret. Its Hub is the loopback one."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification
from trl import RewardConfig

import card_hf
from card_hf import CardRewardTrainer, CardVAETrainer, CardVAETrainingArguments, InputError
from tests import tiny
from tests.annotators.test_training import ratings

SECRET = "hunter2"
VAULT = Path(f"{SECRET}-folder").absolute()


def written(name, rows):
    path = VAULT / f"{SECRET}-{name}.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def with_secrets_beside(model, name):
    folder = shutil.copytree(model, VAULT / name)
    for file in ("train.jsonl", "keys.txt", ".env", "train.py", "README.md", "runs/log.txt", "training_args.bin"):
        (folder / file).parent.mkdir(exist_ok=True)
        (folder / file).write_text(f"{SECRET}-beside")
    for file, key in (("config.json", "_name_or_path"), ("tokenizer_config.json", "name_or_path")):
        (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | {key: str(folder)}))
    return str(folder)


def pushing(route):
    return {"output_dir": str(VAULT / "out" / route), "push_to_hub": True, "hub_model_id": f"org/{route}"}


def run_commands(backbone, source, decoder, pairs, rows):
    common = tiny.QUICK | {"use_cpu": True, "cache_dir": str(VAULT / "cache"), "vae_max_steps": 2, "max_steps": 2}
    sized = ("vae_max_steps", "bias_free_size", "spurious_size")
    stock = {name: value for name, value in common.items() if name not in sized}
    (groups := VAULT / f"{SECRET}-groups.yaml").write_text(Path("groups.yaml").read_text())
    edits = [{"prompt": row["prompt"], "response": row["chosen"], "rewrite": row["chosen"] + " So."} for row in rows]
    edits = [edit | {"team": row["team"]} for edit, row in zip(edits, rows, strict=True)]
    for route, surrogate, more in [
        ("train", ["length", "column:team", f"groups:{groups}"], common | {"rewrites": written("rewrites", edits)}),
        ("vanilla", "length", common | {"method": "vanilla", "eval_dataset": written("held-out", rows[:12])}),
        ("paper", "length", common | {"method": "paper", "decoder": decoder}),
        ("edits", "padding", common),
        ("tuned", "length", common | {"tune": "lora", "report_to": "tensorboard"}),
        ("classifier", "sycophancy", stock | {"tune": "lora", "keep_architecture": True}),
    ]:
        card_hf.train(pairs, surrogate, backbone=backbone, **more, **pushing(route))

    rated = [row | {"who": f"{SECRET}-{row['who']}@example.org"} for row in ratings()]
    more = stock | {"annotator_column": "who", "group_column": "id", "vae_max_steps": 100}
    card_hf.train(written("ratings", rated), backbone=backbone, **more, **pushing("annotators"))

    model = AutoModelForSequenceClassification.from_pretrained(source)
    get_peft_model(model, LoraConfig(task_type="SEQ_CLS")).save_pretrained(VAULT / "adapter")
    in_place = stock | {"keep_architecture": True}
    for route, given, more in [
        ("converted", source, stock),
        ("again", VAULT / "out/annotators", stock),
        ("kept", source, in_place),
        ("kept-tuned", source, in_place | {"tune": "lora"}),
        ("kept-adapter", VAULT / "adapter", in_place),
        ("kept-loaded", card_hf.load_scorer(source), in_place),
        ("kept-hub", "org/source", in_place),
    ]:
        result = card_hf.debias(given, pairs, ["sycophancy", "column:team"], **more, **pushing(route))
    print(*result.summary.notes)
    result.scorer.push_to_hub("org/scorer")
    return result.scorer


def run_trainers(backbone, pairs):
    common = {"max_steps": 2, "save_steps": 1, "use_cpu": True, "bf16": False, "disable_tqdm": True}

    def finish(trainer):
        trainer.train()
        trainer.save_model()
        return trainer

    first = finish(
        CardVAETrainer(backbone, CardVAETrainingArguments(**common, **pushing("stage1")), pairs, surrogate="length")
    )
    card_model, tokenizer = first.model.to_reward_model(), first.processing_class
    for route, model, more in [
        ("stage2", card_model, {"surrogate": "length", "processing_class": tokenizer}),
        ("trainer", backbone, {"surrogate": ["sycophancy", "column:team"]}),
        ("trainer-plain", backbone, {}),
        # An adapter must name its base, so this one's is on the Hub.
        ("trainer-lora", "org/source", {"surrogate": "length", "peft_config": LoraConfig(task_type="SEQ_CLS")}),
    ]:
        trainer = finish(
            CardRewardTrainer(model, RewardConfig(**common, **pushing(route)), train_dataset=pairs, **more)
        )
    card_model.push_to_hub("org/model")

    with pytest.raises(InputError, match="org/public is public"):
        CardRewardTrainer(
            backbone, RewardConfig(hub_private_repo=True, **common, **pushing("public")), train_dataset=pairs
        )
    trainer.hub_model_id = "org/public"
    with pytest.raises(InputError, match="org/public is public"):
        trainer.push_to_hub(private=True)
    with pytest.raises(ValueError, match="public"):
        card_model.push_to_hub("org/public", private=True)


def main(backbone, source, decoder):
    VAULT.mkdir()
    backbone, source, decoder = map(with_secrets_beside, (backbone, source, decoder), ("base", "source", "decoder"))
    rows = [
        {side: f"{row[side]} {SECRET}-text" for side in ("chosen", "rejected")}
        | {"prompt": f"{SECRET}-prompt {number} {row['prompt']}", "team": f"{SECRET}-team-{number % 2}"}
        for number, row in enumerate(tiny.pairs(40))
    ]
    pairs = written("pairs", rows)
    scorer = run_commands(backbone, source, decoder, pairs, rows)
    run_trainers(backbone, pairs)

    with pytest.raises(InputError, match="org/public is public"):
        scorer.push_to_hub("org/public", private=True)
    # The data does not exist, so the refusal comes before any of it is read.
    with pytest.raises(InputError, match="org/public is public"):
        card_hf.train("absent.jsonl", "length", hub_private_repo=True, **pushing("public"))
    with pytest.raises(InputError, match="org/public is public"):
        card_hf.debias(source, "absent.jsonl", "length", hub_private_repo=True, **pushing("public"))


if __name__ == "__main__":
    main(*sys.argv[1:])
