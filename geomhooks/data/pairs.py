"""Reads pair files.

Every format is converted to tables. `_parse_table` then finds each table's header and its
concept, lo and hi columns, and `read_concepts` validates and normalizes the words.
"""

__lazy_modules__ = ["pandas"]

import re
import unicodedata
from collections.abc import Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from geomhooks.core.errors import GeometryError, format_list
from geomhooks.core.files import unescape_formula
from geomhooks.core.pairs import HEADER_ADVICE, AnnotatedPair
from geomhooks.data.readers import (
    INVALID_CHARACTER,
    JSON_FORMATS,
    SAMPLE_SIZE,
    DataFile,
    Row,
    count_filled_cells,
    has_index_keys,
    normalize_cell,
    wrap_read_errors,
)

# Names of the lo and hi columns. All but the first three are also plausible pairs of words.
_UNAMBIGUOUS_SIDES = ["lo hi", "source target", "src tgt"]
_SIDES = [*_UNAMBIGUOUS_SIDES, "low high", "negative positive", "neg pos", "from to", "0 1", "1 2"]
_SIDES += ["a b", "x y", "left right", "first second", "before after", "input output"]
_SIDE_NAMES = set(" ".join(_SIDES).split())
_UNAMBIGUOUS_NAMES = {"concept", *" ".join(_UNAMBIGUOUS_SIDES).split()}
_CONCEPT_NAMES = ("concept", "concepts", "conceptname", "category", "relation", "group", "name")
_IGNORED_NAME = re.compile("|id|index|unnamed.*|(note|comment|remark)s?")
_NAME_AFFIX = re.compile("word|token|term|column")
_AFFIX_OR_PUNCTUATION = re.compile(rf"{_NAME_AFFIX.pattern}|[\W_]")

_SKIPPED_FILE = re.compile(
    r"([.#]|~\$|__).*|.*~|(readme|licen[cs]e)(\..*)?|thumbs.db|desktop.ini|metadata.json", re.I
)
_COMMENT = re.compile(r"# +\S")
_BATS_ALTERNATIVES = re.compile(r"^([^\W\d][\w'-]*)/\S+\s*$")  # As in burned/burnt.
_UNIMORPH_TAGS = re.compile(r"(v|n|adj)(\.[a-z]+)?(;\S+)?")
_MAX_RECORD_FIELDS = 6  # A larger JSON object maps lo to hi, even with keys "source" and "target".
_COLUMNS_ADVICE = (
    "Choose the lo,hi or concept,lo,hi columns by name or by number, as in columns='1,2,3' "
    "(--columns). If the first row is a header, add header=True (--header)."
)

_Rows = list[tuple[int, Row]]  # Each row's number and cells, with None for an empty cell.


class _Table(NamedTuple):
    rows: _Rows
    keys: list[str]  # The column names, if the format defines them and so has no header row.
    default_concept: str
    row_unit: str  # "line", "row" or "entry"


class _Entry(NamedTuple):
    origin: str  # The file and the row number.
    cells: Row  # The concept, lo and hi.
    layout_error: str | None
    may_be_header: bool
    is_found: bool


def read_concepts(
    path: str | PathLike[str],
    *,
    exact: bool = False,
    columns: str | Sequence[str | int] = (),
    header: bool | None = None,
    encoding: str = "utf-8",
) -> dict[str, list[AnnotatedPair]]:
    """Reads pairs from a file or a directory. docs/files.md describes the formats.

    Args:
        path: A CSV, TSV, Excel, text or JSON file, or a directory with one for each concept.
        exact: Whether words stay as spelled. Otherwise each gets a leading space.
        columns: The lo,hi or concept,lo,hi columns, by name or by number from 1, as in `"3,1,2"`.
        header: Whether the first row names the columns. None infers it from the row's cells.
        encoding: The encoding of a text file that has no byte-order mark.

    Returns:
        Each concept's `(lo, hi)` pairs, by its name. Each pair records its file and line.

    Example:
        >>> from tempfile import TemporaryDirectory
        >>> with TemporaryDirectory() as directory:
        ...     _ = Path(directory, "gender.csv").write_text("king,queen")
        ...     read_concepts(directory)
        {'gender': [(' king', ' queen')]}
    """
    path = Path(path).expanduser()
    selection = columns.split(",") if isinstance(columns, str) else list(map(str, columns))
    concepts: dict[str, list[AnnotatedPair]] = {}
    first_occurrences: dict[str, tuple[str, Path]] = {}
    errors = []
    for file in _list_files(path) or [path]:
        for entry in _read_entries(file, encoding, selection, header, exact):
            if error := entry.layout_error or _find_cell_error(entry.cells, exact):
                errors.append(f"{entry.origin}: {error}")
                continue
            # Decomposed accents, as from macOS or a PDF, look the same but tokenize differently.
            name, lo, hi = [unicodedata.normalize("NFC", cell).strip() for cell in entry.cells]
            key = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
            name, first_file = first_occurrences.setdefault(key, (name, file))
            if first_file is not file:
                errors.append(f"{entry.origin}: its concept is also in {first_file}")
            words = entry.cells[1:] if exact else [" " + w.removeprefix("▁") for w in (lo, hi)]
            pair = AnnotatedPair(words, entry.origin, entry.may_be_header, entry.is_found)
            concepts.setdefault(name, []).append(pair)
    if errors:
        listing = format_list(errors, "\n  ", str)
        raise GeometryError(f"Can't read pairs from {path}. Correct or delete these:\n  {listing}")
    return concepts


def _list_files(directory: Path) -> list[Path]:
    return [
        path
        for path in sorted(directory.rglob("*"))
        if not (
            path.is_dir() or any(map(_SKIPPED_FILE.fullmatch, path.relative_to(directory).parts))
        )
    ]


def _read_entries(
    path: Path, encoding: str, columns: list[str], header: bool | None, exact: bool
) -> Iterator[_Entry]:
    with wrap_read_errors("pairs", path, "--encoding"):
        file = DataFile(path, encoding)
        file.check_size("Split it into a directory of smaller files.")
        concept = re.sub(r"^\[(.*)\]$", r"\1", file.stem)
        if file.format in JSON_FORMATS:
            tables = _read_json_tables(file, concept, bool(columns))
        else:
            tables = [_read_table(file, concept, exact)]
        for table in tables:
            for entry in _parse_table(table, path, columns, header):
                if file.format == ".txt" and not exact:
                    entry.cells[2] = _BATS_ALTERNATIVES.sub(r"\1", entry.cells[2] or "")
                yield entry


def _find_cell_error(cells: Row, exact: bool) -> str | None:
    for role, cell in zip(("concept", "lo", "hi"), cells, strict=True):
        if cell is not None and not isinstance(cell, str):
            return f"{role} is {cell!r:.60}, not text; quote it, or format its cell as text"
        if not cell or not (cell.strip() or (exact and role != "concept")):
            return f"{role} is missing; fill in every cell, including merged cells"
        if INVALID_CHARACTER.search(cell.strip()):
            return f"{role} {cell!r:.60} is not one line of text; check quotes and encoding"
    return None


# Converting formats to tables


def _read_table(file: DataFile, concept: str, exact: bool) -> _Table:
    """Reads a delimited text file, a workbook, or word2vec's analogies."""
    separator, sample = file.sample_rows()
    first_cells = (str(row[0]) for row in sample.values() if not _COMMENT.match(str(row[0])))
    has_analogies = re.match(r": +\w", next(first_cells, ""))
    if has_analogies or all(len(row) == 1 for row in sample.values()):
        separator = " "
    rows = [
        (number, [cell if normalize_cell(cell) else None for cell in row])
        for number, row in file.read_rows(separator, skip_spaces=separator == " " or not exact)
        if any(map(normalize_cell, row)) and not _COMMENT.match(separator.join(map(str, row)))
    ]
    if has_analogies:
        return _Table(_split_analogies(rows), ["concept", "lo", "hi"], concept, file.row_unit)
    return _Table(rows, [], concept, file.row_unit)


def _split_analogies(rows: _Rows) -> _Rows:
    """Returns each distinct pair. A line `: name` starts a concept; the others have two pairs."""
    first_numbers: dict[tuple[str, ...], int] = {}
    concept = ""
    for number, row in rows:
        words = list(filter(None, row))
        if words[0] == ":":
            concept = " ".join(words[1:])
        else:
            first_numbers.setdefault((concept, *words[:2]), number)
            first_numbers.setdefault((concept, *words[2:]), number)
    return [(number, list(cells)) for cells, number in first_numbers.items()]


def _read_json_tables(file: DataFile, concept: str, has_columns: bool) -> list[_Table]:
    values = dict(file.read_json_values())
    if len(values) == 1:
        (value,) = values.values()
        is_nested = isinstance(value, list) and all(isinstance(item, list | dict) for item in value)
        if file.format == ".json" or is_nested:
            return _convert_json(value, concept, has_columns)
    return [_convert_json_items(values, concept, "line")]


def _convert_json(value: Any, concept: str, has_columns: bool = False) -> list[_Table]:
    """Converts a list, an object from lo to hi, or an object of rows, columns or concepts."""
    if not value or not isinstance(value, list | dict):
        raise GeometryError(f"{concept!r} is {value!r:.60}, not a concept's pairs. Delete it.")
    if isinstance(value, dict):
        items = list(value.values())
        first = items[0]
        has_sides = bool(_find_side_columns(list(value), _UNAMBIGUOUS_SIDES))
        is_grid = all(isinstance(item, dict) and item.keys() == first.keys() for item in items)
        has_indexed_columns = is_grid and len(items) > 1 and has_index_keys(first)
        contains_pairs = isinstance(first, list) and any(isinstance(item, list) for item in first)
        if not any(isinstance(item, list | dict) for item in items):
            is_record = has_sides and len(value) <= _MAX_RECORD_FIELDS
            value = [value] if is_record else [{"lo": lo, "hi": hi} for lo, hi in value.items()]
        elif is_grid and has_index_keys(value) and not has_index_keys(first):
            value = items
        elif has_columns or has_indexed_columns or (has_sides and not contains_pairs):
            value = pd.DataFrame(value, dtype=object).to_dict("records")
        else:
            return [table for name, item in value.items() for table in _convert_json(item, name)]
    return [_convert_json_items(dict(enumerate(value, 1)), concept, "entry")]


def _convert_json_items(items: dict[int, Any], concept: str, row_unit: str) -> _Table:
    """Converts numbered lists or records. Among records, a list of two is read as lo and hi."""
    keys = list(dict.fromkeys(k for item in items.values() if isinstance(item, dict) for k in item))
    rows = []
    for number, item in items.items():
        if keys and isinstance(item, list) and len(item) == 2:
            item = {"concept": concept, "lo": item[0], "hi": item[1]}
        if not item or not isinstance(item, dict if keys else list):
            raise GeometryError(
                f"{row_unit} {number}, {item!r:.60}, is not a pair or record. {_COLUMNS_ADVICE}"
            )
        rows.append((number, list(map(item.get, keys)) if isinstance(item, dict) else item))
    return _Table(rows, keys, concept, row_unit)


# Inferring a table's header and columns


def _parse_table(
    table: _Table, path: Path, columns: list[str], header: bool | None
) -> Iterator[_Entry]:
    """Yields an entry for each row below the table's titles and header."""
    width = max([len(table.keys), *(len(row) for _, row in table.rows)])
    for _, row in table.rows:
        row += [None] * (width - len(row))
    header_row, rows = table.keys, table.rows
    if rows and not table.keys:
        header_row, rows = _split_header(rows, columns, header)
    if not rows:
        raise GeometryError("it has no pairs. Add rows such as king,queen.")

    names = list(map(normalize_cell, header_row)) + [""] * (width - len(header_row))
    values = [[row[index] for _, row in rows] for index in range(width)]
    dense = [index for index in range(width) if values[index].count(None) <= len(rows) / 2]
    if columns:
        roles = _resolve_columns(columns, names)
    elif header_row:
        roles = _infer_roles_from_names(names, is_ordered=not table.keys)
    else:
        roles = _infer_roles_from_values(values, dense)
    if not roles:
        listing = format_list(header_row or rows[0][1])
        raise GeometryError(f"the roles of {listing} are unclear. {_COLUMNS_ADVICE}")

    others = set(range(width)).difference(roles)
    unexpected = others.difference([index for index, name in enumerate(names) if name] or dense)
    if header_row and (columns or all(normalize_cell(cell).isdigit() for cell in values[0])):
        unexpected.discard(0)  # pandas' index has no name.
    provenance = [index for index in others if _is_provenance_column(names[index], values[index])]
    # The CSV file of `expand` escapes formulas. Its `table()`, with a "source" column, does not.
    is_escaped = provenance and "source" not in names
    may_be_header = is_header_unknown = header is None and not header_row
    for number, row in rows:
        error = None
        if unexpected and any(row[index] is not None for index in unexpected):
            error = f"{row!r:.80} has an extra cell; quote words that contain a separator"
        elif row == header_row and not table.keys:
            error = "a header may appear only once, at the top"
        elif is_header_unknown and _has_column_names(row, columns):
            error = "a header must be at the top; for a pair, pass header=False (--no-header)"
        elif (
            may_be_header
            and len(roles) == 3
            and len(rows) > 1
            and not _repeats_first_cell(values[roles[0]])
        ):
            error = f"its concept is in no other row, so it may be a header. {HEADER_ADVICE}"
        cells = [unescape_formula(row[index]) if is_escaped else row[index] for index in roles]
        if len(cells) == 2:
            cells.insert(0, table.default_concept)
        is_found = any(normalize_cell(row[index]) == "found" for index in provenance)
        yield _Entry(f"{path}, {table.row_unit} {number}", cells, error, may_be_header, is_found)
        may_be_header = False


def _split_header(rows: _Rows, columns: list[str], header: bool | None) -> tuple[Row, _Rows]:
    """Returns the header, or [] for none, and the data rows. Titles above a header are dropped."""
    grid = [row for _, row in rows]
    candidates = [row for row in grid[:SAMPLE_SIZE] if count_filled_cells(row) > 1] or grid
    named = (row for row in candidates if columns and _has_column_names(row, columns))
    first = next(named, candidates[0])
    start = grid.index(first)
    if header is None:
        body = grid[start + 1 :]
        has_index = first[0] is None and {normalize_cell(r[0]).isdigit() for r in body} == {True}
        # relation,base,derived is a header, but plural,group,groups above other plurals is not.
        names_concept = (
            count_filled_cells(first) > 2
            and any(_get_stem(cell) in _CONCEPT_NAMES for cell in first)
            and not any(map(_repeats_first_cell, zip(first, *body, strict=True)))
        )
        header = has_index or names_concept or _has_column_names(first, columns)
    return (first, rows[start + 1 :]) if header else ([], rows)


def _has_column_names(row: Row, columns: list[str]) -> bool:
    """Whether the row is unambiguously a header: lo,hi or word1,word2, but not low,high or 1,2."""
    words = list(filter(None, map(normalize_cell, row)))
    if requested := {name for name in map(normalize_cell, columns) if not name.isdigit()}:
        return requested <= set(words)
    stems = {
        stem
        for word in words
        if (stem := _get_stem(word))
        in (_SIDE_NAMES if _NAME_AFFIX.search(word) else _UNAMBIGUOUS_NAMES)
    }
    return len(stems) > 1 or (len(words) > 2 and words[0] == "concept")


def _resolve_columns(columns: list[str], names: list[str]) -> list[int]:
    """Returns the indices of `columns`, which are names or one-based numbers."""
    indices = {str(index + 1): index for index in range(len(names))}
    indices |= {name: index for index, name in enumerate(names) if name}
    roles = [indices[column] for column in map(normalize_cell, columns) if column in indices]
    if len(set(roles)) != len(columns) or len(columns) not in (2, 3):
        raise GeometryError(f"{columns} are not 2 or 3 of the columns {format_list(indices)}.")
    return roles


def _infer_roles_from_names(names: list[str], is_ordered: bool) -> list[int]:
    """Returns the indices of the (concept,) lo and hi columns, or [] if they are ambiguous."""
    stems = list(map(_get_stem, names))
    concept = [stems.index(name) for name in _CONCEPT_NAMES if name in stems][:1]
    relevant = [index for index, name in enumerate(names) if not _IGNORED_NAME.fullmatch(name)]
    sides = _find_side_columns(names, _SIDES)
    if not sides and is_ordered:
        sides = [index for index in relevant if index not in concept]
    # An unrecognized column might be the concept, and ignoring it would merge concepts.
    may_omit_concept = not concept and len(relevant) > 2
    has_duplicates = any(names.count(names[index]) > 1 for index in concept + sides)
    return [] if len(sides) != 2 or may_omit_concept or has_duplicates else concept + sides


def _infer_roles_from_values(values: list[Row], dense: list[int]) -> list[int]:
    """As `_infer_roles_from_names`, from the `dense` columns of a table with no header."""
    if len(dense) != 3:
        return dense if len(dense) == 2 else []
    first, middle, last = (list(map(normalize_cell, values[index])) for index in dense)
    if sum(1 for cell in last if _UNIMORPH_TAGS.fullmatch(cell)) > 0.9 * len(last):
        return [dense[2], *dense[:2]]
    # A concept recurs in later rows, and most of its words do not.
    starts_with_concept = _repeats_first_cell(values[dense[0]]) and len(set(last)) > len(last) / 2
    return dense if starts_with_concept and any(re.search(r"\w", cell) for cell in middle) else []


def _find_side_columns(names: Sequence[str], sides: Sequence[str]) -> list[int]:
    """Returns the indices of the first of `sides` whose two names are present, or []."""
    stems = list(map(_get_stem, names))
    matches = (pair for pair in map(str.split, sides) if set(pair) <= set(stems))
    return [stems.index(name) for name in next(matches, ())]


def _is_provenance_column(name: str, cells: Row) -> bool:
    """Whether it is the column in which `expand` marks each pair as "given" or "found"."""
    values, labels = set(map(normalize_cell, cells)) - {""}, {"given", "found"}
    return bool(values & labels) and (name in ("note", "source") or values <= labels)


def _get_stem(name: str) -> str:
    """Reduces a column name such as "Word #1" or "token_a" to "1" or "a"."""
    return _AFFIX_OR_PUNCTUATION.sub("", normalize_cell(name))


def _repeats_first_cell(cells: Sequence[Any]) -> bool:
    return cells[0] is not None and normalize_cell(cells[0]) in map(normalize_cell, cells[1:])
