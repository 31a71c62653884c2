import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.harm.trunk import top_layer
from tests import tiny


def test_the_top_layer_on_the_cached_trunk_gives_the_whole_models_scores(classifier, tmp_path):
    folder = classifier("bert", pad_token_id=1)
    batch = AutoTokenizer.from_pretrained(folder)(
        tiny.TEXTS[:6], padding=True, truncation=True, max_length=40, return_tensors="pt"
    )
    whole = AutoModelForSequenceClassification.from_pretrained(folder)
    torch.testing.assert_close(top_layer(folder, tmp_path).eval()(**batch).logits, whole(**batch).logits)
