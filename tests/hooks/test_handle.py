import copy
import gc
import itertools
import weakref

import pytest
import torch
from accelerate import dispatch_model
from torch import nn

from geomhooks import Clamp, GeometryError, Record, RepresentationGeometry, Steer, attach
from tests import tiny


def measure_shift(rig, logits):
    moved = rig.gap(logits - rig.twin(rig.ids).logits, rig.gender)
    return round(moved[0, -1].item(), 3)


@pytest.mark.parametrize("exit_", [ValueError, KeyboardInterrupt])
def test_any_exit_leaves_only_users_hooks(rig, exit_):
    def interrupt(*_):
        raise exit_

    rig.head.register_forward_hook(interrupt)
    before = tiny.hooks_of(rig.model), tiny.hooks_of(rig.hf)
    with pytest.raises(exit_), attach(rig.model, Steer(rig.vector), Record(rig.gender)):
        rig.logits()
    assert (tiny.hooks_of(rig.model), tiny.hooks_of(rig.hf)) == before


def test_removal_in_any_order(rig):
    before = tiny.hooks_of(rig.hf)
    for order in itertools.permutations([1, 2, 4]):
        handles = {n: attach(rig.model, Steer(rig.vector, n)) for n in (1, 2, 4)}
        for n in order:
            handle = handles.pop(n)
            handle.remove()
            handle.remove()
            assert measure_shift(rig, rig.logits()) == 3 * sum(handles)
        assert tiny.hooks_of(rig.hf) == before


def test_another_models_vector_raises_and_nothing_is_left(rig):
    other = RepresentationGeometry.from_hf(tiny.model("llama", seed=1)).concept([(4, 5)])
    before = tiny.hooks_of(rig.hf)
    for hook in (Steer(other.dual), Record(other), Steer(rig.vector, where=other.above(0))):
        with pytest.raises(GeometryError, match="another model's"):
            attach(rig.model, Steer(rig.vector), hook)
    with pytest.raises(GeometryError, match="Wrap an intervention"):
        attach(rig.model, rig.vector)
    assert tiny.hooks_of(rig.hf) == before


def test_fit_without_bias_may_steer_but_not_read():
    hf = tiny.model("phi")
    concept = RepresentationGeometry.fit(hf.lm_head.weight.T).concept([(4, 5)])
    attach(hf, Steer(concept.dual)).remove()
    with pytest.raises(GeometryError, match="bias"):
        attach(hf, Record(concept))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_cast_of_same_weights_is_same_basis(llama, dtype):
    with attach(llama.model, Steer(llama.vector), Record(llama.gender)):
        llama.model.to(dtype)
        assert measure_shift(llama, llama.logits()) == pytest.approx(3, abs=0.1)


def test_fit_in_half_precision_serves_unrounded_model():
    rounded = tiny.Rig("phi", "hf", torch.bfloat16)
    rig = tiny.Rig("phi", "hf")
    with attach(rig.model, Steer(rounded.vector), Record(rounded.gender)):
        assert measure_shift(rig, rig.logits()) == pytest.approx(3, abs=0.05)


def step(rig, **options):
    rig.head.weight.grad = torch.zeros_like(rig.head.weight)
    rig.head.weight.grad[3, 5] = 1
    torch.optim.Adam([rig.head.weight], **options).step()


def swap_head(rig):
    if rig.is_bridge:
        rig.model.unembed.set_original_component(nn.Linear(32, tiny.VOCAB))
    else:
        rig.hf.set_output_embeddings(nn.Linear(32, tiny.VOCAB))


@pytest.mark.parametrize(
    "alter",
    [
        step,
        lambda rig: step(rig, fused=True, weight_decay=0.1),
        swap_head,
        lambda rig: setattr(rig.head, "weight", nn.Parameter(rig.head.weight.flip(0))),
        lambda rig: setattr(rig.head.weight, "data", rig.head.weight.flip(0)),
        lambda rig: rig.head.weight.data.mul_(1.01),
        lambda rig: setattr(rig.head, "bias", nn.Parameter(torch.arange(float(tiny.VOCAB)))),
        lambda rig: nn.utils.parametrizations.weight_norm(rig.head),
    ],
)
def test_changed_readout_stops_next_call(llama, alter):
    with attach(llama.model, Steer(llama.vector), Record(llama.gender)):
        llama.logits()
        alter(llama)
        for _ in range(2):
            with pytest.raises(GeometryError, match="(?i)fit the geometry again|plain"):
                llama.logits()
    with pytest.raises(GeometryError):
        attach(llama.model, Record(llama.gender))


@pytest.mark.parametrize("name", ["gpt2", "llama", "gpt_neox"])
def test_compatibility_processing_under_hooks_stops_next_call(name):
    rig = tiny.Rig(name, "bridge")
    with attach(rig.model, Steer(rig.vector)):
        rig.model.process_weights()
        with pytest.raises(GeometryError, match="Boot it again"):
            rig.logits()


def test_hooks_work_in_and_beside_transformer_lens():
    rig = tiny.Rig("gpt2", "bridge")
    steer, bridge = Steer(rig.vector), rig.model
    for point in ("unembed.hook_in", "ln_final.hook_out"):
        assert measure_shift(rig, bridge.run_with_hooks(rig.ids, fwd_hooks=[(point, steer)])) == 3
    _, clean = bridge.run_with_cache(rig.ids)
    with attach(bridge, steer):
        bridge.reset_hooks()
        logits, cache = bridge.run_with_cache(rig.ids)
    assert measure_shift(rig, logits) == 3
    assert torch.equal(cache["ln_final.hook_out"], clean["ln_final.hook_out"])
    assert torch.equal(cache["unembed.hook_in"], steer(clean["unembed.hook_in"]))


def test_transformer_lens_cannot_put_hook_in_wrong_basis():
    rig = tiny.Rig("gpt2", "bridge")
    for point in ("ln_final.hook_normalized", "ln_final.hook_in", "blocks.0.hook_out"):
        for hook in (Steer(rig.vector), Record(rig.gender)):
            with pytest.raises(GeometryError, match="gain and bias"):
                rig.model.run_with_hooks(rig.ids, fwd_hooks=[(point, hook)])
    stranger = tiny.bridge(tiny.model("gpt2", seed=1))
    with pytest.raises(GeometryError, match="another model's"):
        stranger.run_with_hooks(rig.ids, fwd_hooks=[("unembed.hook_in", Steer(rig.vector))])


@pytest.mark.parametrize(
    "name",
    [
        "llama",
        # Each compilation takes seconds, so the quick tests have one architecture.
        pytest.param("gpt2", marks=pytest.mark.package),
        pytest.param("gpt_neox", marks=pytest.mark.package),
    ],
)
def test_hooks_reach_model_that_was_compiled_without_them(name, backend):
    torch.compiler.reset()
    rig = tiny.Rig(name, backend)
    plain, rig.model = rig.model, torch.compile(rig.model, backend="eager")
    with torch.no_grad():
        assert measure_shift(rig, rig.logits()) == 0
        for model, strength in ((rig.model, 1), (plain, 2)):
            with attach(model, Steer(rig.vector, strength, where="last")):
                assert measure_shift(rig, rig.logits()) == 3 * strength
        assert measure_shift(rig, rig.logits()) == 0


@pytest.mark.parametrize("name", ["gpt2", "llama", "gpt_neox"])
def test_dispatched_model_with_materialised_head(name, backend, tmp_path):
    rig = tiny.Rig(name, "hf")
    trunk = rig.hf.base_model_prefix
    places = {name: "cpu" for name, _ in rig.hf.named_children() if name != trunk}
    for child, module in rig.hf.base_model.named_children():
        places[f"{trunk}.{child}"] = "disk" if isinstance(module, nn.ModuleList) else "cpu"
    dispatch_model(rig.hf, places, main_device="cpu", offload_dir=tmp_path, force_hooks=True)
    if backend == "bridge":
        rig.model, rig.is_bridge = tiny.bridge(rig.hf), True
    assert any(p.is_meta for p in rig.hf.parameters())
    assert RepresentationGeometry.from_hf(rig.model).basis == rig.geometry.basis
    with attach(rig.model, Steer(rig.vector)):
        assert measure_shift(rig, rig.logits()) == 3


def test_copy_of_hooked_model_has_no_hooks(llama):
    reader = Record(llama.gender)
    with attach(llama.model, Steer(llama.vector), reader):
        llama.model = copy.deepcopy(llama.model)
    assert measure_shift(llama, llama.logits()) == 0 and not reader.values
    with attach(llama.model, Steer(llama.vector)):
        assert measure_shift(llama, llama.logits()) == 3


def test_weight_change_without_version_bump_is_detected(backend):
    rig = tiny.Rig("phi", backend)
    with attach(rig.model, Record(rig.gender)), pytest.raises(GeometryError, match="bias"):
        rig.head.bias.data[7] += 1
        rig.logits()
    rig.head.weight.data[7] += 1
    with pytest.raises(GeometryError, match="have changed"):
        attach(rig.model, Steer(rig.vector))


def test_removed_hook_and_model_are_garbage_collected(backend):
    rig = tiny.Rig("llama", backend)
    steer = Steer(rig.vector)
    with attach(rig.model, steer):
        rig.logits()
    hook, head = weakref.ref(steer), weakref.ref(rig.head)
    del steer
    gc.collect()
    assert hook() is None
    del rig
    gc.collect()
    assert head() is None


USES_OF_GENDER = {
    "Record": lambda rig: Record(rig.plural, rig.gender),
    "Steer": lambda rig: Steer(rig.plural.dual + 2 * rig.vector),
    "Clamp": lambda rig: Clamp([rig.plural, rig.gender], 0),
    "threshold": lambda rig: Steer(rig.plural.dual, where=rig.gender.above(0)),
    "hold": lambda rig: Steer(rig.plural.intervention(1, hold=[rig.gender])),
}


@pytest.mark.parametrize("use", USES_OF_GENDER)
@pytest.mark.parametrize("when", ["before attach", "while attached", "in a hook list"])
def test_single_entry_change_in_concept_row_is_detected(use, when):
    rig = tiny.Rig("llama", "bridge")
    hook, row = USES_OF_GENDER[use](rig), rig.gender.pairs[0][1]
    attach(rig.model, Record(rig.plural)).remove()  # The head has been identified by now.

    def alter_an_unsampled_entry():
        rig.head.weight.data[row, (row + 1) % 32] += 1e-3

    if when == "before attach":
        alter_an_unsampled_entry()
        with pytest.raises(GeometryError, match="have changed"):
            attach(rig.model, hook)
        return
    listed = when == "in a hook list"
    with rig.model.hooks([("unembed.hook_in", hook)]) if listed else attach(rig.model, hook):
        rig.logits()
        alter_an_unsampled_entry()
        with pytest.raises(GeometryError, match="have changed"):
            rig.logits()


def test_failed_pass_clears_forward_context(llama):
    ids, mask = llama.batch(side="right")
    with attach(llama.model, Steer(llama.vector, where="last")):
        with pytest.raises(IndexError):
            llama.hf(ids + tiny.VOCAB, attention_mask=mask)
        with pytest.raises(GeometryError, match="arguments were not seen"):
            llama.hf.forward(*llama.batch(side="left"))


class Doubled(Steer):
    """Edits the head's input, and then its output."""

    edits_logits = True

    def run(self, activation, context):
        super().run(activation, context)
        activation.logit_edits.append(lambda logits: 2 * logits * context.is_real[..., None])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_edit_of_logits_follows_every_edit_of_input(backend, dtype):
    rig = tiny.Rig("llama", backend, dtype)
    ids, mask = rig.batch()
    expected = 2 * (rig.logits(ids, mask) + 3 * rig.bias) * mask[..., None]
    with attach(rig.model, Doubled(rig.vector, [1, 1, 1])), attach(rig.model, Steer(rig.vector, 2)):
        torch.testing.assert_close(rig.logits(ids, mask).double(), expected, atol=1e-4, rtol=0)
