"""The two dual spaces as two types, so that a vector can't be used in the wrong one.

A vector tracks its provenance, the tokens and contexts that it was built from, so that it is never
evaluated on them.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float, Int
from torch import Tensor, UntypedStorage

from geomhooks.core.basis import GeometryBasis, belongs_to_reward_head
from geomhooks.core.errors import GeometryError, require_finite_number
from geomhooks.core.serialization import Serializable, State
from geomhooks.core.tensors import dot, move_to_common_device, to_float64

ESTIMATED_LABEL = "estimated from contexts"


class Provenance(NamedTuple):
    """The token IDs and the context digests that a tensor was built from."""

    tokens: frozenset[int] = frozenset()
    contexts: frozenset[int] = frozenset()


# The provenance of plain tensors, such as `vector.raw`. The key is the storage, so that views and
# detached tensors share an entry. Arithmetic allocates a new storage, which has none.
_PROVENANCE_BY_STORAGE: WeakKeyDictionary[UntypedStorage, Provenance] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False, repr=False)
class Vector(Serializable):
    """Coordinates in one head's basis. Indexing selects along the batch axes.

    Attributes:
        raw: The coordinates, `[..., d_model]`.
        basis: The head that they belong to.
        metric: The label of the metric that derived the vector from the other space, if one did.
        tokens: The tokens that it was built from. An experiment won't test it on those.
        contexts: Digests of the contexts that it was built from. Nor is it tested on those.
        row_contexts: For `activations`, each row's digest, so that a slice has its own contexts.
        pool: The `pool` of the `activations` that it was computed from, if that is known.
        has_untracked_term: Whether one of its operands had neither `tokens` nor `contexts`.
    """

    raw: Float[Tensor, "... d"]
    basis: GeometryBasis
    metric: str | None = None
    tokens: frozenset[int] = frozenset()
    contexts: frozenset[int] = frozenset()
    row_contexts: Int[Tensor, "..."] | None = None
    pool: str | None = None
    has_untracked_term: bool = False

    __array_ufunc__ = None  # A NumPy scalar on the left must defer to __rmul__.

    def __post_init__(self) -> None:
        if self.raw.shape[-1:] != (self.basis.d_model,):
            raise GeometryError(
                f"{type(self).__name__}: the shape is {list(self.raw.shape)}, and the last axis "
                f"must be d_model={self.basis.d_model}."
            )
        if not self.raw.isfinite().all():
            raise GeometryError(f"{type(self).__name__}: the tensor contains NaN or infinity.")
        inherited = get_provenance(self.raw)
        if self.row_contexts is None:
            contexts = _union(inherited.contexts, self.contexts)
        else:
            contexts = frozenset(self.row_contexts.flatten().tolist())
        object.__setattr__(self, "tokens", _union(inherited.tokens, self.tokens))
        object.__setattr__(self, "contexts", contexts)
        self._register_provenance()

    def __setstate__(self, state: State) -> None:
        vars(self).update(state)
        self._register_provenance()  # A copy has a new storage.

    def _register_provenance(self) -> None:
        # Slices of activations share a storage, but not their contexts.
        contexts = self.contexts if self.row_contexts is None else frozenset()
        add_provenance(self.raw, self.tokens, contexts)

    def _to_state(self) -> State:
        return super()._to_state() | {"estimated_from_contexts": self.estimated_from_contexts}

    @property
    def metric_derived(self) -> bool:
        """Whether a metric produced it. Its alignment with its source is then no evidence."""
        return self.metric is not None

    @property
    def estimated_from_contexts(self) -> bool:
        """Whether it was computed from activations. Only other contexts are then evidence."""
        return bool(self.contexts) and self.row_contexts is None

    @classmethod
    def stack(cls, vectors: Sequence[Self]) -> Self:
        """Joins vectors along a new first axis.

        Args:
            vectors: Vectors of one space, basis and shape.

        Returns:
            The batch, which has the `tokens` and `contexts` of them all.

        Example:
            >>> from geomhooks import RepresentationGeometry
            >>> geometry = RepresentationGeometry.fit([[0.0, 2, 0, 2], [0, 0, 1, 1]])
            >>> Measurement.stack([geometry.concept([(0, i)]).measurement for i in (1, 2, 3)])
            Measurement([3, 2], 'tensor')
        """
        if not vectors:
            raise GeometryError("stack needs at least one vector.")
        for vector in vectors:
            require_same_space(vectors[0], vector, "stack")
        return _derive(torch.stack(move_to_common_device([v.raw for v in vectors])), *vectors)

    def mean(self, dim: int = 0) -> Self:
        """The mean over one batch axis, such as the contexts of `activations`.

        Args:
            dim: The axis. The last one, of `d_model`, can't be averaged over.

        Returns:
            Vectors of the same space, with one axis fewer.

        Example:
            >>> from geomhooks import RepresentationGeometry
            >>> geometry = RepresentationGeometry.fit([[0.0, 2, 0, 2], [0, 0, 1, 1]])
            >>> geometry.intervention([[1.0, 2], [3, 6]]).mean(0).raw.tolist()
            [2.0, 4.0]
        """
        batch_axes = [*range(self.raw.ndim - 1), *range(-self.raw.ndim, -1)]
        if not isinstance(dim, int) or dim not in batch_axes or not self.raw.shape[dim]:
            raise GeometryError(
                f"mean: dim must be a non-empty batch axis of {self}, not {dim!r}. For "
                "[context, d_model] activations, pass 0."
            )
        return _derive(self.raw.mean(dim), self)

    def __add__(self, other: Self) -> Self:
        require_same_space(self, other, "add")
        return _derive(torch.add(*move_to_common_device([self.raw, other.raw])), self, other)

    def __radd__(self, other: Any) -> Self:
        return self if isinstance(other, int) and other == 0 else self + other  # sum() starts at 0.

    def __sub__(self, other: Self) -> Self:
        require_same_space(self, other, "subtract")
        return self + -other

    def __neg__(self) -> Self:
        return self * -1

    def __mul__(self, scale: float | Tensor) -> Self:
        """Scales by a number, or by a tensor with one number for each vector."""
        if isinstance(scale, Tensor):
            return _derive(torch.mul(*move_to_common_device([self.raw, scale[..., None]])), self)
        return _derive(self.raw * require_finite_number(scale, "A vector's scale"), self)

    __rmul__ = __mul__

    def __truediv__(self, scale: float | Tensor) -> Self:
        scale = scale if isinstance(scale, Tensor) else torch.tensor(scale, dtype=torch.float64)
        return self * (1 / to_float64(scale))

    def __matmul__(self, other: "Vector") -> Tensor:
        """The pairing of a measurement with an intervention, which needs no metric."""
        if type(require_vector(other, self.basis, "pairing")) is type(self):
            raise GeometryError(
                f"a @ b takes one Measurement and one Intervention. For two "
                f"{type(self).__name__}s, call geometry.inner(a, b)."
            )
        return dot(self.raw, other.raw)

    def __getitem__(self, index: Any) -> Self:
        index = index if isinstance(index, tuple) else (index,)
        row_contexts = None if self.row_contexts is None else self.row_contexts[index]
        return replace(self, raw=self.raw[(*index, slice(None))], row_contexts=row_contexts)

    def __repr__(self) -> str:
        origin = ", metric-derived" if self.metric_derived else ""
        if self.estimated_from_contexts:
            origin += f", {ESTIMATED_LABEL}"
        return f"{type(self).__name__}({list(self.raw.shape)}{origin}, {self.basis.source!r})"


class Measurement(Vector):
    """How a concept is read: a combination of the head's rows. Its metric is `M^-1`."""


class Intervention(Vector):
    """How a concept is written: an activation, or a vector added to one. Its metric is `M`."""


def require_vector(value: object, basis: GeometryBasis, operation: str) -> Vector:
    """Returns `value` if it is a vector in `basis`, and otherwise raises an error."""
    if not isinstance(value, Vector):
        raise GeometryError(
            f"{operation} takes a Measurement or an Intervention, not a {type(value).__name__}. "
            "Wrap a tensor in geometry.measurement(t) if it reads activations, or in "
            "geometry.intervention(t) if it is added to them. Join a list with Measurement.stack. "
            "For a concept, pass concept.measurement."
        )
    basis.require_equal(value.basis, operation)
    return value


def require_same_space(vector: Vector, other: object, operation: str) -> None:
    """Raises an error unless `other` has the type and the basis of `vector`."""
    if type(require_vector(other, vector.basis, operation)) is not type(vector):
        raise GeometryError(
            f"{operation}: can't mix a {type(vector).__name__} with a {type(other).__name__}. "
            "Pair them with `measurement @ intervention`, or convert with geometry.dual(x)."
        )


def require_intervention(value: object, operation: str) -> Intervention:
    """Returns `value` if it is an `Intervention`, and otherwise raises an error."""
    if not isinstance(value, Intervention):
        remedy = (
            "head.objective(name).intervention(shift)"
            if belongs_to_reward_head(value)
            else "concept.intervention(shift) for a concept, geometry.dual(x) for a Measurement, "
            "or geometry.intervention(t) for a tensor"
        )
        raise GeometryError(
            f"{operation} takes an Intervention, not a {type(value).__name__}. Use {remedy}."
        )
    return value


def get_provenance(tensor: object) -> Provenance:
    """The provenance of a plain tensor. It is empty if none was added to its storage."""
    storage = _get_storage(tensor)
    return Provenance() if storage is None else _PROVENANCE_BY_STORAGE.get(storage, Provenance())


def add_provenance(tensor: Tensor, tokens: frozenset[int], contexts: frozenset[int]) -> Tensor:
    """Records that a plain tensor was built from `tokens` and `contexts`, and returns it."""
    if (tokens or contexts) and (storage := _get_storage(tensor)) is not None:
        previous = get_provenance(tensor)
        _PROVENANCE_BY_STORAGE[storage] = Provenance(
            _union(tokens, previous.tokens), _union(contexts, previous.contexts)
        )
    return tensor


def _get_storage(tensor: object) -> UntypedStorage | None:
    try:
        return tensor.untyped_storage() if isinstance(tensor, Tensor) else None
    except RuntimeError:  # Inside torch.func's transforms, tensors have no storage.
        return None


def _union(*sets: Iterable[int]) -> frozenset[int]:
    """A union that never copies a single set: each row of a batch shares the batch's large one."""
    distinct = {id(members): members for members in map(frozenset, sets) if members}
    first, *others = distinct.values() or [frozenset()]
    return first.union(*others) if others else first


def _derive[V: Vector](raw: Tensor, *operands: V) -> V:
    """Wraps `raw`, which was computed from `operands`, with their merged provenance."""
    first = operands[0]
    pools = {pool for x in operands if x.pool for pool in x.pool.split("+")}
    return type(first)(
        raw,
        first.basis,
        metric=first.metric if all(x.metric == first.metric for x in operands) else None,
        tokens=_union(*(x.tokens for x in operands)),
        contexts=_union(*(x.contexts for x in operands)),
        pool="+".join(sorted(pools)) or None,
        has_untracked_term=any(
            x.has_untracked_term or not (x.tokens or x.contexts) for x in operands
        ),
    )
