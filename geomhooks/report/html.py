"""The HTML report: one file, with no script and nothing to fetch."""

import io
import math
import re
import warnings
from collections.abc import Iterator
from functools import cache
from itertools import islice
from typing import Any, NamedTuple

import matplotlib
import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from geomhooks.core.display import escape_control_characters, format_value
from geomhooks.core.files import PathLike, append_checksum, write_atomically
from geomhooks.report import plots
from geomhooks.report.messages import Estimate, format_odds
from geomhooks.report.summary import Recommendation, Summary, get_confirmed_shifts
from geomhooks.report.verdicts import Moved, Verdict
from geomhooks.results.results import Results
from geomhooks.results.schema import REPORTING, Role, TextVerdict

# With more concepts, a figure for each would take most of a minute and many megabytes.
_MAX_PLOTTED_CONCEPTS = 30
_SAMPLE_PROMPT_COUNT = 5
_OVERVIEW_TOKEN_COUNT = 3
# A fixed salt makes the output deterministic.
_SVG_PARAMS: Any = {"svg.fonttype": "none", "svg.image_inline": True, "svg.hashsalt": "geomhooks"}


class _Example(NamedTuple):
    """A context, with its continuation or its top tokens before and after an edit."""

    context: str
    before: list[str]
    after: list[str]
    method: str
    shift: float


class _Outcome(NamedTuple):
    """A row of the overview: a concept's best `method`, or the `reason` that it has none."""

    concept: str
    verdict: str
    in_text: bool = False
    method: str = ""
    shift: float = math.nan
    example: _Example | None = None
    reason: str = ""


def write_report(results: Results, path: PathLike) -> None:
    """Writes the verdicts, figures, examples and provenance as one page that works offline.

    Args:
        results: From `Experiment.run` or `Results.load`.
        path: The HTML file to write. A failure leaves an earlier one as it was.

    Example:
        >>> import pathlib, tempfile
        >>> from geomhooks import Experiment
        >>> from geomhooks.models.synthetic import planted
        >>> model, concepts, contexts = planted()
        >>> results = Experiment(concepts, contexts[:16], shifts=[2]).run(model)
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     write_report(results, page := pathlib.Path(directory, "report.html"))
        ...     "moved: yes" in page.read_text("utf-8")
        True
    """
    write_page(Summary(results), path)


def write_page(summary: Summary, path: PathLike) -> None:
    template = _create_environment().get_template("report.html")
    page = template.render(
        summary=summary,
        results=summary.results,
        outcomes=_list_outcomes(summary),
        has_concept_figures=len(summary.results.concepts) <= _MAX_PLOTTED_CONCEPTS,
    )
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(page, "utf-8")
        append_checksum(temporary_path)


@cache
def _create_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("geomhooks.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        # Markup comes from the templates. Any other value may contain control characters.
        finalize=lambda value: (
            value if hasattr(value, "__html__") else escape_control_characters(format_value(value))
        ),
    )
    environment.globals |= {
        "plots": plots,
        "get_confirmed_shifts": get_confirmed_shifts,
        "list_text_samples": _list_text_samples,
        "list_token_examples": _list_token_examples,
    }
    environment.filters |= {"svg": _render_svg, "estimate": Estimate.from_row, "odds": format_odds}
    environment.tests["missing"] = pd.isna
    return environment


def _render_svg(figure: Figure) -> str:
    """Renders inline SVG with real text, for which a browser has more fonts than matplotlib."""
    buffer = io.StringIO()
    with matplotlib.rc_context(_SVG_PARAMS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(buffer, format="svg")
    svg = buffer.getvalue()
    # The metadata has a timestamp, and group IDs would repeat across figures.
    return re.sub(r'(?s)<metadata>.*?</metadata>|(?<=<g) id="[^"]*"', "", svg[svg.index("<svg") :])


def _list_outcomes(summary: Summary) -> list[_Outcome]:
    """Returns an outcome for each concept. Those judged on generated text come first."""
    results, outcomes = summary.results, []
    tested = [entry for entry in summary.recommendations if entry.row.role != Role.CONTROL]
    concepts = (
        *(entry.row.concept for entry in tested),
        *results.concepts.concept,
        *results.text_summary.concept,
        *summary.dropped_concepts,
    )
    for concept in dict.fromkeys(concepts):
        if recommendations := [entry for entry in tested if entry.row.concept == concept]:
            outcomes.append(_select_text_outcome(results, recommendations))
        elif verdicts := [verdict for verdict in summary.verdicts if verdict.concept == concept]:
            outcomes.append(_select_token_outcome(results, verdicts))
        else:
            outcomes.append(_Outcome(concept, Moved.UNTESTED))
    return outcomes


def _select_text_outcome(results: Results, recommendations: list[Recommendation]) -> _Outcome:
    """Selects the largest effect among the methods that work, or else among all."""

    def get_rank(entry: Recommendation) -> tuple[bool, float]:
        change = entry.row.effect_change
        return entry.row.verdict == TextVerdict.WORKS, -1 if pd.isna(change) else abs(change)

    best = max(recommendations, key=get_rank)
    row, texts = best.row, _select_texts(results, best.row.concept)
    edited, shift = texts[texts.method == row.method], row["shift"]
    if pd.isna(shift):
        shift = edited["shift"].max() if row.towards == "hi" else edited["shift"].min()
    edited = edited[edited["shift"] == shift].sort_values("kl", kind="stable")
    median = edited.iloc[len(edited) // 2]
    unedited = texts.text[texts.prompt_id == median.prompt_id].iloc[0]
    example = _Example(median.prompt, [unedited], [median.text], row.method, shift)
    if row.verdict == TextVerdict.WORKS:
        return _Outcome(row.concept, row.verdict, True, row.method, shift, example)
    reason = f"{row.method}: {best.reason}"
    return _Outcome(row.concept, row.verdict, True, example=example, reason=reason)


def _select_token_outcome(results: Results, verdicts: list[Verdict]) -> _Outcome:
    """Selects the least off-target KL among the methods that moved the concept."""
    best = min(verdicts, key=lambda verdict: list(Moved).index(verdict.moved))
    concept, method, shift = best.concept, best.method, best.shift
    if best.moved is not Moved.YES:
        no_effect = "Its held-out pairs did not clearly move more than by chance."
        reason = no_effect if best.moved is Moved.NO else best.shortage
        return _Outcome(concept, best.moved, reason=reason)
    methods = [verdict.method for verdict in verdicts if verdict.moved is Moved.YES]
    matched = results.matched
    matched = matched[(matched.concept == concept) & matched.method.isin(methods)]
    if not matched.empty:
        row = matched.sort_values("off_target_kl", kind="stable").iloc[0]
        method, shift = row.method, row["shift"]
    example = None
    for context, unedited, edited in islice(_list_token_examples(results, concept), 1):
        if (rows := edited.get(method)) is not None:
            before, after = (list(top.token[:_OVERVIEW_TOKEN_COUNT]) for top in (unedited, rows))
            example = _Example(context, before, after, method, rows["shift"].iloc[0])
    return _Outcome(concept, Moved.YES, False, method, shift, example)


def _list_token_examples(
    results: Results, concept: str
) -> Iterator[tuple[str, pd.DataFrame, dict[str, pd.DataFrame]]]:
    """Yields each context of `examples`, with its unedited rows and each method's rows."""
    table = results.examples[results.examples.concept == concept]
    if table.empty:
        return
    # Two contexts can have the same text, so each is identified by its first unedited row.
    is_first_row = (table.method == table.method.iloc[0]) & (table["rank"] == 1)
    for _, rows in table.groupby(is_first_row.cumsum()):
        (_, before), *after = rows.groupby("method", sort=False)
        yield rows.context.iloc[0], before, dict(after)


def _list_text_samples(results: Results, concept: str) -> Iterator[tuple[str, str, pd.DataFrame]]:
    """Yields the first prompts, each with its unedited text and its texts by shift and method."""
    texts, summary = _select_texts(results, concept), results.text_summary
    baselines = summary.method[summary.role == Role.BASELINE]
    # Prompt IDs are in hash order, so the selection does not depend on the generated text.
    for prompt_id in sorted(set(texts.prompt_id))[:_SAMPLE_PROMPT_COUNT]:
        rows = texts[texts.prompt_id == prompt_id]
        edited = rows[~rows.method.isin(baselines)]
        table = edited.pivot(index="shift", columns="method", values="text")
        yield rows.prompt.iloc[0], rows.text.iloc[0], table[edited.method.unique()]


def _select_texts(results: Results, concept: str) -> pd.DataFrame:
    """Selects one text for each prompt and condition, from the reporting half if it has any."""
    texts = results.texts[(results.texts.concept == concept) & (results.texts["copy"] == 0)]
    return texts[texts.half == REPORTING] if (texts.half == REPORTING).any() else texts
