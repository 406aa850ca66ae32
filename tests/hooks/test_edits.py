import pytest
import torch
from torch import nn

from geomhooks import Clamp, GeometryError, Record, Steer, attach
from tests import tiny


def assert_close(a, b, atol=1e-4):
    torch.testing.assert_close(a.double(), b.double().expand_as(a), atol=atol, rtol=0)


def compute_change(rig, hook, *inputs):
    before = rig.logits(*inputs)
    with attach(rig.model, hook):
        return rig.logits(*inputs) - before


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["gpt2", "llama", "gpt_neox"])
def test_every_dtype_steers_and_zero_is_bit_identical(name, backend, dtype):
    rig = tiny.Rig(name, backend, dtype)
    for nothing in (Steer(rig.vector * 0), Steer(rig.vector, 0), Clamp(rig.gender, 1, 0)):
        assert not compute_change(rig, nothing).any()
    moved = compute_change(rig, Steer(rig.vector))
    assert moved.dtype == torch.float32
    assert_close(moved, rig.bias)


def test_direct_call_rounds_half_precision_once(llama):
    h = torch.randn(500, 32, generator=torch.manual_seed(0)).bfloat16()
    steer = nn.Sequential(Steer(llama.vector)).bfloat16()
    assert torch.equal(steer(h), (h.float() + llama.vector.raw.float()).bfloat16())
    assert not torch.equal(steer(h), h + llama.vector.raw.bfloat16())


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_autocast_and_inference_mode(rig, mode):
    with mode():
        assert_close(compute_change(rig, Steer(rig.vector)), rig.bias)
        with attach(rig.model, Clamp(rig.gender, 2.0)):
            assert_close(rig.gap(rig.logits(), rig.gender), torch.tensor(2.0), atol=0.05)


@pytest.mark.parametrize("name", ["llama", "phi"])  # Phi's head has a bias.
def test_clamp_sets_readings_along_metric_direction(name, backend):
    rig = tiny.Rig(name, backend)
    before = rig.gap(rig.logits(), rig.gender)
    assert_close(compute_change(rig, Clamp(rig.gender, 0)), -before[..., None] * rig.bias / 3)
    with attach(rig.model, Clamp([rig.gender, rig.plural], torch.tensor([2.0, -1.0]))):
        logits = rig.logits()
    assert_close(rig.gap(logits, rig.gender), torch.tensor(2.0))
    assert_close(rig.gap(logits, rig.plural), torch.tensor(-1.0))
    with pytest.raises(GeometryError, match="dependent"):
        Clamp([rig.gender, rig.gender], [1, 2])


def test_hold_leaves_other_concept_in_live_logits(rig):
    moved = compute_change(rig, Steer(rig.gender.intervention(2.0, hold=[rig.plural])))
    assert_close(rig.gap(moved, rig.gender), torch.tensor(2.0))
    assert_close(rig.gap(moved, rig.plural), torch.tensor(0.0))


@pytest.mark.parametrize("side", ["left", "right"])
def test_last_is_each_rows_last_real_token(rig, side):
    ids, mask = rig.batch(side=side)
    with attach(rig.model, Steer(rig.vector, where="last")):
        batched = rig.logits(ids, mask)
    for row, text in enumerate(tiny.TEXTS):
        alone = rig.twin(rig.batch([text])[0]).logits[0].double()
        alone[-1] += rig.bias
        assert_close(batched[row, mask[row] == 1], alone)


def test_bridge_knows_padding_of_its_own_strings():
    rig = tiny.Rig("gpt2", "bridge")
    moved = compute_change(rig, Steer(rig.vector, where="last"), tiny.TEXTS).any(-1)
    lengths = [rig.model.to_tokens(text).shape[1] for text in tiny.TEXTS]
    assert moved.nonzero().tolist() == [[row, n - 1] for row, n in enumerate(lengths)]
    steer, before = Steer(rig.vector, where="last"), rig.model(tiny.TEXTS)
    hooked = rig.model.run_with_hooks(tiny.TEXTS, fwd_hooks=[("unembed.hook_in", steer)])
    with attach(rig.model, steer):
        cached, _ = rig.model.run_with_cache(tiny.TEXTS)
    for logits in (hooked, cached):
        assert torch.equal((logits - before).any(-1), moved)


def test_masks_and_conditions(rig):
    ids, padding = rig.batch()
    readings = rig.gap(rig.logits(ids, padding), rig.plural)
    cut = readings.mean().item()
    mask = torch.rand(ids.shape, generator=torch.manual_seed(0)) < 0.5
    for where, expected in [
        (mask, mask),
        (mask[0], mask[0].expand_as(mask)),
        (rig.plural.above(cut), readings > cut),
        (rig.plural.below(cut), readings < cut),
        (lambda h: rig.plural.read(h) > cut, readings > cut),
    ]:
        assert expected.any() and not expected.all()
        assert_close(
            compute_change(rig, Steer(rig.vector, where=where), ids, padding),
            expected[..., None] * rig.bias,
        )


def test_ambiguous_where_raises(llama):
    ids, mask = llama.batch(side="right")
    for hook, inputs, cause in [
        (Steer(llama.vector, where="last"), [ids], "Pass attention_mask"),
        (Steer(llama.vector, where="last"), llama.batch()[:1], "Pass attention_mask"),
        (Steer(llama.vector, where=mask[:, 1:] == 1), [ids, mask], "the mask is"),
        (Steer(llama.vector, where=lambda h: h > 0), [ids, mask], "booleans of shape"),
        (Steer(llama.vector, [1, 2]), [ids, mask], "2 strengths"),
        (Steer(llama.vector, [1]), [ids, mask], "for a batch of 3 rows"),
    ]:
        with pytest.raises(GeometryError, match=cause):
            compute_change(llama, hook, *inputs)


def test_per_row_strength(rig):
    strengths = torch.tensor([0.0, -1, 2])
    moved = compute_change(rig, Steer(rig.vector, strengths.tolist()), *rig.batch())
    assert_close(moved, strengths[:, None, None] * rig.bias)


def test_gradients_reach_strength_and_vector_but_not_geometry(rig):
    strength, raw = nn.Parameter(torch.tensor(2.0)), nn.Parameter(torch.ones(32))
    steer, reader = (
        Steer(rig.geometry.intervention(raw), strength),
        Record(rig.gender, detach=False),
    )
    assert set(steer.parameters()) == {strength, raw}
    with attach(rig.model, steer, reader):
        rig.logits()[0, -1, 7].backward()
        assert_close(raw.grad, 2 * rig.head.weight[7])
        assert_close(strength.grad, rig.head.weight[7].sum())
        torch.optim.SGD(steer.parameters(), lr=1.0).step()
        rig.logits()
    expected = rig.gender.measurement.raw @ (strength * raw - 2).double()
    assert_close(reader.values[1] - reader.values[0], expected)
    assert reader.values[1].requires_grad
    assert not any(b.requires_grad for b in rig.geometry.buffers())


def test_stale_derived_vector_raises(llama):
    raw = nn.Parameter(torch.ones(32))
    with attach(llama.model, Steer(llama.vector + llama.geometry.intervention(raw))):
        llama.logits()[0, -1, 7].backward()
        assert_close(raw.grad, llama.head.weight[7])
        with pytest.raises(GeometryError, match="anew in each step"):
            llama.logits()


def test_state_dict_loads_only_in_its_own_basis(llama):
    steer, other = Steer(llama.vector * 0), Steer(tiny.Rig("gpt2", "hf").vector)
    steer.load_state_dict(Steer(llama.vector).state_dict())
    with pytest.raises(GeometryError, match="another model's head"):
        steer.load_state_dict(other.state_dict())
    assert torch.equal(steer.vector, llama.vector.raw)


def test_invalid_arguments_name_their_cause(geometry):
    concept = geometry.concept([(0, 1)])
    for mistake, cause in [
        (lambda: Steer(concept), "concept.intervention"),
        (lambda: Steer(concept.measurement), "geometry.dual"),
        (lambda: Steer(concept.dual, float("nan")), "strength"),
        (lambda: Steer(concept.dual, torch.ones(2, 2)), "strength"),
        (lambda: Steer(concept.dual, where="first"), "where must be"),
        (lambda: Steer(concept.dual, where=torch.ones(3)), "where must be"),
        (lambda: Clamp(concept.dual, 0), "takes concepts"),
        (lambda: Clamp([concept], [1, 2]), "1 concepts and 2 values"),
        (lambda: Record(), "at least one"),
    ]:
        with pytest.raises(GeometryError, match=cause):
            mistake()
