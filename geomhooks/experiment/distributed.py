"""Communication between the processes that accelerate or MPI launched.

Every process must make the same calls in the same order. A single process does not import
accelerate.
"""

__lazy_modules__ = ["accelerate", "accelerate.utils", "jaxtyping", "torch"]

import atexit
import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
import xxhash
from accelerate import PartialState
from accelerate.utils import gather, pad_across_processes, reduce
from jaxtyping import Float
from torch import Tensor

from geomhooks.core.errors import GeometryError, summarize_error
from geomhooks.core.files import PathLike
from geomhooks.core.processes import get_world_size
from geomhooks.results.output_directory import DirectoryInUseError, lock_output_directory

# Devices round differently, so `require_close` allows this relative difference.
_RELATIVE_TOLERANCE = 0.02
# The output directories of this process's active runs. The file lock is reentrant, so it would
# admit a second run from the same thread, such as one started by a progress callback.
_claimed_directories: set[Path] = set()


@cache
def _connect() -> Any:
    """Joins the process group, and returns accelerate's state."""

    def create_error(cause: str) -> GeometryError:
        return GeometryError(
            f"Can't connect the {get_world_size()} launched processes: {cause} Use accelerate "
            "launch, or set RANK, LOCAL_RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT in each "
            "process. To run them as independent jobs, set WORLD_SIZE=1."
        )

    try:
        state = PartialState(cpu=not torch.cuda.is_available())
    except ValueError as error:
        raise create_error(summarize_error(error)) from error
    if state.num_processes != get_world_size():  # On GPUs, accelerate ignores MPI's variables.
        raise create_error(f"accelerate found {state.num_processes}.")
    if state.device.type == "cpu":
        # Otherwise gloo's threads can abort a process that exits just after a collective call.
        atexit.register(state.destroy_process_group)
    return state


def get_process_count() -> int:
    return _connect().num_processes if get_world_size() > 1 else 1


def get_rank() -> int:
    return _connect().process_index if get_world_size() > 1 else 0


def is_main_process() -> bool:
    return get_rank() == 0


def all_gather(value: Any) -> list[Any]:
    """Every process's JSON `value`, by rank. accelerate's `gather_object` would pickle it."""
    if get_process_count() == 1:
        return [value]
    data = torch.tensor(
        list(json.dumps(value).encode()), dtype=torch.uint8, device=_connect().device
    )
    rows = gather(pad_across_processes(data, pad_index=ord(" "))[None])
    return [json.loads(bytes(row)) for row in rows.tolist()]


def all_reduce_sum(tensor: Tensor) -> Tensor:
    """The sum of every process's `tensor`."""
    if get_process_count() == 1:
        return tensor
    return reduce(tensor.contiguous().to(_connect().device), "sum").cpu()


def wait_for_all() -> None:
    all_gather(None)


def require_same(subject: str, value: object) -> None:
    """Raises unless `value` has the same repr in every process."""
    if get_process_count() > 1:
        digests = all_gather(xxhash.xxh3_128_hexdigest(ascii(value).encode()))
        if len(set(digests)) > 1:
            raise _create_mismatch_error(subject)


def require_close(subject: str, rows: Float[Tensor, "row feature"]) -> None:
    """Raises unless each of `rows` is approximately equal in every process."""
    first, *others = map(rows.new_tensor, all_gather(rows.tolist()))
    tolerance = _RELATIVE_TOLERANCE * first.norm(dim=-1)
    if any(((other - first).norm(dim=-1) > tolerance).any() for other in others):
        raise _create_mismatch_error(subject)


def _create_mismatch_error(subject: str) -> GeometryError:
    return GeometryError(
        f"The launched processes don't have the same {subject}, so their results can't be "
        "combined. Give every process the same inputs: sort any that come from a set, use one "
        "seed, and don't shard the contexts."
    )


@contextmanager
def claim_directory(directory: PathLike, overwrite: bool) -> Iterator[Path]:
    """Locks `directory` for one run, or raises immediately. `Results.save` works inside."""

    def claim() -> Path:
        path = Path(directory)
        stack.enter_context(lock_output_directory(path, overwrite))
        if path.resolve() in _claimed_directories:
            raise DirectoryInUseError(path)
        _claimed_directories.add(path.resolve())
        stack.callback(_claimed_directories.discard, path.resolve())
        return path

    with ExitStack() as stack:
        yield claim_in_main_process(claim)


def claim_in_main_process(claim: Callable[[], Path]) -> Path:
    """Calls `claim` in the main process. Every process returns its result or raises its error."""
    if not is_main_process():
        result = all_gather(None)[0]
        if "error" in result:
            raise GeometryError(result["error"])
        return Path(result["directory"])
    try:
        directory = claim()
    except Exception as error:  # The other processes are waiting, whatever the error is.
        all_gather({"error": summarize_error(error)})
        raise
    all_gather({"directory": str(directory)})
    return directory
