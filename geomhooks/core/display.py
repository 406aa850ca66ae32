"""Text and HTML display of objects and tables, for terminals and notebooks."""

from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

# HTML classes that stop a notebook's MathJax from interpreting a token's dollar signs.
NO_MATHJAX_CLASS = "tex2jax_ignore mathjax_ignore"
_MAX_ROWS = 60
_TAIL_ROWS = 10


class Describable:
    """A mixin that displays the result of `describe` as a table in notebooks."""

    def describe(self) -> dict[str, object]:
        """Summarizes the object, as a notebook displays it.

        Returns:
            The main properties, by name.

        Example:
            >>> from geomhooks import RepresentationGeometry
            >>> geometry = RepresentationGeometry.fit([[0.0, 2, 0, 2], [0, 0, 1, 1]])
            >>> geometry.describe()["rank"]
            2
        """
        raise NotImplementedError

    def _repr_html_(self) -> str:
        rows = [
            _format_cells("th", [name]) + _format_cells("td", [format_value(value)])
            for name, value in self.describe().items()
        ]
        return _format_table(rows, f"<caption>{type(self).__name__}</caption>")


class Table[Row: tuple](list[Row]):
    """A list of named tuples that displays as a table. `pandas.DataFrame` accepts it.

    Args:
        rows: Named tuples of one type.
        quoted: The columns that contain tokens. Quotes reveal spaces and control characters.
    """

    def __init__(self, rows: Iterable[Row] = (), quoted: tuple[str, ...] = ()) -> None:
        super().__init__(rows)
        self._quoted = quoted

    def _format_lines(self) -> list[list[str]]:
        """The header and the rows as text. The middle of a long table is omitted."""
        rows: list[Any] = self
        header = list(rows[0]._fields) if rows else []
        lines = [list(map(self._format_value, header, row)) for row in rows]
        if len(lines) > _MAX_ROWS:
            ellipsis = [f"({len(lines) - _MAX_ROWS} more)", *[""] * (len(header) - 1)]
            lines[_MAX_ROWS - _TAIL_ROWS : -_TAIL_ROWS] = [ellipsis]
        return [header, *lines]

    def _format_value(self, column: str, value: object) -> str:
        if column in self._quoted:
            return repr(value)
        return f"{value:.2f}" if isinstance(value, float) else str(value)

    def __repr__(self) -> str:
        lines = self._format_lines()
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)

    def _repr_html_(self) -> str:
        header, *lines = self._format_lines()
        return _format_table(
            [_format_cells("th", header), *(_format_cells("td", x) for x in lines)]
        )


def format_value(value: object) -> str:
    """Formats a float with four significant digits, and anything else with `str`."""
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def escape_control_characters(text: str) -> str:
    r"""Replaces control characters with escapes, so that none reaches a terminal or a label.

    >>> print(escape_control_characters("né\n\x1b[31m"))
    né\n\x1b[31m
    """
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _format_cells(tag: str, cells: list[str]) -> str:
    return "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells)


def _format_table(rows: list[str], caption: str = "") -> str:
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    return f'<table class="{NO_MATHJAX_CLASS}">{caption}{body}</table>'


def format_layers(layers: Sequence[int]) -> str:
    """Writes consecutive layers as a range.

    >>> format_layers([3, 4, 5]), format_layers([3, 5])
    ('3-5', '3,5')
    """
    is_range = len(layers) > 1 and layers[-1] - layers[0] == len(layers) - 1
    return f"{layers[0]}-{layers[-1]}" if is_range else ",".join(map(str, layers))
