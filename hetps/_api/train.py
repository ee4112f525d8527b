"""Training from a Python script, without a job file."""

import os
import signal
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from hetps._comm.communicator import Communicator, init
from hetps._core.devices import as_tensor
from hetps._core.errors import HetpsError, InputError
from hetps._formats import references
from hetps._formats.job import Job
from hetps._formats.tensorfile import TensorFile
from hetps._launch import run as runner
from hetps._report import render_run
from hetps._train.checkpoint.store import WEIGHTS
from hetps._train.folder import RunFolder
from hetps._train.job_file import parse
from hetps._train.run_io import no_display

_FUNCTION_KEYS = (
    "model.loss",
    "data.collate",
    "train.metric",
    "train.callback",
    "optimizer.custom",
    "optimizer.torch",
    "optimizer.scheduler",
    "sync.policy",
)


def train(
    model: Any,
    data: Any,
    test: Any = None,
    *,
    workers: Sequence[Mapping[str, Any]],
    settings: Mapping[str, Any] | None = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Trains a PyTorch model as the command `hetps train` does, without a job file.

    Call it on every rank of an MPI job that has one rank for each device in `workers`, plus one
    for each parameter server. The default sync mode, `wsp`, has one server, and `bsp` has none.
    An error in the middle of training ends the whole MPI job.

    Args:
        model: A `torch.nn.Module`, or a function without arguments that returns one. A module is
            copied and not modified, and training starts from rank 0's weights.
        data: The training set, as a map-style dataset of `(input, target)` pairs, or of dicts of
            the model's keywords.
        test: A test set of the same form, to evaluate on.
        workers: One dict for each `[[worker]]` table of a job file, such as
            `{"devices": ["cpu", "cpu"], "count": 2}` for two pipelines of two stages.
        settings: The job's other keys, such as `{"sync.D": 1, "model.loss": my_loss}`. Where a
            job file names a function, pass the function itself.
        out: A new or empty folder in which to keep the run's files. They can be audited, but not
            replayed. Without it, no files are kept.
        resume: Whether to continue the run in `out` from its latest checkpoint, if it has one.

    Returns:
        A pair `(weights, summary)` on every rank. `weights` is the final `state_dict`, and
        `summary` is a dict with the contents of the run's `summary.json`.

    Raises:
        HetpsError: The settings, the model or the data are invalid, the number of ranks does not
            match the job, or the loss became NaN or infinite.
    """
    if resume and out is None:
        raise InputError("resume=True needs the run's folder in out=.")
    comm = init()
    functions = {"model.torch": _model_factory(comm, model), "data.dataset": lambda: (data, test)}
    functions |= {k: v for k, v in (settings or {}).items() if k in _FUNCTION_KEYS and callable(v)}

    def job() -> Job:
        tables: dict[str, Any] = {"worker": workers}
        given = {**_dtype_of(model), **(settings or {})}
        given |= dict.fromkeys(functions, references.FROM_PYTHON)
        for key, value in given.items():
            table, dot, name = str(key).partition(".")
            if not dot or table == "worker":
                raise InputError(f"a setting is named as 'sync.D' is, not as {key!r}.")
            tables.setdefault(table, {})[name] = value
        return parse(msgspec.to_builtins(tables, enc_hook=_plain), Path.cwd())

    handler = signal.getsignal(signal.SIGINT)
    with tempfile.TemporaryDirectory() as scratch, references.passing(functions):
        folder = Path(scratch if out is None else out)
        try:
            summary = runner.train(job, RunFolder(folder, resume, render=render_run), no_display)
        finally:
            signal.signal(signal.SIGINT, handler)
        weights = dict(TensorFile(folder / WEIGHTS)) if summary else {}
    summary, names = comm._dispatcher.share("train", (summary or {}, list(weights)), Any)[0]
    return {name: as_tensor(comm.broadcast(weights.get(name))) for name in names}, summary


def _plain(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, np.generic):
        return value.item()
    raise InputError(f"a setting cannot be a {type(value).__name__}.")


def _model_factory(comm: Communicator, model: Any) -> Callable[[], Any]:
    """A function that makes the model. If `model` is a module, all ranks get rank 0's weights."""
    if not hasattr(model, "state_dict"):
        if not callable(model):
            raise HetpsError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
        return model  # type: ignore[no-any-return]

    from hetps._model.pytorch.module import copied, dense_tensors_of

    first = [copied(model).cpu()]
    for tensor in dense_tensors_of(first[0]):
        comm.broadcast(tensor, out=tensor)
    # Rank 0 asks for a second one, for the start-up check.
    return lambda: first.pop() if first else copied(model)


def _dtype_of(model: Any) -> dict[str, str]:
    """A module in float64 stays so, unless the settings say otherwise."""
    dtypes = {str(each.dtype) for each in getattr(model, "parameters", list)()}
    return {"model.dtype": "float64"} if "torch.float64" in dtypes else {}
