"""Sentence templates for the statuses in the tables, and the formatting of numbers and lists.

A `reason` that was upgraded from format 2 or 3 lacks its numbers, so `detail` is shown instead.
"""

import math
from collections.abc import Iterable, Mapping
from enum import StrEnum
from typing import NamedTuple, Self

import pandas as pd

from geomhooks.core.display import escape_control_characters
from geomhooks.results.schema import VIOLATION_COLUMNS, MethodNote, TextReason, UnmatchedReason

_CLOSEST_TRIAL = "the closest was {closest_effect:.3g} nats at a shift of {closest_shift:.4g}."
_UNMATCHED_REASONS = {
    UnmatchedReason.NOT_AIMED: "It has no held-out effect, by design.",
    UnmatchedReason.NO_PAIRS: (
        "The concept is a contrast: estimated from contexts, and not metric-derived. It has no "
        "token pairs, so it is not measured on the next token, no method that needs pairs is run "
        "on it, and the columns about held-out words have nothing to count. Only a scorer of its "
        "generated text judges it."
    ),
    UnmatchedReason.WORD_LIST: (
        "The concept is a word list, and not a counterfactual direction. It is judged only on "
        "generated text, by the words that were held out of each fold or by a scorer."
    ),
    UnmatchedReason.NO_VECTOR: "It has no vector for this concept.",
    UnmatchedReason.NO_HELD_OUT_PAIRS: "There are no held-out pairs to measure its effect on.",
    UnmatchedReason.INTERVAL_INCLUDES_ZERO: "The interval of its held-out effect includes 0.",
    UnmatchedReason.WRONG_SIGN: "It moves held-out pairs the wrong way.",
    UnmatchedReason.OVERFIT: "Less than a twentieth of its effect carries over to held-out pairs.",
    UnmatchedReason.CHANGES_NOTHING: "It changes nothing.",
    UnmatchedReason.NOT_FINITE: "Its held-out effect could not be measured at any shift.",
    UnmatchedReason.SHIFT_REFUSED: "It refused a shift of {refused_shift:.4g}: {detail}",
    UnmatchedReason.GOAL_SKIPPED: (
        "The search found no shift with an effect of {goal:g} nats between {lower_effect:.3g} nats "
        "at a shift of {lower_shift:.4g} and {upper_effect:.3g} nats at a shift of "
        "{upper_shift:.4g}."
    ),
    UnmatchedReason.GOAL_NOT_REACHED: (
        "Its held-out effect does not grow to {goal:g} nats at the shifts tried, from "
        "{lower_shift:.4g} to {upper_shift:.4g}; " + _CLOSEST_TRIAL
    ),
    UnmatchedReason.TRIALS_EXHAUSTED: (
        "{trial_count:.0f} trials found no shift with an effect of {goal:g} nats; " + _CLOSEST_TRIAL
    ),
    UnmatchedReason.UNKNOWN: "The reason was not recorded in this folder's format.",
}
_METHOD_NOTES = {
    MethodNote.CHANGES_NOTHING: "It changed no logit in any context.",
    MethodNote.NOT_FINITE: "Its logits were not finite at the shifts [{non_finite_shifts}].",
}
_NO_QUADRUPLES = "It is not in the quadruples table, which is for constant vectors."
_ON_REPORTING_HALF = "On the prompts that did not choose it, "
_TEXT_REASONS = {
    TextReason.NO_HELD_OUT_PAIRS: (
        "There are no held-out pairs or words to count. Give more, or name a scorer."
    ),
    TextReason.TOO_FEW_PROMPTS: (
        "A verdict needs {required_count:.0f} distinct prompts, and there are "
        "{observed_count:.0f}. Use 128 or more."
    ),
    TextReason.TOO_FEW_WORDS: (
        "At {rejected_shift:g} the probabilities move as intended, but only {observed_count:.0f} "
        "of {total_count:.0f} texts have a held-out word. Use longer texts, contexts that call for "
        "such words, or a scorer."
    ),
    TextReason.NO_EFFECTIVE_SHIFT: "No shift changes enough texts as intended.",
    TextReason.LIMITS_VIOLATED: (
        "The effect is large only where the text suffers. At {rejected_shift:g}, {violations}."
    ),
    TextReason.EFFECT_TOO_SMALL: _ON_REPORTING_HALF + "too few texts change as intended.",
    TextReason.EFFECT_UNCLEAR: _ON_REPORTING_HALF + "the effect is not clear.",
    TextReason.WITHIN_CHANCE: _ON_REPORTING_HALF
    + "random vectors of the same size can do as much.",
}
_VIOLATIONS = {
    "perplexity_ratio": "perplexity is {:.2f} times the unedited",
    "repetition_change": "repetition is up by {:.2f}",
    "loops_change": "the share of loops is up by {:.2f}",
    "diversity_ratio": "diversity is {:.2f} times the unedited",
    "length_ratio": "texts are {:.2f} times as long",
    "max_length_ratio": "texts are {:.2f} times as long",
    "relevance_change": "relevance changes by {:.2f}",
}


class Template(StrEnum):
    """The sentences of a next-token verdict, as `str.format` templates."""

    NO_CANDIDATE = "No candidate method was run."
    NO_LOGIT_CHANGE = "It changed nothing, so no held-out pair moved."
    NO_GAP_CHANGE = "It changed some logits, but no held-out pair's gap."
    NOT_FINITE = "It can't be judged, as its effect is not a finite number."
    NO_HELD_OUT_PAIRS = "No pair is held out."
    CHANGE = (
        "At a shift of {shift:.3g}, held-out pairs changed by {target} nats ({odds} times the "
        "odds)."
    )
    NO_INTERVAL = "That can't be judged without an interval."
    NOT_POSITIVE = "The interval is not above 0."
    ABOVE_THRESHOLDS = "That is beyond {thresholds} of its size."
    BELOW_THRESHOLDS = "At its size, that is not clearly beyond {thresholds}."
    PAIRS_AGREE = "The concept's pairs agree more than by chance (sign-flip p = {p_value:.3g})."
    PAIRS_DISAGREE = "The concept's pairs may agree only by chance (sign-flip p = {p_value:.3g})."
    NO_CONTROL = "It was not held against a meaningless control."
    UNCHECKED_SPLIT = (
        "The split is unchecked: the tokens that this edit was built from are not known. If they "
        "include held-out ones, its held-out effect is no evidence."
    )

    TOO_FEW_PAIRS = "The concept has {pairs}, and a test needs at least {minimum}."
    TOO_FEW_HELD_OUT = "Its held-out set has {pairs}, and an interval needs at least {minimum}."
    LINKED_PAIRS = "Of its {count} pairs, those that share a token count as one."
    TOO_FEW_CONTEXTS = "The run has {contexts}, and {purpose} needs at least {minimum}."

    OTHERS_UNTESTED = "No other concept could be tested for side effects."
    OTHERS_UNMOVED = "No other concept clearly moved by a tenth as much ({count} tested)."
    OTHERS_MOVED = "It also moved {concepts}."
    AT_UNIT_SHIFT = "At a shift of 1, where the held-out change is {change}, {clause}"

    NO_REFERENCE = "No reference was run to compare its side effects with."
    METHOD_UNMATCHED = "It is not compared with {reference}, as it was not matched. {reason}"
    REFERENCE_UNMATCHED = (
        "It is not compared with {reference}, which could not be brought to the same held-out "
        "effect."
    )
    RATIO_UNDEFINED = (
        "It is not compared with {reference}, as the ratio of their off-target KLs is undefined."
    )
    RATIO = (
        "At an equal held-out effect of {effect:.3g} nats, its off-target KL is {ratio} times "
        "that of {reference}: {comparison}."
    )


class Estimate(NamedTuple):
    """A value and its 95% interval. NaN means not measured."""

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan

    @classmethod
    def from_row(cls, row: pd.Series, column: str) -> Self:
        return cls(row[column], row[f"{column}_low"], row[f"{column}_high"])

    @property
    def has_interval(self) -> bool:
        return not math.isnan(self.low)

    def __str__(self) -> str:
        value, low, high = map(format_number, self)
        if math.isnan(self.value):
            return value
        return f"{value} [{low}, {high}]" if self.has_interval else f"{value} [no interval]"


def format_number(value: float) -> str:
    """Uses two decimals, or two significant digits for a very small or large `value`.

    >>> [format_number(value) for value in (0.8, 12.345, 0.0123, 0.0, math.nan)]
    ['0.80', '12.35', '0.012', '0', '-']
    """
    if math.isnan(value):
        return "-"
    return f"{value:.2f}" if 0.1 <= abs(value) < 1e4 else f"{value:.2g}"


def format_odds(nats: float) -> str:
    """Formats the odds ratio that corresponds to a change of log-odds.

    >>> [format_odds(nats) for nats in (2.0, -0.5, 1000.0)]
    ['7.39', '0.61', 'e^1000']
    """
    return format_number(math.exp(nats)) if abs(nats) < 100 else f"e^{nats:.0f}"


def format_count(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def join_names(names: Iterable[str]) -> str:
    """Joins `names` as an English list, with control characters escaped.

    >>> join_names(["a", "b", "c"])
    'a, b and c'
    """
    *others, last = map(escape_control_characters, names)
    return f"{', '.join(others)} and {last}" if others else last


def join_sentences(*sentences: str) -> str:
    """Joins the non-empty `sentences`."""
    return " ".join(filter(None, sentences))


def describe_unmatched(row: pd.Series) -> str:
    """Says why the method in a row of `unmatched` has no matched shift."""
    if row.detail and pd.isna(row.refused_shift):
        return row.detail
    text = _UNMATCHED_REASONS[row.reason].format_map(row)
    if pd.notna(row.non_finite_shift):
        text += f" Its effect was not finite at a shift of {row.non_finite_shift:.4g}."
    return text


def describe_notes(row: pd.Series) -> str:
    """Returns the notes on a row of `methods`, or an empty string."""
    count = row.source_context_count
    return join_sentences(
        count and f"It uses a vector estimated from contexts ({count}), not metric-derived.",
        row.note and _METHOD_NOTES[row.note].format_map(row),
        row.lacks_quadruples and _NO_QUADRUPLES,
    )


def describe_text_reason(row: pd.Series, limits: Mapping[str, float]) -> str:
    """Says why a row of `recommendations` fails under `limits`. Empty if it works."""
    if row.detail or not row.reason:
        return row.detail
    violations = "; ".join(
        f"{_VIOLATIONS[name].format(row[column])} (limit {limits[name]:g})"
        for name, column in VIOLATION_COLUMNS.items()
        if pd.notna(row[column])
    )
    return _TEXT_REASONS[row.reason].format(**row, violations=violations)
