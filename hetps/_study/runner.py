"""Runs a study's jobs, simulated or for real, and keeps their files and results in its folder."""

import csv
import hashlib
import io
import logging
import multiprocessing
import os
import shlex
import shutil
import signal
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self, TypeVar

import msgspec

from hetps._core import durable
from hetps._core.errors import HetpsError, InputError, listed
from hetps._core.log import logger
from hetps._core.threads import THREAD_VARIABLES, limit_threads, usable_cores
from hetps._formats import cluster_file, toml
from hetps._formats.cluster import Cluster
from hetps._formats.job import Job
from hetps._launch.hosts import launcher_for, unreachable
from hetps._launch.launcher import supervise
from hetps._study.results import Result, Table
from hetps._train import job_file, metrics
from hetps._train.folder import read_summary
from hetps._train.run_io import RunFiles, RunIO
from hetps._train.simulate import prepare_simulation
from hetps._train.summary import summarise

K = TypeVar("K")
T = TypeVar("T")
U = TypeVar("U")


class Run(NamedTuple):
    """A job on a cluster, under the `name` of its files."""

    name: str
    job: Job
    cluster: Cluster
    timing_only: bool = False
    link: str = ""
    """What `{rate}` stands for in the launcher."""


class Runner:
    """Simulates runs on all cores. With a `launcher`, it also makes the reported runs for real."""

    def __init__(self, folder: Path, launcher: str | None = None) -> None:
        self.folder, self.launcher = folder, launcher
        for name in ("jobs", "clusters", "results", *["runs"] * bool(launcher)):
            (folder / name).mkdir(parents=True, exist_ok=True)
        context = multiprocessing.get_context("spawn")
        self._pool = ProcessPoolExecutor(len(usable_cores()), context, _prepare_process)
        self._locks: dict[str, threading.Lock] = {}
        self._checked: dict[str, tuple[str, float, float]] = {}
        self._is_emulated = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    @property
    def timing(self) -> str:
        """The label of the reported runs."""
        return "simulated" if not self.launcher else "emulated" if self._is_emulated else "measured"

    def each(self, work: Callable[[T], U], items: Mapping[K, T]) -> dict[K, U]:
        """Calls `work` on all items side by side, so that their simulations share the cores."""
        with ThreadPoolExecutor(2 * len(usable_cores())) as threads:
            try:
                return dict(zip(items, threads.map(work, items.values()), strict=True))
            except BaseException:
                self._pool.shutdown(wait=False, cancel_futures=True)
                raise

    def simulate(self, run: Run) -> Result:
        with self._locks.setdefault(run.name, threading.Lock()):
            files, inputs = self._write(run)

            def work() -> Result:
                return self._pool.submit(_simulate, *files, run.timing_only, inputs).result()

            return self._kept(f"{run.name}.simulated", inputs, work)

    def report(self, runs: Mapping[K, Run], real: Iterable[K] | None = None) -> dict[K, Result]:
        """The runs' results. With a launcher, those of `real`, or else all, are from real runs."""
        results = self.each(self.simulate, runs)
        for key in (runs if real is None else real) if self.launcher else ():
            run, predicted = runs[key], results[key]
            results[key], self._is_emulated = self._launch(run), run.job.emulated
            self._checked[run.name] = ("samples/s", predicted.speed, results[key].speed)
            if target := run.job.train.target_accuracy:
                times = (each.reached(target)[0] for each in (predicted, results[key]))
                self._checked[f"{run.name} "] = (
                    f"seconds to {target:.0%}",
                    next(times),
                    next(times),
                )
        return results

    def predictions(self) -> Table:
        """Each real run's figures beside the simulator's."""
        rows = [
            (name.strip(), what, predicted, real, 100 * (predicted / real - 1))
            for name, (what, predicted, real) in self._checked.items()
        ]
        heading = ["run", "figure", "simulated", self.timing, "error, %"]
        return Table("predictions", "The real runs beside their predictions", heading, rows)

    def _write(self, run: Run) -> tuple[tuple[Path, Path], str]:
        """A run is made from its files, so that they repeat it exactly."""
        job, cluster = (toml.dumps(toml.without_defaults(each)) for each in (run.job, run.cluster))
        shared = self.folder / f"clusters/{_digest(cluster)}.toml"
        with self._locks.setdefault(shared.name, threading.Lock()):
            durable.replace(shared, cluster.encode())
        how = "--timing-only" if run.timing_only else "--simulate"
        command = f"# hetps train jobs/{run.name}.toml {how} --cluster clusters/{shared.name}\n"
        (own := self.folder / f"jobs/{run.name}.toml").write_text(command + job, encoding="utf-8")
        return (own, shared), _digest(command + job)

    def _kept(self, name: str, inputs: str, work: Callable[[], Result]) -> Result:
        path = self.folder / f"results/{name}.json"
        with suppress(FileNotFoundError, msgspec.DecodeError):
            if (result := msgspec.json.decode(path.read_bytes(), type=Result)).inputs == inputs:
                return result
        durable.replace(path, msgspec.json.encode(result := work()))
        logger.info("%s: %s samples/s", name, f"{result.speed:,.0f}")
        return result

    def check_hosts(self, names: Sequence[str]) -> None:
        """Before any simulation, since those take long."""
        if self.launcher and (lost := unreachable(self._launcher(""), names)):
            raise InputError(f"--launcher cannot start Python on {listed(lost)}; try it by hand.")

    def _launcher(self, rate: str) -> list[str]:
        return [word.replace("{rate}", rate) for word in shlex.split(self.launcher or "")]

    def _launch(self, run: Run) -> Result:
        (path, _), files = self._write(run)
        out, words = self.folder / "runs" / run.name, self._launcher(run.link)
        inputs, log = _digest(files + shlex.join(words)), out.with_name(f"{out.name}.log")

        def work() -> Result:
            shutil.rmtree(out, ignore_errors=True)
            with log.open("wb") as file, launcher_for(words, run.job.hosts or ()) as launcher:
                supervise(run.job.ranks, ["train", f"--out={out}", "--", str(path)], launcher, file)
            summary = read_summary(out)
            if not summary or summary["stopped"] == "interrupted":
                raise HetpsError(f"{path} did not finish; see {log}, and run the study again.")
            rows = csv.DictReader((out / metrics.FILE_NAME).read_text().splitlines())
            return Result.of(inputs, run.job, summary, [*rows])

        return self._kept(f"{run.name}.real", inputs, work)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _prepare_process() -> None:
    """With one thread, the arithmetic rounds alike on every run."""
    os.environ.update(dict.fromkeys(THREAD_VARIABLES, "1"))
    logger.setLevel(logging.ERROR)  # Or every run would repeat its warnings.
    limit_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def _simulate(job: Path, cluster: Path, timing_only: bool, inputs: str) -> Result:
    run = prepare_simulation(job_file.load(job), cluster_file.load(cluster), timing_only)
    with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        files = RunFiles(nowhere, nowhere, text := io.StringIO())
        outcome, _ = run.run(RunIO(files), run.plan.job.train.seed)
    rows = csv.DictReader((metrics.HEADING + text.getvalue()).splitlines())
    return Result.of(inputs, run.plan.job, summarise(run.plan, outcome), [*rows])
