"""Fits methods, and turns them into conditions: one edit, from one fold, at one shift."""

import copy
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from geomhooks.core.concepts import build_concept
from geomhooks.core.directions import Threshold
from geomhooks.core.errors import GeometryError, format_list
from geomhooks.experiment.evaluators.context import EvaluationContext
from geomhooks.experiment.fold import Fold
from geomhooks.experiment.methods import PROMPT, REGISTRY, FitResult, Method
from geomhooks.experiment.splits import Split
from geomhooks.geometry import RepresentationGeometry
from geomhooks.hooks.base import Hook
from geomhooks.hooks.handle import HookHandle, attach_thread_local
from geomhooks.hooks.steer import Steer
from geomhooks.models.blocks import Layers
from geomhooks.results.schema import HEAD_SITE
from geomhooks.stats.bootstrap import create_rng


@dataclass(frozen=True, eq=False)
class ConstantEdit:
    """Adds `scale * vector` to the head's input, in every context."""

    vector: Float[Tensor, " d"]
    scale: float


@dataclass(frozen=True, eq=False)
class HookEdit:
    """Attaches `hooks`, in order."""

    hooks: tuple[Hook, ...]


@dataclass(frozen=True, eq=False)
class LayerEdit(HookEdit):
    """One `Steer` at layers, whose `where` is about token indices. Such edits can share a batch."""

    hooks: tuple[Steer]


@dataclass(frozen=True, eq=False)
class ExternalEdit:
    """A user-defined context manager. Most are single-use, so each use calls `create` again."""

    create: Callable[[], AbstractContextManager[Any]]


type ConditionEdit = ConstantEdit | HookEdit | ExternalEdit


def apply_edit(edit: ConditionEdit, eval_context: EvaluationContext) -> AbstractContextManager[Any]:
    """A context manager inside which the model has `edit`, which must not be a `ConstantEdit`."""
    if isinstance(edit, ExternalEdit):
        return edit.create()
    assert isinstance(edit, HookEdit)
    return attach_thread_local(eval_context.adapter.model, *edit.hooks)


@dataclass(frozen=True, eq=False)
class Condition:
    """The edit that `method` makes at `shift`, fitted on one fold of `split`."""

    method: str
    shift: float
    split: Split
    fold: int
    edit: ConditionEdit
    instruction: str | None = None  # What is added to each context

    @property
    def test(self) -> Bool[Tensor, " pair"]:
        return self.split.test[self.fold]

    @cached_property
    def held_out_tokens(self) -> list[Int[Tensor, " token"]]:
        return self.split.get_held_out_tokens(self.fold)


@dataclass(frozen=True, eq=False)
class ConditionGroup:
    """A method's conditions at one shift, by fold and then draw. Their mean is one table row."""

    fitted: "FittedMethod" = field(repr=False)
    shift: float
    conditions: tuple[Condition, ...]

    @property
    def split(self) -> Split:
        return self.fitted.split

    @cached_property
    def is_constant(self) -> bool:
        return all(isinstance(condition.edit, ConstantEdit) for condition in self.conditions)

    @property
    def sites(self) -> list[int | str]:
        """The blocks that it edits, and "head". It is empty if none is known."""
        edit = self.conditions[0].edit
        if self.fitted.method is REGISTRY[PROMPT]:
            return []
        if isinstance(edit, ConstantEdit):
            return [HEAD_SITE]
        hooks = edit.hooks if isinstance(edit, HookEdit) else ()
        layers = sorted({layer for hook in hooks for layer in hook.layers})
        return [*layers, *{HEAD_SITE for hook in hooks if hook.runs_at_head}]


@dataclass(frozen=True, eq=False)
class FittedMethod:
    """A method on one concept. `fits` has the result of `method.fit` for each of `folds`.

    A prompted method has each fold's instruction in `instructions`.
    """

    method: Method
    split: Split
    eval_context: EvaluationContext
    folds: Sequence[Fold]
    fits: Sequence[FitResult]
    instructions: Sequence[str] = ()

    @property
    def is_linear(self) -> bool:
        """Whether its edits are fixed vectors times the shift."""
        return isinstance(self.fits[0], Tensor)

    @property
    def needs_replay(self) -> bool:
        """Whether the shift search or `found_share` will iterate over the contexts again."""
        return not self.is_linear or bool(self.folds[0].expansions)

    @property
    def source_contexts(self) -> set[int]:
        """Digests of the contexts that its edits so far were built from."""
        return {digest for fold in self.folds for digest in fold.source_contexts}

    def create_group(self, shift: float) -> ConditionGroup:
        """Creates its conditions at `shift`."""
        name, conditions = self.method.name, []
        for index, (fold, fit) in enumerate(zip(self.folds, self.fits, strict=True)):
            edits: list[ConditionEdit]
            if isinstance(fit, Tensor):
                edits = [ConstantEdit(vector, shift) for vector in fit]
            else:
                draws = fit if isinstance(fit, list) else [fit]
                edits = [self._create_edit(fold, partial(draw, shift)) for draw in draws]
            instruction = self.instructions[index] if self.instructions else None
            conditions += [Condition(name, shift, self.split, index, e, instruction) for e in edits]
        if any(isinstance(condition.edit, ExternalEdit) for condition in conditions):
            before, after = self.eval_context.run_initial_probe(), self.eval_context.run_probe()
            self.eval_context.require_restored(before, after, [name])
        return ConditionGroup(self, shift, tuple(conditions))

    def _create_edit(self, fold: Fold, create: Callable[[], Any]) -> ConditionEdit:
        """Calls `create` once, to validate its result and to select the type of edit."""
        result = create()
        hooks = list(result) if isinstance(result, list | tuple) else [result]
        if hooks and all(isinstance(hook, Hook) for hook in hooks):
            self._validate_hooks(fold, hooks)
            if _is_layer_steer(hooks) and not self.eval_context.adapter.has_virtual_tokens:
                return LayerEdit((_copy_hook(hooks[0]),))
            return _merge_constant_hooks(hooks) or HookEdit(tuple(map(_copy_hook, hooks)))
        if not isinstance(result, AbstractContextManager):
            raise GeometryError(
                f"edits[{self.method.name!r}] returned {result!r:.80}. It must return a hook such "
                "as Steer(vector), a list of hooks, or a context manager that edits the model."
            )
        # Some, such as attach(...), take effect on creation, and only exiting undoes that.
        with result:
            self._validate_hooks(fold, result.hooks if isinstance(result, HookHandle) else ())
        return ExternalEdit(create)

    def _validate_hooks(self, fold: Fold, hooks: Sequence[Hook]) -> None:
        name = self.method.name
        for hook in hooks:
            self.eval_context.adapter.require_bases(hook.bases, f"Method {name!r}")
            for vectors in hook.layer_vectors:
                vectors.require_model(self.eval_context.adapter)
            if hook.is_edit:
                fold.check_source(hook, hook.source_tokens, name)
            where, strength = getattr(hook, "where", None), getattr(hook, "strength", None)
            if isinstance(where, Threshold):
                fold.source_contexts.update(where.direction.measurement.contexts)
            if isinstance(where, Tensor) or getattr(strength, "ndim", 0) > 0:
                raise GeometryError(
                    f"Method {name!r} has a per-row strength or a position mask, but an experiment "
                    "makes its own batches. Pass a scalar strength, and a function for where=."
                )


def _is_layer_steer(hooks: Sequence[Hook]) -> bool:
    hook, *others = hooks
    is_steer = type(hook) is Steer and bool(hook.layers) and not others
    return is_steer and isinstance(hook.where, str | tuple | slice)


def _merge_constant_hooks(hooks: Sequence[Hook]) -> ConstantEdit | None:
    """The sum of `hooks`, if all are a `Steer` that always edits the measured, last position."""
    steers = [hook for hook in hooks if type(hook) is Steer and hook.edits_every_prediction]
    if len(steers) < len(hooks):
        return None
    vectors = [(steer.strength * steer.vector.double()).detach().cpu() for steer in steers]
    return ConstantEdit(sum(vectors[1:], vectors[0]), 1.0)


def _copy_hook[T: Hook](hook: T) -> T:
    """A deep copy, since an edit function may mutate and return the same hook at each call."""
    # deepcopy rejects non-leaf tensors, and `where` may be a bound method of a large object.
    tensors = [
        value for value in (*hook.buffers(), *vars(hook).values()) if isinstance(value, Tensor)
    ]
    memo: dict[int, Any] = {id(tensor): tensor.detach() for tensor in tensors if not tensor.is_leaf}
    shared = (getattr(hook, "where", None), *hook.layer_vectors)
    return copy.deepcopy(hook, memo | {id(value): value for value in shared})


@dataclass(frozen=True)
class MethodFitter:
    """Fits `methods` on a concept's training pairs."""

    eval_context: EvaluationContext
    geometry: RepresentationGeometry
    methods: Sequence[Method]
    draws: int
    seed: int
    layers: Layers = None
    chat_arguments: dict[str, Any] | None = None

    def fit(self, split: Split, rng_label: object = None) -> list[FittedMethod]:
        """Fits each method that accepts the concept. `rng_label` overrides the fold's index."""
        concepts = self._build_concepts(split)
        tokens = (torch.cat(split.get_held_out_tokens(index)) for index in range(len(concepts)))
        held_out = [frozenset(ids.tolist()) for ids in tokens]
        caches: list[dict[str, Any]] = [{} for _ in concepts]
        fitted_methods = []
        for method in self.methods:
            if split.concept_kind not in method.concept_kinds:
                continue
            folds = [
                Fold(
                    model=self.eval_context.adapter.model,
                    tokenizer=self.eval_context.tokenizer,
                    geometry=self.geometry,
                    concept=concept,
                    held_out=held_out[index],
                    draws=self.draws,
                    rng=create_rng(self.seed, method.name, split.name, rng_label or index),
                    layers=self.layers,
                    cache=caches[index],
                    chat_arguments=self.chat_arguments,
                )
                for index, concept in enumerate(concepts)
            ]
            results = (method.fit(fold) for fold in folds)
            fits = [self._validate_fit(method, fit) for fit in results if fit is not None]
            if len(fits) == len(folds):
                fitted_methods.append(FittedMethod(method, split, self.eval_context, folds, fits))
        if not all(fitted.is_linear for fitted in fitted_methods):
            self.eval_context.run_initial_probe()  # Record it before any edit function runs.
        return fitted_methods

    def _validate_fit(self, method: Method, fit: Any) -> FitResult:
        shape = (self.geometry.basis.d_model,)
        is_vectors = (
            isinstance(fit, Tensor) and fit.shape[1:] == shape and fit.dtype == torch.float64
        )
        is_function = callable(fit) and not isinstance(fit, Hook)
        if not (is_vectors or is_function or isinstance(fit, list)):
            raise GeometryError(
                f"The fit of {method.name!r} must return a float64 tensor [draw, {shape[0]}] "
                f"or a function from the shift to hooks, not {fit!r:.80}."
            )
        return fit

    def fit_all(self, splits: Iterable[Split]) -> list[FittedMethod]:
        """Fits on each of `splits`, and raises if no method applies to any."""
        if not (fitted_methods := [fitted for split in splits for fitted in self.fit(split)]):
            raise GeometryError(
                f"None of the methods [{format_list(m.name for m in self.methods)}] has an edit "
                "for any of the concepts. Name other methods, or give vectors for these concepts."
            )
        return fitted_methods

    def _build_concepts(self, split: Split) -> list[Any]:
        """The training concept of each fold."""
        if split.concepts:
            return list(split.concepts)
        geometry = self.geometry
        by_fold = ([(lo, hi) for lo, hi in split.pairs[train].tolist()] for train in split.train)
        return [
            build_concept(geometry, pairs, split.name, geometry.tokenizer_json, geometry.spell)
            for pairs in by_fold
        ]
