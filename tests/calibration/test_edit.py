"""CalibratedEdit's rule, against a loop over tokens."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from geomhooks import CalibratedEdit, GeometryError, Guide, attach
from geomhooks.calibration.edit import EditParameters
from tests import tiny
from tests.calibration.common import SETTINGS, compute_next_logits, create_edit, decode_reply
from tests.hooks.layered import DeepRig


@pytest.mark.parametrize("name", ["llama", "gpt2"])
@pytest.mark.parametrize("cache", [True, False])
def test_generation_follows_the_rule_in_each_row(name, backend, cache):
    rig, strengths = DeepRig(name, backend), [1.0, 0.4, 2.0]
    edit = create_edit(rig)
    edit.strength = strengths
    unedited = rig.generate(*rig.batch(), cache, n=10)
    with attach(rig.model, edit):
        replies = rig.generate(*rig.batch(), cache, n=10)
    prompts = rig.tokenizer(tiny.TEXTS).input_ids
    expected = [
        decode_reply(rig.twin, edit, prompt, 10, strength)
        for prompt, strength in zip(prompts, strengths, strict=True)
    ]
    assert replies.tolist() == expected != unedited.tolist()


def continue_prompt(rig, prompt, reply):
    """The logits after `reply`, which is passed on the prompt's cache."""
    cache = rig.model(torch.tensor([prompt]), use_cache=True).past_key_values
    return rig.model(torch.tensor([reply]), past_key_values=cache).logits[0, -1]


@pytest.mark.parametrize("reply", [" a the", " he the king", " king", " the cat"])
def test_only_a_started_phrase_is_completed(reply):
    rig = DeepRig()
    edit = create_edit(rig)
    prompt, reply = rig.tokenizer(["so the", reply]).input_ids
    with attach(rig.model, edit):
        actual = continue_prompt(rig, prompt, reply)
    assert_close(actual, compute_next_logits(rig.twin, edit, prompt, reply), atol=1e-3, rtol=0)


def test_phrase_steps_are_prefixes_of_each_spelling():
    rig = DeepRig()
    steps = create_edit(rig).phrase_steps.tolist()
    texts = {rig.tokenizer.decode([token for token in step if token >= 0]) for step in steps}
    assert {" the king", " the king saw", "the king saw"} <= texts and " king saw" not in texts


@pytest.mark.parametrize("side", ["left", "right"])
def test_plain_pass_edits_only_each_last_token(side):
    rig = DeepRig()
    ids, mask = rig.batch(side=side)
    unedited, edit = rig.logits(ids, mask), create_edit(rig)
    with attach(rig.model, edit):
        is_changed = (rig.logits(ids, mask) != unedited).any(2) & (mask == 1)
        edit.strength = 0
        assert torch.equal(rig.logits(ids, mask), unedited)
    assert torch.equal(is_changed, (mask == 1) & (mask.cumsum(1) == mask.sum(1, keepdim=True)))


def test_head_strength_is_guide():
    rig = DeepRig()
    settings = replace(SETTINGS, layer_strength=0, head_strength=0.5, repetition_penalty=0)
    edit = create_edit(rig, replace(settings, phrase_bonus=0))
    guide = Guide(rig.geometry.concept_from_words(["cat", "the king saw"]).dual, 0.5)
    texts = [rig.generate(*rig.batch(), n=12)]
    for hook in (edit, guide):
        with attach(rig.model, hook):
            texts.append(rig.generate(*rig.batch(), n=12))
    assert torch.equal(texts[1], texts[2]) and not torch.equal(texts[0], texts[1])


def test_suppression_lowers_only_concept_tokens_and_phrases():
    rig = DeepRig()
    edit = create_edit(rig, EditParameters(suppression=5.0))
    prompt, reply = rig.tokenizer(["so he", " the king"]).input_ids
    unedited = continue_prompt(rig, prompt, reply)
    with attach(rig.model, edit):
        change = continue_prompt(rig, prompt, reply) - unedited
    expected = -5 * edit.token_weights
    expected[rig.geometry.token_id(" saw")] -= 5
    assert_close(change, expected, atol=1e-4, rtol=0)


def test_beams_and_half_precision_run():
    rig = DeepRig(dtype=torch.bfloat16)
    ids, mask = rig.batch()
    options = {"attention_mask": mask, "max_new_tokens": 6, "num_beams": 2}
    unedited = rig.model.generate(ids, **options)
    with attach(rig.model, create_edit(rig, replace(SETTINGS, head_strength=1.0))):
        assert not torch.equal(rig.model.generate(ids, **options), unedited)


def test_saved_edit_gives_the_same_text(tmp_path):
    rig = DeepRig()
    edit = create_edit(rig, replace(SETTINGS, head_strength=0.5))
    edit.strength = 1.5
    edit.save(tmp_path / "edit.safetensors")
    texts = []
    for hook in (edit, CalibratedEdit.load(tmp_path / "edit.safetensors")):
        with attach(rig.model, hook):
            texts.append(rig.generate(*rig.batch(), n=10))
    assert torch.equal(*texts) and repr(hook) == repr(edit)


def test_stored_edit_opens():
    edit = CalibratedEdit.load(Path(__file__).parents[1] / "stored/calibrated-edit-v2.safetensors")
    rig = DeepRig()
    with attach(rig.model, edit):
        reply = rig.generate(rig.ids, n=8)[0].tolist()
    assert edit.settings == SETTINGS
    assert reply == decode_reply(rig.twin, create_edit(rig), rig.ids[0].tolist(), 8)


def test_invalid_use_is_refused_and_changes_nothing():
    rig = DeepRig()
    edit = create_edit(rig)
    with pytest.raises(GeometryError, match="suppress=True"):
        edit.strength = [1, -1]
    with pytest.raises(GeometryError, match="always 'generated'"):
        edit.where = "all"
    with pytest.raises(GeometryError, match="basis|another model"):
        attach(tiny.model("llama", seed=1), edit)
    assert edit.strength == 1
