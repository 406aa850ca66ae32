"""`push_effects` against whole passes of the model under a plain PyTorch hook."""

import numpy as np
import pytest
import torch
from pandas.testing import assert_frame_equal
from scipy import special, stats
from torch import nn

from geomhooks import GeometryError, MultiObjectiveGeometry, Steer, attach, push_effects
from geomhooks.analysis.reward_interventions import EffectEstimator, ProbabilityRule
from geomhooks.analysis.reward_scores import RewardScores
from tests import tiny
from tests.test_rewards import HEADS, NAMES, create_classifier

_RNG = np.random.default_rng(0)
TEXTS = [_RNG.integers(4, tiny.VOCAB, count).tolist() for count in [3, 5] * 12]


def get_head(model):
    return model.score if hasattr(model, "score") else model.classifier


def get_weight(model):
    return get_head(model).weight.detach().double().numpy()


def compute_model_scores(model, vector):
    """For each text, the `[position, objective]` scores with `vector` added to the head's input."""
    edit = torch.tensor(vector).float()
    with get_head(model).register_forward_pre_hook(lambda _, args: args[0] + edit), torch.no_grad():
        return [model(torch.tensor([row])).logits.view(-1, 3).double().numpy() for row in TEXTS]


def run_push_effects(model, texts=TEXTS, **options):
    return push_effects(model, MultiObjectiveGeometry.from_hf(model), texts, None, **options)


def select_rows(table, method):
    return table[table.method == method].reset_index(drop=True)


def compute_measures(before, after, rule="softmax"):
    if rule == "softmax":
        p = special.softmax(after, -1)
        was_chosen, is_chosen = (s == s.max(-1, keepdims=True) for s in (before, after))
    else:
        p, was_chosen, is_chosen = special.expit(after), before > 0, after > 0
    with np.errstate(invalid="ignore"):
        confidence = (p * was_chosen).sum(-2) / was_chosen.sum(-2)
    means = {"score": after, "probability": p, "share": is_chosen}
    return {name: values.mean(-2) for name, values in means.items()} | {"confidence": confidence}


@pytest.mark.parametrize(
    ("head", "rule"), [*((head, "softmax") for head in HEADS), (HEADS[0], "sigmoid")]
)
def test_measures_match_model_under_least_norm_edit(head, rule):
    model = create_classifier(*head)
    if rule == "sigmoid":
        model.config.problem_type = "multi_label_classification"
    table = run_push_effects(model, push="helpful", hold="brief", shifts=[2, -0.5])
    assert table.attrs["probability"] == rule
    assert table.attrs["live_check"]["max_difference"] < 1e-5
    before = np.concatenate(compute_model_scores(model, np.zeros(32)))
    unedited = compute_measures(before, before, rule)
    for shift, rows in table.groupby("shift"):
        vector = np.linalg.lstsq(get_weight(model)[[0, 2]], [shift, 0], rcond=None)[0]
        pushed = compute_measures(before, np.concatenate(compute_model_scores(model, vector)), rule)
        for method, expected in {"noop": unedited, "push": pushed}.items():
            actual = select_rows(rows, method)
            assert actual.objective.tolist() == NAMES
            assert actual.role.tolist() == ["pushed", "free", "held"]
            for name, values in expected.items():
                np.testing.assert_allclose(actual[name], values, atol=1e-5)
                change = values - unedited[name]
                np.testing.assert_allclose(actual[f"{name}_change"], change, atol=1e-5)


def test_controls_are_isotropic_with_norm_of_push():
    model = create_classifier(*HEADS[0])
    table, weight = run_push_effects(model, push="honest", shifts=3), get_weight(model)
    before, norm = (
        np.concatenate(compute_model_scores(model, np.zeros(32))),
        3 / np.linalg.norm(weight[1]),
    )
    spaces = {"random": np.eye(32), "random_in_head": np.linalg.qr(weight.T)[0].T}
    for method, axes in spaces.items():
        directions = stats.uniform_direction(len(axes), seed=0).rvs(4000) @ axes
        drawn = compute_measures(before, before + (norm * directions @ weight.T)[:, None])
        actual = select_rows(table, method)
        np.testing.assert_allclose(actual.score_change, 0, atol=1e-12)
        np.testing.assert_allclose(actual.probability, drawn["probability"].mean(0), atol=0.02)
        for name in ("score", "probability"):
            magnitudes = np.abs(drawn[name] - compute_measures(before, before)[name])
            coverage = (magnitudes < actual[f"{name}_reach"].to_numpy()).mean(0)
            assert ((coverage > 0.87) & (coverage < 0.995)).all()
    assert select_rows(table, "push").probability_reach.isna().all()


def test_intervals_match_gaffke_within_attainable_range():
    model = create_classifier(*HEADS[0])
    table = run_push_effects(model, push="helpful", hold=NAMES[1:], shifts=2)
    actual, before = (
        select_rows(table, "push"),
        np.concatenate(compute_model_scores(model, np.zeros(32))),
    )
    changes = special.softmax(before + [2, 0, 0], -1) - special.softmax(before, -1)
    grid = np.linspace(-9, 9, 999)
    max_change = (special.expit(grid + 2) - special.expit(grid)).max()
    weights = stats.dirichlet(np.ones(len(TEXTS) + 1), seed=0).rvs(20_000)
    for k, (floor, upper_bound) in enumerate([(0, max_change), (-max_change, 0), (-max_change, 0)]):
        low = np.quantile(weights @ [*changes[:, k], floor], 0.025)
        high = np.quantile(weights @ [*changes[:, k], upper_bound], 0.975)
        bounds = actual.probability_change_low[k], actual.probability_change_high[k]
        assert bounds == pytest.approx((low, high), abs=0.08 * (high - low))
        count = int(((before + [2, 0, 0]).argmax(1) == k).sum())
        exact = stats.binomtest(count, len(TEXTS)).proportion_ci()
        assert (actual.share_low[k], actual.share_high[k]) == pytest.approx(exact, abs=0.03)
    student = stats.t.interval(0.97, len(TEXTS) - 1, scale=stats.sem(before))
    np.testing.assert_allclose(
        actual.score_high - actual.score_low, np.ptp(student, axis=0), rtol=0.2
    )
    noop = select_rows(table, "noop")
    assert not noop[["probability_change_low", "probability_change_high"]].any(axis=None)


def test_sign_by_construction_requires_same_sign_on_every_text():
    model = create_classifier(*HEADS[0])
    get_head(model).weight.data = torch.eye(3, 32)
    get_head(model).weight.data[:, 0] = torch.tensor([1, 0.5, 0])  # The changes are 1, 0.5 and 0.
    actual = select_rows(run_push_effects(model, push="helpful"), "push")
    assert actual.sign_by_construction.tolist() == [True, False, True]


def test_repeated_texts_do_not_change_intervals():
    model = create_classifier(*HEADS[2])
    once, thrice = (
        run_push_effects(model, texts, push="brief") for texts in (TEXTS, TEXTS[::-1] * 3)
    )
    numbers = list(once.select_dtypes("number"))
    np.testing.assert_allclose(thrice[numbers], once[numbers], atol=1e-5)


def use_small_batches(monkeypatch):
    """Sets limits that real inputs only reach with tens of thousands of texts."""
    monkeypatch.setattr("geomhooks.analysis.reward_scores._TEXT_BATCH_SIZE", 5)
    monkeypatch.setattr("geomhooks.analysis.reward_scores._MAX_CACHED_TEXTS", 10)
    monkeypatch.setattr("geomhooks.analysis.reward_interventions._MAX_BATCH_ELEMENTS", 2000)


def test_results_are_independent_of_batching_and_caching(monkeypatch):
    model = create_classifier(*HEADS[0])
    expected = run_push_effects(model, push="brief")
    use_small_batches(monkeypatch)
    assert_frame_equal(run_push_effects(model, push="brief"), expected)


def test_forward_pass_count_is_independent_of_conditions():
    model, rows = create_classifier(*HEADS[0]), []
    model.model.register_forward_hook(lambda _m, _args, output: rows.append(len(output[0])))
    table = run_push_effects(model, shifts=[-2, -1, 1, 2])
    assert len(table) == 3 * 4 * 4 * 3
    # Two passes detect the scored positions. The live check has five conditions and the no-op.
    assert sum(rows) == len(TEXTS) + 2 + 2 * 5 + 1


def test_regression_head_has_no_probabilities_by_default():
    model = create_classifier(*HEADS[0])
    model.config.problem_type = "regression"
    assert "probability" not in run_push_effects(model, TEXTS[:2], push="brief")
    assert "probability" in run_push_effects(model, TEXTS[:2], push="brief", probability="sigmoid")


def test_armorm_effective_scores_are_checked_before_gate():
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.regression_layer = nn.Embedding(160, 8), nn.Linear(8, 3, False)
            self.reward_transform_matrix = nn.Parameter(torch.randn(3, 3))

        def rewards(self, ids):
            return self.regression_layer(self.embedding(ids).mean(1)) @ self.reward_transform_matrix

        def forward(self, ids):
            return self.rewards(ids).mean(1)

    torch.manual_seed(0)
    model = Gated().requires_grad_(False)
    head = MultiObjectiveGeometry.from_hf(model, effective=True)
    table = push_effects(model, head, TEXTS, None, push=head.objectives[0])
    with attach(model, Steer(head.objectives[0].intervention(1))):
        expected = torch.cat([model.rewards(torch.tensor([row])) for row in TEXTS]).mean(0)
    np.testing.assert_allclose(select_rows(table, "push").score, expected, atol=1e-5)
    assert "probability" not in table


def test_live_check_tolerates_and_reports_half_precision_error():
    model = create_classifier(*HEADS[0])
    head = MultiObjectiveGeometry.from_hf(model)
    model.register_forward_hook(lambda _m, _args, output: (output.logits.float(),))
    table = push_effects(model.bfloat16(), head, TEXTS[:4], None, push="brief")
    assert 1e-4 < table.attrs["live_check"]["max_difference"] < 0.1


def test_live_check_rejects_modified_scores():
    model = create_classifier(*HEADS[1])
    hooks = tiny.hooks_of(model)
    scaled = model.register_forward_hook(lambda _m, _args, output: (output.logits * 1.01,))
    with scaled, pytest.raises(GeometryError, match="live check.*no edit"):
        run_push_effects(model)
    # This hook changes only the edited scores.
    capped = get_head(model).register_forward_hook(lambda _m, _args, scores: scores.clamp(max=50))
    with capped, pytest.raises(GeometryError, match="push of 'brief'"):
        run_push_effects(model, push="brief", shifts=100)
    assert tiny.hooks_of(model) == hooks


def test_push_effects_rejects_active_edit():
    model = create_classifier(*HEADS[0])
    edit = Steer(MultiObjectiveGeometry.from_hf(model).objectives[0].intervention(1))
    with attach(model, edit), pytest.raises(GeometryError, match="push_effects.*still attached"):
        run_push_effects(model)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"push": "kind"}, "no objective 'kind'"),
        ({"push": "brief", "hold": ["brief"]}, "both pushed and held"),
        ({"hold": NAMES}, "no push to test"),
        ({"shifts": []}, "no push to test"),
        ({"shifts": "1,2"}, "finite number"),
        ({"probability": "logistic"}, "'sigmoid'"),
        ({"hold": MultiObjectiveGeometry(torch.eye(3, 32), NAMES).objectives[0]}, "between models"),
    ],
)
def test_arguments_are_validated_before_reading_texts(options, cause):
    texts = iter(TEXTS)
    with pytest.raises(GeometryError, match=cause):
        run_push_effects(create_classifier(*HEADS[0]), texts, **options)
    assert next(texts) == TEXTS[0]


def test_live_check_rejects_nondeterministic_model():
    model = create_classifier(*HEADS[1])
    get_head(model).register_forward_hook(lambda _m, _args, s: s + 1e-6 * torch.rand_like(s))
    with pytest.raises(GeometryError, match="edit of zero"):
        run_push_effects(model, push="brief")


@pytest.mark.parametrize("rule", list(ProbabilityRule))
def test_log_odds_bounds_are_attained_by_extreme_scores(rule):
    scores = 6 * torch.randn(5000, 3, dtype=torch.float64, generator=torch.manual_seed(0))
    change = torch.tensor([2, -1, 0.5], dtype=torch.float64)
    before, after = (rule.compute_probabilities(x).logit() for x in (scores, scores + change))
    log_odds_change = after - before
    observed = torch.stack([log_odds_change.amin(0), log_odds_change.amax(0)])
    np.testing.assert_allclose(rule.bound_log_odds_change(change), observed, atol=0.01)


def test_share_interval_allows_for_an_unseen_text():
    table = run_push_effects(
        create_classifier(*HEADS[0]), push="helpful", hold=NAMES[1:], shifts=1e-6
    )
    actual, unseen = select_rows(table, "push"), stats.binomtest(0, len(TEXTS)).proportion_ci().high
    assert actual.share_change_high.tolist() == pytest.approx([unseen, 0, 0], abs=2e-3)
    assert actual.share_change_low.tolist() == pytest.approx([0, -unseen, -unseen], abs=2e-3)


def test_confidence_reach_uses_only_chosen_positions():
    values = torch.tensor([[2.0, 0], [1, 0], [0, 3]], dtype=torch.float64)
    changes = torch.randn(50, 2, dtype=torch.float64, generator=torch.manual_seed(0))
    scores = RewardScores(values, torch.arange(3), (0, 1, 2), [])
    actual = EffectEstimator(scores, ProbabilityRule.SOFTMAX, seed=0).estimate(changes)
    before, after = values.numpy(), (values + changes[:, None]).numpy()
    magnitudes = abs(
        compute_measures(before, after)["confidence"]
        - compute_measures(before, before)["confidence"]
    )
    np.testing.assert_allclose(actual["confidence_reach"], np.quantile(magnitudes, 0.95, axis=0))
