"""Bring token ids from any entry point into one canonical form.

`RewardTrainer` sends `[CLS] text [SEP] [SEP]`, `pipeline` sends `[CLS] text [SEP]` and GRPO sends bare `text`, padded
on either side. All of them must get the same score, and none may be cut.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .configuration_card import CardConfig

# A CPU is fastest while a batch's activations fit its cache; an accelerator wants large batches.
CPU_TOKENS_PER_BATCH = 512
ACCELERATOR_TOKENS_PER_BATCH = 32768


class Windows(NamedTuple):
    input_ids: Tensor  # [windows, tokens], padded on the right
    attention_mask: Tensor  # [windows, tokens]
    row: Tensor  # [windows], the input row that each window comes from
    share: Tensor  # [windows], its share of that row's tokens

    def select(self, index: Tensor) -> "Windows":
        """Those windows, without the padding that all of them have."""
        mask = self.attention_mask[index]
        width = int(mask.sum(1).max())
        return Windows(self.input_ids[index, :width], mask[:, :width], self.row[index], self.share[index])


def tokens_per_batch(device: torch.device, chosen: int | None = None) -> int:
    return chosen or (CPU_TOKENS_PER_BATCH if device.type == "cpu" else ACCELERATOR_TOKENS_PER_BATCH)


def text_mask(input_ids: Tensor, attention_mask: Tensor, config: CardConfig) -> Tensor:
    """Mark the text itself, without padding and without the boundary tokens at its two ends: `[batch, tokens]`."""
    attended = attention_mask.bool()
    opens = attended & ~torch.isin(input_ids, input_ids.new_tensor(config.leading_token_ids))
    closes = attended & ~torch.isin(input_ids, input_ids.new_tensor(config.trailing_token_ids))
    return attended & (opens.cumsum(1) > 0) & (closes.flip(1).cumsum(1).flip(1) > 0)


def split_into_windows(input_ids: Tensor, attention_mask: Tensor, config: CardConfig) -> Windows:
    """Cut each row's text into windows that fit the backbone, each with one set of boundary tokens.

    For inputs that fit one window, no shape depends on the data, so an accelerator is never waited for.
    """
    prefix = input_ids.new_tensor(config.prefix_token_ids)
    suffix = input_ids.new_tensor(config.suffix_token_ids)
    is_text = text_mask(input_ids, attention_mask, config)
    row_lengths = is_text.sum(1)
    batch, width = input_ids.shape
    # A backbone needs a token, so an empty text without boundary tokens is read as one of padding.
    span = max(min(width, config.window_capacity), 1)
    count = max(-(-width // span), 1)

    # The text moves to the left, and all else into a spare last column.
    text = input_ids.new_full((batch, count * span + 1), config.padding_token_id)
    text.scatter_(1, torch.where(is_text, is_text.cumsum(1) - 1, count * span), input_ids)
    text = text[:, :-1].reshape(batch * count, span)
    every_window = torch.arange(len(text), device=text.device)
    row, rank_in_row = every_window // count, every_window % count
    lengths = (row_lengths[row] - rank_in_row * span).clamp(0, span)

    room = text.new_full((len(text), len(suffix)), config.padding_token_id)
    window_ids = torch.cat([prefix.expand(len(text), -1), text, room], dim=1)
    ends = len(prefix) + lengths[:, None]
    window_ids.scatter_(1, ends + torch.arange(len(suffix), device=text.device), suffix.expand(len(text), -1))
    window_mask = torch.arange(window_ids.shape[1], device=text.device) < (ends + len(suffix)).clamp(min=1)
    windows = Windows(window_ids, window_mask.long(), row, lengths.clamp(min=1) / row_lengths[row].clamp(min=1))
    if count == 1 and text.device.type != "cpu":
        return windows
    return windows.select((lengths > 0) | (rank_in_row == 0))


def in_batches(windows: Windows, config: CardConfig, most_tokens: int | None = None) -> list[Windows]:
    """Long texts' full windows a few at a time, and their ends apart, which bounds the memory and the padding."""
    if windows.input_ids.shape[1] < config.window_size:
        return [windows]
    is_full = windows.attention_mask[:, -1].bool()
    size = max(tokens_per_batch(is_full.device, most_tokens) // config.window_size, 1)
    batches = [*is_full.nonzero()[:, 0].split(size), (~is_full).nonzero()[:, 0]]
    return [windows.select(batch) for batch in batches if len(batch)]
