"""95% bootstrap intervals, with exponential weights so that no resample is empty.

A row of weights is one resample. Row 0 is all ones, so row 0 of any statistic is its estimate.
docs/statistics.md has the methods and their measured coverage.
"""

from collections.abc import Sequence

import numpy as np
import torch
import xxhash
from jaxtyping import Float
from scipy.special import ndtri, stdtrit
from torch import Tensor

RESAMPLE_COUNT = 999
# The indices of the 2.5th, 50th, 95th and 97.5th percentiles among the sorted resamples.
_LOW_INDEX, _MEDIAN_INDEX, _ONE_SIDED_INDEX, _HIGH_INDEX = 24, 499, 949, 974
# Pairs are skewed, so Student's 95% interval has 93% coverage. Its 97% interval has 95%.
_STUDENT_QUANTILE = 0.985

Resampled = Float[Tensor, "resample ..."]
# How far the bounds lie below and above an estimate.
Margins = Float[Tensor, "2 ..."]
# An estimate, its low bound and its high bound.
Interval = Float[Tensor, "3 ..."]


def create_rng(seed: int, *labels: object) -> np.random.Generator:
    """A generator that depends only on `seed` and the reprs of `labels`."""
    return np.random.default_rng(xxhash.xxh3_128_intdigest(repr((seed, *labels)).encode()))


def draw_weights(seed: int, units: Sequence[object]) -> Float[Tensor, "resample unit"]:
    """Each unit's weights depend only on its repr and `seed`, not on order, chunks or processes."""
    draws = np.ones((len(units), 1 + RESAMPLE_COUNT))
    for row, unit in zip(draws, units, strict=True):
        row[1:] = create_rng(seed, "bootstrap", unit).standard_exponential(RESAMPLE_COUNT)
    return torch.from_numpy(draws).T


def _get_order_statistics(statistic: Resampled, *indices: int) -> Float[Tensor, "index ..."]:
    return torch.from_numpy(np.sort(statistic[1:].numpy(), axis=0)[list(indices)])


def compute_variance_correction(unit_count: Tensor) -> Tensor:
    """The ratio of the true standard error to the bootstrap's, which is too small."""
    return ((unit_count + 1.0).double() / (unit_count - 1)).sqrt()


def compute_student_factor(degrees_of_freedom: Tensor) -> Tensor:
    """The ratio of Student's quantile to the normal one. NaN with no degrees of freedom."""
    quantile = torch.as_tensor(stdtrit(degrees_of_freedom.double().numpy(), _STUDENT_QUANTILE))
    return quantile.where(degrees_of_freedom > 0, torch.nan) / ndtri(0.975)


def compute_margins(statistic: Resampled) -> Margins:
    """The distances from the median resample to the 2.5th and 97.5th percentiles, unscaled."""
    low, median, high = _get_order_statistics(statistic, _LOW_INDEX, _MEDIAN_INDEX, _HIGH_INDEX)
    return torch.stack([median - low, high - median])


def compute_student_margins(statistic: Resampled, unit_count: int) -> Margins:
    """Margins for a statistic with little skew. NaN with fewer than two units."""
    count = torch.tensor(unit_count)
    return (
        compute_margins(statistic)
        * compute_variance_correction(count)
        * compute_student_factor(count - 1)
    )


def compute_error_limit(absolute_errors: Resampled) -> Tensor:
    """The 95th percentile over resamples."""
    return _get_order_statistics(absolute_errors, _ONE_SIDED_INDEX)[0]


def combine_margins(estimate: Tensor, *margins: Margins) -> Interval:
    """The interval from `margins` of independent sources of error, added in quadrature."""
    below, above = torch.linalg.vector_norm(torch.stack(margins), dim=0)
    return torch.stack([estimate, estimate - below, estimate + above])


def compute_interval(statistic: Resampled, unit_count: int) -> Interval:
    return combine_margins(statistic[0], compute_student_margins(statistic, unit_count))


def add_unseen_unit(means: Resampled, unit_count: Tensor | int, value: Tensor | float) -> Resampled:
    """The resampled means, with one more unit that has `value`. Row 0 is unchanged.

    That unit's share of the total weight has a Beta(1, unit_count) distribution, whatever the other
    units' shares. Each resample takes one of its quantiles.
    """
    levels = torch.arange(1 + RESAMPLE_COUNT, dtype=torch.float64) / (1 + RESAMPLE_COUNT)
    share = 1 - (1 - levels.view(-1, *[1] * (means.ndim - 1))) ** (1 / unit_count)
    return means + share * (value - means)


def compute_percentile_interval(
    estimate: Tensor, for_low: Resampled, for_high: Resampled
) -> Interval:
    """From the 2.5th percentile of `for_low` to the 97.5th percentile of `for_high`."""
    (low,) = _get_order_statistics(for_low, _LOW_INDEX)
    (high,) = _get_order_statistics(for_high, _HIGH_INDEX)
    return torch.stack([estimate, low, high])


def create_unbounded_interval(estimate: Tensor) -> Interval:
    """An estimate with NaN bounds, for a sample that is too small."""
    missing = torch.full_like(estimate, torch.nan)
    return torch.stack([estimate, missing, missing])


def compute_gaffke_interval(
    means: Resampled, unit_count: int, upper_bound: Tensor | float
) -> Interval:
    """Gaffke's interval for the mean of values from 0 to `upper_bound`, however skewed they are.

    A sample may have missed the rare values that dominate the mean, so each bound adds a unit at
    its end of the range. For values of 0 and 1 this is the interval of Clopper and Pearson.
    """
    if unit_count < 2:
        return create_unbounded_interval(means[0])
    return compute_percentile_interval(
        means[0],
        add_unseen_unit(means, unit_count, 0),
        add_unseen_unit(means, unit_count, upper_bound),
    )


def to_interval_columns(name: str, bounds: Tensor | Sequence[float]) -> dict[str, float]:
    """The columns `name`, `name_low` and `name_high`."""
    estimate, low, high = map(float, bounds)
    return {name: estimate, f"{name}_low": low, f"{name}_high": high}
