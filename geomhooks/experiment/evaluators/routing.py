"""Assigns each condition to the cheapest evaluator that is exact for it."""

from collections.abc import Iterable

from geomhooks.experiment.conditions import (
    Condition,
    ConditionEdit,
    ConstantEdit,
    HookEdit,
    LayerEdit,
)
from geomhooks.experiment.evaluators.base import Evaluator, EvaluatorKind
from geomhooks.experiment.evaluators.constant import ConstantEvaluator
from geomhooks.experiment.evaluators.context import EvaluationContext
from geomhooks.experiment.evaluators.forward import ForwardEvaluator
from geomhooks.experiment.evaluators.head import HeadEvaluator, is_head_edit, split_hooks
from geomhooks.experiment.evaluators.layers import LayerEvaluator

_EVALUATOR_TYPES: dict[EvaluatorKind, type[Evaluator]] = {
    EvaluatorKind.CONSTANT: ConstantEvaluator,
    EvaluatorKind.ACTIVATIONS: HeadEvaluator,
    EvaluatorKind.LOGITS: HeadEvaluator,
    EvaluatorKind.LAYERS: LayerEvaluator,
    EvaluatorKind.FORWARD: ForwardEvaluator,
}

type Evaluators = dict[EvaluatorKind, Evaluator]


def classify_edit(edit: ConditionEdit) -> EvaluatorKind:
    if isinstance(edit, ConstantEdit):
        return EvaluatorKind.CONSTANT
    if isinstance(edit, LayerEdit):
        return EvaluatorKind.LAYERS
    if isinstance(edit, HookEdit) and is_head_edit(edit):
        _, logit_hooks = split_hooks(edit)
        return EvaluatorKind.LOGITS if logit_hooks else EvaluatorKind.ACTIVATIONS
    return EvaluatorKind.FORWARD


def create_evaluators(
    eval_context: EvaluationContext, conditions: Iterable[Condition]
) -> Evaluators:
    """One evaluator for each kind of edit among `conditions`, cheapest first."""
    by_kind: dict[EvaluatorKind, list[Condition]] = {kind: [] for kind in EvaluatorKind}
    for condition in conditions:
        by_kind[classify_edit(condition.edit)].append(condition)
    return {
        kind: _EVALUATOR_TYPES[kind](eval_context, members)
        for kind, members in by_kind.items()
        if members
    }
