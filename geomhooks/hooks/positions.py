"""The values of `where`, and the positions that each selects."""

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, Literal

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from geomhooks.core.directions import Threshold
from geomhooks.core.errors import GeometryError
from geomhooks.models.forward_context import ForwardContext, raise_ambiguous, require_context
from geomhooks.models.sites import Activation

AFTER_FIRST = slice(1, None)  # The first token is an attention sink, which an edit would disturb.
_NAMES = ("all", "last", "prompt", "generated")

type Where = (
    Literal["all", "last", "prompt", "generated"]
    | int
    | Sequence[int]
    | slice
    | Tensor
    | Callable[[Tensor], Tensor]
)


def validate_where(where: Any, is_at_layers: bool) -> Any:
    """Returns `where`, with indices as a tuple."""
    if isinstance(where, Threshold) and is_at_layers:
        raise GeometryError(
            "where: a concept's threshold reads the head's input, and this hook edits layers. "
            "For vectors of one layer, use a function such as lambda h: vectors.read(h) > 0."
        )
    if isinstance(where, slice):
        bounds = [value for value in (where.start, where.stop, where.step) if value is not None]
        if all(map(_is_integer, bounds)) and (where.step is None or where.step > 0):
            return where
    elif isinstance(where, str):
        if where in _NAMES:
            return where
    elif callable(where) or (isinstance(where, Tensor) and where.dtype == torch.bool):
        return where
    else:
        indices = where if isinstance(where, list | tuple | range) else [where]
        if indices and all(map(_is_integer, indices)):
            return tuple(map(int, indices))
    raise GeometryError(
        f"where must be one of {_NAMES}, token indices, a slice with a positive step, a boolean "
        f"mask or a function of the activation, not {where!r:.80}."
    )


def _is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def select_positions(
    where: Any, activation: Activation, context: ForwardContext | None
) -> Bool[Tensor, "..."]:
    """A mask over all but the last axis of the activation. `where` is not "all"."""
    h = activation.value
    if isinstance(where, str | tuple | slice):
        if h.ndim != 3:
            raise_ambiguous("the positions", "the activation has no position axis. Omit where.")
        context = require_context(context, "the positions")
        return _select_by_index(where, context, h.shape[1], activation.layer is not None)
    if isinstance(where, Threshold):
        mask = where(h)
    elif not isinstance(where, Tensor):
        mask = where(h.to(activation.dtype))  # A user's function may have weights of that dtype.
    elif h.ndim != 3:
        mask = where
    elif context is not None:
        mask = context.align_mask(where, h.shape[1])
    else:
        mask = where.expand(len(h), -1) if where.ndim == 1 else where
    if getattr(mask, "dtype", None) != torch.bool or mask.shape != h.shape[:-1]:
        raise_ambiguous(
            "where to edit", f"the rule must give booleans of shape {list(h.shape[:-1])}."
        )
    return mask


def _select_by_index(
    where: str | tuple[int, ...] | slice, context: ForwardContext, width: int, is_at_layer: bool
) -> Bool[Tensor, "batch width"]:
    # A cache keeps a layer's edits of earlier last tokens, so uncached generation must repeat them.
    if where == "last" and not (is_at_layer and context.generation_prompt_width is not None):
        return context.select_last(width)
    # A recurrent state hides the position, but these rules select every decoding step or none.
    if (isinstance(where, str) or where == AFTER_FIRST) and context.is_recurrent_step:
        return torch.full((context.shape[0], width), where != "prompt")
    return match_positions(where, *context.get_positions(width))


def match_positions(
    where: str | tuple[int, ...] | slice,
    positions: Int[Tensor, "batch width"],
    prompt_lengths: Int[Tensor, "batch 1"],
) -> Bool[Tensor, "batch width"]:
    """Applies a rule about token indices. Padding has a negative position."""

    def resolve(index: int) -> Int[Tensor, "batch 1"] | int:
        return index if index >= 0 else prompt_lengths + index

    if where == "all":
        is_selected = positions >= 0
    elif where in ("generated", "last"):
        # The prompt's last position predicts the first generated token.
        is_selected = positions >= prompt_lengths - 1
    elif isinstance(where, str):
        is_selected = positions < prompt_lengths
    elif isinstance(where, tuple):
        is_selected = torch.stack([positions == resolve(index) for index in where]).any(0)
    else:
        offsets = positions - torch.as_tensor(resolve(where.start or 0)).clamp(min=0)
        is_selected = (offsets >= 0) & (offsets % (where.step or 1) == 0)
        if where.stop is not None:
            is_selected &= positions < resolve(where.stop)
    return is_selected & (positions >= 0)
