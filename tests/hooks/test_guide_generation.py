"""Guide in every kind of generation, against an oracle that has no cache."""

import threading

import pytest
import torch
import transformers

from geomhooks import GeometryError, Guide, attach
from tests import tiny
from tests.hooks import guided
from tests.hooks.guided import STRENGTH
from tests.hooks.threads import interrupt_forward

STRENGTHS = (3.0, 0.0, -2.0)
STRATEGIES = [
    {},
    {"do_sample": True, "top_p": 0.9, "temperature": 0.8, "num_return_sequences": 2},
    {"num_beams": 3, "num_return_sequences": 2},
]


@pytest.mark.parametrize("cache", [True, False])
def test_greedy_text_equals_oracle_on_either_padding(rig, cache):
    expected = guided.greedy_rows(rig, *rig.batch())
    assert not torch.equal(expected, rig.generate(*rig.batch(), n=8))
    with attach(rig.model, Guide(rig.vector, STRENGTH)):
        assert torch.equal(rig.generate(*rig.batch(), cache, n=8), expected)
        if rig.is_bridge:  # Hugging Face's own loop is wrong on right padding.
            assert torch.equal(rig.generate(*rig.batch(side="right"), cache, n=8), expected)


@pytest.mark.parametrize("options", STRATEGIES, ids=str)
def test_samples_and_beams_keep_their_own_text_and_strength(llama, options):
    expected = guided.generate_by_oracle(llama, *llama.batch(), STRENGTHS, **options)
    with attach(llama.model, Guide(llama.vector, STRENGTHS)):
        for cache in (True, False):
            actual = guided.generate(llama.hf, *llama.batch(), use_cache=cache, **options)
            guided.assert_same_generation(actual, expected)


@pytest.mark.parametrize("options", STRATEGIES, ids=str)
def test_processor_generates_same_text(llama, options):
    (ids, mask), guide = llama.batch(), Guide(llama.vector, STRENGTHS)
    options = options | {"output_scores": True}
    expected = guided.generate_by_oracle(llama, ids, mask, STRENGTHS, **options)
    processors = [guide.logits_processor(llama.model, mask)]
    actual = guided.generate(llama.hf, ids, mask, logits_processor=processors, **options)
    assert torch.equal(actual.sequences, expected.sequences)
    scores = [torch.stack(output.scores).log_softmax(-1) for output in (actual, expected)]
    guided.assert_close(*scores)
    if "num_beams" in options:
        guided.assert_close(actual.sequences_scores, expected.sequences_scores)


def test_processor_needs_mask_only_where_there_may_be_padding(llama):
    guide, (ids, mask) = Guide(llama.vector, STRENGTH), llama.batch()
    bare = [guide.logits_processor(llama.model)]
    text = guided.generate(llama.hf, llama.ids, logits_processor=bare).sequences
    assert torch.equal(text[0, -8:], guided.greedy(llama, llama.ids[0]))
    for rows in (slice(None), slice(1, 2)):
        with pytest.raises(GeometryError, match=r"logits_processor\(model, inputs.attention_mask"):
            guided.generate(llama.hf, ids[rows], mask[rows], logits_processor=bare)
    with pytest.raises(GeometryError, match="a processor for each batch"):
        guide.logits_processor(llama.model, mask)(ids[:2], torch.zeros(2, tiny.VOCAB))
    with pytest.raises(GeometryError, match=r"inputs\.attention_mask"):
        guide.logits_processor(llama.model, llama.tokenizer)
    with pytest.raises(GeometryError, match="not the basis"):
        guide.logits_processor(tiny.model("llama", seed=1))
    with pytest.raises(GeometryError, match=r"guide\.logits_processor\(model"):
        guided.generate(llama.hf, llama.ids, logits_processor=[guide])


def test_processor_at_zero_strength_returns_scores(llama):
    scores = torch.randn(1, tiny.VOCAB, generator=torch.Generator().manual_seed(0))
    scores[0, :5] = -torch.inf
    processor = Guide(llama.vector, 0).logits_processor(llama.model)
    assert torch.equal(processor(llama.ids, scores), scores)


@pytest.mark.parametrize("helper", ["prompt lookup", "assistant"])
def test_decoding_that_crops_cache(llama, helper):
    ids = llama.ids.repeat(1, 3)
    options = {"prompt_lookup_num_tokens": 3}
    if helper == "assistant":
        options = {"assistant_model": tiny.model("llama", seed=1)}
    expected = guided.generate_by_oracle(llama, ids, torch.ones_like(ids), n=20)
    widths = []
    llama.head.register_forward_hook(lambda _, args, __: widths.append(args[0].shape[1]))
    with attach(llama.model, Guide(llama.vector, STRENGTH)):
        guided.assert_same_generation(guided.generate(llama.hf, ids, n=20, **options), expected)
    assert sum(widths) > 20, "no candidate was rejected"


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", ["llama", "mistral", "gemma3"])
def test_static_caches_and_sliding_windows(name, attention, monkeypatch):
    kind, sizes = tiny.SUPPORTED[name]
    window = {} if name == "llama" else {"sliding_window": 4}
    monkeypatch.setitem(tiny.SUPPORTED, name, (kind, sizes | window))
    rig = tiny.Rig(name, "hf")
    rig.hf.set_attn_implementation(attention)
    expected = guided.generate_by_oracle(rig, *rig.batch(), num_beams=2, n=5)
    with attach(rig.model, Guide(rig.vector, STRENGTH)):
        for cache in ("static", "static", "dynamic"):  # A static one may be used again.
            options = {"cache_implementation": cache, "num_beams": 2, "n": 5}
            guided.assert_same_generation(
                guided.generate(rig.hf, *rig.batch(), **options), expected
            )


def test_recurrent_model(backend):
    rig = tiny.Rig("mamba", backend)
    ids, mask = rig.ids, torch.ones_like(rig.ids)
    expected = guided.generate_by_oracle(rig, ids, mask, num_beams=2)
    with attach(rig.model, Guide(rig.vector, STRENGTH)):
        guided.assert_same_generation(guided.generate(rig.hf, ids, mask, num_beams=2), expected)
        padded = rig.generate(*rig.batch(), n=8)
    assert torch.equal(padded, guided.greedy_rows(rig, *rig.batch()))


def test_bridge_streams_and_generates_from_strings():
    rig = tiny.Rig("llama", "bridge")
    bridge, options = rig.model, {"max_new_tokens": 8, "do_sample": False}
    own = options | {"stop_at_eos": False, "verbose": False, "return_type": "tokens"}
    expected = torch.stack([guided.greedy(rig, bridge.to_tokens(t)[0]) for t in tiny.TEXTS])
    ids = bridge.to_tokens(tiny.TEXTS[0])
    with attach(bridge, Guide(rig.vector, STRENGTH)):
        assert torch.equal(bridge.generate(tiny.TEXTS, **own)[:, -8:], expected)
        streamed = torch.cat(list(bridge.generate_stream(ids, max_tokens_per_yield=3, **own)), 1)
        assert torch.equal(streamed[0, -8:], expected[0])
        text = bridge.hf_generate(ids, stop_at_eos=False, return_type="tokens", **options)
        assert torch.equal(text[0, -8:], expected[0])


def test_pipeline_and_streamer_in_worker_thread():
    rig = tiny.Rig("llama", "hf")
    expected = guided.greedy_rows(rig, *rig.batch())
    options = {"max_new_tokens": 8, "do_sample": False, "eos_token_id": None}
    rig.tokenizer.padding_side = "left"
    pipeline = transformers.pipeline("text-generation", rig.hf, tokenizer=rig.tokenizer)
    streamer = transformers.TextIteratorStreamer(rig.tokenizer, skip_prompt=True, timeout=60)
    with attach(rig.hf, Guide(rig.vector, STRENGTH)):
        outputs = pipeline(tiny.TEXTS, batch_size=3, return_tensors=True, **options)
        options["streamer"] = streamer
        worker = threading.Thread(target=rig.hf.generate, args=(rig.ids,), kwargs=options)
        worker.start()
        streamed = "".join(streamer)
        worker.join()
    assert [output[0]["generated_token_ids"][-8:] for output in outputs] == expected.tolist()
    assert streamed == rig.tokenizer.decode(expected[0])


def test_two_threads_keep_their_own_text():
    rig = tiny.Rig("llama", "hf")
    (ids, mask), other = rig.batch(), rig.ids.flip(1)
    expected = guided.generate_by_oracle(rig, ids, mask)
    expected_other = guided.generate_by_oracle(rig, other, torch.ones_like(other))
    with attach(rig.hf, Guide(rig.vector, STRENGTH)):
        cache = rig.hf(ids[:, :-1], attention_mask=mask[:, :-1]).past_key_values
        with interrupt_forward(
            rig.hf.model.norm, lambda: guided.generate(rig.hf, other)
        ) as results:
            rig.hf(ids[:, -1:], attention_mask=mask, past_key_values=cache)
        text = expected.sequences[:, : ids.shape[1] + 1]
        mask = torch.nn.functional.pad(mask, (0, 1), value=1)
        logits = rig.hf(text[:, -1:], attention_mask=mask, past_key_values=cache).logits
    guided.assert_close(logits[:, -1], expected.logits[1])
    guided.assert_same_generation(results[0], expected_other)
