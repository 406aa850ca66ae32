import pytest
import torch
from transformers.generation.streamers import BaseStreamer

from geomhooks import GeometryError, Steer, attach
from tests import tiny


@pytest.mark.parametrize("where", ["all", "last"])
@pytest.mark.parametrize("cache", [True, False])
def test_generation_equals_manual_loop_from_first_token(rig, cache, where):
    expected = torch.stack([rig.decode_greedily(text, 4) for text in tiny.TEXTS])
    unedited = torch.stack([rig.decode_greedily(text, 0) for text in tiny.TEXTS])
    assert (expected != unedited)[:, 0].any()
    with attach(rig.model, Steer(rig.vector, 4, where=where)):
        assert torch.equal(rig.generate(*rig.batch(), cache), expected)
        if rig.is_bridge:  # Hugging Face's own loop is wrong on right padding.
            assert torch.equal(rig.generate(*rig.batch(side="right"), cache), expected)


def generate(hf, ids, mask=None, bias=None, **options):
    """Hugging Face's loop; `bias` is added to the logits by other means than geomhooks'."""
    if bias is not None:
        handle = hf.get_output_embeddings().register_forward_hook(lambda *a: a[2] + bias.float())
    torch.manual_seed(0)
    tokens = hf.generate(ids, attention_mask=mask, max_new_tokens=6, eos_token_id=None, **options)
    if bias is not None:
        handle.remove()
    return tokens


@pytest.mark.parametrize(
    "options", [{"do_sample": True}, {"num_beams": 3}, {"prompt_lookup_num_tokens": 3}], ids=str
)
def test_decoding_strategies(rig, options):
    ids = rig.ids.repeat(1, 2)
    with attach(rig.model, Steer(rig.vector, 2)):
        steered = generate(rig.hf, ids, **options)
    assert torch.equal(steered, generate(rig.twin, ids, bias=2 * rig.bias, **options))
    assert not torch.equal(steered, generate(rig.twin, ids, **options))


@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize("options", [{"num_beams": 2}, {"do_sample": True}], ids=str)
def test_strength_follows_its_row(rig, options, cache):
    strengths = torch.tensor([3.0, 0, -3])
    options = options | {"num_return_sequences": 2, "use_cache": cache}
    bias = strengths.repeat_interleave(2)[:, None, None] * rig.bias
    with attach(rig.model, Steer(rig.vector, strengths)):
        steered = generate(rig.hf, *rig.batch(), **options)
    assert torch.equal(steered, generate(rig.twin, *rig.batch(), bias, **options))


def test_strength_can_change_between_streamed_tokens(rig):
    steer = Steer(rig.vector, 0)

    class Switch(BaseStreamer):
        def put(self, tokens):
            steer.strength = 0 if tokens.ndim == 2 else 50  # 2-D is the prompt.

        def end(self):
            pass

    with attach(rig.model, steer):
        if rig.is_bridge:
            options = {"do_sample": False, "verbose": False, "return_type": "tokens"}
            parts = []
            for part in rig.model.generate_stream(rig.ids, 2, 1, stop_at_eos=False, **options):
                parts.append(part)
                steer.strength = 50
            tokens = torch.cat(parts, 1)
        else:
            tokens = generate(rig.hf, rig.ids, streamer=Switch())
    first, second = tokens[0, rig.ids.shape[1] :][:2]
    assert first == rig.decode_greedily(tiny.TEXTS[0], 0)[0]
    assert second == rig.bias.argmax() != rig.decode_greedily(tiny.TEXTS[0], 0)[1]


def test_ambiguous_position_rules_raise_in_generation(rig):
    last, mask = Steer(rig.vector, where="last"), Steer(rig.vector, where=rig.ids > 0)
    for hook, inputs, options, cause in [
        (last, [rig.ids.repeat(1, 2)], {"prompt_lookup_num_tokens": 3}, "candidate tokens"),
        (last, rig.batch(side="right"), {}, "Pad on the left"),
        (mask, [rig.ids], {}, "the mask is"),
    ]:
        with attach(rig.model, hook), pytest.raises(GeometryError, match=cause):
            generate(rig.hf, *inputs, **options)


def test_logits_processor_gives_same_text_with_no_hook(rig):
    bias = rig.geometry.logit_bias(rig.vector * 3).float()
    served = generate(rig.twin, *rig.batch(), logits_processor=[lambda _, scores: scores + bias])
    with attach(rig.model, Steer(rig.vector, 3)):
        assert torch.equal(generate(rig.hf, *rig.batch()), served)
