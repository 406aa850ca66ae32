"""The text follows a cache through whatever a user's own loop does to it."""

import copy
import gc
import weakref

import peft
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from geomhooks import GeometryError, Guide, attach
from tests import tiny
from tests.hooks import guided
from tests.hooks.guided import STRENGTH, guided_logits

UNKNOWN = "the cache was filled or changed while no Guide was attached"
TEXT = torch.tensor([[5, 9, 7, 5, 9, 11], [8, 6, 8, 12, 6, 4]])


@pytest.fixture(scope="module")
def plain():
    return tiny.Rig("llama", "hf")


def expected_after(rig, text):
    return torch.stack([guided.next_logits(rig, row) for row in text])


CHANGES = ["swap", "repeat", "select", "crop", "copy"]
if "reset" in vars(transformers.DynamicLayer):  # In transformers 5.15, a reset keeps the length.
    CHANGES.append("reset")


@given(st.lists(st.sampled_from(CHANGES), min_size=1, max_size=4), st.integers(1, 3))
def test_history_tracks_any_sequence_of_cache_operations(plain, changes, step):
    generator, text = torch.Generator().manual_seed(step), TEXT
    with attach(plain.hf, Guide(plain.vector, STRENGTH)), torch.no_grad():
        cache = plain.hf(text).past_key_values
        for change in changes:
            if change == "swap":
                cache.reorder_cache(torch.arange(len(text)).flip(0))
                text = text.flip(0)
            elif change == "repeat":
                cache.batch_repeat_interleave(2)
                text = text.repeat_interleave(2, 0)
            elif change == "select":
                cache.batch_select_indices(torch.tensor([len(text) - 1]))
                text = text[-1:]
            elif change == "crop":
                cache.crop(-1)
                text = text[:, :-1]
            elif change == "copy":
                cache = copy.deepcopy(cache)
            else:
                cache.reset()
                text = text[:, :0]
            new = torch.randint(4, 12, (len(text), step), generator=generator)
            text = torch.cat([text, new], 1)
            logits = plain.hf(new, past_key_values=cache).logits[:, -1]
            guided.assert_close(logits, expected_after(plain, text))


def test_manual_decoding_loop_on_either_backend(llama):
    cache = transformers.DynamicCache()
    with attach(llama.model, Guide(llama.vector, STRENGTH)):
        for start, end in [(0, 3), (3, 4), (4, 6)]:
            output = llama.model(TEXT[:, start:end], past_key_values=cache, use_cache=True)
            logits = output if llama.is_bridge else output.logits
            guided.assert_close(logits[:, -1], expected_after(llama, TEXT[:, :end]))


def test_cache_copies_have_independent_histories(plain):
    with attach(plain.hf, Guide(plain.vector, 0)), torch.no_grad():
        _, prefix = plain.hf(TEXT[:1, :3], return_dict=False)
    with attach(plain.hf, Guide(plain.vector, STRENGTH)):
        for ending in TEXT[:, 3:]:
            ids = torch.cat([TEXT[0, :3], ending])
            output = guided.generate(plain.hf, ids[None], past_key_values=copy.deepcopy(prefix))
            assert torch.equal(output.sequences[0, -8:], guided.greedy(plain, ids))


def test_prefilled_cache_raises_and_works_with_processor(plain):
    guide, ids = Guide(plain.vector, STRENGTH), TEXT[:1]
    cache = plain.hf(ids[:, :3]).past_key_values
    with attach(plain.hf, guide), pytest.raises(GeometryError, match=UNKNOWN):
        guided.generate(plain.hf, ids, past_key_values=cache)
    processors = [guide.logits_processor(plain.hf)]
    output = guided.generate(plain.hf, ids, past_key_values=cache, logits_processor=processors)
    assert torch.equal(output.sequences[0, -8:], guided.greedy(plain, ids[0]))


@pytest.mark.parametrize("change", ["extended", "rewritten", "reordered by hand"])
def test_untracked_cache_change_raises(plain, change):
    with attach(plain.hf, Guide(plain.vector)):
        cache = plain.hf(TEXT).past_key_values
    if change == "reordered by hand":
        for layer in cache.layers:
            layer.keys, layer.values = layer.keys.flip(0), layer.values.flip(0)
    else:
        cache.crop(-1 if change == "rewritten" else 0)
        plain.hf(TEXT[:, :1], past_key_values=cache)
    with attach(plain.hf, Guide(plain.vector)), pytest.raises(GeometryError, match=UNKNOWN):
        plain.hf(TEXT[:, :1], past_key_values=cache)


def test_untracked_recurrent_state_raises():
    rig = tiny.Rig("mamba", "hf")
    with torch.no_grad():
        with attach(rig.hf, Guide(rig.vector)):
            state = rig.hf(TEXT, use_cache=True).cache_params
        rig.hf(TEXT[:, -1:], cache_params=state, use_cache=True)
        with attach(rig.hf, Guide(rig.vector)), pytest.raises(GeometryError, match=UNKNOWN):
            rig.hf(TEXT[:, -1:], cache_params=state, use_cache=True)


def test_custom_state_raises_and_works_with_processor(monkeypatch):
    monkeypatch.setitem(tiny.SUPPORTED, "rwkv", ("rwkv", {"num_hidden_layers": 2}))
    rig = tiny.Rig("rwkv", "hf")
    guide = Guide(rig.vector, STRENGTH)
    with attach(rig.hf, guide), pytest.raises(GeometryError, match="passed as `state`"):
        guided.generate(rig.hf, rig.ids)
    output = guided.generate(rig.hf, rig.ids, logits_processor=[guide.logits_processor(rig.hf)])
    assert torch.equal(output.sequences[0, -8:], guided.greedy(rig, rig.ids[0]))


@pytest.mark.parametrize("config", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_history_excludes_virtual_tokens(config):
    rig = tiny.Rig("llama", "hf")
    model = peft.get_peft_model(rig.hf, config(task_type="CAUSAL_LM", num_virtual_tokens=3)).eval()
    guide, unedited = Guide(rig.vector, STRENGTH), model(TEXT).logits[:, -1].detach()
    expected = guided_logits(unedited, rig.bias, torch.full((2,), STRENGTH), TEXT)
    options = {"input_ids": TEXT, "attention_mask": torch.ones_like(TEXT), "max_new_tokens": 2}
    with attach(model, guide):
        guided.assert_close(model(TEXT).logits[:, -1], expected)
        with pytest.raises(GeometryError, match=r"virtual tokens.*logits_processor"):
            model.generate(**options)
    processor = guide.logits_processor(model, options["attention_mask"])
    text = model.generate(**options, logits_processor=[processor])
    assert torch.equal(text[:, TEXT.shape[1]], expected.argmax(1))


def test_cache_is_freed_as_soon_as_is_dropped(plain):
    with attach(plain.hf, Guide(plain.vector)), torch.no_grad():
        gc.disable()
        try:
            layer = weakref.ref(plain.hf(TEXT).past_key_values.layers[-1])
            assert layer() is None
        finally:
            gc.enable()
