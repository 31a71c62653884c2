import pytest
import torch

from card_hf import CardConfig
from card_hf.features.whitening import Whitening
from card_hf.model.heads import LatentEncoder


def with_one_loud_axis(rows, width):
    torch.manual_seed(0)
    return 3 + torch.randn(rows, 1) * torch.randn(width) + 0.1 * torch.randn(rows, width)


def test_a_loud_axis_keeps_the_root_of_its_variance_and_a_quiet_one_gains_little():
    features = with_one_loud_axis(2000, 64)
    before = torch.linalg.eigvalsh(features.T.corrcoef())
    after = torch.linalg.eigvalsh(Whitening(features)(features).T.cov())
    assert before[-1] > 50
    assert float(after[-1]) == pytest.approx(float(before[-1]) ** 0.5, rel=0.01)
    assert after[0] < 4 * before[0]


@pytest.mark.parametrize("rows", [200, 5])
def test_a_folded_encoder_gives_the_same_latents_from_plain_features(rows):
    features = torch.cat([with_one_loud_axis(rows, 15), torch.ones(rows, 1)], dim=1)
    whitening = Whitening(features)
    encoder = LatentEncoder(CardConfig(feature_size=16, encoder_type="linear", bias_free_size=8, spurious_size=2))
    encoder.standardize.fit(whitening(features[1:]))
    expected = encoder(whitening(features))
    whitening.fold_into(encoder)
    torch.testing.assert_close(encoder(features), expected, atol=1e-4, rtol=1e-4)
