"""The published tables, from judged replies."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import binomtest, bootstrap

from experiments.prompting.study import CALIBRATED, UNEDITED
from geomhooks import CalibratedEdit

type Row = dict[str, object]
type RepliesByModel = Mapping[str, pd.DataFrame]


def format_share(values: pd.Series) -> str:
    """A percentage with Wilson's interval, which takes the replies as independent."""
    test = binomtest(int(values.sum()), len(values))
    low, high = test.proportion_ci(method="wilson")
    return f"{100 * test.statistic:.0f} [{100 * low:.0f}, {100 * high:.0f}]"


def compare_methods(by_model: RepliesByModel) -> Iterator[Row]:
    for model, replies in by_model.items():
        for method, rows in replies.groupby("method", sort=False):
            shares = {
                name: f"{100 * rows[name].mean():.0f}" for name in ("shown", "relevant", "loops")
            }
            yield {
                "model": model,
                "method": method,
                "success": format_share(rows.success),
                **shares,
            }


def summarize_models(by_model: RepliesByModel, capability: RepliesByModel) -> Iterator[Row]:
    """The ratio's interval resamples concepts."""
    for model, replies in by_model.items():
        failures = 1 - replies.pivot_table("success", "concept", "method")
        best = failures.drop(columns=[CALIBRATED, UNEDITED]).mean().idxmin()
        samples = failures[CALIBRATED].to_numpy(), failures[best].to_numpy()
        low, high = bootstrap(
            samples, lambda a, b: a.mean() / b.mean(), paired=True, method="percentile", rng=0
        ).confidence_interval
        by_method = replies.groupby("method")
        yield {
            "model": model,
            "calibrated, %": format_share(by_method.get_group(CALIBRATED).success),
            "best baseline, %": f"{best}: {format_share(by_method.get_group(best).success)}",
            "ratio of failures": f"{np.divide(*map(np.mean, samples)):.2f} [{low:.2f}, {high:.2f}]",
            "loops, %": "{:.0f}; unedited {:.0f}".format(
                *100 * by_method.loops.mean()[[CALIBRATED, UNEDITED]]
            ),
            "capability kept, %": format_share(capability[model].kept),
        }


def compare_kinds(by_model: RepliesByModel) -> Iterator[Row]:
    for model, replies in by_model.items():
        for kind, rows in replies.groupby("kind"):
            by_method = rows.groupby("method")
            edits = by_method.success.mean().drop([CALIBRATED, UNEDITED, "prompt"])
            loops = 100 * by_method.loops.mean()
            yield {
                "model": model,
                "kind": kind,
                **{m: format_share(by_method.get_group(m).success) for m in (CALIBRATED, "prompt")},
                "best other edit": f"{100 * edits.max():.0f}",
                "loops: calibrated": f"{loops[CALIBRATED]:.0f}",
                UNEDITED: f"{loops[UNEDITED]:.0f}",
            }


def describe_calibrations(directories: Mapping[str, Path], names: set[str]) -> Iterator[Row]:
    for model, directory in directories.items():
        paths = [path for path in directory.glob("*.safetensors") if path.stem in names]
        edits = [CalibratedEdit.load(path) for path in paths]
        seconds = [float(path.with_suffix(".seconds").read_text()) for path in paths]
        sites = pd.Series([(bool(e.layers), bool(e.settings.head_strength)) for e in edits])
        yield {
            "model": model,
            "median seconds": np.median(seconds),
            "most seconds": max(seconds),
            "layers": sum(sites == (True, False)),
            "both": sum(sites == (True, True)),
            "head": sum(sites == (False, True)),
            "suppression": sum(sites == (False, False)),
            "`works` is False": ", ".join(sorted(e.name for e in edits if not e.works)) or "-",
        }


def select_examples(replies: pd.DataFrame, concepts: Mapping[str, str]) -> Iterator[Row]:
    """For each of `concepts`, which are mapped to a request, the two replies and their verdicts."""
    for concept, request in concepts.items():
        rows = replies[(replies.concept == concept) & (replies.request == request)]
        texts = {
            row.method: ("" if row.success else "(failed) ") + " ".join(row.text.split())
            for row in rows.itertuples()
        }
        yield {
            "concept": concept,
            "request": request,
            **{m: texts[m] for m in (CALIBRATED, "prompt")},
        }


def check_judges(labels: pd.DataFrame) -> Iterator[Row]:
    """`labels` has the judges' verdicts, and a reader's in the columns that end in `_label`."""
    labels = labels.assign(success_label=labels.filter(like="_label").all(axis=1))
    groups = [*labels.groupby(["model", "method"]), (("both", "both"), labels)]
    for (model, method), rows in groups:
        agreement = {
            f"agreement: {name}": f"{100 * (rows[name] == rows[f'{name}_label']).mean():.0f}"
            for name in ("shown", "relevant", "success")
        }
        yield {
            "model": model,
            "method": method,
            "replies": len(rows),
            "successes: judges": rows.success.sum(),
            "reader": rows.success_label.sum(),
            **agreement,
        }
