"""The metric `M = covariance + ridge I` of a head, and the operations that it defines."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Literal

import numpy as np
import torch
from einops import pack, rearrange, reduce, unpack
from jaxtyping import Bool, Float
from torch import Tensor

from geomhooks.core.basis import GeometryBasis
from geomhooks.core.categorical import CategoricalGeometry, ShapeStatistics
from geomhooks.core.covariance import compute_condition_number
from geomhooks.core.errors import GeometryError, require_integer
from geomhooks.core.pairs import to_token_ids
from geomhooks.core.serialization import hash_tensors
from geomhooks.core.tensors import (
    FixedDtypeModule,
    compute_centred_logits,
    compute_cosine,
    dot,
    to_float64,
)
from geomhooks.core.vectors import (
    Intervention,
    Measurement,
    Vector,
    add_provenance,
    get_provenance,
    require_intervention,
    require_same_space,
    require_vector,
)

_MAX_NULL_DRAWS = 100_000


class Metric(FixedDtypeModule):
    """A copy of a head, with the metric fitted from it. Nothing here needs a tokenizer.

    The tensors are buffers. `population` masks the rows of `weight` that the mean and the
    covariance are taken over. `label` identifies the population and the ridge.
    """

    weight: Float[Tensor, "vocab d"]
    bias: Float[Tensor, " vocab"]
    population: Bool[Tensor, " vocab"]
    mean: Float[Tensor, " d"]
    covariance: Float[Tensor, "d d"]
    eigenvalues: Float[Tensor, " d"]
    eigenvectors: Float[Tensor, "d d"]

    def __init__(
        self, buffers: Mapping[str, Tensor], basis: GeometryBasis, ridge: float | None
    ) -> None:
        super().__init__()
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)
        self.basis = basis
        self._set_ridge(ridge)

    def _set_ridge(self, ridge: float | None) -> None:
        self._condition_number = compute_condition_number(self.eigenvalues, ridge or 0)
        self.ridge = ridge
        population_hash = hash_tensors({"population": self.population})[:8]
        self.label = f"{int(self.population.sum())} tokens ({population_hash}), ridge {ridge}"

    @property
    def whitening(self) -> Float[Tensor, "d d"]:
        """`W = M^-1/2`. Then `W M W^T = I`, which holds for the covariance only without a ridge."""
        return self._apply_power(torch.eye(len(self.covariance)), -0.5)

    def measurement(self, t: Float[Tensor, "... d"], *, tokens: Iterable[int] = ()) -> Measurement:
        """Declares a tensor to be a measurement, such as a difference of `W_U`'s columns.

        Args:
            t: Coordinates `[..., d_model]`. They are copied.
            tokens: The IDs of tokens that `t` was built from. An experiment won't test it on those.

        Returns:
            The measurement.

        Example:
            >>> from geomhooks import RepresentationGeometry
            >>> geometry = RepresentationGeometry.fit([[0.0, 2, 0, 2], [0, 0, 1, 1]])
            >>> geometry.measurement([2.0, 0])
            Measurement([2], 'tensor')
        """
        return self._wrap_tensor(Measurement, t.detach() if isinstance(t, Tensor) else t, tokens)

    def intervention(
        self, t: Float[Tensor, "... d"], *, tokens: Iterable[int] = ()
    ) -> Intervention:
        """Declares a tensor to be an activation at the head's input, or an edit of one.

        Args:
            t: Coordinates `[..., d_model]`. They are copied, unless `t` is learnable.
            tokens: The IDs of tokens that `t` was built from. An experiment won't test it on those.

        Returns:
            The intervention.

        Example:
            >>> from geomhooks import RepresentationGeometry
            >>> geometry = RepresentationGeometry.fit([[0.0, 2, 0, 2], [0, 0, 1, 1]])
            >>> (geometry.measurement([2.0, 0]) @ geometry.intervention([3.0, 1])).item()
            6.0
        """
        return self._wrap_tensor(Intervention, t, tokens)

    def whiten(self, x: Vector) -> Float[Tensor, "... d"]:
        """Coordinates in which the metric is Euclidean. The pairing `g @ h` is the same in them.

        Args:
            x: A measurement `g` or an intervention `h`.

        Returns:
            `W g` or `W^-T h`, as a plain tensor.

        Example:
            >>> from geomhooks import RepresentationGeometry
            >>> geometry = RepresentationGeometry.fit([[0.0, 2, 0, 2], [0, 0, 1, 1]])
            >>> geometry.whiten(geometry.measurement([1.0, 1])).tolist()
            [1.0, 2.0]
        """
        require_vector(x, self.basis, "whiten")
        whitened = self._apply_power(x.raw, -0.5 if isinstance(x, Measurement) else 0.5)
        return add_provenance(whitened, x.tokens, x.contexts)

    def unwhiten(
        self,
        t: Float[Tensor, "... d"],
        space: Literal["measurement", "intervention"] | type[Vector],
        *,
        tokens: Iterable[int] = (),
    ) -> Vector:
        """The inverse of `whiten`.

        Args:
            t: Whitened coordinates `[..., d_model]`.
            space: "measurement" or "intervention", or either type.
            tokens: The IDs of tokens that `t` was built from. An experiment won't test it on those.

        Returns:
            The vector of that space.

        Example:
            >>> from geomhooks import RepresentationGeometry
            >>> geometry = RepresentationGeometry.fit([[0.0, 2, 0, 2], [0, 0, 1, 1]])
            >>> geometry.unwhiten([1.0, 2], "measurement").raw.tolist()
            [1.0, 1.0]
        """
        is_measurement = space in ("measurement", Measurement)
        if not is_measurement and space not in ("intervention", Intervention):
            raise GeometryError(f"space must be 'measurement' or 'intervention', not {space!r}.")
        x = self._wrap_tensor(Measurement if is_measurement else Intervention, t, tokens)
        return replace(x, raw=self._apply_power(x.raw, 0.5 if is_measurement else -0.5))

    def dual(self, x: Vector) -> Vector:
        """Maps a vector to the other space with this metric.

        Args:
            x: A measurement `g` or an intervention `h`.

        Returns:
            The intervention `M^-1 g`, or the measurement `M h`.

        Example:
            >>> from geomhooks import RepresentationGeometry
            >>> geometry = RepresentationGeometry.fit([[0.0, 2, 0, 2], [0, 0, 1, 1]])
            >>> geometry.dual(geometry.measurement([1.0, 1])).raw.tolist()
            [1.0, 4.0]
        """
        require_vector(x, self.basis, "dual")
        space, exponent = (Intervention, -1) if isinstance(x, Measurement) else (Measurement, 1)
        return space(
            self._apply_power(x.raw, exponent),
            self.basis,
            metric=self.label,
            tokens=x.tokens,
            contexts=x.contexts,
            has_untracked_term=x.has_untracked_term,
        )

    def inner[V: Vector](self, a: V, b: V) -> Float[Tensor, "..."]:
        """The causal inner product.

        Args:
            a: Measurements or interventions.
            b: Vectors of the same space as `a`. The batch axes broadcast.

        Returns:
            `a^T M^-1 b` for measurements, and `a^T M b` for interventions.

        Example:
            >>> from geomhooks import RepresentationGeometry
            >>> geometry = RepresentationGeometry.fit([[0.0, 2, 0, 2], [0, 0, 1, 1]])
            >>> g = geometry.measurement([1.0, 1])
            >>> geometry.inner(g, g).item()
            5.0
        """
        require_same_space(require_vector(a, self.basis, "inner"), b, "inner")
        return dot(self.whiten(a), self.whiten(b))

    def cosine[V: Vector](self, a: V, b: V) -> Float[Tensor, "..."]:
        """The cosine under `inner`. For every pair of a batch, call `cosine(x[:, None], x)`.

        Args:
            a: Measurements or interventions.
            b: Vectors of the same space as `a`. The batch axes broadcast.

        Returns:
            The cosines.

        Example:
            >>> from geomhooks import RepresentationGeometry
            >>> geometry = RepresentationGeometry.fit([[0.0, 2, 0, 2], [0, 0, 1, 1]])
            >>> a, b = geometry.measurement([2.0, 1]), geometry.measurement([2.0, -1])
            >>> geometry.cosine(a, b).item()
            0.0
        """
        require_same_space(require_vector(a, self.basis, "cosine"), b, "cosine")
        return compute_cosine(self.whiten(a), self.whiten(b))

    def raw_cosine[V: Vector](self, a: V, b: V) -> Float[Tensor, "..."]:
        """The Euclidean cosine of the raw coordinates, as a baseline for `cosine`.

        Args:
            a: Measurements or interventions.
            b: Vectors of the same space as `a`. The batch axes broadcast.

        Returns:
            The cosines.

        Example:
            >>> from geomhooks import RepresentationGeometry
            >>> geometry = RepresentationGeometry.fit([[0.0, 2, 0, 2], [0, 0, 1, 1]])
            >>> a, b = geometry.measurement([2.0, 1]), geometry.measurement([2.0, -1])
            >>> geometry.raw_cosine(a, b).item()
            0.6
        """
        require_same_space(require_vector(a, self.basis, "raw_cosine"), b, "raw_cosine")
        return compute_cosine(a.raw, b.raw)

    def logit_bias(self, v: Intervention) -> Float[Tensor, "... vocab"]:
        """`v W_U`: what adding `v` to the head's input adds to the logits, in every context.

        Args:
            v: One intervention, or a batch of them.

        Returns:
            The change of each token's logit, as `[..., d_vocab]` in float64.

        Example:
            >>> from geomhooks import RepresentationGeometry
            >>> geometry = RepresentationGeometry.fit([[0.0, 2, 0, 2], [0, 0, 1, 1]])
            >>> geometry.logit_bias(geometry.intervention([1.0, 0])).tolist()
            [0.0, 2.0, 0.0, 2.0]
        """
        self.basis.require_equal(require_intervention(v, "logit_bias").basis, "logit_bias")
        rows, batch_shape = pack([v.raw.detach()], "* d")
        centred_logits = compute_centred_logits(rows, self.weight, self.mean)
        mean_logits = rearrange(dot(self.mean, rows), "row -> row 1")
        return unpack(centred_logits + mean_logits, batch_shape, "* vocab")[0]

    def categorical(
        self, vertices: Vector, *, rtol: float = 0.05, rank_rtol: float = 1e-6
    ) -> CategoricalGeometry:
        """The shape of a set of vertices under the metric of their space.

        Args:
            vertices: Measurements or interventions, as `[k, d_model]`.
            rtol: The largest spread of distances that still counts as a regular simplex.
            rank_rtol: Singular values below this fraction of the largest count as zero.

        Returns:
            Their rank, distances, angles and verdicts.

        Example:
            >>> from geomhooks import RepresentationGeometry
            >>> geometry = RepresentationGeometry.fit([[0.0, 2, 0, 2], [0, 0, 1, 1]])
            >>> geometry.categorical(geometry.unembeddings([0, 1, 2])).is_simplex
            True
        """
        return CategoricalGeometry(vertices, self.whiten(vertices), rtol, rank_rtol)

    def categorical_null(
        self, k: int, *, draws: int = 200, seed: int = 0, rtol: float = 0.05
    ) -> list[ShapeStatistics]:
        """The shapes of random sets of tokens, to compare a category's shape with.

        Args:
            k: The number of tokens in each set.
            draws: The number of sets.
            seed: Seeds the draws.
            rtol: As in `categorical`.

        Returns:
            For each set, its `affine_rank`, `is_simplex`, `is_regular_simplex`, `distance_spread`
            and `mean_distance`.

        Example:
            >>> from geomhooks import RepresentationGeometry
            >>> geometry = RepresentationGeometry.fit([[0.0, 2, 0, 2], [0, 0, 1, 1]])
            >>> [shape.affine_rank for shape in geometry.categorical_null(3, draws=2)]
            [2, 2]
        """
        samples = self._sample_rows(require_integer(k, "k", 2), draws, seed)
        shapes = (self.categorical(Measurement(rows, self.basis), rtol=rtol) for rows in samples)
        return list(map(ShapeStatistics.from_geometry, shapes))

    def random_concepts(self, pairs: int, *, draws: int = 200, seed: int = 0) -> Measurement:
        """The measurements of concepts made of random pairs, to compare a real concept with.

        Args:
            pairs: The number of pairs in each, up to half the population.
            draws: The number of concepts, up to 100,000.
            seed: Seeds the draws.

        Returns:
            Their mean differences, as `[draws, d_model]`.

        Example:
            >>> from geomhooks import RepresentationGeometry
            >>> geometry = RepresentationGeometry.fit([[0.0, 2, 0, 2], [0, 0, 1, 1]])
            >>> geometry.random_concepts(2, draws=5)
            Measurement([5, 2], 'tensor')
        """
        pair_count = min(require_integer(pairs, "pairs", 1), int(self.population.sum()) // 2)
        means = []
        for rows in self._sample_rows(2 * pair_count, draws, seed):
            lo, hi = rearrange(rows, "(end pair) d -> end pair d", end=2)
            means.append(reduce(hi - lo, "pair d -> d", "mean"))
        return Measurement(torch.stack(means), self.basis)

    def _apply_power(self, x: Tensor, exponent: float) -> Tensor:
        """Computes `x M^exponent` from the eigendecomposition."""
        gains = (self.eigenvalues + (self.ridge or 0)) ** exponent
        return (to_float64(x, device_of=gains) @ self.eigenvectors * gains) @ self.eigenvectors.T

    def _wrap_tensor[V: Vector](self, space: type[V], t: Tensor, tokens: Iterable[int]) -> V:
        """Wraps a float64 copy of `t`, or `t` itself if it is learnable, with its provenance."""
        if isinstance(t, Vector):
            raise GeometryError(
                f"Expected a plain tensor, not {t}. To turn a Measurement into an Intervention "
                "or back, call geometry.dual(x)."
            )
        provenance = get_provenance(t)
        t = t if isinstance(t, Tensor) else torch.as_tensor(t, dtype=torch.float64)
        if not (t.is_leaf and t.requires_grad):
            t = to_float64(t, device_of=self.covariance).clone()
        tokens = provenance.tokens.union(to_token_ids(tokens))
        return space(t, self.basis, tokens=tokens, contexts=provenance.contexts)

    def _sample_rows(self, count: int, draws: int, seed: int) -> Iterator[Float[Tensor, "count d"]]:
        """For each draw, yields the unembeddings of `count` distinct tokens of the population."""
        ids = self.population.nonzero().flatten()
        if count > len(ids):
            raise GeometryError(f"Can't draw {count} tokens from a population of {len(ids)}.")
        rng = np.random.default_rng(seed)
        for _ in range(require_integer(draws, "draws", 1, _MAX_NULL_DRAWS)):
            yield self.weight[ids[rng.choice(len(ids), count, replace=False).tolist()]].double()
