"""The mode "bsp" of a `DistributedOptimizer`: an all-reduce of the gradients before each step."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.hooks import RemovableHandle

from hetps._comm.call import Call, mismatch
from hetps._core.devices import HOST, as_tensor, view
from hetps._core.errors import HetpsError
from hetps._sync.record import Addition, Use
from hetps.torch._attempt import Attempt, Workers
from hetps.torch._record import Recorder
from hetps.torch._tensors import FlatParameters, broadcast, describe, dtype_name, insist_alike

_NO_VOTE = np.iinfo(np.int64).min


class SynchronousAttempt(Attempt):
    """Every worker steps its own optimizer on the same combined gradient, as in DDP.

    A round opens with a small all-reduce that tells who is still training, and which parameters
    have a gradient. A worker that has finished goes on to add zeros, until all have.
    """

    def __init__(
        self,
        workers: Workers,
        parameters: FlatParameters,
        optimizer: torch.optim.Optimizer,
        steps: list[int],
    ) -> None:
        """`steps` are all workers' so far. The optimizers start from the state of the furthest."""
        self._comm, self._parameters, self._optimizer = workers.comm, parameters, optimizer
        self._messages, blocks, size = workers.messages._dispatcher, parameters.blocks, len(steps)
        self.start = self.steps = max(steps)
        self._seen = [self.start] * size
        self._copy_state(root=steps.index(self.steps))
        all_on_gpus = self._comm.all_reduce(bool(parameters.gpu), "land")
        self._device = (
            all_on_gpus and workers.settings.keys.device != "cpu" and parameters.gpu
        ) or HOST
        self._flats = [self._device.empty(block.size, block.dtype) for block in blocks]
        with self._device.current():
            self._sums = parameters.views(self._flats)
        holders = [range(size)] * len(blocks)
        self._log = Recorder(
            self._messages.transport, workers.record, workers.settings, blocks, holders, self.steps
        )
        self._is_combined, self._hooks = False, list[RemovableHandle]()

    def synchronize(self, share: float) -> None:
        if not self._is_combined:
            self._round(share)
            self._is_combined = True
        self._hooks = self._hooks or [
            each.register_post_accumulate_grad_hook(lambda _: self.forget_gradients())  # type: ignore[no-untyped-call]
            for each in self._parameters.tensors
        ]

    def forget_gradients(self) -> None:
        self._is_combined = False

    def step(self, take_step: Callable[[], object], share: float, overflowed: bool | None) -> None:
        if not self._is_combined:
            self._round(math.nan if overflowed else share)  # So that all workers leave it out.
        self._is_combined = False
        if overflowed is None or all(as_tensor(flat).isfinite().all() for flat in self._flats):
            take_step()

    def finish(self) -> list[int]:
        while self._round(share=None):
            pass
        for hook in self._hooks:
            hook.remove()
        if len(set(self._seen)) > 1:
            furthest = self._seen.index(max(self._seen))
            broadcast(self._comm, self._parameters.tensors, furthest)
            self._copy_state(furthest)
        self._messages.guard("finish", self._messages.transport.loop.run, self._log.flush())
        self._log.end(self._seen)
        return self._seen

    def _copy_state(self, root: int) -> None:
        """Gives every rank the optimizer's state of `root`, some of which it may not have made."""
        named, states = self._parameters.named, self._optimizer.state
        forms = [
            (name, key, tuple(value.shape), dtype_name(value), value.is_cpu)
            for name, parameter in named.items()
            for key, value in states.get(parameter, {}).items()
            if isinstance(value, torch.Tensor)
        ]
        kind = list[tuple[str, str, tuple[int, ...], str, bool]]
        for name, key, shape, dtype, is_cpu in self._comm._dispatcher.share("step", forms, kind)[
            root
        ]:
            if key not in (own := states[named[name]]):
                device = "cpu" if is_cpu and not shape else named[name].device
                own[key] = torch.empty(shape, dtype=getattr(torch, dtype), device=device)
        state: dict[str, Any] = {
            f"{key!r} of {name}": value
            for name, parameter in named.items()
            for key, value in sorted(states.get(parameter, {}).items())
        }
        facts = [f"the optimizer's {key}: {describe(value)}" for key, value in state.items()]
        insist_alike(self._comm, "DistributedOptimizer", facts)
        broadcast(self._comm, (v for v in state.values() if isinstance(v, torch.Tensor)), root)

    @torch.no_grad()
    def _round(self, share: float | None) -> bool:
        """Combines the gradients. `share` is None once this worker has finished; False once all."""
        tensors = self._parameters.tensors
        gradients = [None if share is None else each.grad for each in tensors]
        active, used = self._vote(share is not None, [each is not None for each in gradients])
        if not active:
            return False
        for total, gradient in zip(self._sums, gradients, strict=True):
            if gradient is None:
                total.zero_()
            elif gradient.is_sparse:
                raise HetpsError('"bsp" takes dense gradients; remove sparse=True, or use "wsp"')
            else:
                torch.mul(gradient.to(total), share or 0.0, out=total)
        self._all_reduce()
        self._note(active)
        for parameter, total, is_used in zip(tensors, self._sums, used, strict=True):
            if is_used and share is not None:
                if parameter.grad is None:
                    parameter.grad = torch.empty_like(parameter)
                parameter.grad.copy_(total)
        return True

    def _all_reduce(self) -> None:
        with self._device.current():
            view(self._sums[0])  # On a GPU, this orders CuPy's stream after PyTorch's.
            for flat in self._flats:
                self._comm.all_reduce(flat, out=flat)

    def _vote(self, is_active: bool, has_gradient: list[bool]) -> tuple[list[int], list[int]]:
        """The workers that are still training, and for each parameter whether any has used it."""
        rank, size = self._comm.rank, self._comm.size
        rates = tuple(float(group.get("lr") or 0) for group in self._optimizer.param_groups)
        digests = [hash(rates) >> 1, -(hash(rates) >> 1)] if is_active else [_NO_VOTE] * 2
        flags = [is_active and n == rank for n in range(size)]
        ballot = np.array([*digests, *flags, *has_gradient], np.int64)
        highest, lowest, *votes = self._comm.all_reduce(ballot, "max").tolist()
        active = [n for n in range(size) if votes[n]]
        if active and highest != -lowest:  # The models would drift apart.
            mine = f"step() with lr={list(rates)}" if is_active else "finish()"
            raise mismatch([*map(Call, self._comm._dispatcher.share("step", mine, str))])
        return active, votes[size:]

    def _note(self, active: list[int]) -> None:
        rank, before = self._comm.rank, tuple(self._seen)
        number = before[active[0]] + 1
        for worker in active:
            self._seen[worker] = number
        self.steps = self._seen[rank]
        for block in self._parameters.blocks:
            if rank in active:
                self._log.record(Use(rank, number, block.index, "forward", before, number - 1))
            self._log.record(Addition(rank, block.index, tuple(active), number, number))
        self._messages.transport.loop.catch_up()
