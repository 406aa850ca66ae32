"""The `found_share` column: how much of a side effect lies within pairs that `expand` found."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import torch
from torch.nn.functional import pad

from geomhooks.experiment.aggregation import Aggregator
from geomhooks.experiment.conditions import ConditionGroup
from geomhooks.experiment.matching import MethodResult
from geomhooks.experiment.splits import Split


def measure_found_shares(
    results: Sequence[MethodResult], aggregator: Aggregator
) -> dict[ConditionGroup, float]:
    """Each matched group's `found_share`, or an empty dict if no method called `expand`.

    `off_target_kl` includes intended changes to words outside the user's pairs. `found_share` is
    the fraction of it that disappears when the pairs that `expand` found are merged too.
    """
    if not (expanded_splits := _add_found_pairs(results)):
        return {}
    matched = [result.matched for result in results if result.matched is not None]
    expanded = {
        condition: replace(condition, split=expanded_splits[condition.split, condition.fold])
        for effects in matched
        for condition in effects.group.conditions
    }
    by_split = sorted(expanded.values(), key=lambda c: (c.split.name, c.fold))
    remaining_kls = aggregator.measure_off_target_kls(by_split)
    shares = {}
    for effects in matched:
        total = effects.on_contexts.intervals["off_target_kl"][0].item()
        remaining = fmean(remaining_kls[expanded[c]] for c in effects.group.conditions)
        shares[effects.group] = 1 - remaining / total if total > 0 else math.nan
    return shares


def _add_found_pairs(results: Sequence[MethodResult]) -> dict[tuple[Split, int], Split]:
    """For each expanded fold, its split plus the found pairs, which neither train nor test."""
    found_pairs: dict[tuple[Split, int], set[tuple[int, int]]] = {}
    for result in results:
        for index, fold in enumerate(result.fitted.folds):
            for expansion in fold.expansions:
                found_pairs.setdefault((result.fitted.split, index), set()).update(expansion)
    return {
        (split, index): replace(
            split,
            pairs=torch.tensor([*split.pairs.tolist(), *sorted(pairs)]),
            train=pad(split.train, (0, len(pairs))),
            test=pad(split.test, (0, len(pairs))),
        )
        for (split, index), pairs in found_pairs.items()
    }
