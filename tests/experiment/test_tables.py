"""Every cell of every table against an oracle that shares no code with geomhooks."""

import itertools
from collections import defaultdict

import numpy as np
import pandas as pd
import pytest

from tests.experiment import oracle, oracle_tables
from tests.experiment.oracle_bounds import Bound
from tests.experiment.oracle_tables import TABLES, cells, list_mismatches
from tests.experiment.studies import STUDIES


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize("study", STUDIES)
def test_cells_match_oracle(study, table):
    wrong = list_mismatches(STUDIES[study], table)
    assert not wrong, "\n".join(map(str, wrong[:10]))


def test_all_columns_have_an_oracle():
    filled = defaultdict(set)
    for study in STUDIES.values():
        for name, table in vars(study.results).items():
            if isinstance(table, pd.DataFrame) and len(table):
                assert name in TABLES, f"Write an oracle for the table {name!r}."
                assert list(table) == list(oracle_tables.rows(study, name)[0]), name
                filled[name].update(table.dropna(axis=1, how="all"))
    # No study fills these. test_matching.py and test_tables_edges.py check their values.
    filled["unmatched"] |= {"non_finite_shift", "refused_shift"}
    # An empty table has the same columns, and no column is checked only against NaN.
    for study, name in itertools.product(STUDIES.values(), TABLES):
        assert set(getattr(study.results, name)) == filled[name], name


def test_mean_interval_width_matches_oracle():
    """Monte Carlo error averages out over rows, so this sees a smaller fault than one cell can."""
    ratios = defaultdict(list)
    for study, table in itertools.product(STUDIES.values(), ("summary", "matched", "matrix")):
        for _, column, actual, bound in cells(study, table):
            if isinstance(bound, Bound) and abs(bound.value - bound.estimate) > 1e-9:
                ratios[column].append((actual - bound.estimate) / (bound.value - bound.estimate))
    means = {column: np.mean(own) for column, own in ratios.items()}
    assert len(means) == 20 and means == pytest.approx(dict.fromkeys(means, 1), abs=0.06)


@pytest.mark.parametrize("study", STUDIES.values(), ids=STUDIES)
def test_folds_are_balanced_and_disjoint(study):
    for concept in study.concepts.keys() - study.held_out.keys() - {"chain"}:
        tests = [test for _, test in study.folds[concept]]
        assert sorted(itertools.chain(*tests)) == sorted(study.concepts[concept])
        assert len(tests) == 3 and np.ptp([len(test) for test in tests]) <= 1
        for train, test in study.folds[concept]:
            assert oracle.get_tokens(train).isdisjoint(oracle.get_tokens(test))


@pytest.mark.parametrize("study", STUDIES.values(), ids=STUDIES)
def test_control_vectors_are_distinct_with_metric_norm(study):
    directions = []
    for concept, method in itertools.product(study.concepts, study.methods):
        for fold, (train, _) in enumerate(study.folds[concept]):
            (metric,) = oracle.compute_unit_vectors(study, concept, "metric", train)
            for v in study.drawn(concept, method, fold) if method in oracle.CONTROLS else ():
                assert v @ study.metric @ v == pytest.approx(metric @ study.metric @ metric)
                directions.append(tuple((v / np.linalg.norm(v)).round(6)))
    assert len(set(directions)) == len(directions)


def test_shuffled_equals_metric_with_flipped_pairs():
    study = STUDIES["usual"]
    ((train, _),) = study.folds["given"]
    for vector in study.drawn("given", "shuffled", 0):
        signs, (residual,), *_ = np.linalg.lstsq(study.differences(train).T, study.metric @ vector)
        assert residual < 1e-18 and abs(signs) == pytest.approx(abs(signs[0]))
