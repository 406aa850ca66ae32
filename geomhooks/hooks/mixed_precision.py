"""Keeps edits exact when the head computes in half precision.

Such a head rounds its input, and rounds its logits to steps of up to 8 nats. But it is linear:
`(h + edit) W = h W + edit W`. So it gets the unedited `h`, and `edit W` is added to its output in
float32. A pass has three steps:

1. At the site, each edit is added to a `SplitActivation`. Other libraries see the rounded sum.
2. `remove_edits_from_input` subtracts the edits from the head's input again.
3. `add_edits_to_logits` adds their effect to the head's output.

Gradients flow through the head and the rounded sum, as usual.
"""

from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from geomhooks.core.tensors import move_to_device
from geomhooks.models.sites import Activation
from geomhooks.models.threads import ThreadLocal, restrict_to_thread
from geomhooks.models.validation import HeadSnapshot


class _Term(NamedTuple):
    """One edit: `scale @ directions` at the head's input, and `scale @ effects` at its output."""

    scale: Float[Tensor, "... k"]
    directions: Float[Tensor, "k d"]
    effects: Float[Tensor, "k vocab"]


class _PassState(ThreadLocal):
    # The activation on its way to the head. One left by an aborted pass matches no later tensor.
    pending: "SplitActivation | None" = None
    handles: tuple[RemovableHandle, ...] = ()


_STATE = _PassState()


class SplitActivation(Activation):
    """The head's input, kept also as the model's own part, `unedited`, and the edits, `terms`."""

    def __init__(self, h: Tensor, head: nn.Linear, snapshot: HeadSnapshot) -> None:
        super().__init__(h)
        self.head, self.snapshot, self.unedited = head, snapshot, h.detach()
        self.terms: list[_Term] = []
        self.is_at_head = False
        self._output, self._is_changed = h, False
        if _STATE.pending is not None and _STATE.pending.head is head:
            self._inherit_edits(_STATE.pending, h)

    def _inherit_edits(self, earlier: "SplitActivation", h: Tensor) -> None:
        """Continues from earlier edits, except where another library's hook has changed `h`."""
        if (is_intact := earlier._find_intact_positions(h)) is None:
            return
        unedited = _crop_like(earlier.unedited, h).to(h.dtype)
        value = torch.where(is_intact, _crop_like(earlier.value, h), self.value)
        self.unedited = torch.where(is_intact, unedited, self.unedited)
        self.value = _replace_values(self.value, value)
        for term in earlier.terms:
            scale = torch.where(is_intact, _crop_like(term.scale, h), 0)
            self.terms.append(term._replace(scale=scale))

    def _find_intact_positions(self, h: Tensor) -> Bool[Tensor, "... 1"] | None:
        """Where `h` still equals this activation's output, or None if it can't be that output."""
        output = _crop_like(self.unedited if self.is_at_head else self.value.to(self.dtype), h)
        if output.shape != h.shape or output.device != h.device:
            return None
        is_intact = (output.to(h.dtype) == h).all(-1, keepdim=True)
        if h.untyped_storage().data_ptr() == self._output.untyped_storage().data_ptr():
            return is_intact
        # `h` is a copy, or from the pass after an aborted one. Only a copy can contain the edit.
        return is_intact & (_crop_like(self.unedited, h).to(h.dtype) != h).any(-1, keepdim=True)

    def add(self, scale: float | Float[Tensor, "... k"], directions: Float[Tensor, "*k d"]) -> None:
        super().add(scale, directions)
        if isinstance(scale, float):
            scale = self.value.new_full((1,), scale)
        scale = move_to_device(scale.detach(), self.value.device, torch.float32)
        effects = self.snapshot.get_logit_effects(directions)
        scale = scale.expand(*self.value.shape[:-1], -1)
        self.terms.append(_Term(scale, torch.atleast_2d(directions.detach()), effects))
        self._is_changed = True

    def finish(self) -> Tensor:
        if self._is_changed:
            self._output, _STATE.pending = self.value.to(self.dtype, copy=True), self
        return self._output

    def finish_without_edits(self) -> Tensor:
        """The model's own part, for the head."""
        self._output = _replace_values(self._output, self.unedited)
        self.is_at_head, _STATE.pending = True, self
        return self._output


def _crop_like(earlier: Tensor, h: Tensor) -> Tensor:
    """Between the final norm and the head, generation drops all but the last positions."""
    return earlier[:, -h.shape[1] :] if earlier.ndim == h.ndim == 3 else earlier


def _replace_values(tensor: Tensor, values: Tensor) -> Tensor:
    """`values`, with gradients that flow to `tensor`."""
    if not tensor.requires_grad:
        return values.detach()
    return values.detach() + (tensor - tensor.detach())


@torch.compiler.disable
def remove_edits_from_input(head: nn.Linear, args: tuple) -> tuple[Tensor] | None:
    """A forward pre-hook of the head."""
    if _STATE.pending is None or _STATE.pending.head is not head:
        return None
    activation = SplitActivation(args[0], head, _STATE.pending.snapshot)
    _STATE.pending = None
    return (activation.finish_without_edits(),) if activation.terms else None


def add_edits_to_logits(head: nn.Linear, logits: Tensor) -> Tensor:
    """The head's output plus the effect of what `remove_edits_from_input` removed, in float32."""
    activation = _STATE.pending
    if activation is None or activation.head is not head or not activation.is_at_head:
        return logits
    _STATE.pending = None
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32), copy=True)
    for scale, directions, effects in activation.terms:
        if torch.is_grad_enabled() and head.weight.requires_grad:
            # The gradient of the head's weight depends on the edit too.
            directions = move_to_device(directions, head.weight.device, head.weight.dtype)
            effects = _replace_values(
                nn.functional.linear(directions, head.weight).float(), effects
            )
        scale, effects = scale.to(logits.device), effects.to(logits.device)
        # Autocast would round a matrix product.
        for coefficient, effect in zip(scale.unbind(-1), effects, strict=True):
            logits.addcmul_(coefficient[..., None], effect)
    return logits


def discard_pending_edits(head: nn.Linear) -> None:
    """Drops what a pass left if it stopped before the head, since that keeps the head alive."""
    if _STATE.pending is not None and _STATE.pending.head is head:
        _STATE.pending = None


def hook_head_for_one_pass(head: nn.Linear) -> None:
    """Registers steps 2 and 3 for an edit in TransformerLens's hook lists, which has no handle."""

    @torch.compiler.disable
    def finish_pass(_head: nn.Module, _args: tuple, logits: Tensor) -> Tensor:
        _unhook_head()
        return add_edits_to_logits(head, logits)

    _unhook_head()
    _STATE.handles = (
        head.register_forward_pre_hook(restrict_to_thread(remove_edits_from_input)),
        head.register_forward_hook(restrict_to_thread(finish_pass)),
    )


def _unhook_head() -> None:
    for handle in _STATE.handles:
        handle.remove()
    _STATE.handles = ()
