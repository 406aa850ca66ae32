"""Experiment.generate against one batched call of transformers' generate for each condition.

The loop is given its hooks ready-made, and only writes texts. `Experiment.generate` also makes the
next-token tables, and takes every measure and interval.
"""

from collections.abc import Iterator
from typing import Any

import torch

from experiments.benchmarks.timing import Row, contexts, race
from geomhooks import Experiment, Guide, RepresentationGeometry, Steer, attach, builtin_concepts
from geomhooks.models.loading import load_model

MODELS = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M")
PROMPTS, PROMPT_TOKENS, NEW_TOKENS = 32, 24, 20


def compare(name: str, temperature: float, prompts: int = PROMPTS) -> Row:
    model, tokenizer = load_model(name, None, "auto", "float32")
    pairs = builtin_concepts()["sentiment"]
    ids = torch.tensor(contexts(tokenizer, prompts, PROMPT_TOKENS), device=model.device)
    experiment = Experiment({"sentiment": pairs}, ids.tolist(), screen=True)

    geometry = RepresentationGeometry.from_hf(model, tokenizer)
    vector = geometry.concept(geometry.screen(pairs)[0]).intervention(shift=1)
    # The default conditions. A Steer stands in for the random control, which costs the same.
    kinds: list[Any] = [Guide, Steer, Steer]
    hooks = [Steer(vector, 0), *(kind(vector, s) for kind in kinds for s in experiment.text_shifts)]
    sampling = {"do_sample": True, "top_p": 0.9, "top_k": 0} if temperature else {}

    def loop() -> None:
        for hook in hooks:
            with attach(model, hook):
                mask = torch.ones_like(ids)
                model.generate(
                    ids, attention_mask=mask, max_new_tokens=NEW_TOKENS, **sampling
                ).cpu()

    def ours() -> None:
        results = experiment.generate(
            model, tokenizer, new_tokens=NEW_TOKENS, temperature=temperature
        )
        assert len(results.text_summary) == len(hooks)

    seconds = race(
        {"ours": ours, "loop": loop},
        3 if model.device.type == "cuda" else 1,
    )
    return {
        "model": name.split("/")[1],
        "decoding": "top-p 0.9" if temperature else "greedy",
        "conditions × prompts × new tokens": f"{len(hooks)} × {prompts} × {NEW_TOKENS}",
        "`generate` (s)": seconds["ours"],
        "loop / `generate`": seconds["loop"] / seconds["ours"],
    }


def rows() -> Iterator[Row]:
    for name in MODELS:
        for temperature in (1.0, 0.0):
            yield compare(name, temperature)
