"""The reward model's configuration."""

import inspect
import os
from dataclasses import field
from typing import Any, ClassVar

from transformers import AutoConfig, PreTrainedConfig

FORMAT_VERSION = 2
DEFAULT_WINDOW_SIZE = 512
POOLINGS = ("mean", "last", "first", "pooler")
ENCODER_TYPES = ("linear", "mlp", "identity")


class CardConfig(PreTrainedConfig):
    """Configuration of a `CardRewardModel`. `CardRewardModel.from_backbone` fills in what concerns the backbone.

    Args:
        text_config: The backbone's config. Without one the model reads ready features only.
        feature_size: Width of the pooled features. Derived from the backbone where there is one.
        feature_layers: The hidden states that are pooled and concatenated; 0 is the embeddings, -1 the last layer.
        pooling: `"mean"` over a window's tokens, its `"first"` or `"last"` token, or the backbone's own `"pooler"`.
        window_size: The most tokens, boundary tokens included, that the backbone reads at once.
        prefix_token_ids, suffix_token_ids: The boundary tokens put around every window.
        leading_token_ids, trailing_token_ids: Tokens that are not text when they open or close an input.
        padding_token_id: Fills the masked end of a window.
        normalize_features: Scale each text's standardised features to a mean square of 1 before encoding them.
        encoder_type: What maps features to latents: `"linear"`, `"mlp"`, or `"identity"` for a vanilla reward model.
        encoder_hidden_size: Hidden width of an `"mlp"` encoder.
        bias_free_size, spurious_size: Widths of z_c and z_s.
        reward_hidden_size: Hidden width of the reward MLP.
        backbone_name: Where the backbone came from, for the model card.
        training_summary: Settings and held-out figures of the `train` call that made the model, for the model card.
        response_guard: What `CardScorer` does about odd characters in a response: `"none"`, `"tokens"` or `"all"`.
        as_chat: `CardScorer` sends plain strings through the chat template, as a user's and an assistant's turn.
        chat_template_kwargs: What `CardScorer` passes to the chat template, unless a row has its own.
        head_activation: Features first pass a dense layer with this activation, as in a source model's head.
        head_norm_eps: And then a layer norm without weights, with this epsilon.
        format_version: Of the config that is read. Format 1 lacks only some fields, so it opens as format 2.
    """

    model_type = "card"
    sub_configs: ClassVar[dict[str, Any]] = {"text_config": AutoConfig}

    # transformers makes a dataclass of every config.
    text_config: Any = None
    feature_size: int = 768
    feature_layers: list[int] = field(default_factory=lambda: [-1])
    pooling: str = "mean"
    window_size: int = None  # type: ignore[assignment]
    prefix_token_ids: list[int] = field(default_factory=list)
    suffix_token_ids: list[int] = field(default_factory=list)
    leading_token_ids: list[int] = field(default_factory=list)
    trailing_token_ids: list[int] = field(default_factory=list)
    padding_token_id: int = 0
    normalize_features: bool = False
    encoder_type: str = "linear"
    encoder_hidden_size: int = 256
    bias_free_size: int = 256
    spurious_size: int = 8
    reward_hidden_size: int = 128
    backbone_name: str | None = None
    training_summary: dict[str, Any] | None = None
    format_version: int = FORMAT_VERSION
    as_chat: bool = False
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    head_activation: str | None = None
    head_norm_eps: float | None = None
    response_guard: str = "none"
    id2label: dict[int, str] = field(default_factory=lambda: {0: "reward"})
    label2id: dict[str, int] = field(default_factory=lambda: {"reward": 0})
    problem_type: str = "regression"  # keeps `pipeline` from applying a sigmoid

    def __post_init__(self, **kwargs: Any) -> None:
        if self.format_version > FORMAT_VERSION:
            raise ValueError(
                f"This model was saved in format version {self.format_version}, but this card_hf reads versions up to "
                f"{FORMAT_VERSION}. Upgrade card_hf."
            )
        self.format_version = FORMAT_VERSION
        if self.pooling not in POOLINGS:
            raise ValueError(f"pooling must be one of {POOLINGS}, not {self.pooling!r}.")
        if self.encoder_type not in ENCODER_TYPES:
            raise ValueError(f"encoder_type must be one of {ENCODER_TYPES}, not {self.encoder_type!r}.")

        if isinstance(self.text_config, dict):
            self.text_config = AutoConfig.for_model(**self.text_config)
        if self.text_config is not None:
            self.feature_size = self.text_config.get_text_config().hidden_size * len(self.feature_layers)
        if self.encoder_type == "identity":
            self.bias_free_size, self.spurious_size = self.feature_size, 0
        positions = getattr(self.text_config, "max_position_embeddings", None) or DEFAULT_WINDOW_SIZE
        self.window_size = min(positions, DEFAULT_WINDOW_SIZE) if self.window_size is None else self.window_size
        if self.window_capacity < 1:
            raise ValueError(f"A window of {self.window_size} tokens has no room for text beside its boundary tokens.")

        # The default, None, would reset the attention of a backbone that already uses `text_config`.
        super().__post_init__(**{"attn_implementation": {}} | kwargs)

    def to_dict(self) -> dict[str, Any]:
        """Without the folder that the backbone came from, since a saved config may be published."""
        fields: dict[str, Any] = super().to_dict()
        for owner, name in ((fields, "backbone_name"), (fields.get("text_config") or {}, "_name_or_path")):
            if os.path.isabs(place := owner.get(name) or "") or os.path.exists(place):
                del owner[name]
        return fields

    def settings(self) -> dict[str, Any]:
        """The arguments that build a `CardConfig` like this one."""
        return {name: getattr(self, name) for name in inspect.get_annotations(CardConfig) if name != "sub_configs"}

    @property
    def window_capacity(self) -> int:
        """How many tokens of text fit one window."""
        return self.window_size - len(self.prefix_token_ids) - len(self.suffix_token_ids)
