"""A torch.distributed process group that runs its calls on a `Communicator`.

The methods have PyTorch's names and arguments. Where a version has renamed one, both names work.
"""

# The base class also has shorthand forms of its methods, which torch.distributed never calls.
# mypy: disable-error-code="override, assignment"

import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from hetps._comm.background import Background
from hetps._comm.communicator import Communicator
from hetps._comm.nonblocking import wait_within
from hetps._core.devices import Array, device_of
from hetps._core.errors import HetpsError
from hetps.torch._buffers import FlatBuffer, on_device_of
from hetps.torch._work import ReceiveWork, Tensors, Work

NAME, DEVICE_TYPES = "hetps", ["cpu", "cuda"]

_Action = Callable[[], object]
_OPS = {"PRODUCT": "prod", "PREMUL_SUM": "sum"}  # The others differ only in their case.


class ProcessGroup(dist.ProcessGroup):
    """The ranks of `comm`, which are `ranks` in the whole job.

    Collectives run in the order of the calls: a blocking one on the caller's thread, and any other
    on the group's. The ranks need not choose alike.
    """

    def __init__(self, comm: Communicator, ranks: Sequence[int] = ()) -> None:
        super().__init__(comm.rank, comm.size)  # type: ignore[call-arg]
        self._comm, self._ranks = comm, list(ranks)
        self._background, self._turn = Background(), threading.Lock()
        self._name = self._description = ""
        self._latest_counts: deque[Work] = deque(maxlen=16)

    def getBackendName(self) -> str:
        return NAME

    # PyTorch keeps these in a group's C++ backends, of which this one has none.
    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    @property
    def _device_types(self) -> list[torch.device]:
        return [*map(torch.device, DEVICE_TYPES)]

    def shutdown(self) -> None:
        """Like Gloo's, it waits for no other rank. The memory is freed once all have called it."""
        self._background.wait()
        self._comm._drop()

    def allreduce(self, tensors: Tensors, opts: Any = None) -> Work:
        actions = [self._all_reduce(tensor, opts) for tensor in tensors]
        work = self._submit("all_reduce", tensors, opts, *actions)
        # DDP's `join` hands such a work to C++ code, which does not keep its Python half alive.
        if tensors[0].numel() == 1:
            self._latest_counts.append(work)
        return work

    allreduce_coalesced = allreduce

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        call = _reducing(self._comm.reduce, opts, root=opts.rootRank)
        outputs = tensors if self._comm.rank == opts.rootRank else []
        return self._submit("reduce", tensors, opts, _action(call, tensors, outputs, as_bits=False))

    def broadcast(self, tensors: Tensors, opts: Any) -> Work:
        call = partial(self._comm.broadcast, root=opts.rootRank)
        return self._submit("broadcast", tensors, opts, _action(call, tensors, tensors))

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        action = _action(self._comm.all_gather, inputs, self._one_each(outputs[0]))
        return self._submit("all_gather", outputs[0], opts, action)

    def allgather_coalesced(
        self, outputs: list[Tensors], inputs: Tensors, opts: Any = None
    ) -> Work:
        joined = [tensor for each in self._one_each(outputs) for tensor in each]
        return self._submit(
            "all_gather", joined, opts, _action(self._comm.all_gather, inputs, joined)
        )

    def all_gather_single(self, output: torch.Tensor, x: torch.Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [x], opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        pairs = zip(inputs, outputs, strict=True)
        actions = [_action(self._comm.all_gather, [x], [out]) for x, out in pairs]
        return self._submit("all_gather", outputs, opts, *actions)

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        call = partial(self._comm.gather, root=opts.rootRank)
        gathered = self._one_each(outputs[0]) if outputs else []
        return self._submit("gather", gathered, opts, _action(call, inputs, gathered))

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Work:
        pieces = self._one_each(inputs[0]) if inputs else []
        call = partial(self._comm.scatter, root=opts.rootRank, counts=_counts(pieces))
        return self._submit("scatter", outputs, opts, _action(call, pieces, outputs))

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any = None) -> Work:
        pieces = self._one_each(inputs[0])
        call = _reducing(self._comm.reduce_scatter, opts, counts=_counts(pieces))
        action = _action(call, pieces, outputs, as_bits=False)
        return self._submit("reduce_scatter", outputs, opts, action)

    def reduce_scatter_single(
        self, output: torch.Tensor, x: torch.Tensor, opts: Any = None
    ) -> Work:
        return self.reduce_scatter_single_coalesced([output], [x], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        call, pairs = _reducing(self._comm.reduce_scatter, opts), zip(inputs, outputs, strict=True)
        actions = [_action(call, [x], [out], as_bits=False) for x, out in pairs]
        return self._submit("reduce_scatter", outputs, opts, *actions)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        call = partial(self._comm.all_to_all, counts=_counts(self._one_each(inputs)))
        return self._submit("all_to_all", outputs, opts, _action(call, inputs, outputs))

    def all_to_all_single(
        self,
        output: torch.Tensor,
        x: torch.Tensor,
        output_rows: list[int],
        input_rows: list[int],
        opts: Any = None,
    ) -> Work:
        if not input_rows and len(x) % self._comm.size:
            raise HetpsError(
                f"all_to_all_single cannot split {len(x)} rows evenly among {self._comm.size} "
                "ranks; pass input_split_sizes"
            )
        counts = [rows * x.shape[1:].numel() for rows in input_rows] or None
        call = partial(self._comm.all_to_all, counts=counts)
        return self._submit("all_to_all", [output], opts, _action(call, [x], [output]))

    _allgather_base, allgather_into_tensor_coalesced = (
        all_gather_single,
        all_gather_single_coalesced,
    )
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def barrier(self, opts: Any = None) -> Work:
        return self._submit("barrier", [], opts, self._comm.barrier)

    def send(self, tensors: Tensors, dest: int, tag: int = 0) -> Work:
        self._comm.send(FlatBuffer(tensors).pack(), dest, tag)
        (work := Work(tensors)).complete(lambda: None)
        return work

    def recv(self, tensors: Tensors, source: int | None, tag: int = 0) -> Work:
        buffer = FlatBuffer(tensors, for_writing=True)
        handle = self._comm.nonblocking.recv(source, buffer.array, tag)
        return ReceiveWork(tensors, handle, buffer.unpack)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        return self.recv(tensors, None, tag)

    def _all_reduce(self, tensor: torch.Tensor, opts: Any) -> _Action:
        if not tensor.is_sparse:
            call, tensors = _reducing(self._comm.all_reduce, opts), [tensor]
            return _action(call, tensors, tensors, as_bits=False)
        if _op(opts) != "SUM":
            raise HetpsError("a sparse tensor can only be summed; use ReduceOp.SUM, or to_dense()")

        def add_up() -> None:
            own, gather = tensor.detach().coalesce(), self._comm.all_gather
            with on_device_of(tensor):
                indices, values = gather(own.indices().T).T, gather(own.values())
                total = torch.sparse_coo_tensor(indices, values, own.shape, check_invariants=True)
                tensor.copy_(total.coalesce())

        return torch.no_grad()(add_up)

    def _one_each(self, items: list[Any]) -> list[Any]:
        if len(items) != self._comm.size:
            raise HetpsError(
                f"a list needs one item for each of the group's {self._comm.size} ranks, and this "
                f"one has {len(items)}"
            )
        return items

    def _submit(self, name: str, results: Tensors, opts: Any, *actions: _Action) -> Work:
        def run() -> None:
            try:
                with self._turn:
                    for action in actions:
                        action()
            except HetpsError as error:
                if not self._ranks:
                    raise
                where = f"in the group of ranks {self._ranks}, which it numbers from 0"
                raise type(error)(f"{where}: {error}") from None

        work = Work(results, partial(wait_within, name, self._comm._dispatcher.transport))
        # A future's callback runs on the group's thread, and may wait for a call of its own.
        if getattr(opts, "asyncOp", True) and not self._background.is_current:
            self._background.start(partial(work.complete, run))
        else:
            self._background.wait()
            work.complete(run)
        return work


def _action(
    call: Callable[..., object], inputs: Tensors, outputs: Tensors, as_bits: bool = True
) -> _Action:
    """What runs the collective `call(x, out=out)` on these tensors. Either list may be empty."""
    out = FlatBuffer(outputs, True, as_bits) if outputs else None
    x = out if inputs is outputs else FlatBuffer(inputs, False, as_bits) if inputs else None

    def act() -> None:
        call(x and x.pack(), out=out and out.array)
        if out:
            out.unpack()

    return act


def _op(opts: Any) -> str:
    return str(opts.reduceOp.op.name) if opts else "SUM"


def _reducing(call: Callable[..., object], opts: Any, **keywords: Any) -> Callable[..., object]:
    """A collective of the communicator's, with the op that `opts` names."""
    name = _op(opts)
    reduce = partial(call, op=_OPS.get(name, name.lower()), **keywords)
    if name != "PREMUL_SUM":
        return reduce
    factor = float(opts.reduceOp.__getstate__()[1])

    def scale_first(x: Array, out: Array | None) -> None:
        with device_of(x).current():
            reduce((x * factor).astype(x.dtype, copy=False), out=out)

    return scale_first


def _counts(pieces: Tensors) -> list[int] | None:
    """The pieces' lengths, unless they are all the same, which is quicker."""
    counts = [each.numel() for each in pieces]
    return counts if len(set(counts)) > 1 else None
