"""The prior p(z | S): deep sigmoidal flows over a fully connected DAG, z_c first."""

import math

import torch
from normflows.distributions import DiagGaussian
from normflows.flows import Flow
from normflows.nets.made import MaskedLinear
from torch import Tensor
from torch.nn.functional import leaky_relu, log_softmax, logsigmoid, softplus
from transformers import initialization

from card_hf.model.heads import Float32Module

UNIT_SLOPE = math.log(math.e - 1)  # softplus(UNIT_SLOPE) = 1


def sigmoidal_transform(z: Tensor, parameters: Tensor) -> tuple[Tensor, Tensor]:
    """One layer of a deep sigmoidal flow (Huang et al., 2018): y = logit(sum_k w_k sigmoid(a_k z + b_k)).

    Takes `z`, `[batch, latents]`, and unconstrained (a, b, w), `[3, units, batch, latents]`.
    Returns y and log dy/dz, both shaped like `z`. Sums run in log space, which keeps the tails finite.
    """
    slope = softplus(parameters[0] + UNIT_SLOPE) + 1e-4
    log_weight = log_softmax(parameters[2], dim=0)
    inner = slope * z + parameters[1]
    log_rising = logsigmoid(inner)
    log_falling = log_rising - inner
    log_sum = torch.logsumexp(log_weight + log_rising, dim=0)
    log_complement = torch.logsumexp(log_weight + log_falling, dim=0)
    log_sum_derivative = torch.logsumexp(log_weight + log_rising + log_falling + slope.log(), dim=0)
    return log_sum - log_complement, log_sum_derivative - log_sum - log_complement


class ParentConditioner(Float32Module):
    """An MLP that makes every latent's flow parameters from its parents, in one masked pass.

    The nodes are ordered z_c, S, z_s, and each sees the nodes before it. So S reaches z_s's conditionals alone.
    """

    def __init__(
        self, bias_free_size: int, spurious_size: int, surrogate_size: int, hidden_size: int, outputs_per_latent: int
    ) -> None:
        super().__init__()
        surrogate_rank = bias_free_size + 1
        ranks = [*range(1, surrogate_rank), *range(surrogate_rank + 1, surrogate_rank + 1 + spurious_size)]
        # Half of the hidden units sit at or after S, however many latents come before it.
        early = torch.linspace(1, bias_free_size, hidden_size // 2, device="cpu")
        late = torch.linspace(surrogate_rank, ranks[-1] - 1, hidden_size - len(early), device="cpu")
        self.input_ranks = ranks + [surrogate_rank] * surrogate_size
        self.hidden_ranks = torch.cat([early, late]).round().long().tolist()
        self.output_ranks = ranks * outputs_per_latent
        self.hidden = self._masked_layer(len(self.input_ranks), hidden_size)
        self.output = self._masked_layer(hidden_size, len(self.output_ranks))
        self.reset_parameters()

    @staticmethod
    def _masked_layer(input_size: int, output_size: int) -> MaskedLinear:
        # normflows cannot build its layers on the meta device. `reset_parameters` replaces this mask with the DAG's.
        with torch.device("cpu"):
            degrees = torch.zeros(input_size)
            return MaskedLinear(degrees, output_size, 1, random_mask=False, is_output=False).float()

    def reset_parameters(self) -> None:
        inputs, hidden, outputs = (
            torch.tensor(ranks, device="cpu") for ranks in (self.input_ranks, self.hidden_ranks, self.output_ranks)
        )
        initialization.copy_(self.hidden.mask, hidden[:, None] >= inputs)
        initialization.copy_(self.output.mask, outputs[:, None] > hidden)
        initialization.normal_(self.hidden.weight, std=len(inputs) ** -0.5)
        initialization.zeros_(self.hidden.bias)
        # Close to the identity flow, with enough noise for the sigmoids of one latent to part.
        initialization.normal_(self.output.weight, std=1e-3)
        initialization.normal_(self.output.bias, std=0.1)

    def forward(self, z: Tensor, surrogates: Tensor) -> Tensor:
        """`[batch, outputs_per_latent, latents]`"""
        parameters = self.output(leaky_relu(self.hidden(torch.cat([z, surrogates], dim=1))))
        return parameters.view(len(z), -1, z.shape[1])


class DeepSigmoidalFlow(Flow):
    """Maps latents to their noise, eps_i = tau_i(z_i; MLP(parents of z_i)). It has no closed-form inverse."""

    def __init__(
        self, bias_free_size: int, spurious_size: int, surrogate_size: int, *, hidden_size: int, units: int, layers: int
    ) -> None:
        super().__init__()
        self.parameter_shape = (layers, 3, units)
        self.conditioner = ParentConditioner(
            bias_free_size, spurious_size, surrogate_size, hidden_size, math.prod(self.parameter_shape)
        )

    def elementwise(self, z: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        """The noise and the log of the Jacobian's diagonal, both `[batch, latents]`."""
        parameters = self.conditioner(z, context).transpose(0, 1).unflatten(0, self.parameter_shape).contiguous()
        log_derivative = torch.zeros_like(z)
        for layer_parameters in parameters:
            z, layer_log_derivative = sigmoidal_transform(z, layer_parameters)
            log_derivative = log_derivative + layer_log_derivative
        return z, log_derivative

    def forward(self, z: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        """The noise and the log-determinant, `[batch]`: the Jacobian is triangular."""
        noise, log_derivative = self.elementwise(z, context)
        return noise, log_derivative.sum(1)


class FlowPrior(Float32Module):
    """log p(z | S) = log N(eps; 0, I) + log |det d eps / d z|. With no layers it is the standard normal."""

    def __init__(
        self, bias_free_size: int, spurious_size: int, surrogate_size: int, *, hidden_size: int, units: int, layers: int
    ) -> None:
        super().__init__()
        sizes = {"hidden_size": hidden_size, "units": units, "layers": layers}
        self.flow = DeepSigmoidalFlow(bias_free_size, spurious_size, surrogate_size, **sizes) if layers else None
        self.base = DiagGaussian(bias_free_size + spurious_size, trainable=False).float()

    def reset_parameters(self) -> None:
        initialization.zeros_(self.base.loc)
        initialization.zeros_(self.base.log_scale)

    def forward(self, z: Tensor, surrogates: Tensor) -> Tensor:
        """The log-density, `[batch]`, of `z = [z_c, z_s]` given `surrogates`, `[batch, surrogate_size]`."""
        with torch.autocast(z.device.type, enabled=False):
            noise, log_determinant = (z.float(), 0.0) if self.flow is None else self.flow(z.float(), surrogates.float())
            return self.base.log_prob(noise) + log_determinant
