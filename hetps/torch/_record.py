"""Writes the record of a `DistributedOptimizer`, for `hetps audit`."""

from collections.abc import Sequence
from pathlib import Path

from hetps._comm.transport.base import Transport
from hetps._model.layout import Block
from hetps._sync import record
from hetps._train.rank_log import RankLog, collect
from hetps.torch._settings import Settings


class Recorder:
    """The `Log` of one attempt. Rank 0 appends all ranks' entries to `path`, if there is one."""

    def __init__(
        self,
        transport: Transport,
        path: Path | None,
        settings: Settings,
        blocks: Sequence[Block],
        holders: Sequence[Sequence[int]],
        start: int,
    ) -> None:
        """`holders` are each block's, and `start` is the number of steps before this attempt."""
        self._log = RankLog(transport, writer=0) if path else None
        self._path, workers = None if transport.rank else path, transport.size
        header = record.Header(
            record.FORMAT,
            "DistributedOptimizer",
            settings.rule,
            workers,
            [
                record.BlockInfo([each.name for each in block.parameters], list(ranks))
                for block, ranks in zip(blocks, holders, strict=True)
            ],
            grouping=settings.mode.grouping(settings.keys, workers),
            start=[start] * workers if start else None,
        )
        self._append(record.encode(header))
        self._collecting = self._path and transport.loop.spawn(
            collect(transport, lambda rank, batch: self._append(batch.record))
        )

    def record(self, entry: record.Entry) -> None:
        if self._log:
            self._log.record(entry)

    def begin(self) -> None:
        """There is no trace."""

    def trace(self, name: str, start: None, minibatch: int | None = None) -> None:
        """There is no trace."""

    async def flush(self) -> None:
        """Call on every rank, after its last entry."""
        if self._log:
            self._log.send(last=True)
        if self._collecting:
            await self._collecting

    def end(self, steps: list[int]) -> None:
        self._append(record.encode(record.Ending(steps)))

    def _append(self, lines: bytes | bytearray) -> None:
        if self._path:
            with self._path.open("ab") as file:
                file.write(lines)
