import pytest
import torch

from card_hf import InputError
from card_hf.errors import is_out_of_memory, writing


@pytest.mark.parametrize("error", [KeyError("a bug"), RuntimeError("shapes differ"), InputError("bad")])
def test_an_error_that_is_not_the_disks_passes_as_it_is(error):
    with pytest.raises(type(error)) as caught, writing("folder"):
        raise error
    assert caught.value is error


def test_only_a_lack_of_space_asks_whether_the_disk_is_full(tmp_path):
    with pytest.raises(OSError, match=r"^Cannot write to folder: .*Is a directory"), writing("folder"):
        tmp_path.write_text("text")
    with pytest.raises(OSError, match="is the disk full"), writing("folder"), open("/dev/full", "w") as file:
        file.write("text")


@pytest.mark.parametrize("size", [1, 100_000])
def test_torch_words_a_full_disk_by_where_the_write_stops(size):
    with pytest.raises(OSError, match="is the disk full"), writing("folder"):
        torch.save(torch.zeros(size), "/dev/full")


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), True),
        (RuntimeError("CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported"), True),
        (RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 8 bytes."), True),
        (OSError(12, "Cannot allocate memory"), True),
        (RuntimeError("cuDNN error: CUDNN_STATUS_NOT_SUPPORTED."), False),
        (InputError("Ran out of memory on one text."), False),
    ],
)
def test_a_lack_of_memory_is_known_in_each_librarys_words(error, expected):
    assert is_out_of_memory(error) is expected
