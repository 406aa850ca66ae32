"""The support contract, and checks that a verified head has not changed since.

A model is supported if it is causal and its logits are a plain linear map of its final norm's
output. No architecture is listed: the model is run on a few tokens and observed.
"""

import weakref
from collections.abc import Iterable
from contextlib import ExitStack
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
import xxhash
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized
from torch.utils.weak import WeakIdKeyDictionary

from geomhooks.core.basis import (
    GeometryBasis,
    compute_bias_fingerprints,
    compute_fingerprint,
    compute_fingerprints,
)
from geomhooks.core.errors import GeometryError, UnsupportedModelError
from geomhooks.core.tensors import FLOAT_DTYPES, iter_row_chunks, move_to_device, to_float64
from geomhooks.models import private_api
from geomhooks.models.threads import THREAD_STATE, restrict_to_thread, use_eval_mode

# The rows share a prefix, to test causality. They are one batch, because the rounding of 8-bit
# layers depends on all tokens of a pass.
_PROBE_IDS = [[3, 4, 5, 8], [3, 4, 6, 7]]
_PROBE_LOGIT = 300  # Natural logits are too small to reach a soft cap.
_SMALL_SAMPLE_SIZE = 64
_MIN_ELEMENTS_FOR_INT64_VIEW = 4096


class _ModuleCall(NamedTuple):
    module: nn.Module
    args: tuple
    output: Tensor


class _Trace(NamedTuple):
    """One forward pass in which `injected_logits` replaced the head's output."""

    head_input: Tensor
    injected_logits: Tensor
    returned_logits: Tensor
    calls: list[_ModuleCall]


def raise_unsupported(model: object, cause: str, remedy: str = "") -> NoReturn:
    remedy = remedy or "Its logits are not linear in the final norm's output: use another model."
    raise UnsupportedModelError(f"Can't use {type(model).__name__}: {cause}. {remedy}")


def get_input_device(model: Any) -> torch.device:
    device = next(model.parameters()).device
    return torch.device("cpu") if device.type == "meta" else device  # accelerate moves the input.


def check_head(model: nn.Module, head: Any) -> None:
    """Raises unless the head computes `h W^T + b` with the weight and bias that it exposes."""
    remedy = "Load the model with a plain, unquantized nn.Linear head, merging any adapter."
    forward = private_api.get_instance_forward(head)
    if is_parametrized(head):
        cause = "its head is parametrized"
    elif type(head) is not nn.Linear:
        cause = f"its head is a custom module ({type(head).__name__}), not nn.Linear"
    elif forward is not None and getattr(forward, "__func__", None) is not nn.Linear.forward:
        cause = "its head has a custom forward"
    elif head.weight.is_meta or (head.bias is not None and head.bias.is_meta):
        cause = "its head is on the meta device or offloaded"
        remedy = "Keep the head on a real device in the device map, or use from_checkpoint."
    elif type(head.weight) is not nn.Parameter or head.weight.dtype not in FLOAT_DTYPES:
        cause = f"its head's weight is parametrized or quantized ({head.weight.dtype})"
    elif head.weight.shape != (head.out_features, head.in_features):
        cause = f"its head's weight has the inconsistent shape {head.weight.shape}"
    else:
        return
    raise_unsupported(model, cause, remedy)


def probe_model(model: nn.Module, head: nn.Linear) -> None:
    """Raises if the model is not causal, or transforms anything between its norm and logits."""
    with (
        private_api.bypass_hooks(model),
        THREAD_STATE.override("is_probing", True),
        use_eval_mode(model),
        torch.autocast(head.weight.device.type, enabled=False),
    ):
        h, injected_logits, logits, calls = _trace_forward(model, head)
        follows_norm = any(torch.equal(c.output.to(h), h) and _is_norm(c) for c in calls)

    if not h.isfinite().all():
        cause = f"its own activations are not finite in {h.dtype}"
        raise_unsupported(model, cause, "Load it in float32 or bfloat16.")
    # A mixture of experts may round differently when later tokens change.
    tolerance = max(4 * torch.finfo(h.dtype).eps, 1e-4) * h[:, :2].abs().max()
    if (h[0, :2] - h[1, :2]).abs().max() > tolerance:
        cause = "it is not causal: later tokens change earlier positions"
        raise_unsupported(model, cause, "Use a decoder.")
    if not follows_norm:
        raise_unsupported(
            model,
            "its head's input is not the output of a final LayerNorm or RMSNorm (the norm is "
            "missing, or an output projection or scaling follows it)",
        )
    expected = injected_logits.to(logits)
    if logits.shape != expected.shape:
        raise_unsupported(model, "a post-readout transform changes the shape of its logits")
    if not torch.equal(logits, expected):
        factor = logits.max() / expected.max()
        if torch.allclose(logits, expected * factor, rtol=0.02):
            raise_unsupported(model, f"a post-readout transform scales its logits by {factor:.3g}")
        raise_unsupported(
            model,
            f"a soft cap or other post-readout transform maps a logit of {_PROBE_LOGIT} to "
            f"{logits.max():.3g}",
        )


def _trace_forward(model: nn.Module, head: nn.Linear) -> _Trace:
    calls: list[_ModuleCall] = []
    head_tensors: list[Tensor] = []

    def record_call(module: nn.Module, args: tuple, output: Any) -> None:
        if args and isinstance(output, Tensor) and getattr(args[0], "shape", None) == output.shape:
            calls.append(_ModuleCall(module, args, output.clone()))

    def inject_logits(_head: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        ramp = torch.linspace(-_PROBE_LOGIT, _PROBE_LOGIT, output.shape[-1], device=output.device)
        head_tensors[:] = args[0], ramp.to(output.dtype).expand_as(output)
        return head_tensors[1].clone()

    # The final norm is a module of the trunk outside its lists of blocks.
    trunk = getattr(model, "base_model", model)
    block_lists = [m for m in trunk.modules() if isinstance(m, nn.ModuleList)]
    block_modules = {m for blocks in block_lists for m in blocks.modules()}
    with ExitStack() as handles:
        handles.enter_context(head.register_forward_hook(restrict_to_thread(inject_logits)))
        for module in set(trunk.modules()) - block_modules:
            handles.enter_context(module.register_forward_hook(restrict_to_thread(record_call)))
        output = model(torch.tensor(_PROBE_IDS, device=get_input_device(model)) % head.out_features)
    if not head_tensors:
        raise_unsupported(model, "its forward pass does not call its head (a custom readout)")
    return _Trace(head_tensors[0], head_tensors[1], getattr(output, "logits", output), calls)


def _is_norm(call: _ModuleCall) -> bool:
    """Whether a module behaves as LayerNorm and RMSNorm do, whatever its class.

    They ignore their input's scale, and swapping two input entries changes only those two outputs.
    """
    template, *other_args = call.args

    def run_module(vector: Tensor) -> Tensor:
        return call.module(vector.to(template).expand_as(template).clone(), *other_args).float()

    ramp = torch.linspace(-8, 8, template.shape[-1])
    swapped_ramp = torch.cat([ramp[-1:], ramp[1:-1], ramp[:1]])
    plain, scaled, swapped = run_module(ramp), run_module(4 * ramp), run_module(swapped_ramp)
    tolerance = max(4 * torch.finfo(call.output.dtype).eps, 1e-3) * plain.abs().max()
    is_scale_invariant = ((scaled - plain).abs() <= tolerance).all()
    is_elementwise = ((swapped - plain)[..., 1:-1].abs() <= tolerance).all()
    return bool(is_scale_invariant and is_elementwise)


class HeadSnapshot:
    """Enough of a head to detect a change in microseconds, without a copy of its weights.

    Fused optimizers and writes through `.data` do not raise a tensor's version, so some values are
    kept too: the bias, one entry of every row, and the rows that hooks are built from.
    """

    def __init__(self, head: nn.Linear) -> None:
        self._weight, self._bias = head.weight, head.bias
        self._versions = self._get_versions()
        self._bias_values = None if head.bias is None else head.bias.detach().clone()
        row_count, width = head.weight.shape
        rows = torch.arange(row_count, device=head.weight.device)
        few_rows = rows[:: max(1, row_count // _SMALL_SAMPLE_SIZE)].clone()
        full_index, small_index = (rows, rows % width), (few_rows, few_rows % width)
        self._full_sample = full_index, head.weight.data[full_index]
        self._small_sample = small_index, head.weight.data[small_index]
        self._row_hashes = np.empty(0, np.uint64)
        # The entries of these caches live as long as the hook that owns their key.
        self._row_copies: weakref.WeakKeyDictionary[frozenset[int], tuple[Tensor, Tensor]]
        self._row_copies = weakref.WeakKeyDictionary()
        self._logit_effects = WeakIdKeyDictionary()

    def _get_versions(self) -> list[tuple]:
        tensors = [self._weight] if self._bias is None else [self._weight, self._bias]
        return [(t.data_ptr(), t.dtype, private_api.get_version(t)) for t in tensors]

    @cached_property
    def fingerprints(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Those of the weight and of the bias: exact, then rounded to half precision."""
        # The rows are hashed now, so that their hashes describe the weights that were identified.
        self._row_hashes = np.concatenate(list(map(_hash_rows, self._weight.data.split(256))))
        return compute_fingerprints(self._weight), compute_bias_fingerprints(self._bias)

    def is_current(self, head: nn.Linear, every_row: bool) -> bool:
        index, values = self._full_sample if every_row else self._small_sample
        return (
            private_api.get_parameter(head, "weight") is self._weight
            and private_api.get_parameter(head, "bias") is self._bias
            and self._get_versions() == self._versions
            and torch.equal(self._weight.data[index], values)
            and (self._bias_values is None or torch.equal(self._bias, self._bias_values))
        )

    def has_same_fingerprint(self) -> bool:
        """Reads every weight, which takes milliseconds."""
        if "fingerprints" not in vars(self):  # They will be computed from the current weights.
            return True
        return compute_fingerprint(self._weight) == self.fingerprints[0][0]

    def has_same_rows(self, rows: frozenset[int]) -> bool:
        """Whether these rows are exactly as they were when `fingerprints` was computed."""
        if not rows:
            return True
        if (cached := self._row_copies.get(rows)) is not None:
            index, values = cached
            return _are_equal(self._weight.data.index_select(0, index), values)
        sorted_rows = sorted(rows)
        index = torch.tensor(sorted_rows, device=self._weight.device)
        values = self._weight.data.index_select(0, index)
        if not np.array_equal(_hash_rows(values), self._row_hashes[sorted_rows]):
            return False
        self._row_copies[rows] = index, values
        return True

    def has_basis(self, basis: GeometryBasis) -> bool:
        """Whether `basis` has these weights. Either may be the other's rounding."""
        weight, _ = self.fingerprints
        return basis.fingerprint in weight or weight[0] in basis.rounded

    def require_bases(
        self, uses: Iterable[tuple[GeometryBasis, bool]], operation: str, model_name: str
    ) -> None:
        weight, bias = self.fingerprints
        for basis, takes_readings in uses:
            if basis.layer is not None:
                raise GeometryError(
                    f"{operation}: the vector is for the output of block {basis.layer}, not for "
                    f"the head. Use LayerVectors.from_tensors(model, {{{basis.layer}: vector}})."
                )
            if not self.has_basis(basis):
                raise GeometryError(
                    f"{operation}: the hook was built for {basis}, which is not the basis of this "
                    f"model's head ({model_name!r}, {weight[0][:8]}). The hook is another "
                    "model's, or the head's weights have changed. "
                    "Fit the geometry again on this model, and rebuild the hooks from it."
                )
            if takes_readings and basis.bias[0] not in bias and bias[0] not in basis.bias:
                raise GeometryError(
                    f"{operation}: readings include the head's bias, which is not the one that "
                    f"{basis} was fitted with. Fit the geometry again from this model."
                )

    def get_logit_effects(self, directions: Float[Tensor, "*k d"]) -> Float[Tensor, "k vocab"]:
        """`directions @ W^T` in float32, computed in float64 and cached until they change."""
        cached_directions, effects = self._logit_effects.get(directions, (None, None))
        is_cached = effects is not None and cached_directions.device == directions.device
        if is_cached and torch.equal(cached_directions, directions):
            return effects
        rows = torch.atleast_2d(to_float64(directions.detach(), device_of=self._weight))
        parts = [rows @ chunk.T for chunk in iter_row_chunks(self._weight.detach(), size=512)]
        effects = move_to_device(torch.cat(parts, 1), self._weight.device, torch.float32)
        self._logit_effects[directions] = directions.detach().clone(), effects
        return effects


def _are_equal(a: Tensor, b: Tensor) -> bool:
    # On large tensors, comparing eight bytes at a time is several times as fast.
    if a.numel() > _MIN_ELEMENTS_FOR_INT64_VIEW and a.shape[1] * a.itemsize % 8 == 0:
        a, b = a.view(torch.int64), b.view(torch.int64)
    return torch.equal(a, b)


def _hash_rows(rows: Tensor) -> np.ndarray:
    row_bytes = rows.contiguous().view(torch.uint8).cpu().numpy()
    return np.array([xxhash.xxh3_64_intdigest(row) for row in row_bytes], np.uint64)
