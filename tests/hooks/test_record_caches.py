"""Recording with several caches at once, and hooks under chunked prefill."""

import copy

import pytest
import torch

from geomhooks import Record, Steer, attach
from tests import tiny


def get_text_ids(record):
    return record.frame().groupby("step").text_id.first().tolist()


@pytest.mark.parametrize("negative_length", [3, 4, 5])
def test_classifier_free_guidance_alternates_between_two_texts(negative_length):
    rig = tiny.Rig("llama", "hf")
    record, negative_ids = Record(rig.gender), torch.arange(12, 12 + negative_length)[None]
    with attach(rig.model, record):
        rig.model.generate(
            torch.tensor([[5, 6, 7, 8]]),
            max_new_tokens=3,
            guidance_scale=1.5,
            negative_prompt_ids=negative_ids,
        )
    assert get_text_ids(record) == [0, 1, 0, 1, 0, 1]


@pytest.mark.parametrize("hook_point", [None, "unembed.hook_in", "ln_final.hook_out"])
def test_equal_length_caches_and_their_copies_keep_their_texts(hook_point):
    rig = tiny.Rig("llama", "bridge" if hook_point else "hf")
    record = Record(rig.gender)

    @torch.no_grad()
    def run_model(ids, cache=None):
        outputs = []
        with rig.hf.register_forward_hook(lambda _module, _args, output: outputs.append(output)):
            rig.model(torch.tensor([ids]), use_cache=True, past_key_values=cache)
        return outputs[0].past_key_values

    unrecorded = run_model([11, 12, 13])
    with rig.model.hooks([(hook_point, record)]) if hook_point else attach(rig.model, record):
        first, second = run_model([5, 6, 7]), run_model([8, 9, 10])
        for cache in (copy.deepcopy(first), unrecorded, first, second, first, unrecorded):
            run_model([9], cache)
    assert get_text_ids(record) == [0, 1, 0, 2, 0, 1, 0, 2]


@pytest.mark.parametrize("chunk_size", [1, 2, 5])
def test_chunked_prefill_gives_tokens_and_texts_of_one_pass(chunk_size):
    rig = tiny.Rig("llama", "hf")
    ids = torch.tensor([[5, 6, 7, 8, 9, 10], [0, 0, 0, 12, 13, 14]])

    def generate(where, **options):
        record = Record(rig.gender)
        with attach(rig.model, Steer(rig.vector, where=where), record):
            output = rig.model.generate(ids, attention_mask=ids != 0, max_new_tokens=3, **options)
        return output.tolist(), record.frame().groupby("text_id").text.agg(set).to_dict()

    expected = generate("all")
    assert generate("last", prefill_chunk_size=chunk_size) == expected
    # Some models send every position of a chunk to the head.
    assert generate("last", prefill_chunk_size=chunk_size, logits_to_keep=0) == expected
