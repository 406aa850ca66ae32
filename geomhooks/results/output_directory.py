"""Reads, writes and locks a results directory, without ever replacing a user's file.

A file may be replaced only if it matches a checksum that geomhooks wrote. The manifest has one for
each table and one for itself. The report, which can be written later, contains its own.
"""

# The command checks its output directory before it imports anything slow.
__lazy_modules__ = ["pandas"]

import itertools
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock, Timeout

from geomhooks.core.errors import GeometryError, format_list
from geomhooks.core.files import (
    compute_checksum,
    escape_formula,
    has_valid_checksum,
    require_version,
    write_atomically,
)
from geomhooks.results.schema import TABLES

FORMAT_VERSION = 5
MANIFEST_FILE, REPORT_FILE = "manifest.json", "report.html"
CHECKPOINT_DIRECTORY = ".chunks"
COMMAND_FILE = ".geomhooks.command"
_LOCK_FILE = ".geomhooks.lock"
_STAGING_DIRECTORY = ".geomhooks.staging"

Manifest = dict[str, Any]


class DirectoryInUseError(GeometryError):
    """Another thread or process holds the directory's lock."""

    def __init__(self, directory: Path) -> None:
        super().__init__(
            f"Can't write to {directory}: another run is using it. Wait for that run to end, or "
            "choose another directory."
        )


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Excludes other threads and processes. The lock is reentrant within a thread.

    The operating system holds it, so it is released even if the process is killed.
    """
    directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(directory.resolve() / _LOCK_FILE, blocking=False, is_singleton=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(lock)
        except Timeout:
            raise DirectoryInUseError(directory) from None
        yield


@contextmanager
def lock_output_directory(directory: Path, overwrite: bool) -> Iterator[None]:
    """Locks `directory`, or raises if saving results there would lose a file."""
    require_writable(directory, overwrite)  # Also before locking, so that a refusal leaves no file.
    with lock_directory(directory):
        require_writable(directory, overwrite)
        yield


def require_writable(directory: Path, overwrite: bool) -> None:
    """Raises unless results can be saved in `directory` without losing a file."""
    existing = next(path for path in (directory, *directory.absolute().parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise GeometryError(
            f"Can't write results to {directory}: {existing} is not a writable directory."
        )
    names = list_result_files(directory)
    _require_replaceable(directory, names)
    if names and not overwrite:
        raise GeometryError(
            f"{directory} already contains results. Choose another directory, or pass "
            "overwrite=True (--overwrite)."
        )


def list_result_files(directory: Path) -> list[str]:
    """The relative paths of the files that saving results in `directory` would replace."""
    names = {MANIFEST_FILE, REPORT_FILE}
    for table in (*TABLES, *_read_unmodified_manifest(directory).get("tables", ())):
        names |= {_get_parquet_name(table), _get_csv_name(table)}
    if not (directory / "tables").is_dir():
        names.add("tables")
    # Only listed entries count, so that a table name such as "../x" can't escape the directory.
    entries = (*directory.glob("*"), *directory.glob("tables/*"))
    return sorted(names & {path.relative_to(directory).as_posix() for path in entries})


def has_checkpoints(directory: Path) -> bool:
    """Whether `directory` has the checkpoints of an interrupted run."""
    return any(path.is_file() for path in (directory / CHECKPOINT_DIRECTORY).rglob("*"))


def prepare_report_path(directory: Path) -> None:
    """Makes the report's path safe to overwrite, or raises if a user's file is there."""
    path = directory / REPORT_FILE
    if os.path.lexists(path) and not has_valid_checksum(path):
        _require_replaceable(directory, [REPORT_FILE])
        # This is a report of release 0.1.0, which has no checksum and may have been edited.
        backups = (directory / f"report-old-{number}.html" for number in itertools.count(1))
        path.rename(next(backup for backup in backups if not os.path.lexists(backup)))


def read_results(directory: Path) -> tuple[int, dict[str, pd.DataFrame], Manifest]:
    """The format version, the tables as they were stored, and the run's part of the manifest."""
    manifest = json.loads((directory / MANIFEST_FILE).read_text("utf-8"))
    version = manifest.pop("format_version")
    require_version(version, FORMAT_VERSION, directory)
    checksums, tables = manifest.pop("tables"), {}
    for key in ("csv_tables", "checksum"):  # Release 0.1.0 wrote neither.
        manifest.pop(key, None)
    for name in (name for name in TABLES if name in checksums):
        path = directory / _get_parquet_name(name)
        if compute_checksum(path.read_bytes()) != checksums[name]:
            raise GeometryError(f"Can't load {directory}: {path.name} is damaged or changed.")
        tables[name] = pd.read_parquet(path)
    return version, tables, manifest


def write_results(
    directory: Path, tables: dict[str, pd.DataFrame], manifest: Manifest, overwrite: bool
) -> None:
    """Stages every file before it removes any, so that a full disk keeps the earlier results."""
    staging = directory / _STAGING_DIRECTORY
    with lock_output_directory(directory, overwrite):
        files = _serialize_results(tables, manifest)
        try:
            for name, data in files.items():
                with write_atomically(staging / name) as temporary_path:
                    temporary_path.write_bytes(data)
            prepare_report_path(directory)
            old_names = list_result_files(directory)
            _require_replaceable(directory, old_names)
            # The manifest is replaced after the old files are removed and before the new ones
            # arrive, so it has the checksums of whatever a crash leaves.
            for name in set(old_names) - {MANIFEST_FILE}:
                (directory / name).unlink()
            (directory / "tables").mkdir(exist_ok=True)
            for name in files:
                (staging / name).replace(directory / name)
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def _get_parquet_name(table: str) -> str:
    return f"tables/{table}.parquet"


def _get_csv_name(table: str) -> str:
    return "summary.csv" if table == "summary" else f"tables/{table}.csv"


def _serialize_results(tables: dict[str, pd.DataFrame], manifest: Manifest) -> dict[str, bytes]:
    """Contents by relative path. Parquet comes last, so that an incomplete save never loads."""
    parquet = {name: table.to_parquet() for name, table in tables.items()}
    csv = {name: _serialize_csv(table) for name, table in tables.items()}
    stored = {
        "format_version": FORMAT_VERSION,
        **manifest,
        "tables": {name: compute_checksum(data) for name, data in parquet.items()},
        "csv_tables": {name: compute_checksum(data) for name, data in csv.items()},
    }
    return {
        MANIFEST_FILE: _serialize_manifest(stored).encode(),
        **{_get_csv_name(name): data for name, data in csv.items()},
        **{_get_parquet_name(name): data for name, data in parquet.items()},
    }


def _serialize_csv(table: pd.DataFrame) -> bytes:
    escaped = table.map(escape_formula).rename(columns=escape_formula)
    return escaped.to_csv(index=False, lineterminator="\r\n").encode()


def _serialize_manifest(manifest: Manifest) -> str:
    """JSON whose last key is a checksum of all the others."""
    manifest = json.loads(json.dumps(manifest))  # As it will be read back, with only string keys.
    manifest.pop("checksum", None)
    checksum = compute_checksum(json.dumps(manifest).encode())
    return json.dumps(manifest | {"checksum": checksum}, indent=1)


def _read_unmodified_manifest(directory: Path) -> Manifest:
    """The manifest if it is as geomhooks wrote it, and otherwise an empty dict."""
    try:
        text = (directory / MANIFEST_FILE).read_text("utf-8")
        manifest = json.loads(text)
    except (OSError, ValueError):  # fmt: skip
        return {}
    if not isinstance(manifest, dict) or not {"format_version", "tables"} <= manifest.keys():
        return {}
    if "csv_tables" in manifest or "checksum" in manifest:
        is_unmodified = text == _serialize_manifest(manifest)
    else:  # Release 0.1.0 wrote no checksum, so only the keys and the formatting can be checked.
        has_keys = {"model", "contexts", "live_check"} <= manifest.keys()
        has_format = text == json.dumps(manifest, indent=1) and list(manifest)[-1] == "tables"
        is_unmodified = has_keys and has_format
    return manifest if is_unmodified and isinstance(manifest["tables"], dict) else {}


def _require_replaceable(directory: Path, names: list[str]) -> None:
    manifest = _read_unmodified_manifest(directory)
    if conflicts := [name for name in names if not _is_replaceable(directory, name, manifest)]:
        # Without a valid manifest every table fails, so only the cause is named.
        paths = [
            directory / name
            for name in ([MANIFEST_FILE] if MANIFEST_FILE in conflicts else conflicts)
        ]
        raise GeometryError(
            f"Can't replace {format_list(paths, show=str)}: not written by geomhooks, or changed "
            "since. Move it, or choose another directory."
        )


def _is_replaceable(directory: Path, name: str, manifest: Manifest) -> bool:
    """Whether the file `name` is as geomhooks wrote it. `manifest` is unmodified, or empty."""
    path = directory / name
    if path.is_symlink() or not path.is_file():
        return False
    if name == REPORT_FILE and has_valid_checksum(path):
        return True
    if not manifest or name == MANIFEST_FILE:
        return bool(manifest)
    data, table = path.read_bytes(), path.stem
    if path.suffix == ".parquet":
        return compute_checksum(data) == manifest["tables"].get(table)
    if "csv_tables" in manifest:
        return path.suffix == ".csv" and compute_checksum(data) == manifest["csv_tables"].get(table)

    # Release 0.1.0 has checksums only for Parquet. Its report shows the run's hash, and its CSV
    # files can be regenerated.
    if name == REPORT_FILE:
        return manifest["contexts"]["hash"].encode() in data and data.rstrip().endswith(b"</html>")
    source = _get_parquet_name(table)
    is_source_valid = _is_replaceable(directory, source, manifest)
    return is_source_valid and data == _serialize_csv(pd.read_parquet(directory / source))
