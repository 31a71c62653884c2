"""Bring token ids from any entry point into one canonical form.

`RewardTrainer` sends `[CLS] text [SEP] [SEP]`, `pipeline` sends `[CLS] text [SEP]` and GRPO sends bare `text`, padded
on either side. All of them must get the same score, and none may be cut.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .configuration_card import CardConfig


class Windows(NamedTuple):
    input_ids: Tensor  # [windows, tokens], padded on the right
    attention_mask: Tensor  # [windows, tokens]
    row: Tensor  # [windows], the input row that each window comes from
    share: Tensor  # [windows], its share of that row's tokens


def text_mask(input_ids: Tensor, attention_mask: Tensor, config: CardConfig) -> Tensor:
    """Mark the text itself, without padding and without the boundary tokens at its two ends: `[batch, tokens]`."""
    attended = attention_mask.bool()
    opens = attended & ~torch.isin(input_ids, input_ids.new_tensor(config.leading_token_ids))
    closes = attended & ~torch.isin(input_ids, input_ids.new_tensor(config.trailing_token_ids))
    return attended & (opens.cumsum(1) > 0) & (closes.flip(1).cumsum(1).flip(1) > 0)


def split_into_windows(input_ids: Tensor, attention_mask: Tensor, config: CardConfig) -> Windows:
    """Cut each row's text into windows that fit the backbone, each with one set of boundary tokens."""
    prefix = input_ids.new_tensor(config.prefix_token_ids)
    suffix = input_ids.new_tensor(config.suffix_token_ids)
    is_text = text_mask(input_ids, attention_mask, config)
    row_lengths = is_text.sum(1)
    capacity = config.window_capacity

    windows_per_row = ((row_lengths + capacity - 1) // capacity).clamp(min=1)
    row = torch.repeat_interleave(windows_per_row)
    every_window = torch.arange(len(row), device=row.device)
    rank_in_row = every_window - (windows_per_row.cumsum(0) - windows_per_row)[row]
    lengths = (row_lengths[row] - rank_in_row * capacity).clamp(max=capacity)

    ends = len(prefix) + lengths
    # A backbone needs a token, so an empty text without boundary tokens is read as one of padding.
    attended = (ends + len(suffix)).clamp(min=1)
    positions = torch.arange(int(attended.max()), device=row.device)
    window_ids = input_ids.new_full((len(row), len(positions)), config.padding_token_id)
    window_ids[:, : len(prefix)] = prefix
    window_ids[(positions >= len(prefix)) & (positions < ends[:, None])] = input_ids[is_text]
    window_ids[every_window[:, None], ends[:, None] + positions[: len(suffix)]] = suffix

    window_mask = (positions < attended[:, None]).long()
    return Windows(window_ids, window_mask, row, lengths.clamp(min=1) / row_lengths[row].clamp(min=1))
