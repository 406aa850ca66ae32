"""Before a half-precision head, edited minus unedited logits is what float64 predicts."""

import contextlib
import itertools
from functools import cache

import pytest
import torch
from transformer_lens.model_bridge import TransformerBridge
from transformers import AutoModelForCausalLM, AutoTokenizer

from geomhooks import Clamp, Record, RepresentationGeometry, Steer, attach
from geomhooks.models.sites import HeadAdapter
from tests import tiny

ROUTES = ["hf", "hf, one attach each", "bridge", "unembed.hook_in", "ln_final.hook_out"]


def assert_close(a, b, atol=1e-3):
    torch.testing.assert_close(a.double(), b.double().expand_as(a), atol=atol, rtol=0)


@contextlib.contextmanager
def hooked(model, route, *hooks):
    with contextlib.ExitStack() as stack:
        if "." in route:
            stack.enter_context(model.hooks([(route, hook) for hook in hooks]))
        elif route == "hf, one attach each":
            for hook in hooks:
                stack.enter_context(attach(model, hook))
        else:
            stack.enter_context(attach(model, *hooks))
        yield


def rig_for(route, dtype=torch.bfloat16):
    return tiny.Rig("phi", "hf" if route.startswith("hf") else "bridge", dtype)


def head_input(model, ids):
    seen = []
    with HeadAdapter(model).register(lambda h: seen.append(h) or h, thread_local=True):
        model(ids)
    return seen[0].detach().double()


@pytest.mark.parametrize("precision", [torch.bfloat16, torch.float16, "autocast"], ids=str)
@pytest.mark.parametrize("route", ROUTES)
def test_later_hooks_and_logits_include_earlier_edits(route, precision):
    rig = rig_for(route, torch.float32 if precision == "autocast" else precision)
    weight, clean = rig.head.weight.double(), tiny.hooks_of(rig.hf)
    with torch.autocast("cpu", enabled=precision == "autocast"):
        before, h = rig.logits(), head_input(rig.model, rig.ids)
        steered = h + rig.vector.raw
        cut = rig.gender.read(steered).median().item() + 1e-3
        chosen = rig.gender.read(steered) > cut
        to_go = (1 - rig.plural.read(steered)) * chosen
        expected = steered + to_go[..., None] * rig.plural.intervention(shift=1).raw
        clamp, reader = Clamp(rig.plural, 1, where=rig.gender.above(cut)), Record(rig.gender)
        with hooked(rig.model, route, Steer(rig.vector), clamp, reader):
            after = rig.logits()
    assert chosen.any() and not chosen.all()
    assert after.dtype == torch.float32
    assert_close(after - before, (expected - h) @ weight.T)
    assert_close(reader.values[0][..., 0], rig.gender.read(expected))
    assert tiny.hooks_of(rig.hf) == clean


@pytest.mark.parametrize("route", ROUTES)
def test_generation_keeps_edits_below_rounding_step(route):
    rig = rig_for(route)
    options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    before = rig.hf.generate(rig.ids, **options).logits[0]
    generate = rig.model.hf_generate if rig.is_bridge else rig.model.generate
    with hooked(rig.model, route, Steer(rig.vector, 1e-5), Steer(rig.vector, 1e-4, where="last")):
        after = generate(rig.ids, **options).logits[0]
    assert_close(after - before, 1.1e-4 * rig.bias, atol=2e-6)


@pytest.mark.parametrize("route", ROUTES)
def test_record_preserves_logits_and_dtype(route):
    rig = rig_for(route)
    before = rig.logits()
    with hooked(rig.model, route, Record(rig.gender)):
        torch.testing.assert_close(rig.logits(), before, atol=0, rtol=0)


@pytest.mark.parametrize("route", ["hf", "bridge", "unembed.hook_in"])
def test_gradients_are_those_of_float32(route):
    gradients = []
    for dtype in (torch.float16, torch.float32):
        rig = rig_for(route, dtype)
        raw = torch.nn.Parameter(torch.linspace(-3, 3, 32))
        strength = torch.nn.Parameter(torch.tensor(2.0))
        steer = Steer(rig.geometry.intervention(raw), strength)
        with hooked(rig.model, route, steer, Clamp(rig.gender, 1)):
            rig.logits()[0, -1, 7].backward()
        norm = rig.hf.model.final_layernorm.weight
        gradients.append([t.grad.float() for t in (raw, strength, rig.head.weight, norm)])
    torch.testing.assert_close(*gradients, atol=0.03, rtol=0.01)


def test_updated_vector_invalidates_cached_effects():
    rig = rig_for("hf")
    steer, before = Steer(rig.vector), rig.logits()
    with attach(rig.model, steer):
        with torch.inference_mode():
            rig.logits()
        assert_close(rig.logits() - before, rig.bias)
        steer.vector.data *= -2
        assert_close(rig.logits() - before, -2 * rig.bias)


@pytest.mark.parametrize("route", ["hf", "bridge", "unembed.hook_in"])
def test_later_hook_of_another_library_sees_edit_and_can_undo_it(route):
    rig = rig_for(route)
    before, h = rig.logits(), head_input(rig.model, rig.ids)

    def restore_first_position(edited):
        assert_close(edited, h + rig.vector.raw, atol=0.03)
        return torch.cat([h[:, :1].to(edited), edited[:, 1:]], 1)

    with (
        hooked(rig.model, route, Steer(rig.vector)),
        HeadAdapter(rig.model).register(restore_first_position),
    ):
        moved = rig.logits() - before
    assert not moved[:, 0].any()
    assert_close(moved[:, 1:], rig.bias)


@pytest.mark.parametrize("strength", [1e-5, 1.0])
@pytest.mark.parametrize("route", ["hf", "bridge", "unembed.hook_in"])
def test_aborted_pass_leaves_no_pending_edit(route, strength):
    def abort(h):
        raise KeyboardInterrupt

    rig = rig_for(route)
    before, steer = rig.logits(), Steer(rig.vector, strength)
    with hooked(rig.model, route, steer):
        with HeadAdapter(rig.model).register(abort), pytest.raises(KeyboardInterrupt):
            rig.logits()
        steer.strength = 0
        assert torch.equal(rig.logits(), before.float())


@pytest.mark.parametrize("route", ["hf", "bridge", "unembed.hook_in"])
def test_edit_adds_onto_logits_that_were_recomputed_in_float32(route):
    def in_float32(head, args, _logits):
        return args[0].float() @ head.weight.float().T

    rig = rig_for(route)
    with rig.head.register_forward_hook(in_float32, prepend=True):
        before = rig.logits()
        with hooked(rig.model, route, Steer(rig.vector)):
            assert_close(rig.logits() - before, rig.bias)


@cache
def pythia(backend, dtype):
    name = "EleutherAI/pythia-70m"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    tokenizer = AutoTokenizer.from_pretrained(name)
    if backend == "bridge":
        model = TransformerBridge.boot_transformers(name, hf_model=model, dtype=dtype, device="cpu")
    geometry = RepresentationGeometry.from_hf(model, tokenizer)
    ids = tokenizer("The old doctor said that", return_tensors="pt").input_ids
    return model, geometry.concept(tiny.GENDER), ids


@pytest.mark.pretrained
@pytest.mark.parametrize(
    ("dtype", "route"),
    [
        # In float16 Pythia's eager attention, which a Bridge uses, gives NaN with no hook at all.
        (torch.float16, "hf"),
        *itertools.product([torch.bfloat16, torch.float32], ["hf", "bridge", "unembed.hook_in"]),
    ],
    ids=str,
)
def test_pythia_whose_logits_round_to_whole_nats(dtype, route):
    model, gender, ids = pythia("hf" if route == "hf" else "bridge", dtype)
    unit = HeadAdapter(model).head.weight.detach().double() @ gender.intervention(shift=1).raw

    def logits():
        output = model(ids)
        return getattr(output, "logits", output).double()

    with torch.no_grad(), torch.autocast("cpu", enabled=dtype == torch.float32):
        before, readings = logits(), gender.read(head_input(model, ids))
        for hook, shift in [
            (Steer(gender.intervention(shift=4)), torch.tensor(4.0)),
            (Clamp(gender, 3), 3 - readings),
        ]:
            with hooked(model, route, hook):
                assert_close(logits() - before, shift[..., None] * unit, atol=0.001)


@pytest.mark.parametrize("route", ["hf", pytest.param("bridge", marks=pytest.mark.package)])
def test_model_that_was_compiled_without_hooks(route):
    torch.compiler.reset()
    rig = rig_for(route)
    rig.model = torch.compile(rig.model, backend="eager")
    with torch.no_grad():
        before = rig.logits()
        with attach(rig.model, Steer(rig.vector)):
            assert_close(rig.logits() - before, rig.bias)
        assert torch.equal(rig.logits(), before)


@pytest.mark.parametrize("route", ["hf", "bridge"])
def test_autocast_or_cast_that_comes_after_attach(route):
    rig = rig_for(route, torch.float32)
    clean = tiny.hooks_of(rig.hf)
    with attach(rig.model, Steer(rig.vector)), torch.autocast("cpu"):
        after = rig.logits()
    with torch.autocast("cpu"):
        assert_close(after - rig.logits(), rig.bias)
    with attach(rig.model, Steer(rig.vector)):
        rig.model.to(torch.bfloat16)
        after = rig.logits()
    assert_close(after - rig.logits(), rig.head.weight.double() @ rig.vector.raw)
    assert tiny.hooks_of(rig.hf) == clean
