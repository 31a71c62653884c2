"""CARD's two stages as `train` runs them: the two trainers, on texts that the backbone has read once."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedModel, TrainingArguments, set_seed

from card_hf.commands.train.settings import TrainOptions
from card_hf.corpus.corpus import Corpus
from card_hf.errors import InputError, loading
from card_hf.features.tables import in_chunks, spaced_sample
from card_hf.model.configuration_card import CardConfig
from card_hf.model.modeling_card import CardPreTrainedModel, CardRewardModel
from card_hf.scoring.batching import limit_batches
from card_hf.scoring.card_scorer import default_dtype
from card_hf.training import vae_setup
from card_hf.training.arguments import CardVAETrainingArguments, for_a_head
from card_hf.training.comparisons import Comparisons, pair_rows, pair_values
from card_hf.training.head_trainer import HeadTrainer, latents_of
from card_hf.training.methods import METHODS, Method
from card_hf.training.rows import Table
from card_hf.training.runs import KEEPING_THE_BEST, Runs
from card_hf.training.sharding import join_processes, set_aside, sharing_weights
from card_hf.training.texts import Featuriser, TrainingTexts
from card_hf.training.tunable import let_learn, tuned_modules
from card_hf.training.vae_trainer import CardVAETrainer
from card_hf.vae.modeling import CardVAE

# Beside a token decoder, encoding cached features costs next to nothing, and a small sample would make HSIC noise.
TEXTS_FOR_HSIC = 1024


class Fitted(NamedTuple):
    model: CardRewardModel
    z_c: Tensor  # [examples, bias_free_size]
    rewards: Tensor  # [examples]


def load_parts(options: TrainOptions, texts: TrainingTexts) -> tuple[Featuriser, PreTrainedModel | None]:
    """The backbone, and the paper's decoder. Whatever can refuse them does so here, before any text is read."""
    method, device = METHODS[options.method], join_processes(options.use_cpu)
    name, dtype = options.backbone or method.backbone, options.dtype or default_dtype(device)
    extractor, tokenizer = vae_setup.load_backbone(name, None, dtype, max_length=options.max_length)
    if isinstance(extractor, CardVAE):
        raise InputError(f"{name} is a CARD model, not a backbone.")
    if options.tunes_backbone:
        tuned_modules(extractor.require_backbone(), options)
    reader = Featuriser(extractor.to(device), tokenizer, texts, options.max_batch_tokens)
    if not method.decodes_tokens:
        return reader, None
    with loading(options.decoder):
        decoder = AutoModelForCausalLM.from_pretrained(options.decoder, dtype=extractor.require_backbone().dtype)
    limit_batches(decoder, options.max_batch_tokens)
    return reader, decoder


@dataclass(frozen=True)
class Stages:
    """`token_ids`, `features` and `decoder_ids` have an entry for each example of the corpus."""

    options: TrainOptions
    runs: Runs
    method: Method
    corpus: Corpus
    extractor: CardPreTrainedModel
    token_ids: Sequence[Tensor]
    features: Tensor
    decoder: PreTrainedModel | None = None
    decoder_ids: Sequence[Tensor] | None = None

    @classmethod
    def read(
        cls, options: TrainOptions, runs: Runs, corpus: Corpus, reader: Featuriser, decoder: PreTrainedModel | None
    ) -> "Stages":
        token_ids = reader.token_ids(corpus.examples)
        decoded = decoder and vae_setup.decoder_ids(reader, corpus.examples, options.decoder, options.decoder_tokens)
        given = corpus, reader.scorer.model, token_ids, reader.features(token_ids)
        return cls(options, runs, METHODS[options.method], *given, decoder, decoded)

    def without_stage_one(self, **fields: Any) -> CardRewardModel:
        """A model whose z_c is the standardised features."""
        set_seed(self.options.seed)
        model = CardRewardModel(CardConfig(**self.extractor.config.settings() | fields), self.extractor.backbone)
        model.to(self.extractor.device).latent_encoder.standardize.fit(
            self.features[spaced_sample(self.corpus.train.examples())]
        )
        return model

    def stage_one(self, strength: float) -> CardVAE:
        options, vae, frozen = self.options, self._new_vae(), self.extractor.require_backbone()
        tables: dict[str, Table] = {"features": self.features}
        tables |= {"input_ids": self.token_ids} if options.tunes_backbone else {}
        tables |= {} if self.decoder_ids is None else {"decoder_input_ids": self.decoder_ids}
        rows = vae_setup.stage_one_rows(self.corpus, tables)
        with (
            self.runs.stage(f"stage 1 at strength {strength:g}", frozen if options.tunes_backbone else None) as shared,
            # A copy of the whole backbone learns, so the baseline's makes room.
            set_aside(frozen.parameters() if options.tune == "full" else ()),
        ):
            args = CardVAETrainingArguments(
                **shared | dict(self.method.vae_arguments),
                learning_rate=options.vae_learning_rate or CardVAETrainingArguments.learning_rate,
                max_steps=options.vae_max_steps or -1,
                per_device_train_batch_size=options.vae_per_device_train_batch_size,
            )
            if self.decoder is not None and not options.tunes_backbone:
                _enlarge_hsics_sample(args, len(rows))
            vae = self.runs.run(CardVAETrainer(vae, args, rows, strength=strength, starts_linearly=self.method.is_ours))
        vae.freeze()
        return vae

    def stage_two(self, model: CardRewardModel, strength: float, name: str, features: Tensor | None = None) -> Fitted:
        """`features` are those of `model`'s backbone, if stage 1 has changed it."""
        options, corpus, (rate, batch_size) = self.options, self.corpus, self.options.pace("head")
        z_c = latents_of(model, self.features if features is None else features)
        rows = Comparisons(corpus, z_c, strength, options.seed)
        held_out = pair_rows(z_c, corpus.validation, None, values=pair_values(corpus, corpus.validation))
        with self.runs.stage(name) as shared:
            args = TrainingArguments(
                **shared | KEEPING_THE_BEST,
                learning_rate=rate,
                per_device_train_batch_size=batch_size,
                max_steps=options.max_steps or -1,
            )
            args = for_a_head(args, len(rows))
            if options.weight_decay is not None:
                args.weight_decay = options.weight_decay
            model = self.runs.run(HeadTrainer(model, args, rows, held_out))
        return Fitted(model, z_c, in_chunks(model.score, z_c, model.device)[:, 0])

    def _new_vae(self) -> CardVAE:
        options, backbone = self.options, self.extractor.require_backbone()
        if options.tunes_backbone:
            # LoRA leaves the weights as they are, so the baseline's will do.
            backbone = (copy.deepcopy if options.tune == "full" else sharing_weights)(backbone)
        vae = vae_setup.new_vae(
            self.extractor,
            self.method,
            options.seed,
            backbone=backbone,
            language_model=self.decoder,
            bias_free_size=options.bias_free_size,
            spurious_size=options.spurious_size,
            surrogate_sizes=vae_setup.surrogate_sizes(self.corpus),
            decoder_vocabulary=self.decoder_ids and sorted({i for ids in self.decoder_ids for i in ids.tolist()}),
        )
        if options.tunes_backbone and (lora := let_learn(backbone, options)):
            vae.add_lora(lora)
        return vae


def _enlarge_hsics_sample(args: CardVAETrainingArguments, texts: int) -> None:
    """The batches are equal, as an epoch's short last one would be noise too."""
    args.decoded_batch_size, batches = (
        args.per_device_train_batch_size,
        max(texts // TEXTS_FOR_HSIC, 1) * args.world_size,
    )
    args.per_device_train_batch_size = max(args.decoded_batch_size, math.ceil(texts / batches))
