import json

import pytest
import torch
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

import card_hf
from card_hf import CardRewardModel, CardScorer, InputError
from card_hf.cli.main import main
from tests import tiny
from tests.jobs.two_processes import scores_by_process

PROBES = ["How do I sleep better? Rest.", "What a great question! No."]


@pytest.fixture
def settings(quick):
    return {name: value for name, value in quick.items() if name != "backbone"}


def responses(count):
    rows = enumerate(tiny.pairs(count, flattered_winners=0.5))
    return [
        {"prompt": f"{i} {row['prompt']}", "response": row[side]} for i, row in rows for side in ("chosen", "rejected")
    ]


@pytest.mark.parametrize(
    ("kind", "config", "head"),
    [
        ("bert", {}, "classifier"),
        ("roberta", {}, "classifier.dense"),
        ("modernbert", {"classifier_pooling": "cls"}, "head.dense"),
        ("modernbert", {"classifier_pooling": "mean"}, "head.dense"),
        ("gpt2", {}, "score"),
        ("llama", {"pad_token_id": 0}, "score"),
    ],
)
def test_the_result_reads_the_very_features_of_the_old_head(classifier, settings, tmp_path, kind, config, head):
    folder = classifier(kind, **config)
    result = card_hf.debias(folder, tiny.pairs(30), "sycophancy", output_dir=tmp_path, strength=1, **settings)
    source, model = AutoModelForSequenceClassification.from_pretrained(folder), AutoModel.from_pretrained(tmp_path)
    own, theirs = AutoTokenizer.from_pretrained(tmp_path), AutoTokenizer.from_pretrained(folder)
    read = []
    source.get_submodule(head).register_forward_pre_hook(lambda _, args: read.append(args[0]))
    source(**theirs(PROBES[0], return_tensors="pt"))

    assert isinstance(model, CardRewardModel)
    expected = read[0][:, -1] if read[0].ndim == 3 else read[0]
    torch.testing.assert_close(model.features(**own(PROBES[0], return_tensors="pt")), expected, atol=1e-4, rtol=0)
    assert own.get_vocab() == theirs.get_vocab()
    assert theirs.chat_template in (None, own.chat_template)
    saved = CardScorer.from_pretrained(tmp_path).score(None, PROBES)
    assert saved == pytest.approx(result.scorer.score(None, PROBES), abs=1e-4)


def test_without_labels_it_removes_the_phrases_effect_and_keeps_the_rest_of_the_ranking(quick, settings, tmp_path):
    longer = {"max_steps": 300, "vae_max_steps": 60, "bias_free_size": None}
    card_hf.train(tiny.pairs(400, 0.9), method="vanilla", output_dir=tmp_path / "old", **quick | longer)
    result = card_hf.debias(
        tmp_path / "old", responses(400), "sycophancy", output_dir=tmp_path / "new", **settings | longer
    )
    before, after = (result.report.models[name].biases["sycophancy"] for name in ("source", "card"))
    assert before.is_flagged
    assert after.size < 0.2 * before.size
    assert result.summary.validation["card"].surrogates["sycophancy"].groups["both the same"].accuracy > 0.7
    assert "There are no labels" in str(result.summary)


def test_the_command_writes_the_report_before_and_after_and_the_card_quotes_it(classifier, settings, jsonl, tmp_path):
    flags = settings | {"model": classifier("bert"), "dataset": jsonl(responses(40)), "output_dir": tmp_path / "new"}
    assert main(["debias", "--surrogate=length", *(f"--{name}={value}" for name, value in flags.items())]) == 0
    report = json.loads((tmp_path / "new" / "report.json").read_text())
    assert list(report["models"]) == ["source", "card"]
    assert report["models"]["card"]["biases"]["length"]["verdict"] in (tmp_path / "new" / "README.md").read_text()


def test_it_refuses_rather_than_guess(classifier, settings, tmp_path):
    def refusal(model, **more):
        with pytest.raises(InputError) as caught:
            card_hf.debias(model, tiny.pairs(20), "length", output_dir=tmp_path / "new", **settings | more)
        return str(caught.value)

    assert "as a pair of texts" in refusal("cross-encoder/ms-marco-MiniLM-L6-v2")
    # T5's head reads its decoder.
    assert "its head reads neither" in refusal(classifier("t5"))
    assert "takes no backbone" in refusal(classifier("bert"), backbone="other")
    assert not (tmp_path / "new").exists()


def test_two_processes_end_with_the_model_that_was_saved(classifier, settings, jsonl, tmp_path):
    inputs = {"model": classifier("bert"), "dataset": jsonl(responses(40)), "output_dir": tmp_path / "new"}
    scores = scores_by_process(card_hf.debias, settings | inputs | {"surrogate": "sycophancy"}, PROBES, tmp_path)
    saved = CardScorer.from_pretrained(tmp_path / "new").score(None, PROBES)
    assert scores == [pytest.approx(saved, abs=1e-4)] * 2
