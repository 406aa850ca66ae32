"""The next-token verdict on each candidate method for each concept.

docs/statistics.md has the rules. Every output takes its verdicts from `judge`.
"""

import math
from dataclasses import dataclass
from enum import StrEnum

import pandas as pd

from geomhooks.report.messages import (
    Estimate,
    Template,
    describe_notes,
    describe_unmatched,
    format_count,
    format_number,
    format_odds,
    join_names,
    join_sentences,
)
from geomhooks.results.results import Results
from geomhooks.results.schema import MethodNote, Role
from geomhooks.stats import (
    MIN_CONTEXT_COUNT,
    MIN_CROSS_VALIDATED_COUNT,
    MIN_HELD_OUT_COUNT,
    MIN_KL_CONTEXT_COUNT,
)

RATIO_COLUMN = "off_target_kl_vs_raw"
_ALPHA = 0.05
# The sign-flip p-value is at least 2^(1 - groups).
_MIN_GROUP_COUNT = math.ceil(1 - math.log2(_ALPHA))
# Another concept counts as moved from this fraction of the target's change.
_MIN_SIDE_EFFECT_FRACTION = 0.1
_MAX_NAMED_SIDE_EFFECTS = 3


class Moved(StrEnum):
    """The `moved` column, from the most to the least informative value."""

    YES = "yes"
    NO = "no"
    TOO_FEW_PAIRS = "too few pairs"
    TOO_FEW_CONTEXTS = "too few contexts"
    UNTESTED = "untested"


class Comparison(StrEnum):
    """The `versus_raw` column."""

    BETTER = "better"
    WORSE = "worse"
    UNCLEAR = "no clear difference"
    NOT_COMPARED = "not compared"


@dataclass(frozen=True)
class Verdict:
    """The verdict on one candidate for one concept.

    Attributes:
        target: The change of held-out pairs at `shift`.
        ratio: Its off-target KL over the reference's, if it moved the concept.
        shortage: The part of `text` that reports too few pairs or contexts, if any.
    """

    concept: str
    method: str
    text: str
    moved: Moved = Moved.UNTESTED
    versus_raw: Comparison = Comparison.NOT_COMPARED
    shift: float = math.nan
    target: Estimate = Estimate()
    ratio: Estimate = Estimate()
    shortage: str = ""


def verdicts(results: Results) -> pd.DataFrame:
    """Says whether each candidate method moved each concept, and at what cost in side effects.

    Args:
        results: From `Experiment.run` or `Results.load`.

    Returns:
        A row for each concept and candidate, with `concept`, `moved`, `versus_raw`, `text` and
        `method`. docs/statistics.md has the rules.

    Example:
        >>> from geomhooks import Experiment
        >>> from geomhooks.models.synthetic import planted
        >>> model, concepts, contexts = planted()
        >>> results = Experiment(concepts, contexts[:16], shifts=[2]).run(model)
        >>> verdicts(results).moved.tolist()
        ['yes', 'yes', 'yes', 'no']
    """
    columns = ["concept", "moved", "versus_raw", "text", "method"]
    rows = [
        [str(getattr(verdict, name)) for name in columns] for verdict in compute_verdicts(results)
    ]
    return pd.DataFrame(rows, columns=columns)


def compute_verdicts(results: Results) -> list[Verdict]:
    """Returns the verdicts by concept, then candidate. Every concept has at least one."""
    candidates = list_methods(results, Role.CANDIDATE)
    if not candidates:
        return [Verdict(name, "", Template.NO_CANDIDATE) for name in results.concepts.concept]
    builder = _VerdictBuilder(results)
    concepts = (row for _, row in results.concepts.iterrows())
    return [builder.build(concept, method) for concept in concepts for method in candidates]


def get_roles(results: Results) -> dict[str, Role]:
    """Returns each method's role, in the order of the run."""
    # A method in neither table is a user's, with no vector for any concept.
    roles = dict.fromkeys(results.manifest["settings"]["methods"], Role.CANDIDATE)
    # `summary` has every measured method, and `methods` all but the baselines.
    roles |= dict.fromkeys(results.summary.method.unique(), Role.BASELINE)
    return roles | dict(zip(results.methods.method, map(Role, results.methods.role), strict=True))


def list_methods(results: Results, role: Role) -> list[str]:
    return [method for method, method_role in get_roles(results).items() if method_role is role]


def get_reference(results: Results) -> str | None:
    """Returns the method that side effects are compared with."""
    return next(iter(list_methods(results, Role.REFERENCE)), None)


def get_unchecked_splits(results: Results) -> list[tuple[str, str]]:
    """Returns each (concept, method) with an unchecked split. Formats 1 and 2 record none."""
    return [(row["concept"], row["method"]) for row in results.manifest.get("unchecked_splits", ())]


def excludes_zero(matrix: pd.DataFrame) -> pd.Series:
    return (matrix.change_low > 0) | (matrix.change_high < 0)


class _VerdictBuilder:
    """Builds verdicts from a run's tables, which it indexes by (concept, method)."""

    def __init__(self, results: Results) -> None:
        self.methods, self.matched, self.unmatched = (
            {(row.concept, row.method): row for _, row in table.iterrows()}
            for table in (results.methods, results.matched, results.unmatched)
        )
        self.matrix = results.matrix.groupby(["concept", "method"])
        self.reference = get_reference(results)
        self.unchecked_splits = set(get_unchecked_splits(results))
        counts = results.manifest["contexts"]
        self.context_count = counts.get("distinct", counts["used"])  # Format 1 has only `used`.

    def build(self, concept: pd.Series, method: str) -> Verdict:
        key = concept.concept, method
        if key not in self.methods:
            return Verdict(*key, describe_unmatched(self.unmatched[key]))
        row = self.methods[key]
        pair_shortage, context_shortage = _describe_pair_shortage(concept), ""
        if row.evaluator != "constant":
            purpose = "an edit that depends on the context"
            context_shortage = self._describe_context_shortage(MIN_CONTEXT_COUNT, purpose)
        shortage = join_sentences(pair_shortage, context_shortage)
        moved, explanation = _test_movement(row, concept, pair_shortage, context_shortage)
        sentences = [explanation]
        if key in self.unchecked_splits:
            sentences.append(Template.UNCHECKED_SPLIT)
        sentences += [describe_notes(row), _describe_side_effects(row, self.matrix.get_group(key))]
        ratio = Estimate()
        if moved is Moved.YES:
            if key in self.matched:
                ratio = Estimate.from_row(self.matched[key], RATIO_COLUMN)
            if not math.isnan(ratio.value) and not ratio.has_interval:
                purpose = "an interval for a KL"
                shortage = self._describe_context_shortage(MIN_KL_CONTEXT_COUNT, purpose)
            sentences += [self._describe_ratio(key, ratio), shortage]
        return Verdict(
            concept=concept.concept,
            method=method,
            text=join_sentences(*sentences),
            moved=moved,
            versus_raw=_classify_ratio(ratio),
            shift=row["shift"],
            target=Estimate.from_row(row, "target"),
            ratio=ratio,
            shortage=shortage,
        )

    def _describe_context_shortage(self, minimum: int, purpose: str) -> str:
        if self.context_count >= minimum:
            return ""
        contexts = format_count(self.context_count, "distinct context")
        return Template.TOO_FEW_CONTEXTS.format(contexts=contexts, purpose=purpose, minimum=minimum)

    def _describe_ratio(self, key: tuple[str, str], ratio: Estimate) -> str:
        reference = self.reference
        if reference is None:
            return Template.NO_REFERENCE
        if key in self.unmatched:
            reason = describe_unmatched(self.unmatched[key])
            return Template.METHOD_UNMATCHED.format(reference=reference, reason=reason)
        if (key[0], reference) in self.unmatched:
            return Template.REFERENCE_UNMATCHED.format(reference=reference)
        if math.isnan(ratio.value):
            return Template.RATIO_UNDEFINED.format(reference=reference)
        effect, comparison = self.matched[key].target, _classify_ratio(ratio)
        return Template.RATIO.format(
            effect=effect, ratio=ratio, reference=reference, comparison=comparison
        )


def _describe_pair_shortage(concept: pd.Series) -> str:
    """Says why no method can get a yes on this row of `concepts`. Empty if one can."""
    minimum, sentences = _MIN_GROUP_COUNT, []
    if concept.split != "given":
        minimum = max(minimum, MIN_CROSS_VALIDATED_COUNT)
    if concept.groups < minimum:
        pairs = format_count(concept.groups, "independent pair")
        sentences.append(Template.TOO_FEW_PAIRS.format(pairs=pairs, minimum=minimum))
    # Cross-validation holds out every pair, unless they are all one group.
    has_fixed_split = concept.split == "given" or (concept.split == "none" and concept.groups > 1)
    if has_fixed_split and concept.independent < MIN_HELD_OUT_COUNT:
        pairs = format_count(concept.independent, "independent pair")
        sentences.append(Template.TOO_FEW_HELD_OUT.format(pairs=pairs, minimum=MIN_HELD_OUT_COUNT))
    if sentences and concept.groups < concept.pairs:
        sentences.append(Template.LINKED_PAIRS.format(count=concept.pairs))
    return join_sentences(*sentences)


def _test_movement(
    row: pd.Series, concept: pd.Series, pair_shortage: str, context_shortage: str
) -> tuple[Moved, str]:
    """Returns `moved` and its explanation, for a row of `methods` and its row of `concepts`."""
    if row["size"] == 0:
        return Moved.NO, Template.NO_LOGIT_CHANGE
    # `size` is also NaN in format 1, and when every shift is 0.
    has_non_finite_logits = row.note == MethodNote.NOT_FINITE and not math.isfinite(row["size"])
    if has_non_finite_logits or (concept.held_out and not math.isfinite(row.target)):
        return Moved.UNTESTED, Template.NOT_FINITE
    target = Estimate.from_row(row, "target")
    change = Template.CHANGE.format(shift=row["shift"], target=target, odds=format_odds(row.target))
    if pair_shortage or context_shortage:
        moved = Moved.TOO_FEW_PAIRS if pair_shortage else Moved.TOO_FEW_CONTEXTS
        opening = change if concept.held_out else Template.NO_HELD_OUT_PAIRS
        return moved, join_sentences(opening, pair_shortage, context_shortage)
    if target.has_interval:
        moved, explanation = _test_significance(row, concept.p_value)
        return moved, join_sentences(change, explanation)
    if target.value == 0:
        return Moved.NO, Template.NO_GAP_CHANGE
    return Moved.UNTESTED, join_sentences(change, Template.NO_INTERVAL)


def _test_significance(row: pd.Series, p_value: float) -> tuple[Moved, str]:
    """Tests that `target_low > max(0, chance, control_target)` and `p_value <= 0.05`."""
    thresholds = {}
    if not math.isnan(row.chance):
        thresholds[f"a lucky random direction ({format_number(row.chance)})"] = row.chance
    if row.control:
        name = f"the strongest control ({row.control}, {format_number(row.control_target)})"
        thresholds[name] = row.control_target
    # The comparisons are negated so that NaN fails them.
    failures: list[str] = []
    if not row.target_low > 0:
        failures.append(Template.NOT_POSITIVE)
    elif missed := [name for name, value in thresholds.items() if not row.target_low > value]:
        failures.append(Template.BELOW_THRESHOLDS.format(thresholds=" or ".join(missed)))
    if not p_value <= _ALPHA:
        failures.append(Template.PAIRS_DISAGREE.format(p_value=p_value))
    if failures:
        return Moved.NO, join_sentences(*failures)
    return Moved.YES, join_sentences(
        Template.ABOVE_THRESHOLDS.format(thresholds=join_names(thresholds)) if thresholds else "",
        Template.PAIRS_AGREE.format(p_value=p_value),
        "" if row.control else Template.NO_CONTROL,
    )


def _classify_ratio(ratio: Estimate) -> Comparison:
    if not ratio.has_interval:
        return Comparison.NOT_COMPARED
    if ratio.high < 1:
        return Comparison.BETTER
    return Comparison.WORSE if ratio.low > 1 else Comparison.UNCLEAR


def _describe_side_effects(row: pd.Series, matrix: pd.DataFrame) -> str:
    """Names the other concepts that moved. `matrix` has the rows for `row`, at a shift of 1."""
    is_target = matrix.measured == row.concept
    target = matrix.change[is_target].iloc[0]
    if row["size"] == 0 or not math.isfinite(target):
        return ""
    others = matrix[~is_target].dropna(subset="change_low")
    if others.empty:
        return Template.OTHERS_UNTESTED
    is_large = others.change.abs() >= _MIN_SIDE_EFFECT_FRACTION * abs(target)
    moved = others[excludes_zero(others) & is_large].sort_values("change", key=abs, ascending=False)
    names = [f"{other.measured} ({other.change:+.2g})" for other in moved.itertuples()]
    if len(names) > _MAX_NAMED_SIDE_EFFECTS:
        names[_MAX_NAMED_SIDE_EFFECTS:] = [f"{len(names) - _MAX_NAMED_SIDE_EFFECTS} more"]
    if names:
        sentence = Template.OTHERS_MOVED.format(concepts=join_names(names))
    else:
        sentence = Template.OTHERS_UNMOVED.format(count=len(others))
    if row["shift"] == 1:
        return sentence
    clause = sentence[0].lower() + sentence[1:]
    return Template.AT_UNIT_SHIFT.format(change=format_number(target), clause=clause)
