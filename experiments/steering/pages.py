"""Puts the benchmark's tables into docs/benchmarks.md and its own README.md."""

from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from experiments.publish import DOCS, publish
from experiments.steering.methods import UNEDITED
from experiments.steering.scores import Fluency

README = Path(__file__).with_name("README.md")


def _format_sentiment(table: pd.DataFrame) -> pd.DataFrame:
    rows = []
    for row in table.to_dict("records"):
        is_unedited = row["method"] == UNEDITED
        has_sampler_aids = not is_unedited and "penalty" in row["settings"]
        suffix = "" if is_unedited or has_sampler_aids else f" alone, {row['settings']}"
        shown = {
            "Towards": row["target"] if is_unedited else "",
            "Method": row["method"] + suffix,
            "On target, %": "{:.1f} [{:.1f}, {:.1f}]".format(
                *(100 * row[f"on_target{end}"] for end in ("", "_low", "_high"))
            ),
        }
        for name in Fluency._fields:
            ratios = (row[f"{name}_ratio{end}"] for end in ("", "_low", "_high"))
            relative = "{:.2f}x [{:.2f}, {:.2f}]".format(*ratios)
            shown[name.capitalize()] = f"{row[name]:.3g}" if is_unedited else relative
        within_limits = "yes" if row["within_limits"] else "**no**"
        rows.append(shown | {"In limits": within_limits})
    return pd.DataFrame(rows)


def write(tables: Mapping[str, pd.DataFrame]) -> None:
    publish(DOCS / "benchmarks.md", "sentiment", _format_sentiment(tables["sentiment"]))
    for name in ("misses", "chat"):
        table = tables[name].rename(columns=lambda x: x.replace("_", " ").capitalize())
        publish(README, name, table)
