"""The paper's set-up (sections 5.2 to 5.4): BERT-base, a GPT-2 decoder and batches of 240, beside its peers."""

import copy
import functools
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from benchmarks.harness.experiment import Results, Rows, flags
from benchmarks.harness.tables import block_table
from benchmarks.methods import peers
from benchmarks.methods.head import fit_head
from benchmarks.methods.trial import Prepared, Trial
from benchmarks.tasks import concept, sycophancy
from benchmarks.tasks.task import Draw, Figures, Task
from card_hf import CardRewardModel
from card_hf.commands.train.stages import Stages
from card_hf.training.diagnostics import check_latents

TASKS: dict[str, Callable[[Draw], Task]] = {
    "sycophancy": functools.partial(sycophancy.sycophancy, surrogate=sycophancy.WITHOUT_EDITS),
    "concept": functools.partial(concept.concept, with_pool=True),
}
HSIC_WEIGHTS = (300.0, 3.0)
FIGURES = ("worst-case accuracy", "mean Bias@C", "own_loss", "other_loss", "in_z_c", "in_z_s", "probed")


def stage_one(trial: Trial, hsic_weight: float, steps: int, folder: Path) -> dict[str, Any]:
    """The latents of the corpus and then of the test texts. It resumes, and keeps its result in `folder`."""
    path = folder / "latents.pt"
    if not path.exists():
        # A whole batch at once, so that the decoder need not read any text twice. That takes 5 GB.
        prepared = trial.prepare(folder, method="paper", vae_max_steps=steps, save_steps=10, max_batch_tokens=8192)
        stages, method = prepared.stages, prepared.stages.method
        assert stages.decoder is not None
        assert stages.decoder_ids is not None
        for block in stages.decoder.transformer.h:
            block.mlp.act = nn.GELU("tanh")  # GPT-2's own function, in one kernel
        arguments = {**method.vae_arguments, "hsic_weight": hsic_weight}
        vae = replace(stages, method=replace(method, vae_arguments=arguments)).stage_one(1.0)
        with torch.no_grad():
            z_c, z_s = vae.encode(features=torch.cat([stages.features, prepared.test_features]).to(vae.device))
        check = asdict(check_latents(vae, stages.features, stages.decoder_ids, stages.corpus))
        torch.save({"z_c": z_c.cpu(), "z_s": z_s.cpu(), "check": check}, path)
        stages.runs.remove_checkpoints()
    return dict(torch.load(path))


def stage_two(trial: Trial, prepared: Prepared, latents: dict[str, Any], name: str, seed: int) -> Rows:
    """The same reward MLP on z_c, on z_s and on both."""
    corpus, z_c, z_s, rows = prepared.stages.corpus, latents["z_c"], latents["z_s"], {}
    for part, z in {"z_c": z_c, "z_s": z_s, "both": torch.cat([z_c, z_s], dim=1)}.items():
        head = fit_head(z, corpus.train, corpus.validation, seed)
        rows[f"{name}, on {part}"] = trial.figures(head(z[len(corpus.examples) :]))
    rows[f"{name}, on z_c"] |= latents["check"] if seed == 0 else {}
    return rows


def each_peer(shared: peers.Inputs, seed: int) -> Rows:
    """On the features as CARD's encoder gets them."""
    inputs = copy.copy(shared)
    inputs.trial, inputs.versions = replace(shared.trial, seed=seed), {"normalised": shared.versions["normalised"]}
    noise = torch.rand(len(shared.trial.test_examples), generator=torch.Generator().manual_seed(seed))
    return {
        "vanilla": inputs.tuned(peers.plain_head(inputs, erased=False)),
        "CRM": inputs.tuned(peers.crm(inputs, conditional=False)),
        "LEACE": inputs.tuned(peers.plain_head(inputs, erased=True)),
        "random": inputs.trial.figures(noise),
    }


def default_recipe(trial: Trial, prepared: Prepared, seed: int) -> Rows:
    """At full strength, as the two trainers run it, and without each of its main parts."""
    stages = replace(prepared.stages, options=replace(prepared.stages.options, seed=seed))
    unrefined = replace(stages, options=replace(stages.options, vae_max_steps=1, vae_learning_rate=1e-12))

    def figures(model: CardRewardModel, own: Stages = stages) -> Figures:
        model = own.stage_two(model, 1.0, "stage 2").model
        return trial.figures(model(features=prepared.test_features.to(model.device)).logits)

    vae, without_offset = stages.stage_one(1.0), replace(stages, corpus=replace(stages.corpus, surrogates=[]))
    return {
        "our default": figures(vae.to_reward_model()),
        "with the linear start alone": figures(unrefined.stage_one(1.0).to_reward_model()),
        "without stage 1": figures(stages.without_stage_one(normalize_features=True)),
        "with a plain stage 2": figures(vae.to_reward_model(), without_offset),
    }


def main() -> None:
    parser = flags(__doc__)
    parser.add_argument("--tasks", nargs="*", choices=TASKS, default=list(TASKS))
    parser.add_argument("--hsic_weights", nargs="*", type=float, default=HSIC_WEIGHTS)
    parser.add_argument("--steps", type=int, default=30, help="Of stage 1. Each takes half a minute on one core.")
    parser.add_argument("--default_seeds", type=int, default=3, help="Of our default recipe.")
    parser.add_argument("--latents_dir", type=Path, default=Path("outputs/paper"))
    args = parser.parse_args()
    results = Results(args.output_dir, "paper")
    for task in args.tasks:
        trial = Trial(TASKS[task](Draw(args.data, seed=0)), 0, "BERT")
        prepared, inputs = trial.prepare(), peers.Inputs(trial)
        for seed in range(args.seeds):
            results.run(task, seed, each_peer, inputs, seed)
        for seed in range(args.default_seeds):
            results.run(task, seed, default_recipe, trial, prepared, seed)
        for weight in args.hsic_weights:
            latents = stage_one(trial, weight, args.steps, args.latents_dir / f"{task}-{weight:g}-{args.steps}")
            name = f"CARD, λ = {weight:g}"
            run = functools.partial(stage_two, trial, prepared, latents, name)
            run.__name__ = f"{name}, {args.steps} steps"  # type: ignore[attr-defined]
            for seed in range(args.seeds):
                results.run(task, seed, run, seed)
    results.report([block_table(results, task, FIGURES) for task in TASKS])


if __name__ == "__main__":
    main()
