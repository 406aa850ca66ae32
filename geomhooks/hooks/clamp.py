"""Clamp: sets the readings of concepts."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from geomhooks.core.directions import Direction, solve_unit_edits
from geomhooks.core.errors import GeometryError, require_finite_number
from geomhooks.core.tensors import to_float64
from geomhooks.core.vectors import Measurement
from geomhooks.hooks.base import Edit, Source, Strength, are_layer_vectors
from geomhooks.hooks.positions import Where
from geomhooks.layers import LayerVectors, solve_layer_edits
from geomhooks.models.forward_context import ForwardContext
from geomhooks.models.sites import Activation


class Clamp(Edit):
    """Sets a concept's reading to `value` by moving along its metric-derived direction.

        h += strength * (goals - h @ readers.T) @ movers

    Args:
        concept: A concept, or several to set jointly with the least edit in `M`-norm. For
            `LayerVectors`, it sets the reading at each of their layers, in Euclidean norm.
        value: The reading, or one for each concept. 0 ablates.
        strength: The fraction of the edit to apply, in any form that `Steer` takes.
        where: The positions to edit, as in `Steer`.

    Example:
        >>> import torch
        >>> from geomhooks import RepresentationGeometry
        >>> concept = RepresentationGeometry.fit(torch.randn(4, 50)).concept([(0, 1), (2, 3)])
        >>> clamped = Clamp(concept, 3.0)(torch.randn(2, 4))
        >>> concept.read(clamped).round(decimals=3).tolist()
        [3.0, 3.0]
    """

    # For `LayerVectors`, these have a leading layer axis.
    readers: Tensor  # [concept, d]: each concept's measurement.
    movers: Tensor  # [concept, d]: the vector that moves its reading by 1, and no other's.
    goals: Tensor  # [concept]: its value, less the head's bias.

    def __init__(
        self,
        concept: Direction | LayerVectors | Sequence[Direction] | Sequence[LayerVectors],
        value: float | Sequence[float] | Tensor,
        strength: Strength = 1.0,
        *,
        where: Where = "all",
    ) -> None:
        concepts: list[Any] = list(concept) if isinstance(concept, Sequence) else [concept]
        is_sequence = isinstance(value, Sequence) or getattr(value, "ndim", 0) > 0
        values: Any = value if is_sequence else [value] * len(concepts)
        if len(values) != len(concepts):
            raise GeometryError(
                f"Clamp got {len(concepts)} concepts and {len(values)} values. "
                "Give one value, or one for each concept."
            )
        targets = [require_finite_number(v, "Clamp's value") for v in values]
        if are_layer_vectors(concepts, "Clamp"):
            source: Source = concepts
            readers, movers, offsets = solve_layer_edits(concepts)
        else:
            source, _ = solve_unit_edits(concepts, "Clamp")
            readers, movers = Measurement.stack([c.measurement for c in concepts]).raw, source.raw
            offsets = movers.new_tensor([c.offset for c in concepts])
        label = ", ".join(f"{c.name!r}={v}" for c, v in zip(concepts, values, strict=True))
        super().__init__(source, label, strength, where, takes_readings=True)
        self.register_buffer("readers", readers)
        self.register_buffer("movers", movers)
        self.register_buffer("goals", movers.new_tensor(targets) - offsets)

    def run(self, activation: Activation, context: ForwardContext | None) -> None:
        readers, movers, goals = self.readers, self.movers, self.goals
        if activation.layer is not None:
            index = self.layers.index(activation.layer)
            readers, movers, goals = readers[index], movers[index], goals[index]
        h = to_float64(activation.value)
        errors = to_float64(goals, device_of=h) - h @ to_float64(readers, device_of=h).T
        activation.add(errors * self.compute_scale(activation, context), movers)
