"""Helpers that all file formats share: atomic writes, checksums, versions and CSV escaping."""

import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash

from geomhooks.core.errors import GeometryError

PathLike = str | os.PathLike[str]
# Leading apostrophes match too, so that escaping is reversible. Excel accepts full-width signs.
_FORMULA_PATTERN = re.compile(r"'*\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")


def escape_formula(cell: Any) -> Any:
    """Prefixes an apostrophe to text that a spreadsheet would evaluate, such as =1+1."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA_PATTERN.match(cell) else cell


def unescape_formula(cell: Any) -> Any:
    """The inverse of `escape_formula`."""
    is_escaped = isinstance(cell, str) and _FORMULA_PATTERN.match(cell)
    return cell.removeprefix("'") if is_escaped else cell


@contextmanager
def write_atomically(path: PathLike) -> Iterator[Path]:
    """Yields a temporary path, which replaces `path` once it is complete and flushed to disk."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    try:
        temporary_path.touch()
        mode = temporary_path.stat().st_mode
        yield temporary_path
        temporary_path.chmod(mode)  # safetensors makes its files private, ignoring the umask.
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def require_version(version: object, max_version: int, path: PathLike) -> None:
    """Rejects a file whose format version is invalid or newer than this release supports."""
    if not isinstance(version, int) or version > max_version:
        raise GeometryError(
            f"Can't load {path}: it has format version {version!r}, and this release reads up to "
            f"{max_version}. Upgrade geomhooks."
        )


def compute_checksum(data: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def append_checksum(path: Path) -> None:
    """Appends a comment with its checksum to an HTML or image file. Viewers ignore it."""
    comment = _format_checksum_comment(path.read_bytes(), path.suffix)
    with path.open("ab") as file:
        file.write(comment)


def has_valid_checksum(path: Path) -> bool:
    """Whether the file is unchanged since `append_checksum`."""
    if path.is_symlink() or not path.is_file():
        return False
    data, length = path.read_bytes(), len(_format_checksum_comment(b"", path.suffix))
    return data[-length:] == _format_checksum_comment(data[:-length], path.suffix)


def _format_checksum_comment(data: bytes, suffix: str) -> bytes:
    text = f"Written by geomhooks, checksum {compute_checksum(data)}"
    comment = f"% {text}" if suffix.lower() == ".pdf" else f"<!-- {text} -->"
    return f"\n{comment}\n".encode()
