import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from geomhooks.experiment.evaluators.constant import EditBatch, Sweep
from geomhooks.experiment.evaluators.metrics import ConceptTokens, Distributions, compute_effects
from tests.experiment import oracle

# Two pairs share token 3, and token 5 is on both sides.
PAIRS = [(0, 1), (2, 3), (4, 3), (6, 5), (5, 7), (8, 9)]
SHIFTS = [1e-3, -1e-3, 0.1, 1, -4, 20, 100, -100]


def create_problem(seed, peak, vocab, size=0.3):
    rng = np.random.default_rng(seed)
    logits = peak * rng.standard_normal((4, vocab)) + 1000
    logits[0, 2:4] += 5 * peak  # One context's mass is all in a merged group.
    return logits, size * rng.standard_normal((2, vocab))


def evaluate_in_batch(p, concept, changes, edits):
    return Sweep(changes, concept).compute_effects(p, edits).stack()


def evaluate_separately(p, concept, changes, edits):
    by_edit = (
        (changes[edits.vector_index] * edits.scale[:, None]).expand(len(p.top), -1, -1).unbind(1)
    )
    return torch.stack([compute_effects(s, p, concept, edits.test[0]).stack() for s in by_edit], 1)


@pytest.fixture(params=[evaluate_in_batch, evaluate_separately], scope="module")
def evaluate(request):
    return request.param


def compute_columns(evaluate, logits, changes, shifts=SHIFTS):
    vector, scale = torch.cartesian_prod(
        torch.arange(2.0).double(), torch.tensor(shifts).double()
    ).T
    test = torch.tensor([[False, True, True, True, True, False]]).expand(len(scale), -1)
    batch = EditBatch(vector.long(), scale, test)
    concept = ConceptTokens(torch.tensor(PAIRS), torch.device("cpu"))
    actual = evaluate(
        Distributions(torch.tensor(logits)), concept, torch.tensor(changes), batch
    ).numpy()
    edits = changes[batch.vector_index] * scale[:, None].numpy()
    np.testing.assert_allclose(actual[..., -1] / edits.var(1), 1)
    return actual[..., :5], edits


@given(st.integers(0, 999), st.sampled_from([0.01, 1, 4, 30, 500]), st.sampled_from([0.3, 5]))
def test_columns_match_oracle(evaluate, seed, peak, size):
    logits, changes = create_problem(seed, peak, 2000, size)
    actual, edits = compute_columns(evaluate, logits, changes)
    expected = [[oracle.columns(row, s, PAIRS, PAIRS[1:5]) for s in edits] for row in logits]
    np.testing.assert_allclose(actual, expected, rtol=1e-7, atol=1e-11)
    assert (actual >= 0).all() and np.isfinite(actual).all()


@pytest.mark.parametrize("peak", [0.01, 3, 25])
def test_small_kl_keeps_relative_accuracy(evaluate, peak):
    logits, changes = create_problem(0, peak, 40)
    actual, edits = compute_columns(evaluate, logits, changes, [1e-6, 1e-3, 1])
    expected = np.array(
        [[oracle.compute_exact_kls(row, s, PAIRS) for s in edits] for row in logits]
    )
    assert expected.min() < 1e-13
    np.testing.assert_allclose(actual[..., :2], expected, rtol=1e-6, atol=1e-70)


def test_flip_to_unranked_token_is_detected(evaluate):
    logits, changes = np.full((1, 3000), -50.0), np.full((2, 3000), -50.0)
    logits[0, 10:1000], changes[:, 1000:2000] = -1, 5
    logits[0, 0], changes[:, 0] = 0, 0
    logits[0, 2500], changes[:, 2500] = -2, [2.1, 1.9]
    assert compute_columns(evaluate, logits, changes, [1])[0][0, :, -1].tolist() == [1, 0]


def test_typical_conditions_skip_stable_fallback(evaluate, monkeypatch):
    for module in ("constant", "metrics"):
        monkeypatch.delattr(f"geomhooks.experiment.evaluators.{module}.compute_stable_effects")
    logits, changes = create_problem(0, 3, 5000)
    assert compute_columns(evaluate, logits[1:], changes)[0].shape == (3, 16, 5)
