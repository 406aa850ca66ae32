"""Results that earlier releases wrote."""

import json
from pathlib import Path

import pandas as pd
import pytest

from geomhooks import Results
from geomhooks.core.files import compute_checksum
from geomhooks.report import verdicts, write_report
from geomhooks.report.messages import describe_notes, describe_text_reason, describe_unmatched
from geomhooks.results.schema import TABLES, MethodNote, TextReason, UnmatchedReason

STORED = Path(__file__).parents[1] / "stored"
STATUS_COLUMNS = {"methods": "note", "unmatched": "reason", "recommendations": "reason"}


def assert_migrated(results, name, stored):
    """Every stored value is unchanged, except that the sentences are now in `detail`."""
    if name in STATUS_COLUMNS:
        column = STATUS_COLUMNS[name]
        assert getattr(results, name).detail.tolist() == stored[column].tolist()
        stored = stored.drop(columns=column)
    pd.testing.assert_frame_equal(getattr(results, name)[stored.columns], stored)


@pytest.mark.parametrize("name", ["results-v1", "results-v1-controls"])
def test_format_1_keeps_stored_values_and_lists_every_method(name, tmp_path):
    results = Results.load(STORED / name)
    for path in (STORED / name / "tables").glob("*.parquet"):
        stored = pd.read_parquet(path)
        pd.testing.assert_frame_equal(getattr(results, path.stem)[stored.columns], stored)
    targets = results.matrix.query("concept == measured")
    assert results.methods.target_low.equals(targets.change_low.reset_index(drop=True))
    assert results.methods[["size", "chance"]].isna().all(axis=None)
    listed = pd.concat([results.matched, results.unmatched])[["concept", "method"]]
    expected_count = len(results.concepts) * len(results.manifest["settings"]["methods"])
    assert len(listed) == len(listed.drop_duplicates()) == expected_count

    results.save(tmp_path)
    pd.testing.assert_frame_equal(verdicts(Results.load(tmp_path)), verdicts(results))
    write_report(results, tmp_path / "report.html")
    assert "moved: no" in (tmp_path / "report.html").read_text("utf-8")


def test_format_1_summary_matches_pairs():
    results = Results.load(STORED / "results-v1")
    assert results.summary.shape == (2, 24) and results.manifest["contexts"]["used"] == 20
    mean_change = results.pairs.query("concept == 'a'").change.mean()
    assert results.summary.target[0] == pytest.approx(mean_change)


def test_format_1_derives_roles_controls_and_verdicts():
    results = Results.load(STORED / "results-v1-controls")
    methods = results.methods.query("concept == 'real'").set_index("method")
    assert methods.role.tolist() == ["candidate", "reference", *["control"] * 3, "candidate"]
    assert methods.control_target["metric"] == methods.target[["random", "shuffled"]].max()
    assert methods.control["mine"] == ""  # Its size is unknown, so no control is comparable.
    assert results.concepts.groups.tolist() == [12, 12, 4, 1]
    moved = verdicts(results).groupby("method").moved.agg(list)
    assert moved["metric"] == ["yes", "no", "too few pairs", "too few pairs"]
    assert moved["mine"] == ["yes", *["untested"] * 3]


def test_format_2_keeps_stored_values_and_reports_rule_1(tmp_path):
    results = Results.load(STORED / "results-v2")
    for path in (STORED / "results-v2" / "tables").glob("*.parquet"):
        stored = pd.read_parquet(path)
        if path.stem == "recommendations":
            assert stored.reason.str.startswith("Too little evidence").all()
            stored["verdict"] = stored.verdict.replace("none works", "too little evidence")
        assert_migrated(results, path.stem, stored)
    assert set(results.recommendations.reason) == {TextReason.TOO_FEW_PROMPTS}
    assert set(results.unmatched.reason) == {UnmatchedReason.NOT_AIMED}
    results.save(tmp_path)
    write_report(Results.load(tmp_path), tmp_path / "report.html")
    assert "from rule 1, of geomhooks 0.2.0" in (tmp_path / "report.html").read_text("utf-8")


def test_format_2_has_all_its_tables():
    results = Results.load(STORED / "results-v2")
    assert set(results.methods.evaluator) == {"constant", "activations"}
    assert results.unmatched.reason.all() and len(results.texts) and len(results.recommendations)


def test_format_3_keeps_stored_values(tmp_path):
    results = Results.load(STORED / "results-v3")
    for path in (STORED / "results-v3" / "tables").glob("*.parquet"):
        assert_migrated(results, path.stem, pd.read_parquet(path))
    write_report(results, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "from rule 2" in page and "rule 1" not in page


def test_format_5_loads_unchanged(tmp_path):
    results = Results.load(STORED / "results-v5")
    for path in (STORED / "results-v5" / "tables").glob("*.parquet"):
        pd.testing.assert_frame_equal(getattr(results, path.stem), pd.read_parquet(path))
    write_report(results, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "Edited the outputs of blocks" in page and "text is about cat, dog." in page


def test_format_4_keeps_stored_values(tmp_path):
    results = Results.load(STORED / "results-v4")
    for path in (STORED / "results-v4" / "tables").glob("*.parquet"):
        stored = pd.read_parquet(path)
        pd.testing.assert_frame_equal(getattr(results, path.stem)[stored.columns], stored)
    assert results.recommendations.versus_prompt.isna().all()
    assert results.unmatched.reason.tolist() == [UnmatchedReason.NOT_AIMED]
    write_report(results, tmp_path / "report.html")
    assert "needs 22 distinct prompts" in (tmp_path / "report.html").read_text("utf-8")


@pytest.fixture
def migrate_sentence(tmp_path):
    """Loads format 3 results whose table `name` has only `sentence`, and returns that row."""

    def migrate(name, sentence):
        (tmp_path / "tables").mkdir()
        checksums = {}
        for table in TABLES:
            columns = {STATUS_COLUMNS.get(table, "concept"): [sentence] if table == name else []}
            data = pd.DataFrame(columns, dtype=str).to_parquet()
            (tmp_path / f"tables/{table}.parquet").write_bytes(data)
            checksums[table] = compute_checksum(data)
        manifest = {"format_version": 3, "tables": checksums}
        (tmp_path / "manifest.json").write_text(json.dumps(manifest))
        return getattr(Results.load(tmp_path), name).iloc[0]

    return migrate


UNMATCHED_SENTENCES = {
    "It has no held-out effect, by design.": UnmatchedReason.NOT_AIMED,
    "The concept is a contrast: estimated from contexts.": UnmatchedReason.NO_PAIRS,
    "It has no vector for this concept.": UnmatchedReason.NO_VECTOR,
    "There are no held-out pairs to measure its effect on.": UnmatchedReason.NO_HELD_OUT_PAIRS,
    "The interval of its held-out effect includes 0.": UnmatchedReason.INTERVAL_INCLUDES_ZERO,
    "It moves held-out pairs the wrong way.": UnmatchedReason.WRONG_SIGN,
    "Less than a twentieth of its effect carries over to held-out pairs.": UnmatchedReason.OVERFIT,
    "It changes nothing.": UnmatchedReason.CHANGES_NOTHING,
    "Its held-out effect could not be measured at any shift.": UnmatchedReason.NOT_FINITE,
    "It refused a shift of 3: {It changes nothing}": UnmatchedReason.SHIFT_REFUSED,
    "The search found no shift with an effect of 2 nats": UnmatchedReason.GOAL_SKIPPED,
    "Its held-out effect does not grow to 2 nats": UnmatchedReason.GOAL_NOT_REACHED,
    "12 trials found no shift with an effect of 2 nats": UnmatchedReason.TRIALS_EXHAUSTED,
    "The reason was not recorded in this folder's format.": UnmatchedReason.UNKNOWN,
}
UNCONFIRMED = "On the prompts that did not choose it, "
VIOLATION = "repetition is up by 0.90 (limit 0.05)."
TEXT_SENTENCES = {
    "": "",
    "There are no held-out pairs to count.": TextReason.NO_HELD_OUT_PAIRS,
    "A verdict needs 22 distinct prompts, and there are 2.": TextReason.TOO_FEW_PROMPTS,
    "Too little evidence: half of the prompts choose the shift": TextReason.TOO_FEW_PROMPTS,
    "Too little evidence: the unedited texts of 1 of 9 prompts have a held-out word.": (
        TextReason.TOO_FEW_WORDS
    ),
    "At 2 the probabilities move as intended, but only 1 of 30 texts have a held-out word.": (
        TextReason.TOO_FEW_WORDS
    ),
    "No shift has a clear effect.": TextReason.NO_EFFECTIVE_SHIFT,
    "No shift changes enough texts as intended.": TextReason.NO_EFFECTIVE_SHIFT,
    f"The effect is clear only where the text suffers. At 8, {VIOLATION}": (
        TextReason.LIMITS_VIOLATED
    ),
    UNCONFIRMED + VIOLATION: TextReason.LIMITS_VIOLATED,
    f"{UNCONFIRMED}too few texts change as intended.": TextReason.EFFECT_TOO_SMALL,
    f"{UNCONFIRMED}the effect is not clear; {VIOLATION}": TextReason.EFFECT_UNCLEAR,
    f"{UNCONFIRMED}random vectors of the same size can do as much.": TextReason.WITHIN_CHANCE,
    "An unknown sentence.": TextReason.UNKNOWN,
}


@pytest.mark.parametrize(("sentence", "expected"), UNMATCHED_SENTENCES.items())
def test_unmatched_sentence_becomes_an_enum_value(sentence, expected, migrate_sentence):
    row = migrate_sentence("unmatched", sentence)
    assert (row.reason, describe_unmatched(row)) == (expected, sentence)


@pytest.mark.parametrize(("sentence", "expected"), TEXT_SENTENCES.items())
def test_recommendation_sentence_becomes_an_enum_value(sentence, expected, migrate_sentence):
    row = migrate_sentence("recommendations", sentence)
    assert (row.reason, describe_text_reason(row, {})) == (expected, sentence)


@pytest.mark.parametrize(
    ("sentence", "expected"),
    [
        ("", ""),
        ("It changed no logit in any context.", MethodNote.CHANGES_NOTHING),
        (
            "It uses a vector estimated from contexts (5), not metric-derived. Its logits were not "
            "finite at the shifts [4.0, 8.0]. It is not in the quadruples table, which is for "
            "constant vectors.",
            MethodNote.NOT_FINITE,
        ),
    ],
)
def test_note_sentence_becomes_columns_that_reproduce_it(sentence, expected, migrate_sentence):
    row = migrate_sentence("methods", sentence)
    assert (row.note, row.detail) == (expected, sentence)
    assert describe_notes(row) == sentence
