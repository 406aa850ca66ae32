"""The `report` command, and the presentation of results that `run` and `demo` share with it."""

__lazy_modules__ = [
    "geomhooks",
    "geomhooks.report.html",
    "geomhooks.report.messages",
    "geomhooks.report.summary",
    "geomhooks.report.verdicts",
]

import math
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Annotated

import typer

from geomhooks import Results
from geomhooks.cli import options, output
from geomhooks.core.errors import GeometryError
from geomhooks.experiment.distributed import is_main_process
from geomhooks.report.html import write_page
from geomhooks.report.messages import Estimate, format_count, format_number, format_odds
from geomhooks.report.summary import Summary, merge_remarks
from geomhooks.report.verdicts import Moved, get_unchecked_splits, verdicts
from geomhooks.results.output_directory import (
    MANIFEST_FILE,
    REPORT_FILE,
    lock_directory,
    prepare_report_path,
)
from geomhooks.results.schema import FOUND_SHARE, ON_TARGET, VERSUS_PROMPT, WORD_SHARES, Role


def report_results(
    directory: Annotated[Path, typer.Argument(metavar="FOLDER", help="A results directory.")],
    as_json: options.Json = False,
) -> None:
    """Write the HTML report of saved results, and print their verdicts."""
    if not (directory / MANIFEST_FILE).is_file():
        raise GeometryError(
            f"Can't load {directory}: it has no {MANIFEST_FILE}, so it holds no finished results."
        )
    if is_main_process():
        with lock_directory(directory):
            present_results(Results.load(directory), directory, as_json)


def present_results(results: Results, directory: Path, as_json: bool) -> None:
    """Writes the HTML report to `directory`, and prints the verdicts as tables or as JSON."""
    summary = Summary(results)
    prepare_report_path(directory)
    write_page(summary, directory / REPORT_FILE)
    if as_json:
        messages = [recommendation.reason for recommendation in summary.recommendations]
        output.print_json(
            folder=str(directory),
            manifest=results.manifest,
            verdicts=verdicts(results),
            remarks=summary.remarks,
            methods=results.methods,
            summary=results.summary,
            matched=results.matched,
            unmatched=results.unmatched,
            text_summary=results.text_summary,
            recommendations=results.recommendations.assign(message=messages),
        )
        return
    has_next_token = not results.summary.empty  # It is empty if all concepts are contrasts.
    if has_next_token:
        _print_verdicts(summary)
    if not results.texts.empty:
        _print_recommendations(summary)
    footer = _describe_run(results) if has_next_token else summary.remarks
    output.print_text("\n".join([*footer, f"Report: {directory / REPORT_FILE}"]))


def _print_section(columns: dict[str, list[str]], *paragraphs: Iterable[str]) -> None:
    caption = "\n\n".join(filter(None, map("\n".join, paragraphs)))
    output.print_table(list(columns), zip(*columns.values(), strict=True), f"{caption}\n")


def _print_verdicts(summary: Summary) -> None:
    results, rows = summary.results, summary.verdicts
    keys = [(row.concept, row.method) for row in rows]
    pair_counts = results.concepts.set_index("concept").pairs
    columns = {
        "concept": [row.concept for row in rows],
        "pairs": [str(pair_counts[row.concept]) for row in rows],
        "method": [row.method for row in rows],
        "shift": ["-" if math.isnan(row.shift) else f"{row.shift:.3g}" for row in rows],
        "held out": [str(row.target) for row in rows],
        "moved": [str(row.moved) for row in rows],
        "side effects / raw's": [str(row.ratio) for row in rows],
        "vs raw": [str(row.versus_raw) for row in rows],
    }
    if unchecked_splits := get_unchecked_splits(results):
        columns["split"] = ["unchecked" if key in unchecked_splits else "-" for key in keys]
    if FOUND_SHARE in results.matched:
        shares = results.matched.set_index(["concept", "method"])[FOUND_SHARE].dropna()
        columns["found share"] = [f"{shares[key]:.0%}" if key in shares else "-" for key in keys]
    # Constant columns go to the legend, so that the default table fits 80 columns.
    if len(set(columns["method"])) == 1:
        del columns["method"]
    if set(columns["shift"]) <= {"1", "-"}:
        del columns["shift"]
    _print_section(columns, summary.remarks, _list_verdict_legend(summary, columns))


def _list_verdict_legend(summary: Summary, columns: Collection[str]) -> Iterator[str]:
    if len(summary.candidates) == 1:
        yield f"Method: {summary.candidates[0]}."
    yield from _describe_methods(summary, [*summary.candidates, summary.reference])
    if "shift" in columns:
        effect = summary.results.manifest["settings"]["matched_effect"]
        yield (
            "Shift: the method's own strength. A vector is judged at 1. Any other edit is judged "
            f"where it moves held-out pairs by {effect:g} nats, if it can reach that."
        )
        yield "Held out: the change, at that shift, of pairs that the edit never saw, in nats."
    else:
        yield "Held out: the change, at a shift of 1, of pairs that the edit never saw, in nats."
    yield f"One nat multiplies the odds of a pair's second word over its first by {format_odds(1)}."
    yield "Moved: whether that change is clearly more than random directions make."
    if any(verdict.moved is Moved.NO for verdict in summary.verdicts):
        yield 'A "no" may only mean too few pairs to tell. The report gives the reason for each.'
    has_ratios = not all(math.isnan(verdict.ratio.value) for verdict in summary.verdicts)
    if has_ratios:
        yield (
            "Side effects: how far all other tokens move (off-target KL), as a multiple of how far "
            "they move under the reference, at equal held-out effect. Below 1 is better."
        )
    if has_ratios or "found share" in columns:
        yield summary.off_target_caveat
    yield "Brackets are 95% intervals."


def _print_recommendations(summary: Summary) -> None:
    entries = summary.recommendations
    columns = {
        "concept": [entry.row.concept for entry in entries],
        "method": [entry.method_label for entry in entries],
        "in text": [entry.verdict_label for entry in entries],
        "effect from": [format_number(entry.row.unedited_effect) for entry in entries],
        "to": [str(Estimate.from_row(entry.row, "effect")) for entry in entries],
    }
    if any(entry.words for entry in entries):
        columns["words"] = [entry.words or "-" for entry in entries]
    if summary.results.recommendations[VERSUS_PROMPT].notna().any():
        columns["versus prompt"] = [str(Estimate.from_row(e.row, VERSUS_PROMPT)) for e in entries]
    reasons = (
        (entry.row.concept, entry.row.method, entry.reason)
        for entry in entries
        if entry.row.role != Role.CONTROL
    )
    remarks = merge_remarks(reasons, len(set(columns["concept"])))
    _print_section(columns, remarks, _list_text_legend(summary, columns), [summary.rule_warning])


def _list_text_legend(summary: Summary, columns: Collection[str]) -> Iterator[str]:
    results = summary.results
    methods = results.recommendations.method
    yield from _describe_methods(summary, methods[~methods.isin(results.summary.method)].unique())
    yield "In text: the shift with the strongest effect on fluent text, chosen on half the prompts."
    yield f"Effect: the {summary.effect_name} without and with that shift, on the other half."
    effect = results.manifest["generation"]["effect"]
    if effect == ON_TARGET:
        yield "On target: with more held-out words of the intended side than of the other."
    elif effect in WORD_SHARES:
        yield "Hi is a pair's second word, and lo its first."
    if "words" in columns:
        yield "Words: how many held-out words of the intended side those texts hold."
    if "versus prompt" in columns:
        yield "Versus prompt: that effect less the effect of the instruction alone."
    yield summary.generation_settings


def _describe_methods(summary: Summary, names: Iterable[str | None]) -> list[str]:
    return [
        f"The method {name} is {summary.built_in_methods[name].description}."
        for name in names
        if name in summary.built_in_methods
    ]


def _describe_run(results: Results) -> Iterator[str]:
    manifest = results.manifest
    counts, check = manifest["contexts"], manifest["live_check"]
    yield (
        f"{manifest['conditions']:,} edits in all, on {counts['used']:,} contexts "
        f"({counts['truncated']} truncated, {counts['stripped']} stripped of trailing spaces); "
        f"{format_count(len(results.dropped), 'pair')} dropped, listed in the report."
    )
    yield (
        f"Check passed: in {manifest['model']['dtype']}, real hooks gave the computed effects to "
        f"within {check['max_difference']:.2g} nats."
    )
    if "notice" in manifest:
        yield manifest["notice"]
