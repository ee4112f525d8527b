"""What each stage of a job will hold, and the refusal of a job that will not fit."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise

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
from hetps._model.costs import OpCost
from hetps._model.interface import Model


class JobCostModel:
    """The time and memory of a job's stages.

    It profiles the model only when a cost is first asked for, since that can be slow.
    """

    def __init__(self, job: Job, model: Model, topology: Topology | None) -> None:
        """Without a `topology`, the job's own devices are taken to have typical speeds."""
        self._job, self._model, self._given = job, model, topology
        self.workload = StageWorkload.of(job)
        self._plans: dict[object, MemoryPlan] = {}

    @cached_property
    def topology(self) -> Topology:
        return self._given or Topology(nominal(self._job), self._model.profile)

    def pipeline(self, worker: WorkerConfig, recompute: bool = False) -> PipelineCostModel:
        """The model of one worker. With `recompute` it recomputes, whatever the job says."""
        stages = placements_of(worker) if self._given else nominal_placements(worker)
        given = given_splits(worker, self._model) if worker.ranks > worker.stages else ()
        workload = replace(self.workload, recompute=True) if recompute else self.workload
        batch_size, room = worker.batch_size or 0, self._job.memory.room
        return PipelineCostModel(self.topology, stages, workload, batch_size, room, given)

    def _chunks(self, worker: WorkerConfig, stage: int) -> Iterator[tuple[int, range]]:
        """The number and the layers of each part on the stage."""
        edges = pairwise([0, *map(int, worker.cuts or ()), len(self._model.layers)])
        homes = zip(self.workload.pipeline.placement(worker.stages), edges, strict=True)
        return ((part, range(*edge)) for part, (home, edge) in enumerate(homes) if home == stage)

    def memory_plans(self, worker: WorkerConfig, stage: int) -> list[MemoryPlan]:
        """The plan of each chunk of a stage, for a worker that has its cuts."""
        pipeline, found = self.pipeline(worker), []
        for part, layers in self._chunks(worker, stage):
            device, held = pipeline.placement(part)[1:], pipeline.held(part)
            key = (device, worker.shares, worker.batch_size, held, pipeline.chunks, layers)
            if key not in self._plans:
                self._plans[key] = MemoryPlan.choose(pipeline, part, layers, self._job.memory)
            found.append(self._plans[key])
        return found

    def op_costs(self, worker: WorkerConfig, stage: int, member: int) -> list[OpCost]:
        """The cost of each chunk's passes on one `member` of a stage, for the simulator."""
        chunks = dict(self._chunks(worker, stage))
        costs = [OpCost(layers=layers) for layers in chunks.values()]
        if self._job.memory.saves:
            plans = self.memory_plans(worker, stage)
            costs = [c._replace(redone=plan.redone) for c, plan in zip(costs, plans, strict=True)]
        if worker.widths[stage] == 1:
            return costs
        split = self.pipeline(worker).split_costs(min(chunks))
        shares = split.ratios[0].shares

        def shared(cost: OpCost) -> OpCost:
            computing = (shares * sum(split.whole[index] for index in cost.layers)).max()
            rest = max(0, float(split.stage(cost.layers.start, cost.layers.stop) - computing))
            stalled = rest / len(self.workload.works)
            return cost._replace(share=float(shares[member]), stalled=stalled)

        return [*map(shared, costs)]

    def check(self, stages: Sequence[Sequence[MemoryPlan]]) -> None:
        """Raises `InputError` if a rank does not fit. `stages` has each rank's memory plans."""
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
