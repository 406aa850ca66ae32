import math

import pytest
import torch
from torch.testing import assert_close

from geomhooks import GeometryError, RepresentationGeometry
from tests.tiny import unembedding

EYE = torch.eye(8, dtype=torch.float64)


@pytest.mark.parametrize("scale", [1e-150, 1e-8, 1, 1e12])
@pytest.mark.parametrize("space", ["measurement", "intervention"])
@pytest.mark.parametrize(
    ("points", "rank", "simplex", "regular"),
    [
        (EYE[:3], 2, True, True),
        (EYE[:3] + 1e4, 2, True, True),
        (EYE[:3] * torch.tensor([[1], [1], [2]]), 2, True, False),
        (torch.stack([EYE[0], EYE[1], -EYE[0], -EYE[1]]), 2, False, False),
        (EYE[[0, 0, 1]], 1, False, False),
        (EYE[[0, 0, 0]] * 0.1, 0, False, False),
    ],
)
def test_verdicts_are_scale_invariant(geometry, space, scale, points, rank, simplex, regular):
    shape = geometry.categorical(geometry.unwhiten(points * scale, space))
    assert shape.affine_rank == rank
    assert (shape.is_simplex, shape.is_regular_simplex) == (simplex, regular)
    assert len(shape.vertices.raw) == len(points)


def test_regular_triangle_matches_closed_form(geometry):
    shape = geometry.categorical(geometry.unwhiten(3 * EYE[:3], "measurement"))
    off_diagonal = 1 - EYE[:3, :3]
    assert_close(shape.distances, 3 * math.sqrt(2) * off_diagonal)
    assert shape.mean_distance == pytest.approx(3 * math.sqrt(2))
    assert_close(shape.gram, 9 * EYE[:3, :3] - 3)
    assert_close(shape.angles, 2 * math.pi / 3 * off_diagonal)
    assert_close(shape.centred.raw.sum(0), 0 * EYE[0])


def test_vertex_at_centroid_has_nan_angles(geometry):
    shape = geometry.categorical(geometry.measurement(EYE[0] * torch.tensor([[1], [2], [3]])))
    assert shape.angle_valid.tolist() == [[1, 0, 1], [0, 0, 0], [1, 0, 1]]
    assert torch.equal(shape.angles.isnan(), ~shape.angle_valid)
    assert shape.angles[0, 2] == pytest.approx(math.pi)


def test_is_regular_simplex_uses_rtol(geometry):
    vertices = geometry.unwhiten(EYE[:3] * torch.tensor([[1], [1], [1.02]]), "measurement")
    assert geometry.categorical(vertices, rtol=0.011).is_regular_simplex
    assert not geometry.categorical(vertices, rtol=0.009).is_regular_simplex


def test_categorical_rejects_invalid_vertices(geometry):
    for vertices, cause in (
        (EYE, "Measurement.*not a Tensor"),
        (geometry.measurement(EYE[0]), "two vertices"),
    ):
        with pytest.raises(GeometryError, match=cause):
            geometry.categorical(vertices)


def test_random_tokens_are_nearly_regular_in_high_dimension(geometry):
    wide = RepresentationGeometry.fit(unembedding(256, 3000))
    wide_spreads, narrow_spreads = (
        [shape.distance_spread for shape in g.categorical_null(4, draws=20)]
        for g in (wide, geometry)
    )
    assert len(set(wide_spreads)) == 20 and max(wide_spreads) < 0.25 < sum(narrow_spreads) / 20
