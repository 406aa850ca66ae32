"""LayerVectors: frozen vectors for the outputs of a model's blocks."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, Self

import torch
from jaxtyping import Float
from numpy.random import Generator
from torch import Tensor

from geomhooks.core.basis import GeometryBasis
from geomhooks.core.covariance import MAX_CONDITION_NUMBER
from geomhooks.core.display import Describable, format_layers
from geomhooks.core.errors import GeometryError, format_list
from geomhooks.core.serialization import Serializable, State
from geomhooks.core.tensors import dot, to_float64
from geomhooks.core.vectors import Intervention, Vector
from geomhooks.models.blocks import resolve_layers, trace_blocks
from geomhooks.models.sites import HeadAdapter
from geomhooks.models.tokenizer import serialize_tokenizer

# Two models count as the same if their blocks' outputs on a probe differ by less than this many
# rounding units of their dtypes, or by less than this fraction.
_MAX_ROUNDING_UNITS, _MIN_TOLERANCE = 32, 0.01


class LayerMethod(StrEnum):
    JACOBIAN = "jacobian"
    DIFFERENCE_OF_MEANS = "difference_of_means"
    EXTERNAL = "external"
    RANDOM = "random"


@dataclass(frozen=True, eq=False, repr=False)
class LayerVectors(Serializable, Describable):
    """One vector for each of some blocks' outputs, for `Steer`, `Clamp` and `Record`.

    Build it with `fit_layer_vectors`, `fit_contrast_vectors` or `from_tensors`. `vectors[layer]`
    is what `Steer` adds there at strength 1.

    Attributes:
        name: The concept's name.
        method: "jacobian", "difference_of_means", "external" or "random".
        layers: Zero-based block indices, in ascending order.
        directions: Each layer's direction, `[layer, d_model]`.
        origins: The activation that reads 0 at each layer.
        basis: The basis of the model's head. With `probe_outputs`, it identifies the model.
        probe_outputs: Each layer's output on a fixed input.
        probe_tolerance: The relative error that the model's dtype allows in those.
        is_averaged: Whether `Steer` divides each direction by the number of layers.
        tokens: The tokens that it was built from. An experiment won't test it on those.
        contexts: Digests of the contexts that it was built from. Nor is it tested on those.
        tokenizer_json: The tokenizer, as text, if one was known.
        transferred_from: The name of the model that it was made for, after `transfer`.
    """

    name: str
    method: LayerMethod
    layers: tuple[int, ...]
    directions: Float[Tensor, "layer d"]
    origins: Float[Tensor, "layer d"]
    basis: GeometryBasis
    probe_outputs: Float[Tensor, "layer d"]
    probe_tolerance: float
    is_averaged: bool = False
    tokens: frozenset[int] = frozenset()
    contexts: frozenset[int] = frozenset()
    tokenizer_json: str | None = None
    transferred_from: str | None = None

    @classmethod
    def from_tensors(
        cls, model: Any, tensors: Mapping[int, Any], tokenizer: Any = None, *, name: str = "vectors"
    ) -> Self:
        """Wraps vectors from elsewhere, such as an SAE's features. Strength 1 adds them unscaled.

        Args:
            model: The Bridge or Hugging Face model that they are for.
            tensors: By zero-based block index, a `[d_model]` vector for that block's output. That
                is `blocks.N.hook_resid_post` in TransformerLens, and `hidden_states[N + 1]` in
                transformers, whose last entry is instead after the final norm. It may be computed
                from `activations(..., layer=N)`.
            tokenizer: What recordings decode tokens with. A Bridge has its own.
            name: What tables call them.

        Returns:
            The vectors. A reading is the coefficient of the vector in the activation.

        Example:
            >>> from geomhooks.models.synthetic import planted
            >>> LayerVectors.from_tensors(planted().model, {0: torch.ones(48)})
            LayerVectors('vectors', external, layers 0, 'synthetic')
        """
        if not isinstance(tensors, Mapping):
            raise GeometryError(
                f"tensors must map each layer to its vector, as in {{12: vector}}, not "
                f"{type(tensors).__name__}."
            )
        adapter = HeadAdapter(model)
        basis, block_count = adapter.get_basis(), len(trace_blocks(adapter).outputs)
        by_layer = {resolve_layers([key], block_count)[0]: value for key, value in tensors.items()}
        layers = resolve_layers(by_layer, block_count)
        if len(layers) < len(tensors):
            raise GeometryError(f"tensors names one layer twice: {format_list(tensors)}.")
        directions = [_to_direction(by_layer[layer], basis.at_layer(layer)) for layer in layers]
        typed = [value for value in tensors.values() if isinstance(value, Vector)]
        return cls.create(
            adapter,
            name,
            LayerMethod.EXTERNAL,
            layers,
            torch.stack(directions),
            contexts=frozenset().union(*(vector.contexts for vector in typed)),
            tokenizer_json=serialize_tokenizer(adapter.get_tokenizer(tokenizer)),
        )

    @classmethod
    def create(
        cls,
        adapter: HeadAdapter,
        name: str,
        method: LayerMethod,
        layers: tuple[int, ...],
        directions: Float[Tensor, "layer d"],
        origins: Float[Tensor, "layer d"] | None = None,
        **fields: Any,
    ) -> Self:
        """`origins` are the activations that read 0. Without them, the zero vector does."""
        directions = directions.detach().cpu().double()
        if not directions.isfinite().all() or not directions.any(1).all():
            is_usable = directions.isfinite().all(1) & directions.any(1)
            raise GeometryError(
                f"The vector {name!r} is zero or not finite at layers "
                f"{[layers[index] for index in (~is_usable).nonzero()]}, so it has no direction."
            )
        origins = torch.zeros_like(directions) if origins is None else origins.cpu()
        identity = _identify_model(adapter, layers)
        return cls(name, method, layers, directions, origins, **identity, **fields)

    def redirect(self, directions: Float[Tensor, "layer d"], method: LayerMethod) -> Self:
        """Vectors along other `directions`, at the same layers and of the same lengths."""
        units = torch.nn.functional.normalize(directions.cpu().double(), dim=1)
        lengths = self.directions.norm(dim=1, keepdim=True)
        return replace(self, directions=units * lengths, method=method)

    def randomize(self, rng: Generator) -> Self:
        """Random vectors at the same layers and of the same lengths."""
        noise = torch.from_numpy(rng.standard_normal(tuple(self.directions.shape)))
        return replace(self.redirect(noise, LayerMethod.RANDOM), tokens=frozenset())

    @property
    def has_untracked_term(self) -> bool:
        return self.method is LayerMethod.EXTERNAL and not self.contexts

    @property
    def readers(self) -> Float[Tensor, "layer d"]:
        """The covectors whose product with an activation, plus `offsets`, is its reading."""
        return self.directions / self.directions.square().sum(1, keepdim=True)

    @property
    def offsets(self) -> Float[Tensor, " layer"]:
        return -dot(self.readers, self.origins)

    def _find_layer(self, layer: object) -> int:
        if layer not in self.layers:
            raise GeometryError(f"{self} has no vector for layer {layer!r}.")
        return self.layers.index(layer)

    def __getitem__(self, layer: int) -> Float[Tensor, " d"]:
        share = len(self.layers) if self.is_averaged else 1
        return self.directions[self._find_layer(layer)] / share

    def select(self, layers: int | Iterable[int]) -> Self:
        """The same vectors at fewer layers, as if they had been fitted for those.

        Args:
            layers: One or several of `layers`.

        Returns:
            The vectors at those layers.

        Example:
            >>> from geomhooks.models.synthetic import planted
            >>> LayerVectors.from_tensors(planted().model, {0: torch.ones(48)}).select(0).layers
            (0,)
        """
        is_scalar = getattr(layers, "ndim", None) == 0
        selected = layers if isinstance(layers, Iterable) and not is_scalar else [layers]
        if not (rows := sorted({self._find_layer(layer) for layer in selected})):
            raise GeometryError(f"select needs at least one of the layers {list(self.layers)}.")
        return replace(
            self,
            layers=tuple(self.layers[row] for row in rows),
            directions=self.directions[rows],
            origins=self.origins[rows],
            probe_outputs=self.probe_outputs[rows],
        )

    def read(
        self, h: Float[Tensor, "... d"] | Intervention, layer: int | None = None
    ) -> Float[Tensor, "..."]:
        """The reading `(h - origin) . v / |v|^2`, where `v` is one layer's direction.

        Args:
            h: Outputs of one block, as a tensor or from `activations(..., layer=)`.
            layer: That block. A tensor needs it, unless there is only one layer.

        Returns:
            One float64 reading for each activation.

        Example:
            >>> from geomhooks.models.synthetic import planted
            >>> vectors = LayerVectors.from_tensors(planted().model, {0: torch.ones(48)})
            >>> vectors.read(torch.full((48,), 3.0)).round(decimals=9).item()
            3.0
        """
        if layer is None and isinstance(h, Vector):  # One of the head is refused below.
            layer = self.layers[0] if h.basis.layer is None else h.basis.layer
        if layer is None and len(self.layers) > 1:
            raise GeometryError(f"{self} has several layers. Pass layer= with a tensor.")
        row = 0 if layer is None else self._find_layer(layer)
        h = _get_raw(h, self.basis.at_layer(self.layers[row]), "read")
        return dot(h, self.readers[row]) + self.offsets[row].item()

    def require_model(self, adapter: HeadAdapter) -> None:
        """Raises unless the blocks of `adapter` compute what they did when this was made."""
        remedy = "Fit it on this model, or if that is a fine-tune, use vectors.transfer(model)."
        is_same_head = adapter.verify().has_basis(self.basis)
        outputs = trace_blocks(adapter).outputs
        if not is_same_head or self.layers[-1] >= len(outputs):
            raise GeometryError(
                f"{self} was made for another model than {adapter.source!r}. {remedy}"
            )
        errors = (outputs[list(self.layers)] - self.probe_outputs).norm(dim=1)
        error = (errors / self.probe_outputs.norm(dim=1)).max().item()
        if not error <= max(self.probe_tolerance, _get_tolerance(adapter)):
            raise GeometryError(
                f"{self} was made for another model than {adapter.source!r}, whose activations at "
                f"these layers differ by {error:.0%}. {remedy}"
            )

    def transfer(self, model: Any) -> Self:
        """Declares the vectors valid for a fine-tuned, adapted or quantized copy of the model.

        Nothing is refitted, and nothing shows that they have the same effect there: measure it.

        Args:
            model: A model of the same width, with these layers.

        Returns:
            The same vectors, for `model`.

        Example:
            >>> from geomhooks.models.synthetic import planted
            >>> vectors = LayerVectors.from_tensors(planted().model, {0: torch.ones(48)})
            >>> vectors.transfer(planted(seed=1).model).transferred_from
            'synthetic'
        """
        adapter = HeadAdapter(model)
        width, block_count = adapter.get_basis().d_model, len(trace_blocks(adapter).outputs)
        if width != self.basis.d_model or self.layers[-1] >= block_count:
            raise GeometryError(
                f"Can't transfer {self}, of width {self.basis.d_model}, to {adapter.source!r}, "
                f"which has {block_count} blocks of width {width}."
            )
        origin = self.transferred_from or self.basis.source
        return replace(self, transferred_from=origin, **_identify_model(adapter, self.layers))

    @classmethod
    def _from_state(cls, state: State) -> Self:
        state |= {name: frozenset(state[name]) for name in ("tokens", "contexts")}
        return super()._from_state(state | {"method": LayerMethod(state["method"])})

    def describe(self) -> dict[str, object]:
        facts = {
            "name": self.name,
            "method": str(self.method),
            "site": f"the outputs of blocks {format_layers(self.layers)}",
            "mean norm": self.directions.norm(dim=1).mean().item(),
            "model": self.basis.source,
        }
        return facts | (
            {"transferred from": self.transferred_from} if self.transferred_from else {}
        )

    def __repr__(self) -> str:
        layers = format_layers(self.layers)
        return f"LayerVectors({self.name!r}, {self.method}, layers {layers}, {self.basis.source!r})"


def solve_layer_edits(concepts: Sequence[LayerVectors]) -> tuple[Tensor, Tensor, Tensor]:
    """For each layer: the readers, the least edits that each move one reading by 1, and offsets."""
    if len({concept.layers for concept in concepts}) > 1:
        raise GeometryError(
            f"Clamp sets readings jointly at the same layers, and got {format_list(concepts)}. "
            "Use select(layers), or one Clamp for each."
        )
    readers = torch.stack([concept.readers for concept in concepts], 1)
    singular_values = torch.linalg.svdvals(torch.nn.functional.normalize(readers, dim=-1))
    if (singular_values[:, -1] ** 2 * MAX_CONDITION_NUMBER < singular_values[:, 0] ** 2).any():
        raise GeometryError(
            f"Clamp: {format_list(concepts)} are linearly dependent, so their readings can't be "
            "set separately. Leave one out."
        )
    offsets = torch.stack([concept.offsets for concept in concepts], 1)
    return readers, torch.linalg.pinv(readers).mT.contiguous(), offsets


def _get_raw(value: Any, basis: GeometryBasis, operation: str) -> Any:
    """A `Vector`'s tensor, if it has `basis` up to rounding. Other values are not checked."""
    if not isinstance(value, Vector):
        return value
    if value.basis.fingerprint in basis.rounded or basis.fingerprint in value.basis.rounded:
        basis = replace(basis, fingerprint=value.basis.fingerprint)
    basis.require_equal(value.basis, operation)
    return value.raw


def _to_direction(value: Any, basis: GeometryBasis) -> Float[Tensor, " d"]:
    value = _get_raw(value, basis, "from_tensors")
    direction = to_float64(torch.as_tensor(value).detach().cpu())
    if direction.shape != (basis.d_model,):
        raise GeometryError(
            f"The vector for layer {basis.layer} must be [{basis.d_model}], not "
            f"{list(direction.shape)}."
        )
    return direction


def _get_tolerance(adapter: HeadAdapter) -> float:
    return max(_MAX_ROUNDING_UNITS * torch.finfo(adapter.head.weight.dtype).eps, _MIN_TOLERANCE)


def _identify_model(adapter: HeadAdapter, layers: tuple[int, ...]) -> dict[str, Any]:
    return {
        "basis": adapter.get_basis(),
        "probe_outputs": trace_blocks(adapter).outputs[list(layers)],
        "probe_tolerance": _get_tolerance(adapter),
    }
