"""Each test stops one thread at a chosen point while another works, so none depends on luck."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close
from transformers import TextIteratorStreamer

from geomhooks import Record, RepresentationGeometry, Steer, attach
from geomhooks.hooks.handle import attach_thread_local
from geomhooks.models.sites import HeadAdapter
from geomhooks.models.threads import use_eval_mode
from tests import tiny
from tests.hooks.threads import interrupt_forward, run_in_thread


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("point", ["model.norm", "lm_head"])
def test_overlapping_passes_keep_their_own_positions_and_tokens(backend, dtype, point):
    rig = tiny.Rig("llama", backend, dtype)
    left, right = rig.batch(side="left"), rig.batch(tiny.TEXTS[::-1], side="right")
    module = rig.head if point == "lm_head" else rig.hf.get_submodule(point)
    reader = Record(rig.gender)
    with attach(rig.model, Steer(rig.vector, where="last"), reader):
        alone = [rig.logits(*left), rig.logits(*right)]
        expected = reader.frame()
        reader.clear()
        with interrupt_forward(module, lambda: rig.logits(*right)) as other:
            assert_close([rig.logits(*left), *other], alone, atol=0, rtol=0)
    found, expected = (
        sorted(frame.drop(columns=["step", "text_id"]).values.tolist())
        for frame in (reader.frame(), expected)
    )
    assert found == expected


def test_concurrent_recording_keeps_values_aligned_with_tokens(llama, monkeypatch):
    """Another thread makes a whole pass just as this one stores its values."""
    reader, other_ids = Record(llama.gender), llama.ids.flip(1)
    other = threading.Thread(target=llama.logits, args=(other_ids,))

    readings = reader._recording.readings
    append = readings.append

    def interrupted(values):
        if other.ident is None:
            other.start()
            other.join(timeout=0.2)  # It must wait for us, so this times out.
        append(values)

    monkeypatch.setattr(readings, "append", interrupted)
    with attach(llama.model, reader):
        llama.logits()
        other.join()
    tokens = reader.frame().groupby("step").token_id.agg(list).tolist()
    assert tokens == [llama.ids[0].tolist(), other_ids[0].tolist()]
    gaps = llama.gap(llama.twin(llama.ids).logits, llama.gender)
    assert_close(reader.values[0][..., 0], gaps, atol=1e-5, rtol=0)


def test_overlapping_generations_keep_their_own_prompts():
    rig = tiny.Rig("llama", "hf")

    def generate(texts, copies):
        ids, mask = rig.batch(texts)
        options = {"num_beams": copies, "max_new_tokens": 3, "eos_token_id": None}
        return rig.hf.generate(ids, attention_mask=mask, **options)

    with attach(rig.model, Steer(rig.vector, [3, -3])):
        alone = [generate(tiny.TEXTS[:2], 2), generate(tiny.TEXTS[1:], 3)]
        with interrupt_forward(rig.head, lambda: generate(tiny.TEXTS[1:], 3)) as other:
            assert_close([generate(tiny.TEXTS[:2], 2), *other], alone)


def test_probe_is_isolated_from_other_threads(llama):
    reader, own_calls = Record(llama.gender), []
    llama.head.register_forward_hook(lambda *_: own_calls.append(1))
    with attach(llama.model, Steer(llama.vector), reader):
        steered = llama.logits()
        with interrupt_forward(llama.hf.model.norm, llama.logits) as other:
            RepresentationGeometry.from_hf(llama.model)
    assert torch.equal(other[0], steered)
    assert len(reader.values) == len(own_calls) == 2


def test_attach_and_remove_during_probe_run_in_thread(llama):
    before, clean = llama.logits(), tiny.hooks_of(llama.hf)
    old = attach(llama.model, Steer(llama.vector, 5))

    def swap():
        old.remove()
        return attach(llama.model, Steer(llama.vector))

    with interrupt_forward(llama.hf.model.norm, swap) as new:
        RepresentationGeometry.from_hf(llama.model)
    with new[0]:
        moved = llama.gap(llama.logits() - before, llama.gender)
    assert_close(moved, torch.full_like(moved, 3), atol=1e-4, rtol=0)
    assert tiny.hooks_of(llama.hf) == clean


def test_eval_mode_disables_dropout_and_restores_each_flag():
    hf, ids = tiny.model("gpt2"), torch.tensor([[3, 4, 5]])
    without_dropout = hf(ids).logits
    hf.train().lm_head.eval()
    with use_eval_mode(hf):
        assert torch.equal(hf(ids).logits, without_dropout)
        assert "training" not in vars(torch.nn.Module)
    assert hf.training and hf.transformer.training and not hf.lm_head.training


def test_eval_mode_lasts_until_last_thread_exits():
    hf, steps = tiny.model("gpt2").train(), threading.Barrier(2, timeout=60)

    def outlast():
        with use_eval_mode(hf):
            steps.wait()
            steps.wait()
            return hf.training

    with ThreadPoolExecutor(1) as pool:
        with use_eval_mode(hf):
            later = pool.submit(outlast)
            steps.wait()
        steps.wait()
        assert later.result() is False
    assert hf.training


def test_library_captures_only_its_own_threads_passes(llama):
    before, seen = llama.logits(), []
    with HeadAdapter(llama.model).register(lambda h: seen.append(h) or 0 * h, thread_local=True):
        assert torch.equal(run_in_thread(llama.logits), before) and not seen
        assert not llama.logits().any() and len(seen) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_librarys_own_edits_stay_in_its_thread(backend, dtype):
    rig = tiny.Rig("llama", backend, dtype)
    before = rig.logits()
    with attach_thread_local(rig.model, Steer(rig.vector)):
        assert_close(run_in_thread(rig.logits), before, atol=0, rtol=0)
        assert_close((rig.logits() - before)[0, 0].double(), rig.bias, atol=1e-4, rtol=0)


def test_streaming_from_worker_thread_is_steered():
    rig = tiny.Rig("llama", "hf")
    streamer = TextIteratorStreamer(rig.tokenizer, skip_prompt=True, timeout=60)
    options = {"max_new_tokens": 5, "eos_token_id": None, "streamer": streamer}
    with attach(rig.model, Steer(rig.vector, 4, where="last")), ThreadPoolExecutor(1) as pool:
        pool.submit(rig.hf.generate, rig.ids, **options)
        text = "".join(streamer)
    steered, unedited = (
        rig.tokenizer.decode(rig.decode_greedily(tiny.TEXTS[0], s)) for s in (4, 0)
    )
    assert text == steered != unedited
