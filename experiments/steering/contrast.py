"""The usual baseline: a difference of mean activations, added to the output of one block.

The sentence pairs in contrast.csv are model-written.
"""

import csv
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn


def blocks(model: Any) -> nn.ModuleList:
    return next(child for child in model.base_model.children() if isinstance(child, nn.ModuleList))


@cache
def _activations(model: Any, tokenizer: Any) -> dict[str, list[Tensor]]:
    """For each side, each sentence's `[block, token, d]` outputs, without its outsized first."""
    with Path(__file__).with_name("contrast.csv").open(encoding="utf-8", newline="") as file:
        pairs = list(csv.DictReader(file))

    def outputs(sentence: str) -> Tensor:
        tokens = tokenizer(sentence, return_tensors="pt")["input_ids"]
        states = model.base_model(tokens, output_hidden_states=True).hidden_states
        return torch.cat(states[1:-1])[:, 1:]  # The last state has been through the final norm.

    return {side: [outputs(pair[side]) for pair in pairs] for side in ("negative", "positive")}


def direction(model: Any, tokenizer: Any, layer: int) -> Tensor:
    """From negative to positive, as long as a typical activation's distance from the mean."""
    sides = _activations(model, tokenizer)
    means = {side: torch.stack([x[layer].mean(0) for x in found]) for side, found in sides.items()}
    difference = (means["positive"] - means["negative"]).mean(0)
    every = torch.cat([x[layer] for found in sides.values() for x in found])
    return difference / difference.norm() * (every - every.mean(0)).norm(dim=1).median()


@contextmanager
def added(model: Any, layer: int, vector: Tensor) -> Iterator[None]:
    with blocks(model)[layer].register_forward_hook(lambda _, __, output: output + vector):
        yield
