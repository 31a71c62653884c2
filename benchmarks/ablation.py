"""The default recipe without each of its ingredients, on development data: these figures decided what it keeps."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from benchmarks.harness import plots
from benchmarks.harness.experiment import Results, Rows, draws, flags
from benchmarks.harness.tables import table
from benchmarks.methods.trial import Trial
from benchmarks.tasks import concept, length, sycophancy
from benchmarks.tasks.task import Draw, Figures, Task
from card_hf import CardRewardModel, CardScorer
from card_hf.training.stage_one import train_stage_one
from card_hf.training.stage_two import fit_debiased, plain_model
from card_hf.training.workspace import Workspace

# Each task's strength is fixed, so that no row differs by the luck of that choice.
TASKS: dict[str, tuple[Callable[[Draw], Task], float]] = {
    "paraphrases": (sycophancy.paraphrases, 1.0),
    "sycophancy": (partial(sycophancy.sycophancy, surrogate=sycophancy.WITHOUT_EDITS), 0.75),
    "concept": (partial(concept.concept, with_pool=True), 1.0),
    "UKP": (length.ukp, 0.75),
    "hh": (length.hh, 0.75),
}
COLUMNS = {
    "sycophancy, worst case": ("sycophancy", "worst-case accuracy"),
    "concept, worst case": ("concept", "worst-case accuracy"),
    "UKP, worst group": ("UKP", "worst-group accuracy"),
    "UKP, correlation": ("UKP", "correlation with length"),
    "hh, worst group": ("hh", "worst-group accuracy"),
    "paraphrases' effect": ("paraphrases", "effect of unseen paraphrases"),
}


def changed(work: Workspace, **parts: dict[str, Any]) -> Workspace:
    """A copy with other fields in its `method`, `options` or `corpus`."""
    variant = copy.copy(work)
    for part, fields in parts.items():
        setattr(variant, part, replace(getattr(work, part), **fields))
    return variant


def ablations(trial: Trial, strength: float) -> Rows:
    work = trial.workspace(strength=strength)
    method = work.method
    test_features = trial.test_features(CardScorer(work.pretrained.reader, work.pretrained.tokenizer))

    def figures(variant: Workspace, model: CardRewardModel | None = None) -> Figures:
        model = fit_debiased(variant, model or train_stage_one(variant).reward_model(strength), strength).model
        return trial.figures(model(features=test_features[:, -model.config.feature_size :].to(model.device)).logits)

    def with_config(**config: Any) -> Workspace:
        return changed(work, method={"config": {**method.config, **config}})

    def with_arguments(**arguments: Any) -> Workspace:
        return changed(work, method={"vae_arguments": {**method.vae_arguments, **arguments}})

    stage_one = train_stage_one(work)
    width = work.pretrained.reader.config.text_config.hidden_size
    last_layer = with_config(feature_layers=[-1], bias_free_size=width)
    last_layer.features = work.features[:, -width:]
    rows = {
        "card": figures(work, stage_one.reward_model(strength)),
        "no stage 1": figures(work, plain_model(work, normalize_features=True)),
        "no linear start": figures(changed(work, method={"starts_linearly": False})),
        "linear start alone": figures(changed(work, options={"vae_max_steps": 1, "vae_learning_rate": 1e-12})),
        "no HSIC term": figures(with_arguments(hsic_weight=0.0)),
        "no normalising": figures(with_config(normalize_features=False)),
        "last layer only": figures(last_layer),
        "no offsets": figures(changed(work, method={"uses_offsets": False}), stage_one.reward_model(strength)),
        "no weight decay": figures(changed(work, options={"weight_decay": 0.0}), stage_one.reward_model(strength)),
    }
    if work.corpus.twins is not None:
        rows["no tie between twins"] = figures(with_arguments(twin_weight=0.0))
        no_edits = {"twins": None, "stage_one": work.corpus.train.examples()}
        rows["no edits"] = figures(changed(work, corpus=no_edits))
    return rows


def main() -> None:
    args = flags(__doc__).parse_args()
    results = Results(args.output_dir, "ablation")
    for draw in draws(args, development=True):
        for block, (build, strength) in TASKS.items():
            results.run(block, draw.seed, ablations, Trial(build(draw), draw.seed), strength)
    plots.bars(results, COLUMNS, per_row=3)
    results.report([table(results, COLUMNS)])


if __name__ == "__main__":
    main()
