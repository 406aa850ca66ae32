"""Reads a table, a JSON file or a data set as records with named fields."""

__lazy_modules__ = ["datasets", "pyarrow"]

from os import PathLike
from pathlib import Path
from typing import Any

from datasets import ClassLabel, Dataset, IterableDataset
from pyarrow import parquet

from geomhooks.core.errors import GeometryError, format_list
from geomhooks.data.contexts import is_conversation
from geomhooks.data.readers import (
    JSON_FORMATS,
    DataFile,
    Numbered,
    count_filled_cells,
    has_index_keys,
    normalize_cell,
)

Records = dict[int, dict[str, Any]]  # By line, row or entry number, then by column name.


def read_records(source: Any, header: bool | None, encoding: str) -> tuple[str, Records]:
    """Returns "line", "row" or "entry", and the records, whose field names are normalized."""
    unit, rows = _read_rows(source, header, encoding)
    return unit, {n: {normalize_cell(key): row[key] for key in row} for n, row in rows}


def _read_rows(source: Any, header: bool | None, encoding: str) -> tuple[str, Numbered]:
    if isinstance(source, str | PathLike):
        file = DataFile(Path(source).expanduser(), encoding, extra_formats=(".parquet",))
        if file.format in JSON_FORMATS:
            return _read_json(file)
        if file.format != ".parquet":
            return file.row_unit, _read_table(file, header)
        source = Dataset(parquet.read_table(file.path))
    if not isinstance(source, Dataset | IterableDataset):
        raise GeometryError(f"got a {type(source).__name__}. Pass a path or a data set's split.")
    # The sign comes from a class's name, since class 0 may be "positive".
    features = (source.features or {}).items()
    classes = {key: dict(enumerate(f.names)) for key, f in features if isinstance(f, ClassLabel)}
    rows = (
        row | {key: names.get(row[key]) for key, names in classes.items()}
        for row in source.with_format(None)
    )
    return "row", enumerate(rows, 1)


def _read_json(file: DataFile) -> tuple[str, Numbered]:
    """Reads JSON Lines, a list of records, or an object of records or of columns."""
    unit, values = "line", dict(file.read_json_values())
    root: Any = next(iter(values.values())) if len(values) == 1 else None
    if has_index_keys(root):
        root = list(root.values())
    elif isinstance(root, dict) and all(
        has_index_keys(item) or (isinstance(item, list) and not is_conversation(item))
        for item in root.values()
    ):
        records: dict[Any, dict[str, Any]] = {}
        for name, cells in root.items():
            for index, cell in cells.items() if isinstance(cells, dict) else enumerate(cells):
                records.setdefault(index, {})[name] = cell
        root = list(records.values())
    if isinstance(root, list):
        unit, values = "entry", dict(enumerate(root, 1))
    for number, value in values.items():
        if not isinstance(value, dict):
            raise GeometryError(f"{unit} {number} is {value!r:.60}. Use a record with named keys.")
    return unit, iter(values.items())


def _read_table(file: DataFile, header: bool | None) -> Numbered:
    separator, sample = file.sample_rows()
    if not sample:
        return
    # A title has fewer cells than the header.
    start = next((n for n, row in sample.items() if count_filled_cells(row) > 1), min(sample))
    names = list(map(normalize_cell, sample[start]))
    if header is False:
        start, names = 0, [str(index + 1) for index in range(len(names))]
    elif len(set(filter(None, names))) < count_filled_cells(names):
        raise GeometryError(f"{file.row_unit} {start} repeats a column name: {format_list(names)}.")
    width = max(index + 1 for index, name in enumerate(names) if name)
    is_padded = bool(start) and str(sample[start][-1]).startswith(" ")  # As in "text, label".
    for number, row in file.read_rows(separator, skip_spaces=is_padded):
        if number <= start or (start and list(map(normalize_cell, row)) == names):
            continue
        if count_filled_cells(row[width:]):
            raise GeometryError(
                f"{file.row_unit} {number} has {len(row)} cells for {width} columns. Quote any "
                f"{separator!r} in a text."
            )
        yield number, {name: cell for name, cell in zip(names, row, strict=False) if name}
