"""Loads the benchmark's models, with their matrix products sent to oneDNN.

The weights are packed for it once.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D


@cache
def on_onednn(layer: nn.Linear | Conv1D) -> Callable[[Tensor], Tensor]:
    """The same map as a float32 layer's, to rounding."""
    weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
    weight = weight.contiguous().to_mkldnn()
    bias = None if layer.bias is None else layer.bias.to_mkldnn()

    def forward(x: Tensor) -> Tensor:
        rows = x.flatten(0, -2).to_mkldnn()
        return nn.functional.linear(rows, weight, bias).to_dense().unflatten(0, x.shape[:-1])

    return forward


def load(name: str, kind: Any = AutoModelForCausalLM) -> tuple[Any, Any]:
    """A float32 model for inference on the CPU, and its tokenizer."""
    model = kind.from_pretrained(name, dtype=torch.float32).eval().requires_grad_(False)
    # The head stays a plain layer, as geomhooks requires.
    for layer in model.base_model.modules():
        if isinstance(layer, nn.Linear | Conv1D):
            layer.forward = on_onednn(layer)  # type: ignore[method-assign]
        elif isinstance(layer, NewGELUActivation):  # GPT-2's takes eight passes, not one.
            layer.forward = nn.GELU("tanh").forward  # type: ignore[method-assign]
    tokenizer: Any = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return model, tokenizer
