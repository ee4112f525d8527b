"""What each stage of a job will hold, and the refusal of a job that will not fit."""

from collections.abc import Sequence
from functools import cached_property

from hetps._core.errors import InputError
from hetps._core.units import Bytes
from hetps._costmodel.memory_plan import MemoryPlan
from hetps._costmodel.pipeline import PipelineCostModel
from hetps._costmodel.placement import placements_of
from hetps._costmodel.splits import given_splits
from hetps._costmodel.topology import Topology, nominal, nominal_placements
from hetps._costmodel.workload import StageWorkload
from hetps._formats.job import Job, WorkerConfig
from hetps._formats.roles import role_names
from hetps._model.interface import Model


class JobCostModel:
    """It looks into the model only when asked, which for PyTorch's takes a few passes."""

    def __init__(self, job: Job, model: Model, topology: Topology | None) -> None:
        """A job with a `topology` is seated there. Any other has its own devices at typical speeds."""
        self._job, self._model, self._given, self.workload = (
            job,
            model,
            topology,
            StageWorkload.of(job),
        )
        self._memory_plan: dict[object, MemoryPlan] = {}

    @cached_property
    def topology(self) -> Topology:
        return self._given or Topology(nominal(self._job), self._model.profile)

    def pipeline(
        self, worker: WorkerConfig, workload: StageWorkload | None = None
    ) -> PipelineCostModel:
        placements = placements_of(worker) if self._given else nominal_placements(worker)
        given = given_splits(worker, self._model) if worker.ranks > worker.stages else ()
        batch_size, chunks = worker.batch_size or 0, self._job.chunks(worker)
        return PipelineCostModel(
            self.topology,
            placements,
            workload or self.workload,
            batch_size,
            chunks,
            self._job.memory.room,
            given,
        )

    def memory_plan(
        self, worker: WorkerConfig, stage: int, chunks: Sequence[range]
    ) -> list[MemoryPlan]:
        pipeline, found = self.pipeline(worker), []
        for number, layers in enumerate(chunks):
            part = number * worker.stages + stage
            key = (
                pipeline.placement(part)[1:],
                worker.shares,
                worker.batch_size,
                pipeline.held(part),
                pipeline.chunks,
                layers,
            )
            if key not in self._memory_plan:
                self._memory_plan[key] = MemoryPlan.choose(pipeline, part, layers, self._job.memory)
            found.append(self._memory_plan[key])
        return found

    def check(self, stages: Sequence[Sequence[MemoryPlan]]) -> None:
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
