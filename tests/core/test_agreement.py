import numpy as np
import pytest
import torch

from geomhooks.core.concepts import compute_agreement, get_chance_cosine


def create_differences(count: int, seed: int, d: int = 400) -> torch.Tensor:
    """Rows with a common part, whose cosine with each other is about 0.3."""
    noise = torch.randn(count + 1, d, generator=torch.manual_seed(seed), dtype=torch.float64)
    return 0.65 * noise[0] + noise[1:]


def test_agreement_is_cosine_with_mean_of_other_unit_differences():
    rows = create_differences(6, seed=0) * torch.arange(1, 7)[:, None]
    units = rows.numpy() / np.linalg.norm(rows.numpy(), axis=1, keepdims=True)
    other_means = [np.delete(units, i, 0).mean(0) for i in range(6)]
    expected = [
        unit @ mean / np.linalg.norm(mean) for unit, mean in zip(units, other_means, strict=True)
    ]
    assert compute_agreement(rows).tolist() == pytest.approx(expected)


@pytest.mark.parametrize(("count", "reversed_count"), [(3, 1), (5, 2), (30, 9)])
@pytest.mark.parametrize("seed", range(3))
def test_reversed_pairs_are_excluded_from_the_mean(count, reversed_count, seed):
    rows = create_differences(count, seed)
    rows[:reversed_count] *= -1
    scores = compute_agreement(rows)
    assert (scores[:reversed_count] < -get_chance_cosine(400)).all()
    assert scores[reversed_count:].tolist() == pytest.approx(
        compute_agreement(rows[reversed_count:]).tolist()
    )


def test_chance_cosine_has_five_percent_false_positive_rate():
    unrelated_rows = torch.randn(600, 400, generator=torch.manual_seed(9), dtype=torch.float64)
    concept = create_differences(4, seed=0)
    scores = torch.stack(
        [compute_agreement(torch.cat([row[None], concept]))[0] for row in unrelated_rows]
    )
    assert 0.025 < (scores.abs() > get_chance_cosine(400)).double().mean() < 0.075


def test_single_pair_scores_nan_and_opposed_pairs_score_negative():
    assert compute_agreement(create_differences(1, seed=0)).isnan().all()
    assert (compute_agreement(create_differences(2, seed=0) * torch.tensor([[1], [-1]])) < 0).all()
