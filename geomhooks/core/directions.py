"""A named linear reading of the head's input, and the least-norm edit that moves it."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import ClassVar, Self

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from geomhooks.core.basis import GeometryBasis, belongs_to_reward_head
from geomhooks.core.covariance import MAX_CONDITION_NUMBER
from geomhooks.core.display import Describable
from geomhooks.core.errors import GeometryError, format_list, require_finite_number
from geomhooks.core.serialization import Serializable, State
from geomhooks.core.tensors import dot
from geomhooks.core.vectors import (
    Intervention,
    Measurement,
    Vector,
    add_provenance,
    require_intervention,
)

# The fields that all the vectors of a concept have in common. A file stores them once.
_SHARED_VECTOR_FIELDS = ("basis", "tokens", "contexts", "has_untracked_term")


@dataclass(frozen=True, eq=False, repr=False)
class Direction:
    """A concept of a language model or an objective of a reward head.

    Its reading of an activation `h` is `h . measurement + offset`. `dual` is `M^-1 measurement`.
    """

    name: str
    measurement: Measurement
    dual: Intervention
    offset: float

    @property
    def basis(self) -> GeometryBasis:
        return self.measurement.basis

    @property
    def metric(self) -> str | None:
        """The label of the metric that derived one of `measurement` and `dual` from the other."""
        return self.dual.metric or self.measurement.metric

    def read(self, h: Float[Tensor, "... d"] | Intervention) -> Float[Tensor, "..."]:
        """The reading of activations: a concept's mean logit gap, or an objective's score.

        It holds only after the final norm. A middle layer's hidden states are in another basis,
        where this number can have the wrong sign: read them with `fit_layer_vectors` and `Record`.

        Args:
            h: Activations at the head's input, `[..., d_model]`.

        Returns:
            One float64 reading for each activation, the head's bias included.

        Example:
            >>> from geomhooks import RepresentationGeometry
            >>> geometry = RepresentationGeometry.fit([[0.0, 2, 0, 2], [0, 0, 1, 1]])
            >>> geometry.concept([(0, 1)]).read(torch.tensor([3.0, 5])).item()
            6.0
        """
        if isinstance(h, Tensor):
            return dot(h, self.measurement.raw) + self.offset
        return self.measurement @ require_intervention(h, "read") + self.offset

    def intervention(
        self, shift: float | None = None, hold: Sequence["Direction"] = ()
    ) -> Intervention:
        """The edit of least `M`-norm that moves this reading.

        That it moves this reading is true by construction. Only held-out pairs are evidence.

        Args:
            shift: How far to move the reading. None leaves `M^-1 g` unscaled.
            hold: Other directions, whose readings must stay as they are.

        Returns:
            The vector to add to the head's input.

        Example:
            >>> from geomhooks import RepresentationGeometry
            >>> geometry = RepresentationGeometry.fit([[0.0, 2, 0, 2], [0, 0, 1, 1]])
            >>> concept = geometry.concept([(0, 3)])
            >>> round((concept.measurement @ concept.intervention(shift=2.0)).item(), 9)
            2.0
        """
        hold = [hold] if isinstance(hold, Direction | str) else list(hold)
        if shift is None and not hold:
            return self.dual
        unit_edits, squared_norms = solve_unit_edits([self, *hold], "intervention")
        if shift is None:
            # The component of M^-1 g that is M-orthogonal to the held directions.
            return unit_edits[0] / squared_norms[0]
        return unit_edits[0] * require_finite_number(shift, "shift")

    def above(self, value: float) -> "Threshold":
        """A predicate for a hook's `where=`, which selects the positions that read above a value.

        Args:
            value: The threshold, in the units of `read`.

        Returns:
            A function from activations to a boolean mask.

        Example:
            >>> from geomhooks import RepresentationGeometry
            >>> geometry = RepresentationGeometry.fit([[0.0, 2, 0, 2], [0, 0, 1, 1]])
            >>> geometry.concept([(0, 1)]).above(0)(torch.tensor([[1.0, 0], [-1, 0]])).tolist()
            [True, False]
        """
        return Threshold(self, require_finite_number(value, "A threshold"), sign=1)

    def below(self, value: float) -> "Threshold":
        """A predicate for a hook's `where=`, which selects the positions that read below a value.

        Args:
            value: The threshold, in the units of `read`.

        Returns:
            A function from activations to a boolean mask.

        Example:
            >>> from geomhooks import RepresentationGeometry
            >>> geometry = RepresentationGeometry.fit([[0.0, 2, 0, 2], [0, 0, 1, 1]])
            >>> geometry.concept([(0, 1)]).below(0)(torch.tensor([[1.0, 0], [-1, 0]])).tolist()
            [False, True]
        """
        return Threshold(self, require_finite_number(value, "A threshold"), sign=-1)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}, {self.basis.source!r})"


@dataclass(frozen=True, eq=False, repr=False)
class Concept(Direction, Serializable, Describable):
    """A direction of a language model. A subclass declares its fields and defines `describe`.

    Every field is saved, and every vector or tensor field has the provenance of `measurement`.
    """

    # The vector that the metric derived from the other one.
    _derived_field: ClassVar[str] = "dual"

    def __post_init__(self) -> None:
        for value in vars(self).values():
            if isinstance(value, Tensor):
                add_provenance(value, self.measurement.tokens, self.measurement.contexts)

    def __setstate__(self, state: State) -> None:
        vars(self).update(state)
        self.__post_init__()  # A copy has new storages.

    def _to_state(self) -> State:
        state = super()._to_state()
        state |= {name: value.raw for name, value in state.items() if isinstance(value, Vector)}
        state |= {name: getattr(self.measurement, name) for name in _SHARED_VECTOR_FIELDS}
        return state | {"metric": self.metric}

    @classmethod
    def _from_state(cls, state: State) -> Self:
        shared = {name: state[name] for name in _SHARED_VECTOR_FIELDS if name in state}
        for field in fields(cls):
            if field.type is Measurement or field.type is Intervention:
                metric = state["metric"] if field.name == cls._derived_field else None
                state[field.name] = field.type(state[field.name], metric=metric, **shared)
        return super()._from_state(state)


@dataclass(frozen=True)
class Threshold:
    """True where a reading is above `value` (`sign` is 1) or below it (`sign` is -1)."""

    direction: Direction
    value: float
    sign: int

    def __call__(self, h: Tensor) -> Bool[Tensor, "..."]:
        return self.sign * (self.direction.read(h) - self.value) > 0


def require_directions(directions: Sequence[object], operation: str) -> None:
    """Raises an error unless `directions` has one or more items, and each is a `Direction`."""
    if not directions:
        raise GeometryError(f"{operation} needs at least one concept or objective.")
    for value in directions:
        if isinstance(value, Direction):
            continue
        if isinstance(value, str):
            raise GeometryError(
                f"{operation} takes concepts or objectives, not the name {value!r:.80}. Pass "
                f"the concept itself, or a reward head's head.objective({value!r:.80})."
            )
        if belongs_to_reward_head(list(directions)):
            raise GeometryError(
                f"{operation} takes objectives, not a {type(value).__name__}. Pass "
                "head.objective(name) for one, or unpack *head.objectives for all."
            )
        raise GeometryError(
            f"{operation} takes concepts, not a {type(value).__name__}. "
            "Build one with geometry.concept_from_words, geometry.concept or geometry.contrast."
        )


def reject_objectives(value: object, operation: str) -> None:
    """Raises an error if `value` belongs to a reward head, for operations that need tokens."""
    if belongs_to_reward_head(value):
        raise GeometryError(
            f"{operation} works on a language model's tokens, and a reward head has none. To move "
            "an objective, use Steer(objective.intervention(shift)) or Clamp(objective, value)."
        )


def solve_unit_edits(
    directions: Sequence[Direction], operation: str
) -> tuple[Intervention, Tensor]:
    """The vectors of least `M`-norm that each move one reading by 1, and their squared norms."""
    require_directions(directions, operation)
    measurements = Measurement.stack([direction.measurement for direction in directions])
    duals = Intervention.stack([direction.dual for direction in directions])
    names = format_list(direction.name for direction in directions)
    if len({direction.metric for direction in directions}) > 1:
        raise GeometryError(
            f"{operation}: {names} come from different metrics (ridge or tokens). "
            "Build them from one geometry."
        )
    gram = measurements[:, None] @ duals
    # Scaled to a unit diagonal, so that the directions' norms don't affect the condition number.
    inverse_norms = gram.diag().rsqrt()
    scale = torch.outer(inverse_norms, inverse_norms)
    eigenvalues = torch.linalg.eigvalsh(gram * scale)
    if eigenvalues[0] * MAX_CONDITION_NUMBER < eigenvalues[-1]:
        raise GeometryError(
            f"{operation}: {names} are linearly dependent, so their readings can't be set "
            "separately. Leave one out."
        )
    inverse_gram = torch.linalg.inv(gram * scale) * scale
    return replace(duals, raw=inverse_gram @ duals.raw), inverse_gram.diag()
