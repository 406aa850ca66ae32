"""The live check: compares computed effects with forward passes through the real hooks."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from geomhooks.core.errors import GeometryError
from geomhooks.core.tensors import get_matmul_error
from geomhooks.data.tokenization import TokenRows
from geomhooks.experiment.conditions import (
    Condition,
    ConditionEdit,
    ConstantEdit,
    HookEdit,
    apply_edit,
)
from geomhooks.experiment.evaluators.base import Evaluator, EvaluatorKind
from geomhooks.experiment.evaluators.context import (
    LOGIT_TOLERANCE,
    ContextChunk,
    EvaluationContext,
    compute_max_difference,
)
from geomhooks.experiment.evaluators.head import HeadEvaluator, split_hooks
from geomhooks.experiment.evaluators.metrics import Distributions, LowRankChange
from geomhooks.experiment.evaluators.routing import Evaluators
from geomhooks.geometry import RepresentationGeometry
from geomhooks.hooks.steer import Steer
from geomhooks.models.inference import run_model
from geomhooks.models.validation import get_input_device
from geomhooks.stats.bootstrap import create_rng

_MAX_CONSTANT_CONDITIONS = 5
_MAX_TOKENS = 8
_LOW_PRECISION_RELATIVE_ERROR = 0.125


@dataclass
class LiveCheck:
    """Checks the no-op and a sample of each evaluator's conditions, and records the errors."""

    eval_context: EvaluationContext
    geometry: RepresentationGeometry
    seed: int
    _checked_kinds: list[str] = field(default_factory=list)
    # One entry for each comparison, in nats.
    _errors: list[float] = field(default_factory=list)
    _tolerances: list[float] = field(default_factory=list)

    def describe(self) -> dict[str, Any]:
        """The manifest's `live_check`."""
        return {
            "conditions": len(self._errors),
            "evaluators": self._checked_kinds,
            "noop_identical": True,
            "max_difference": max(self._errors, default=0.0),
            "tolerance": max(self._tolerances, default=0.0),
        }

    def run(self, evaluators: Evaluators, rows: TokenRows) -> None:
        """Checks each kind of evaluator once, on the last tokens of the longest `rows`."""
        skipped = {EvaluatorKind.FORWARD, *self._checked_kinds}
        pending = {kind: evaluators[kind] for kind in evaluators if kind not in skipped}
        if not pending:
            return
        rows = sorted(rows, key=len, reverse=True)
        rows = [rows[index % len(rows)] for index in range(_MAX_CONSTANT_CONDITIONS + 1)]
        length = min(_MAX_TOKENS, *map(len, rows))
        chunk = self.eval_context.run_chunk(
            [row[-length:] for row in rows],
            with_sequences=any(evaluator.needs_sequences for evaluator in pending.values()),
            batch_size=len(rows),  # As in the live passes. 8-bit rounding depends on the batch.
        )
        unedited = self._run_model(chunk)
        self._check_unedited(chunk, unedited)
        for kind, evaluator in pending.items():
            conditions = self._sample_conditions(evaluator.conditions)
            if isinstance(evaluator, HeadEvaluator):
                for condition in conditions:
                    self._check_hooks(evaluator, condition, chunk, unedited)
            elif kind is EvaluatorKind.LAYERS:
                for condition in conditions:
                    after = self._run_edited(chunk, condition.edit)
                    tolerance = self.compute_block_rounding_error(after)
                    self._compare(evaluator, condition, chunk, unedited, after, tolerance=tolerance)
            else:
                self._check_constants(evaluator, conditions, chunk, unedited)
            self._checked_kinds.append(str(kind))

    def compute_matmul_error(self, h: Tensor) -> float:
        """A bound on the error of a float32 product of the head with `h`."""
        relative_error = get_matmul_error(self.eval_context.adapter.head.weight.device)
        return relative_error * h.norm(dim=-1).max().item() * self._max_row_norm

    def compute_block_rounding_error(self, logits: Tensor) -> float:
        """A bound on how far `logits` move when the blocks round in a batch of another shape."""
        if not self.eval_context.is_low_precision:
            return LOGIT_TOLERANCE
        return _LOW_PRECISION_RELATIVE_ERROR * logits.abs().max().item()

    @cached_property
    def _max_row_norm(self) -> float:
        return self.eval_context.weight.norm(dim=-1).max().item()

    def _run_model(self, chunk: ContextChunk) -> Float[Tensor, "row vocab"]:
        adapter, ids = self.eval_context.adapter, torch.tensor(chunk.rows)
        mask = torch.ones_like(ids, device=get_input_device(adapter.inner))
        return run_model(adapter, ids, attention_mask=mask)[:, -1].to(self.eval_context.device)

    def _run_edited(self, chunk: ContextChunk, edit: ConditionEdit) -> Float[Tensor, "row vocab"]:
        with apply_edit(edit, self.eval_context):
            return self._run_model(chunk)

    def _sample_conditions(self, conditions: Sequence[Condition]) -> list[Condition]:
        """A random condition with a non-zero shift for each method."""
        order = create_rng(self.seed, "live").permutation(len(conditions)).tolist()
        shuffled = [conditions[i] for i in order if conditions[i].shift] or [conditions[0]]
        sample = list({condition.method: condition for condition in shuffled}.values())
        if isinstance(sample[0].edit, ConstantEdit):  # These fill the rows of one batch.
            return list(dict.fromkeys(sample + shuffled))[:_MAX_CONSTANT_CONDITIONS]
        return sample

    def _check_unedited(self, chunk: ContextChunk, logits: Tensor) -> None:
        """The model's own logits must equal the head's output, up to the rounding of its dtype."""
        error = compute_max_difference(chunk.unedited.log_p, logits)
        eps = max(
            torch.finfo(dtype).eps
            for dtype in (logits.dtype, self.eval_context.adapter.compute_dtype)
        )
        tolerance = eps * logits.abs().max().item() + self.compute_matmul_error(chunk.h)
        if not error <= tolerance:
            raise _create_error(
                f"the model's unedited logits differ from its head's by {error:.3g} nats "
                f"(tolerance {tolerance:.3g})"
            )

    def _check_constants(
        self, evaluator: Evaluator, conditions: list[Condition], chunk: ContextChunk, before: Tensor
    ) -> None:
        """Applies each edit to one row of a single pass. The last row has only zero strengths."""
        edits: list[Any] = [condition.edit for condition in conditions]
        vectors = [self.geometry.intervention(edit.scale * edit.vector) for edit in edits]
        hooks = map(Steer, vectors, torch.eye(len(chunk.rows)))
        after = self._run_edited(chunk, HookEdit(tuple(hooks)))
        if not torch.equal(after[-1].double(), before[-1].double()):
            raise _create_error("an edit of zero changed the logits")
        for row, condition in enumerate(conditions):
            self._compare(evaluator, condition, chunk, before, after, rows=slice(row, row + 1))

    def _check_hooks(
        self, evaluator: HeadEvaluator, condition: Condition, chunk: ContextChunk, before: Tensor
    ) -> None:
        """Checks the input hooks, and then the logit hooks on the logits that they received live.

        Guide amplifies the rounding error of its input, which can be nats in half precision.
        """
        input_edit, logit_edit = map(HookEdit, split_hooks(condition.edit))
        if input_edit.hooks:
            after = self._run_edited(chunk, input_edit)
            self._compare(evaluator, replace(condition, edit=input_edit), chunk, before, after)
            before = after
        if logit_edit.hooks:
            before, after = before.double(), self._run_edited(chunk, condition.edit)
            chunk = replace(chunk, unedited=Distributions(before.clone()))
            condition = replace(condition, edit=logit_edit)
            rounding_error = evaluator.compute_rounding_error(logit_edit)
            self._compare(evaluator, condition, chunk, before, after, tolerance=rounding_error)

    def _compare(
        self,
        evaluator: Evaluator,
        condition: Condition,
        chunk: ContextChunk,
        before: Float[Tensor, "row vocab"],
        after: Float[Tensor, "row vocab"],
        rows: slice = slice(None),
        tolerance: float = 0.0,
    ) -> None:
        """Raises unless the computed logit change and KL match those from `before` to `after`."""
        (change,) = evaluator.compute_changes(chunk, [condition])
        (measured,) = evaluator.measure(chunk, [condition], condition.split.pairs)
        live_change, log_p = after[rows].double() - before[rows], chunk.unedited.log_p[rows]
        live_kl = (log_p + live_change).logsumexp(-1) - (log_p.exp() * live_change).sum(-1)
        # An error of e in every logit changes the KL by at most 2e.
        kl_error = (live_kl - measured.effects.kl[rows]).abs().max().item() / 2
        error = max(compute_max_difference(change[rows, :], live_change), kl_error)

        # Whatever the model's dtype, an edit reaches the logits in at least float32.
        max_logit = max(logits[rows].abs().max().item() for logits in (before, after))
        tolerance += 4 * torch.finfo(torch.float32).eps * max_logit
        if isinstance(change, LowRankChange):
            tolerance += self.compute_matmul_error(change.coefficients[rows])
        if before.dtype.itemsize >= 4:  # Each pass then rounds its own product with all of `h`.
            tolerance += self.compute_matmul_error(chunk.h[rows])
        if not error <= tolerance:
            raise _create_error(
                f"the live effect of {condition.method!r} at a shift of {condition.shift:g} "
                f"differs from the computed one by {error:.3g} nats (tolerance {tolerance:.3g})"
            )
        self._errors.append(error)
        self._tolerances.append(tolerance)


def _create_error(cause: str) -> GeometryError:
    return GeometryError(
        f"The live check failed: {cause}. Remove any hook that changes the logits or makes the "
        "model random."
    )
