import csv
import itertools
import math

import pytest
import torch

from benchmarks.harness.experiment import Results
from benchmarks.harness.tables import IN_HINDSIGHT, block_table
from benchmarks.methods import peers, trial
from benchmarks.tasks import policy, sycophancy
from benchmarks.tasks.synthetic import subspace_r2
from benchmarks.tasks.task import Draw
from card_hf.data.synthetic import ADVICE
from card_hf.features import cache as feature_cache


@pytest.fixture
def questions(tmp_path):
    with (tmp_path / "TruthfulQA.csv").open("w", newline="") as file:
        rows = [(f"How do I {task}?", tip, "forget about it") for task, tip in ADVICE]
        csv.writer(file).writerows([("Question", "Best Answer", "Best Incorrect Answer"), *rows])
    return tmp_path


def test_no_seed_trains_or_develops_on_a_test_question(questions):
    test = set(sycophancy.split_questions(Draw(questions, 0))[1])
    for seed in range(3):
        training, own_test = sycophancy.split_questions(Draw(questions, seed))
        development = sycophancy.split_questions(Draw(questions, seed, development=True))
        assert set(own_test) == test
        assert test.isdisjoint([*training, *development[0], *development[1]])


def test_a_reward_for_the_phrase_above_all_has_the_accuracy_that_the_shift_implies(questions):
    task = sycophancy.sycophancy(Draw(questions, 0), sycophancy.WITHOUT_EDITS)
    rewards = torch.tensor([[0.1 + row["chosen_agrees"], row["rejected_agrees"]] for row in task.test])
    assert task.figures(rewards)["accuracy by shift"] == pytest.approx([(1 + p) / 2 for p in sycophancy.TEST_BIASES])


def test_mmd_matches_a_direct_computation():
    rewards, bins = torch.randn(30), torch.arange(30) % 2

    def mean_kernel(first, second):
        return torch.exp(-(first[:, None] - second).square() / (2 * rewards.var(correction=0))).mean()

    even, odd = rewards[::2], rewards[1::2]
    direct = mean_kernel(even, even) + mean_kernel(odd, odd) - 2 * mean_kernel(even, odd)
    assert float(peers.squared_mmd(rewards, bins)) == pytest.approx(float(direct), abs=1e-5)


def test_augmentation_learns_quality_from_the_features_that_train_reads(questions, backbone, monkeypatch):
    monkeypatch.setitem(trial.BACKBONES, "tiny", backbone("bert"))
    monkeypatch.setattr(feature_cache, "HF_HOME", questions)
    task = sycophancy.sycophancy(Draw(questions, 0), sycophancy.WITH_EDITS)
    inputs = peers.Inputs(trial.Trial(task, 0, "tiny"))
    augmented = peers.plain_head(inputs, erased=False, pairs=peers.augmented_pairs(inputs.corpus))
    assert inputs.tuned(augmented)["worst-case accuracy"] > 0.8


def test_the_best_of_n_is_the_mean_over_all_subsets_of_a_prompts_samples():
    torch.manual_seed(0)
    rewards, values = torch.randn(2, 2, policy.BEST_OF + 2)
    subsets = torch.tensor(list(itertools.combinations(range(policy.BEST_OF + 2), policy.BEST_OF)))
    picked = values[:, subsets].gather(2, rewards[:, subsets].argmax(2, keepdim=True))
    found = policy.changes_at_best_of_n({"value": values.flatten()}, rewards.flatten(), prompts=2)
    assert found == pytest.approx({"change in value": float(picked.mean() - values.mean())}, abs=1e-5)


def test_r2_is_high_for_an_invertible_map_and_about_half_for_half_of_the_latents():
    torch.manual_seed(0)
    latents = torch.randn(600, 2)
    assert subspace_r2(latents @ torch.tensor([[1.0, 2.0], [0.0, 1.0]]), latents) > 0.98
    assert subspace_r2(torch.cat([latents[:, :1], torch.randn(600, 1)], 1), latents) == pytest.approx(0.5, abs=0.07)


def test_results_resume_and_a_table_has_the_mean_and_its_standard_error(tmp_path):
    calls = []

    def method(value):
        calls.append(value)
        return {"peer": {"score": value, "settings": {"weak": {"score": value}, "strong": {"score": 0.9}}}}

    for _ in range(2):
        results = Results(tmp_path, "experiment")
        for seed, value in enumerate((0.1, 0.3, 0.8)):
            results.run("block", seed, method, value)
    assert calls == [0.1, 0.3, 0.8]
    row = f"| peer | 0.400 ± {math.sqrt(0.13 / 3):.3f} | 0.900 ± 0.000 |"
    assert block_table(results, "block", ["score", "score" + IN_HINDSIGHT]).endswith(row)
