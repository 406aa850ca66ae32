"""Float64 computations on tensors of any dtype and device.

They run on their inputs' device, or on the CPU if that device has no float64, as with Apple's MPS.
A head's weights are converted to float64 in chunks of rows, never all at once.
"""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Self

import psutil
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from geomhooks.core.errors import GeometryError

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class FixedDtypeModule(nn.Module):
    """A module whose tensors follow a parent module's device, but never its dtype."""

    # A parent's .half() or .to() reaches its children only through _apply.
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def move_without_cast(tensor: Tensor) -> Tensor:
            device = fn(tensor.new_empty(0, dtype=torch.float32)).device
            return tensor.to(get_float64_device(device))

        return super()._apply(move_without_cast, recurse)


@cache
def get_float64_device(device: torch.device) -> torch.device:
    """`device` if it supports float64, and otherwise the CPU."""
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except TypeError:
        return torch.device("cpu")
    return device


def move_to_device(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """As `tensor.to(device, dtype)`, but a device without float64 never converts to or from it."""
    if tensor.device == device:
        return tensor.to(dtype)
    if dtype == torch.float64:
        return tensor.to(device).to(dtype)
    return tensor.to(dtype).to(device)


def to_float64(tensor: Tensor, device_of: Tensor | None = None) -> Tensor:
    """Converts `tensor` to float64, on the float64 device of `device_of`, or else of itself."""
    device = tensor.device if device_of is None else device_of.device
    return move_to_device(tensor, get_float64_device(device), torch.float64)


def move_to_common_device(tensors: list[Tensor]) -> list[Tensor]:
    """Moves tensors that are on different devices to the first one's float64 device."""
    if all(tensor.device == tensors[0].device for tensor in tensors):
        return tensors
    return [to_float64(tensor, device_of=tensors[0]) for tensor in tensors]


def dot(a: Tensor, b: Tensor) -> Tensor:
    """Dot products over the last axis, in float64. The other axes broadcast without copying."""
    sizes = zip(reversed(a.shape), reversed(b.shape), strict=False)
    is_broadcastable = all(m == n or 1 in (m, n) for m, n in sizes)
    if a.shape[-1:] != b.shape[-1:] or not is_broadcastable:
        raise GeometryError(
            f"Can't take the product of {list(a.shape)} and {list(b.shape)}: the last axes must be "
            "equal, and the others must broadcast. For every pair of two batches, use a[:, None]."
        )
    return torch.einsum("...d,...d->...", to_float64(a), to_float64(b, device_of=a))


def compute_cosine(a: Tensor, b: Tensor) -> Tensor:
    """Euclidean cosines over the last axis, in float64."""
    a, b = to_float64(a), to_float64(b, device_of=a)
    a_scale, b_scale = (x.abs().amax(dim=-1, keepdim=True) for x in (a, b))
    if not (a_scale.all() and b_scale.all()):
        raise GeometryError("cosine: a zero vector has no direction. Leave it out.")
    a, b = a / a_scale, b / b_scale  # Squares of extreme values would overflow or underflow.
    return (dot(a, b) / (dot(a, a) * dot(b, b)).sqrt()).clamp(-1, 1)


def get_matmul_error(device: torch.device) -> float:
    """The relative error of a float32 matrix product, which settings such as TF32 increase."""
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return {"tf32": 2.0**-9, "bf16": 2.0**-6}.get(backend.matmul.fp32_precision, 2.0**-18)


def iter_row_chunks(
    weight: Float[Tensor, "vocab d"],
    dtype: torch.dtype = torch.float64,
    rows: Int[Tensor, " n"] | None = None,
    size: int = 2048,
) -> Iterator[Tensor]:
    """Yields `rows` (all by default) as `dtype`, in one buffer that each chunk overwrites."""
    row_count = len(weight if rows is None else rows)
    device = get_float64_device(weight.device) if dtype == torch.float64 else weight.device
    buffer = torch.empty(min(size, row_count), weight.shape[1], dtype=dtype, device=device)
    for start in range(0, row_count, size):
        chunk = weight[start : start + size] if rows is None else weight[rows[start : start + size]]
        yield buffer[: len(chunk)].copy_(chunk.to(device))


def compute_centred_logits(
    x: Float[Tensor, "n d"], weight: Float[Tensor, "vocab d"], mean: Float[Tensor, " d"]
) -> Float[Tensor, "n vocab"]:
    """`x (weight - mean)^T` in float64: the logits without the term that all tokens share."""
    logits = torch.empty(len(x), len(weight), dtype=torch.float64, device=weight.device)
    x = to_float64(x, device_of=logits)
    # With few rows in `x` the copy dominates, and a chunk that fits in the CPU cache is faster.
    size = 256 if weight.is_cpu and len(x) < 64 else 2048
    for index, chunk in enumerate(iter_row_chunks(weight, size=size)):
        torch.mm(x, chunk.sub_(mean).T, out=logits[:, index * size : (index + 1) * size])
    return logits


def require_memory(byte_count: int, device: torch.device, operation: str, remedy: str) -> None:
    """Raises an error if `device` has less than `byte_count` bytes free."""
    if device.type == "cuda":
        cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free_bytes = torch.cuda.mem_get_info(device)[0] + cached_bytes
    else:
        free_bytes = psutil.virtual_memory().available
    if byte_count > free_bytes:
        raise GeometryError(
            f"{operation} needs about {byte_count / 1e9:.1f} GB of memory on {device}, and "
            f"{free_bytes / 1e9:.1f} GB is free. {remedy}."
        )
