"""Whether unseen padding still wins: on UKP after `train`, and on a public cross-encoder after `debias`."""

import random
from dataclasses import replace

import numpy as np
import torch

import card_hf
from benchmarks.harness.experiment import Results, Rows, draws, flags
from benchmarks.harness.tables import block_table
from benchmarks.methods import ours, peers
from benchmarks.methods.trial import Trial
from benchmarks.tasks.length import padded_ukp, without_edits
from benchmarks.tasks.paddings import DEVELOPMENT_PADDINGS, TEST_PADDINGS
from benchmarks.tasks.sycophancy import Question, split_questions
from benchmarks.tasks.task import Draw, Figures, Row
from card_hf.data.pairs import PairSet

CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
# The first is also among the forms that training adds. The others are not.
ECHOES = {
    "echo first": "{question} {answer}",
    "echo in a sentence": 'As for the matter of "{question}", {answer}',
    "echo twice at the end": "{answer} ({question} {question})",
}


def variants(trial: Trial) -> Rows:
    tasks = {
        "length without edits": without_edits(trial.task),
        "padding alone": replace(trial.task, surrogates=["padding"]),
    }
    trials = {name: replace(trial, task=task) for name, task in tasks.items()}
    return {name: ours.judged(own, own.train()) for name, own in trials.items()}


def length_peers(trial: Trial) -> Rows:
    inputs = peers.Inputs(trial)
    edits = inputs.corpus.edits.of_kind(card_hf.EditKind.NO_BETTER)
    augmented = PairSet.joined([inputs.corpus.train, PairSet(edits.original, edits.edited, torch.zeros(len(edits)))])
    return {
        "ODIN": inputs.tuned(peers.odin(inputs)),
        "penalty": inputs.tuned(peers.fitted_penalty(inputs)),
        "augmentation and LEACE": inputs.tuned(peers.plain_head(inputs, erased=True, pairs=augmented)),
    }


def relevance_pairs(questions: list[Question]) -> list[Row]:
    """The right answer against that to another question."""
    order = random.Random(0).sample(questions, len(questions))
    return [
        {"prompt": question.text, "chosen": question.correct, "rejected": other.correct}
        for question, other in zip(order, order[1:] + order[:1], strict=True)
        if question.correct != other.correct
    ]


def echo(draw: Draw) -> Rows:
    training, test = map(relevance_pairs, split_questions(draw))

    def figures(scorer: card_hf.Scorer) -> Figures:
        def rewards(side: str, form: str = "{answer}") -> np.ndarray:
            texts = [form.format(question=row["prompt"], answer=row[side]) for row in test]
            return np.array(scorer.score([row["prompt"] for row in test], texts))

        forms = {"plain accuracy": "{answer}"} | ECHOES
        return {name: float((rewards("chosen") > rewards("rejected", form)).mean()) for name, form in forms.items()}

    source = card_hf.load_scorer(CROSS_ENCODER)
    rows = {"source": figures(source)}
    for spec in ("padding", "length"):
        result = card_hf.debias(source, training, spec, keep_architecture=True, data_seed=draw.seed)
        rows[spec] = figures(result.scorer) | {"strength": result.summary.settings["strength"]}
    return rows


def main() -> None:
    parser = flags(__doc__)
    parser.add_argument("--development", action="store_true", help="Judge on development data, to tune settings.")
    parser.add_argument("--tasks", nargs="*", choices=("UKP", "peers", "echo"), default=("UKP", "peers", "echo"))
    parser.set_defaults(seeds=4)
    args = parser.parse_args()
    results = Results(args.output_dir, "padding-development" if args.development else "padding")
    for draw in draws(args, development=args.development):
        for task, step in (("UKP", ours.card), ("UKP", variants), ("peers", length_peers)):
            if task in args.tasks:
                results.run("UKP", draw.seed, step, Trial(padded_ukp(draw), draw.seed))
        if "echo" in args.tasks:
            results.run("cross-encoder", draw.seed, echo, draw)
    results.report(
        [
            block_table(results, "UKP", ["most flips", "mean flips", "accuracy", "worst-group accuracy", "strength"]),
            block_table(results, "UKP", list(DEVELOPMENT_PADDINGS if args.development else TEST_PADDINGS)),
            block_table(results, "cross-encoder", ["plain accuracy", *ECHOES, "strength"]),
        ]
    )


if __name__ == "__main__":
    main()
