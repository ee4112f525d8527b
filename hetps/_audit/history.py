"""A run's record, read and sorted: one history for each of its attempts."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter
from pathlib import Path

from hetps._core.errors import HetpsError
from hetps._sync import record
from hetps._sync.record import Addition, Averaging, Ending, Header, Use
from hetps._sync.staleness import Staleness

_INCOMPLETE = (
    f"audit failed: {record.FILE_NAME} lacks its first or last line. "
    "The run is still going, did not finish, or the file was cut."
)


@dataclass(frozen=True)
class History:
    """The record of one attempt, with its entries sorted by kind."""

    header: Header
    ending: Ending
    forward: list[Use]
    """By worker, then minibatch, then block; and so is `backward`."""
    backward: list[Use]
    additions: dict[tuple[int, int], list[Addition]]
    """By block and holder, in the order in which the holder made them."""
    averagings: dict[tuple[int, int], list[Averaging]]

    @cached_property
    def groups(self) -> list[Averaging]:
        """Every group once, in the order in which they were formed."""
        found = {group.number: group for held in self.averagings.values() for group in held}
        return [found[number] for number in sorted(found)]

    def rule_for(self, use: Use) -> Staleness:
        rule, delays = self.header.rule, self.header.delays
        if delays:
            rule = replace(rule, delay=delays[use.block][use.worker])
        return rule if use.bound is None else replace(rule, bound=min(use.bound, rule.bound or 0))

    @property
    def totals(self) -> list[int]:
        """The number of each worker's last minibatch."""
        return self.ending.minibatches

    @property
    def updates(self) -> int:
        return sum(self.totals) - sum(self.header.starts)

    def snapshot_of(self, use: Use) -> tuple[int, ...]:
        """The updates that came from the global weights."""
        return (*use.sees[: use.worker], use.pulled, *use.sees[use.worker + 1 :])

    def versions(self) -> Iterator[dict[str, object]]:
        """Yields what each minibatch saw in each parameter, for `hetps audit --versions`."""
        for use in self.forward:
            for parameter in self.header.blocks[use.block].parameters:
                where = {"worker": use.worker, "minibatch": use.minibatch, "parameter": parameter}
                yield where | {"sees": use.sees}


def load(folder: Path) -> list[History]:
    """Reads the record in `folder`. Raises if it is damaged, incomplete or malformed."""
    attempts: list[History] = []
    header, entries = None, list[Use | Addition | Averaging]()
    try:
        for number, entry in enumerate(record.read(folder), 1):
            if isinstance(entry, Header) and not header:
                header = entry
            elif not header or isinstance(entry, Header):
                raise HetpsError(_INCOMPLETE)
            if not _fits(entry, header):
                raise HetpsError(f"audit failed: entry {number} does not fit the record's header.")
            if isinstance(entry, Ending):
                attempts.append(_sorted(header, entries, entry))
                header, entries = None, []
            elif not isinstance(entry, Header):
                entries.append(entry)
    except record.DamagedRecord as error:
        raise HetpsError(f"audit failed: {error}") from None
    if header or not attempts:
        raise HetpsError(_INCOMPLETE)
    return attempts


def _sorted(header: Header, entries: list[Use | Addition | Averaging], ending: Ending) -> History:
    uses: dict[str, list[Use]] = {"forward": [], "backward": []}
    additions, averagings = defaultdict(list), defaultdict(list)
    for entry in entries:
        if isinstance(entry, Use):
            uses[entry.during].append(entry)
        elif isinstance(entry, Addition):
            additions[entry.block, entry.holder].append(entry)
        else:
            averagings[entry.block, entry.holder].append(entry)
    for during in uses.values():
        during.sort(key=attrgetter("worker", "minibatch", "block"))
    return History(header, ending, uses["forward"], uses["backward"], {**additions}, {**averagings})


def _fits(entry: record.Entry, header: Header) -> bool:
    """Whether an entry's indices and lengths agree with the header."""
    if isinstance(entry, Header):
        rule, held = entry.rule, all(block.holders for block in entry.blocks)
        held &= not entry.delays or [*map(len, entry.delays)] == [entry.workers] * len(entry.blocks)
        held &= all(len(each) == entry.workers for each in (entry.start, entry.floor) if each)
        return held and bool(entry.blocks) and min(rule.delay, rule.wave, (rule.bound or 0) + 1) > 0
    if isinstance(entry, Ending):
        return all(len(each) == header.workers for each in (entry.minibatches, *entry.drains))
    if entry.block >= len(header.blocks):
        return False
    if isinstance(entry, Use):
        return entry.worker < len(entry.sees) == header.workers
    known = entry.holder in header.blocks[entry.block].holders
    workers = entry.workers if isinstance(entry, Addition) else entry.members
    known &= isinstance(entry, Addition) or len(entry.steps) == len(workers)
    return known and max(workers, default=header.workers) < header.workers
