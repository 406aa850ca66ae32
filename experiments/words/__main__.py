"""`python -m experiments.words DIRECTORY`: the mean against the discriminant of arXiv:2406.01506.

Each direction is estimated from a few words of a topic, and ranks the rest of the vocabulary.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from geomhooks import GeometryError, RepresentationGeometry

MODELS = ("openai-community/gpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M")
WORD_COUNTS, DRAW_COUNT, TOP_COUNT = (3, 8, 32), 10, 500


def estimate_discriminant(rows: Tensor) -> Tensor:
    """`Cov^-1 mean` of whitened rows, with Ledoit-Wolf shrinkage, as in the authors' code."""
    count, width = rows.shape
    centred = rows - rows.mean(0)
    covariance, identity = centred.T @ centred / count, torch.eye(width).to(rows)
    target = covariance.trace() / width * identity
    distance = (covariance - target).square().sum()
    variance = (centred.square().sum(1).square().mean() - covariance.square().sum()) / count
    shrinkage = (variance / distance).clamp(1e-9, 1)
    return torch.linalg.solve(covariance.lerp(target, shrinkage), rows.mean(0))


def read_token_ids(geometry: RepresentationGeometry, path: Path) -> list[int]:
    """The words of a list that are single tokens."""
    ids = set()
    for word in path.read_text().split():
        try:
            ids.add(geometry.token_id(f" {word}"))
        except GeometryError:
            continue
    return sorted(ids)


def compare_estimators(name: str, directory: Path) -> Iterator[dict[str, object]]:
    geometry, rng = RepresentationGeometry.from_checkpoint(name), np.random.default_rng(0)
    vocabulary = (geometry.weight.double() - geometry.mean) @ geometry.whitening
    for path in sorted((directory / "wordlists").glob("*.txt")):
        ids = read_token_ids(geometry, path)
        related = {*ids, *read_token_ids(geometry, directory / "test_wordlists" / path.name)}
        for count in (count for count in WORD_COUNTS if count < len(ids)):
            for _ in range(DRAW_COUNT):
                given = rng.choice(ids, count, replace=False).tolist()
                held_out, rows = sorted(related - set(given)), vocabulary[given]
                estimates = {"mean": rows.mean(0), "discriminant": estimate_discriminant(rows)}
                for estimator, direction in estimates.items():
                    scores = vocabulary @ direction
                    cutoff = scores.topk(TOP_COUNT).values[-1]
                    yield {
                        "model": name.split("/")[1],
                        "words": count,
                        "estimator": estimator,
                        "z": (scores[held_out].mean() / scores.std()).item(),
                        "recall": (scores[held_out] >= cutoff).double().mean().item(),
                    }


if __name__ == "__main__":
    directory = Path(sys.argv[1])
    rows = pd.DataFrame([row for name in MODELS for row in compare_estimators(name, directory)])
    table = rows.pivot_table(["z", "recall"], ["model", "words"], "estimator")
    print(table.round(3).to_string())
