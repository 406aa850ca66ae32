"""The shape of a set of explicit vertices under the metric of their space."""

from dataclasses import replace
from typing import NamedTuple, Self

import torch
from einops import rearrange, reduce
from jaxtyping import Bool, Float
from torch import Tensor

from geomhooks.core.display import Describable
from geomhooks.core.errors import GeometryError, require_finite_number
from geomhooks.core.vectors import Vector


class ShapeStatistics(NamedTuple):
    """The statistics of a `CategoricalGeometry` without its matrices."""

    affine_rank: int
    is_simplex: bool
    is_regular_simplex: bool
    distance_spread: float
    mean_distance: float

    @classmethod
    def from_geometry(cls, geometry: "CategoricalGeometry") -> Self:
        return cls(*(getattr(geometry, name) for name in cls._fields))


class CategoricalGeometry(Describable):
    """The shape of a set of vertices, after whitening. Build it with `geometry.categorical`.

    Shape alone does not show that the vertices form a category that the model uses.

    Attributes:
        vertices: The vertices as they were given. Degenerate ones are kept.
        affine_rank: The dimension of the space that they span about their centroid.
        mean_distance: The mean distance between two vertices.
        distance_spread: The range of those distances, divided by their mean.
    """

    def __init__(self, vertices: Vector, whitened: Tensor, rtol: float, rank_rtol: float) -> None:
        if whitened.ndim != 2 or len(whitened) < 2:
            raise GeometryError(
                f"categorical needs at least two vertices, as [k, d_model], not "
                f"{list(whitened.shape)}."
            )
        for name, tolerance in (("rtol", rtol), ("rank_rtol", rank_rtol)):
            if not 0 <= require_finite_number(tolerance, name) < 1:
                raise GeometryError(f"{name} must be at least 0 and below 1, not {tolerance}.")
        self.vertices, self.rtol = vertices, rtol
        # The points have unit scale, so that no verdict depends on their overall size.
        self._scale = whitened.detach().abs().max().clamp_min(torch.finfo(torch.float64).tiny)
        scaled = whitened.detach() / self._scale
        self._points = scaled - reduce(scaled, "vertex d -> d", "mean")
        singular_values = torch.linalg.svdvals(self._points)
        # Centring leaves a rounding error in proportion to the vertices' distance from the origin.
        self._tolerance = max(rank_rtol * singular_values[0], 1e-13 * scaled.norm())
        self.affine_rank = min(int((singular_values > self._tolerance).sum()), len(scaled) - 1)
        distances = torch.pdist(self._points)
        relative_range = ((distances.max() - distances.min()) / distances.mean()).item()
        self.distance_spread = relative_range if self.affine_rank else torch.nan
        self.mean_distance = (distances.mean() * self._scale).item()

    @property
    def centroid(self) -> Vector:
        """The mean of the vertices."""
        return replace(self.vertices, raw=reduce(self.vertices.raw, "vertex d -> d", "mean"))

    @property
    def centred(self) -> Vector:
        """The vertices minus their centroid."""
        return self.vertices - self.centroid

    @property
    def gram(self) -> Float[Tensor, "k k"]:
        """The inner products of the centred vertices."""
        return self._points @ self._points.T * self._scale**2

    @property
    def distances(self) -> Float[Tensor, "k k"]:
        """The pairwise distances between the vertices."""
        return _compute_distances(self._points, self._points) * self._scale

    @property
    def angle_valid(self) -> Bool[Tensor, "k k"]:
        """False where either vertex is at the centroid."""
        is_nonzero = self._points.norm(dim=-1) > self._tolerance
        return rearrange(is_nonzero, "vertex -> vertex 1") & is_nonzero

    @property
    def angles(self) -> Float[Tensor, "k k"]:
        """The angles at the centroid, in radians, with NaN where they are not valid."""
        units = self._points / self._points.norm(dim=-1, keepdim=True)
        # Unlike acos of a cosine, this is accurate near 0 and pi.
        angles = 2 * torch.atan2(
            _compute_distances(units, units), _compute_distances(units, -units)
        )
        return angles.where(self.angle_valid, torch.nan)

    @property
    def is_simplex(self) -> bool:
        """Whether the vertices are affinely independent."""
        return self.affine_rank == len(self._points) - 1

    @property
    def is_regular_simplex(self) -> bool:
        """Whether they also have equal pairwise distances, within `rtol`."""
        return self.is_simplex and self.distance_spread <= self.rtol

    def describe(self) -> dict[str, object]:
        return {
            "space": type(self.vertices).__name__,
            "vertices": len(self._points),
            "affine rank": self.affine_rank,
            "simplex": self.is_simplex,
            "regular simplex": self.is_regular_simplex,
            "distance spread": self.distance_spread,
            "rtol": self.rtol,
        }

    def __repr__(self) -> str:
        return (
            f"CategoricalGeometry({len(self._points)} vertices, affine rank {self.affine_rank}, "
            f"spread {self.distance_spread:.3g}, regular={self.is_regular_simplex})"
        )


def _compute_distances(a: Tensor, b: Tensor) -> Tensor:
    return torch.cdist(a, b, compute_mode="donot_use_mm_for_euclid_dist")
