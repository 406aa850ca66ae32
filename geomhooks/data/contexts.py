"""Reads and validates contexts.

A context is a text, or a conversation: a list of messages in the form that chat templates take.
"""

__lazy_modules__ = ["datasets", "pyarrow"]

import re
import reprlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from os import PathLike
from pathlib import Path
from typing import Any

from datasets import Dataset, IterableDataset, load_dataset
from pyarrow import parquet

from geomhooks.core.errors import GeometryError, format_list
from geomhooks.data.readers import (
    JSON_FORMATS,
    SAMPLE_SIZE,
    DataFile,
    Numbered,
    Row,
    count_filled_cells,
    has_index_keys,
    normalize_cell,
    wrap_read_errors,
)

_MAX_TEXT_LENGTH = 1_000_000
_BATCH_SIZE = 256
_ROLES = ("system", "developer", "user", "assistant", "tool")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant"}
_MESSAGE_KEYS = ({"role", "content"}, {"role", "tool_calls"}, {"from", "value"})
# Patterns for the name of the default column, in order of precedence.
_DEFAULT_COLUMNS = ("(text|context|prompt|sentence)s?", "messages|conversations?")
_NO_SEPARATOR = "\x1f"  # Absent from prose, so it keeps the lines of a one-column table intact.
# The start of JSON, a Markdown fence, a NUL, a tab between cells, or a header such as id,text.
_NOT_PROSE = re.compile(r'[\[{][\[{\s]*("|$)|```|.*\0|\S.*\t\S|\w*([,;|\t][a-z]\w*)+$', re.I)
_HEADER_ADVICE = "Specify whether it has a header with header= (--text-header or --no-text-header)"

Conversation = list[dict[str, Any]]
Context = str | Conversation
_Values = tuple[str, Numbered]  # "line", "row" or "entry", and the numbered values.


def read_contexts(
    source: Any, *, column: str | None = None, header: bool | None = None, encoding: str = "utf-8"
) -> Iterable[Context]:
    """Streams contexts from a file or a data set. docs/files.md describes the formats.

    Args:
        source: A text, CSV, TSV, Excel, JSON or Parquet file, or one split of a data set.
        column: The column of texts, if there are several and none has a default name. In a text,
            CSV or Excel table it may also be a number from 1, such as `"3"`.
        header: Whether a table's first row names its columns. False reads every row as a context.
        encoding: The encoding of a text file that has no byte-order mark.

    Returns:
        The texts, exactly as stored, or conversations. Each iteration rereads the source.

    Example:
        >>> from datasets import Dataset
        >>> list(read_contexts(Dataset.from_dict({"id": [1], "text": ["Long live the"]})))
        ['Long live the']
    """
    if not isinstance(source, str | PathLike):
        return _ContextReader("the data set", lambda: _read_dataset(source, column))
    path = Path(source).expanduser().absolute()  # The working directory may change later.
    return _ContextReader(str(source), lambda: _read_file(path, column, header, encoding))


def read_hub_contexts(
    name: str, config: str | None, split: str, column: str | None
) -> Iterable[Context]:
    """Streams contexts from one split of a Hugging Face data set, without running remote code."""
    options = {"split": split, "streaming": True, "trust_remote_code": False}
    source = f"data set {name!r} (--config {config or 'not given'}, --split {split})"
    return _ContextReader(
        source, lambda: _read_dataset(load_dataset(name, config, **options), column)
    )


class _ContextReader:
    """A re-iterable stream of validated contexts. The first ones are validated on construction."""

    def __init__(self, source: str, read_values: Callable[[], _Values]) -> None:
        self._source, self._read_values = source, read_values
        if not list(islice((context for context in self if not is_blank(context)), SAMPLE_SIZE)):
            raise GeometryError(f"Can't read contexts from {source}: it has none. Add some.")

    def __iter__(self) -> Iterator[Context]:
        with wrap_read_errors("contexts", self._source, "--text-encoding"):
            yield from flatten_values(*self._read_values())


@dataclass(frozen=True)
class LimitedContexts:
    """A re-iterable view of `contexts`, up to `limit` non-blank ones, or all of them for None.

    `drop_replies` removes a conversation's last message if that is the assistant's.
    """

    contexts: Iterable[Context]
    limit: int | None
    drop_replies: bool = False

    def __iter__(self) -> Iterator[Context]:
        count = 0
        for context in self.contexts:
            if self.drop_replies and ends_in_reply(context):
                context = context[:-1] or ""
            yield context
            count += not is_blank(context)
            if count == self.limit:
                return


# Validation


def is_conversation(value: Any) -> bool:
    first = value[0] if isinstance(value, list | tuple) and value else None
    return isinstance(first, Mapping) and any(first.keys() >= keys for keys in _MESSAGE_KEYS)


def is_blank(context: Context) -> bool:
    return isinstance(context, str) and not context.strip()


def ends_in_reply(context: Context) -> bool:
    return not isinstance(context, str) and context[-1]["role"] == "assistant"


def validate_unicode(text: str, location: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise GeometryError(
            f"{location} contains {text[error.start]!a}, an unpaired surrogate. Delete it."
        ) from error
    return text


def _validate_text(value: Any, location: str) -> str:
    if not isinstance(value, str):
        raise GeometryError(f"{location} is {reprlib.repr(value)}, not text. Choose a text column.")
    if len(value) > _MAX_TEXT_LENGTH:
        raise GeometryError(
            f"{location} has {len(value):,} characters and the limit for one context is "
            f"{_MAX_TEXT_LENGTH:,}. Split it."
        )
    return validate_unicode(value, location)


def normalize_message(message: Any, location: str) -> dict[str, Any]:
    """Returns the message with a standard "role" and a string as its "content"."""
    fields = dict(message) if isinstance(message, Mapping) else {}
    role = str(fields.get("role", fields.pop("from", None))).casefold()
    role = _SHAREGPT_ROLES.get(role, role)
    content = fields.get("content", fields.pop("value", None))
    if isinstance(content, list) and all(isinstance(p, Mapping) and p.get("text") for p in content):
        content = "".join(part["text"] for part in content)
    if hasattr(fields.get("tool_calls"), "tolist"):  # pandas reads a Parquet list as an array.
        fields["tool_calls"] = fields["tool_calls"].tolist()
    if content is None and role == "assistant" and fields.get("tool_calls"):
        content = ""  # Many templates concatenate the content, which fails on None.
    if role not in _ROLES or not isinstance(content, str):
        raise GeometryError(
            f"{location} has the message {reprlib.repr(message)}. Give each message text as its "
            f"'content', and one of {_ROLES} as its 'role'."
        )
    # Templates may use other fields, such as tool calls. Arrow fills absent fields with None.
    fields = {key: value for key, value in fields.items() if value is not None}
    return fields | {"role": role, "content": _validate_text(content, location)}


def flatten_values(unit: str, values: Numbered) -> Iterator[Context]:
    """Yields validated contexts. A list of contexts is expanded, and a null is skipped."""
    for number, value in values:
        if isinstance(value, str) and value.isascii() and len(value) <= _MAX_TEXT_LENGTH:
            yield value  # Fast path: full validation would take longer than reading.
        elif is_conversation(value):
            yield [normalize_message(message, f"{unit} {number}") for message in value]
        elif isinstance(value, list) or has_index_keys(value):
            items = value.values() if isinstance(value, dict) else value
            yield from flatten_values(f"{unit} {number}, entry", enumerate(items, 1))
        elif value is not None:
            yield _validate_text(value, f"{unit} {number}")


# Formats


def _read_file(path: Path, column: str | None, header: bool | None, encoding: str) -> _Values:
    file = DataFile(path, encoding, extra_formats=(".parquet", ".conllu"))
    if file.format in JSON_FORMATS:
        return _read_json(file, column)
    if file.format == ".parquet":
        return "row", enumerate(_read_parquet(path, column), 1)
    if file.format == ".conllu":
        return "line", _read_conllu(file)
    if file.format != ".txt" or column is not None or header:
        return file.row_unit, _read_table(file, column, header)
    first_line = next(filter(str.strip, file.read_lines()), "").rstrip()
    if header is None and _NOT_PROSE.match(first_line):
        raise GeometryError(
            f"it starts with {first_line!r:.60}, which is probably not plain text. If each line "
            "is a context, pass header=False (--no-text-header). For a table, pass column= "
            "(--column). For JSON, save it as .jsonl. For UTF-16, pass encoding= (--text-encoding)."
        )
    return "line", enumerate((line.rstrip("\r\n") or None for line in file.read_lines()), 1)


def _read_dataset(dataset: Any, column: str | None) -> _Values:
    if not isinstance(dataset, Dataset | IterableDataset):
        raise GeometryError(
            f"got a {type(dataset).__name__}. Pass a path or one split of a data set."
        )
    name = _select_column(dataset.column_names or next(iter(dataset), {}), column, "it")
    # Other columns are dropped first, because images are slow to decode.
    batches = dataset.select_columns([name]).with_format(None).iter(_BATCH_SIZE)
    return "row", enumerate((value for batch in batches for value in batch[name]), 1)


def _read_parquet(path: Path, column: str | None) -> Iterator[Any]:
    # Without a buffer, pyarrow reads a whole row group at once.
    with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        name = _select_column(file.schema_arrow.names, column, "it")
        for batch in file.iter_batches(_BATCH_SIZE, columns=[name]):
            yield from batch[0].to_pylist()


def _read_conllu(file: DataFile) -> Numbered:
    """Yields each sentence's text, which is in a comment above its word number 1."""
    text = None
    for number, line in enumerate(file.read_lines(), 1):
        if match := re.match(r"#\s*text\s*=\s?([^\r\n]*)", line):
            text = match[1]
        elif line.startswith("1\t"):
            if text is None:
                raise GeometryError(f"the sentence at line {number} has no '# text = '. Add it.")
            yield number, text
            text = None


def _read_json(file: DataFile, column: str | None) -> _Values:
    """Returns each line's value, or the entries of the file's only value."""
    values = file.read_json_values()
    first_two = list(islice(values, 2))
    root: Any = first_two[0][1] if len(first_two) == 1 else None
    if has_index_keys(root) and column not in root and not any(map(has_index_keys, root.values())):
        root = list(root.values())  # pandas' rows, keyed by their index
    if isinstance(root, list) and not is_conversation(root):
        return "entry", _select_field("entry", enumerate(root, 1), column)
    return "line", _select_field("line", chain(first_two, values), column)


def _select_field(unit: str, values: Numbered, column: str | None) -> Numbered:
    for number, value in values:
        if isinstance(value, dict):
            if column not in value:  # The first record determines the column for the others.
                column = _select_column(value, column, f"{unit} {number}")
            value = value[column]
        elif isinstance(value, list) and not is_conversation(value):
            raise GeometryError(f"{unit} {number} is a row with no column names. Use a record.")
        yield number, value


def _read_table(file: DataFile, column: str | None, header: bool | None) -> Numbered:
    """Yields one column of a delimited text file or a workbook."""
    separator, sample = file.sample_rows()
    if not sample:
        return
    wide_rows = [number for number, row in sample.items() if count_filled_cells(row) > 1]
    index = _parse_column_number(column, sample[min(wide_rows or sample)], header)
    column = column if index is None else None
    known_header = None if header is False else _find_header(sample, wide_rows, column)

    # In a one-column table, separators are part of the text.
    is_delimited = sum(len(row) > 1 for row in sample.values()) > len(sample) / 2
    start = known_header or min(wide_rows if is_delimited and wide_rows else sample)
    if index is not None and is_delimited and not (known_header or header):
        # Without a header, the first rows may have the text as their only non-empty cell.
        with_text = (n for n, row in sample.items() if count_filled_cells(row[index : index + 1]))
        start = min([start, *(number for number in with_text if len(sample[number]) > 1)])
    is_delimited = len(sample[start]) > 1 and (is_delimited or bool(known_header))
    is_padded = is_delimited and str(sample[start][-1]).startswith(" ")  # As in "id, text".
    rows = file.read_rows(separator if is_delimited else _NO_SEPARATOR, skip_spaces=is_padded)
    first_row = next(row for number, row in rows if number == start)

    if index is None:
        index = first_row.index(_select_column(first_row, column, f"{file.row_unit} {start}"))
    elif not 0 <= index < len(first_row):
        raise GeometryError(
            f"it has no column {index + 1}. Columns are numbered from 1 to {len(first_row)}."
        )
    if known_header:
        header = True
    elif header is None:
        header = bool(re.fullmatch(r"[\w.-]+", normalize_cell(first_row[index]), re.ASCII))
        message = f"{first_row[index]!r:.60} is read as {'the header' if header else 'a context'}"
        warnings.warn(f"{file.path}: {message}. {_HEADER_ADVICE}.", stacklevel=1)
    width = len(first_row)
    if header:  # Trailing columns without a name must be empty.
        width = max(i + 1 for i, name in enumerate(first_row) if normalize_cell(name) or i == index)

    for number, row in rows if header else chain([(start, first_row)], rows):
        if len(row) != width and count_filled_cells(row[width:] or row):
            raise GeometryError(
                f"{file.row_unit} {number} has {len(row)} cells for {width} columns. Quote any "
                f"{separator!r} in a text, and give each column a cell."
            )
        # Empty rows are skipped, but a blank text is a context, as it is in a list.
        has_context = len(row) >= width and (any(row) or len(first_row) == 1)
        if has_context and not (known_header and row == first_row):
            yield number, row[index]


# Finding the header and the column


def match_columns(names: list[Any], column: str | None) -> list[Any]:
    """Returns the names that equal `column`, or a default name if it is None, in any case."""
    if column and column in names:
        return [column]
    for pattern in _DEFAULT_COLUMNS if column is None else [re.escape(normalize_cell(column))]:
        if matches := [name for name in names if re.fullmatch(pattern, normalize_cell(name))]:
            return matches
    return []


def _select_column(columns: Iterable[Any], column: str | None, location: str) -> Any:
    """Returns the name of `column`. For None, that of the only column or of the default one."""
    names = list(filter(normalize_cell, columns))
    if column is None and len(names) == 1 and normalize_cell(names[0]) != "id":
        return names[0]
    if len(matches := match_columns(names, column)) != 1:
        raise GeometryError(
            f"{location} has the columns {format_list(names)}. Select the text column with "
            "column= (--column). A file with one context on each line must end in .txt."
        )
    return matches[0]


def _parse_column_number(column: str | None, first_row: Row, header: bool | None) -> int | None:
    """Returns the zero-based index if `column` is a column number, or None if it is a name."""
    name, names = normalize_cell(column), list(filter(None, map(normalize_cell, first_row)))
    if not name.isdecimal():
        if name and header is False:
            raise GeometryError(
                f"a table with no header has no column named {column!r}. Pass its number, "
                "as in column='2' (--column)."
            )
        return None
    if header is False or name not in names:
        return int(name) - 1
    has_pandas_names = names == [str(index) for index in range(len(names))]
    if header is None and not has_pandas_names and 1 <= int(name) <= len(first_row):
        raise GeometryError(
            f"{column!r} is both a column number and a cell of the first row. {_HEADER_ADVICE}."
        )
    return None


def _find_header(sample: dict[int, Row], wide_rows: list[int], column: str | None) -> int | None:
    """Returns the number of the row that names the column, or that is above pandas' index.

    `wide_rows` are the numbers of the rows with several non-empty cells, which titles never have.
    """
    # Further down a one-column table, "Context" is a context.
    top_rows = wide_rows[:1] + [number for number in list(sample)[:4] if number not in wide_rows]
    for number in sample if column else top_rows:
        if matches := match_columns(sample[number], column):
            is_at_top = not wide_rows or number <= wide_rows[0]
            if is_at_top or not _is_data_row(sample[number], matches[0], sample.values()):
                return number
    first = min(sample)
    if wide_rows and not sample[first][0] and normalize_cell(sample[wide_rows[0]][0]).isdigit():
        return first
    return None


def _is_data_row(row: Row, name: str, rows: Iterable[Row]) -> bool:
    """Whether `row` has a number, or its cell `name` is a label that other `rows` also have."""
    index = row.index(name)
    has_number = any(re.fullmatch(r"[-+]?\d[\d.]*", normalize_cell(cell)) for cell in row)
    return has_number or any(other != row and other[index : index + 1] == [name] for other in rows)
