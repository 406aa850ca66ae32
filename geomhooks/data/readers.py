"""Reads a user's file as lines, table rows or JSON values.

A reader opens a `DataFile` inside `wrap_read_errors`, which prefixes every error with the path.
"""

__lazy_modules__ = ["pandas"]

import codecs
import csv
import gzip
import io
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

import pandas as pd
import webencodings

from geomhooks.core.errors import GeometryError

INVALID_CHARACTER = re.compile("[\r\n\0\ud800-\udfff]")  # From wrong quoting or encoding.
JSON_FORMATS = (".json", ".jsonl", ".ndjson")
SAMPLE_SIZE = 50  # The number of rows from which a table's layout is inferred.
_FORMATS = (".txt", ".csv", ".tsv", ".tab", ".xlsx", *JSON_FORMATS)
_SEPARATORS = "\t,;|"
_MAX_SIZE = 32_000_000  # For anything held in memory at once: a file, a sheet or a line.
_READ_CHUNK_BYTES = 1 << 18

Row = list[Any]
Numbered = Iterator[tuple[int, Any]]  # Items with their one-based line, row or entry numbers.


def normalize_cell(cell: Any) -> str:
    """Returns the cell as trimmed, case-folded text, for comparisons. An empty cell gives ""."""
    return "" if cell is None else str(cell).strip().casefold()


def count_filled_cells(row: Row) -> int:
    return sum(1 for cell in row if normalize_cell(cell))


def has_index_keys(value: Any) -> bool:
    """Whether `value` is a JSON object whose keys are row numbers, as pandas writes them."""
    return isinstance(value, dict) and "".join(value).isdigit()


@contextmanager
def wrap_read_errors(content_name: str, source: object, encoding_flag: str) -> Iterator[None]:
    """Re-raises any error as a `GeometryError`: "Can't read {content_name} from {source}: ..."."""
    try:
        yield
    except Exception as error:  # Each parser, and the Hub client, has its own exception types.
        cause = str(getattr(error, "strerror", None) or error)[:2000]
        if isinstance(error, UnicodeDecodeError):
            cause += f". Specify its encoding, as in encoding='cp1252' ({encoding_flag})."
        raise GeometryError(f"Can't read {content_name} from {source}: {cause}") from error


class DataFile:
    """A text file, optionally gzipped, or a workbook. Each read starts from its beginning.

    Args:
        path: The file.
        encoding: The encoding of a text file that has no byte-order mark.
        extra_formats: Further extensions to accept, for formats that the caller parses.

    Attributes:
        stem: The file name without its extensions.
        format: The lowercase extension before any ".gz", or ".txt" if there is none.
        row_unit: What messages call a table row: "row" in a workbook, otherwise "line".
    """

    def __init__(self, path: Path, encoding: str, extra_formats: Iterable[str] = ()) -> None:
        self.path, self._encoding = path, encoding
        self._is_gzipped = path.suffix.lower() == ".gz"
        inner_path = path.with_suffix("") if self._is_gzipped else path
        self.stem, self.format = inner_path.stem, inner_path.suffix.lower() or ".txt"
        self.row_unit = "row" if self.format == ".xlsx" else "line"
        if not path.is_file():
            raise GeometryError("it has no files." if path.is_dir() else "there is no such file.")
        if self.format not in (formats := [*_FORMATS, *extra_formats]):
            raise GeometryError(f"{self.format} files are not supported. Use {' '.join(formats)}.")

    def read_lines(self) -> Iterator[str]:
        """Yields each line with its line ending."""
        encoding = webencodings.Encoding(self._encoding, codecs.lookup(self._encoding))
        chunks, _ = webencodings.iter_decode(self._read_bytes(), encoding, errors="strict")
        buffer = ""
        for chunk in chunks:
            buffer += chunk
            if "\n" in chunk or "\r" in chunk:  # Avoids rescanning a long line for each chunk.
                *lines, buffer = io.StringIO(buffer, newline="")
                yield from lines
            if len(buffer) > _MAX_SIZE:
                raise GeometryError(f"a line has over {_MAX_SIZE:,} characters. Split it.")
        yield from io.StringIO(buffer, newline="")

    def read_rows(
        self, separator: str, *, skip_spaces: bool = False, strict: bool = True
    ) -> Numbered:
        """Yields each row's number and cells. The arguments go to `csv.reader`."""
        if self.format == ".xlsx":
            yield from enumerate(self._sheet_rows, 1)
            return
        # The parsers of pandas and pyarrow silently drop the quotes of: "Well," she said
        csv.field_size_limit(max(csv.field_size_limit(), _MAX_SIZE))
        reader = csv.reader(
            self.read_lines(), delimiter=separator, skipinitialspace=skip_spaces, strict=strict
        )
        number = 1
        try:
            for row in reader:
                if row == ["```"]:
                    raise GeometryError(f"line {number} is a Markdown fence. Delete the fences.")
                if number > 1 or separator.join(row)[:-1] != "sep=":  # Excel's separator hint
                    yield number, row
                number = reader.line_num + 1
        except csv.Error as error:
            raise GeometryError(
                f"line {number} has unbalanced quotes. Put the whole cell in quotes and write "
                'each " inside it as "".'
            ) from error

    def sample_rows(self) -> tuple[str, dict[int, Row]]:
        """Returns the separator that splits the most rows, and the first non-empty rows."""
        samples = {}
        for separator in _SEPARATORS:
            rows = self.read_rows(separator, strict=False)
            filled_rows = ((number, row) for number, row in rows if count_filled_cells(row))
            samples[separator] = dict(islice(filled_rows, SAMPLE_SIZE))
        # A wrong separator reads each line of a quoted cell as a row, so only shared rows count.
        numbers = set.intersection(*map(set, samples.values()))
        return max(samples.items(), key=lambda item: sum(len(item[1][n]) > 1 for n in numbers))

    def read_json_values(self) -> Numbered:
        """Yields each line's number and value, or the only value if it spans several lines."""
        # pandas writes missing cells as NaN.
        decoder = json.JSONDecoder(object_pairs_hook=_create_object, parse_constant=lambda _: None)
        texts: Iterable[str] = self.read_lines()
        try:
            json.loads(next(filter(str.strip, self.read_lines()), "null"))
        except json.JSONDecodeError:
            self.check_size("Save it as JSON Lines, with one complete value on each line.")
            texts = ["".join(texts)]
        try:
            for number, text in enumerate(map(str.rstrip, texts), 1):
                if text:
                    yield number, decoder.decode(text)
        except json.JSONDecodeError as error:
            raise GeometryError(
                f"line {number + error.lineno - 1}, at {text[error.pos :][:20]!r}, is not valid "
                f"JSON ({error.msg}). Correct it."
            ) from error

    def check_size(self, remedy: str) -> None:
        """Raises an error that ends in `remedy` if the file is too large to hold in memory."""
        if any(size > _MAX_SIZE for size in accumulate(map(len, self._read_bytes()))):
            raise GeometryError(f"it has over {_MAX_SIZE:,} bytes, which is the limit. {remedy}")

    def _read_bytes(self) -> Iterator[bytes]:
        with gzip.open(self.path) if self._is_gzipped else self.path.open("rb") as file:
            yield from iter(lambda: file.read(_READ_CHUNK_BYTES), b"")

    @cached_property
    def _sheet_rows(self) -> list[Row]:
        with pd.ExcelFile(self.path, engine="openpyxl") as excel:
            if any((s.max_row or 0) * (s.max_column or 0) > _MAX_SIZE for s in excel.book):
                raise GeometryError(f"a sheet spans over {_MAX_SIZE:,} cells. Save it as CSV.")
            sheets = pd.read_excel(excel, None, header=None, dtype=object, na_filter=False)
        frames = [frame for frame in sheets.values() if frame.size]
        if len(frames) != 1:
            raise GeometryError(f"it has {len(frames)} sheets with cells. Save one as a new file.")
        return frames[0].map(lambda cell: str(cell) if type(cell) is int else cell).values.tolist()


def _create_object(items: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(items)) < len(items):
        raise GeometryError(f"an object repeats a key: {items!r:.80}. Use a list instead.")
    return fields
