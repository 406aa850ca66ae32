"""Writes measured tables into the manual, or into the README.md beside their experiment."""

import re
from pathlib import Path

import pandas as pd

DOCS = Path(__file__).parents[1] / "docs"


def markdown(table: pd.DataFrame) -> str:
    def cell(value: object) -> str:
        text = f"{float(f'{value:.3g}'):,g}" if isinstance(value, float) else str(value)
        return "-" if text == "nan" else text.replace("|", r"\|")

    rows = [list(table), ["---"] * table.shape[1], *table.itertuples(index=False)]
    return "\n".join(f"| {' | '.join(map(cell, row))} |" for row in rows)


def publish(page: Path, name: str, table: pd.DataFrame) -> None:
    """Replaces whatever stands between the comments `<!-- name -->` and `<!-- end -->`."""
    text, found = re.subn(
        f"(?s)(<!-- {name} -->\n).*?(<!-- end -->)",
        lambda match: f"{match[1]}{markdown(table)}\n{match[2]}",
        page.read_text("utf-8"),
    )
    if found != 1:
        raise ValueError(f"{page} has {found} places for the table {name!r}.")
    page.write_text(text, "utf-8")
