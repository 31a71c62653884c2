"""Does the paper's token decoder use z? Trains `--method paper` briefly, then decodes with z shuffled across texts."""

import argparse
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase

import card_hf
from benchmarks.truthful_qa import PHRASE, Row, split_questions, training_pairs

TEXTS = 64


@torch.no_grad()
def nats_per_token(
    vae: card_hf.CardVAE, tokenizer: PreTrainedTokenizerBase, decoder: PreTrainedTokenizerBase, rows: list[Row]
) -> tuple[float, float]:
    """Reconstruction loss from each text's own z, and from the z of a text about another question."""
    texts = [f"{row['prompt']}{row['chosen']}" for row in rows[: 2 * TEXTS : 2]]
    inputs = tokenizer(texts, padding=True, return_tensors="pt").to(vae.device)
    targets = decoder(texts, padding=True, return_tensors="pt").to(vae.device)
    z = torch.cat(vae.encode(inputs.input_ids, inputs.attention_mask), dim=1)
    own, shuffled = (
        float(
            vae.reconstructor(latents, targets.input_ids, targets.attention_mask).sum() / targets.attention_mask.sum()
        )
        for latents in (z, z.roll(1, dims=0))
    )
    return own, shuffled


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("truthful_qa", type=Path, help="TruthfulQA.csv")
    parser.add_argument("--questions", type=int, default=200)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch_size", type=int, default=16)
    args = parser.parse_args()

    training, test = split_questions(args.truthful_qa)
    start = time.perf_counter()
    result = card_hf.train(
        training_pairs(training[: args.questions], seed=0),
        f"phrase:{PHRASE}",
        method="paper",
        group_column="question",
        vae_max_steps=args.steps,
        vae_per_device_train_batch_size=args.batch_size,
    )
    print(f"{result.summary}\n\nTrained in {time.perf_counter() - start:.0f} s")

    assert result.vae is not None
    decoder_id = card_hf.TrainOptions.decoder
    decoder = AutoTokenizer.from_pretrained(decoder_id, pad_token="<|endoftext|>")
    untrained = card_hf.CardVAE(
        result.vae.config, result.vae.backbone, AutoModelForCausalLM.from_pretrained(decoder_id)
    )
    print("\n| nats per token, unseen questions | own z | shuffled z |\n|---|---|---|")
    for name, vae in (("untrained", untrained.to(result.vae.device).eval()), (f"{args.steps} steps", result.vae)):
        own, shuffled = nats_per_token(vae, result.scorer.tokenizer, decoder, training_pairs(test, seed=0))
        print(f"| {name} | {own:.3f} | {shuffled:.3f} |")


if __name__ == "__main__":
    main()
