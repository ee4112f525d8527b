"""The study of convergence: how soon each method reaches a model's target accuracy."""

import math
import statistics
from collections.abc import Mapping, Sequence
from functools import partial

from msgspec.structs import replace

from hetps._study import figures
from hetps._study.hetpipe.layouts import Layouts
from hetps._study.hetpipe.throughput import EQUAL, PROPORTIONAL, timed
from hetps._study.results import Cell, Table, median
from hetps._study.runner import Run, Runner
from hetps._study.tuning import tune, with_rate

_CLOCK_WAVES = 48  # Longer than the largest D.


def convergence(
    runner: Runner,
    models: Mapping[str, Layouts],
    clock: Layouts | None,
    bounds: Sequence[int],
    Nm: Sequence[int],
    seeds: int,
    samples_per_test: int,
) -> list[Table]:
    """ED-local with each D and Nm, against all-reduce. Every method has its own learning rate.

    With a `clock`, a run's samples take as long as that model's do under the same method.
    """
    runs = {}
    for model, layouts in models.items():
        for method, run in _methods(model, layouts, bounds, Nm).items():
            samples = sum(each.batch_size or 0 for each in run.job.workers)
            train = replace(run.job.train, eval_every=max(1, samples_per_test // samples))
            runs[model, method] = run._replace(job=replace(run.job, train=train))

    tuned = runner.each(partial(tune, runner), runs)
    finals = {(k, n): with_rate(runs[k], tuned[k].rate, n) for k in runs for n in range(seeds)}
    results = runner.report(finals)
    if clock:
        methods = _methods("clock", clock, bounds, Nm).items()
        timings = runner.each(
            runner.simulate, {m: timed(*r[:2], clock, _CLOCK_WAVES) for m, r in methods}
        )
        results = {key: each.at_pace_of(timings[key[0][1]]) for key, each in results.items()}
    by_method = {key: [results[key, seed] for seed in range(seeds)] for key in runs}
    targets = {model: each.job.train.target_accuracy or 1 for model, each in models.items()}

    rows: list[Sequence[Cell]] = []
    for (model, method), own in by_method.items():
        times = sorted(each.reached(targets[model])[0] for each in own)
        rate = f"{tuned[model, method].rate:.2g} ({tuned[model, method].grid})"
        speed, waiting = (
            statistics.fmean(getattr(r, n) for r in own) for n in ("speed", "waiting")
        )
        spread = (median(times), times[0], times[-1], times.count(math.inf))
        rows.append((model, method, rate, speed, 100 * waiting, *spread))
    heading = ["model", "method", "learning rate (its grid)", "samples/s", "waiting, %"]
    heading += ["seconds to the target", "least", "most", "misses"]
    aims = ", ".join(f"{target:.0%} for the {model}" for model, target in targets.items())
    title = f"Time to {aims}: the median of {seeds} seeds ({runner.timing})"
    drawn = {k: v for k, v in by_method.items() if k[1].startswith((EQUAL, f"Nm = {Nm[-1]},"))}
    return [Table("convergence", title, heading, rows, partial(figures.curves, drawn, targets))]


def _methods(
    name: str, layouts: Layouts, bounds: Sequence[int], Nm: Sequence[int]
) -> dict[str, Run]:
    """Those that fit in memory."""
    grouping = layouts.allocations.get("ED", layouts.allocations["NP"])
    jobs = {EQUAL: layouts.all_reduce(), PROPORTIONAL: layouts.all_reduce(proportional=True)}
    jobs |= {f"Nm = {n}, D = {D}": layouts.hetpipe(grouping, n, D=D) for n in Nm for D in bounds}
    return {
        method: Run(f"{name}-{method.replace(' = ', '').replace(', ', '-')}", job, layouts.cluster)
        for method, job in jobs.items()
        if job
    }
