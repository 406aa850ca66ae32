"""Intervals for mean changes of logit gaps, signed and absolute. See docs/statistics.md.

The resampled sums take megabytes, and are allocated and freed for every table row. They are NumPy
arrays because NumPy reuses that memory. torch's aligned allocations fragment the heap by gigabytes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from geomhooks.stats import MIN_CONTEXT_COUNT, MIN_CROSS_VALIDATED_COUNT
from geomhooks.stats.bootstrap import (
    Interval,
    combine_margins,
    compute_error_limit,
    compute_margins,
    compute_student_factor,
    compute_student_margins,
    compute_variance_correction,
)

# Changes over contexts are about as skewed as an exponential distribution, four of whose samples
# estimate a variance as well as one normal sample.
_CONTEXTS_PER_DEGREE_OF_FREEDOM = 4

type Sums = Float[np.ndarray, "condition resample concept"]


@dataclass(frozen=True)
class ContextErrors:
    """What resampling the contexts, in addition to the pairs, adds to each sum of changes."""

    sums: Sums
    context_count: int


@dataclass(frozen=True)
class GapMeans:
    """The mean gap change of each concept over some conditions, under each resample of the pairs.

    Attributes:
        sums: The weighted sums of the changes of the pairs that are valid under each condition.
        weights: For each condition, the total weight of those pairs.
        unit_counts: The number of independent pairs of each concept.
        is_cross_validated: Whether a concept's test pairs are also other folds' training pairs.
        context_errors: Given if the edit depends on the context.
        condition_weights: Bootstrap weights, given if the conditions' vectors are random draws.
    """

    sums: Sums
    weights: Sequence[Float[np.ndarray, "resample concept"]]
    unit_counts: Int[Tensor, " concept"]
    is_cross_validated: Bool[Tensor, " concept"]
    context_errors: ContextErrors | None = None
    condition_weights: Float[Tensor, "resample condition"] | None = None

    @cached_property
    def margin_scales(self) -> Float[Tensor, " concept"]:
        """The factors from percentiles of `resampled` to margins. NaN with too few pairs."""
        counts, is_cross_validated = self.unit_counts, self.is_cross_validated
        scales = compute_variance_correction(counts) * compute_student_factor(counts - 1)
        # A pair that also trains the other folds can double the variance that resampling shows.
        scales[is_cross_validated] *= 2**0.5
        scales[is_cross_validated & (counts < MIN_CROSS_VALIDATED_COUNT)] = torch.nan
        return scales

    @cached_property
    def resampled(self) -> Float[Tensor, "resample concept"]:
        """The means. Context errors are prescaled, so that `margin_scales` applies to both."""
        sums = self.sums.sum(0)
        if self.context_errors is not None:
            scale = self._compute_context_scale(self.context_errors) / self.margin_scales
            sums[1:] += self.context_errors.sums.sum(0)[1:] * scale.numpy()
        return self._divide_by_weights(sums)

    def compute_signed_intervals(self) -> Float[Tensor, "3 concept"]:
        margins = [compute_margins(self.resampled) * self.margin_scales]
        if self.condition_weights is not None:
            means = self._resample_conditions(self._unweighted_sums, self.condition_weights)
            margins.append(compute_student_margins(means, len(self.sums)))
        return combine_margins(self.resampled[0], *margins)

    def compute_absolute_interval(self, concepts: Bool[Tensor, " concept"]) -> Interval:
        """The interval for each condition's absolute mean change, averaged over `concepts`.

        Near 0, errors of either sign increase an absolute value, so they do not cancel across
        concepts. By the triangle inequality, the mean absolute error bounds that bias.
        """

        def average(means: Float[Tensor, "resample concept"]) -> Float[Tensor, " resample"]:
            return torch.from_numpy(means.numpy()[:, concepts.numpy()]).mean(-1)

        absolute_sums = self._unweighted_sums.abs()
        estimate = (absolute_sums.sum(0) / self._pair_counts.sum(0))[concepts].mean()
        absolute, outward = self._sum_errors((self.unit_counts[concepts] - 1).sum())
        below = compute_error_limit(average(self._divide_by_weights(absolute)))
        above = compute_error_limit(average(self._divide_by_weights(outward)).abs())
        margins = [torch.stack([below, above])]
        if self.condition_weights is not None:
            means = average(self._resample_conditions(absolute_sums, self.condition_weights))
            margins.append(compute_student_margins(means, len(self.sums)))
        return combine_margins(estimate, *margins).clamp_min(0)

    @cached_property
    def _total_weights(self) -> Float[np.ndarray, "resample concept"]:
        return sum(self.weights[1:], self.weights[0])

    @cached_property
    def _pair_counts(self) -> Float[Tensor, "condition concept"]:
        return torch.from_numpy(np.stack([weights[0] for weights in self.weights]))

    @cached_property
    def _unweighted_sums(self) -> Float[Tensor, "condition concept"]:
        return torch.from_numpy(self.sums[:, 0])

    def _divide_by_weights(self, sums: Float[np.ndarray, "resample concept"]) -> Tensor:
        with np.errstate(invalid="ignore"):  # A concept with no valid pairs gets NaN.
            return torch.from_numpy(sums / self._total_weights)

    def _compute_context_scale(self, errors: ContextErrors) -> float:
        # An edit that was inactive in all sampled contexts may have any effect in another.
        if errors.context_count < MIN_CONTEXT_COUNT or not self._unweighted_sums.any():
            return torch.nan
        count = torch.tensor(errors.context_count)
        student_factor = compute_student_factor(count / _CONTEXTS_PER_DEGREE_OF_FREEDOM)
        return (compute_variance_correction(count) * student_factor).item()

    def _resample_conditions(
        self, sums: Float[Tensor, "condition concept"], condition_weights: Tensor
    ) -> Float[Tensor, "resample concept"]:
        """The means under resamples of the conditions, with the pairs fixed."""
        weights = condition_weights.numpy()
        with np.errstate(invalid="ignore"):
            return torch.from_numpy(weights @ sums.numpy() / (weights @ self._pair_counts.numpy()))

    def _sum_errors(self, degrees_of_freedom: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """Each resample's scaled errors, summed over conditions: absolute, and away from zero."""
        # A fold with no valid pair of a concept has no error in it.
        means = (self._unweighted_sums / self._pair_counts).where(self._pair_counts > 0, 0).numpy()
        # A concept with one unit has no variance estimate, and is treated as exact.
        correction = compute_variance_correction(self.unit_counts).where(self.unit_counts > 1, 0)
        scale = (correction * compute_student_factor(degrees_of_freedom)).numpy()
        absolute, outward = np.zeros_like(self.sums[0]), np.zeros_like(self.sums[0])
        for index, mean in enumerate(means):
            errors = (self.sums[index] - mean * self.weights[index]) * scale
            if (context_errors := self.context_errors) is not None:
                errors += context_errors.sums[index] * self._compute_context_scale(context_errors)
            absolute += np.abs(errors)
            outward += errors * np.sign(mean)
        return absolute, outward
