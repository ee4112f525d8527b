"""record.jsonl: what each minibatch saw and what each server added. The audit reads it.

One JSON object per line: a header, the ranks' entries as they arrived, and an ending. A run that
was resumed has those for each of its attempts.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from hetps._comm.group import ProcessGroup
from hetps._core.errors import InputError
from hetps._sync.mixing import GroupSettings
from hetps._sync.staleness import Staleness

FILE_NAME = "record.jsonl"
FORMAT = 1

_Count = Annotated[int, msgspec.Meta(ge=0)]
_Number = Annotated[int, msgspec.Meta(ge=1)]


class BlockInfo(msgspec.Struct):
    """A block in the header: the names of its parameters, and the ranks that hold it."""

    parameters: list[str]
    holders: list[int]
    """The ranks that add updates to the global weights of this block, or to a part of them."""


class Header(msgspec.Struct, tag="header", omit_defaults=True):
    """The first entry of an attempt: its staleness rule, workers and blocks."""

    format: int
    source: Literal["train", "ParameterServer", "DistributedOptimizer"]
    rule: Staleness
    workers: _Number
    blocks: list[BlockInfo]
    delays: list[list[_Number]] | None = None
    """For each block and worker, where they differ from the rule's."""
    grouping: GroupSettings | None = None
    start: list[_Count] | None = None
    """After a resume, the number of each worker's minibatch before its first."""
    floor: list[_Count] | None = None
    """The updates in the oldest weights that this attempt has. Without it, those of `start`."""
    bucketed: bool = False
    """Whether some blocks were cut into buckets, which changes the order of their sums."""

    @property
    def starts(self) -> list[int]:
        return self.start or [0] * self.workers

    @property
    def floors(self) -> list[int]:
        return self.floor or self.starts


class Use(msgspec.Struct, tag="use", omit_defaults=True, gc=False):
    """A pass ran on a buffer that held updates 1 to `sees[j]` of each worker j."""

    worker: _Count
    minibatch: _Number
    block: _Count
    during: Literal["forward", "backward"]
    sees: tuple[_Count, ...]
    pulled: _Count
    """How many of the worker's own updates came with the snapshot; it added the rest itself."""
    bound: _Count | None = None
    """The D under which the snapshot was served, if a policy chose it."""


class Addition(msgspec.Struct, tag="add", omit_defaults=True, gc=False):
    """A holder added the updates of minibatches `first` to `last` of each of `workers`."""

    holder: _Count
    block: _Count
    workers: tuple[_Count, ...]
    first: _Number
    last: _Number
    algorithm: str = "ring"
    """Of the collective that summed several workers' gradients."""
    hosts: tuple[_Count, ...] = ()
    """Which of those workers share a host, where only some do."""
    ring: bool = True
    """False is how older records say that the algorithm is "direct"."""


class Averaging(msgspec.Struct, tag="group", omit_defaults=True, gc=False):
    """A holder averaged its weights with the members', each with that many of its own updates."""

    holder: _Count
    block: _Count
    number: _Number
    members: tuple[_Count, ...]
    steps: tuple[_Count, ...]
    resting: tuple[_Count, ...]
    """The workers that had come to a halt when the group was formed."""
    algorithm: str = "ring"
    hosts: tuple[_Count, ...] = ()
    """As in `Addition`."""

    @property
    def facts(self) -> tuple[object, ...]:
        return self.number, self.members, self.steps, self.resting


class Ending(msgspec.Struct, tag="end"):
    """The last entry of an attempt."""

    minibatches: list[_Count]
    """How many updates each worker made."""
    weights_sha256: str | None = None
    threads: _Number = 1
    """Of BLAS on rank 0. Another number may round differently."""
    drains: list[list[_Count]] = []
    """Each worker's minibatches at the times when the run was quiescent and then went on."""
    timing_only: bool = False
    """A simulation without arithmetic, which leaves no weights."""
    job: str | None = None
    """As TOML, if a later attempt's has taken its place in job.toml."""


Entry = Header | Use | Addition | Averaging | Ending


class _Format(msgspec.Struct):
    """The one field of a header that every later format keeps."""

    format: int


def hosts_of(group: ProcessGroup) -> tuple[int, ...]:
    """The group's hosts as an entry records them. They decide the order of a sum."""
    return group.team.hosts if 1 < len(set(group.team.hosts)) < group.size else ()


def encode(entry: Entry) -> bytes:
    return msgspec.json.encode(entry) + b"\n"


class DamagedRecord(ValueError):
    """Raised for a line of the record that is not a valid entry."""


def read(folder: Path) -> Iterator[Entry]:
    """Yields the entries of the record in `folder`, one line at a time."""
    path = folder / FILE_NAME
    if not path.is_file():
        raise InputError(
            f"{path} does not exist. Name a folder that `hetps train` wrote, or the `record=` "
            "folder of a ParameterServer or a DistributedOptimizer."
        )
    decoder = msgspec.json.Decoder(Entry)
    with path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                if number == 1 and msgspec.json.decode(line, type=_Format).format > FORMAT:
                    raise InputError(f"{path} is from a later hetps; upgrade to read it.")
                if line.strip():
                    yield decoder.decode(line)
            except (msgspec.DecodeError, UnicodeDecodeError) as error:
                raise DamagedRecord(f"line {number} of {FILE_NAME} is damaged: {error}") from None
