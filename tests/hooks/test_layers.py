"""Hooks at the outputs of blocks, and `where` at both sites, against plain PyTorch hooks."""

from functools import cache, partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from geomhooks import Clamp, GeometryError, LayerVectors, Record, Steer, Swap, attach
from tests import tiny
from tests.hooks.layered import DeepRig, build_model, capture_blocks, get_blocks, hook_outputs
from tests.hooks.threads import interrupt_forward

TEXTS = ["the dog saw the dog saw the dog", "a cat a cat"]  # Prompt lookup needs repeats.
STRENGTHS, NEW_COUNT = [1.0, -0.5], 4
assert_near = partial(assert_close, atol=2e-3, rtol=1e-3)
get_rig = cache(DeepRig)

# name: (where, whether it selects index i of a text whose prompt has n tokens)
RULES = {
    "all": ("all", lambda i, n: i >= 0),
    "last": ("last", lambda i, n: i >= n - 1),
    "prompt": ("prompt", lambda i, n: i < n),
    "generated": ("generated", lambda i, n: i >= n - 1),
    "indices": ([1, -1, 5], lambda i, n: (i == 1) | (i == n - 1) | (i == 5)),
    "after first": (slice(1, None), lambda i, n: i >= 1),
    "stride": (slice(-3, None, 2), lambda i, n: (i >= n - 3) & ((i - n) % 2 == 1)),
    "function": (lambda h: h[..., 0] > 0, None),
}
# name: (model, options of generate). The oracle always runs unpadded and without a cache.
MODES = {
    "dynamic": ("llama", {}),
    "learned positions": ("gpt2", {}),
    "uncached": ("llama", {"use_cache": False}),
    "static": ("llama", {"cache_implementation": "static"}),
    "chunked": ("llama", {"prefill_chunk_size": 3}),
    "static chunked": ("llama", {"cache_implementation": "static", "prefill_chunk_size": 3}),
    "beams": ("llama", {"num_beams": 2, "num_return_sequences": 2}),
    "uncached beams": ("llama", {"num_beams": 2, "use_cache": False}),
    "static beams": ("llama", {"num_beams": 2, "cache_implementation": "static"}),
    "samples": ("llama", {"do_sample": True, "top_k": 1, "num_return_sequences": 2}),
    "prompt lookup": ("llama", {"prompt_lookup_num_tokens": 2}),
    "assisted": ("llama", {"assistant_model": None}),
    "recurrent": ("mamba", {}),
}


def build_steer(rig, site, where, strength):
    source = rig.vectors if site == "layers" else rig.geometry.intervention(rig.tensors[0])
    return Steer(source, strength, where=where)


def steer_twin(rig, site, rule, prompt_length, strength):
    where, is_selected = RULES[rule]

    def add(vector, h):
        mask = is_selected(torch.arange(h.shape[1]), prompt_length) if is_selected else where(h)
        return h + strength * mask[..., None] * vector

    if site == "head":
        norm = next(m for m in rig.twin.base_model.children() if "Norm" in type(m).__name__)
        return hook_outputs({norm: partial(add, rig.tensors[0])})
    blocks = get_blocks(rig.twin)
    return hook_outputs({blocks[i]: partial(add, vector) for i, vector in rig.tensors.items()})


def generate(model, ids, mask, **options):
    """The new tokens, and each row's logits or its beam's score."""
    options |= {"max_new_tokens": NEW_COUNT, "eos_token_id": None, "return_dict_in_generate": True}
    output = model.generate(
        ids, attention_mask=mask, output_logits=True, output_scores=True, **options
    )
    scores = output.sequences_scores if "num_beams" in options else torch.stack(output.logits, 1)
    return output.sequences[:, -NEW_COUNT:], scores


@cache
def generate_expected(name, site, rule, row, **options):
    rig = get_rig(name)
    ids, mask = rig.batch([TEXTS[row]])
    with steer_twin(rig, site, rule, ids.shape[1], STRENGTHS[row]):
        return generate(rig.twin, ids, mask, use_cache=False, **options)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("site", ["layers", "head"])
def test_generation_equals_uncached_oracle_under_every_rule(site, mode):
    name, options = MODES[mode]
    rig, is_speculative = get_rig(name), mode in ("prompt lookup", "assisted")
    if mode == "assisted":
        options = {"assistant_model": rig.twin}
    row_count = 1 if is_speculative else 2
    shared = {k: v for k, v in options.items() if k.startswith(("num_", "do_", "top_"))}
    refused = {"indices", "stride"} if mode == "recurrent" else set()
    refused |= {"last"} if site == "head" and is_speculative else set()
    for rule, (where, _) in RULES.items():
        run = partial(generate, rig.model, *rig.batch(TEXTS[:row_count]), **options)
        with attach(rig.model, build_steer(rig, site, where, STRENGTHS[:row_count])):
            if rule in refused:
                with pytest.raises(GeometryError, match="Can't determine"):
                    run()
                continue
            actual = run()
        rows = [generate_expected(name, site, rule, row, **shared) for row in range(row_count)]
        expected = tuple(map(torch.cat, zip(*rows, strict=True)))
        assert_near(actual, expected, msg=lambda text, rule=rule: f"{rule}: {text}")


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("site", ["layers", "head"])
def test_bridge_generation_equals_oracle(site, use_cache):
    rig = get_rig("llama", "bridge")
    for rule, (where, _) in RULES.items():
        expected = torch.cat([generate_expected("llama", site, rule, row)[0] for row in (0, 1)])
        with attach(rig.model, build_steer(rig, site, where, STRENGTHS)):
            for side in ("left", "right"):
                tokens = rig.generate(*rig.batch(TEXTS, side), cache=use_cache, n=NEW_COUNT)
                assert torch.equal(tokens, expected), (rule, side)


@pytest.mark.parametrize("rule", ["last", "prompt", "generated", "indices", "stride"])
def test_users_own_cached_loop_equals_oracle(rule):
    rig = get_rig("llama")
    tokens, expected = generate_expected("llama", "layers", rule, 0)
    with attach(rig.model, Steer(rig.vectors, where=RULES[rule][0])):
        output = rig.model(rig.batch(TEXTS[:1])[0], use_cache=True)
        for step in range(NEW_COUNT):
            assert_near(output.logits[:, -1], expected[:, step])
            output = rig.model(tokens[:, step, None], past_key_values=output.past_key_values)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", ["llama", "gpt2", "gptj"])
def test_padded_forward_pass_equals_oracle(name, side, backend):
    rig = get_rig(name, backend)
    ids, mask = rig.batch(TEXTS, side)
    cases = [(rule, where) for rule, (where, _) in RULES.items()]
    for rule, where in [*cases, ("after first", mask.cumsum(1) > 1)]:
        with attach(rig.model, Steer(rig.vectors, STRENGTHS, where=where)):
            logits = rig.logits(ids, mask)
        for row, is_real in enumerate(mask == 1):
            with steer_twin(rig, "layers", rule, is_real.sum(), STRENGTHS[row]):
                assert_near(logits[row, is_real], rig.twin(ids[row, is_real][None]).logits[0])


bounds = st.none() | st.integers(-9, 9)


@given(start=bounds, stop=bounds, step=st.none() | st.integers(1, 3))
def test_slice_selects_what_python_selects_from_each_rows_tokens(start, stop, step):
    rig, where = get_rig("llama"), slice(start, stop, step)
    ids, mask = rig.batch(TEXTS)
    with attach(rig.model, build_steer(rig, "head", where, 1.0)):
        logits = rig.logits(ids, mask)
    for is_changed, is_real in zip((logits != rig.logits(ids, mask)).any(-1), mask, strict=True):
        assert is_changed.nonzero()[:, 0].tolist() == is_real.nonzero()[:, 0].tolist()[where]


@pytest.mark.parametrize(
    ("where", "steps"), [("prompt", [0]), ("generated", [0, 1, 2, 3]), (slice(-1, None, 2), [0, 2])]
)
def test_swap_follows_where_in_generation(where, steps):
    rig = get_rig("llama")
    ids, mask = rig.batch(TEXTS[:1])
    with attach(rig.model, Swap(rig.gender, 3.0, where=where)):
        tokens, logits = generate(rig.model, ids, mask)
    unedited = rig.twin(torch.cat([ids, tokens], 1)).logits[:, -NEW_COUNT - 1 : -1]
    shifts = rig.gap(logits - unedited, rig.gender)[0].tolist()
    assert shifts == pytest.approx([3.0 * (i in steps) for i in range(NEW_COUNT)], abs=1e-3)


@pytest.mark.parametrize("where", ["first", [], 1.5, True, slice(0, 4, -1), torch.tensor([1])])
def test_invalid_where_is_refused(where):
    with pytest.raises(GeometryError, match="where must be"):
        Steer(get_rig("llama").vectors, where=where)


def test_ablation_projects_direction_out_of_each_row_by_its_strength(backend):
    rig = get_rig("llama", backend)
    with attach(rig.model, Clamp(rig.vectors, 0.0, [1.0, 0.5])):
        logits = rig.logits(rig.ids.repeat(2, 1))

    def ablate(vector, h):
        unit = vector / vector.norm()
        return h - torch.tensor([1.0, 0.5])[:, None, None] * (h @ unit)[..., None] * unit

    blocks = get_blocks(rig.twin)
    with hook_outputs({blocks[i]: partial(ablate, v) for i, v in rig.tensors.items()}):
        assert_near(logits, rig.twin(rig.ids.repeat(2, 1)).logits)


@pytest.mark.parametrize("use_cache", [True, False])
def test_joint_clamp_sets_readings_of_generated_positions_only(use_cache):
    rig = get_rig("llama")
    other = LayerVectors.from_tensors(
        rig.model, {i: v + 1 for i, v in rig.tensors.items()}, name="b"
    )
    reader, clamp = Record(rig.vectors, other), Clamp([rig.vectors, other], [2, -1], where="last")
    with attach(rig.model, clamp, reader):
        rig.generate(*rig.batch(TEXTS[:1]), cache=use_cache)
    frame = reader.frame()
    is_clamped = (frame.reading - frame.concept.map({"vectors": 2, "b": -1})).abs() < 1e-4
    assert is_clamped.equals(frame.position >= rig.batch(TEXTS[:1])[0].shape[1] - 1)


@pytest.mark.parametrize("mode", ["dynamic", "static", "chunked"])
def test_recording_of_generation_equals_block_outputs_of_finished_text(mode):
    rig = get_rig("llama")
    (ids, mask), reader = rig.batch(TEXTS), Record(rig.vectors)
    with attach(rig.model, reader):
        tokens, _ = generate(rig.model, ids, mask, **MODES[mode][1])
    for row in (0, 1):
        text = [*ids[row, mask[row] == 1].tolist(), *tokens[row, :-1].tolist()]
        outputs, table = capture_blocks(rig.twin, text), reader.table(text_id=row)
        assert table.index.tolist() == [0, 2]
        assert table.columns.tolist() == list(enumerate(map(rig.geometry.spell, text)))
        expected = [outputs[i].float() @ v / (v @ v) for i, v in rig.tensors.items()]
        assert_near(torch.tensor(table.to_numpy()).float(), torch.stack(expected))


def test_hidden_states_include_edit_whenever_they_were_first_requested():
    rig = DeepRig()
    unedited = rig.twin(rig.ids, output_hidden_states=True).hidden_states[1]
    for _ in range(2):
        with attach(rig.model, Steer(rig.vectors)):
            edited = rig.model(rig.ids, output_hidden_states=True).hidden_states[1]
        assert_near(edited, unedited + rig.tensors[0])


@pytest.mark.parametrize("name", tiny.SUPPORTED | tiny.MULTIMODAL)
def test_cached_generation_equals_uncached_in_every_family(name):
    model, batch = build_model(name), get_rig("llama").batch(TEXTS)
    vectors = LayerVectors.from_tensors(model, get_rig("llama").tensors)
    with attach(model, Steer(vectors, STRENGTHS, where="generated")):
        assert_near(generate(model, *batch), generate(model, *batch, use_cache=False))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_strength_zero_and_removal_change_nothing(dtype, backend):
    rig = DeepRig("llama", backend, dtype)
    unedited, hooks = rig.logits(), tiny.hooks_of(rig.hf)
    steer = Steer(rig.vectors, 0.0)
    with attach(rig.model, steer, Clamp(rig.vectors, 1.0, 0.0), Record(rig.vectors)):
        assert torch.equal(rig.logits().float(), unedited.float())
        steer.strength = 1.0
        assert not torch.equal(rig.logits().float(), unedited.float())
    assert tiny.hooks_of(rig.hf) == hooks and torch.equal(rig.logits(), unedited)


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("use_reentrant", [True, False])
def test_gradient_checkpointing_gives_same_gradient_or_is_refused(use_reentrant):
    rig = DeepRig()

    def compute_gradient(*hooks):
        rig.model.zero_grad()
        with attach(rig.model, *hooks):
            rig.model(rig.ids, labels=rig.ids).loss.backward()
        return rig.model.get_input_embeddings().weight.grad

    expected = compute_gradient(Clamp(rig.vectors, 1.0))
    rig.model.train().gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    assert_near(compute_gradient(Clamp(rig.vectors, 1.0)), expected)
    for hook in Record(rig.vectors), Clamp(rig.vectors, 1.0, where="prompt"):
        with pytest.raises(GeometryError, match="gradient checkpointing"):
            compute_gradient(hook)


def test_interleaved_threads_keep_their_own_positions_and_readings():
    rig = DeepRig()
    reader, batches = Record(rig.vectors), [rig.batch([text]) for text in TEXTS]
    with attach(rig.model, Steer(rig.vectors, where=-2), reader):
        expected = [rig.logits(*batch) for batch in batches]
        with interrupt_forward(get_blocks(rig.hf)[1], lambda: rig.logits(*batches[1])) as results:
            assert_close([rig.logits(*batches[0]), *results], expected)
    assert_close(reader.values[2:], reader.values[1::-1])


@pytest.mark.package
def test_hooks_reach_blocks_that_were_compiled_without_them(backend):
    torch.compiler.reset()
    rig = DeepRig("llama", backend)
    rig.model, reader = torch.compile(rig.model, backend="eager"), Record(rig.vectors)
    with torch.no_grad():
        unedited = rig.logits()
        with (
            attach(rig.model, Steer(rig.vectors, where="generated"), reader),
            steer_twin(rig, "layers", "generated", rig.ids.shape[1], 1.0),
        ):
            assert_near(rig.logits(), rig.twin(rig.ids).logits)
        assert_near(rig.logits(), unedited)
    assert reader.table().shape == (2, rig.ids.shape[1])


def test_hooks_refuse_mixed_sites_and_ambiguous_sources():
    rig = get_rig("llama")
    vectors, state = rig.vectors, Steer(rig.vectors.select(0)).state_dict()
    for call, message in [
        (lambda: Record(vectors, rig.gender), "different bases"),
        (lambda: Clamp([vectors, rig.gender], 0.0), "different bases"),
        (lambda: Clamp([vectors, vectors], 0.0), "linearly dependent"),
        (lambda: Clamp([vectors, vectors.select(0)], 0.0), "same layers"),
        (lambda: Record(vectors, vectors.select(2)), "share a name"),
        (lambda: Steer(vectors, where=rig.gender.above(0)), "reads the head's input"),
        (lambda: Steer(vectors)(torch.zeros(32)), "Use attach"),
        (lambda: Steer(vectors.select(2)).load_state_dict(state), "other layers"),
        (lambda: attach(build_model(seed=1), Steer(vectors)), "different|another"),
    ]:
        with pytest.raises(GeometryError, match=message):
            call()
