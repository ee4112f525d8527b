"""Reads users' files: gzipped or not, in the common encodings, and with any line ends."""

import gzip
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from io import BufferedIOBase
from pathlib import Path

from hetps._core.errors import HetpsError, InputError

GZIP = b"\x1f\x8b"

_PART_BYTES = 1 << 20
# Latin-1 takes the five bytes that Windows-1252 leaves undefined, so every input has a match.
_ENCODINGS = ["utf_8", "utf_16", "cp1252", "latin_1"]


@contextmanager
def reading(what: object, advice: str) -> Iterator[None]:
    """Turns any failure to read `what` into an `InputError` that ends with `advice`.

    It catches every exception, since decoders raise almost any type for a damaged file.
    """
    try:
        yield
    except HetpsError:
        raise
    except Exception as error:
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        reason = " ".join(reason[:300].split()).rstrip(".")
        raise InputError(f"cannot read {what}: {reason}. {advice}") from None


@contextmanager
def unpacked(path: Path) -> Iterator[BufferedIOBase]:
    """Opens a file for binary reading, and decompresses it if it is gzipped."""
    with path.open("rb") as file:
        # By content, not by name: browsers unpack a download and keep its name.
        yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(GZIP) else file


def read_up_to(file: BufferedIOBase, nbytes: int) -> bytearray:
    """Reads at most `nbytes`. It allocates only as much as the file really holds."""
    held = bytearray()
    while part := file.read(min(_PART_BYTES, nbytes - len(held))):
        held += part
    return held


def read_bytes(path: Path, max_bytes: int, advice: str) -> bytearray:
    """A file's decompressed contents. Raises `InputError` beyond `max_bytes`."""
    with reading(path, advice), unpacked(path) as file:
        raw = read_up_to(file, max_bytes + 1)
    if len(raw) > max_bytes:
        raise InputError(f"{path} holds over {max_bytes >> 20} MiB. {advice}")
    return raw


def read_text(path: Path, max_bytes: int, advice: str) -> str:
    """A file's text, with Unix line ends. Raises `InputError` beyond `max_bytes`."""
    return as_text(read_bytes(path, max_bytes, advice)).replace("\r\n", "\n").replace("\r", "\n")


def as_text(raw: bytes | bytearray) -> str:
    """Decodes UTF-16 with a byte-order mark, UTF-8, or Windows-1252."""
    from charset_normalizer import from_bytes

    # With no sample to score, the first encoding that fits wins. Scores misjudge short texts.
    matches = from_bytes(
        raw, steps=1, chunk_size=0, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    )
    return str(matches[0])


def legible(text: str) -> str:
    """Escapes line ends, control codes and a file name's stray bytes, for tables and plots."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def spelling(word: str, names: Iterable[str]) -> str:
    """The one of `names` that equals `word` but for letter case, or else `word`.

    Raises if there are several, since any choice would be a guess.
    """
    found = [name for name in names if name.lower() == word.lower()]
    if found[1:]:
        raise InputError(
            f"{found[0]!r} and {found[1]!r} are one name, since letter case does not count; "
            "keep one."
        )
    return found[0] if found else word
