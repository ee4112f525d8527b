"""Parsers for the values that flags take, as argparse's `type`."""

import re
from argparse import ArgumentTypeError
from collections.abc import Callable

_NUMBER = r"(\d{1,15}(?:\.\d{0,15})?|\.\d{1,15})\s*"


def size(text: str) -> int:
    """Bytes. K, M and G are binary, as in nccl-tests."""
    if match := re.fullmatch(_NUMBER + r"([KMG]?)(?:I?B)?", text.upper()):
        return int(float(match[1]) * 1024 ** " KMG".index(match[2] or " "))
    raise ArgumentTypeError(f"{text!r} is not a size such as 8, 64K, 16M or 1G")


def rate(text: str) -> float:
    """GB/s. K, M and G are decimal, as on network cards."""
    match = re.fullmatch(_NUMBER + r"(?:([kKmMgG])((?i:bit|bps)|b|B)(?:/s)?)?", text)
    if not match:
        raise ArgumentTypeError(f"{text!r} is not a rate such as 11.5 (GB/s), 110MB/s or 90gbit")
    scale = 1000.0 ** ("kmg".index((match[2] or "g").lower()) - 2)
    return float(match[1]) * scale / (1 if match[3] in (None, "B") else 8)


def number(text: str) -> float:
    if re.fullmatch(_NUMBER, text):
        return float(text)
    raise ArgumentTypeError(f"{text!r} is not a number such as 10 or 0.5")


def percentage(text: str) -> float:
    if match := re.fullmatch(_NUMBER + "%?", text):
        return float(match[1])
    raise ArgumentTypeError(f"{text!r} is not a percentage such as 10 or 2.5%")


def accuracy(text: str) -> float:
    """From 0 to 1."""
    match = re.fullmatch(_NUMBER + "(%?)", text)
    if match and 0 < (value := float(match[1]) / (100 if match[2] else 1)) <= 1:
        return value
    raise ArgumentTypeError(f"{text!r} is not an accuracy such as 0.85 or 85%")


def whole_number(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise ArgumentTypeError(f"{text!r} is not a whole number from {least} up")
        return int(text)

    return parse
