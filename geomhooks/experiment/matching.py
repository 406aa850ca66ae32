"""Measures each method at the requested shifts, and at the shift that gives `matched_effect`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean

from torch import Tensor

from geomhooks.core.errors import summarize_error
from geomhooks.experiment.aggregation import Aggregator
from geomhooks.experiment.conditions import ConditionGroup, FittedMethod
from geomhooks.experiment.context_effects import GroupEffects
from geomhooks.experiment.pair_effects import PairEffects
from geomhooks.results.schema import Role, UnmatchedReason
from geomhooks.stats.bootstrap import Interval
from geomhooks.stats.root_finding import Point, find_converged_shift, propose_shift

MAX_TRIALS = 12
# A vector is overfitted if its training effect is at least this multiple of its held-out effect.
_OVERFIT_RATIO = 20


class UnmatchedError(Exception):
    """No shift gives the matched effect. `columns` has the values for the `unmatched` table."""

    def __init__(self, reason: UnmatchedReason, **columns: float | str) -> None:
        super().__init__(reason)
        self.columns = {"reason": str(reason), **columns}


@dataclass
class MethodResult:
    """The measurements of one method on one concept.

    Attributes:
        fitted: The method and the concept.
        shifts: The shifts of its rows in `summary`.
        linear_effects: For a linear method, the effects on pairs at a shift of 1.
        by_shift: The effects at every measured shift, in the order of measurement.
        matched_shift: The shift that gives the matched effect, once it is found.
        unmatched_columns: Why there is no such shift, once that is known.
    """

    fitted: FittedMethod
    shifts: Sequence[float]
    linear_effects: PairEffects | None
    by_shift: dict[float, GroupEffects] = field(default_factory=dict)
    matched_shift: float | None = None
    unmatched_columns: dict[str, float | str] | None = None

    @property
    def matched(self) -> GroupEffects | None:
        return None if self.matched_shift is None else self.by_shift[self.matched_shift]

    @property
    def unit_effects(self) -> PairEffects:
        """The effects on pairs at a shift of 1."""
        return self.linear_effects or self.by_shift[1.0].on_pairs

    @property
    def changes_nothing(self) -> bool:
        return all(effects.on_contexts.size == 0 for effects in self.by_shift.values())


def measure_and_match(
    fitted_methods: Sequence[FittedMethod],
    shifts: Sequence[float],
    goal: float,
    aggregator: Aggregator,
) -> list[MethodResult]:
    """Searches for all matched shifts together, so that each trial is one pass for all methods."""
    results = {
        fitted: MethodResult(
            fitted,
            shifts=[0.0] if fitted.method.role is Role.BASELINE else shifts,
            linear_effects=aggregator.linear_effects.get(fitted),
        )
        for fitted in fitted_methods
    }
    groups = [group for result in results.values() for group in _start_search(result, goal)]
    trial_count = 0
    while groups:
        for effects in aggregator.measure(groups):
            results[effects.group.fitted].by_shift[effects.group.shift] = effects
        groups = [g for r in results.values() if (g := _continue_search(r, goal, trial_count))]
        trial_count += 1
    return list(results.values())


def _start_search(result: MethodResult, goal: float) -> list[ConditionGroup]:
    """The groups of the first pass. A linear method's matched shift is already known."""
    fitted, shifts = result.fitted, list(result.shifts)
    try:
        if not fitted.method.aimed:
            raise UnmatchedError(UnmatchedReason.NOT_AIMED)
        if not fitted.split.test.any():
            raise UnmatchedError(UnmatchedReason.NO_HELD_OUT_PAIRS)
        if fitted.is_linear:
            target, training_effect = result.unit_effects.target, _compute_training_effect(fitted)
            result.matched_shift = solve_linear_shift(target, training_effect, goal)
            shifts.append(result.matched_shift)
    except UnmatchedError as error:
        result.unmatched_columns = error.columns
    if not fitted.is_linear:
        shifts.append(1.0)
    return [fitted.create_group(shift) for shift in dict.fromkeys(shifts)]


def _continue_search(result: MethodResult, goal: float, trial_count: int) -> ConditionGroup | None:
    """The group of the next trial, or None once `result` is matched or unmatched."""
    if result.matched_shift is not None or result.unmatched_columns is not None:
        return None
    targets = {shift: effects.on_pairs.target for shift, effects in result.by_shift.items()}
    trials = {shift: target[0].item() for shift, target in targets.items()}
    try:
        if result.changes_nothing:
            raise UnmatchedError(UnmatchedReason.CHANGES_NOTHING)
        if (shift := find_converged_shift(trials, goal)) is None:
            return _create_trial(result.fitted, select_next_shift(trials, goal, trial_count))
        if goal:
            _require_positive(targets[shift] * goal)
        result.matched_shift = shift
    except UnmatchedError as error:
        result.unmatched_columns = error.columns
    return None


def _create_trial(fitted: FittedMethod, shift: float) -> ConditionGroup:
    try:
        return fitted.create_group(shift)
    except (ValueError, ArithmeticError, AssertionError) as error:
        # The user did not request this shift, so rejecting it must not abort the run.
        raise UnmatchedError(
            UnmatchedReason.SHIFT_REFUSED, refused_shift=shift, detail=summarize_error(error)
        ) from error


def _compute_training_effect(fitted: FittedMethod) -> float:
    return fmean(
        (fold.concept.measurement.raw @ vector).item()
        for fold, vectors in zip(fitted.folds, fitted.fits, strict=True)
        if isinstance(vectors, Tensor)
        for vector in vectors
    )


def _require_positive(effect: Interval) -> None:
    """Raises unless the estimate is positive, and its interval, if it has one, excludes zero."""
    estimate, *bounds = effect.tolist()
    if math.isnan(estimate):
        raise UnmatchedError(UnmatchedReason.NO_HELD_OUT_PAIRS)
    if min(bounds) <= 0 <= max(bounds) or estimate == 0:
        raise UnmatchedError(UnmatchedReason.INTERVAL_INCLUDES_ZERO)
    if estimate < 0:
        raise UnmatchedError(UnmatchedReason.WRONG_SIGN)


def solve_linear_shift(target: Interval, training_effect: float, goal: float) -> float:
    """A vector's matched shift, from its held-out and training effects at a shift of 1."""
    _require_positive(target)
    effect = target[0].item()
    if effect * _OVERFIT_RATIO <= training_effect:
        raise UnmatchedError(UnmatchedReason.OVERFIT)
    return goal / effect


def select_next_shift(trials: Mapping[float, float], goal: float, trial_count: int) -> float:
    """The next shift to try, given `trials`, which maps the shifts so far to their effects.

    If there is none, the error's `lower` and `upper` are the trials that bracket `goal`, or else
    the outermost trials with finite effects.
    """
    is_exhausted = trial_count >= MAX_TRIALS
    if not is_exhausted and (shift := propose_shift(trials, goal, trial_count)) is not None:
        return shift
    points = sorted(Point(*trial) for trial in trials.items() if math.isfinite(trial[1]))
    if not points:
        raise UnmatchedError(UnmatchedReason.NOT_FINITE)
    columns = {"goal": goal, "trial_count": trial_count}
    for lower, upper in pairwise(points):
        if lower.effect < goal < upper.effect:
            columns |= _to_columns(lower=lower, upper=upper)
            raise UnmatchedError(UnmatchedReason.GOAL_SKIPPED, **columns)
    closest = min(points, key=lambda point: abs(point.effect - goal))
    columns |= _to_columns(lower=points[0], upper=points[-1], closest=closest)
    non_finite = [shift for shift, effect in trials.items() if not math.isfinite(effect)]
    columns["non_finite_shift"] = min(non_finite, key=abs, default=math.nan)
    reason = UnmatchedReason.TRIALS_EXHAUSTED if is_exhausted else UnmatchedReason.GOAL_NOT_REACHED
    raise UnmatchedError(reason, **columns)


def _to_columns(**points: Point) -> dict[str, float]:
    return {
        f"{name}_{coordinate}": value
        for name, point in points.items()
        for coordinate, value in point._asdict().items()
    }
