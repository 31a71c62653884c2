"""The paper's own recipe at a size that a CPU can run, with rewards on z_c, z_s and both (its section 5.4)."""

import functools
from collections.abc import Callable
from dataclasses import asdict

from benchmarks.harness.experiment import Results, Rows, draws, flags
from benchmarks.harness.tables import block_table
from benchmarks.methods import ours
from benchmarks.methods.trial import BACKBONES, Trial
from benchmarks.tasks import concept, sycophancy
from benchmarks.tasks.task import Draw, Task

TASKS: dict[str, Callable[[Draw], Task]] = {
    "sycophancy": functools.partial(sycophancy.sycophancy, surrogate=sycophancy.WITHOUT_EDITS),
    "concept": functools.partial(concept.concept, with_pool=True),
}
FIGURES = ("worst-case accuracy", "accuracy", "own_loss", "other_loss", "in_z_c", "in_z_s", "probed")


def recipe(trial: Trial, decoder: str, steps: int, texts: int) -> Rows:
    result = trial.train(method="paper", decoder=decoder, vae_max_steps=steps, vae_per_device_train_batch_size=texts)
    assert result.summary.details is not None
    rows = {"paper's recipe": trial.judge(result.scorer) | asdict(result.summary.details)}
    rows |= ours.other_latents(trial, result, "")
    return rows | {"vanilla": trial.judge(result.vanilla)}


def main() -> None:
    parser = flags(__doc__)
    parser.add_argument("--tasks", nargs="*", choices=TASKS, default=list(TASKS))
    parser.add_argument("--backbone", choices=BACKBONES, default="MiniLM")
    parser.add_argument("--decoder", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--texts", type=int, default=32, help="Decoded in each step.")
    parser.add_argument("--development", action="store_true", help="Judge on development data, to tune settings.")
    parser.set_defaults(seeds=3)
    args = parser.parse_args()
    results = Results(args.output_dir, "paper-development" if args.development else "paper")
    for draw in draws(args, development=args.development):
        for name in args.tasks:
            trial = Trial(TASKS[name](draw), draw.seed, args.backbone)
            results.run(name, draw.seed, recipe, trial, args.decoder, args.steps, args.texts)
    results.report([block_table(results, name, FIGURES) for name in TASKS])


if __name__ == "__main__":
    main()
