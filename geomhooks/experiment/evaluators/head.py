"""Evaluates the built-in hooks at the head from one unedited pass, whatever the condition count.

Input hooks (`Steer`, `Clamp`) move the head's input along a few fixed directions, so only those
directions are multiplied by the head. Logit hooks (`Guide`, `Swap`) then act on the logits and the
token history.
"""

import copy
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from geomhooks.core.directions import Threshold
from geomhooks.data.tokenization import TokenRows
from geomhooks.experiment.conditions import Condition, ConditionEdit, HookEdit
from geomhooks.experiment.evaluators.base import SIGNATURE_SIZE, Evaluator
from geomhooks.experiment.evaluators.context import ContextChunk, EvaluationContext
from geomhooks.experiment.evaluators.metrics import LogitChange, LowRankChange
from geomhooks.hooks.clamp import Clamp
from geomhooks.hooks.guide import HISTORY_LENGTH, Guide, GuideRule, apply_guide_rule
from geomhooks.hooks.steer import Steer
from geomhooks.hooks.swap import Swap
from geomhooks.models.forward_context import TokenHistory

# The float32 error of a live logit hook, relative to its largest bias. It allows 256 roundings,
# since Guide sums over the vocabulary and multiplies by a gain.
_LOGIT_HOOK_RELATIVE_ERROR = 2.0**-15

type Hooks = tuple[Any, ...]


def split_hooks(edit: ConditionEdit) -> tuple[Hooks, Hooks]:
    """The input hooks and the logit hooks. The latter act last, whatever the order in `edit`."""
    assert isinstance(edit, HookEdit)
    logit_hooks = tuple(
        hook
        for hook in edit.hooks
        if type(hook) is Guide or (type(hook) is Swap and hook.edits_every_prediction)
    )
    return tuple(hook for hook in edit.hooks if hook not in logit_hooks), logit_hooks


def is_head_edit(edit: HookEdit) -> bool:
    """Whether `HeadEvaluator` is exact for `edit`. A hook subclass may do anything."""
    input_hooks, _ = split_hooks(edit)
    return all(
        type(hook) in (Steer, Clamp)
        and not hook.layers
        and (hook.edits_every_prediction or callable(hook.where))
        for hook in input_hooks
    )


def needs_sequences(input_hooks: Hooks) -> bool:
    """A user-defined `where` function receives the whole sequence, and may read any position."""
    return not all(isinstance(hook.where, str | Threshold) for hook in input_hooks)


class HeadEvaluator(Evaluator):
    """Its methods also accept edits of only the input hooks, or logit hooks, of a condition."""

    def __init__(self, eval_context: EvaluationContext, conditions: Sequence[Condition]) -> None:
        super().__init__(eval_context, conditions)
        self._hooks = [split_hooks(condition.edit) for condition in conditions]
        self.needs_sequences = any(needs_sequences(hooks) for hooks, _ in self._hooks)

    @cached_property
    def _subspaces(self) -> dict[Hooks, tuple[Float[Tensor, "k d"], Float[Tensor, "k vocab"]]]:
        """For each tuple of input hooks, the basis of its edits and that basis's logit changes."""
        bases = {hooks: _compute_basis(hooks) for hooks, _ in self._hooks if hooks}
        changes, device = self.eval_context.project_vectors(bases), self.eval_context.device
        return {hooks: (basis.to(device), changes[hooks]) for hooks, basis in bases.items()}

    @cached_property
    def _guide_rules(self) -> dict[Guide, GuideRule]:
        guides = [hook for _, hooks in self._hooks for hook in hooks if type(hook) is Guide]
        return self.eval_context.project_vectors(
            {guide: guide.vector[None] for guide in guides},
            convert=lambda changes: GuideRule(changes[0]),
            bytes_per_logit=8 * GuideRule.MAX_VOCAB_TENSOR_COUNT,
        )

    def compute_changes(
        self, chunk: ContextChunk, conditions: Sequence[Condition]
    ) -> Iterator[LogitChange]:
        history, log_p = None, chunk.unedited.log_p
        for condition in conditions:
            input_hooks, logit_hooks = split_hooks(condition.edit)
            if not logit_hooks:
                yield self._compute_input_change(input_hooks, chunk.h, chunk.sequences)
                continue
            history = history or _build_history(chunk.rows)
            edited = self.edit_logits(condition.edit, log_p, chunk.h, history, chunk.sequences)
            yield edited.sub_(log_p)

    def edit_logits(
        self,
        edit: ConditionEdit,
        logits: Float[Tensor, "row vocab"],
        h: Float[Tensor, "row d"],
        history: TokenHistory,
        sequences: Sequence[Tensor] = (),
    ) -> Float[Tensor, "row vocab"]:
        """An edited copy of `logits`, which the unedited model computed from `h`."""
        input_hooks, logit_hooks = split_hooks(edit)
        if input_hooks:
            change = self._compute_input_change(input_hooks, h.double(), sequences)
            logits = change[:, :].add_(logits).to(logits.dtype)
        for hook in logit_hooks:
            strength = _get_strength(hook)
            if type(hook) is Swap:
                logits = hook.apply_shifts(logits, strength * hook.shift.item())
            else:
                rule = self._guide_rules[hook]
                logits = apply_guide_rule(logits[:, None], rule, strength, history)[:, 0]
        return logits

    def _compute_input_change(
        self, hooks: Hooks, h: Float[Tensor, "row d"], sequences: Sequence[Tensor]
    ) -> LowRankChange:
        if needs_sequences(hooks):
            edited = torch.cat([_apply_input_hooks(hooks, row[None].double()) for row in sequences])
        else:
            edited = _apply_input_hooks(hooks, h[:, None])
        basis, basis_changes = self._subspaces[hooks]
        return LowRankChange((edited - h) @ basis.T, basis_changes)

    def _compute_bias(self, hook: Guide | Swap) -> Float[Tensor, " vocab"]:
        """The logit bias that a logit hook applies, before any gating or renormalization."""
        if isinstance(hook, Guide):
            return _get_strength(hook) * self._guide_rules[hook].bias
        device = self.eval_context.device
        tokens, levels = (part.flatten().to(device) for part in (hook.tokens, hook.levels))
        bias = torch.zeros(len(self.eval_context.weight), dtype=torch.float64, device=device)
        scale = _get_strength(hook) * hook.shift.item()
        return bias.index_add_(0, tokens, scale * levels.double())

    def compute_rounding_error(self, edit: ConditionEdit) -> float:
        """How far the live logit hooks may be from the computed ones on equal logits, in nats."""
        _, logit_hooks = split_hooks(edit)
        max_biases = (self._compute_bias(hook).abs().max().item() for hook in logit_hooks)
        return _LOGIT_HOOK_RELATIVE_ERROR * sum(max_biases)

    def compute_signatures(self) -> Float[Tensor, "condition feature"]:
        # A logit hook leaves most tokens unchanged, so a sample of its changes may be all zeros.
        bias_sums = torch.zeros(len(self._hooks), SIGNATURE_SIZE, dtype=torch.float64)
        for row, (_, logit_hooks) in zip(bias_sums, self._hooks, strict=True):
            for hook in logit_hooks:
                blocks = self._compute_bias(hook).cpu().tensor_split(SIGNATURE_SIZE)
                row += torch.stack([block.sum() for block in blocks])
        return torch.cat([super().compute_signatures(), bias_sums], 1)


def _compute_basis(hooks: Hooks) -> Float[Tensor, "k d"]:
    """Orthonormal rows that span every direction in which input hooks can move an activation."""
    directions = [hook.movers if type(hook) is Clamp else hook.vector[None] for hook in hooks]
    return torch.linalg.qr(torch.cat([rows.detach().cpu().double() for rows in directions]).T).Q.T


@torch.no_grad()
def _apply_input_hooks(hooks: Hooks, h: Float[Tensor, "row position d"]) -> Float[Tensor, "row d"]:
    """The edited activations at the last position."""
    for hook in hooks:
        # There is no forward context, and `h` has no padding.
        if hook.where in ("last", "generated"):
            hook = copy.copy(hook)
            hook.where = _select_last_position
        h = hook(h)
    return h[:, -1]


def _select_last_position(h: Float[Tensor, "row position d"]) -> Bool[Tensor, "row position"]:
    row_count, length, _ = h.shape
    return (torch.arange(length) == length - 1).expand(row_count, -1)


def _build_history(rows: TokenRows) -> TokenHistory:
    """The last `HISTORY_LENGTH` tokens of each row, padded on the left."""
    ids = torch.tensor([[-1] * (HISTORY_LENGTH - len(row)) + row[-HISTORY_LENGTH:] for row in rows])
    return TokenHistory(ids.clamp(min=0), ids >= 0)


def _get_strength(hook: Guide | Swap) -> float:
    return hook.strength.item() if isinstance(hook.strength, Tensor) else hook.strength
