import json
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file
from torch.optim.optimizer import register_optimizer_step_post_hook

import card_hf
from card_hf import CardScorer, InputError
from card_hf.features import cache as feature_cache
from card_hf.training.runs import RUNS
from tests import tiny
from tests.commands import killed
from tests.processes import run_python


@pytest.fixture(scope="module")
def killed_runs(quick, tmp_path_factory):
    folder = tmp_path_factory.mktemp("killed")
    run_python("-m", "tests.commands.killed", folder, json.dumps(quick), env={"OMP_NUM_THREADS": "1"})
    return {moment: folder / str(index) for index, moment in enumerate(killed.MOMENTS)}


@pytest.fixture
def steps(monkeypatch):
    """Counts optimiser steps, under the threads and shards of the killed runs. A finished stage's idle one is none."""
    monkeypatch.setattr(feature_cache, "CPU_TOKENS_PER_SHARD", killed.TOKENS_PER_SHARD)
    taken, threads = [], torch.get_num_threads()
    torch.set_num_threads(1)

    def count(optimizer, *_):
        taken.extend([1] * bool(next(iter(optimizer.state.values()))["step"] <= killed.STEPS))

    with register_optimizer_step_post_hook(count):
        yield taken
    torch.set_num_threads(threads)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.mark.slow
@pytest.mark.parametrize("moment", killed.MOMENTS)
def test_a_killed_run_resumes_and_gives_the_same_model(killed_runs, quick, steps, tmp_path, moment):
    folder = shutil.copytree(killed_runs[moment], tmp_path / "resumed")
    assert not (folder / "model" / "config.json").exists()
    kept = set((folder / "cache").rglob("*.safetensors"))
    killed.train(folder, quick, moment)
    assert len(steps) == killed.MOMENTS[moment][-1]

    whole = tmp_path / "whole"
    killed.train(whole, quick, moment)
    torch.testing.assert_close(*(load_file(f / "model" / "model.safetensors") for f in (folder, whole)), rtol=0, atol=0)
    assert {path.name for path in (folder / "model").iterdir()} == set(contents(whole / "model"))
    shards = set((folder / "cache").rglob("*.safetensors"))
    assert set() < kept <= shards
    assert len(shards) == len(list((whole / "cache").rglob("*.safetensors")))


@pytest.mark.slow
@pytest.mark.parametrize("change", [{"seed": 1}, {"data_seed": 1}])
def test_checkpoints_of_another_run_are_not_resumed(killed_runs, quick, steps, tmp_path, change):
    killed.train(shutil.copytree(killed_runs["stage 2"], tmp_path / "run"), quick, "stage 2", **change)
    assert len(steps) == 3 * killed.STEPS


@contextmanager
def no_file_beyond(size):
    """Writes fail as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.slow
@pytest.mark.parametrize(("share", "is_in_a_checkpoint"), [(0.4, True), (0.99, False)])
def test_a_full_disk_leaves_the_earlier_model_whole(saved_model, backbone, quick, tmp_path, share, is_in_a_checkpoint):
    # A checkpoint leaves out the backbone, and this one is large enough for the model to be the largest file.
    folder, quick = shutil.copytree(saved_model("gpt2"), tmp_path / "model"), quick | {"backbone": backbone("gpt2")}
    before = contents(folder)
    settings = quick | {"output_dir": folder, "overwrite_output_dir": True, "strength": 0.5}
    size = int(share * len(before["model.safetensors"]))
    with no_file_beyond(size), pytest.raises(OSError, match=r"Cannot write to .*is the disk full") as caught:
        card_hf.train(tiny.pairs(), "length", **settings)
    assert (f"Cannot write to {folder / RUNS}" in str(caught.value)) == is_in_a_checkpoint
    assert f"Cannot write to {folder}" in str(caught.value)
    assert contents(folder) == before
    card_hf.train(tiny.pairs(), "length", **settings)
    assert CardScorer.from_pretrained(folder).model.config.training_summary["settings"]["strength"] == 0.5


@pytest.mark.parametrize("rate", ["learning_rate", "vae_learning_rate"])
def test_a_loss_that_is_not_finite_stops_the_run_and_saves_no_model(quick, tmp_path, rate):
    with pytest.raises(InputError, match=r"at step \d+. Lower the learning rate"):
        card_hf.train(tiny.pairs(), "length", output_dir=tmp_path, **quick | {rate: 1e30})
    assert not contents(tmp_path)


def start_training(quick, dataset, folder, **settings):
    settings = quick | {"dataset": dataset, "output_dir": folder, "surrogate": "length", "strength": 1} | settings
    flags = [f"--{name}={value}" for name, value in settings.items()]
    return subprocess.Popen(
        [sys.executable, "-m", "card_hf", "train", *flags],
        stderr=subprocess.PIPE,
        text=True,
        # A shell's background jobs ignore Ctrl-C, and so would their children.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


@pytest.mark.slow
def test_ctrl_c_exits_without_a_traceback(quick, jsonl, tmp_path):
    with start_training(quick, jsonl(tiny.pairs()), tmp_path / "model", max_steps=10**6, disable_tqdm=False) as run:
        next(line for line in run.stderr if "vanilla" in line)
        run.send_signal(signal.SIGINT)
        rest = run.stderr.read()
    assert run.returncode == 130
    assert "card-hf: interrupted" in rest
    assert "Traceback" not in rest


@pytest.mark.slow
def test_two_runs_at_once_share_a_cache(quick, jsonl, tmp_path):
    dataset, folders = jsonl(tiny.pairs(300)), [tmp_path / "first", tmp_path / "second"]
    runs = [start_training(quick, dataset, folder, cache_dir=tmp_path / "cache") for folder in folders]
    errors = [run.communicate()[1] for run in runs]
    assert [run.returncode for run in runs] == [0, 0], errors
    first, second = (CardScorer.from_pretrained(folder).score(None, tiny.TEXTS[:8]) for folder in folders)
    assert first == pytest.approx(second, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.pt", "trainer_state.json", "rng_state.pth"])
def test_a_checkpoint_that_was_cut_short_gives_way_to_the_one_before(killed_runs, quick, steps, tmp_path, name):
    folders = [shutil.copytree(killed_runs["stage 1 with LoRA"], tmp_path / each) for each in ("damaged", "whole")]
    path = max(folders[0].glob(f"model/{RUNS}/stage-1*/checkpoint-*/seal.json")).with_name(name)
    path.write_bytes(path.read_bytes()[:100])
    killed.train(folders[0], quick, "stage 1 with LoRA")
    assert len(steps) == 10  # two more than from the last checkpoint
    killed.train(folders[1], quick, "stage 1 with LoRA")
    torch.testing.assert_close(*(load_file(f / "model" / "model.safetensors") for f in folders), rtol=0, atol=0)
