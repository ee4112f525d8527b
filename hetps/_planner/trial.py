"""Simulates a few waves of a candidate, to time its steady state."""

import csv
import dataclasses
import io

from msgspec.structs import replace

from hetps._api.simulate import Rehearsal
from hetps._cluster.site import Site
from hetps._collectives.executor import SLICE_BYTES
from hetps._data.feed import Dataset
from hetps._job.roles import role_names
from hetps._job.spec import Job, Train
from hetps._nn.model import Model
from hetps._nn.silhouette import Silhouette
from hetps._planner.candidate import Candidate
from hetps._planner.traffic import Estimate
from hetps._runtime.blueprint import Blueprint
from hetps._runtime.desk import Desk, Files
from hetps._runtime.metrics import HEADING


class Trial:
    def __init__(self, candidate: Candidate, job: Job, model: Model, site: Site) -> None:
        self._candidate, job = candidate, candidate.job(job, site)
        rule = job.rule
        cycle = rule.wave * (1 + (rule.bound or 0) * (job.sync.pull == "lazy"))
        self._first = rule.wave_end(rule.delay + rule.wave)
        self._last = self._first + cycle * max(2, -(-3 * rule.delay // cycle))
        steps = self._last + rule.wave_end(rule.delay)
        job = replace(job, train=Train(steps=steps), data=replace(job.data, shuffle=False))
        samples = steps * sum(fit.batch_size for fit in candidate.fits)
        self._blueprint = Blueprint(job, Silhouette(model, not job.has_splits), samples, site)

    @property
    def messages(self) -> float:
        """About how many it takes, which is what its time depends on."""
        blueprint, workers = self._blueprint, len(self._candidate.fits)
        passes = sum(len(role.chunks) for role in blueprint.stages) * blueprint.job.microbatches
        if blueprint.servers:
            syncing = 8 * sum(map(len, blueprint.segments))
        else:
            slices = sum(1 + block.nbytes // workers // SLICE_BYTES for block in blueprint.blocks)
            syncing = 2 * workers * slices
        blocks = 3 * workers * len(blueprint.blocks)
        return blueprint.minibatches * (
            10 * passes + blocks + workers * syncing / blueprint.rule.wave
        )

    def run(self, dataset: Dataset) -> Candidate:
        rehearsal, rows = Rehearsal(self._blueprint, dataset), io.StringIO()
        outcome, simulation = rehearsal.run(Desk(Files(io.BytesIO(), io.BytesIO(), rows)), seed=0)
        times = [
            float(row["seconds"])
            for row in csv.DictReader((HEADING + rows.getvalue()).splitlines())
        ]
        seconds = (times[self._last - 1] - times[self._first - 1]) / (self._last - self._first)
        # Of all rounds at their steady pace, so that filling and draining do not count.
        whole, job = seconds * self._blueprint.minibatches, self._blueprint.job
        busy = {name: link.busy_seconds for name, link in simulation.links.items()}
        rank = max(range(job.ranks), key=outcome.utilisation.__getitem__)
        seat = rehearsal.seats[rank]
        name = f"{role_names(job)[rank]} ({seat.kind or 'the processor'} on {seat.host})"
        busy[name] = outcome.utilisation[rank] * outcome.seconds
        busiest = max(busy, key=busy.__getitem__)
        limit = f"{busiest}, busy {min(1, busy[busiest] / whole):.0%} of the time"
        if busy[busiest] < 0.8 * whole:
            limit = f"{self._candidate.estimate.limit}; the busiest part is {limit}"
        estimate = Estimate(seconds, limit)
        return dataclasses.replace(self._candidate, estimate=estimate, simulated=True)
