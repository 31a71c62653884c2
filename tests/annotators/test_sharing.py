import pytest
import torch

import card_hf
from benchmarks.tasks.annotators import SHARED_SIZE, vector_task
from benchmarks.tasks.synthetic import subspace_r2
from card_hf import InputError
from card_hf.annotators.sharing import find_sharing
from card_hf.annotators.stage import ENCODER, learn_shared_latents
from card_hf.annotators.votes import PRIOR_PRECISION, Votes, fit_heads
from card_hf.data.pairs import PairSet
from card_hf.training.runs import Runs


def votes_on(latents, weights, per_annotator):
    """Bradley-Terry votes by annotators with the given weights."""
    annotator = torch.arange(len(weights)).repeat(per_annotator)
    first, second = torch.randint(len(latents), (2, len(annotator)))
    wins = ((latents[first] - latents[second]) * weights[annotator]).sum(1).sigmoid().bernoulli().bool()
    return Votes(PairSet(first.where(wins, second), second.where(wins, first), torch.zeros(len(wins))), annotator, None)


def sharing_of(weights, scale=1.0):
    """The true latents, the ones that the encoder gives, with two to spare, and what is found in those."""
    true = torch.randn(3000, weights.shape[1])
    size = weights.shape[1] + 2
    encoded = scale * torch.cat([true, torch.randn(3000, 2)], 1) @ (torch.eye(size) + 0.3 * torch.randn(size, size))
    votes = votes_on(true, weights, 1500), votes_on(true, weights, 300)
    return true, encoded.double(), find_sharing(encoded, *votes, len(weights), seed=0)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_a_head_is_the_annotators_logistic_regression():
    latents = torch.randn(500, 3)
    votes = votes_on(latents, torch.tensor([[1.0, -2.0, 0.0]]), 400)
    differences = (latents[votes.pairs.chosen] - latents[votes.pairs.rejected]).double()
    (weights,) = fit_heads(differences, votes, 1).weights
    gradient = differences.T @ torch.sigmoid(-differences @ weights) - PRIOR_PRECISION * weights
    assert gradient.tolist() == pytest.approx([0, 0, 0], abs=1e-6)


@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_a_bias_that_most_annotators_have_is_found_at_any_scale_and_despite_a_random_voter(scale):
    weights = 0.5 + 1.5 * torch.rand(31, 2)
    weights[20:, 1] = weights[30] = 0
    true, encoded, sharing = sharing_of(weights, scale)
    assert sharing.shared.shape[1] == 1
    assert torch.stack([(encoded @ sharing.shared)[:, 0], true[:, 0]]).corrcoef()[0, 1].abs() > 0.99
    assert (sharing.reliance[:, 0] != 0).tolist() == [True] * 20 + [False] * 11
    assert sharing.is_erratic.nonzero().tolist() == [[30]]


@pytest.mark.parametrize(("neutral", "has_kinds", "found"), [(3, True, 1), (0, True, 0), (3, False, 0)])
def test_a_bias_that_only_a_few_ignore_is_found_by_a_trait_of_the_texts(neutral, has_kinds, found, monkeypatch):
    monkeypatch.setattr(
        "card_hf.annotators.sharing.sparse_directions",
        lambda heads, _, known: heads.weights[:0] if known is None else known[None],
    )
    traits = torch.randint(2, (3000, 4)).float() if has_kinds else torch.randn(3000, 4)
    true = torch.stack([torch.randn(3000), traits[:, 0]], dim=1)
    weights = 1.5 + 1.5 * torch.rand(12, 2)
    weights[:neutral, 1] = 0
    latents, votes = true @ torch.tensor([[1.0, 0.4], [-0.7, 1.0]]), [votes_on(true, weights, n) for n in (400, 80)]
    gaps = (traits[votes[0].pairs.chosen] - traits[votes[0].pairs.rejected]) @ torch.randn(4, 6)
    sharing = find_sharing(latents, *votes, 12, seed=0, feature_gaps=gaps)
    assert sharing.others.shape[1] == found
    if found:
        assert torch.stack([(latents.double() @ sharing.shared)[:, 0], true[:, 0]]).corrcoef()[0, 1].abs() > 0.99


def test_nothing_is_removed_where_everyone_uses_every_latent():
    sharing = sharing_of(0.5 + 1.5 * torch.rand(24, 2))[2]
    assert (sharing.shared.shape[1], sharing.others.shape[1]) == (2, 0)


def test_two_camps_with_nothing_in_common_are_refused():
    weights = (0.5 + 1.5 * torch.rand(24, 2)) * torch.eye(2).repeat(12, 1)
    with pytest.raises(InputError, match="share no latent"):
        sharing_of(weights)


def test_random_votes_are_refused():
    with pytest.raises(InputError, match="No latent predicts"):
        sharing_of(torch.zeros(6, 2))


@pytest.mark.slow
def test_a_known_shared_subspace_is_recovered_through_a_nonlinear_mixing():
    task = vector_task(seed=100, annotators=32)
    settings = ENCODER | {"feature_size": task.features.shape[1], "normalize_features": False}
    options = card_hf.TrainOptions(disable_tqdm=True, use_cpu=True)
    model, _ = learn_shared_latents(task.features, task.panel, settings, Runs(options))
    z_c = model.encode(features=task.test_features[:1000]).z_c
    assert z_c.shape[1] == SHARED_SIZE
    assert subspace_r2(z_c, task.test_z_c[:1000]) > 0.9
