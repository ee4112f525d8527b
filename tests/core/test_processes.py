"""Telling that memory has run out."""

import mmap
import multiprocessing

import pytest

from hetps._core.processes import is_out_of_memory, resident_memory


def test_pytorch_running_out_of_host_memory_is_told_from_its_other_errors():
    torch = pytest.importorskip("torch")
    for size, expected in ((2**60, True), (-1, False)):
        with pytest.raises(RuntimeError) as raised:
            torch.empty(size)
        assert is_out_of_memory(raised.value) == expected


def test_a_forked_child_reads_its_own_memory():
    def grow():
        before, fresh = resident_memory().anonymous, mmap.mmap(-1, 64 << 20, mmap.MAP_PRIVATE)
        fresh[:: mmap.PAGESIZE] = b"x" * (len(fresh) // mmap.PAGESIZE)
        assert resident_memory().anonymous - before > len(fresh) // 2

    resident_memory()
    (child := multiprocessing.get_context("fork").Process(target=grow)).start()
    child.join()
    assert child.exitcode == 0
