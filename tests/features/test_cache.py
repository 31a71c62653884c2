from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModel, AutoTokenizer

from card_hf import CardRewardModel, InputError
from card_hf.features.cache import CachedFeatures
from card_hf.scoring.batching import tokenize
from card_hf.scoring.tree import tree_reader

TEXTS = ["Take rest days", "sleep", "Take rest days", "learn to swim in cold water", ""]


@pytest.fixture
def extract(backbone, tmp_path):
    def run(model, texts=TEXTS, tokenizer="bert"):
        token_ids = tokenize(AutoTokenizer.from_pretrained(backbone(tokenizer)), texts)
        cached, batches = CachedFeatures.of(model, tmp_path), []
        cached.function = lambda ids, mask: batches.append(len(ids)) or model.features(ids, mask)
        return SimpleNamespace(features=cached(token_ids), computed=sum(batches)), token_ids

    return run


def test_each_distinct_text_passes_once_and_never_again(backbone, extract):
    model = CardRewardModel.from_backbone(backbone("bert"))
    tree_reader(model.backbone, takes_encoders=True)  # Its trial would count as texts.
    lengths = []
    model.backbone.register_forward_pre_hook(
        lambda _, args, kwargs: lengths.extend(kwargs["attention_mask"].sum(1).tolist()), with_kwargs=True
    )
    first, token_ids = extract(model)
    second, _ = extract(model, [*TEXTS, "cold water"])
    assert sorted(lengths) == [2, 3, 4, 5, 8]
    assert (first.computed, second.computed) == (4, 1)
    assert torch.equal(second.features[:-1], first.features)
    torch.testing.assert_close(first.features, torch.cat([model.features(ids[None].long()) for ids in token_ids]))


@pytest.mark.parametrize(
    "change", [{"pooling": "last"}, {"max_length": 8}, {"dtype": torch.bfloat16}, {"feature_layers": [2]}]
)
def test_another_way_of_reading_misses(backbone, extract, change):
    extract(CardRewardModel.from_backbone(backbone("bert")))
    assert extract(CardRewardModel.from_backbone(backbone("bert"), **change))[0].computed == 4


def test_one_changed_weight_or_another_tokenizer_misses_and_other_heads_hit(backbone, extract):
    model = CardRewardModel.from_backbone(backbone("gpt2"))
    extract(model)
    assert extract(CardRewardModel.from_backbone(backbone("gpt2"), bias_free_size=3))[0].computed == 0
    assert extract(model, TEXTS[:2], tokenizer="gpt2")[0].computed == 2
    model.backbone.ln_f.bias[3] += 1e-3
    assert extract(model)[0].computed == 4


def test_features_that_overflow_are_refused_and_not_stored(backbone, extract, tmp_path):
    model = CardRewardModel.from_backbone(backbone("gpt2"))
    model.backbone.ln_f.bias[0] = torch.inf
    with pytest.raises(InputError, match="not finite"):
        extract(model)
    assert not list(tmp_path.rglob("*.safetensors"))


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: bytes(len(data))])
def test_a_damaged_shard_is_computed_again(backbone, extract, tmp_path, damage):
    model = CardRewardModel.from_backbone(backbone("bert"))
    whole, _ = extract(model)
    (shard,) = tmp_path.rglob("*.safetensors")
    shard.write_bytes(damage(shard.read_bytes()))
    again, _ = extract(model)
    assert again.computed == 4
    assert torch.equal(again.features, whole.features)


@pytest.mark.parametrize("kind", ["bert", "gpt2", "llama"])
def test_the_token_ids_that_a_trainer_puts_in_the_config_still_hit_also_after_saving(backbone, extract, tmp_path, kind):
    model = CardRewardModel.from_backbone(backbone(kind))
    first, token_ids = extract(model, tokenizer=kind)
    model.config.text_config.update({"bos_token_id": 5, "eos_token_id": 6, "pad_token_id": 7})
    model.save_pretrained(tmp_path / "saved")
    for each in (model, CardRewardModel.from_pretrained(tmp_path / "saved")):
        assert extract(each, tokenizer=kind)[0].computed == 0
        torch.testing.assert_close(first.features, torch.cat([each.features(ids[None].long()) for ids in token_ids]))


def test_a_padding_id_that_moves_the_positions_misses(backbone, extract):
    models = [AutoModel.from_pretrained(backbone("roberta"), pad_token_id=padding) for padding in (0, 1)]
    first, second = (extract(CardRewardModel.from_backbone(model, max_length=16))[0] for model in models)
    assert second.computed == 4
    assert not torch.allclose(first.features, second.features)
