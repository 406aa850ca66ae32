"""Guide in forward passes, beside other hooks, and as a module."""

import copy
import itertools

import pytest
import torch
from torch import nn

from geomhooks import Clamp, GeometryError, Guide, Intervention, Record, Steer, activations, attach
from geomhooks.hooks import guide as positions
from geomhooks.hooks.guide import HISTORY_LENGTH, GuideRule
from tests import tiny
from tests.hooks import guided
from tests.hooks.guided import STRENGTH, guided_logits


def at_each_position(rig, tokens, strength=STRENGTH):
    ends = range(1, len(tokens) + 1)
    return torch.stack([guided.next_logits(rig, tokens[:end], strength) for end in ends])


def test_pass_over_long_finished_text_gives_logits_that_generation_saw(monkeypatch):
    rig, new = tiny.Rig("llama", "hf"), HISTORY_LENGTH + 20
    monkeypatch.setattr(positions, "_MAX_CPU_BATCH_LOGITS", 7 * tiny.VOCAB)
    with attach(rig.model, Guide(rig.vector, STRENGTH)):
        output = guided.generate(rig.hf, rig.ids, n=new, do_sample=True)
        text = output.sequences[:, :-1]
        logits = rig.logits(text)[0]
        guided.assert_close(rig.hf(text, logits_to_keep=3).logits[0], logits[-3:])
    guided.assert_close(logits[-new:], torch.cat(output.logits))
    guided.assert_close(logits, at_each_position(rig, text[0]))


def test_rule_gets_each_position_once_with_text_of_bounded_length(monkeypatch):
    rig, shapes = tiny.Rig("llama", "hf"), []

    apply = GuideRule.__call__

    def watched(rule, logits, strength, tokens, mask):
        shapes.append(tokens.shape)
        return apply(rule, logits, strength, tokens, mask)

    monkeypatch.setattr(GuideRule, "__call__", watched)
    with attach(rig.model, Guide(rig.vector)):
        rig.logits(torch.arange(1000).view(2, 500) % 100 + 4)
    assert sum(shape.numel() for shape in shapes) == 1000 * HISTORY_LENGTH


@pytest.mark.parametrize("side", ["left", "right"])
def test_padded_rows_equal_single_ones_each_at_its_strength(rig, side):
    (ids, mask), strengths = rig.batch(side=side), [3.0, 1.0, -2.0]
    with attach(rig.model, Guide(rig.vector, strengths)):
        logits = rig.logits(ids, mask)
    assert logits.isfinite().all()
    for row, real in enumerate(mask.bool()):
        expected = at_each_position(rig, ids[row, real], strengths[row])
        guided.assert_close(logits[row, real], expected)


@pytest.mark.parametrize("side", ["left", "right"])
def test_strings_that_bridge_pads_equal_single_ones(side):
    rig = tiny.Rig("llama", "bridge")
    with attach(rig.model, Guide(rig.vector, STRENGTH)):
        batch = rig.model(tiny.TEXTS, padding_side=side)
    for logits, text in zip(batch, tiny.TEXTS, strict=True):
        tokens = rig.model.to_tokens(text)[0]
        real = logits[: len(tokens)] if side == "right" else logits[-len(tokens) :]
        guided.assert_close(real, at_each_position(rig, tokens))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_strength_set_while_attached_acts_in_float32_and_zero_changes_nothing(backend, dtype):
    rig = tiny.Rig("llama", backend, dtype)
    guide, unedited = Guide(rig.vector, 0), rig.logits().detach().float()
    with attach(rig.model, guide):
        assert torch.equal(rig.logits(), unedited)
        guide.strength = STRENGTH
        logits = rig.logits()[:, -1]
    strength = torch.tensor([STRENGTH])
    guided.assert_close(logits, guided_logits(unedited[:, -1], rig.bias, strength, rig.ids))
    assert torch.equal(rig.logits().float(), unedited)


def test_autocast_rounds_model_and_not_rule(llama):
    with torch.autocast("cpu"):
        unedited = llama.logits().detach().float()[:, -1]
        with attach(llama.model, Guide(llama.vector, STRENGTH)):
            logits = llama.logits()[:, -1]
    expected = guided_logits(unedited, llama.bias, torch.tensor([STRENGTH]), llama.ids)
    guided.assert_close(logits, expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("cache", ["dynamic", "offloaded"])
def test_guide_on_cpu_serves_model_on_cuda(cache):
    rig = tiny.Rig("llama", "hf")
    expected = guided.generate_by_oracle(rig, *rig.batch(), num_beams=2).sequences
    (ids, mask), guide = (part.cuda() for part in rig.batch()), Guide(rig.vector, [STRENGTH] * 3)
    options = {"num_beams": 2, "cache_implementation": cache}
    with attach(rig.hf.cuda(), guide):
        assert torch.equal(guided.generate(rig.hf, ids, mask, **options).sequences.cpu(), expected)
    options["logits_processor"] = [guide.logits_processor(rig.hf, mask.cpu())]
    assert torch.equal(guided.generate(rig.hf, ids, mask, **options).sequences.cpu(), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_acts_on_logits_that_other_hooks_leave_in_any_order(backend, dtype):
    rig = tiny.Rig("llama", backend, dtype)
    edits = [Steer(rig.plural.intervention(shift=2.0)), Clamp(rig.gender, 1.0)]
    with attach(rig.model, *edits, alone := Record(rig.gender)):
        before = rig.logits().detach()[:, -1]
    expected = guided_logits(before, rig.bias, torch.tensor([STRENGTH]), rig.ids)
    for place, together in itertools.product(range(4), [True, False]):
        hooks = [*edits, record := Record(rig.gender)]
        hooks.insert(place, Guide(rig.vector, STRENGTH))
        groups = [hooks] if together else [[hook] for hook in hooks]
        handles = [attach(rig.model, *group) for group in groups]
        guided.assert_close(rig.logits()[:, -1], expected)
        assert torch.equal(record.values[0], alone.values[0])
        for handle in handles:
            handle.remove()


def test_two_guides_give_each_row_its_own_vector(llama):
    ids, mask = llama.batch(tiny.TEXTS[:2])
    expected = guided.greedy_rows(llama, ids, mask, [3.0, -2.0])
    first, second = Guide(llama.vector, [3.0, 0]), Guide(-2 * llama.vector, [0, 1.0])
    with attach(llama.model, first), attach(llama.model, second):
        assert torch.equal(llama.generate(ids, mask, n=8), expected)


def test_needs_only_saved_intervention_and_survives_copying(llama, tmp_path):
    llama.vector.save(tmp_path / "vector.safetensors")
    loaded = Guide(Intervention.load(tmp_path / "vector.safetensors"), STRENGTH)
    restored = Guide(llama.plural.intervention(shift=1.0), STRENGTH)
    clean, expected = tiny.hooks_of(llama.model), guided.next_logits(llama, llama.ids[0])
    with attach(llama.model, restored):
        llama.logits()  # Its old logit bias must not outlive its old vector.
    restored.load_state_dict(loaded.state_dict())
    for guide in (loaded, restored, copy.deepcopy(restored).half()):
        with attach(llama.model, guide):
            guided.assert_close(llama.logits()[0, -1], expected)
    assert tiny.hooks_of(llama.model) == clean


def test_another_basis_raises(llama):
    guide, other = Guide(llama.vector), tiny.Rig("gpt2", "hf")
    with pytest.raises(GeometryError, match="not the basis"):
        attach(other.model, guide)
    with pytest.raises(GeometryError, match="another model's head"):
        guide.load_state_dict(Guide(other.vector).state_dict())
    with attach(llama.model, guide), torch.no_grad():
        llama.logits()
        llama.head.weight.mul_(2)
        with pytest.raises(GeometryError, match="not the basis"):
            llama.logits()


def test_counts_as_edit_even_at_zero(llama):
    attached = attach(llama.model, Guide(llama.vector, 0))
    with attached, pytest.raises(GeometryError, match=r"Guide.* is still attached"):
        activations(llama.model, llama.geometry, tiny.TEXTS, llama.tokenizer)


def test_gradients_reach_model_and_learnable_strength():
    rig = tiny.Rig("llama", "hf", torch.float64)
    guide = Guide(rig.vector, nn.Parameter(torch.tensor(0.7, dtype=torch.float64)))
    with attach(rig.model, guide):
        rig.hf(rig.ids, labels=rig.ids).loss.backward()
        gradient, losses = guide.strength.grad.item(), []
        for guide.strength in (0.699, 0.701):
            losses.append(rig.hf(rig.ids, labels=rig.ids).loss.item())
    assert gradient == pytest.approx((losses[1] - losses[0]) / 0.002, rel=0.02)
    assert rig.hf.get_input_embeddings().weight.grad.any()


def test_bad_input_raises():
    rig = tiny.Rig("llama", "hf")
    learnable = rig.geometry.intervention(nn.Parameter(rig.vector.raw.clone()))
    for vector, message in [
        (rig.gender, "takes an Intervention"),
        (Intervention.stack([rig.vector] * 2), "takes one vector"),
        (learnable, "no gradient"),
    ]:
        with pytest.raises(GeometryError, match=message):
            Guide(vector)
    with pytest.raises(GeometryError, match="finite"):
        Guide(rig.vector, float("nan"))
    with attach(rig.model, Guide(rig.vector, [1, 2])), pytest.raises(GeometryError, match="2 str"):
        rig.logits(*rig.batch())


def test_call_with_unknown_history_raises():
    rig = tiny.Rig("llama", "hf")
    hf, ids = rig.hf, rig.ids[:, :4]
    packed = torch.block_diag(*[torch.ones(2, 2).tril()] * 2).bool()[None, None]
    calls = {
        "given embeddings": lambda: hf(inputs_embeds=hf.get_input_embeddings()(ids)),
        "arguments were not seen": lambda: hf.forward(ids),
        "logits_to_keep": lambda: hf(ids, logits_to_keep=torch.tensor([0])),
        "position_ids pack": lambda: hf(ids, position_ids=torch.tensor([[0, 1, 0, 1]])),
        "mask packs": lambda: hf(ids, attention_mask=packed),
    }
    with attach(hf, Guide(rig.vector)):
        for message, call in calls.items():
            with pytest.raises(GeometryError, match=message):
                call()
