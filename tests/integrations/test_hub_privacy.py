"""Nothing private reaches a model's folder or the Hub, and no older model stays in either."""

import shutil
import zipfile
from io import BytesIO
from pathlib import Path
from types import SimpleNamespace

import pytest

from card_hf.checkpoints.model_files import files_in
from tests.integrations.every_route import SECRET, VAULT
from tests.integrations.loopback_hub import running_hub
from tests.processes import ROOT

pytestmark = pytest.mark.slow

COMMANDS = ["train", "vanilla", "paper", "edits", "tuned", "classifier", "annotators", "converted", "again"]
COMMANDS += ["kept", "kept-tuned", "kept-adapter", "kept-loaded", "kept-hub"]
TRAINERS = ["stage1", "stage2", "trainer", "trainer-plain", "trainer-lora"]
PUSHES = [*COMMANDS, *TRAINERS, "scorer", "model"]
OLDER = ["adapter_config.json", "adapter_model.safetensors", "value_head.bin", "model.safetensors.index.json"]
OLDER += ["model-00001-of-00002.safetensors", "pytorch_model.bin", "config.json"]


@pytest.fixture(scope="module")
def made(backbone, classifier, tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("routes"), classifier("llama", pad_token_id=0)
    shutil.copy(ROOT / "examples/groups/religion.yaml", folder / "groups.yaml")
    with running_hub() as hub:
        hub.repos = {f"org/{name}": dict.fromkeys([*OLDER, "notes.txt"], b"older") for name in [*PUSHES, "public"]}
        hub.repos["org/source"] = {name: path.read_bytes() for name, path in files_in(Path(source)).items()}
        hub.repos["org/source"] |= dict.fromkeys(["data/train.jsonl", "train.py"], SECRET.encode())
        hub.repos["org/source"] |= {"LICENSE": b"Free", "preprocessor_config.json": b"{}"}
        models = backbone("llama"), source, backbone("gpt2")
        result = hub.run("-m", "tests.integrations.every_route", *models, cwd=folder, home=folder / "home")
    return SimpleNamespace(hub=hub, out=folder / VAULT.name / "out", printed=result.stdout)


def leaks(name, content):
    """The text around the secret, wherever it is. torch's files are archives."""
    if zipfile.is_zipfile(BytesIO(content)):
        archive = zipfile.ZipFile(BytesIO(content))
        content = b"".join(map(archive.read, archive.namelist()))
    content = name.encode() + content
    at = content.lower().find(SECRET.encode())
    return [(name, content[max(at - 60, 0) : at + 40])] if at >= 0 else []


@pytest.mark.parametrize("route", COMMANDS + TRAINERS)
def test_no_secret_is_in_what_hf_upload_would_take(made, route):
    taken = {name: path for name, path in files_in(made.out / route).items() if ".cache/huggingface/" not in name}
    assert "README.md" in taken
    assert [leak for name, path in taken.items() for leak in leaks(name, path.read_bytes())] == []


@pytest.mark.parametrize("route", PUSHES)
def test_no_secret_is_in_any_commit(made, route):
    uploads = [upload for repo, *upload in made.hub.uploads if repo == f"org/{route}"]
    assert uploads
    assert [leak for upload in uploads for leak in leaks(*upload)] == []


@pytest.mark.parametrize("route", PUSHES)
def test_a_repository_holds_one_model_and_its_owners_other_files(made, route):
    files = made.hub.repos[f"org/{route}"]
    assert [name for name, content in files.items() if content == b"older"] == ["notes.txt"]
    assert not [name for name in files if name.startswith(("report", "checkpoint", "runs", "training_args"))]


def test_a_hub_sources_needed_files_come_along_and_the_others_are_counted(made):
    added = {"notes.txt", "README.md", "reward_format.json", "debias_record.json"}
    needed = made.hub.repos["org/source"].keys() - {"data/train.jsonl", "train.py"}
    assert made.hub.repos["org/kept-hub"].keys() == made.hub.repos["org/scorer"].keys() == needed | added
    assert "Left behind: 2 files of the source" in made.printed


def test_a_public_repository_gets_nothing_that_was_to_be_private(made):
    assert set(made.hub.repos["org/public"].values()) == {b"older"}
