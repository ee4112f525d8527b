"""Telling that memory has run out."""

import pytest

from hetps._core.processes import is_out_of_memory


def test_pytorch_running_out_of_host_memory_is_told_from_its_other_errors():
    torch = pytest.importorskip("torch")
    for size, expected in ((2**60, True), (-1, False)):
        with pytest.raises(RuntimeError) as raised:
            torch.empty(size)
        assert is_out_of_memory(raised.value) == expected
