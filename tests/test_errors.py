import pytest

from card_hf import InputError
from card_hf.errors import writing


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
