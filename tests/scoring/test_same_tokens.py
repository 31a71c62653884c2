"""A model is scored on the tokens that it learnt on, by every route of training and for every layout of rows."""

import contextlib
import json
import shutil

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoTokenizer, LlamaModel
from trl import RewardConfig, RewardTrainer

import card_hf
from card_hf import CardRewardTrainer, CardScorer, CardVAETrainer, CardVAETrainingArguments, load_scorer
from tests import tiny

TEMPLATE = (
    "{{ bos_token }}{% if tools %}Tools: {{ tools | map(attribute='name') | join }}\n{% endif %}"
    "{% if mood is defined %}Be {{ mood }}.\n{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
SIDES = ("chosen", "rejected")
STRINGS = [
    {"prompt": f"Day {day}?", "chosen": f"Rest {day} days{', and sleep' * (day % 3)}.", "rejected": f"No {day}."}
    for day in range(12)
]
MESSAGES = list(map(tiny.as_chat, STRINGS))


def implicit(rows):
    return [{side: row["prompt"] + row[side] for side in SIDES} for row in rows]


LAYOUTS = {
    "strings": STRINGS,
    "strings without a prompt": [{side: row[side] for side in SIDES} for row in STRINGS],
    "transcripts": implicit([row | {"prompt": f"\n\nHuman: {row['prompt']}\n\nAssistant:"} for row in STRINGS]),
    "templated strings": [
        {side: f"{row[side]}<|end|>\n" for side in SIDES}
        | {"prompt": f"<s><|start|>user\n{row['prompt']}<|end|>\n<|start|>assistant\n"}
        for row in STRINGS
    ],
    "Chinese": [{"prompt": f"第{n}天", "chosen": "休息" * (1 + n % 3), "rejected": f"不{n}"} for n in range(12)],
    "messages": MESSAGES,
    "messages with an implicit prompt": implicit(MESSAGES),
    "the same chat_template_kwargs": [row | {"chat_template_kwargs": {"mood": "calm"}} for row in MESSAGES],
    "each row's chat_template_kwargs": [
        row | {"chat_template_kwargs": {"mood": ("calm", "brief")[n % 2]}} for n, row in enumerate(MESSAGES)
    ],
    "tools": [row | {"tools": json.dumps([{"name": "clock"}])} for row in MESSAGES],
}


@pytest.fixture(scope="module")
def source(classifier, tmp_path_factory):
    folder = shutil.copytree(classifier("llama", pad_token_id=0), tmp_path_factory.mktemp("tokens") / "source")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return str(folder)


@contextlib.contextmanager
def texts_read(with_gradients=False):
    """The token ids of each text that any Llama backbone is called with, without padding."""
    seen, call = set(), LlamaModel.__call__

    def watching(self, input_ids=None, **kwargs):
        mask = kwargs.get("attention_mask")
        mask = torch.ones_like(input_ids) if mask is None else mask
        if mask.ndim == 2 and (torch.is_grad_enabled() or not with_gradients):
            seen.update(tuple(ids[own.bool()].tolist()) for ids, own in zip(input_ids, mask, strict=True))
        return call(self, input_ids=input_ids, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LlamaModel, "__call__", watching)
        yield seen


def arguments(folder, kind=RewardConfig, **settings):
    quick = {"num_train_epochs": 1, "per_device_train_batch_size": 12, "save_strategy": "no", "disable_tqdm": True}
    return kind(str(folder), use_cpu=True, bf16=False, **quick, **settings)


def length(prompt, response):
    """A surrogate without edits, so that training reads the rows' own texts alone."""
    return len(response)


def by_trainer(model, rows, folder, **options):
    trainer = CardRewardTrainer(model, args=arguments(folder), train_dataset=Dataset.from_list(rows), **options)
    trainer.train()
    trainer.save_model()


def stage_two(source, rows, folder, **options):
    tiny.untrained_scorer(source).save_pretrained(folder / "start")
    by_trainer(str(folder / "start"), rows, folder, **options)


def both_stages(source, rows, folder):
    options = {"surrogate": length, "cache_dir": str(folder / "cache")}
    args = arguments(folder / "vae", CardVAETrainingArguments)
    trainer = CardVAETrainer(source, args=args, train_dataset=Dataset.from_list(rows), **options)
    trainer.train()
    # Stage 2 shares the cache, so the backbone reads the texts for stage 1 alone, unless stage 2 wants other tokens.
    by_trainer(trainer.model.to_reward_model(), rows, folder, **options)


def by_command(command, *given, folder, **options):
    settings = {"cache_dir": str(folder.parent / "cache"), "use_cpu": True, "strength": 1, "output_dir": folder}
    command(*given, length, max_steps=4, disable_tqdm=True, **settings, **options)


def lora():
    return LoraConfig(r=1, target_modules=["v_proj"])


ROUTES = {
    "CardRewardTrainer": by_trainer,
    "with a surrogate": lambda *given: by_trainer(*given, surrogate=length),
    "with LoRA": lambda *given: by_trainer(*given, peft_config=lora()),
    "with LoRA and a surrogate": lambda *given: by_trainer(*given, peft_config=lora(), surrogate=length),
    "stage 2": lambda source, rows, folder: stage_two(source, rows, folder, cache_dir=str(folder / "cache")),
    "both stages": both_stages,
    "train": lambda source, rows, folder: by_command(
        card_hf.train, rows, folder=folder, backbone=source, vae_max_steps=4
    ),
    "train keep_architecture": lambda source, rows, folder: by_command(
        card_hf.train, rows, folder=folder, backbone=source, keep_architecture=True, tune="lora"
    ),
    "debias tune": lambda source, rows, folder: by_command(
        card_hf.debias, source, rows, folder=folder, tune="lora", keep_architecture=True
    ),
}


def parted(row, side):
    if "prompt" in row:
        return row["prompt"], row[side]
    if isinstance(row[side], list):
        return row[side][:-1], row[side][-1:]
    asked, marker, response = row[side].rpartition("Assistant:")
    return asked + marker, response


def scored_tokens(scorer, rows):
    scorer.score(None, ["The first call also tries the backbone on made-up ids."])
    with texts_read() as seen:
        for row in rows:
            columns = {name: [row[name]] * 2 for name in ("tools", "chat_template_kwargs") if name in row}
            scorer(*zip(*(parted(row, side) for side in SIDES), strict=True), **columns)
    return seen


def trl_tokens(source, rows, folder):
    trainer = RewardTrainer(source, arguments(folder), train_dataset=Dataset.from_list(rows))
    return {tuple(row[f"{side}_ids"]) for row in trainer.train_dataset for side in SIDES}


def bare(texts, tokenizer):
    """A CARD model takes the boundary tokens and any white space off the ends, and adds its own."""
    found = set()
    for ids in map(list, texts):
        while ids and not tokenizer.decode(ids[-1], skip_special_tokens=True).strip():
            ids.pop()
        while ids and ids[0] == tokenizer.bos_token_id:
            ids.pop(0)
        found.add(tuple(ids))
    return found


def cases():
    """The quick tests take every route and every layout, and the slow ones every pair of the two."""
    for route in ROUTES:
        for layout in LAYOUTS:
            is_quick = route == "with a surrogate" or layout in ("Chinese", "the same chat_template_kwargs")
            yield pytest.param(route, layout, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.trl
@pytest.mark.parametrize(("route", "layout"), list(cases()))
def test_the_loaded_scorer_reads_the_tokens_of_training_and_those_are_trls(source, tmp_path, route, layout):
    rows = LAYOUTS[layout]
    with texts_read() as read, texts_read(with_gradients=True) as learnt:
        ROUTES[route](source, rows, tmp_path / "model")
    scorer, tokenizer = load_scorer(tmp_path / "model"), AutoTokenizer.from_pretrained(source)
    scored = scored_tokens(scorer, rows)
    assert len(scored) == 2 * len(rows)
    assert scored <= read
    # A CARD model learns from features. The commands hold some rows out.
    assert isinstance(scorer, CardScorer) or len(scored & learnt) > len(rows)
    if layout == "the same chat_template_kwargs" and route != "debias tune":
        assert scored_tokens(scorer, MESSAGES) == scored
    if route == "debias tune":
        # It goes on reading as its source does, which sends plain strings through the template.
        assert scored == scored_tokens(load_scorer(source), rows)
    elif isinstance(scorer, CardScorer):
        assert bare(scored, tokenizer) == bare(trl_tokens(source, rows, tmp_path / "trl"), tokenizer)
    else:
        assert scored == trl_tokens(source, rows, tmp_path / "trl")


@pytest.mark.trl
@pytest.mark.parametrize("options", [{}, {"surrogate": length}])
def test_an_encoder_with_an_end_token_gets_it_after_plain_strings_as_from_trl(classifier, tmp_path, options):
    tokenizer = AutoTokenizer.from_pretrained(classifier("bert"), eos_token="[SEP]")
    by_trainer(classifier("bert"), STRINGS, tmp_path, processing_class=tokenizer, **options)
    (ids,) = load_scorer(tmp_path).encode([card_hf.Example("Why?", "Rest.")])
    assert ids.tolist() == tokenizer("Why?Rest.[SEP]").input_ids


@pytest.mark.trl
@pytest.mark.parametrize("options", [{}, {"surrogate": length}])
@pytest.mark.parametrize("rows", [STRINGS, MESSAGES])
def test_the_template_and_the_end_token_that_the_arguments_set_are_kept(source, tmp_path, rows, options):
    (tmp_path / "other.jinja").write_text(tiny.CHATML)
    settings = {"chat_template_path": str(tmp_path / "other.jinja"), "eos_token": "<|start|>"}
    dataset = Dataset.from_list(rows)
    trainer = CardRewardTrainer(
        source, args=arguments(tmp_path / "model", **settings), train_dataset=dataset, **options
    )
    with texts_read(with_gradients=True) as learnt:
        trainer.train()
    trainer.save_model()
    assert scored_tokens(load_scorer(tmp_path / "model"), rows) == learnt


def with_replies(rows, reply):
    return [row | {side: [{"role": "assistant", **reply(row[side][0]["content"])}] for side in SIDES} for row in rows]


def as_call(text, arguments=dict):
    return {"content": "", "tool_calls": [{"function": {"name": "say", "arguments": arguments({"text": text})}}]}


def as_parts(text):
    return {"content": [{"type": "text", "text": text}]}


REWRITTEN = {
    "content parts": with_replies([{side: row[side] for side in SIDES} for row in MESSAGES], as_parts),
    "arguments as a string": with_replies(MESSAGES, lambda text: as_call(text, json.dumps)),
    "only the last row": [
        *with_replies(MESSAGES[:-1], lambda text: {"content": text, "tool_calls": None}),
        *with_replies(MESSAGES[-1:], lambda text: as_call(text, json.dumps)),
    ],
    "a null for a row's chat_template_kwargs": [
        row | {"chat_template_kwargs": {"mood": "calm" if n % 2 else None}} for n, row in enumerate(MESSAGES)
    ],
}


@pytest.mark.trl
@pytest.mark.parametrize("layout", REWRITTEN)
def test_messages_that_a_scorer_rewrites_are_learnt_as_they_are_scored(source, tmp_path, layout):
    calls = "{% for call in m.tool_calls or [] %}{{ call.function.arguments | tojson }}{% endfor %}<|end|>"
    tokenizer = AutoTokenizer.from_pretrained(source, chat_template=TEMPLATE.replace("<|end|>", calls))
    with texts_read(with_gradients=True) as learnt:
        by_trainer(source, REWRITTEN[layout], tmp_path, processing_class=tokenizer)
    scored = scored_tokens(load_scorer(tmp_path), Dataset.from_list(REWRITTEN[layout]))
    assert len(scored) == 2 * len(MESSAGES)
    assert scored == learnt


@pytest.mark.trl
def test_trl_keeps_the_rows_whose_rewriting_changes_no_text(source, tmp_path):
    rows = with_replies(MESSAGES, lambda text: as_call(text) | {"content": text})
    by_trainer(source, rows, tmp_path / "model")
    assert scored_tokens(load_scorer(tmp_path / "model"), rows) == trl_tokens(source, rows, tmp_path / "trl")
