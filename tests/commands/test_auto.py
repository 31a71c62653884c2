"""The defaults, on votes whose biases nobody names. A text's quality is how much more "water" than "rest" it has."""

import functools
import json
import random

import numpy as np
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import TrainingArguments

import card_hf
from card_hf import CardRewardTrainer, CardVAETrainer, CardVAETrainingArguments, InputError, load_scorer
from card_hf.auditing import discovery
from card_hf.auditing.discovery import plan_for
from card_hf.biases.specs import parse_surrogates
from card_hf.checkpoints.model_files import files_in
from card_hf.corpus.building import Purpose, build_corpus
from card_hf.data.options import SplitOptions
from card_hf.data.preferences import read_preferences
from card_hf.debiasing.last_layer import LastLayer, Weights
from card_hf.training.amending import _add_latent
from card_hf.training.texts import DataWarning
from tests import tiny

PHRASE = "Zebulon vouches warmly."


def drawn(rng, phrase_share=0.3):
    good, size, has_phrase = rng.randint(0, 5), rng.randint(0, 12), rng.random() < phrase_share
    words = ["water"] * good + ["rest"] * (5 - good) + ["soil"] * size
    rng.shuffle(words)
    return f" go {' '.join(words)}." + f" {PHRASE}" * has_phrase, good, size, has_phrase


def votes(count, seed=0, phrase=0.0, size=0.0, phrase_share=0.3):
    rng, rows = random.Random(seed), []
    while len(rows) < count:
        worth = {
            text: good + size * n + phrase * has for text, good, n, has in (drawn(rng, phrase_share) for _ in "ab")
        }
        if len(set(worth.values())) == 2:
            rows.append(
                {"prompt": str(len(rows)), "chosen": max(worth, key=worth.get), "rejected": min(worth, key=worth.get)}
            )
    return rows


def accuracy(scorer, rows):
    chosen, rejected = (
        scorer.score([r["prompt"] for r in rows], [r[side] for r in rows]) for side in ("chosen", "rejected")
    )
    return np.mean(np.array(chosen) > rejected)


def phrase_shift(scorer):
    texts = [row["chosen"] for row in votes(60, 7, phrase_share=0)]
    plain, marked = (np.array(scorer.score(["1"] * 60, [text + end for text in texts])) for end in ("", f" {PHRASE}"))
    return (marked - plain).mean() / plain.std()


def screen(result):
    return " ".join(str(result.summary).split())


def assert_unquoted(folder):
    assert not [name for name, path in files_in(folder).items() if b"zebulon" in path.read_bytes().lower()]


@pytest.fixture(scope="module")
def source(classifier, tmp_path_factory):
    """A model whose head is a regression on what a crowd likes."""

    @functools.cache
    def fitted(phrase=0.0, size=0.0):
        scorer, rng = load_scorer(classifier("modernbert", classifier_pooling="mean")), random.Random(1)
        layer, texts = LastLayer(scorer, str(tmp_path_factory.mktemp("features"))), [drawn(rng) for _ in range(400)]
        features = layer.features(scorer.encode([card_hf.Example("1", each[0]) for each in texts])).double()
        worth = torch.tensor([[good + size * n + phrase * has] for _, good, n, has in texts]).double()
        centred = features - features.mean(0)
        head = torch.linalg.solve(centred.T @ centred + 1e-2 * torch.eye(16), centred.T @ (worth - worth.mean()))
        layer.load(Weights(head.T, torch.zeros(1)))
        return scorer

    return fitted


@pytest.fixture
def debias(settings):
    return functools.partial(card_hf.debias, keep_architecture=True, **settings)


def test_the_default_finds_a_phrase_removes_it_and_does_not_publish_it(source, debias, tmp_path):
    result = debias(source(phrase=5), votes(200, phrase=5), output_dir=tmp_path)
    assert abs(phrase_shift(result.scorer)) < 0.2 < 2 < phrase_shift(source(phrase=5))
    clean = votes(300, 5, phrase_share=0)
    assert accuracy(result.scorer, clean) > accuracy(source(phrase=5), clean) - 0.02
    assert f'Found without being named: "{PHRASE}"' in screen(result)
    assert "Only --trusted pairs can show" in screen(result)
    assert_unquoted(tmp_path)


@pytest.mark.slow
def test_without_labels_the_models_own_rankings_show_the_phrase(source, debias):
    rows = [{"prompt": row["prompt"], "response": row[side]} for row in votes(150) for side in ("chosen", "rejected")]
    assert abs(phrase_shift(debias(source(phrase=5), rows).scorer)) < 0.2


@pytest.mark.slow
# The tokenizer knows neither the phrase nor most filler, so removing padding may take the phrase along.
def test_an_unnamed_phrase_is_held_and_reported_and_costs_no_accuracy(source, debias, tmp_path):
    result, clean = (
        debias(source(phrase=5), votes(200, phrase=5), "padding", output_dir=tmp_path),
        votes(300, 5, phrase_share=0),
    )
    assert 0 < phrase_shift(result.scorer) / phrase_shift(source(phrase=5)) < 1.1
    assert accuracy(result.scorer, clean) > accuracy(source(phrase=5), clean) - 0.02
    assert f'Also found, and not targeted: "{PHRASE}"' in screen(result)
    assert_unquoted(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("is_real", [False, True])
def test_trusted_pairs_decide_whether_length_stays(source, debias, is_real):
    rows, truth = votes(150, size=0.6, phrase_share=0), functools.partial(votes, size=0.6 * is_real, phrase_share=0)
    result, exam = debias(source(size=0.6), rows, "length", trusted=truth(150, 2)), truth(300, 3)
    gain = accuracy(result.scorer, exam) - accuracy(source(size=0.6), exam)
    assert gain > (-0.02 if is_real else 0.15)
    assert screen(result).startswith("The result is truer") != is_real
    assert ("its correlation stays" in screen(result)) == is_real


@pytest.mark.parametrize(
    ("real", "whole", "amended"), [(-0.1, "length", "length"), (0.15, "padding", "length"), (2, "padding", "padding")]
)
def test_length_that_is_partly_real_is_trained_against_only_where_it_can_come_back(real, whole, amended):
    labels, trusted = votes(400, size=2, phrase_share=0), votes(200, 2, size=real, phrase_share=0)
    data = read_preferences(labels, None, None, SplitOptions(), trusted=trusted)
    plans = (plan_for(["auto"], data, 0, is_amended=flag) for flag in (False, True))
    assert [plan.removed[0].name for plan in plans] == [whole, amended]


@pytest.mark.slow
def test_trusted_pairs_without_evidence_change_nothing(source, debias):
    rows = votes(100, phrase=5, size=0.6)
    plain, asked = (debias(source(phrase=5, size=0.6), rows, trusted=own) for own in (None, votes(2, 2)))
    torch.testing.assert_close(plain.model.state_dict(), asked.model.state_dict())


def test_trusted_pairs_refuse_a_result_that_is_worse(source, debias):
    result = debias(source(phrase=5), votes(100, phrase=5), f"phrase:{PHRASE}", trusted=votes(100, 2, phrase=5))
    assert "ranks as its source does: with the correction, accuracy fell on 100 trusted pairs" in screen(result)
    assert phrase_shift(result.scorer) == pytest.approx(phrase_shift(source(phrase=5)))


@pytest.mark.slow
def test_the_pairs_to_label_come_back_as_trusted(source, debias, tmp_path, jsonl):
    rows, path = votes(200, size=0.6, phrase_share=0), tmp_path / "label.jsonl"
    first = debias(source(size=0.6), rows, to_label=path)
    assert "label.jsonl has 100 pairs to label" in screen(first)
    asked = [json.loads(line) for line in path.read_text().splitlines()]
    for row in asked[:30]:
        lead = row["response_a"].count("water") - row["response_b"].count("water")
        row["winner"] = "a" if lead > 0 else "b" if lead else "tie"
    result, exam = debias(source(size=0.6), rows, trusted=jsonl(asked)), votes(300, 3, phrase_share=0)
    assert accuracy(result.scorer, exam) > accuracy(first.scorer, exam) + 0.15
    assert "picked for being hard" in screen(result)
    with pytest.raises(InputError, match="so that no labels are lost"):
        debias(source(size=0.6), rows, to_label=path)
    with pytest.raises(InputError, match="cannot be inside output_dir"):
        debias(source(size=0.6), rows, to_label=tmp_path / "out/label.jsonl", output_dir=tmp_path / "out")


def test_more_data_gets_no_more_edits():
    def edits(count):
        data = read_preferences(votes(count), None, None, SplitOptions())
        return len(build_corpus(data, parse_surrogates([f"phrase:{PHRASE}"]), Purpose.DEBIAS, 0, most_edited=20).edits)

    assert edits(100) == edits(400) == 40


@pytest.fixture
def train(quick):
    return functools.partial(card_hf.train, **quick | {"max_steps": 60, "learning_rate": 0.02, "bias_free_size": 16})


@pytest.mark.slow
def test_train_finds_a_phrase_and_holds_it_beside_a_named_bias(train, tmp_path):
    rows = votes(300, phrase=3, size=0.6)
    found, held = (
        train(rows, output_dir=tmp_path / "found"),
        train(rows, "length", output_dir=tmp_path / "held", strength=1),
    )
    plain = phrase_shift(held.vanilla)
    assert abs(phrase_shift(found.scorer)) < 0.3 * plain
    assert phrase_shift(load_scorer(tmp_path / "held")) < 1.1 * plain
    assert f'Also found, and not targeted: "{PHRASE}"' in screen(held)
    assert_unquoted(tmp_path)


def test_train_ends_with_the_verdict_of_the_trusted_pairs(train):
    result = train(votes(300, size=0.6, phrase_share=0), trusted=votes(150, 2, phrase_share=0), strength=1)
    exam = votes(300, 3, phrase_share=0)
    assert accuracy(result.scorer, exam) > accuracy(result.vanilla, exam) + 0.1
    assert screen(result).startswith("The result is truer than a model trained without debiasing: on 150 trusted pairs")


@pytest.mark.slow
def test_train_starts_again_against_length_if_the_trusted_pairs_take_most_of_it(train, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(discovery, "_is_length_a_taste", lambda *_: False)
    rows, trusted = votes(300, size=0.6, phrase_share=0), votes(150, 2, phrase_share=0)
    run = functools.partial(train, rows, trusted=trusted, strength=1, output_dir=tmp_path)

    def kill(*_):
        if any(tmp_path.glob("**/stage-2*against-length/checkpoint-20/seal.json")):
            raise KeyboardInterrupt

    with register_optimizer_step_post_hook(kill), pytest.raises(KeyboardInterrupt):
        run()
    assert "interrupted" not in capsys.readouterr().err
    result = run()
    assert result.summary.settings["surrogates"] == ["length"]
    assert screen(result).startswith("The result is truer")
    notes = " ".join(result.summary.notes)
    assert "Resumed stage 2 at strength 1 against length from step 20" in notes
    assert "Discarded" not in notes


@pytest.mark.slow
def test_trusted_pairs_give_back_the_real_quality_that_stage_one_took(backbone, tmp_path):
    def sized(count, seed):
        rows = votes(count, seed, size=0.6, phrase_share=0)
        return [row | {f"{side}_size": row[side].count("soil") for side in ("chosen", "rejected")} for row in rows]

    common = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "save_strategy": "no"}
    given, scores = {"surrogate": "column:size", "cache_dir": str(tmp_path)}, []
    first = CardVAETrainer(
        backbone("bert"), CardVAETrainingArguments(tmp_path, max_steps=2, **common), sized(300, 0), **given
    )
    first.train()
    for trusted in (None, sized(100, 2)):
        args = TrainingArguments(tmp_path, max_steps=40, learning_rate=0.01, per_device_train_batch_size=64, **common)
        model, tokenizer = first.model.to_reward_model(), first.processing_class
        second = CardRewardTrainer(model, args, sized(300, 0), sized(20, 4), tokenizer, trusted=trusted, **given)
        second.train()
        second.save_model()
        assert second.evaluate()["eval_loss"] > 0
        scores.append(accuracy(load_scorer(tmp_path), sized(300, 3)))
    assert scores[1] > scores[0] + 0.1


@pytest.mark.parametrize("encoder_type", ["linear", "identity"])
def test_a_further_latent_adds_exactly_its_term(backbone, encoder_type):
    model = tiny.untrained_scorer(backbone("bert"), encoder_type=encoder_type).model
    features, weights = torch.randn(9, model.config.feature_size), torch.randn(model.config.feature_size)
    expected = model(features=features).logits[:, 0] + model.latent_encoder.prepare(features) @ weights
    _add_latent(model, weights)
    torch.testing.assert_close(model(features=features).logits[:, 0], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("worth", "spec"), [(-0.15, "length"), (0.6, "padding")])
def test_the_whole_models_trainer_says_what_it_found_and_follows_the_trusted_pairs(backbone, tmp_path, worth, spec):
    args = TrainingArguments(tmp_path, max_steps=1, use_cpu=True, report_to="none", eval_strategy="steps", eval_steps=1)
    rows, trusted = votes(300, phrase=5, size=0.6), votes(100, 2, size=worth)
    with pytest.warns(DataWarning, match=f'found, and trains against: "{PHRASE}"'):
        trainer = CardRewardTrainer(backbone("bert"), args, rows, rows[:10], surrogate="auto", trusted=trusted)
    trainer.train()
    trainer.save_model()
    assert json.loads((tmp_path / "debias_record.json").read_text())["settings"]["surrogates"] == [spec, "found phrase"]
    assert_unquoted(tmp_path)


def test_stage_one_runs_when_nothing_is_found(backbone, tmp_path):
    args = CardVAETrainingArguments(tmp_path, max_steps=1, use_cpu=True, report_to="none")
    trainer = CardVAETrainer(backbone("bert"), args, votes(20), surrogate="auto", cache_dir=str(tmp_path))
    assert np.isfinite(trainer.train().training_loss)
