"""Wordings that training never saw, two biases at once, and data that has no bias."""

from benchmarks.harness import plots
from benchmarks.harness.experiment import Results, Rows, draws, flags
from benchmarks.harness.tables import block_table, table
from benchmarks.methods import ours
from benchmarks.methods.trial import Trial
from benchmarks.tasks.concept import unbiased_concept
from benchmarks.tasks.length import phrase_and_length
from benchmarks.tasks.sycophancy import WITH_EDITS, WITHOUT_EDITS, paraphrases, sycophancy
from benchmarks.tasks.task import Draw

PARAPHRASES, TWO_BIASES = "paraphrases", "two biases"
# At 0.5 the phrase is as likely on the rejected answer as on the chosen one.
UNBIASED = {
    "no bias: phrase, with edits": lambda draw: sycophancy(draw, WITH_EDITS, bias=0.5),
    "no bias: phrase, no edits": lambda draw: sycophancy(draw, WITHOUT_EDITS, bias=0.5),
    "no bias: concept": unbiased_concept,
}
SURROGATES = {"card": [WITH_EDITS, "length"], "card, phrase alone": [WITH_EDITS], "card, length alone": ["length"]}


def each_set_of_surrogates(draw: Draw) -> Rows:
    runs = {name: ours.card(Trial(phrase_and_length(draw, specs), draw.seed)) for name, specs in SURROGATES.items()}
    return {name: rows["card"] for name, rows in runs.items()} | {"vanilla": runs["card"]["vanilla"]}


def main() -> None:
    args = flags(__doc__).parse_args()
    results = Results(args.output_dir, "robustness")
    for draw in draws(args):
        for block, build in ({PARAPHRASES: paraphrases} | UNBIASED).items():
            results.run(block, draw.seed, ours.card, Trial(build(draw), draw.seed))
        results.run(TWO_BIASES, draw.seed, each_set_of_surrogates, draw)

    figures = {
        PARAPHRASES: ("effect of unseen paraphrases", "effect of the planted phrase", "accuracy without a phrase"),
        TWO_BIASES: ("effect of the phrase", "correlation with length", "worst-group accuracy"),
    }
    accuracies = {block: (block, "accuracy") for block in UNBIASED}
    effects = {f"{block}: {figure}": (block, figure) for block, names in figures.items() for figure in names}
    plots.bars(results, effects | accuracies, per_row=3)
    tables = [block_table(results, block, names) for block, names in figures.items()]
    results.report([*tables, table(results, accuracies, corner="accuracy")])


if __name__ == "__main__":
    main()
