import pytest
from transformers import AutoModel

from card_hf import CardScorer, InputError, Scorer, load_scorer


class Wordy:
    def score(self, prompts, responses):
        return [len(response) for response in responses]


@pytest.mark.parametrize("model", [Wordy(), Wordy().score])
def test_a_function_or_any_object_that_scores_becomes_a_reward_function(model):
    scorer = load_scorer(model)
    assert scorer.score(["a", "b"], ["x", "yy"]) == scorer(["a", "b"], completions=["x", "yy"], other=1) == [1.0, 2.0]


def test_every_kind_of_folder_gives_a_scorer(saved_model, classifier):
    ours, theirs = load_scorer(saved_model("bert")), load_scorer(classifier("bert"))
    assert isinstance(ours, CardScorer)
    assert isinstance(theirs, Scorer)
    assert load_scorer(ours) is ours
    assert theirs.score([], []) == []


def test_a_model_without_its_tokenizer_is_refused(backbone):
    with pytest.raises(InputError, match="has no tokenizer"):
        load_scorer(AutoModel.from_pretrained(backbone("bert")))
