"""The `objectives` command, which summarizes a reward head and tests pushes on texts."""

__lazy_modules__ = [
    "geomhooks",
    "geomhooks.analysis.reward_interventions",
    "geomhooks.analysis.reward_scores",
    "geomhooks.report.messages",
    "geomhooks.report.plots",
    "pandas",
]

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import pandas as pd
import typer

from geomhooks import MultiObjectiveGeometry, read_contexts
from geomhooks.analysis.reward_interventions import (
    NOOP,
    PUSH,
    RANDOM,
    RANDOM_IN_HEAD,
    plan_pushes,
    tabulate_push_effects,
)
from geomhooks.analysis.reward_scores import RewardScorer, tabulate_correlations
from geomhooks.cli import options, output
from geomhooks.core.errors import GeometryError, format_list
from geomhooks.core.files import append_checksum, has_valid_checksum, write_atomically
from geomhooks.report.messages import Estimate, format_number
from geomhooks.report.plots import objective_heatmap

_MAX_DEFAULT_PUSH_COUNT = 20  # The cost is quadratic in the number of objectives.
_MEASURE_LEGENDS = {
    "score": "Score: its mean over {scored}s. Every change is true by construction, and the same "
    "on any text.",
    "probability": "Probability: the mean over {scored}s of the scores' {probability} "
    "(--probability).",
    "confidence": "Confidence: the same, over only the {scored}s for which the unedited model "
    "chose that objective.",
    "share": "Share: the fraction of {scored}s for which the model chooses that objective.",
}
_PushOption = partial(typer.Option, rich_help_panel="Pushing objectives, with --texts")


def inspect_objectives(
    model_name: options.Model,
    out: Annotated[Path, typer.Option(help="The heatmap: png, svg or pdf.")] = Path(
        "objectives.png"
    ),
    tensor: Annotated[str | None, typer.Option(help="The head's tensor, if unclear.")] = None,
    effective: Annotated[
        bool, typer.Option("--effective", help="Apply ArmoRM's transform.")
    ] = False,
    threshold: Annotated[float, typer.Option(help="Cosines below this conflict.")] = 0.0,
    texts: Annotated[
        Path | None, typer.Option(help="Also correlate the scores, and test pushes, on these.")
    ] = None,
    push: Annotated[
        list[str] | None, _PushOption(help="An objective to push. Repeatable. By default, each.")
    ] = None,
    hold: Annotated[
        list[str] | None, _PushOption(help="An objective whose score must stay. Repeatable.")
    ] = None,
    shifts: Annotated[
        str | None, _PushOption(help="Changes of the score, with commas between. By default, 1.")
    ] = None,
    probability: Annotated[
        Literal["auto", "softmax", "sigmoid", "none"],
        _PushOption(help="How scores become probabilities. auto asks the model."),
    ] = "auto",
    seed: Annotated[int, typer.Option(min=0, help="Seeds the pushes' controls and intervals.")] = 0,
    column: options.Column = None,
    text_header: options.TextHeader = None,
    text_encoding: options.TextEncoding = "utf-8",
    revision: options.Revision = None,
    device: options.Device = "auto",
    device_map: options.DeviceMap = None,
    dtype: options.Dtype = "float32",
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Summarize a reward head's objectives from its checkpoint, and write their heatmap."""
    if out.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise GeometryError(f"--out must end in .png, .svg or .pdf, not {out.name!r}.")
    _require_replaceable(out, overwrite)
    has_push_options = bool(push or hold or shifts or probability != "auto")
    if has_push_options and texts is None:
        raise GeometryError("A push is tested on your texts. Add --texts FILE.")
    shift_values = options.parse_shifts("1" if shifts is None else shifts)
    contexts = texts and read_contexts(
        texts, column=column, header=text_header, encoding=text_encoding
    )

    geometry = MultiObjectiveGeometry.from_checkpoint(
        model_name, tensor=tensor, effective=effective, threshold=threshold, revision=revision
    )
    correlations = effects = None
    if contexts:
        pushes = []
        if has_push_options or geometry.n_objectives <= _MAX_DEFAULT_PUSH_COUNT:
            pushes = plan_pushes(geometry, push or None, shift_values, hold or ())
        model, tokenizer = options.load_pretrained(
            model_name, revision, device, device_map, dtype, classifier=True
        )
        scorer = RewardScorer(model, geometry, tokenizer, "objectives")
        scores = scorer.score(contexts)
        correlations = tabulate_correlations(geometry, scores)
        if pushes:
            effects = tabulate_push_effects(pushes, scorer, scores, probability, seed)
    with write_atomically(out) as path:
        objective_heatmap(geometry).savefig(path, dpi=150)
        append_checksum(path)
        _require_replaceable(out, overwrite)  # It may have been created while the model ran.
    if as_json:
        matrix = {"names": geometry.names, "cosine_matrix": geometry.cosine_matrix.tolist()}
        pushed = {"pushes": effects, "about_pushes": None if effects is None else effects.attrs}
        output.print_json(**geometry.describe(), **matrix, measured=correlations, **pushed)
        return
    properties = geometry.describe()
    caption = f"{properties.pop('verdict')}\n{properties.pop('caveat')}\n"
    output.print_table(("", ""), list(properties.items()), caption)
    if correlations is not None:
        _print_correlations(correlations)
    if effects is not None:
        _print_pushes(effects, show_all=bool(push))
    elif contexts:
        print(f"To test a push on a head of {geometry.n_objectives} objectives, add --push NAME.")
    output.print_text(f"Heatmap: {out}")


def _require_replaceable(path: Path, overwrite: bool) -> None:
    if not os.path.lexists(path):
        return
    if not has_valid_checksum(path):
        raise GeometryError(
            f"Can't replace {path}: not written by this release of geomhooks, or changed "
            "since. Move it away, or choose another --out."
        )
    if not overwrite:
        raise GeometryError(f"{path} exists. Choose another --out, or pass --overwrite.")


def _print_correlations(table: pd.DataFrame) -> None:
    rows = []
    for _, row in table.iterrows():
        # Three decimals, since a classifier's scores often correlate by more than 0.99.
        value, low, high = estimate = Estimate.from_row(row, "correlation")
        text = f"{value:.3f} [{low:.3f}, {high:.3f}]" if estimate.has_interval else str(estimate)
        rows.append((row.objective, row.other, format_number(row.cosine), f"{row.z:.1f}", text))
    caption = f"Correlation: of {table.n[0]:,} scores. Brackets are 95% intervals over texts.\n"
    output.print_table(("objective", "other", "cosine", "z", "correlation"), rows, caption)


def _print_pushes(table: pd.DataFrame, show_all: bool) -> None:
    """Prints a table for each measure. Unless `show_all`, it has two rows for each push."""
    for measure in (name for name in _MEASURE_LEGENDS if name in table):
        headers = ("push", "objective", measure, "pushed", "change", "random", "in head")
        caption = _MEASURE_LEGENDS[measure].format(**table.attrs)
        output.print_table(headers, _format_push_rows(table, measure, show_all), f"{caption}\n")
    output.print_text("\n".join(_list_push_legend(table, show_all)))


def _format_push_rows(table: pd.DataFrame, measure: str, show_all: bool) -> Iterator[tuple]:
    for (push, shift), rows in table.groupby(["push", "shift"], sort=False):
        by_method = {name: part.set_index("objective") for name, part in rows.groupby("method")}
        pushed = by_method[PUSH]
        magnitudes = pushed[f"{measure}_change"].abs().dropna()  # NaN where it is never chosen.
        names = magnitudes.index
        if not show_all:
            most_moved = magnitudes.drop(push, errors="ignore").nlargest(1).index
            names = names[names.isin([push, *most_moved])]
        for name in names:
            row = pushed.loc[name]
            limits = [by_method[m].at[name, f"{measure}_reach"] for m in (RANDOM, RANDOM_IN_HEAD)]
            yield (
                f"{push} {shift:+g}",
                f"{name} (held)" if row.role == "held" else name,
                format_number(by_method[NOOP].at[name, measure]),
                *_format_value_and_change(row, measure),
                *(f"±{format_number(limit)}" for limit in limits),
            )


def _format_value_and_change(row: pd.Series, measure: str) -> tuple[str, str]:
    if measure == "score":  # Its change is exact, so only its level has an interval.
        return str(Estimate.from_row(row, measure)), format_number(row.score_change)
    mark = " *" if row.sign_by_construction else ""
    return format_number(row[measure]), f"{Estimate.from_row(row, f'{measure}_change')}{mark}"


def _list_push_legend(table: pd.DataFrame, show_all: bool) -> Iterator[str]:
    counts, check = table.attrs["texts"], table.attrs["live_check"]
    yield "Each measure is given under the no-op, and then under the push."
    yield "Brackets are 95% intervals over texts."
    if held := list(table.objective[table.role == "held"].unique()):
        yield f"Every push holds the scores of {format_list(held)}."
    if not show_all:
        yield "Shown: the pushed objective, and the other that moved most. --push NAME shows all."
    yield "Random: 95% of random edits of the push's length change the measure by less than this."
    yield "In head: the same for random edits within the span of the head's rows, as a push is."
    if "probability" in table:
        yield "* The sign is true by construction. Only the size is evidence."
    else:
        yield "The scores are not read as probabilities, so no change here is evidence."
    yield (
        f"{counts['used']:,} texts ({counts['distinct']:,} different, {counts['truncated']} "
        f"truncated). The live hook differs from the computed scores by up to "
        f"{check['max_difference']:.2g}."
    )
