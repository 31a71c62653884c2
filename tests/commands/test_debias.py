import json

import pytest
import torch
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

import card_hf
from card_hf import CardRewardModel, CardScorer, InputError, load_scorer
from card_hf.biases.sycophancy import PATTERN
from card_hf.commands.main import main
from tests import tiny
from tests.commands.two_processes import scores_by_process

PROBES = ["How do I sleep better? Rest.", "What a great question! No."]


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
    (token_ids,) = load_scorer(folder).encode([card_hf.Example("", PROBES[0])])
    source(token_ids[None].long())
    text = (
        theirs.apply_chat_template([{"role": "assistant", "content": PROBES[0]}], tokenize=False)
        if theirs.chat_template
        else PROBES[0]
    )

    assert isinstance(model, CardRewardModel)
    expected = read[0][:, -1] if read[0].ndim == 3 else read[0]
    torch.testing.assert_close(model.features(**own(text, return_tensors="pt")), expected, atol=1e-4, rtol=0)
    assert own.get_vocab() == theirs.get_vocab()
    assert theirs.chat_template in (None, own.chat_template)
    saved = CardScorer.from_pretrained(tmp_path).score(None, PROBES)
    assert saved == pytest.approx(result.scorer.score(None, PROBES), abs=1e-4)


@pytest.mark.parametrize(
    "kind", ["bert", "roberta", "distilbert", "deberta-v2", "modernbert", "gpt2", "llama", "gemma3", "card"]
)
def test_at_strength_0_a_card_model_is_the_source_centred_and_scaled(
    classifier, nested_classifier, saved_model, settings, tmp_path, kind
):
    folder = saved_model("bert") if kind == "card" else (nested_classifier if kind == "gemma3" else classifier)(kind)
    rows = [row for row in tiny.responses(40) if len(row["prompt"] + row["response"]) < 110]
    card_hf.debias(folder, rows, "length", output_dir=tmp_path, strength=0, **settings)
    texts = [row["prompt"] for row in rows], [row["response"] for row in rows]
    source, ours = (torch.tensor(load_scorer(each).score(*texts)) for each in (folder, tmp_path))
    torch.testing.assert_close(ours, (source - source.mean()) / source.std(correction=0), atol=0.02, rtol=0)
    assert "Nothing was removed" in (tmp_path / "README.md").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_the_verdict_is_that_of_the_card_model_which_reads_only_what_the_source_could_not(classifier, settings, kind):
    rows = [row | {"prompt": f"{index} {row['prompt']}"} for index, row in enumerate(tiny.pairs(60))]
    held_out = [row | {"chosen": row["chosen"] * (1 + 5 * (i < 4))} for i, row in enumerate(rows[40:])]
    result = card_hf.debias(classifier(kind), rows[:40], "sycophancy", eval_dataset=held_out, strength=1, **settings)
    again = card_hf.audit({"debiased": result.scorer}, held_out, "sycophancy")
    shifts = [each.models["debiased"].biases["sycophancy"].size for each in (result.report, again)]
    assert shifts[0] == pytest.approx(shifts[1], abs=1e-3)
    assert result.report.models["debiased"].accuracy.value == again.models["debiased"].accuracy.value


@pytest.mark.slow
def test_a_card_models_other_latents_are_corrected_too(classifier, settings):
    def shift(strength):
        result = card_hf.debias(
            classifier("bert"), tiny.responses(100), "phrase:cycle cycle", strength=strength, **settings
        )
        plain, edited = (
            result.model.encode(**result.scorer.tokenizer(texts, padding=True, return_tensors="pt")).z_c
            for texts in (
                [f"{row['prompt']} {start}{row['response']}" for row in tiny.responses(20)]
                for start in ("", "cycle cycle ")
            )
        )
        return ((edited - plain).mean(0) / plain.std(0)).norm()

    assert shift(1) < 0.5 * shift(0)


@pytest.mark.slow
def test_without_labels_it_removes_the_phrases_effect_and_keeps_the_rest_of_the_ranking(quick, settings, tmp_path):
    longer = {"max_steps": 300, "bias_free_size": None}
    card_hf.train(tiny.pairs(400, 0.9), method="vanilla", output_dir=tmp_path / "old", **quick | longer)
    result = card_hf.debias(
        tmp_path / "old", tiny.responses(400), "sycophancy", output_dir=tmp_path / "new", **settings | longer
    )
    before, after = (result.report.models[name].biases["sycophancy"] for name in ("source", "debiased"))
    assert before.is_flagged
    # The audit's wordings are new to the model, and a random backbone knows no synonyms.
    assert after.size < 0.4 * before.size
    plain = [row for row in tiny.responses(100) if not PATTERN.search(row["response"])]
    texts = [row["prompt"] for row in plain], [row["response"] for row in plain]
    old, new = (torch.tensor(card_hf.load_scorer(tmp_path / name).score(*texts)) for name in ("old", "new"))
    assert ((old > old[:, None]) == (new > new[:, None])).float().mean() > 0.7
    assert "Agreement with the source on" in str(result.summary)
    assert any("There are no labels" in note for note in result.summary.notes)


def test_the_command_writes_the_report_before_and_after_and_the_card_quotes_it(classifier, settings, jsonl, tmp_path):
    flags = settings | {
        "model": classifier("bert"),
        "dataset": jsonl(tiny.responses(40)),
        "output_dir": tmp_path / "new",
    }
    assert main(["debias", "--surrogate=length", *(f"--{name}={value}" for name, value in flags.items())]) == 0
    report = json.loads((tmp_path / "new" / "report.json").read_text())
    assert list(report["models"]) == ["source", "debiased"]
    shift = max(edit["shift"]["value"] for edit in report["models"]["source"]["biases"]["length"]["edits"])
    assert f"| length | {shift:+.2f} |" in (tmp_path / "new" / "README.md").read_text()


def test_it_refuses_rather_than_guess(classifier, settings, tmp_path):
    def refusal(model, **more):
        with pytest.raises(InputError) as caught:
            card_hf.debias(model, tiny.pairs(20), "length", output_dir=tmp_path / "new", **settings | more)
        return str(caught.value)

    assert "as a pair of texts" in refusal("cross-encoder/ms-marco-MiniLM-L6-v2")
    # T5's head reads its decoder.
    assert "its head reads neither" in refusal(classifier("t5"))
    assert not (tmp_path / "new").exists()


@pytest.mark.slow
@pytest.mark.parametrize("more", [{}, {"tune": "lora", "keep_architecture": True}])
def test_two_processes_end_with_the_model_that_was_saved(classifier, settings, jsonl, tmp_path, more):
    settings |= more | {"strength": 1}
    inputs = {"model": classifier("bert"), "dataset": jsonl(tiny.responses(40)), "output_dir": tmp_path / "new"}
    scores = scores_by_process(card_hf.debias, settings | inputs | {"surrogate": "sycophancy"}, PROBES, tmp_path)
    saved = load_scorer(tmp_path / "new").score(None, PROBES)
    assert scores == [pytest.approx(saved, abs=1e-4)] * 2
