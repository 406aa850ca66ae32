"""The protocol's four figures for a set of texts, and their 95% intervals over prompts."""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.stats import binomtest

from experiments.steering import protocol
from geomhooks.experiment.generation.metrics import count_repeats

RESAMPLES = 400


class Fluency(NamedTuple):
    perplexity: float
    repetition: float
    diversity: float

    def within_limits(self) -> bool:
        """For figures that are multiples of the unedited model's."""
        return (
            self.perplexity <= protocol.MOST_PERPLEXITY
            and self.repetition <= protocol.MOST_REPETITION
            and self.diversity >= protocol.LEAST_DIVERSITY
        )


def fluency(texts: pd.DataFrame) -> Fluency:
    """Each figure is pooled over the tokens of all continuations."""
    tokens = [list(text) for text in texts.tokens]
    bigrams = [bigram for text in tokens for bigram in pairwise(text)]
    return Fluency(
        perplexity=math.exp(texts.nats.sum() / texts.judged_tokens.sum()),
        repetition=sum(map(count_repeats, tokens)) / sum(map(len, tokens)),
        diversity=len(set(bigrams)) / len(bigrams),
    )


def relative(texts: pd.DataFrame, unedited: pd.DataFrame) -> Fluency:
    return Fluency(*np.divide(fluency(texts), fluency(unedited)).tolist())


def hits(texts: pd.DataFrame, target: int) -> np.ndarray:
    return (texts.log_odds.to_numpy() > 0) == (target == protocol.POSITIVE)


def with_intervals(texts: pd.DataFrame, unedited: pd.DataFrame, target: int) -> dict[str, float]:
    """The share on target with Wilson's interval, and fluency with paired intervals for its ratios.

    Those come from random halves of the prompts, which vary as much as whole new samples do.
    A bootstrap would repeat texts, and so misjudge diversity.
    """
    hit = hits(texts, target)
    low, high = binomtest(int(hit.sum()), len(hit)).proportion_ci(method="wilson")
    row = {"on_target": hit.mean(), "on_target_low": low, "on_target_high": high}
    rng = np.random.default_rng(0)
    halves = (rng.permutation(len(texts))[: len(texts) // 2] for _ in range(RESAMPLES))
    errors = np.log([relative(texts.iloc[half], unedited.iloc[half]) for half in halves]).std(0)
    figures = zip(Fluency._fields, fluency(texts), relative(texts, unedited), errors, strict=True)
    for name, value, ratio, error in figures:
        margin = math.exp(1.96 * error)
        row |= {name: value, f"{name}_ratio": ratio}
        row |= {f"{name}_ratio_low": ratio / margin, f"{name}_ratio_high": ratio * margin}
    return row


def miss_ratio(ours: np.ndarray, theirs: np.ndarray) -> tuple[float, float, float]:
    """Our misses over theirs, from hits on the same prompts, with a paired bootstrap interval."""
    draws = np.random.default_rng(0).integers(len(ours), size=(10 * RESAMPLES, len(ours)))
    ratios = (~ours)[draws].sum(1) / (~theirs)[draws].sum(1)
    low, high = np.quantile(ratios, [0.025, 0.975])
    return (~ours).sum() / (~theirs).sum(), low, high
