"""Time and peak memory as the number of concepts grows, on a small generated model."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from transformers import GPT2Config, GPT2LMHeadModel

from experiments.benchmarks.timing import Row, apart, memory, race
from geomhooks import Experiment

VOCAB, PAIRS, CONTEXTS = 2000, 6, 64


def measure(count: int, more: list[str]) -> Row:
    torch.manual_seed(0)
    sizes: Any = {"vocab_size": VOCAB, "n_embd": 64, "n_layer": 1, "n_head": 4}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).eval()
    rng = np.random.default_rng(0)
    tokens = rng.permutation(VOCAB)[: count * PAIRS * 2].reshape(count, PAIRS, 2)
    concepts = {f"concept {number}": pairs.tolist() for number, pairs in enumerate(tokens)}
    contexts = rng.integers(1, VOCAB, (CONTEXTS, 8))
    methods = [*Experiment(concepts, contexts).methods, *more]
    experiment = Experiment(concepts, contexts, methods=methods)
    seconds = race({"run": lambda: experiment.run(model)}, 1)["run"]
    return {
        "concepts": count,
        "methods": " and ".join(["the default", *(f"`{name}`" for name in more)]),
        "seconds": seconds,
        "peak memory (GB)": memory("VmHWM"),
    }


def rows() -> Iterator[Row]:
    return (apart(measure, *case) for case in ((50, []), (150, []), (150, ["clamp"])))
