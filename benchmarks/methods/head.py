"""Stage 2's MLP, schedule and early stopping, in a plain loop to which a peer can add its own loss."""

import copy
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from card_hf import CardConfig
from card_hf.data.pairs import PairSet
from card_hf.model.heads import build_mlp
from card_hf.training.arguments import DECAY_PER_RUN, FROM_SCRATCH
from card_hf.training.objective import bradley_terry_loss
from card_hf.training.options import DEFAULT_STEPS
from card_hf.training.runs import LOGGED_SHARE

# Of the network, and of a batch's positions and outputs, each [chosen and rejected, pairs, ...].
Penalty = Callable[[nn.Sequential, Tensor, Tensor], Tensor]


def fit_head(
    features: Tensor,
    pairs: PairSet,
    validation: PairSet,
    seed: int,
    penalty: Penalty | None = None,
    outputs: int = 1,
    owners: tuple[Tensor, Tensor] | None = None,
) -> nn.Sequential:
    """Bradley-Terry on the sum of the outputs. It stops where the validation loss, penalty included, is lowest.

    With `owners`, each training and validation pair is judged by one output alone.
    """
    torch.manual_seed(seed)
    network = build_mlp(features.shape[1], CardConfig().reward_hidden_size, outputs)
    rate, size = DEFAULT_STEPS["head"]
    epochs, fewest_steps = FROM_SCRATCH
    steps = max(fewest_steps, epochs * math.ceil(len(pairs) / size))
    optimizer = torch.optim.AdamW(network.parameters(), rate, weight_decay=DECAY_PER_RUN / (rate * steps), fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    batches = [
        rows for _ in range(math.ceil(steps * size / len(pairs))) for rows in torch.randperm(len(pairs)).split(size)
    ]

    def loss(pair_set: PairSet, rows: Tensor) -> Tensor:
        positions = torch.stack([pair_set.chosen[rows], pair_set.rejected[rows]])
        rewards = network(features[positions])
        judged = (
            rewards.sum(2) if owners is None else rewards[:, range(len(rows)), owners[pair_set is validation][rows]]
        )
        fit = bradley_terry_loss(judged[0] - judged[1]).mean()
        return fit if penalty is None else fit + penalty(network, positions, rewards)

    lowest, best = math.inf, network
    for step, rows in enumerate(batches[:steps], start=1):
        optimizer.zero_grad()
        loss(pairs, rows).backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if step % math.ceil(steps * LOGGED_SHARE) == 0:
            with torch.no_grad():
                parts = torch.arange(len(validation)).split(2 * size)
                held_out = sum(len(part) * float(loss(validation, part)) for part in parts)
            if held_out < lowest:
                lowest, best = held_out, copy.deepcopy(network)
    return best.requires_grad_(False)
