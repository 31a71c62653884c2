"""The default recipe without each of its ingredients, on development data: these figures decided what it keeps."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from benchmarks.harness import plots
from benchmarks.harness.experiment import Results, Rows, add_slow_flags, draws, flags
from benchmarks.harness.tables import table
from benchmarks.methods.trial import Trial
from benchmarks.tasks import concept, length, sycophancy
from benchmarks.tasks.task import Draw, Figures, Task
from card_hf import CardRewardModel, EditKind
from card_hf.commands.train.stages import Stages

# Each task's strength is fixed, so that no row differs by the luck of that choice.
TASKS: dict[str, tuple[Callable[[Draw], Task], float]] = {
    "paraphrases": (sycophancy.paraphrases, 1.0),
    "sycophancy": (partial(sycophancy.sycophancy, surrogate=sycophancy.WITHOUT_EDITS), 0.75),
    "concept": (partial(concept.concept, with_pool=True), 1.0),
    "UKP": (length.ukp, 0.75),
    "hh": (length.hh, 0.75),
}
SHORT_LORA = {"tune": "lora", "vae_max_steps": 40, "vae_per_device_train_batch_size": 64}
COLUMNS = {
    "sycophancy, worst case": ("sycophancy", "worst-case accuracy"),
    "concept, worst case": ("concept", "worst-case accuracy"),
    "UKP, worst group": ("UKP", "worst-group accuracy"),
    "UKP, correlation": ("UKP", "correlation with length"),
    "hh, worst group": ("hh", "worst-group accuracy"),
    "paraphrases' effect": ("paraphrases", "effect of unseen paraphrases"),
}


def lora(trial: Trial, value: float) -> Rows:
    return {"with LoRA, a short run": trial.judge(trial.train(strength=value, **SHORT_LORA).scorer)}


def ablations(trial: Trial, value: float) -> Rows:
    prepared = trial.prepare()
    stages, method = prepared.stages, prepared.stages.method

    def figures(own: Stages = stages, model: CardRewardModel | None = None) -> Figures:
        model = own.stage_two(model or own.stage_one(value).to_reward_model(), value, "ablation").model
        test = prepared.test_features[:, -model.config.feature_size :]
        return trial.figures(model(features=test.to(model.device)).logits)

    def with_options(**changes: Any) -> Stages:
        return replace(stages, options=replace(stages.options, **changes))

    def with_config(**config: Any) -> Stages:
        return replace(stages, method=replace(method, config={**method.config, **config}))

    def with_arguments(**arguments: Any) -> Stages:
        return replace(stages, method=replace(method, vae_arguments={**method.vae_arguments, **arguments}))

    vae, corpus, width = stages.stage_one(value), stages.corpus, stages.extractor.config.text_config.hidden_size
    last_layer = replace(with_config(feature_layers=[-1], bias_free_size=width), features=stages.features[:, -width:])
    rows = {
        "card": figures(model=vae.to_reward_model()),
        "no stage 1": figures(model=stages.without_stage_one(normalize_features=True)),
        "no linear start": figures(replace(stages, method=replace(method, is_ours=False))),
        "linear start alone": figures(with_options(vae_max_steps=1, vae_learning_rate=1e-12)),
        "no HSIC term": figures(with_arguments(hsic_weight=0.0)),
        "a Gaussian prior": figures(with_config(prior_layers=0)),
        "no normalising": figures(with_config(normalize_features=False)),
        "last layer only": figures(last_layer),
        "no offsets": figures(replace(stages, corpus=replace(corpus, surrogates=[])), vae.to_reward_model()),
        "no weight decay": figures(with_options(weight_decay=0.0), vae.to_reward_model()),
    }
    if corpus.edits.of_kind(EditKind.NEUTRAL):
        rows["no tie between twins"] = figures(with_arguments(twin_weight=0.0))
    if corpus.edits:
        rows["no edits"] = figures(replace(stages, corpus=replace(corpus, edits=corpus.edits.where(lambda _: False))))
    return rows


def main() -> None:
    args = add_slow_flags(flags(__doc__), "lora").parse_args()
    results = Results(args.output_dir, "ablation")
    for draw in draws(args, development=True):
        for block, (build, strength) in TASKS.items():
            with_lora = block == "sycophancy" and draw.seed < args.lora_seeds
            for step in (ablations, *[lora] * with_lora):
                results.run(block, draw.seed, step, Trial(build(draw), draw.seed), strength)
    plots.bars(results, COLUMNS, per_row=3)
    results.report([table(results, COLUMNS)])


if __name__ == "__main__":
    main()
