"""Real populations of contexts and pairs, large enough that their means can serve as the truth."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from geomhooks import RepresentationGeometry, builtin_contexts
from geomhooks.experiment.conditions import ConditionGroup, FittedMethod, MethodFitter
from geomhooks.experiment.context_effects import pool_conditions
from geomhooks.experiment.evaluators.context import ContextChunk, EvaluationContext
from geomhooks.experiment.evaluators.routing import create_evaluators
from geomhooks.experiment.methods import Method
from geomhooks.experiment.splits import Split
from geomhooks.models.sites import HeadAdapter

CONTEXTS = 1280
SUFFIXES = ("ly", "er", "ing", "ed", "s")
REAL = (*SUFFIXES, "capital")
MEANINGLESS = ("random tokens", "random orientations")


@dataclass(frozen=True)
class Populations:
    """`pairs` has hundreds for each concept, and no token is in two of them."""

    eval_context: EvaluationContext
    geometry: RepresentationGeometry
    chunks: list[ContextChunk]
    h: Float[Tensor, "context d"]
    pairs: dict[str, Int[Tensor, "pair 2"]]

    @cached_property
    def _summed_differences(self) -> dict[str, Float[Tensor, " d"]]:
        return {
            name: self.eval_context.compute_differences(own).sum(0)
            for name, own in self.pairs.items()
        }

    def mean_difference_without(self, split: Split) -> Float[Tensor, " d"]:
        """Over the concept's pairs that are not in the split."""
        rest = self._summed_differences[split.name] - self.eval_context.compute_differences(
            split.pairs
        ).sum(0)
        return rest / (len(self.pairs[split.name]) - len(split.pairs))

    def fit(
        self, split: Split, methods: Sequence[Method], draws: int, seed: int
    ) -> list[FittedMethod]:
        return MethodFitter(self.eval_context, self.geometry, methods, draws, seed).fit(split)

    def values(self, cells: Sequence[ConditionGroup]) -> Float[Tensor, "context cell column"]:
        """What a run would add to its totals for each context, for the cells of one concept."""
        split = cells[0].split
        evaluators = create_evaluators(
            self.eval_context, [c for cell in cells for c in cell.conditions]
        )
        parts = []
        for chunk in self.chunks:
            effects = {
                measured.condition: measured.effects
                for evaluator in evaluators.values()
                for measured in evaluator.measure(chunk, evaluator.conditions, split.pairs)
            }
            by_cell = [
                pool_conditions([effects[c] for c in cell.conditions], len(split.test))
                for cell in cells
            ]
            parts.append(rearrange(by_cell, "cell context column -> context cell column"))
        return torch.cat(parts)


def _pairs(words: dict[str, int], rng: np.random.Generator) -> dict[str, Tensor]:
    """Words that differ by a suffix or a capital. Some are false friends, such as new and news."""
    unused = dict(words)

    def take(lo: str, hi: str) -> list[int] | None:
        return [unused.pop(lo), unused.pop(hi)] if lo in unused and hi in unused else None

    stems = [word for word in words if word.islower()]
    found = {suffix: [take(stem, stem + suffix) for stem in stems] for suffix in SUFFIXES}
    found["capital"] = [take(stem, stem.capitalize()) for stem in stems]
    pairs = {name: rng.permutation([pair for pair in own if pair]) for name, own in found.items()}
    pairs["random tokens"] = rng.choice(list(unused.values()), (1000, 2), replace=False)
    pairs["capital"], spare = np.array_split(pairs["capital"], 2)
    pairs["random orientations"] = rng.permuted(spare, axis=1)
    return {name: torch.from_numpy(own) for name, own in pairs.items()}


def load(name: str, rng: np.random.Generator) -> Populations:
    """The contexts are the built-in ones, cut after any token from the third on."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    geometry = RepresentationGeometry.from_hf(model, tokenizer)
    eval_context = EvaluationContext(HeadAdapter(model), tokenizer, batch_size=32)

    whole = tokenizer(list(builtin_contexts())).input_ids
    cut = sorted({tuple(ids[:end]) for ids in whole for end in range(3, len(ids) + 1)})
    rows = [list(cut[index]) for index in rng.choice(len(cut), CONTEXTS, replace=False)]
    chunks = [
        eval_context.run_chunk(rows[start : start + 256]) for start in range(0, CONTEXTS, 256)
    ]

    texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    words = {
        text[1:]: token
        for token, text in enumerate(texts)
        if text.startswith(" ") and text[1:].isalpha() and len(text) > 3
    }
    h = torch.cat([chunk.h for chunk in chunks])
    return Populations(eval_context, geometry, chunks, h, _pairs(words, rng))
