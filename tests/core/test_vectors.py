import dataclasses

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from geomhooks import GeometryError, Intervention, Measurement, RepresentationGeometry
from tests.tiny import unembedding

X = torch.arange(16.0, dtype=torch.float64).view(2, 8)


def test_arithmetic_preserves_type(geometry):
    for wrap, space in (
        (geometry.measurement, Measurement),
        (geometry.intervention, Intervention),
    ):
        a = wrap(X)
        total = sum([2 * a, a / 2, np.float64(3) * a]) - a * torch.tensor([1.0, 2]) + -a[0]
        assert type(total) is space and not isinstance(total, torch.Tensor)
        assert_close(total.raw, X * torch.tensor([[4.5], [3.5]]) - X[0])
    assert_close(geometry.measurement(X)[:, None] @ geometry.intervention(X), X @ X.T)


def test_invalid_operations_name_the_remedy(geometry):
    g, h = geometry.measurement(X), geometry.intervention(X)
    for call, remedy in [
        (lambda: g + h, "geometry.dual"),
        (lambda: h - g, "geometry.dual"),
        (lambda: geometry.inner(g, h), "measurement @ intervention"),
        (lambda: geometry.cosine(h, g), "geometry.dual"),
        (lambda: g @ g, "geometry.inner"),
        (lambda: g + X, "geometry.measurement"),
        (lambda: geometry.whiten(X), "geometry.measurement"),
        (lambda: geometry.dual(X), "geometry.measurement"),
        (lambda: geometry.intervention(g), "geometry.dual"),
        (lambda: geometry.logit_bias(g), "geometry.dual"),
        (lambda: geometry.unwhiten(X, "raw"), "'measurement' or 'intervention'"),
        (lambda: geometry.measurement(X[:, :5]), "d_model=8"),
        (lambda: geometry.measurement(X / 0), "NaN"),
        (lambda: geometry.cosine(g, g * 0), "zero vector"),
        (lambda: geometry.inner(g, g[[0, 1, 1]]), "must broadcast"),
        (lambda: geometry.concept([(0, 1)]).read(X[:, :1]), "last axes must be equal"),
        (lambda: geometry.categorical([g[0], g[1]]), "Measurement.stack"),
        (lambda: g / 0, "NaN or infinity"),
    ]:
        with pytest.raises(GeometryError, match=remedy):
            call()


def test_mixing_bases_is_rejected(geometry):
    g, other = geometry.measurement(X), RepresentationGeometry.fit(unembedding(seed=1))
    for call in (
        lambda: g + other.measurement(X),
        lambda: g @ other.intervention(X),
        lambda: other.whiten(g),
        lambda: geometry.logit_bias(other.intervention(X)),
    ):
        with pytest.raises(GeometryError, match="one geometry"):
            call()


def test_vectors_are_frozen_copies(geometry):
    source = X.clone()
    g = geometry.measurement(source)
    source += 1
    assert torch.equal(g.raw, X)
    with pytest.raises(dataclasses.FrozenInstanceError):
        g.raw = source


def test_metric_derived_requires_all_terms_derived(geometry):
    derived, declared = geometry.dual(geometry.measurement(X)), geometry.intervention(X)
    assert "metric-derived" in repr(2 * derived + derived)
    assert not declared.metric_derived and not (derived + declared).metric_derived


def test_logit_bias_is_product_with_unembedding(geometry):
    assert_close(geometry.logit_bias(geometry.intervention(X)), X @ unembedding())
    assert geometry.logit_bias(geometry.intervention(X[0])).shape == (60,)


def test_indexing_shares_token_set(geometry):
    """With a copy for each row, a loop over a vocabulary would take quadratic time."""
    batch = geometry.unembeddings(range(20))
    assert batch[3].tokens is (2 * batch[4]).tokens is batch.tokens
    assert (batch[3] + geometry.unembeddings([30])[0]).tokens == {*range(20), 30}
