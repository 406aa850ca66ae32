"""Top-p sampling in which every condition sees the same random numbers."""

import zlib
from functools import cache

import numpy as np
import torch
from torch import Tensor

TOP_P = 0.9
TABLE = 2**22


@cache
def _luck() -> Tensor:
    return torch.from_numpy(1 / np.random.default_rng(0).exponential(size=TABLE)).float()


def sample(logits: Tensor, prompt: str, step: int, top_p: float = TOP_P) -> int:
    """One token from the nucleus of one row of logits, with no sort.

    The largest of `probability / exponential noise` is a draw from the distribution. If it lies
    outside the nucleus, so does every less probable token: they leave, and the race is run again.
    """
    start = zlib.crc32(f"{step} {prompt}".encode()) % (TABLE - len(logits))
    luck = _luck()[start : start + len(logits)]
    probabilities = logits.softmax(-1)
    while True:
        winner = int((probabilities * luck).numpy().argmax())
        probabilities = torch.threshold(probabilities, float(probabilities[winner]), 0.0)
        if probabilities.sum() < top_p:
            return winner
