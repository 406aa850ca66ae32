"""The centred population covariance of a head's rows: its estimation and its conditioning."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from einops import reduce
from jaxtyping import Float, Int
from torch import Tensor, nn

from geomhooks.core.errors import GeometryError
from geomhooks.core.tensors import (
    FLOAT_DTYPES,
    get_float64_device,
    iter_row_chunks,
    require_memory,
    to_float64,
)

# Whitening in float64 is accurate to about 1e-16 times the condition number: six digits here.
MAX_CONDITION_NUMBER = 1e10

# For each live head module, the identity of its weights at its latest fit, and that fit on the CPU.
_FIT_CACHE: WeakKeyDictionary[nn.Module, tuple[tuple, dict[str, Tensor]]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Diagnostics:
    """How a metric was estimated and how well it is conditioned.

    The trace, eigenvalues and rank describe the covariance; `condition_number` describes `M`,
    ridge included. `unreachable_tokens` counts the population's columns that the tokenizer can't
    produce, and is None without a tokenizer.
    """

    population: int
    unreachable_tokens: int | None
    precision: str
    weight_dtype: str
    covariance_trace: float
    eigenvalue_min: float
    eigenvalue_max: float
    rank: int
    rank_threshold: float
    condition_number: float
    ridge: float | None


def copy_head(
    W_U: Float[Tensor, "d vocab"], bias: Float[Tensor, " vocab"] | None
) -> tuple[Float[Tensor, "vocab d"], Float[Tensor, " vocab"]]:
    """Validates a head, and copies its weight in its own dtype and its bias in float64."""
    if W_U.ndim != 2 or W_U.dtype not in FLOAT_DTYPES or W_U.is_meta or not W_U.numel():
        raise GeometryError(
            f"fit: W_U must be a floating-point [d_model, d_vocab] matrix that has values, "
            f"not {W_U.dtype} {list(W_U.shape)} on {W_U.device}."
        )
    (d_model, d_vocab), device = W_U.shape, get_float64_device(W_U.device)
    bias = torch.zeros(d_vocab, device=device) if bias is None else torch.as_tensor(bias)
    if bias.shape != (d_vocab,) or not bias.isfinite().all():
        raise GeometryError(f"fit: bias must be {d_vocab} finite numbers, one for each token.")
    require_memory(
        # The weight, and five float64 matrices: covariance, eigenvectors and LAPACK's workspace.
        W_U.numel() * W_U.element_size() + 5 * 8 * d_model**2,
        device,
        f"Fitting d_model={d_model:,} and d_vocab={d_vocab:,}",
        "W_U looks transposed: it is [d_model, d_vocab]" if d_model > d_vocab else "Free memory",
    )
    weight = W_U.T.detach().to(device, memory_format=torch.contiguous_format, copy=True)
    if not torch.stack(torch.aminmax(weight)).isfinite().all():
        raise GeometryError("fit: the unembedding contains NaN or infinity. Check the weights.")
    return weight, to_float64(bias.detach(), device_of=weight).clone()


def compute_moments(
    weight: Float[Tensor, "vocab d"], rows: Int[Tensor, " n"] | None
) -> tuple[Float[Tensor, " d"], Float[Tensor, "d d"]]:
    """The mean and the covariance of `rows` (all by default), in float64."""
    row_count, d_model = len(weight if rows is None else rows), weight.shape[1]
    sums = [reduce(chunk, "row d -> d", "sum") for chunk in iter_row_chunks(weight, rows=rows)]
    mean = reduce(sums, "chunk d -> d", "sum") / row_count
    upper = mean.new_zeros(d_model, d_model)
    band_size = max(128, d_model // 16)
    for chunk in iter_row_chunks(weight, rows=rows):
        chunk -= mean
        # The matrix is symmetric, so each band of rows starts at the diagonal.
        for i in range(0, d_model, band_size):
            upper[i : i + band_size, i:].addmm_(chunk[:, i : i + band_size].T, chunk[:, i:])
    upper.triu_().div_(row_count)
    return mean, upper.add_(upper.triu(1).T)


def fit_covariance(
    weight: Float[Tensor, "vocab d"], token_ids: Sequence[int] | None = None
) -> dict[str, Tensor]:
    """Estimates the buffers of a `Metric` over `token_ids` (all by default)."""
    rows = None
    if token_ids is not None:
        if len(token_ids) < 2 or len(set(token_ids)) < len(token_ids):
            raise GeometryError("tokens must name at least two tokens, and each only once.")
        rows = torch.tensor(sorted(token_ids), device=weight.device)
    population = weight.new_zeros(len(weight), dtype=torch.bool)
    population[slice(None) if rows is None else rows] = True
    mean, covariance = compute_moments(weight, rows)
    eigenvalues, eigenvectors = torch.linalg.eigh(covariance)
    return {
        "population": population,
        "mean": mean,
        "covariance": covariance,
        "eigenvalues": eigenvalues,
        # Row-major, like a loaded copy, so that products with both round identically.
        "eigenvectors": eigenvectors.contiguous(),
    }


def fit_covariance_cached(
    weight: Float[Tensor, "vocab d"], fingerprint: str, head: nn.Module
) -> dict[str, Tensor]:
    """As `fit_covariance`, but reuses the latest fit of `head` if its weights are unchanged."""
    key = (fingerprint, weight.dtype, weight.device)
    cached_key, buffers = _FIT_CACHE.get(head, ((), {}))
    if cached_key == key:
        return {name: tensor.to(weight.device, copy=True) for name, tensor in buffers.items()}
    buffers = fit_covariance(weight)
    _FIT_CACHE[head] = key, {name: tensor.to("cpu", copy=True) for name, tensor in buffers.items()}
    return buffers


def compute_rank(eigenvalues: Float[Tensor, " d"]) -> int:
    """The number of ascending `eigenvalues` within `MAX_CONDITION_NUMBER` of the largest."""
    return int((eigenvalues > eigenvalues[-1].item() / MAX_CONDITION_NUMBER).sum())


def compute_condition_number(eigenvalues: Float[Tensor, " d"], ridge: float) -> float:
    """The condition number of `M`. Raises an error that suggests a ridge if it is too large."""
    smallest, largest = eigenvalues[0].item(), eigenvalues[-1].item()
    if (smallest + ridge) * MAX_CONDITION_NUMBER <= largest + ridge:
        sufficient_ridge = 10.0 ** math.ceil(math.log10(largest) - 6) if largest > 0 else 1.0
        cause = f"ridge={ridge:g} is too small: " if ridge else ""
        raise GeometryError(
            f"fit: {cause}the covariance is singular or near-singular (rank "
            f"{compute_rank(eigenvalues)} of {len(eigenvalues)}, eigenvalues from {smallest:.3g} "
            f"to {largest:.3g}, and the condition number may be at most {MAX_CONDITION_NUMBER:g}). "
            f"Passing ridge={sufficient_ridge:g} would work; a ridge changes the metric."
        )
    return (largest + ridge) / (smallest + ridge)
