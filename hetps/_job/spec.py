"""The keys of a job file. None stands for a default that depends on other keys."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from hetps._staleness import Staleness

FORMAT = 1
MAX_RANKS = 65_536

_Positive = Annotated[int, Meta(ge=1, le=2**40)]
_Natural = Annotated[int, Meta(ge=0, le=2**40)]
_Few = Annotated[int, Meta(ge=1, le=MAX_RANKS)]
_Amount = Annotated[float, Meta(ge=0, le=1e30)]
_Seconds = Annotated[float, Meta(gt=0)]
_Fraction = Annotated[float, Meta(ge=0, lt=1)]
_Slowdown = Annotated[float, Meta(ge=1, le=1e6)]


class _Table(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    pass


class Model(_Table, frozen=True):
    name: Literal["mlp"] | None = None
    sizes: Annotated[tuple[_Positive, ...], Meta(min_length=2, max_length=4096)] | None = None
    torch: str | None = None
    init: str | None = None
    dtype: Literal["float32", "float64"] = "float32"


class Data(_Table, frozen=True):
    name: Literal["digits", "fashion-mnist", "mnist"] | None = None
    path: str | None = None
    train: str | None = None
    test: str | None = None
    shuffle: bool = True


class Train(_Table, frozen=True):
    epochs: _Positive | None = None
    steps: _Positive | None = None
    batch_size: _Positive = 64
    seed: Annotated[int, Meta(ge=0)] = 0
    eval_every: _Positive | None = None
    target_accuracy: Annotated[float, Meta(gt=0, le=1)] | None = None
    max_seconds: _Seconds | None = None
    timeout: _Seconds = 1800.0


class Optimizer(_Table, frozen=True):
    name: Literal["sgd", "adam", "adamw"] = "sgd"
    lr: _Amount | None = None
    momentum: _Fraction = 0.0
    weight_decay: _Amount | None = None
    betas: tuple[_Fraction, _Fraction] = (0.9, 0.999)
    eps: Annotated[float, Meta(gt=0, le=1e30)] = 1e-8
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: _Natural = 0


class Sync(_Table, frozen=True):
    mode: Literal["wsp", "ssp", "asp", "bsp"] | None = None
    D: _Natural = 0
    servers: Annotated[int, Meta(ge=0, le=MAX_RANKS)] | None = None
    pull: Literal["eager", "lazy"] = "eager"
    combine: Literal["mean", "sum"] = "mean"
    deterministic: bool = False
    device: str = "cpu"


class Pipeline(_Table, frozen=True):
    schedule: Literal["hetpipe", "1f1b"] | None = None
    Nm: _Few | None = None
    microbatches: _Few | None = None


class Worker(_Table, frozen=True):
    devices: Annotated[tuple[str, ...], Meta(min_length=1)]
    count: _Few = 1
    cuts: tuple[int, ...] | None = None
    batch_size: _Positive | None = None
    slowdown: _Slowdown | tuple[_Slowdown, ...] = 1.0
    jitter: Annotated[float, Meta(ge=0, le=10)] = 0.0

    @property
    def stages(self) -> int:
        return len(self.devices)

    def slowdown_of(self, stage: int) -> float:
        return self.slowdown[stage] if isinstance(self.slowdown, tuple) else self.slowdown


class Job(_Table, frozen=True, kw_only=True):
    format: _Positive = FORMAT
    model: Model
    data: Data
    train: Train = Train()
    optimizer: Optimizer = Optimizer()
    sync: Sync = Sync()
    pipeline: Pipeline = Pipeline()
    worker: Annotated[tuple[Worker, ...], Meta(min_length=1)]

    @property
    def workers(self) -> list[Worker]:
        """One entry per virtual worker, where `worker` has one per table."""
        return [table for table in self.worker for _ in range(table.count)]

    @property
    def ranks(self) -> int:
        return sum(table.count * table.stages for table in self.worker) + (self.sync.servers or 0)

    @property
    def uses_gpus(self) -> bool:
        names = [name for table in self.worker for name in table.devices]
        names += [self.sync.device] * bool(self.sync.servers)
        return not all(name.endswith("cpu") for name in names)

    @property
    def emulated(self) -> bool:
        return any(
            table.jitter or table.slowdown_of(stage) != 1
            for table in self.worker
            for stage in range(table.stages)
        )

    @property
    def microbatches(self) -> int:
        """How many pieces a minibatch is really cut into."""
        return 1 if self.pipeline.schedule == "hetpipe" else self.pipeline.microbatches or 1

    @property
    def rule(self) -> Staleness:
        mode, in_flight = self.sync.mode, self.pipeline.Nm or 1
        return Staleness(
            delay=in_flight if self.pipeline.schedule == "hetpipe" else 1,
            wave=in_flight if mode == "wsp" else 1,
            bound=None if mode == "asp" else 0 if mode == "bsp" else self.sync.D,
            exact=self.sync.deterministic,
            combined=mode == "bsp",
        )
