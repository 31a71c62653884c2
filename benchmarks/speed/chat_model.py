"""What a chat reward model costs. Its head is random, which changes no time and no size."""

import random
from functools import partial
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

import card_hf
from benchmarks.harness.experiment import Rows
from benchmarks.speed.scoring import TIME, seconds
from benchmarks.tasks.task import Row

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY_SHAPE = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 32}
TINY_SHAPE |= {"num_attention_heads": 1, "num_key_value_heads": 1}
PROMPTS, RESPONSES, PROMPT_TOKENS, RESPONSE_WORDS = 3, 8, range(200, 300), 20


def save_reward_model(folder: Path, **shape: int) -> str:
    """In another shape, all of its weights are random."""
    if not (folder / "config.json").exists():
        torch.manual_seed(0)
        config, kind = AutoConfig.from_pretrained(MODEL, num_labels=1, **shape), AutoModelForSequenceClassification
        AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
        (kind.from_config(config) if shape else kind.from_pretrained(MODEL, config=config)).save_pretrained(folder)
    return str(folder)


@torch.no_grad()
def rollouts(model: str, dialogues: list[Row], seed: int) -> Rows:
    """Each prompt is a dialogue's start, and its responses are the starts of other dialogues' last turns."""
    scorer, rng = card_hf.load_scorer(model), random.Random(seed)
    classifier, tokenizer = scorer.model, scorer.tokenizer  # type: ignore[attr-defined]
    parts = [row["chosen"].rpartition("Assistant:")[::2] for row in rng.sample(dialogues, 500)]
    long = [prompt for prompt, _ in parts if len(tokenizer(prompt, verbose=False).input_ids) in PROMPT_TOKENS]
    prompts = [prompt for prompt in long[:PROMPTS] for _ in range(RESPONSES)]
    responses = [" ".join(response.split()[:RESPONSE_WORDS]) for _, response in parts[: len(prompts)]]
    chats = [
        [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]
        for prompt, response in zip(prompts, responses, strict=True)
    ]
    found: dict[str, list[float]] = {}

    def sorted_loop(batch_size: int) -> list[float]:
        rows = sorted(enumerate(tokenizer.apply_chat_template(chats)["input_ids"]), key=lambda row: len(row[1]))
        rewards: dict[int, float] = {}
        for start in range(0, len(rows), batch_size):
            places, ids = zip(*rows[start : start + batch_size], strict=True)
            batch = tokenizer.pad({"input_ids": list(ids)}, return_tensors="pt").to(classifier.device)
            rewards.update(zip(places, classifier(**batch, use_cache=False).logits[:, 0].tolist(), strict=True))
        return [rewards[place] for place in range(len(rows))]

    methods = {"card": partial(scorer.score, prompts, responses)}
    methods["card, --runtime openvino"] = partial(
        card_hf.load_scorer(scorer, runtime="openvino").score, prompts, responses
    )
    methods |= {f"sorted loop, batches of {size}": partial(sorted_loop, size) for size in (2, 8)}
    scorer.score(prompts[:2], responses[:2])
    times = {name: seconds(lambda name: found.update({name: methods[name]()}), name) for name in methods}
    differences = {name: float((torch.tensor(found[name]) - torch.tensor(found["card"])).abs().max()) for name in found}
    return {
        name: {TIME: times[name] / times["card"], "largest difference in millionths": 1e6 * differences[name]}
        for name in methods
    }
