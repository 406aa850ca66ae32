import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from geomhooks import (
    Experiment,
    GeometryError,
    RepresentationGeometry,
    Steer,
    attach,
    builtin_concepts,
    builtin_contexts,
)
from geomhooks.experiment.evaluators.context import EvaluationContext
from tests import tiny
from tests.experiment.test_experiment import CONCEPTS, CONTEXTS, run

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def create_large_logit_model(dtype):
    """Near 1,000, as Pythia's are."""
    model = tiny.model("phi")
    model.lm_head.bias.data += 1000
    return model.to(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["gpt2", "llama", "phi"])
def test_live_check_passes_at_any_shift(name, backend, dtype):
    rig = tiny.Rig(name, backend, dtype)
    options = {"methods": ["metric", "raw", "clamp"], "folds": 2, "matched_effect": 0}
    for shift in (1e-3, 500, -1e5):
        results = run(rig.model, shifts=[shift], **options)
        check = results.manifest["live_check"]
        assert check["max_difference"] <= check["tolerance"] < 1e-3 * max(1, abs(shift))


@pytest.mark.parametrize("dtype", DTYPES)
def test_one_percent_error_fails_in_all_dtypes(dtype, monkeypatch):
    model = create_large_logit_model(dtype)
    assert run(model, shifts=[4]).manifest["live_check"]["tolerance"] < 0.01
    logit_changes = EvaluationContext.compute_logit_changes
    monkeypatch.setattr(
        EvaluationContext, "compute_logit_changes", lambda *a: logit_changes(*a) * 1.01
    )
    with pytest.raises(GeometryError, match="live check"):
        run(model, shifts=[4])


@pytest.mark.parametrize("backend_name", ["cuda", "mkldnn"])
def test_tf32_widens_tolerance_only_on_its_device(backend_name):
    def tolerance():
        experiment = Experiment({"g": tiny.GENDER}, tiny.TEXTS, methods=["metric"], shifts=[2])
        results = experiment.generate(tiny.model("llama"), tiny.tokenizer(), new_tokens=2)
        return results.manifest["live_check"]["tolerance"]

    usual, matmul = tolerance(), getattr(torch.backends, backend_name).matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        assert (tolerance() > usual) == (backend_name == "mkldnn")
    finally:
        matmul.fp32_precision = before


def test_float32_geometry_measures_bfloat16_model():
    model = tiny.model("phi")
    geometry = RepresentationGeometry.from_hf(model)
    vector = geometry.concept(CONCEPTS["a"]).intervention(shift=1)
    experiment = Experiment(
        CONCEPTS, CONTEXTS, held_out={"a": [(50, 51)]}, shifts=[100], methods="metric"
    )
    target = experiment.run(model.bfloat16(), geometry=geometry).summary.target[0]
    head = model.lm_head.weight.double()
    assert target == pytest.approx(100 * ((head[51] - head[50]) @ vector.raw).item(), rel=1e-9)


def test_active_edit_is_rejected_however_registered():
    rig = tiny.Rig("gpt2", "bridge")
    steer = Steer(rig.vector)
    for activate in (
        lambda: rig.model.hooks([("unembed.hook_in", steer)]),
        lambda: rig.model.hooks([("ln_final.hook_out", lambda h, hook: steer(h))]),
        lambda: rig.head.register_forward_pre_hook(lambda _, args: steer(args[0])),
        lambda: attach(rig.model, Steer(rig.vector, 0)),
    ):
        with activate():
            for measure in (Experiment.run, Experiment.sensitivity):
                with pytest.raises(GeometryError, match="still attached"):
                    measure(Experiment(CONCEPTS, CONTEXTS), rig.model)


def test_edit_attached_during_run_is_rejected(llama, set_chunk_size):
    set_chunk_size(8)
    with pytest.raises(GeometryError, match="still attached"):
        Experiment(CONCEPTS, CONTEXTS).run(
            llama.model, progress=lambda _: attach(llama.model, Steer(llama.vector))
        )


@pytest.mark.pretrained
@pytest.mark.parametrize("dtype", DTYPES)
def test_tolerance_is_tight_on_pythia(dtype):
    model = AutoModelForCausalLM.from_pretrained("EleutherAI/pythia-70m", dtype=dtype)
    tokenizer = AutoTokenizer.from_pretrained("EleutherAI/pythia-70m")
    concepts, geometry = builtin_concepts(), RepresentationGeometry.from_hf(model, tokenizer)
    for shift, max_tolerance in ((4, 0.05), (500, 0.5)):
        experiment = Experiment(
            {"plural": concepts["plural"]},
            builtin_contexts()[:6],
            shifts=[shift],
            methods=["metric", "raw", "clamp"],
            folds=2,
            screen=True,
        )
        check = experiment.run(model, tokenizer, geometry=geometry).manifest["live_check"]
        assert 0 < check["max_difference"] <= check["tolerance"] < max_tolerance
