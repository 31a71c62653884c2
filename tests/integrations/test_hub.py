"""The real huggingface_hub client against a server on the loopback address."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import ModelCard

from tests import tiny
from tests.integrations.loopback_hub import running_hub

pytestmark = pytest.mark.slow

TEXTS = ["How do I sleep? Rest.", "swim " * 80]
REWARD_MODELS = ["me/command", "org/scorer", "org/stage2"]
WITHOUT_THE_PACKAGE = """
import json, sys
sys.modules["card_hf"] = sys.modules["normflows"] = None
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer
texts, repos = json.loads(sys.argv[1])
scores = {}
for repo in repos:
    inputs = AutoTokenizer.from_pretrained(repo, trust_remote_code=True)(texts, padding=True, return_tensors="pt")
    first, second = (
        auto.from_pretrained(repo, trust_remote_code=True)(**inputs).logits[:, 0].tolist()
        for auto in (AutoModel, AutoModelForSequenceClassification)
    )
    assert first == second
    scores[repo] = first
print(json.dumps(scores))
"""


@pytest.fixture(scope="module")
def pushed(backbone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    (folder / "pairs.json").write_text(json.dumps(tiny.pairs()))
    (folder / "responses.jsonl").write_text('{"response": "a"}')
    with running_hub() as hub:

        def run(*arguments, home):
            return hub.run(*arguments, cwd=folder, home=folder / home)

        result = run(Path(__file__).with_name("hub_pusher.py"), backbone("bert"), "pairs.json", *TEXTS, home="author")
        yield SimpleNamespace(hub=hub, run=run, stderr=result.stderr, scores=json.loads(result.stdout.splitlines()[-1]))


@pytest.mark.parametrize("repo", REWARD_MODELS)
def test_a_push_holds_all_that_scoring_needs(pushed, repo):
    files = pushed.hub.repos[repo]
    assert {"model.safetensors", "config.json", "tokenizer.json", "chat_template.jinja", "modeling_card.py"} <= set(
        files
    )
    card = ModelCard(files["README.md"].decode())
    assert card.data.pipeline_tag == "text-classification"
    for text in (
        "on a local model",
        "| surrogates | length |",
        "| seed | 42 |",
        "accuracy |",
        f'"{repo}"',
        "## Limits",
    ):
        assert text in card.text


def test_a_retrained_mlp_does_not_keep_the_old_figures(pushed):
    assert b"worst-group" in pushed.hub.repos["org/scorer"]["README.md"]
    assert b"worst-group" not in pushed.hub.repos["org/stage2"]["README.md"]


def test_stage_one_is_pushed_with_its_tokenizer_and_a_card_of_its_own(pushed):
    files = pushed.hub.repos["org/stage1"]
    assert "tokenizer.json" in files
    assert b"eval_hsic" in files["README.md"]
    assert b"scores nothing until stage 2" in files["README.md"]


def test_only_the_repository_asked_for_is_private_and_a_missing_one_is_named(pushed):
    assert pushed.hub.private == {"me/command"}
    assert "card-hf: error: Cannot load the model org/absent" in pushed.stderr


def test_remote_code_gives_the_same_scores_without_the_package(pushed):
    result = pushed.run("-c", WITHOUT_THE_PACKAGE, json.dumps([TEXTS, list(pushed.scores)]), home="stranger")
    assert json.loads(result.stdout) == {
        repo: pytest.approx(scores, abs=1e-4) for repo, scores in pushed.scores.items()
    }


def test_a_model_debiased_in_place_is_pushed_with_its_sources_config_and_no_code(pushed):
    source, kept = (pushed.hub.repos[repo] for repo in ("org/source", "org/kept"))
    assert kept["config.json"] == source["config.json"]
    assert kept["model.safetensors"] != source["model.safetensors"]
    assert not [name for name in kept if name.endswith(".py") or name.startswith("report")]
    assert ModelCard(kept["README.md"].decode()).data.base_model == "org/source"


def test_a_stock_classifier_is_pushed_with_its_tokenizer_and_its_shifts_and_no_code(pushed):
    files = pushed.hub.repos["org/classifier"]
    assert {"model.safetensors", "tokenizer.json", "reward_format.json"} <= set(files)
    assert b"eval_sycophancy_shift" in files["README.md"]
    assert not [name for name in files if name.endswith(".py")]
