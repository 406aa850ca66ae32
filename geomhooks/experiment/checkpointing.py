"""Checkpoints that let an interrupted run resume, and the provenance that they are keyed by."""

import platform
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from geomhooks.core.errors import GeometryError
from geomhooks.core.serialization import hash_tensors, load_tensors, save_tensors
from geomhooks.experiment.conditions import Condition, ConditionEdit, ConstantEdit, HookEdit
from geomhooks.experiment.distributed import get_process_count, get_rank
from geomhooks.experiment.evaluators.context import EvaluationContext
from geomhooks.experiment.splits import Split
from geomhooks.geometry import RepresentationGeometry
from geomhooks.hooks.base import Hook
from geomhooks.models.loading import get_revision
from geomhooks.results.output_directory import CHECKPOINT_DIRECTORY

_PACKAGES = ("geomhooks", "torch", "transformers", "transformer-lens", "tokenizers", "numpy")
_FIRST_CONTEXT_SUFFIX, _STARTED_SUFFIX, _CHECKPOINT_SUFFIX = ".first", ".begun", ".safetensors"

type Checkpoint = dict[str, Tensor]


def build_provenance(
    eval_context: EvaluationContext, geometry: RepresentationGeometry, splits: Sequence[Split]
) -> dict[str, Any]:
    """The manifest entries that identify the model, the geometry, the pairs and the libraries."""
    adapter = eval_context.adapter
    weights = {name: p for name, p in adapter.inner.named_parameters() if not p.is_meta}
    return {
        "model": {
            "name": adapter.source,
            "revision": get_revision(adapter.config),
            "class": type(adapter.inner).__name__,
            "through": "Hugging Face" if adapter.bridge is None else "TransformerBridge",
            "dtype": str(adapter.head.weight.dtype).removeprefix("torch."),
            "device": str(adapter.head.weight.device),
            "fingerprint": geometry.basis.fingerprint,
            "weights_hash": hash_tensors(weights),
        },
        "tokenizer": {
            "name": getattr(adapter.get_tokenizer(eval_context.tokenizer), "name_or_path", None),
            "hash": geometry.tokenizer_json and hash_tensors({}, geometry.tokenizer_json),
        },
        "geometry": {**asdict(geometry.diagnostics), "metric": geometry.label},
        "pair_hashes": {split.name: _hash_split(split) for split in splits},
        "versions": _get_versions(),
    }


def _hash_split(split: Split) -> str:
    trained = [getattr(concept, "token_ids", None) for concept in split.concepts]
    words = repr((trained, split.test_words)) if split.test_words else ""
    return hash_tensors({"pairs": split.pairs, "test": split.test}, words)


@cache
def _get_versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {name: version(name) for name in _PACKAGES}


class CheckpointStore:
    """Stores partial results under hashes of their inputs. With no `directory`, it stores nothing.

    Empty marker files record the first context and each chunk that was started. They tell a later
    run whether it covers the same contexts as the interrupted one.
    """

    def __init__(self, directory: Path | None) -> None:
        self.directory = directory
        self.computed_count = 0
        self._existing_paths = set(directory.glob("[!.]*")) if directory is not None else set()
        self._used_paths: set[Path] = set()

    def compute_key(self, conditions: Iterable[Condition]) -> str | None:
        """A hash of `conditions`, or None if results that depend on them can't be resumed."""
        if self.directory is None:
            return None
        conditions = list(conditions)
        hashes = {condition: _hash_edit(condition.edit) for condition in dict.fromkeys(conditions)}
        if None in hashes.values():  # No hash can cover what a user's code depends on.
            return None
        return hash_tensors(
            {}, repr([(hashes[c], c.split.name, c.fold, c.shift) for c in conditions])
        )

    def load_or_compute(self, key: object | None, compute: Callable[[], Checkpoint]) -> Checkpoint:
        """Loads the checkpoint for `key`, or computes and saves it. A None key is never saved."""
        path = None if key is None else self._use_path(key, _CHECKPOINT_SUFFIX)
        if path is not None and path in self._existing_paths:
            with suppress(FileNotFoundError, GeometryError):  # A corrupt file is recomputed.
                return load_tensors(path, "Chunk")[0]
        checkpoint = compute()
        self.computed_count += 1
        if path is not None:
            save_tensors(path, "Chunk", checkpoint, {})
        return checkpoint

    def has_other_first_context(self, context: object) -> bool:
        """Whether an interrupted run exists, and started with a different context."""
        markers = {path for path in self._existing_paths if path.suffix == _FIRST_CONTEXT_SUFFIX}
        return bool(markers) and self._use_path(context, _FIRST_CONTEXT_SUFFIX) not in markers

    def mark_first_context(self, context: object) -> None:
        self._write_marker(context, _FIRST_CONTEXT_SUFFIX)

    def mark_chunk_started(self, chunk_key: object) -> None:
        self._write_marker(chunk_key, _STARTED_SUFFIX)

    def clean_up(self, reached_end: bool) -> None:
        """Removes this run's files, and an interrupted run's if this run has completed it.

        A run on a prefix of the contexts reuses a longer run's checkpoints, and must keep them.
        If it loaded everything, only `reached_end` shows that the other run was no longer.
        """
        if self.directory is None:
            return
        existing, used = self._existing_paths, self._used_paths
        is_complete = (reached_end or self.computed_count > 0) and existing <= used
        for path in used if is_complete else used - existing:
            path.unlink(missing_ok=True)
        for directory in (self.directory, self.directory.parent):
            with suppress(OSError):  # It is not empty.
                directory.rmdir()

    def _use_path(self, key: object, suffix: str) -> Path | None:
        if self.directory is None:
            return None
        path = self.directory / f"{hash_tensors({}, repr(key))}{suffix}"
        self._used_paths.add(path)
        return path

    def _write_marker(self, key: object, suffix: str) -> None:
        if (path := self._use_path(key, suffix)) is not None:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()


def open_store(
    output_directory: Path | None,
    eval_context: EvaluationContext,
    provenance: Mapping[str, Any],
    *settings: object,
) -> CheckpointStore:
    """This process's store for runs with the same model behaviour, `provenance` and `settings`."""
    if output_directory is None:
        return CheckpointStore(None)
    # Unlike the weights' hash, the probe's activation covers foreign hooks and offloaded layers.
    h = eval_context.run_chunk(eval_context.probe).h
    inputs = (
        provenance,
        eval_context.adapter.serialized_config,
        settings,
        get_rank(),
        get_process_count(),
    )
    key = hash_tensors({"h": h}, repr(inputs))
    return CheckpointStore(output_directory / CHECKPOINT_DIRECTORY / key)


def _hash_edit(edit: ConditionEdit) -> object | None:
    if isinstance(edit, ConstantEdit):
        return hash_tensors({"vector": edit.vector}, repr(edit.scale))
    if isinstance(edit, HookEdit) and not any(map(_runs_user_code, edit.hooks)):
        return [_hash_hook(hook) for hook in edit.hooks]
    return None


def _runs_user_code(hook: Hook) -> bool:
    is_built_in = type(hook).__module__.startswith("geomhooks.")
    return not is_built_in or callable(getattr(hook, "where", None))


def _hash_hook(hook: Hook) -> str:
    strength = torch.as_tensor(getattr(hook, "strength", 1.0), dtype=torch.float64)
    settings = (type(hook).__name__, getattr(hook, "where", None), getattr(hook, "settings", None))
    return hash_tensors({**hook.state_dict(), "strength": strength}, repr(settings))
