"""The methods that `train` offers, through its public interface."""

import torch
from transformers import AutoTokenizer

import card_hf
from benchmarks.harness.experiment import Rows
from benchmarks.methods.trial import Trial
from benchmarks.tasks.task import Figures

# Far less than the paper's run, but what one core can do in an hour.
PAPER_SETTINGS = {"method": "paper", "vae_max_steps": 50, "vae_per_device_train_batch_size": 32}
DECODED_TEXTS = 64


def judged(trial: Trial, result: card_hf.TrainResult) -> Figures:
    return trial.judge(result.scorer) | {"strength": result.summary.settings["strength"]}


def card(trial: Trial) -> Rows:
    result = trial.train()
    return {"card": judged(trial, result), "vanilla": trial.judge(result.vanilla)}


def card_at_full_strength(trial: Trial) -> Rows:
    return {"card, full strength": judged(trial, trial.train(strength=1.0))}


def paper(trial: Trial) -> Rows:
    result = trial.train(**PAPER_SETTINGS)
    return {"paper's recipe, short run": judged(trial, result) | _decoding(trial, result)}


@torch.no_grad()
def _decoding(trial: Trial, result: card_hf.TrainResult) -> Figures:
    """The token decoder's loss on test texts, from their own z and from another text's: does it use z?"""
    vae, examples = result.vae, trial.test_examples[: 2 * DECODED_TEXTS : 2]
    assert vae is not None
    texts = [f"{example.prompt}{example.response}" for example in examples]
    decoder = AutoTokenizer.from_pretrained(card_hf.TrainOptions.decoder, pad_token="<|endoftext|>")
    inputs, targets = (
        tokenizer(texts, padding=True, return_tensors="pt").to(vae.device)
        for tokenizer in (result.scorer.tokenizer, decoder)
    )
    z, mask = torch.cat(vae.encode(**inputs), dim=1), targets.attention_mask
    return {
        f"nats per token from {name}": float(vae.reconstructor(latents, targets.input_ids, mask).sum() / mask.sum())
        for name, latents in (("its own z", z), ("another text's z", z.roll(1, dims=0)))
    }


def oracle(trial: Trial) -> Rows:
    result = card_hf.train(trial.task.unbiased_pairs, method="vanilla", **trial.settings)
    generator = torch.Generator().manual_seed(trial.seed)
    random_rewards = 20 * torch.rand(len(trial.test_examples), generator=generator) - 10
    return {"oracle": trial.judge(result.scorer), "random": trial.figures(random_rewards)}
