import copy
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from torch.testing import assert_close

from geomhooks import (
    Clamp,
    ContrastDirection,
    GeometryError,
    Guide,
    Intervention,
    Record,
    RepresentationGeometry,
    Steer,
    activations,
    attach,
    separation,
)
from tests import tiny

STORED = Path(__file__).parents[1] / "stored"
LO = ["the king saw a man", "he saw the king", "so he saw a dog"]
HI = ["the queen saw a woman", "she saw the queen"]
OTHERS = ["a man saw the cat", "a woman saw the cats"]


def compute_activations(rig, texts, **options):
    return activations(rig.model, rig.geometry, texts, rig.tokenizer, pool="mean", **options)


def contrast_in(rig):
    return rig.geometry.contrast(
        compute_activations(rig, LO), compute_activations(rig, HI), "royal"
    )


@pytest.fixture(scope="module")
def phi():
    return tiny.Rig("phi", "hf")


@given(st.integers(0, 999), st.integers(1, 5), st.integers(1, 5), st.sampled_from([None, 0.5]))
def test_contrast_direction_and_unit_match_numpy(seed, lo_count, hi_count, ridge):
    W_U = tiny.unembedding(8, 90, seed).numpy()
    rng = np.random.default_rng(seed)
    lo, hi = rng.normal(3, 1, (lo_count, 8)), rng.normal(3, 1, (hi_count, 8))
    geometry = RepresentationGeometry.fit(W_U, ridge=ridge)
    contrast = geometry.contrast(geometry.intervention(lo), geometry.intervention(hi))

    difference = hi.mean(0) - lo.mean(0)
    bias = np.sort(difference @ W_U)
    gap = bias[-32:].mean() - bias[:32].mean()
    measurement = (np.cov(W_U, bias=True) + (ridge or 0) * np.eye(8)) @ difference
    midpoint = (hi.mean(0) + lo.mean(0)) / 2
    h = rng.normal(size=(4, 8))
    assert np.allclose(contrast.intervention().raw, difference)
    assert np.allclose(contrast.intervention(shift=3).raw, 3 * difference / gap)
    assert np.allclose(
        contrast.read(torch.tensor(h)),
        gap * (h - midpoint) @ measurement / (difference @ measurement),
    )
    assert contrast.gap == pytest.approx(gap)
    assert_close(geometry.dual(contrast.measurement).raw, contrast.dual.raw)


def test_contrast_is_labelled_estimated_and_not_metric_derived(phi, tmp_path):
    contrast = contrast_in(phi)
    held = contrast.intervention(2, hold=[phi.gender])
    for vector in (contrast.intervention(), contrast.intervention(2), held):
        assert vector.estimated_from_contexts and not vector.metric_derived
        assert "estimated from contexts" in repr(Steer(vector))
        assert "metric-derived" not in repr(vector)
    assert contrast.measurement.metric_derived
    assert (
        not phi.vector.estimated_from_contexts
        and not compute_activations(phi, LO).estimated_from_contexts
    )
    assert "estimated from 3 + 2 contexts" in repr(contrast)
    assert "estimated from contexts, not metric-derived" in contrast._repr_html_()
    contrast.save(tmp_path / "file")
    with safe_open(tmp_path / "file", "pt") as file:
        assert "not metric-derived" in json.loads(file.metadata()["fields"])["intervention"]


def test_every_hook_accepts_contrast(llama):
    contrast, record = contrast_in(llama), Record(contrast_in(llama))
    unedited = llama.logits().detach()
    with attach(llama.model, Steer(contrast.intervention(shift=2))):
        change = (llama.logits() - unedited)[0, -1].sort().values
    assert (change[-32:].mean() - change[:32].mean()).item() == pytest.approx(2, abs=1e-4)

    with attach(llama.model, Clamp([contrast, llama.gender], [1.5, -1]), record):
        gaps = llama.gap(llama.logits(), llama.gender)
    assert record.frame().reading.tolist() == pytest.approx([1.5] * gaps.numel(), abs=1e-4)
    assert "".join(record.frame().token) == tiny.TEXTS[0]
    assert_close(gaps, -torch.ones_like(gaps), atol=1e-4, rtol=0)

    bias = llama.geometry.logit_bias(contrast.intervention()).float()
    with attach(llama.model, Guide(contrast.intervention(shift=12))):
        assert ((llama.logits().softmax(-1) - unedited.softmax(-1)) @ bias > 0).all()


def test_hold_combines_contrasts_and_pair_concepts(phi):
    contrast, gender = contrast_in(phi), phi.gender
    for target, held in [(contrast, gender), (gender, contrast)]:
        vector = target.intervention(2, hold=[held])
        assert [target.measurement @ vector, held.measurement @ vector] == pytest.approx([2, 0])
    along_gender = gender.intervention(gender.measurement @ contrast.difference)
    assert_close(contrast.intervention(hold=[gender]).raw, (contrast.difference - along_gender).raw)
    other_metric = phi.geometry.refit(ridge=0.1).contrast(
        compute_activations(phi, OTHERS[:1]), compute_activations(phi, HI)
    )
    with pytest.raises(GeometryError, match="different metrics"):
        contrast.intervention(2, hold=[other_metric])


def test_contexts_propagate_to_derived_vectors(phi, tmp_path):
    geometry, contrast = phi.geometry, contrast_in(phi)
    vector, texts = contrast.intervention(2), compute_activations(phi, LO + HI).contexts
    assert len(texts) == 5
    vector.save(tmp_path / "vector")
    for derived in (
        Intervention.load(tmp_path / "vector"),
        phi.vector - vector / 3,
        Intervention.stack([phi.vector, vector])[1],
        geometry.intervention(copy.deepcopy(vector).raw),
        geometry.unwhiten(geometry.whiten(vector), "intervention"),
        geometry.dual(contrast.measurement),
        geometry.unwhiten(copy.deepcopy(contrast).whitened, "measurement"),
        phi.gender.intervention(1, hold=[contrast]),
        compute_activations(phi, HI).mean(0) - compute_activations(phi, LO).mean(0),
    ):
        assert derived.contexts == texts and derived.estimated_from_contexts


def test_activation_slice_has_only_its_own_contexts(phi, tmp_path):
    compute_activations(phi, LO + HI + OTHERS).save(tmp_path / "file")
    h = Intervention.load(tmp_path / "file")
    contrast = phi.geometry.contrast(h[:3], h[[3, 4]])
    assert contrast.difference.contexts == contrast_in(phi).difference.contexts
    row = separation(phi.geometry, contrast, h[5:6], h[6:]).iloc[0]
    assert row.auroc == float(contrast.read(h[6]) > contrast.read(h[5]))
    assert row.origin == "estimated from contexts"
    ids = [phi.tokenizer.bos_token_id, *phi.tokenizer(HI[0]).input_ids]
    for overlapping in (
        h[4:6],
        compute_activations(phi, HI[:1], prepend_bos=True),
        compute_activations(phi, [ids]),
    ):
        with pytest.raises(GeometryError, match="built from 1 of these contexts"):
            separation(phi.geometry, contrast, h[6:], overlapping)


def test_external_activations_are_identified_by_value(geometry):
    h = torch.randn(6, 8, generator=torch.manual_seed(0))
    lo, hi, other = map(geometry.intervention, h.split(2))
    contrast = geometry.contrast(lo, hi)
    assert contrast.difference.estimated_from_contexts and not lo.contexts
    with pytest.raises(GeometryError, match="built from 2 of these contexts"):
        separation(geometry, contrast, other, geometry.intervention(h[:3][1:]))


def test_contrast_round_trips_exactly(phi, tmp_path):
    contrast = contrast_in(phi)
    contrast.save(tmp_path / "file")
    loaded = ContrastDirection.load(tmp_path / "file")
    assert (loaded.describe(), loaded.offset) == (contrast.describe(), contrast.offset)
    assert loaded.tokenizer_json == phi.geometry.tokenizer_json
    for actual, expected in [
        (loaded.measurement, contrast.measurement),
        (loaded.intervention(), contrast.intervention()),
        (loaded.intervention(2, hold=[phi.gender]), contrast.intervention(2, hold=[phi.gender])),
    ]:
        assert torch.equal(actual.raw, expected.raw)
        assert (actual.metric, actual.contexts) == (expected.metric, expected.contexts)


def test_saved_contrast_keeps_untracked_term(phi, tmp_path):
    hi = compute_activations(phi, HI) + phi.geometry.intervention(torch.ones(32))
    phi.geometry.contrast(compute_activations(phi, LO), hi).save(tmp_path / "file")
    assert ContrastDirection.load(tmp_path / "file").intervention(1).has_untracked_term


def test_version_2_files_load_with_contexts(phi):
    contrast = ContrastDirection.load(STORED / "contrast-v2.safetensors")
    h = Intervention.load(STORED / "activations-v2.safetensors")
    assert h.row_contexts.tolist() == compute_activations(phi, LO + HI).row_contexts.tolist()
    assert contrast.difference.contexts == h.contexts
    assert contrast.read(h[3:]).mean().item() == pytest.approx(contrast.gap / 2)


def test_contrast_rejects_invalid_activations(phi, geometry):
    lo = compute_activations(phi, LO)
    for hi, cause in [
        (HI, r"not a list.*activations\(model"),
        (lo.raw, "not a Tensor"),
        (phi.geometry.unembeddings([4, 5]), "not a Measurement"),
        (geometry.intervention(torch.ones(2, 8)), "different heads"),
        (lo[:0], "at least one context"),
        (lo.mean(0), r"\[context, d_model\]"),
        (compute_activations(phi, [*HI, LO[1]]), "1 context.*both lo and hi"),
        (phi.geometry.intervention(lo.raw.flip(0)), "same mean"),
    ]:
        with pytest.raises(GeometryError, match=cause):
            phi.geometry.contrast(lo, hi)


def test_multi_token_error_suggests_contrast(phi):
    with pytest.raises(GeometryError, match=r"(?s)encodes as.*geometry\.contrast\(lo, hi\)"):
        phi.geometry.concept([(" king", " kingdom")])
    with pytest.raises(GeometryError, match="duplicate of pair 0$"):
        phi.geometry.concept([(" king", " queen")] * 2)


def test_contrast_and_separation_reject_mixed_pooling(phi, tmp_path):
    last, mean = (
        activations(phi.model, phi.geometry, tiny.TEXTS, phi.tokenizer, pool=pool)
        for pool in ("last", "mean")
    )
    mean[1:].save(tmp_path / "hi.safetensors")
    loaded = Intervention.load(tmp_path / "hi.safetensors")
    for hi in (mean[1:], loaded, Intervention.stack([mean[1], mean[2]])):
        with pytest.raises(GeometryError, match="pool='last'.*pool='mean'"):
            phi.geometry.contrast(last[:1], hi)
        with pytest.raises(GeometryError, match="same pool"):
            separation(phi.geometry, [phi.gender], last[:1], hi)
        assert phi.geometry.contrast(mean[:1], hi).counts == (1, 2)


def test_file_without_pool_loads():
    assert Intervention.load(STORED / "activations-v2.safetensors").pool is None
