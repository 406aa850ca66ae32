"""Computes the edited logits of a decoding step, for edits at the head and at layers."""

from collections.abc import Sequence
from enum import Enum, auto
from itertools import groupby
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from geomhooks.experiment.conditions import Condition, ConstantEdit, HookEdit, LayerEdit
from geomhooks.experiment.evaluators.context import EvaluationContext
from geomhooks.experiment.evaluators.head import (
    HeadEvaluator,
    is_head_edit,
    needs_sequences,
    split_hooks,
)
from geomhooks.experiment.evaluators.layers import RowSteering, get_steer
from geomhooks.hooks.base import forbid_edits
from geomhooks.models.decoding import Decoder
from geomhooks.models.forward_context import TokenHistory
from geomhooks.models.inference import apply_head


class DecodingState(NamedTuple):
    """The unedited model's state at the last token of each text."""

    h: Float[Tensor, "text d"]
    logits: Float[Tensor, "text vocab"]
    tokens: Int[Tensor, "text length"]
    mask: Bool[Tensor, "text length"]


class HeadEditor:
    """Applies those of `conditions` that depend only on a `DecodingState`."""

    def __init__(self, eval_context: EvaluationContext, conditions: Sequence[Condition]) -> None:
        self.conditions = [
            condition for condition in conditions if select_decoder(condition) is DecoderKind.HEAD
        ]
        self._indices = {condition: index for index, condition in enumerate(self.conditions)}
        with_hooks = [c for c in self.conditions if isinstance(c.edit, HookEdit)]
        self._evaluator = HeadEvaluator(eval_context, with_hooks)
        dtype = torch.promote_types(eval_context.weight.dtype, torch.float32)
        self._biases = eval_context.project_vectors(
            {c: c.edit.vector[None] for c in conditions if isinstance(c.edit, ConstantEdit)},
            convert=lambda changes: changes[0].to(dtype),
            bytes_per_logit=12,
        )

    def get_index(self, condition: Condition) -> int:
        """The condition's index in `conditions`."""
        return self._indices[condition]

    def compute_rounding_error(self, condition: Condition) -> float:
        """How far the condition's live logit hooks may be from the computed ones, in nats."""
        is_constant = isinstance(condition.edit, ConstantEdit)
        return 0.0 if is_constant else self._evaluator.compute_rounding_error(condition.edit)

    def apply(
        self, conditions: Sequence[Condition], state: DecodingState
    ) -> Float[Tensor, "text vocab"]:
        """Edits `state.logits` in place. `conditions` has one entry for each text."""
        start = 0
        for condition, repeats in groupby(conditions):
            edit, stop = condition.edit, start + len(list(repeats))
            h, logits, tokens, mask = (tensor[start:stop] for tensor in state)
            if isinstance(edit, ConstantEdit):
                logits.add_(self._biases[condition], alpha=edit.scale)
            else:
                history = TokenHistory(tokens, mask)
                logits.copy_(self._evaluator.edit_logits(edit, logits, h, history))
            start = stop
        return state.logits

    def extend(self, tokens: Int[Tensor, " text"], continues: Bool[Tensor, " text"]) -> None:
        """Does nothing, since an edit at the head keeps no state."""


class DecoderKind(Enum):
    """How a condition's texts are decoded. decoding.py describes each."""

    HEAD = auto()
    LAYERS = auto()
    SEPARATE = auto()


def select_decoder(condition: Condition) -> DecoderKind:
    edit = condition.edit
    if isinstance(edit, LayerEdit):
        return DecoderKind.LAYERS
    is_head = isinstance(edit, ConstantEdit) or (
        isinstance(edit, HookEdit)
        and is_head_edit(edit)
        and not needs_sequences(split_hooks(edit)[0])
    )
    return DecoderKind.HEAD if is_head else DecoderKind.SEPARATE


class SteeredDecoder:
    """Decodes each text under its own `LayerEdit`. Those reach the cache, so no row is shared."""

    def __init__(
        self,
        eval_context: EvaluationContext,
        conditions: Sequence[Condition],
        prompts: list[list[int]],
        new_tokens: int,
    ) -> None:
        indices = {condition: i for i, condition in enumerate(dict.fromkeys(conditions))}
        self._eval_context = eval_context
        self._decoder = Decoder(eval_context.adapter, prompts, new_tokens)
        self._steering = RowSteering(eval_context, list(map(get_steer, indices)))
        self._steer_indices = torch.tensor([indices[condition] for condition in conditions])
        self._prompt_lengths = torch.tensor([[len(prompt)] for prompt in prompts])
        self._pending_logits = torch.empty(0)

    def apply(
        self, conditions: Sequence[Condition], state: DecodingState
    ) -> Float[Tensor, "text vocab"]:
        """The logits of the next `len(conditions)` texts. A step's first call computes all."""
        if not len(self._pending_logits):
            self._pending_logits = self._compute_logits()
        logits, self._pending_logits = self._pending_logits.tensor_split([len(conditions)])
        return logits

    def _compute_logits(self) -> Float[Tensor, "text vocab"]:
        positions = self._decoder.mask.cpu().cumsum(1) - 1
        with (
            forbid_edits("Experiment.generate"),
            self._steering.apply(self._steer_indices, positions, self._prompt_lengths),
        ):
            h = self._decoder.compute_head_input()
        return apply_head(self._eval_context.adapter.head, h).to(self._eval_context.device)

    def extend(self, tokens: Int[Tensor, " text"], continues: Bool[Tensor, " text"]) -> None:
        """Adds a token to each text that `continues`, and drops the others."""
        self._decoder.extend(tokens[continues], parents=continues.nonzero()[:, 0])
        self._steer_indices = self._steer_indices[continues]
        self._prompt_lengths = self._prompt_lengths[continues]
