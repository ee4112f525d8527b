"""When a split stage beats a deeper pipeline or another replica. Real ranks, emulated speeds.

python benchmarks/splits.py         about four minutes
"""

from planning import BASE, on_one_core, speed_of, written
from tables import heading, row

FAST, SLOW = 3, 9
SHAPES = {
    "2 layers 2,048 wide, batch 32": ([2048, 2048, 2048, 10], 32, False),
    "the same, recomputing": ([2048, 2048, 2048, 10], 32, True),
    "1 layer 4,096 wide, batch 64": ([2048, 4096, 10], 64, False),
    "8 layers 256 wide, batch 32": ([*[256] * 9, 10], 32, False),
    "8 layers 256 wide, batch 1,024": ([*[256] * 9, 10], 1024, False),
    "the same, recomputing ": ([*[256] * 9, 10], 1024, True),
}


def layouts(batch):
    """All are synchronous, and take the same samples in a round."""
    split = {"devices": [["cpu", "cpu"]], "slowdown": [[FAST, SLOW]], "batch_size": batch}
    chain = {"devices": ["cpu", "cpu"], "slowdown": [FAST, SLOW], "batch_size": batch}
    replicas = [
        {"devices": ["cpu"], "slowdown": slowdown, "batch_size": batch * share // 4}
        for slowdown, share in ((FAST, 3), (SLOW, 1))
    ]
    return {
        "the fast device alone": [([replicas[0] | {"batch_size": batch}], 1)],
        "even split": [([split | {"shares": [[1, 1]]}], 1)],
        "planned split": [([split], 1)],
        "pipeline": [([chain], pieces) for pieces in (2, 6)],
        "replicas": [(replicas, 1)],
    }


on_one_core()
heading("samples/s", *layouts(4), "planned / even")
for label, (sizes, batch, recompute) in SHAPES.items():
    job = BASE | {"model": {"sizes": sizes}, "data": BASE["data"] | {"shape": sizes[:1]}}
    job |= {"train": {"steps": 12}, "memory": {"recompute": recompute}}
    speeds = {
        name: max(
            speed_of(
                written(
                    job | {"worker": workers, "pipeline": {"schedule": "1f1b", "microbatches": n}}
                )
            )
            for workers, n in options
        )
        for name, options in layouts(batch).items()
    }
    gain = speeds["planned split"] / speeds["even split"]
    row(label.strip(), *(f"{speed:,.0f}" for speed in speeds.values()), f"{gain:.2f}")
