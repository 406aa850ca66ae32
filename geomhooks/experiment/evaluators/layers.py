"""Evaluates vectors at layers. Conditions share a batch, and the blocks below their first edit."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from itertools import groupby

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from geomhooks.core.tensors import move_to_device, to_float64
from geomhooks.data.tokenization import TokenRows
from geomhooks.experiment.conditions import Condition, LayerEdit
from geomhooks.experiment.evaluators.base import Evaluator
from geomhooks.experiment.evaluators.context import ContextChunk, EvaluationContext
from geomhooks.experiment.evaluators.metrics import LogitChange
from geomhooks.hooks.base import forbid_edits
from geomhooks.hooks.positions import match_positions
from geomhooks.hooks.steer import Steer
from geomhooks.models import inference
from geomhooks.models.blocks import find_block_sites, skip_blocks
from geomhooks.models.sites import Activation

# The edited activations of this many conditions are in memory at once.
_MAX_CONDITION_COUNT = 512
# A pass has up to this many tokens for each context that `batch_size` allows.
_TOKENS_PER_CONTEXT = 32
# A pass of this many tokens is efficient. Contexts of more lengths would only add padding.
_MIN_PASS_TOKENS = 192
_HEAD_BATCH_SIZE = 256


def get_steer(condition: Condition) -> Steer:
    assert isinstance(condition.edit, LayerEdit)
    return condition.edit.hooks[0]


class RowSteering:
    """Applies each of `steers` to its own rows of a batch."""

    def __init__(self, eval_context: EvaluationContext, steers: Sequence[Steer]) -> None:
        self._steers, self.sites = steers, find_block_sites(eval_context.adapter)
        width = eval_context.weight.shape[1]
        self._vectors: dict[int, Float[Tensor, "steer d"]] = {}
        for index, steer in enumerate(steers):
            scaled = (steer.strength * steer.vector).detach().cpu()
            for layer, vector in zip(steer.layers, scaled, strict=True):
                if layer not in self._vectors:
                    self._vectors[layer] = vector.new_zeros(len(steers), width)
                self._vectors[layer][index] = vector

    @contextmanager
    def apply(
        self,
        steer_indices: Int[Tensor, " row"],
        positions: Int[Tensor, "row position"],
        prompt_lengths: Int[Tensor, "row 1"],
    ) -> Iterator[None]:
        """Edits this thread's passes over the last columns of `positions`."""
        mask = torch.zeros_like(positions, dtype=torch.bool)
        for where in {steer.where for steer in self._steers}:
            has_rule = torch.tensor([steer.where == where for steer in self._steers])
            is_selected = match_positions(where, positions, prompt_lengths)
            mask |= has_rule[steer_indices, None] & is_selected
        with ExitStack() as handles:
            for layer, vectors in self._vectors.items():
                add = partial(_add_to_rows, vectors[steer_indices], mask)
                handles.enter_context(self.sites[layer].register(add, thread_local=True))
            yield


def _add_to_rows(
    vectors: Float[Tensor, "row d"], mask: Bool[Tensor, "row position"], h: Tensor
) -> Tensor:
    value = Activation(h).value
    vectors = move_to_device(vectors, h.device, value.dtype)
    scale = mask[:, -h.shape[1] :, None].to(value)
    return value.addcmul(scale, vectors[:, None]).to(h.dtype)


class LayerEvaluator(Evaluator):
    def compute_changes(
        self, chunk: ContextChunk, conditions: Sequence[Condition]
    ) -> Iterator[LogitChange]:
        for start in range(0, len(conditions), _MAX_CONDITION_COUNT):
            block = list(map(get_steer, conditions[start : start + _MAX_CONDITION_COUNT]))
            # Batches of other shapes round differently, which is no effect of a zero edit.
            is_nonzero = chunk.h.new_tensor([bool(steer.strength) for steer in block])
            changes = self._compute_inputs(chunk.rows, block) - chunk.h
            changes *= is_nonzero[:, None, None]
            for batch in changes.split(max(1, _HEAD_BATCH_SIZE // len(chunk.rows))):
                # The blocks have rounded these changes, so float64 would gain nothing here.
                logits = inference.apply_head(self.eval_context.adapter.head, batch, use_bias=False)
                yield from (change.to(chunk.h.device).double() for change in logits)

    @cached_property
    def _can_skip_blocks(self) -> bool:
        """False if a block passes more than the residual stream to later ones, such as its keys."""
        adapter, (row,) = self.eval_context.adapter, self.eval_context.probe
        sites, ids = find_block_sites(adapter), torch.tensor([row, row[::-1]])
        skipped = sites[: 1 + max(get_steer(c).layers[0] for c in self.conditions)]
        h, expected = inference.compute_activations(
            adapter, [skipped[-1], adapter], ids, use_cache=False
        )
        # Any other state of that pass is missing from the next one, or has too few rows.
        with (
            suppress(RuntimeError, LookupError, TypeError),
            skip_blocks(skipped, h.repeat(2, 1, 1)),
        ):
            actual = inference.compute_head_input(adapter, ids.repeat(2, 1), use_cache=False)[:2]
            tolerance = 0.05 if self.eval_context.is_low_precision else 1e-4
            return bool((actual - expected).norm() <= tolerance * expected.norm())
        return False

    def _compute_inputs(
        self, rows: TokenRows, steers: Sequence[Steer]
    ) -> Float[Tensor, "steer context d"]:
        """The head's input at each context's last token, under each of `steers`."""
        adapter, weight = self.eval_context.adapter, self.eval_context.weight
        inputs = weight.new_empty(len(steers), len(rows), weight.shape[1], dtype=torch.float64)
        steering = RowSteering(self.eval_context, steers)
        order = sorted(range(len(steers)), key=lambda index: steers[index].layers[0])
        by_layer = {k: list(group) for k, group in groupby(order, lambda i: steers[i].layers[0])}
        max_tokens = _TOKENS_PER_CONTEXT * self.eval_context.batch_size
        batch_tokens = min(max_tokens, _MIN_PASS_TOKENS // min(2, len(steers) // len(by_layer)))
        with forbid_edits("Experiment"):
            for batch in inference.iter_batches(adapter, rows, len(rows), True, batch_tokens):
                ids = inference.pad_right([rows[index] for index in batch])
                lengths = torch.tensor([len(rows[index]) for index in batch])
                sites = [steering.sites[layer] for layer in by_layer]
                unedited = inference.compute_activations(adapter, sites, ids, use_cache=False)
                for (layer, indices), h in zip(by_layer.items(), unedited, strict=True):
                    skipped = steering.sites[: layer + 1] if self._can_skip_blocks else []
                    for part in torch.tensor(indices).split(max(1, max_tokens // ids.numel())):
                        with skip_blocks(skipped, h.repeat(len(part), 1, 1)):
                            edited = self._run_steered(steering, part, ids, lengths)
                        inputs[part[:, None], batch] = to_float64(edited, device_of=inputs)
        return inputs

    def _run_steered(
        self,
        steering: RowSteering,
        steer_indices: Int[Tensor, " steer"],
        ids: Int[Tensor, "context position"],
        lengths: Int[Tensor, " context"],
    ) -> Float[Tensor, "steer context d"]:
        """One pass with a copy of the contexts for each of `steer_indices`."""
        count = len(steer_indices)
        ids, lengths = ids.repeat(count, 1), lengths.repeat(count)
        positions = torch.arange(ids.shape[1]).expand_as(ids)
        with steering.apply(
            steer_indices.repeat_interleave(len(ids) // count), positions, lengths[:, None]
        ):
            h = inference.compute_head_input(self.eval_context.adapter, ids, use_cache=False)
        return h[torch.arange(len(ids)), lengths - 1].unflatten(0, (count, -1))
