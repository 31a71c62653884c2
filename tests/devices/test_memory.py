import pytest
import torch
from transformers import AutoModelForSequenceClassification

import card_hf
from card_hf.features import cache
from card_hf.model.backbones import read
from card_hf.scoring.batching import pad
from card_hf.training.precision import learning_precision, scales_loss
from tests import tiny

TEXTS = tiny.TEXTS[:6]


@pytest.fixture
def hashed(monkeypatch):
    modules, fingerprint = [], cache.fingerprint
    for place in ("card_hf.features.cache", "card_hf.debiasing.last_layer"):
        monkeypatch.setattr(f"{place}.fingerprint", lambda *a, **k: modules.append(a[0]) or fingerprint(*a, **k))
    return modules


def test_train_hashes_the_weights_once(quick, backbone, tmp_path, hashed):
    card_hf.train(tiny.pairs(), "sycophancy", output_dir=tmp_path, **quick | {"backbone": backbone("llama")})
    assert len(hashed) == 1


@pytest.mark.slow
def test_debias_loads_and_hashes_the_source_once(classifier, settings, tmp_path, hashed, monkeypatch):
    source, loads, load = classifier("llama", pad_token_id=0), [], AutoModelForSequenceClassification.from_pretrained
    monkeypatch.setattr(
        AutoModelForSequenceClassification, "from_pretrained", lambda *a, **k: loads.append(a) or load(*a, **k)
    )
    card_hf.debias(source, tiny.pairs(), "sycophancy", output_dir=tmp_path, **settings)
    assert len(hashed) == len(loads) == 1


def test_a_backbone_keeps_only_the_layers_that_are_read_and_no_cache(backbone):
    scorer, outputs = tiny.untrained_scorer(backbone("llama"), feature_layers=[1]), []
    scorer.model.backbone.register_forward_hook(lambda *call: outputs.append(call[2]))
    scorer.score(None, TEXTS[:1])
    assert [states is not None for states in outputs[0].hidden_states] == [False, True, False]
    assert list(outputs[0]) == ["last_hidden_state", "hidden_states"]


def test_a_model_that_is_partly_on_disk_gives_the_same_scores(classifier):
    source = classifier("llama", pad_token_id=0)
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0"], "disk")
    places |= dict.fromkeys(["model.layers.1", "model.norm", "model.rotary_emb", "score"], "cpu")
    spread, sides = card_hf.load_scorer(source, device_map=places), (TEXTS[:1] * 3, [" Yes.", " No.", " Maybe."])
    assert spread.model.device.type == "meta"
    assert spread.score(*sides) == pytest.approx(card_hf.load_scorer(source).score(*sides), abs=1e-5)
    with pytest.raises(card_hf.InputError, match="offloaded"):
        card_hf.debias(spread, tiny.pairs(), "length")


@pytest.mark.slow
def test_a_device_map_works_for_our_models_and_for_debias_in_place(saved_model, classifier, settings):
    ours, source = saved_model("bert"), classifier("bert")
    assert card_hf.load_scorer(ours, device_map="auto").score(None, TEXTS) == pytest.approx(
        card_hf.load_scorer(ours).score(None, TEXTS), abs=1e-4
    )
    spread, plain = (
        card_hf.debias(source, tiny.pairs(), "sycophancy", keep_architecture=True, device_map=places, **settings)
        for places in ("auto", None)
    )
    assert spread.scorer.score(None, TEXTS) == pytest.approx(plain.scorer.score(None, TEXTS), abs=1e-4)
    with pytest.raises(card_hf.InputError, match="device_map needs tune head and keep_architecture"):
        card_hf.debias(source, tiny.pairs(), "sycophancy", device_map="auto")


def test_small_gradients_survive_float16(backbone):
    def gradient(dtype):
        model = tiny.untrained_scorer(backbone("llama"), dtype=dtype).model.backbone
        probe = torch.zeros(16, requires_grad=True)
        model.embed_tokens.register_forward_hook(lambda _, __, states: states + probe.to(states.dtype))
        with learning_precision(model, dtype, model.device):
            (1e-9 * read(model, *pad([torch.arange(3, 9)])).last_hidden_state.float().sum()).backward()
        assert model.dtype == dtype
        return probe.grad

    torch.testing.assert_close(gradient(torch.float16), gradient(torch.float32), rtol=0.05, atol=1e-9)
    assert scales_loss(torch.float16, torch.device("cuda"))


def test_updates_too_small_for_bfloat16_add_up():
    layer = torch.nn.Linear(1, 1, bias=False, dtype=torch.bfloat16)
    torch.nn.init.ones_(layer.weight)
    with learning_precision(layer, torch.bfloat16, torch.device("cpu")):
        optimizer = torch.optim.SGD(layer.parameters(), lr=1e-3)
        for _ in range(250):
            optimizer.zero_grad()
            output = layer(torch.ones(1))
            output.backward()
            optimizer.step()
    assert (output.dtype, layer.weight.dtype, layer.weight.item()) == (torch.bfloat16, torch.bfloat16, 0.75)
