import html
import re
import shutil
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from geomhooks import Experiment, GeometryError
from geomhooks.models.synthetic import planted
from geomhooks.report import effect_against_fluency, write_report
from tests.report.test_html import CHROMIUM_OFFLINE_FLAGS, render_overview

pytestmark = pytest.mark.filterwarnings("error")
MARKUP = "</span><script>\x1b"


def generate_results(count=40, shifts=(2, 3000), methods=("guide", "metric", "random"), **options):
    model, concepts, contexts = planted()
    experiment = Experiment(
        {"plural": concepts["plural"]}, contexts[:count], shifts=shifts, draws=1
    )
    return experiment.generate(model, new_tokens=12, methods=methods, **options)


@cache
def generate_scored():
    scorers = {"<b>s": lambda batch: [text.count("s ") for text in batch]}
    results = generate_results(scorers=scorers, effect="<b>s", limits={"perplexity_ratio": 1e3})
    marked = results.texts.assign(text=results.texts.text + MARKUP)
    return replace(results, texts=marked.assign(prompt=marked.prompt + MARKUP))


def render_page(results, directory):
    write_report(results, directory / "report.html")
    source = (directory / "report.html").read_text("utf-8")
    assert not re.search(r"<script|<b>|\x1b|\bnan\b", re.sub('"data:[^"]*"', "", source))
    return source


def test_page_shows_recommendations_and_first_reporting_prompts(tmp_path):
    results = generate_scored()
    source = render_page(results, tmp_path)
    (outcome,), _ = render_overview(results, tmp_path)
    # guide has the larger effect, but no more than random vectors of its size have.
    unconfirmed, best, _ = results.recommendations.to_dict("records")
    assert unconfirmed["effect_change"] > best["effect_change"]
    assert outcome[:4] == ["plural", "works in text", "metric", "2"]
    source = source[source.index('id="concepts"') :]
    tags = re.findall(r'class="tag (?:works|none-works|not-confirmed)">(.*?)<', source)
    assert tags == ["not confirmed at 3000", "works at 2", "none works"]
    for row in (unconfirmed, best):
        assert f"At a shift of {row['shift']:g}, the &lt;b&gt;s goes from" in source
        assert f"The change is {row['effect_change']:.2f}" in source
    assert "random vectors of the same size" in source and "No shift changes enough" in source

    def find_texts(pattern):
        matches = re.findall(f'{pattern}<span class="text">(.*?)</span>', source)
        return [html.unescape(text).replace("\\x1b", "\x1b") for text in matches]

    first = results.texts.query("prompt_id in [1, 3, 5, 7, 9]")
    first = first.sort_values(["prompt_id", "shift"], kind="stable")
    assert set(first.half) == {"reporting"}
    assert find_texts("") == list(first.text)
    chosen = "method == 'metric' and shift == 2"
    assert find_texts('class="confirmed">') == list(first.query(chosen).text)


def test_small_run_reports_too_little_evidence(tmp_path):
    results = generate_results(count=2, shifts=[2, 4], methods=["metric"])
    (outcome,), _ = render_overview(results, tmp_path)
    assert outcome[1] == "too little evidence in text"
    strongest = results.texts.query("half == 'reporting' and method == 'metric' and shift == 4")
    assert "needs 22 distinct prompts" in outcome[4]
    assert outcome[4].endswith(f"After metric, at a shift of 4: {strongest.text.iloc[0]}")


def test_fluency_curves_match_text_summary():
    results = generate_scored()
    by_perplexity, by_repetition = effect_against_fluency(results).axes
    for ax, cost in ((by_perplexity, "perplexity_ratio"), (by_repetition, "repetition_change")):
        assert len(ax.lines) == 4
        for line in ax.lines:
            rows = results.text_summary[results.text_summary.method == line.get_label()]
            assert np.array_equal(line.get_xydata(), rows[[cost, "<b>s"]])
    assert by_repetition.patches[0].get_x() == 0.05
    with pytest.raises(GeometryError, match="no generated text"):
        effect_against_fluency(replace(results, text_summary=results.text_summary[:0]))


@pytest.mark.parametrize(
    "options", [{"count": 1}, {"count": 4, "methods": ["noop"]}, {"count": 4, "shifts": [0, -2]}]
)
def test_sparse_results_render(options, tmp_path):
    assert "<h4>In generated text" in render_page(generate_results(**options), tmp_path)


@pytest.mark.browser
@pytest.mark.parametrize("width", [375, 1280])
def test_page_fits_viewport(width, tmp_path):
    from playwright.sync_api import sync_playwright

    render_page(generate_scored(), tmp_path)
    with sync_playwright() as playwright:
        chromium = shutil.which("chromium")
        browser = playwright.chromium.launch(
            executable_path=chromium, args=CHROMIUM_OFFLINE_FLAGS.split()
        )
        page = browser.new_page(viewport={"width": width, "height": 800})
        page.goto((tmp_path / "report.html").as_uri())
        page.evaluate("document.querySelectorAll('details').forEach(d => d.open = true)")
        assert page.evaluate("document.scripts.length") == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        browser.close()


def test_failure_example_matches_direction_of_reason(tmp_path):
    (outcome,), _ = render_overview(
        generate_results(count=2, shifts=[-8, 4], methods=["metric"]), tmp_path
    )
    assert "After metric, at a shift of 4: " in outcome[4]


def test_overview_example_has_median_kl(tmp_path):
    results = generate_results(count=42, shifts=[2], methods=["metric"])
    (outcome,), _ = render_overview(results, tmp_path)
    edited = results.texts.query("half == 'reporting' and method == 'metric'")
    (typical,) = edited[edited.kl == edited.kl.median()].itertuples()
    assert outcome[4].endswith(typical.text) and typical.prompt in outcome[4]
    assert typical.prompt_id != edited.prompt_id.min()
