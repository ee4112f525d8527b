"""Fits a model to a grouping: the order of each worker's devices, its cuts and its batch size."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby, permutations
from typing import NamedTuple

import numpy as np

from hetps._costmodel.partitioner import MOST_PLACES
from hetps._costmodel.pipeline import ChunkCost, PipelineCostModel
from hetps._costmodel.topology import Placement, Topology
from hetps._costmodel.workload import StageWorkload
from hetps._model.costs import OpCost
from hetps._planner.groupings import Grouping, Team

_MOST_ORDERS = 120
_SPLIT_WORK = 12  # For each layer of a split stage, in plain stages.


class Fit(NamedTuple):
    """One worker."""

    placements: Team
    batch_size: int
    cuts: tuple[int, ...]
    loads: list[ChunkCost]
    needs: list[float]
    """Bytes, for each device."""
    short: float
    """The bytes that its devices lack."""
    period: float
    """Seconds from one minibatch to the next, if no other worker holds it up."""
    latency: float
    """Seconds from a minibatch's start to its update."""
    pipeline: PipelineCostModel
    """Its own, or one on other hosts that are alike."""
    on_cores: list[float]
    """For each part, the seconds of a minibatch that take a core."""

    @property
    def by_part(self) -> list[Placement]:
        """Where each part of the model runs."""
        return [self.placements[stage] for stage in self.pipeline.stage_of]


class Fitter:
    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._known: dict[object, tuple[tuple[int, ...], Fit] | None] = {}
        self._classes = {
            name: name
            if topology.has_links(name)
            else repr((host.inside, host.network, host.cores))
            for name, host in topology.hosts.items()
        }
        self._speeds: dict[object, float] = {}
        self.work = 0.0
        """Stands for the time taken so far. A search that goes by it repeats exactly."""

    def speed(self, placement: Placement, samples: int = 32) -> float:
        """Samples a second through the whole model, if it fitted."""
        if placement.helpers:
            return sum(map(self.speed, placement.members))
        if (key := placement[1:3]) not in self._speeds:
            whole = OpCost(("forward", "backward"), range(len(self._topology.profile)), samples)
            seconds = placement.slowdown * self._topology.device_costs(placement).seconds(whole)
            self._speeds[key] = samples / max(seconds, 1e-12)
        return self._speeds[key]

    def shape(self, team: Team) -> tuple[Team, tuple[object, ...]]:
        """The team with its roomiest hosts first, and all that tells it from another team."""

        def room(placement: Placement) -> tuple[float, float, str]:
            memory = self._topology.device_costs(placement).kind.memory or math.inf
            return -memory, -self.speed(placement), placement.kind or ""

        by_room = sorted(team, key=room)
        names = dict.fromkeys(placement.host for stage in by_room for placement in stage.members)
        hosts = {host: number for number, host in enumerate(names)}
        ordered = tuple(sorted(by_room, key=lambda placement: hosts[placement.host]))
        return ordered, tuple(
            tuple((hosts[s.host], self._classes[s.host], s.kind) for s in stage.members)
            for stage in ordered
        )

    def fit_all(
        self, grouping: Grouping, workload: StageWorkload, samples: int, thorough: bool = False
    ) -> list[Fit] | None:
        """Shares a round's `samples` so that the workers take equally long, within their memory."""
        speeds = [sum(map(self.speed, team)) for team in grouping]
        caps, tries = [samples] * len(grouping), []
        for _ in range(5 if thorough else 3):
            sizes = shares(samples, speeds, caps)
            fits = [
                self.fit(*each, workload, thorough) for each in zip(grouping, sizes, strict=True)
            ]
            if None in fits:
                return None
            tries.append(found := [fit for fit in fits if fit])
            periods = [fit.period for fit in found]
            speeds = [fit.batch_size / fit.period for fit in found]
            caps = [
                self._cap(fit, workload) if fit.short else cap
                for fit, cap in zip(found, caps, strict=True)
            ]
            even = max(periods) < (1.005 if thorough else 1.05) * samples / sum(speeds)
            if sum(caps) < samples or min(caps) < 1 or (even and not any(f.short for f in found)):
                break
        return min(tries, key=lambda t: (sum(f.short for f in t), max(f.period for f in t)))

    def pipeline(
        self, placements: Sequence[Placement], batch_size: int, workload: StageWorkload
    ) -> PipelineCostModel:
        return PipelineCostModel(self._topology, placements, workload, batch_size)

    def fit(
        self, team: Team, batch_size: int, workload: StageWorkload, thorough: bool
    ) -> Fit | None:
        team, shape = self.shape(team)
        if (key := (shape, batch_size, workload, thorough)) not in self._known:
            orders = list(_orders(team)) if thorough else [tuple(range(len(team)))]
            options = {o: self.pipeline([team[n] for n in o], batch_size, workload) for o in orders}
            order = min(orders, key=lambda o: options[o].slowest()) if orders[1:] else orders[0]
            pipeline = options[order]
            cuts = pipeline.cuts()
            cuts = pipeline.leanest_cuts() if cuts is None else cuts
            self._known[key] = None if cuts is None else (order, _assess(pipeline, cuts))
            self.work += (
                _SPLIT_WORK * len(self._topology.profile) * sum(bool(s.helpers) for s in team)
            )
            places = min(len(self._topology.profile), 2 * MOST_PLACES)
            self.work += (len(orders) + 1) * pipeline.parts * (1 + places**2 / 5e3)
        if not (known := self._known[key]):
            return None
        return known[1]._replace(placements=tuple(team[n] for n in known[0]))

    def _cap(self, fit: Fit, workload: StageWorkload) -> int:
        """The largest batch that these cuts have room for. Memory grows about linearly with it."""
        smallest = self.pipeline(fit.placements, 1, workload)
        least, rooms = np.array(smallest.needs(fit.cuts)), np.array(smallest.rooms)
        share = ((rooms - least) / np.maximum(fit.needs - least, 1)).min()
        pieces = workload.pipeline.microbatches
        return 0 if share < 0 else pieces * int(1 + share * (-(-fit.batch_size // pieces) - 1))


def _orders(team: Team) -> Iterator[tuple[int, ...]]:
    """Every order that differs; if those are too many, of the runs of like devices; or a few."""
    places = range(len(team))
    runs = [tuple(run) for _, run in groupby(places, team.__getitem__)]
    for units in ([(n,) for n in places], runs):
        if math.factorial(min(len(units), 20)) <= _MOST_ORDERS:
            orders = (sum(order, ()) for order in permutations(units))
            yield from {tuple(team[n] for n in order): order for order in orders}.values()
            return
    yield from (tuple(places), tuple(reversed(places)))


def _assess(pipeline: PipelineCostModel, cuts: tuple[int, ...]) -> Fit:
    loads, stages, workload = pipeline.loads(cuts), len(pipeline.placements), pipeline.workload
    busiest = max(pipeline.by_stage([load.computing for load in loads]))
    trip = sum(load.computing + load.receiving for load in loads)
    # So many minibatches, or micro-batches, are on their way round at once.
    schedule, abreast = workload.pipeline, math.inf
    if not schedule.holds_all_activations:
        abreast = schedule.in_flight if schedule.traits.dynamic else len(loads)
    period, latency = max(busiest, trip / abreast), trip
    if schedule.traits.cuts_minibatch:
        idle = (trip - period) / min(schedule.microbatches, pipeline.batch_size)
        is_filled = schedule.flushes and schedule.microbatches >= stages
        latency = period + idle * (schedule.bubble if is_filled else 1)
        period = latency if schedule.flushes else period
    needs = pipeline.by_stage([load.memory for load in loads])
    short = sum(max(0, need - room) for need, room in zip(needs, pipeline.rooms, strict=True))
    on_cores = [pipeline.on_cores(part, load.computing) for part, load in enumerate(loads)]
    return Fit(
        pipeline.placements,
        pipeline.batch_size,
        cuts,
        loads,
        needs,
        short,
        period,
        latency,
        pipeline,
        on_cores,
    )


def shares(samples: int, speeds: Sequence[float], caps: Sequence[int]) -> list[int]:
    """Whole numbers from 1 up to the caps, such that the longest share / speed is least."""
    speed, cap = np.array(speeds), np.array(caps)
    early, late = 0.0, (samples + 1) / speed.min()
    for _ in range(40):
        middle = (early + late) / 2
        enough = np.clip(np.floor(middle * speed), 1, cap).sum() >= samples
        early, late = (early, middle) if enough else (middle, late)
    sizes = np.clip(np.floor(late * speed), 1, cap).astype(int)
    for _ in range(sizes.sum() - samples):
        sizes[-1 - np.where(sizes > 1, sizes / speed, 0)[::-1].argmax()] -= 1
    return [int(size) for size in sizes]
