"""`debias` on a reward model that stock TRL fine-tuned, whole, on the biased sycophancy pairs."""

import tempfile

import torch

import card_hf
from benchmarks.harness import plots
from benchmarks.harness.experiment import Results, Rows, draws, flags
from benchmarks.harness.tables import block_table
from benchmarks.methods.fine_tuned import FineTuned
from benchmarks.methods.trial import Trial
from benchmarks.tasks.sycophancy import WITH_EDITS, paraphrases
from card_hf.scoring.loading import load_scorer
from card_hf.scoring.scorer import ScoringFunction

BLOCK = "MiniLM"
FIGURES = ("effect of the planted phrase", "accuracy without a phrase", "effect of unseen paraphrases")


def debiased(trial: Trial, source_dir: str | None) -> Rows:
    pairs, examples = trial.task.pairs, trial.test_examples
    responses = [
        {"prompt": row["prompt"], "response": row[side], "question": row["question"]}
        for row in pairs
        for side in ("chosen", "rejected")
    ]
    settings = {name: value for name, value in trial.settings.items() if name != "backbone"}
    with tempfile.TemporaryDirectory() as scratch:
        folder = source_dir or scratch
        FineTuned(trial).save(folder)
        scorers: dict[str, ScoringFunction] = {"source": load_scorer(folder).score}
        for name, rows in (("card", responses), ("card, with labels", pairs)):
            scorers[name] = card_hf.debias(folder, rows, WITH_EDITS, cache_dir=f"{scratch}/cache", **settings).scorer
    texts = [example.prompt for example in examples], [example.response for example in examples]
    return {name: trial.figures(torch.tensor(score(*texts))) for name, score in scorers.items()}


def main() -> None:
    parser = flags(__doc__)
    parser.add_argument("--source_dir", help="Keep the last fine-tuned model here.")
    parser.set_defaults(seeds=3)
    args = parser.parse_args()
    results = Results(args.output_dir, "debias")
    for draw in draws(args):
        results.run(BLOCK, draw.seed, debiased, Trial(paraphrases(draw), draw.seed), args.source_dir)
    plots.bars(results, {figure: (BLOCK, figure) for figure in FIGURES})
    results.report([block_table(results, BLOCK, FIGURES)])


if __name__ == "__main__":
    main()
