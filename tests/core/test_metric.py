import re

import numpy as np
import pytest
import scipy.linalg
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.testing import assert_close

from geomhooks import GeometryError, Intervention, Measurement, RepresentationGeometry
from tests.tiny import unembedding

fit = RepresentationGeometry.fit
seeds = st.integers(0, 10_000)
ridges = st.none() | st.floats(1e-3, 1e3)


def create_vectors(seed, *shape):
    return torch.randn(*shape, 8, dtype=torch.float64, generator=torch.manual_seed(seed))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_covariance_matches_numpy(dtype):
    U = unembedding(300, 4500).to(dtype)  # Several chunks and bands, with remainders.
    expected = np.cov(U.double().numpy(), bias=True)
    np.testing.assert_allclose(fit(U, ridge=1.0).covariance, expected, rtol=1e-10, atol=1e-10)


def test_large_common_offset_preserves_precision():
    assert_close(fit(unembedding() + 1e7).covariance, fit(unembedding()).covariance)


@pytest.mark.parametrize("ridge", [None, 2.0])
def test_operations_match_scipy(ridge):
    U, a, b = unembedding(), create_vectors(1, 4, 3), create_vectors(2, 3)
    geometry = fit(U, ridge=ridge)
    M = np.cov(U.numpy(), bias=True) + (ridge or 0) * np.eye(8)
    root, inverse = torch.tensor(scipy.linalg.sqrtm(M)), torch.tensor(np.linalg.inv(M))
    for wrap, gram, whitening in (
        (geometry.measurement, inverse, inverse @ root),
        (geometry.intervention, torch.tensor(M), root),
    ):
        x, y = wrap(a), wrap(b)
        assert_close(geometry.whiten(x), a @ whitening)
        assert_close(geometry.dual(x).raw, a @ gram)
        assert_close(geometry.inner(x, y), (a @ gram * b).sum(-1))
        assert_close(
            geometry.cosine(x, y), torch.cosine_similarity(a @ whitening, b @ whitening, dim=-1)
        )
        assert_close(geometry.raw_cosine(x, y), torch.cosine_similarity(a, b, dim=-1))
    assert geometry.diagnostics.condition_number == pytest.approx(np.linalg.cond(M))


@given(seeds, ridges)
def test_whitening_preserves_pairing_and_is_invertible(seed, ridge):
    geometry = fit(unembedding(seed=seed), ridge=ridge)
    g, h = (
        geometry.measurement(create_vectors(seed, 3)),
        geometry.intervention(create_vectors(seed + 1, 3)),
    )
    assert_close((geometry.whiten(g) * geometry.whiten(h)).sum(-1), g @ h)
    for x, space in ((g, "measurement"), (h, "intervention"), (g, Measurement), (h, Intervention)):
        for restored in (
            geometry.unwhiten(geometry.whiten(x), space),
            geometry.dual(geometry.dual(x)),
        ):
            assert type(restored) is type(x)
            assert_close(restored.raw, x.raw)


@given(seeds)
def test_cosine_is_invariant_to_change_of_basis(seed):
    U, x = unembedding(seed=seed), create_vectors(seed, 2)
    A = torch.linalg.qr(create_vectors(seed, 8)).Q * torch.logspace(-1, 1, 8)
    assume(torch.linalg.cond(A @ U) < 1e4)  # A nearly singular image would be rejected.
    before, after = fit(U), fit(A @ U + 3)
    for space, transformed in (("measurement", x @ A.T), ("intervention", x @ A.inverse())):
        old, new = getattr(before, space)(x), getattr(after, space)(transformed)
        assert_close(after.cosine(new[0], new[1]), before.cosine(old[0], old[1]))


@given(seeds, st.floats(1e-2, 1e3))
def test_ridge_whitens_metric_but_not_covariance(seed, ridge):
    geometry = fit(unembedding(seed=seed), ridge=ridge)
    W, eye = geometry.whitening, torch.eye(8, dtype=torch.float64)
    assert_close(W @ (geometry.covariance + ridge * eye) @ W.T, eye)
    assert not torch.allclose(W @ geometry.covariance @ W.T, eye)


@pytest.mark.parametrize("ridge", [None, 1e-15])
@pytest.mark.parametrize("noise", [0, 1e-6])
def test_singular_fit_error_suggests_sufficient_ridge(ridge, noise):
    U = unembedding()
    U[0] = U[1] + noise * U[0]
    with pytest.raises(GeometryError, match="singular.*rank 7 of 8") as error:
        fit(U, ridge=ridge)
    suggested_ridge = float(re.search(r"ridge=(\S+) would work", str(error.value))[1])
    assert fit(U, ridge=suggested_ridge).diagnostics.rank == 7


@pytest.mark.parametrize("ridge", [0, -1, float("nan"), float("inf"), "1", True])
def test_fit_rejects_invalid_ridge(ridge):
    with pytest.raises(GeometryError, match="ridge must be"):
        fit(unembedding(), ridge=ridge)


@pytest.mark.parametrize("invalid", [float("nan"), float("inf")])
@pytest.mark.parametrize("tokens", [None, range(30)])
def test_fit_rejects_non_finite_weights_outside_population(invalid, tokens):
    U = unembedding()
    U[2, 50] = invalid
    with pytest.raises(GeometryError, match="NaN or infinity"):
        fit(U, tokens=tokens)


def test_population_changes_covariance_but_not_basis(geometry):
    U, token_ids = unembedding(), list(range(58, 10, -2))
    for subset in (fit(U, tokens=token_ids), geometry.refit(tokens=torch.tensor(token_ids))):
        np.testing.assert_allclose(subset.covariance, np.cov(U[:, token_ids], bias=True))
        assert subset.basis == geometry.basis
        assert subset.diagnostics.population == 24
    assert geometry.diagnostics.population == 60
    for invalid in ([1, 1, 2], [3], [1, 60], [True, False]):
        with pytest.raises(GeometryError, match="token"):
            fit(U, tokens=invalid)


def test_refit_with_ridge_reuses_eigendecomposition(geometry):
    refitted = geometry.refit(ridge=0.5)
    assert refitted.eigenvectors is geometry.eigenvectors
    assert torch.equal(refitted.whitening, fit(unembedding(), ridge=0.5).whitening)
    assert (geometry.ridge, refitted.ridge, refitted.refit(tokens=range(40)).ridge) == (
        None,
        0.5,
        0.5,
    )


def test_fit_rejects_head_that_exceeds_memory():
    with pytest.raises(GeometryError, match=r"needs about 40000\.\d GB.*transposed"):
        fit(torch.zeros(1).expand(1_000_000, 4))
