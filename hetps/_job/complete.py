"""Fills in the defaults that depend on other keys, and refuses jobs that make no sense.

Completing a complete job changes nothing, so a run's job.toml runs again as it is.
"""

import re
from pathlib import Path

from msgspec.structs import replace

from hetps._errors import InputError, count
from hetps._job.spec import MAX_RANKS, Data, Job, Model, Optimizer, Pipeline, Sync, Train, Worker


def complete(job: Job, folder: Path) -> Job:
    """`folder` is where relative paths start."""
    sync, pipeline = _sync_and_pipeline(job)
    job = replace(
        job,
        model=_model(job.model, folder),
        data=_data(job.data, folder),
        train=_train(job.train),
        optimizer=_optimizer(job.optimizer),
        sync=sync,
        pipeline=pipeline,
        worker=tuple(_worker(table, n, job.train) for n, table in enumerate(job.worker)),
    )
    if job.ranks > MAX_RANKS:
        raise InputError(f"the job takes {job.ranks:,} ranks; the most is {MAX_RANKS:,}.")
    if job.model.torch and job.uses_gpus:
        raise InputError('this version runs PyTorch models only on "cpu"; use that, or the "mlp".')
    return job


def _device(name: str, where: str) -> str:
    match = re.fullmatch(r"([\w.-]+/)?(cpu|cuda(?::[0-9]{1,4})?)", name.strip(), re.IGNORECASE)
    if not match:
        raise InputError(
            f'{where} cannot be {name!r}. Write "cpu", "cuda", "cuda:1" or "HOST/cuda:1".'
        )
    return (match[1] or "") + match[2].lower()


def _resolve(path: str | None, folder: Path) -> str | None:
    if path is None:
        return None
    try:
        return str((folder / Path(path).expanduser()).resolve())
    except (ValueError, RuntimeError, OSError) as error:
        raise InputError(f"{path!r} is not a usable path: {error}") from None


def _model(model: Model, folder: Path) -> Model:
    if model.torch is None:
        if model.sizes is None:
            raise InputError(
                '[model] needs name = "mlp" with sizes = [inputs, ..., classes], '
                'or torch = "module:function".'
            )
        return replace(model, name="mlp", init=_resolve(model.init, folder))
    if model.name or model.sizes:
        raise InputError("[model] has both torch and name or sizes; keep one kind of model.")
    module, _, function = model.torch.rpartition(":")
    if not module or not function.isidentifier():
        raise InputError(f'model.torch must be "module:function", not {model.torch!r}.')
    # A module beside the job is named by its file, so that the run's job.toml still finds it.
    beside = module if module.endswith(".py") else module.replace(".", "/") + ".py"
    if module.endswith(".py") or (folder / beside).is_file():
        module = str(_resolve(beside, folder))
    return replace(model, torch=f"{module}:{function}", init=_resolve(model.init, folder))


def _data(data: Data, folder: Path) -> Data:
    if (data.name is None) == (data.train is None) or (data.name and data.test):
        raise InputError(
            '[data] needs either name = "digits", "fashion-mnist" or "mnist", '
            'or train = "file.npz" with an optional test; not both.'
        )
    if data.path and data.name in (None, "digits"):
        raise InputError('data.path is the folder of "fashion-mnist" or "mnist"; remove it.')
    paths = {key: _resolve(getattr(data, key), folder) for key in ("path", "train", "test")}
    return replace(data, **paths)


def _train(train: Train) -> Train:
    if train.epochs and train.steps:
        raise InputError("[train] has both epochs and steps; keep one.")
    return train if train.steps else replace(train, epochs=train.epochs or 5)


def _optimizer(optimizer: Optimizer) -> Optimizer:
    if optimizer.name != "sgd" and optimizer.momentum:
        raise InputError(
            f"optimizer.momentum is for sgd; remove it, and give {optimizer.name} betas instead."
        )
    lr, decay = {"sgd": (0.05, 0.0), "adam": (1e-3, 0.0), "adamw": (1e-3, 0.01)}[optimizer.name]
    return replace(
        optimizer,
        lr=lr if optimizer.lr is None else optimizer.lr,
        weight_decay=decay if optimizer.weight_decay is None else optimizer.weight_decay,
    )


def _sync_and_pipeline(job: Job) -> tuple[Sync, Pipeline]:
    sync, pipeline = job.sync, job.pipeline
    stages = max(table.stages for table in job.worker)
    # Where only one of the two is given, the other is its published partner.
    mode = sync.mode or ("wsp" if pipeline.schedule in (None, "hetpipe") else "bsp")
    schedule = pipeline.schedule or ("hetpipe" if mode == "wsp" or pipeline.Nm else "1f1b")
    servers = int(mode != "bsp") if sync.servers is None else sync.servers
    if mode != "bsp" and not servers:
        raise InputError(
            f'mode "{mode}" needs a parameter server; set sync.servers to 1 or more, '
            'or use "bsp", which can all-reduce.'
        )
    if mode == "asp" and (sync.deterministic or sync.pull == "lazy"):
        option = "deterministic = true" if sync.deterministic else 'pull = "lazy"'
        raise InputError(
            f'mode "asp" has no bound, so with {option} the workers would never see each '
            'other\'s updates; remove that, or use "ssp".'
        )
    return replace(
        sync, mode=mode, servers=servers, device=_device(sync.device, "sync.device")
    ), Pipeline(
        schedule=schedule,
        Nm=pipeline.Nm or (1 if mode == "bsp" else stages),
        microbatches=pipeline.microbatches or max(4, stages),
    )


def _worker(worker: Worker, number: int, train: Train) -> Worker:
    has = f"worker[{number}] has {count(worker.stages, 'stage')}"
    if worker.cuts is not None and len(worker.cuts) != worker.stages - 1:
        raise InputError(
            f"{has}, so it takes {count(worker.stages - 1, 'cut')}, not {len(worker.cuts)}: "
            "the index of the first layer of each later stage."
        )
    if isinstance(worker.slowdown, tuple) and len(worker.slowdown) != worker.stages:
        raise InputError(f"{has}, so its slowdown must be one number or one per stage.")
    devices = (_device(d, f"worker[{number}].devices[{n}]") for n, d in enumerate(worker.devices))
    return replace(worker, devices=tuple(devices), batch_size=worker.batch_size or train.batch_size)
