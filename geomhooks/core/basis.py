"""The identity of the head that a vector's coordinates belong to."""

from dataclasses import dataclass, field, replace

import torch
import xxhash
from jaxtyping import Float
from torch import Tensor

from geomhooks.core.errors import GeometryError
from geomhooks.core.tensors import iter_row_chunks

UNEMBEDDING = "unembedding input"
REWARD_HEAD = "reward head input"
_BLOCK_PREFIX = "output of block "
_FINGERPRINT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True, repr=False)
class GeometryBasis:
    """Which head a vector's coordinates belong to. Two bases are equal if the weights are.

    Attributes:
        site: The input of a vocabulary head or of a reward head, or the output of a block.
        d_model: The width of that input.
        d_vocab: The head's number of outputs.
        fingerprint: A hash of the head's weights.
        source: Where the weights came from. It is only a label.
        rounded: The fingerprints of the same weights in bfloat16 and float16.
        bias: The fingerprints of the head's bias, which readings include.
    """

    site: str
    d_model: int
    d_vocab: int
    fingerprint: str
    source: str = field(default="tensor", compare=False)
    rounded: tuple[str, ...] = field(default=(), compare=False)
    bias: tuple[str, ...] = field(default=("none",), compare=False)

    @property
    def layer(self) -> int | None:
        """The block whose output this is the basis of, or None for a head's input."""
        is_block = self.site.startswith(_BLOCK_PREFIX)
        return int(self.site.removeprefix(_BLOCK_PREFIX)) if is_block else None

    def at_layer(self, layer: int) -> "GeometryBasis":
        """The basis of a block's output in the model with this head."""
        return replace(self, site=f"{_BLOCK_PREFIX}{layer}")

    def require_equal(self, other: "GeometryBasis", operation: str) -> None:
        """Raises an error unless `other` equals this basis."""
        if other.layer != self.layer:
            raise GeometryError(
                f"{operation}: the operands are for different sites, the {other.site} and the "
                f"{self.site}. To read or steer a concept at a layer, use fit_layer_vectors."
            )
        if other != self:
            raise GeometryError(
                f"{operation}: the operands come from different heads, {other} and {self}. "
                "Vectors don't carry over between models. Build both from one geometry."
            )

    def __repr__(self) -> str:
        size = f"{self.d_model} x {self.d_vocab}"
        return f"GeometryBasis({self.source!r}, {self.site}, {size}, {self.fingerprint[:8]})"


def create_basis(
    weight: Float[Tensor, "row d"], bias: Tensor | None, source: str, site: str = UNEMBEDDING
) -> GeometryBasis:
    """Fingerprints a head's weight and bias."""
    fingerprints, bias_fingerprints = compute_fingerprints(weight), compute_bias_fingerprints(bias)
    d_vocab, d_model = weight.shape
    return GeometryBasis(
        site, d_model, d_vocab, fingerprints[0], source, fingerprints[1:], bias_fingerprints
    )


def compute_fingerprint(weight: Float[Tensor, "row d"], dtype: torch.dtype = torch.float32) -> str:
    """A hash of the values rounded to `dtype`. It is independent of device and strides."""
    digest = xxhash.xxh3_128(str(tuple(weight.shape)).encode())
    for chunk in iter_row_chunks(weight.detach(), dtype, size=256):
        digest.update(chunk.float().cpu().numpy().data)
    return digest.hexdigest()


def compute_fingerprints(weight: Float[Tensor, "row d"]) -> tuple[str, ...]:
    """The fingerprints of `weight` in float32, bfloat16 and float16."""
    return tuple(compute_fingerprint(weight, dtype) for dtype in _FINGERPRINT_DTYPES)


def compute_bias_fingerprints(bias: Tensor | None) -> tuple[str, ...]:
    """As `compute_fingerprints`. A zero bias, which a Bridge adds, counts as no bias."""
    return compute_fingerprints(bias[None]) if bias is not None and bias.any() else ("none",)


def belongs_to_reward_head(value: object) -> bool:
    """Whether `value`, or an item of it, has a reward head's basis."""
    if isinstance(value, list | tuple):
        return any(map(belongs_to_reward_head, value))
    basis = getattr(value, "basis", None)
    return isinstance(basis, GeometryBasis) and basis.site == REWARD_HEAD
