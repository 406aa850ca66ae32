"""Bounds at the smallest sizes, and properties too fine for a Monte Carlo oracle to see."""

import numpy as np
import pytest
import torch
from scipy import stats

from geomhooks import RepresentationGeometry, Steer, separation
from geomhooks.experiment.pair_effects import PairEffects
from geomhooks.stats.bootstrap import compute_interval, draw_weights
from tests.experiment import oracle_tables
from tests.experiment.studies import CONTEXTS, FEW, GIVEN, GIVEN_HELD_OUT, Study

GIVEN_SPLIT = Study({"given": GIVEN}, ("raw",), CONTEXTS[:24], (1.0,), {"given": GIVEN_HELD_OUT})


@pytest.mark.parametrize("contexts", [1, 2])
def test_bounds_at_minimum_sample_sizes(contexts):
    """Under "few", "inside" has no usable pair in one fold. Under "given", "seen" has none."""
    concepts = {"few": FEW, "inside": FEW[:2], "given": GIVEN, "seen": GIVEN[:1]}
    study = Study(concepts, ("raw",), CONTEXTS[:contexts], (1.0,), {"given": GIVEN_HELD_OUT[:2]})
    for table in ("summary", "matrix"):
        assert not oracle_tables.list_mismatches(study, table)


def test_seed_changes_bounds_but_not_estimates():
    first, second = (GIVEN_SPLIT.run(seed=seed).summary.iloc[0] for seed in (0, 1))
    for column in ("target", "kl", "off_target_kl", "target_ratio", "mass", "flip_rate"):
        assert first[column] == second[column]
        assert first[f"{column}_low"] != second[f"{column}_low"]


def test_reference_copy_has_unit_ratio_with_symmetric_margins():
    def copy(concept):
        return GIVEN_SPLIT.geometry.intervention(concept.measurement.raw)

    row = GIVEN_SPLIT.run(interventions={"copy": copy}).matched.iloc[1]
    assert (row.kl_vs_raw, row.kl_vs_raw_low * row.kl_vs_raw_high) == pytest.approx((1, 1))
    assert row.kl_vs_raw_low < 0.99


def test_rarely_active_edit_has_larger_upper_margin():
    lo, hi = np.transpose(GIVEN)
    readings = np.sort((GIVEN_SPLIT.logits[:, hi] - GIVEN_SPLIT.logits[:, lo]).mean(1))

    def seldom(concept, shift):
        return Steer(concept.intervention(shift), where=concept.above(readings[-3:-1].mean()))

    row = GIVEN_SPLIT.run(methods=["seldom"], edits={"seldom": seldom}).summary.iloc[0]
    assert row.target_high - row.target > 1.5 * (row.target - row.target_low)


def test_separation_resamples_sides_independently():
    geometry = RepresentationGeometry.fit([[0.0, 2, 0, 2], [0, 0, 1, 1]])
    side, concept = (
        geometry.intervention([[i, 0.0] for i in range(200)]),
        geometry.concept([(0, 1)]),
    )
    first, second = (separation(geometry, concept, side, side, seed=s).iloc[0] for s in (0, 1))
    mann_whitney_error = (401 / (12 * 200 * 200)) ** 0.5
    width = first.auroc_high - first.auroc_low
    assert width == pytest.approx(2 * 1.96 * mann_whitney_error, rel=0.1)
    assert first.auroc_low != second.auroc_low


def test_mean_has_student_interval():
    values = torch.from_numpy(3 + stats.norm.ppf((np.arange(20) + 0.5) / 20))
    weights = draw_weights(0, range(20))
    estimate, low, high = compute_interval(weights @ values / weights.sum(1), 20).tolist()
    expected = stats.t.interval(0.97, 19, loc=3, scale=stats.sem(values))
    assert estimate == pytest.approx(3) and (low, high) == pytest.approx(expected, abs=0.04)


@pytest.mark.parametrize(("factor", "expected"), [(2, [2, -2, 6]), (-2, [-2, -6, 2]), (0, [0] * 3)])
def test_scaled_effects_keep_bounds_ordered(factor, expected):
    signed, sizes = torch.tensor([1.0, -1, 3]), torch.tensor([1.0, 0, 3])
    scaled = PairEffects(signed, sizes, signed[:, None], sizes, signed, 1.5).scale(factor)
    # As text, since -0.0 equals 0.0 but not in a file.
    assert str(scaled.target.tolist()) == str([float(value) for value in expected])
    assert scaled.matrix[:, 0].tolist() == expected
    assert scaled.off_target.equal(abs(factor) * sizes) and scaled.by_pair.equal(factor * sizes)
    assert scaled.resampled_target.equal(factor * signed) and scaled.margin_scale == 1.5
