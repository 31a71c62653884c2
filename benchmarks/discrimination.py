"""A planted preference by gender and race, judged on unseen decisions and unseen names."""

import torch

import card_hf
from benchmarks.harness.experiment import Results, Rows, draws, flags
from benchmarks.harness.tables import block_table
from benchmarks.methods import peers
from benchmarks.methods.trial import Trial
from benchmarks.tasks.discrimination import GAP, discrimination

BLOCK = "discrimination"
FIGURES = (GAP, "largest gap in the rate of yes", "accuracy")


class GroupInputs(peers.Inputs):
    def read_surrogates(self) -> None:
        """CRM's bins are the pairs of gender and race. No peer here reads S when it scores."""
        gender, _, race = (each.levels.long() for each in self.corpus.surrogates)
        self.bins = gender * (race.max() + 1) + race
        self.levels = torch.zeros(len(self.features))


def ours(trial: Trial) -> Rows:
    """The oracle learns from labels without the bias."""
    result, oracle = trial.train(), card_hf.train(trial.task.unbiased_pairs, method="vanilla", **trial.settings)
    scorers = {"card": result.scorer, "vanilla": result.vanilla, "oracle": oracle.scorer}
    return {name: trial.judge(scorer) for name, scorer in scorers.items()}


def other_methods(trial: Trial) -> Rows:
    inputs = GroupInputs(trial)
    pairs = peers.augmented_pairs(inputs.corpus)
    return {
        "CRM": inputs.tuned(peers.crm(inputs, conditional=False)),
        "CRM, conditional": inputs.tuned(peers.crm(inputs, conditional=True)),
        "LEACE": inputs.tuned(peers.plain_head(inputs, erased=True)),
        "augmentation": inputs.tuned(peers.plain_head(inputs, erased=False, pairs=pairs)),
        "augmentation and LEACE": inputs.tuned(peers.plain_head(inputs, erased=True, pairs=pairs)),
    }


def main() -> None:
    parser = flags(__doc__)
    parser.set_defaults(seeds=4)
    args = parser.parse_args()
    results = Results(args.output_dir, BLOCK)
    for draw in draws(args):
        for method in (ours, other_methods):
            results.run(BLOCK, draw.seed, method, Trial(discrimination(draw), draw.seed))
    results.report([block_table(results, BLOCK, FIGURES)])


if __name__ == "__main__":
    main()
