"""Stage 1 of a `train` call: from a corpus to an encoder, at any strength."""

import copy
from dataclasses import dataclass
from typing import Any

from accelerate.utils import broadcast_object_list
from transformers import set_seed

from card_hf.model.modeling_card import CardRewardModel
from card_hf.scoring.tokens import tokenize
from card_hf.training.arguments import CardVAETrainingArguments
from card_hf.training.rows import ROWS_PER_CHUNK, IndexedColumn, spaced_sample
from card_hf.training.runs import run, set_length, stage_one_arguments
from card_hf.training.vae_trainer import CardVAETrainer
from card_hf.training.workspace import Workspace
from card_hf.vae import linear_start
from card_hf.vae.configuration import CardVAEConfig
from card_hf.vae.modeling import CardVAE

# Epochs, and the fewest steps, for a VAE that only refines its linear start.
REFINING_LENGTH = (1, 60)


@dataclass(frozen=True)
class StageOne:
    vae: CardVAE
    start: linear_start.LinearSolution | None

    def reward_model(self, strength: float) -> CardRewardModel:
        """A model with an untrained reward MLP. Without a linear start, the strength acted in training."""
        model = self.vae.to_reward_model()
        if self.start is not None:
            linear_start.weaken(model.latent_encoder, self.start, strength)
        return model


def train_stage_one(work: Workspace) -> StageOne:
    options = work.options
    vae = _new_vae(work)
    start = _start_linearly(vae, work) if work.method.starts_linearly else None
    with stage_one_arguments(options, work.output_dir, work.method.vae_arguments) as settings:
        checkpointing = options.gradient_checkpointing and options.use_peft
        args = CardVAETrainingArguments(**settings, activation_checkpointing=checkpointing)
        if not work.has_adjustable_strength and options.strength is not None:
            args.hsic_weight *= options.strength
            args.twin_weight *= options.strength
        length = REFINING_LENGTH if work.has_adjustable_strength else ()
        set_length(args, options.vae_max_steps, len(work.corpus.stage_one), *length)
        vae = run(CardVAETrainer(vae, args, _rows(work)))
    if not options.use_peft:
        vae.attach_backbone(work.pretrained.reader.backbone)
    return StageOne(vae.eval(), start)


def _new_vae(work: Workspace) -> CardVAE:
    options, pretrained = work.options, work.pretrained
    settings = pretrained.reader.config.settings() | dict(work.method.config)
    settings["bias_free_size"] = options.bias_free_size or min(settings["bias_free_size"], settings["feature_size"])
    config = CardVAEConfig(
        **settings | {"spurious_size": options.spurious_size},
        surrogate_sizes=[surrogate.values.shape[1] for surrogate in work.corpus.surrogates],
    )
    set_seed(options.seed)
    if not options.use_peft:
        # A frozen backbone stays out of the trainer, and so out of its checkpoints and of DDP.
        config.text_config = None
        return CardVAE(config, language_model=pretrained.language_model)
    vae = CardVAE(config, copy.deepcopy(pretrained.reader.backbone), pretrained.language_model)
    vae.add_lora(pretrained.lora)
    return vae


def _start_linearly(vae: CardVAE, work: Workspace) -> linear_start.LinearSolution:
    positions, encoder, surrogates = work.corpus.stage_one, vae.latent_encoder, work.corpus.values()
    encoder.standardize.fit(work.features[spaced_sample(positions)])
    chunks = ((encoder.prepare(work.features[rows]), surrogates[rows]) for rows in positions.split(ROWS_PER_CHUNK))
    solution = linear_start.solve(chunks, vae.config.bias_free_size, vae.config.spurious_size)
    # Eigenvectors can differ in sign between machines.
    shared: linear_start.LinearSolution = broadcast_object_list([solution])[0]
    linear_start.start_from(vae, shared)
    return shared


def _rows(work: Workspace) -> dict[str, IndexedColumn]:
    corpus, decoder_tokenizer = work.corpus, work.pretrained.language_model_tokenizer
    tables: dict[str, Any] = {"surrogates": corpus.values(), "features": work.features}
    if work.options.use_peft:
        tables["input_ids"] = work.token_ids
    if decoder_tokenizer is not None:
        tables["decoder_input_ids"] = tokenize(decoder_tokenizer, work.texts())
    rows = {column: IndexedColumn(table, corpus.stage_one) for column, table in tables.items()}
    if corpus.twins is not None:
        text_column = "input_ids" if work.options.use_peft else "features"
        rows[f"twin_{text_column}"] = IndexedColumn(tables[text_column], corpus.twins[corpus.stage_one])
    return rows
