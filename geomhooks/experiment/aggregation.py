"""Passes over the contexts: evaluates condition groups on each chunk, and accumulates the sums."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import groupby

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from geomhooks.core.serialization import hash_tensors
from geomhooks.data.digests import hash_row
from geomhooks.data.tokenization import TokenRows
from geomhooks.experiment import distributed
from geomhooks.experiment.checkpointing import Checkpoint, CheckpointStore
from geomhooks.experiment.conditions import Condition, ConditionGroup, FittedMethod
from geomhooks.experiment.context_effects import ContextTotals, GroupEffects, pool_conditions
from geomhooks.experiment.contexts import ContextStream, create_partly_read_error
from geomhooks.experiment.distributed import all_reduce_sum, get_process_count, get_rank
from geomhooks.experiment.evaluators.base import ConditionEffects, EvaluatorKind
from geomhooks.experiment.evaluators.context import ContextChunk, EvaluationContext
from geomhooks.experiment.evaluators.routing import Evaluators, create_evaluators
from geomhooks.experiment.examples import ExampleSelector
from geomhooks.experiment.pair_effects import GapSums, PairEffects, PairEstimator, PairIndex
from geomhooks.experiment.verification import LiveCheck
from geomhooks.stats.bootstrap import RESAMPLE_COUNT, draw_weights

# Context-dependent edits keep resampled gap sums for every concept. Groups beyond this size are
# deferred to another pass.
_MAX_GAP_SUM_BYTES = 200e6

# Runs the model on a chunk at the first call. A fully checkpointed chunk needs no call.
type ChunkLoader = Callable[[], ContextChunk]


class Aggregator:
    """Measures condition groups on all contexts. The first pass also selects the examples.

    Attributes:
        linear_effects: The effects on pairs of each linear method, at a shift of 1.
        condition_count: The number of distinct conditions evaluated so far.
        resumed_count: The number of this process's contexts that the first pass loaded.
    """

    def __init__(
        self,
        eval_context: EvaluationContext,
        stream: ContextStream,
        pair_index: PairIndex,
        fitted_methods: Sequence[FittedMethod],
        live_check: LiveCheck,
        store: CheckpointStore,
    ) -> None:
        self._eval_context, self._stream, self._pair_index = eval_context, stream, pair_index
        self._live_check, self._store = live_check, store
        self._is_first_pass = True
        self.examples = ExampleSelector(pair_index.splits)
        self.condition_count = self.resumed_count = 0
        self.linear_effects: dict[FittedMethod, PairEffects] = {}
        linear_methods = (fitted for fitted in fitted_methods if fitted.is_linear)
        for split, members in groupby(linear_methods, key=lambda fitted: fitted.split):
            estimator = PairEstimator(pair_index, split)
            self.linear_effects |= {
                f: estimator.estimate_constant(f.create_group(1.0)) for f in members
            }

    def measure(self, groups: Sequence[ConditionGroup]) -> list[GroupEffects]:
        """The effects of `groups`, in any order. Groups of one concept must be adjacent."""
        bytes_per_condition = 8 * (1 + RESAMPLE_COUNT) * len(self._pair_index.splits)
        by_pass: dict[int, list[ConditionGroup]] = {0: []}
        total_bytes = 0
        for group in groups:
            if group.is_constant:
                by_pass[0].append(group)
            else:
                by_pass.setdefault(int(total_bytes // _MAX_GAP_SUM_BYTES), []).append(group)
                total_bytes += bytes_per_condition * len(group.conditions)
        return [effects for batch in by_pass.values() for effects in self._run_pass(batch)]

    def measure_off_target_kls(self, conditions: list[Condition]) -> dict[Condition, float]:
        """Each condition's mean `off_target_kl`. Conditions of one split must be adjacent."""
        evaluators = create_evaluators(self._eval_context, conditions)
        sums, context_count = dict.fromkeys(conditions, 0.0), 0
        for index, rows in enumerate(self._stream):
            context_count += len(rows)
            if not (shard := _select_shard(rows)):
                continue
            chunk = self._run_chunk(index, shard, evaluators)
            for evaluator in evaluators.values():
                for split, members in groupby(evaluator.conditions, key=lambda c: c.split):
                    for result in evaluator.measure(chunk, list(members), split.pairs[:1]):
                        sums[result.condition] += result.effects.off_target_kl.sum().item()
        totals = all_reduce_sum(torch.tensor(list(sums.values()), dtype=torch.float64))
        return dict(zip(conditions, (totals / context_count).tolist(), strict=True))

    def _run_pass(self, groups: list[ConditionGroup]) -> Iterator[GroupEffects]:
        conditions = (condition for group in groups for condition in group.conditions)
        evaluators = create_evaluators(self._eval_context, conditions)
        self.condition_count += sum(evaluator.distinct_count for evaluator in evaluators.values())
        _require_same_edits(len(groups), evaluators)
        accumulators = [
            _ConceptAccumulator(list(members), evaluators, self._pair_index, self._store)
            for _, members in groupby(groups, key=lambda group: group.split)
        ]

        total_weights = torch.zeros(1 + RESAMPLE_COUNT, dtype=torch.float64)
        for index, rows in enumerate(self._stream):
            if index == 0:
                self._check_first_context(rows[0])
                self._live_check.run(evaluators, rows)
            if shard := _select_shard(rows):
                weights = draw_weights(self._pair_index.seed, [hash_row(row) for row in shard])
                load_chunk = cache(partial(self._run_chunk, index, shard, evaluators))
                self._add_chunk(shard, load_chunk, weights, accumulators)
                total_weights += weights.sum(-1)
        self._is_first_pass = False

        total_weights = all_reduce_sum(total_weights)
        context_count = self._stream.encoder.distinct_count
        while accumulators:  # Each one's memory is released before the next one's results exist.
            yield from accumulators.pop(0).finish(total_weights, context_count, self.linear_effects)

    def _check_first_context(self, row: list[int]) -> None:
        if self._stream.is_single_use and self._store.has_other_first_context(row):
            raise create_partly_read_error(
                "its first context differs from that of the interrupted run in out="
            )
        self._store.mark_first_context(row)

    def _run_chunk(self, index: int, rows: TokenRows, evaluators: Evaluators) -> ContextChunk:
        return self._eval_context.run_chunk(
            rows,
            with_sequences=any(evaluator.needs_sequences for evaluator in evaluators.values()),
            with_baseline=EvaluatorKind.FORWARD in evaluators,
            cache_path=self._stream.get_cache_path(f"{index}.safetensors"),
            on_context=self._stream.advance_progress,
        )

    def _add_chunk(
        self,
        rows: TokenRows,
        load_chunk: ChunkLoader,
        weights: Float[Tensor, "resample context"],
        accumulators: list["_ConceptAccumulator"],
    ) -> None:
        store, chunk_key = self._store, hash_tensors({}, repr(rows))
        computed_before = store.computed_count
        store.mark_chunk_started(chunk_key)
        for accumulator in accumulators:
            key = accumulator.key and (chunk_key, accumulator.key)
            checkpoint = store.load_or_compute(
                key, partial(accumulator.evaluate, load_chunk, weights)
            )
            accumulator.add(checkpoint, weights)
        if self._is_first_pass:
            selection = store.load_or_compute(chunk_key, lambda: self.examples.select(load_chunk()))
            self.examples.add(rows, selection)
            if store.computed_count == computed_before:
                self.resumed_count += len(rows)


class _ConceptAccumulator:
    """The running sums of one concept's condition groups, during one pass."""

    def __init__(
        self,
        groups: list[ConditionGroup],
        evaluators: Evaluators,
        pair_index: PairIndex,
        store: CheckpointStore,
    ) -> None:
        self._groups, self._split, self._pair_index = groups, groups[0].split, pair_index
        self._group_indices = {c: i for i, group in enumerate(groups) for c in group.conditions}
        self._conditions = {
            evaluator: members
            for evaluator in evaluators.values()
            if (members := [c for c in evaluator.conditions if c.split is self._split])
        }
        self._totals = ContextTotals([group.is_constant for group in groups])
        self._gap_sums: Checkpoint = {}
        key = store.compute_key(self._group_indices)
        # The checkpoint key, or None if the sums can't be resumed.
        self.key = key and (key, [len(group.conditions) for group in groups])

    def evaluate(
        self, load_chunk: ChunkLoader, weights: Float[Tensor, "resample context"]
    ) -> Checkpoint:
        """One chunk's values by context and group, and the gap sums of non-constant groups."""
        pending: dict[Condition, ConditionEffects] = {}
        values, checkpoint = {}, {}
        for evaluator, conditions in self._conditions.items():
            for result in evaluator.measure(load_chunk(), conditions, self._pair_index.pairs):
                pending[result.condition] = result
                index = self._group_indices[result.condition]
                group = self._groups[index]
                # Gap changes are large, so a group is reduced as soon as it is complete.
                if not all(condition in pending for condition in group.conditions):
                    continue
                results = [pending.pop(condition) for condition in group.conditions]
                values[index] = pool_conditions([r.effects for r in results], len(self._split.test))
                if not group.is_constant:
                    sums = self._sum_gap_changes(group, results, weights)
                    checkpoint[f"resampled {index}"] = torch.from_numpy(sums.resampled)
                    checkpoint[f"by pair {index}"] = sums.by_pair
        return checkpoint | {"values": torch.stack([values[i].cpu() for i in sorted(values)], 1)}

    def _sum_gap_changes(
        self, group: ConditionGroup, results: list[ConditionEffects], weights: Tensor
    ) -> GapSums:
        changes = [
            self._pair_index.compute_constant_changes([result.condition]).expand(
                weights.shape[-1], -1
            )
            if result.gap_changes is None
            else result.gap_changes
            for result in results
        ]
        return PairEstimator(self._pair_index, self._split).sum_over_contexts(
            group, changes, weights
        )

    def add(self, checkpoint: Checkpoint, weights: Float[Tensor, "resample context"]) -> None:
        self._totals.add(checkpoint.pop("values"), weights)
        for name, sums in checkpoint.items():
            self._gap_sums[name] = (
                self._gap_sums[name].add_(sums) if name in self._gap_sums else sums
            )

    def finish(
        self,
        total_weights: Float[Tensor, " resample"],
        context_count: int,
        linear_effects: dict[FittedMethod, PairEffects],
    ) -> Iterator[GroupEffects]:
        """Combines the sums of all processes into each group's effects."""
        estimator = PairEstimator(self._pair_index, self._split)
        on_contexts = self._totals.compute_effects(total_weights, context_count)
        for index, group in enumerate(self._groups):
            if group.fitted.is_linear:
                on_pairs = linear_effects[group.fitted].scale(group.shift)
            elif group.is_constant:
                on_pairs = estimator.estimate_constant(group)
            else:
                means = self._pop_gap_means(index, total_weights)
                on_pairs = estimator.estimate_contextual(group, means, context_count)
            yield GroupEffects(group, on_pairs, on_contexts[index])

    def _pop_gap_means(self, index: int, total_weights: Float[Tensor, " resample"]) -> GapSums:
        # A process that had no contexts contributes zeros.
        pair_index, condition_count = self._pair_index, len(self._groups[index].conditions)
        zeros = np.zeros((condition_count, len(total_weights), len(pair_index.splits)))
        resampled = self._gap_sums.pop(f"resampled {index}", torch.from_numpy(zeros))
        zeros = np.zeros((condition_count, len(pair_index.pairs)))
        by_pair = self._gap_sums.pop(f"by pair {index}", torch.from_numpy(zeros))
        return GapSums(
            resampled=all_reduce_sum(resampled).numpy() / total_weights[:, None].numpy(),
            by_pair=all_reduce_sum(by_pair) / total_weights[0],
        )


def _select_shard(rows: TokenRows) -> TokenRows:
    return rows[get_rank() :: get_process_count()]


def _require_same_edits(group_count: int, evaluators: Evaluators) -> None:
    if get_process_count() > 1:
        counts = {str(kind): len(evaluator.conditions) for kind, evaluator in evaluators.items()}
        distributed.require_same("edits", (group_count, counts))
        for evaluator in evaluators.values():
            distributed.require_close("edits", evaluator.compute_signatures())
