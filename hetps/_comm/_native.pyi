"""The C extension, whose source is in native/."""

from collections.abc import Callable
from typing import Any

import numpy as np

from hetps._core.devices import Array

def kernels() -> list[tuple[str, str]]:
    """The op and dtype of each kernel, by index."""

class Context:
    """One rank's view of a communicator's shared memory. `NativeHandshake` is its only user."""

    def __init__(
        self,
        memory: memoryview,
        rank: int,
        size: int,
        spin: bool,
        yields: int,
        wait: Callable[[int], None],
        recipes: list[dict[str | None, dict[np.dtype[Any], bytes]]],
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
        kernel: int,
        routes: bytes,
        longest: int,
        x: Array,
        out: Array,
        /,
    ) -> bool: ...
    def meet(self, digest: int, /) -> bool: ...
