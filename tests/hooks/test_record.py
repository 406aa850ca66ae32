import gc

import pytest
import torch
from torch.testing import assert_close

from geomhooks import GeometryError, Record, Steer, attach
from tests import tiny


def test_readings_are_logit_gaps_in_hook_order(backend):
    rig = tiny.Rig("phi", backend)
    before, after = Record(rig.gender, rig.plural), Record(rig.gender)
    with attach(rig.model, before, Steer(rig.vector), after):
        rig.logits()
    gaps = torch.stack([rig.gap(rig.logits(), c) for c in (rig.gender, rig.plural)], -1)
    assert_close(before.values, [gaps], atol=1e-5, rtol=0)
    assert_close(after.values, [gaps[..., :1] + 3], atol=1e-5, rtol=0)
    assert not before.values[0].requires_grad
    before.clear()
    assert before.values == [] and before.frame().empty


@pytest.mark.parametrize("side", ["left", "right"])
def test_frame_has_no_padding(rig, side):
    reader = Record(rig.gender, rig.plural)
    with attach(rig.model, reader):
        rig.logits(*rig.batch(side=side))
    for row, table in reader.frame().query("concept == 'plural'").groupby("row"):
        alone = rig.gap(rig.twin(rig.batch([tiny.TEXTS[row]])[0]).logits[0], rig.plural)
        assert "".join(table.token) == tiny.TEXTS[row]
        assert table.position.tolist() == list(range(len(alone)))
        assert table.reading.tolist() == pytest.approx(alone.tolist(), abs=1e-4)


@pytest.mark.parametrize("cache", [True, False])
def test_frame_follows_generation(rig, cache):
    reader = Record(rig.gender)
    with attach(rig.model, reader):
        new = rig.generate(*rig.batch(), cache, n=4)
    assert len(reader.values) == 4
    for row, table in reader.frame().groupby("row"):
        whole = torch.cat([rig.batch([tiny.TEXTS[row]])[0][0], new[row, :-1]])
        gaps, at = rig.gap(rig.twin(whole[None]).logits[0], rig.gender), table.position.tolist()
        assert at[-1] == whole.nonzero().max()  # 0 is the pad
        assert table.token_id.tolist() == whole[at].tolist()
        assert table.reading.tolist() == pytest.approx(gaps[at].tolist(), abs=1e-4)


def test_transformer_lens_own_hooks_give_same_frame():
    rig = tiny.Rig("llama", "bridge")
    attached, direct = Record(rig.gender), Record(rig.gender)
    with attach(rig.model, attached), rig.model.hooks([("unembed.hook_in", direct)]):
        rig.generate(*rig.batch())
    assert len(direct.frame()) > 15 and direct.frame().equals(attached.frame())


def test_finished_rows_are_not_recorded(llama):
    reader = Record(llama.gender)
    stop = llama.decode_greedily(tiny.TEXTS[1], 0)[0].item()
    llama.hf.generation_config.eos_token_id = stop
    ids, mask = llama.batch()
    with attach(llama.model, reader):
        llama.hf.generate(ids, attention_mask=mask, max_new_tokens=4)
    assert reader.frame().groupby("row").step.max().tolist() == [3, 0, 3]


def test_ambiguous_padding_fails_frame_but_keeps_values(llama):
    reader = Record(llama.gender)
    with attach(llama.model, reader):
        llama.logits(llama.batch(side="right")[0])
    assert len(reader.values) == 1
    with pytest.raises(GeometryError, match="Pass attention_mask"):
        reader.frame()


def test_recording_displays_as_escaped_coloured_text(llama):
    reader = Record(llama.gender)
    with attach(llama.model, reader):
        llama.logits(llama.batch(["<s> king"])[0])
    page = reader._repr_html_()
    assert "&lt;s&gt;</span>" in page and "> king</span>" in page and page.count("rgba") == 2


def test_frame_assigns_text_ids(llama):
    reader, texts = Record(llama.gender), [*tiny.TEXTS, "a dog", "a cat", "the man"]
    with attach(llama.model, reader):
        llama.generate(*llama.batch(texts[:3]), n=3)
        llama.logits(*llama.batch([f"<s>{texts[3]}"]))
        llama.generate(*llama.batch(texts[4:]), n=2)
    by_text = reader.frame().groupby("text_id")
    assert by_text.text.agg(set).to_dict() == {number: {text} for number, text in enumerate(texts)}
    assert by_text.step.agg(set).tolist() == [{0, 1, 2}] * 3 + [{3}] + [{4, 5}] * 2


def test_cached_step_finds_its_own_text():
    rig = tiny.Rig("llama", "hf")
    reader, token = Record(rig.gender), torch.tensor([[9]])
    unseen = rig.hf(rig.batch(["he saw a king so she saw a queen"])[0]).past_key_values
    with attach(rig.model, reader):
        caches = [rig.hf(rig.batch([text])[0]).past_key_values for text in tiny.TEXTS[:2]]
        for cache in (*caches, unseen):
            rig.hf(token, past_key_values=cache)
    steps = reader.frame().query("step >= 2")
    assert (steps.text_id.tolist(), steps.text.tolist()) == ([0, 1, 2], [*tiny.TEXTS[:2], ""])

    reader.clear()
    ids, mask = rig.batch(["so he saw a cat he saw a dog he saw"])
    with attach(rig.model, reader):
        rig.hf.generate(ids, attention_mask=mask, max_new_tokens=8, prompt_lookup_num_tokens=3)
    assert len(reader.values) > 1 and set(reader.frame().text_id) == {0}


def test_long_recording_keeps_no_tensor_for_each_step():
    """Those would fragment the heap, and memory would grow with the square of the steps."""
    rig = tiny.Rig("llama", "hf")
    reader = Record(rig.gender)

    def live_tensors():
        return sum(type(thing) is torch.Tensor for thing in gc.get_objects())

    with attach(rig.model, reader):
        rig.generate(*rig.batch(), n=2)
        before = live_tensors()
        rig.generate(*rig.batch(), n=40)
        assert live_tensors() - before < 10
    assert len(reader.values) == 42


def test_values_can_be_read_between_passes_but_not_emptied(llama):
    reader = Record(llama.gender)
    with attach(llama.model, reader):
        for count, text in enumerate(tiny.TEXTS, 1):
            gaps = llama.gap(llama.logits(llama.batch([text])[0]), llama.gender)
            assert len(reader.values) == count
            assert_close(reader.values[-1][..., 0], gaps, atol=1e-5, rtol=0)
    reader.values.clear()
    with pytest.raises(GeometryError, match="was modified"):
        reader.frame()


def test_recording_works_inside_function_transform(llama):
    reader = Record(llama.gender, detach=False)

    def reading(h):
        reader(h)
        return reader.values[-1].sum()

    gradient = torch.func.grad(reading)(torch.ones(1, 32, dtype=torch.float64))
    assert_close(gradient[0], llama.gender.measurement.raw)


def test_frame_rows_of_one_text_share_one_string():
    """With a copy for each, a frame would grow with the square of the text's length."""
    rig = tiny.Rig("llama", "hf")
    reader = Record(rig.gender, rig.plural)
    with attach(rig.model, reader):
        rig.logits(*rig.batch())
    texts = reader.frame().text.tolist()
    assert len(set(map(id, texts))) == len(tiny.TEXTS) < len(texts)
