"""`DistributedOptimizer`: data parallelism with bounded staleness, for an ordinary loop."""

import numbers
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from hetps._comm.call import Call
from hetps._comm.communicator import Communicator
from hetps._comm.transport.world import allows_threads, world
from hetps._core.errors import HetpsError, InputError, warn
from hetps._sync import codecs
from hetps._sync import record as records
from hetps._sync.hooks import POLICY, Hook
from hetps._train.folder import claim
from hetps.torch._attempt import Attempt, Workers
from hetps.torch._carried import Carried, inherited
from hetps.torch._launch import join
from hetps.torch._own_updates import OwnUpdates
from hetps.torch._settings import Settings, check_settings
from hetps.torch._stale import StaleAttempt
from hetps.torch._synchronous import SynchronousAttempt
from hetps.torch._tensors import FlatParameters, broadcast, describe, insist_alike
from hetps.torch._timer import StepTimer

_NAME, _STATE_KEY, _FORMAT = "DistributedOptimizer", "hetps", 1


class DistributedOptimizer(torch.optim.Optimizer):
    """Wraps an optimizer, so that its steps train one model together with the other ranks'.

    Every rank is a worker, which runs the usual loop on batches of its own, and calls `finish`
    after it. Under `bsp` the workers' gradients are combined before each step. In the other modes
    each worker steps by itself, and the workers share what their steps add to the weights. Each
    rank then also holds a shard of the parameter server, which a thread keeps answering.

    Construct it on every rank, with the same model and settings. It copies rank 0's parameters and
    buffers to the others. Its calls wait for as long as the timeout of `hetps.init`.

    Args:
        optimizer: Any `torch.optim` optimizer but `LBFGS`, for some or all of the parameters.
        model: The module that has those parameters. Do not wrap it in DDP.
        mode: The sync mode: `"bsp"`, `"wsp"`, `"ssp"`, `"asp"`, `"diloco"` or `"groups"`.
        D: How many waves a worker may run ahead of the slowest, where there is a bound.
        Nm: The number of steps in a wave, under `wsp`. A worker pushes once per wave.
        share: What this worker's gradients or updates are multiplied by: its share of a round's
            samples. The default is 1 / workers.
        record: A new folder in which rank 0 writes a record for `hetps audit`.
        keys: Other keys of a job file's `[sync]`, such as `wave=50` or `compress="int8"`.
            By default there are as many `servers` as ranks, and their `device` is the model's.

    Raises:
        MismatchError: The ranks' models or settings differ.
        PeerTimeoutError: A rank did not arrive in time.
        HetpsError: An argument is invalid, or the script was started by `torchrun`.
    """

    share: float
    """This worker's share. It may be changed between steps."""

    # GradScaler then leaves an overflow to `step`. If it skipped the call, the others would wait.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        model: nn.Module,
        mode: str = "bsp",
        *,
        D: int = 0,
        Nm: int = 1,
        share: float | None = None,
        record: str | os.PathLike[str] | None = None,
        **keys: Any,
    ) -> None:
        self._optimizer, self._model, self._comm = optimizer, model, join()
        dispatcher = self._comm._dispatcher
        try:
            settings = check_settings(
                {"mode": mode, "D": D, **keys}, Nm, dispatcher.transport.hosts
            )
            self.share = _checked_share(share, settings, self._comm.size)
            self._check_arguments(settings)
            rest = {key: value for key, value in sorted(keys.items()) if key != "device"}
            call = Call(f"{_NAME}({mode=!s}, {D=!s}, {Nm=!s}, record={record is not None}, {rest})")
        except HetpsError as problem:
            call = Call(_NAME, problem=str(problem))
        dispatcher.insist(call, _NAME)
        tensors = dict(model.named_parameters()) | self._buffers()
        insist_alike(self._comm, _NAME, [f"{name}: {describe(t)}" for name, t in tensors.items()])
        broadcast(self._comm, tensors.values(), root=0)
        path = None if record is None else Path(record, records.FILE_NAME).absolute()

        def claim_folder() -> None:
            if path and not self._comm.rank:
                claim(path.parent, path.name, b"")

        dispatcher.together(claim_folder)
        messages = Communicator(world(), timeout=dispatcher.transport.timeout)
        self._workers = Workers(self._comm, messages, settings, path)
        self._attempt: Attempt | None = None
        self._steps = self._attempts = 0
        self._carried: Carried = {}
        self._others: list[torch.Tensor] = []
        """The optimizer's parameters that were frozen when the attempt began."""
        self._timer: StepTimer | None = None

    def __getattr__(self, name: str) -> Any:
        """`param_groups`, `state`, `defaults` and the hooks are those of the wrapped optimizer."""
        return getattr(object.__getattribute__(self, "_optimizer"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_wrapped = name in ("param_groups", "state", "defaults")
        object.__setattr__(self._optimizer if is_wrapped else self, name, value)

    def __getstate__(self) -> dict[str, Any]:
        raise HetpsError(f"a {_NAME} cannot be copied or pickled; save its state_dict()")

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clears the gradients, as the wrapped optimizer does.

        Args:
            set_to_none: Whether they become `None`, and not zeros.
        """
        self._optimizer.zero_grad(set_to_none)
        if self._attempt:
            self._attempt.forget_gradients()

    def synchronize(self) -> None:
        """Under `bsp`, combines the gradients now, so that clipping sees the combined gradient.

        `step` then does not combine them again, unless there has been another backward pass. In
        the other modes the gradients stay each worker's own.

        Raises:
            PeerTimeoutError: Another worker did not come to this step in time.
        """
        self._running().synchronize(self.share)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Takes the wrapped optimizer's step, and leaves the next step's weights in the model.

        The first step waits until every worker has come to its own. Later ones wait only as the
        mode requires.

        Args:
            closure: A function that computes the gradients and returns the loss. It is called once.

        Returns:
            What `closure` returned, or else `None`.

        Raises:
            PeerTimeoutError: Another worker held this one back for too long. The message names it.
            MismatchError: Under `bsp`, the workers' learning rates differ.
            HetpsError: A parameter that was frozen at the first step has a gradient.
        """
        with torch.enable_grad():
            loss = closure() if closure else None
        attempt = self._running()
        scale: Any = vars(self).get("grad_scale")
        found_inf = vars(self).get("found_inf")
        for each in self._optimized() if scale is not None else ():
            if each.grad is not None:
                each.grad.div_(scale)
        attempt.step(
            self._optimizer.step, self.share, None if found_inf is None else bool(found_inf)
        )
        if self._timer:
            self._timer.start()
        return loss

    def finish(self) -> None:
        """Waits for all workers, and gives every rank's model the final weights.

        Those hold every update of every worker, and the buffers are worker 0's. A worker that has
        called it holds nobody back, so workers may take different numbers of steps. Training may
        go on afterwards, so it can also come before an evaluation or a checkpoint.

        Raises:
            PeerTimeoutError: Another worker did not finish in time.
        """
        attempt = self._attempt or self._begin()
        steps = attempt.finish()
        self._attempt, self._steps, self._carried = None, attempt.steps, attempt.carried()
        first = next((rank for rank, last in enumerate(steps) if last > attempt.start), 0)
        broadcast(self._comm, self._buffers().values(), root=first)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds parameters to the wrapped optimizer, before the first step or after `finish`.

        Args:
            param_group: The parameters and their options, as PyTorch takes them.
        """
        self._require_finished("add_param_group")
        self._optimizer.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        """Returns the state from which a run can resume.

        It waits for no other rank. Under `bsp`, and after `finish`, rank 0's is enough to resume
        from. Otherwise it also holds this worker's updates, and each rank must save its own.

        Returns:
            The wrapped optimizer's state dict, with one more key, `"hetps"`.
        """
        attempt, comm = self._attempt, self._comm
        ours = {
            "format": _FORMAT,
            "worker": comm.rank,
            "workers": comm.size,
            "steps": attempt.steps if attempt else self._steps,
            "updates": attempt.own_updates() if attempt else None,
            "carried": attempt.carried() if attempt else self._carried,
        }
        return self._optimizer.state_dict() | {_STATE_KEY: ours}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resumes from a `state_dict`, or from a plain optimizer's. Call it on every rank.

        Load the model's own state first.

        Args:
            state_dict: What this rank saved, or else what rank 0 did.

        Raises:
            HetpsError: Steps have been taken since the last `finish`, or the state does not fit.
        """
        self._require_finished("load_state_dict")
        comm, ours = self._comm, state_dict.get(_STATE_KEY, {"format": _FORMAT, "steps": 0})
        if ours["format"] > _FORMAT:
            raise InputError("this state_dict is from a later hetps; upgrade to load it")
        comm._dispatcher.insist(Call("load_state_dict()"), "load_state_dict")
        self._optimizer.load_state_dict({k: v for k, v in state_dict.items() if k != _STATE_KEY})
        self._steps = ours["steps"]
        self._carried = inherited(ours.get("carried", {}), is_own=ours.get("worker") == comm.rank)
        saver = (ours["worker"], ours["workers"]) if ours.get("updates") else None
        savers = comm._dispatcher.share("load_state_dict", saver, tuple[int, int] | None)
        are_all = {*savers} == {(rank, comm.size) for rank in range(comm.size)}
        if are_all and "sums" in ours["updates"]:
            self._resume(ours["updates"])
        elif any(savers) and not comm.rank:
            warn(
                "this state_dict was saved while the workers' weights differed, so the run goes on "
                "from rank 0's model, which lacks the others' latest updates. To lose none, call "
                "finish() before saving"
            )

    def _resume(self, saved: dict[str, Any]) -> None:
        """Adds up all workers' saved updates, and makes those the weights."""
        comm, parameters, rule = self._comm, self._trained(), self._workers.settings.rule
        shapes = {name: each.shape for name, each in saved["sums"][0].items()}
        if shapes != {name: each.shape for name, each in parameters.named.items()}:
            raise HetpsError("this state_dict is for other trained parameters than the model's")
        if len({*comm._dispatcher.share("resume", saved["attempt"], str)}) > 1:
            raise HetpsError(
                "a finish() or a resume came between the ranks' state_dicts, so they do not add "
                "up; load those of one checkpoint, or rank 0's on every rank"
            )
        own, steps = OwnUpdates.loaded(saved, parameters.blocks), saved["steps"]
        in_step = all(each == steps for each in comm._dispatcher.share("resume", steps, list[int]))
        fits = steps[1:] == [last for _, last in rule.waves(steps[0], steps[-1])]
        if not (in_step and fits and rule.exact and not rule.steps_by_round):
            own.settle(steps[-1])
        parameters.write([comm.all_reduce(flat) for flat in own.total.flats])
        self._steps = own.total.last
        if own.waves:
            attempt = self._begin()
            assert isinstance(attempt, StaleAttempt)
            attempt.push_again(own.waves)

    def _running(self) -> Attempt:
        if self._timer:
            self._timer.stop(self._optimizer.param_groups[0]["params"][0].device)
        attempt = self._attempt or self._begin()
        if any(each.grad is not None for each in self._others):
            raise HetpsError(
                "a parameter that was frozen at the first step has a gradient; call "
                "optimizer.finish() on every rank before you unfreeze it"
            )
        return attempt

    def _begin(self) -> Attempt:
        """Not done sooner, since the script may yet load a checkpoint or freeze some layers."""
        parameters, workers = self._trained(), self._workers
        facts = [f"{name}: {describe(each)}" for name, each in parameters.named.items()]
        insist_alike(self._comm, "the first step", facts)
        broadcast(self._comm, parameters.tensors, root=0)
        steps = self._comm._dispatcher.share("step", self._steps, int)
        self._others = [each for each in self._optimized() if not each.requires_grad]
        if workers.settings.rule.combined:
            self._attempt = SynchronousAttempt(workers, parameters, self._optimizer, steps)
        else:
            self._attempt = StaleAttempt(
                workers, parameters, max(steps), self._attempts, self._carried
            )
        self._attempts += 1
        return self._attempt

    def _optimized(self) -> list[torch.Tensor]:
        return [each for group in self._optimizer.param_groups for each in group["params"]]

    def _trained(self) -> FlatParameters:
        names: dict[torch.Tensor, str] = {
            each: name for name, each in self._model.named_parameters()
        }
        for each in (each for each in self._optimized() if each not in names):
            raise HetpsError(
                f"the optimizer has a parameter that the model lacks ({describe(each)}); pass a "
                "module that has them all, such as torch.nn.ModuleList([model, loss])"
            )
        if not (trained := {names[each]: each for each in self._optimized() if each.requires_grad}):
            raise HetpsError("all of the optimizer's parameters are frozen; unfreeze some")
        return FlatParameters(trained)

    def _buffers(self) -> dict[str, torch.Tensor]:
        """Those that belong to the model's state. Others are caches, whose shapes may differ."""
        return {
            f"{path}.{name}".lstrip("."): buffer
            for path, module in self._model.named_modules()
            for name, buffer in module.named_buffers(recurse=False)
            if name not in module._non_persistent_buffers_set
        }

    def _check_arguments(self, settings: Settings) -> None:
        optimizer, model = self._optimizer, self._model
        if not isinstance(optimizer, torch.optim.Optimizer) or not isinstance(model, nn.Module):
            raise HetpsError("pass the optimizer first, and then the model that it trains")
        if isinstance(optimizer, DistributedOptimizer):
            raise HetpsError("the optimizer is distributed already; wrap it only once")
        if isinstance(optimizer, torch.optim.LBFGS):
            raise HetpsError("LBFGS searches along one worker's loss; use another optimizer")
        if any(isinstance(each, DistributedDataParallel) for each in model.modules()):
            raise HetpsError("this takes the place of DistributedDataParallel; remove that")
        if any(nn.parameter.is_lazy(each) or each.is_meta for each in model.parameters()):
            raise HetpsError("some parameters have no values yet; load or run the model first")
        if not self._trained().gpu and settings.keys.device == "cuda":
            raise HetpsError('device="cuda" needs all trained parameters on one GPU; leave it out')
        if not settings.rule.combined and not allows_threads():
            raise HetpsError('this MPI was started without MPI_THREAD_MULTIPLE; use mode="bsp"')
        if settings.keys.compress != "none":
            codecs.factory(settings.keys.compress)
        if settings.keys.policy:
            Hook.named(settings.keys.policy, POLICY)

    def _require_finished(self, call: str) -> None:
        if self._attempt:
            raise HetpsError(f"{call}() came in mid-training; call finish() on every rank first")


def _checked_share(share: object, settings: Settings, workers: int) -> float:
    if settings.keys.combine == "sum":
        if share is not None:
            raise HetpsError('with combine="sum" every update counts whole; leave share out')
        return 1.0
    if share is not None and not (isinstance(share, numbers.Real) and 0 < float(share) <= 1):
        raise HetpsError(
            f"share must be above 0 and at most 1, not {share!r}; divide this worker's batch size "
            "by the sum of all"
        )
    return 1 / workers if share is None else float(share)
