"""From a job and a cluster to the best job, its runners-up, and the frontier of time and memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from msgspec.structs import replace

from hetps._core.errors import InputError, count
from hetps._core.units import Bytes
from hetps._costmodel.topology import Topology, nominal
from hetps._formats.cluster import Cluster
from hetps._formats.job import Job
from hetps._planner.candidate import SEARCH, Candidate
from hetps._planner.refine import refine
from hetps._planner.search import MERIT, Search
from hetps._planner.settings import PipelineSettings, pipeline_named, schedules_for
from hetps._planner.simulation import CandidateSimulation
from hetps._sync.strategy import strategy_of
from hetps._train.defaults import check_combination
from hetps._train.prepare import load

ORIGINS = ("NP", "ED", "HD", SEARCH)

_FINALISTS = 12
_MESSAGES = 25_000  # For all simulations, times the root of the number of devices.


@dataclass(frozen=True)
class Constraints:
    samples: int | None = None
    """In a round. By default, as many for each device as the job has."""
    schedules: Sequence[str] = ()
    origins: Sequence[str] = ORIGINS
    memory: Bytes | None = None
    """The most to use of any device."""


@dataclass(frozen=True)
class SearchResult:
    job: Job
    topology: Topology
    ranking: list[Candidate]
    """The plan, and then its runners-up."""
    frontier: list[Candidate]
    """Each is the fastest within its memory, by formula."""


def plan(job: Job, cluster: Cluster | None, constraints: Constraints) -> SearchResult:
    job, model, dataset = load(job, timing_only=True)
    topology = Topology(
        _limited(cluster or nominal(job), constraints.memory or job.memory.room), model.profile
    )
    stages = sum(worker.ranks for worker in job.workers)
    own = sum(worker.batch_size or 0 for worker in job.workers)
    samples = constraints.samples or max(own, own * len(topology.devices) // stages)
    for schedule in constraints.schedules:
        check_combination(
            PipelineSettings(schedule, 1, stages).apply(
                replace(job, worker=tuple(replace(w, cuts=None) for w in job.worker))
            )
        )
    schedules = constraints.schedules or schedules_for(job)
    if any(len(reach) > 1 for reach in model.layers_using.values()):
        schedules = [each for each in schedules if not pipeline_named(each).staggers] or ["2bw"]
    search = Search(job, topology, samples, schedules)
    search.run(constraints.origins)
    if not search.found:
        raise InputError(_why_none(search, job, topology, samples, constraints))

    allowance = _MESSAGES * max(16, len(topology.devices)) ** 0.5

    def simulate(candidate: Candidate, leeway: float = 1) -> Candidate:
        nonlocal allowance
        if (
            trial := CandidateSimulation(candidate, job, model, topology)
        ).messages > leeway * allowance:
            return candidate
        allowance -= trial.messages
        return trial.run(dataset)

    # The favourite may take the whole allowance, and more.
    first, *others = map(search.polish, _finalists(search.found))
    ranking = [simulate(first, leeway=2), *map(simulate, others)]
    if SEARCH in constraints.origins and ranking[0].simulated:
        best = max((each for each in ranking if each.simulated), key=MERIT)
        allowance = _MESSAGES * max(16, len(topology.devices)) ** 0.5 / 2
        ranking += refine(best, search, simulate, job.train.seed)
    # A formula is more hopeful than the simulator, so it does not compete with it.
    favourite = ranking[0].simulated
    ranking.sort(key=lambda each: (each.simulated and favourite, each.merit), reverse=True)
    return SearchResult(ranking[0].job(job, topology), topology, ranking, _frontier(search.found))


def _limited(cluster: Cluster, memory: Bytes | None) -> Cluster:
    """Without noise, which would only blur the comparison."""
    kinds = (
        replace(kind, memory=min(filter(None, (kind.memory, memory)), default=None))
        for kind in cluster.kind
    )
    return replace(cluster, kind=tuple(kinds), noise=0.0)


def _finalists(found: list[Candidate]) -> list[Candidate]:
    """The best few; and since formulas err alike on like candidates, the best of each sort."""
    ranked = sorted(found, key=MERIT, reverse=True)
    close = [each for each in ranked if each.merit > 0.7 * ranked[0].merit]

    def firsts(candidates: list[Candidate], sorts: Iterator[object]) -> list[Candidate]:
        best: dict[object, Candidate] = {}
        for candidate, sort in zip(candidates, sorts, strict=True):
            best.setdefault(sort, candidate)
        return list(best.values())

    by_grouping = firsts(close, (tuple(map(frozenset, c.grouping)) for c in close))
    by_schedule = firsts(close, ((c.settings.schedule, bool(c.servers.hosts)) for c in close))
    by_name = firsts(ranked, (c.name for c in ranked))
    varied = chain(ranked[:2], by_grouping[:3], by_schedule[:3], ranked[:4], by_grouping[:6])
    return list(dict.fromkeys([*list(dict.fromkeys(varied))[: _FINALISTS - 4], *by_name]))


def _frontier(found: list[Candidate]) -> list[Candidate]:
    """Steps of under a tenth in memory, or a hundredth in speed, are left out."""
    frontier: list[Candidate] = []
    for candidate in sorted(found, key=lambda each: (-each.speed, each.memory)):
        if not frontier or candidate.memory < 0.9 * frontier[-1].memory:
            if frontier and candidate.speed > 0.99 * frontier[-1].speed:
                frontier.pop()
            frontier.append(candidate)
    return frontier


def _why_none(
    search: Search, job: Job, topology: Topology, samples: int, constraints: Constraints
) -> str:
    if not search.closest:
        return (
            f"no {' or '.join(constraints.origins)} grouping suits these devices, "
            f"{count(len(topology.profile), 'layer')} and {count(samples, 'sample')} a round. "
            "ED needs "
            "two kinds of device, and HD three; leave out --grouping, or raise --round."
        )
    settings, fits = search.closest
    needs = [
        (need, placement)
        for fit in fits
        for need, placement in zip(fit.needs, fit.placements, strict=True)
    ]
    need, placement = max(
        needs, key=lambda each: each[0] - (topology.device_costs(each[1]).kind.memory or 1e30)
    )
    weights = topology.profile.columns["weights"]
    remedies = ["devices with more memory" + ", or a higher --memory" * bool(constraints.memory)]
    if len(fits[0].placements) < len(weights) and weights.max() < weights.sum() / len(
        fits[0].placements
    ):
        remedies.append("more devices, to cut the model finer")
    remedies.append("training without a plan: memory.budget also swaps, and recomputes in segments")
    if samples > 1:
        remedies.append(f"fewer samples in a round (now {samples:,}), with --round")
    if job.optimizer.name != "sgd" or job.optimizer.momentum:
        remedies.append("plain SGD, which keeps no state")
    if strategy_of(job).rule.global_threshold != 0 and not strategy_of(job).rule.combined:
        remedies.append('sync.mode = "bsp", which keeps fewer copies of the weights')
    if job.model.dtype == "float64":
        remedies.append('model.dtype = "float32", which halves it all')
    return (
        f"the model fits nowhere: {Bytes(sum(fit.short for fit in fits))} of memory is short. The "
        f"closest job ({count(len(needs), 'device')}; {settings}) needs {Bytes(need)} on a "
        f"{placement.kind}, which has {topology.device_costs(placement).kind.memory}. "
        "The weights take "
        f"{Bytes(weights.sum())}, and the largest layer's {Bytes(weights.max())}. What would help:"
        + "".join(f"\n  - {remedy}" for remedy in remedies)
    )
