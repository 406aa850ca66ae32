"""How often the intervals for a reward head hold the truth, in samples of real texts.

python -m experiments.benchmarks.reward_coverage [--publish]
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from transformers import AutoModelForTokenClassification, AutoTokenizer

from experiments.benchmarks.timing import Row
from experiments.publish import markdown, publish
from geomhooks import MultiObjectiveGeometry, builtin_contexts
from geomhooks.analysis.reward_interventions import EffectEstimator, ProbabilityRule
from geomhooks.analysis.reward_scores import RewardScorer, RewardScores, tabulate_correlations

MODEL = "dslim/bert-base-NER"
SIZES, SAMPLES, SHIFT = (8, 32, 128), 180, 2.0
COLUMNS = ("score", "probability_change", "confidence_change", "share_change")


def sample(population: RewardScores, size: int, rng: np.random.Generator) -> RewardScores:
    """Texts drawn with replacement. Each draw stands for a new text."""
    drawn = rng.integers(len(population.digests), size=size)
    texts = [population.values[population.text_indices == number] for number in drawn]
    text_of = torch.arange(size).repeat_interleave(torch.tensor([len(text) for text in texts]))
    return RewardScores(torch.cat(texts), text_of, tuple(range(size)), [])


def hits(found: pd.DataFrame, truth: pd.DataFrame, column: str) -> list[bool]:
    """For each row that has bounds, whether they hold the truth."""
    holds = truth[column].between(found[f"{column}_low"], found[f"{column}_high"])
    return holds[found[f"{column}_low"].notna()].tolist()


def rows(head: MultiObjectiveGeometry, population: RewardScores) -> Iterator[Row]:
    changes = [head.weight @ one.intervention(SHIFT) for one in head.objectives]

    def pushed(scores: RewardScores, number: int, seed: int) -> pd.DataFrame:
        estimator = EffectEstimator(scores, ProbabilityRule.SOFTMAX, seed)
        return pd.DataFrame(estimator.estimate(changes[number][None]))

    true_correlations = tabulate_correlations(head, population)
    true_effects = [pushed(population, number, 0) for number in range(len(changes))]
    rng = np.random.default_rng(0)
    for size in SIZES:
        held: dict[str, list[bool]] = {column: [] for column in ("correlation", *COLUMNS)}
        for seed in range(SAMPLES):
            scores, number = sample(population, size, rng), seed % len(changes)
            found = tabulate_correlations(head, scores)
            held["correlation"] += hits(found, true_correlations, "correlation")
            found = pushed(scores, number, seed)
            for column in COLUMNS:
                held[column] += hits(found, true_effects[number], column)
        yield {"texts": size} | {f"`{name}`": f"{np.mean(x):.0%}" for name, x in held.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--publish", action="store_true", help="update the benchmarks' README.md")
    options = parser.parse_args()
    model = AutoModelForTokenClassification.from_pretrained(MODEL)
    head = MultiObjectiveGeometry.from_hf(model)
    scorer = RewardScorer(model, head, AutoTokenizer.from_pretrained(MODEL), "coverage")
    table = pd.DataFrame(rows(head, scorer.score(builtin_contexts())))
    print(markdown(table))
    if options.publish:
        publish(Path(__file__).with_name("README.md"), "coverage", table)
