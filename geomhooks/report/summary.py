"""The summary of a run, which the terminal, the JSON output and the page all show."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import pandas as pd

from geomhooks.core.display import escape_control_characters, format_layers
from geomhooks.experiment.methods import REGISTRY
from geomhooks.report.messages import (
    Estimate,
    Template,
    describe_notes,
    describe_text_reason,
    describe_unmatched,
    format_count,
    join_names,
    join_sentences,
)
from geomhooks.report.verdicts import (
    compute_verdicts,
    get_reference,
    get_unchecked_splits,
    list_methods,
)
from geomhooks.results.results import Results
from geomhooks.results.schema import (
    CONCEPT_REASONS,
    FOUND_SHARE,
    HEAD_SITE,
    REPORTING,
    RULE_VERSION,
    VERSUS_PROMPT,
    WORD_SHARES,
    Role,
    TextVerdict,
    UnmatchedReason,
)

_OLD_RULE_WARNING = (
    "These text verdicts are from rule 1, of geomhooks 0.2.0. It accepted any clear change, "
    "even of probabilities alone, and tried no single random vectors, so noise can get "
    "“works”. Run the experiment again before citing them."
)


class Recommendation(NamedTuple):
    """A row of `recommendations`, with its descriptions.

    Attributes:
        text: The evidence and `reason`, as a paragraph.
        words: The count of held-out words before and after the edit, as in "2 to 14", or empty.
        reason: Why it does not work, or empty.
    """

    row: pd.Series
    text: str
    words: str
    reason: str

    @property
    def method_label(self) -> str:
        notes = ["control"] if self.row.role == Role.CONTROL else []
        if self.row.towards == "lo":
            notes.append("towards lo")
        return f"{self.row.method} ({', '.join(notes)})" if notes else self.row.method

    @property
    def verdict_label(self) -> str:
        verdict, shift = self.row.verdict, self.row["shift"]
        return verdict if pd.isna(shift) else f"{verdict} at {shift:g}"


class Summary:
    """The verdicts, recommendations and remarks for `results`.

    Attributes:
        dropped_concepts: The pair count of each concept that screening left with no pair.
        built_in_methods: The built-in methods by name, less those that a user's replaced.
        remarks: Missing roles, insufficient samples, notes on methods, and unmatched methods.
    """

    def __init__(self, results: Results) -> None:
        self.results = results
        self.verdicts = compute_verdicts(results)
        self.recommendations = describe_recommendations(results)
        self.reference = get_reference(results)
        self.controls = list_methods(results, Role.CONTROL)
        self.candidates = list_methods(results, Role.CANDIDATE)
        dropped = results.dropped.concept[~results.dropped.concept.isin(results.concepts.concept)]
        self.dropped_concepts = dropped.value_counts(sort=False).to_dict()
        replaced = results.manifest.get("user_methods", ())
        self.built_in_methods = {n: method for n, method in REGISTRY.items() if n not in replaced}
        self.remarks = list(self._list_remarks())

    @property
    def off_target_caveat(self) -> str:
        """The caveat that accompanies off-target KL wherever it is shown."""
        caveat = "Off-target KL counts a wanted change as damage if its words are not in your list."
        if FOUND_SHARE in self.results.matched:
            return f"{caveat} The found share is the part within similar pairs that a search found."
        return f"{caveat} To measure that part, also run the method named expanded."

    @property
    def effect_name(self) -> str:
        return _get_effect_name(self.results)

    @property
    def rule_warning(self) -> str:
        """A warning if an earlier rule gave the text verdicts, or else an empty string."""
        generation = self.results.manifest.get("generation")
        return _OLD_RULE_WARNING if generation and generation["rule"] != RULE_VERSION else ""

    @property
    def generation_settings(self) -> str:
        config = self.results.manifest["generation"]
        sampling = f"sampled at temperature {config['temperature']:g} and top-p {config['top_p']:g}"
        judge_name = config["judge"]["name"] if config["judge"] else "the unedited model"
        return (
            f"{config['texts']:,} texts of up to {format_count(config['new_tokens'], 'token')} "
            f"from {format_count(config['prompts'], 'prompt')}, "
            f"{sampling if config['temperature'] else 'greedy'}. Perplexity is under {judge_name}."
        )

    def _list_remarks(self) -> Iterator[str]:
        for concept, count in self.dropped_concepts.items():
            name = escape_control_characters(concept)
            yield f"{name} was not tested: all its pairs were dropped ({count})."
        if not self.results.summary.empty:
            yield from self._list_missing_roles()
            yield from merge_remarks(self._list_method_remarks(), len(self.results.concepts))
        yield from merge_remarks(self._list_sites(), len(self.results.concepts))
        unmatched = self.results.unmatched
        without_pairs = unmatched[unmatched.reason.isin(CONCEPT_REASONS)]
        for _, row in without_pairs.drop_duplicates("concept").iterrows():
            yield f"{escape_control_characters(row.concept)}: {describe_unmatched(row)}"

    def _list_sites(self) -> Iterator[tuple[str, str, str]]:
        """A remark on each method that edits layers. Formats before 4 record no sites."""
        for row in self.results.manifest.get("sites", ()):
            if layers := [site for site in row["sites"] if site != HEAD_SITE]:
                head = ", and the head" if HEAD_SITE in row["sites"] else ""
                text = f"Edited the outputs of blocks {format_layers(layers)}{head}."
                yield row["concept"], row["method"], text

    def _list_missing_roles(self) -> Iterator[str]:
        unmatched = self.results.unmatched
        not_aimed = unmatched.method[unmatched.reason == UnmatchedReason.NOT_AIMED]
        if not self.candidates:
            yield "No candidate method was run, so there is nothing to judge."
        if not self.controls:
            yield "No controls were run, so no verdict rests on one."
        elif not not_aimed.isin(self.controls).any():
            yield "No meaningless control was run, so no verdict rests on one. Add random."
        if self.reference is None:
            yield "No reference was run, so side effects were not compared."

    def _list_method_remarks(self) -> Iterator[tuple[str, str, str]]:
        for concept, method in get_unchecked_splits(self.results):
            yield concept, method, Template.UNCHECKED_SPLIT
        for verdict in self.verdicts:
            yield verdict.concept, verdict.method, verdict.shortage
        for _, row in self.results.methods.iterrows():
            yield row.concept, row.method, describe_notes(row)
        for _, row in self.results.unmatched.iterrows():
            if row.reason not in (UnmatchedReason.NOT_AIMED, *CONCEPT_REASONS):
                reason = describe_unmatched(row)
                yield row.concept, row.method, f"Side effects not compared. {reason}"


def merge_remarks(remarks: Iterable[tuple[str, str, str]], concept_count: int) -> Iterator[str]:
    """Merges (concept, method, text) triples that share a text, and skips empty texts.

    >>> list(merge_remarks([("a", "x", "Text."), ("a", "x", "Text."), ("a", "y", "Text.")], 2))
    ['x and y, on a: Text.']
    """
    concepts_by_remark, methods_by_remark = defaultdict(list), defaultdict(list)
    for concept, method, text in dict.fromkeys(remarks):
        if text:
            concepts_by_remark[method, text].append(concept)
    for (method, text), concepts in concepts_by_remark.items():
        scope = "every concept" if len(concepts) == concept_count > 1 else join_names(concepts)
        methods_by_remark[scope, text].append(method)
    for (scope, text), methods in methods_by_remark.items():
        yield f"{join_names(methods)}, on {scope}: {text}"


def describe_recommendations(results: Results) -> list[Recommendation]:
    """Describes each row of `results.recommendations`."""
    recommendations, unchecked_splits = [], get_unchecked_splits(results)
    for _, row in results.recommendations.iterrows():
        words = evidence = ""
        if pd.notna(row["shift"]):
            words = _format_word_counts(results.texts, row) if row.measure in WORD_SHARES else ""
            evidence = _describe_evidence(row, _get_effect_name(results), words)
        reason = describe_text_reason(row, results.manifest["generation"]["limits"])
        warning = Template.UNCHECKED_SPLIT if (row.concept, row.method) in unchecked_splits else ""
        text = join_sentences(evidence, reason, warning)
        recommendations.append(Recommendation(row, text, words, reason))
    return recommendations


def get_confirmed_shifts(results: Results, concept: str) -> set[tuple[str, float]]:
    """Returns the (method, shift) of each recommendation for `concept` that works."""
    rows = results.recommendations
    rows = rows[(rows.concept == concept) & (rows.verdict == TextVerdict.WORKS)]
    return set(zip(rows.method, rows["shift"], strict=True))


def _get_effect_name(results: Results) -> str:
    effect = results.manifest["generation"]["effect"]
    return WORD_SHARES.get(effect, effect)


def _format_word_counts(texts: pd.DataFrame, row: pd.Series) -> str:
    """Counts the intended side's held-out words in the unedited and the recommended texts."""
    texts = texts[(texts.concept == row.concept) & (texts.half == REPORTING)]
    counts = texts.groupby(["method", "shift"], sort=False)[f"{row.towards}_words"].sum()
    return f"{counts.iloc[0]} to {counts[row.method, row['shift']]}"


def _describe_evidence(row: pd.Series, effect_name: str, words: str) -> str:
    before, after, perplexity, repetition = (
        Estimate.from_row(row, column)
        for column in ("unedited_effect", "effect", "perplexity_ratio", "repetition_change")
    )
    text = (
        f"At a shift of {row['shift']:g}, the {effect_name} goes from {before} to {after}, with "
        f"{perplexity} times the perplexity and a change in repetition of {repetition}."
    )
    if pd.notna(row.chance_limit):
        text += (
            f" The change is {row.effect_change:.2f}, and the limit for random vectors of its "
            f"size is {row.chance_limit:.2f}."
        )
    if pd.notna(row[VERSUS_PROMPT]):
        text += f" Against the prompt alone, the change is {Estimate.from_row(row, VERSUS_PROMPT)}."
    if words:
        text += f" The count of held-out {row.towards} words in the texts goes from {words}."
    return text
