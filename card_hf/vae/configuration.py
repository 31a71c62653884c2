"""The stage 1 model's configuration."""

from typing import Any, ClassVar

from transformers import AutoConfig, PreTrainedConfig

from card_hf.errors import InputError
from card_hf.model.configuration_card import CardConfig


class CardVAEConfig(CardConfig):
    """A `CardConfig` with what only stage 1 needs.

    Args:
        surrogate_sizes: The width of each surrogate: 1 if binary or continuous, else its number of categories.
        language_model_config: The token decoder's language model. Without one the decoder reconstructs features.
        prefix_length: How many input embeddings the token decoder makes from z.
        decoder_vocabulary: The token ids that the token decoder chooses among, beside a batch's own. With them, z also
            shifts their logits. Without them it reads the prefix alone, and chooses among all.
        prior_hidden_size: Hidden width of the MLP that makes the flows' parameters.
        prior_units, prior_layers: Sigmoids in each layer of a flow, and its layers. With none the prior is Gaussian.
        lora: The `LoraConfig` of the backbone's adapter, as `CardVAE.add_lora` stores it.
    """

    model_type = "card_vae"
    sub_configs: ClassVar[dict[str, Any]] = {"text_config": AutoConfig, "language_model_config": AutoConfig}
    # `register_for_auto_class` on the parent must not make saving copy this file, which needs the whole package.
    _auto_class = None

    def __init__(
        self,
        text_config: PreTrainedConfig | dict[str, Any] | None = None,
        *,
        surrogate_sizes: list[int] | None = None,
        language_model_config: PreTrainedConfig | dict[str, Any] | None = None,
        prefix_length: int = 4,
        decoder_vocabulary: list[int] | None = None,
        prior_hidden_size: int = 64,
        prior_units: int = 4,
        prior_layers: int = 1,
        lora: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        if kwargs.get("encoder_type") == "identity":
            raise ValueError("A VAE needs a linear or an mlp encoder.")
        if isinstance(language_model_config, dict):
            language_model_config = AutoConfig.for_model(**language_model_config)
        self.surrogate_sizes = [1] if surrogate_sizes is None else surrogate_sizes
        self.language_model_config = language_model_config
        self.prefix_length = prefix_length
        self.prior_hidden_size = prior_hidden_size
        self.prior_units = prior_units
        self.prior_layers = prior_layers
        self.decoder_vocabulary = decoder_vocabulary
        self.lora = lora
        super().__init__(text_config=text_config, **kwargs)

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        if (kind := config_dict.get("model_type", cls.model_type)) != cls.model_type:
            raise InputError(
                f"This is a {kind} model, not a CardVAE. To start one on a backbone, use CardVAE.from_backbone."
            )
        return super().from_dict(config_dict, **kwargs)

    @property
    def latent_size(self) -> int:
        return self.bias_free_size + self.spurious_size
