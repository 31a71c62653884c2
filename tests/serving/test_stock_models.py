import math

import pytest
import torch

import card_hf
from tests import tiny
from tests.serving.calls import post


def test_a_nan_from_a_model_is_the_servers_fault(served, classifier, caplog):
    scorer = card_hf.load_scorer(classifier("bert"))
    torch.nn.init.constant_(scorer.model.classifier.bias, math.nan)
    assert post(f"{served(scorer)}/score", {"responses": ["rest"]}).status == 500
    assert "overflowed" in caplog.text


@pytest.mark.parametrize("text_pair", [False, True])
def test_a_huge_text_is_cut_before_it_is_tokenised(served, classifier, monkeypatch, text_pair):
    scorer, text, read = card_hf.load_scorer(classifier("bert"), text_pair=text_pair), " ".join(tiny.TEXTS[:12]), []
    expected, tokenise = scorer.score(["How? "], [text]), type(scorer.tokenizer).__call__

    def recording(tokenizer, *texts, **options):
        read.extend(map(len, texts))
        return tokenise(tokenizer, *texts, **options)

    monkeypatch.setattr(type(scorer.tokenizer), "__call__", recording)
    huge = " ".join([text] * (3_900_000 // (len(text) + 1)))
    reply = post(f"{served(scorer)}/score", {"prompts": ["How? "], "responses": [huge]})
    assert reply.json()["rewards"] == pytest.approx(expected, abs=1e-6)
    assert 0 < max(read) < 10_000
