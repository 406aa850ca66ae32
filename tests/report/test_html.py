import html
import re
import shutil
import warnings
from dataclasses import replace

import pytest

from geomhooks.report import verdicts, write_report
from tests.report import planted

pytestmark = pytest.mark.filterwarnings("error")
NOTICE = "Synthetic: <b>no evidence</b>."
SECTIONS = "overview concepts across kl matched matrix cosines quadruples pairs rules provenance"
CHROMIUM_OFFLINE_FLAGS = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
)


@pytest.fixture(scope="module")
def results():
    special = planted.run_special_names()
    tokens = [planted.SPECIAL_NAMES[i % 6] for i in range(len(special.examples))]
    return replace(
        special,
        examples=special.examples.assign(token=tokens, context="</code><script>" + "x" * 200),
        dropped=special.dropped.assign(origin="/home/someone/pairs.csv, line 3"),
        manifest=special.manifest | {"notice": NOTICE},
    )


@pytest.fixture(scope="module")
def path(results, tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "new" / "report.html"
    write_report(results, path)
    return path


def test_page_has_all_sections_in_order(results, path):
    source = path.read_text("utf-8")
    text = html.unescape(source)
    assert re.findall(r'<(?:h2|details) id="(\w+)"', source) == SECTIONS.split()
    assert text.index(NOTICE) < text.index("<h1>")
    assert all(sentence in text for sentence in verdicts(results).text)
    for caveat in ("multiple comparisons", "true by construction", "illustrations"):
        assert text.count(caveat) == 1
    for fact in ("truncated", "stripped", "noop_identical", "condition_number"):
        assert f"<dt>{fact}</dt>" in text
    assert "<td>pairs.csv, line 3</td>" in text
    assert not re.search(r"<script|<b>|\bnan\b", re.sub('"data:[^"]*"', "", source))


def test_large_run_omits_per_concept_figures(results, path, tmp_path):
    concepts = {f"concept {index}": planted.pairs(index) for index in range(31)}
    large = planted.run_experiment(concepts, methods=["metric"], shifts=[1], folds=2)
    write_report(large, large_path := tmp_path / "large.html")
    small_page, large_page = (html.unescape(p.read_text("utf-8")) for p in (path, large_path))
    per_concept = r'<figure aria-label="(?:What the shift does|KL against held-out effect)"'
    assert len(re.findall(per_concept, small_page)) == len(results.concepts) + 1
    assert not re.search(per_concept, large_page)
    assert all(sentence in large_page for sentence in verdicts(large).text)
    assert "figures are left out" in large_page and "figures are left out" not in small_page


def render_overview(results, directory):
    """Returns the overview table's cells without markup, and the page's source."""
    write_report(results, directory / "r.html")
    source = (directory / "r.html").read_text("utf-8")
    table = re.findall(r'(?s)<table class="overview">(.*?)</table>', source)[0]
    rows = [re.findall(r"(?s)<td>(.*?)</td>", row) for row in table.split("<tr>")[2:]]
    return [[html.unescape(re.sub("<.*?>", "", cell)) for cell in row] for row in rows], source


def test_overview_selects_method_with_least_off_target_kl(tmp_path):
    with warnings.catch_warnings(action="ignore"):  # The method `idle` changes nothing.
        results = planted.run_mixed_methods()
    (real, four, noise), _ = render_overview(results, tmp_path)
    moved = verdicts(results).query("concept == 'real' and moved == 'yes'").method
    matched = results.matched.query("concept == 'real'").set_index("method").loc[moved]
    best = matched.off_target_kl.idxmin()
    assert len(moved) > 2
    assert real[:3] == ["real", "yes on the next token", best]
    assert float(real[3]) == pytest.approx(matched["shift"][best], rel=0.01)
    top_tokens = (
        results.examples.query("concept == 'real' and rank == 1").groupby("method").token.first()
    )
    assert (
        f"Before: {top_tokens['unedited']} " in real[4] and f"of 2: {top_tokens[best]} " in real[4]
    )
    assert four[1].startswith(("too few pairs", "no "))
    assert noise[1:4] == ["no on the next token", "–", "–"] and "by chance" in noise[4]


def test_overview_lists_concept_without_usable_pairs(tmp_path):
    results = planted.run_experiment(
        {"kept": planted.pairs(0), "lost": [(7, 7), (8, 8)]}, screen=True
    )
    (_, lost), source = render_overview(results, tmp_path)
    assert lost == ["lost", "untested", "–", "–", "All its pairs were dropped."]
    assert "lost was not tested: all its pairs were dropped (2)." in source
    assert 'id="matrix"' not in source and 'id="cosines"' not in source  # They would be 1 × 1.


def test_examples_show_tokens_before_and_after(results, path):
    def format_cells(rows):
        return [
            (f"{100 * r.probability:.1f}", r.token.replace("\n", "\\n")) for r in rows.itertuples()
        ]

    tables = re.findall(
        r"(?s)<th>After (.*?) at a shift of 2</th>(.*?)</table>", path.read_text("utf-8")
    )
    examples = results.examples
    for method in (
        "metric",
        planted.SPECIAL_NAMES[0],
        planted.SPECIAL_NAMES[1],
        planted.SPECIAL_NAMES[3],
    ):
        method_tables = "".join(table for name, table in tables if html.unescape(name) == method)
        matches = re.findall(r"<span>([\d.]+)%</span><code>(.*?)</code>", method_tables)
        actual = [(percent, html.unescape(token)) for percent, token in matches]
        assert actual[::2] == format_cells(examples[examples.method == "unedited"])
        assert actual[1::2] == format_cells(examples[examples.method == method])


@pytest.mark.parametrize(
    ("count", "options"),
    [
        (12, {"methods": ["unedited"]}),
        (12, {"methods": ["random"], "shifts": [-2]}),
        (12, {"methods": ["metric"], "shifts": [0]}),
        (12, {"methods": ["metric", "raw"], "matched_effect": 0}),
        (2, {}),
        (1, {}),
    ],
)
def test_sparse_results_render_without_nan(count, options, tmp_path):
    write_report(
        planted.run_experiment({"only": planted.pairs(0, count)}, **options), tmp_path / "r.html"
    )
    source = (tmp_path / "r.html").read_text("utf-8")
    assert 'class="notice"' not in source and 'id="quadruples"' not in source
    assert not re.search(r"\bnan\b", re.sub('"data:[^"]*"', "", source))


def test_page_is_deterministic_and_written_atomically(results, path, tmp_path):
    write_report(results, second_path := tmp_path / "again.html")
    standard = planted.run_standard()
    with pytest.raises(KeyError, match="other"):
        write_report(replace(standard, cosines=standard.cosines.drop(columns="other")), second_path)
    assert second_path.read_bytes() == path.read_bytes()
    assert list(tmp_path.iterdir()) == [second_path]


@pytest.mark.browser
@pytest.mark.parametrize("width", [375, 820, 1280])
def test_page_fits_viewport_and_fetches_nothing(path, width):
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium")
    assert chromium, "This test needs chromium on PATH."
    requests, console_messages = [], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=chromium, args=CHROMIUM_OFFLINE_FLAGS.split()
        )
        page = browser.new_page(viewport={"width": width, "height": 800})
        page.on("request", lambda request: requests.append(request.url))
        # The page's policy would stop a fetch or a script, but would say so on the console.
        for event in ("console", "pageerror"):
            page.on(event, lambda message: console_messages.append(message))
        page.goto(path.as_uri())
        page.evaluate("document.querySelectorAll('details').forEach(d => d.open = true)")
        assert page.evaluate("document.scripts.length") == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        fits_width = "figure => figure.scrollWidth <= figure.clientWidth"
        assert all(figure.evaluate(fits_width) for figure in page.locator("figure").all())
        assert page.locator(".notice").inner_text() == NOTICE
        names = [name.replace("\n", "\\n") for name in planted.SPECIAL_NAMES]
        assert page.locator(".concept h3").all_inner_texts() == names
        assert set(names[1:]) <= set(page.locator("svg text").all_text_contents())
        for box in page.locator(".zoom:visible input").all():
            box.check()
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        if width == 375:
            assert not all(figure.evaluate(fits_width) for figure in page.locator("figure").all())
        browser.close()
    assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]
    assert not console_messages
