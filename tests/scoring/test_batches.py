import pytest
import torch

from card_hf.scoring.batching import map_batches, plan_batches
from card_hf.scoring.cpu_kernels import fast_linear_layers

CPU = torch.device("cpu")
on_x86 = pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="Other builds of torch keep their kernels.")


def batches(lengths):
    return [batch for batch, _ in plan_batches([torch.zeros(length) for length in lengths], 512, CPU)]


def test_short_texts_are_not_padded_to_a_long_one():
    assert batches([20, 120, 22, 118, 21]) == [[1, 3], [2, 4, 0]]


def test_a_batch_keeps_to_the_budget_unless_one_text_exceeds_it():
    assert batches([126] * 5 + [900]) == [[5], [0, 1, 2, 3], [4]]
    assert batches([]) == []


@pytest.mark.parametrize("shape", [(5,), (0, 5), (3, 5), (37, 5), (3, 11, 5), (2, 3, 181, 5)])
@pytest.mark.parametrize("bias", [True, False])
@torch.no_grad()
def test_a_linear_layer_gives_the_same_by_either_kernel(shape, bias):
    layer = torch.nn.Linear(5, 7, bias=bias)
    layer.weight.data = torch.randn(5, 7).T
    inputs = torch.randn(*shape, 2)[..., 0]
    with fast_linear_layers(CPU):
        found = layer(inputs)
    torch.testing.assert_close(found, layer(inputs))


@pytest.fixture(autouse=True)
def on_amd_with_avx512(monkeypatch):
    """oneDNN also runs elsewhere, only slower."""
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"sse4a": True}, raising=False)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")


def rows_read_by_onednn(lengths, dtype=torch.float32):
    layer = torch.nn.Linear(1, 4, dtype=dtype)
    with torch.profiler.profile(record_shapes=True) as profile:
        for length in lengths:
            map_batches(lambda ids, _: layer(ids[..., None].to(dtype)).sum(1), [torch.ones(length)], CPU)
    return {event.input_shapes[0][0] for event in profile.events() if event.name == "aten::mkldnn_linear"}


@on_x86
def test_onednn_meets_few_shapes_whatever_the_lengths():
    assert rows_read_by_onednn([*range(33, 65), 1030]) == {16, 48, 64, 512}


@on_x86
def test_other_precisions_other_processors_and_a_disabled_onednn_keep_their_kernels(monkeypatch):
    assert not rows_read_by_onednn([64], torch.float64)
    with torch.autocast("cpu"):
        assert not rows_read_by_onednn([64])
    with monkeypatch.context() as older:
        older.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
        assert not rows_read_by_onednn([64])
    with monkeypatch.context() as intel:
        intel.setattr(torch.cpu, "get_capabilities", lambda: {"sse4a": False})
        assert not rows_read_by_onednn([64])
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert not rows_read_by_onednn([64])
