"""An edit's row of the summary, from a float64 model, one context and one fold at a time."""

import copy
from contextlib import contextmanager

import numpy as np
import torch

from tests.experiment import oracle


@contextmanager
def add_to_output(module, vector, positions=slice(None)):
    """A foreign hook that adds a vector to a module's output."""

    def add(_module, _args, output):
        first = (output[0] if isinstance(output, tuple) else output).clone()
        first[:, positions] += vector.to(first)
        return (first, *output[1:]) if isinstance(output, tuple) else first

    with module.register_forward_hook(add):
        yield


@contextmanager
def edit_head_input(model, edit):
    """Passes the head's input through `edit`."""
    head = model.get_output_embeddings()
    with head.register_forward_pre_hook(lambda _, args: edit(args[0])):
        yield


def clamp_reading(model, pairs, value):
    """Clamp, from its definition."""
    head = model.get_output_embeddings()
    W, (lo, hi) = head.weight.detach(), torch.tensor(pairs).T
    g = (W[hi] - W[lo]).mean(0)
    offset = 0 if head.bias is None else (head.bias[hi] - head.bias[lo]).mean()
    v = torch.linalg.solve(W.T.cov(), g)
    return edit_head_input(model, lambda h: h + (value - h @ g - offset)[..., None] * v / (g @ v))


class ReferenceLoop:
    def __init__(self, model, contexts):
        self.model, self.contexts = copy.deepcopy(model).double(), contexts
        self.unedited = self._logits()

    @torch.no_grad()
    def _logits(self):
        rows = [self.model(torch.tensor([context])).logits[0, -1] for context in self.contexts]
        return torch.stack(rows).numpy()

    def row(self, editing, train, held_out, other):
        """`editing(model)` is a context manager. `other` holds another concept's pairs."""
        with editing(self.model):
            changes = self._logits() - self.unedited

        def gap_change(pairs):
            return np.mean([changes[:, hi] - changes[:, lo] for lo, hi in pairs])

        each = zip(self.unedited, changes, strict=True)
        means = np.mean([oracle.columns(x, s, train + held_out, held_out) for x, s in each], 0)
        names = ("kl", "off_target_kl", "target_ratio", "mass", "flip_rate")
        on_pairs = {"target": gap_change(held_out), "off_target": abs(gap_change(other))}
        return on_pairs | dict(zip(names, means, strict=True))
