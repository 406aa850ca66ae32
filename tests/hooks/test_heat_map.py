"""A recording at layers, as a table and as a page."""

import shutil

import pytest
import torch

from geomhooks import GeometryError, LayerVectors, Record, attach
from tests.hooks.layered import DeepRig
from tests.report.test_html import CHROMIUM_OFFLINE_FLAGS

MARKUP = "<script>alert(1)</script>&amp;"


@pytest.fixture(scope="module")
def reader():
    rig = DeepRig()
    rig.tokenizer.add_tokens([MARKUP])
    vectors = LayerVectors.from_tensors(rig.model, rig.tensors, rig.tokenizer, name="<i>name")
    reader = Record(vectors, rig.vectors.select(2))
    with attach(rig.model, reader):
        rig.logits(*rig.batch([f"a cat{MARKUP}" + " saw" * 30, "a dog"]))
    return reader


def test_frame_table_and_values_agree(reader):
    frame = reader.frame().query("text_id == 1 and position == 1")
    assert frame[["concept", "layer", "token"]].to_numpy().tolist() == [
        ["<i>name", 0, " dog"],
        ["<i>name", 2, " dog"],
        ["vectors", 2, " dog"],
    ]
    cells = [*reader.table(text_id=1)[1, " dog"], *reader.table("vectors", 1)[1, " dog"]]
    assert frame.reading.tolist() == cells == reader.values[0][1, -1].tolist()


def test_table_refuses_unknown_concept_or_text_and_head_readings(reader):
    for options in ({"concept": "other"}, {"text_id": 2}):
        with pytest.raises(GeometryError, match="no reading"):
            reader.table(**options)
    with pytest.raises(GeometryError, match="needs LayerVectors"):
        Record(DeepRig().gender).table()


def test_tokens_and_names_are_escaped(reader, tmp_path):
    reader.save_html(tmp_path / "page.html")
    html = reader._repr_html_()
    assert html in (tmp_path / "page.html").read_text("utf-8")
    assert "<script" not in html and "<i>" not in html
    assert "&lt;script&gt;alert(1)&lt;/script&gt;&amp;amp;" in html
    assert html.count("<td ") == len(reader.frame())


def test_attached_readings_keep_their_graph():
    rig = DeepRig()
    reader = Record(rig.vectors, detach=False)
    with attach(rig.model, reader):
        rig.logits()
    (gradient,) = torch.autograd.grad(reader.values[0].sum(), rig.hf.model.embed_tokens.weight)
    assert set(gradient.any(1).nonzero()[:, 0].tolist()) == set(rig.ids[0].tolist())


@pytest.mark.browser
def test_page_shows_tokens_as_text_and_colours_by_sign(reader, tmp_path):
    from playwright.sync_api import sync_playwright

    chromium, path, requests = shutil.which("chromium"), tmp_path / "page.html", []
    assert chromium, "This test needs chromium on PATH."
    reader.save_html(path)
    expected = reader.table()[::-1]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=chromium, args=CHROMIUM_OFFLINE_FLAGS.split()
        )
        page = browser.new_page(viewport={"width": 375, "height": 800})
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        assert page.evaluate("document.scripts.length") == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
        table = page.locator("table").first
        tokens = [token for _, token in expected]
        assert MARKUP in tokens
        assert table.locator("th").all_text_contents() == ["layer", *tokens, "2", "0"]
        colours = table.locator("td").evaluate_all(
            "cells => cells.map(cell => getComputedStyle(cell).backgroundColor)"
        )
        assert ["230, 159, 0" in c for c in colours] == (expected.to_numpy() > 0).ravel().tolist()
        browser.close()
    assert requests == [path.as_uri()]
