"""The tables of `Results`: their columns and status enums. docs/statistics.md defines them."""

import math
from enum import StrEnum, auto
from typing import NamedTuple


class Role(StrEnum):
    """A method's purpose. Tables, verdicts and figures depend on this, never on its name."""

    BASELINE = auto()  # Makes no edit.
    CONTROL = auto()  # Has the size of a real edit, but no reason to work.
    REFERENCE = auto()  # The simple alternative that side effects are compared with.
    CANDIDATE = auto()  # Gets a verdict.


class UnmatchedReason(StrEnum):
    """The `reason` column of `unmatched`."""

    NOT_AIMED = auto()
    NO_PAIRS = auto()
    WORD_LIST = auto()
    NO_VECTOR = auto()
    NO_HELD_OUT_PAIRS = auto()
    INTERVAL_INCLUDES_ZERO = auto()
    WRONG_SIGN = auto()
    OVERFIT = auto()
    CHANGES_NOTHING = auto()
    NOT_FINITE = auto()
    SHIFT_REFUSED = auto()
    GOAL_SKIPPED = auto()
    GOAL_NOT_REACHED = auto()
    TRIALS_EXHAUSTED = auto()
    UNKNOWN = auto()  # Only in migrated results.


# The reasons that are about a concept, and so apply to all of its methods.
CONCEPT_REASONS = (UnmatchedReason.NO_PAIRS, UnmatchedReason.WORD_LIST)


class MethodNote(StrEnum):
    """The `note` column of `methods`, which is empty if neither applies."""

    CHANGES_NOTHING = auto()
    NOT_FINITE = auto()


class TextVerdict(StrEnum):
    """The `verdict` column of `recommendations`."""

    WORKS = "works"
    NOT_CONFIRMED = "not confirmed"
    NONE_WORKS = "none works"
    TOO_LITTLE_EVIDENCE = "too little evidence"


class TextReason(StrEnum):
    """The `reason` column of `recommendations`, which is empty if the verdict is `works`."""

    NO_HELD_OUT_PAIRS = auto()
    TOO_FEW_PROMPTS = auto()
    TOO_FEW_WORDS = auto()
    NO_EFFECTIVE_SHIFT = auto()
    LIMITS_VIOLATED = auto()
    EFFECT_TOO_SMALL = auto()
    EFFECT_UNCLEAR = auto()
    WITHIN_CHANCE = auto()
    UNKNOWN = auto()  # Only in migrated results.


class Limit(NamedTuple):
    """A bound on a column of `text_summary`, which a recommended shift must satisfy."""

    column: str
    default: float
    is_upper_bound: bool


def _add_bounds(*columns: str) -> list[str]:
    return [column + suffix for column in columns for suffix in ("", "_low", "_high")]


# The manifest's `generation.rule`. Rule 1 had no null vectors and no `min_effect`.
RULE_VERSION = 2

# In the manifest's `sites`, whose other values are block indices.
HEAD_SITE = "head"

# The values of `texts.half`. One half of the prompts chooses a shift, and the other tests it.
CHOOSING, REPORTING = "choosing", "reporting"

ON_TARGET, HI_SHARE, EXPECTED_HI_SHARE = "on_target", "hi_share", "expected_hi_share"
# The columns about held-out words, with their labels.
WORD_SHARES = {
    ON_TARGET: "share of texts on target",
    HI_SHARE: "share of hi among held-out words",
    EXPECTED_HI_SHARE: "expected share of hi among held-out words",
}
# The values of `effect=` that are not scorers. Both count the words that were generated.
WORD_EFFECTS = (ON_TARGET, HI_SHARE)
# The increase of `on_target`, less any increase in the share of texts that favour the other side.
NET_GAIN = "net_gain"
# A column of `matched`, if a method searched the vocabulary.
FOUND_SHARE = "found_share"
# A column of `texts` and of `text_summary`, and its limit, if `relevance=` names an encoder.
RELEVANCE, RELEVANCE_CHANGE = "relevance", "relevance_change"
# The chosen shift's effect less that of the method `prompt`, on the same contexts.
VERSUS_PROMPT = "versus_prompt"

LIMITS = {
    "perplexity_ratio": Limit("perplexity_ratio", 1.5, is_upper_bound=True),
    "repetition_change": Limit("repetition_change", 0.05, is_upper_bound=True),
    "loops_change": Limit("loops_change", 0.05, is_upper_bound=True),
    "diversity_ratio": Limit("diversity_ratio", 0.8, is_upper_bound=False),
    "length_ratio": Limit("length_ratio", 0.5, is_upper_bound=False),
    "max_length_ratio": Limit("length_ratio", 2.0, is_upper_bound=True),
}
FLUENCY_COLUMNS = tuple(dict.fromkeys(limit.column for limit in LIMITS.values()))
LIMITS[RELEVANCE_CHANGE] = Limit(RELEVANCE_CHANGE, -0.3, is_upper_bound=False)
# For each limit, the column of `recommendations` that has the value which violated it.
VIOLATION_COLUMNS = {name: f"{name}_violation" for name in LIMITS}

# The columns that follow `reason` in `unmatched` and `note` in `methods`, with their defaults.
# `detail` is the message of a user's exception, or the sentence that format 2 or 3 stored.
UNMATCHED_DEFAULTS = dict.fromkeys(
    (
        *("goal", "trial_count", "closest_shift", "closest_effect", "lower_shift", "lower_effect"),
        *("upper_shift", "upper_effect", "non_finite_shift", "refused_shift"),
    ),
    math.nan,
) | {"detail": ""}
NOTE_DEFAULTS = {
    "non_finite_shifts": "",
    "source_context_count": 0,
    "lacks_quadruples": False,
    "detail": "",
}

# The columns that `matched` has after those of `summary`.
RATIO_COLUMNS = _add_bounds("kl_vs_raw", "off_target_kl_vs_raw")

# Every table, with the columns that it has even when it is empty.
COLUMNS = {
    "summary": ("concept", "method", "shift"),
    "matched": ("concept", "method", "shift", *RATIO_COLUMNS),
    "concepts": (
        *("concept", "pairs", "dropped", "split", "held_out", "independent", "groups", "p_value"),
    ),
    "matrix": ("concept", "method", "measured", *_add_bounds("change")),
    "pairs": ("concept", "method", "lo", "hi", "fold", "change"),
    "quadruples": (
        *("concept", "method", "lo", "hi", "other_lo", "other_hi"),
        *("target", "off_target", "other_target", "other_off_target"),
    ),
    "cosines": ("concept", "other", "metric", "raw"),
    "examples": ("concept", "context", "method", "shift", "rank", "token", "probability"),
    "dropped": ("concept", "pair", "origin", "reason"),
    "methods": (
        *("concept", "method", "role", "evaluator", "shift", *_add_bounds("target")),
        *("size", "chance", "control", "control_target", "note", *NOTE_DEFAULTS),
    ),
    "unmatched": ("concept", "method", "reason", *UNMATCHED_DEFAULTS),
    "texts": (
        *("concept", "method", "shift", "prompt_id", "copy", "half", "fold"),
        *("prompt", "text", "token_ids", "ended", "length", "hi_words", "lo_words"),
        *(EXPECTED_HI_SHARE, "kl", "perplexity", "judged", "repetition", "loops"),
    ),
    "text_summary": (
        *("concept", "method", "shift", "role"),
        *_add_bounds(*WORD_SHARES, "word_rate", "kl"),
        *_add_bounds("perplexity", "repetition", "loops", "diversity", "length"),
        *_add_bounds(*(f"{name}_change" for name in WORD_SHARES), NET_GAIN, *FLUENCY_COLUMNS),
    ),
    "recommendations": (
        *("concept", "method", "role", "towards", "verdict", "shift", "reason"),
        *("measure", "prompts"),
        *_add_bounds("unedited_effect", "effect", "effect_change", *FLUENCY_COLUMNS),
        *("chance_limit", "rejected_shift", *VIOLATION_COLUMNS.values()),
        *("observed_count", "total_count", "required_count", "detail"),
        *_add_bounds(VERSUS_PROMPT),
    ),
}
TABLES = tuple(COLUMNS)
