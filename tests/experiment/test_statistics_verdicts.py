"""That a verdict carries the tables' numbers, and what it says where one of them is missing."""

from dataclasses import replace
from math import nan

import pandas as pd
import pytest

from geomhooks.report.verdicts import compute_verdicts
from tests.experiment.studies import STUDIES

RATIO = [f"off_target_kl_vs_raw{end}" for end in ("", "_low", "_high")]
TARGET = ["target", "target_low", "target_high"]
CHANGE = ["change", "change_low", "change_high"]


@pytest.fixture(scope="module")
def results():
    """Its first verdict is a yes, for the metric on "crossed", among three concepts."""
    full = STUDIES["usual"].results
    return replace(full, concepts=full.concepts[:1])


def replace_values(results, table, columns, numbers, where=None):
    changed = getattr(results, table).copy()
    changed.loc[changed.eval(where) if where else changed.index, columns] = numbers
    return replace(results, **{table: changed})


def replace_context_counts(results, **counts):
    return replace(results, manifest=results.manifest | {"contexts": counts})


def test_verdict_matches_table_values(results):
    metric, clamp, _ = compute_verdicts(results)
    for verdict in (metric, clamp):
        row = results.methods[results.methods.method == verdict.method].iloc[0]
        assert (verdict.shift, *verdict.target) == tuple(row[["shift", *TARGET]])
    assert (metric.moved, metric.shortage) == ("yes", "")
    assert metric.ratio == tuple(results.matched[RATIO].iloc[0])


def test_run_without_candidates_has_verdict_per_concept():
    found = [(v.concept, v.method, v.text) for v in compute_verdicts(STUDIES["too little"].results)]
    text = "No candidate method was run."
    assert found == [(concept, "", text) for concept in ("few", "chain", "given")]


@pytest.mark.parametrize("counts", [{"used": 50, "distinct": 7}, {"used": 7}])
def test_unbounded_ratio_requests_more_contexts(results, counts):
    few = replace_context_counts(results, **counts)
    shortage = "The run has 7 distinct contexts, and an interval for a KL needs at least 8."
    for ratio, expected in (((0.5, nan, nan), shortage), ((0.5, 0.4, 0.6), ""), ((nan,) * 3, "")):
        verdict = compute_verdicts(replace_values(few, "matched", RATIO, ratio))[0]
        assert verdict.shortage == expected and verdict.text.endswith(expected)
    assert verdict.text.endswith(
        "It is not compared with raw, as the ratio of their off-target KLs is undefined."
    )


@pytest.mark.parametrize(
    ("others", "words"),
    [
        ((0.5, 0.0, 1.0), "No other concept clearly moved"),
        ((-0.5, -1.0, 0.0), "No other concept clearly moved"),
        ((-0.5, -1.0, 0.5), "No other concept clearly moved"),
        ((0.1, 0.05, 0.15), "It also moved given (+0.1) and noise (+0.1). "),
        ((0.5, nan, nan), ". No other concept could be tested for side effects. At"),
    ],
)
def test_side_effect_threshold_is_one_tenth(results, others, words):
    changed = replace_values(results, "matrix", CHANGE, (1.0, 0.9, 1.1))
    changed = replace_values(changed, "matrix", CHANGE, others, "concept != measured")
    assert words in compute_verdicts(changed)[0].text


@pytest.mark.parametrize(("size", "change"), [(0.0, 1.0), (1.0, nan), (1.0, 1.0)])
def test_side_effects_require_target_effect(results, size, change):
    changed = replace_values(results, "methods", "size", size)
    changed = replace_values(changed, "matrix", CHANGE, (1.0, 0.9, 1.1))
    changed = replace_values(changed, "matrix", "change", change, "concept == measured")
    text = compute_verdicts(changed)[0].text
    assert ("also moved" in text) == (size == change) and "other concept" not in text


@pytest.mark.parametrize(("count", "ending"), [(3, "and c (+1). "), (4, "c (+1) and 1 more. ")])
def test_side_effect_list_is_truncated_at_three(results, count, ending):
    own = replace_values(results, "matrix", CHANGE, (1.0, 0.9, 1.1)).matrix.query(
        "concept == measured"
    )
    others = (own.assign(measured=name) for name in "abcd"[:count])
    assert ending in compute_verdicts(replace(results, matrix=pd.concat([own, *others])))[0].text
