import pytest
import torch
from safetensors.torch import load_file

from tests.processes import launch
from tests.training import gradients


@pytest.mark.slow
def test_two_processes_take_the_steps_of_one(tmp_path):
    launch(2, gradients.__file__, tmp_path)
    for stage in (1, 2):
        expected = gradients.train(tmp_path, stage, per_device_train_batch_size=16)
        assert max(float(change.abs().max()) for change in expected.values()) > 1e-3
        for rank in (0, 1):
            changes = load_file(tmp_path / f"stage{stage}-rank{rank}.safetensors")
            torch.testing.assert_close(changes, expected, atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize(("stage", "settings"), [(1, {"hsic_weight": 0.0, "twin_weight": 0.0}), (2, {})])
def test_accumulation_does_not_rescale_the_loss(tmp_path, stage, settings):
    """Without the terms that are statistics of a batch, four small batches are one large one."""
    whole = gradients.train(tmp_path, stage, rows=16, per_device_train_batch_size=16, **settings)
    accumulated = gradients.train(
        tmp_path, stage, rows=16, per_device_train_batch_size=4, gradient_accumulation_steps=4, **settings
    )
    torch.testing.assert_close(accumulated, whole, atol=1e-6, rtol=1e-4)
