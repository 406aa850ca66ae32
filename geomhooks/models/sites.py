"""Sites: the activations of a model that hooks read and edit. The head's input is one."""

import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple, Protocol

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from geomhooks.core.basis import REWARD_HEAD, UNEMBEDDING, GeometryBasis
from geomhooks.core.errors import GeometryError
from geomhooks.core.tensors import move_to_device, to_float64
from geomhooks.models import private_api
from geomhooks.models.reward_heads import ARMORM_HEAD, find_reward_head
from geomhooks.models.threads import UncopyableHook, restrict_to_thread
from geomhooks.models.validation import HeadSnapshot, check_head, probe_model, raise_unsupported

HOOK_POINTS = ("unembed.hook_in", "ln_final.hook_out")

type TensorFunction = Callable[[Tensor], Tensor]

# By head: its latest snapshot, and the serialized configuration that it was probed under.
_SNAPSHOTS: weakref.WeakKeyDictionary[nn.Module, HeadSnapshot] = weakref.WeakKeyDictionary()
_PROBED_CONFIGS: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
# By decoder: the path to its head, for each reward head's shape, or None for the vocabulary head.
_HEAD_PATHS: weakref.WeakKeyDictionary[Any, dict] = weakref.WeakKeyDictionary()


class Site(Protocol):
    """Where hooks run: a `HeadAdapter`, or a `BlockSite`.

    Attributes:
        layer: The block's index, or None at the head.
        hooked_module: The module that `register` hooks.
    """

    layer: Any
    hooked_module: Any

    def register(self, function: TensorFunction, thread_local: bool = False) -> RemovableHandle:
        """Passes the site's activation through `function`, after any hooks already there."""


class Activation:
    """A site's tensor in one forward pass, as hooks see it.

    Attributes:
        value: The tensor with the edits so far, in at least float32.
        layer: The site's block, or None at the head.
        dtype: The dtype that the model computes in.
        logit_edits: Functions that hooks at the head's input have deferred to its output.
    """

    def __init__(self, h: Tensor, layer: int | None = None) -> None:
        self.layer = layer
        self.value, self.dtype = h.float() if h.dtype.itemsize < 4 else h, h.dtype
        self.logit_edits: list[TensorFunction] = []

    def add(self, scale: float | Float[Tensor, "... k"], directions: Float[Tensor, "*k d"]) -> None:
        """Adds `scale` times one direction, or the combination `scale @ directions` of several."""
        value = self.value
        if isinstance(scale, float):
            edit = move_to_device(directions, value.device, value.dtype)
            self.value = torch.add(value, edit, alpha=scale)
        else:
            edit = scale @ torch.atleast_2d(to_float64(directions, device_of=value))
            self.value = value + move_to_device(edit, value.device, value.dtype)

    def finish(self) -> Tensor:
        """The tensor that the model continues with. It is rounded once, after all edits."""
        return self.value.to(self.dtype)


class BasisUse(NamedTuple):
    """A basis that must be the head's. Readings in it also depend on the head's bias."""

    basis: GeometryBasis
    takes_readings: bool


class HeadAdapter:
    """The site at the input of a model's linear head, for a Bridge or a Hugging Face model.

    Args:
        model: The model, which may be compiled or wrapped for data parallelism.
        basis: A reward head's basis selects that head. Otherwise it is the vocabulary head.

    Attributes:
        model: What the user calls.
        bridge: `model` if it is a TransformerBridge, or else None.
        inner: The Hugging Face or PEFT model.
        decoder: The model that PEFT wraps, or else `inner`.
        head: The `nn.Linear`, or None if the model has none.
        hooked_module: What `register` hooks: the head, or a Bridge's HookPoint before it.
    """

    layer = None

    def __init__(self, model: Any, basis: GeometryBasis | None = None) -> None:
        if not isinstance(model, nn.Module):
            raise_unsupported(
                model,
                "it is not a local torch module, so no edit would reach it",
                "Load the model locally, or serve geometry.logit_bias(v).",
            )
        self.model: Any = _unwrap_model(model)
        self.bridge: Any = self.model if is_bridge(self.model) else None
        self.inner: Any = self.model if self.bridge is None else self.bridge.original_model
        get_base_model = getattr(type(self.inner), "get_base_model", None)
        self.decoder: Any = self.inner if get_base_model is None else get_base_model(self.inner)
        self.is_reward = basis is not None and basis.site == REWARD_HEAD
        shape = (basis.d_vocab, basis.d_model) if basis is not None and self.is_reward else None
        paths = _HEAD_PATHS.setdefault(self.decoder, {})
        self._path = paths[shape] = paths.get(shape) or self._find_head_path(shape)
        self._wrapper, self.head = self._resolve_head()
        self.hooked_module = self.head if self._wrapper is self.head else self._wrapper.hook_in

    @classmethod
    def from_hook_point(cls, hook_point: Any, operation: str) -> "HeadAdapter":
        """The site of the HookPoint that TransformerLens is calling a hook function with."""
        if hook_point.name not in HOOK_POINTS:
            raise GeometryError(
                f"{operation} can't run at {hook_point.name!r}. Its vectors are made for the final "
                "norm's output, after its gain and bias, and mean something else in earlier "
                f"residuals or at hook_normalized. Use {HOOK_POINTS[0]!r}, or for a block's "
                "output, attach(model, Steer(fit_layer_vectors(model, concept)))."
            )
        if (bridge := private_api.find_caller(is_bridge)) is None:
            raise GeometryError(
                f"{operation} can't determine which model it runs in. Use attach(model, hook)."
            )
        return cls(bridge)

    def _find_head_path(self, reward_shape: tuple[int, int] | None) -> list[str]:
        """The child names that lead from `decoder` to the head. It is empty if there is none."""
        if reward_shape is not None:
            return find_reward_head(self.decoder, reward_shape).split(".")
        if self.bridge is not None:
            head = getattr(self.bridge, "unembed", None)
        else:
            head = getattr(self.decoder, "get_output_embeddings", lambda: None)()
        return next((name.split(".") for name, m in self.decoder.named_modules() if m is head), [])

    def _resolve_head(self) -> tuple[Any, Any]:
        """The module now at the head's path, and the Linear inside it if a Bridge wraps it."""
        if not self._path:
            return None, None
        module = self.decoder
        for name in self._path:
            if (module := private_api.get_child(module, name)) is None:
                return None, None
            module = private_api.get_active_module(module)
        is_wrapper = hasattr(type(module), "original_component")
        return module, module.original_component if is_wrapper else module

    @property
    def config(self) -> Any:
        return getattr(self.inner, "config", None)

    @property
    def serialized_config(self) -> str:
        """All of `config` as text, which changes whenever a setting does."""
        return repr(self.config.to_dict() if hasattr(self.config, "to_dict") else self.config)

    @property
    def source(self) -> str:
        return getattr(self.config, "name_or_path", "") or type(self.inner).__name__

    @property
    def has_virtual_tokens(self) -> bool:
        """Whether a PEFT adapter puts learned tokens before the text, as prompt tuning does."""
        return self.decoder is not self.inner and self.inner.active_peft_config.is_prompt_learning

    @property
    def problem_type(self) -> str | None:
        """What a reward head was trained for, in transformers' terms, if the model declares it."""
        if self._path == [ARMORM_HEAD]:
            return "regression"
        return getattr(self.config, "problem_type", None)

    @property
    def is_quantized(self) -> bool:
        return getattr(self.config, "quantization_config", None) is not None

    @property
    def compute_dtype(self) -> torch.dtype:
        """The dtype that the head computes in now. The model may cast its logits afterwards."""
        weight = private_api.get_parameter(self.head, "weight")
        device_type = "cpu" if weight.is_cpu else weight.device.type
        if weight.dtype != torch.float64 and torch.is_autocast_enabled(device_type):
            return torch.get_autocast_dtype(device_type)
        return weight.dtype

    @property
    def uses_mixed_precision(self) -> bool:
        """Whether edits must bypass a half-precision head. A reward model needs its own dtype."""
        return not self.is_reward and self.compute_dtype.itemsize < 4

    @property
    def latest_snapshot(self) -> HeadSnapshot:
        """What `verify` or `require_bases` last returned for this head, without another check."""
        return _SNAPSHOTS[self.head]

    def get_tokenizer(self, given: Any = None) -> Any:
        return getattr(self.bridge, "tokenizer", None) if given is None else given

    def get_special_ids(self, *names: str, tokenizer: Any = None) -> set[int]:
        """The IDs that the tokenizer or the model's settings give for names such as "pad"."""
        sources = (
            self.get_tokenizer(tokenizer),
            getattr(self.inner, "generation_config", None),
            self.config,
            getattr(self.config, "text_config", None),
        )
        values = [getattr(source, f"{name}_token_id", None) for source in sources for name in names]
        lists = [value if isinstance(value, list) else [value] for value in values]
        return {token_id for ids in lists for token_id in ids if token_id is not None}

    def register(self, function: TensorFunction, thread_local: bool = False) -> RemovableHandle:
        wrap = restrict_to_thread if thread_local else UncopyableHook
        if self.hooked_module is self.head:
            return self.head.register_forward_pre_hook(wrap(lambda _, args: (function(args[0]),)))
        # Unlike TransformerLens's add_hook, this has a handle and survives reset_hooks().
        return self.hooked_module.register_forward_hook(wrap(lambda _, _args, h: function(h)))

    def verify(self, force: bool = False, every_row: bool = True) -> HeadSnapshot:
        """Applies the support contract. The result is cached until the head changes."""
        if self.bridge is not None and private_api.is_processed(self.bridge):
            raise_unsupported(
                self.model,
                "compatibility processing has changed its basis",
                "Boot it again, without enable_compatibility_mode() or process_weights().",
            )
        snapshot = None if force or self.head is None else _SNAPSHOTS.get(self.head)
        if snapshot is not None and snapshot.is_current(self.head, every_row):
            return snapshot
        has_encoder = getattr(self.config, "is_encoder_decoder", False)
        if self.head is None or (has_encoder and not self.is_reward):
            raise_unsupported(
                self.model,
                "it is not a causal decoder with a vocabulary head",
                "Load one with AutoModelForCausalLM or TransformerBridge.",
            )
        check_head(self.model, self.head)
        if snapshot is None and not self.is_reward:
            probe_model(self.decoder, self.head)
            self._check_bridge_sizes()
            _PROBED_CONFIGS[self.head] = self.serialized_config
        return self._take_snapshot()

    def verify_all_weights(self) -> None:
        """As `verify`, but also detects a changed configuration, or any one changed weight."""
        is_reconfigured = (
            self.head is None or _PROBED_CONFIGS.get(self.head) != self.serialized_config
        )
        if not self.verify(force=is_reconfigured).has_same_fingerprint():
            self._take_snapshot()

    def get_basis(self) -> GeometryBasis:
        """The basis of the verified vocabulary head, from its cached fingerprints."""
        (exact, *rounded), bias = self.verify().fingerprints
        sizes = self.head.in_features, self.head.out_features
        return GeometryBasis(UNEMBEDDING, *sizes, exact, self.source, tuple(rounded), bias)

    def _take_snapshot(self) -> HeadSnapshot:
        snapshot = _SNAPSHOTS[self.head] = HeadSnapshot(self.head)
        return snapshot

    def _check_bridge_sizes(self) -> None:
        if self.bridge is None:
            return
        declared = (self.bridge.cfg.d_vocab_out, self.bridge.cfg.d_model)
        if declared != self.head.weight.shape:
            raise_unsupported(
                self.model,
                f"its d_vocab_out and d_model, {declared}, are inconsistent with its head's "
                f"shape, {tuple(self.head.weight.shape)}",
                "Boot it again from the resized model.",
            )

    def require_same_head(self) -> None:
        if self._resolve_head() != (self._wrapper, self.head):
            raise GeometryError(
                "The model's head was replaced while hooks were attached, as by switching to an "
                "adapter with its own head. Fit the geometry again, and attach new hooks."
            )

    def require_bases(
        self,
        uses: Sequence[tuple[GeometryBasis, bool]],
        operation: str,
        every_row: bool = True,
        token_sets: Iterable[frozenset[int]] = (),
    ) -> HeadSnapshot:
        """Raises unless each basis is that of the head, up to rounding to half precision.

        Args:
            uses: Each basis, and whether readings are taken in it, as in `BasisUse`.
            operation: The name that an error message starts with.
            every_row: Whether to compare one entry of every row, or only a small sample.
            token_sets: Tokens whose rows of the head are compared in full.
        """
        snapshot = self.verify(every_row=every_row)
        snapshot.require_bases(uses, operation, self.source)
        if self.is_reward:  # Its few rows are the objectives.
            token_sets = [_get_all_rows(self.head.out_features)]
        if not all(map(snapshot.has_same_rows, token_sets)):
            snapshot = self._take_snapshot()
            snapshot.require_bases(uses, operation, self.source)
        return snapshot


def is_bridge(model: object) -> bool:
    # A caller with a Bridge has imported its module. Others avoid an import of several seconds.
    module = sys.modules.get("transformer_lens.model_bridge")
    return module is not None and isinstance(model, module.TransformerBridge)


def reject_data_parallel(model: nn.Module) -> None:
    raise_unsupported(
        model,
        "DataParallel runs a copy of it on each GPU, and a hook would see only part of the batch",
        "Use and call the wrapper's .module, or use DistributedDataParallel.",
    )


def _unwrap_model(model: nn.Module) -> nn.Module:
    """The model inside `torch.compile` and the data-parallel wrappers."""
    model = private_api.unwrap_compiled(model)
    if not isinstance(model, DistributedDataParallel | nn.DataParallel):
        return model
    if isinstance(model, nn.DataParallel) and len(model.device_ids) > 1:
        reject_data_parallel(model.module)
    return _unwrap_model(model.module)


@cache
def _get_all_rows(row_count: int) -> frozenset[int]:
    return frozenset(range(row_count))
