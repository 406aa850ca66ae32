"""The base classes of hooks. A hook is a function of an `Activation` and a `ForwardContext`."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from geomhooks.core.directions import Threshold
from geomhooks.core.errors import GeometryError, require_finite_number
from geomhooks.core.tensors import FixedDtypeModule, to_float64
from geomhooks.core.vectors import Vector
from geomhooks.hooks.mixed_precision import SplitActivation, hook_head_for_one_pass
from geomhooks.hooks.positions import Where, select_positions, validate_where
from geomhooks.layers import LayerVectors
from geomhooks.models.forward_context import ForwardContext, raise_ambiguous
from geomhooks.models.inference import run_model
from geomhooks.models.sites import Activation, BasisUse, HeadAdapter
from geomhooks.models.threads import THREAD_STATE, ThreadLocal

type Strength = float | Sequence[float] | Tensor
type Source = Vector | Sequence[Vector | LayerVectors]


class Hook(FixedDtypeModule):
    """A module for `attach`. A subclass implements `run`.

    Args:
        source: What the hook is built from. The model must be the one that it was made for.
        takes_readings: Whether the hook reads concepts, which also depends on the head's bias.

    Attributes:
        layers: The blocks whose outputs it runs at.
        layer_vectors: Those of its sources that are for layers.
        runs_at_head: Whether it runs at the head's input, because a source is a `Vector`.
        source_tokens: The tokens behind the hook's vectors. An experiment won't test it on those.
        contexts: Digests of the contexts behind them. It is not tested on those either.
        has_untracked_term: Whether its vectors have a term of unknown origin.
    """

    is_edit = False  # Whether it can change the logits.
    edits_logits = False  # Whether it adds to `Activation.logit_edits`.
    needs_history = False  # Whether it reads `ForwardContext.history`.

    def __init__(self, source: Source, takes_readings: bool) -> None:
        super().__init__()
        parts = [source] if isinstance(source, Vector) else list(source)
        self.layer_vectors = [part for part in parts if isinstance(part, LayerVectors)]
        self.runs_at_head = len(self.layer_vectors) < len(parts)
        self.layers = tuple(sorted({i for vectors in self.layer_vectors for i in vectors.layers}))
        for part in parts:
            parts[0].basis.require_equal(part.basis, type(self).__name__)
        self._basis_use = BasisUse(parts[0].basis, takes_readings and not self.layers)
        self.source_tokens = self._checked_tokens = frozenset().union(*(p.tokens for p in parts))
        self.contexts = frozenset().union(*(part.contexts for part in parts))
        self.has_untracked_term = any(part.has_untracked_term for part in parts)
        self.register_load_state_dict_pre_hook(_require_same_basis)

    @property
    def bases(self) -> list[BasisUse]:
        """Each basis that the hook uses, and whether it takes readings in it."""
        return [self._basis_use]

    @property
    def token_sets(self) -> list[frozenset[int]]:
        """The tokens whose rows of the head are checked on every call."""
        return [self._checked_tokens]

    @property
    def needs_context(self) -> bool:
        """Whether `run` must know which tokens an activation stands for."""
        return True

    def run(self, activation: Activation, context: ForwardContext | None) -> None:
        """Reads or edits `activation`. `context` is None if the model's arguments are unknown."""
        raise NotImplementedError

    @torch.compiler.disable
    def forward(self, h: Float[Tensor, "... d"], hook: Any = None) -> Float[Tensor, "... d"]:
        """Applies the hook to activations.

        Args:
            h: The head's input.
            hook: The HookPoint, when TransformerLens is the caller.

        Returns:
            `h` with the hook's edit, if it makes one, in the same dtype.
        """
        name, width = type(self).__name__, self._basis_use.basis.d_model
        if self.edits_logits:
            has_processor = hasattr(self, "logits_processor")
            alternative = ", or guide.logits_processor(model)" if has_processor else ""
            raise GeometryError(
                f"A {name} can't be called on activations, since it edits the model's logits. "
                f"Use attach(model, hook){alternative}."
            )
        if self.layers:
            raise GeometryError(
                f"A {name} of LayerVectors can't be called on activations, since it must find the "
                f"outputs of blocks {list(self.layers)} itself. Use attach(model, hook)."
            )
        require_edits_allowed([self])
        if THREAD_STATE.is_probing:
            return h
        adapter = None if hook is None else HeadAdapter.from_hook_point(hook, name)
        if h.shape[-1:] != (width,):
            raise GeometryError(f"{name} takes [..., {width}] activations, not {list(h.shape)}.")
        activation, context = Activation(h), None
        if adapter is not None:
            snapshot = adapter.require_bases(self.bases, name, False, self.token_sets)
            # With remove_batch_dim, the activation no longer lines up with the call.
            if h.ndim == 3 and self.needs_context:
                context = ForwardContext.from_stack(adapter)
            if adapter.uses_mixed_precision:
                activation = SplitActivation(h, adapter.head, snapshot)
                if self.is_edit:
                    hook_head_for_one_pass(adapter.head)
        self.run(activation, context)
        return activation.finish()

    # A state dict names its basis, so that another model's vectors can't be loaded.
    def get_extra_state(self) -> Tensor:
        fingerprint = bytes.fromhex(self._basis_use.basis.fingerprint)
        layers = b"".join(layer.to_bytes(2) for layer in self.layers)
        return torch.tensor(list(fingerprint + layers), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        """The basis was compared before anything was copied."""


class _GenerationState(ThreadLocal):
    prompt_ids: Tensor | None = None  # What the generation began with: [prompt, copy, position].


class Edit(Hook):
    """A hook with a `strength`, and a rule `where` for the positions that it edits.

    Both are validated whenever they are set. `label` is what the `repr` starts with.
    """

    is_edit = True
    strength: Any
    where: Any

    def __init__(
        self,
        source: Source,
        label: str,
        strength: Strength,
        where: Where = "all",
        takes_readings: bool = False,
    ) -> None:
        super().__init__(source, takes_readings)
        self.strength, self.where = strength, where
        self._label, self._generation = label, _GenerationState()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "where":
            value = validate_where(value, bool(self.layers))
        elif name == "strength":
            value = _validate_strength(value)
            if isinstance(getattr(self, name, None), nn.Parameter):
                delattr(self, name)  # PyTorch does not let a number replace a Parameter.
        super().__setattr__(name, value)

    @property
    def bases(self) -> list[BasisUse]:
        if isinstance(self.where, Threshold):
            return [self._basis_use, BasisUse(self.where.direction.basis, takes_readings=True)]
        return [self._basis_use]

    @property
    def token_sets(self) -> list[frozenset[int]]:
        if isinstance(self.where, Threshold):
            return [self._checked_tokens, self.where.direction.measurement.tokens]
        return [self._checked_tokens]

    @property
    def needs_context(self) -> bool:
        return not (isinstance(self.strength, float) and self._edits_all_positions)

    @property
    def _edits_all_positions(self) -> bool:
        return isinstance(self.where, str) and self.where == "all"

    @property
    def edits_every_prediction(self) -> bool:
        """Whether it acts at the head, on every position that predicts a new token."""
        return not self.layers and isinstance(self.where, str) and self.where != "prompt"

    def compute_scale(
        self, activation: Activation, context: ForwardContext | None
    ) -> float | Float[Tensor, "... 1"]:
        """The strength at each position, which is 0 where `where` is false. It broadcasts."""
        if isinstance(self.strength, float) and self._edits_all_positions:
            return self.strength
        scale = self.expand_strength(activation.value, context)
        if self._edits_all_positions:
            return scale
        return scale * select_positions(self.where, activation, context).to(scale.device)[..., None]

    def expand_strength(self, h: Tensor, context: ForwardContext | None) -> Float[Tensor, "... 1"]:
        """The strength of each row of `h`, in float64. It broadcasts."""
        if isinstance(scale := self.strength, float):
            scale = torch.tensor(scale, dtype=torch.float64)
        scale = to_float64(scale, device_of=h)
        if scale.ndim == 1 and len(scale) != len(h):
            if not self._has_prompt_copies(len(scale), len(h), context):
                raise_ambiguous(
                    "each row's strength",
                    f"there are {len(scale)} strengths for a batch of {len(h)} rows. Give one "
                    "number, or one for each row (in generation, one for each prompt).",
                )
            scale = scale.repeat_interleave(len(h) // len(scale))
        return scale.view(-1, *[1] * (h.ndim - 1))

    def _has_prompt_copies(self, prompt_count: int, row_count: int, context: Any) -> bool:
        """Whether the rows are the prompts' beams or samples: adjacent, and equal at the start."""
        if context is None or context.input_ids is None or row_count % prompt_count != 0:
            return False
        ids = context.input_ids.reshape(prompt_count, row_count // prompt_count, -1)
        if context.past_length == 0 and (ids == ids[:, :1]).all():
            self._generation.prompt_ids = ids.clone()
        prompt_ids = self._generation.prompt_ids
        if prompt_ids is None or prompt_ids.shape[:2] != ids.shape[:2]:
            return False
        # With a cache only the new token is passed. Without one, the prompt is passed again.
        return context.past_length != 0 or torch.equal(ids[..., : prompt_ids.shape[2]], prompt_ids)

    def extra_repr(self) -> str:
        return (
            f"{self._label}, strength={abbreviate(self.strength)}, where={abbreviate(self.where)}"
        )


def abbreviate(value: object) -> str:
    # TransformerLens takes the repr of every hook that it adds, so no tensor is printed.
    return f"tensor{list(value.shape)}" if isinstance(value, Tensor) else repr(value)


def are_layer_vectors(sources: Sequence[object], hook_name: str) -> bool:
    """Whether all `sources` are for layers. A mix with sources for the head raises."""
    kinds = {isinstance(source, LayerVectors) for source in sources}
    if len(kinds) > 1:
        raise GeometryError(
            f"{hook_name} got both LayerVectors and concepts of the head, which are in different "
            f"bases. Use one {hook_name} for each site."
        )
    return kinds == {True}


def require_one_vector(vector: Vector, hook_name: str) -> Tensor:
    if vector.raw.ndim != 1:
        raise GeometryError(
            f"{hook_name} takes one vector, not {list(vector.raw.shape)}. To give each batch row "
            f"its own vector, attach one {hook_name} for each, with a strength of 0 in other rows."
        )
    return vector.raw


def _validate_strength(value: Any) -> float | Tensor:
    if not isinstance(value, Tensor):
        if not isinstance(value, list | tuple) and getattr(value, "ndim", 0) == 0:
            return require_finite_number(value, "strength")
        numbers = [require_finite_number(item, "strength") for item in value]
        value = torch.tensor(numbers, dtype=torch.float64)
    if value.ndim > 1 or not value.numel() or not value.isfinite().all():
        raise GeometryError(f"strength must be a finite number, or one a row, not {value}.")
    return value


def _require_same_basis(hook: Hook, state: dict[str, Any], prefix: str, *_: Any) -> None:
    expected = hook.get_extra_state()
    if not torch.equal(state.get(f"{prefix}_extra_state", expected).cpu(), expected):
        raise GeometryError(
            f"Can't load this state into {hook}: it was saved for another model's head, or other "
            "layers. Load it into a hook that was built for the model that it came from."
        )


def forbid_edits(operation: str) -> AbstractContextManager[None]:
    """Makes any edit that this thread calls inside the block raise, however it was registered."""
    return THREAD_STATE.override("unedited_operation", operation)


def require_edits_allowed(hooks: Sequence[Hook]) -> None:
    """Runs before every hook, whatever its strength and its rule."""
    if (operation := THREAD_STATE.unedited_operation) is None:
        return
    if (edit := next((hook for hook in hooks if hook.is_edit), None)) is not None:
        raise GeometryError(
            f"{operation}: {edit} is still attached, so the unedited model can't be measured. "
            "Remove it first: leave its `with` block, call its handle's remove(), or on a Bridge "
            "call reset_hooks(including_permanent=True)."
        )


def require_unedited(adapter: HeadAdapter, operation: str) -> None:
    """Raises if a pass over four tokens calls an edit. No `Record` records that pass."""
    ids = torch.tensor([[3, 4, 5, 8]])
    with forbid_edits(operation), THREAD_STATE.override("is_probing", True):
        run_model(adapter, ids if adapter.is_reward else ids % adapter.head.out_features)
