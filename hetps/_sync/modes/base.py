"""The interface of a sync mode."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from hetps._core.errors import suggest
from hetps._formats.job import SyncConfig
from hetps._pipeline.registry import BASELINE
from hetps._sync.codecs import BUILT_IN, is_users
from hetps._sync.context import SyncContext
from hetps._sync.hooks import Hook
from hetps._sync.links import Link, LocalBlock, ServerLink
from hetps._sync.mixing import GroupSettings
from hetps._sync.staleness import Staleness


class SyncMode(ABC):
    """How workers exchange their updates, and how stale their weights may be.

    The defaults are those of a mode in which each worker pushes its own updates to a server.
    """

    partner = BASELINE
    """The schedule that it was published with."""
    needs_server = allows_server = True
    settings: Sequence[str] = ()
    """Which of "Nm", "wave" and "D" shape its rule."""

    @abstractmethod
    def rule(self, keys: SyncConfig, in_flight: int, delay: int) -> Staleness:
        """The mode's staleness rule, for Nm = `in_flight` and a schedule with this `delay`."""

    def default_in_flight(self, stages: int) -> int:
        """The default of `pipeline.Nm`, for a pipeline of that many stages."""
        return stages

    def refusal(self, keys: SyncConfig) -> str | None:
        """The reason why the other keys of `[sync]` do not go with this mode, if there is one."""
        name = keys.mode
        if self.needs_server and not keys.servers:
            return (
                f'mode "{name}" needs a parameter server; set sync.servers to 1 or more, or use '
                '"bsp", which can all-reduce'
            )
        if keys.servers and not self.allows_server:
            return f'"{name}" has no server; remove sync.servers'
        if not is_users(keys.compress) and keys.compress not in (known := ["none", *BUILT_IN]):
            advice = suggest(keys.compress, [*known, "module:function"]).removesuffix(".")
            return f"sync.compress cannot be {keys.compress!r}. {advice}"
        if keys.compress != "none" and not keys.servers:
            remedy = "set sync.servers to 1 or more" if self.allows_server else "remove it"
            return f"sync.compress is for pushes to a server; {remedy}"
        if keys.policy and "D" not in self.settings:
            return 'sync.policy varies D; use "wsp" or "ssp"'
        if keys.policy and keys.deterministic:
            return "sync.policy follows the timing, so the run cannot be deterministic; remove one"
        return None

    def grouping(self, keys: SyncConfig, workers: int) -> GroupSettings | None:
        """The settings of its groups, if only some workers exchange weights at a time."""
        return None

    def weight(self, workers: int) -> int:
        """What each update is multiplied by, besides its share of the round."""
        return 1

    def counts_that_matter(self, worker: int, sees: Sequence[int]) -> Sequence[int]:
        """The entries of `sees` that tell how stale a worker's weights are."""
        return sees

    def hooks(self, keys: SyncConfig) -> dict[str, Hook]:
        """What the mode itself runs on one server shard, and saves in checkpoints."""
        return {}

    def links(self, sync: SyncContext, blocks: Sequence[LocalBlock]) -> list[Link]:
        """Makes the link through which this rank pushes and pulls each of its blocks."""
        return [ServerLink(sync, b.block, b.changed, b.segments, b.compressor) for b in blocks]

    async def coordinate(self, sync: SyncContext, keys: SyncConfig) -> None:  # noqa: B027
        """Runs on the coordinator's rank, until every worker has closed."""
