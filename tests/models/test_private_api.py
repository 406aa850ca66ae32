"""Canaries for what geomhooks assumes of other libraries, and a check of where it does so."""

import ast
import re
from pathlib import Path

import torch
from accelerate.hooks import ModelHook, add_hook_to_module
from torch import nn

import geomhooks
from geomhooks.core.tensors import FixedDtypeModule
from geomhooks.models import private_api
from geomhooks.models.cache import find_output_cache
from geomhooks.models.sites import is_bridge
from tests import tiny
from tests.hooks.threads import run_in_thread


def test_get_child_and_get_parameter():
    model = nn.Sequential(nn.Linear(2, 2, bias=False))
    assert (
        private_api.get_child(model, "0") is model[0] and private_api.get_child(model, "1") is None
    )
    assert private_api.get_parameter(model[0], "weight") is model[0].weight
    assert private_api.get_parameter(model[0], "bias") is None
    model.register_buffer("bias", torch.zeros(2))
    assert private_api.get_parameter(model, "bias") is model.bias


def test_is_replica():
    module = nn.Linear(2, 2)
    assert private_api.is_replica(module._replicate_for_data_parallel())
    assert not private_api.is_replica(module)


def test_unwrap_compiled():
    module = nn.Linear(2, 2)
    assert private_api.unwrap_compiled(torch.compile(module, backend="eager")) is module
    assert private_api.unwrap_compiled(module) is module


def test_invalidate_compiled_guards():
    model, x = nn.Sequential(nn.Linear(2, 2)), torch.ones(2)
    compiled = torch.compile(lambda x: model(x) + 1, backend="eager")
    assert torch.equal(compiled(x), compiled(x))
    model[0].forward = torch.neg
    private_api.invalidate_compiled_guards(model[0])
    assert compiled(x).tolist() == [0, 0] and list(model.state_dict()) == ["0.weight", "0.bias"]


def test_get_version():
    tensor = torch.zeros(2)
    before = private_api.get_version(tensor)
    assert private_api.get_version(tensor.add_(1)) != before
    with torch.inference_mode():
        assert private_api.get_version(torch.zeros(2)) is None


def test_move_pre_hook_to_end():
    module, order = nn.Identity(), []
    first = module.register_forward_pre_hook(lambda *_: order.append("first"))
    module.register_forward_pre_hook(lambda *_: order.append("second"))
    private_api.move_pre_hook_to_end(module, first)
    module(0)
    first.remove()
    private_api.move_pre_hook_to_end(module, first)
    module(0)
    assert order == ["second", "first", "second"]


def test_bypass_hooks():
    model = nn.Sequential(nn.Identity())
    model[0].register_forward_pre_hook(lambda _, args, kw: ((args[0] + 1,), kw), with_kwargs=True)
    doubling = model[0].register_forward_hook(lambda _, args, output: 2 * output)
    with private_api.bypass_hooks(model):
        assert (model(1), run_in_thread(lambda: model(1))) == (1, 4)
        doubling.remove()
    assert model(1) == 2


def test_get_instance_forward():
    plain, patched = nn.Linear(2, 2), nn.Linear(2, 2)
    assert private_api.get_instance_forward(plain) is None
    patched.forward = torch.neg
    for module in (plain, patched):
        add_hook_to_module(module, ModelHook())
    assert private_api.get_instance_forward(plain).__func__ is nn.Linear.forward
    assert private_api.get_instance_forward(patched) is torch.neg


def test_is_processed():
    bridge = tiny.bridge(tiny.model("gpt2"))
    assert not private_api.is_processed(bridge)
    bridge.process_weights()
    assert private_api.is_processed(bridge)


def test_stack_shows_hook_its_bridge_arguments_and_strings():
    bridge, seen = tiny.bridge(tiny.model("gpt2")), {}

    def look(h, hook):
        seen["bridge"] = private_api.find_caller(is_bridge)
        seen["ids"] = private_api.get_call_arguments(bridge.original_model)[0][0]
        seen["lengths"] = private_api.get_text_lengths(bridge)

    bridge.run_with_hooks(tiny.TEXTS, fwd_hooks=[("unembed.hook_in", look)], prepend_bos=False)
    assert seen["bridge"] is bridge
    assert torch.equal(seen["ids"], bridge.to_tokens(tiny.TEXTS, prepend_bos=False))
    assert seen["lengths"] == [len(ids) for ids in tiny.tokenizer()(tiny.TEXTS).input_ids]
    assert private_api.find_caller(is_bridge) is private_api.get_call_arguments(bridge) is None


def test_parents_casts_and_moves_reach_child_through_apply():
    child = FixedDtypeModule()
    child.register_buffer("values", torch.ones(2, dtype=torch.float64))
    nn.Sequential(child).half().to(torch.bfloat16).type(torch.float32).to("meta")
    assert child.values.dtype == torch.float64 and child.values.is_meta


PACKAGE = Path(geomhooks.__file__).parent
PRIVATE = re.compile(r"_[a-z]\w*[a-z0-9]")
FRAME_READERS = {"currentframe", "f_back", "f_locals", "f_globals", "tb_frame", "extract_stack"}
NAMED_TUPLE_METHODS = {"_replace", "_asdict", "_fields", "_make"}
# core/ may not import models/, and only an override of this method can stop a parent's cast.
EXCEPTIONS = {("core/tensors.py", "_apply")}


def names_defined(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            if isinstance(node.value, ast.Name) and node.value.id == "self":
                yield node.attr
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id


def names_reached(tree):
    """Attributes, imported names, and strings that getattr or a module's dictionaries are given."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.alias):
            yield from node.name.split(".")
        elif isinstance(node, ast.ImportFrom):
            yield from (node.module or "").split(".")
        elif isinstance(node, ast.Call) and re.search(r"attr$|^vars\(", ast.unparse(node.func)):
            yield from (a.value for a in node.args if isinstance(a, ast.Constant))
        elif isinstance(node, ast.Subscript) and ast.unparse(node.value).startswith("vars("):
            yield getattr(node.slice, "value", None)


def foreign_names(sources):
    """Each (file, name) where a file reads frames or uses a private name that is not ours."""
    trees = {file: ast.parse(source) for file, source in sources.items()}
    ours = {name for tree in trees.values() for name in names_defined(tree)}
    allowed = (ours | NAMED_TUPLE_METHODS) - set(dir(nn.Module()))
    return {
        (file, name)
        for file, tree in trees.items()
        for name in names_reached(tree)
        if isinstance(name, str)
        and (name in FRAME_READERS or (PRIVATE.fullmatch(name) and name not in allowed))
    }


def test_only_one_file_uses_private_names_or_frames():
    sources = {p.relative_to(PACKAGE).as_posix(): p.read_text() for p in PACKAGE.rglob("*.py")}
    own = {"private": sources.pop("models/private_api.py")}
    found_there = {name for _, name in foreign_names(own)}
    assert {"_modules", "_weights_processed", "_hf_hook", "f_back"} <= found_there
    assert foreign_names(sources) == EXCEPTIONS


def test_find_chunked_prompt_and_get_forward_variables():
    model, ids = tiny.model("llama"), torch.tensor([[0, 5, 6]])
    prompts, variables = [], []

    def inspect_stack(*_):
        prompts.append(private_api.find_chunked_prompt(model))
        variables.extend(private_api.get_forward_variables(model))

    with model.lm_head.register_forward_hook(inspect_stack):
        model.generate(ids, attention_mask=ids != 0, max_new_tokens=2, prefill_chunk_size=2)
        cache = model(ids, use_cache=True).past_key_values
    assert [prompt is not None for prompt in prompts] == [True, True, False, False]
    assert [part.tolist() for part in prompts[0]] == [[[0, 5, 6]], [[False, True, True]]]
    assert find_output_cache(variables[::-1]) is cache


def test_find_generation_prompt(backend):
    rig, prompts = tiny.Rig("llama", backend), []
    ids, mask = rig.batch()

    def inspect_stack(*_):
        prompts.append(private_api.find_generation_prompt(rig.hf))

    with rig.head.register_forward_hook(inspect_stack):
        rig.generate(ids, mask, cache=False, n=2)
        rig.generate(ids[:1], mask[:1], n=2)  # It has no padding.
        rig.logits()
    assert [prompt and prompt[0] for prompt in prompts] == [ids.shape[1]] * 4 + [None]
    if backend == "hf":
        assert prompts[1][1].tolist() == mask.tolist()


def test_find_generation_prompt_counts_cached_prefix_and_skips_guidance_pass():
    model, ids, prompts = tiny.model("llama"), torch.tensor([[5, 6, 7, 8]]), []
    cache = model(ids[:, :2], use_cache=True).past_key_values
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 1}
    with model.lm_head.register_forward_hook(
        lambda *_: prompts.append(private_api.find_generation_prompt(model))
    ):
        model.generate(ids[:, 2:], past_key_values=cache, **options)
        model.generate(ids, guidance_scale=2.0, **options)
    assert [prompt and prompt[0] for prompt in prompts] == [4, 4, None]
