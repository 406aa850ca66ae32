import numpy as np
import pytest
import torch
from scipy import stats

from geomhooks import MultiObjectiveGeometry
from geomhooks.analysis.reward_scores import RewardScores, tabulate_correlations

BOUNDS = ["correlation_low", "correlation_high"]


def tabulate(values, text_indices=None, digests=None):
    text_indices = np.arange(len(values)) if text_indices is None else text_indices
    digests = tuple(range(text_indices.max() + 1)) if digests is None else digests
    scores = RewardScores(torch.tensor(values), torch.tensor(text_indices), digests, [])
    return tabulate_correlations(MultiObjectiveGeometry(torch.eye(values.shape[1])), scores)


def sample_normal(count):
    return np.random.default_rng(0).multivariate_normal([1e6, -3], [[1, 1.2], [1.2, 4]], count)


def test_interval_approaches_fisher_on_normal_scores():
    values = sample_normal(3000)
    actual, exact = tabulate(values).iloc[0], stats.pearsonr(*values.T)
    assert actual.correlation == pytest.approx(exact.statistic)
    expected = np.array(exact.confidence_interval(0.97)) - exact.statistic
    assert actual[BOUNDS].to_numpy(float) - actual.correlation == pytest.approx(expected, rel=0.15)


def test_interval_matches_jackknife_over_texts():
    values, text_indices = sample_normal(36), np.arange(12).repeat([1, 5] * 6)
    values[0] += [1, -1]
    leave_one_out = np.arctanh([np.corrcoef(values[text_indices != t].T)[0, 1] for t in range(12)])
    degrees_of_freedom = 12 / stats.kurtosis(leave_one_out, fisher=False)
    centre = np.arctanh(np.corrcoef(values.T)[0, 1])
    expected = stats.t.interval(0.97, degrees_of_freedom, centre, 11**0.5 * leave_one_out.std())
    assert np.abs(np.tanh(expected)).max() < 0.99  # Near 1, any margin would pass.
    np.testing.assert_allclose(
        tabulate(values, text_indices)[BOUNDS].iloc[0], np.tanh(expected), atol=1e-6
    )


def test_interval_ignores_repeated_tokens_and_text_order():
    values = sample_normal(20)
    once = tabulate(values)[BOUNDS].to_numpy()
    repeated = tabulate(values.repeat(5, 0), np.arange(20).repeat(5))
    reordered = tabulate(values[::-1].copy(), digests=tuple(reversed(range(20))))
    assert repeated.n.item() == 100
    for other in (repeated, reordered):
        np.testing.assert_allclose(other[BOUNDS], once)


def test_interval_is_nan_for_few_texts_and_a_point_for_perfect_correlation():
    assert tabulate(sample_normal(7))[BOUNDS].isna().all(axis=None)
    first = sample_normal(9)[:, 1]
    actual = tabulate(np.stack([first, -2 * first], 1))
    np.testing.assert_allclose(actual[["correlation", *BOUNDS]], -1)
