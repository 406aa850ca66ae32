"""Parity with values computed independently of this project, on real models."""

import json

import pytest
import torch
from transformer_lens.model_bridge import TransformerBridge
from transformers import AutoModelForCausalLM, AutoTokenizer

from experiments.reproduction.reference import concepts as reference_concepts
from geomhooks import RepresentationGeometry

pytestmark = pytest.mark.pretrained
MODELS = ["openai-community/gpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M"]


def flat(values, prefix=""):
    if not isinstance(values, dict):
        return {prefix: values}
    return {k: v for key in values for k, v in flat(values[key], f"{prefix}/{key}").items()}


@pytest.mark.reference
@pytest.mark.parametrize("name", MODELS)
def test_expected_values(name, backend, reference):
    if not (reference / "expected.json").exists():
        pytest.skip("the reference folder has no expected.json")
    expected = json.loads((reference / "expected.json").read_text())[name]
    del expected["revision"]
    if backend == "bridge":
        geometry = RepresentationGeometry.from_bridge(TransformerBridge.boot_transformers(name))
    else:
        model = AutoModelForCausalLM.from_pretrained(name)
        geometry = RepresentationGeometry.from_hf(model, AutoTokenizer.from_pretrained(name))
        assert RepresentationGeometry.from_checkpoint(name).basis == geometry.basis
    files = reference_concepts(reference, "linear_rep_geometry/word_pairs")
    usable = {concept: geometry.screen(pairs)[0] for concept, pairs in files.items()}
    means = {c: geometry.concept(p).measurement for c, p in usable.items() if len(p) >= 4}
    g = geometry.measurement(torch.stack([mean.raw for mean in means.values()]))
    cosines = {"metric": geometry.cosine, "raw": geometry.raw_cosine}
    apart = ~torch.eye(len(means), dtype=torch.bool)
    gender = means["male - female"]
    vectors = {"metric": geometry.dual(gender), "raw": geometry.intervention(gender.raw)}
    king, queen, King = map(geometry.token_id, (" king", " queen", " King"))
    biases = {method: geometry.logit_bias(v / (gender @ v)) for method, v in vectors.items()}
    found = {
        **{key: getattr(geometry.basis, key) for key in ("d_vocab", "d_model")},
        **{key: value for key, value in vars(geometry.diagnostics).items() if key in expected},
        "usable_pairs": {concept: len(pairs) for concept, pairs in usable.items()},
        "concepts_with_4_or_more_pairs": len(means),
        "mean_abs_offdiagonal_cosine": {
            kind: cosine(g[:, None], g)[apart].abs().mean() for kind, cosine in cosines.items()
        },
        "cosine_verb-3pSg_with_verb-Ving": {
            kind: cos(means["verb - 3pSg"], means["verb - Ving"]) for kind, cos in cosines.items()
        },
        "male-female_at_shift_1": {
            method: {
                "queen_minus_king": bias[queen] - bias[king],
                "King_minus_king": bias[King] - bias[king],
                "logit_change_std_over_vocab": bias.std(correction=0),
            }
            for method, bias in biases.items()
        },
    }
    assert {k: float(v) for k, v in flat(found).items()} == pytest.approx(flat(expected), rel=1e-6)


def test_gpt2_whitens_exactly_with_no_ridge():
    geometry = RepresentationGeometry.from_checkpoint("openai-community/gpt2")
    W, covariance = geometry.whitening, torch.cov(geometry.weight.double().T, correction=0)
    assert (W @ covariance @ W.T - torch.eye(768)).abs().max() < 1e-8


def test_pythias_padding_columns_are_counted():
    geometry = RepresentationGeometry.from_checkpoint("EleutherAI/pythia-70m")
    assert geometry.diagnostics.unreachable_tokens == 27
