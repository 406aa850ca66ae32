"""The analyses' tables and the levels of chance, against their definitions."""

import itertools

import numpy as np
import pytest
import torch
from scipy import stats
from transformers import AutoModelForSequenceClassification

from geomhooks import (
    Experiment,
    GeometryError,
    MultiObjectiveGeometry,
    RepresentationGeometry,
    activations,
    score_correlation,
    separation,
)
from tests import tiny
from tests.experiment import oracle, studies
from tests.experiment.oracle_bounds import Bound, draw_unit_weights
from tests.experiment.studies import CROSSED, NOISE, STUDIES, Study

USUAL = STUDIES["usual"]


@pytest.fixture(scope="module")
def geometry():
    return RepresentationGeometry.from_hf(studies.model())


def compare_readings(lo, hi):
    """[..., lo, hi]: 1 where the hi reading is larger, and a half for a tie."""
    return np.heaviside(hi[..., None, :] - lo[..., None], 0.5)


def build_separation_row(name, pairs, lo, hi, null):
    """`lo` and `hi` are indices of contexts, and `null` has the random concepts."""
    readings = USUAL.h @ USUAL.differences(pairs).mean(0)
    won = compare_readings(readings[lo], readings[hi])
    units = min(len(set(lo)), len(set(hi)))
    lo_weights, hi_weights = draw_unit_weights(25, "lo")[:, lo], draw_unit_weights(25, "hi")[:, hi]
    drawn = (lo_weights @ won * hi_weights).sum(1) / (lo_weights.sum(1) * hi_weights.sum(1))
    unseen = stats.beta.rvs(1, units, size=len(drawn), random_state=0)
    by_chance = null @ USUAL.h.T
    distances = abs(compare_readings(by_chance[:, lo], by_chance[:, hi]).mean((1, 2)) - 0.5)
    as_good = (distances >= abs(won.mean() - 0.5) - 1e-12).sum()
    return {
        "concept": name,
        "origin": "token pairs",
        "auroc": pytest.approx(won.mean()),
        "auroc_low": Bound(won.mean(), np.percentile(drawn * (1 - unseen), 2.5)),
        "auroc_high": Bound(won.mean(), np.percentile(drawn * (1 - unseen) + unseen, 97.5)),
        "null_low": pytest.approx(0.5 - np.percentile(distances, 95)),
        "null_high": pytest.approx(0.5 + np.percentile(distances, 95)),
        "p_value": pytest.approx((1 + as_good) / (1 + len(null))),
    }


@pytest.mark.parametrize("seed", [None, 3])
def test_separation_matches_oracle(geometry, seed):
    concepts = {"crossed": CROSSED, "noise": NOISE, "reversed": [pair[::-1] for pair in NOISE]}
    order = np.argsort(USUAL.h[:24] @ USUAL.differences(CROSSED).mean(0)).tolist()
    # The sides overlap in their readings, and one context comes three times.
    lo = order[:9] + order[9:17:2]
    hi = [*sorted(set(order) - set(lo)), order[-1], order[-1]]
    sides = [geometry.intervention(USUAL.h[side]) for side in (lo, hi)]
    options = {} if seed is None else {"seed": seed}
    own = [geometry.concept(pairs, name) for name, pairs in concepts.items()]
    actual = separation(geometry, own, *sides, **options).to_dict("records")
    for row, (name, pairs) in zip(actual, concepts.items(), strict=True):
        null = geometry.random_concepts(len(pairs), draws=200, **options).raw.numpy()
        assert build_separation_row(name, pairs, lo, hi, null) == row


def test_separation_counts_ties_as_half():
    geometry = RepresentationGeometry.fit([[0.0, 2, 0, 2], [0, 0, 1, 1]])
    lo, hi = [[0.0, 5], [1, 4], [1, 3], [2, 2]], [[1.0, 0], [2, 1], [3, 7]]
    sides = map(geometry.intervention, (lo, hi))
    (auroc,) = separation(geometry, [geometry.concept([(0, 1)])], *sides).auroc
    assert auroc == pytest.approx(stats.mannwhitneyu(hi, lo).statistic[0] / 12)


def test_single_context_gives_auroc_without_bounds():
    geometry = RepresentationGeometry.fit([[0.0, 2, 0, 2], [0, 0, 1, 1]])
    sides = map(geometry.intervention, ([[1.0, 0]], [[0.0, 0], [2, 0], [3, 0]]))
    row = separation(geometry, [geometry.concept([(0, 1)])], *sides).iloc[0]
    assert row.auroc == pytest.approx(2 / 3) and np.isnan([row.auroc_low, row.auroc_high]).all()


def test_activations_equal_last_hidden_states(geometry):
    actual = activations(studies.model(), geometry, USUAL.contexts)
    np.testing.assert_allclose(actual.raw, USUAL.h, rtol=1e-5)


def test_random_concepts_match_random_token_pairs(geometry):
    actual = geometry.random_concepts(5, draws=1000).raw.numpy()
    expected = oracle.random_concepts(USUAL.weight, 5, 1000, np.random.default_rng(1))
    for actual_axis, expected_axis in zip(actual.T, expected.T, strict=True):
        assert stats.ks_2samp(actual_axis, expected_axis).pvalue > 1e-3


def test_score_correlation_matches_oracle():
    names = ["helpful", "honest", "brief"]
    loader = AutoModelForSequenceClassification
    model = tiny.model("llama", loader=loader, id2label=dict(enumerate(names))).requires_grad_(
        False
    )
    texts = [[token % 150 + 4 for token in text] for text in studies.CONTEXTS[:9]]
    scores = np.concatenate([model(torch.tensor([text])).logits for text in texts])
    weight, expected = model.score.weight.double().numpy(), []
    for i, j in itertools.combinations(range(3), 2):
        cosine = oracle.cosines(weight[i], weight[j], np.eye(32))
        correlation = stats.pearsonr(scores[:, i], scores[:, j]).statistic
        numbers = {"cosine": cosine, "z": cosine * 32**0.5, "correlation": correlation, "n": 9}
        row = {"objective": names[i], "other": names[j]} | numbers
        expected.append(pytest.approx(row, abs=1e-5))
    actual = score_correlation(model, MultiObjectiveGeometry.from_hf(model), texts, None)
    bounds = ["correlation_low", "correlation_high"]  # Their oracle is in test_correlation.py.
    assert actual.drop(columns=bounds).to_dict("records") == expected


@pytest.mark.parametrize("name", ["usual", "another metric"])
def test_null_cosine_is_95th_percentile(name):
    study = STUDIES[name]
    typical = min(len(study.all_pairs(concept)) for concept in ("crossed", "given"))
    null = study.geometry.random_concepts(typical, draws=40, seed=study.seed).raw.numpy()
    a, b = (null[list(side)] for side in zip(*itertools.permutations(range(40), 2), strict=True))
    for column, inner in (("metric_null", np.linalg.inv(study.metric)), ("raw_null", np.eye(8))):
        expected = np.percentile(abs(oracle.cosines(a, b, inner)), 95)
        np.testing.assert_allclose(study.results.cosines[column], expected)


def test_p_values_match_exact_permutation_test():
    """Linked pairs turn together. The concepts run from clear to meaningless."""
    concepts = {f"{n} clear": CROSSED[:n] for n in (2, 3, 4, 6)}
    concepts |= {f"noise {n}": studies.block(150 + n, 7) for n in range(6)}
    concepts["linked"] = [*studies.block(160, 5), (160, 171), (160, 172), (163, 173)]
    study = Study(concepts, ("metric",), USUAL.contexts[:1], shifts=(1.0,))
    for concept, actual in study.results.concepts[["concept", "p_value"]].values:
        unit = oracle.get_unit_indices(concepts[concept], among=concepts[concept])
        signs = np.array(list(itertools.product([1, -1], repeat=unit.max() + 1)))
        agreement = oracle.agreement(study, concept, signs[:, unit])
        exact = np.mean(agreement >= agreement[0] - 1e-9)
        assert actual == pytest.approx(exact, abs=1e-9 + 3.5 * (exact * (1 - exact) / 1000) ** 0.5)
        assert actual >= 2 / len(signs)


def test_chance_is_exceeded_by_one_direction_in_40():
    model, pairs = tiny.model("llama"), studies.block(10, 12)
    options = {"held_out": {"a": pairs[6:]}, "methods": ["metric"], "shifts": [1]}
    row = Experiment({"a": pairs[:6]}, [[5]], **options).run(model).methods.iloc[0]
    weight = model.lm_head.weight.detach().double().numpy()
    inverse = np.linalg.inv(np.cov(weight.T))
    vectors = np.random.default_rng(0).multivariate_normal(np.zeros(32), inverse, 10_000)
    changes = vectors @ weight.T
    changes *= row["size"] / changes.std(1, keepdims=True)
    lo, hi = np.transpose(pairs[6:])
    effects = (changes[:, hi] - changes[:, lo]).mean(1)
    assert np.mean(effects > row.chance) == pytest.approx(1 / 40, abs=0.005)


def test_separation_rejects_invalid_input(geometry):
    concept, rows = geometry.concept(NOISE), geometry.intervention(USUAL.h)
    assert separation(geometry, concept, rows, rows).auroc.tolist() == [0.5]
    for lo in (rows[0], rows[:0]):
        with pytest.raises(GeometryError, match=r"separation takes \[context, d_model\]"):
            separation(geometry, [concept], lo, rows)
    with pytest.raises(GeometryError, match="separation"):
        separation(geometry, [concept], rows, geometry.measurement(USUAL.h))
    with pytest.raises(GeometryError, match="separation"):
        separation(geometry, [NOISE], rows, rows)
