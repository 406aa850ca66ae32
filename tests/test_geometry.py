import copy

import pytest
import torch
from torch import nn

from geomhooks import GeometryError, RepresentationGeometry, Steer, attach
from tests import tiny


def test_geometry_has_only_buffers_and_ignores_parent_dtype(geometry):
    before = copy.deepcopy(geometry)
    parent = nn.ModuleDict({"geometry": geometry, "layer": nn.Linear(2, 2)})
    parent.half().to(torch.bfloat16).float()
    assert not list(geometry.parameters())
    for (name, old), new in zip(before.named_buffers(), geometry.buffers(), strict=True):
        assert old.dtype == new.dtype and torch.equal(old, new), name
    assert {b.device.type for b in parent.to("meta", torch.half).buffers()} == {"meta"}
    assert geometry.covariance.dtype == torch.float64


def test_geometry_is_independent_of_later_source_changes():
    hf, tokenizer = tiny.model("phi"), tiny.tokenizer()
    geometry = RepresentationGeometry.from_hf(hf, tokenizer)
    before = geometry.concept(tiny.GENDER)
    hf.lm_head.weight.data.zero_()
    hf.lm_head.bias.data.zero_()
    tokenizer.add_tokens([" king", " zebra"])
    after = geometry.concept(tiny.GENDER)
    assert (after.pairs, after.offset) == (before.pairs, before.offset)
    assert torch.equal(after.dual.raw, before.dual.raw)
    with pytest.raises(GeometryError, match="not one known token"):
        geometry.token_id(" zebra")


def test_from_hf_leaves_model_unchanged(rig):
    hook_calls = []
    rig.model.train()
    rig.head.eval()
    rig.head.register_forward_hook(lambda *_: hook_calls.append(1))

    def get_state():
        weights = [p.tolist() for p in rig.hf.parameters()]
        flags = [m.training for m in rig.hf.modules()]
        return weights, flags, tiny.hooks_of(rig.hf), torch.get_rng_state().tolist()

    before = get_state()
    RepresentationGeometry.from_hf(rig.model)
    assert get_state() == before and not hook_calls


def test_load_state_dict_restores_basis_without_changing_refits(geometry):
    other = RepresentationGeometry.fit(tiny.unembedding(seed=1).half(), ridge=3.0)
    refitted, expected = other.refit(), other.covariance.clone()
    nn.Sequential(other).load_state_dict(nn.Sequential(geometry).state_dict())
    assert (other.basis, other.diagnostics) == (geometry.basis, geometry.diagnostics)
    assert torch.equal(other.weight, geometry.weight)
    assert torch.equal(refitted.covariance, expected)


def test_diagnostics_count_unreachable_tokens(llama):
    assert llama.geometry.diagnostics.unreachable_tokens == tiny.VOCAB - len(llama.tokenizer)
    trimmed = llama.geometry.refit(tokens=range(len(llama.tokenizer)))
    assert trimmed.diagnostics.unreachable_tokens == 0


def test_reprs_are_short_and_html_is_escaped(llama):
    concept = llama.geometry.concept(tiny.GENDER, "<script>")
    shape = llama.geometry.categorical(llama.geometry.unembeddings([5, 6, 7]))
    for value in (llama.geometry, concept, shape, concept.dual, concept.basis, Steer(concept.dual)):
        assert len(repr(value)) < 130 and repr(value).startswith(type(value).__name__)
    assert "&lt;script&gt;" in concept._repr_html_()
    assert "<th>condition_number</th>" in llama.geometry._repr_html_()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_fit_and_hooks_run_on_cuda():
    rig = tiny.Rig("llama", "hf")
    geometry = RepresentationGeometry.from_hf(rig.model.cuda(), rig.tokenizer)
    assert geometry.covariance.is_cuda and geometry.basis == rig.geometry.basis
    torch.testing.assert_close(geometry.covariance.cpu(), rig.geometry.covariance)
    before = rig.logits(rig.ids.cuda())
    with attach(rig.model, Steer(rig.vector)):
        change = rig.logits(rig.ids.cuda()) - before
    torch.testing.assert_close(change[0, -1].cpu(), rig.bias.float(), atol=1e-3, rtol=0)
