"""Measures layer methods at one layer at a time, on the next token."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from geomhooks.core.errors import GeometryError
from geomhooks.data.digests import hash_row
from geomhooks.experiment.conditions import Condition, FittedMethod, LayerEdit
from geomhooks.experiment.evaluators.base import EvaluatorKind
from geomhooks.experiment.evaluators.context import ContextChunk
from geomhooks.experiment.evaluators.layers import LayerEvaluator, get_steer
from geomhooks.experiment.methods import REGISTRY, Method
from geomhooks.experiment.runner import Runner
from geomhooks.experiment.splits import Split
from geomhooks.experiment.verification import LiveCheck
from geomhooks.geometry import RepresentationGeometry
from geomhooks.hooks.steer import Steer
from geomhooks.stats.bootstrap import (
    RESAMPLE_COUNT,
    compute_interval,
    draw_weights,
    to_interval_columns,
)

DEFAULT_SWEEP_METHODS = tuple(
    name for name, method in REGISTRY.items() if method.edits_layers and not method.is_text_only
)


def sweep_layers(
    runner: Runner, geometry: RepresentationGeometry, methods: Sequence[Method], shift: float
) -> pd.DataFrame:
    """The table of `Experiment.sweep_layers`."""
    if runner.eval_context.adapter.has_virtual_tokens:
        raise GeometryError("Experiment.sweep_layers does not support prompt-learning adapters.")
    config = runner.config
    fitter = runner.create_fitter(geometry, methods)
    fitter = replace(fitter, layers="all" if config.layers is None else config.layers)
    splits = map(_keep_first_fold, config.create_splits(geometry, folds=2)[0])
    fitted_methods = fitter.fit_all(splits)
    groups = {
        (fitted, layer): conditions
        for fitted in fitted_methods
        for layer, conditions in _split_by_layer(fitted, shift).items()
    }
    runner.stream.exclude_source_contexts(fitted_methods)
    evaluator = LayerEvaluator(runner.eval_context, [c for cs in groups.values() for c in cs])
    live_check = LiveCheck(runner.eval_context, geometry, config.seed)

    sums = torch.zeros(1 + RESAMPLE_COUNT, len(groups), 2, dtype=torch.float64)
    total_weights = torch.zeros(1 + RESAMPLE_COUNT, 1, 1, dtype=torch.float64)
    for rows in runner.stream:
        live_check.run({EvaluatorKind.LAYERS: evaluator}, rows)
        effects = torch.stack(list(_measure(evaluator, runner.eval_context.run_chunk(rows))))
        means = [draws.mean(0) for draws in effects.cpu().split(list(map(len, groups.values())))]
        weights = draw_weights(config.seed, [hash_row(row) for row in rows])
        sums += torch.tensordot(weights, torch.stack(means, 1), dims=1)
        total_weights += weights.sum(-1)[:, None, None]

    intervals = compute_interval(sums / total_weights, runner.stream.encoder.distinct_count)
    return pd.DataFrame(
        {"concept": fitted.split.name, "method": fitted.method.name}
        | {"role": str(fitted.method.role), "layer": layer, "shift": shift}
        | to_interval_columns("target", intervals[:, index, 0])
        | to_interval_columns("kl", intervals[:, index, 1].clamp(min=0))
        for index, (fitted, layer) in enumerate(groups)
    )


def _keep_first_fold(split: Split) -> Split:
    """Each fold would cost as much again, so a sweep has one training set and one test set."""
    if not split.held_out_count:
        raise GeometryError(
            f"Experiment.sweep_layers measures held-out pairs or words, and {split.name!r} has "
            "none. Leave out contrasts, and give other concepts two pairs or single-token words."
        )
    fields = ("train", "test", "concepts", "test_words")
    return replace(split, **{name: getattr(split, name)[:1] for name in fields})


def _split_by_layer(fitted: FittedMethod, shift: float) -> dict[int, list[Condition]]:
    """For each of the method's layers, a condition for each draw that edits only that layer."""
    by_layer: dict[int, list[Condition]] = {}
    for condition in fitted.create_group(shift).conditions:
        if not isinstance(condition.edit, LayerEdit):
            raise GeometryError(
                f"Experiment.sweep_layers needs methods that are one Steer of LayerVectors, and "
                f"{fitted.method.name!r} is not. Choose from {DEFAULT_SWEEP_METHODS}, or your own."
            )
        steer = get_steer(condition)
        for layer in steer.layers:
            single = Steer(steer.layer_vectors[0].select(layer), steer.strength, where=steer.where)
            by_layer.setdefault(layer, []).append(replace(condition, edit=LayerEdit((single,))))
    return by_layer


def _measure(
    evaluator: LayerEvaluator, chunk: ContextChunk
) -> Iterator[Float[Tensor, "context 2"]]:
    """Each condition's change of held-out pairs or words, and its KL, in each context."""
    log_p, conditions = chunk.unedited.log_p, evaluator.conditions
    p = log_p.exp()
    for condition, change in zip(
        conditions, evaluator.compute_changes(chunk, conditions), strict=True
    ):
        change = change[:, :]
        log_z = (log_p + change).logsumexp(-1)
        if len(pairs := condition.split.pairs[condition.test]):
            target = (change[:, pairs[:, 1]] - change[:, pairs[:, 0]]).mean(-1)
        else:
            target = change[:, condition.held_out_tokens[1]].mean(-1) - log_z
        yield torch.stack([target, log_z - torch.linalg.vecdot(p, change)], -1)
