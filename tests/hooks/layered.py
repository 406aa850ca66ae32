"""A model with several blocks, and plain PyTorch hooks on its twin as the oracle."""

from contextlib import ExitStack, contextmanager

import torch

from geomhooks import LayerVectors, RepresentationGeometry
from tests import tiny

BLOCK_COUNT = 4
CONTEXTS = [[1, 9, 14, 7, 30, 22], [1, 25, 8], [1, 40, 41, 12, 5]]


def build_model(name="llama", **options):
    return tiny.model(name, num_hidden_layers=BLOCK_COUNT, **options)


def get_blocks(model):
    """By name, where the library finds them by behaviour."""
    modules = (m for name, m in model.named_modules() if name.endswith((".layers", ".h")))
    return next(module for module in modules if len(module) == BLOCK_COUNT)


@contextmanager
def hook_outputs(functions):
    """Passes the hidden state that each module returns through its function."""

    def wrap(function):
        return lambda _module, _args, output: (
            (function(output[0]), *output[1:]) if isinstance(output, tuple) else function(output)
        )

    with ExitStack() as handles:
        for module, function in functions.items():
            handles.enter_context(module.register_forward_hook(wrap(function)))
        yield


@torch.no_grad()
def capture_blocks(model, row):
    """Every block's output on one unpadded row, as `[layer, position, d]`."""
    outputs = []
    with hook_outputs(dict.fromkeys(get_blocks(model), lambda h: outputs.append(h[0]) or h)):
        model(torch.tensor([row]))
    return torch.stack(outputs)[:, -len(row) :].double()


class DeepRig(tiny.Rig):
    """As `tiny.Rig`, with four blocks, and `vectors` at two of them."""

    def __init__(self, name="llama", backend="hf", dtype=torch.float32):
        self.hf, self.twin = build_model(name).to(dtype), build_model(name).to(dtype)
        self.tokenizer, self.is_bridge = tiny.tokenizer(), backend == "bridge"
        self.model = tiny.bridge(self.hf) if self.is_bridge else self.hf
        self.geometry = RepresentationGeometry.from_hf(self.model, self.tokenizer)
        self.gender = self.geometry.concept(tiny.GENDER, "gender")
        self.ids = self.batch(tiny.TEXTS[:1])[0]
        noise = torch.randn(2, 32, generator=torch.Generator().manual_seed(0))
        self.tensors = {0: noise[0], 2: noise[1]}
        self.vectors = LayerVectors.from_tensors(self.model, self.tensors, self.tokenizer)
