"""Guide in experiments: the "logits" evaluator, against a plain loop and the live hook."""

from contextlib import contextmanager, nullcontext

import pandas as pd
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from geomhooks import (
    Clamp,
    Experiment,
    GeometryError,
    Guide,
    RepresentationGeometry,
    Steer,
    attach,
    builtin_concepts,
    builtin_contexts,
)
from geomhooks.experiment.evaluators.context import EvaluationContext
from geomhooks.hooks.guide import HISTORY_LENGTH
from tests import tiny
from tests.experiment.plain_loop import ReferenceLoop, clamp_reading, edit_head_input
from tests.experiment.test_edits import (
    HELD_OUT,
    TRAIN,
    assert_agrees,
    create_planted_model,
    get_row,
    run_edits,
    scale_computed_changes,
)
from tests.experiment.test_experiment import CONTEXTS
from tests.experiment.test_resume import create_experiment, interrupt_run
from tests.hooks.guided import guided_logits

EDITS = {
    "alone": lambda c, s: Guide(c.intervention(s)),
    "after steer": lambda c, s: [Steer(c.intervention(1.0)), Guide(c.intervention(s))],
    "before clamp": lambda c, s: [Guide(c.intervention(1.0), s), Clamp(c, 1.0)],
}


@pytest.fixture
def model():
    return create_planted_model()


@contextmanager
def apply_reference_guide(model, vector, earlier=None):
    bias = model.get_output_embeddings().weight.detach() @ vector

    def guide(_module, args, output):
        output.logits[:, -1] = guided_logits(output.logits[:, -1], bias, torch.ones(1), args[0])

    with earlier or nullcontext(), model.register_forward_hook(guide):
        yield


def test_guide_matches_reference_loop(model):
    contexts = [*CONTEXTS, [4 + i * i % 50 for i in range(HISTORY_LENGTH + 9)]]
    model.config.max_position_embeddings = 2 * HISTORY_LENGTH
    v = RepresentationGeometry.from_hf(model).concept(TRAIN["a"]).intervention(1.0).raw
    results = run_edits(model, EDITS, contexts=contexts, methods=["guide"], shifts=[-2, 3])
    assert set(results.methods.evaluator) == {"logits"}
    assert results.manifest["live_check"]["evaluators"] == ["logits"]
    earlier = {
        "guide": lambda m: None,
        "alone": lambda m: None,
        "after steer": lambda m: edit_head_input(m, lambda h: h + v),
        "before clamp": lambda m: clamp_reading(m, TRAIN["a"], 1.0),
    }
    loop = ReferenceLoop(model, contexts)
    rows = pd.concat([results.summary, results.matched]).query("concept == 'a'")
    assert set(rows.method) == set(earlier)
    for row in rows.to_dict("records"):

        def editing(m, row=row):
            return apply_reference_guide(m, row["shift"] * v, earlier[row["method"]](m))

        expected = loop.row(editing, TRAIN["a"], HELD_OUT["a"], HELD_OUT["b"])
        assert expected["kl"] > 1e-3
        assert_agrees(row, expected, rtol=2e-4, atol=1e-6)


def test_guide_matches_forward_evaluator(backend):
    hf = create_planted_model()
    model = tiny.bridge(hf) if backend == "bridge" else hf
    edits = {"live": lambda c, s: attach(model, Guide(c.intervention(s)))}
    results = run_edits(model, edits, methods=["guide"], matched_effect=0)
    assert get_row(results.methods, "live")["evaluator"] == "forward"
    live = get_row(results.summary, "live")
    expected = {name: live[name] for name in ("target", "kl", "target_ratio", "flip_rate")}
    assert_agrees(get_row(results.summary, "guide"), expected, rtol=1e-3)


def test_pass_and_product_counts_ignore_condition_count(model, monkeypatch):
    passes, products, logit_changes = [], [], EvaluationContext.compute_logit_changes
    model.model.register_forward_hook(lambda *_: passes.append(1))
    monkeypatch.setattr(
        EvaluationContext,
        "compute_logit_changes",
        lambda *a: products.append(1) or logit_changes(*a),
    )
    counts = []
    for shifts in ([1], [1], range(1, 9)):  # The first run also probes the model.
        passes.clear()
        products.clear()
        run_edits(model, EDITS, shifts=list(shifts), matched_effect=0)
        counts.append((len(passes), len(products)))
    _, (few_passes, few_products), (many_passes, many_products) = counts
    assert many_passes == few_passes and many_products <= few_products


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_guide_live_check_is_tight_in_all_dtypes(dtype, monkeypatch):
    model = create_planted_model().to(dtype)
    check = run_edits(model, EDITS, matched_effect=0).manifest["live_check"]
    assert check["conditions"] == 5 and check["tolerance"] < 0.005

    scale_computed_changes(monkeypatch, 1.01)
    with pytest.raises(GeometryError, match="live effect of 'guide'"):
        run_edits(model, {}, methods=["guide"])


def test_live_check_covers_input_hooks_before_guide(model, monkeypatch):
    def edit(concept, shift):  # At strength 0, the guide's own change can't be wrong.
        return [Steer(concept.intervention(shift)), Guide(concept.intervention(1.0), 0.0)]

    scale_computed_changes(monkeypatch, 1.01)
    with pytest.raises(GeometryError, match="live effect of 'both'"):
        run_edits(model, {"both": edit})


def test_guide_with_held_out_tokens_or_row_strengths_is_rejected(model):
    seen = RepresentationGeometry.from_hf(model).concept(TRAIN["a"] + HELD_OUT["a"])
    with pytest.raises(GeometryError, match="tokens that are held out"):
        run_edits(model, {"e": lambda c, s: Guide(seen.intervention(s))})
    with pytest.raises(GeometryError, match="its own batches"):
        run_edits(model, {"e": lambda c, s: Guide(c.intervention(1.0), [s, s])})


@pytest.mark.parametrize(("strength", "resumed"), [("1", 16), ("1.5", 0)])
def test_resume_requires_equal_guide(model, tmp_path, set_chunk_size, strength, resumed):
    set_chunk_size(8)
    setting, out = tmp_path / "strength.txt", tmp_path / "out"
    edits = {"e": lambda c, s: Guide(c.intervention(s), float(setting.read_text()))}
    setting.write_text("1")
    interrupt_run(create_experiment(edits=edits, methods=["e"]), model, out)
    setting.write_text(strength)
    results = create_experiment(edits=edits, methods=["e"]).run(model, out=out)
    assert results.manifest["contexts"]["resumed"] == resumed
    assert results.summary.equals(create_experiment(edits=edits, methods=["e"]).run(model).summary)


def test_guide_is_not_a_default_method(model):
    assert "guide" not in set(Experiment(TRAIN, CONTEXTS).run(model).summary.method)


@pytest.mark.pretrained
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "EleutherAI/pythia-70m"])
def test_guide_live_check_passes_on_pretrained_models(name, dtype):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    concepts = {"past": builtin_concepts()["past"]}
    options = {"methods": ["guide"], "edits": EDITS, "matched_effect": 0, "screen": True}
    experiment = Experiment(concepts, builtin_contexts()[:8], shifts=[8], folds=2, **options)
    results = experiment.run(model, AutoTokenizer.from_pretrained(name))
    assert results.manifest["live_check"]["max_difference"] < 0.01
    assert (results.summary.target > 0).all()
