"""Converts the tables of earlier format versions to the current one."""

import math
import re
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import pandas as pd

from geomhooks.results.schema import (
    COLUMNS,
    NOTE_DEFAULTS,
    UNMATCHED_DEFAULTS,
    MethodNote,
    Role,
    TextReason,
    TextVerdict,
    UnmatchedReason,
)

Tables = dict[str, pd.DataFrame]

# The built-in methods of format 1. Any other method was a user's vector, and so a candidate.
_ROLES = {"raw": Role.REFERENCE} | dict.fromkeys(("random", "shuffled", "rotated"), Role.CONTROL)
_CHANCE_CONTROLS = ("random", "shuffled")
_UNAIMED_METHODS = ("unedited", "noop", *_CHANCE_CONTROLS)
_EQUAL_SIZE_METHODS = ("metric", "random", "shuffled", "rotated")

# Patterns for the start of each sentence that formats 2 and 3 stored. The first match applies.
_UNMATCHED_PATTERNS = {
    "It has no held-out effect": UnmatchedReason.NOT_AIMED,
    "The concept is a contrast": UnmatchedReason.NO_PAIRS,
    "It has no vector": UnmatchedReason.NO_VECTOR,
    "There are no held-out pairs": UnmatchedReason.NO_HELD_OUT_PAIRS,
    "The interval of": UnmatchedReason.INTERVAL_INCLUDES_ZERO,
    "It moves held-out pairs the wrong way": UnmatchedReason.WRONG_SIGN,
    "Less than a twentieth": UnmatchedReason.OVERFIT,
    "It changes nothing": UnmatchedReason.CHANGES_NOTHING,
    "Its held-out effect could not": UnmatchedReason.NOT_FINITE,
    "It refused a shift": UnmatchedReason.SHIFT_REFUSED,
    "The search found no shift": UnmatchedReason.GOAL_SKIPPED,
    "Its held-out effect does not grow": UnmatchedReason.GOAL_NOT_REACHED,
    r"\d+ trials found no shift": UnmatchedReason.TRIALS_EXHAUSTED,
    ".": UnmatchedReason.UNKNOWN,
}
_NOTE_PATTERNS = {
    ".*It changed no logit": MethodNote.CHANGES_NOTHING,
    ".*Its logits were not finite": MethodNote.NOT_FINITE,
}
_TEXT_PATTERNS = {
    "There are no held-out pairs": TextReason.NO_HELD_OUT_PAIRS,
    ".* have a held-out word": TextReason.TOO_FEW_WORDS,
    "A verdict needs|Too little evidence": TextReason.TOO_FEW_PROMPTS,
    "No shift": TextReason.NO_EFFECTIVE_SHIFT,
    "On the prompts .*, too few texts": TextReason.EFFECT_TOO_SMALL,
    "On the prompts .*, the effect is not clear": TextReason.EFFECT_UNCLEAR,
    "On the prompts .*, random vectors": TextReason.WITHIN_CHANCE,
    r".*\(limit ": TextReason.LIMITS_VIOLATED,
    ".": TextReason.UNKNOWN,
}


def migrate_results(version: int, tables: Tables, manifest: dict[str, Any]) -> None:
    """Updates `tables` and `manifest` in place. Every stored number stays as it is."""
    if version == 1:
        tables["methods"] = _derive_methods(tables["matrix"])
        tables["unmatched"] = _derive_unmatched(tables, manifest["settings"]["methods"])
        tables["concepts"]["groups"] = _derive_group_counts(tables["concepts"])
    if version == 2 and "generation" in manifest:
        manifest["generation"]["rule"] = 1
        _migrate_rule_1(tables)
    if version in (2, 3):
        _migrate_sentences(tables)
    if version == 4:
        _add_missing_columns(tables, "recommendations")


def _derive_methods(matrix: pd.DataFrame) -> pd.DataFrame:
    """Format 1 stored no sizes, so only methods that have the controls' size get a control."""
    targets = matrix[matrix.concept == matrix.measured].reset_index(drop=True)
    controls = targets[targets.method.isin(_CHANCE_CONTROLS)].dropna(subset="change")
    strongest = controls.sort_values("change").groupby("concept").last()
    comparable = targets.concept.where(targets.method.isin(_EQUAL_SIZE_METHODS))
    return targets[["concept", "method"]].assign(
        role=[str(_ROLES.get(method, Role.CANDIDATE)) for method in targets.method],
        evaluator="constant",
        shift=1.0,
        target=targets.change,
        target_low=targets.change_low,
        target_high=targets.change_high,
        size=math.nan,
        chance=math.nan,
        control=[strongest.method.get(concept, "") for concept in comparable],
        control_target=[strongest.change.get(concept, math.nan) for concept in comparable],
        note="",
        **NOTE_DEFAULTS,
    )


def _derive_unmatched(tables: Tables, methods: Sequence[str]) -> pd.DataFrame:
    measured, matched = (
        set(zip(tables[name].concept, tables[name].method, strict=True))
        for name in ("summary", "matched")
    )

    def get_reason(concept: str, method: str) -> UnmatchedReason:
        if method in _UNAIMED_METHODS:
            return UnmatchedReason.NOT_AIMED
        if (concept, method) not in measured:
            return UnmatchedReason.NO_VECTOR
        return UnmatchedReason.UNKNOWN

    keys = product(tables["concepts"].concept, methods)
    rows = [(*key, str(get_reason(*key))) for key in keys if key not in matched]
    return pd.DataFrame(rows, columns=["concept", "method", "reason"]).assign(**UNMATCHED_DEFAULTS)


def _derive_group_counts(concepts: pd.DataFrame) -> pd.Series:
    """Format 1 counted only held-out groups, so each training-only pair counts as one more."""
    upper_bounds = concepts.independent + concepts.pairs - concepts.held_out
    # Cross-validation holds nothing out when all the pairs are one group.
    return upper_bounds.where(concepts.split != "none", 1)


def _migrate_rule_1(tables: Tables) -> None:
    """Rule 1 did not measure `on_target`, and stored "too little evidence" only as a reason."""
    _add_missing_columns(tables, "text_summary")
    recommendations = tables["recommendations"]
    is_undecided = recommendations.reason.astype(str).str.startswith("Too little evidence")
    verdicts = recommendations.verdict.mask(is_undecided, str(TextVerdict.TOO_LITTLE_EVIDENCE))
    recommendations["verdict"] = verdicts


def _migrate_sentences(tables: Tables) -> None:
    """Replaces sentences with enum values. Numbers that a sentence rounded stay in `detail`."""
    _add_missing_columns(tables, "recommendations")
    notes = tables["methods"].note.astype(str).str
    context_counts = notes.extract(r"from contexts \((\d+)\)", expand=False)
    tables["methods"] = tables["methods"].assign(
        non_finite_shifts=notes.extract(r"at the shifts \[(.*?)\]", expand=False).fillna(""),
        source_context_count=context_counts.fillna("0").astype(int),
        lacks_quadruples=notes.contains("not in the quadruples table"),
    )
    tables["unmatched"] = tables["unmatched"].assign(**UNMATCHED_DEFAULTS)
    _encode_sentences(tables["methods"], "note", _NOTE_PATTERNS)
    _encode_sentences(tables["unmatched"], "reason", _UNMATCHED_PATTERNS)
    _encode_sentences(tables["recommendations"], "reason", _TEXT_PATTERNS)


def _add_missing_columns(tables: Tables, name: str) -> None:
    columns = dict.fromkeys([*tables[name], *COLUMNS[name]])
    tables[name] = tables[name].reindex(columns=list(columns))


def _encode_sentences(table: pd.DataFrame, column: str, patterns: Mapping[str, str]) -> None:
    """Moves the sentences of `column` to `detail`, and puts their enum values in `column`."""
    table["detail"] = table[column].astype(str)
    table[column] = table.detail.map(
        lambda text: next((str(code) for p, code in patterns.items() if re.match(p, text)), "")
    )
