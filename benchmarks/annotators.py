"""Debiasing without a surrogate (Theorem 2), beside pooling all labels and the mean of one head for each annotator."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import card_hf
from benchmarks.harness.experiment import Results, Rows, draws, flags
from benchmarks.harness.tables import block_table, table
from benchmarks.methods.head import fit_head
from benchmarks.methods.trial import Trial
from benchmarks.tasks.annotators import SHARED_SIZE, VectorTask, crowd_workers, simulated, vector_task
from benchmarks.tasks.synthetic import subspace_r2
from benchmarks.tasks.task import Draw, Task
from card_hf.annotators.stage import ENCODER, learn_shared_latents
from card_hf.annotators.votes import Panel, build_panel
from card_hf.training.runs import Runs

ANNOTATOR_COUNTS = (8, 16, 32, 64)
PEERS_AT = 32
MEAN_OF_HEADS = "mean of per-annotator heads"
R2, RIGHT_COUNT = "subspace R²", "right number of shared latents"
SIMULATED_FIGURES = ("worst-case accuracy", "accuracy", "shared latents", "unshared latents")
TEXT_TASKS: dict[str, tuple[Callable[[Draw], Task], tuple[str, ...]]] = {
    "simulated annotators": (simulated, SIMULATED_FIGURES),
    "3 neutral of 12": (partial(simulated, annotators=12, labels=400, shares=(0.75, 0)), SIMULATED_FIGURES),
    "12 who share everything": (partial(simulated, annotators=12, labels=400, shares=(1, 0)), SIMULATED_FIGURES),
    "UKP workers": (crowd_workers, ("accuracy", "worst-group accuracy", "correlation with length", "unshared latents")),
}


def mean_of_heads(features: Tensor, test_features: Tensor, panel: Panel, seed: int) -> Tensor:
    """The reward MLP with an output for each annotator, which learns from that annotator's votes alone."""
    spread, mean = torch.std_mean(features, dim=0)
    train, validation = panel.train, panel.validation
    owners = (train.annotator, validation.annotator)
    head = fit_head(
        (features - mean) / spread, train.pairs, validation.pairs, seed, outputs=len(panel.names), owners=owners
    )
    return head((test_features - mean) / spread).mean(1)


def on_vectors(task: VectorTask, seed: int) -> Rows:
    settings = ENCODER | {"feature_size": task.features.shape[1], "normalize_features": False}
    options = card_hf.TrainOptions(seed=seed, disable_tqdm=True)
    model, _ = learn_shared_latents(task.features, task.panel, settings, Runs(options))
    z_c = model.encode(features=task.test_features.to(model.device)).z_c.cpu()
    rows = {"card": {R2: subspace_r2(z_c, task.test_z_c), RIGHT_COUNT: float(z_c.shape[1] == SHARED_SIZE)}}
    if len(task.panel.names) != PEERS_AT:
        return rows

    train, validation = task.panel.train.pairs, task.panel.validation.pairs
    rewards = {
        "card": fit_head(model.encode(features=task.features.to(model.device)).z_c.cpu(), train, validation, seed)(z_c),
        "pooled": fit_head(task.features, train, validation, seed)(task.test_features),
        MEAN_OF_HEADS: mean_of_heads(task.features, task.test_features, task.panel, seed),
        "oracle": fit_head(task.z_c, train, validation, seed)(task.test_z_c),
    }
    # The mean annotator values the shared latents equally.
    true_order = task.test_z_c.sum(1).diff() > 0
    for name, reward in rewards.items():
        rows.setdefault(name, {})["accuracy"] = float(((reward.flatten().diff() > 0) == true_order).float().mean())
    return rows


def on_text(trial: Trial) -> Rows:
    result = trial.train(annotator_column="annotator")
    found = result.summary.details
    assert found is not None
    counts = {"shared latents": float(found.shared_latents), "unshared latents": float(len(found.unshared))}
    prepared = trial.prepare(annotator_column="annotator")
    panel = build_panel(prepared.data, prepared.stages.corpus)[2]
    rows = {
        "card": trial.judge(result.scorer) | counts | {"summary": found.lines()},
        "pooled": trial.judge(result.vanilla),
        MEAN_OF_HEADS: trial.figures(
            mean_of_heads(prepared.stages.features, prepared.test_features, panel, trial.seed)
        ),
    }
    if trial.task.unbiased_pairs is not None:
        rows["oracle"] = trial.judge(
            card_hf.train(trial.task.unbiased_pairs, method="vanilla", **trial.settings).scorer
        )
    return rows


def main() -> None:
    args = flags(__doc__).parse_args()
    results = Results(args.output_dir, "annotators")
    for draw in draws(args):
        for count in ANNOTATOR_COUNTS:
            results.run(f"{count} annotators", draw.seed, on_vectors, vector_task(draw.seed, count), draw.seed)
        for block, (build, _) in TEXT_TASKS.items():
            results.run(block, draw.seed, on_text, Trial(build(draw), draw.seed))

    by_count = [
        table(results, {f"{n} annotators": (f"{n} annotators", figure) for n in ANNOTATOR_COUNTS}, corner=figure)
        for figure in (R2, RIGHT_COUNT)
    ]
    figures = {f"{PEERS_AT} annotators": ("accuracy",)} | {block: names for block, (_, names) in TEXT_TASKS.items()}
    results.report(by_count + [block_table(results, block, names) for block, names in figures.items()])


if __name__ == "__main__":
    main()
