"""When staleness pays: the time to a target under each mode, by link speed and kind of devices.

Every mode is treated alike. Each of its variants gets its own learning rate. In each cell, the mode
then runs the variant that should be soonest: that with the fewest samples to the target, over its
speed in that cell.
"""

import statistics
from collections.abc import Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from hetps._core.units import Rate, Seconds
from hetps._costmodel.topology import TYPICAL_INSIDE, typical_kind
from hetps._formats.cluster import Cluster, Host, LinkSpeed
from hetps._study import figures
from hetps._study.results import Cell, Table, median
from hetps._study.runner import Run, Runner
from hetps._study.tuning import tune, with_rate
from hetps._train import job_file

TITLE = "When staleness pays"
PARTS = ("map", "compression")

_SEEDS, _ROUND = 3, 256
_TASK: dict[str, Any] = {
    "model": {"sizes": [784, 256, 128, 10]},
    "data": {"name": "fashion-mnist"},
    "train": {"epochs": 4, "eval_every": 32, "target_accuracy": 0.86},
    "optimizer": {"name": "adam", "lr": 0.002},
}
_QUICK_TASK: dict[str, Any] = _TASK | {
    "model": {"sizes": [64, 512, 10]},
    "data": {"name": "digits"},
    "train": {"epochs": 20, "eval_every": 8, "target_accuracy": 0.9},
}
_LINKS = {"100 Mbit/s": "100mbit", "1 Gbit/s": "1gbit", "10 Gbit/s": "10gbit", "unlimited": ""}
_HOSTS = ("host1", "host2", "host3", "host4")
_DEVICES = {  # The slowdowns of the four, and the share of steps on which each is 5 times slower.
    "steady": ((10, 10, 10, 10), 0.0),
    "unequal": ((10, 10, 20, 40), 0.0),
    "stalling": ((10, 10, 10, 10), 0.25),
}
_VARIANTS: dict[str, dict[str, Any]] = {
    "bsp": {"mode": "bsp"},
    "wsp, wave 1, D 8": {"mode": "wsp", "wave": 1, "D": 8},
    "wsp, wave 4, D 1": {"mode": "wsp", "wave": 4, "D": 1},
    "diloco, wave 16": {"mode": "diloco", "wave": 16},
    "diloco, wave 64": {"mode": "diloco", "wave": 64},
}
_MODES = ("bsp", "wsp", "diloco")
_TUNED_ON = ("1 Gbit/s", "stalling")
_REAL = [("100 Mbit/s", "steady"), ("1 Gbit/s", "unequal"), ("unlimited", "stalling")]


def run(runner: Runner, parts: Sequence[str], quick: bool) -> list[Table]:
    runner.check_hosts(_HOSTS)
    study = _Study(runner, quick)
    return [{"map": study.map, "compression": study.compression}[part]() for part in parts]


class _Study:
    """Tunes every variant, and then makes either table."""

    def __init__(self, runner: Runner, quick: bool) -> None:
        self._runner, self._task = runner, _QUICK_TASK if quick else _TASK
        self._target = self._task["train"]["target_accuracy"]
        self._cells = _REAL if quick else [(a, b) for b, a in product(_DEVICES, _LINKS)]
        runs = {name: self._run(name, "none", *_TUNED_ON) for name in _VARIANTS}
        self._tuned = runner.each(partial(tune, runner), runs)

    def map(self) -> Table:
        runner, chosen = self._runner, self._choose()
        runs = {
            (cell, mode, seed): with_rate(self._run(*own, *cell), self._tuned[own[0]].rate, seed)
            for (cell, mode), own in chosen.items()
            for seed in range(_SEEDS)
        }
        results = runner.each(runner.simulate, runs)
        runner.report({key: run for key, run in runs.items() if key[0] in _REAL and not key[2]})
        rows: list[Sequence[Cell]] = []
        for cell in self._cells:
            seeds = {m: [results[cell, m, n] for n in range(_SEEDS)] for m in _MODES}
            times = {m: sorted(r.reached(self._target)[0] for r in seeds[m]) for m in _MODES}
            medians = [median(times[mode]) for mode in _MODES]
            ranges = (
                f"{times[m][0]:.1f} to {times[m][-1]:.1f}".replace("inf", "miss") for m in _MODES
            )
            used = (", ".join(chosen[cell, m]).removesuffix(", none") for m in _MODES)
            details = [f"{name}: {words}" for name, words in zip(used, ranges, strict=True)]
            rows.append((*cell, *medians, medians[0] / min(medians[1:]), "; ".join(details)))
        heading = ["link", "devices", *(f"{mode}, s" for mode in _MODES), "gain over bsp"]
        title = f"Seconds to {self._target:.0%}: the median of {_SEEDS} seeds (simulated)"
        table = Table("map", title, [*heading, "the best variants, with their ranges"], rows)
        return table.drawn(figures.staleness_map, _MODES)

    def _choose(self) -> dict[tuple[tuple[str, str], str], tuple[str, str]]:
        """For each cell and mode, the variant and its `compress`."""

        def timed(key: tuple[tuple[str, str], str, str]) -> Run:
            run = self._run(*key[1:], *key[0])
            train = replace(run.job.train, epochs=None, steps=max(64, 4 * (run.job.sync.wave or 1)))
            job = replace(run.job, train=replace(train, target_accuracy=None))
            return run._replace(name=f"{run.name}-timed", job=job, timing_only=True)

        keys = [*product(self._cells, _VARIANTS, ("none", "int8"))]
        speeds = self._runner.each(self._runner.simulate, {key: timed(key) for key in keys})

        def expected(key: tuple[tuple[str, str], str, str]) -> tuple[float, float]:
            tuned = self._tuned[key[1]].result
            return tuned.reached(self._target)[1] / speeds[key].speed, -tuned.best_accuracy

        return {
            (cell, mode): min(
                (k for k in keys if k[0] == cell and k[1].startswith(mode)), key=expected
            )[1:]
            for cell, mode in product(self._cells, _MODES)
        }

    def compression(self) -> Table:
        """Whole runs, whose rate decays to 0, so that the final accuracy is not left to chance."""
        variants, codecs = ("wsp, wave 1, D 8", "diloco, wave 16"), ("none", "bfloat16", "int8")

        def whole(variant: str, compress: str, seed: int) -> Run:
            run = self._run(variant, compress, "1 Gbit/s", "steady")
            train = replace(
                run.job.train,
                epochs=self._task["train"]["epochs"] // 2,
                target_accuracy=None,
                eval_every=10**6,
            )
            job = replace(
                run.job, train=train, optimizer=replace(run.job.optimizer, lr_schedule="linear")
            )
            return with_rate(
                run._replace(name=f"{run.name}-whole", job=job), self._tuned[variant].rate, seed
            )

        runs = {key: whole(*key) for key in product(variants, codecs, range(_SEEDS))}
        results, rows = self._runner.each(self._runner.simulate, runs), list[Sequence[Cell]]()
        for variant, compress in product(variants, codecs):
            own, plain = results[variant, compress, 0], results[variant, "none", 0]
            shares = (own.bytes_pushed / plain.bytes_pushed, own.bytes_pulled / plain.bytes_pulled)
            finals = [100 * results[variant, compress, n].curve[-1][2] for n in range(_SEEDS)]
            spread = (f"{f(finals):.2f}" for f in (statistics.fmean, min, max))
            rows.append((variant, compress, *(100 * each for each in shares), *spread))
        heading = [
            "variant",
            "compress",
            "bytes pushed, %",
            "pulled, %",
            "accuracy, %",
            "least",
            "most",
        ]
        title = f"What compression saves, and the final accuracy over {_SEEDS} seeds (simulated)"
        return Table("compression", title, heading, rows)

    def _run(self, variant: str, compress: str, link: str, devices: str) -> Run:
        """Four workers, each on a host of its own, with batches in proportion to their speeds."""
        (slowdowns, stalls), sync = _DEVICES[devices], _VARIANTS[variant] | {"compress": compress}
        total = sum(1 / each for each in slowdowns)
        workers = [
            {"devices": ["cpu"], "hosts": [name], "slowdown": float(each), "stall_chance": stalls}
            | {"batch_size": round(_ROUND / each / total)}
            for name, each in zip(_HOSTS, slowdowns, strict=True)
        ]
        sync["servers"] = 0 if (sync["mode"], compress) == ("bsp", "none") else len(_HOSTS)
        tables: dict[str, Any] = self._task | {
            "sync": sync,
            "pipeline": {"schedule": "1f1b"},
            "worker": workers,
        }
        tables["train"] = tables["train"] | {"emulation": "modelled"}
        if sync["mode"] == "wsp":  # As `hetps plan` sets it.
            tables["optimizer"] = tables["optimizer"] | {"lookahead": True}
        network = LinkSpeed(Rate.parse(link) if _LINKS[link] else Rate(1e12), Seconds(50e-6))
        hosts = (
            Host(name, devices=("cpu",), inside=TYPICAL_INSIDE, network=network) for name in _HOSTS
        )
        cluster = Cluster(kind=(typical_kind("cpu", "cpu", 1),), host=tuple(hosts))
        name = "-".join([variant, compress, _LINKS[link] or link, devices]).replace(", ", "-")
        job = job_file.parse(tables, Path.cwd())
        return Run(name.replace(" ", ""), job, cluster, link=_LINKS[link])
