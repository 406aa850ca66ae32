"""Finds the shift at which an effect equals a goal, one proposal at a time.

Each trial costs a pass over the contexts, which all methods share, so the caller owns the loop.
SciPy's solvers need a bracket, and can't start from earlier trials. This one extrapolates and
interpolates along a line or a power law, which is exact for most edits whatever their units, and
falls back on bisection in log space. It accepts only roots where the effect increases.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

_RELATIVE_TOLERANCE = 1e-3
_ABSOLUTE_TOLERANCE = 1e-9  # In nats, for a goal of 0.
_MAX_SHIFT = 1e12
_GROWTH_FACTOR = 10
# A curve is extrapolated by at most this factor, unless it fits a third trial.
_MAX_EXTRAPOLATION_FACTOR = 30
_MAX_RELATIVE_FIT_ERROR = 0.01
# The search stops after this many trials on a plateau, and near a peak below the goal.
_MAX_PLATEAU_TRIALS, _MAX_PEAK_TRIALS = 4, 6


class Point(NamedTuple):
    shift: float
    effect: float


def find_converged_shift(trials: Mapping[float, float], goal: float) -> float | None:
    """The shift in `trials` whose effect is closest to `goal`, if it is within the tolerance."""
    tolerance = _RELATIVE_TOLERANCE * abs(goal) or _ABSOLUTE_TOLERANCE
    errors = {shift: abs(effect - goal) for shift, effect in trials.items()}
    converged = [shift for shift, error in errors.items() if error <= tolerance]
    return min(converged, key=errors.__getitem__, default=None)


def propose_shift(trials: Mapping[float, float], goal: float, trial_count: int) -> float | None:
    """An untried shift, or None if the search should stop.

    Args:
        trials: The effect of each shift so far, in the order of measurement.
        goal: The effect to reach.
        trial_count: How many of `trials` were proposed by this function.
    """
    sign = -1 if goal < 0 else 1  # The helpers require a non-negative goal.
    points = [Point(sign * shift, sign * effect) for shift, effect in trials.items()]
    finite = [point for point in points if math.isfinite(point.effect)]
    start, shift = _propose_step(finite, abs(goal), trial_count) if finite else (0.0, None)
    if shift is not None:
        shift = max(-_MAX_SHIFT, min(shift, _MAX_SHIFT))
        # Never step across a shift whose effect was not finite.
        for limit in (point.shift for point in points if not math.isfinite(point.effect)):
            if min(start, shift) <= limit <= max(start, shift):
                shift = _compute_log_midpoint(start, limit)
        if sign * shift not in trials:
            return sign * shift + 0.0  # Adding 0.0 removes a negative zero.
    # Every shift so far may have been far too large.
    return 0.0 if min(trials) > 0 or max(trials) < 0 else None


def _propose_step(
    history: Sequence[Point], goal: float, trial_count: int
) -> tuple[float, float | None]:
    """The tried shift to step from, and the shift to step to."""
    points = sorted(history)
    first, last = points[0], points[-1]
    if len(points) == 1:
        shift, effect = first
        if shift * effect > 0:
            return shift, shift * goal / effect
        return shift, shift + math.copysign(abs(shift) or 1, goal - effect)
    for low, high in pairwise(points):
        if low.effect < goal < high.effect:
            return low.shift, _interpolate(low, high, history, goal)
    if first.effect > goal:
        return first.shift, _extrapolate(points, goal, trial_count)
    peak = max(points, key=lambda point: point.effect)
    if last.effect == peak.effect:
        return last.shift, _extrapolate(points[::-1], goal, trial_count)
    if peak != first and peak.effect > 0 and trial_count < _MAX_PEAK_TRIALS:
        # Bisect the side of the peak that spans more orders of magnitude.
        index, shift = points.index(peak), peak.shift
        sides = (_compute_log_midpoint(points[index + step].shift, shift) for step in (-1, 1))
        return shift, max(sides, key=lambda s: abs(s - shift) / (abs(s) + abs(shift) or 1))
    return peak.shift, None


def _interpolate(low: Point, high: Point, history: Sequence[Point], goal: float) -> float:
    """A shift inside the bracket: on a curve while that halves the error, and else the midpoint."""

    def get_error(point: Point) -> float:
        return abs(point.effect - goal)

    *earlier, last = history
    shift, is_good_fit = _solve_curve(sorted(history, key=get_error), goal)
    is_inside = low.shift < shift < high.shift
    if is_good_fit and is_inside:
        return shift
    is_stalled = last in (low, high) and get_error(last) > min(map(get_error, earlier)) / 2
    is_wide = high.shift - low.shift > min(abs(low.shift), abs(high.shift))
    if is_stalled and is_wide:
        return _compute_log_midpoint(low.shift, high.shift)
    return shift if is_inside else _solve_line(low, high, goal)


def _extrapolate(points: Sequence[Point], goal: float, trial_count: int) -> float | None:
    """A shift beyond `points[0]`. The points are sorted by their distance from it."""
    end, inner = points[:2]
    direction = math.copysign(1, end.shift - inner.shift)
    gain, is_toward_zero = direction * (end.effect - inner.effect), direction * end.shift < 0
    if gain > 0:
        shift, is_good_fit = _solve_curve(points, goal)
        if is_good_fit:
            return shift
        if is_toward_zero:
            # Most edits have no effect at 0, so the shift changes sign where the effect does.
            is_near = shift / end.shift > 1 / _MAX_EXTRAPOLATION_FACTOR and end.effect * goal > 0
            return shift if is_near else 0.0
        return direction * min(abs(shift), _MAX_EXTRAPOLATION_FACTOR * (abs(end.shift) or 1))
    if gain == 0 and not is_toward_zero and trial_count < _MAX_PLATEAU_TRIALS:
        return direction * _GROWTH_FACTOR * (abs(end.shift) or 1)
    return None


def _solve_curve(points: Sequence[Point], goal: float) -> tuple[float, bool]:
    """The goal's shift on a curve through the first two points, and whether it fits the third."""
    a, b, *others = points
    if not others:
        return _solve_line(a, b, goal), True
    third = others[0]
    line_error = abs(_solve_line(a, b, third.effect) - third.shift)
    power_law_error = abs(_solve_power_law(a, b, third.effect) - third.shift)
    tolerance = _MAX_RELATIVE_FIT_ERROR * abs(third.shift - b.shift)
    if goal > 0 and power_law_error < line_error:
        return _solve_power_law(a, b, goal), power_law_error < tolerance
    return _solve_line(a, b, goal), line_error < tolerance


def _solve_line(a: Point, b: Point, effect: float) -> float:
    """The shift that has `effect` on the line through `a` and `b`. NaN if the line is flat."""
    rise = b.effect - a.effect
    return a.shift + (effect - a.effect) / rise * (b.shift - a.shift) if rise else math.nan


def _solve_power_law(a: Point, b: Point, effect: float) -> float:
    """`_solve_line` on log-log axes. NaN unless every coordinate is positive."""
    if min(*a, *b, effect) <= 0:
        return math.nan
    log_a, log_b = (Point(math.log(point.shift), math.log(point.effect)) for point in (a, b))
    return math.exp(min(_solve_line(log_a, log_b, math.log(effect)), math.log(_MAX_SHIFT)))


def _compute_log_midpoint(a: float, b: float) -> float:
    """The geometric mean, extended to zero and to opposite signs."""
    if a == 0 or b == 0:
        return (a + b) / _GROWTH_FACTOR
    if (a < 0) != (b < 0):
        return 0.0
    return math.copysign(math.sqrt(a * b), a)
