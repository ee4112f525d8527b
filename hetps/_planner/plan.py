"""From a job and a cluster to the best job, its runners-up, and the frontier of time and memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain

from msgspec.structs import replace

from hetps._core.errors import InputError, count
from hetps._core.units import Bytes
from hetps._costmodel.topology import Topology, nominal
from hetps._formats.cluster import Cluster
from hetps._formats.job import Job
from hetps._planner.candidate import SEARCH, Candidate
from hetps._planner.search import SCORE, Search
from hetps._planner.settings import PipelineSettings, pipeline_named, schedules_for
from hetps._planner.simulation import CandidateSimulation
from hetps._sync.strategy import strategy_of
from hetps._train.defaults import check_combination
from hetps._train.prepare import load

ORIGINS = ("NP", "ED", "HD", SEARCH)

_FINALISTS = 12
_CHALLENGERS = 3
_OPTIMISM = 1.2  # A formula's lead over a simulated speed that is worth a second allowance.
_MESSAGES = 25_000  # For all simulations, times the root of the number of devices.


@dataclass(frozen=True)
class Constraints:
    """What the user's options fix or limit in the search."""

    samples: int | None = None
    """In a round. By default, as many for each device as the job has."""
    schedules: Sequence[str] = ()
    origins: Sequence[str] = ORIGINS
    memory: Bytes | None = None
    """The most to use of any device."""


@dataclass(frozen=True)
class SearchResult:
    """The planned job, and the candidates that it was chosen from."""

    job: Job
    topology: Topology
    ranking: list[Candidate]
    """The plan, and then its runners-up."""
    frontier: list[Candidate]
    """Each is the fastest within its memory, by formula."""


def plan(job: Job, cluster: Cluster | None, constraints: Constraints) -> SearchResult:
    """Plans a job for a cluster, or for its own devices. Raises `InputError` if nothing fits."""
    job, model, dataset = load(job, timing_only=True)
    cluster = _limited(cluster or nominal(job), constraints.memory or job.memory.room)
    topology = Topology(cluster, model.profile)
    stages = sum(worker.ranks for worker in job.workers)
    own = sum(worker.batch_size or 0 for worker in job.workers)
    samples = constraints.samples or max(own, own * len(topology.devices) // stages)
    uncut = replace(job, worker=tuple(replace(worker, cuts=None) for worker in job.worker))
    for schedule in constraints.schedules:
        check_combination(PipelineSettings(schedule, 1, stages).apply(uncut))
    schedules = [*constraints.schedules] or schedules_for(job)
    if any(len(reach) > 1 for reach in model.layers_using.values()):
        schedules = [each for each in schedules if not pipeline_named(each).staggers] or ["2bw"]
    search = Search(job, topology, samples, schedules)
    search.run(constraints.origins)
    if not search.found:
        raise InputError(_why_none(search, job, topology, samples, constraints))

    allowance = budget = _MESSAGES * max(16, len(topology.devices)) ** 0.5

    def simulate(candidate: Candidate, leeway: float = 1) -> Candidate:
        nonlocal allowance
        trial = CandidateSimulation(candidate, job, model, topology)
        if trial.messages > leeway * allowance:
            return candidate
        allowance -= trial.messages
        return trial.run(dataset)

    # The favourite may take the whole allowance, and more.
    first, *others = map(search.polish, _finalists(search.found))
    ranking = [simulate(first, leeway=2), *map(simulate, others)]
    if ranking[0].simulated:
        # A favourite that disappoints must not win only because it took the allowance.
        waiting = sorted((each for each in ranking if not each.simulated), key=SCORE, reverse=True)
        for candidate in waiting[:_CHALLENGERS]:
            if candidate.score > _OPTIMISM * max(each.score for each in ranking if each.simulated):
                allowance = budget
                ranking[ranking.index(candidate)] = simulate(candidate, leeway=4)
    if SEARCH in constraints.origins and ranking[0].simulated:
        best = max((each for each in ranking if each.simulated), key=SCORE)
        allowance = budget / 2
        ranking += search.refine(best, simulate, job.train.seed)
    # A formula is more optimistic than the simulator, so it does not compete with it.
    favourite = ranking[0].simulated
    ranking.sort(key=lambda each: (each.simulated and favourite, each.score), reverse=True)
    return SearchResult(ranking[0].job(job, topology), topology, ranking, _frontier(search.found))


def _limited(cluster: Cluster, memory: Bytes | None) -> Cluster:
    """The cluster with at most `memory` on a device, and without noise to blur the comparison."""
    kinds = (
        replace(kind, memory=min(filter(None, (kind.memory, memory)), default=None))
        for kind in cluster.kind
    )
    return replace(cluster, kind=tuple(kinds), noise=0.0)


def _finalists(found: list[Candidate]) -> list[Candidate]:
    """The best few; and since formulas err alike on like candidates, the best of each sort."""
    ranked = sorted(found, key=SCORE, reverse=True)
    close = [each for each in ranked if each.score > 0.7 * ranked[0].score]

    def firsts(candidates: list[Candidate], key: Callable[[Candidate], object]) -> list[Candidate]:
        best: dict[object, Candidate] = {}
        for candidate in candidates:
            best.setdefault(key(candidate), candidate)
        return list(best.values())

    by_grouping = firsts(close, lambda c: tuple(map(frozenset, c.grouping)))
    by_schedule = firsts(close, lambda c: (c.settings.schedule, bool(c.servers.hosts)))
    by_name = firsts(ranked, lambda c: c.name)
    varied = chain(ranked[:2], by_grouping[:3], by_schedule[:3], ranked[:4], by_grouping[:6])
    return list(dict.fromkeys([*list(dict.fromkeys(varied))[: _FINALISTS - 4], *by_name]))


def _frontier(found: list[Candidate]) -> list[Candidate]:
    """The Pareto frontier, without steps of under 10% in memory or 1% in speed."""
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
            f"{count(len(topology.profile), 'layer')} and {count(samples, 'sample')} a round. ED "
            "needs two kinds of device, and HD three; leave out --grouping, or raise --round."
        )
    (settings, fits), rule = search.closest, strategy_of(job).rule
    kinds = [topology.costs_of(stage).kind for fit in fits for stage in fit.placements]
    needs = zip((need for fit in fits for need in fit.needs), kinds, strict=True)
    need, kind = max(needs, key=lambda each: each[0] - (each[1].memory or 1e30))
    weights, depth = topology.profile.columns["weights"], len(fits[0].placements)
    remedies = ["devices with more memory" + ", or a higher --memory" * bool(constraints.memory)]
    if depth < len(weights) and weights.max() < weights.sum() / depth:
        remedies.append("more devices, to cut the model finer")
    remedies.append("training without a plan: memory.budget also swaps, and recomputes in segments")
    if samples > 1:
        remedies.append(f"fewer samples in a round (now {samples:,}), with --round")
    if job.optimizer.buffers:
        remedies.append("plain SGD, which keeps no state")
    if rule.global_threshold != 0 and not rule.combined:
        remedies.append('sync.mode = "bsp", which keeps fewer copies of the weights')
    if job.model.dtype == "float64":
        remedies.append('model.dtype = "float32", which halves it all')
    return (
        f"the model fits nowhere: {Bytes(sum(fit.short for fit in fits))} of memory is short. The "
        f"closest job ({count(len(kinds), 'device')}; {settings}) needs {Bytes(need)} on a "
        f"{kind.name}, which has {kind.memory}. The weights take "
        f"{Bytes(weights.sum())}, and the largest layer's {Bytes(weights.max())}. What would help:"
        + "".join(f"\n  - {remedy}" for remedy in remedies)
    )
