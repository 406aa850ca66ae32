"""How often each interval holds the truth, in samples from real populations.

python -m experiments.benchmarks.coverage [--publish | --model NAME]
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor

from experiments.benchmarks import populations
from experiments.benchmarks.populations import MEANINGLESS, REAL, Populations
from experiments.publish import markdown, publish
from geomhooks import Steer, builtin_concepts
from geomhooks.analysis.separation import compute_auroc_interval
from geomhooks.experiment import matching
from geomhooks.experiment.conditions import ConditionGroup, ConstantEdit
from geomhooks.experiment.context_effects import (
    KL_COLUMNS,
    PROBABILITY_COLUMNS,
    ContextEffects,
    ContextTotals,
    GroupEffects,
    compute_kl_ratio,
)
from geomhooks.experiment.methods import REGISTRY, create_edit_method
from geomhooks.experiment.pair_effects import PairEffects, PairEstimator, PairIndex
from geomhooks.experiment.splits import Split, split_concepts
from geomhooks.stats.bootstrap import draw_weights

# The methods were chosen on distilgpt2, with other concepts and mostly other contexts.
MODEL = "EleutherAI/pythia-70m"
CONCEPTS = ("plural", "gerund", "comparative", "adverb", "agent", "capital-city")
VECTORS = [REGISTRY[name] for name in ("metric", "raw", "random")]
SAMPLES = 100
TRAINING_PAIRS = 16
GOAL = 2.0
SHIFT_GRID = 2 ** np.arange(0, 5.1, 0.5)
# For each size, a sample's indices and their weights.
DrawnContexts = dict[int, tuple[Tensor, Tensor]]


class Trial(NamedTuple):
    """One interval. A `case` is one concept, method and shift, which is sampled many times."""

    table: str
    row: str
    size: str
    case: object
    bounds: Tensor
    truth: float


def _context_means(values: Tensor, weights: Tensor) -> list[ContextEffects]:
    totals = ContextTotals([True] * values.shape[1])
    totals.add(values, weights)
    return totals.compute_effects(weights.sum(-1), len(values))


def over_contexts(world: Populations, rng: np.random.Generator) -> Iterator[Trial]:
    concepts = {name: builtin_concepts()[name] for name in CONCEPTS}
    by_concept = []
    for split in split_concepts(world.geometry, concepts, {}, folds=5, seed=0, screen=True)[0]:
        *vectors, clamp = world.fit(split, [*VECTORS, REGISTRY["clamp"]], draws=1, seed=0)
        cells = [fitted.create_group(shift) for fitted in vectors for shift in (-4, 1, 4, 8)]
        by_concept.append(world.values([*cells, clamp.create_group(2)]))
    values = torch.cat(by_concept, 1)
    truths = values.mean(0).tolist()
    for size, sample in product((8, 16, 32, 256), range(2 * SAMPLES)):
        drawn = values[rng.integers(len(values), size=size).tolist()]
        for case, means in enumerate(_context_means(drawn, draw_weights(sample, range(size)))):
            for name, truth in zip((*KL_COLUMNS, *PROBABILITY_COLUMNS), truths[case], strict=False):
                bounds = means.intervals[name]
                yield Trial("contexts", f"`{name}`", f"{size} contexts", case, bounds, truth)


def aurocs(world: Populations, rng: np.random.Generator) -> Iterator[Trial]:
    """The two sides are halves of the contexts, one moved by 0 to 4 standard deviations."""
    for name, distance in product(REAL, range(5)):
        readings = world.h @ world.eval_context.compute_differences(world.pairs[name]).mean(0)
        lo, hi = readings[::2], readings[1::2] + distance * readings.std()
        truth = (hi > lo[:, None]).double().mean().item()
        for size in (8, 16, 32, 256):
            lo_weights, hi_weights = draw_weights(distance, range(2 * size)).chunk(2, -1)
            for _ in range(SAMPLES):
                low, high = (side[rng.integers(len(side), size=size).tolist()] for side in (lo, hi))
                bounds = compute_auroc_interval(low, high, lo_weights, hi_weights, size)
                case = (name, distance)
                yield Trial("contexts", "`auroc`", f"{size} contexts", case, bounds, truth)


class PairSample:
    """A sample of each concept's pairs. The truth is what an edit does to all its other pairs."""

    def __init__(self, world: Populations, splits: Sequence[Split], seed: int) -> None:
        self.world, self.splits = world, {split.name: split for split in splits}
        self.panel = PairIndex(splits, world.eval_context, seed)
        self.tests = {split.name: PairEstimator(self.panel, split) for split in splits}
        others = [world.mean_difference_without(split) for split in splits]
        self.others: Float[Tensor, "concept d"] = torch.stack(others)

    def of_vectors(
        self, cell: ConditionGroup
    ) -> tuple[PairEffects, Float[Tensor, "vector concept"]]:
        """The sample's effects, and each vector's true mean change on each concept."""
        test, edits = self.tests[cell.split.name], [c.edit for c in cell.conditions]
        vectors = torch.stack([edit.vector for edit in edits if isinstance(edit, ConstantEdit)])
        return test.estimate_constant(cell), vectors @ self.others.T

    def truths(self, cell: ConditionGroup, changes: Tensor) -> tuple[Tensor, Tensor]:
        """Each concept's mean change and its mean size. A random vector's are over all draws."""
        if cell.fitted.method.aimed:
            return changes.mean(0), changes.abs().mean(0)
        geometry = self.world.geometry
        lengths = geometry.whiten(geometry.measurement(self.others)).norm(dim=-1)
        norm = np.mean([1 / fold.concept.whitened.norm().item() for fold in cell.fitted.folds])
        # A coordinate of a random unit vector is close to normal, with a variance of 1 / d.
        return 0 * lengths, norm * lengths * (2 / np.pi / geometry.basis.d_model) ** 0.5

    def judge(
        self, cell: ConditionGroup, effects: PairEffects, changes: Tensor
    ) -> Iterator[tuple[str, object, Tensor, float]]:
        """The column, case, interval and truth of each of the cell's intervals over pairs."""
        (signed, sizes), case = self.truths(cell, changes), (cell.split.name, cell.fitted.method)
        is_other = torch.tensor([name != cell.split.name for name in self.splits])
        yield "`target`", case, effects.target, signed[~is_other].item()
        yield "`off_target`", case, effects.off_target, sizes[is_other].mean().item()
        for other in is_other.nonzero()[:, 0].tolist():
            yield "`change`", (case, other), effects.matrix[:, other], signed[other].item()


def cross_validated(world: Populations, rng: np.random.Generator) -> Iterator[Trial]:
    for size, seed in product((6, 8, 40), range(SAMPLES)):
        drawn = {name: rng.choice(own, size, False).tolist() for name, own in world.pairs.items()}
        splits = split_concepts(world.geometry, drawn, {}, folds=5, seed=seed, screen=False)[0]
        sample = PairSample(world, splits, seed)
        for split in splits:
            for fitted in world.fit(split, VECTORS, draws=3, seed=seed):
                cell = fitted.create_group(1)
                for column, case, bounds, truth in sample.judge(cell, *sample.of_vectors(cell)):
                    row = f"{column}, cross-validated"
                    if column == "`target`" and split.name in MEANINGLESS:
                        row += f", {split.name}"
                    yield Trial("pairs", row, f"{size} pairs", case, bounds, truth)


class GivenConcept:
    """One concept's edits from fixed training pairs, and their effects in every context."""

    def __init__(self, world: Populations, split: Split) -> None:
        def sometimes(concept: Any, shift: float) -> Steer:
            threshold = concept.read(world.h).quantile(0.9).item()
            return Steer(concept.intervention(shift), where=concept.above(threshold))

        methods = [
            *VECTORS[:2],
            REGISTRY["clamp"],
            create_edit_method("conditional `Steer`", sometimes),
        ]
        *self.vectors, clamp, conditional = world.fit(split, methods, draws=1, seed=0)
        on_grid = world.values(
            [fitted.create_group(shift) for fitted in self.vectors for shift in SHIFT_GRID]
        )
        self._on_grid = rearrange(
            on_grid, "context (m shift) column -> m shift context column", m=2
        )
        self.moves: dict[ConditionGroup, Float[Tensor, "context d"]] = {}
        for cell in (clamp.create_group(GOAL), conditional.create_group(GOAL)):
            edit: Any = cell.conditions[0].edit
            self.moves[cell] = edit.hooks[0](world.h[:, None])[:, 0] - world.h

    def values(self, shifts: Sequence[float], contexts: Tensor | slice) -> Tensor:
        """The metric's and the raw direction's, each a power of the shift between grid points."""
        found = []
        for grid, shift in zip(self._on_grid, shifts, strict=True):
            place = np.interp(np.log(shift), np.log(SHIFT_GRID), range(len(SHIFT_GRID)))
            below = min(int(place), len(SHIFT_GRID) - 2)
            part = float(place - below)
            found.append(grid[below, contexts] ** (1 - part) * grid[below + 1, contexts] ** part)
        return rearrange(found, "method context column -> context method column")


def _ratios(
    concept: GivenConcept, sample: PairSample, drawn: DrawnContexts
) -> Iterator[tuple[str, int, object, Tensor, float]]:
    """On a logarithmic scale, for the samples in which both methods can be matched."""
    cells = [fitted.create_group(1) for fitted in concept.vectors]
    effects, changes = zip(*map(sample.of_vectors, cells), strict=True)
    try:
        shifts = [matching.solve_linear_shift(own.target, 1, GOAL) for own in effects]
    except matching.UnmatchedError:
        return
    own = list(sample.splits).index(cells[0].split.name)
    true_shifts = [GOAL / change[0, own].item() for change in changes]
    true_metric, true_raw = concept.values(true_shifts, slice(None)).mean(0)
    for size, (contexts, weights) in drawn.items():
        means = _context_means(concept.values(shifts, contexts), weights)
        metric, raw = map(GroupEffects, cells, effects, means)
        for name, truth in zip(KL_COLUMNS, (true_metric / true_raw).log().tolist(), strict=False):
            yield (
                f"`{name}_vs_raw`",
                size,
                own,
                compute_kl_ratio(name, metric, raw, size).log(),
                truth,
            )


def _of_moves(
    concept: GivenConcept, sample: PairSample, drawn: DrawnContexts
) -> Iterator[tuple[str, int, object, Tensor, float]]:
    """For the edits that depend on the context."""
    for (cell, moves), (size, (contexts, weights)) in product(concept.moves.items(), drawn.items()):
        test, changes = sample.tests[cell.split.name], moves[contexts] @ sample.panel.differences.T
        sums = test.sum_over_contexts(cell, [changes], weights / weights.sum(-1, keepdim=True))
        effects, truths = (
            test.estimate_contextual(cell, sums, size),
            moves.mean(0)[None] @ sample.others.T,
        )
        for column, case, bounds, truth in sample.judge(cell, effects, truths):
            yield f"{column}, {cell.fitted.method.name}", size, case, bounds, truth


def _given_split(name: str, pairs: Int[Tensor, "pair 2"], size: int, rng: Any) -> Split:
    held_out = torch.from_numpy(rng.choice(pairs[TRAINING_PAIRS:], size, replace=False))
    test = torch.arange(TRAINING_PAIRS + size)[None] >= TRAINING_PAIRS
    return Split(name, torch.cat([pairs[:TRAINING_PAIRS], held_out]), ~test, test)


def given(world: Populations, rng: np.random.Generator) -> Iterator[Trial]:
    concepts = [GivenConcept(world, _given_split(n, world.pairs[n], 1, rng)) for n in REAL]
    for size, seed in product((3, 6, 8, 40), range(SAMPLES)):
        splits = [_given_split(name, world.pairs[name], size, rng) for name in REAL]
        sample, drawn = PairSample(world, splits, seed), {}
        for count in (16, 32, 256) if size >= 8 else ():
            contexts = torch.from_numpy(rng.integers(len(world.h), size=count))
            drawn[count] = contexts, draw_weights(seed, range(count))
        for split, concept in zip(splits, concepts, strict=True):
            for fitted in world.fit(split, VECTORS, draws=3, seed=seed):
                cell = fitted.create_group(1)
                for column, case, bounds, truth in sample.judge(cell, *sample.of_vectors(cell)):
                    yield Trial(
                        "pairs", f"{column}, given split", f"{size} pairs", case, bounds, truth
                    )
            for simulation in (_ratios, _of_moves):
                for row, count, case, bounds, truth in simulation(concept, sample, drawn):
                    yield Trial("both", row, f"{size} x {count}", case, bounds, truth)


def summarized(cases: Sequence[Sequence[list[float]]]) -> str:
    """From each case's rows of estimate, low, high and truth. Rows with no bounds don't count."""
    coverages, widths = [], []
    for rows in map(np.array, cases):
        error = np.sqrt(np.mean((rows[:, 0] - rows[:, 3]) ** 2))
        _, low, high, truth = rows[~np.isnan(rows[:, 1])].T
        coverages.append(100 * np.mean((low <= truth) & (truth <= high)))
        if error > 0:
            widths.append(np.median(high - low) / (2 * 1.96 * error))
    return f"{np.mean(coverages):.1f} ({np.quantile(coverages, 0.1):.0f}), {np.median(widths):.1f}x"


@torch.no_grad()
def tables(model: str) -> dict[str, pd.DataFrame]:
    rng = np.random.default_rng(0)
    world = populations.load(model, rng)
    results: dict[tuple[str, str, str], dict[object, list[list[float]]]] = {}
    for simulation in (over_contexts, aurocs, given, cross_validated):
        for trial in simulation(world, rng):
            cases = results.setdefault((trial.table, trial.row, trial.size), defaultdict(list))
            cases[trial.case].append([*trial.bounds.tolist(), trial.truth])
    rows: dict[str, dict[str, dict[str, str]]] = defaultdict(dict)
    for (table, row, size), cases in results.items():
        rows[table].setdefault(row, {"column": row})[size] = summarized(list(cases.values()))
    return {name: pd.DataFrame(own.values()) for name, own in rows.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Measure the coverage of every interval.")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--model", default=MODEL, help="another model to measure it on")
    choice.add_argument("--publish", action="store_true", help="update the benchmarks' README.md")
    options = parser.parse_args()
    for name, table in tables(options.model).items():
        print(f"\n{markdown(table)}")
        if options.publish:
            publish(Path(__file__).with_name("README.md"), name, table)
