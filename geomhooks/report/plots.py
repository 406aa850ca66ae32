"""The plots. Each returns a new matplotlib `Figure`, made without pyplot."""

__lazy_modules__ = ["geomhooks.rewards"]

import math
from collections.abc import Collection, Sequence
from itertools import product

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from geomhooks.core.errors import GeometryError, format_list
from geomhooks.report.drawing import (
    REFERENCE_LINE_STYLE,
    Styles,
    assign_styles,
    create_figure,
    draw_curves,
    draw_heatmaps,
    draw_panel,
    draw_panel_grid,
    estimate_width,
    format_label,
    set_log_ticks,
    use_report_style,
)
from geomhooks.report.messages import join_names
from geomhooks.report.summary import get_confirmed_shifts
from geomhooks.report.verdicts import (
    RATIO_COLUMN,
    Moved,
    Verdict,
    compute_verdicts,
    excludes_zero,
    get_reference,
    get_roles,
    list_methods,
)
from geomhooks.results import schema
from geomhooks.results.results import Results
from geomhooks.results.schema import Role
from geomhooks.rewards import MultiObjectiveGeometry

_SUMMARY_LABELS = {
    "target": "Held-out effect (nats)",
    "off_target": "Effect on others (nats)",
    "kl": "KL (nats)",
    "off_target_kl": "Off-target KL (nats)",
    "target_ratio": "Share of hi in held-out pairs",
    "mass": "P(lo) + P(hi)",
    "flip_rate": "Share of top tokens changed",
}
_SHIFT_LABEL = "Shift (each method's units)"
FLUENCY_LABELS = {
    "perplexity_ratio": "Perplexity, as a multiple of the unedited",
    "repetition_change": "Repetition, minus the unedited",
}
_TEXT_EFFECT_LABELS = {
    schema.NET_GAIN: "Net gain in texts on target",
    schema.HI_SHARE: "Share of hi words",
    schema.EXPECTED_HI_SHARE: "Expected share of hi words",
}
_UNEDITED_STYLE = {"color": "black", "marker": "*", "markersize": 8, "linestyle": "", "zorder": 5}


@use_report_style
def dose_response(results: Results, column: str = "target") -> Figure:
    """Plots a column of `summary` against the shift, with intervals.

    Args:
        results: From `Experiment.run` or `Results.load`.
        column: `target`, `off_target`, `kl`, `off_target_kl`, `target_ratio`, `mass` or
            `flip_rate`.

    Returns:
        A figure with a panel for each concept.

    Example:
        >>> from geomhooks import Experiment
        >>> from geomhooks.models.synthetic import planted
        >>> model, concepts, contexts = planted()
        >>> results = Experiment(concepts, contexts[:16], shifts=[2]).run(model)
        >>> dose_response(results, "flip_rate").axes[0].get_title()
        'gender'
    """
    _require_choice("column", column, _SUMMARY_LABELS)
    return _plot_summary_grid(results, "shift", column)


@use_report_style
def kl_tradeoff(results: Results, column: str = "kl") -> Figure:
    """Plots a KL against the held-out effect. At equal effect, lower is better.

    `off_target_kl` counts a wanted change as damage if its words are not in the concept's list.

    Args:
        results: From `Experiment.run` or `Results.load`.
        column: `kl` or `off_target_kl`.

    Returns:
        A figure with a panel for each concept.

    Example:
        >>> from geomhooks import Experiment
        >>> from geomhooks.models.synthetic import planted
        >>> model, concepts, contexts = planted()
        >>> results = Experiment(concepts, contexts[:16], shifts=[2]).run(model)
        >>> len(kl_tradeoff(results).axes)
        4
    """
    _require_choice("column", column, ("kl", "off_target_kl"))
    return _plot_summary_grid(results, "target", column, yscale="log")


@use_report_style
def effect_matrix(results: Results, method: str | None = None) -> Figure:
    """Shows how steering each concept changes each concept's held-out gaps, at a shift of 1.

    Args:
        results: From `Experiment.run` or `Results.load`.
        method: Any method but a baseline. By default, the first candidate.

    Returns:
        A heatmap with a row for each steered concept and a column for each measured one.

    Example:
        >>> from geomhooks import Experiment
        >>> from geomhooks.models.synthetic import planted
        >>> model, concepts, contexts = planted()
        >>> results = Experiment(concepts, contexts[:16], shifts=[2]).run(model)
        >>> effect_matrix(results).axes[0].get_ylabel()
        'Steered concept'
    """
    measured = list(results.matrix.method.unique())
    candidates = [name for name in list_methods(results, Role.CANDIDATE) if name in measured]
    if method is None:
        if not candidates:
            raise GeometryError(f"No candidate was measured. Pass method=, one of {measured}.")
        method = candidates[0]
    _require_choice("method", method, measured)
    rows = results.matrix[results.matrix.method == method]
    values = _pivot_concepts(results, rows, "measured", "change")
    mask = _pivot_concepts(results, rows.assign(mask=excludes_zero(rows)), "measured", "mask") == 1
    # A user's edit may have any units, so it is rescaled by a power of ten.
    scale, largest = 1.0, np.abs(values.diagonal()[np.isfinite(values.diagonal())]).max(initial=0)
    if method in candidates and largest and not 0.3 <= largest < 100:
        scale = 10.0 ** math.floor(math.log10(largest / 0.3))
    note = "95% intervals that exclude 0."
    return draw_heatmaps(
        results.concepts.concept.tolist(),
        {format_label(method, 24): (values / scale, mask)},
        "Nats at a shift of 1" if scale == 1 else f"Nats × {scale:g}, at a shift of 1",
        f"{note} Grey is not measured." if np.isnan(values).any() else note,
        xlabel="Measured concept",
        ylabel="Steered concept",
    )


@use_report_style
def cosine_heatmaps(results: Results) -> Figure:
    """Shows the concepts' cosines under the metric and in the raw basis, each with its null.

    Args:
        results: From `Experiment.run` or `Results.load`.

    Returns:
        A figure with two heatmaps.

    Example:
        >>> from geomhooks import Experiment
        >>> from geomhooks.models.synthetic import planted
        >>> model, concepts, contexts = planted()
        >>> results = Experiment(concepts, contexts[:16], shifts=[2]).run(model)
        >>> cosine_heatmaps(results).axes[0].images[0].get_array().shape
        (4, 4)
    """
    panels = {}
    for null_column in results.cosines.filter(like="_null"):
        column, null = null_column.removesuffix("_null"), results.cosines[null_column].iloc[0]
        values = _pivot_concepts(results, results.cosines, "other", column)
        panels[f"{column} (null ±{null:.2g})"] = (values, np.abs(values) > null)
    note = "cosines beyond the null, which holds 95% of those between concepts of random pairs."
    return draw_heatmaps(results.concepts.concept.tolist(), panels, "Cosine", note)


@use_report_style
def objective_heatmap(geometry: MultiObjectiveGeometry) -> Figure:
    """Shows the cosines between a reward head's objectives, with their null.

    Args:
        geometry: A `MultiObjectiveGeometry`.

    Returns:
        A heatmap with a row and a column for each objective.

    Example:
        >>> import torch
        >>> from geomhooks import MultiObjectiveGeometry
        >>> geometry = MultiObjectiveGeometry(torch.eye(2, 100), ["helpful", "safe"])
        >>> objective_heatmap(geometry).axes[0].get_title()
        'Objectives (null ±0.2)'
    """
    values, null = np.array(geometry.cosine_matrix.tolist()), geometry.null_limit
    note = (
        "cosines beyond the null, which no cosine passes in 95% of random heads. Raw-basis "
        "and exploratory: not comparable between models, and no proof of a trade-off."
    )
    panels = {f"Objectives (null ±{null:.2g})": (values, np.abs(values) > null)}
    return draw_heatmaps(geometry.names, panels, "Cosine", note)


@use_report_style
def matched_ratios(results: Results) -> Figure:
    """Plots each method's off-target KL over the reference's, at equal held-out effect.

    That KL counts a wanted change as damage if its words are not in the concept's list.

    Args:
        results: From `Experiment.run` or `Results.load`.

    Returns:
        A forest plot with a row for each concept. Each candidate's verdict stands at the right.

    Example:
        >>> from geomhooks import Experiment
        >>> from geomhooks.models.synthetic import planted
        >>> model, concepts, contexts = planted()
        >>> results = Experiment(concepts, contexts[:16], shifts=[2]).run(model)
        >>> matched_ratios(results).axes[0].get_xscale()
        'log'
    """
    return plot_ratios(results, compute_verdicts(results))


@use_report_style
def effect_against_fluency(results: Results) -> Figure:
    """Plots the effect on generated text against its perplexity, and against its repetition.

    Args:
        results: From `Experiment.generate` or `Results.load`.

    Returns:
        A figure with a row of two panels for each concept.

    Example:
        >>> from geomhooks import Experiment
        >>> from geomhooks.models.synthetic import planted
        >>> model, concepts, contexts = planted()
        >>> experiment = Experiment(concepts, contexts[:16], methods=["metric"], shifts=[2])
        >>> len(effect_against_fluency(experiment.generate(model, only=["plural"])).axes)
        2
    """
    if results.text_summary.empty:
        raise GeometryError(
            "effect_against_fluency: these results hold no generated text. "
            "Use Experiment.generate, or geomhooks run --generate."
        )
    return plot_fluency(results, results.text_summary.concept.unique(), FLUENCY_LABELS)


@use_report_style
def layer_sweep(table: pd.DataFrame, column: str = "target") -> Figure:
    """Plots the effect of steering at each layer alone, with intervals.

    Args:
        table: From `Experiment.sweep_layers`.
        column: `target` or `kl`.

    Returns:
        A figure with a panel for each concept.

    Example:
        >>> from geomhooks import Experiment
        >>> from geomhooks.models.synthetic import planted
        >>> model, concepts, contexts = planted()
        >>> table = Experiment({"plural": concepts["plural"]}, contexts[:8]).sweep_layers(model)
        >>> layer_sweep(table).axes[0].get_xlabel()
        'Layer'
    """
    _require_choice("column", column, ("target", "kl"))
    styles = assign_styles(dict(zip(table.method, map(Role, table.role), strict=True)))
    panels = dict(list(_drop_non_finite(table, column).groupby("concept", sort=False)))
    note = f"At a shift of {table['shift'].iloc[0]:g}, with 95% intervals over contexts."
    labels = {"xlabel": "Layer", "ylabel": _SUMMARY_LABELS[column]}
    figure = draw_panel_grid(panels, "layer", column, styles, (), note, **labels)
    for ax in figure.axes:
        ax.locator_params("x", integer=True)
    return figure


@use_report_style
def plot_concept(results: Results, concept: str) -> Figure:
    """Plots one concept's response to the shift, without `target`, which is linear in it."""
    rows = results.summary[results.summary.concept == concept]
    styles, baselines = _select_styles(results, rows), list_methods(results, Role.BASELINE)
    # A page has up to 30 of these, and a layout engine would double their rendering time.
    figure = create_figure(5, 2.2, styles, layout="none")
    top = 2.05 / figure.get_figheight()  # The legend adds to the height.
    figure.subplots_adjust(left=0.1, bottom=0.2 * top, right=0.98, top=top, wspace=0.35)
    for ax, column in zip(figure.subplots(1, 2), ("target_ratio", "flip_rate"), strict=True):
        draw_panel(ax, _drop_non_finite(rows, column), "shift", column, styles, baselines)
        ax.axvline(0, **REFERENCE_LINE_STYLE)
        ax.set(
            xlabel="Shift", ylabel=_SUMMARY_LABELS[column], ylim=(-0.03, 1.03), yticks=[0, 0.5, 1]
        )
    return figure


@use_report_style
def plot_ratios(results: Results, verdicts: Sequence[Verdict], is_narrow: bool = False) -> Figure:
    """Draws `matched_ratios`. A narrow figure, for a phone, omits the verdicts."""
    concepts, reference = results.concepts.concept.tolist(), get_reference(results)
    rows = _drop_non_finite(results.matched, RATIO_COLUMN)
    without_ratio = [(v.concept, v.method) for v in verdicts if math.isnan(v.ratio.value)]
    is_hidden = rows.set_index(["concept", "method"]).index.isin(without_ratio)
    rows = rows[(rows.method != reference) & (rows[RATIO_COLUMN] > 0) & ~is_hidden]
    styles = _select_styles(results, rows)
    labels = [format_label(concept, 18 if is_narrow else 36) for concept in concepts]
    captions = {v: _format_caption(v) for v in verdicts if v.method and not is_narrow}
    effect = results.manifest["settings"]["matched_effect"]
    note = f"Lower is better. At an equal held-out effect of {effect:g} nats, with 95% intervals."
    if styles.keys() & list_methods(results, Role.CONTROL):
        note += " A hollow marker is a control, which gets no verdict."
    width = (3.3 if is_narrow else 4.6) + estimate_width(labels) + estimate_width(captions.values())
    height = 0.8 + max(0.6, len(concepts) * (0.1 + 0.12 * max(1, len(styles))))
    figure = create_figure(width, height, styles, note)
    ax = figure.subplots()

    # Each method has its own offset within a concept's row.
    offsets = dict(zip(styles, np.linspace(-0.5, 0.5, len(styles) + 2)[1:-1], strict=True))
    rows = rows.assign(y=rows.concept.map(concepts.index) + rows.method.map(offsets))
    markers = {method: style | {"linestyle": "none"} for method, style in styles.items()}
    draw_curves(ax, rows, RATIO_COLUMN, "y", markers)
    for verdict, caption in captions.items():
        y = concepts.index(verdict.concept) + offsets[verdict.method]
        ax.text(1.02, y, caption, transform=ax.get_yaxis_transform(), va="center", size=7)
    for index in range(0, len(concepts), 2):
        ax.axhspan(index - 0.5, index + 0.5, color="#F3F3F3", linewidth=0, zorder=0)
    ax.axvline(1, color="black", linewidth=0.8)
    ax.set_xscale("log")
    low, high = (0.1, 10) if rows.empty else ax.get_xlim()
    ax.set(xlim=(min(low, 0.4), max(high, 2.5)), ylim=(len(concepts) - 0.5, -0.5))
    set_log_ticks(ax.xaxis)
    ax.set_yticks(range(len(concepts)), labels)
    ax.tick_params("y", length=0)
    ax.set_xlabel(f"Off-target KL, as a multiple of {reference or 'the reference'}'s")
    ax.set_title(format_label(results.manifest["model"]["name"].rpartition("/")[2]))
    return figure


@use_report_style
def plot_fluency(results: Results, concepts: Collection[str], columns: Collection[str]) -> Figure:
    """Draws `effect_against_fluency` for `concepts`, with a panel for each of `columns`."""
    summary, config = results.text_summary, results.manifest["generation"]
    # The next-token methods come first, so that each has the same style in all figures.
    roles = get_roles(results) | dict(zip(summary.method, map(Role, summary.role), strict=True))
    styles = {m: style for m, style in assign_styles(roles).items() if m in summary.method.array}
    legend_styles = {summary.method.iloc[0]: _UNEDITED_STYLE} | styles
    note = (
        "On all prompts. Numbers are shifts, a ring marks a recommendation, and text in the shade "
        "is not fluent enough."
    )
    figure = create_figure(4 * len(columns), 2.9 * len(concepts), legend_styles, note)
    axes = figure.subplots(len(concepts), len(columns), squeeze=False).ravel()
    # The two signs of a shift have different targets, so only their gains share an origin.
    y = schema.NET_GAIN if config["effect"] == schema.ON_TARGET else config["effect"]
    ylabel = _TEXT_EFFECT_LABELS.get(y, format_label(y))
    for ax, (concept, x) in zip(axes, product(concepts, columns), strict=True):
        ax.set(title=format_label(concept), xlabel=FLUENCY_LABELS[x], ylabel=ylabel, ymargin=0.12)
        rows = _drop_non_finite(summary[summary.concept == concept], x, y)
        draw_panel(ax, rows, x, y, legend_styles)
        for error_bars in ax.collections:
            error_bars.set_alpha(0.3)  # Opaque bars would hide the curves.
        confirmed = get_confirmed_shifts(results, concept)
        for _, row in rows[rows.method.isin(styles)].iterrows():
            point, color = (row[x], row[y]), styles[row.method]["color"]
            label = f"{row['shift']:g}"
            ax.annotate(label, point, (4, 4), textcoords="offset points", color=color, size=7)
            if (row.method, row["shift"]) in confirmed:
                ax.scatter(*point, s=130, facecolors="none", edgecolors=color, zorder=6)
        if x.endswith("_ratio") and 0 < ax.dataLim.x0 < math.inf:
            ax.set_xscale("log")
            set_log_ticks(ax.xaxis)
        left, right = ax.set_xlim(ax.get_xlim())  # Fixed, so that the shade does not extend it.
        if (limit := config["limits"][x]) < right:
            ax.axvspan(max(left, limit), right, color="#F3E9E2", linewidth=0, zorder=0)
    return figure


def _plot_summary_grid(results: Results, x: str, y: str, yscale: str = "linear") -> Figure:
    """Plots two columns of `summary`, in a panel for each concept."""
    rows = _drop_non_finite(results.summary, x, y)
    baselines = list_methods(results, Role.BASELINE)
    if yscale == "log":
        rows, baselines = rows[rows[y] > 0], []
    styles, note = _select_styles(results, rows), ""
    if missing := [format_label(method) for method in styles if method not in rows.method.array]:
        note = f"No value of {join_names(missing)} can be drawn on these axes."
    panels = {concept: rows[rows.concept == concept] for concept in results.concepts.concept}
    labels = {"xlabel": _SUMMARY_LABELS.get(x, _SHIFT_LABEL), "ylabel": _SUMMARY_LABELS[y]}
    return draw_panel_grid(panels, x, y, styles, baselines, note, yscale=yscale, **labels)


def _select_styles(results: Results, rows: pd.DataFrame) -> Styles:
    """Selects the styles of all candidates, and of the other methods in `rows`."""
    methods = {*list_methods(results, Role.CANDIDATE), *rows.method}
    return {m: style for m, style in assign_styles(get_roles(results)).items() if m in methods}


def _drop_non_finite(table: pd.DataFrame, *columns: str) -> pd.DataFrame:
    return table[np.isfinite(table[list(columns)].to_numpy(float)).all(axis=1)]


def _pivot_concepts(results: Results, rows: pd.DataFrame, columns: str, values: str) -> np.ndarray:
    """Pivots `rows` to a square array, in the order of `results.concepts`."""
    names = results.concepts.concept
    table = rows.pivot(index="concept", columns=columns, values=values)
    return table.reindex(index=names, columns=names).to_numpy(float)


def _format_caption(verdict: Verdict) -> str:
    caption = f"{format_label(verdict.method, 24)}: {verdict.versus_raw}"
    return caption if verdict.moved is Moved.YES else f"{caption} (moved: {verdict.moved})"


def _require_choice(parameter: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise GeometryError(
            f"Can't plot the {parameter} {value!r}. Choose from {format_list(choices)}."
        )
