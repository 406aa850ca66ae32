import io

import matplotlib
import numpy as np
import pytest
import torch
from matplotlib.text import Text
from numpy.testing import assert_allclose, assert_array_equal

from geomhooks import GeometryError, MultiObjectiveGeometry, report
from geomhooks.report.plots import plot_concept
from tests.report import planted

pytestmark = pytest.mark.filterwarnings("ignore:Glyph .* missing")
FIGURES = ["dose_response", "effect_matrix", "kl_tradeoff", "cosine_heatmaps", "matched_ratios"]


def get_line(ax, method):
    (line,) = (line for line in ax.lines if line.get_label() == method)
    return line


def list_texts(figure):
    return [text.get_text() for text in figure.findobj(Text)]


def has_bar(ax, start, end):
    bars = [bar for bars in ax.collections for bar in bars.get_segments() if len(bar) == 2]
    return any(np.allclose(bar, [start, end]) for bar in bars)


@pytest.mark.parametrize(
    ("name", "x", "y"),
    [
        ("dose_response", "shift", "target"),
        ("dose_response", "shift", "mass"),
        ("kl_tradeoff", "target", "kl"),
        ("kl_tradeoff", "target", "off_target_kl"),
    ],
)
def test_panels_plot_summary_columns(name, x, y):
    results = planted.run_standard()
    figure = getattr(report, name)(results, y)
    assert [ax.get_title() for ax in figure.axes] == ["first", "second", "noise"]
    assert len({ax.axis() for ax in figure.axes}) == 1
    for ax in figure.axes:
        concept_rows = results.summary[results.summary.concept == ax.get_title()]
        for method in ("metric", "raw", "random", "shuffled", "rotated"):
            rows = concept_rows[concept_rows.method == method]
            assert_array_equal(get_line(ax, method).get_xydata(), rows[[x, y]])
            assert ax.get_ylim()[0] < rows[y].min() and rows[y].max() < ax.get_ylim()[1]
            for _, row in rows.iterrows():
                assert has_bar(ax, (row[x], row[f"{y}_low"]), (row[x], row[f"{y}_high"]))
                if x == "target":
                    assert has_bar(ax, (row.target_low, row[y]), (row.target_high, row[y]))
        if x == "shift":
            assert get_line(ax, "unedited").get_ydata()[0] == concept_rows[y].iloc[0]


def test_concept_curves_plot_ratio_and_flip_rate():
    results = planted.run_standard()
    rows = results.summary.query("concept == 'second' and method == 'metric'")
    shares, flips = plot_concept(results, "second").axes
    assert_array_equal(get_line(shares, "metric").get_xydata(), rows[["shift", "target_ratio"]])
    assert_array_equal(get_line(flips, "metric").get_xydata(), rows[["shift", "flip_rate"]])


def test_lines_break_at_zero_and_empty_panels_are_labelled():
    axes = report.dose_response(planted.run_special_names(), "target").axes
    assert_array_equal(get_line(axes[0], "metric").get_xdata(), [-1, np.nan, 1, 2])
    assert "not measured" in list_texts(axes[-1])


def test_narrow_log_axis_has_ticks():
    (ax,) = report.kl_tradeoff(planted.run_experiment({"only": planted.pairs(0)}, shifts=[2])).axes
    low, high = ax.get_ylim()
    assert sum(low <= tick <= high for tick in ax.get_yticks()) >= 2


@pytest.mark.parametrize("method", ["metric", "raw"])
def test_effect_matrix_annotates_significant_cells(method):
    results = planted.run_standard()
    rows = results.matrix[results.matrix.method == method]
    ax = report.effect_matrix(results, method).axes[0]
    assert_array_equal(ax.images[0].get_array(), rows.change.to_numpy().reshape(3, 3))
    assert [label.get_text() for label in ax.get_yticklabels()] == ["first", "second", "noise"]
    numbered = {
        3 * t.get_position()[1] + t.get_position()[0]: float(t.get_text()) for t in ax.texts
    }
    clear = (rows.change_low * rows.change_high > 0).to_numpy()
    assert list(numbered) == np.flatnonzero(clear).tolist()
    assert_allclose(list(numbered.values()), rows.change[clear], atol=0.005)


def test_cosine_heatmaps_annotate_cells_beyond_null():
    results = planted.run_standard()
    for ax, kind in zip(report.cosine_heatmaps(results).axes, ("metric", "raw"), strict=True):
        values, null = results.cosines[kind], results.cosines[f"{kind}_null"][0]
        assert_array_equal(ax.images[0].get_array().ravel(), values)
        assert ax.images[0].get_clim() == (-1, 1)
        assert ax.get_title() == f"{kind} (null ±{null:.2g})"
        assert len(ax.texts) == (values.abs() > null).sum()


def test_matched_ratios_align_with_concept_rows():
    results = planted.run_standard()
    (ax,) = report.matched_ratios(results).axes
    rows = results.matched[results.matched.method == "metric"]
    xs, ys = get_line(ax, "metric").get_data()
    assert_array_equal(xs, rows.off_target_kl_vs_raw)
    assert ys.round().tolist() == [0, 1]
    for y, row in zip(ys, rows.itertuples(), strict=True):
        assert has_bar(ax, (row.off_target_kl_vs_raw_low, y), (row.off_target_kl_vs_raw_high, y))
    assert [label.get_text() for label in ax.get_yticklabels()] == ["first", "second", "noise"]


@pytest.mark.parametrize("count", [2, 40])
def test_objective_heatmap(count):
    weight = torch.randn(count, 100, generator=torch.Generator().manual_seed(0))
    geometry = MultiObjectiveGeometry(weight, [f"${i}$" for i in range(count)])
    figure = report.objective_heatmap(geometry)
    ax = figure.axes[0]
    assert_array_equal(ax.images[0].get_array(), geometry.cosine_matrix.numpy())
    marks = len(ax.texts) or len(ax.collections[0].get_offsets())
    assert marks == count + 2 * len(geometry.pairs_beyond_null)
    assert {"$1$", f"Objectives (null ±{geometry.null_limit:.2g})"} <= set(list_texts(figure))
    assert "exploratory" in " ".join(list_texts(figure))


@pytest.mark.parametrize("name", FIGURES)
def test_labels_are_literal_and_inside_figure(name):
    before = dict(matplotlib.rcParams.copy())
    figure = getattr(report, name)(planted.run_special_names())
    figure.savefig(io.BytesIO(), format="png")  # $\bad$ would fail as mathtext.
    assert dict(matplotlib.rcParams.copy()) == before
    labels = set(list_texts(figure))
    assert {*planted.SPECIAL_NAMES[1:4], "two\\nlines", planted.SPECIAL_NAMES[5]} <= labels
    for legend in figure.legends:
        assert "_hidden" in list_texts(legend)
    box = figure.get_tightbbox()
    assert (box.min >= 0).all() and (box.max <= figure.get_size_inches()).all()


@pytest.mark.parametrize("name", FIGURES[:3])
def test_invalid_choice_lists_valid_choices(name):
    with pytest.raises(GeometryError, match="'wrong'.*'(kl|metric)'"):
        getattr(report, name)(planted.run_standard(), "wrong")
