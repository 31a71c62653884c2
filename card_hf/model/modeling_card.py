"""The reward model: backbone, pooling, the VAE's encoder and the reward MLP."""

import os
import shutil
import tempfile
import warnings
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from huggingface_hub import CommitInfo, HfApi
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase
from transformers.modeling_outputs import SequenceClassifierOutput

from .backbones import blocks_of, describe_backbone, loading_whole, read, without_pooler
from .configuration_card import CardConfig
from .heads import Float32Module, LatentEncoder, Latents, RewardHead
from .windows import in_batches, split_into_windows

# `register_for_auto_class` would record a single class.
AUTO_MAP = {
    "AutoConfig": "configuration_card.CardConfig",
    "AutoModel": "modeling_card.CardRewardModel",
    "AutoModelForSequenceClassification": "modeling_card.CardRewardModel",
}
# Left beside a CARD model by an earlier one, these could be loaded in its place.
OTHER_MODELS_FILES = [
    "adapter_config.json",
    "adapter_model.*",
    "value_head.*",
    "reward_format.json",
    "debias_record.json",
]
WEIGHTS = ["model*.safetensors*", "pytorch_model*.bin*"]
PUSH_OPTIONS = ("private", "token", "max_shard_size", "commit_message", "create_pr")


def is_trainable(module: nn.Module | None) -> bool:
    return module is not None and any(parameter.requires_grad for parameter in module.parameters())


class CardPreTrainedModel(PreTrainedModel):
    """What both stages share: tokens to pooled features to latents."""

    config_class = CardConfig
    base_model_prefix = "backbone"
    supports_gradient_checkpointing = True
    # The backbone checks for itself which attention it supports.
    _supports_sdpa = True
    _supports_flash_attn = True
    _supports_flex_attn = True
    _frozen_modules: ClassVar[tuple[str, ...]] = ("backbone",)

    def __init__(self, config: CardConfig, backbone: PreTrainedModel | None = None) -> None:
        super().__init__(config)
        if backbone is None and config.text_config is not None:
            backbone = AutoModel.from_config(config.text_config)
            backbone = backbone if config.pooling == "pooler" else without_pooler(backbone)
        self.backbone = backbone
        # RewardTrainer turns checkpointing on by default, which fails unless some module has this switch.
        self.gradient_checkpointing = False
        self.latent_encoder = LatentEncoder(config)

    @classmethod
    @loading_whole()
    def from_backbone(
        cls,
        backbone: str | PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase | None = None,
        *,
        dtype: torch.dtype | str = torch.float32,
        max_length: int | None = None,
        **settings: Any,
    ) -> Self:
        """Put untrained heads on a pretrained backbone, given as an id, a folder or a model.

        `dtype` applies to a backbone that is loaded here. `max_length` narrows the window, and `settings` are fields
        of the config.
        """
        if not isinstance(backbone, PreTrainedModel):
            backbone = AutoModel.from_pretrained(backbone, dtype=dtype)
        if isinstance(backbone, CardPreTrainedModel):
            raise ValueError(f"{backbone.name_or_path} is a CARD model, not a backbone.")
        if any(hasattr(weight, "ds_id") for weight in backbone.parameters()):
            raise ValueError("ZeRO-3 has split this backbone. Pass its name, or load it before any TrainingArguments.")
        if tokenizer is None:
            tokenizer = AutoTokenizer.from_pretrained(backbone.name_or_path)
        backbone = without_pooler(backbone.base_model)
        described = describe_backbone(backbone, tokenizer)
        if max_length is not None:
            described["window_size"] = min(max_length, described["window_size"])
        return cls(cls.config_class(**described | settings), backbone).eval()

    @classmethod
    @loading_whole()
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Any:
        wants_info = kwargs.pop("output_loading_info", False)
        model, info = super().from_pretrained(*args, **kwargs, output_loading_info=True)
        if info["missing_keys"] and isinstance(model, CardRewardModel) and not wants_info:
            raise ValueError(f"it lacks weights, such as {min(info['missing_keys'])}, so its scores would be random.")
        # Loading makes every parameter trainable again.
        model.freeze()
        return (model, info) if wants_info else model

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        folder, pushes = Path(save_directory), kwargs.pop("push_to_hub", False)
        # First, as a model with an adapter of its own is saved under these very names.
        for path in [path for pattern in OTHER_MODELS_FILES for path in folder.glob(pattern)]:
            path.unlink(missing_ok=True)
        super().save_pretrained(save_directory, *args, **kwargs)
        # safetensors writes for the owner alone, and a serving account must read the weights as it does the config.
        for weights in folder.glob("*.safetensors") if (folder / "config.json").exists() else ():
            shutil.copymode(folder / "config.json", weights)
        if pushes and kwargs.get("is_main_process", True):
            options = {name: kwargs[name] for name in PUSH_OPTIONS if name in kwargs}
            self.push_to_hub(kwargs.get("repo_id", folder.name), **options)

    def push_to_hub(
        self,
        repo_id: str,
        *,
        private: bool | None = None,
        token: str | None = None,
        max_shard_size: int | str = "50GB",
        tags: list[str] | str | None = None,
        **commit: Any,
    ) -> CommitInfo:
        """As for any model, but the commit also removes an earlier one, and `private` refuses a public repository."""
        # Imported here, so that a saved model still loads if transformers moves it.
        from transformers.utils.hub import create_and_tag_model_card

        api = HfApi(token=token)
        repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
        if private and not api.model_info(repo_id).private:
            raise ValueError(f"{repo_id} exists and is public. Make it private first, or choose another name.")
        if (branch := commit.get("revision")) and not branch.startswith("refs/") and not commit.get("create_pr"):
            api.create_branch(repo_id, branch=branch, exist_ok=True)
        tags = [*(self.model_tags or ()), *([tags] if isinstance(tags, str) else tags or ())]
        with tempfile.TemporaryDirectory() as folder:
            self.save_pretrained(folder, max_shard_size=max_shard_size)
            create_and_tag_model_card(repo_id, tags or None, token=token).save(Path(folder, "README.md"))
            stale = OTHER_MODELS_FILES + WEIGHTS
            return api.upload_folder(repo_id=repo_id, folder_path=folder, delete_patterns=stale, **commit)

    def post_init(self) -> None:
        super().post_init()
        self._no_split_modules = blocks_of(self)

    def init_weights(self) -> None:
        """Each part has drawn its own weights. The default would redraw a layer that the user put in the backbone."""

    def freeze(self) -> None:
        """Stop the gradients of the parts that this stage must not change."""
        for name, module in self.named_modules():
            if name in self._frozen_modules:
                module.requires_grad_(False)

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, Float32Module):
            module.reset_parameters()

    def get_input_embeddings(self) -> nn.Module | None:
        return None if self.backbone is None else self.backbone.get_input_embeddings()

    def set_input_embeddings(self, value: nn.Module) -> None:
        self.require_backbone().set_input_embeddings(value)

    def features(self, input_ids: Tensor, attention_mask: Tensor | None = None, **kwargs: Any) -> Tensor:
        """Pooled float32 features, `[batch, feature_size]`. A long text's windows are averaged by token count."""
        backbone = self.require_backbone()
        if attention_mask is None:
            attention_mask = torch.ones_like(input_ids)
        windows = split_into_windows(input_ids, attention_mask, self.config)

        # GRPO never calls `.eval()` on a reward model, so a frozen backbone turns its own dropout off.
        learning = is_trainable(backbone)
        if backbone.training != (self.training and learning):
            backbone.train(self.training and learning)
        # A sharded backbone must be called equally often by every process.
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        total = torch.zeros(len(input_ids), self.config.feature_size, dtype=torch.float32, device=input_ids.device)
        wanted = self.config.pooling != "pooler" and list(self.config.feature_layers)
        most_tokens = getattr(backbone, "max_batch_tokens", None)
        for batch in [windows] if is_distributed else in_batches(windows, self.config, most_tokens):
            with torch.set_grad_enabled(learning and torch.is_grad_enabled()):
                outputs = read(backbone, batch.input_ids, batch.attention_mask, wanted)
            if self.config.pooling == "pooler":
                pooled = outputs.pooler_output.to(total)
            else:
                layers = (outputs.hidden_states[index] for index in self.config.feature_layers)
                pooled = torch.cat([self._pool(states, batch.attention_mask).to(total) for states in layers], dim=1)
            total = total.index_add(0, batch.row, pooled * batch.share[:, None])
        return total

    def encode(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        *,
        features: Tensor | None = None,
        **kwargs: Any,
    ) -> Latents:
        """The posterior means `(z_c, z_s)` of token ids, or of ready `features`."""
        means, _ = self.latent_encoder(self._given_features(input_ids, attention_mask, features))
        return means

    def _given_features(
        self, input_ids: Tensor | None, attention_mask: Tensor | None, features: Tensor | None
    ) -> Tensor:
        if input_ids is not None:
            return self.features(input_ids, attention_mask)
        if features is None:
            raise ValueError("Pass input_ids or features.")
        device = self.latent_encoder.standardize.mean.device
        return features if device.type == "meta" else features.to(device)

    def _pool(self, states: Tensor, mask: Tensor) -> Tensor:
        if self.config.pooling == "first":
            return states[:, 0].float()
        # With a device map, layers are on several devices.
        mask = mask.to(states.device)
        lengths = mask.sum(1)
        if self.config.pooling == "last":
            return states[torch.arange(len(states), device=states.device), lengths - 1].float()
        return states.float().masked_fill(mask[..., None] == 0, 0.0).sum(1) / lengths[:, None]

    def require_backbone(self) -> PreTrainedModel:
        if self.backbone is None:
            raise ValueError("This model has no backbone, so it reads ready features and no tokens.")
        return self.backbone


class CardRewardModel(CardPreTrainedModel):
    """A reward model whose MLP reads only the bias-free latents z_c (Ng et al., arXiv:2510.23751).

    Only the reward MLP, `score`, is trainable by default: anything else would undo stage 1.
    """

    # Tells `Trainer` that the loss is a mean, which it must divide by the steps of accumulation.
    accepts_loss_kwargs = False
    _frozen_modules = ("backbone", "latent_encoder")

    def __init__(self, config: CardConfig, backbone: PreTrainedModel | None = None) -> None:
        super().__init__(config, backbone)
        self.score = RewardHead(config)
        self.post_init()
        self.freeze()
        config.auto_map = dict(AUTO_MAP)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        *,
        features: Tensor | None = None,
        z_c: Tensor | None = None,
        labels: Tensor | None = None,
        **kwargs: Any,
    ) -> SequenceClassifierOutput:
        """Rewards as `.logits`, `[batch, 1]`, from token ids, ready `features` or ready `z_c`.

        With `labels`, one number for each text, `.loss` is their mean squared error, as in a stock regression model.
        Other arguments, such as `token_type_ids` and `use_cache`, are accepted and cannot change a score.
        """
        if z_c is None:
            z_c = self.encode(input_ids, attention_mask, features=features).z_c
            if self.training and z_c.requires_grad and not self.latent_encoder.is_identity:
                warnings.warn(
                    "The backbone or the encoder is being trained in stage 2, where nothing keeps z_c independent of "
                    "the surrogates, so the bias can return. Train only `score`, or use LoRA in stage 1.",
                    stacklevel=1,
                )
        rewards = self.score(z_c)
        loss = None if labels is None else nn.functional.mse_loss(rewards, labels.to(rewards).view_as(rewards))
        return SequenceClassifierOutput(loss=loss, logits=rewards)

    def calibrate(self, rewards: Tensor | list[float]) -> None:
        """Store constants under which `rewards`, as this model gives them now, have mean 0 and deviation 1."""
        calibration = self.score.calibration
        current = torch.as_tensor(rewards, dtype=torch.float32, device=calibration.mean.device).reshape(-1, 1)
        if len(current) < 2 or not current.isfinite().all():
            raise ValueError("Calibration needs at least two rewards, all finite.")
        calibration.fit(current * calibration.std + calibration.mean)


CardConfig.register_for_auto_class()
CardRewardModel.register_for_auto_class("AutoModel")
