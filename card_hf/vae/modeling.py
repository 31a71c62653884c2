"""The stage 1 model."""

import atexit
import copy
import math
import shutil
import tempfile
from dataclasses import dataclass
from typing import Any, Self

import torch
from peft import LoraConfig
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import ModelOutput

from card_hf.data.templates import complete_tokenizer
from card_hf.errors import InputError
from card_hf.model.configuration_card import CardConfig
from card_hf.model.modeling_card import CardPreTrainedModel, CardRewardModel
from card_hf.vae.configuration import CardVAEConfig
from card_hf.vae.decoders import FeatureDecoder, TokenDecoder
from card_hf.vae.lora import adapter_parameters, inject_lora, lora_settings, merged_copy
from card_hf.vae.prior import FlowPrior


@dataclass
class CardVAEOutput(ModelOutput):
    reconstruction: Tensor | None = None  # [batch], -log p(T | z)
    kl: Tensor | None = None  # [batch], log q(z | T) - log p(z | S) at the sample
    z_c: Tensor | None = None  # [batch, bias_free_size], the posterior mean
    sampled_z_c: Tensor | None = None  # [batch, bias_free_size]
    twin_z_c: Tensor | None = None  # [batch, bias_free_size], the posterior mean of each text's edited twin


class CardVAE(CardPreTrainedModel):
    """The reward model's encoder with a decoder and the flow prior. `CardVAETrainer` holds the loss."""

    config_class = CardVAEConfig
    _auto_class = None
    _frozen_modules = ("backbone", "reconstructor.language_model")
    _keep_in_fp32_modules_strict = [  # noqa: RUF012
        "latent_encoder",
        "flow_prior",
        "reconstructor.projection",
        "reconstructor.layers",
        "lora_A",
        "lora_B",
    ]

    # Neither is part of the saved model. They pass on to `to_reward_model`, to name its tokenizer and seed its MLP.
    tokenizer: PreTrainedTokenizerBase | None = None
    head_seed: int | None = None

    def __init__(
        self,
        config: CardVAEConfig,
        backbone: PreTrainedModel | None = None,
        language_model: PreTrainedModel | None = None,
    ) -> None:
        if language_model is not None:
            config.language_model_config = language_model.config
        super().__init__(config, backbone)
        self.reconstructor = (
            FeatureDecoder(config) if config.language_model_config is None else TokenDecoder(config, language_model)
        )
        self.flow_prior = _new_prior(config)
        self.post_init()
        if config.lora is not None:
            inject_lora(self.require_backbone(), config.lora)
        self.freeze()

    @classmethod
    def from_backbone(
        cls, backbone: str | PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None = None, **settings: Any
    ) -> Self:
        name = backbone.name_or_path if isinstance(backbone, PreTrainedModel) else backbone
        tokenizer = tokenizer or AutoTokenizer.from_pretrained(name)
        model = super().from_backbone(backbone, tokenizer, **settings)
        model.tokenizer = complete_tokenizer(copy.deepcopy(tokenizer))
        return model

    @property
    def is_started(self) -> bool:
        """Whether a trainer has fitted the encoder's standardisation."""
        return bool(self.latent_encoder.standardize.mean.any())

    def expect_surrogates(self, sizes: list[int]) -> None:
        """Give an untrained model the prior for surrogates of these widths."""
        if sizes == self.config.surrogate_sizes:
            return
        if self.is_started:
            raise InputError(
                f"This VAE learnt with surrogates of the widths {self.config.surrogate_sizes}, not {sizes}."
            )
        self.config.surrogate_sizes = sizes
        self.flow_prior = _new_prior(self.config).to(self.device)

    def freeze(self) -> None:
        super().freeze()
        for parameter in adapter_parameters(self):
            parameter.requires_grad_(True)

    def add_lora(self, peft_config: LoraConfig) -> None:
        """Let the backbone adapt under the independence penalty. It is changed in place, and then needs token ids."""
        if self.config.lora is not None:
            raise ValueError("This model's backbone already has an adapter.")
        settings = lora_settings(peft_config)
        inject_lora(self.require_backbone(), settings)
        self.config.lora = settings

    def forward(
        self,
        surrogates: Tensor | None = None,
        features: Tensor | None = None,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        decoder_attention_mask: Tensor | None = None,
        twin_features: Tensor | None = None,
        twin_input_ids: Tensor | None = None,
        twin_attention_mask: Tensor | None = None,
        noise: Tensor | None = None,
        decoded: int | None = None,
    ) -> CardVAEOutput:
        """The ELBO's terms for each text.

        Args:
            surrogates: S, `[batch, sum(surrogate_sizes)]`. Without it there is only z_c.
            features, input_ids, attention_mask: The text, as pooled features or as tokens. Given both, the encoder
                reads the tokens, and `features` is the feature decoder's fixed target while the backbone learns.
            decoder_input_ids, decoder_attention_mask: The text in the token decoder's vocabulary.
            twin_features, twin_input_ids, twin_attention_mask: An edited twin of the text.
            noise: Standard normal draws for the reparameterisation, `[batch, latent_size]`. Sampled when absent.
            decoded: Give the ELBO's terms only for this many texts, the first ones. All get their z_c.
        """
        encoded = self._given_features(input_ids, attention_mask, features)
        means, log_variances = self.latent_encoder(encoded)
        if surrogates is None:
            return CardVAEOutput(z_c=means.z_c)
        mean, log_variance = torch.cat(means, dim=1), torch.cat(log_variances, dim=1)
        noise = torch.randn_like(mean) if noise is None else noise
        z = mean + noise * (0.5 * log_variance).exp()

        log_posterior = -0.5 * (noise.square() + log_variance + math.log(2 * math.pi)).sum(1)
        kl = log_posterior[:decoded] - self.flow_prior(z[:decoded], surrogates.view(len(z), -1)[:decoded])

        if isinstance(self.reconstructor, FeatureDecoder):
            target = encoded.detach() if features is None else features
            reconstruction = self.reconstructor(z[:decoded], self.latent_encoder.prepare(target[:decoded]))
        elif decoder_input_ids is None or decoder_attention_mask is None:
            raise ValueError("The token decoder needs decoder_input_ids and decoder_attention_mask.")
        else:
            reconstruction = self.reconstructor(
                z[:decoded], decoder_input_ids[:decoded], decoder_attention_mask[:decoded]
            )

        twin_z_c = None
        if twin_features is not None or twin_input_ids is not None:
            twin_z_c = self.encode(twin_input_ids, twin_attention_mask, features=twin_features).z_c
        return CardVAEOutput(reconstruction, kl, means.z_c, z[:, : self.config.bias_free_size], twin_z_c)

    def to_reward_model(self) -> CardRewardModel:
        """A model for stage 2: this backbone with any LoRA merged, a copy of this encoder and a new reward MLP."""
        backbone = self.backbone if self.config.lora is None else merged_copy(self.require_backbone())
        with torch.random.fork_rng([], enabled=self.head_seed is not None):
            if self.head_seed is not None:
                torch.default_generator.manual_seed(self.head_seed)
            model = CardRewardModel(CardConfig(**self.config.settings()), backbone)
        model.latent_encoder = copy.deepcopy(self.latent_encoder)
        # Where TRL's trainers look for the tokenizer.
        saved = self.name_or_path or self.config.backbone_name or ""
        model.config.name_or_path = saved if self.tokenizer is None else _folder_with(self.tokenizer)
        model.freeze()
        return model.to(self.device).eval()


def _new_prior(config: CardVAEConfig) -> FlowPrior:
    shape = {"hidden_size": config.prior_hidden_size, "units": config.prior_units, "layers": config.prior_layers}
    return FlowPrior(config.bias_free_size, config.spurious_size, sum(config.surrogate_sizes), **shape)


def _folder_with(tokenizer: PreTrainedTokenizerBase) -> str:
    """It lasts as long as the process. The backbone's own folder will not do: an encoder's has no end token."""
    folder = tempfile.mkdtemp(prefix="card-tokenizer-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    tokenizer.save_pretrained(folder)
    return folder
