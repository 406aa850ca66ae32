"""Every table of a study, row by row. A cell is a value, or an object that equals a good one."""

import itertools
from dataclasses import dataclass
from functools import cache
from unittest.mock import ANY

import numpy as np
from pytest import approx
from scipy import stats
from scipy.optimize import brentq
from scipy.special import softmax

from geomhooks.results.schema import UNMATCHED_DEFAULTS, UnmatchedReason
from tests.experiment import oracle
from tests.experiment import oracle_bounds as bounds

ROLES = {"unedited": "baseline", "noop": "baseline", "raw": "reference"}
ROLES |= dict.fromkeys(oracle.CONTROLS, "control")
UNAIMED = ("unedited", "noop", "random", "shuffled")
SEARCHED = ("clamp", "curved")
get_cell = cache(oracle.Cell)


@dataclass(eq=False)
class Containing:
    words: str

    def __eq__(self, text):
        return self.words in text


def role(method):
    return ROLES.get(method, "candidate")


def spelled(*tokens):
    return "".join(f"<id {token}>" for token in tokens)


def fitted(study, edits_only=False):
    for concept, method in itertools.product(study.concepts, study.methods):
        has_vector = method != "mine" or concept == "given"
        if has_vector and not (edits_only and role(method) == "baseline"):
            yield concept, method


def interval(name, estimate, limits):
    low, high = (bounds.Bound(estimate, limit) for limit in limits)
    return {name: estimate, f"{name}_low": low, f"{name}_high": high}


def effects(cell):
    row = {"concept": cell.concept, "method": cell.method, "shift": cell.shift}
    row |= interval("target", cell.target, bounds.compute_pair_bounds(cell, cell.concept))
    row |= interval("off_target", cell.off_target, bounds.off_target(cell))
    for name, values in cell.by_context.items():
        row |= interval(name, values.mean(), bounds.compute_context_bounds(cell, name))
    return row


def summary(study):
    for concept, method in fitted(study):
        for shift in [0.0] if role(method) == "baseline" else study.shifts:
            yield effects(get_cell(study, concept, method, shift))


@cache
def match(study, concept, method):
    """The cell at equal held-out effect, or else the reason why there is none."""
    if (concept, method) not in fitted(study):
        return UnmatchedReason.NO_VECTOR
    if method in UNAIMED:
        return UnmatchedReason.NOT_AIMED
    at_1 = get_cell(study, concept, method, 1.0)
    if np.isnan(at_1.target):
        return UnmatchedReason.NO_HELD_OUT_PAIRS
    shift = study.goal / at_1.target
    if method in SEARCHED:

        def miss(shift):
            return oracle.Cell(study, concept, method, shift).target - study.goal

        if miss(2.0) < miss(1.0):
            return UnmatchedReason.GOAL_NOT_REACHED
        # A search stops within a thousandth of the goal, so the run's own shift is used.
        table = study.results.matched
        found = table["shift"][(table.concept == concept) & (table.method == method)].tolist()
        shift = found[0] if found else brentq(miss, -1e4, 1e4)
        assert abs(miss(shift)) <= 1e-3 * study.goal
    cell = get_cell(study, concept, method, shift)
    low, high = bounds.compute_pair_bounds(cell, concept)
    if low <= 0 <= high:
        return UnmatchedReason.INTERVAL_INCLUDES_ZERO
    return cell if method in SEARCHED or shift > 0 else UnmatchedReason.WRONG_SIGN


def matched(study):
    for concept, method in fitted(study):
        cell, reference = match(study, concept, method), match(study, concept, "raw")
        if isinstance(cell, str):
            continue
        row = effects(cell)
        for name in ("kl", "off_target_kl"):
            ratio, limits = np.nan, [np.nan] * 2
            if not isinstance(reference, str):
                ratio = cell.by_context[name].mean() / reference.by_context[name].mean()
                limits = bounds.ratio(cell, reference, name)
            row |= interval(f"{name}_vs_raw", ratio, limits)
        yield row


def unmatched(study):
    for concept, method in itertools.product(study.concepts, study.methods):
        if isinstance(reason := match(study, concept, method), str):
            row = {"concept": concept, "method": method, "reason": reason} | UNMATCHED_DEFAULTS
            if reason is UnmatchedReason.GOAL_NOT_REACHED:
                # The search chooses the shifts. test_matching.py checks them against its trials.
                for point in ("closest", "lower", "upper"):
                    row |= {f"{point}_shift": ANY, f"{point}_effect": ANY}
                row |= {"goal": study.goal, "trial_count": ANY}
            yield row


def compute_chance_per_size(study, concept):
    """The 97.5th percentile of the held-out effect of a normal vector with covariance `M^-1`."""
    held_out = [pair for _, test in study.folds[concept] for pair in test]
    if not held_out:
        return np.nan
    g, inverse = study.differences(held_out).mean(0), np.linalg.inv(study.metric)
    centred = study.weight - study.weight.mean(0)
    mean_square_size = (centred @ inverse * centred).sum(1).mean()
    return stats.norm.ppf(0.975, scale=np.sqrt(g @ inverse @ g / mean_square_size))


def methods(study):
    for concept, method in fitted(study, edits_only=True):
        cell = get_cell(study, concept, method, 1.0)
        if method in SEARCHED:
            cell = match(study, concept, method)
            if isinstance(cell, str):
                cell = get_cell(study, concept, method, max(*study.shifts, 1.0))
        controls = {
            name: (control := get_cell(study, concept, name, 1.0)).target / control.size
            for name in study.methods
            if name in ("random", "shuffled")
        }
        strongest = max(controls, key=controls.get, default="")
        not_in_quadruples = method == "clamp" and concept in study.quadruples
        yield {
            "concept": concept,
            "method": method,
            "role": role(method),
            "evaluator": "activations" if method == "clamp" else "constant",
            "shift": cell.shift,
            **interval("target", cell.target, bounds.compute_pair_bounds(cell, concept)),
            "size": cell.size,
            "chance": cell.size * compute_chance_per_size(study, concept),
            "control": strongest,
            "control_target": cell.size * controls.get(strongest, np.nan),
            "note": "",
            "non_finite_shifts": "",
            "source_context_count": 0,
            "lacks_quadruples": not_in_quadruples,
            "detail": "",
        }


def matrix(study):
    for concept, method in fitted(study, edits_only=True):
        cell = get_cell(study, concept, method, 1.0)
        for other in study.concepts:
            change = interval(
                "change", cell.gaps(other).mean, bounds.compute_pair_bounds(cell, other)
            )
            yield {"concept": concept, "method": method, "measured": other} | change


def pairs(study):
    for concept, method in fitted(study, edits_only=True):
        for fold, conditions in enumerate(get_cell(study, concept, method, 1.0).by_fold):
            for lo, hi in conditions[0].test:
                yield {
                    "concept": concept,
                    "method": method,
                    "lo": spelled(lo),
                    "hi": spelled(hi),
                    "fold": fold,
                    "change": np.mean([c.change[:, hi] - c.change[:, lo] for c in conditions]),
                }


def quadruples(study):
    gaps = {"target": (0, 1), "off_target": (0, 2), "other_target": (2, 3)}
    gaps["other_off_target"] = (1, 3)
    for concept, given in study.quadruples.items():
        for four, (own, method) in itertools.product(given, fitted(study, edits_only=True)):
            if own != concept or method == "clamp":
                continue
            row = {"concept": concept, "method": method}
            row |= zip(("lo", "hi", "other_lo", "other_hi"), map(spelled, four), strict=True)
            train = [pair for pair in study.concepts[concept] if set(pair).isdisjoint(four)]
            stand_in = "metric" if method in oracle.CONTROLS else method
            (change,) = oracle.logit_changes(study, concept, stand_in, train, 1.0)
            for name, (lo, hi) in gaps.items():
                row[name] = change[0, four[hi]] - change[0, four[lo]]
                if method in oracle.CONTROLS:
                    # Its vector is unknown, but has the metric's norm, which limits any change.
                    g, inverse = study.differences(train).mean(0), np.linalg.inv(study.metric)
                    (gap,) = study.differences([(four[lo], four[hi])])
                    row[name] = approx(0, abs=np.sqrt((gap @ inverse @ gap) / (g @ inverse @ g)))
            yield row


def p_value(study, concept):
    own = study.all_pairs(concept)
    unit = oracle.get_unit_indices(own, among=own)
    signs = np.random.default_rng(0).choice([-1, 1], (4000, unit.max() + 1))[:, unit]
    observed = oracle.agreement(study, concept, np.ones((1, len(own))))
    share = np.mean(oracle.agreement(study, concept, signs) >= observed - 1e-9)
    # The given orientation is one of the 1000 that are compared.
    return approx(0.001 + 0.999 * share, abs=1e-12 + 4 * np.sqrt(share * (1 - share) / 800))


def concepts(study):
    for concept, folds in study.folds.items():
        own, held_out = study.all_pairs(concept), [pair for _, test in folds for pair in test]
        kind = "given" if concept in study.held_out else "cross-validation"
        yield {
            "concept": concept,
            "pairs": len(own),
            "dropped": len(study.unusable.get(concept, ())),
            "split": kind if held_out else "none",
            "held_out": len(held_out),
            "independent": len(oracle.merged(held_out)),
            "groups": len(oracle.merged(own)),
            "p_value": p_value(study, concept) if held_out else np.nan,
        }


def cosines(study):
    inner = {"metric": np.linalg.inv(study.metric), "raw": np.eye(len(study.metric))}
    means = {name: study.differences(study.all_pairs(name)).mean(0) for name in study.concepts}
    typical = int(np.median([len(study.all_pairs(name)) for name in study.concepts]))
    population, rng = study.weight[study.population], np.random.default_rng(0)
    null = np.split(oracle.random_concepts(population, typical, 4000, rng), 2)
    limits = {
        # From 40 random concepts, the percentile has a standard error of about 0.025.
        f"{name}_null": approx(np.percentile(abs(oracle.cosines(*null, product)), 95), abs=0.08)
        for name, product in inner.items()
    }
    for a, b in itertools.product(means, repeat=2):
        found = {name: oracle.cosines(means[a], means[b], inner[name]) for name in inner}
        yield {"concept": a, "other": b} | found | limits


def examples(study):
    shift = max(study.shifts, key=abs)
    shown = "candidate" if "candidate" in map(role, study.methods) else "reference"
    for concept, train in study.concepts.items():
        versions = {("unedited", 0.0): study.logits}
        for own, method in fitted(study):
            if own == concept and role(method) == shown:
                (change,) = oracle.logit_changes(study, concept, method, train, shift)
                versions[method, shift] = study.logits + change
        lo = list({lo for lo, _ in study.all_pairs(concept)})
        for index in np.argsort(-softmax(study.logits, 1)[:, lo].sum(1))[:2]:
            tokens = study.contexts[index]
            context = ("..." if len(tokens) > 40 else "") + spelled(*tokens[-40:])
            for (method, amount), logits in versions.items():
                p = softmax(logits[index])
                for rank, token in enumerate(np.argsort(-p)[:5], 1):
                    label = {"concept": concept, "context": context, "method": method}
                    top = {"rank": rank, "token": spelled(token), "probability": p[token]}
                    yield label | {"shift": amount} | top


def dropped(study):
    for concept, unusable in study.unusable.items():
        for index, (pair, words) in enumerate(unusable.items(), len(study.concepts[concept])):
            origin, reason = f"pair {index}", Containing(words)
            yield {"concept": concept, "pair": str(pair), "origin": origin, "reason": reason}


_ALL = (summary, matched, unmatched, methods, matrix, pairs, quadruples, concepts, cosines)
TABLES = {table.__name__: table for table in (*_ALL, examples, dropped)}


@cache
def rows(study, table):
    return list(TABLES[table](study))


def cells(study, table):
    """(row number, column, found, expected)"""
    found = getattr(study.results, table).to_dict("records")
    assert len(found) == len(rows(study, table))
    for number, expected_row in enumerate(rows(study, table)):
        for column, expected in expected_row.items():
            yield number, column, found[number][column], expected


def is_close(found, expected):
    if isinstance(expected, float):
        both_missing = np.isnan(found) and np.isnan(expected)
        return both_missing or abs(found - expected) <= 1e-6 * abs(expected) + 1e-10
    return expected == found


def list_mismatches(study, table):
    return [cell for cell in cells(study, table) if not is_close(*cell[2:])]
