import pytest
import torch

from card_hf import CardConfig, CardRewardModel, InputError
from card_hf.data.examples import MOST_CHARACTERS
from card_hf.model.windows import CPU_TOKENS_PER_BATCH, split_into_windows
from tests import tiny


def test_inputs_that_fit_a_window_need_no_value_from_the_device():
    ids = torch.zeros(3, 20, dtype=torch.long, device="meta")
    config = CardConfig(prefix_token_ids=[2], suffix_token_ids=[3], leading_token_ids=[2], trailing_token_ids=[3])
    assert split_into_windows(ids, ids, config).input_ids.shape == (3, 22)


def test_a_long_text_is_read_in_bounded_batches_without_padding(backbone):
    model, shapes = CardRewardModel.from_backbone(backbone("bert")), []
    model.backbone.register_forward_pre_hook(
        lambda _, args, kwargs: shapes.append(kwargs["attention_mask"]), with_kwargs=True
    )
    model(torch.randint(10, 99, (1, 10_000)))
    assert all(mask.all() and mask.numel() <= CPU_TOKENS_PER_BATCH for mask in shapes)
    assert sum(mask.numel() - 2 * len(mask) for mask in shapes) == 10_000


def test_a_text_past_the_limit_is_refused(backbone):
    with pytest.raises(InputError, match="the limit is 4,000,000"):
        tiny.untrained_scorer(backbone("bert")).score(["a"], ["b" * MOST_CHARACTERS])
