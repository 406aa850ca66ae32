"""An edit's effects on the logit gaps of held-out pairs, with intervals from resampling them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, Self

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Bool, Float, Int
from scipy.sparse import csr_array
from torch import Tensor

from geomhooks.experiment.conditions import Condition, ConditionGroup
from geomhooks.experiment.evaluators.context import EvaluationContext
from geomhooks.experiment.splits import Split, SplitScheme
from geomhooks.results.schema import Role
from geomhooks.stats.bootstrap import Interval, draw_weights
from geomhooks.stats.intervals import ContextErrors, GapMeans, Sums


@dataclass(frozen=True)
class GapSums:
    """A condition group's gap changes, with 0 for the pairs that are invalid under a condition.

    `resampled` has bootstrap-weighted sums over each concept's pairs. `by_pair` is unweighted.
    """

    resampled: Sums
    by_pair: Float[Tensor, "condition pair"]


@dataclass(frozen=True)
class PairEffects:
    """A condition group's mean gap changes.

    Attributes:
        target: The mean change of the steered concept.
        off_target: The mean absolute change of the other concepts.
        matrix: The mean change of every concept.
        by_pair: The change of each measured pair of the steered concept.
        resampled_target: `target` under each resample.
        margin_scale: Converts percentiles of `resampled_target` to margins. NaN with too few pairs.
    """

    target: Interval
    off_target: Interval
    matrix: Float[Tensor, "3 concept"]
    by_pair: Float[Tensor, " pair"]
    resampled_target: Float[Tensor, " resample"]
    margin_scale: float

    def scale(self, factor: float) -> Self:
        """The effects of the same vectors times `factor`."""
        order = [0, 1, 2] if factor >= 0 else [0, 2, 1]
        return replace(
            self,
            target=self.target[order] * factor + 0.0,  # Adding 0.0 removes negative zeros.
            off_target=self.off_target * abs(factor),
            matrix=self.matrix[order] * factor + 0.0,
            by_pair=self.by_pair * factor,
            resampled_target=self.resampled_target * factor,
        )


class PairIndex:
    """The measured pairs of all concepts, concatenated, with their bootstrap weights."""

    def __init__(self, splits: Sequence[Split], eval_context: EvaluationContext, seed: int) -> None:
        self.splits, self.seed = splits, seed
        by_concept = [split.pairs[split.is_measured] for split in splits]
        self.pairs: Int[Tensor, "pair 2"] = torch.cat(by_concept)
        self.differences = eval_context.compute_differences(self.pairs)
        offsets = [0, *accumulate(map(len, by_concept))]
        self.slices = {s: slice(*ends) for s, ends in zip(splits, pairwise(offsets), strict=True)}
        # A [concept, pair] indicator matrix.
        self.membership = csr_array((np.ones(offsets[-1]), np.arange(offsets[-1]), offsets))
        # Linked pairs are one statistical unit, so they have equal weights.
        units = [
            (s.name, group) for s in splits for group in s.group_indices[s.is_measured].tolist()
        ]
        self.weights: Float[Tensor, "resample pair"] = draw_weights(seed, units)

    def sum_by_concept(
        self, values: Float[Tensor, "k pair"]
    ) -> Float[np.ndarray, "k resample concept"]:
        """The bootstrap-weighted sums of `values` over each concept's pairs."""
        # Stack `membership` once for each row of `values`, with that row in place of the ones.
        row_count, pair_count = values.shape
        columns = np.tile(np.arange(pair_count), row_count)
        offsets = np.r_[0, np.tile(np.diff(self.membership.indptr), row_count).cumsum()]
        sums = csr_array((values.numpy().ravel(), columns, offsets)) @ self.weights.T.numpy()
        return rearrange(sums, "(k concept) resample -> k resample concept", k=row_count)

    def compute_constant_changes(
        self, conditions: Sequence[Condition]
    ) -> Float[Tensor, "condition pair"]:
        edits: list[Any] = [condition.edit for condition in conditions]
        return torch.stack([edit.scale * edit.vector.cpu() for edit in edits]) @ self.differences.T


class PairEstimator:
    """Estimates the effects on a `pair_index` of edits that were fitted on the folds of `split`."""

    def __init__(self, pair_index: PairIndex, split: Split) -> None:
        self._pair_index, self._split = pair_index, split
        # A pair is valid under a fold only if it shares no token with the fold's training pairs.
        is_shared = torch.stack(
            [torch.isin(pair_index.pairs, split.pairs[mask]) for mask in split.train]
        )
        self._is_valid: Bool[Tensor, "fold pair"] = ~is_shared.any(-1)

    @cached_property
    def _total_weights(self) -> Float[np.ndarray, "fold resample concept"]:
        return self._pair_index.sum_by_concept(self._is_valid.double())

    @cached_property
    def _unit_counts(self) -> Int[Tensor, " concept"]:
        is_valid, slices = self._is_valid.any(0), self._pair_index.slices
        groups = (s.group_indices[s.is_measured][is_valid[slices[s]]] for s in slices)
        return torch.tensor([len(indices.unique()) for indices in groups])

    def _get_valid_mask(self, group: ConditionGroup) -> Bool[Tensor, "condition pair"]:
        return self._is_valid[[condition.fold for condition in group.conditions]]

    def sum_over_contexts(
        self,
        group: ConditionGroup,
        changes: Sequence[Float[Tensor, "context pair"]],
        weights: Float[Tensor, "resample context"],
    ) -> GapSums:
        """Sums each condition's `changes`, weighted by the context's times the pair's weight."""
        pair_index, is_valid = self._pair_index, self._get_valid_mask(group)
        sums = np.empty((len(changes), len(pair_index.splits), len(weights)))
        by_pair = weights.new_zeros(len(changes), len(pair_index.pairs))
        for index, change in enumerate(changes):
            pair_sums = change.cpu().where(is_valid[index], 0).numpy().T @ weights.numpy().T
            by_pair[index] = torch.from_numpy(pair_sums[:, 0])
            pair_sums *= pair_index.weights.numpy().T
            sums[index] = pair_index.membership @ pair_sums
        resampled = rearrange(sums, "condition concept resample -> condition resample concept")
        return GapSums(resampled, by_pair)

    def estimate_constant(self, group: ConditionGroup) -> PairEffects:
        """The effects of constant edits, which need no contexts."""
        changes = self._pair_index.compute_constant_changes(group.conditions)
        changes *= self._get_valid_mask(group)
        return self._estimate(group, GapSums(self._pair_index.sum_by_concept(changes), changes))

    def estimate_contextual(
        self, group: ConditionGroup, means: GapSums, context_count: int
    ) -> PairEffects:
        """The effects of any edits, given their `means` over `context_count` distinct contexts."""
        over_pairs = self._pair_index.sum_by_concept(means.by_pair)
        errors = ContextErrors(means.resampled - over_pairs, context_count)
        return self._estimate(group, GapSums(over_pairs, means.by_pair), errors)

    def _estimate(
        self, group: ConditionGroup, sums: GapSums, context_errors: ContextErrors | None = None
    ) -> PairEffects:
        pair_index, split, method = self._pair_index, self._split, group.fitted.method
        target_index = pair_index.splits.index(split)
        is_target = torch.arange(len(pair_index.splits)) == target_index
        condition_weights = None
        if method.role is Role.CONTROL:  # Its vectors are a random sample too.
            draws = [(method.name, split.name, index) for index in range(len(group.conditions))]
            condition_weights = draw_weights(pair_index.seed, draws)
        means = GapMeans(
            sums=sums.resampled,
            weights=[self._total_weights[condition.fold] for condition in group.conditions],
            unit_counts=self._unit_counts,
            is_cross_validated=is_target & (split.scheme is SplitScheme.CROSS_VALIDATION),
            context_errors=context_errors,
            condition_weights=condition_weights,
        )
        matrix, target_pairs = means.compute_signed_intervals(), pair_index.slices[split]
        valid_counts = self._get_valid_mask(group).sum(0)
        return PairEffects(
            target=matrix[:, target_index],
            off_target=means.compute_absolute_interval(~is_target & (self._unit_counts > 0)),
            matrix=matrix,
            by_pair=sums.by_pair[:, target_pairs].sum(0) / valid_counts[target_pairs],
            resampled_target=means.resampled[:, target_index].clone(),
            margin_scale=means.margin_scales[target_index].item(),
        )
