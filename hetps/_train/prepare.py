"""Checks a job against its model and its data, before any rank trains."""

import os
from collections.abc import Mapping
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from hetps._core.devices import HOST
from hetps._core.errors import InputError, count
from hetps._core.processes import host_memory
from hetps._costmodel.placement import placed
from hetps._costmodel.topology import Topology
from hetps._data.dataset import Dataset, DataSplit, load_dataset
from hetps._data.labels import IGNORED
from hetps._data.samples import Batch, in_memory
from hetps._formats.cluster import Cluster
from hetps._formats.hub import optional
from hetps._formats.job import Job
from hetps._model.build import build_model, check_init, starting_values
from hetps._model.interface import CheckSamples, Model, ModelContext
from hetps._sync.codecs import is_users
from hetps._train import job_file, streams
from hetps._train.checkpoint.store import Checkpoint
from hetps._train.data_checks import check_labels
from hetps._train.plan.attempt import Attempt, ResumePoint
from hetps._train.plan.execution import ExecutionPlan
from hetps._train.plan.timing_only import TimingOnlyPlan

_TRIAL_SAMPLES = 3  # Tracing takes a length of 0 or 1 for a constant.
_CHECK_SAMPLES = 4  # Two micro-batches that batch norm can take.


class PlanSummary(NamedTuple):
    """What rank 0 sends to the other ranks, so that they can make the plan without the data."""

    job: Job
    samples: int
    classes: int | None
    ignores_labels: bool
    after: ResumePoint | None
    fingerprint: list[float]
    """Sums of some of the weights that rank 0's model was built with."""
    context: ModelContext
    findings: str

    @classmethod
    def of(cls, plan: ExecutionPlan) -> "PlanSummary":
        model, attempt = plan.model, plan.attempt
        labels = (model.classes, model.ignores_labels)
        return cls(
            plan.job,
            attempt.samples,
            *labels,
            attempt.after,
            _fingerprint(plan),
            model.context,
            model.findings,
        )

    def plan(self, example: Batch) -> ExecutionPlan:
        """Builds the model for an `example` batch. Raises if its weights differ from rank 0's."""
        model = build_model(
            self.job.model, self.job.train.seed, *example, self.context, self.findings
        )
        model.classes, model.ignores_labels = self.classes, self.ignores_labels
        plan = ExecutionPlan(self.job, model, self.samples, after=self.after)
        own = _fingerprint(plan)
        if len(own) != len(self.fingerprint) or not np.allclose(own, self.fingerprint, rtol=1e-3):
            raise InputError(
                "model.torch makes other weights than on rank 0. Make the model within the "
                "function, where the random generators are seeded, or name weights in model.init."
            )
        return plan


def prepare(
    job: Job,
    cluster: Cluster | None = None,
    timing_only: bool = False,
    resumed: Checkpoint | None = None,
    verifies: bool = True,
) -> tuple[ExecutionPlan, Dataset]:
    """Loads and checks a job, and makes its plan.

    With a `cluster`, the job is placed there, and cut for its devices. Without `verifies`, the
    costly `verify` is left to the caller.
    """
    job, model, dataset = load(job, timing_only, reads_init=not resumed)
    topology = Topology(cluster, model.profile) if cluster else None
    job, samples = placed(job, topology) if topology else job, len(dataset.train)
    if resumed:
        _check_resumable(job, model, samples, resumed)
        if not job.checkpoint.allow_changed_data:
            _check_same_data(dataset, resumed)
    if timing_only:
        plan: ExecutionPlan = TimingOnlyPlan(job, model, samples, topology)
    else:
        after = resumed.manifest.milestone if resumed else None
        plan = ExecutionPlan(job, model, samples, topology, after)
        _check_minibatches(model, plan.attempt)
        if job.optimizer.torch:
            _check_optimizer(job, model)
        if verifies:
            verify(plan, dataset.train)
    if job.train.target_accuracy and dataset.test is None:
        raise InputError("train.target_accuracy needs test data; set data.test, or remove it.")
    tested = dataset.test if job.train.target_accuracy and not model.classes else None
    if tested and model.score(model.scratch_weights(), *trial(tested)).right is None:
        raise InputError("train.target_accuracy needs one class for each sample; remove it.")
    _ = plan.memory
    streams.check(job.train)
    if (swap := job.memory.swap_folder) and not os.access(swap + "/.", os.W_OK):
        raise InputError(f"memory.swap_folder: {swap} is no folder to write to; name another.")
    for hook in plan.hooks().values():
        hook.state()
    for block in plan.layout.blocks if is_users(job.sync.compress) and not timing_only else ():
        if compressor := plan.compressor(block, HOST):
            compressor.decode(compressor.encode(np.ones(block.size, block.dtype)))
            compressor.codec_state()
    return plan, dataset


def load(
    job: Job, timing_only: bool = False, reads_init: bool = True
) -> tuple[Job, Model, Dataset]:
    """The model and the data, checked against each other, and the job with its classes."""
    dataset = load_dataset(job)
    labels = dataset.train.samples.y
    if job.model.name in ("vgg", "resnet") and job.model.classes is None:
        if labels is None:
            raise InputError("with data.dataset, a built-in model needs model.classes.")
        job = replace(job, model=replace(job.model, classes=max(2, int(labels.max()) + 1)))
    example, text = trial(dataset.train), dataset.text
    if job.model.pretrained and job.model.classes is None:
        labelled = len(dataset.classes) or (0 if labels is None else int(labels.max()) + 1)
        classes = text.classes if text else labelled
        job = replace(job, model=replace(job.model, classes=max(2, classes) if classes else None))
    structure, padding = dataset.train.structure, text.padding if text else None
    context = ModelContext(structure, padding, job.train.metric, job.memory.swap_folder)
    model = build_model(job.model, job.train.seed, *example, context)
    if (limit := model.longest_sequence) and (job.data.sequence_length or 0) > limit:
        raise InputError(
            f"data.sequence_length is {job.data.sequence_length:,}, but the model takes at most "
            f"{limit:,} tokens; lower it."
        )
    if not timing_only and not job.memory.budget:
        _check_memory(model)
    if job.model.init and reads_init:
        check_init(model, job.model.init)
    for split in filter(None, (dataset.train, dataset.test)):
        _check_range(model, split)
        batch = trial(split)
        if split.structure != structure:
            raise InputError(
                f"{split.samples.source} has other keys than the training data; match them."
            )
        model.check(*batch, split.samples.source)
        if (known := split.samples.y) is not None:
            check_labels(model, known, range(len(known)), split.samples.source)
    if model.classes and labels is not None:
        model.ignores_labels = bool(labels.min() == IGNORED)
    return job, model, dataset


def trial(split: DataSplit) -> Batch:
    """A small batch on which to try the model."""
    with np.errstate(over="ignore"):
        return split.batch(np.arange(_TRIAL_SAMPLES) % len(split))


def _fingerprint(plan: ExecutionPlan) -> list[float]:
    """Not a checksum: other processors may round the same random numbers differently."""
    model, loaded = plan.model, plan.init or plan.attempt.after
    built = [p for p in (*model.parameters, *model.state) if not loaded or p.name in model.unsaved]
    starts = (model.glimpse(each) for each in built if model.holds_weights)
    return [float(np.abs(each[np.isfinite(each)]).sum(dtype=float)) for each in starts]


def _check_resumable(job: Job, model: Model, samples: int, checkpoint: Checkpoint) -> None:
    earlier = job_file.loads(checkpoint.manifest.ending.job or "")

    def facts(job: Job, samples: int, shapes: Mapping[str, object]) -> dict[str, object]:
        return {
            "the number of training samples": samples,
            "train.seed": job.train.seed,
            "data.shuffle": job.data.shuffle,
            "optimizer.name": job.optimizer.name,
            "the function of optimizer.torch": (job.optimizer.torch or "").rpartition(":")[2]
            or None,
            "the weights' dtype": job.model.wide,
        } | {f"the shape of {name}": shape for name, shape in shapes.items()}

    now = facts(job, samples, model.saved_shapes())
    shapes = {
        n: s for n, s in checkpoint.shapes().items() if model.aliases.get(n, n) not in model.base
    }
    then = facts(earlier, checkpoint.manifest.samples, shapes)
    for key in (key for key in now | then if now.get(key) != then.get(key)):
        raise InputError(
            f"cannot resume from {checkpoint.path}: {key} was {then.get(key)}, and is now "
            f"{now.get(key)}. Change it back, or train into another folder."
        )


def _check_same_data(dataset: Dataset, checkpoint: Checkpoint) -> None:
    then, classes = checkpoint.manifest.data, checkpoint.manifest.classes
    if classes is not None and classes != list(dataset.classes):
        pairs = enumerate(zip_longest(classes, dataset.classes))
        number, (old, new) = next((n, pair) for n, pair in pairs if pair[0] != pair[1])
        change = f"class {number} was {old!r}, and is now {new!r}"
    elif parts := [key for key in then if dataset.fingerprint.get(key, then[key]) != then[key]]:
        split = dataset.test if dataset.test and parts[0].startswith("test") else dataset.train
        change = f"the {parts[0]} in {split.samples.source} have changed since"
    else:
        return
    raise InputError(
        f"cannot resume from {checkpoint.path}: {change}. Restore the data; or, to go on with it "
        "as it is now, add --set checkpoint.allow_changed_data=true."
    )


def _check_range(model: Model, split: DataSplit) -> None:
    if (x := in_memory(samples := split.samples)) is not None:
        largest = max(abs(float(x.min())), abs(float(x.max())))
        if largest > float(np.finfo(model.dtype).max):
            raise InputError(
                f"{samples.source} holds {largest:g}, which {model.dtype} cannot; scale the data."
            )


def _check_memory(model: Model) -> None:
    """A built-in model's sizes are easily mistyped. PyTorch's may be larger than any one host."""
    needed, there = sum(parameter.nbytes for parameter in model.parameters), host_memory()
    if needed > there and not model.holds_weights:
        raise InputError(
            f"the model's weights take {needed / 2**30:,.0f} GiB, and this host has "
            f"{there / 2**30:,.0f} GiB; choose a smaller model, or set memory.budget."
        )


def _check_optimizer(job: Job, model: Model) -> None:
    optional("torch", "optimizer.torch")
    from hetps._model.pytorch import optimizer

    optimizer.check(job.optimizer, model.parameters)


def verify(plan: ExecutionPlan, data: DataSplit) -> None:
    """Checks that the model, as each worker cuts it, computes what it does in plain PyTorch."""
    if not plan.job.model.check:
        return
    model = plan.model
    # From all over the data, which may be sorted by length or by class.
    rows = np.linspace(0, len(data), _CHECK_SAMPLES, endpoint=False, dtype=np.int64)
    pieces = [slice(0, 2), slice(2, None)] if plan.updates.cuts_batches else [slice(None)]
    workers = {table.cuts: n for n, table in enumerate(plan.layout.workers)}.values()
    start = starting_values(model, plan.init, [*model.parameters, *model.state])
    with model.at_full_precision(), np.errstate(all="ignore"):
        cuts = [plan.serial_model(worker) for worker in workers]
        model.verify(start, cuts, CheckSamples(*data.batch(rows), pieces), plan.spare_room())


def _check_minibatches(model: Model, attempt: Attempt) -> None:
    """Refuses a job in which some minibatch has too few samples for the model."""
    stepwise = [name for name, how in model.buffer_updates.items() if how == "per minibatch"]
    for minibatch in attempt.sampler.rounds_of_each_size(min(attempt.start) + 1, attempt.last):
        for worker in range(len(attempt.start)):
            size = attempt.sampler.size(worker, minibatch)
            if 0 < size < model.fewest_samples:
                why = f"{(*model.mixing, 'the model or its loss')[0]} needs two or more"
            elif not size and stepwise:
                why = f"the buffer {stepwise[0]} changes with every forward pass"
            else:
                continue
            raise InputError(
                f"minibatch {minibatch} of worker {worker} would have {count(size, 'sample')}, but "
                f"{why}; choose another batch_size, or leave a few samples out."
            )
