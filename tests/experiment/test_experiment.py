import numpy as np
import pandas as pd
import pytest
import torch
from datasets import Dataset

from geomhooks import Experiment, GeometryError, RepresentationGeometry, Steer, attach
from geomhooks.experiment.evaluators.constant import Sweep
from geomhooks.models.synthetic import planted
from tests import tiny
from tests.experiment import oracle

COLUMNS = ("kl", "off_target_kl", "target_ratio", "mass", "flip_rate")
CONCEPTS = {
    "a": [(i, i + 1) for i in range(10, 30, 2)],
    "b": [(i, i + 1) for i in range(30, 46, 2)],
}
HELD_OUT = {"a": [(50, 51), (52, 53), (54, 55)], "b": [(60, 61), (62, 63), (10, 64)]}
CONTEXTS = [np.random.default_rng(i).integers(4, 150, 1 + i % 7).tolist() for i in range(20)]


def run(model, concepts=CONCEPTS, contexts=CONTEXTS, tokenizer=None, batch_size=32, **options):
    return Experiment(concepts, contexts, **options).run(model, tokenizer, batch_size=batch_size)


def same(a, b, rtol=1e-4):
    for name in ("summary", "matched", "examples"):
        pd.testing.assert_frame_equal(getattr(a, name), getattr(b, name), rtol=rtol, atol=1e-7)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["gpt2", "phi"])
def test_summary_matches_reference(name, dtype, backend):
    rig, shifts = tiny.Rig(name, backend, dtype), (1e-3, -2, 100)
    summary = run(rig.model, held_out=HELD_OUT, shifts=shifts, batch_size=1).summary
    inputs = []
    rig.head.register_forward_pre_hook(lambda _, args: inputs.append(args[0][0, -1].detach()))
    for context in CONTEXTS:
        rig.logits(torch.tensor([context]))
    W = rig.head.weight.detach().double().numpy()
    logits = torch.stack(inputs).double().numpy() @ W.T + rig.geometry.bias.numpy()

    def gaps(pairs):
        return np.array([W[hi] - W[lo] for lo, hi in pairs])

    g = gaps(CONCEPTS["a"]).mean(0)
    for method, v in (("metric", np.linalg.solve(np.cov(W.T), g)), ("raw", g)):
        for shift in shifts:
            edit = shift * v / (g @ v)
            row = summary.set_index(["concept", "method", "shift"]).loc["a", method, shift]
            pairs = CONCEPTS["a"] + HELD_OUT["a"]
            expected = np.mean(
                [oracle.columns(x, W @ edit, pairs, HELD_OUT["a"]) for x in logits], 0
            )
            np.testing.assert_allclose(row[list(COLUMNS)].astype(float), expected, rtol=1e-6)
            assert row.target == pytest.approx((gaps(HELD_OUT["a"]) @ edit).mean())
            # The third pair of "b" shares a token with the pairs that built "a".
            assert row.off_target == pytest.approx(abs((gaps(HELD_OUT["b"][:2]) @ edit).mean()))
    assert len(summary) == 2 * (2 + 5 * 3)
    assert not summary.query("method in ('unedited', 'noop')")[["target", "kl", "flip_rate"]].any(
        axis=None
    )
    for column in ("target", "off_target", *COLUMNS):
        assert (
            summary[column]
            .between(summary[f"{column}_low"] - 1e-12, summary[f"{column}_high"] + 1e-12)
            .all()
        )


def test_cross_validation_averages_disjoint_splits():
    model, pairs = tiny.model("llama"), [*CONCEPTS["a"], (10, 70), (70, 71), (72, 29)]
    options = {"methods": ["metric"], "shifts": [3]}
    results = run(model, {"a": pairs}, folds=3, **options)
    folds = []
    for _, table in results.pairs.groupby("fold"):
        held = [(int(lo[4:-1]), int(hi[4:-1])) for lo, hi in zip(table.lo, table.hi, strict=True)]
        # A given split with a shared token would be refused.
        folds.append(
            run(model, {"a": sorted(set(pairs) - set(held))}, held_out={"a": held}, **options)
        )
    assert (len(folds), len(results.pairs), results.concepts.independent[0]) == (3, 13, 10)
    each, means = pd.concat(f.summary for f in folds), ["kl", "off_target_kl", "flip_rate"]
    np.testing.assert_allclose(results.summary[means].iloc[0], each[means].mean())
    assert results.summary.mass[0] == pytest.approx(each.mass.sum())
    assert results.summary.target[0] == pytest.approx(
        3 * pd.concat(f.pairs for f in folds).change.mean()
    )


@pytest.mark.parametrize("folds", [2, 7])
def test_unedited_ratio_and_mass_ignore_fold_count(folds):
    model = tiny.model("llama")
    row = run(model, methods="unedited", folds=folds).summary.iloc[0]
    logits = [model(torch.tensor([c])).logits[0, -1].detach().double().numpy() for c in CONTEXTS]
    expected = np.mean([oracle.columns(x, 0, CONCEPTS["a"], CONCEPTS["a"]) for x in logits], 0)
    np.testing.assert_allclose(row[list(COLUMNS)].astype(float), expected, rtol=1e-5)


def test_attached_edit_is_rejected(llama):
    with attach(llama.model, Steer(llama.vector)), pytest.raises(GeometryError, match="attached"):
        run(llama.model)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_cuda_matches_cpu_with_geometry_on_either_device():
    model = tiny.model("llama")
    expected, on_cpu = run(model), RepresentationGeometry.from_hf(model)
    for geometry in (None, on_cpu):
        same(Experiment(CONCEPTS, CONTEXTS).run(model.cuda(), geometry=geometry), expected, 1e-3)


def test_results_ignore_batch_size_order_chunks_and_other_concepts(llama, set_chunk_size):
    expected = run(llama.model)
    set_chunk_size(7)
    reordered = {name: pairs[::-1] for name, pairs in CONCEPTS.items()}
    actual = run(llama.model, reordered, iter(CONTEXTS[::-1]), batch_size=3)
    same(actual, expected)
    assert actual.manifest["contexts"] == expected.manifest["contexts"]
    alone = run(llama.model, {"b": CONCEPTS["b"]}).summary
    np.testing.assert_allclose(alone.kl_high, expected.summary.query("concept == 'b'").kl_high)
    assert not run(llama.model, seed=1).summary.target.equals(expected.summary.target)


@pytest.fixture(scope="module")
def demo():
    return planted()


def test_only_planted_concepts_are_recovered(demo):
    results = run(demo.model, demo.concepts, demo.contexts[:40], shifts=[1])
    real = results.summary.query("concept != 'unrelated'").groupby("method")
    assert real.target.min()["metric"] > 0.95
    controls = results.summary.query("method in ('random', 'shuffled')")
    assert (controls.target_low * controls.target_high < 0).all()
    leak = results.matrix.query("concept != measured")
    leak = leak[(leak.concept != "unrelated") & (leak.measured != "unrelated")]
    leak = leak.change.abs().groupby(leak.method).max()
    assert leak["metric"] < 0.05 and leak["raw"] > 0.15
    matched = results.matched.query("concept != 'unrelated'")
    np.testing.assert_allclose(matched.target, 2)
    assert (matched.query("method == 'metric'").off_target_kl_vs_raw_high < 0.5).all()
    assert (
        results.concepts.p_value.tolist()[:3] == [0.001] * 3 and results.concepts.p_value[3] > 0.05
    )
    nothing = results.summary.query("concept == 'unrelated' and method == 'metric'").iloc[0]
    assert nothing.target_low < 0 < nothing.target_high


def test_false_positive_rate_is_nominal():
    """Plain resampling of cross-validated pairs would claim an effect more often."""
    model, rng = tiny.model("llama", vocab_size=3000), np.random.default_rng(0)
    findings = []
    for _ in range(30):
        concepts = {str(i): rng.choice(3000, (20, 2), replace=False).tolist() for i in range(8)}
        results = run(model, concepts, CONTEXTS[:1], methods=["metric"], shifts=[1])
        excludes_zero = results.summary.target_low * results.summary.target_high > 0
        findings += zip(excludes_zero, results.concepts.p_value <= 0.05, strict=True)
    assert all(0.01 < rate < 0.08 for rate in np.mean(findings, 0))


def test_context_interval_has_binomial_width():
    model, options = (
        tiny.model("llama"),
        {"methods": ["metric"], "shifts": [1], "held_out": HELD_OUT},
    )
    contexts = np.random.default_rng(0).integers(4, 150, (400, 3))
    row = run(model, contexts=contexts, **options).summary.iloc[0]
    error = (row.flip_rate * (1 - row.flip_rate) / 400) ** 0.5
    assert row.flip_rate_high - row.flip_rate_low == pytest.approx(2 * 1.96 * error, rel=0.1)
    one = run(model, contexts=contexts[[0] * 20], **options).summary.iloc[0]
    assert np.isnan(one.kl_low) and one.target_low == row.target_low < row.target


def test_too_few_pairs_give_nan_bounds():
    concepts = {"one": [(4, 5)], "chain": [(6, 7), (7, 8)], "two": [(10, 11), (12, 13)]}
    results = run(tiny.model("llama"), concepts, methods=["metric"], shifts=[1])
    assert results.summary.target.isna().tolist() == [True, True, False]
    assert results.summary.mass.isna().tolist() == [True, True, False]
    assert results.summary.target_low.isna().all() and (results.summary.kl_low > 0).all()
    assert results.concepts.p_value[2] >= 0.5
    assert results.concepts.split.tolist() == ["none", "none", "cross-validation"]


def test_user_interventions_and_quadruples(llama):
    geometry = llama.geometry
    vector = geometry.concept(CONCEPTS["a"]).intervention(shift=1)
    results = run(
        llama.model,
        held_out=HELD_OUT,
        methods=["metric"],
        interventions={"given": {"a": vector}, "double": lambda c: c.intervention(shift=2)},
        quadruples={"b": [(30, 31, 80, 81)]},
    )
    kl = results.summary.set_index(["concept", "method", "shift"]).kl
    assert kl["a", "given", 2] == pytest.approx(kl["a", "metric", 2])
    assert kl["b", "double", 2] == pytest.approx(kl["b", "metric", 4])
    assert ("b", "given", 2) not in kl.index
    bias = geometry.logit_bias(geometry.concept(CONCEPTS["b"][1:]).intervention(shift=1))
    actual = results.quadruples.iloc[0][
        ["target", "off_target", "other_target", "other_off_target"]
    ]
    assert actual.tolist() == pytest.approx(
        (bias[[31, 80, 81, 81]] - bias[[30, 30, 80, 31]]).tolist()
    )
    with pytest.raises(GeometryError, match="built from tokens that are held out"):
        run(llama.model, interventions={"seen": {"a": vector + vector}})
    other_model = RepresentationGeometry.from_hf(tiny.model("gpt2")).concept([(4, 5)]).dual
    with pytest.raises(GeometryError, match="between models"):
        run(llama.model, interventions={"mine": {"a": other_model}})


def test_sensitivity_matches_separate_runs_with_one_pass():
    model, seen = tiny.model("llama"), []
    model.model.register_forward_hook(lambda *a: seen.append(len(a[2].last_hidden_state)))
    experiment = Experiment(CONCEPTS, CONTEXTS, shifts=[2])
    variants = experiment.sensitivity(
        model, ridges=[None, 1.0], populations={"all": None, "some": range(99)}
    )
    assert seen.count(len(CONTEXTS)) == 1
    geometry = RepresentationGeometry.from_hf(model, ridge=1.0, tokens=range(99))
    same(variants["some", 1.0], experiment.run(model, geometry=geometry))
    assert variants.table().query("concept == 'a' and method == 'metric'").kl.nunique() == 4


def test_live_check_is_recorded_and_detects_errors(llama, monkeypatch):
    check = run(llama.model).manifest["live_check"]
    assert 0 < check["max_difference"] < check["tolerance"] < 1e-3
    with (
        llama.head.register_forward_hook(lambda *a: a[2] * 1.01),
        pytest.raises(GeometryError, match="live check"),
    ):
        run(llama.model)
    effects = Sweep.compute_effects
    monkeypatch.setattr(
        Sweep, "compute_effects", lambda *a: (e := effects(*a))._replace(kl=e.kl * 1.01)
    )
    with pytest.raises(GeometryError, match="live check"):
        run(llama.model)


def test_run_preserves_model_and_rng_state(llama):
    expected = run(llama.model)
    for module in llama.hf.modules():
        module.attention_dropout = 0.5
    llama.model.train()
    hooks, rng = tiny.hooks_of(llama.hf), torch.get_rng_state()
    same(run(llama.model), expected)
    assert llama.hf.training and tiny.hooks_of(llama.hf) == hooks
    assert torch.equal(torch.get_rng_state(), rng)


def test_text_sources_match_token_ids(llama, tmp_path):
    def texts(source, **options):
        return run(llama.model, contexts=source, tokenizer=llama.tokenizer, **options)

    ids = [[1, *row] for row in llama.tokenizer(tiny.TEXTS).input_ids]
    expected, data = texts(ids), Dataset.from_dict({"text": tiny.TEXTS, "n": [1, 2, 3]})
    (tmp_path / "c.txt").write_text("\n\n".join(tiny.TEXTS))
    untidy = [f"{tiny.TEXTS[0]}  ", "", " ", f"<s>{tiny.TEXTS[1]}", tiny.TEXTS[2]]
    for source in (data, data.to_iterable_dataset(), tmp_path / "c.txt", untidy):
        actual = texts(source, prepend_bos=True)
        same(actual, expected)
    counts = actual.manifest["contexts"]
    assert [counts[k] for k in ("used", "empty", "stripped", "prepended_ids")] == [3, 2, 1, [1]]
    long = " ".join(["the king saw a dog"] * 30)
    cut = texts([long], prepend_bos=True)
    same(cut, texts([[1, *llama.tokenizer(long).input_ids[-63:]]]))
    assert cut.manifest["contexts"]["truncated"] == 1


def test_unusable_pairs_raise_unless_screened(llama):
    concepts = {"a": [*CONCEPTS["a"], (10, 11)], "b": [(5, 5)]}
    with pytest.raises(
        GeometryError, match="(?s)screen=True.*'a', pair 10.*duplicate.*'b', pair 0"
    ):
        run(llama.model, concepts)
    results = run(llama.model, concepts, screen=True)
    assert results.dropped.concept.tolist() == ["a", "b"] and set(results.summary.concept) == {"a"}
    assert len(results.manifest["dropped_pairs"]) == 2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"held_out": {"a": [(10, 90)]}}, "share"),
        ({"held_out": {"c": [(90, 91)]}}, "not among the concepts"),
        ({"methods": ["metrics"]}, "methods must be"),
        ({"shifts": [float("nan")]}, "finite"),
        ({"shifts": []}, "shifts is empty"),
        ({"folds": 1}, "folds"),
        ({"contexts": []}, "no contexts"),
        ({"contexts": ["text"]}, "need a tokenizer"),
        ({"contexts": [[999]]}, "token ID 999"),
        ({"contexts": [None]}, "text or a list"),
        ({"concepts": {"a": []}}, "is empty"),
        ({"held_out": [(90, 91)]}, "must map"),
        ({"contexts": None}, "can't be a NoneType"),
        ({"contexts": {"text": ["a"]}}, "can't be a dict"),
        ({"contexts": pd.DataFrame({"text": ["a"]})}, "can't be a DataFrame"),
        ({"contexts": [[5, 6, 0]]}, "is padded"),
        ({"contexts": [[0, 5, 6]]}, "is padded"),
        ({"prepend_bos": True}, "as they are"),
        ({"quadruples": {"a": [(4, 5, 6)]}}, "four different"),
        ({"interventions": {"raw": {}}}, r"interventions\['raw'\].*name"),
    ],
)
def test_invalid_input_names_the_cause(options, cause):
    with pytest.raises(GeometryError, match=cause):
        run(tiny.model("llama"), **options)
