"""Bounds against textbook intervals, and coverage where the truth is known in closed form."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import stats

from geomhooks import Experiment, Steer
from geomhooks.experiment.context_effects import ContextTotals, compute_kl_ratio
from geomhooks.experiment.pair_effects import PairEffects
from geomhooks.models.synthetic import planted
from geomhooks.stats.bootstrap import draw_weights
from geomhooks.stats.intervals import ContextErrors, GapMeans
from tests import tiny

PAIRS = {"a": [(i, i + 1) for i in range(10, 30, 2)], "b": [(i, i + 1) for i in range(30, 46, 2)]}
CONTEXTS = np.random.default_rng(0).integers(4, 150, (16, 3)).tolist()


@pytest.fixture(scope="module")
def model():
    return tiny.model("llama")


@pytest.fixture(scope="module")
def demo():
    return planted()


def compute_context_effects(values, seed=0, chunk=5):
    """`values` is [context, cell], and stands for every column."""
    values, weights = torch.as_tensor(values), draw_weights(seed, range(len(values)))
    totals = ContextTotals([True] * values.shape[1])
    for part, own in zip(values.split(chunk), weights.split(chunk, -1), strict=True):
        variance = torch.ones_like(part)
        totals.add(torch.stack([part] * 5 + [variance], -1), own)
    return totals.compute_effects(weights.sum(-1), len(values))


def create_gap_means(changes, seed=0, crossed=False, **options):
    """`changes` is [condition, concept, pair]."""
    changes = torch.as_tensor(changes)
    _, concepts, pairs = changes.shape
    weights = draw_weights(seed, range(concepts * pairs)).view(-1, 1, concepts, pairs)
    return GapMeans(
        sums=(weights * changes).sum(-1).transpose(0, 1).numpy(),
        weights=[weights.sum(-1)[:, 0].numpy()] * len(changes),
        unit_counts=torch.full((concepts,), pairs),
        is_cross_validated=torch.full((concepts,), crossed),
        **options,
    )


def compute_student_margin(values):
    return stats.t.ppf(0.985, len(values) - 1) * stats.sem(values)


def compute_coverage(intervals, truth):
    return np.mean([low <= truth <= high for _, low, high in intervals])


@pytest.mark.parametrize(("flips", "contexts"), [(0, 16), (1, 16), (5, 32), (32, 32), (9, 256)])
def test_flip_rate_has_clopper_pearson_interval(flips, contexts):
    (means,) = compute_context_effects((np.arange(contexts) < flips)[:, None].astype(float))
    exact = stats.binomtest(flips, contexts).proportion_ci()
    slack = 0.08 * (exact.high - exact.low)  # for the noise of 999 resamples
    assert means.intervals["flip_rate"].tolist() == pytest.approx(
        [flips / contexts, *exact], abs=slack
    )


def test_only_zero_vector_has_zero_width_interval(model):
    def never(concept, shift):
        return Steer(concept.intervention(shift), where=concept.above(1e9))

    experiment = Experiment(
        PAIRS, CONTEXTS, methods=["noop", "metric"], shifts=[1e-6], edits={"never": never}
    )
    with pytest.warns(UserWarning, match="changed no logit"):
        rows = experiment.run(model).summary.query("concept == 'a'").set_index("method")
    none_of_16 = stats.binomtest(0, 16).proportion_ci().high
    assert rows.flip_rate.tolist() == [0, 0, 0]
    assert rows.flip_rate_high.tolist() == pytest.approx([0, none_of_16, none_of_16])
    assert rows.loc["noop", ["kl_high", "target_high", "off_target_high"]].tolist() == [0, 0, 0]
    assert rows.loc["never", ["kl_high", "target_high", "off_target_high"]].isna().all()


@pytest.mark.parametrize(
    ("column", "population"), [("kl", stats.lognorm(1)), ("mass", stats.beta(0.05, 5))]
)
def test_skewed_columns_are_covered_with_16_contexts(column, population):
    values = population.rvs((16, 600), random_state=0)
    actual = [means.intervals[column] for means in compute_context_effects(values)]
    assert compute_coverage(actual, population.mean()) >= 0.95


def test_constant_kl_has_closed_form_bounds():
    """The added context's share is Beta(1, n), and it is worth 0 or twice the largest KL."""
    share = stats.beta(1, 12).ppf(0.975)
    (means,) = compute_context_effects(np.full((12, 1), 3.0))
    assert means.intervals["kl"].tolist() == pytest.approx([3, 3 * (1 - share), 3 * (1 + share)])
    falling = np.linspace(5, 1, 12)[:, None]
    whole, chunked = (
        compute_context_effects(falling, chunk=size)[0].intervals["kl"] for size in (12, 5)
    )
    torch.testing.assert_close(whole, chunked)


@pytest.mark.parametrize("pairs", [6, 40])
@pytest.mark.parametrize("crossed", [False, True])
def test_mean_change_has_student_interval(pairs, crossed):
    changes = 2 + stats.norm.ppf((np.arange(pairs) + 0.5) / pairs)
    estimate, low, high = create_gap_means(
        changes[None, None], crossed=crossed
    ).compute_signed_intervals()[:, 0]
    assert estimate == pytest.approx(2)
    expected = compute_student_margin(changes) * (2**0.5 if crossed else 1)
    assert (high - low) / 2 == pytest.approx(expected, rel=0.06)


def test_three_control_draws_have_two_degrees_of_freedom():
    draws = np.array([1.0, 2.0, 3.0])
    changes = np.broadcast_to(draws[:, None, None], (3, 1, 40)).copy()
    means = create_gap_means(changes, condition_weights=draw_weights(1, range(3)))
    for _, low, high in (
        means.compute_signed_intervals()[:, 0],
        means.compute_absolute_interval(torch.tensor([True])),
    ):
        assert high - 2 == pytest.approx(compute_student_margin(draws), rel=0.1)
        assert low <= 0


@pytest.mark.parametrize("true_change", [0, 0.3, -3])
def test_off_target_interval_covers_truth(true_change):
    rng, among = np.random.default_rng(0), torch.ones(6, dtype=torch.bool)
    samples = rng.normal(true_change, 1, (150, 1, 6, 8))
    actual = [create_gap_means(changes).compute_absolute_interval(among) for changes in samples]
    assert compute_coverage(actual, abs(true_change)) >= 0.95
    # No wider than one concept's interval would be.
    assert np.median([high - low for _, low, high in actual]) < 2 * 1.96 / 8**0.5


def test_context_variance_sets_margin_of_contextual_change():
    changes = torch.from_numpy(stats.norm.ppf((np.arange(32) + 0.5) / 32))
    by_context, by_pair = draw_weights(0, range(32)), draw_weights(1, range(40))
    weights = by_pair.sum(-1)[None, :, None].numpy()
    errors = weights * (by_context @ changes / by_context.sum(-1))[:, None].numpy()
    unit_counts, is_cross_validated = torch.tensor([40]), torch.tensor([False])
    means = GapMeans(
        3 * weights, weights, unit_counts, is_cross_validated, ContextErrors(errors, 32)
    )
    _, low, high = means.compute_signed_intervals()[:, 0]
    expected = stats.t.ppf(0.985, 32 / 4) * stats.sem(changes)
    assert (high - low) / 2 == pytest.approx(expected, rel=0.06)


def create_matched_effects(kl, changes):
    """A method with the same KL in each of 8 contexts, and these changes of its pairs."""
    means = create_gap_means(changes[None, None])
    return SimpleNamespace(
        on_pairs=PairEffects(*[None] * 4, means.resampled[:, 0], means.margin_scales.item()),
        on_contexts=compute_context_effects(np.full((8, 1), kl))[0],
    )


def test_kl_ratio_includes_matched_shift_uncertainty():
    """A KL that grows as the power 2.5 has 2.5 times the relative error of the effect."""
    changes = 20 + stats.norm.ppf((np.arange(40) + 0.5) / 40)
    noisy, exact = (
        create_matched_effects(1.0, changes),
        create_matched_effects(4.0, np.full(40, 20.0)),
    )
    for own, reference, ratio in ((noisy, exact, 0.25), (exact, noisy, 4)):
        estimate, low, high = compute_kl_ratio("kl", own, reference, context_count=8)
        assert estimate == pytest.approx(ratio)
        assert (high / low).log() / 2 == pytest.approx(
            2.5 * compute_student_margin(changes) / 20, rel=0.06
        )


def test_ratio_of_skewed_kls_is_covered():
    on_pairs = create_matched_effects(1.0, np.ones(8)).on_pairs
    values = np.random.default_rng(0).lognormal(0, 1, (16, 400))
    values[:, ::2] = 1  # Only the numerator varies, so that its skew can't cancel.
    methods = [
        SimpleNamespace(on_pairs=on_pairs, on_contexts=own)
        for own in compute_context_effects(values)
    ]
    actual = [compute_kl_ratio("kl", own, methods[0], 16) for own in methods[1::2]]
    assert compute_coverage(actual, np.exp(0.5)) >= 0.9


@pytest.mark.parametrize(
    ("pairs", "contexts", "method", "missing"),
    [
        (6, 8, "metric", set()),
        (5, 8, "metric", {"target", "kl_vs_raw"}),
        (6, 7, "metric", {"kl", "kl_vs_raw"}),
        (6, 16, "clamp", set()),
        (6, 15, "clamp", {"target", "off_target", "kl_vs_raw"}),
    ],
)
def test_bounds_are_nan_below_minimum_sample_size(demo, pairs, contexts, method, missing):
    concepts = {name: demo.concepts[name][:pairs] for name in ("gender", "plural")}
    experiment = Experiment(concepts, demo.contexts[:contexts], methods=["raw", method], shifts=[1])
    row = experiment.run(demo.model).matched.set_index("method").loc[method].iloc[0]
    columns = ("target", "off_target", "kl", "mass", "kl_vs_raw")
    assert row[list(columns)].notna().all()
    assert {name for name in columns if np.isnan(row[f"{name}_low"])} == missing
