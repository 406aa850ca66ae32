"""The terminal, the JSON, the page and the figures show the same verdicts and numbers."""

import ast
import html
import json
import re
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest

import geomhooks
from geomhooks import report
from geomhooks.cli import app
from geomhooks.experiment.methods import REGISTRY
from geomhooks.report.messages import describe_notes, describe_unmatched
from tests.report import planted

pytestmark = pytest.mark.filterwarnings("ignore:The method 'idle'")
CANDIDATES = ["metric", "clamp", "faint", "backwards", "absent", "half-way", "idle", "broken"]


def run_report(directory, *flags):
    """Returns what `geomhooks report` prints on a terminal of 200 columns, without colours."""
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(terminal := StringIO()):
        patch.setenv("COLUMNS", "200")
        patch.setattr(terminal, "isatty", lambda: True)
        app(["report", str(directory), *flags], standalone_mode=False)
    return re.sub(r"\x1b\[[\d;]*m", "", terminal.getvalue())


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    directory, results = tmp_path_factory.mktemp("results"), planted.run_mixed_methods()
    results.save(directory)
    return SimpleNamespace(
        results=results,
        verdicts=report.verdicts(results),
        terminal=run_report(directory),
        json=json.loads(run_report(directory, "--json")),
        page=html.unescape((directory / "report.html").read_text("utf-8")),
    )


def parse_table(terminal, row_count):
    header, _, *lines = terminal.splitlines()
    names, *rows = (re.split(r"\s{2,}", line.strip()) for line in [header, *lines[:row_count]])
    return pd.DataFrame(rows, columns=names)


def test_all_outputs_have_same_verdicts(outputs):
    expected = outputs.verdicts[["concept", "method", "moved", "versus_raw"]].values.tolist()
    assert [row[1] for row in expected] == CANDIDATES * 3
    table = parse_table(outputs.terminal, len(expected))
    assert table[["concept", "method", "moved", "vs raw"]].values.tolist() == expected
    is_unchecked = outputs.verdicts.text.str.contains("split is unchecked")
    assert (table.split == "unchecked").tolist() == is_unchecked.tolist()
    assert outputs.json["verdicts"] == outputs.verdicts.to_dict("records")
    tags = r'"method">(.*?)</span>\s*<.*?>moved: (.*?)</span>\s*<.*?>vs raw: (.*?)</span>'
    tags += r"</div>\s*<p>(.*?)</p>"
    on_page = [list(match) for match in re.findall(tags, outputs.page)]
    assert on_page == outputs.verdicts[["method", "moved", "versus_raw", "text"]].values.tolist()

    (ax,) = report.matched_ratios(outputs.results).axes
    concepts = [label.get_text() for label in ax.get_yticklabels()]
    in_figure = {(concepts[round(t.get_position()[1])], t.get_text()) for t in ax.texts}
    assert in_figure == {
        (
            concept,
            f"{method}: {versus}" if moved == "yes" else f"{method}: {versus} (moved: {moved})",
        )
        for concept, method, moved, versus in expected
    }


def test_figure_and_terminal_have_same_ratios(outputs):
    table = parse_table(outputs.terminal, len(outputs.verdicts))
    (ax,) = report.matched_ratios(outputs.results).axes
    plotted = {line.get_label(): list(line.get_xdata()) for line in ax.lines}
    for method, rows in table.groupby("method"):
        printed = [float(cell.split()[0]) for cell in rows["side effects / raw's"] if cell != "-"]
        assert plotted[method] == pytest.approx(printed, rel=0.05)


def test_effect_matrix_rescales_small_effects(outputs):
    regular, faint = (report.effect_matrix(outputs.results, m).axes[0] for m in ("metric", "faint"))
    assert [t.get_text() for t in faint.texts] == [t.get_text() for t in regular.texts]
    assert faint.child_axes[0].get_ylabel().startswith("Nats × 1e-06")


def test_printed_numbers_match_tables(outputs):
    table = parse_table(outputs.terminal, len(outputs.verdicts)).assign(text=outputs.verdicts.text)
    checked_count = 0
    for cell, source, column in (
        ("held out", "methods", "target"),
        ("side effects / raw's", "matched", "off_target_kl_vs_raw"),
    ):
        stored = getattr(outputs.results, source).set_index(["concept", "method"])
        printed = pd.DataFrame(outputs.json[source]).set_index(["concept", "method"])
        pd.testing.assert_series_equal(printed[column], stored[column])
        for _, row in table[(table[cell] != "-") & (table.method != "idle")].iterrows():
            numbers = [float(n) for n in re.findall(r"-?\d[\d.e+-]*", row[cell])]
            exact = stored.loc[
                (row.concept, row.method), [column, f"{column}_low", f"{column}_high"]
            ]
            assert numbers == pytest.approx(exact.dropna().tolist(), rel=0.05)
            assert row[cell] in row.text
            checked_count += 1
    assert checked_count >= 15 + 4


@pytest.mark.parametrize(
    "figure", [report.dose_response, report.kl_tradeoff, report.matched_ratios]
)
def test_legend_lists_every_candidate(outputs, figure):
    (legend,) = figure(outputs.results).legends
    assert set(CANDIDATES) <= {text.get_text() for text in legend.get_texts()}


def test_remarks_appear_in_all_outputs(outputs):
    results, lines = outputs.results, outputs.json["remarks"]
    terminal = " ".join(outputs.terminal.split())
    assert all(line in terminal and f"<li>{line}</li>" in outputs.page for line in lines)
    unmatched = results.unmatched[
        ~results.unmatched.method.isin(["unedited", "random", "shuffled"])
    ]
    noted = results.methods[results.methods.note != ""]
    assert set(noted.method) == {"idle", "broken"} and "rotated" in set(unmatched.method)
    for rows, describe in ((unmatched, describe_unmatched), (noted, describe_notes)):
        for _, row in rows.iterrows():
            prefixes = [line.partition(": ")[0] for line in lines if line.endswith(describe(row))]
            assert any(
                row.method in prefix and (row.concept in prefix or "every concept" in prefix)
                for prefix in prefixes
            )
    assert not any("shuffled" in line for line in lines)
    assert all("run the method named expanded" in text for text in (terminal, outputs.page))
    assert "The concept has 4 independent pairs, and a test needs at least 6." in terminal
    assert not re.search(r"\bnan\b", re.sub('"data:[^"]*"', "", outputs.page) + terminal)


@pytest.mark.parametrize(
    ("methods", "missing"),
    [
        (["metric", "raw", "random"], []),
        (["metric", "raw"], ["No controls"]),
        (["metric", "rotated"], ["No meaningless control", "No reference"]),
        (["raw", "shuffled"], ["No candidate"]),
    ],
)
def test_remarks_name_missing_roles(methods, missing, tmp_path):
    planted.run_experiment({"only": planted.pairs(0)}, methods=methods, shifts=[1]).save(tmp_path)
    lines = json.loads(run_report(tmp_path, "--json"))["remarks"]
    matches = [re.match(r"No .*?(?= (method )?(was|were) run)", line) for line in lines]
    assert [match.group() for match in matches if match] == missing


def test_method_names_appear_only_in_style_table():
    package = Path(geomhooks.__file__).parent
    names = REGISTRY.keys() - {"prompt"}  # It is also a column, and an ordinary noun.
    for path in [*package.glob("report/*.py"), *package.glob("cli/*.py")]:
        nodes = ast.walk(ast.parse(path.read_text("utf-8")))
        literals = [n.value for n in nodes if isinstance(n, ast.Constant) and n.value in names]
        if path.name == "drawing.py":
            assert len(literals) == len(set(literals))
        elif not path.name.startswith(("steer", "objectives")):  # They show no experiment.
            assert not literals, path.name
    for template in package.glob("report/templates/*.html"):
        assert not set(re.findall(r'"(\w+)"', template.read_text("utf-8"))) & names
