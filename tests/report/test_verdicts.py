import subprocess
import sys
from dataclasses import replace
from math import nan

import pytest

from geomhooks.report import verdicts
from geomhooks.stats import MIN_CONTEXT_COUNT, MIN_HELD_OUT_COUNT
from tests.report import planted

RATIO = [f"off_target_kl_vs_raw{end}" for end in ("", "_low", "_high")]
TARGET = ["target", "target_low", "target_high"]
CHANGE = ["change", "change_low", "change_high"]


def compute_verdict(
    target=(0.8, 0.6, 1), control=0.2, chance=0.3, p=0.01, ratio=(0.5, 0.4, 0.6), other=(0, -1, 1)
):
    """The first concept's verdict, with the numbers that decide it replaced."""
    results = planted.run_standard()
    matrix, matched, methods = results.matrix.copy(), results.matched.copy(), results.methods.copy()
    methods[TARGET] = (5.0, 4.0, 6.0)  # Neither raw nor rotated is a threshold, however strong.
    methods.loc[methods.method == "metric", TARGET] = target
    methods = methods.assign(control="shuffled", control_target=control, chance=chance)
    matrix[CHANGE] = (0.0, -1.0, 1.0)
    diagonal, metric = matrix.concept == matrix.measured, matrix.method == "metric"
    matrix.loc[diagonal & metric, CHANGE] = target
    matrix.loc[metric & (matrix.measured == "second"), CHANGE] = other
    matched.loc[matched.method == "metric", RATIO] = ratio
    concepts = results.concepts.assign(p_value=p)
    changed = replace(results, matrix=matrix, matched=matched, methods=methods, concepts=concepts)
    return verdicts(changed).iloc[0]


def test_only_planted_concepts_move():
    table = verdicts(planted.run_standard())
    assert list(table) == ["concept", "moved", "versus_raw", "text", "method"]
    assert table.concept.tolist() == ["first", "second", "noise"]
    assert table.moved.tolist() == ["yes", "yes", "no"]


def test_text_contains_all_numbers():
    assert compute_verdict(other=(-0.3, -0.4, -0.2)).text == (
        "At a shift of 1, held-out pairs changed by 0.80 [0.60, 1.00] nats (2.23 times the odds). "
        "That is beyond a lucky random direction (0.30) and the strongest control (shuffled, 0.20) "
        "of its size. The concept's pairs agree more than by chance (sign-flip p = 0.01). It also "
        "moved second (-0.3). At an equal held-out effect of 2 nats, its off-target KL is "
        "0.50 [0.40, 0.60] times that of raw: better."
    )


@pytest.mark.parametrize(
    ("numbers", "moved", "versus_raw", "expected_text"),
    [
        ({"p": 0.05}, "yes", "better", "p = 0.05"),
        ({"p": 0.051}, "no", "not compared", "only by chance"),
        ({"p": nan}, "no", "not compared", "only by chance"),
        ({"target": (0.8, 0, 1)}, "no", "not compared", "not above 0"),
        ({"control": 0.6}, "no", "not compared", "not clearly beyond the strongest control"),
        ({"control": -0.9}, "yes", "better", "the strongest control (shuffled, -0.90)"),
        ({"chance": 0.6}, "no", "not compared", "not clearly beyond a lucky"),
        ({"chance": nan}, "yes", "better", "That is beyond the strongest"),
        ({"target": (0.8, nan, nan)}, "untested", "not compared", "0.80 [no interval]"),
        ({"target": (0, nan, nan)}, "no", "not compared", "no held-out pair's gap"),
        ({"ratio": (2, 1.1, 3)}, "yes", "worse", "2.00 [1.10, 3.00] times"),
        ({"ratio": (0.5, 0.2, 1)}, "yes", "no clear difference", "no clear difference"),
        ({"ratio": (2, 1, 3)}, "yes", "no clear difference", "no clear difference"),
        ({"ratio": (0.5, nan, nan)}, "yes", "not compared", "0.50 [no interval]"),
        ({"other": (0.081, 0.01, 0.1)}, "yes", "better", "moved second (+0.081)."),
        ({"other": (0.079, 0.01, 0.1)}, "yes", "better", "a tenth as much (2 tested)"),
        ({"other": (0.5, -0.1, 1)}, "yes", "better", "a tenth as much (2 tested)"),
        ({"other": (0.5, nan, nan)}, "yes", "better", "a tenth as much (1 tested)"),
    ],
)
def test_verdict_thresholds(numbers, moved, versus_raw, expected_text):
    row = compute_verdict(**numbers)
    assert (row.moved, row.versus_raw) == (moved, versus_raw)
    assert expected_text in row.text


@pytest.mark.filterwarnings("ignore:The method 'idle'")
@pytest.mark.parametrize(
    ("method", "moved", "expected_text"),
    [
        ("metric", ["yes", "too few pairs", "no"], "At a shift of 1,"),
        ("faint", ["yes", "too few pairs", "no"], "e-07"),
        ("clamp", ["yes", "too few pairs", "no"], "At a shift of 1, where the held-out change is"),
        ("half-way", ["yes", "too few pairs", "no"], "changed by 2.00"),
        ("backwards", ["no", "too few pairs", "no"], "not above 0"),
        ("absent", ["untested"] * 3, "no vector"),
        ("idle", ["no"] * 3, "changed nothing"),
        ("broken", ["untested"] * 3, "logits were not finite"),
    ],
)
def test_every_candidate_has_a_verdict(method, moved, expected_text):
    table = verdicts(planted.run_mixed_methods())
    rows = table[table.method == method]
    assert len(table) == 8 * 3 and rows.moved.tolist() == moved
    assert expected_text in rows.text.iloc[0]


def create_linked_pairs(count):
    """Pairs that are one group, since they share a token."""
    return [(40, hi) for _, hi in planted.pairs(0, count)]


@pytest.mark.parametrize(
    ("train", "test", "expected_text"),
    [
        (planted.pairs(0, 5), None, "has 5 independent pairs, and a test needs at least 6."),
        (
            create_linked_pairs(8),
            None,
            "1 independent pair, and a test needs at least 6. Of its 8 pairs",
        ),
        (create_linked_pairs(4) + planted.pairs(0, 8)[4:], None, "has 5 independent pairs"),
        (planted.pairs(0, 3), planted.pairs(0, 5)[3:], "has 5 independent pairs"),
        (
            planted.pairs(0)[4:],
            create_linked_pairs(4),
            "held-out set has 1 independent pair, and an interval",
        ),
        (planted.pairs(0), [(7, 7)], "held-out set has 0 independent pairs"),
    ],
)
def test_too_few_pairs_reports_counts(train, test, expected_text):
    held_out = test and {"only": test}
    results = planted.run_experiment(
        {"only": train}, held_out=held_out, methods=["metric"], screen=True
    )
    row = verdicts(results).iloc[0]
    assert row.moved == "too few pairs" and expected_text in row.text


@pytest.mark.parametrize("held_out", [0, MIN_HELD_OUT_COUNT])
def test_minimum_pair_count_gives_a_verdict(held_out):
    six = planted.pairs(0, 6)
    given = {"only": six[:held_out]} if held_out else None
    results = planted.run_experiment({"only": six[held_out:]}, held_out=given, methods=["metric"])
    assert verdicts(results).moved[0] in ("yes", "no")


def test_only_context_dependent_edits_need_distinct_contexts():
    def compute_verdicts(distinct):
        contexts = [[3, 4 + index] for index in range(distinct)] * 2
        only = {"only": planted.pairs(0)}
        return verdicts(
            planted.run_experiment(only, contexts=contexts, methods=["metric", "clamp"])
        )

    min_count = MIN_CONTEXT_COUNT
    short = compute_verdicts(min_count - 1)
    assert short.moved.tolist() == ["yes", "too few contexts"]
    assert (
        f"has {min_count - 1} distinct" in short.text[1] and f"least {min_count}." in short.text[1]
    )
    assert compute_verdicts(min_count).moved.tolist() == ["yes", "yes"]


def test_side_effects_are_sorted_by_magnitude():
    results = planted.run_special_names()
    change = results.matrix.measured.map(
        dict(zip(planted.SPECIAL_NAMES, (1, 0.2, -0.6, 0.3, 0.5, 0.4), strict=True))
    )
    matrix = results.matrix.assign(**dict.fromkeys(CHANGE, change))
    text = verdicts(replace(results, matrix=matrix)).text[0]
    assert (
        f"[red] =1+1 (-0.6), two\\nlines (+0.5), {planted.SPECIAL_NAMES[5]} (+0.4) and 2 more."
        in text
    )


@pytest.mark.parametrize(
    ("names", "count", "moved", "expected_text"),
    [
        (["metric"], 12, "yes", "not held against a meaningless control"),
        (["metric", "rotated"], 12, "yes", "No reference was run"),
        (["raw", "random"], 12, "untested", "No candidate method was run"),
        (["unedited"], 12, "untested", "No candidate method was run"),
    ],
)
def test_text_names_missing_roles(names, count, moved, expected_text):
    row = verdicts(planted.run_experiment({"only": planted.pairs(0, count)}, methods=names)).iloc[0]
    assert (row.moved, row.versus_raw) == (moved, "not compared")
    assert expected_text in row.text


def test_report_imports_no_torch_or_pyplot(tmp_path):
    planted.run_standard().save(tmp_path)
    script = """
import sys
from geomhooks import Results, report
results = Results.load(sys.argv[1])
report.verdicts(results)
assert "matplotlib" not in sys.modules
report.write_report(results, sys.argv[1] + "/report.html")
assert not {"torch", "transformers", "matplotlib.pyplot"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
