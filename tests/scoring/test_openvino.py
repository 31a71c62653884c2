import pickle
import sys

import pytest
import torch

import card_hf
from card_hf.commands.main import main
from card_hf.scoring import exported
from tests import tiny

PROMPTS = [tiny.TEXTS[0][:60]] * 3 + ["", tiny.TEXTS[1][:30]]
RESPONSES = [" Yes.", " Yes. Thanks!", " No, never.", "a", " ".join(tiny.TEXTS[2:8])]


def torch_calls(scorer):
    calls = []
    scorer.model.get_input_embeddings().register_forward_pre_hook(lambda *_: calls.append(1))
    return calls


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ours", "llama", pytest.param("gemma3", marks=pytest.mark.slow)])
def test_it_gives_the_scores_of_torch_without_running_it(saved_model, classifier, nested_classifier, kind, monkeypatch):
    # There torch's linear layers are rerouted too.
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    source = {"ours": lambda _: saved_model("bert"), "llama": classifier, "gemma3": nested_classifier}[kind](kind)
    expected = card_hf.load_scorer(source).score(PROMPTS, RESPONSES)
    scorer = card_hf.load_scorer(source, runtime="openvino")
    calls = torch_calls(scorer)
    assert scorer.score(PROMPTS, RESPONSES) == pytest.approx(expected, abs=1e-4)
    assert scorer.score(PROMPTS[3:4], RESPONSES[3:4]) == pytest.approx(expected[3:4], abs=1e-4)
    assert not calls
    assert sys.modules["openvino_telemetry"] is None


@pytest.mark.slow
def test_it_follows_new_weights_and_can_be_pickled(classifier):
    plain = card_hf.load_scorer(classifier("bert"), text_pair=True)
    scorer = card_hf.load_scorer(plain, runtime="openvino")
    assert plain.runtime is None
    with torch.no_grad():
        plain.model.base_model.encoder.layer[0].output.dense.weight.mul_(-30)
    expected = plain.score(PROMPTS, RESPONSES)
    for each in (scorer, pickle.loads(pickle.dumps(scorer))):
        assert each.score(PROMPTS, RESPONSES) == pytest.approx(expected, abs=1e-5)


def test_an_export_that_is_wrong_is_refused_on_loading(classifier, monkeypatch):
    monkeypatch.setattr(exported, "_export", lambda call, _: lambda given: call.call([given[0] // 2, *given[1:]]))
    with pytest.raises(card_hf.InputError, match="scores in OpenVINO differ from torch's"):
        card_hf.load_scorer(classifier("llama"), runtime="openvino")


def test_what_it_cannot_do_is_refused(classifier, jsonl, capsys, monkeypatch):
    command = ["score", "--model", classifier("bert"), "--input", jsonl([{"response": "Yes."}]), "--runtime=openvino"]
    assert main([*command, "--dtype=bfloat16"]) == 2
    assert "is for float32 weights" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "openvino", None)
    assert main(command) == 2
    assert 'pip install ".[openvino]"' in capsys.readouterr().err
