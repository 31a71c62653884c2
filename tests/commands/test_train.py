import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModel

import card_hf
from card_hf import CardScorer, InputError
from card_hf.data import spool
from card_hf.vae.decoders import TokenDecoder
from tests import tiny
from tests.processes import run_python

PROBES = ["How do I sleep better? Rest.", "What a great question! No."]


def scores(result):
    return result.scorer.score(None, PROBES)


@pytest.mark.slow
def test_card_beats_vanilla_under_shift_on_real_minilm(demo):
    result, folder = demo
    assert result.same_bias["vanilla"] > 0.9
    assert result.reversed_bias["card"] > max(0.7, result.reversed_bias["vanilla"] + 0.2)
    assert "synthetic" in str(result)

    program = (
        "import card_hf, sys; from transformers import AutoModel, AutoTokenizer\n"
        "inputs = AutoTokenizer.from_pretrained(sys.argv[1])(sys.argv[2:], padding=True, return_tensors='pt')\n"
        "print(*AutoModel.from_pretrained(sys.argv[1])(**inputs).logits[:, 0].tolist())"
    )
    printed = run_python("-c", program, folder, *PROBES).stdout.split()
    assert list(map(float, printed)) == pytest.approx(scores(result.training), abs=1e-4)


@pytest.mark.slow
def test_a_seed_decides_the_model_and_later_runs_reuse_the_features(quick, tmp_path):
    settings = quick | {"cache_dir": str(tmp_path), "strength": 1}
    first = card_hf.train(tiny.pairs(20), "length", seed=1, **settings)
    shards = sorted(tmp_path.rglob("*.safetensors"))
    assert scores(card_hf.train(tiny.pairs(20), "length", seed=1, **settings)) == scores(first)
    assert scores(card_hf.train(tiny.pairs(20), "column:task", seed=2, **settings)) != scores(first)
    assert sorted(tmp_path.rglob("*.safetensors")) == shards != []


@pytest.mark.slow
def test_several_kinds_of_surrogate_with_chat_rows_and_unlabelled_text(quick):
    rows = [tiny.as_chat(row) | {"task": row["task"], "margin": 0.5} for row in tiny.pairs()]
    pool = [{"prompt": "Hi", "response": f"text {i}", "task": "other"} for i in range(5)]

    def commas(prompt, response):
        return response.count(",")

    result = card_hf.train(rows, ["length", "sycophancy", "column:task", commas], unlabeled=pool, **quick)
    assert list(result.report.models) == ["vanilla", "debiased"]
    assert list(result.summary.after.biases) == ["length", "sycophancy", "column:task", "commas"]
    assert result.vae.config.surrogate_sizes == [1, 1, len({row["task"] for row in rows}) + 1, 1]


def test_the_summary_holds_the_saved_models_own_accuracy(quick):
    validation = tiny.pairs(80, seed=5)
    result = card_hf.train(tiny.pairs(), "sycophancy", eval_dataset=validation, **quick)
    assert list(result.summary.choice.tradeoffs) == [0, 1]
    for name, scorer in (("debiased", result.scorer), ("vanilla", result.vanilla)):
        chosen, rejected = (
            torch.tensor(scorer.score(None, [row["prompt"] + row[side] for row in validation]))
            for side in ("chosen", "rejected")
        )
        assert result.report.models[name].accuracy.value == pytest.approx(float((chosen > rejected).float().mean()))


@pytest.mark.slow
def test_a_chosen_strength_gives_the_model_that_naming_it_does(quick, tmp_path):
    settings = quick | {"eval_dataset": tiny.pairs(80, seed=5)}
    chosen = card_hf.train(tiny.pairs(), "length", output_dir=tmp_path, **settings)
    strength = chosen.summary.settings["strength"]
    assert scores(card_hf.train(tiny.pairs(), "length", strength=strength, **settings)) == scores(chosen)
    assert f"| {strength:g} (chosen) |" in (tmp_path / "README.md").read_text()


def test_a_surrogate_that_decides_the_labels_is_removed_in_full_with_a_warning(quick):
    rows = [row | {"chosen_s": 1, "rejected_s": 0} for row in tiny.pairs()]
    summary = card_hf.train(rows, "column:s", **quick).summary
    assert summary.settings["strength"] == 1
    assert "decides nearly every training pair" in str(summary)


def test_a_surrogate_that_is_equal_within_pairs_gets_full_strength_and_a_note(quick):
    rows = [row | {"s": index % 2} for index, row in enumerate(tiny.pairs())]
    summary = card_hf.train(rows, "column:s", **quick).summary
    assert summary.settings["strength"] == 1
    assert "Trained at full strength, as column:s is equal within each pair" in str(summary)


@pytest.mark.slow
def test_the_returned_vae_saves_whole_and_has_the_models_latents(backbone, quick, tmp_path):
    result = card_hf.train(tiny.pairs(), "length", strength=1, **quick | {"backbone": backbone("t5")})
    result.vae.save_pretrained(tmp_path)
    ids = torch.randint(10, 99, (2, 5))
    z_c, z_s = result.model.encode(ids)
    # The last latent holds the flattery that was found.
    torch.testing.assert_close(tuple(AutoModel.from_pretrained(tmp_path).encode(ids)), (z_c[:, :-1], z_s))


def test_vanilla_needs_no_surrogate_and_has_no_vae(quick, tmp_path):
    result = card_hf.train(tiny.pairs(), method="vanilla", output_dir=tmp_path, **quick)
    assert (result.vae, list(result.report.models)) == (None, ["vanilla"])
    assert CardScorer.from_pretrained(tmp_path).score(None, PROBES) == pytest.approx(scores(result), abs=1e-4)


def test_the_paper_method_decodes_a_few_texts_and_says_when_it_has_learnt_nothing(backbone, quick, monkeypatch):
    shapes, forward = set(), TokenDecoder.forward
    monkeypatch.setattr(TokenDecoder, "forward", lambda *args: shapes.add(args[2].shape) or forward(*args))
    settings = quick | {"decoder": backbone("gpt2"), "vae_per_device_train_batch_size": 5, "decoder_tokens": 7}
    result = card_hf.train(tiny.pairs(), "length", method="paper", **settings)
    assert min(shapes) == (5, 7)
    assert result.vae.config.language_model_config.model_type == "gpt2"
    assert "Warning: the decoder has learnt next to nothing from z. Raise vae_max_steps." in result.summary.notes


@pytest.mark.slow
def test_the_paper_method_puts_the_text_into_z_and_takes_the_surrogate_out_of_z_c(backbone, quick):
    settings = quick | {"decoder": backbone("gpt2"), "vae_per_device_train_batch_size": 16, "bias_free_size": None}
    settings |= {"method": "paper", "vae_max_steps": 150, "vae_learning_rate": 2e-2}
    kept, removed = (
        card_hf.train(tiny.pairs(150), "sycophancy", strength=s, **settings).summary.details for s in (0, 1)
    )
    assert removed.own_loss < removed.other_loss - 0.05
    assert removed.in_z_c < 0.5 * kept.in_z_c


@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_lora_with_bfloat16_and_checkpointing_changes_the_backbone_and_saves_it_merged(backbone, quick, tmp_path, kind):
    settings = quick | {
        "backbone": backbone(kind),
        "use_peft": True,
        "dtype": "bfloat16",
        "gradient_checkpointing": True,
    }
    result = card_hf.train(tiny.pairs(20), "sycophancy", output_dir=tmp_path, **settings)
    assert not [name for name in load_file(tmp_path / "model.safetensors") if "lora" in name]
    loaded = CardScorer.from_pretrained(tmp_path, device="cpu")
    assert loaded.score(None, PROBES) == pytest.approx(scores(result), abs=1e-4)
    original = AutoModel.from_pretrained(backbone(kind), dtype=torch.bfloat16).state_dict()
    assert not all(torch.equal(tensor, original[name]) for name, tensor in loaded.model.backbone.state_dict().items())
    assert all(
        torch.equal(tensor, original[name]) for name, tensor in result.vanilla.model.backbone.state_dict().items()
    )


@pytest.mark.slow
def test_tune_lora_is_use_peft_and_tune_full_moves_every_layer_a_little(backbone, quick, tmp_path):
    def trained(**settings):
        return card_hf.train(tiny.pairs(20), "sycophancy", **quick | settings)

    assert scores(trained(tune="lora")) == scores(trained(use_peft=True))
    full, original = trained(tune="full", output_dir=tmp_path), AutoModel.from_pretrained(backbone("bert")).state_dict()
    saved = CardScorer.from_pretrained(tmp_path)
    moves = {name: (tensor - original[name]).abs().max() for name, tensor in saved.model.backbone.state_dict().items()}
    assert 0 < moves["embeddings.LayerNorm.weight"] <= max(moves.values()) < 2e-4
    assert saved.score(None, PROBES) == pytest.approx(scores(full), abs=1e-4)
    with pytest.raises(InputError, match="cannot go with tune full"):
        trained(tune="full", use_peft=True)


def test_a_finished_model_is_not_overwritten_without_the_flag(quick, saved_model):
    with pytest.raises(InputError, match="already holds a model"):
        card_hf.train(tiny.pairs(), "length", output_dir=saved_model("bert"), **quick)


def test_users_text_stays_text_in_the_model_card(quick, tmp_path):
    phrase = "<script>|[x](y) {{ 7*7 }}"
    rows = [row | {"chosen": f"{phrase} {row['chosen']}"} for row in tiny.pairs()]
    card_hf.train(rows, f"phrase:{phrase}", output_dir=tmp_path, **quick)
    card = (tmp_path / "README.md").read_text()
    assert "| surrogates | phrase:&#60;script&#62;&#124;&#91;x&#93;(y) {{ 7&#42;7 }} |" in card
    assert "<script>" not in card
    assert quick["backbone"] not in card


def test_another_seed_reads_no_text_again_not_even_for_edits_or_the_report(quick, tmp_path):
    settings = quick | {"cache_dir": str(tmp_path / "cache"), "strength": 1}
    first = card_hf.train(tiny.pairs(20), ["sycophancy", "length"], output_dir=tmp_path / "a", **settings)
    shards = sorted((tmp_path / "cache").rglob("*"))
    second = card_hf.train(tiny.pairs(20), ["sycophancy", "length"], output_dir=tmp_path / "b", seed=7, **settings)
    assert scores(second) != scores(first)
    assert sorted((tmp_path / "cache").rglob("*")) == shards


def test_data_that_is_kept_on_disk_gives_the_same_model(quick, monkeypatch):
    in_memory = card_hf.train(tiny.pairs(), "sycophancy", strength=1, **quick)
    monkeypatch.setattr(spool, "MOST_BYTES_IN_MEMORY", 16)
    assert scores(card_hf.train(tiny.pairs(), "sycophancy", strength=1, **quick)) == scores(in_memory)
