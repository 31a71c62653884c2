import pytest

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
