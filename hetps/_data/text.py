"""Plain text, JSON Lines and tables of text, as batches for a Hugging Face model."""

import json
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from hetps._core.devices import Array
from hetps._core.errors import InputError, count, suggest
from hetps._core.text import read_text, reading
from hetps._data.labels import IGNORED, LabelEncoder
from hetps._data.structure import LABELS
from hetps._formats.hub import load_transformers
from hetps._formats.job import Job

Row = Mapping[str, Any]

_MOST_BYTES = 1 << 30
_TOO_LONG = "Give longer text as a datasets.Dataset, by data.dataset."
_PIECE = 1 << 16  # About this many characters, in whole lines, are tokenized at once.
_FEWEST_TOKENS = 8  # transformers makes a tokenizer of only special tokens if it finds no files.
_LANGUAGE_MODELS = ("causal-lm", "masked-lm")


class TextTask:
    """Reads a task's text, and collates its rows: it tokenizes, pads, and makes the labels."""

    def __init__(self, job: Job, encoder: LabelEncoder) -> None:
        data, self._task, self._encoder = job.data, job.model.task, encoder
        name = data.tokenizer or job.model.pretrained
        if not name or not self._task:
            raise InputError("text needs model.task, and model.pretrained or data.tokenizer.")
        advice = "Check that name, or name a model that has a tokenizer in data.tokenizer."
        with reading(f"the tokenizer of {name}", advice):
            self.tokenizer = load_transformers().AutoTokenizer.from_pretrained(
                name, trust_remote_code=bool(job.model.trust_remote_code)
            )
        if len(self.tokenizer) < _FEWEST_TOKENS:
            raise InputError(f"{name} has no tokenizer. {advice}")
        self._length = data.sequence_length or 128
        self._text = data.text_column or "text"
        self._label = data.label_column or ("target" if self._task == "seq2seq-lm" else "label")
        self._numbers: dict[object, int] = {}

    @property
    def padding(self) -> int:
        """The token that pads. Many causal models have none, and mask another."""
        tokens = (self.tokenizer.pad_token_id, self.tokenizer.eos_token_id, 0)
        return int(next(token for token in tokens if token is not None))

    @property
    def classes(self) -> int:
        """How many classes the labels have, or 0 if the task has none."""
        return len(self._encoder.names) or max(self._numbers.values(), default=-1) + 1

    def read(self, path: Path) -> Sequence[Row]:
        """A row for each line of JSON Lines, or for each `sequence_length` tokens of plain text."""
        text = read_text(path, _MOST_BYTES, _TOO_LONG)
        if {".jsonl", ".ndjson", ".json"} & {suffix.lower() for suffix in path.suffixes}:
            return _json_lines(text, path)
        if self._task not in _LANGUAGE_MODELS:
            raise InputError(
                f'{path} is plain text, which has no {self._label} for "{self._task}"; give JSON '
                f'Lines, in a .jsonl file with "{self._text}" and "{self._label}" in each line.'
            )
        return self._windows(text, path)

    def _windows(self, text: str, path: Path) -> Sequence[Row]:
        pieces, start = [], 0
        while start < len(text):
            stop = text.find("\n", start + _PIECE) + 1 or len(text)
            pieces.append(text[start:stop])
            start = stop
        encoded = (self.tokenizer(p, add_special_tokens=False, verbose=False) for p in pieces)
        tokens = np.fromiter(chain.from_iterable(each["input_ids"] for each in encoded), np.int32)
        if len(tokens) < 2:
            raise InputError(f"{path} holds {count(len(tokens), 'token')}; give a longer text.")
        marks = (self.tokenizer.cls_token_id, self.tokenizer.sep_token_id)
        before, after = ([m] * (self._task == "masked-lm" and m is not None) for m in marks)
        width = max(1, self._length - len(before) - len(after))
        windows = (tokens[start : start + width] for start in range(0, len(tokens) - 1, width))
        return [{"input_ids": np.array([*before, *each, *after], np.int32)} for each in windows]

    def check(self, rows: Any, source: str) -> None:
        """Refuses rows that lack a column, and numbers their classes."""
        # Every row of a datasets.Dataset has the same columns, and going through them is slow.
        is_table = hasattr(rows, "column_names")
        for number in range(1 if is_table else len(rows)):
            self._check_row(rows[number], f"{source}: sample {number}")
        if self._task == "sequence-classification":
            column = self._label_of(rows[0])
            labels = list(rows[column]) if is_table else [row[column] for row in rows]
            numbers = self._encoder.numbers(np.array(labels), source).tolist()
            if min(numbers) < 0:
                raise InputError(f"{source} has the label {min(numbers)}; number them from 0.")
            self._numbers |= zip(labels, numbers, strict=True)

    def _label_of(self, row: Row) -> str:
        return LABELS if LABELS in row else self._label

    def _check_row(self, row: Row, where: str) -> None:
        needed = {} if "input_ids" in row else {self._text: "text_column"}
        if self._task not in _LANGUAGE_MODELS:
            needed[self._label_of(row)] = "label_column"
        for column, key in needed.items():
            if row.get(column) is None:
                raise InputError(
                    f"{where} has no column {column!r}; name it in data.{key}. "
                    + suggest(column, [name for name in row if name != column])
                )
            is_text = key == "text_column" or (self._task == "seq2seq-lm" and column != LABELS)
            if not isinstance(row[column], str if is_text else str | int | float | Sequence):
                raise InputError(f"{where} has {row[column]!r:.60} for {column!r}; give text.")

    def __call__(self, rows: Sequence[Row]) -> dict[str, Array]:
        encoded = [row if "input_ids" in row else self._encoded(row[self._text]) for row in rows]
        tokens = [row["input_ids"] for row in encoded]
        masks = [row.get("attention_mask", [1] * len(row["input_ids"])) for row in encoded]
        batch = {"input_ids": _padded(tokens, self.padding), "attention_mask": _padded(masks, 0)}
        if "token_type_ids" in encoded[0]:
            batch["token_type_ids"] = _padded([row["token_type_ids"] for row in encoded], 0)
        return batch | self._labels(rows, batch["input_ids"], batch["attention_mask"] == 1)

    def _encoded(self, text: str, key: str = "text") -> Row:
        row: Row = self.tokenizer(**{key: text}, truncation=True, max_length=self._length)
        return row

    def _labels(self, rows: Sequence[Row], tokens: Array, real: Array) -> dict[str, Array]:
        if self._task == "sequence-classification":
            return {LABELS: np.array([self._numbers[row[self._label_of(row)]] for row in rows])}
        if LABELS in rows[0]:
            return {LABELS: _padded([row[LABELS] for row in rows], IGNORED)}
        if self._task == "seq2seq-lm":
            targets = [self._encoded(row[self._label], "text_target")["input_ids"] for row in rows]
            return {LABELS: _padded(targets, IGNORED)}
        if self._task == "causal-lm":
            return {LABELS: np.where(real, tokens, IGNORED)}
        special = np.isin(tokens, self.tokenizer.all_special_ids) | ~real
        masker = load_transformers().DataCollatorForLanguageModeling(self.tokenizer)
        masked, labels = masker.numpy_mask_tokens(tokens.copy(), special)
        return {"input_ids": masked, LABELS: labels}


def has_text(row: object) -> bool:
    """Whether a dataset's item is a row for `TextTask`, and not ready to be stacked."""
    return isinstance(row, Mapping) and isinstance(row.get("input_ids", []), list)


def _padded(sequences: Sequence[Any], value: int) -> Array:
    padded = np.full((len(sequences), max(1, *map(len, sequences))), value, np.int64)
    for row, sequence in zip(padded, sequences, strict=True):
        row[: len(sequence)] = sequence
    return padded


def _json_lines(text: str, path: Path) -> list[Row]:
    rows: list[Row] = []
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            with reading(f"line {number} of {path}", "Each line must be one JSON object."):
                if not isinstance(row := json.loads(line), dict):
                    raise ValueError(f"it is a {type(row).__name__}")
                rows.append(row)
    if not rows:
        raise InputError(f"{path} is empty; it needs at least one sample.")
    return rows
