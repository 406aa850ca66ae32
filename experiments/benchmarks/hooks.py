"""What a hook adds to a forward pass, against TransformerLens and nnsight."""

import gc
from collections.abc import Iterator
from typing import Any

import torch
from nnsight import NNsight
from transformer_lens.model_bridge.sources import build_bridge_from_module
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel

from experiments.benchmarks.timing import Row, added_to_a_step, memory, race
from geomhooks import Guide, RepresentationGeometry, Steer, attach
from geomhooks.hooks.guide import HISTORY_LENGTH


def hook_for(model: Any, pairs: int = 1, kind: type = Steer) -> Any:
    concept = RepresentationGeometry.from_hf(model).concept(
        [(5 + 2 * i, 6 + 2 * i) for i in range(pairs)]
    )
    return kind(concept.intervention(shift=2))


def decode_step(
    dtype: str, pairs: int, kind: type = Steer, name: str = "distilbert/distilgpt2", past: int = 16
) -> Iterator[Row]:
    """Each call compares the head's rows for all of the concept's `pairs`."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    added, base = added_to_a_step(model, hook_for(model, pairs, kind), past)
    step_name = f"{dtype} {name.split('/')[-1]} decode step of {1e3 * base:.1f} ms"
    what = f"`{kind.__name__}` from {pairs} pairs in a {step_name}"
    yield {"": what, "added (µs)": 1e6 * added, "share": f"{added / base:.2%} of the step"}


def cycles() -> Iterator[Row]:
    sizes: Any = {"vocab_size": 100, "n_embd": 32, "n_layer": 1, "n_head": 4, "eos_token_id": 0}
    config = GPT2Config(**sizes, bos_token_id=0, architectures=["GPT2LMHeadModel"])
    plain, traced, wrapped = (GPT2LMHeadModel(config).eval() for _ in range(3))
    traced.load_state_dict(plain.state_dict())
    wrapped.load_state_dict(plain.state_dict())
    bridge: Any = build_bridge_from_module(wrapped, "GPT2LMHeadModel", hf_config=config)
    steer, ids, tracer = hook_for(plain), torch.arange(8)[None], NNsight(traced)
    vector = steer.vector.float()

    def ours(model: Any) -> Any:
        with attach(model, steer):
            return model(ids)

    def lens() -> Any:
        return bridge.run_with_hooks(
            ids, fwd_hooks=[("unembed.hook_in", lambda h, hook: h + vector)]
        )

    def trace() -> Any:
        with tracer.trace(ids):
            tracer.lm_head.input = tracer.lm_head.input + vector
            logits = tracer.lm_head.output.save()
        return logits  # noqa: RET504 (nnsight runs the block apart, so it can't return)

    for logits in (ours(bridge), lens(), trace()):
        torch.testing.assert_close(logits, ours(plain).logits)
    entrants = {
        "bridge": lambda: bridge(ids),
        "ours on bridge": lambda: ours(bridge),
        "`run_with_hooks`": lens,
        "plain": lambda: plain(ids),
        "ours on plain": lambda: ours(plain),
        "nnsight trace": trace,
    }
    # Ten calls in a row, as in a user's loop.
    tens = {name: lambda job=job: [job() for _ in range(10)] for name, job in entrants.items()}
    micro = {name: 1e5 * seconds for name, seconds in race(tens, 300).items()}
    for base, rival in (("bridge", "`run_with_hooks`"), ("plain", "nnsight trace")):
        added, theirs = micro[f"ours on {base}"] - micro[base], micro[rival] - micro[base]
        yield {
            "": f"attach, forward and remove on a one-layer {base} model",
            "added (µs)": added,
            "share": f"{added / theirs:.2f} of the {theirs:.0f} µs that {rival} adds",
        }
    gc.collect()
    before = memory("VmRSS")
    for _ in range(10_000):
        ours(bridge)
    gc.collect()
    growth = f"memory grows by {1e3 * (memory('VmRSS') - before):.1f} MB"
    yield {"": "10,000 such cycles", "added (µs)": float("nan"), "share": growth}


def rows() -> list[Row]:
    with torch.no_grad():
        return [
            *decode_step("float32", 16),
            *decode_step("bfloat16", 16),
            *decode_step("float32", 500),
            *decode_step("float32", 16, Guide, "openai-community/gpt2", past=HISTORY_LENGTH),
            *cycles(),
        ]
