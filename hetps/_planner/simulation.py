"""Simulates a few waves of a candidate, to time its steady state."""

import csv
import dataclasses
import io

from msgspec.structs import replace

from hetps._comm.backends.plans import TYPICAL_SLICE
from hetps._costmodel.topology import Topology
from hetps._data.dataset import Dataset
from hetps._formats.job import Job, TrainConfig
from hetps._formats.roles import role_names
from hetps._model.interface import Model
from hetps._planner.candidate import Candidate
from hetps._planner.traffic import Estimate
from hetps._sync.strategy import strategy_of
from hetps._train.metrics import HEADING
from hetps._train.plan.timing_only import TimingOnlyPlan
from hetps._train.run_io import RunFiles, RunIO
from hetps._train.simulate import SimulatedRun


class CandidateSimulation:
    """A short timing-only run of one candidate, just long enough to reach its steady state."""

    def __init__(self, candidate: Candidate, job: Job, model: Model, topology: Topology) -> None:
        self._candidate, job = candidate, candidate.job(job, topology)
        rule = strategy_of(job).rule
        cycle = rule.wave * (1 + (rule.bound or 0) * (job.sync.pull == "lazy"))
        self._first = rule.wave_end(rule.delay + rule.wave)
        self._last = self._first + cycle * max(2, -(-3 * rule.delay // cycle))
        steps = self._last + rule.wave_end(rule.delay)
        job = replace(job, train=TrainConfig(steps=steps), data=replace(job.data, shuffle=False))
        samples = steps * sum(fit.batch_size for fit in candidate.fits)
        self._plan = TimingOnlyPlan(job, model, samples, topology)

    @property
    def messages(self) -> float:
        """About how many messages the run sends, which is what its wall-clock time depends on."""
        plan, layout, workers = self._plan, self._plan.layout, len(self._candidate.fits)
        chunks = sum(len(role.chunks) for role in layout.stages)
        passes = chunks * plan.strategy.pipeline.microbatches
        if layout.servers:
            syncing = 8 * sum(map(len, layout.segments))
        else:
            slices = sum(1 + block.nbytes // workers // TYPICAL_SLICE for block in layout.blocks)
            syncing = 2 * workers * slices
        blocks = 3 * workers * len(layout.blocks)
        return plan.attempt.last * (10 * passes + blocks + workers * syncing / plan.rule.wave)

    def run(self, dataset: Dataset) -> Candidate:
        """The candidate, with the simulator's estimate in place of the formulas'."""
        run, metrics = SimulatedRun(self._plan, dataset), io.StringIO()
        outcome, simulation = run.run(RunIO(RunFiles(io.BytesIO(), io.BytesIO(), metrics)), seed=0)
        rows = csv.DictReader((HEADING + metrics.getvalue()).splitlines())
        times = [float(row["seconds"]) for row in rows]
        seconds = (times[self._last - 1] - times[self._first - 1]) / (self._last - self._first)
        # The time of all rounds at the steady speed, so that filling and draining do not count.
        whole, job = seconds * self._plan.attempt.last, self._plan.job
        busy = {name: link.busy_seconds for name, link in simulation.links.items()}
        rank = max(range(job.ranks), key=outcome.utilisation.__getitem__)
        placement = run.placements[rank]
        name = f"{role_names(job)[rank]} ({placement.kind or 'the processor'} on {placement.host})"
        busy[name] = outcome.utilisation[rank] * outcome.seconds
        busiest = max(busy, key=busy.__getitem__)
        limit = f"{busiest}, busy {min(1, busy[busiest] / whole):.0%} of the time"
        if busy[busiest] < 0.8 * whole:
            limit = f"{self._candidate.estimate.limit}; the busiest part is {limit}"
        estimate = Estimate(seconds, limit)
        return dataclasses.replace(self._candidate, estimate=estimate, simulated=True)
