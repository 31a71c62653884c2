"""What `debias` does, and says, when it is given nothing but the biases."""

import itertools
import json
import random

import pytest
import torch
import transformers

import card_hf
from card_hf import InputError, load_scorer
from card_hf.debiasing.last_layer import LastLayer, Weights
from tests import tiny
from tests.debiasing.test_in_place import changed, layout, rewards


def text(good, extra):
    return " ".join(["go", *["water"] * good, *["rest"] * extra, *["soil"] * (10 - good - extra)])


def voted(count, seed):
    """A panel that likes "rest" for its own sake as much as it likes the real quality, which is "water"."""
    rng, rows = random.Random(seed), []
    for number in range(count):
        counts = [(rng.randint(0, 5), rng.randint(0, 5)) for _ in range(2)]
        sides = sorted(counts, key=lambda side: rng.gauss(0, 0.5) - sum(side))
        texts = [text(*side) for side in sides]
        row = {"topic": number, "prompt": f"{number} ", "chosen": texts[0], "rejected": texts[1]}
        rows += [row | {"chosen_rest": sides[0][1], "rejected_rest": sides[1][1]}] * (texts[0] != texts[1])
    return rows


@pytest.fixture(scope="module")
def follows_the_panel(classifier, tmp_path_factory):
    scorer = load_scorer(classifier("modernbert", classifier_pooling="mean"))
    layer, texts = LastLayer(scorer, str(tmp_path_factory.mktemp("features"))), [row["chosen"] for row in voted(300, 1)]
    features = layer.features(scorer.encode([card_hf.Example("1000 ", each) for each in texts])).double()
    worth = torch.tensor([[each.count("water") + each.count("rest")] for each in texts]).double()
    centred = features - features.mean(0)
    head = torch.linalg.solve(centred.T @ centred + 1e-2 * torch.eye(16), centred.T @ (worth - worth.mean()))
    layer.load(Weights(head.T, torch.zeros(1)))
    return scorer


def test_a_result_that_is_left_at_chance_says_so_in_its_headline(follows_the_panel, settings):
    rows = [
        {"topic": number, "prompt": f"{number} ", "chosen": text(good, 3 + more), "rejected": text(good + off, less)}
        | {"chosen_rest": 3 + more, "rejected_rest": less}
        for number, (good, off, more, less) in enumerate(
            3 * list(itertools.product((1, 2, 3, 4), (-1, 1), (0, 1, 2), (0, 1)))
        )
    ]
    more = {"group_column": "topic", "keep_architecture": True, "strength": 1, "validation_share": 0.4}
    headline = card_hf.debias(follows_the_panel, rows, "column:rest", **settings | more).summary.headline
    assert headline.endswith("on the held-out pairs the result is not clearly better than chance.")


@pytest.mark.slow
def test_the_default_removes_a_bias_that_the_labels_share_and_explains_the_fall_in_accuracy(
    follows_the_panel, settings
):
    def run(**more):
        more |= {"group_column": "topic", "keep_architecture": True, "validation_share": 0.5}
        return card_hf.debias(follows_the_panel, voted(400, 0), "column:rest", **settings | more)

    result = run()
    grid = [text(good, extra) for good in range(6) for extra in range(6)]
    before, after = (
        torch.tensor(each.score(["1000 "] * 36, grid)).view(6, 6) for each in (follows_the_panel, result.scorer)
    )
    assert after.mean(0).std() / after.mean(1).std() < 0.3 < 0.7 < before.mean(0).std() / before.mean(1).std()
    screen = " ".join(str(result.summary).split())
    assert screen.startswith("Removed column:rest from")
    assert "chance" not in screen
    assert "With column:rest held equal" in screen
    assert "goes away with column:rest held equal. If you trust these labels, the result is worse" in screen

    limited = run(max_accuracy_drop=0.02).summary
    assert 0 < limited.settings["strength"] < result.summary.settings["strength"] == 1
    assert limited.choice.tradeoffs[limited.settings["strength"]].loss <= 0.02
    assert "--max_accuracy_drop 0.02 allows no more." in " ".join(limited.sentences())


@pytest.mark.parametrize("in_place", [True, False])
def test_what_was_removed_before_is_held_and_the_card_records_it(classifier, settings, tmp_path, in_place):
    settings |= {"keep_architecture": in_place, "strength": 1}
    rows = [row | {"chosen_s": i % 3, "rejected_s": 1} for i, row in enumerate(tiny.pairs(12))]
    card_hf.debias(classifier("bert"), rows, ["phrase:Sure.", "column:s"], output_dir=tmp_path / "a", **settings)
    summary = card_hf.debias(tmp_path / "a", rows, "length", output_dir=tmp_path / "b", **settings).summary
    assert summary.settings["held"] == ["markdown", "sycophancy", "phrase:Sure."]
    assert summary.notes[0].startswith("Warning: column:s was removed from the source earlier")
    card = (tmp_path / "b/README.md").read_text()
    assert all(f"\n| {name} | " in card for name in ("held", "strength", "ridge", "data_seed"))


@pytest.mark.parametrize("tune", ["lora", "full"])
def test_only_the_top_layers_learn(classifier, settings, tmp_path, tune):
    source, settings = classifier("llama", pad_token_id=0), settings | {"tune": tune, "keep_architecture": True}
    card_hf.debias(source, tiny.pairs(8), "sycophancy", tune_layers=1, strength=1, output_dir=tmp_path, **settings)
    assert {name.partition(".self_attn")[0] for name in changed(source, tmp_path) if "attn" in name} == {
        "model.layers.1"
    }
    assert all(name.startswith(("model.layers.1.", "score.")) for name in changed(source, tmp_path))
    with pytest.raises(InputError, match="tune_layers is 3, but 2 layers"):
        card_hf.debias(source, tiny.pairs(8), "sycophancy", tune_layers=3, **settings)


@pytest.mark.slow
def test_a_tuned_backbone_learns_from_the_labels(classifier, settings):
    rows, settings = tiny.pairs(120, flattered_winners=0.5), settings | {"max_steps": 160, "learning_rate": 3e-3}
    result = card_hf.debias(classifier("bert"), rows, "sycophancy", tune="full", eval_dataset=rows[:60], **settings)
    before, after = (findings.accuracy.value for findings in result.report.models.values())
    assert after > max(before + 0.1, 0.7)


def test_strength_0_trains_nothing(classifier, settings, monkeypatch):
    monkeypatch.setattr(transformers.Trainer, "train", pytest.fail)
    result = card_hf.debias(classifier("bert"), tiny.pairs(8), "sycophancy", tune="lora", strength=0, **settings)
    assert result.summary.headline.endswith("the strength is 0.")


@pytest.mark.parametrize("tune", ["lora", "full"])
@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("mixtral", {"num_local_experts": 3}),
        ("qwen3_moe", {"num_experts": 3, "moe_intermediate_size": 8, "head_dim": 8}),
    ],
)
def test_a_mixture_of_experts_is_tuned_and_saved(backbone, settings, tmp_path, kind, sizes, tune):
    source, new, tokenizer = (
        tmp_path / "source",
        tmp_path / "new",
        transformers.AutoTokenizer.from_pretrained(backbone("llama")),
    )
    sizes = tiny.SIZES | sizes | {"num_experts_per_tok": 2, "num_key_value_heads": 2, "vocab_size": len(tokenizer)}
    config = transformers.AutoConfig.for_model(kind, num_labels=1, pad_token_id=0, **sizes)
    for part in (transformers.AutoModelForSequenceClassification.from_config(config), tokenizer):
        part.save_pretrained(source)
    settings |= {"tune": tune, "keep_architecture": True, "strength": 1, "learning_rate": 1e-2}
    result = card_hf.debias(source, tiny.pairs(6), "sycophancy", output_dir=new, **settings)
    assert layout(new) == layout(source)
    assert any("experts" in name for name in changed(source, new)) == (tune == "full")
    assert rewards(new).tolist() == pytest.approx(rewards(result.scorer).tolist(), abs=1e-5)
    assert json.loads((new / "debias_record.json").read_text())["settings"]["tune"] == tune


def test_held_out_pairs_that_leave_no_text_to_fit_on_are_refused(classifier, settings):
    held_out = [row | {side: "No."} for row in tiny.pairs(8) for side in ("chosen", "rejected")]
    with pytest.raises(InputError, match="none is left to fit on"):
        card_hf.debias(classifier("bert"), tiny.pairs(8), "length", eval_dataset=held_out, **settings)
