"""Which job file a run came from, so that `--resume` without `--out` finds that file's own run."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from hetps._core.errors import InputError
from hetps._formats.job import Job
from hetps._sync import record
from hetps._train import job_file
from hetps._train.folder import ORIGIN, RUNS, default_name, numbered

FORMAT = 1


class Origin(NamedTuple):
    """A job file and its `--set` arguments. The file's contents may change between runs."""

    file: Path
    settings: list[str]

    def encode(self, folder: Path) -> bytes | None:
        """The origin file of a run in `folder`. None for the run's own job.toml."""
        if self.is_in(folder):
            return None
        fields = {"format": FORMAT, "job_file": self._name_from(folder), "settings": self.settings}
        return json.dumps(fields, indent=2).encode() + b"\n"

    def is_in(self, folder: Path) -> bool:
        return self.file.parent.resolve() / self.file.name == folder.resolve() / job_file.FILE_NAME

    def _name_from(self, folder: Path) -> str:
        """Relative to the folder that holds runs/, so that the two can be moved together."""
        path, home = self.file.parent.resolve() / self.file.name, folder.absolute().parent.parent
        with suppress(ValueError):
            path = path.relative_to(home.resolve())
        return str(path)

    def new_folder(self) -> Path:
        """A folder numbered above all of this file's earlier runs, even if some were removed."""
        return default_name(self.file.stem, after=max(self._marked(), default=0))

    def latest_run(self, load_job: Callable[[], Job]) -> Path | None:
        """The folder of this file's last run with these settings, or else of its last run."""
        if marked := self._marked():
            number = max(marked, key=lambda number: (marked[number] == self.settings, number))
            return numbered(self.file.stem, number)
        if self.is_in(own := self.file.parent) and (own / record.FILE_NAME).is_file():
            return own
        for folder in self.unmarked_runs():
            with suppress(InputError):
                if _recipe(job_file.load(folder / job_file.FILE_NAME)) == _recipe(load_job()):
                    return folder
        return None

    def unmarked_runs(self) -> list[Path]:
        """The runs that have no origin file, as older releases made them, and may be this file's.

        The latest comes first. runs/job-2 is left out where there is a job-2.toml.
        """
        return [
            folder
            for number, folder in sorted(self._folders().items(), reverse=True)
            if _read(folder) is None
            and (folder / job_file.FILE_NAME).is_file()
            and (number == 1 or not self.file.with_stem(folder.name).exists())
        ]

    def _marked(self) -> dict[int, list[str]]:
        """The settings of this file's runs, by their numbers."""
        return {
            number: found[1]
            for number, folder in self._folders().items()
            if (found := _read(folder)) and found[0] == self._name_from(folder)
        }

    def _folders(self) -> dict[int, Path]:
        pattern = re.compile(re.escape(self.file.stem) + r"(?:-([2-9]|[1-9][0-9]+))?")
        matches = (pattern.fullmatch(path.name) for path in RUNS.glob("*"))
        return {int(match[1] or 1): RUNS / match[0] for match in matches if match}


def _read(folder: Path) -> tuple[str, list[str]] | None:
    try:
        fields = json.loads((folder / ORIGIN).read_bytes())
        return fields["job_file"], fields["settings"]
    except (OSError, ValueError, LookupError, TypeError):
        return None


def _recipe(job: Job) -> object:
    """What tells jobs apart, without the run's length and the keys that a run fills in."""
    workers = [(table.devices, table.count, table.batch_size) for table in job.worker]
    model, schedule = replace(job.model, classes=None), job.pipeline.schedule
    return model, job.data, job.train.seed, job.optimizer, job.sync, schedule, workers
