"""Matplotlib building blocks for the plots: styles, labels, panels, curves and heatmaps."""

import math
import textwrap
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import cycle
from typing import Any
from unicodedata import east_asian_width

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.font_manager import get_font_names
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from geomhooks.core.display import escape_control_characters
from geomhooks.results.schema import Role

Styles = dict[str, dict[str, Any]]  # `Line2D` properties by method

# For scripts that DejaVu Sans lacks. Naming a font that isn't installed would log a warning.
_FALLBACK_FONTS = {"Noto Sans CJK JP", "Arial Unicode MS", "Microsoft YaHei", "Nirmala UI"}
_RC_PARAMS: Any = {
    "font.family": ["DejaVu Sans", *sorted(_FALLBACK_FONTS & set(get_font_names()))],
    "font.size": 8,
    "text.parse_math": False,
    "text.usetex": False,
    "axes.titlesize": 9,
    "axes.titley": 1,  # Automatic title placement measures every tick label, which is slow.
    "axes.grid": False,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.use_mathtext": False,
    "legend.frameon": False,
    "legend.columnspacing": 1,
    "lines.linewidth": 1.2,
    "lines.markersize": 3.5,
}
use_report_style = matplotlib.rc_context(_RC_PARAMS)  # A decorator that restores `rcParams`.

# The Okabe-Ito palette. Markers differ too, for greyscale print.
_DASHED = {"linestyle": "--", "linewidth": 0.8, "markerfacecolor": "white"}
_METHOD_STYLES: Styles = {
    "metric": {"color": "#0072B2", "marker": "o", "zorder": 4},
    "random": {"color": "#222222", "marker": "v", **_DASHED},
    "random_layers": {"color": "#777777", "marker": "s", **_DASHED},
    "shuffled": {"color": "#999999", "marker": "D", **_DASHED},
    "rotated": {"color": "#666666", "marker": "^", **_DASHED},
}
_ROLE_STYLES: Styles = {
    Role.REFERENCE: {"color": "#D55E00", "marker": "s", "zorder": 3},
    Role.CONTROL: {"color": "#444444", "marker": "o", **_DASHED},
}
REFERENCE_LINE_STYLE: dict[str, Any] = {"color": "#999999", "linewidth": 0.6, "zorder": 1}
_CANDIDATE_COLORS = ("#009E73", "#CC79A7", "#E69F00", "#56B4E9")
_CANDIDATE_MARKERS = "PX*<>"
_CHARACTER_WIDTH, _LINE_HEIGHT, _LEGEND_HANDLE_WIDTH = 0.07, 0.17, 0.4  # inches
_MAX_ANNOTATED_SIZE = 20  # A larger heatmap gets dots in place of numbers.


def assign_styles(roles: Mapping[str, Role]) -> Styles:
    """Returns a style for each method that is not a baseline."""
    colors, markers, styles = cycle(_CANDIDATE_COLORS), cycle(_CANDIDATE_MARKERS), {}
    for method, role in roles.items():
        if style := _METHOD_STYLES.get(method) or _ROLE_STYLES.get(role):
            styles[method] = style
        elif role is Role.CANDIDATE:
            styles[method] = {"color": next(colors), "marker": next(markers), "zorder": 3}
    return styles


def _count_columns(text: str) -> int:
    return sum(2 if east_asian_width(character) in "WF" else 1 for character in text)


def format_label(name: str, max_columns: int = 36) -> str:
    """Escapes `name`, and elides the middle of a long one, since names often differ at the end."""
    text = label = escape_control_characters(name)
    kept_count = max_columns // 2
    while _count_columns(label) > max_columns:
        label, kept_count = f"{text[:kept_count]}…{text[-kept_count:]}", kept_count - 1
    return label


def estimate_width(labels: Iterable[str]) -> float:
    """Estimates the width of the longest label, in inches."""
    return _CHARACTER_WIDTH * max(map(_count_columns, labels), default=0)


def create_figure(
    width: float, height: float, styles: Styles, note: str = "", layout: Any = "constrained"
) -> Figure:
    """Creates a figure with `width` by `height` inches for axes, plus a legend and a `note`."""
    labels = [format_label(method) for method in styles]
    column_count = max(1, int(width / (estimate_width(labels) + _LEGEND_HANDLE_WIDTH)))
    note_lines = textwrap.wrap(note, int(width / _CHARACTER_WIDTH))
    line_count = math.ceil(len(labels) / column_count) + len(note_lines)
    figure = Figure((width, height + _LINE_HEIGHT * line_count), layout=layout)
    if styles:
        handles = [Line2D([], [], **style) for style in styles.values()]
        figure.legend(handles, labels, loc="outside upper center", ncols=column_count)
    if note:
        figure.supxlabel("\n".join(note_lines), size="medium", color="#444444")
    return figure


def set_log_ticks(axis: Axis) -> None:
    low, high = axis.get_view_interval()
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 400 * low else (1,), numticks=6))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter("{x:g}")  # The default formatter writes mathtext.


def draw_curves(ax: Axes, table: pd.DataFrame, x: str, y: str, styles: Styles) -> None:
    """Draws each method's rows in order, with error bars for the columns that have bounds."""
    for method, style in styles.items():
        rows = table[table.method == method]
        xs, ys = rows[x].to_numpy(float), rows[y].to_numpy(float)
        # A segment across zero shift would show values that were not measured.
        breaks = np.flatnonzero(np.diff(rows["shift"].to_numpy() < 0)) + 1
        ax.plot(np.insert(xs, breaks, np.nan), np.insert(ys, breaks, np.nan), label=method, **style)
        for column, positions, draw_bars in ((x, ys, ax.hlines), (y, xs, ax.vlines)):
            if f"{column}_low" in rows:
                low, high = rows[f"{column}_low"].to_numpy(), rows[f"{column}_high"].to_numpy()
                zorder = style.get("zorder", 2)
                draw_bars(positions, low, high, colors=style["color"], lw=0.8, zorder=zorder)


def draw_panel(
    ax: Axes, rows: pd.DataFrame, x: str, y: str, styles: Styles, baselines: Collection[str] = ()
) -> None:
    """Draws the curves of the methods in `rows`, and the first of `baselines` as a level."""
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    rows, methods = rows.sort_values("shift", kind="stable"), set(rows.method)
    draw_curves(ax, rows, x, y, {m: style for m, style in styles.items() if m in methods})
    if not ax.lines:
        ax.text(0.5, 0.6, "not measured", transform=ax.transAxes, ha="center", color="#666666")
    for _, row in rows[rows.method.isin(baselines)].head(1).iterrows():
        ax.axhline(row[y], label=row.method, **REFERENCE_LINE_STYLE)


def draw_panel_grid(
    panels: Mapping[str, pd.DataFrame],
    x: str,
    y: str,
    styles: Styles,
    baselines: Collection[str],
    note: str,
    **axes_properties: Any,
) -> Figure:
    """Draws the curves of each `title: rows` in `panels`, on axes with equal limits."""
    column_count = min(5, math.ceil(math.sqrt(len(panels))))
    row_count = math.ceil(len(panels) / column_count)
    figure = create_figure(3.6 + 1.2 * column_count, 1.3 + 1.7 * row_count, styles, note)
    grid = figure.add_gridspec(row_count, column_count)
    for index, (title, rows) in enumerate(panels.items()):
        ax = figure.add_subplot(grid[index], title=format_label(title, 24), **axes_properties)
        draw_panel(ax, rows, x, y, styles, baselines)
        if ax.lines:
            ax.axvline(0, **REFERENCE_LINE_STYLE)
        if index % column_count:
            ax.set_ylabel("")
            ax.tick_params(labelleft=False)
        if index + column_count < len(panels):
            ax.set_xlabel("")
            ax.tick_params(labelbottom=False)
    # The limits are set once, because shared axes take time quadratic in their number.
    non_empty = [ax for ax in figure.axes if ax.lines] or figure.axes
    lefts, rights, bottoms, tops = zip(*(ax.axis() for ax in non_empty), strict=True)
    for ax in figure.axes:
        ax.axis((min(lefts), max(rights), min(bottoms), max(tops)))
        if ax.get_yscale() == "log":
            set_log_ticks(ax.yaxis)
    return figure


def draw_heatmaps(
    names: Sequence[str],
    panels: dict[str, tuple[np.ndarray, np.ndarray]],
    colorbar_label: str,
    mask_description: str,
    xlabel: str = "",
    ylabel: str = "",
) -> Figure:
    """Draws a heatmap for each `title: (values, mask)` in `panels`, and marks the masked cells."""
    labels, size = [format_label(name) for name in names], len(names)
    is_annotated = size <= _MAX_ANNOTATED_SIZE
    side = max(1.7, size * (0.28 if is_annotated else 0.15))
    margin = estimate_width(labels) + 0.5
    row_count, column_count = (1, len(panels)) if side < 4.5 else (len(panels), 1)
    note = f"{'Numbers' if is_annotated else 'Dots'} mark {mask_description}"
    width = max(4, column_count * (side + margin / 2) + margin / 2 + 1)
    figure = create_figure(width, row_count * (side + margin), {}, note, layout="compressed")
    axes = figure.subplots(row_count, column_count, sharey=True, squeeze=False).ravel()
    # The diagonal sets the scale, so that the figures of different methods are comparable.
    magnitudes = np.abs([values for values, _ in panels.values()])
    diagonals = magnitudes.diagonal(axis1=1, axis2=2)
    limit = diagonals[np.isfinite(diagonals)].max(initial=1).round()
    colormap = matplotlib.colormaps["RdBu_r"].with_extremes(bad="#BBBBBB")
    for ax, (title, (values, mask)) in zip(axes, panels.items(), strict=True):
        image = ax.imshow(
            values, colormap, vmin=-limit, vmax=limit, interpolation="none", origin="upper"
        )
        ax.set(title=title, xlabel=xlabel, ylabel=ylabel, frame_on=False)
        ax.set_xticks(range(size), labels, rotation_mode="xtick")
        ax.set_yticks(range(size), labels)
        ax.tick_params(length=0)
        ax.tick_params("x", labelrotation=45 if is_annotated else 90)
        ys, xs = mask.nonzero()
        colors = np.where(np.abs(values[mask]) > 0.6 * limit, "white", "black")
        if not is_annotated:
            ax.scatter(xs, ys, s=4, c=colors, linewidths=0)
            continue
        font = {"size": 6.5 if size > 4 else 8, "ha": "center", "va": "center", "in_layout": False}
        for x, y, value, color in zip(xs, ys, values[mask], colors, strict=True):
            text = f"{value:.2f}".replace("0.", ".") if abs(value) < 9.9 else f"{value:.0f}"
            ax.text(x, y, text, color=color, **font)
    bar_height = min(1, 2.5 / side)
    bounds = (1 + 0.15 / side, 1 - bar_height, 0.12 / side, bar_height)
    extend = "both" if (magnitudes > limit + 1e-6).any() else "neither"
    figure.colorbar(
        image, axes[column_count - 1].inset_axes(bounds), label=colorbar_label, extend=extend
    )
    return figure
