"""What each stage of a job will hold, and the refusal of a job that will not fit."""

from collections.abc import Sequence
from functools import cached_property

from hetps._cluster.demand import Demand
from hetps._cluster.pipeline import Pipeline
from hetps._cluster.seating import seats_of
from hetps._cluster.site import Site, nominal, nominal_seats
from hetps._cluster.tactics import Tactics
from hetps._errors import InputError
from hetps._job.roles import role_names
from hetps._job.spec import Job, Worker
from hetps._nn.model import Model
from hetps._runtime.splits import given_splits
from hetps._units import Bytes


class Budget:
    """It looks into the model only when asked, which for PyTorch's takes a few passes."""

    def __init__(self, job: Job, model: Model, site: Site | None) -> None:
        """A job with a `site` is seated there. Any other has its own devices at typical speeds."""
        self._job, self._model, self._given, self.demand = job, model, site, Demand.of(job)
        self._tactics: dict[object, Tactics] = {}

    @cached_property
    def site(self) -> Site:
        return self._given or Site(nominal(self._job), self._model.anatomy)

    def pipeline(self, worker: Worker, demand: Demand | None = None) -> Pipeline:
        seats = seats_of(worker) if self._given else nominal_seats(worker)
        given = given_splits(worker, self._model) if worker.ranks > worker.stages else ()
        batch_size, chunks = worker.batch_size or 0, self._job.chunks(worker)
        return Pipeline(
            self.site,
            seats,
            demand or self.demand,
            batch_size,
            chunks,
            self._job.memory.room,
            given,
        )

    def tactics(self, worker: Worker, stage: int, chunks: Sequence[range]) -> list[Tactics]:
        pipeline, found = self.pipeline(worker), []
        for number, layers in enumerate(chunks):
            part = number * worker.stages + stage
            key = (
                pipeline.seat(part)[1:],
                worker.shares,
                worker.batch_size,
                pipeline.held(part),
                pipeline.chunks,
                layers,
            )
            if key not in self._tactics:
                self._tactics[key] = Tactics.choose(pipeline, part, layers, self._job.memory)
            found.append(self._tactics[key])
        return found

    def check(self, stages: Sequence[Sequence[Tactics]]) -> None:
        """`stages` has the tactics of each stage's rank."""
        short = {
            rank: len(chunks) * max(each.least for each in chunks)
            for rank, chunks in enumerate(stages)
            if any(each.peak > each.room for each in chunks)
        }
        if not short:
            return
        job, rank = self._job, max(short, key=short.__getitem__)
        need, room = short[rank], Bytes(sum(each.room for each in stages[rank]))
        if job.memory.room and room >= 0.999 * job.memory.room:
            # A little more, so that the figure still does after its rounding.
            fault = f"memory.budget is {room}, and the least that would do is {Bytes(1.001 * need)}"
            remedies = ["Raise it"]
        else:
            fault = f"a device has {room}, and needs {Bytes(need)}: {Bytes(need - room)} short"
            remedies = ["Run `hetps plan`", *["set memory.budget"] * (not job.memory.budget)]
        remedies += ["lower batch_size or Nm", "cut the model over more devices"]
        remedies += ['use model.dtype = "bfloat16"'] * (job.model.dtype == "float32")
        fixed = Bytes(sum(each.fixed for each in stages[rank]))
        raise InputError(
            f"{fault}. That is for {role_names(job)[rank]}, where weights, their copies and "
            f"scratch space take {fixed}. {', '.join(remedies[:-1])}, or {remedies[-1]}."
        )
