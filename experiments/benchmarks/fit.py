"""The whole fit against the authors' recipe."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from experiments.benchmarks.timing import Row, race
from geomhooks import RepresentationGeometry

SIZES = {"small": (64, 2_000), "GPT-2": (768, 50_257), "Qwen2.5-1.5B": (1536, 151_936)}


def recipe(rows: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Centre, one product, eigh, and whiten every row."""
    rows = rows.to(dtype)
    centred = rows - rows.mean(0)
    values, vectors = torch.linalg.eigh(centred.T @ centred / len(rows))
    return rows @ (vectors * values.rsqrt() @ vectors.T)


def rows() -> Iterator[Row]:
    for name, (d, vocab) in SIZES.items():
        weight = torch.randn(vocab, d, generator=torch.manual_seed(0))
        fit = partial(RepresentationGeometry.fit, weight.T)
        entrants: dict[str, Callable] = {
            "fit": fit,
            "refit": partial(fit().refit, ridge=1e-3),
            "float64": partial(recipe, weight, torch.float64),
            "float32": partial(recipe, weight, torch.float32),
        }
        seconds = race(entrants, 3 if d > 1000 else 7)
        yield {
            "size": f"{name}, {d:,} × {vocab:,}",
            "`fit` (s)": seconds["fit"],
            "new ridge (ms)": 1e3 * seconds["refit"],
            "recipe in float64 / `fit`": seconds["float64"] / seconds["fit"],
            "recipe in float32 / `fit`": seconds["float32"] / seconds["fit"],
        }
