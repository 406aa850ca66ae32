"""A search against a fit, and what `Swap` adds to a decode step."""

from collections.abc import Iterator

import torch
from transformers import AutoModelForCausalLM

from experiments.benchmarks.fit import SIZES
from experiments.benchmarks.timing import Row, added_to_a_step, race
from geomhooks import RepresentationGeometry, Swap

MODEL, ROUNDS = "openai-community/gpt2", 3
# It is among the largest concepts, and so among the slowest.
PAST = [(" walk", " walked"), (" play", " played"), (" look", " looked")]


def planted_rows(d: int, vocab: int, pairs: int) -> torch.Tensor:
    """Random rows, of which `2i` and `2i + 1` are a pair along one axis for each `i < pairs`."""
    torch.manual_seed(0)
    rows = torch.randn(vocab, d)
    rows[1 : 2 * pairs : 2] = rows[: 2 * pairs : 2] + 0.7 * torch.randn(pairs, d)
    rows[: 2 * pairs, 0] = torch.tensor([-8.0, 8.0]).repeat(pairs)
    return rows


def search(head: str, rows: torch.Tensor, pairs: list[tuple[int, int]]) -> Row:
    """Each search is its geometry's first, so it also pays for the null."""
    geometries, searches = [], []

    def fit() -> None:
        geometries.append(RepresentationGeometry.fit(rows.T))

    def expand() -> None:
        geometry = geometries.pop()
        searches.append(geometry.expand(geometry.concept(pairs)))

    seconds = race({"fit": fit, "expand": expand}, ROUNDS)
    vocab, d = rows.shape
    return {
        "": f"`expand` finds {len(searches[0].found):,} pairs in {head}, {d:,} × {vocab:,}",
        "time": f"{seconds['expand']:.2f} s",
        "against": f"a fit of {seconds['fit']:.2f} s",
        "ratio": f"{seconds['expand'] / seconds['fit']:.2f}x",
    }


def rows() -> Iterator[Row]:
    model = AutoModelForCausalLM.from_pretrained(MODEL).requires_grad_(False)
    geometry = RepresentationGeometry.from_checkpoint(MODEL)
    past = geometry.expand(geometry.concept(PAST))
    yield search("GPT-2's head", geometry.weight, list(past.given))
    large = planted_rows(*SIZES["Qwen2.5-1.5B"], pairs=3000)
    yield search("a generated head", large, [(0, 1), (2, 3), (4, 5)])
    added, step = added_to_a_step(model, Swap(past, 4.0))
    yield {
        "": f"`Swap` on {len(past.pairs):,} pairs",
        "time": f"{1e6 * added:.0f} µs",
        "against": f"a float32 GPT-2 decode step of {1e3 * step:.1f} ms",
        "ratio": f"{added / step:.2%}",
    }
