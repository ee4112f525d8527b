"""What the parts of one rank's role share."""

from typing import NamedTuple

from hetps._sync.context import SyncContext
from hetps._train.checkpoint.train_state import TrainState
from hetps._train.plan.execution import ExecutionPlan
from hetps._train.rank_log import RankLog


class TrainContext(NamedTuple):
    """The run's plan, with one rank's connections, its log and the state that it saves."""

    plan: ExecutionPlan
    sync: SyncContext
    log: RankLog
    train_state: TrainState
