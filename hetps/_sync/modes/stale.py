"""The modes in which a server adds each worker's updates as they come: WSP, SSP and ASP."""

from hetps._formats.job import SyncConfig
from hetps._sync.modes.base import SyncMode
from hetps._sync.staleness import Staleness


class Wsp(SyncMode):
    """HetPipe's wave synchronous parallel: one push per wave, at most D waves apart."""

    partner, settings = "hetpipe", ("Nm", "wave", "D")

    def rule(self, keys: SyncConfig, in_flight: int, delay: int) -> Staleness:
        return Staleness(delay, keys.wave or in_flight, keys.D)


class Ssp(SyncMode):
    """Stale synchronous parallel: one push per minibatch, at most D minibatches apart."""

    settings = ("D",)

    def rule(self, keys: SyncConfig, in_flight: int, delay: int) -> Staleness:
        return Staleness(delay, 1, keys.D)


class Asp(SyncMode):
    """Asynchronous parallel: no worker waits for another."""

    def rule(self, keys: SyncConfig, in_flight: int, delay: int) -> Staleness:
        return Staleness(delay, 1, None)

    def refusal(self, keys: SyncConfig) -> str | None:
        if keys.deterministic or keys.pull == "lazy":
            option = "deterministic = true" if keys.deterministic else 'pull = "lazy"'
            return (
                f'mode "asp" has no bound, so with {option} the workers would never see each '
                'other\'s updates; remove that, or use "ssp"'
            )
        return super().refusal(keys)
