"""`train` by default: a CARD model, and a vanilla one on the same features to compare it with."""

import functools
from typing import Any

from torch import Tensor

from card_hf.annotators.stage import ENCODER, learn_shared_latents
from card_hf.annotators.summary import summarise_annotators
from card_hf.annotators.votes import Panel, build_panel, describing_surrogates
from card_hf.auditing.discovery import Plan, plan_for
from card_hf.auditing.examination import Examination
from card_hf.biases.rewrites import with_rewrites
from card_hf.biases.specs import AUTO, parse_surrogates
from card_hf.commands.conclusion import conclude, verdict_audit
from card_hf.commands.job import Job
from card_hf.commands.train.stages import Fitted, Stages, load_parts
from card_hf.corpus.building import Purpose
from card_hf.corpus.corpus import VALIDATION
from card_hf.data.preferences import Preferences
from card_hf.evaluation.metrics import is_equal_within_pairs, latent_dependence
from card_hf.evaluation.strength import choose_strength
from card_hf.features.cache import CachedFeatures
from card_hf.reporting.preview import preview_swaps
from card_hf.reporting.summary import Summary
from card_hf.scoring.card_scorer import CardScorer
from card_hf.training.amending import amend, rewards_from
from card_hf.training.diagnostics import check_latents, dependence_warnings, separation_warnings
from card_hf.training.methods import METHODS
from card_hf.training.texts import Featuriser, TrainingTexts
from card_hf.vae.modeling import CardVAE

# Each costs a run of both stages, so the first that does no damage is taken.
STRENGTHS = (1.0, 0.75, 0.5, 0.25)

Trained = tuple[CardScorer, CardScorer, CardVAE | None, Summary]


def train_card_model(job: Job) -> Trained:
    options, data = job.options, job.read(needs_labels=True)
    if options.annotator_column or options.method == "vanilla":
        # Nothing is targeted, so the surrogates are only measured.
        specs = [spec for spec in options.surrogate if spec != AUTO]
        plan = Plan(
            describing_surrogates(specs, data.train) if options.annotator_column else parse_surrogates(specs), [], []
        )
    else:
        plan = plan_for(options.specs, data, options.data_seed, is_amended=True)
    while isinstance(result := _trained(job, data, plan), Plan):
        plan, job.runs.suffix = result, " against length"
    return result


def _trained(job: Job, data: Preferences, plan: Plan) -> Trained | Plan:
    """The saved result, or the plan to start again with if the trusted pairs call for another."""
    options, panel = job.options, None
    purpose = Purpose.TRAIN if METHODS[options.method].is_ours and not options.annotator_column else Purpose.UNEDITED
    texts = TrainingTexts(data, plan, options, options.data_seed, options.cache_dir, purpose)
    texts = texts.for_stage_one() if options.needs_stage_one else texts
    corpus = texts.corpus
    if options.annotator_column:
        data, corpus, panel = build_panel(data, corpus)
    examination = verdict_audit(job, data, plan, corpus)
    reader, decoder = load_parts(options, texts)
    job.destination.create_repository()
    notes = [*reader.notes, *preview_swaps(corpus)]

    stages = Stages.read(options, job.runs, corpus, reader, decoder)
    counts = {"texts read in several windows": reader.scorer.long_text_count}
    vanilla = stages.stage_two(stages.without_stage_one(), 0.0, "vanilla")
    scorer = baseline = _examined(examination, "vanilla", vanilla, reader.features, reader)
    vae, fields = None, dict[str, Any](settings={"strength": 0.0}, notes=[])
    if options.method != "vanilla":
        result, vae, fields = _on_annotators(stages, panel) if panel else _debiased(stages, vanilla)
        features = CachedFeatures.of(result.model, options.cache_dir) if options.tunes_backbone else reader.features
        if purpose is Purpose.TRAIN and fields["settings"]["strength"] and (plan.held or data.trusted):
            fields["ruling"] = ruling = amend(
                result.model,
                texts,
                lambda examples: features(reader.token_ids(examples)),
                lambda examples: rewards_from(vanilla.model, reader.features_of(examples)),
            )
            if ruling and not options.tunes_backbone and (revised := plan.revised_by(ruling)):
                return revised
            if ruling and ruling.is_vetoed:
                result, vae, features, fields["settings"] = vanilla, None, reader.features, {"strength": 0.0}
        scorer = _examined(examination, "debiased", result, features, reader)

    names = (
        {"surrogates": []}
        if panel
        else {"surrogates": [each.name for each in with_rewrites(plan.removed, data.rewrites)]}
    )
    fields["settings"] = names | job.recorded(scorer.model.require_backbone().dtype) | fields["settings"]
    fields["notes"] = [*job.runs.notes, *fields["notes"], *notes]
    return scorer, baseline, vae, conclude(job, scorer, data, corpus, examination, plan, counts=counts, **fields)


def _debiased(stages: Stages, vanilla: Fitted) -> tuple[Fitted, CardVAE | None, dict[str, Any]]:
    """Both stages at the strength that the validation pairs allow. With what the summary says of them."""
    options, corpus, (given, notes) = stages.options, stages.corpus, fixed_strength(stages)

    @functools.cache
    def at(strength: float) -> tuple[Fitted, CardVAE | None, Tensor]:
        # Surrogates without values, such as padding, leave stage 1 nothing to do.
        vae = stages.stage_one(strength) if corpus.surrogates else None
        model = vae.to_reward_model() if vae else stages.without_stage_one(normalize_features=True)
        features = stages.features
        if options.tunes_backbone:
            features = CachedFeatures.of(model, options.cache_dir)(stages.token_ids)
        own = strength if stages.method.is_ours else 0.0
        return stages.stage_two(model, own, f"stage 2 at strength {strength:g}", features), vae, features

    def rewards_at(strength: float) -> Tensor:
        return (at(strength)[0] if strength else vanilla).rewards

    choice = choose_strength(rewards_at, STRENGTHS, corpus, corpus.folds == VALIDATION, given=given, from_top=True)
    result, vae, features = at(choice.strength)
    dependence = latent_dependence(result.z_c, corpus.surrogates, corpus.validation.examples())
    latents = check_latents(vae, features, stages.decoder_ids, corpus) if vae and stages.decoder_ids else None
    notes += [*(latents.lines() if latents else ()), *separation_warnings(corpus, stages.features)]
    notes += dependence_warnings(dependence, choice.strength, len(corpus.validation))
    found = {"settings": {"strength": choice.strength}, "choice": choice, "dependence": dependence, "details": latents}
    return result, vae, found | {"notes": notes}


def fixed_strength(stages: Stages) -> tuple[float | None, list[str]]:
    """The user's, or full strength with a note if the validation pairs cannot choose one."""
    options, corpus = stages.options, stages.corpus
    if options.strength is not None:
        return options.strength, []
    if options.tunes_backbone or stages.decoder is not None:
        return 1.0, ["Trained at full strength, as each further one would cost another long run of stage 1."]
    for each in () if corpus.has_own_validation else corpus.surrogates:
        if is_equal_within_pairs(each, corpus.validation):
            return 1.0, [
                f"Trained at full strength, as {each.name} is equal within each pair, so no pair can judge it."
            ]
    return None, []


def _on_annotators(stages: Stages, panel: Panel) -> tuple[Fitted, None, dict[str, Any]]:
    fields, backbone = stages.extractor.config.settings() | ENCODER, stages.extractor.backbone
    model, sharing = learn_shared_latents(stages.features, panel, fields, stages.runs, backbone)
    result = stages.stage_two(model, 0.0, "stage 2")
    found = summarise_annotators(sharing, panel.names, result.model, stages.features, stages.corpus)
    return result, None, {"settings": {}, "notes": found.lines(), "details": found}


def _examined(
    examination: Examination, name: str, fitted: Fitted, features: CachedFeatures, reader: Featuriser
) -> CardScorer:
    """Through the feature cache, so that models on one backbone read each text once."""
    scorer = CardScorer(fitted.model, reader.tokenizer)
    rewards = rewards_from(fitted.model, features(reader.token_ids(examination.corpus.examples)))
    examination.add(name, rewards.double().numpy(), scorer.describe())
    return scorer
