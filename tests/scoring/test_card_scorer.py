import math

import pytest
import torch

from card_hf import InputError
from tests import tiny


@pytest.fixture(scope="module")
def scorer(backbone):
    return tiny.untrained_scorer(backbone("bert"))


def test_no_texts_give_no_scores_and_the_models_mode_is_kept(scorer):
    assert scorer.score([], []) == []
    scorer.model.train()
    assert scorer(prompts=["How?"], completions=[" Rest."], completion_ids=[[1]]) == scorer.score(None, ["How? Rest."])
    assert scorer.model.training


@pytest.mark.parametrize(
    ("prompts", "responses", "message"),
    [("How?", "Rest", "lists"), (["a", "b"], ["c"], "2 prompts but 1"), (["a"], [None], "not str and NoneType")],
)
def test_bad_arguments_are_named(scorer, prompts, responses, message):
    with pytest.raises(InputError, match=message):
        scorer.score(prompts, responses)


def test_half_precision_pools_without_overflow_and_never_returns_nan(backbone):
    scorer = tiny.untrained_scorer(backbone("bert"), dtype=torch.float16)
    last_bias = scorer.model.backbone.encoder.layer[-1].output.LayerNorm.bias
    # Forty of these exceed float16's range when summed.
    last_bias[0] = 30_000
    assert math.isfinite(scorer.score(None, ["swim " * 40])[0])
    last_bias[0] = math.inf
    with pytest.raises(InputError, match=r"overflowed in torch\.float16"):
        scorer.score(None, ["swim"])


def test_a_conversation_that_the_template_refuses_is_named(backbone):
    scorer = tiny.untrained_scorer(backbone("bert"))
    scorer.tokenizer.chat_template = "{{ raise_exception('Roles must alternate') }}"
    with pytest.raises(InputError, match="Roles must alternate"):
        scorer.score([[{"role": "user", "content": "Hi"}]], ["Hello"])
