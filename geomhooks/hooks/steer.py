"""Steer: adds a vector to an activation."""

import torch
from torch import Tensor, nn

from geomhooks.core.errors import GeometryError
from geomhooks.core.vectors import Intervention, require_intervention
from geomhooks.hooks.base import Edit, Strength, require_one_vector
from geomhooks.hooks.positions import Where
from geomhooks.layers import LayerVectors
from geomhooks.models.forward_context import ForwardContext
from geomhooks.models.sites import Activation


class _BackwardFlag:
    """A tensor hook that records whether a backward pass has gone through its tensor."""

    is_set = False

    def __call__(self, _gradient: Tensor) -> None:
        self.is_set = True


class Steer(Edit):
    """Adds `strength` times a vector to the head's input, or to the outputs of blocks.

    Args:
        intervention: One vector, such as `concept.intervention(shift=2.0)`, or `LayerVectors`.
        strength: A number, or one number a batch row. It can be learnable, and can be set while
            the hook is attached.
        where: "all"; "prompt"; "generated", the positions that predict a new token; "last", each
            row's last real token; token indices or a slice, in which negative values count from
            the prompt's end; a boolean `[batch, position]` mask; or a function from activations
            to one, such as `concept.above(0)`.

    Example:
        >>> from geomhooks import RepresentationGeometry
        >>> concept = RepresentationGeometry.fit(torch.randn(4, 50)).concept([(0, 1), (2, 3)])
        >>> steer, h = Steer(concept.intervention(shift=2.0), strength=1.5), torch.randn(4)
        >>> round((concept.read(steer(h)) - concept.read(h)).item(), 3)
        3.0
    """

    vector: Tensor  # [d], or [layer, d]

    def __init__(
        self,
        intervention: Intervention | LayerVectors,
        strength: Strength = 1.0,
        *,
        where: Where = "all",
    ) -> None:
        if isinstance(intervention, LayerVectors):
            vector = torch.stack([intervention[layer] for layer in intervention.layers])
            super().__init__([intervention], repr(intervention), strength, where)
        else:
            vector = require_one_vector(require_intervention(intervention, "Steer"), "Steer")
            super().__init__(intervention, repr(intervention), strength, where)
        if isinstance(vector, nn.Parameter):
            self.register_parameter("vector", vector)
        else:
            self.register_buffer("vector", vector if vector.requires_grad else vector.clone())
        self._backward_flag = _BackwardFlag()
        if not vector.is_leaf:
            vector.register_hook(self._backward_flag)

    def run(self, activation: Activation, context: ForwardContext | None) -> None:
        if self._backward_flag.is_set:
            raise GeometryError(
                "Steer's vector was computed from a learnable tensor before the last backward "
                "pass, so it would not follow an update. Build the vector and the Steer anew in "
                "each step, or give each learnable tensor its own Steer."
            )
        layer = activation.layer
        vector = self.vector if layer is None else self.vector[self.layers.index(layer)]
        activation.add(self.compute_scale(activation, context), vector)
