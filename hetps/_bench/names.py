"""hetps's names for the benchmarks of other tools."""

import re

from hetps._bench.microbenchmarks import MICROBENCHMARKS
from hetps._bench.workload import NAMES

_OTHERS = {"bcast": "broadcast", "pingpong": "latency"}


def known_benchmark(word: str) -> str | None:
    """For a word such as `alltoall_perf`, `Allreduce` or `bcast`."""
    squeezed = re.sub(r"[-_]|(perf|block)$", "", word.lower())
    known = {name.replace("_", ""): name for name in (*NAMES, *MICROBENCHMARKS)}
    return (known | _OTHERS).get(squeezed)
