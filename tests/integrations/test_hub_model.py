"""A CARD model by itself saves and pushes as any transformers model does."""

import pytest
from huggingface_hub import ModelCard, constants
from peft import LoraConfig

from card_hf import CardRewardModel
from tests.integrations.loopback_hub import running_hub


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with running_hub() as hub:
        downloads = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        settings = {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": downloads,
            "HF_HUB_CACHE": str(tmp_path / "hub"),
        }
        for name, value in (settings | {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_XET": True}).items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("HF_TOKEN", "loopback")
        yield hub


@pytest.fixture
def model(backbone):
    return CardRewardModel.from_backbone(backbone("bert"))


def test_a_push_tags_the_card_and_keeps_its_text(hub, model):
    model.add_model_tags("reward")
    model.push_to_hub("org/new", tags="card", commit_message="First", commit_description="Why")
    assert ModelCard(hub.repos["org/new"]["README.md"].decode()).data.tags == ["reward", "card"]
    hub.repos["org/old"] = {"README.md": b"---\ntags: [mine]\n---\nBy hand."}
    model.push_to_hub("org/old", tags=["card"])
    card = ModelCard(hub.repos["org/old"]["README.md"].decode())
    assert (card.data.tags, card.text) == (["mine", "reward", "card"], "By hand.")


@pytest.mark.parametrize("by_saving", [False, True])
def test_a_push_replaces_an_older_model_and_refuses_a_public_place_for_a_private_one(hub, model, tmp_path, by_saving):
    def push(**options):
        if by_saving:
            model.save_pretrained(tmp_path / "model", push_to_hub=True, repo_id="org/model", **options)
        else:
            model.push_to_hub("org/model", **options)

    older = ["adapter_config.json", "adapter_model.safetensors", "model-00001-of-00002.safetensors", "notes.txt"]
    files = hub.repos["org/model"] = dict.fromkeys(older, b"older")
    with pytest.raises(ValueError, match="is public"):
        push(private=True)
    assert not hub.uploads
    push()
    assert [name for name, content in files.items() if content == b"older"] == ["notes.txt"]
    assert {"config.json", "model.safetensors", "modeling_card.py"} <= files.keys()


def test_a_model_with_its_own_adapter_saves_that(model, tmp_path):
    model.add_adapter(LoraConfig(r=1, target_modules=["query"]))
    model.save_pretrained(tmp_path)
    assert {"adapter_config.json", "adapter_model.safetensors"} <= {path.name for path in tmp_path.iterdir()}
