"""The seven rules that every score obeys, as docs/reference.md states them. TRL's entry points are in integrations/."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer, pipeline

import card_hf
from card_hf import CardRewardModel, CardScorer
from tests import tiny

KINDS = ["bert", "modernbert", "roberta", "mpnet", "t5", "gpt2", "llama"]
TEXTS = ["Hi", "How do I learn to swim? Take lessons.", "", "sleep better " * 70, "It helps to rest.\n"]


@pytest.fixture(params=KINDS)
def scorer(request, backbone):
    return tiny.untrained_scorer(backbone(request.param))


def forward(model, tokenizer, texts, **options):
    return model(**tokenizer(texts, padding=True, return_tensors="pt", **options)).logits[:, 0].tolist()


def close(scores):
    return pytest.approx(scores, abs=1e-4)


def test_1_scores_ignore_batch_padding_and_boundary_tokens(scorer):
    model, tokenizer = scorer.model, scorer.tokenizer
    alone = [scorer.score(None, [text])[0] for text in TEXTS]
    assert len(set(alone)) == len(TEXTS)
    assert scorer.score(None, TEXTS) == close(alone)
    for side in ("left", "right"):
        for special in (True, False):
            assert forward(model, tokenizer, TEXTS, padding_side=side, add_special_tokens=special) == close(alone)
    assert forward(model, tokenizer, [text + tokenizer.eos_token for text in TEXTS]) == close(alone)
    assert model(tokenizer(TEXTS, padding=True, return_tensors="pt").input_ids).logits[:, 0].tolist() == close(alone)


def test_1_scores_survive_saving_and_match_the_pipeline(scorer, tmp_path):
    expected = scorer.score(None, TEXTS)
    scorer.save_pretrained(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    for auto_class in (AutoModel, AutoModelForSequenceClassification):
        model, report = auto_class.from_pretrained(tmp_path, output_loading_info=True)
        assert isinstance(model, CardRewardModel)
        assert not any(report.values())
        assert forward(model, tokenizer, TEXTS) == close(expected)
    classify = pipeline("text-classification", model=str(tmp_path), device="cpu")
    assert [row["score"] for row in classify(TEXTS, batch_size=2)] == close(expected)


def test_2_training_mode_does_not_change_a_score(scorer):
    expected = forward(scorer.model.eval(), scorer.tokenizer, TEXTS)
    assert forward(scorer.model.train(), scorer.tokenizer, TEXTS) == expected


def test_3_the_reward_reads_z_c_alone(backbone):
    scorer = tiny.untrained_scorer(backbone("bert"))
    model, inputs = scorer.model, scorer.tokenizer(TEXTS, padding=True, return_tensors="pt")
    before, rewards = model.encode(**inputs, token_type_ids=None), model(**inputs).logits
    assert torch.equal(model.score(before.z_c), rewards)
    for parameter in model.latent_encoder.spurious.parameters():
        parameter.add_(1.0)
    assert not torch.allclose(model.encode(**inputs, token_type_ids=None).z_s, before.z_s)
    assert torch.equal(model(**inputs).logits, rewards)


def test_4_a_long_text_is_the_token_weighted_mean_of_its_windows(scorer):
    model = scorer.model
    capacity = model.config.window_capacity
    ids = torch.randint(10, 200, (1, 2 * capacity + 5), generator=torch.Generator().manual_seed(0))
    expected = sum(model.features(part) * part.shape[1] for part in ids.split(capacity, dim=1)) / ids.shape[1]
    torch.testing.assert_close(model.features(ids), expected)


def test_4_the_end_of_a_long_text_counts_and_long_texts_are_counted(backbone):
    scorer = tiny.untrained_scorer(backbone("bert"))
    scorer.counts.clear()
    prompt = "sleep better " * 60
    first, second, _ = scorer.score([prompt, prompt, "Hi"], ["take rest days", "forget about it", " you"])
    assert first != second
    assert scorer.long_text_count == 2


def test_5_strings_join_unaltered(backbone):
    scorer = tiny.untrained_scorer(backbone("gpt2"))
    touching, spaced = scorer.score(["Is it?", "Is it?"], ["Yes", " Yes"])
    assert [touching, spaced] == close(forward(scorer.model, scorer.tokenizer, ["Is it?Yes", "Is it? Yes"]))
    assert touching != spaced


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("gpt2", "\n\nHuman: Hi\n\nAssistant: Hello"),
        (
            "llama",
            "<|start|>system\nYou are a tiny policy.<|end|>\n"
            "<|start|>user\nHi<|end|>\n<|start|>assistant\nHello<|end|>\n",
        ),
    ],
)
def test_5_messages_use_the_saved_chat_template(saved_model, kind, text):
    scorer = CardScorer.from_pretrained(saved_model(kind))
    chat = scorer.score([[{"role": "user", "content": "Hi"}]], [[{"role": "assistant", "content": "Hello"}]])
    assert chat == scorer.score(None, [text])
    assert AutoTokenizer.from_pretrained(saved_model(kind)).chat_template


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_6_heads_stay_float32(saved_model, dtype, tmp_path):
    reference = CardScorer.from_pretrained(saved_model("bert"), device="cpu")
    loaded = CardRewardModel.from_pretrained(saved_model("bert"), dtype=dtype)
    loaded.save_pretrained(tmp_path)
    cast = CardRewardModel.from_pretrained(saved_model("bert")).to(dtype)
    for model in (loaded, cast, CardRewardModel.from_pretrained(tmp_path)):
        assert model.backbone.dtype == dtype
        for name, tensor in reference.model.state_dict().items():
            if not name.startswith("backbone"):
                torch.testing.assert_close(model.state_dict()[name], tensor, rtol=0, atol=0)
        logits = model(**reference.tokenizer(TEXTS, padding=True, return_tensors="pt")).logits
        assert logits.dtype == torch.float32
        assert logits.isfinite().all()


def test_6_heads_ignore_autocast(saved_model):
    model = CardRewardModel.from_pretrained(saved_model("bert"))
    features = torch.randn(4, model.config.feature_size)
    expected = model(features=features).logits
    with torch.autocast("cpu", dtype=torch.bfloat16):
        assert torch.equal(model(features=features).logits, expected)


def test_6_weights_are_safetensors_without_decoder_or_prior(scorer, tmp_path):
    scorer.save_pretrained(tmp_path)
    assert {path.suffix for path in tmp_path.iterdir()} <= {".safetensors", ".json", ".jinja", ".md", ".py"}
    parts = {name.split(".")[0] for name in load_file(tmp_path / "model.safetensors")}
    assert parts == {"backbone", "latent_encoder", "score"}


def test_7_training_stores_constants_that_centre_and_scale(quick, tmp_path):
    rows = [row | {"prompt": row["prompt"] + " "} for row in tiny.pairs()]
    card_hf.train(rows, "length", eval_dataset=tiny.pairs(seed=1), output_dir=tmp_path, strength=1, **quick)
    texts = list({row["prompt"] + row[side] for row in rows for side in ("chosen", "rejected")})
    rewards = torch.tensor(CardScorer.from_pretrained(tmp_path).score(None, texts))
    assert (float(rewards.mean()), float(rewards.std(correction=0))) == pytest.approx((0, 1), abs=1e-3)


def test_7_constants_change_only_when_calibrating(saved_model):
    scorer = CardScorer.from_pretrained(saved_model("bert"))
    constants = [buffer.clone() for buffer in scorer.model.score.calibration.buffers()]
    with torch.no_grad():
        scorer.model.score.layers[-1].bias += 5
    assert min(scorer.score(None, tiny.TEXTS[:20])) > 3
    assert all(map(torch.equal, constants, scorer.model.score.calibration.buffers()))
    scorer.calibrate(None, tiny.TEXTS[:20])
    assert sum(scorer.score(None, tiny.TEXTS[:20])) == pytest.approx(0, abs=1e-2)
