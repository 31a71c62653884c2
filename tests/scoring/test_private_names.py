"""The private names of other libraries that `model/` and `scoring/` cannot do without. An upgrade may drop any."""

import pytest
import torch
from transformers import AutoModel, PreTrainedModel
from transformers.utils import hub


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        # How a subclass tells transformers about itself. None is called by us, so a model on the Hub outlives them.
        (PreTrainedModel, "_init_weights"),
        (PreTrainedModel, "_no_split_modules"),
        (PreTrainedModel, "_supports_sdpa"),
        (PreTrainedModel, "_supports_flash_attn"),
        (PreTrainedModel, "_supports_flex_attn"),
        # A pushed model gets the card that any other does.
        (hub, "create_and_tag_model_card"),
        # The heads stay in float32 when a module around them is cast.
        (torch.nn.Module, "_apply"),
        # OpenVINO's copy of the weights is renewed when they change.
        (torch.Tensor, "_version"),
    ],
)
def test_a_class_has(owner, name):
    assert hasattr(owner, name)


def test_a_config_names_its_attention_so_that_a_tree_is_tried_only_on_those_that_take_any_mask(backbone):
    assert AutoModel.from_pretrained(backbone("llama")).config._attn_implementation == "sdpa"


def test_the_hooks_that_a_scorer_takes_off_before_pickling_have_their_names(backbone):
    model = AutoModel.from_pretrained(backbone("llama"))
    model(torch.tensor([[10, 11]]), output_hidden_states=True)
    assert model._output_capturing_hooks_installed
    assert {hook.__name__ for hook in model.layers[0]._forward_hooks.values()} == {"output_capturing_hook"}
