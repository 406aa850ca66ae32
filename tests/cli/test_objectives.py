"""The `objectives` command."""

import json

import pandas as pd
import pytest
from matplotlib.image import imread
from transformers import AutoModelForSequenceClassification

from geomhooks import MultiObjectiveGeometry, push_effects
from tests import tiny


def test_prints_summary_and_protects_heatmap(run_command, tmp_path):
    labels = dict(enumerate(["$a$", "[red]", "c"]))
    tiny.model("llama", loader=AutoModelForSequenceClassification, id2label=labels).save_pretrained(
        "model"
    )
    code, out, _ = run_command("objectives model --texts contexts.txt")
    assert code == 0 and "[red]" in out and "correlation" in out and "exploratory" in out
    assert (tmp_path / "objectives.png").read_bytes().startswith(b"\x89PNG")
    assert "--overwrite" in run_command("objectives model")[2]
    assert json.loads(run_command("objectives model --json --overwrite")[1])["n_objectives"] == 3
    assert imread("objectives.png").ndim == 3
    edited = (tmp_path / "objectives.png").read_bytes().replace(b"Matplotlib", b"My own app")
    (tmp_path / "objectives.png").write_bytes(edited)
    assert "Can't replace objectives.png" in run_command("objectives model --overwrite")[2]
    assert (tmp_path / "objectives.png").read_bytes() == edited


def test_push_effects_match_api(run_command):
    labels = dict(enumerate(["a", "[red]\x1b", "c"]))
    model = tiny.model("llama", loader=AutoModelForSequenceClassification, id2label=labels)
    model.save_pretrained("model")
    arguments = "objectives model --texts contexts.txt --overwrite --push a --hold c --shifts 2,-1"
    head = MultiObjectiveGeometry.from_hf(model)
    expected = push_effects(
        model, head, tiny.TEXTS, tiny.tokenizer(), push="a", hold="c", shifts=[2, -1], seed=3
    )
    actual = pd.DataFrame(json.loads(run_command(arguments, "--json", "--seed", "3")[1])["pushes"])
    numbers = expected.select_dtypes("number").astype(float)
    pd.testing.assert_frame_equal(actual[list(numbers)].astype(float), numbers, atol=1e-5)

    out = run_command(arguments)[1]
    held = expected.query("method == 'push' and role == 'held' and shift == 2").iloc[0]
    expected_change = held.probability_change
    rows = [row for row in out.splitlines() if row.startswith("a +2") and "c (held)" in row]
    printed_change = rows[1].partition("[")[0].split()[-1]  # The second table is probability.
    assert float(printed_change) == pytest.approx(expected_change, rel=0.05)
    assert "true by construction" in out and "\x1b" not in out
    assert "'d'" in run_command(arguments, "--push", "d")[2]
