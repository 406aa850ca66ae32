"""The intervals of docs/statistics.md by brute force, with random numbers of their own."""

import itertools
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy import stats

from tests.experiment import oracle

RESAMPLES = 4000
PERCENTILES = [2.5, 50, 97.5]


@dataclass(eq=False)
class Bound:
    """Equal to any bound whose distance from the estimate is within Monte Carlo error of its own.

    From 999 resamples that distance has a standard error of about 6%.
    """

    estimate: float
    value: float

    def __eq__(self, actual):
        if np.isnan(self.value) or np.isnan(actual):
            return np.isnan(self.value) and np.isnan(actual)
        return abs(actual - self.value) <= 0.25 * abs(self.value - self.estimate) + 1e-9


@cache
def draw_unit_weights(units, purpose):
    """[resample, unit], independent for each purpose."""
    rng = np.random.default_rng(list(purpose.encode()))
    return rng.standard_exponential((RESAMPLES, units))


def count_distinct_contexts(study):
    return len(set(map(tuple, study.contexts)))


@cache
def draw_context_shares(study):
    """Each context's share of a resample, and the share that one unseen context would get."""
    distinct = list(dict.fromkeys(map(tuple, study.contexts)))
    weights = draw_unit_weights(len(distinct) + 1, "contexts")
    seen = weights[:, [distinct.index(tuple(context)) for context in study.contexts]]
    return seen / seen.sum(1, keepdims=True), weights[:, -1] / weights.sum(1)


def context_means(study, values, unseen=None):
    shares, unseen_share = draw_context_shares(study)
    means = shares @ values
    return means if unseen is None else (1 - unseen_share) * means + unseen_share * unseen


def compute_context_bounds(cell, column):
    study, values = cell.study, cell.by_context[column]
    is_kl = column.endswith("kl")
    if cell.size == 0 and column not in ("target_ratio", "mass"):
        return 0, 0
    if count_distinct_contexts(study) < (8 if is_kl else 2):
        return np.nan, np.nan
    upper_bound = 2 * values.max() if is_kl else max(1, values.max())
    low, high = (context_means(study, values, unseen) for unseen in (0, upper_bound))
    return np.percentile(low, 2.5), np.percentile(high, 97.5)


def margins(resampled):
    return np.diff(np.percentile(resampled, PERCENTILES))


def compute_variance_correction(units):
    return np.sqrt((units + 1) / (units - 1)) if units > 1 else np.nan


@cache
def compute_student_factor(freedom):
    return stats.t.ppf(0.985, freedom) / stats.norm.ppf(0.975)


def combine_margins(estimate, *sources):
    below, above = np.sqrt(np.square(sources).sum(0))
    return estimate - below, estimate + above


class ResampledGaps:
    """A cell's changes of one concept's gaps, under resamples of pairs and contexts."""

    def __init__(self, cell, concept):
        study, self.gaps = cell.study, cell.gaps(concept)
        unit = oracle.get_unit_indices(self.gaps.pairs, among=study.all_pairs(concept))
        self.units = len(set(unit[self.gaps.counts.any(0)]))
        self.margin_scale = compute_variance_correction(self.units) * compute_student_factor(
            self.units - 1
        )
        if concept == cell.concept and len(study.folds[concept]) > 1:
            self.margin_scale *= 2**0.5 if self.units >= 6 else np.nan
        by_pair = draw_unit_weights(unit.max() + 1, concept)[:, unit]
        # These three are [resample, condition].
        self.weights = by_pair @ self.gaps.counts.T
        self.sums = by_pair @ self.gaps.changes.mean(1).T
        self.context_errors = 0 * self.sums
        if cell.method == "clamp":
            contexts = count_distinct_contexts(study)
            margin_scale = (
                compute_variance_correction(contexts) * compute_student_factor(contexts / 4)
                if contexts >= 16
                else np.nan
            )
            under_both = (draw_context_shares(study)[0] @ self.gaps.changes * by_pair).sum(-1).T
            self.context_errors = (under_both - self.sums) * margin_scale

    def means(self):
        """Their spread times `widening` gives the margins. The contexts' errors have their own."""
        return (self.sums + self.context_errors / self.margin_scale).sum(1) / self.weights.sum(1)


def compute_draw_margins(cell, sums, counts):
    """A control's vectors are a sample. `sums` and `counts` are [concept, condition]."""
    if cell.method not in oracle.CONTROLS:
        return np.zeros(2)
    draws = len(cell.conditions)
    weights = draw_unit_weights(draws, "draws")
    means = (weights @ np.transpose(sums)) / (weights @ np.transpose(counts))
    return (
        margins(means.mean(1))
        * compute_variance_correction(draws)
        * compute_student_factor(draws - 1)
    )


def compute_pair_bounds(cell, concept):
    if not cell.gaps(concept).counts.any():
        return np.nan, np.nan
    resampled = ResampledGaps(cell, concept)
    gaps = resampled.gaps
    of_draws = compute_draw_margins(cell, [gaps.sums], [gaps.counts.sum(1)])
    return combine_margins(gaps.mean, margins(resampled.means()) * resampled.margin_scale, of_draws)


def off_target(cell):
    """Below, the errors' sizes add up. Above, errors towards 0 and away from it can cancel."""
    each, sizes, outward = [ResampledGaps(cell, other) for other in cell.others], [], []
    pooled = compute_student_factor(sum(one.units - 1 for one in each))
    for one in each:
        means = one.gaps.sums / np.maximum(1, one.gaps.counts.sum(1))
        margin_scale = pooled * (compute_variance_correction(one.units) if one.units > 1 else 0)
        errors = (one.sums - means * one.weights) * margin_scale + one.context_errors
        errors /= one.weights.sum(1, keepdims=True)
        sizes.append(abs(errors).sum(1))
        outward.append(errors @ np.sign(means))
    limits = np.percentile([np.mean(sizes, 0), abs(np.mean(outward, 0))], 95, axis=1)
    sums, counts = [abs(one.gaps.sums) for one in each], [one.gaps.counts.sum(1) for one in each]
    return np.maximum(
        0, combine_margins(cell.off_target, limits, compute_draw_margins(cell, sums, counts))
    )


def ratio(cell, reference, column):
    """Margins in logarithms, from the contexts and from the pairs, which set the two shifts."""
    study, own, other = cell.study, cell.by_context[column], reference.by_context[column]
    if cell.method == reference.method:
        return 1, 1
    if count_distinct_contexts(study) < 8:
        return np.nan, np.nan
    estimate = np.log(own.mean() / other.mean())
    low = context_means(study, own) / context_means(study, other, unseen=other.max())
    high = context_means(study, own, unseen=own.max()) / context_means(study, other)
    of_contexts = np.log([np.percentile(low, 2.5), np.percentile(high, 97.5)]) - estimate
    mine, other_values = (ResampledGaps(one, cell.concept) for one in (cell, reference))
    by_powers = [
        margins(np.log(abs(other_values.means()) ** their_power / abs(mine.means()) ** my_power))
        for my_power, their_power in itertools.product([2, 2.5], repeat=2)
    ]
    of_pairs = np.max(by_powers, 0) * np.maximum(mine.margin_scale, other_values.margin_scale)
    return np.exp(combine_margins(estimate, of_contexts, of_pairs))
