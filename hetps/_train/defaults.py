"""Fills in the defaults that depend on other keys, and refuses jobs that make no sense.

Completing a complete job changes nothing, so a run's job.toml runs again as it is.
"""

import math
import re
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from hetps._core.errors import InputError, count, suggest
from hetps._formats import job as schema
from hetps._formats.job import MAX_RANKS, Job, PipelineConfig, SyncConfig, TrainConfig, WorkerConfig
from hetps._formats.references import locate
from hetps._pipeline import registry
from hetps._sync import codecs
from hetps._sync.modes import DEFAULT_MODE, MODES, SYNCHRONOUS_MODE
from hetps._sync.strategy import pipeline_of

_MOST_SYNTHETIC_VALUES = 1 << 24
_MODEL_KEYS = {
    "sizes": ["mlp"],
    "depth": ["vgg", "resnet"],
    "width": ["vgg", "resnet"],
    "classes": ["vgg", "resnet", "pretrained"],
    "batch_norm": ["vgg"],
    "dropout": ["vgg"],
    "loss": ["torch", "pretrained"],
    "task": ["torch", "pretrained"],
    "autocast": ["torch", "pretrained"],
    "trust_remote_code": ["torch", "pretrained"],
    "lora": ["pretrained"],
}
_MODEL_DEFAULTS: dict[str, dict[str, Any]] = {
    "mlp": {"name": "mlp"},
    "vgg": {"depth": 19, "batch_norm": False, "dropout": 0.5},
    "resnet": {"depth": 18},
}


def complete(job: Job, folder: Path) -> Job:
    """The job with every default filled in. Relative paths start at `folder`."""
    sync, pipeline = _sync_and_pipeline(job, folder)
    job = replace(
        job,
        model=_model(job.model, folder),
        data=_data(job.data, job.model, folder),
        train=_train(job.train, job.model, folder),
        optimizer=_optimizer(job.optimizer, folder),
        sync=sync,
        pipeline=pipeline,
        memory=_memory(job.memory, folder),
        worker=tuple(_worker(table, n, job.train) for n, table in enumerate(job.worker)),
    )
    if job.checkpoint.every_steps and job.checkpoint.every_minutes:
        raise InputError("[checkpoint] has both every_steps and every_minutes; keep one.")
    if job.ranks > MAX_RANKS:
        raise InputError(f"the job takes {job.ranks:,} ranks; the most is {MAX_RANKS:,}.")
    check_combination(job)
    return job


def check_combination(job: Job) -> None:
    """Refuses a job whose schedule, sync mode and workers do not go together."""
    pipeline = pipeline_of(job)
    for stages in {worker.stages for worker in job.worker}:
        registry.check(job.pipeline.schedule or "", pipeline, stages)
    for number, worker in enumerate(job.worker):
        chunks = pipeline.chunks_of(worker.stages)
        if worker.cuts is not None and len(worker.cuts) != chunks * worker.stages - 1:
            parts = count(worker.stages, "stage") + f" of {chunks} chunks" * (chunks > 1)
            raise InputError(
                f"worker[{number}] has {parts}, so it takes "
                f"{count(chunks * worker.stages - 1, 'cut')}, not {len(worker.cuts)}: the index "
                "or the name of the first layer of each later part."
            )
    if len({worker.hosts is None for worker in job.worker}) > 1:
        raise InputError("some [[worker]] tables have hosts and some do not; give them to all.")
    if not job.worker[0].hosts and (job.sync.hosts or job.sync.sharding == "local"):
        raise InputError(
            'sync.hosts and sync.sharding = "local" place servers beside the stages, so each '
            "[[worker]] needs hosts too."
        )
    if reason := _refusal(job):
        raise InputError(f"{reason}.")


def _refusal(job: Job) -> str | None:
    name, pipeline = job.pipeline.schedule, pipeline_of(job)
    if job.has_splits and (job.optimizer.torch or job.model.autocast):
        key = "optimizer.torch" if job.optimizer.torch else "model.autocast"
        return f"a split stage runs outside PyTorch, so it cannot use {key}; remove one of them"
    if (job.optimizer.clip_norm or job.model.dtype == "float16") and not pipeline.can_share_norm:
        if job.optimizer.clip_norm:
            return (
                f'"{name}" updates each stage as soon as its backward pass ends, before the global '
                'norm is known; remove optimizer.clip_norm, or use "2bw"'
            )
        return (
            f'"{name}" updates each stage before it is known whether another overflowed, so it '
            'cannot scale the loss for float16; use "bfloat16", or "2bw"'
        )
    mode = MODES[job.sync.mode or ""]
    if job.optimizer.custom and job.sync.compress != "none":
        return "optimizer.custom needs the exact weights of each push; remove it, or sync.compress"
    if job.optimizer.custom and mode.rule(job.sync, 1, 1).outer:
        return '"diloco" has a step of its own on the server; remove optimizer.custom'
    if job.optimizer.custom and not mode.needs_server:
        return 'optimizer.custom corrects stale pushes at a server; use "wsp", "ssp" or "asp"'
    return mode.refusal(job.sync)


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


def _folder_or_hub_name(name: str | None, key: str, folder: Path) -> str | None:
    if name is None or Path(path := _resolve(name, folder) or "").is_dir():
        return name and path
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise InputError(f"{key}: {path} is no folder. Paths are relative to the job file.")
    return name


def _model(model: schema.ModelConfig, folder: Path) -> schema.ModelConfig:
    kind: str | None = "torch" if model.torch else model.name or ("mlp" if model.sizes else None)
    if model.pretrained and kind:
        raise InputError("[model] has pretrained beside torch, name or sizes; keep one of them.")
    kind = "pretrained" if model.pretrained else kind
    if model.torch and (model.name or model.sizes):
        raise InputError("[model] has both torch and name or sizes; keep one kind of model.")
    if kind is None or (kind == "mlp" and not model.sizes):
        raise InputError(
            '[model] needs name = "mlp" with sizes = [inputs, ..., classes], name = "vgg" or '
            '"resnet", pretrained = "a hub name or a folder", or torch = "module:function".'
        )
    for key, kinds in _MODEL_KEYS.items():
        if getattr(model, key) is not None and kind not in kinds:
            raise InputError(f"model.{key} is for {' and '.join(kinds)}, not {kind}; remove it.")
    if model.pretrained and not model.task:
        raise InputError(
            'model.pretrained needs model.task: "causal-lm", "masked-lm", "seq2seq-lm", '
            '"sequence-classification" or "image-classification".'
        )
    if model.autocast and model.dtype != "float32":
        raise InputError("model.autocast keeps float32 weights; remove model.dtype.")
    defaults = {k: v for k, v in _MODEL_DEFAULTS.get(kind, {}).items() if getattr(model, k) is None}
    return replace(
        model,
        torch=locate(model.torch, "model.torch", folder),
        loss=locate(model.loss, "model.loss", folder),
        init=_resolve(model.init, folder),
        pretrained=_folder_or_hub_name(model.pretrained, "model.pretrained", folder),
        lora=None if model.lora is None else {"r": 8} | model.lora,
        **defaults,
    )


def _data(data: schema.DataConfig, model: schema.ModelConfig, folder: Path) -> schema.DataConfig:
    kinds = [data.name, data.train, data.dataset, data.text]
    if kinds.count(None) != 3 or (data.test and not (data.train or data.text)):
        raise InputError(
            '[data] needs either a name such as "digits", or train = "file.npz" or a folder, or '
            'text = "file.txt", with an optional test, or dataset = "module:function"; not both.'
        )
    takes_text = model.takes_text and data.is_map_style
    for key in ("text", "sequence_length", "tokenizer", "text_column", "label_column"):
        if getattr(data, key) is not None and not takes_text:
            raise InputError(
                f'data.{key} is for text, with a model.task such as "causal-lm"; set that, or '
                "remove it."
            )
    synthetic = data.name == "synthetic"
    if synthetic and not data.shape:
        raise InputError(
            'data.name = "synthetic" needs the shape of a sample, as in shape = [784].'
        )
    if not synthetic and (data.shape or data.samples or data.classes):
        raise InputError('data.shape, samples and classes are for name = "synthetic"; remove them.')
    if math.prod(data.shape or ()) > _MOST_SYNTHETIC_VALUES:
        raise InputError(f"data.shape has over {_MOST_SYNTHETIC_VALUES:,} values; make it smaller.")
    if synthetic:
        data = replace(data, samples=data.samples or 50_000, classes=data.classes or 10)
    if data.path and data.name in (None, "digits", "synthetic"):
        raise InputError('data.path is the folder of a named set such as "mnist"; remove it.')
    if data.collate and not data.is_map_style:
        raise InputError("data.collate is for data.dataset and data.text; remove it.")
    paths = {key: _resolve(getattr(data, key), folder) for key in ("path", "train", "test", "text")}
    paths["tokenizer"] = _folder_or_hub_name(data.tokenizer, "data.tokenizer", folder)
    paths |= {k: locate(getattr(data, k), f"data.{k}", folder) for k in ("dataset", "collate")}
    return replace(data, **paths)


def _memory(memory: schema.MemoryConfig, folder: Path) -> schema.MemoryConfig:
    try:
        _ = memory.room
    except ValueError as error:
        raise InputError(f"memory.budget: {error}") from None
    return replace(memory, swap_folder=_resolve(memory.swap_folder, folder))


def _train(train: TrainConfig, model: schema.ModelConfig, folder: Path) -> TrainConfig:
    if train.metric and not model.is_pytorch:
        raise InputError("train.metric is for model.torch and model.pretrained; remove it.")
    named = {k: locate(getattr(train, k), f"train.{k}", folder) for k in ("metric", "callback")}
    train = replace(train, **named)
    if train.epochs and train.steps:
        raise InputError("[train] has both epochs and steps; keep one.")
    return train if train.steps else replace(train, epochs=train.epochs or 5)


def _optimizer(optimizer: schema.OptimizerConfig, folder: Path) -> schema.OptimizerConfig:
    if optimizer.torch:
        return _pytorch_optimizer(optimizer, folder)
    if optimizer.scheduler:
        raise InputError("optimizer.scheduler is for optimizer.torch; use optimizer.lr_schedule.")
    if optimizer.name != "sgd" and optimizer.momentum:
        raise InputError(
            f"optimizer.momentum is for sgd; remove it, and give {optimizer.name} betas instead."
        )
    lr, decay = {"sgd": (0.05, 0.0), "adam": (1e-3, 0.0), "adamw": (1e-3, 0.01)}[optimizer.name]
    return replace(
        optimizer,
        custom=locate(optimizer.custom, "optimizer.custom", folder),
        lr=lr if optimizer.lr is None else optimizer.lr,
        weight_decay=decay if optimizer.weight_decay is None else optimizer.weight_decay,
    )


def _pytorch_optimizer(optimizer: schema.OptimizerConfig, folder: Path) -> schema.OptimizerConfig:
    kept = {key: getattr(optimizer, key) for key in ("torch", "scheduler", "clip_norm", "damping")}
    plain = schema.OptimizerConfig(**kept)
    for key in optimizer.__struct_fields__:
        if getattr(optimizer, key) != getattr(plain, key):
            raise InputError(
                f"optimizer.{key} is for hetps's own optimizers; remove it, and set up yours in "
                "the functions of optimizer.torch and optimizer.scheduler."
            )
    named = {key: locate(kept[key], f"optimizer.{key}", folder) for key in ("torch", "scheduler")}
    return replace(optimizer, **named)


def _sync_and_pipeline(job: Job, folder: Path) -> tuple[SyncConfig, PipelineConfig]:
    """Where only one of the mode and the schedule is given, the other is its published partner."""
    sync, pipeline, usual = job.sync, job.pipeline, MODES[DEFAULT_MODE].partner
    stages, schedule = max(table.stages for table in job.worker), pipeline.schedule
    if schedule is not None:
        is_users = ":" in schedule
        schedule = locate(schedule, "pipeline.schedule", folder) if is_users else schedule.lower()
        registry.find(schedule or "")
    name = DEFAULT_MODE if schedule in (None, usual) else SYNCHRONOUS_MODE
    if not (mode := MODES.get(name := name if sync.mode is None else sync.mode.lower())):
        raise InputError(f"sync.mode cannot be {sync.mode!r}. {suggest(name, MODES)}")
    codec = codecs.is_users(sync.compress) and locate(sync.compress, codecs.COMPRESS, folder)
    sync = replace(
        sync,
        mode=name,
        servers=int(mode.needs_server) if sync.servers is None else sync.servers,
        device=_device(sync.device, "sync.device"),
        policy=locate(sync.policy, "sync.policy", folder),
        compress=codec or sync.compress.lower(),
    )
    return sync, replace(
        pipeline,
        schedule=schedule or (usual if pipeline.Nm else mode.partner),
        Nm=pipeline.Nm or mode.default_in_flight(stages),
        microbatches=pipeline.microbatches or (max(4, stages) if stages > 1 else 1),
    )


def _worker(worker: WorkerConfig, number: int, train: TrainConfig) -> WorkerConfig:
    has = f"worker[{number}] has {count(worker.stages, 'stage')}"
    for key in ("slowdown", "hosts", "kinds", "shares"):
        if not isinstance(given := getattr(worker, key), tuple):
            continue
        if len(given) != worker.stages:
            raise InputError(
                f"{has}, so its {key} must be {'one number or ' * (key == 'slowdown')}"
                "one per stage."
            )
        for stage, (own, width) in enumerate(zip(given, worker.widths, strict=True)):
            if isinstance(own, tuple) and len(own) != width:
                raise InputError(
                    f"worker[{number}].{key} has {len(own)} for stage {stage}, which has "
                    f"{count(width, 'device')}; give one for each, or one for all."
                )
    if worker.ranks == worker.stages and (worker.shares or worker.splits):
        raise InputError(
            f"worker[{number}].shares and splits are for a stage of several devices, such as "
            'devices = [["cpu", "cpu"]]; remove them.'
        )
    names = enumerate(worker.each("devices"))
    devices = worker.nested(_device(name, f"worker[{number}].devices[{n}]") for n, name in names)
    return replace(worker, devices=devices, batch_size=worker.batch_size or train.batch_size)
