"""The studies of speed: one virtual worker, the allocations, more GPUs, and other assumptions."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from msgspec.structs import replace

from hetps._core.units import Rate
from hetps._formats.cluster import Cluster
from hetps._formats.job import Job
from hetps._planner.groupings import DeviceGroup, Grouping
from hetps._planner.plan import Constraints, plan
from hetps._study import figures
from hetps._study.hetpipe import testbed
from hetps._study.hetpipe.layouts import Layouts
from hetps._study.results import Cell, Table
from hetps._study.runner import Run, Runner
from hetps._sync.strategy import strategy_of

SPEED = "images/s"
EQUAL, PROPORTIONAL = "all-reduce", "all-reduce, proportional"
_FEWER, _UNPIPELINED = "without the weakest host", "Nm = 1"
_RIVALS = ("ED-local", EQUAL, PROPORTIONAL, "ED", "NP", _FEWER, _UNPIPELINED)


class Throughput:
    """Each public method is one part. `models` are by their titles."""

    def __init__(self, runner: Runner, models: Mapping[str, Layouts], Nm: Sequence[int]) -> None:
        self._runner, self._models, self._Nm = runner, models, Nm

    def one_worker(self) -> list[Table]:
        """Each worker that some allocation has, alone."""
        rows: list[Sequence[Cell]] = []
        for model, layouts in self._models.items():
            groups = {
                _name(group): group for each in layouts.allocations.values() for group in each
            }
            for name, group in groups.items():
                runs = self._by_nm(f"{model}-{name}", layouts, (group,))
                ends = {*[*runs][:1], self._best(runs)} & runs.keys()
                results = self._runner.report(runs, real=sorted(ends))
                shown = sorted(ends) if self._runner.launcher else runs
                rows += [(model, name, Nm, results[Nm].speed) for Nm in shown]
        title = f"One virtual worker, for each Nm that fits in memory ({self._runner.timing})"
        table = Table("one-worker", title, ["model", "hosts", "Nm", SPEED], rows)
        return [table.drawn(figures.lines, "hosts", "Nm", SPEED)]

    def allocation(self) -> list[Table]:
        rows: list[Sequence[Cell]] = []
        for model, layouts in self._models.items():
            runs = self._baselines(model, layouts) | self._allocations(model, layouts)
            runs |= {f"planned {mode}": _planned(model, layouts, mode) for mode in ("bsp", "wsp")}
            speeds = {name: each.speed for name, each in self._runner.report(runs).items()}
            for name, run in runs.items():
                ratio, pipeline = speeds[name] / speeds.get(EQUAL, math.nan), run.job.pipeline
                waves = strategy_of(run.job).rule.wave if run.job.sync.mode == "wsp" else "-"
                rows.append((model, name, waves, pipeline.microbatches or 1, speeds[name], ratio))
        heading = ["model", "method", "Nm", "micro-batches", SPEED, "against all-reduce"]
        title = f"All devices, under each allocation ({self._runner.timing})"
        return [Table("allocation", title, heading, rows).drawn(figures.bars, "method", SPEED)]

    def growth(self) -> list[Table]:
        """The hosts join one by one, the fastest first."""
        rows: list[Sequence[Cell]] = []
        for model, whole in self._models.items():
            for name, layouts in _growing(model, whole):
                runs = self._baselines(name, layouts) | self._allocations(
                    name, layouts, ["ED-local"]
                )
                runs = {key: runs[key] for key in (EQUAL, PROPORTIONAL, "ED-local") if key in runs}
                devices = len(layouts.topology.devices)
                rows += [(model, n, devices, r.speed) for n, r in self._runner.report(runs).items()]
        title = f"Adding ever weaker hosts ({self._runner.timing})"
        table = Table("growth", title, ["model", "method", "devices", SPEED], rows)
        return [table.drawn(figures.lines, "method", "devices", SPEED)]

    def sensitivity(self, quick: bool = False) -> list[Table]:
        """The conclusions as ratios, on clusters that differ from the assumed one."""
        rows: list[Sequence[Cell]] = []
        for model, assumed in self._models.items():
            chosen = self._allocations(model, assumed)
            Nm = {key: [run.job.pipeline.Nm or 1] for key, run in chosen.items()}
            for number, (label, cluster) in enumerate(_variants(assumed, quick).items()):
                name = f"{model}-variant{number}" if number else model
                runs = self._rivals(name, Layouts(assumed.job, cluster), Nm)
                results = self._runner.each(self._runner.simulate, runs)
                speeds = (results[key].speed if key in results else math.nan for key in _RIVALS)
                best, *others = speeds
                rows.append((model, label, best, *(best / other for other in others)))
        heading = ["model", "cluster", f"ED-local, {SPEED}", *_RIVALS[1:]]
        title = "How many times faster ED-local is than each rival, on other clusters (simulated)"
        return [Table("sensitivity", title, heading, rows)]

    def _rivals(self, name: str, layouts: Layouts, Nm: Mapping[str, list[int]]) -> dict[str, Run]:
        """The `_RIVALS` that fit. `Nm` has each allocation's."""
        runs, local = self._baselines(name, layouts), Nm.get("ED-local", [1])
        for key in (key for key in _RIVALS if key in Nm):
            runs |= self._allocations(name, layouts, [key], Nm[key])
        fewer = [*_growing(name, layouts)][-2:][0]
        for key, where, own in ((_FEWER, fewer, local), (_UNPIPELINED, (name, layouts), [1])):
            if found := self._allocations(*where, ["ED-local"], own):
                runs[key] = found["ED-local"]
        return {key: run for key, run in runs.items() if key in _RIVALS}

    def _by_nm(
        self,
        name: str,
        layouts: Layouts,
        grouping: Grouping,
        local: bool = True,
        Nm: Sequence[int] = (),
    ) -> dict[int, Run]:
        jobs = {each: layouts.hetpipe(grouping, each, local) for each in Nm or self._Nm}
        return {n: timed(f"{name}-Nm{n}", job, layouts) for n, job in jobs.items() if job}

    def _best(self, runs: Mapping[int, Run]) -> int:
        """The least Nm that comes within a percent of the best speed. 0 if none fits."""
        speeds = {n: r.speed for n, r in self._runner.each(self._runner.simulate, runs).items()}
        return min((n for n in speeds if speeds[n] >= 0.99 * max(speeds.values())), default=0)

    def _allocations(
        self, name: str, layouts: Layouts, only: Sequence[str] = (), Nm: Sequence[int] = ()
    ) -> dict[str, Run]:
        """Each with its best Nm."""
        known = layouts.allocations
        # With one kind of device, each host's worker is also an equal share.
        named = {**known, "ED-local": known.get("ED", known["NP"])}
        found: dict[str, Run] = {}
        for key in only or sorted(named, key=["NP", "ED", "ED-local", "HD"].index):
            runs = self._by_nm(f"{name}-{key}", layouts, named[key], key == "ED-local", Nm)
            found |= {key: runs[self._best(runs)]} if runs else {}
        return found

    def _baselines(self, name: str, layouts: Layouts) -> dict[str, Run]:
        jobs = {
            EQUAL: layouts.all_reduce(),
            "all-reduce, overlapped": layouts.all_reduce(overlapped=True),
            PROPORTIONAL: layouts.all_reduce(proportional=True),
        }
        named = ((key, f"{name}-{key.replace(', ', '-')}", job) for key, job in jobs.items())
        return {key: timed(own, job, layouts) for key, own, job in named if job}


def timed(name: str, job: Job, layouts: Layouts, waves: int = 8) -> Run:
    """The job, as long as it takes to time it."""
    rule = strategy_of(job).rule
    train = replace(job.train, steps=waves * max(rule.wave, rule.delay), epochs=None)
    return Run(name, replace(job, train=train), layouts.cluster, timing_only=True)


def _name(group: DeviceGroup) -> str:
    hosts = Counter(device.host for device in group)
    if all(len(host) == 1 for host in hosts):
        return "".join(hosts.elements())
    return "+".join(host + f"x{count}" * (count > 1) for host, count in hosts.items())


def _planned(model: str, layouts: Layouts, mode: str) -> Run:
    """The synchronous plan gets the round of the all-reduce, and the other that of HetPipe."""
    workers = len(layouts.topology.devices if mode == "bsp" else layouts.allocations["NP"])
    schedule = "1f1b" if mode == "bsp" else "hetpipe"
    sync = replace(layouts.job.sync, mode=mode, servers=int(mode != "bsp"), pull="lazy")
    job = replace(layouts.job, sync=sync, pipeline=replace(layouts.job.pipeline, schedule=schedule))
    found = plan(job, layouts.cluster, Constraints(samples=workers * job.train.batch_size))
    return timed(f"{model}-planned-{mode}", found.job, layouts)


def _growing(name: str, whole: Layouts) -> Iterator[tuple[str, Layouts]]:
    speeds = {each[0].host: whole.speed(each[0]) for each in whole.allocations["NP"]}
    hosts = sorted((h for h in whole.cluster.host if h.devices), key=lambda h: -speeds[h.name])
    for count in range(1, len(hosts)):
        yield f"{name}-{count}-hosts", Layouts(whole.job, whole.cluster.of_hosts(hosts[:count]))
    yield name, whole


def _variants(layouts: Layouts, quick: bool) -> dict[str, Cluster]:
    cluster = layouts.cluster
    ten = testbed.with_links(cluster, network=Rate.parse("10 Gbit/s"))
    variants = {"as assumed": cluster, "a 10 Gbit/s network": ten}
    if quick:
        return variants
    ranked = [
        *dict.fromkeys(each.kind for each in sorted(layouts.topology.devices, key=layouts.speed))
    ]
    weak = ranked[: len(ranked) // 2]

    def only_weak(factor: float, kind: str) -> float:
        return factor if kind in weak else 1

    for factor, words in ((0.7, "30% slower"), (1.3, "30% faster")):
        variants[f"all devices {words}"] = testbed.with_devices(
            cluster, partial(lambda n, _: n, factor)
        )
        variants[f"the weaker half {words}"] = testbed.with_devices(
            cluster, partial(only_weak, factor)
        )
        variants[f"all links {words}"] = testbed.with_links(cluster, factor)
    return variants
