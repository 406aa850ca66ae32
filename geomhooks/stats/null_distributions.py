"""Null distributions: of pairs with random signs, of random directions, and of random concepts."""

from collections.abc import Sequence

import numpy as np
import torch
from einops import einsum
from jaxtyping import Bool, Float, Int
from scipy.special import ndtri
from torch import Tensor

from geomhooks.core.covariance import compute_moments
from geomhooks.core.vectors import Measurement
from geomhooks.geometry import RepresentationGeometry
from geomhooks.stats.bootstrap import RESAMPLE_COUNT

_NULL_CONCEPT_COUNT = 40


def compute_differences(
    geometry: RepresentationGeometry, pairs: Int[Tensor, "pair 2"]
) -> Measurement:
    lo, hi = pairs.T
    return geometry.measurement(geometry.weight[hi].double() - geometry.weight[lo])


def compute_sign_flip_p_value(
    whitened: Float[Tensor, "pair d"],
    train_masks: Bool[Tensor, "fold pair"],
    test_masks: Bool[Tensor, "fold pair"],
    group_indices: Int[Tensor, " pair"],
    rng: np.random.Generator,
) -> float:
    """A permutation test of the agreement between training and test pairs, summed over folds.

    `whitened` has the pairs' whitened differences. Pairs in one group are flipped together.
    """
    points = torch.linalg.qr(whitened.T, mode="r").R.T  # The same Gram matrix, in fewer columns.
    group_count = len(group_indices.unique())
    flips = rng.choice([-1.0, 1.0], (1 + RESAMPLE_COUNT, group_count))
    flips[0] = 1
    signs = torch.from_numpy(flips)[:, group_indices]
    agreement = torch.zeros(len(signs), dtype=torch.float64)
    for train, test in zip(train_masks, test_masks, strict=True):
        train_sums, test_sums = signs[:, train] @ points[train], signs[:, test] @ points[test]
        agreement += einsum(train_sums, test_sums, "flip d, flip d -> flip") / train.sum()
    tolerance = 1e-12 * agreement.abs().max()
    p_value = (agreement >= agreement[0] - tolerance).double().mean().item()
    # The exact test's minimum: flipping no group or every group gives the observed agreement.
    return max(p_value, 2.0 ** (1 - group_count))


def compute_chance_effects(
    geometry: RepresentationGeometry,
    concepts: Sequence[Int[Tensor, "pair 2"]],
    test_masks: Sequence[Bool[Tensor, " pair"]],
) -> list[float]:
    """For each concept, the 97.5th percentile of a random edit's held-out effect, at size 1.

    The edit is isotropic when whitened, so its effect is close to normal. A concept with no test
    pairs gets NaN.
    """
    variances, axes = geometry.eigenvalues, geometry.eigenvectors
    if not geometry.population.all():
        # Size is defined over the whole vocabulary, even if the metric was fitted on a subset.
        _, covariance = compute_moments(geometry.weight, None)
        variances = einsum(axes, covariance.to(axes) @ axes, "d k, d k -> k")
    # The root mean square size of an edit that is standard normal when whitened.
    size = (variances / (geometry.eigenvalues + (geometry.ridge or 0))).sum().sqrt().item()
    effects = []
    for pairs, test in zip(concepts, test_masks, strict=True):
        held_out = geometry.whiten(compute_differences(geometry, pairs)).cpu()[test]
        effects.append(ndtri(0.975) * held_out.mean(0).norm().item() / size)
    return effects


def compute_null_cosines(
    geometry: RepresentationGeometry, pair_count: int, seed: int
) -> tuple[float, float]:
    """The 95th percentiles of the absolute metric and raw cosines between random concepts."""
    null = geometry.random_concepts(pair_count, draws=_NULL_CONCEPT_COUNT, seed=seed)
    null = null[(null.raw != 0).any(-1)]
    off_diagonal = ~torch.eye(len(null.raw), dtype=torch.bool)
    metric, raw = (
        cosine(null[:, None], null).cpu()[off_diagonal].abs().quantile(0.95).item()
        for cosine in (geometry.cosine, geometry.raw_cosine)
    )
    return metric, raw
