"""Builds the rows of the next-token tables. docs/statistics.md defines their columns."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import product
from statistics import median_low
from typing import Any

import torch

from geomhooks.experiment.conditions import ConditionGroup, FittedMethod
from geomhooks.experiment.context_effects import KL_COLUMNS, GroupEffects, compute_kl_ratio
from geomhooks.experiment.evaluators.routing import classify_edit
from geomhooks.experiment.fold import ConceptKind
from geomhooks.experiment.matching import MethodResult
from geomhooks.experiment.pair_effects import PairEffects
from geomhooks.experiment.splits import DroppedPairs, Split
from geomhooks.geometry import RepresentationGeometry
from geomhooks.results.schema import (
    FOUND_SHARE,
    UNMATCHED_DEFAULTS,
    MethodNote,
    Role,
    UnmatchedReason,
)
from geomhooks.stats import null_distributions
from geomhooks.stats.bootstrap import create_rng, to_interval_columns
from geomhooks.stats.null_distributions import compute_differences

type Row = dict[str, Any]

_UNMEASURED_REASONS = {
    ConceptKind.PAIRS: UnmatchedReason.NO_VECTOR,
    ConceptKind.WORDS: UnmatchedReason.WORD_LIST,
    ConceptKind.CONTRAST: UnmatchedReason.NO_PAIRS,
}


def build_dropped_rows(dropped: DroppedPairs) -> list[Row]:
    return [
        {"concept": name, "pair": repr(entry.pair), "origin": entry.origin, "reason": entry.reason}
        for name, entry in dropped
    ]


def build_concept_rows(
    geometry: RepresentationGeometry, splits: Sequence[Split], dropped: DroppedPairs, seed: int
) -> Iterator[Row]:
    dropped_counts = Counter(name for name, _ in dropped)
    for split in splits:
        p_value = math.nan
        if split.test.any():
            whitened = geometry.whiten(compute_differences(geometry, split.pairs)).cpu()
            rng = create_rng(seed, "orientations", split.name)
            p_value = null_distributions.compute_sign_flip_p_value(
                whitened, split.train, split.test, split.group_indices, rng
            )
        yield {
            "concept": split.name,
            "pairs": len(split.pairs),
            "dropped": dropped_counts[split.name],
            "split": str(split.scheme),
            "held_out": split.held_out_count,
            "independent": len(split.group_indices[split.test.any(0)].unique()),
            "groups": len(split.group_indices.unique()),
            "p_value": p_value,
        }


def build_cosine_rows(
    geometry: RepresentationGeometry, splits: Sequence[Split], seed: int
) -> Iterator[Row]:
    directions = [compute_differences(geometry, split.pairs).raw.mean(0) for split in splits]
    means = geometry.measurement(torch.stack(directions))
    metric = geometry.cosine(means[:, None], means).tolist()
    raw = geometry.raw_cosine(means[:, None], means).tolist()
    pair_count = median_low(len(split.pairs) for split in splits)
    metric_null, raw_null = null_distributions.compute_null_cosines(geometry, pair_count, seed)
    for (i, split), (j, other) in product(enumerate(splits), repeat=2):
        yield {
            "concept": split.name,
            "other": other.name,
            "metric": metric[i][j],
            "raw": raw[i][j],
            "metric_null": metric_null,
            "raw_null": raw_null,
        }


def build_summary_rows(results: Sequence[MethodResult]) -> Iterator[Row]:
    for result in results:
        for shift in result.shifts:
            yield _get_key_columns(result) | _get_effect_columns(result.by_shift[shift])


def build_matched_rows(
    results: Sequence[MethodResult],
    context_count: int,
    found_shares: Mapping[ConditionGroup, float],
) -> Iterator[Row]:
    references = {
        r.fitted.split: r.matched for r in results if r.fitted.method.role is Role.REFERENCE
    }
    for result in results:
        if (effects := result.matched) is None:
            continue
        row = _get_key_columns(result) | _get_effect_columns(effects)
        reference = references.get(result.fitted.split)
        for column in KL_COLUMNS:
            ratio = torch.full((3,), torch.nan)
            if reference is not None:
                ratio = compute_kl_ratio(column, effects, reference, context_count)
            row |= to_interval_columns(f"{column}_vs_raw", ratio)
        if found_shares:
            row[FOUND_SHARE] = found_shares[effects.group]
        yield row


def build_unmatched_rows(
    results: Sequence[MethodResult], splits: Sequence[Split], methods: Sequence[str]
) -> Iterator[Row]:
    """A row for each concept and method with no matched shift, including those never measured."""
    by_key = {(r.fitted.split, r.fitted.method.name): r.unmatched_columns for r in results}
    for split, method in product(splits, methods):
        if (columns := by_key.get((split, method), {})) is not None:
            reason = _UNMEASURED_REASONS[split.concept_kind]
            row = {"concept": split.name, "method": method, "reason": str(reason)}
            yield row | UNMATCHED_DEFAULTS | columns


def build_method_rows(
    results: Sequence[MethodResult], geometry: RepresentationGeometry, quadruples: Collection[str]
) -> Iterator[Row]:
    """The evidence for each verdict. Chance and the controls are scaled to the method's size."""
    splits = list(dict.fromkeys(result.fitted.split for result in results))
    chance_effects = null_distributions.compute_chance_effects(
        geometry, [split.pairs for split in splits], [split.test.any(0) for split in splits]
    )
    chance = dict(zip(splits, chance_effects, strict=True))
    controls = _compute_control_effects(results)
    for result in _exclude_baselines(results):
        split, (shift, on_pairs, size) = result.fitted.split, _select_verdict_effects(result)
        control, control_effect = max(
            controls.get(split, {}).items(), key=lambda item: item[1], default=("", math.nan)
        )
        groups = [effects.group for effects in result.by_shift.values()]
        kinds = dict.fromkeys(classify_edit(c.edit) for group in groups for c in group.conditions)
        non_finite = [
            s for s in result.shifts if not math.isfinite(result.by_shift[s].on_contexts.size)
        ]
        note = MethodNote.NOT_FINITE if non_finite else ""
        if result.changes_nothing and any(group.shift for group in groups):
            note = MethodNote.CHANGES_NOTHING
        yield _get_key_columns(result) | {
            "role": str(result.fitted.method.role),
            "evaluator": ", ".join(kinds),
            "shift": shift,
            **to_interval_columns("target", on_pairs.target),
            "size": size,
            "chance": size * chance[split],
            "control": control,
            "control_target": size * control_effect,
            "note": str(note),
            "non_finite_shifts": ", ".join(map(str, non_finite)),
            "source_context_count": len(result.fitted.source_contexts),
            "lacks_quadruples": split.name in quadruples and not all(g.is_constant for g in groups),
            "detail": "",
        }


def build_matrix_rows(results: Sequence[MethodResult], splits: Sequence[Split]) -> Iterator[Row]:
    for result in _exclude_baselines(results):
        for split, interval in zip(splits, result.unit_effects.matrix.T.tolist(), strict=True):
            change = to_interval_columns("change", interval)
            yield _get_key_columns(result) | {"measured": split.name} | change


def build_pair_rows(
    results: Sequence[MethodResult], geometry: RepresentationGeometry
) -> Iterator[Row]:
    spell = cache(geometry.spell)
    for result in _exclude_baselines(results):
        split, key_columns = result.fitted.split, _get_key_columns(result)
        indices = split.is_measured.nonzero()[:, 0].tolist()
        changes = dict(zip(indices, result.unit_effects.by_pair.tolist(), strict=True))
        for fold, index in split.test.nonzero().tolist():
            lo, hi = map(spell, split.pairs[index].tolist())
            yield key_columns | {"lo": lo, "hi": hi, "fold": fold, "change": changes[index]}


def list_unchecked_splits(
    fitted_methods: Iterable[FittedMethod], user_methods: Collection[str]
) -> list[Row]:
    """The user-defined methods whose provenance does not rule out a concept's held-out tokens."""
    return [
        {"concept": fitted.split.name, "method": fitted.method.name}
        for fitted in fitted_methods
        if fitted.method.name in user_methods
        and any(fold.held_out and not fold.is_split_checked for fold in fitted.folds)
    ]


def list_sites(groups: Iterable[ConditionGroup]) -> list[Row]:
    """Where each method edited each concept."""
    by_key = {(group.split.name, group.fitted.method.name): group.sites for group in groups}
    return [{"concept": c, "method": m, "sites": sites} for (c, m), sites in by_key.items()]


def _exclude_baselines(results: Sequence[MethodResult]) -> list[MethodResult]:
    return [result for result in results if result.fitted.method.role is not Role.BASELINE]


def _get_key_columns(result: MethodResult) -> Row:
    return {"concept": result.fitted.split.name, "method": result.fitted.method.name}


def _get_effect_columns(effects: GroupEffects) -> Row:
    intervals = {"target": effects.on_pairs.target, "off_target": effects.on_pairs.off_target}
    row = {"shift": effects.group.shift}
    for name, interval in (intervals | effects.on_contexts.intervals).items():
        row |= to_interval_columns(name, interval)
    return row


def _select_verdict_effects(result: MethodResult) -> tuple[float, PairEffects, float]:
    """The shift that a method's verdict is based on, with its effects and its size at that shift.

    For a linear method it is 1, since every shift gives the same verdict. Otherwise it is the
    matched shift if that has a positive effect, or else the largest requested shift.
    """
    if result.fitted.is_linear:
        shift = max(result.by_shift, key=abs)
        size = result.by_shift[shift].on_contexts.size / abs(shift) if shift else math.nan
        return 1.0, result.unit_effects, size
    effects = result.matched
    if effects is None or not effects.on_pairs.target[0] > 0:
        effects = result.by_shift[max(*result.shifts, 1.0)]
    return effects.group.shift, effects.on_pairs, effects.on_contexts.size


def _compute_control_effects(results: Sequence[MethodResult]) -> dict[Split, dict[str, float]]:
    """The held-out effect per unit of size of each unaimed control, by concept and method name."""
    controls: dict[Split, dict[str, float]] = {}
    for result in results:
        method, split = result.fitted.method, result.fitted.split
        if method.role is Role.CONTROL and not method.aimed and split.test.any():
            _, effects, size = _select_verdict_effects(result)
            if size > 0:
                controls.setdefault(split, {})[method.name] = effects.target[0].item() / size
    return controls
