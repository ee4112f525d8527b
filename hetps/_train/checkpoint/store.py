"""A run's checkpoints on disk.

checkpoints/step-500/checkpoint.json       where the run stood, and the other files' checksums
checkpoints/step-500/weights.safetensors   the model, as in the run's own folder
checkpoints/step-500/worker-0.safetensors  a worker's optimizer state, buffers and old versions
checkpoints/draft/                         the next one. It gets its name once it is on the disk.
"""

import errno
import hashlib
import re
import shutil
import zlib
from pathlib import Path

import msgspec

from hetps._core import durable
from hetps._core.errors import InputError, warn
from hetps._formats.tensorfile import TensorFile, save_tensors
from hetps._model.interface import Weights
from hetps._sync.record import Ending
from hetps._train.checkpoint.state_dict import Counters, FullStateDict
from hetps._train.metrics import MetricsState
from hetps._train.plan.attempt import ResumePoint

FORMAT = 2
FOLDER = "checkpoints"
WEIGHTS = "weights.safetensors"

_MANIFEST, _DRAFT = "checkpoint.json", "draft"
_MOST_MANIFEST_BYTES, _TAIL_BYTES = 1 << 28, 4096


class CheckpointManifest(msgspec.Struct, kw_only=True):
    """The contents of checkpoint.json: how far the run had come, and the other files' checksums."""

    milestone: ResumePoint
    ending: Ending
    """Closes the attempt in the record, and has its job."""
    samples: int
    """In the training data."""
    data: dict[str, int] = {}
    """Checksums of it and of the test data. Format 1 has none, and no `classes`."""
    classes: list[str] | None = None
    clock: float
    """The trace's time, in seconds."""
    paused: float
    """How much of that went into evaluations."""
    timing: str
    target: float | None
    seconds_to_target: float | None
    tally: MetricsState
    lengths: dict[str, int]
    """Of the run's growing files. What follows in them is lost work."""
    tails: dict[str, int] = {}
    """The checksums of their last bytes before that, to know them again."""
    counters: list[Counters] = []
    checksums: dict[str, str] = {}

    @property
    def step(self) -> int:
        return self.milestone.step

    def tail(self, path: Path) -> int:
        """The checksum of the last bytes that a growing file had at this checkpoint."""
        with path.open("rb") as file:
            start = file.seek(max(0, self.lengths[path.name] - _TAIL_BYTES))
            return zlib.crc32(file.read(self.lengths[path.name] - start))

    def finds_unchanged(self, path: Path) -> bool:
        return self.tails.get(path.name) == self.tail(path)


class _Envelope(msgspec.Struct):
    """Wraps the manifest with its format and its own checksum."""

    format: int
    sha256: str = ""
    """Of the text of `manifest`."""
    manifest: msgspec.Raw = msgspec.Raw(b"null")


class _Damaged(Exception):
    """Raised for a checkpoint that is incomplete, or does not match its checksums."""


class Checkpoint:
    """A checkpoint on the disk. Opening it verifies the checksum of every file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with (path / _MANIFEST).open("rb") as file:
                envelope = msgspec.json.decode(file.read(_MOST_MANIFEST_BYTES), type=_Envelope)
            if envelope.format > FORMAT:
                raise InputError(f"{path} is from a later hetps; upgrade to read it.")
            if hashlib.sha256(envelope.manifest).hexdigest() != envelope.sha256:
                raise _Damaged(f"{_MANIFEST} does not match its checksum")
            self.manifest = msgspec.json.decode(envelope.manifest, type=CheckpointManifest)
            for name, checksum in self.manifest.checksums.items():
                if durable.sha256(path / name) != checksum:
                    raise _Damaged(f"{name} does not match its checksum")
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise _Damaged(f"{_MANIFEST}: {error}") from None
        except OSError as error:
            culprit = Path(error.filename or path)
            if error.errno not in (errno.ENOENT, errno.EIO):
                raise InputError(f"cannot read {culprit}: {error.strerror}.") from None
            raise _Damaged(f"{culprit.name}: {error.strerror}") from None

    def shapes(self) -> dict[str, tuple[int, ...]]:
        weights = TensorFile(self.path / WEIGHTS)
        return {name: weights.shape(name) for name in weights}

    def full_state(self) -> FullStateDict:
        counters = self.manifest.counters
        workers = [TensorFile(self.path / worker_file(n)) for n in range(len(counters))]
        return FullStateDict(TensorFile(self.path / WEIGHTS), workers, counters)


def worker_file(worker: int) -> str:
    return f"worker-{worker}.safetensors"


class CheckpointStore:
    """The folder of one run's checkpoints. Only the holder of the run's lock may change it."""

    def __init__(self, run: Path) -> None:
        self.folder, self._draft = run / FOLDER, run / FOLDER / _DRAFT

    def _steps(self) -> list[int]:
        """The latest first."""
        names = (re.fullmatch(r"step-(0|[1-9][0-9]*)", p.name) for p in self.folder.glob("step-*"))
        return sorted((int(name[1]) for name in names if name), reverse=True)

    def has_any(self) -> bool:
        return any(self.folder.glob(f"step-*/{_MANIFEST}"))

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    def latest(self) -> Checkpoint | None:
        """The latest sound checkpoint. Raises if there are some, and all are damaged."""
        faults = []
        for path in map(self.path, self._steps()):
            try:
                found = Checkpoint(path)
            except _Damaged as damage:
                faults.append(f"{path} is damaged ({damage})")
                continue
            for fault in faults:
                warn(f"{fault}; using {path.name} instead")
            return found
        if faults:
            raise InputError(
                f"{faults[0]}, and there is no sound checkpoint before it. Restore one, or remove "
                f"{self.folder} to train from the beginning."
            )
        return None

    def rewind(self, step: int) -> None:
        """Renames the checkpoints after `step`. They are damaged, and will be written again."""
        for path in (self.path(later) for later in self._steps() if later > step):
            shutil.rmtree(aside := path.with_name(f"damaged-{path.name}"), ignore_errors=True)
            path.rename(aside)

    def discard_draft(self) -> None:
        shutil.rmtree(self._draft, ignore_errors=True)

    def add_file(self, manifest: CheckpointManifest, name: str, arrays: Weights) -> None:
        """Writes one file of the next checkpoint, and enters its checksum in `manifest`."""
        self._draft.mkdir(parents=True, exist_ok=True)
        manifest.checksums[name] = save_tensors(self._draft / name, arrays)
        durable.sync(self._draft / name)

    def commit(self, manifest: CheckpointManifest, keep: int) -> None:
        """Makes the draft a checkpoint, and only then deletes all but the last `keep`."""
        for path in filter(Path.exists, (self.folder.parent / name for name in manifest.lengths)):
            durable.sync(path)
            manifest.tails[path.name] = manifest.tail(path)
        text = msgspec.json.encode(manifest)
        envelope = _Envelope(FORMAT, hashlib.sha256(text).hexdigest(), msgspec.Raw(text))
        durable.replace(self._draft / _MANIFEST, msgspec.json.encode(envelope) + b"\n")
        durable.sync(self._draft)
        self._draft.rename(self.path(manifest.step))
        durable.sync(self.folder)
        durable.sync(self.folder.parent)
        for step in self._steps()[keep:]:
            self.path(step).rename(self._draft)  # So that half of one never has a good name.
            self.discard_draft()
