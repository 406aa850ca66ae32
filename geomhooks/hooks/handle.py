"""attach: registers hooks on a model, and checks on every call that they still match it."""

import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from geomhooks.core.errors import GeometryError
from geomhooks.hooks import mixed_precision
from geomhooks.hooks.base import Hook, require_edits_allowed
from geomhooks.models import private_api
from geomhooks.models.blocks import find_block_sites
from geomhooks.models.forward_context import ForwardContext
from geomhooks.models.sites import (
    Activation,
    HeadAdapter,
    Site,
    TensorFunction,
    reject_data_parallel,
)
from geomhooks.models.threads import THREAD_STATE, ThreadLocal, UncopyableHook, restrict_to_thread
from geomhooks.models.validation import HeadSnapshot

_LOCK = threading.RLock()  # Guards registration, since handles in several threads share modules.
# By hooked module, the number of handles that are attached to it.
_HANDLE_COUNTS: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()


class _PassState(ThreadLocal):
    """What one callback of a forward pass leaves for a later one."""

    context: ForwardContext | None = None
    logit_edits: Sequence[TensorFunction] = ()


class HookHandle:
    """What `attach` returns: a context manager with `remove()`."""

    def __init__(self, model: Any, hooks: tuple[Hook, ...], thread_local: bool = False) -> None:
        _validate_hooks(hooks)
        self.hooks, self._state = hooks, _PassState()
        self._wrap: Callable = restrict_to_thread if thread_local else UncopyableHook
        self._adapter = adapter = HeadAdapter(model, hooks[0].bases[0].basis)
        site_groups = _group_by_site(adapter, hooks)
        self._require_head("attach", every_row=True)
        self._head_pre_hook: RemovableHandle | None = None
        self._logits_hook: RemovableHandle | None = None
        self._handles: list[RemovableHandle] = []
        self._sites: list[Site] = []
        try:
            for site, site_hooks in site_groups:
                function = partial(self._run_hooks, site.layer, site_hooks)
                self._handles.append(site.register(function, thread_local))
                self._sites.append(site)
                _update_compile_guard(site, +1)
            private_api.invalidate_compiled_guards(adapter.head)
            # A PEFT model is called in a forward pass, and the model inside it in generation.
            for module in {adapter.inner, adapter.decoder}:
                start, finish = self._wrap(self._start_pass), self._wrap(self._finish_pass)
                self._handles.append(module.register_forward_pre_hook(start, with_kwargs=True))
                self._handles.append(module.register_forward_hook(finish, always_call=True))
            self._register_head_callbacks()
        except BaseException:
            self.remove()
            raise

    def _register_head_callbacks(self) -> None:
        """Registers the callbacks around the head that are needed now and are still missing."""
        head, is_mixed = self._adapter.head, self._adapter.uses_mixed_precision
        with _LOCK:
            if not self._handles:  # Another thread has removed them.
                return
            if self._logits_hook is None and (is_mixed or any(h.edits_logits for h in self.hooks)):
                self._logits_hook = head.register_forward_hook(self._wrap(self._edit_logits))
                self._handles.append(self._logits_hook)
            if self._head_pre_hook is None and is_mixed:
                pre_hook = self._wrap(mixed_precision.remove_edits_from_input)
                self._head_pre_hook = head.register_forward_pre_hook(pre_hook)
                self._handles.append(self._head_pre_hook)

    def _require_head(self, operation: str, every_row: bool) -> HeadSnapshot:
        bases = [use for hook in self.hooks for use in hook.bases]
        token_sets = [tokens for hook in self.hooks for tokens in hook.token_sets]
        return self._adapter.require_bases(bases, operation, every_row, token_sets)

    @torch.compiler.disable
    def _start_pass(self, module: nn.Module, args: tuple, kwargs: dict | None = None) -> None:
        adapter, context = self._adapter, None
        if private_api.is_replica(module):
            reject_data_parallel(module)
        adapter.require_same_head()
        if module.training and torch.is_grad_enabled():
            _reject_checkpointing(module, self.hooks)
        if self._head_pre_hook is not None:  # Hooks that were added since must see the edits.
            private_api.move_pre_hook_to_end(adapter.head, self._head_pre_hook)
        elif adapter.uses_mixed_precision:  # The model was cast, or autocast was enabled.
            self._register_head_callbacks()
        # PyTorch omits `kwargs` while another thread is registering or removing this hook.
        if kwargs is not None and any(hook.needs_context for hook in self.hooks):
            context = ForwardContext.from_call(adapter, module, args, kwargs)
        needs_history = any(hook.needs_history for hook in self.hooks)
        if context is not None and needs_history and not THREAD_STATE.is_probing:
            context.load_history()
        self._state.context = context

    @torch.compiler.disable
    def _run_hooks(self, layer: int | None, hooks: list[Hook], h: Tensor) -> Tensor:
        require_edits_allowed(hooks)
        if THREAD_STATE.is_probing:
            return h
        activation = Activation(h, layer)
        if layer is None:
            snapshot = self._require_head("An attached hook", every_row=False)
            if self._head_pre_hook is not None and self._adapter.uses_mixed_precision:
                activation = mixed_precision.SplitActivation(h, self._adapter.head, snapshot)
        for hook in hooks:
            hook.run(activation, self._state.context)
        self._state.logit_edits = activation.logit_edits
        return activation.finish()

    @torch.compiler.disable
    def _edit_logits(self, head: nn.Linear, _args: tuple, logits: Tensor) -> Tensor:
        if THREAD_STATE.is_probing:
            return logits
        edits, self._state.logit_edits = self._state.logit_edits, ()
        if self._head_pre_hook is not None:
            logits = mixed_precision.add_edits_to_logits(head, logits)
        for edit in edits:
            logits = edit(logits)
        return logits

    @torch.compiler.disable
    def _finish_pass(self, _module: nn.Module, _args: tuple, output: Any) -> None:
        """Also runs if the pass fails, so that no later pass gets its context."""
        context, self._state.context, self._state.logit_edits = self._state.context, None, ()
        if context is not None and output is not None:
            context.finish(output)

    def remove(self) -> None:
        """Removes these hooks and no others. Calling it again does nothing."""
        with _LOCK:
            for site in self._sites:
                _update_compile_guard(site, -1)
            for handle in reversed(self._handles):
                handle.remove()
            self._handles, self._sites = [], []
        mixed_precision.discard_pending_edits(self._adapter.head)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def __repr__(self) -> str:
        state = "attached to" if self._handles else "removed from"
        return f"HookHandle({', '.join(map(repr, self.hooks))}, {state} {self._adapter.source!r})"


def _group_by_site(adapter: HeadAdapter, hooks: Sequence[Hook]) -> list[tuple[Site, list[Hook]]]:
    """Each site that has hooks, with those hooks in order."""
    groups: list[tuple[Site, list[Hook]]] = [(adapter, [h for h in hooks if h.runs_at_head])]
    if any(hook.layers for hook in hooks):
        for vectors in (vectors for hook in hooks for vectors in hook.layer_vectors):
            vectors.require_model(adapter)
        for site in find_block_sites(adapter):
            groups.append((site, [hook for hook in hooks if site.layer in hook.layers]))
    return [(site, site_hooks) for site, site_hooks in groups if site_hooks]


def _reject_checkpointing(model: nn.Module, hooks: Sequence[Hook]) -> None:
    """A checkpointed block runs its hooks again in the backward pass, which has no context."""
    for hook in (hook for hook in hooks if hook.layers and hook.needs_context):
        if any(vars(module).get("gradient_checkpointing") for module in model.modules()):
            raise GeometryError(
                f"{hook} can't run at layers under gradient checkpointing, which repeats them in "
                "the backward pass. Disable it, or edit with where='all' and a float strength."
            )


def _update_compile_guard(site: Site, change: int) -> None:
    """Makes compiled code notice new hooks.

    It has no guard on an empty hook list, but it has one on an instance's `forward` attribute. So
    a module has such an attribute, which changes nothing, while any handle is attached.
    """
    module = site.hooked_module
    with _LOCK:
        count = _HANDLE_COUNTS[module] = _HANDLE_COUNTS.get(module, 0) + change
        if change > 0:
            vars(module).setdefault("forward", module.forward)
        elif not count and getattr(module.forward, "__func__", None) is type(module).forward:
            vars(module).pop("forward", None)


def _validate_hooks(hooks: tuple[Hook, ...]) -> None:
    if not hooks:
        raise GeometryError(
            "attach got no hook. Pass one, as in attach(model, Steer(vector)). For the unedited "
            "model, call it without attach."
        )
    if not all(isinstance(hook, Hook) for hook in hooks):
        raise GeometryError(
            f"attach takes Guide, Steer, Swap, Clamp or Record modules, not {list(hooks)!r:.200}. "
            "Wrap an intervention in Steer(...), or a concept in Record(...)."
        )


def attach(model: Any, *hooks: Hook) -> HookHandle:
    """Registers hooks at a model's head and blocks, in order and at once, for every thread.

    Args:
        model: A TransformerBridge or a Hugging Face model.
        *hooks: `Guide`, `Steer`, `Swap`, `Clamp` or `Record` modules, or a `CalibratedEdit`.
            Their basis must be that of the model's head, now and at every later call.

    Returns:
        A handle. Leaving its `with` block, or calling its `remove()`, removes these hooks.

    Example:
        >>> from geomhooks import RepresentationGeometry, Steer
        >>> from geomhooks.models.synthetic import planted
        >>> model, concepts, contexts = planted()
        >>> plural = RepresentationGeometry.from_bridge(model).concept(concepts["plural"])
        >>> unedited = model(contexts[0])
        >>> with attach(model, Steer(plural.intervention(shift=2.0))):
        ...     torch.equal(model(contexts[0]), unedited)
        False
        >>> torch.equal(model(contexts[0]), unedited)
        True
    """
    return HookHandle(model, hooks)


def attach_thread_local(model: Any, *hooks: Hook) -> HookHandle:
    """As `attach`, for the library's own measurements, which must not affect other threads."""
    return HookHandle(model, hooks, thread_local=True)
