"""Edits whose result depends on whether decoding uses a cache."""

from contextlib import contextmanager

import pytest
import torch

from geomhooks import GeometryError, RepresentationGeometry, Steer, attach
from tests import tiny
from tests.generation.common import TRAIN_PAIRS, experiment, ids, prompt_ids, prompts
from tests.generation.oracle import decode_without_cache

pytestmark = pytest.mark.filterwarnings("ignore:The method .edit. changed no logit")

TOKEN_COUNT = 8
VECTOR = torch.randn(32, generator=torch.Generator().manual_seed(0))
# Each maps a pass's length, and the number of tokens in earlier passes, to the index to edit.
CAUSAL = {
    "all but the first": lambda length, offset: slice(1, None),
    "the first": lambda length, offset: slice(0, 1),
    "only beyond the prompts": lambda length, offset: slice(7, None),
}
AMBIGUOUS = {
    "the last": lambda length, offset: -1,
    "longer passes": lambda length, offset: slice(None if length > 1 else 0),
    "one-token passes": lambda length, offset: slice(None if length == 1 else 0),
    "the first pass": lambda length, offset: slice(0 if offset else None),
}


def build_edit(module, get_index):
    @contextmanager
    def edit(_concept, shift):
        offset = 0

        def add_vector(_module, _args, output):
            nonlocal offset
            output = output.clone()
            output[:, get_index(output.shape[1], offset)] += shift * VECTOR.to(output)
            offset += output.shape[1]
            return output

        with module.register_forward_hook(add_vector):
            yield

    return edit


def generate_rows(model, edit):
    study = experiment(prompts(7), shifts=[1], edits={"edit": edit})
    results = study.generate(model, new_tokens=TOKEN_COUNT, temperature=0)
    return list(results.texts.query("method == 'edit'").itertuples())


def assert_matches_uncached_loop(model, edit):
    for row in generate_rows(model, edit):
        with edit(None, 1):
            assert ids(row) == decode_without_cache(model, prompt_ids(row), TOKEN_COUNT, {2})


def assert_matches_cached_generate(model, edit):
    for row in generate_rows(model, edit):
        prompt = torch.tensor([prompt_ids(row)])
        with edit(None, 1):
            expected = model.generate(prompt, max_new_tokens=TOKEN_COUNT)[0, prompt.shape[1] :]
        assert ids(row) == [token for token in expected.tolist() if token != 2]


@pytest.mark.parametrize("module_name", ["model.embed_tokens", "model.norm"])
@pytest.mark.parametrize("name", CAUSAL)
def test_causal_edit_matches_uncached_loop(name, module_name):
    model = tiny.model("llama")
    assert_matches_uncached_loop(model, build_edit(model.get_submodule(module_name), CAUSAL[name]))


def test_causal_edit_is_detected_in_bfloat16():
    model = tiny.model("llama").bfloat16()
    edit = build_edit(model.model.embed_tokens, CAUSAL["all but the first"])
    detected = list(map(ids, generate_rows(model, edit)))
    # A bfloat16 head rounds a plain loop's logits, so the declared modes are the references.
    for use_cache in (True, False):
        edit.use_cache = use_cache
        assert (detected == list(map(ids, generate_rows(model, edit)))) != use_cache


@pytest.mark.parametrize("name", AMBIGUOUS)
def test_ambiguous_edit_is_refused_until_use_cache_is_set(name):
    model = tiny.model("llama")
    edit = build_edit(model.model.embed_tokens, AMBIGUOUS[name])
    with pytest.raises(GeometryError, match="'edit'.*use_cache = True"):
        generate_rows(model, edit)
    edit.use_cache = True
    assert_matches_cached_generate(model, edit)
    edit.use_cache = False
    assert_matches_uncached_loop(model, edit)


def test_index_out_of_range_in_a_cached_step_is_refused():
    model = tiny.model("llama")
    edit = build_edit(model.model.embed_tokens, lambda length, offset: 1)
    with pytest.raises(GeometryError, match="f.use_cache = False"):
        generate_rows(model, edit)
    edit.use_cache = False
    assert_matches_uncached_loop(model, edit)


def test_hook_that_tracks_its_position_keeps_the_cache():
    model = tiny.model("llama")
    edit = build_edit(model.model.embed_tokens, lambda _, offset: slice(max(0, 3 - offset), None))
    assert_matches_cached_generate(model, edit)


def test_where_function_sees_every_position():
    model = tiny.model("llama")
    vector = RepresentationGeometry.from_hf(model).concept(TRAIN_PAIRS).intervention(shift=8.0)
    steer = Steer(vector, where=lambda h: (torch.arange(h.shape[1]) > 3).expand(h.shape[:2]))
    for row in generate_rows(model, lambda _concept, _shift: steer):
        with attach(model, steer):
            assert ids(row) == decode_without_cache(model, prompt_ids(row), TOKEN_COUNT, {2})
