import mmap
from collections.abc import Callable
from typing import Any

import numpy as np

from hetps._devices import Array

def kernels() -> list[tuple[str, str]]:
    """The op and dtype of each kernel, by index."""

class Board:
    """Both methods return `out`; False if the ranks disagree; None if they did not start."""

    def __init__(
        self,
        memory: mmap.mmap,
        rank: int,
        size: int,
        spin: bool,
        wait: Callable[[int], None],
        recipes: dict[str, dict[np.dtype[Any], tuple[int, int]]],
        /,
    ) -> None: ...
    def all_reduce(self, x: object, op: object, out: object, /) -> Any:
        """The whole public call, for plain arrays that have a recipe."""

    def reduce(self, digest: int, kernel: int, x: Array, out: Array, /) -> Any:
        """The reduction alone, for arrays that Python has prepared."""
