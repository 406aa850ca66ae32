"""Keeps the library's own forward passes apart from those of other threads."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

_EVAL_LOCK = threading.Lock()
# For each module that `use_eval_mode` took out of training mode, the number of open blocks.
_EVAL_BLOCK_COUNTS: Counter[nn.Module] = Counter()


class ThreadLocal(threading.local):
    """Attributes with one value for each thread. A copy resets to the class's defaults."""

    def __reduce__(self) -> tuple:
        return type(self), ()


class _ThreadState(ThreadLocal):
    """What this thread's forward passes are for.

    Attributes:
        is_probing: Whether they test the model, so that hooks must neither edit nor record them.
        unedited_operation: The name of the operation that needs the unedited model, if any.
        prompt_width: The padded length of the prompts, while the library's decoder continues them.
    """

    is_probing = False
    unedited_operation: str | None = None
    prompt_width: int | None = None

    @contextmanager
    def override(self, name: str, value: object) -> Iterator[None]:
        previous = getattr(self, name)
        try:
            setattr(self, name, value)
            yield
        finally:
            setattr(self, name, previous)


THREAD_STATE = _ThreadState()


class UncopyableHook(partial):
    """A PyTorch hook that is a no-op in a copy of the model, where no handle could remove it."""

    def __reduce__(self) -> tuple:
        return UncopyableHook, (_do_nothing,)


def _do_nothing(*_: object) -> None:
    return None


def _call_in_thread(thread_id: int, hook: Callable, *args: Any) -> Any:
    return hook(*args) if threading.get_ident() == thread_id else None


def restrict_to_thread(hook: Callable, *bound_args: Any) -> UncopyableHook:
    """A PyTorch hook that runs `hook` in the current thread's passes only."""
    return UncopyableHook(_call_in_thread, threading.get_ident(), hook, *bound_args)


@contextmanager
def use_eval_mode(model: nn.Module) -> Iterator[None]:
    """Disables gradients and dropout. The last block to exit restores the training flags."""
    with _EVAL_LOCK:
        switched = [m for m in model.modules() if m.training or m in _EVAL_BLOCK_COUNTS]
        _EVAL_BLOCK_COUNTS.update(switched)
        for module in switched:
            module.training = False
    try:
        with torch.no_grad():
            yield
    finally:
        with _EVAL_LOCK:
            _EVAL_BLOCK_COUNTS.subtract(switched)
            for module in switched:
                if not _EVAL_BLOCK_COUNTS[module]:
                    del _EVAL_BLOCK_COUNTS[module]
                    module.training = True
