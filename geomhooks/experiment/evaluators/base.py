"""The evaluator interface."""

from collections.abc import Iterator, Sequence
from enum import StrEnum, auto
from functools import cached_property
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from geomhooks.experiment.conditions import Condition
from geomhooks.experiment.evaluators.context import ContextChunk, EvaluationContext
from geomhooks.experiment.evaluators.metrics import (
    ConceptTokens,
    Effects,
    LogitChange,
    compute_effects,
)
from geomhooks.experiment.splits import Split

SIGNATURE_SIZE = 16


class EvaluatorKind(StrEnum):
    """The values of the `evaluator` column, cheapest first."""

    CONSTANT = auto()
    ACTIVATIONS = auto()
    LOGITS = auto()
    LAYERS = auto()
    FORWARD = auto()


class ConditionEffects(NamedTuple):
    """One condition's effects on one chunk of contexts."""

    condition: Condition
    effects: Effects
    # None for a constant edit, whose gap changes do not depend on the context.
    gap_changes: Float[Tensor, "context pair"] | None


class Evaluator:
    """Computes the effects of a fixed list of conditions. Subclasses define `compute_changes`."""

    needs_sequences = False  # Whether it reads `ContextChunk.sequences`.

    def __init__(self, eval_context: EvaluationContext, conditions: Sequence[Condition]) -> None:
        self.eval_context, self.conditions = eval_context, conditions
        self.distinct_count = len(conditions)

    def compute_changes(
        self, chunk: ContextChunk, conditions: Sequence[Condition]
    ) -> Iterator[LogitChange]:
        """Yields what each condition adds to each context's next-token logits."""
        raise NotImplementedError

    @cached_property
    def _concept_tokens(self) -> dict[Split, ConceptTokens]:
        splits = dict.fromkeys(condition.split for condition in self.conditions)
        return {split: ConceptTokens(split.pairs, self.eval_context.device) for split in splits}

    def measure(
        self, chunk: ContextChunk, conditions: Sequence[Condition], pairs: Int[Tensor, "pair 2"]
    ) -> Iterator[ConditionEffects]:
        """Yields the effects of one concept's `conditions`, with the gap changes of `pairs`."""
        lo, hi = pairs.to(self.eval_context.device).T
        changes = self.compute_changes(chunk, conditions)
        for condition, change in zip(conditions, changes, strict=True):
            concept = self._concept_tokens[condition.split]
            effects = compute_effects(change, chunk.unedited, concept, condition.test)
            yield ConditionEffects(condition, effects, change[:, hi].double() - change[:, lo])

    def compute_signatures(self) -> Float[Tensor, "condition feature"]:
        """A short vector for each condition, by which processes compare their edits."""
        eval_context = self.eval_context
        tokens = slice(None, None, max(1, len(eval_context.weight) // SIGNATURE_SIZE))
        chunk = eval_context.run_chunk(eval_context.probe, with_sequences=self.needs_sequences)
        changes = self.compute_changes(chunk, self.conditions)
        return torch.cat([change[:, tokens].double().cpu() for change in changes])
