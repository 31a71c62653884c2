"""The small networks on top of the backbone. They stay in float32 whatever the rest of the model is cast to."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from transformers import initialization
from transformers.activations import ACT2FN

from .configuration_card import CardConfig

# Starting with a narrow posterior lets the means become informative before the KL term widens it.
INITIAL_LOG_VARIANCE = -4.0


class Latents(NamedTuple):
    z_c: Tensor  # [batch, bias_free_size]
    z_s: Tensor  # [batch, spurious_size]


class Float32Module(nn.Module):
    """Follows `.to(device)` but ignores `.half()` and `.to(dtype)`."""

    # torch has no public hook for a cast of a parent module. Were this one gone, only the weights would be rounded.
    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        def keep_dtype(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            return converted if converted.dtype == tensor.dtype else tensor.to(converted.device)

        return super()._apply(keep_dtype, *args, **kwargs)

    def reset_parameters(self) -> None:
        """Initialise this module's own tensors. Called by the model, which skips tensors that it has loaded."""


class Float32Linear(Float32Module):
    """A linear layer that ignores autocast. It is no `nn.Linear`, so PEFT's `all-linear` leaves it alone."""

    def __init__(self, input_size: int, output_size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(output_size, input_size, dtype=torch.float32))
        self.bias = nn.Parameter(torch.empty(output_size, dtype=torch.float32))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.weight.shape[1] ** -0.5
        initialization.uniform_(self.weight, -bound, bound)
        initialization.zeros_(self.bias)

    def forward(self, inputs: Tensor) -> Tensor:
        with torch.autocast(inputs.device.type, enabled=False):
            return nn.functional.linear(inputs.float(), self.weight.float(), self.bias.float())


def build_mlp(*sizes: int) -> nn.Sequential:
    """Linear layers through `sizes`, with LeakyReLU between them."""
    layers: list[nn.Module] = [Float32Linear(sizes[0], sizes[1])]
    for input_size, output_size in itertools.pairwise(sizes[1:]):
        layers += [nn.LeakyReLU(), Float32Linear(input_size, output_size)]
    return nn.Sequential(*layers)


class Standardizer(Float32Module):
    """Stored constants that centre and scale each column."""

    mean: Tensor
    std: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size, dtype=torch.float32))
        self.register_buffer("std", torch.ones(size, dtype=torch.float32))

    def reset_parameters(self) -> None:
        initialization.zeros_(self.mean)
        initialization.ones_(self.std)

    @torch.no_grad()
    def fit(self, values: Tensor) -> None:
        """Take the constants from `values`, `[rows, size]`. A constant column is only centred."""
        std, mean = torch.std_mean(values.float(), dim=0, correction=0)
        self.mean.copy_(mean)
        self.std.copy_(torch.where(std > 1e-5, std, 1.0))

    def forward(self, values: Tensor) -> Tensor:
        return (values.float() - self.mean) / self.std


class GaussianHead(nn.Module):
    """Mean and diagonal log-variance of one group of latents."""

    def __init__(self, config: CardConfig, size: int) -> None:
        super().__init__()
        hidden_sizes = [config.encoder_hidden_size] * 2 if config.encoder_type == "mlp" else []
        self.layers = build_mlp(config.feature_size, *hidden_sizes, 2 * size)

    @property
    def output(self) -> Float32Linear:
        """The last layer. The first half of its rows gives the means."""
        return cast(Float32Linear, self.layers[-1])

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_variance = self.layers(features).chunk(2, dim=-1)
        return mean, (log_variance + INITIAL_LOG_VARIANCE).clamp(-12.0, 6.0)


class HeadLayer(nn.Module):
    """The hidden layer of a source model's own head."""

    def __init__(self, size: int, activation: str, norm_eps: float | None) -> None:
        super().__init__()
        self.dense = Float32Linear(size, size)
        self.activation = ACT2FN[activation]
        self.norm_eps = norm_eps

    def forward(self, features: Tensor) -> Tensor:
        hidden: Tensor = self.activation(self.dense(features))
        return (
            hidden if self.norm_eps is None else nn.functional.layer_norm(hidden, hidden.shape[-1:], eps=self.norm_eps)
        )


class LatentEncoder(nn.Module):
    """The VAE's encoder q(z | T) over pooled features, with separate heads for z_c and z_s."""

    def __init__(self, config: CardConfig) -> None:
        super().__init__()
        self.head_layer: nn.Module = nn.Identity()
        if config.head_activation is not None:
            self.head_layer = HeadLayer(config.feature_size, config.head_activation, config.head_norm_eps)
        self.standardize = Standardizer(config.feature_size)
        self.normalizes = config.normalize_features
        self.is_identity = config.encoder_type == "identity"
        if not self.is_identity:
            self.bias_free = GaussianHead(config, config.bias_free_size)
            self.spurious = GaussianHead(config, config.spurious_size)

    def prepare(self, features: Tensor) -> Tensor:
        """What the heads read and the feature decoder reconstructs."""
        standardized = self.standardize(self.head_layer(features))
        if not self.normalizes:
            return standardized
        # A mean over more tokens is shorter, so the norm tells a text's length, and no linear map can hide that.
        return standardized * (standardized.square().mean(-1, keepdim=True) + 1e-6).rsqrt()

    def forward(self, features: Tensor) -> tuple[Latents, Latents]:
        """The posterior's means and log-variances for `features`, `[batch, feature_size]`."""
        standardized = self.prepare(features)
        if self.is_identity:
            nothing = standardized[:, :0]
            return Latents(standardized, nothing), Latents(torch.full_like(standardized, -torch.inf), nothing)
        mean_c, log_variance_c = self.bias_free(standardized)
        mean_s, log_variance_s = self.spurious(standardized)
        return Latents(mean_c, mean_s), Latents(log_variance_c, log_variance_s)


class RewardHead(nn.Module):
    """The paper's two-layer MLP on z_c, followed by the stored centring and scaling of the reward."""

    def __init__(self, config: CardConfig) -> None:
        super().__init__()
        self.layers = build_mlp(config.bias_free_size, config.reward_hidden_size, 1)
        self.calibration = Standardizer(1)

    def forward(self, z_c: Tensor) -> Tensor:
        if z_c.ndim != 2:
            # TRL's PPOTrainer calls `score` on the hidden states of the policy's token ids.
            raise ValueError("The reward MLP reads [batch, z_c]. For PPOTrainer, wrap the model in PPORewardAdapter.")
        return self.calibration(self.layers(z_c))
