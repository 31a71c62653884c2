import shutil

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


def test_each_reward_has_its_own_name_in_trls_logs(saved_model, classifier, tmp_path):
    twins = [shutil.copytree(classifier("bert"), tmp_path / run / "final") for run in ("first", "second")]
    cards = [saved_model("bert")] * 2
    urls = ["http://user:secret@127.0.0.1:8001", "http://127.0.0.1:8002"]
    scorers = list(map(load_scorer, [*twins, *cards, *urls, Wordy(), Wordy()]))
    names = [scorer.__name__ for scorer in scorers]
    assert names[:2] == ["final", "final_2"]
    assert len(set(names)) == len(names)
    assert not any("/" in name or "secret" in name for name in names)
    del scorers
    assert load_scorer(twins[1]).__name__ == "final"


def test_a_model_without_its_tokenizer_is_refused(backbone):
    with pytest.raises(InputError, match="has no tokenizer"):
        load_scorer(AutoModel.from_pretrained(backbone("bert")))
