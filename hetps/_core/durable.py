"""Writes files so that a crash, a kill or a second writer cannot leave them half done.

A *draft* is a temporary file beside its target, which one rename puts in the target's place.
"""

import fcntl
import hashlib
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

_DRAFT = ".draft"


def sync(path: Path) -> None:
    """Returns once a file's contents, or a folder's entries, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # Some network file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


def _draft_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.{secrets.token_hex(4)}{_DRAFT}")


@contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """Yields a draft to write, which then replaces `path` atomically."""
    draft = _draft_of(path)
    try:
        yield draft
        sync(draft)
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()


def replace(path: Path, content: bytes) -> None:
    """Replaces a file's contents atomically."""
    with drafting(path) as draft:
        draft.write_bytes(content)


class Rollback:
    """A series of changes to files, which `undo` reverts and `close` makes final.

    Until then, the contents that were removed are kept in drafts or in memory.
    """

    def __init__(self) -> None:
        self._steps: list[Callable[[], object]] = []
        self._drafts: list[Path] = []

    def make_folder(self, path: Path) -> None:
        missing = [folder for folder in (*path.parents[::-1], path) if not folder.exists()]
        path.mkdir(parents=True, exist_ok=True)
        self._steps += [folder.rmdir for folder in missing]

    def create(self, path: Path, content: bytes = b"") -> None:
        with path.open("xb") as file:
            file.write(content)
        self._steps.append(path.unlink)

    def remove(self, path: Path) -> None:
        if path.exists():
            self._drafts.append(draft := path.rename(_draft_of(path)))
            self._steps.append(lambda: draft.replace(path))

    def replace(self, path: Path, content: bytes) -> None:
        """Replaces a small file. Its old contents stay in memory."""
        earlier = path.read_bytes() if path.exists() else None
        replace(path, content)
        self._steps.append(path.unlink if earlier is None else lambda: replace(path, earlier))

    def replace_end(self, path: Path, start: int, content: bytes) -> None:
        """Replaces the bytes from `start` on. `undo` also drops what is appended later."""

        def put_back() -> None:
            with path.open("ab") as file, draft.open("rb") as end:
                file.truncate(start)
                shutil.copyfileobj(end, file)

        if not path.exists():
            self.create(path)
        with path.open("r+b") as file:
            if file.seek(0, os.SEEK_END) > start:
                self._drafts.append(draft := _draft_of(path))
                with draft.open("wb") as end:
                    file.seek(start)
                    shutil.copyfileobj(file, end)
                self._steps.append(put_back)
            else:
                self._steps.append(lambda: os.truncate(path, start))
            file.truncate(file.seek(start))
            file.write(content)

    def undo(self) -> None:
        while self._steps:
            with suppress(OSError):  # A folder stays if others have put something into it.
                self._steps.pop()()

    def close(self) -> None:
        """Makes the changes final."""
        self._steps.clear()
        while self._drafts:
            with suppress(OSError):
                self._drafts.pop().unlink()


def discard_drafts(folder: Path) -> None:
    """Deletes the drafts that a killed writer left, safetensors' own among them."""
    for draft in (*folder.glob(f"*{_DRAFT}"), *folder.glob(".tmp??????")):
        draft.unlink(missing_ok=True)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def lock(file: IO[Any]) -> bool:
    """Takes an exclusive lock, which lasts while the file is open. False if another has it."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass  # A file system without locks.
    return True
