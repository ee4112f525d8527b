"""Orders a host's ranks so that a ring through them runs on NVLink."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice

_MOST_TRIES = 100_000


def linked_to(bus: str, others: Sequence[str]) -> list[bool]:
    """Whether NVLink joins the GPU at one PCI address to each of the others. Unknown is no."""
    try:
        import pynvml
    except ImportError:
        return [False] * len(others)

    def linked(other: str) -> bool:
        pair = (pynvml.nvmlDeviceGetHandleByPciBusId(each) for each in (bus, other))
        status = pynvml.nvmlDeviceGetP2PStatus(*pair, pynvml.NVML_P2P_CAPS_INDEX_NVLINK)
        return bool(status == pynvml.NVML_P2P_STATUS_OK)

    try:
        pynvml.nvmlInit()
        return [other == bus or linked(other) for other in others]
    except pynvml.NVMLError:
        return [False] * len(others)


def ring_order(ranks: Sequence[int], linked: Callable[[int, int], bool]) -> list[int]:
    """The ring with the most links that a bounded search finds. Linked ranks are tried first."""

    def rings(path: list[int], left: list[int]) -> Iterator[list[int]]:
        if not left:
            yield path
        for rank in [r for r in left if linked(path[-1], r)] or left[:1]:
            yield from rings([*path, rank], [other for other in left if other != rank])

    def links(ring: list[int]) -> int:
        return sum(linked(ring[n - 1], rank) for n, rank in enumerate(ring))

    best = list(ranks)
    for ring in islice(rings(best[:1], best[1:]), _MOST_TRIES // len(ranks)):
        if links(best) == len(ranks):
            break
        best = max(best, ring, key=links)
    return best
