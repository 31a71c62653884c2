"""From texts to batches of token ids."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from card_hf.data.spool import Selection, TokenSpool, chunks
from card_hf.model.configuration_card import CardConfig
from card_hf.model.windows import text_mask, tokens_per_batch
from card_hf.scoring import prefix_plan
from card_hf.scoring.cpu_kernels import fast_linear_layers
from card_hf.scoring.prefix_cache import PrefixCache, can_share_prefixes

# Tokens whose keys and values wait for later texts. An 8B Llama needs 128 kB for each in bfloat16.
CPU_KEPT_TOKENS, ACCELERATOR_KEPT_TOKENS = 2048, 16384
# Below this share of the tokens, sharing gains less than its smaller batches lose.
SMALLEST_SAVING = 0.2
# As a share of a batch's budget. More padding costs more than another call of the model does.
MOST_PADDING = 1 / 16


def tokenize(tokenizer: PreTrainedTokenizerBase, texts: Iterable[str]) -> Sequence[Tensor]:
    """Each text's ids, whole and without boundary tokens: the model adds its own."""
    options = {"add_special_tokens": False, "truncation": False, "verbose": False, "return_attention_mask": False}
    return TokenSpool(ids for chunk in chunks(texts, len) for ids in tokenizer(chunk, **options)["input_ids"])


def pad(token_ids: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Ids and attention mask, padded on the right."""
    input_ids = pad_sequence(list(token_ids), batch_first=True).long()
    lengths = torch.tensor([len(ids) for ids in token_ids])
    return input_ids, (torch.arange(input_ids.shape[1]) < lengths[:, None]).long()


def count_long_texts(token_ids: Iterable[Tensor], config: CardConfig) -> int:
    """How many texts the model reads in more than one window."""
    candidates = (ids for ids in token_ids if len(ids) > config.window_capacity)
    return sum(int(text_mask(*pad([ids]), config).sum()) > config.window_capacity for ids in candidates)


def length_sorted_batches(token_ids: Sequence[Tensor], device: torch.device) -> Iterator[list[int]]:
    """Positions of texts of similar length. The longest come first, so a lack of memory shows at once."""
    budget = tokens_per_batch(device)
    lengths = [len(ids) for ids in token_ids]
    batch: list[int] = []
    padding = 0
    for position in sorted(range(len(lengths)), key=lambda position: -lengths[position]):
        width = lengths[batch[0] if batch else position]
        padding += width - lengths[position]
        if batch and ((len(batch) + 1) * max(width, 16) > budget or padding > MOST_PADDING * budget):
            yield batch
            batch, padding = [], 0
        batch.append(position)
    if batch:
        yield batch


@torch.no_grad()
def map_batches(
    function: Callable[[Tensor, Tensor], Tensor],
    token_ids: Sequence[Tensor],
    device: torch.device,
    backbone: PreTrainedModel | None = None,
) -> Tensor:
    """`function(input_ids, attention_mask)` over length-sorted batches, on the CPU and in the texts' own order.

    Given the `backbone` that `function` calls, that reads a prefix of several texts once, if it can.
    """
    order: list[int] = []
    outputs = []

    def read(batch: list[int]) -> None:
        input_ids, attention_mask = pad([token_ids[position] for position in batch])
        with fast_linear_layers(device):
            outputs.append(function(input_ids.to(device), attention_mask.to(device)))
        order.extend(batch)

    kept, budget = CPU_KEPT_TOKENS if device.type == "cpu" else ACCELERATOR_KEPT_TOKENS, tokens_per_batch(device)
    if len(token_ids) > 1 and token_ids[0].ndim == 1 and can_share_prefixes(backbone):
        for family in prefix_plan.families(token_ids, kept):
            saved, total = sum(each.shared for each in family), sum(each.length for each in family)
            if saved >= max(SMALLEST_SAVING * total, budget / 16):
                with PrefixCache(backbone).attached() as cache:
                    for readings in prefix_plan.in_batches(family, budget, most_held=4 * kept):
                        cache.keeps = readings[0].is_kept
                        read([each.position for each in readings])
    rest = sorted(set(range(len(token_ids))).difference(order))
    for batch in length_sorted_batches(Selection(token_ids, rest), device):
        read([rest[place] for place in batch])
    return torch.cat(outputs).cpu()[torch.tensor(order).argsort()]
