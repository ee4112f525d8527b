"""What stale updates cost in accuracy on Fashion-MNIST, and what each remedy wins back.

python benchmarks/staleness.py [--epochs N] [--seeds N]     (about 5 minutes)

Two workers with Nm = 4 and D = 4, simulated: the arithmetic is real. They are equally fast, and
pull after every push. The worst case is a deterministic run, where every minibatch is as stale as
the bounds allow. All see the same samples as the synchronous run.
"""

import argparse
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tables import heading, row

from hetps._core.threads import limit_threads
from hetps._train import job_file
from hetps._train.folder import RunFolder
from hetps._train.simulate import prepare_simulation, simulate

JOB = """
model.sizes = [784, 256, 128, 10]
data.name = "fashion-mnist"
train = { batch_size = 64, eval_every = 1000000 }
optimizer.lr_schedule = "linear"
sync.D = 4
pipeline.Nm = 4
worker = [{ devices = ["cpu"], count = 2 }]
"""
OPTIMIZERS = {
    "SGD at 0.02, momentum 0.9": ["optimizer.lr=0.02", "optimizer.momentum=0.9"],
    "Adam at 0.001": ["optimizer.name=adam"],
}
LOOKAHEAD, DAMPING = "optimizer.lookahead=true", "optimizer.damping=0.25"
WORST = "sync.deterministic=true"
METHODS = {
    "synchronous": ["sync.mode=bsp", "pipeline.Nm=1"],
    "the plain rule": [],
    "lookahead": [LOOKAHEAD],
    "worst case: the plain rule": [WORST],
    "worst case: damping = 0.25": [WORST, DAMPING],
    "worst case: lookahead": [WORST, LOOKAHEAD],
    "worst case: both": [WORST, LOOKAHEAD, DAMPING],
}


def accuracy(settings):
    limit_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "job.toml")).write_text(JOB)
        summary = simulate(
            prepare_simulation(job_file.load(path, settings)), RunFolder(Path(folder, "run"))
        )
    return 100 * summary["test_accuracy"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    heading("test accuracy, %", *OPTIMIZERS)
    with ProcessPoolExecutor() as pool:
        for name, method in METHODS.items():
            common = [*method, f"train.epochs={args.epochs}"]
            cells = [
                pool.map(accuracy, [[*common, *own, f"train.seed={n}"] for n in range(args.seeds)])
                for own in OPTIMIZERS.values()
            ]
            seeds = [[*cell] for cell in cells]
            row(name, *(f"{statistics.fmean(s):.2f} ({min(s):.2f} to {max(s):.2f})" for s in seeds))
