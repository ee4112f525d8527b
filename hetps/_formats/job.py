"""The schema of a job file: one class for each table. docs/reference/job-file.md explains the keys.

None stands for a default that depends on other keys, which `hetps._train.defaults` fills in.
"""

from collections.abc import Iterable
from itertools import cycle, islice, repeat
from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta, field

from hetps._core.units import Bytes
from hetps._formats.toml import Table

T = TypeVar("T")

FORMAT = 1
MAX_RANKS = 65_536

_Positive = Annotated[int, Meta(ge=1, le=2**40)]
_Natural = Annotated[int, Meta(ge=0, le=2**40)]
_Few = Annotated[int, Meta(ge=1, le=MAX_RANKS)]
_Amount = Annotated[float, Meta(ge=0, le=1e30)]
_Seconds = Annotated[float, Meta(gt=0)]
_Fraction = Annotated[float, Meta(ge=0, lt=1)]
_Real = Annotated[float, Meta(ge=-1e30, le=1e30)]
_Scale = Annotated[float, Meta(gt=0, le=1e30)]
_Names = Annotated[tuple[str, ...], Meta(min_length=1)]
_Places = Annotated[tuple[str | _Names, ...], Meta(min_length=1)]
_Task = Literal[
    "causal-lm", "masked-lm", "seq2seq-lm", "sequence-classification", "image-classification"
]
_Type = Literal["I", "II", "III"]
Slowdown = Annotated[float, Meta(ge=1, le=1e6)]


class ModelConfig(Table, frozen=True):
    """`[model]`: a built-in, a pretrained or the user's own model, its loss and its dtype."""

    name: Literal["mlp", "vgg", "resnet"] | None = None
    sizes: Annotated[tuple[_Positive, ...], Meta(min_length=2, max_length=4096)] | None = None
    depth: Annotated[int, Meta(ge=1, le=4096)] | None = None
    width: _Few | None = None
    classes: _Positive | None = None
    batch_norm: bool | None = None
    dropout: _Fraction | None = None
    torch: str | None = None
    loss: str | None = None
    init: str | None = None
    dtype: Literal["float32", "float64", "bfloat16", "float16"] = "float32"
    check: bool = True
    pretrained: str | None = None
    task: _Task | None = None
    lora: dict[str, Any] | None = None
    trust_remote_code: bool | None = None
    autocast: Literal["bfloat16"] | None = None

    @property
    def is_pytorch(self) -> bool:
        return bool(self.torch or self.pretrained)

    @property
    def takes_text(self) -> bool:
        return self.task not in (None, "image-classification")

    @property
    def classifies(self) -> bool:
        return self.task in ("sequence-classification", "image-classification")

    @property
    def half_dtype(self) -> str | None:
        """The dtype of activations and their messages, if it is not that of the weights."""
        return self.dtype if self.dtype.endswith("16") else None

    @property
    def wide(self) -> str:
        """The dtype of the weights and the arithmetic."""
        return "float32" if self.half_dtype else self.dtype


class DataConfig(Table, frozen=True):
    """`[data]`: where the samples come from, and how they are ordered and augmented."""

    name: (
        Literal["digits", "fashion-mnist", "mnist", "cifar-10", "cifar-100", "synthetic"] | None
    ) = None
    shape: Annotated[tuple[_Positive, ...], Meta(min_length=1, max_length=8)] | None = None
    samples: Annotated[int, Meta(ge=1, le=10**8)] | None = None
    classes: _Positive | None = None
    path: str | None = None
    train: str | None = None
    test: str | None = None
    dataset: str | None = None
    collate: str | None = None
    shuffle: bool = True
    mean: _Real | tuple[_Real, ...] | None = None
    std: _Scale | tuple[_Scale, ...] | None = None
    crop: Annotated[int, Meta(ge=0, le=4096)] = 0
    flip: bool = False
    image_size: Annotated[int, Meta(ge=1, le=16_384)] = 224
    loaders: Annotated[int, Meta(ge=0, le=256)] | None = None
    text: str | None = None
    sequence_length: Annotated[int, Meta(ge=2, le=1 << 24)] | None = None
    tokenizer: str | None = None
    text_column: str | None = None
    label_column: str | None = None

    @property
    def is_map_style(self) -> bool:
        """Whether its samples are fetched one by one, and then collated."""
        return bool(self.dataset or self.text)


class TrainConfig(Table, frozen=True):
    """`[train]`: how long to train, when to evaluate, and how long to wait for a rank."""

    epochs: _Positive | None = None
    steps: _Positive | None = None
    batch_size: _Positive = 64
    seed: Annotated[int, Meta(ge=0)] = 0
    eval_every: _Positive | None = None
    target_accuracy: Annotated[float, Meta(gt=0, le=1)] | None = None
    max_seconds: _Seconds | None = None
    timeout: _Seconds = 300.0
    stall_timeout: _Seconds = 4 * 3600.0
    metric: str | None = None
    callback: str | None = None
    tensorboard: bool | None = None
    emulation: Literal["measured", "modelled"] = "measured"


class OptimizerConfig(Table, frozen=True):
    """`[optimizer]`: the optimizer, its learning-rate schedule and its handling of staleness."""

    name: Literal["sgd", "adam", "adamw"] = "sgd"
    lr: _Amount | None = None
    momentum: _Fraction = 0.0
    weight_decay: _Amount | None = None
    betas: tuple[_Fraction, _Fraction] = (0.9, 0.999)
    eps: _Scale = 1e-8
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: _Natural = 0
    clip_norm: _Scale | None = None
    damping: Annotated[float, Meta(ge=0, le=1)] = 0.0
    lookahead: bool | None = None
    """None is off, but lets `hetps plan` turn it on."""
    custom: str | None = None
    torch: str | None = None
    scheduler: str | None = None

    @property
    def buffers(self) -> int:
        """Arrays of the weights' size that it holds. One of PyTorch's is taken for Adam."""
        return 3 if self.torch else bool(self.momentum) if self.name == "sgd" else 2


class SyncConfig(Table, frozen=True):
    """`[sync]`: how workers share their updates, and where the parameter servers are."""

    mode: str | None = None
    D: _Natural = 0
    servers: Annotated[int, Meta(ge=0, le=MAX_RANKS)] | None = None
    pull: Literal["eager", "lazy"] = "eager"
    combine: Literal["mean", "sum"] = "mean"
    deterministic: bool = False
    device: str = "cpu"
    policy: str | None = None
    group_size: Annotated[int, Meta(ge=2, le=MAX_RANKS)] = 2
    hosts: _Names | None = None
    sharding: Literal["even", "local"] = "even"
    wave: _Positive | None = None
    outer_lr: _Scale = 0.7
    outer_momentum: _Fraction = 0.9
    compress: str = "none"


class PipelineConfig(Table, frozen=True):
    """`[pipeline]`: the schedule by which each worker's stages run."""

    schedule: str | None = None
    Nm: _Few | None = None
    microbatches: _Few | None = None
    chunks: _Few = 2


class CheckpointConfig(Table, frozen=True):
    """`[checkpoint]`: how often to save, and how many checkpoints to keep."""

    every_steps: _Positive | None = None
    every_minutes: _Seconds | None = None
    keep: _Positive = 3
    allow_changed_data: bool = False

    @property
    def periodic(self) -> bool:
        return bool(self.every_steps or self.every_minutes)


class MemoryConfig(Table, frozen=True):
    """`[memory]`: each device's budget, and whether to recompute or offload activations."""

    budget: str | None = None
    recompute: bool | Literal["stage", "sqrt"] | None = None
    swap: bool | None = None
    swap_folder: str | None = None

    @property
    def room(self) -> Bytes | None:
        """The budget in bytes."""
        return Bytes.parse(self.budget) if self.budget is not None else None

    @property
    def saves(self) -> bool:
        """Whether any memory optimisation may be used."""
        return bool(self.budget or self.recompute or self.swap)


class PlanConfig(Table, frozen=True):
    """`[plan]`: what `hetps plan` predicted for the job, and for which hardware."""

    samples_per_second: _Scale | None = None
    hardware: dict[str, str] = field(default_factory=dict)
    """For a kind of device, words that its own name must have."""


class WorkerConfig(Table, frozen=True):
    """`[[worker]]`: the devices of `count` equal workers, and how they cut the model.

    Most lists have an entry for each stage. That of a split stage is a list with one for each
    device.
    """

    devices: _Places
    hosts: _Places | None = None
    kinds: _Places | None = None
    count: _Few = 1
    cuts: tuple[int | str, ...] | None = None
    shares: tuple[_Scale | tuple[_Scale, ...], ...] | None = None
    splits: _Type | dict[str, _Type] | None = None
    batch_size: _Positive | None = None
    slowdown: Slowdown | tuple[Slowdown | tuple[Slowdown, ...], ...] = 1.0
    jitter: Annotated[float, Meta(ge=0, le=10)] = 0.0
    stall: Slowdown = 5.0
    stall_chance: Annotated[float, Meta(ge=0, le=1)] = 0.0

    @property
    def stages(self) -> int:
        return len(self.devices)

    @property
    def widths(self) -> list[int]:
        """How many devices each stage has."""
        return [1 if isinstance(stage, str) else len(stage) for stage in self.devices]

    @property
    def ranks(self) -> int:
        return sum(self.widths)

    def each(self, key: str) -> list[Any]:
        """A key's value for each rank."""
        value = getattr(self, key)
        stages = value if isinstance(value, tuple) else repeat(value)
        pairs = zip(stages, self.widths, strict=False)
        return [x for own, n in pairs for x in (own if isinstance(own, tuple) else [own] * n)]

    def by_stage(self, by_rank: Iterable[T]) -> list[tuple[T, ...]]:
        """Groups one value for each rank into a tuple for each stage."""
        left = iter(by_rank)
        return [tuple(islice(left, width)) for width in self.widths]

    def nested(self, by_rank: Iterable[Any]) -> tuple[Any, ...]:
        """The inverse of `each`."""
        return tuple(own if own[1:] else own[0] for own in self.by_stage(by_rank))


class Job(Table, frozen=True, kw_only=True):
    """A whole job file."""

    format: _Positive = FORMAT
    model: ModelConfig
    data: DataConfig
    train: TrainConfig = TrainConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    sync: SyncConfig = SyncConfig()
    pipeline: PipelineConfig = PipelineConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    memory: MemoryConfig = MemoryConfig()
    plan: PlanConfig = field(default_factory=PlanConfig)
    worker: Annotated[tuple[WorkerConfig, ...], Meta(min_length=1)]

    @property
    def workers(self) -> list[WorkerConfig]:
        """One entry per virtual worker, where `worker` has one per table."""
        return [table for table in self.worker for _ in range(table.count)]

    @property
    def ranks(self) -> int:
        return sum(table.count * table.ranks for table in self.worker) + (self.sync.servers or 0)

    @property
    def hosts(self) -> list[str] | None:
        """Each rank's host, by the job's own names for them. Servers take theirs in turn."""
        stages = [host for worker in self.workers if worker.hosts for host in worker.each("hosts")]
        serving = cycle(self.sync.hosts or dict.fromkeys(stages))
        return [*stages, *islice(serving, self.sync.servers or 0)] if stages else None

    @property
    def uses_gpus(self) -> bool:
        names = [name for table in self.worker for name in table.each("devices")]
        names += [self.sync.device] * bool(self.sync.servers)
        return not all(name.endswith("cpu") for name in names)

    @property
    def emulated(self) -> bool:
        """Whether any device is slowed down on purpose."""
        slowed = (t.jitter or t.stall_chance or max(t.each("slowdown")) > 1 for t in self.worker)
        return self.train.emulation == "modelled" or any(slowed)

    @property
    def has_splits(self) -> bool:
        """Whether any stage is split among several devices, by tensor parallelism."""
        return any(table.ranks > table.stages for table in self.worker)
