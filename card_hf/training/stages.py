"""Both stages of one `train` call, on a corpus whose features are cached."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import (
    TrainingArguments,
    set_seed,
)

from card_hf.data.corpus import Corpus, PairSet
from card_hf.data.examples import join
from card_hf.model.configuration_card import CardConfig
from card_hf.model.modeling_card import CardRewardModel
from card_hf.scoring.tokens import tokenize
from card_hf.training.arguments import CardVAETrainingArguments
from card_hf.training.callbacks import KeepBest
from card_hf.training.feature_cache import cached_features
from card_hf.training.methods import METHODS
from card_hf.training.offsets import fit_surrogate_reward
from card_hf.training.options import TrainOptions
from card_hf.training.pretrained import Pretrained
from card_hf.training.reward_trainer import CardRewardTrainer
from card_hf.training.rows import IndexedColumn
from card_hf.training.runs import run, set_length, shared_arguments
from card_hf.training.strength import hsic_share
from card_hf.training.vae_trainer import ROWS_FOR_STANDARDIZATION, CardVAETrainer
from card_hf.vae.configuration import CardVAEConfig
from card_hf.vae.modeling import CardVAE


@dataclass(frozen=True)
class Fit:
    model: CardRewardModel
    vae: CardVAE | None
    z_c: Tensor  # [examples, bias_free_size]
    rewards: Tensor  # [examples]


class Stages:
    """Extracts the corpus's features once, then fits any number of models on them."""

    def __init__(self, corpus: Corpus, pretrained: Pretrained, options: TrainOptions, output_dir: Path | None) -> None:
        self.corpus = corpus
        self.pretrained = pretrained
        self.options = options
        self.method = METHODS[options.method]
        self.output_dir = output_dir
        self.texts = [join(example.prompt, example.response, pretrained.tokenizer) for example in corpus.examples]
        self.token_ids = tokenize(pretrained.tokenizer, self.texts)
        self.features = cached_features(pretrained.reader, self.token_ids, options.cache_dir).features

    def fit_vanilla(self) -> Fit:
        set_seed(self.options.seed)
        reader = self.pretrained.reader
        model = CardRewardModel(CardConfig(**reader.config.settings()), reader.backbone).to(reader.device)
        texts = self.corpus.train.examples()
        model.latent_encoder.standardize.fit(self.features[texts[:: 1 + len(texts) // ROWS_FOR_STANDARDIZATION]])
        return self._stage_two("vanilla", model, None, self.features, self.corpus.train, None)

    def fit(self, strength: float) -> Fit:
        corpus, name = self.corpus, f"strength-{strength:g}"
        surrogates = torch.cat([surrogate.values for surrogate in corpus.surrogates], dim=1)
        twins = corpus.twins if strength > 0 else None
        vae = self._stage_one(name, surrogates, twins, strength)
        model = vae.to_reward_model()
        features = self.features
        if self.options.use_peft:
            features = cached_features(model, self.token_ids, self.options.cache_dir).features
        pairs = corpus.train if twins is None else corpus.train.with_twins(twins)
        offsets = strength * fit_surrogate_reward(surrogates, pairs) if self.method.uses_offsets else None
        return self._stage_two(name, model, vae, features, pairs, offsets)

    def _stage_one(self, name: str, surrogates: Tensor, twins: Tensor | None, strength: float) -> CardVAE:
        options, positions = self.options, self.corpus.stage_one
        vae = self._new_vae()
        tables: dict[str, Any] = {"surrogates": surrogates, "features": self.features}
        if options.use_peft:
            tables["input_ids"] = self.token_ids
        if self.pretrained.language_model_tokenizer is not None:
            tables["decoder_input_ids"] = tokenize(self.pretrained.language_model_tokenizer, self.texts)
        rows = {column: IndexedColumn(table, positions) for column, table in tables.items()}
        if twins is not None:
            text_column = "input_ids" if options.use_peft else "features"
            rows[f"twin_{text_column}"] = IndexedColumn(tables[text_column], twins[positions])

        with shared_arguments(f"stage1-{name}", options, self.output_dir) as shared:
            settings = shared | dict(self.method.vae_arguments)
            if options.vae_learning_rate is not None:
                settings["learning_rate"] = options.vae_learning_rate
            if options.vae_save_steps is not None:
                settings |= {"save_strategy": "steps", "save_steps": options.vae_save_steps, "save_total_limit": 2}
            args = CardVAETrainingArguments(
                **settings,
                per_device_train_batch_size=options.vae_per_device_train_batch_size,
                activation_checkpointing=options.gradient_checkpointing and options.use_peft,
                warmup_steps=0.07,
            )
            args.hsic_weight *= hsic_share(strength)
            args.twin_weight *= strength
            set_length(args, options.vae_max_steps, len(positions))
            vae = run(CardVAETrainer(vae, args, rows), resume=options.resume_from_checkpoint)
        if not options.use_peft:
            vae.attach_backbone(self.pretrained.reader.backbone)
        return vae.eval()

    def _new_vae(self) -> CardVAE:
        options, reader = self.options, self.pretrained.reader
        sizes = {"spurious_size": options.spurious_size}
        if options.bias_free_size is not None:
            sizes["bias_free_size"] = options.bias_free_size
        config = CardVAEConfig(
            **reader.config.settings() | dict(self.method.config) | sizes,
            surrogate_sizes=[surrogate.values.shape[1] for surrogate in self.corpus.surrogates],
        )
        set_seed(options.seed)
        if not options.use_peft:
            # A frozen backbone stays out of the trainer, and so out of its checkpoints and of DDP.
            config.text_config = None
            return CardVAE(config, language_model=self.pretrained.language_model)
        vae = CardVAE(config, copy.deepcopy(reader.backbone), self.pretrained.language_model)
        vae.add_lora(self.pretrained.lora)
        return vae

    def _stage_two(
        self,
        name: str,
        model: CardRewardModel,
        vae: CardVAE | None,
        features: Tensor,
        pairs: PairSet,
        offsets: Tensor | None,
    ) -> Fit:
        options = self.options
        z_c = _in_chunks(lambda chunk: model.encode(features=chunk).z_c, features, model.device)

        def rows(pair_set: PairSet) -> dict[str, Any]:
            explained = 0.0 if offsets is None else offsets[pair_set.chosen] - offsets[pair_set.rejected]
            return {
                "chosen_z_c": IndexedColumn(z_c, pair_set.chosen),
                "rejected_z_c": IndexedColumn(z_c, pair_set.rejected),
                "margin": pair_set.margin - explained,
            }

        set_seed(options.seed)
        heads = CardRewardModel(CardConfig(feature_size=z_c.shape[1], encoder_type="identity"))
        with shared_arguments(f"stage2-{name}", options, self.output_dir) as shared:
            args = TrainingArguments(
                **shared,
                learning_rate=options.learning_rate,
                per_device_train_batch_size=options.per_device_train_batch_size,
                per_device_eval_batch_size=4096,
                weight_decay=0.01,
                eval_strategy="steps",
            )
            set_length(args, options.max_steps, len(pairs))
            callbacks = [KeepBest(heads.score)]
            trainer = CardRewardTrainer(heads, args, rows(pairs), rows(self.corpus.validation), callbacks=callbacks)
            heads = run(trainer)
        model.score.load_state_dict(heads.score.state_dict())
        rewards = _in_chunks(model.score, z_c, model.device)[:, 0]
        model.calibrate(rewards[self.corpus.train.examples()])
        return Fit(model.eval(), vae, z_c, _in_chunks(model.score, z_c, model.device)[:, 0])


@torch.no_grad()
def _in_chunks(function: Callable[[Tensor], Tensor], rows: Tensor, device: torch.device) -> Tensor:
    return torch.cat([function(chunk.to(device)).cpu() for chunk in rows.split(8192)])
