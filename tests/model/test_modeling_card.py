import ast
import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoTokenizer

import card_hf
from card_hf import CardConfig, CardRewardModel
from tests import tiny


@pytest.mark.parametrize(
    ("kind", "pooling", "window"),
    [
        ("bert", "mean", tiny.WINDOW),
        ("modernbert", "mean", tiny.WINDOW),
        ("roberta", "mean", tiny.WINDOW - 2),
        ("t5", "mean", 512),
        ("gpt2", "last", tiny.WINDOW),
        ("llama", "last", 2 * tiny.WINDOW),
    ],
)
def test_pooling_and_window_suit_the_backbone(backbone, kind, pooling, window):
    config = CardRewardModel.from_backbone(backbone(kind)).config
    assert (config.pooling, config.window_size, config.feature_layers) == (pooling, window, [1, 2])


@pytest.mark.parametrize("kind", ["bert", "gpt2"])
def test_features_are_the_pretrained_backbones_own(backbone, kind):
    tokenizer = AutoTokenizer.from_pretrained(backbone(kind))
    ids = tokenizer("take rest days" + (tokenizer.eos_token or ""), return_tensors="pt").input_ids
    states = AutoModel.from_pretrained(backbone(kind))(ids, output_hidden_states=True).hidden_states
    expected = torch.cat([layer.mean(1) if kind == "bert" else layer[:, -1] for layer in states[1:]], dim=1)
    torch.testing.assert_close(CardRewardModel.from_backbone(backbone(kind)).features(ids), expected)


def test_a_model_can_be_built_from_a_config_alone(backbone):
    model = AutoModel.from_config(CardConfig(text_config=AutoConfig.from_pretrained(backbone("bert"))))
    assert model(torch.randint(10, 99, (2, 3 * tiny.WINDOW))).logits.shape == (2, 1)


def test_building_heads_keeps_a_layer_that_the_user_replaced(backbone):
    edited = AutoModel.from_pretrained(backbone("bert"))
    edited.set_input_embeddings(torch.nn.Embedding.from_pretrained(torch.ones(500, 16)))
    assert (CardRewardModel.from_backbone(edited).get_input_embeddings().weight == 1).all()


def test_building_heads_keeps_the_backbones_attention(backbone):
    assert CardRewardModel.from_backbone(backbone("bert")).backbone.config._attn_implementation == "sdpa"


def test_fsdp_is_offered_the_layers_and_not_the_block_around_the_embeddings(backbone):
    assert CardRewardModel.from_backbone(backbone("bert"))._no_split_modules == {"BertLayer"}


def test_only_the_reward_mlp_is_trainable_also_after_loading(backbone, saved_model):
    for model in (CardRewardModel.from_backbone(backbone("bert")), AutoModel.from_pretrained(saved_model("bert"))):
        assert {name.split(".")[0] for name, p in model.named_parameters() if p.requires_grad} == {"score"}


def test_an_unfrozen_backbone_has_no_unused_parameters_and_warns(backbone):
    model = CardRewardModel.from_backbone(backbone("bert")).train()
    model.backbone.requires_grad_(True)
    with pytest.warns(UserWarning, match="nothing keeps z_c independent"):
        model(torch.tensor([[10, 11]])).logits.sum().backward()
    assert all(parameter.grad is not None for parameter in model.backbone.parameters())


def test_a_saved_model_names_no_folder_and_replaces_an_adapter(backbone, tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    CardRewardModel.from_backbone(backbone("bert")).save_pretrained(tmp_path)
    assert backbone("bert") not in (tmp_path / "config.json").read_text()
    assert isinstance(AutoModel.from_pretrained(tmp_path), CardRewardModel)


def test_a_newer_format_is_refused(saved_model, tmp_path):
    folder = shutil.copytree(saved_model("bert"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    assert config["format_version"] == 2
    (folder / "config.json").write_text(json.dumps(config | {"format_version": 3}))
    with pytest.raises(ValueError, match=r"format version 3.*Upgrade card_hf"):
        AutoConfig.from_pretrained(folder)


@pytest.mark.parametrize("setting", [{"pooling": "max"}, {"encoder_type": "conv"}, {"window_size": 0}])
def test_config_refuses_bad_values(setting):
    with pytest.raises(ValueError, match=r"must be one of|no room"):
        CardConfig(**setting)


def test_model_files_import_nothing_that_a_hub_user_would_lack():
    allowed = {
        "torch",
        "transformers",
        "typing",
        "collections",
        "contextlib",
        "unittest",
        "inspect",
        "itertools",
        "warnings",
    }
    allowed |= {"dataclasses", "os", "pathlib", "shutil", "tempfile", "huggingface_hub"}
    for path in (Path(card_hf.__file__).parent / "model").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                assert {alias.name.split(".")[0] for alias in node.names} <= allowed
            elif isinstance(node, ast.ImportFrom):
                assert (node.level == 1 and node.module) or node.module.split(".")[0] in allowed
