"""The AUROC with which a concept's reading separates two sets of activations."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from geomhooks.core.concepts import ConceptDirection
from geomhooks.core.contrast import UNIT_TOKEN_COUNT, require_comparable_activations
from geomhooks.core.directions import Concept, require_directions
from geomhooks.core.errors import GeometryError
from geomhooks.core.vectors import ESTIMATED_LABEL, Intervention, Measurement
from geomhooks.geometry import RepresentationGeometry
from geomhooks.stats.bootstrap import (
    Interval,
    compute_gaffke_interval,
    draw_weights,
    to_interval_columns,
)

_NULL_CONCEPT_COUNT = 200


def separation(
    geometry: RepresentationGeometry,
    concepts: Sequence[Concept],
    lo: Intervention,
    hi: Intervention,
    *,
    seed: int = 0,
) -> pd.DataFrame:
    """How well each concept's reading separates the activations in `hi` from those in `lo`.

    Two sets of contexts differ in many directions, so chance is not an AUROC of 0.5. Each concept
    is therefore compared with random concepts of as many pairs, or of 32 for a contrast.

    Args:
        geometry: The geometry that the concepts came from.
        concepts: The concepts to read. A contrast is refused if any of these contexts built it.
        lo: The `activations` of contexts that should read low.
        hi: The `activations` of contexts that should read high.
        seed: Seeds the interval and the random concepts.

    Returns:
        A row for each concept. `auroc` has a 95% interval over contexts. 95% of the random
        concepts lie between `null_low` and `null_high`, and `p_value` is the fraction of them that
        separate at least as well, in either direction. `origin` distinguishes contrasts from pairs.

    Example:
        >>> geometry = RepresentationGeometry.fit(torch.tensor([[0.0, 2, 0, 2], [0, 0, 1, 1]]))
        >>> lo = geometry.intervention([[0.0, 1], [1, 0]])
        >>> hi = geometry.intervention([[2.0, 0], [3, 1]])
        >>> separation(geometry, [geometry.concept([(0, 1)])], lo, hi).auroc.tolist()
        [1.0]
    """
    concepts = concepts if isinstance(concepts, Sequence) else [concepts]
    require_directions(concepts, "separation")
    lo, hi = require_comparable_activations(lo, hi, geometry.basis, "separation")
    for concept in concepts:
        if shared := concept.measurement.contexts & (lo.contexts | hi.contexts):
            raise GeometryError(
                f"separation: {concept.name!r} was built from {len(shared)} of these contexts, so "
                "it separates them by construction. Test it on other texts."
            )
    lo_weights, lo_count = _draw_context_weights(lo, seed, side=0)
    hi_weights, hi_count = _draw_context_weights(hi, seed, side=1)
    unit_count = min(lo_count, hi_count)

    @cache
    def compute_null_deviations(pair_count: int) -> np.ndarray:
        null_concepts = geometry.random_concepts(pair_count, draws=_NULL_CONCEPT_COUNT, seed=seed)
        return abs(_compute_unweighted_aurocs(null_concepts, lo, hi) - 0.5)

    rows = []
    for concept in concepts:
        readings = concept.read(lo).cpu(), concept.read(hi).cpu()
        interval = compute_auroc_interval(*readings, lo_weights, hi_weights, unit_count)
        null = compute_null_deviations(
            len(concept.pairs) if isinstance(concept, ConceptDirection) else UNIT_TOKEN_COUNT
        )
        null_limit = np.quantile(null, 0.95)
        # The tolerance makes a tie count, however it was rounded.
        extreme_count = (null >= abs(interval[0].item() - 0.5) - 1e-12).sum()
        rows.append(
            {
                "concept": concept.name,
                **to_interval_columns("auroc", interval),
                "null_low": 0.5 - null_limit,
                "null_high": 0.5 + null_limit,
                "p_value": (1 + extreme_count) / (1 + _NULL_CONCEPT_COUNT),
                "origin": ESTIMATED_LABEL if concept.measurement.contexts else "token pairs",
            }
        )
    return pd.DataFrame(rows)


def compute_auroc_interval(
    lo: Tensor, hi: Tensor, lo_weights: Tensor, hi_weights: Tensor, unit_count: int
) -> Interval:
    """An AUROC varies no more than a proportion of `unit_count`, the smaller side's size."""
    aurocs = _compute_auroc(lo, hi, lo_weights, hi_weights)
    return compute_gaffke_interval(aurocs, unit_count, upper_bound=1)


def _draw_context_weights(
    activations: Intervention, seed: int, side: int
) -> tuple[Float[Tensor, "resample context"], int]:
    """Bootstrap weights that are independent of row order, and the number of distinct rows."""
    distinct, indices = activations.raw.detach().unique(dim=0, return_inverse=True)
    return draw_weights(seed, [(side, index) for index in indices.tolist()]), len(distinct)


def _compute_unweighted_aurocs(
    measurements: Measurement, lo: Intervention, hi: Intervention
) -> np.ndarray:
    lo_readings, hi_readings = ((measurements[:, None] @ side).cpu() for side in (lo, hi))
    weights = torch.ones_like(lo_readings[:1]), torch.ones_like(hi_readings[:1])
    readings = zip(lo_readings, hi_readings, strict=True)
    return np.array([_compute_auroc(*sides, *weights).item() for sides in readings])


def _compute_auroc(
    lo: Float[Tensor, " lo"],
    hi: Float[Tensor, " hi"],
    lo_weights: Float[Tensor, "resample lo"],
    hi_weights: Float[Tensor, "resample hi"],
) -> Float[Tensor, " resample"]:
    """The weighted probability that a `hi` reading exceeds a `lo` one. A tie counts half."""
    sorted_lo, order = lo.sort()
    # Row i is the weight of the i lowest readings. Indexing rows is much faster than columns.
    cumulative = torch.nn.functional.pad(lo_weights.T[order], (0, 0, 1, 0)).cumsum_(dim=0)
    below = cumulative[torch.searchsorted(sorted_lo, hi)]
    below_or_tied = cumulative[torch.searchsorted(sorted_lo, hi, right=True)]
    u_statistic = below.add_(below_or_tied).mul_(hi_weights.T).sum(0) / 2
    return u_statistic / (cumulative[-1] * hi_weights.sum(1))
