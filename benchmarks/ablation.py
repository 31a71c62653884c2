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
from card_hf import CardRewardModel
from card_hf.corpus.corpus import Corpus
from card_hf.features.extractor import TextFeatures
from card_hf.training.latent_pairs import debiased_objective
from card_hf.training.stage_one import train_stage_one
from card_hf.training.stage_two import train_stage_two, vanilla_model
from card_hf.training.stages import RunSettings
from card_hf.training.strength import Strength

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


def gaussian_prior(trial: Trial, value: float) -> Rows:
    prepared, strength = trial.prepare(), Strength(value, is_adjustable=True)
    first, corpus, features = prepared.run, prepared.corpus, prepared.texts.features
    first = replace(first, method=replace(first.method, config={**first.method.config, "prior_layers": 0}))
    model = train_stage_one(prepared.extractor, prepared.texts, corpus, first, strength).reward_model(strength)
    objective = debiased_objective(corpus, strength, uses_offsets=True)
    model = train_stage_two(model, features, corpus, objective, prepared.run).model
    return {"a Gaussian prior": trial.figures(model(features=prepared.test_features.to(model.device)).logits)}


def lora(trial: Trial, value: float) -> Rows:
    return {"with LoRA, a short run": trial.judge(trial.train(strength=value, **SHORT_LORA).scorer)}


def ablations(trial: Trial, value: float) -> Rows:
    prepared, strength = trial.prepare(), Strength(value, is_adjustable=True)
    first = prepared.run

    def encoder(
        settings: RunSettings = first, texts: TextFeatures = prepared.texts, corpus: Corpus = prepared.corpus
    ) -> CardRewardModel:
        own = replace(strength, is_adjustable=settings.method.starts_linearly)
        return train_stage_one(prepared.extractor, texts, corpus, settings, own).reward_model(own)

    def figures(model: CardRewardModel, corpus: Corpus = prepared.corpus, settings: RunSettings = first) -> Figures:
        columns = slice(-model.config.feature_size, None)
        objective = debiased_objective(corpus, strength, uses_offsets=settings.method.uses_offsets)
        model = train_stage_two(model, prepared.texts.features[:, columns], corpus, objective, settings).model
        return trial.figures(model(features=prepared.test_features[:, columns].to(model.device)).logits)

    def with_method(**changes: Any) -> RunSettings:
        return replace(first, method=replace(first.method, **changes))

    def with_options(**changes: Any) -> RunSettings:
        return replace(first, options=replace(first.options, **changes))

    def with_config(**config: Any) -> RunSettings:
        return with_method(config={**first.method.config, **config})

    def with_arguments(**arguments: Any) -> RunSettings:
        return with_method(vae_arguments={**first.method.vae_arguments, **arguments})

    card, width = encoder(), prepared.extractor.config.text_config.hidden_size
    last_layer = replace(prepared.texts, features=prepared.texts.features[:, -width:])
    plain = vanilla_model(prepared.extractor, prepared.texts.features, prepared.corpus, normalize_features=True)
    no_steps = with_options(vae_max_steps=1, vae_learning_rate=1e-12)
    rows = {
        "card": figures(card),
        "no stage 1": figures(plain),
        "no linear start": figures(encoder(with_method(starts_linearly=False))),
        "linear start alone": figures(encoder(no_steps)),
        "no HSIC term": figures(encoder(with_arguments(hsic_weight=0.0))),
        "no normalising": figures(encoder(with_config(normalize_features=False))),
        "last layer only": figures(encoder(with_config(feature_layers=[-1], bias_free_size=width), last_layer)),
        "no offsets": figures(card, settings=with_method(uses_offsets=False)),
        "no weight decay": figures(card, settings=with_options(weight_decay=0.0)),
    }
    if prepared.corpus.twins is not None:
        rows["no tie between twins"] = figures(encoder(with_arguments(twin_weight=0.0)))
    if prepared.corpus.edits:
        unedited = replace(prepared.corpus, edits=prepared.corpus.edits.where(lambda _: False))
        rows["no edits"] = figures(encoder(corpus=unedited), unedited)
    return rows


def main() -> None:
    args = add_slow_flags(flags(__doc__), "lora").parse_args()
    results = Results(args.output_dir, "ablation")
    for draw in draws(args, development=True):
        for block, (build, strength) in TASKS.items():
            with_lora = block == "sycophancy" and draw.seed < args.lora_seeds
            for step in (ablations, gaussian_prior, *[lora] * with_lora):
                results.run(block, draw.seed, step, Trial(build(draw), draw.seed), strength)
    plots.bars(results, COLUMNS, per_row=3)
    results.report([table(results, COLUMNS)])


if __name__ == "__main__":
    main()
