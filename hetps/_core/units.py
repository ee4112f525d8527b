"""Quantities that files give with their units, such as "12 GiB" or "56 Gbit/s"."""

import re
from typing import ClassVar, Self

_DECIMAL = {"": 1.0, "k": 1e3, "M": 1e6, "G": 1e9, "T": 1e12, "P": 1e15}
_BINARY = {"Ki": 2.0**10, "Mi": 2.0**20, "Gi": 2.0**30, "Ti": 2.0**40}
_MOST = 1e24
_QUANTITY = re.compile(r"(\d{0,30}\.?\d{1,30}(?:[eE][-+]?\d{1,2})?)\s{0,9}([^\d\s.,].{0,15})")


def _scaled(prefixes: dict[str, float], *names: str, by: float = 1) -> dict[str, float]:
    return {prefix + name: by * scale for name in names for prefix, scale in prefixes.items()}


class Quantity(float):
    """A float in base units that is read from and written as a number with a unit.

    The unit's letter case matters only where it changes the value, as in "Gb/s" and "GB/s".
    """

    _WRITTEN: ClassVar[dict[str, float]]
    """The units that hetps writes, in rising order."""
    _READ: ClassVar[dict[str, float]]
    """Further units that it accepts."""
    _EXAMPLES: ClassVar[str]
    _LEAST: ClassVar[float] = 1.0

    @classmethod
    def parse(cls, text: object) -> Self:
        if not isinstance(text, str) or not (match := _QUANTITY.fullmatch(text.strip())):
            raise ValueError(
                f"{str(text)[:40]!r} is not a number with a unit; write it as {cls._EXAMPLES}."
            )
        units, unit = cls._WRITTEN | cls._READ, match[2].replace(" ", "")
        near = {scale for name, scale in units.items() if name.casefold() == unit.casefold()}
        if unit not in units and len(near) != 1:
            fault = "may be bits or bytes" if near else "is unknown"
            raise ValueError(f"the unit {unit!r} {fault}; write it as {cls._EXAMPLES}.")
        value = float(match[1]) * (units.get(unit) or near.pop())
        if not cls._LEAST <= value <= _MOST:
            raise ValueError(f"{text!r} is out of range; write it as {cls._EXAMPLES}.")
        return cls(value)

    def __str__(self) -> str:
        units = list(self._WRITTEN.items())
        name, scale = next((unit for unit in reversed(units) if unit[1] <= self), units[0])
        return f"{self / scale:.4g} {name}"


class Bytes(Quantity):
    """A size in bytes."""

    _WRITTEN = {"B": 1.0} | _scaled(_BINARY, "B")
    _READ = _scaled(_DECIMAL, "B")
    _EXAMPLES = '"12 GiB" or "500 MB"'


class Rate(Quantity):
    """A bandwidth in bytes per second."""

    _WRITTEN = _scaled(_DECIMAL, "B/s")
    _READ = _scaled(_BINARY, "B/s") | _scaled(_DECIMAL, "bit/s", "bit", "b/s", "bps", by=1 / 8)
    _READ |= {"KB/s": 1e3, "Kb/s": 1e3 / 8}
    _EXAMPLES = '"16 GB/s" or "56 Gbit/s"'


class Flops(Quantity):
    """A speed in floating-point operations per second."""

    _WRITTEN = _scaled(_DECIMAL, "FLOP/s")
    _READ = _scaled(_DECIMAL, "FLOPS")
    _EXAMPLES = '"14.9 TFLOP/s" or "80 GFLOP/s"'


class Seconds(Quantity):
    """A duration in seconds."""

    _WRITTEN: ClassVar = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0}
    _READ: ClassVar = {"\N{MICRO SIGN}s": 1e-6, "usec": 1e-6, "msec": 1e-3}
    _EXAMPLES = '"5 us" or "0.2 ms"'
    _LEAST = 0.0
