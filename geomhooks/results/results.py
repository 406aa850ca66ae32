"""The tables and the manifest of an experiment."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import pandas as pd

from geomhooks.core.display import NO_MATHJAX_CLASS
from geomhooks.core.errors import GeometryError
from geomhooks.core.files import PathLike
from geomhooks.results.migrations import migrate_results
from geomhooks.results.output_directory import read_results, write_results
from geomhooks.results.schema import COLUMNS, RATIO_COLUMNS, TABLES


def _create_empty_table(name: str) -> pd.DataFrame:
    return pd.DataFrame(columns=list(COLUMNS[name]))


def _declare_optional_table(name: str) -> Any:
    return field(default_factory=lambda: _create_empty_table(name))


@dataclass(frozen=True, eq=False, repr=False)
class Results:
    """What an `Experiment` measured. Each table is a pandas DataFrame; see docs/statistics.md.

    `summary` has a row for each concept, method and shift. `matched` compares methods at equal
    held-out effect, and `unmatched` gives the reason for each method that is missing there.
    `methods` has the evidence for verdicts. `matrix`, `pairs` and `quadruples` give gap changes at
    a shift of 1. `manifest` has the settings, versions and hashes that reproduce the run.

    Those tables are about the next token. `Experiment.generate` also fills `texts`,
    `text_summary` and `recommendations`.
    """

    summary: pd.DataFrame
    matched: pd.DataFrame
    concepts: pd.DataFrame
    matrix: pd.DataFrame
    pairs: pd.DataFrame
    quadruples: pd.DataFrame
    cosines: pd.DataFrame
    examples: pd.DataFrame
    dropped: pd.DataFrame
    manifest: dict[str, Any]
    methods: pd.DataFrame
    unmatched: pd.DataFrame
    texts: pd.DataFrame = _declare_optional_table("texts")
    text_summary: pd.DataFrame = _declare_optional_table("text_summary")
    recommendations: pd.DataFrame = _declare_optional_table("recommendations")

    @classmethod
    def from_rows(cls, manifest: dict[str, Any], **rows_by_table: Iterable[dict[str, Any]]) -> Self:
        """Builds results from rows. A table with no rows gets the schema's columns."""
        given = {name: pd.DataFrame(rows) for name, rows in rows_by_table.items()}
        tables = {name: _create_empty_table(name) for name in TABLES}
        tables |= {name: table for name, table in given.items() if not table.empty}
        if tables["matched"].empty:
            summary = tables["summary"]
            tables["matched"] = summary[:0].reindex(columns=[*summary, *RATIO_COLUMNS])
        # The JSON round trip makes this manifest equal to a loaded one.
        return cls(**tables, manifest=json.loads(json.dumps(manifest)))

    def save(self, folder: PathLike, *, overwrite: bool = False) -> None:
        """Writes each table as CSV and as Parquet, and a manifest with the hashes of both.

        Args:
            folder: The output directory. It is refused while another run uses it.
            overwrite: Whether to replace earlier results. A file that geomhooks did not write,
                or that was changed since, is never replaced.
        """
        tables = {name: getattr(self, name) for name in TABLES}
        write_results(Path(folder), tables, self.manifest, overwrite)

    @classmethod
    def load(cls, folder: PathLike) -> Self:
        """Reads what `save` wrote, exactly. Results of earlier releases are migrated."""
        try:
            version, tables, manifest = read_results(Path(folder))
            migrate_results(version, tables, manifest)
            return cls(**tables, manifest=manifest)
        except (OSError, KeyError, TypeError, json.JSONDecodeError) as error:
            raise GeometryError(
                f"Can't load {Path(folder)}: it is not a finished results directory ({error})."
            ) from error

    def __repr__(self) -> str:
        texts = f", {len(self.texts)} texts" if len(self.texts) else ""
        return (
            f"Results({self.manifest['model']['name']!r}, {len(self.concepts)} concepts, "
            f"{self.manifest['conditions']} conditions, "
            f"{self.manifest['contexts']['used']} contexts{texts})"
        )

    def _repr_html_(self) -> str:
        table = self.text_summary if self.summary.empty else self.summary
        without_bounds = table.filter(regex=r"^(?!.*_(low|high)$)")
        return without_bounds.to_html(
            max_rows=60, float_format="{:.3g}".format, classes=NO_MATHJAX_CLASS
        )


class Sensitivity(dict[tuple[str, float | None], Results]):
    """`Results` by (population, ridge)."""

    def table(self, name: str = "summary") -> pd.DataFrame:
        """The table `name` of all variants, with their population, ridge and condition number."""
        parts = [
            getattr(results, name).assign(
                population=population,
                ridge=ridge or 0.0,
                condition_number=results.manifest["geometry"]["condition_number"],
            )
            for (population, ridge), results in self.items()
        ]
        return pd.concat(parts, ignore_index=True)

    def __repr__(self) -> str:
        return f"Sensitivity({list(self)})"
