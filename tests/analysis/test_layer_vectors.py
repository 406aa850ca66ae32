"""Differences of means, outside vectors, and which site and model each belongs to."""

import numpy as np
import peft
import pytest
import torch
from torch.testing import assert_close

from geomhooks import (
    GeometryError,
    LayerVectors,
    Record,
    RepresentationGeometry,
    Steer,
    activations,
    attach,
    fit_contrast_vectors,
)
from tests import tiny
from tests.hooks.layered import CONTEXTS, DeepRig, build_model, capture_blocks, get_blocks
from tests.models import variants

OTHER_CONTEXTS = [[1, 17, 18, 19], [1, 33]]
TOLERANCES = {"atol": 1e-4, "rtol": 1e-4}


def pool_blocks(model, rows, pool):
    """`[layer, context, d]`"""
    start = 1 if pool == "mean" else -1
    return torch.stack([capture_blocks(model, row)[:, start:].mean(1) for row in rows], 1)


@pytest.mark.parametrize("pool", ["last", "mean"])
def test_activations_and_difference_of_means_equal_oracle(pool, backend):
    rig = DeepRig("gpt2", backend)
    lo, hi = (pool_blocks(rig.twin, rows, pool) for rows in (CONTEXTS, OTHER_CONTEXTS))
    vectors = fit_contrast_vectors(rig.model, CONTEXTS, OTHER_CONTEXTS, layers=[1, -1], pool=pool)
    assert vectors.layers == (1, 3)
    for layer in vectors.layers:
        h = activations(rig.model, rig.geometry, CONTEXTS, layer=layer, pool=pool, batch_size=2)
        assert_close(h.raw, lo[layer], **TOLERANCES)
        assert_close(vectors[layer], hi[layer].mean(0) - lo[layer].mean(0), **TOLERANCES)
        means = vectors.read(h).mean().item(), vectors.read(hi[layer], layer).mean().item()
        assert means == pytest.approx((-0.5, 0.5), abs=1e-4)


def test_contrast_defaults_to_middle_block_and_refuses_shared_contexts():
    model, tokenizer = build_model(), tiny.tokenizer()
    assert fit_contrast_vectors(model, tiny.TEXTS[:1], tiny.TEXTS[1:], tokenizer).layers == (1,)
    for hi, message in [(CONTEXTS[:1], "in both"), ([], None), ([[5]], "only one")]:
        with pytest.raises(GeometryError, match=message):
            fit_contrast_vectors(model, CONTEXTS, hi)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_outside_vectors_take_tensors_arrays_and_activations(dtype):
    geometry = RepresentationGeometry.from_hf(build_model())
    model = build_model().to(dtype)
    h = activations(model, geometry, CONTEXTS, layer=1)
    tensors = {-1: np.ones(32), 1: h[0] - h[1], 0: [2] * 32, 2: torch.ones(32, dtype=dtype)}
    vectors = LayerVectors.from_tensors(model, tensors)
    assert [vectors[i].unique().tolist() for i in (0, 2, 3)] == [[2], [1], [1]]
    assert torch.equal(vectors[1], h.raw[0] - h.raw[1]) and len(vectors.contexts) == 2
    assert vectors.read(h[0] - h[1]).item() == pytest.approx(1)
    for layers in ([3, 1], np.array([1, 3]), torch.tensor([1, 3]), {1, 3}):
        assert torch.equal(vectors.select(layers).directions, vectors.directions[[1, 3]])
    assert vectors.select(torch.tensor(2)).layers == (2,)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (torch.ones(32), "must map"),
        ({}, "empty"),
        ({4: torch.ones(32)}, "4 blocks"),
        ({(0, 1): torch.ones(32)}, "4 blocks"),
        ({"all": torch.ones(32)}, "4 blocks"),
        ({3: torch.ones(32), -1: torch.ones(32)}, "twice"),
        ({0: torch.ones(2, 32)}, r"must be \[32\]"),
        ({0: torch.zeros(32)}, "zero or not finite"),
        ({0: torch.full((32,), torch.nan)}, "zero or not finite"),
    ],
)
def test_invalid_outside_vectors_are_refused(tensors, message):
    with pytest.raises(GeometryError, match=message):
        LayerVectors.from_tensors(build_model(), tensors)


def test_vector_at_wrong_site_is_refused():
    rig = DeepRig()
    at_head, at_layer = (activations(rig.model, rig.geometry, CONTEXTS, layer=i) for i in (None, 2))
    for call in (
        lambda: rig.gender.read(at_layer),
        lambda: at_head + at_layer,
        lambda: rig.geometry.logit_bias(at_layer[0]),
        lambda: rig.geometry.contrast(at_layer[:1], at_layer[1:]),
        lambda: attach(rig.model, Steer(at_layer[0])),
        lambda: rig.vectors.read(at_head),
        lambda: rig.vectors.read(at_layer, 0),
        lambda: LayerVectors.from_tensors(rig.model, {1: at_layer[0]}),
        lambda: LayerVectors.from_tensors(rig.model, {3: rig.gender.intervention(1.0)}),
    ):
        with pytest.raises(GeometryError, match="output of block"):
            call()
    with pytest.raises(GeometryError, match="no vector for layer 1"):
        rig.vectors.select([0, 1])
    with pytest.raises(GeometryError, match="Pass layer="):
        rig.vectors.read(at_layer.raw)
    assert "fit_layer_vectors" in type(rig.gender).read.__doc__


def add_lora(model):
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **variants.LORA))


def update_in_place(model):
    with torch.no_grad():
        get_blocks(model)[1].mlp.down_proj.weight.mul_(1.5)
    return model


@pytest.mark.parametrize("fine_tune", [add_lora, update_in_place, lambda _: build_model(seed=1)])
def test_other_model_is_refused_until_transfer(fine_tune, tmp_path):
    rig = DeepRig()
    tuned = fine_tune(rig.model)
    with pytest.raises(GeometryError, match="transfer"):
        attach(tuned, Steer(rig.vectors))
    rig.vectors.transfer(tuned).save(tmp_path / "file")
    vectors = LayerVectors.load(tmp_path / "file")
    assert vectors.describe()["transferred from"] == rig.vectors.basis.source
    reader = Record(vectors)
    with attach(tuned, reader):
        tuned(torch.tensor(CONTEXTS[:1]))
    expected = capture_blocks(tuned, CONTEXTS[0])[2].float() @ rig.tensors[2]
    assert_close(reader.values[0][0, :, 1].float(), expected / rig.tensors[2].square().sum())
    with pytest.raises(GeometryError, match="another model"):
        attach(rig.twin, reader)


def test_disabled_adapter_counts_as_base_model():
    rig = DeepRig()
    tuned = add_lora(rig.model).requires_grad_(False)  # As an adapter loaded for inference
    transferred = rig.vectors.transfer(tuned)
    with tuned.disable_adapter():
        attach(tuned, Steer(rig.vectors)).remove()
        with pytest.raises(GeometryError, match="another model"):
            attach(tuned, Steer(transferred))
    attach(tuned, Steer(transferred)).remove()


def test_vectors_move_between_backends_but_not_between_sizes():
    vectors = DeepRig("gpt2", "bridge").vectors
    attach(build_model("gpt2"), Steer(vectors)).remove()
    for model in tiny.model("gpt2"), build_model("gpt2", hidden_size=16):
        with pytest.raises(GeometryError, match="Can't transfer"):
            vectors.transfer(model)
