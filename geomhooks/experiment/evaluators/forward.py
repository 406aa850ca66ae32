"""Evaluates arbitrary edits with forward passes, against unedited passes on the same batches."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from torch import Tensor

from geomhooks.core.errors import GeometryError
from geomhooks.data.tokenization import TokenRows
from geomhooks.experiment.conditions import Condition, apply_edit
from geomhooks.experiment.evaluators.base import Evaluator
from geomhooks.experiment.evaluators.context import (
    LOGIT_TOLERANCE,
    ContextChunk,
    compute_max_difference,
)
from geomhooks.experiment.evaluators.metrics import LogitChange


class ForwardEvaluator(Evaluator):
    def compute_changes(
        self, chunk: ContextChunk, conditions: Sequence[Condition]
    ) -> Iterator[LogitChange]:
        eval_context, longest = self.eval_context, [max(chunk.rows, key=len)]
        before = eval_context.run_baseline(longest, last_only=True).logits
        # Each method is tested at its largest shift, where a difference is most visible.
        by_size = sorted(conditions, key=lambda condition: abs(condition.shift))
        largest = {(condition.split, condition.method): condition for condition in by_size}
        modes = {key: self._allows_last_only(c, longest) for key, c in largest.items()}
        for last_only in set(modes.values()).difference(chunk.baselines):
            chunk.baselines[last_only] = eval_context.run_baseline(chunk.rows, last_only)
        for condition in conditions:
            last_only = modes[condition.split, condition.method]
            edited = self._run_edited(condition, chunk.rows, last_only)
            yield edited.sub_(chunk.baselines[last_only].logits)
        methods = list(dict.fromkeys(condition.method for condition in conditions))
        after = eval_context.run_model(longest, last_only=True)
        eval_context.require_restored(before, after, methods)

    def _run_edited(self, condition: Condition, rows: TokenRows, last_only: bool) -> Tensor:
        with apply_edit(condition.edit, self.eval_context):
            return self.eval_context.run_model(rows, last_only)

    def _allows_last_only(self, condition: Condition, rows: TokenRows) -> bool:
        """Whether the edit's effect is the same if the head receives only the last position."""
        expected = self._run_edited(condition, rows, last_only=False)

        def compute_error(last_only: bool) -> float:
            return compute_max_difference(expected, self._run_edited(condition, rows, last_only))

        # The full pass succeeded, so an exception means that the edit indexes other positions.
        with suppress(IndexError, RuntimeError, ValueError):
            if compute_error(last_only=True) <= LOGIT_TOLERANCE:
                return True
        if compute_error(last_only=False) > LOGIT_TOLERANCE:
            raise GeometryError(
                f"The edit {condition.method!r} differs between calls with the same concept and "
                "shift. If it draws random numbers, seed them inside the function."
            )
        return False
