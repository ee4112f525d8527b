"""The plan of a simulation that keeps time, and does no arithmetic."""

from hetps._comm.group import ProcessGroup
from hetps._core.devices import META, Array, Device
from hetps._costmodel.topology import Topology
from hetps._formats.job import Job
from hetps._model.costs import OpCost
from hetps._model.interface import Model, Stage
from hetps._model.layout import Block
from hetps._model.meta import MetaModel
from hetps._sync.hooks import POLICY
from hetps._train.plan.execution import ExecutionPlan
from hetps._train.plan.layout import StageRole


class TimingOnlyPlan(ExecutionPlan):
    """A plan whose arrays have shapes but no values, as on PyTorch's meta device."""

    host = META
    _hook_keys = (POLICY,)  # A correction needs values.

    def __init__(self, job: Job, model: Model, samples: int, topology: Topology | None) -> None:
        meta = MetaModel(model, merged=not job.has_splits)
        super().__init__(job, meta, samples, topology, bucketed=False)

    def spare_room(self) -> Device:
        return META

    def stages(self, role: StageRole, group: ProcessGroup | None, device: Device) -> list[Stage]:
        return [self.model.stage(chunk.layers) for chunk in role.chunks]

    def op_costs(self, role: StageRole) -> list[OpCost]:
        """With an estimate for the collectives of a split stage, which do not run."""
        return self.costs.op_costs(role.config, role.stage, role.member)

    def starting_weights(self, block: Block) -> Array:
        return META.empty(block.size, block.dtype)
