"""Reads word lists from files and from command-line values."""

import csv
import os
import re
import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from geomhooks.core.errors import GeometryError, format_list
from geomhooks.data.readers import (
    INVALID_CHARACTER,
    JSON_FORMATS,
    DataFile,
    Row,
    count_filled_cells,
    normalize_cell,
    wrap_read_errors,
)

_MAX_WORD_COUNT = 10_000
_MAX_INSTRUCTION_WORDS = 12
_MAX_HEADER_ROWS = 5  # The header and the titles above it.
_COLUMN_NAME = re.compile(r"((key ?)?word|term|token|phrase|lemma)(s|_?list)?:?|vocab(ulary)?")
# Matches neither a hashtag nor a header whose first cell is "#".
_COMMENT = re.compile(r"^\s*#(?![,;\t|]\w|\w[^\s,;]*\s*([,;\t#]|$)).*")
_TEXT_COMMENT = re.compile(r'^;+(\s.*)?$|\s#\s[^"\r\n]*$|^[-=|: ]{3,}$')  # Also a Markdown rule.
_MARKER = re.compile(r"^\s*(?:[-*+\u2013\u2014]\s|[•·▪◦‣●]|\(?\d+[.)](?!\d))\s*(?=[^\s,;])")
_CJK_SEPARATOR = re.compile("[\uff0c\uff1b\u3001]")
_NOT_A_WORD = re.compile(r"""#\w.*|.+:|[\[{]\s*(["'].*)?""")  # A comment, a heading or JSON.
_PATH = re.compile(r"[^,]*([/\\][^,]*|\.[a-z]\w{0,6})|.*\.(txt|[ct]sv|xlsx|jsonl?)\b.*", re.I)
_HEADER_ADVICE = "Delete it, or if it is an entry, add the header 'word' as the first line"

_Entries = list[tuple[int, Any]]  # Each entry with its line, row or entry number.


def read_words(source: str | os.PathLike[str], *, encoding: str = "utf-8") -> list[str]:
    """Reads a list of words or phrases. docs/files.md describes the formats.

    Args:
        source: A text, CSV, TSV, Excel or JSON file.
        encoding: The encoding of a text file that has no byte-order mark.

    Returns:
        The entries in order, stripped and NFC-normalized.

    Example:
        >>> from tempfile import TemporaryDirectory
        >>> with TemporaryDirectory() as directory:
        ...     _ = Path(directory, "ocean.txt").write_text("sea; coral reef")
        ...     read_words(Path(directory, "ocean.txt"))
        ['sea', 'coral reef']
    """
    with wrap_read_errors("words", source, "--encoding"):
        file = _WordFile(Path(source).expanduser(), encoding)
        if file.format not in JSON_FORMATS:
            return _validate_entries(_read_entries(file), file.row_unit)
        values = list(islice(file.read_json_values(), _MAX_WORD_COUNT + 1))
        if len(values) == 1 and isinstance(values[0][1], list):
            return _validate_entries(list(enumerate(values[0][1], 1)), "entry")
        return _validate_entries(values, "line")


def join_words(words: Sequence[str]) -> str:
    """The first few words, as an instruction names them."""
    return ", ".join(word.strip() for word in words[:_MAX_INSTRUCTION_WORDS])


def create_instruction(subject: str, chat: bool, suppress: bool = False) -> str:
    """The default instruction of a prompt baseline, for a chat model or before a plain text."""
    if chat:
        return f"Do not mention {subject}." if suppress else f"Make your answer about {subject}."
    return f"The following text is {'not ' if suppress else ''}about {subject}."


def parse_words(value: str, *, encoding: str = "utf-8") -> list[str]:
    """Parses a command-line value that is either a word file's path or a list of words.

    Args:
        value: The path of an existing file, or comma-separated entries.
        encoding: The encoding of a text file that has no byte-order mark.

    Returns:
        The entries, as from `read_words`.

    Example:
        >>> parse_words("ocean, sea,coral reef")
        ['ocean', 'sea', 'coral reef']
    """
    # Unlike Path.expanduser, this accepts a list that starts with "~".
    if os.path.isfile(os.path.expanduser(value)):  # noqa: PTH111, PTH113
        return read_words(value, encoding=encoding)
    with wrap_read_errors("words", f"{value!r:.200}", "--encoding"):
        if _PATH.fullmatch(value):
            raise GeometryError("there is no such file. For a single word, append a comma.")
        line = _CJK_SEPARATOR.sub(",", value.replace("\n", ","))
        cells = next(csv.reader([line], skipinitialspace=True))
        return _validate_entries([(n, c) for n, c in enumerate(cells, 1) if c.strip()], "entry")


class _WordFile(DataFile):
    """A `DataFile` whose comment lines are blank, so that they do not determine the separator."""

    def read_lines(self) -> Iterator[str]:
        for line in super().read_lines():
            text = _COMMENT.sub("", line.rstrip("\r\n"))
            if self.format == ".txt":
                text = _CJK_SEPARATOR.sub(",", _TEXT_COMMENT.sub("", text))
                # Word processors put a tab after a list marker.
                text = _MARKER.sub(lambda match: match[0].replace("\t", " "), text)
            yield text + "\n"


def _read_entries(file: DataFile) -> _Entries:
    """Returns the cells of the word column, or of the only row, without list markers."""
    filled_rows = (
        (number, row)
        for number, row in file.read_rows(file.sample_rows()[0], skip_spaces=True)
        if count_filled_cells(row) and not (file.format == ".xlsx" and _COMMENT.match(str(row[0])))
    )
    rows = list(islice(filled_rows, _MAX_HEADER_ROWS + _MAX_WORD_COUNT + 1))
    header_index = _find_header([row for _, row in rows[:_MAX_HEADER_ROWS]])
    if file.format == ".txt" and len(rows) == 1 and count_filled_cells(rows[0][1]) > 1:
        header_index = None  # A list on one line may contain "term".
    if header_index is None:
        entries = [(number, cell) for number, row in rows for cell in row if normalize_cell(cell)]
        _check_headerless_entries(file, entries)
    else:
        entries = list(_read_column(file, rows[header_index:]))
    unmarked = [(number, cell) for number, cell in entries if not _MARKER.match(str(cell))]
    if not unmarked:
        return [(number, _MARKER.sub("", cell)) for number, cell in entries]
    if len(unmarked) < len(entries) and (header_index is None or len(unmarked) < len(entries) / 2):
        number, cell = unmarked[0]
        raise GeometryError(
            f"{file.row_unit} {number}, {cell!r:.60}, has no bullet or number, but others do. "
            "Mark every entry or none, or use a JSON list."
        )
    return entries


def _find_header(rows: list[Row]) -> int | None:
    """Returns the index of the row that names the word column, with only titles above it."""
    for index, row in enumerate(rows):
        is_wide = count_filled_cells(row) > 1
        if any(map(_COLUMN_NAME.fullmatch, map(normalize_cell, row))):
            # In one column, "term" below "law" is an entry. A title is a capitalized phrase.
            titles = (" ".join(map(str, above)).strip() for above in rows[:index])
            if is_wide or all(" " in title and not title.islower() for title in titles):
                return index
        if is_wide:
            break
    return None


def _read_column(file: DataFile, rows: list[tuple[int, Row]]) -> Iterator[tuple[int, Any]]:
    """Yields the cells of the word column. The first of `rows` is the header."""
    (header_number, header), *body = rows
    unit, names = file.row_unit, list(map(normalize_cell, header))
    index, *others = [i for i, name in enumerate(names) if _COLUMN_NAME.fullmatch(name)]
    if others:
        raise GeometryError(
            f"{unit} {header_number} has several word columns: {format_list(header)}. Keep one."
        )
    if not body:
        raise GeometryError(f"{unit} {header_number} is a header with no words below it. Add some.")
    width = max(i + 1 for i, name in enumerate(names) if name)
    if file.format == ".txt" and width == 1 and not names[0].startswith("word"):
        warnings.warn(f"{file.path}: {header[0]!r} is read as the header.", stacklevel=1)
    for number, row in body:
        if width == 1 and normalize_cell(row[0]) in (names[0], "word"):
            raise GeometryError(f"{unit} {number} may be a header. Delete it, or use a JSON list.")
        if count_filled_cells(row[width:]):
            raise GeometryError(f"{unit} {number} has an extra cell. Quote separators in entries.")
        if row != header:
            yield number, row[index] if index < len(row) else ""


def _check_headerless_entries(file: DataFile, entries: _Entries) -> None:
    """Raises an error if an entry may be a title, a comment or a cell of another column."""
    numbers = [number for number, _ in entries]
    is_one_row = len(set(numbers)) <= 1
    for index, (number, cell) in enumerate(entries):
        location = f"{file.row_unit} {number}"
        if is_one_row and len(entries) > 1 and re.search("[,;\t]", str(cell)):
            raise GeometryError(f"{location} mixes separators. Put each entry on its own line.")
        if not is_one_row and index and number == numbers[index - 1]:
            raise GeometryError(
                f"{location} has several cells. In a table, name one column 'word'. In a list, "
                "put each entry on its own line, in quotes if it contains a separator."
            )
        if _NOT_A_WORD.fullmatch(str(cell).strip()):
            raise GeometryError(
                f"{location}, {cell!r:.60}, may be a comment, a heading or JSON. {_HEADER_ADVICE}."
            )
    if is_one_row:
        return
    first, *others = (str(cell).strip() for _, cell in entries)
    # A title is followed by the only gap between rows, or is the only capitalized phrase.
    has_gap = numbers[1] - numbers[0] > 1 and numbers[-1] - numbers[1] == len(others) - 1 > 0
    has_only_capital = first != first.lower() and " ".join(others).islower()
    message = f"{file.row_unit} {numbers[0]}, {first!r:.60}, may be a title. {_HEADER_ADVICE}."
    if has_gap or (has_only_capital and (" " in first or file.format != ".txt")):
        raise GeometryError(message)
    if file.format != ".txt":
        warnings.warn(f"{file.path}: {message}", stacklevel=1)


def _validate_entries(entries: _Entries, unit: str) -> list[str]:
    if not entries:
        raise GeometryError("it has no words. Add some.")
    if len(entries) > _MAX_WORD_COUNT:
        raise GeometryError(f"it has over {_MAX_WORD_COUNT:,} entries, which is the limit.")
    for number, cell in entries:
        if not isinstance(cell, str) or not cell.strip() or INVALID_CHARACTER.search(cell.strip()):
            raise GeometryError(
                f"{unit} {number} has {cell!r:.60}, not a word or phrase. Each entry must be one "
                "line of text; check its type, quotes and encoding."
            )
    # Decomposed accents look the same but tokenize differently.
    return [unicodedata.normalize("NFC", cell).strip() for _, cell in entries]
