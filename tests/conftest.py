import functools
import gc
import json

import datasets
import pytest
import torch
import trl
from packaging.version import Version

import card_hf
from tests import tiny

# The tests run in two processes, and tiny models gain nothing from more threads.
torch.set_num_threads(1)


@pytest.fixture(scope="module", autouse=True)
def leftovers_out_of_the_collectors_way():
    """Every trainer collects garbage as it starts, and would search all that imports and earlier tests have left."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    has_ppo = Version(trl.__version__) < Version("1.13.dev0")
    if item.get_closest_marker("no_ppo" if has_ppo else "ppo"):
        pytest.skip(f"TRL {trl.__version__} {'still has' if has_ppo else 'has no'} PPOTrainer")
    if item.get_closest_marker("gpu") and not torch.accelerator.is_available():
        pytest.skip("There is no GPU")


@pytest.fixture(scope="session", autouse=True)
def private_datasets_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        folder = tmp_path_factory.mktemp("datasets")
        patch.setattr(datasets.config, "HF_DATASETS_CACHE", folder)
        patch.setenv("HF_DATASETS_CACHE", str(folder))
        # Or `datasets` reports each local file that it reads to a download counter.
        patch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
        patch.setenv("HF_UPDATE_DOWNLOAD_COUNTS", "0")
        yield


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    """The folder of a tiny backbone of a given model type."""
    return functools.cache(lambda kind: tiny.save_backbone(kind, tmp_path_factory.mktemp(kind)))


@pytest.fixture(scope="session")
def classifier(backbone, tmp_path_factory):
    """The folder of a stock reward model of a given model type."""
    return functools.cache(
        lambda kind, **config: tiny.save_classifier(backbone(kind), tmp_path_factory.mktemp(f"rm-{kind}"), **config)
    )


@pytest.fixture(scope="session")
def nested_classifier(tmp_path_factory):
    return functools.cache(lambda kind: tiny.save_nested_classifier(kind, tmp_path_factory.mktemp(kind)))


@pytest.fixture(scope="session")
def remote_classifier(backbone, tmp_path_factory):
    return tiny.add_remote_code(
        tiny.save_classifier(backbone("llama"), tmp_path_factory.mktemp("remote"), pad_token_id=0)
    )


@pytest.fixture(scope="session")
def quick(backbone, tmp_path_factory):
    """Settings under which `train` takes a moment."""
    cache_dir = str(tmp_path_factory.mktemp("features"))
    return tiny.QUICK | {"backbone": backbone("bert"), "cache_dir": cache_dir, "use_cpu": True}


@pytest.fixture(scope="session")
def saved_model(backbone, quick, tmp_path_factory):
    """The folder of a CARD model that `train` made on a tiny backbone of a given model type."""

    @functools.cache
    def train(kind):
        folder = tmp_path_factory.mktemp(f"card-{kind}")
        card_hf.train(tiny.pairs(), "length", output_dir=folder, strength=1, **quick | {"backbone": backbone(kind)})
        return str(folder)

    return train


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """The demo's result on the real MiniLM, and its folder."""
    folder, cache = tmp_path_factory.mktemp("demo"), tmp_path_factory.mktemp("demo-features")
    return card_hf.demo(folder, cache_dir=str(cache), use_cpu=True, disable_tqdm=True), folder


@pytest.fixture
def settings(quick):
    """For `debias`."""
    return {name: value for name, value in quick.items() if name not in ("backbone", "vae_max_steps")}


@pytest.fixture
def jsonl(tmp_path):
    def write(rows, name="rows.jsonl"):
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return str(tmp_path / name)

    return write
