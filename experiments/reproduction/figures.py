"""The reproduction's figures: one panel a model."""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from experiments.reproduction import protocol
from experiments.reproduction.claims import Tables

# Okabe and Ito's colours, which stay apart under colour blindness.
BLUE, ORANGE, GREEN, GREY = "#0072B2", "#D55E00", "#009E73", "#888888"
METHODS = {"metric": BLUE, "raw": ORANGE, "rotated": GREEN}


def subspace(axes: Axes, table: pd.DataFrame) -> None:
    axes.axhspan(-1.96, 1.96, color=GREY, alpha=0.25, label="95% of random pairs")
    axes.scatter(table.pairs, table.projection / table.null_std, color=BLUE, label="a concept")
    axes.set(xlabel="usable pairs", ylabel="projection (null SDs)")


def orthogonality(axes: Axes, table: pd.DataFrame) -> None:
    overlap = table.concept.map(protocol.family) == table.other.map(protocol.family)
    for values, label, colour, style in [
        (table.causal[~overlap], "separable, causal", BLUE, "-"),
        (table.euclidean[~overlap], "separable, Euclidean", ORANGE, "-"),
        (table.rotated[~overlap], "separable, rotated", GREEN, "-"),
        (table.random_causal, "random pairs, causal", GREY, ":"),
        (table.causal[overlap], "overlapping, causal", BLUE, "--"),
    ]:
        axes.ecdf(values.abs(), label=label, color=colour, linestyle=style)
    axes.set(xlabel="absolute cosine", ylabel="cumulative share")


def measurement(axes: Axes, table: pd.DataFrame) -> None:
    language = table.concept.map(protocol.family) == "language"
    for rows, label, colour, size in [
        (table[~language], "unrelated concept", GREY, 12),
        (table[language & ~table.matching], "other language pair", ORANGE, 25),
        (table[table.matching], "matching concept", BLUE, 70),
    ]:
        axes.scatter(rows.contexts, rows.auroc, s=size, color=colour, label=label)
    axes.set(xlabel="paired contexts", ylabel="AUROC", ylim=(-0.03, 1.03))


def arrows(axes: Axes, table: pd.DataFrame) -> None:
    for method, rows in table.groupby("method"):
        start = np.zeros(len(rows))
        style = {"angles": "xy", "scale_units": "xy", "scale": 1, "width": 0.005, "alpha": 0.7}
        axes.quiver(start, start, rows.target, rows.off_target, color=METHODS[str(method)], **style)  # type: ignore[arg-type]
        axes.plot([], [], color=METHODS[str(method)], label=method)
    axes.update_datalim(table[["target", "off_target"]].to_numpy())
    axes.autoscale_view()
    axes.set(xlabel="target change (nats)", ylabel="off-target change (nats)")


def controlled(axes: Axes, table: pd.DataFrame) -> None:
    rows = table.query("method == 'metric'").dropna(subset="off_target_kl_vs_raw_low")
    rows = rows.sort_values("off_target_kl_vs_raw")
    if rows.empty:
        axes.text(0.5, 0.8, "no concept moved", ha="center", transform=axes.transAxes)
    axes.set_xticks([])
    rank = np.arange(1, len(rows) + 1)
    axes.vlines(
        rank, rows.off_target_kl_vs_raw_low, rows.off_target_kl_vs_raw_high, color=BLUE, alpha=0.5
    )
    axes.plot(
        rank, rows.off_target_kl_vs_raw, "o", color=BLUE, ms=4, label="a concept, 95% interval"
    )
    axes.axhline(1, color=ORANGE, label="raw direction")
    axes.set(
        xlabel="concepts, in order",
        ylabel="off-target KL, metric / raw",
        yscale="log",
        ylim=(0.005, 20),
    )


def verbs(axes: Axes, table: pd.DataFrame) -> None:
    for style, (concept, rows) in zip(("-", "--"), table.groupby("concept"), strict=True):
        for method, colour in METHODS.items():
            curve, label = rows[rows.method == method], f"{method}, {str(concept).split('_')[-1]}"
            axes.plot(curve.target_ratio, curve.off_target_kl, style, color=colour, label=label)
    axes.set(xlabel="target ratio", ylabel="off-target KL (nats)", yscale="log")


def _panels(table: pd.DataFrame, panel: Callable[[Axes, pd.DataFrame], None]) -> Figure:
    models = table.groupby("model", sort=False)
    rows, columns = math.ceil(len(models) / 3), min(3, len(models))
    figure = Figure((max(6, 3.5 * columns), 2.8 * rows + 0.5), layout="constrained")
    for number, (model, own) in enumerate(models, 1):
        axes = figure.add_subplot(rows, columns, number)
        panel(axes, own)
        axes.set_title(str(model))
        axes.spines[["top", "right"]].set_visible(False)
        if (number - 1) % columns:
            axes.set_ylabel("")
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )
    return figure


def draw(tables: Tables, out: Path) -> None:
    for panel in (subspace, orthogonality, measurement, arrows, controlled, verbs):
        _panels(tables[panel.__name__], panel).savefig(out / f"{panel.__name__}.png", dpi=90)
