"""Reads a text file as people really save it: in any common encoding, with any line ends."""

import codecs
import re
from pathlib import Path

from hetps._errors import InputError


def read_text(path: Path, max_bytes: int, advice: str) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. {advice}") from None
    if len(raw) > max_bytes:
        raise InputError(f"{path} is over {max_bytes >> 20} MiB. {advice}")
    return re.sub(r"\r\n?", "\n", _decode(raw))


def _decode(raw: bytes) -> str:
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return raw.decode("utf-16", errors="replace")
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        return raw.decode("cp1252", errors="replace")
