"""The `expand` command, which finds more pairs of a concept and writes them to a pair file."""

__lazy_modules__ = ["geomhooks", "geomhooks.core.concepts", "geomhooks.core.pair_search"]

import csv
import os
import unicodedata
import warnings
from pathlib import Path
from typing import Annotated

import typer

from geomhooks import ConceptDirection, RepresentationGeometry
from geomhooks.cli import options, output
from geomhooks.core.concepts import ScoredPair
from geomhooks.core.errors import GeometryError, validate_ridge
from geomhooks.core.files import escape_formula, write_atomically
from geomhooks.core.pair_search import NO_PAIRS_FOUND_ADVICE

_PREVIEW_ROW_COUNT = 8  # at each end of the found pairs
_SCORE_LEGEND = "Score: how well a pair points the same way as the others, from -1 to 1."


def expand_concept(
    model_name: options.Model,
    concept: Annotated[str, typer.Option(help=options.CONCEPT_HELP)],
    name: options.Name = None,
    out: Annotated[Path, typer.Option(help="The new CSV file.")] = Path("expanded.csv"),
    columns: options.Columns = None,
    header: options.Header = None,
    encoding: options.Encoding = None,
    exact: options.Exact = False,
    screen: options.Screen = False,
    ridge: options.Ridge = None,
    revision: options.Revision = None,
    as_json: options.Json = False,
) -> None:
    """Search the vocabulary for a concept's other pairs, and write them to a pair file."""
    if out.suffix.lower() != ".csv":
        raise GeometryError(f"--out must end in .csv, not {out.name!r}.")
    _require_absent(out)
    ridge, is_file = validate_ridge(ridge), Path(concept).exists()
    pair_format = options.collect_pair_format(
        is_file, reads_texts=False, columns=columns, header=header, encoding=encoding
    )
    source = options.read_pairs(concept, name, exact=exact, **pair_format)

    geometry = RepresentationGeometry.from_checkpoint(model_name, ridge=ridge, revision=revision)
    given = source.build_concept(geometry, screen)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "expand found no other pairs")  # It is an error here.
        expanded = geometry.expand(given)
    assert expanded.expansion is not None
    if reason := expanded.expansion.reason:
        if not as_json and len(given.pairs) > 1:
            _print_pairs(given.table(), _SCORE_LEGEND)
        raise GeometryError(
            f"Found no other pairs of {source.name!r}: {reason}. Wrote nothing.\n"
            f"{NO_PAIRS_FOUND_ADVICE}"
        )

    rows = _select_writable_pairs(geometry, expanded, exact)
    _write_pairs(out, source.name, rows, exact)
    omitted_count = len(expanded.pairs) - len(rows)
    if as_json:
        pairs = [row._asdict() for row in rows]
        output.print_json(concept=source.name, file=str(out), left_out=omitted_count, pairs=pairs)
        return
    found_count = sum(row.source == "found" for row in rows)
    caption = (
        f"{_SCORE_LEGEND}\nWrote {len(rows) - found_count:,} given and {found_count:,} found pairs "
        f"to {out}. Read the file: some are wrong, mostly near its end.\n"
        "Found pairs were picked to fit the concept, so they can't test it. For a test, give "
        "geomhooks run your own pairs and --methods expanded."
    )
    if omitted_count:
        cause = (
            "can't be spelled" if exact else "have no leading space (see --exact) or no spelling"
        )
        caption += f"\nLeft out {omitted_count:,} pairs whose tokens {cause}."
    _print_pairs(rows, caption)


def _require_absent(out: Path) -> None:
    """Users edit the output file, so no option replaces it."""
    if os.path.lexists(out):
        raise GeometryError(f"{out} exists. Move it away, or choose another --out.")


def _round_trips(word: str, exact: bool) -> bool:
    """Whether a pair file can store `word`. Without `exact`, the reader adds a leading space."""
    stripped = unicodedata.normalize("NFC", word).strip()
    has_default_spacing = word == " " + stripped.removeprefix("▁")
    return bool(stripped) and word.isprintable() and (exact or has_default_spacing)


def _select_writable_pairs(
    geometry: RepresentationGeometry, concept: ConceptDirection, exact: bool
) -> list[ScoredPair]:
    # A token that is part of a character has no spelling of its own.
    usable = set(geometry.screen(concept.words)[0])
    return [
        row
        for pair, row in zip(concept.pairs, concept.table(), strict=True)
        if pair in usable and _round_trips(row.lo, exact) and _round_trips(row.hi, exact)
    ]


def _write_pairs(out: Path, name: str, rows: list[ScoredPair], exact: bool) -> None:
    with write_atomically(out) as path, path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_ALL if exact else csv.QUOTE_MINIMAL)
        writer.writerow(["concept", "lo", "hi", "score", "note"])
        for row in rows:
            words = (row.lo, row.hi) if exact else (row.lo.strip(), row.hi.strip())
            writer.writerow([*map(escape_formula, (name, *words)), f"{row.score:.2f}", row.source])
        _require_absent(out)  # It may have been created during the search.


def _print_pairs(rows: list[ScoredPair], caption: str) -> None:
    """Prints all given pairs, and the best and the worst of the found ones."""
    lines = [(repr(r.lo), repr(r.hi), r.source, f"{r.score:.2f}", r.verdict) for r in rows]
    hidden_count = sum(row.source == "found" for row in rows) - 2 * _PREVIEW_ROW_COUNT
    if hidden_count > 0:
        ellipsis = (f"({hidden_count:,} more)", "", "", "", "")
        lines[-_PREVIEW_ROW_COUNT - hidden_count : -_PREVIEW_ROW_COUNT] = [ellipsis]
    output.print_table(("lo", "hi", "source", "score", "verdict"), lines, caption)
