"""Compiles executor.cu, packs primitives for it, and launches it."""

import functools
from collections.abc import Iterable, Sequence
from importlib import resources
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from hetps._comm.algorithms import kernels
from hetps._comm.algorithms.task import Task
from hetps._comm.backends.gpu.primitives import IN_FLIGHT, SLOTS, Operand, Primitive, Space
from hetps._core.devices import Array, Gpu, address, dtype_name
from hetps._core.devices.cuda import load_cupy

MOST_RANKS = 16
THREADS = 512
SLOT_BYTES = 128 << 10

_CONNECTION_BYTES = 512
_SPINS_PER_LOOK = 4096  # At the clock and the abort flag, which is in the host's memory.
_PACK_BYTES = 16
_SHORTEST_SLICE = THREADS * _PACK_BYTES
_SLICE_ALIGNMENT = 512  # What a warp moves at a time.
_LONGEST_PATIENCE = 1e9
_ABORT, _GAVE_UP, _AWAITED = range(3)  # As `Status` in executor.cu.


class Variant(NamedTuple):
    """One instance of the kernel. Each is compiled when it is first needed."""

    op: str
    dtype: str
    wire_dtype: str

    @property
    def name(self) -> str:
        return f"{self.op}_{self.dtype}_as_{self.wire_dtype}"

    @property
    def arguments(self) -> str:
        """Those of the macro EXECUTE."""
        types = (kernels.TYPES[each] for each in (self.dtype, self.wire_dtype))
        return ", ".join([self.name, self.op, *types])


def variant_for(task: Task) -> Variant:
    if task.reduction:
        op = kernels.op_name(task.reduction.ufunc)
        return Variant(op, dtype_name(task.dtype), dtype_name(task.wire_dtype))
    # Without an op, only the size of an element matters.
    bits = f"uint{8 * task.dtype.itemsize}" if task.dtype.itemsize <= 8 else "complex128"
    return Variant("add", bits, bits)


def source(variants: Iterable[Variant] = ()) -> str:
    constants = {space.name: space.value for space in Space} | {
        "MOST_RANKS": MOST_RANKS,
        "THREADS": THREADS,
        "SLOTS": SLOTS,
        "IN_FLIGHT": IN_FLIGHT,
        "CONNECTION_BYTES": _CONNECTION_BYTES,
        "SPINS_PER_LOOK": _SPINS_PER_LOOK,
    }
    return "\n".join(
        [
            kernels.header(),
            *(f"constexpr int {name} = {value};" for name, value in constants.items()),
            (resources.files(__package__) / "executor.cu").read_text(),
            *(f"EXECUTE({variant.arguments})" for variant in variants),
        ]
    )


@functools.cache
def compiled(variant: Variant, device: int) -> Any:
    module = load_cupy().RawModule(code=source([variant]), options=kernels.OPTIONS)
    return module.get_function(variant.name)


class Fifos(NamedTuple):
    """How the memory that a rank opens to its peers is laid out. All ranks have the same."""

    ranks: int
    channels: int
    slot_bytes: int = SLOT_BYTES

    @property
    def nbytes(self) -> int:
        return self.channels * self.ranks * (_CONNECTION_BYTES + SLOTS * self.slot_bytes)

    def clear(self, memory: Array) -> None:
        """Makes new memory ready for use."""
        memory.reshape(self.channels * self.ranks, -1)[:, :_CONNECTION_BYTES] = 0


class Program(NamedTuple):
    """One rank's part in one task, on its GPU: a `Program` of executor.cu."""

    words: Array
    channels: int
    variant: Variant


class Executor:
    """One rank's end of the kernel. `memories` has every rank's FIFOs, as this one sees them.

    All ranks must launch the same tasks in the same order, and each only one at a time.
    """

    def __init__(self, device: Gpu, rank: int, fifos: Fifos, memories: Sequence[Array]) -> None:
        self.device, self.rank, self.fifos, self.memories = device, rank, fifos, list(memories)
        self._status = device.pinned(3 * 8).view(np.uint64)
        self._status[:] = 0

    def pack(
        self,
        primitives: Sequence[Primitive],
        task: Task,
        lengths: tuple[int, ...],
        in_place: bool,
        longest_slice: int | None = None,
    ) -> Program:
        """`lengths` are the chunks'. `longest_slice` is in bytes, and a whole slot by default."""
        kind, reduction, itemsize = task.collective, task.reduction, task.wire_dtype.itemsize
        spans = {Space.X: task.spans(kind.has, lengths), Space.OUT: task.spans(kind.wants, lengths)}
        per_pack = _PACK_BYTES // max(itemsize, task.dtype.itemsize)
        skews = [start % per_pack for start in accumulate(lengths[:-1], initial=0)]
        longest = max(map(sum, zip(lengths, skews, strict=True)))
        width = self._slice_bytes(longest * itemsize, longest_slice) // itemsize
        slices = -(-longest // width)
        channels = max(1, min(self.fifos.channels, -(-slices // IN_FLIGHT)))
        divisor = task.contributors if reduction and reduction.op == "mean" else 1
        is_settled = in_place and divisor <= 1 and task.dtype == task.wire_dtype

        records = []
        for chunk, sources, targets in primitives:
            if is_settled and sources == [Operand(Space.X)]:
                targets = [target for target in targets if target.space is not Space.OUT]
                if not targets:
                    continue
            record = [lengths[chunk], skews[chunk], len(sources), len(sources) + len(targets)]
            for space, number, goes_first in (*sources, *targets):
                record += [
                    space,
                    spans[space][chunk].start if space in spans else number,
                    goes_first,
                ]
            records.append(record)
        words = [self.rank, self.fifos.ranks, channels, self.fifos.slot_bytes]
        words += [width, slices, divisor, len(records), address(self._status)]
        words += [*map(address, self.memories), *[0] * (MOST_RANKS - self.fifos.ranks)]
        words += [word for record in records for word in record]
        return Program(self.device.put(np.array(words, np.uint64)), channels, variant_for(task))

    def _slice_bytes(self, chunk_bytes: int, most: int | None) -> int:
        """As long as may be, and such that all channels get the same work."""
        most, lanes = most or self.fifos.slot_bytes, self.fifos.channels * IN_FLIGHT
        slices = lanes * max(1, -(-chunk_bytes // (lanes * most)))
        even = -(-chunk_bytes // (slices * _SLICE_ALIGNMENT)) * _SLICE_ALIGNMENT
        return min(max(even, _SHORTEST_SLICE), most)

    def launch(self, program: Program, x: Array, out: Array, timeout: float) -> None:
        """Queues it on the current stream. No wait for a peer lasts over `timeout` seconds."""
        kernel = compiled(program.variant, self.device.index)
        kernel((program.channels,), (THREADS,), (program.words, x, out, patience(timeout)))

    def close_peers(self) -> None:
        """Lets go of the other ranks' memory. No launch may be running, or follow."""
        self.memories = self.memories[self.rank :][:1]

    def abort(self) -> None:
        """Ends the waits of this launch and of all later ones."""
        self._status[_ABORT] = True

    @property
    def gave_up(self) -> bool:
        """Whether a wait has failed. That launch and all later ones have no result."""
        return bool(self._status[_GAVE_UP])

    def awaited(self) -> list[int]:
        """The ranks that held up the latest long wait."""
        return [rank for rank in range(self.fifos.ranks) if int(self._status[_AWAITED]) >> rank & 1]

    def forget_awaited(self) -> None:
        self._status[_AWAITED] = 0


def patience(seconds: float) -> np.uint64:
    """A timeout in the kernel's nanoseconds."""
    return np.uint64(min(seconds, _LONGEST_PATIENCE) * 1e9)
