"""The search for a matched strength, on responses whose answer is known."""

import math
import random
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
import torch
from pytest import approx

from geomhooks.experiment.matching import (
    MAX_TRIALS,
    UnmatchedError,
    select_next_shift,
    solve_linear_shift,
)
from geomhooks.report.messages import describe_unmatched
from geomhooks.results.schema import UNMATCHED_DEFAULTS, UnmatchedReason
from geomhooks.stats.root_finding import find_converged_shift

STARTS = [(1.0, 2.0, 4.0, 8.0), (1.0,), (-2.0, 0.0, 1.0, 3.0)]


class SearchResult(NamedTuple):
    shift: float | None
    reason: str | None
    trials: int
    tried: dict[float, float]
    columns: dict | None = None


def run_search(response, goal=2.0, start=STARTS[0]):
    """Runs the search loop of `measure_and_match`, and asserts its invariants."""
    tried = {shift: response(shift) for shift in start}
    for trials in range(MAX_TRIALS + 1):
        if (shift := find_converged_shift(tried, goal)) is not None:
            assert abs(tried[shift] - goal) <= max(1e-3 * abs(goal), 1e-9)
            return SearchResult(shift, None, trials, tried)
        try:
            shift = select_next_shift(tried, goal, trials)
        except UnmatchedError as error:
            return SearchResult(
                None, error.columns["reason"], trials, tried, UNMATCHED_DEFAULTS | error.columns
            )
        assert abs(shift) <= 1e12 and shift not in tried
        tried[shift] = response(shift)
    raise AssertionError(f"The search went on past {MAX_TRIALS} trials: {tried}")


def exp(x):
    return math.exp(x) if x < 700 else math.inf


# name: (a response that passes 1 as `x` grows, in a shape set by `u` from 0 to 1; mean trials)
RISING = {
    "linear": (lambda x, u: x, 1),
    "affine": (lambda x, u: x + 8 * u - 4, 1.4),
    "tanh": (lambda x, u: (1.1 + 4 * u) * math.tanh(x), 5),
    "hyperbola": (lambda x, u: (1.1 + 4 * u) * x / (1 + abs(x)), 5.5),
    "normalized": (lambda x, u: (1.1 + 4 * u) * x / math.hypot(1, x), 5.2),
    "logarithm": (lambda x, u: math.asinh(x) * (0.3 + u), 4.8),
    "power": (lambda x, u: math.copysign(abs(x) ** (0.5 + 2.5 * u), x), 3.3),
    "exponential": (lambda x, u: (0.1 + u) * (exp(x) - 1), 6.3),
    "dead zone": (lambda x, u: max(0, x - 4 * u), 4.6),
    "clipped": (lambda x, u: min(x, 1.1 + u), 3.4),
    "bent": (lambda x, u: max(x / 10, x - 4 * u), 5.2),
    "hump": (lambda x, u: (3 + 4 * u) * x / (1 + x * x), 5.6),
}


def iter_searches(name, decades, count=240):
    """With units that are off by up to so many powers of 10, and goals of either sign."""
    rng, (shape, _) = np.random.default_rng(0), RISING[name]
    for index in range(count):
        goal, start = (2.0, 0.5, 2.0, -2.0)[index % 4], STARTS[index % 3]
        scale, u = math.copysign(10 ** rng.uniform(-decades, decades), goal), rng.uniform()
        yield run_search(lambda s, g=goal, k=scale, u=u: g * shape(k * s, u), goal, start)


@pytest.mark.parametrize("name", RISING)
def test_increasing_response_converges_in_few_trials(name):
    assert [result.reason for result in iter_searches(name, decades=1) if result.reason] == []
    assert np.mean([result.trials for result in iter_searches(name, decades=2)]) <= RISING[name][1]


@pytest.mark.parametrize("name", RISING)
def test_search_tolerates_units_off_by_1000(name):
    share = np.mean([result.reason is None for result in iter_searches(name, decades=3)])
    assert share >= (0.88 if name == "exponential" else 0.95)


@pytest.mark.parametrize("scale", [1e-11, 1e-4, 0.04, 25, 1e9])
@pytest.mark.parametrize("start", STARTS)
def test_linear_response_takes_one_trial(scale, start):
    result = run_search(lambda shift: scale * shift, start=start)
    assert (result.shift, result.trials) == (pytest.approx(2 / scale, rel=1e-3), 1)


@pytest.mark.parametrize("power", [0.5, 2, 3])
@pytest.mark.parametrize("scale", [1e-6, 0.3, 1e6])
def test_power_law_takes_one_trial(power, scale):
    assert run_search(lambda shift: (scale * shift) ** power).trials == 1


@pytest.mark.parametrize("name", RISING)
def test_zero_goal_converges(name):
    result = run_search(lambda shift: RISING[name][0](shift, 0.7), goal=0.0)
    assert result.shift is not None and result.trials <= 1


def test_root_before_peak_is_preferred():
    for scale in (0.1, 0.7, 5):
        result = run_search(lambda s, k=scale: 6 * k * s / (1 + (k * s) ** 2))
        assert result.shift * scale == pytest.approx((3 - 5**0.5) / 2, rel=0.01)


def test_peak_between_initial_shifts_is_found():
    result = run_search(lambda shift: 2.3 * math.exp(-((shift - 5.5) ** 2) / 4))
    assert result.shift == pytest.approx(5.5 - 2 * math.log(1.15) ** 0.5, rel=0.01)


@pytest.mark.parametrize("broken", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("wall", [0.05, 1.5, 30])
def test_search_avoids_non_finite_shifts(broken, wall):
    result = run_search(lambda s: 3 * (s / wall) ** 2 + 1e-3 * s if s < wall else broken)
    assert result.shift is not None


def test_search_tolerates_float32_noise():
    rng = np.random.default_rng(0)
    for scale in np.logspace(-2, 2, 30):
        noisy = cache(lambda s, k=scale: 5 * math.tanh(k * s) + rng.normal(0, 1e-5))
        assert run_search(noisy).shift is not None


NOT_REACHED = {"reason": UnmatchedReason.GOAL_NOT_REACHED, "goal": 2}
SKIPPED = {"reason": UnmatchedReason.GOAL_SKIPPED}
# name: (response, expected columns, maximum trials)
UNMATCHABLE = {
    "nothing": (lambda s: 0.0, NOT_REACHED, 5),
    "flat below": (lambda s: 1.0, {"closest_effect": 1}, 5),
    "flat above": (lambda s: 3.0, {"closest_effect": 3}, 5),
    "falling": (lambda s: -s / 3, NOT_REACHED, 2),
    "falling above": (lambda s: 30 - s, NOT_REACHED, 2),
    "levelling off": (lambda s: 1.5 * math.tanh(s), {"closest_effect": approx(1.5, abs=5e-3)}, 6),
    "creeping": (lambda s: 1.5 * s / (1 + abs(s)), {"closest_effect": approx(1.5, abs=5e-3)}, 12),
    "peaked": (lambda s: 9 * s / (9 + s * s), {"closest_effect": approx(1.5, abs=0.5)}, 7),
    "jumping": (
        lambda s: 1.0 if s < 2.5 else 4.0,
        SKIPPED | {"lower_effect": 1, "lower_shift": approx(2.5, abs=0.5)},
        12,
    ),
    "too weak": (
        lambda s: 1e-13 * s,
        {"closest_effect": approx(0.1), "closest_shift": approx(1e12)},
        2,
    ),
    "never finite": (lambda s: math.nan, {"reason": UnmatchedReason.NOT_FINITE}, 1),
    "overflowing": (
        lambda s: s / 10 if s < 6 else math.inf,
        {"non_finite_shift": approx(6.5, abs=0.5)},
        12,
    ),
    "holed": (lambda s: math.nan if 2.5 < s < 3.5 else s / 1.5, {"goal": 2, "trial_count": 12}, 12),
}


def assert_consistent_with_trials(columns, tried, goal):
    """Each number in `columns` is one that a trial showed, and the message quotes it."""
    row = pd.Series(columns)
    message = describe_unmatched(row)
    finite = {shift: effect for shift, effect in tried.items() if math.isfinite(effect)}
    assert (row.reason == UnmatchedReason.NOT_FINITE) == (not finite)
    passes_goal = any(a < b and finite[a] < goal < finite[b] for a in finite for b in finite)
    assert (row.reason == UnmatchedReason.GOAL_SKIPPED) == passes_goal
    if not finite:
        return
    for point in ("lower", "upper") if passes_goal else ("closest",):
        shift, effect = row[f"{point}_shift"], row[f"{point}_effect"]
        assert finite[shift] == effect and f"{effect:.3g} nats at a shift of {shift:.4g}" in message
    if passes_goal:
        assert row.lower_effect <= goal <= row.upper_effect
    else:
        assert abs(row.closest_effect - goal) == min(abs(e - goal) for e in finite.values())
        assert (row.non_finite_shift in tried) == ("not finite" in message) == (finite != tried)
        assert (row.lower_shift, row.upper_shift) == (min(finite), max(finite))
    if row.reason == UnmatchedReason.GOAL_NOT_REACHED:
        assert f"from {min(finite):.4g} to {max(finite):.4g};" in message


@pytest.mark.parametrize("start", STARTS)
@pytest.mark.parametrize("name", UNMATCHABLE)
def test_unmatchable_response_stops_early_with_reason(name, start):
    response, expected, max_trials = UNMATCHABLE[name]
    result = run_search(response, start=start)
    assert {column: result.columns[column] for column in expected} == expected
    assert result.trials <= max_trials
    assert_consistent_with_trials(result.columns, result.tried, goal=2)


def test_random_response_ends_with_match_or_consistent_reason():
    rng = random.Random(0)
    edge_effects = [0.0, 1.0, 3.0, math.nan, math.inf, -math.inf, 1.7e308, -1.7e308, 5e-324]

    def draw_number(edge_values, decades):
        spread = rng.choice([-1, 1]) * 10 ** rng.uniform(-decades, decades)
        return rng.choice([rng.choice(edge_values), rng.uniform(-5, 5), spread])

    for _ in range(2000):
        goal = rng.choice([2.0, -2.0, 0.0, 1e-6, 1e6])
        start = [draw_number([0.0, 1.0, 2.0, 5e-324], 6) for _ in range(rng.randint(1, 4))]
        result = run_search(cache(lambda _: draw_number(edge_effects, 300)), goal, start)
        if result.shift is None:
            assert_consistent_with_trials(result.columns, result.tried, goal)


@pytest.mark.parametrize(
    ("tried", "goal", "expected"),
    [
        ({1: -1.0}, 0.5, 2.0),
        ({0: 3.0}, 2, -1.0),
        ({0: 0.0}, -2, -1.0),
        ({1: 5.0, 2: 5.1, 4: 5.11}, 2, 0.0),
        ({1: 0.5, 2: 0.6, 4: 0.65}, -2, 0.0),
        ({1: math.inf}, -2, 0.0),
    ],
)
def test_fallback_steps_toward_goal_or_zero(tried, goal, expected):
    assert repr(select_next_shift(tried, goal, trial_count=0)) == repr(expected)  # never -0.0


def test_error_reports_smallest_non_finite_shift():
    with pytest.raises(UnmatchedError, match=UnmatchedReason.TRIALS_EXHAUSTED) as caught:
        select_next_shift({1: 1.0, -9: math.nan, 3: math.inf, 5: math.nan}, 2, MAX_TRIALS)
    row = pd.Series(UNMATCHED_DEFAULTS | caught.value.columns)
    assert (row.trial_count, row.non_finite_shift) == (12, 3)
    message = describe_unmatched(row)
    assert message.startswith("12 trials found no shift") and message.endswith("a shift of 3.")


def test_closest_converged_shift_is_selected():
    assert find_converged_shift({1: 1.999, 2: 2.0005, 3: math.nan}, 2) == 2
    assert find_converged_shift({1: 1.997, 2: 2.003}, 2) is None
    assert find_converged_shift({1: 0.0}, 1e-12) is None


@pytest.mark.parametrize(
    ("target", "on_training", "expected"),
    [
        ((0.5, 0.1, 0.9), 1, 4.0),
        ((0.02, 0.01, 0.03), 0.04, 100.0),
        ((0.5, math.nan, math.nan), 1, 4.0),
        ((0.5, 0.1, 0.9), 9.9, 4.0),
        ((0.5, 0.1, 0.9), 10, UnmatchedReason.OVERFIT),
        ((0.5, 0.0, 0.9), 1, UnmatchedReason.INTERVAL_INCLUDES_ZERO),
        ((-0.5, -0.9, 0.0), 1, UnmatchedReason.INTERVAL_INCLUDES_ZERO),
        ((0.0, math.nan, math.nan), 0, UnmatchedReason.INTERVAL_INCLUDES_ZERO),
        ((-0.5, -0.9, -0.1), 1, UnmatchedReason.WRONG_SIGN),
        ((math.nan,) * 3, 1, UnmatchedReason.NO_HELD_OUT_PAIRS),
    ],
)
def test_linear_shift_requires_significant_effect(target, on_training, expected):
    arguments = torch.tensor(target, dtype=torch.float64), on_training, 2.0
    if isinstance(expected, str):
        with pytest.raises(UnmatchedError, match=expected):
            solve_linear_shift(*arguments)
    else:
        assert solve_linear_shift(*arguments) == pytest.approx(expected)
