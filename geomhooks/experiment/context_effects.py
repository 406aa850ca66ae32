"""An edit's effects on the next-token distribution, with intervals from resampling the contexts."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
from einops import rearrange, reduce
from jaxtyping import Float
from torch import Tensor

from geomhooks.experiment.conditions import ConditionGroup
from geomhooks.experiment.distributed import all_gather, all_reduce_sum
from geomhooks.experiment.evaluators.metrics import Effects
from geomhooks.experiment.pair_effects import PairEffects
from geomhooks.stats import MIN_KL_CONTEXT_COUNT
from geomhooks.stats.bootstrap import (
    RESAMPLE_COUNT,
    Interval,
    Margins,
    add_unseen_unit,
    combine_margins,
    compute_gaffke_interval,
    compute_margins,
    compute_percentile_interval,
    create_unbounded_interval,
)

KL_COLUMNS = ("kl", "off_target_kl")
PROBABILITY_COLUMNS = ("target_ratio", "mass", "flip_rate")
_COLUMNS = (*KL_COLUMNS, *PROBABILITY_COLUMNS, "variance")
# A KL is unbounded. With enough contexts, this multiple of the sample maximum serves as its bound.
_KL_BOUND_FACTOR = 2
# A KL grows as the square of a small shift, and somewhat faster at a matched one.
_KL_EXPONENTS = (2, 2.5)


@dataclass(frozen=True)
class ContextEffects:
    """A condition group's means over contexts.

    Attributes:
        intervals: The estimate and bounds of each column.
        resampled_kls: The mean of each KL column under each resample.
        max_kls: The maximum of each KL column over the contexts.
        size: The root mean square of the centred logit change.
    """

    intervals: dict[str, Interval]
    resampled_kls: dict[str, Float[Tensor, " resample"]]
    max_kls: dict[str, float]
    size: float


@dataclass(frozen=True)
class GroupEffects:
    """All effects of one condition group."""

    group: ConditionGroup
    on_pairs: PairEffects
    on_contexts: ContextEffects


def pool_conditions(effects: Sequence[Effects], fold_count: int) -> Float[Tensor, "context column"]:
    """Pools the `effects` of a group's conditions, which are ordered by fold and then draw.

    `target_ratio` and `mass` cover the held-out pairs of all folds. The other columns are means.
    """
    stacked = Effects(*map(torch.stack, zip(*effects, strict=True)))
    fold_weights = stacked.log_lo_plus_hi.unflatten(0, (fold_count, -1)).softmax(0).flatten(0, 1)
    # The factor `fold_count` turns the mean below into a sum over folds.
    stacked = stacked._replace(
        target_ratio=fold_count * fold_weights * stacked.target_ratio,
        mass=fold_count * stacked.mass,
    )
    columns = [getattr(stacked, name) for name in _COLUMNS]
    return reduce(columns, "column condition context -> context column", "mean")


class ContextTotals:
    """Running sums and maxima for several condition groups, in constant memory.

    `is_constant` tells, for each group, whether its edits are the same in every context.
    """

    def __init__(self, is_constant: Sequence[bool]) -> None:
        self._is_constant = torch.tensor(is_constant)
        self._maxima = torch.zeros(len(is_constant), len(_COLUMNS), dtype=torch.float64)
        self._sums = self._maxima.new_zeros(1 + RESAMPLE_COUNT, self._maxima.numel())

    def add(
        self,
        values: Float[Tensor, "context group column"],
        weights: Float[Tensor, "resample context"],
    ) -> None:
        self._sums.addmm_(weights, values.flatten(1))
        self._maxima = self._maxima.maximum(values.amax(0))

    def compute_effects(
        self, total_weights: Float[Tensor, " resample"], context_count: int
    ) -> list[ContextEffects]:
        """Each group's effects, over all processes and `context_count` distinct contexts."""
        by_column = rearrange(
            all_reduce_sum(self._sums) / total_weights[:, None],
            "resample (group column) -> column resample group",
            column=len(_COLUMNS),
        )
        means = dict(zip(_COLUMNS, by_column, strict=True))
        by_process = self._maxima.new_tensor(all_gather(self._maxima.tolist()))
        maxima = dict(zip(_COLUMNS, by_process.amax(0).T, strict=True))
        intervals = {}
        for name in KL_COLUMNS:
            bound = _KL_BOUND_FACTOR * maxima[name]
            intervals[name] = compute_gaffke_interval(means[name], context_count, bound)
            # An edit that was inactive in all sampled contexts may have any KL in another.
            intervals[name][1:, (bound == 0) | (context_count < MIN_KL_CONTEXT_COUNT)] = torch.nan
        for name in PROBABILITY_COLUMNS:
            bound = maxima[name].clamp_min(1)  # `mass` is a sum over folds, so it can exceed 1.
            intervals[name] = compute_gaffke_interval(means[name], context_count, bound)
        is_zero_vector = self._is_constant & (maxima["variance"] == 0)
        for name in (*KL_COLUMNS, "flip_rate"):
            intervals[name][1:, is_zero_vector] = 0
        return [
            ContextEffects(
                intervals={name: interval[:, index] for name, interval in intervals.items()},
                resampled_kls={name: means[name][:, index].clone() for name in KL_COLUMNS},
                max_kls={name: maxima[name][index].item() for name in KL_COLUMNS},
                size=means["variance"][0, index].sqrt().item(),
            )
            for index in range(len(self._maxima))
        ]


def compute_kl_ratio(
    column: str, effects: GroupEffects, reference: GroupEffects, context_count: int
) -> Interval:
    """The ratio of two matched methods' KLs, with margins from the contexts and from the pairs."""
    kl, reference_kl = (e.on_contexts.resampled_kls[column] for e in (effects, reference))
    ratio = kl[0] / reference_kl[0]
    if effects is reference:
        return ratio.expand(3)
    if context_count < MIN_KL_CONTEXT_COUNT:
        return create_unbounded_interval(ratio)
    # Each bound adds a context that is the worst for one method, and average for the other.
    max_kl, max_reference_kl = (e.on_contexts.max_kls[column] for e in (effects, reference))
    log_ratio, low, high = compute_percentile_interval(
        ratio,
        kl / add_unseen_unit(reference_kl, context_count, max_reference_kl),
        add_unseen_unit(kl, context_count, max_kl) / reference_kl,
    ).log()
    context_margins = torch.stack([log_ratio - low, high - log_ratio])
    pair_margins = _compute_shift_margins(effects.on_pairs, reference.on_pairs)
    return combine_margins(log_ratio, context_margins, pair_margins).exp()


def _compute_shift_margins(effects: PairEffects, reference: PairEffects) -> Margins:
    """The margins of a log KL ratio due to the matched shifts, which depend on the pairs."""
    log_effect, log_reference = (e.resampled_target.abs().log() for e in (effects, reference))
    margins = [
        compute_margins(reference_exponent * log_reference - exponent * log_effect)
        for exponent, reference_exponent in product(_KL_EXPONENTS, repeat=2)
    ]
    scale = np.maximum(effects.margin_scale, reference.margin_scale).item()  # Propagates NaN.
    return torch.stack(margins).amax(0) * scale
