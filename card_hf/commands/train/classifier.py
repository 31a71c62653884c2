"""`train --keep_architecture`: `CardRewardTrainer` on a stock classifier. A baseline would double the cost."""

import numpy as np
from peft import PeftModel
from transformers import AutoModelForSequenceClassification, PreTrainedModel, set_seed
from trl import RewardConfig

from card_hf.auditing.discovery import plan_for
from card_hf.auditing.labels import trusted_accuracies
from card_hf.checkpoints.loading import without_load_report
from card_hf.commands.conclusion import conclude, verdict_audit
from card_hf.commands.job import Job
from card_hf.debiasing.in_place import StockSaver
from card_hf.errors import InputError, loading
from card_hf.features.shared_work import shared_scoring
from card_hf.reporting.preview import preview_swaps
from card_hf.reporting.summary import Summary
from card_hf.scoring.batching import limit_batches
from card_hf.scoring.card_scorer import default_dtype
from card_hf.scoring.model_scorer import ModelScorer
from card_hf.training.methods import MINILM
from card_hf.training.reward_trainer import CardRewardTrainer
from card_hf.training.texts import TrainingTexts
from card_hf.training.tunable import let_learn
from card_hf.wording import counted


def train_classifier(job: Job) -> tuple[ModelScorer, None, None, Summary]:
    options, data = job.options, job.read(needs_labels=True)
    plan = plan_for(options.specs, data, options.data_seed)
    texts = TrainingTexts(data, plan, options, options.data_seed, options.cache_dir)
    examination, model = verdict_audit(job, data, plan, texts.corpus), _with_new_head(job)
    lora, dtype = let_learn(model, options), model.dtype
    job.destination.create_repository()
    notes = preview_swaps(texts.corpus)

    strength = 1.0 if options.strength is None else options.strength
    with job.runs.stage("classifier", model.base_model) as shared:
        max_length = options.max_length or RewardConfig.max_length
        args = job.runs.reward_config(shared, len(texts.corpus.train), max_length=max_length)
        trainer = CardRewardTrainer(model, args, texts, strength=strength, peft_config=lora)
        trained = job.runs.run(trainer)
    model = trained.merge_and_unload() if isinstance(trained, PeftModel) else trained
    for weight in model.requires_grad_(False).parameters():
        weight.data, weight.grad = weight.data.to(dtype), None
    assert trainer.scorer is not None
    scorer = ModelScorer(model, trainer.processing_class, trainer.scorer.format)
    scorer.saver = StockSaver()

    examination.add("debiased", examination.rewards(shared_scoring(scorer.score), scorer), scorer.describe())
    settings = job.recorded(dtype) | trainer.recorded_settings()
    if data.trusted:
        sides = [side for pair in data.trusted for side in pair.examples]
        rewards = shared_scoring(scorer.score)([each.prompt for each in sides], [each.response for each in sides])
        accuracy = trusted_accuracies(data.trusted, {"": np.array(rewards)})[""].accuracy
        notes = [
            f"Accuracy on {counted(accuracy.count, 'trusted pair')}: {accuracy}.",
            *plan.notes()[-1:] * plan.weighs_length,
            *notes,
        ]
    notes = [*job.runs.notes, *notes, *trainer.notes, f"It reads {scorer.describe()}."]
    return (
        scorer,
        None,
        None,
        conclude(job, scorer, data, texts.corpus, examination, plan, settings=settings, notes=notes),
    )


def _with_new_head(job: Job) -> PreTrainedModel:
    options, name = job.options, str(job.options.backbone or MINILM)
    set_seed(options.seed)
    with loading(name), without_load_report():
        given = {"dtype": options.dtype or default_dtype(job.device), "trust_remote_code": False}
        model, found = AutoModelForSequenceClassification.from_pretrained(
            name, num_labels=1, ignore_mismatched_sizes=True, output_loading_info=True, **given
        )
        # The head is new, and a pooler may be.
        drawn = {*found["missing_keys"], *(key for key, *_ in found["mismatched_keys"])}
        if lacking := [key for key in drawn if key.startswith(f"{model.base_model_prefix}.") and "pooler" not in key]:
            raise InputError(f"it lacks weights, such as {min(lacking)}.")
    limit_batches(model.base_model, options.max_batch_tokens)
    return model
