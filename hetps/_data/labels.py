"""Turns labels into class numbers. They may be numbers, names, one-hot rows or folders' names."""

import unicodedata
from collections import Counter

import numpy as np

from hetps._core.devices import Array
from hetps._core.errors import InputError, listed
from hetps._core.text import as_text

IGNORED = -100
"""The label of a sample that has no target, as in PyTorch."""

_MISSING = ("", "nan")


class LabelEncoder:
    """Numbers the classes, alike for the training and the test data.

    The first labels that it gets must be the training data's. They define the classes.
    """

    def __init__(self) -> None:
        self._named: dict[str, int] | None = None
        """Each class's number. Empty if the labels are numbers, and None before any labels."""
        self._columns: int | None = None

    @property
    def names(self) -> list[str]:
        """The classes' names in the order of their numbers. Empty if the labels are numbers."""
        return list(self._named or ())

    def numbers(self, y: Array, source: str) -> Array:
        """The class number of each label in `y`. `source` names the data in errors."""
        if y.ndim == 2 and y.shape[1] == 1:
            y = y[:, 0]
        elif y.ndim == 2 and y.dtype.kind in "biuf":
            y = self._from_one_hot(y, source)
        if y.ndim != 1:
            raise InputError(f"{source}: y must be one label per sample, but has shape {y.shape}.")
        if y.dtype.kind in "SU":
            texts, which = _texts(y, source)
            if self._named is None and not all(map(_is_number, texts)):
                self._name(sorted(set(texts)), source)
            return self._look_up(texts, source)[which]
        y = _whole(y, source)
        if not self._named:
            self._named = {}
            return y
        distinct, which = np.unique(y, return_inverse=True)
        return self._look_up([*map(str, distinct)], source)[which]

    def of_folders(self, names: list[str], source: str) -> Array:
        """The class number of each folder, by the sorted order of the names.

        Even a numeral only gives the order, since folders are often named by year or from 1.
        """
        if self._named is None:
            self._name(sorted(names, key=int if all(map(str.isdecimal, names)) else str), source)
        return self._look_up(names, source)

    def _name(self, names: list[str], source: str) -> None:
        """Defines the classes. They are numbered in the order of `names`."""
        names = list(dict.fromkeys(map(_composed, names)))
        self._named = {name: number for number, name in enumerate(names)}
        # Single letters are classes in both cases, as in sets of handwriting.
        spellings = Counter(name.lower() for name in names if len(name) > 1)
        for word in (word for word, times in spellings.items() if times > 1):
            alike = " and ".join(repr(name) for name in names if name.lower() == word)
            raise InputError(
                f"{source} has the labels {alike}; spell them alike, or more unlike if they are "
                "different classes."
            )

    def _look_up(self, texts: list[str], source: str) -> Array:
        named = self._named = self._named or {}
        if not named and all(map(_is_number, texts)):
            return _whole(np.array([*map(float, texts)]), source)
        texts = [*map(_composed, texts)]
        known = {name.lower(): number for name, number in named.items()} | named
        numbers = [known.get(text, known.get(text.lower())) for text in texts]
        if None in numbers:
            unknown = (t for t, n in zip(texts, numbers, strict=True) if n is None)
            odd = min(unknown, key=_is_number)
            classes = listed([repr(name[:40]) for name in named]) or "numbers"
            raise InputError(
                f"{source}: {odd[:80]!r} is no class of the training data, whose labels are "
                f"{classes}; label both alike."
            )
        return np.array(numbers, np.int64)

    def _from_one_hot(self, y: Array, source: str) -> Array:
        ones = y == 1
        if not (valid := (ones | (y == 0)).all(axis=1) & (ones.sum(axis=1) == 1)).all():
            raise InputError(
                f"{source}: row {int(valid.argmin())} of y is not one-hot. For the likeliest "
                "class, save y.argmax(axis=1); other targets need a model with its own loss."
            )
        if self._columns not in (None, y.shape[1]):
            raise InputError(
                f"{source}: y is one-hot in {y.shape[1]} columns, and the training data's in "
                f"{self._columns}; encode both with the same classes."
            )
        self._columns = y.shape[1]
        return np.nonzero(ones)[1]


def _texts(y: Array, source: str) -> tuple[list[str], Array]:
    """The distinct labels as text, and each sample's index among them."""
    distinct, which = np.unique(y, return_inverse=True)
    if y.dtype.kind == "U":  # NumPy would make broken strings of codes beyond Unicode.
        codes = distinct.astype(y.dtype.newbyteorder("<"))
        stored = [row.tobytes().decode("utf-32-le", "replace") for row in codes[:, None]]
    else:
        stored = [*map(as_text, distinct.tolist())]
    texts = [text.strip("\0\ufeff").strip() for text in stored]
    for number in (number for number, text in enumerate(texts) if text.lower() in _MISSING):
        row = int(np.argmax(which == number))
        raise InputError(f"{source}: sample {row} has no label; mend or remove it.")
    return texts, which


def _composed(text: str) -> str:
    """Normalises to NFC, since macOS stores an accented letter as two characters."""
    return unicodedata.normalize("NFC", text)


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return "_" not in text  # Python reads "1_2" as 12.


def _whole(y: Array, source: str) -> Array:
    with np.errstate(invalid="ignore"):
        numbers = y.astype(np.int64)
        wrong = numbers != y
    if wrong.any():
        raise InputError(
            f"{source}: y must be a whole class number per sample, but holds {y[wrong][0]}. "
            "Other targets need a model with its own loss."
        )
    return numbers
