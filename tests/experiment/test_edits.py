"""`edits=`: every kind of edit gets the same columns, from the cheapest exact evaluator."""

from contextlib import contextmanager, nullcontext

import numpy as np
import pandas as pd
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from geomhooks import (
    Clamp,
    Experiment,
    GeometryError,
    Record,
    RepresentationGeometry,
    Steer,
    attach,
    builtin_concepts,
    builtin_contexts,
)
from geomhooks.experiment.evaluators.head import HeadEvaluator
from geomhooks.results.schema import MethodNote, UnmatchedReason
from tests import tiny
from tests.experiment.plain_loop import ReferenceLoop, add_to_output, clamp_reading, edit_head_input
from tests.experiment.test_experiment import CONTEXTS, run, same
from tests.report import planted

CONCEPTS = {"a": planted.pairs(0), "b": planted.pairs(1)}
TRAIN = {name: pairs[:6] for name, pairs in CONCEPTS.items()}
HELD_OUT = {name: pairs[6:] for name, pairs in CONCEPTS.items()}
NOISE = torch.randn(32, generator=torch.Generator().manual_seed(0))


def create_planted_model(name="phi"):
    """Phi's head has a bias."""
    model, generator = tiny.model(name), torch.Generator().manual_seed(0)
    head = model.get_output_embeddings().weight.data
    for pairs in CONCEPTS.values():
        lo, hi = torch.tensor(pairs).T
        direction, noise = (torch.randn(n, 32, generator=generator) for n in (1, len(pairs)))
        head[hi] = head[lo] + 0.2 * direction + 0.05 * noise
    return model


@pytest.fixture
def model():
    return create_planted_model()


def scale_computed_changes(monkeypatch, factor):
    """Makes the head evaluator's logit changes wrong by `factor`."""
    compute_changes = HeadEvaluator.compute_changes

    def compute_scaled_changes(*args):
        return (factor * change[:, :] for change in compute_changes(*args))

    monkeypatch.setattr(HeadEvaluator, "compute_changes", compute_scaled_changes)


def run_edits(model, edits, **options):
    options = {"held_out": HELD_OUT, "shifts": [3], "methods": list(edits)} | options
    return run(model, options.pop("concepts", TRAIN), edits=edits, **options)


def get_row(table, method):
    (row,) = table.query("concept == 'a' and method == @method").to_dict("records")
    return row


def assert_agrees(row, expected, rtol, atol=1e-9):
    assert {name: row[name] for name in expected} == pytest.approx(expected, rel=rtol, abs=atol)


def select_late_positive(h):
    """A rule that needs the whole sequence."""
    return (torch.arange(h.shape[1]) >= 2) & (h[:, :1, 0] > 0)


@contextmanager
def scale_weights(module, factor):
    kept = module.weight.detach().clone()
    module.weight.data *= factor
    try:
        yield
    finally:
        module.weight.data.copy_(kept)


def create_edit_cases(model):
    """By name: the evaluator, the edit for geomhooks, and the same edit in plain PyTorch."""
    geometry = RepresentationGeometry.from_hf(model)
    v = geometry.concept(TRAIN["a"]).intervention(shift=1).raw
    other = geometry.concept([(4, 5)])

    @contextmanager
    def chain(m, s):
        with edit_head_input(m, lambda h: h + s * v), clamp_reading(m, [(4, 5)], 1.0):
            yield

    def foreign(editing):
        return "forward", lambda _, s: editing(model, s), editing

    return {
        "two steers": (
            "constant",
            lambda c, s: [Steer(c.intervention(s), where="last"), Steer(c.intervention(1), 2)],
            lambda m, s: edit_head_input(m, lambda h: h + (s + 2) * v),
        ),
        "clamp": ("activations", Clamp, lambda m, s: clamp_reading(m, TRAIN["a"], s)),
        "threshold": (
            "activations",
            lambda c, s: Steer(c.intervention(s), where=other.above(0)),
            lambda m, s: edit_head_input(m, lambda h: h + s * v * (other.read(h) > 0)[..., None]),
        ),
        "own rule": (
            "activations",
            lambda c, s: Steer(c.intervention(s), where=select_late_positive),
            lambda m, s: edit_head_input(
                m, lambda h: h + s * v * select_late_positive(h)[..., None]
            ),
        ),
        "chain": (
            "activations",
            lambda c, s: [Steer(c.intervention(s), where="last"), Clamp(other, 1.0)],
            chain,
        ),
        "middle layer": foreign(lambda m, s: add_to_output(m.model.embed_tokens, s * NOISE)),
        "last column": foreign(
            lambda m, s: add_to_output(m.model.layers[0], s * NOISE, slice(-1, None))
        ),
        "first column": foreign(
            lambda m, s: add_to_output(m.model.embed_tokens, s * NOISE, slice(1))
        ),
        "late logits": foreign(
            lambda m, s: add_to_output(m.lm_head, s * torch.arange(160).sin(), slice(3, None))
        ),
        "weights": foreign(lambda m, s: scale_weights(m.lm_head, 1 + s / 10)),
    }


def test_all_edit_kinds_match_reference_loop(model):
    loop, cases = ReferenceLoop(model, CONTEXTS), create_edit_cases(model)
    edits = {name: edit for name, (_, edit, _) in cases.items()}
    results = run_edits(model, edits, batch_size=2)
    for name, (evaluator, _, reference_edit) in cases.items():
        assert get_row(results.methods, name)["evaluator"] == evaluator
        rows = pd.concat([results.summary, results.matched]).query("concept == 'a'")
        for row in rows[rows.method == name].to_dict("records"):
            editing = lambda m: reference_edit(m, row["shift"])  # noqa: B023, E731
            expected = loop.row(editing, TRAIN["a"], HELD_OUT["a"], HELD_OUT["b"])
            assert expected["kl"] > 1e-3
            assert_agrees(row, expected, rtol=2e-4)
    np.testing.assert_allclose(results.matched.target, 2, rtol=1e-3)
    assert {"two steers", "clamp", "threshold", "chain"} <= set(results.matched.method)
    assert len(results.matched) + len(results.unmatched) == 2 * len(cases)
    assert results.manifest["live_check"]["evaluators"] == ["constant", "activations"]


def select_all(h):
    return torch.ones(h.shape[:-1], dtype=torch.bool)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_constant_vector_gives_equal_tables_in_all_evaluators(backend, dtype):
    hf = create_planted_model().to(dtype)
    model = tiny.bridge(hf) if backend == "bridge" else hf

    def scoped(concept, shift):
        steer = Steer(concept.intervention(shift))
        if backend == "bridge":
            return model.hooks([("unembed.hook_in", steer)])
        return attach(model, steer)

    edits = {
        "constant": lambda c, s: Steer(c.intervention(s)),
        "activations": lambda c, s: Steer(c.intervention(s), where=select_all),
        "forward": scoped,
    }
    options = {"concepts": CONCEPTS, "held_out": None, "folds": 2, "shifts": [-1, 3]}
    # With one context a batch, half precision rounds the trunk alike for every evaluator.
    options |= {"contexts": CONTEXTS[:16], "batch_size": 1} if dtype == torch.bfloat16 else {}
    results = run_edits(model, edits, methods=["metric", "raw"], **options)
    assert results.methods.query("method in @edits").eval("method == evaluator").all()
    for table in (results.summary, results.matched, results.matrix, results.pairs):
        by_method = {
            method: rows.drop(columns="method").reset_index(drop=True)
            for method, rows in table.groupby("method")
        }
        for name in edits:
            pd.testing.assert_frame_equal(
                by_method[name], by_method["metric"], rtol=2e-3, atol=1e-5
            )


def test_shift_search_reuses_one_forward_pass(model):
    seen, contexts = [], [[4 + i, 5, 6] for i in range(20)]
    model.model.register_forward_hook(lambda *a: seen.append(len(a[2].last_hidden_state)))
    edits = {"rule": lambda c, s: Steer(c.intervention(s**3), where=select_all)}
    results = run_edits(model, edits, contexts=iter(contexts), methods=["metric", "clamp"])
    assert set(results.matched.method) == {"metric", "clamp", "rule"}
    assert seen.count(len(contexts)) == 1


@pytest.mark.parametrize("cache_bytes", [0, 1e9])
def test_baseline_is_cached_within_memory_limit(model, monkeypatch, cache_bytes):
    monkeypatch.setattr(
        "geomhooks.experiment.evaluators.context._MAX_BASELINE_CACHE_BYTES", cache_bytes
    )
    contexts, rows_seen = [[5, 6, 7, token] for token in range(10, 30)], []
    model.model.register_forward_hook(lambda *a: rows_seen.append(len(a[2].last_hidden_state)))
    edits = {"cubed": lambda concept, shift: attach(model, Steer(concept.intervention(shift**3)))}
    concepts = {"a": CONCEPTS["a"]}
    results = Experiment(concepts, contexts, methods=["cubed"], edits=edits, folds=2).run(model)
    unedited_passes = rows_seen.count(len(contexts)) - results.manifest["conditions"]
    assert unedited_passes == 1 if cache_bytes else unedited_passes > 1
    assert results.matched.target.item() == pytest.approx(2, rel=1e-3)


def test_contextual_edit_interval_includes_context_variance(model):
    """The edit fires in some contexts alone, so its mean has a binomial error as well."""
    contexts = np.random.default_rng(0).integers(4, 150, (60, 3))
    gate = RepresentationGeometry.from_hf(model).concept([(4, 5)])
    edits = {"gated": lambda c, s: Steer(c.intervention(s), where=gate.above(0))}
    summary = run_edits(model, edits, contexts=contexts, methods=["metric"]).summary
    always, gated = get_row(summary, "metric"), get_row(summary, "gated")
    share = gated["target"] / always["target"]
    assert 0.2 < share < 0.8
    binomial = 2 * 1.96 * always["target"] * (share * (1 - share) / 60) ** 0.5
    from_pairs = share * (always["target_high"] - always["target_low"])
    width = gated["target_high"] - gated["target_low"]
    assert 0.9 < width / np.hypot(binomial, from_pairs) < 1.7


def test_results_ignore_chunk_size_order_and_pass_count(model, monkeypatch, set_chunk_size):
    edits = {"layer": lambda c, s: add_to_output(model.model.layers[0], c.intervention(s).raw)}
    expected = run_edits(model, edits, methods=["raw", "clamp"])
    assert set(expected.matched.method) == {"raw", "clamp", "layer"}
    set_chunk_size(7)
    monkeypatch.setattr("geomhooks.experiment.aggregation._MAX_GAP_SUM_BYTES", 40_000)
    actual = run_edits(model, edits, methods=["raw", "clamp"], contexts=iter(CONTEXTS[::-1]))
    same(actual, expected, rtol=1e-3)


@pytest.mark.parametrize("scale", [1 / 25, 1e-6, 1e3])
def test_matching_is_invariant_to_method_units(model, scale):
    results = run_edits(
        model,
        {"hook": lambda c, s: Steer(c.intervention(s * scale))},
        interventions={"vector": lambda c: c.intervention(scale)},
        methods=["metric"],
    )
    metric = get_row(results.matched, "metric")
    for name in ("vector", "hook"):
        row = get_row(results.matched, name)
        assert (row["shift"] * scale, row["kl"]) == pytest.approx((metric["shift"], metric["kl"]))


def test_unmatched_methods_have_reasons(model):
    def limited(concept, shift):
        if shift > 5:
            raise ValueError("too strong")
        return Steer(concept.intervention(shift / 100))

    edits = {
        "weak": lambda c, s: Steer(c.intervention(min(s, 1))),
        "backwards": lambda c, s: Steer(c.intervention(-s)),
        "jumps": lambda c, s: Steer(c.intervention(1 if s < 2 else 4)),
        "limited": limited,
        "broken": lambda c, s: add_to_output(model.model.layers[0], NOISE * torch.inf),
    }
    vectors = {"other": {"b": RepresentationGeometry.from_hf(model).concept(TRAIN["b"]).dual}}
    results = run_edits(model, edits, interventions=vectors, methods=["noop", "random"])
    rows = results.unmatched.query("concept == 'a'").set_index("method")
    expected = {
        "noop": UnmatchedReason.NOT_AIMED,
        "random": UnmatchedReason.NOT_AIMED,
        "other": UnmatchedReason.NO_VECTOR,
        "weak": UnmatchedReason.GOAL_NOT_REACHED,
        "backwards": UnmatchedReason.GOAL_NOT_REACHED,
        "jumps": UnmatchedReason.GOAL_SKIPPED,
        "limited": UnmatchedReason.SHIFT_REFUSED,
        "broken": UnmatchedReason.NOT_FINITE,
    }
    assert list(rows.reason.items()) == list(expected.items())
    assert rows.closest_effect["weak"] > 0 and rows.detail["limited"] == "too strong"
    assert get_row(results.methods, "broken")["note"] == MethodNote.NOT_FINITE


def test_edit_without_effect_warns(model):
    other_model = create_planted_model()
    edits = {
        "none": lambda *_: nullcontext(),
        "lost": lambda *_: add_to_output(other_model.lm_head, NOISE[0]),
    }
    with pytest.warns(UserWarning, match="changed no logit") as caught:
        results = run_edits(model, edits)
    assert len(caught) == 2 and caught[0].filename.endswith("test_experiment.py")
    assert (results.methods.note == MethodNote.CHANGES_NOTHING).all()
    assert (results.unmatched.reason == UnmatchedReason.CHANGES_NOTHING).all()
    assert not results.summary[["target", "kl", "flip_rate"]].any(axis=None)


@pytest.mark.parametrize("calls_before_leaking", [0, 9])
def test_edit_that_is_not_undone_raises(model, calls_before_leaking):
    calls = []

    @contextmanager
    def leaking(_concept, shift):
        handle = model.model.layers[0].register_forward_hook(lambda *a: a[2] + shift * NOISE)
        yield
        calls.append(None)
        if len(calls) <= calls_before_leaking:
            handle.remove()

    with pytest.raises(GeometryError, match="'leaky' left the model changed"):
        run_edits(model, {"leaky": leaking})


def test_edit_function_may_reuse_a_hook(model):
    clamp = Clamp(RepresentationGeometry.from_hf(model).concept(TRAIN["a"]), 3.0)

    def reused(_concept, shift):
        clamp.strength = shift
        return clamp

    edits = {"reused": reused, "fresh": lambda c, s: Clamp(c, 3.0, s)}
    summary = run_edits(model, edits, shifts=[0.5, 2]).summary.query("concept == 'a'")
    kl = summary.groupby("method").kl.apply(list)
    assert kl["reused"] == pytest.approx(kl["fresh"])


def test_live_check_detects_wrong_activation_edit(model, monkeypatch):
    scale_computed_changes(monkeypatch, 1.01)
    with pytest.raises(GeometryError, match="live effect of 'clamp'"):
        run(model, methods=["metric", "clamp"])


def test_examples_and_quadruples_list_the_selected_methods(model):
    assert set(run(model, methods=["raw"]).examples.method) == {"unedited", "raw"}
    assert set(run(model, methods=["random"]).examples.method) == {"unedited"}
    edits = {"layer": lambda c, s: add_to_output(model.model.layers[0], s * NOISE)}
    results = run_edits(model, edits, methods=["metric"], quadruples={"a": [(4, 5, 6, 7)]})
    assert set(results.quadruples.method) == {"metric"}
    assert get_row(results.methods, "layer")["lacks_quadruples"]
    shown = results.examples.query("method == 'layer'").iloc[:5]
    ids = [int(part[4:]) for part in shown.context.iloc[0].split(">")[:-1]]
    with add_to_output(model.model.layers[0], 3 * NOISE):
        top = model(torch.tensor([ids])).logits[0, -1].softmax(0).topk(5)
    assert shown.token.tolist() == [f"<id {i}>" for i in top.indices.tolist()]
    np.testing.assert_allclose(shown.probability, top.values.detach(), rtol=1e-4)


def test_hook_list_with_record_matches_computed_edit(model):
    reader = Record(RepresentationGeometry.from_hf(model).concept([(4, 5)]))
    results = run_edits(model, {"read": lambda c, s: [Clamp(c, s), reader]}, methods=["clamp"])
    assert get_row(results.summary, "read")["kl"] == pytest.approx(
        get_row(results.summary, "clamp")["kl"], rel=1e-4
    )


def test_invalid_edits_name_the_cause(model):
    geometry = RepresentationGeometry.from_hf(model)
    seen = geometry.concept(CONCEPTS["a"])
    other_model = RepresentationGeometry.from_hf(tiny.model("gpt2")).concept([(4, 5)])
    for edits, cause in [
        ({"e": lambda c, s: c.intervention(s)}, "must return a hook"),
        ({"e": lambda c, s: []}, "must return a hook"),
        ({"e": Steer(seen.dual)}, "must be a function"),
        ({"e": add_to_output(model.lm_head, NOISE)}, "must be a function"),
        ({"raw": Clamp}, r"edits\['raw'\].*name"),
        ({"e": lambda c, s: Clamp(seen, s)}, "tokens that are held out"),
        ({"e": lambda c, s: attach(model, Steer(seen.dual, s))}, "tokens that are held out"),
        ({"e": lambda c, s: Clamp(other_model, s)}, "another model's"),
        ({"e": lambda c, s: Steer(c.dual, [s, s])}, "its own batches"),
        ({"e": lambda c, s: add_to_output(model.model.layers[0], torch.randn(32))}, "seed them"),
    ]:
        before = tiny.hooks_of(model)
        with pytest.raises(GeometryError, match=cause):
            run_edits(model, edits)
        assert tiny.hooks_of(model) == before
    with pytest.raises(GeometryError, match="edits must be a dict"):
        Experiment(TRAIN, CONTEXTS, edits=[Clamp])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_cuda_matches_cpu_in_all_evaluators(model):
    edits = {
        "layer": lambda c, s: add_to_output(model.model.layers[0], c.intervention(s).raw),
        "rule": lambda c, s: Steer(c.intervention(s), where=lambda h: h[..., 0] > 0),
        "steer": lambda c, s: Steer(c.intervention(s)),
    }
    options = {"methods": ["metric", "raw", "clamp"], "quadruples": {"a": [(4, 5, 6, 7)]}}
    expected, on_cpu = run_edits(model, edits, **options), RepresentationGeometry.from_hf(model)
    experiment = Experiment(TRAIN, CONTEXTS, held_out=HELD_OUT, shifts=[3], edits=edits, **options)
    for geometry in (None, on_cpu):
        same(experiment.run(model.cuda(), geometry=geometry), expected, rtol=2e-3)


@pytest.mark.pretrained
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "EleutherAI/pythia-70m"])
def test_all_evaluators_match_reference_loop_on_pretrained_model(name):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    geometry = RepresentationGeometry.from_hf(model, tokenizer)
    own, other = (geometry.screen(builtin_concepts()[n])[0] for n in ("plural", "past"))
    train, held = own[:12], own[12:24]
    contexts = tokenizer(builtin_contexts()[12:20]).input_ids
    v = geometry.concept(train).intervention(shift=1).raw

    def middle(m, shift):
        layers = next(x for x in m.base_model.children() if isinstance(x, torch.nn.ModuleList))
        return add_to_output(layers[3], shift * v / v.norm())

    summary = (
        Experiment(
            {"a": train, "b": other[:4]},
            contexts,
            held_out={"a": held, "b": other[4:]},
            shifts=[1],
            methods=["metric", "clamp"],
            edits={"middle": lambda _, shift: middle(model, shift)},
            matched_effect=0,
        )
        .run(model, geometry=geometry)
        .summary
    )
    loop = ReferenceLoop(model, contexts)
    for method, editing in [
        ("metric", lambda m: edit_head_input(m, lambda h: h + v)),
        ("clamp", lambda m: clamp_reading(m, train, 1)),
        ("middle", lambda m: middle(m, 1)),
    ]:
        # What is left is the float32 trunk's own rounding, which is large in Pythia.
        expected = loop.row(editing, train, held, other[4:])
        assert_agrees(get_row(summary, method), expected, rtol=5e-3, atol=5e-6)
