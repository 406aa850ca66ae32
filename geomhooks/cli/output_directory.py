"""Selection and locking of the results directory of `run` and `demo`."""

import itertools
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from geomhooks.core.errors import GeometryError
from geomhooks.experiment.distributed import claim_in_main_process, is_main_process
from geomhooks.results.output_directory import (
    COMMAND_FILE,
    DirectoryInUseError,
    has_checkpoints,
    list_result_files,
    lock_directory,
    lock_output_directory,
    require_writable,
)


@contextmanager
def claim_command_directory(
    out: Path | None, overwrite: bool, stem: str, resume_key: str, inputs: Iterable[Path] = ()
) -> Iterator[Path]:
    """Locks and yields a results directory. The lock is reentrant, so the run can take it too.

    Args:
        out: The directory. By default, one with a stopped run of the same `resume_key`, or else
            the first free one of `stem`, `stem-2`, `stem-3` and so on.
        inputs: Paths that the results must not replace.
    """

    def lock(stack: ExitStack) -> Path:
        if out is not None:
            stack.enter_context(lock_output_directory(out, overwrite))
        directory = out or _lock_default_directory(stack, overwrite, stem, resume_key)
        _require_inputs_preserved(directory, inputs)
        if not has_checkpoints(directory):
            (directory / COMMAND_FILE).write_text(resume_key, "utf-8")
        return directory

    with ExitStack() as stack:
        directory = claim_in_main_process(lambda: lock(stack))
        yield directory
        if is_main_process() and _read_resume_key(directory) == resume_key:
            (directory / COMMAND_FILE).unlink()


def _require_inputs_preserved(directory: Path, inputs: Iterable[Path]) -> None:
    replaced = [(directory / name).resolve() for name in list_result_files(directory)]
    for path in inputs:
        if any(path.expanduser().resolve() in (file, file.parent) for file in replaced):
            raise GeometryError(
                f"Can't write results to {directory}: they would replace this run's input, {path}. "
                "Choose another --out."
            )


def _read_resume_key(directory: Path) -> str | None:
    with suppress(OSError):
        return (directory / COMMAND_FILE).read_text("utf-8")
    return None


def _lock_default_directory(stack: ExitStack, overwrite: bool, stem: str, resume_key: str) -> Path:
    def is_resumable(directory: Path) -> bool:
        return _read_resume_key(directory) == resume_key and has_checkpoints(directory)

    def is_free(directory: Path) -> bool:
        if os.path.lexists(directory) and not directory.is_dir():
            return False
        # --overwrite applies to `stem` itself, not to the numbered directories.
        is_replaceable = overwrite and directory.name == stem
        return not has_checkpoints(directory) and (
            is_replaceable or not list_result_files(directory)
        )

    numbered = (Path(f"{stem}-{number}") for number in itertools.count(2))
    candidates = itertools.chain(
        ((directory, is_resumable) for directory in sorted(Path().glob(f"{stem}*"))),
        ((directory, is_free) for directory in itertools.chain([Path(stem)], numbered)),
    )
    while True:
        directory, is_usable = next(candidates)
        if not is_usable(directory):
            continue
        with suppress(DirectoryInUseError), ExitStack() as attempt:
            attempt.enter_context(lock_directory(directory))
            if is_usable(directory):  # Another run may have finished there before the lock.
                require_writable(directory, overwrite)
                stack.push(attempt.pop_all())
                return directory
