"""Verdicts, figures and the HTML page. They read results, never a model."""

# Imported on first use, so that `verdicts` loads no matplotlib.
__lazy_modules__ = ["geomhooks.report.html", "geomhooks.report.plots"]

from geomhooks.report.html import write_report
from geomhooks.report.plots import (
    cosine_heatmaps,
    dose_response,
    effect_against_fluency,
    effect_matrix,
    kl_tradeoff,
    layer_sweep,
    matched_ratios,
    objective_heatmap,
)
from geomhooks.report.verdicts import verdicts

__all__ = [
    "cosine_heatmaps",
    "dose_response",
    "effect_against_fluency",
    "effect_matrix",
    "kl_tradeoff",
    "layer_sweep",
    "matched_ratios",
    "objective_heatmap",
    "verdicts",
    "write_report",
]
