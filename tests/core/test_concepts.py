import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch.testing import assert_close

from geomhooks import GeometryError, RepresentationGeometry
from geomhooks.core.pairs import AnnotatedPair
from geomhooks.experiment.splits import group_linked_pairs
from tests.tiny import unembedding

U = unembedding()
M = torch.cov(U, correction=0)
PAIRS = [(0, 1), (2, 3), (4, 5)]


def test_concept_mean_dispersion_and_intervention_match_oracle(geometry):
    concept = geometry.concept(PAIRS)
    differences = (U[:, [1, 3, 5]] - U[:, [0, 2, 4]]).T
    g, deviations = differences.mean(0), differences - differences.mean(0)
    assert_close(concept.measurement.raw, g)
    assert_close(concept.differences.raw, differences)
    assert concept.raw_dispersion**2 == pytest.approx(differences.numpy().var(0).sum())
    assert concept.dispersion**2 == pytest.approx((deviations @ M.inverse() * deviations).sum() / 3)
    assert_close(concept.intervention().raw, torch.linalg.solve(M, g))
    assert (differences @ concept.intervention(shift=-2.5).raw).mean() == pytest.approx(-2.5)
    assert concept.intervention(shift=1).metric_derived
    assert geometry.concept(PAIRS[:1]).dispersion == 0
    assert_close(geometry.concept([p[::-1] for p in PAIRS]).measurement.raw, -g)
    assert geometry.concept(np.array(PAIRS)).pairs == geometry.concept(torch.tensor(PAIRS)).pairs


def test_bias_affects_readings_but_not_metric(geometry):
    bias, h = torch.arange(60.0) ** 2, torch.ones(8, dtype=torch.float64)
    biased = RepresentationGeometry.fit(U, bias=bias)
    logits = h @ U + bias
    assert_close(biased.concept(PAIRS).read(h), (logits[[1, 3, 5]] - logits[[0, 2, 4]]).mean())
    assert torch.equal(biased.covariance, geometry.covariance)


def test_concept_error_lists_every_rejected_pair():
    duplicated = U.clone()
    duplicated[:, 9] = duplicated[:, 8]
    geometry = RepresentationGeometry.fit(duplicated)
    pairs = [(0, 1), (0, 1), (1, 0), (2, 2), (8, 9), (3, 60), (-1, 3), (1.5, 2), (True, 3), (1,)]
    pairs += ["ab", AnnotatedPair(("a", 4), "words.csv, line 7")]
    with pytest.raises(GeometryError, match="11 pairs") as error:
        geometry.concept(pairs)
    reasons = ["duplicate of pair 0", "reversed duplicate", "same token", "same unembedding"]
    reasons += ["60 is outside", "-1 is outside", "neither", "neither", "not a (lo", "not a (lo"]
    reasons += ["words.csv, line 7: ('a', 4): 'a' needs a tokenizer"]
    for line, reason in zip(str(error.value).splitlines()[1:], reasons, strict=True):
        assert reason in line
    assert geometry.screen(pairs)[0] == [(0, 1)]


def test_concept_rejects_empty_cancelling_and_non_finite_pairs(geometry):
    for pairs, cause in (([], "at least one"), ([(0, 1), (1, 2), (2, 0)], "cancel")):
        with pytest.raises(GeometryError, match=cause):
            geometry.concept(pairs)
    geometry.weight[3, 0] = torch.inf
    with pytest.raises(GeometryError, match="not finite"):
        geometry.concept(PAIRS)


def test_concept_rejects_file_name(geometry):
    with pytest.raises(GeometryError, match=r"not 'pairs\.csv'.*read_concepts"):
        geometry.concept("pairs.csv")


def test_hold_gives_least_norm_solution(geometry):
    a, b, c = (geometry.concept([pair]) for pair in PAIRS)
    root = torch.linalg.cholesky(M).inverse()  # v = root^T u has M-norm |u|
    G = torch.stack([x.measurement.raw for x in (a, b, c)])
    u = np.linalg.lstsq(G @ root.T, [2.0, 0, 0], rcond=None)[0]
    assert_close(a.intervention(2.0, hold=[b, c]).raw, root.T @ torch.tensor(u))
    unscaled = a.intervention(hold=[b, c])
    assert_close(G[1:] @ unscaled.raw, torch.zeros(2, dtype=torch.float64))
    assert geometry.inner(unscaled, a.intervention() - unscaled) == pytest.approx(0, abs=1e-9)


def test_hold_rejects_dependent_directions_and_other_metrics(geometry):
    a, b, combined = (geometry.concept([pair]) for pair in [(0, 1), (1, 2), (0, 2)])
    regularized = geometry.refit(ridge=1.0).concept([(4, 5)])
    for hold, cause in (
        ([a], "dependent"),
        ([b, combined], "dependent"),
        ([regularized], "different metrics"),
    ):
        with pytest.raises(GeometryError, match=cause):
            a.intervention(1.0, hold=hold)


@given(st.lists(st.tuples(st.integers(0, 19), st.integers(0, 19)), min_size=1))
def test_group_linked_pairs_matches_scipy_components(pairs):
    labels = connected_components(coo_array(([1] * len(pairs), np.array(pairs).T), (20, 20)))[1]
    expected = {}
    for index, (lo, _) in enumerate(pairs):
        expected.setdefault(labels[lo], []).append(index)
    assert group_linked_pairs(pairs) == list(expected.values())
