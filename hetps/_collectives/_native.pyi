import mmap
from collections.abc import Callable
from typing import Any

import numpy as np

from hetps._devices import Array

def kernels() -> list[tuple[str, str]]:
    """The op and dtype of each kernel, by index."""

class Board:
    def __init__(
        self,
        memory: mmap.mmap,
        rank: int,
        size: int,
        spin: bool,
        reach: bool,
        wait: Callable[[int], None],
        recipes: list[dict[str | None, dict[np.dtype[Any], tuple[int, int | None, int]]]],
        /,
    ) -> None: ...
    def bind(
        self, general: Callable[..., Any], fail: Callable[[int, BaseException], object], /
    ) -> Callable[..., Any]: ...
    def run(
        self,
        digest: int,
        kind: int,
        root: int,
        kernel: int | None,
        routes: bytes,
        longest: int,
        x: Array,
        out: Array,
        /,
    ) -> bool: ...
    def meet(self, digest: int, /) -> bool: ...
