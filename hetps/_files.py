"""Writing files that a crash, a kill or a second writer cannot leave half done."""

import fcntl
import hashlib
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

_DRAFT = ".draft"


def sync(path: Path) -> None:
    """Returns once a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # Some network file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


@contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """Yields a file to write, which then replaces `path`. Readers see one or the other."""
    draft = path.with_name(f"{path.name}.{secrets.token_hex(4)}{_DRAFT}")
    try:
        yield draft
        sync(draft)
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()


def replace(path: Path, content: bytes) -> None:
    with drafting(path) as draft:
        draft.write_bytes(content)


def discard_drafts(folder: Path) -> None:
    """Those of a writer that was killed. The second pattern is safetensors' own."""
    for draft in (*folder.glob(f"*{_DRAFT}"), *folder.glob(".tmp??????")):
        draft.unlink(missing_ok=True)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def lock(file: IO[Any]) -> bool:
    """False if another process holds it. It goes with the file, however the process ends."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass  # A file system without locks.
    return True
