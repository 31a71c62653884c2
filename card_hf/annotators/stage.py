"""Stage 1 without a surrogate: an encoder with a head for each annotator, split into shared and other latents."""

from typing import Any

from accelerate.utils import broadcast_object_list
from torch import Tensor, nn
from transformers import TrainingArguments, set_seed

from card_hf.annotators.heads import vote_loss
from card_hf.annotators.modeling import AnnotatorModel
from card_hf.annotators.sharing import Sharing, find_sharing
from card_hf.annotators.summary import summarise_annotators
from card_hf.annotators.votes import Panel, Votes
from card_hf.features.tables import in_chunks, spaced_sample
from card_hf.model.configuration_card import CardConfig
from card_hf.model.modeling_card import CardRewardModel
from card_hf.training.base_trainer import CardTrainer
from card_hf.training.batches import Batch, IndexedColumn
from card_hf.training.callbacks import KeepBest
from card_hf.training.global_batch import gather_rows
from card_hf.training.objective import Objective
from card_hf.training.recipe import Materials, Trained
from card_hf.training.runs import run, set_length, stage_one_arguments
from card_hf.training.stage_two import train_stage_two
from card_hf.training.stages import RunSettings

LEARNING_RATE = 3e-3
LENGTH = (3, 600)  # epochs, and the fewest steps
ENCODER: dict[str, Any] = {"encoder_type": "mlp", "encoder_hidden_size": 128, "normalize_features": True}


class AnnotatorTrainer(CardTrainer):
    """Minimises the negative log-likelihood of every annotator's votes under that annotator's head."""

    columns = ("chosen_features", "rejected_features", "annotator", "gap")
    term_names = ("votes",)

    def loss_terms(self, model: nn.Module, batch: Batch, is_real: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        gaps = batch.pop("gap", None)
        loss = gather_rows(is_real, vote_loss(model(**batch), gaps))[0].mean()
        return loss, {"votes": loss}


def train_on_annotators(given: Materials, panel: Panel) -> Trained:
    features, corpus, extractor = given.texts.features, given.corpus, given.extractor
    fields = extractor.config.settings() | ENCODER
    model, sharing = learn_shared_latents(features, panel, fields, given.run, extractor.backbone)
    result = train_stage_two(model, features, corpus, Objective("shared", corpus.train), given.run)
    found = summarise_annotators(sharing, panel.names, model, features, corpus)
    settings = {"annotator_column": given.run.options.annotator_column}
    return Trained(result, settings, found.lines(), details={"annotators": found})


def learn_shared_latents(
    features: Tensor,
    panel: Panel,
    fields: dict[str, Any],
    settings: RunSettings,
    backbone: nn.Module | None = None,
) -> tuple[CardRewardModel, Sharing]:
    """A model with an untrained reward MLP, whose z_c are the latents that all annotators use.

    `fields` are those of its `CardConfig`, apart from the latents' sizes.
    """

    def rows(votes: Votes) -> dict[str, Any]:
        return {
            "chosen_features": IndexedColumn(features, votes.pairs.chosen),
            "rejected_features": IndexedColumn(features, votes.pairs.rejected),
            "annotator": votes.annotator,
        } | ({} if votes.gaps is None else {"gap": votes.gaps})

    set_seed(settings.options.seed)
    # Assumption A4: there cannot be more independent latents than annotators.
    size = min(settings.options.annotator_latents, len(panel.names))
    sizes: dict[str, Any] = {"bias_free_size": size}
    model = AnnotatorModel(CardConfig(**fields | sizes), len(panel.names))
    texts = panel.train.pairs.examples()
    model.latent_encoder.standardize.fit(features[spaced_sample(texts)])
    with stage_one_arguments(settings, {"learning_rate": LEARNING_RATE}) as shared:
        args = TrainingArguments(**shared, eval_strategy="steps", per_device_eval_batch_size=4096, weight_decay=0.3)
        set_length(args, settings.options.vae_max_steps, len(panel.train.pairs), LENGTH)
        trainer = AnnotatorTrainer(
            model, args, rows(panel.train), rows(panel.validation), None, callbacks=[KeepBest(model)]
        )
        model = run(trainer)

    latents = in_chunks(model.eval().latents, features, args.device)
    chosen, rejected = (
        in_chunks(model.latent_encoder.prepare, features[spaced_sample(side)], args.device)
        for side in (panel.train.pairs.chosen, panel.train.pairs.rejected)
    )
    sharing = find_sharing(
        latents, panel.train, panel.validation, len(panel.names), settings.options.seed, chosen - rejected
    )
    sharing = broadcast_object_list([sharing])[0]
    sizes = {"bias_free_size": sharing.shared.shape[1], "spurious_size": sharing.others.shape[1]}
    reward_model = CardRewardModel(CardConfig(**fields | sizes), backbone).to(args.device)
    model.split(reward_model.latent_encoder, sharing.shared, sharing.others, latents[texts].mean(0))
    return reward_model.eval(), sharing
