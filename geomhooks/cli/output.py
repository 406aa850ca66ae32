"""Terminal output: results on standard output, messages and progress on standard error.

Users' text is printed literally, with no markup and with control characters escaped.
"""

__lazy_modules__ = ["rich", "rich.console", "rich.table", "rich.text"]

import json
import re
import sys
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from geomhooks.core.display import escape_control_characters, format_value

_COMMAND_BY_CALL = {
    "Experiment.generate": "geomhooks run --generate",
    "Experiment.run": "geomhooks run",
}
_FLAG_BY_ARGUMENT = {"prepend_bos": "--bos"}
_QUOTED = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\""""
_VALUE = rf"{_QUOTED}|\[[^\]]*\]|\{{[^}}]*\}}|\.\.\.|[\w.+-]*\w"
# Quoted text is the user's, and is matched only so that it is skipped.
_ARGUMENT = re.compile(
    rf"(?<!\w)(?:{_QUOTED})|(?<!\S)(?P<name>[a-z]+(?:_[a-z]+)+(?![\w/]|\.\w)|[a-z]+(?==))"
    rf"(?:=(?P<value>{_VALUE})?)?(?: \((?P<flags>--[^)]*)\))?"
)


def translate_message(message: str, command_flags: Collection[str]) -> str:
    """Replaces each Python argument that has an equivalent among `command_flags`.

    >>> translate_message("Pass ridge=0.1, or screen=True (--screen).", ["--ridge", "--screen"])
    'Pass --ridge 0.1, or --screen.'
    """

    def translate_argument(match: re.Match[str]) -> str:
        name, value, flags = match.group("name", "value", "flags")
        if name is None:
            return match[0]
        flags = flags or _FLAG_BY_ARGUMENT.get(name, "--" + name.replace("_", "-"))
        if flags.split()[0] not in command_flags:
            return match[0]
        return flags if " " in flags or value in (None, "True", "False") else f"{flags} {value}"

    for call, command in _COMMAND_BY_CALL.items():
        message = message.replace(call, command)
    return _ARGUMENT.sub(translate_argument, message)


def _escape_lines(text: str) -> str:
    return "\n".join(map(escape_control_characters, text.split("\n")))


def print_message(message: str) -> None:
    print(_escape_lines(message), file=sys.stderr)


def print_text(text: str) -> None:
    """Prints part of a result, wrapped at words on a terminal."""
    Console().print(Text(_escape_lines(text)), soft_wrap=not sys.stdout.isatty())


def print_table(
    headers: Sequence[str], rows: Iterable[Iterable[object]], caption: str, is_prose: bool = False
) -> None:
    """With `is_prose`, the columns are equally wide, and a cell's line breaks are kept."""
    escape = _escape_lines if is_prose else escape_control_characters
    table = Table(
        *(Column(header, overflow="fold", ratio=1) for header in headers),
        expand=is_prose,
        box=box.SIMPLE_HEAD,
        show_header=any(headers),
        pad_edge=False,
        padding=(0, 1, 0, 0),
        show_edge=False,
    )
    for row in rows:
        table.add_row(*(Text(escape(format_value(cell))) for cell in row))
    Console(width=None if sys.stdout.isatty() else 110).print(table)
    print_text(f"\n{caption}")


def print_json(**fields: Any) -> None:
    """Prints an object in which data frames are lists of records, with null for NaN."""

    def to_records(frame: Any) -> Any:
        return frame.astype(object).where(frame.notna(), None).to_dict("records")

    print(json.dumps(fields, default=to_records, indent=1))
