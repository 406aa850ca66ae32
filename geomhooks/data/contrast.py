"""Reads the lo and hi contexts of a difference of means from one file or data set."""

import re
import warnings
from collections import Counter
from os import PathLike
from typing import Any

from geomhooks.core.errors import GeometryError, format_list
from geomhooks.data.contexts import Context, flatten_values, match_columns
from geomhooks.data.readers import (
    normalize_cell,
    wrap_read_errors,
)
from geomhooks.data.records import Records, read_records

# The (lo, hi) names whose sign is known.
_SIDES = [("lo", "hi"), ("low", "high"), ("negative", "positive"), ("neg", "pos")]
_SIDES += [("rejected", "chosen")]
_LABELS = [*_SIDES, ("0", "1"), ("-1", "1"), ("false", "true"), ("no", "yes")]
_LABEL_COLUMNS = ("label", "labels", "class", "sentiment", "polarity", "side", "target")

_Sides = list[tuple[str, ...]]


def read_contrast(
    source: Any,
    *,
    column: str | None = None,
    label: str | None = None,
    lo: str | int | None = None,
    hi: str | int | None = None,
    header: bool | None = None,
    encoding: str = "utf-8",
) -> tuple[list[Context], list[Context]]:
    """Reads two sets of contexts from a labeled table, or from a table with a column for each.

    Args:
        source: A text, CSV, TSV, Excel, JSON or Parquet table, or one split of a data set.
        column: The column of texts in a labeled table, if it has no default name.
        label: The column of labels, if it has no default name.
        lo: The label or the column of the lo contexts, if it has no default name.
        hi: The same for the hi contexts.
        header: False if a text or Excel table has none. Its columns are then named from `"1"`.
        encoding: The encoding of a text file that has no byte-order mark.

    Returns:
        The lo contexts and the hi contexts, in order and exactly as stored.

    Example:
        >>> from datasets import Dataset
        >>> read_contrast(Dataset.from_dict({"text": ["Superb", "Awful"], "label": [1, 0]}))
        (['Awful'], ['Superb'])
    """
    source_name = source if isinstance(source, str | PathLike) else "the data set"
    with wrap_read_errors("a contrast", source_name, "--text-encoding"):
        requested: _Sides = [] if lo is hi is None else [tuple(map(_normalize_label, (lo, hi)))]
        if requested and len(set(requested[0]) - {""}) != 2:
            raise GeometryError(f"lo={lo!r} and hi={hi!r} must be two different names.")
        unit, records = read_records(source, header, encoding)
        if not (names := list(dict.fromkeys(key for row in records.values() for key in row))):
            raise GeometryError("it has no rows of texts. Add some.")

        labels = match_columns(names, label) if label else [n for n in names if n in _LABEL_COLUMNS]
        others = [name for name in names if name not in labels]
        texts = others if len(others) == 1 and not column else match_columns(others, column)
        is_labeled = len(labels) == len(texts) == 1
        sides = [s for s in requested or _SIDES if set(s) <= set(names) and not (column or label)]
        if len(sides) == 1 and (requested or not is_labeled):
            cells = [{n: row.get(name) for n, row in records.items()} for name in sides[0]]
        elif is_labeled and not sides:
            cells = _split_by_label(records, unit, texts[0], labels[0], requested)
        else:
            raise GeometryError(
                f"the roles of the columns {format_list(names)} are unclear. Name the texts and "
                "labels with column= and label=, or a column for each side with lo= and hi=. "
                "If there is no header, pass header=False and column numbers."
            )
        filled = (((n, cell) for n, cell in side.items() if normalize_cell(cell)) for side in cells)
        lo_contexts, hi_contexts = (list(flatten_values(unit, side)) for side in filled)
        if not (lo_contexts and hi_contexts):
            raise GeometryError(f"it has no {'hi' if lo_contexts else 'lo'} texts. Add some.")
        return lo_contexts, hi_contexts


def _normalize_label(label: Any) -> str:
    """As `normalize_cell`, but 1.0, 1e+00 and +1 give "1"."""
    return re.sub(r"^\+?(-?\d+)([.,]0+)?(e\+00)?$", r"\1", normalize_cell(label))


def _split_by_label(
    records: Records, unit: str, column: str, label: str, requested: _Sides
) -> list[dict[int, Any]]:
    """Returns the texts of the lo label and of the hi label, by their row numbers."""
    labels = {}
    for number, record in records.items():
        missing = [name for name in (column, label) if not normalize_cell(record.get(name))]
        if len(missing) == 1:
            raise GeometryError(f"{unit} {number} has no {missing[0]!r}. Fill it in or delete it.")
        if not missing:
            labels[number] = _normalize_label(record[label])
    counts = Counter(labels.values())
    side = next(iter(requested or [side for side in _LABELS if set(side) == set(counts)]), ())
    if not side or not set(side) <= set(counts):
        raise GeometryError(
            f"column {label!r} has the labels {format_list(counts)}. Name two with lo= and hi=."
        )
    if unused := [f"{count:,} of {name!r}" for name, count in counts.items() if name not in side]:
        listing = format_list(unused, show=str)
        warnings.warn(f"Rows with labels other than {side} are skipped: {listing}.", stacklevel=3)
    return [{n: records[n][column] for n in labels if labels[n] == name} for name in side]
