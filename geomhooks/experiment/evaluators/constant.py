"""Evaluates constant vectors, exactly and in float64.

A constant edit adds the same vector `s` to the logits of every context, so each sum over the
vocabulary is one matrix product for a whole batch of contexts and edits.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import xxhash
from einops import rearrange, reduce
from jaxtyping import Bool, Float, Int
from torch import Tensor

from geomhooks.experiment.conditions import Condition
from geomhooks.experiment.evaluators.base import ConditionEffects, Evaluator
from geomhooks.experiment.evaluators.context import ContextChunk, EvaluationContext
from geomhooks.experiment.evaluators.metrics import (
    MAX_RANK,
    ConceptTokens,
    Distributions,
    Effects,
    LogitChange,
    LowRankChange,
    batch_indices,
    compute_stable_effects,
    is_accurate,
    rank_tokens,
)
from geomhooks.experiment.splits import Split

_EDIT_BATCH_SIZE = 64
# How many tokens of each ranking are compared with the top token, in successive rounds.
_FLIP_CANDIDATE_COUNTS = (2, 8, 32, 128, MAX_RANK - 1)
_UNDERFLOW_THRESHOLD = 1e-280
_SIGNATURE_SIZE = 64


@dataclass(frozen=True)
class EditBatch:
    """Edit `k` adds `scale[k] * changes[vector_index[k]]`, and holds out the pairs `test[k]`."""

    vector_index: Int[Tensor, " k"]
    scale: Float[Tensor, " k"]
    test: Bool[Tensor, "k pair"]

    def __getitem__(self, index: Tensor | slice) -> "EditBatch":
        return EditBatch(self.vector_index[index], self.scale[index], self.test[index])

    def __len__(self) -> int:
        return len(self.scale)


class Sweep:
    """Computes the effects of multiples of one concept's logit `changes`, on any contexts."""

    def __init__(self, changes: Float[Tensor, "vector vocab"], concept: ConceptTokens) -> None:
        self.changes, self._concept = changes, concept
        self._extremes = torch.stack([changes.amin(-1), changes.amax(-1)])
        mean_square = torch.linalg.vector_norm(changes, dim=-1).square() / changes.shape[-1]
        self._variance = (mean_square - changes.mean(-1).square()).clamp_min(0)
        self._highest = rank_tokens(changes)

    @cached_property
    def _lowest(self) -> Int[Tensor, "vector rank"]:
        return rank_tokens(self.changes, largest=False)

    def compute_effects(self, p: Distributions, edits: EditBatch) -> Effects:
        """Each field has the shape `[context, k]`."""
        output = p.log_p.new_empty(len(p.top), len(edits), len(Effects._fields))
        mean_changes = _sum_over_rest(self.changes, p)
        buffer = output.new_empty(min(_EDIT_BATCH_SIZE, len(edits)), self.changes.shape[-1])
        for start in range(0, len(edits), _EDIT_BATCH_SIZE):
            batch = slice(start, start + _EDIT_BATCH_SIZE)
            output[:, batch] = self._compute_batch(p, edits[batch], mean_changes, buffer)
        return Effects.unstack(output)

    def _compute_batch(
        self, p: Distributions, edits: EditBatch, mean_changes: Tensor, buffer: Tensor
    ) -> Float[Tensor, "context k field"]:
        kl, log_z, magnitude = self._compute_kl(p, edits, mean_changes, buffer[: len(edits)])
        within_kl, within_magnitude = self._compute_within_group_kl(p, edits)
        held_out_columns, is_in_range = self._compute_held_out_columns(p, edits, log_z)
        stacked = Effects(
            kl=kl,
            off_target_kl=kl - within_kl,
            flip_rate=self._detect_flips(p, edits).double(),
            variance=(self._variance[edits.vector_index] * edits.scale.square()).expand_as(kl),
            **held_out_columns,
        ).stack()
        is_valid = is_accurate(kl, within_kl, magnitude + within_magnitude) & is_in_range
        for contexts, k in batch_indices(~is_valid):
            change = self._scale_changes(edits[k])
            stable = compute_stable_effects(change, p, contexts, self._concept, edits.test[k])
            stacked[contexts, k] = stable.stack()
        return stacked

    def _scale_changes(self, edits: EditBatch) -> Float[Tensor, "k vocab"]:
        return self.changes[edits.vector_index] * edits.scale[:, None]

    def _gather_changes(self, edits: EditBatch, tokens: Tensor) -> Float[Tensor, "... k"]:
        by_vector = rearrange(self.changes[:, tokens], "vector ... -> ... vector")
        return by_vector[..., edits.vector_index] * edits.scale

    def _compute_kl(
        self, p: Distributions, edits: EditBatch, mean_changes: Tensor, x: Float[Tensor, "k vocab"]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """KL = log E[exp(s)] - E[s], the log-partition, and the magnitude of the KL's terms."""
        # Relative to its minimum, s is non-negative, and expm1 keeps small values exact.
        minimum = (self._extremes[:, edits.vector_index] * edits.scale).amin(0)
        torch.index_select(self.changes, 0, edits.vector_index, out=x)
        x.mul_(edits.scale[:, None]).sub_(minimum[:, None]).expm1_()
        s_top, x_top = self._gather_changes(edits, p.top), x[:, p.top].T
        # Both terms are relative to the top token's change.
        log_mean = ((_sum_over_rest(x, p) - p.rest_mass * x_top) / (1 + x_top)).log1p()
        mean = mean_changes[:, edits.vector_index] * edits.scale - p.rest_mass * s_top
        magnitude = log_mean.abs() + mean.abs() + p.rest_mass * (s_top.abs() + minimum.abs())
        return log_mean - mean, log_mean + s_top, magnitude

    def _compute_within_group_kl(self, p: Distributions, edits: EditBatch) -> tuple[Tensor, Tensor]:
        """The KL inside the linked groups, which merging them removes, and its terms' magnitude."""
        log_mean, mean = p.log_p.new_zeros(2, len(p.top), len(edits))
        for members in self._concept.groups:
            s = self._gather_changes(edits, members)
            s -= reduce(s, "group member k -> group 1 k", "min")
            log_p = rearrange(p.log_p[:, members], "context group member -> group context member")
            log_z = (log_p.softmax(-1) @ s.expm1()).log1p_()
            log_z *= reduce(log_p.exp(), "group context member -> group context 1", "sum")
            log_mean += reduce(log_z, "group context k -> context k", "sum")
            by_token = rearrange(log_p.exp(), "group context member -> context (group member)")
            mean += by_token @ rearrange(s, "group member k -> (group member) k")
        return log_mean - mean, log_mean + mean

    def _compute_held_out_columns(
        self, p: Distributions, edits: EditBatch, log_z: Tensor
    ) -> tuple[dict[str, Tensor], Bool[Tensor, "context k"]]:
        """The columns about the held-out tokens, and a mask of the entries with no underflow."""
        tokens = self._concept.tokens
        log_p, s = p.log_p[:, tokens], self._gather_changes(edits, tokens).T
        max_log_p, max_s = log_p.amax(-1, keepdim=True), s.amax(-1, keepdim=True)
        factors = (s - max_s).exp() * self._concept.compute_side_masks(edits.test)
        lo, hi, either = (log_p - max_log_p).exp() @ factors.mT
        log_scale = max_log_p + max_s.T - log_z
        has_held_out = edits.test.any(-1)
        columns = {
            "target_ratio": hi / (lo + hi),
            "mass": (either.log() + log_scale).exp().where(has_held_out, torch.nan),
            "log_lo_plus_hi": (lo + hi).log() + log_scale,
        }
        return columns, (either > _UNDERFLOW_THRESHOLD) | ~has_held_out

    def _detect_flips(self, p: Distributions, edits: EditBatch) -> Bool[Tensor, "context k"]:
        """Whether the top token changes, by the threshold algorithm for top-k queries.

        The likeliest tokens and the most boosted tokens are tested first. Any other token scores
        at most the next log-probability plus the next boost, which nearly always decides it.
        """
        boosted = self._highest[edits.vector_index]
        if (edits.scale < 0).any():
            boosted = boosted.where(edits.scale[:, None] >= 0, self._lowest[edits.vector_index])
        top_score = p.log_p.gather(-1, p.top[:, None]) + self._gather_changes(edits, p.top)
        is_flipped, is_decided = top_score.new_zeros(2, *top_score.shape, dtype=torch.bool)
        for count in _FLIP_CANDIDATE_COUNTS:
            count = min(count, boosted.shape[-1] - 1)
            context, k = (~is_decided).nonzero().T
            tokens = torch.cat([p.ranked[context, : count + 1], boosted[k, : count + 1]], -1)
            log_p = _take_entries(p.log_p, context, tokens)
            s = _take_entries(self.changes, edits.vector_index[k], tokens)
            s.mul_(edits.scale[k, None])
            flips = (log_p + s).amax(-1) > top_score[context, k]
            upper_bound = log_p[:, count] + s[:, -1]
            is_flipped[context, k] = flips
            is_decided[context, k] = flips | (upper_bound <= top_score[context, k])
        for context, k in batch_indices(~is_decided):
            edited = p.log_p[context] + self._scale_changes(edits[k])
            is_flipped[context, k] = edited.amax(-1) > top_score[context, k]
        return is_flipped


def _sum_over_rest(x: Float[Tensor, "k vocab"], p: Distributions) -> Float[Tensor, "context k"]:
    """Each row's probability-weighted sum in each context, excluding the top token."""
    return (x @ p.rest.T).T  # A sixth faster than `p.rest @ x.T`.


def _take_entries(matrix: Tensor, rows: Int[Tensor, " n"], columns: Int[Tensor, "n m"]) -> Tensor:
    """`matrix[rows[:, None], columns]`, in half the time."""
    return matrix.take(columns + rows[:, None] * matrix.shape[1])


class ConstantEvaluator(Evaluator):
    def __init__(self, eval_context: EvaluationContext, conditions: Sequence[Condition]) -> None:
        super().__init__(eval_context, conditions)
        # Each concept's distinct vectors. A method's shifts share one, as do the baselines.
        self._vectors: dict[Split, list[Tensor]] = {}
        # Each condition's vector index, scale and fold.
        self._keys: dict[Condition, tuple[int, float, int]] = {}
        indices: dict[tuple[Split, int], int] = {}
        for condition in conditions:
            edit: Any = condition.edit
            vectors, vector = self._vectors.setdefault(condition.split, []), edit.vector.cpu()
            digest = xxhash.xxh3_128_intdigest(vector.numpy().tobytes())
            index = indices.setdefault((condition.split, digest), len(vectors))
            if index == len(vectors):
                vectors.append(vector)
            self._keys[condition] = (index, edit.scale, condition.fold)
        self.distinct_count = len({(condition.split, key) for condition, key in self._keys.items()})

    @cached_property
    def _sweeps(self) -> dict[Split, Sweep]:
        stacked = {split: torch.stack(vectors) for split, vectors in self._vectors.items()}
        changes = self.eval_context.project_vectors(stacked)
        return {split: Sweep(changes[split], self._concept_tokens[split]) for split in stacked}

    def compute_changes(
        self, chunk: ContextChunk, conditions: Sequence[Condition]
    ) -> Iterator[LogitChange]:
        for condition in conditions:
            index, scale, _ = self._keys[condition]
            norm = self._vectors[condition.split][index].norm().item() or 1.0
            change = self._sweeps[condition.split].changes[index, None] / norm
            yield LowRankChange(change.new_full((len(chunk.rows), 1), scale * norm), change)

    def measure(
        self, chunk: ContextChunk, conditions: Sequence[Condition], pairs: Int[Tensor, "pair 2"]
    ) -> Iterator[ConditionEffects]:
        split, device = conditions[0].split, self.eval_context.device
        keys = dict.fromkeys(self._keys[condition] for condition in conditions)
        indices, scales, folds = zip(*keys, strict=True)
        edits = EditBatch(
            torch.tensor(indices, device=device),
            torch.tensor(scales, dtype=torch.float64, device=device),
            split.test[list(folds)].to(device),
        )
        effects = self._sweeps[split].compute_effects(chunk.unedited, edits)
        by_edit = map(Effects, *(field.unbind(1) for field in effects))
        by_key = dict(zip(keys, by_edit, strict=True))
        for condition in conditions:
            yield ConditionEffects(condition, by_key[self._keys[condition]], None)

    def compute_signatures(self) -> Float[Tensor, "condition feature"]:
        edits: list[Any] = [condition.edit for condition in self.conditions]
        return torch.stack([edit.scale * edit.vector[:_SIGNATURE_SIZE].cpu() for edit in edits])
