"""Computes the rows of `texts`, and from them the columns of `text_summary` with their intervals.

Each summary column is a ratio of two sums over texts, bootstrapped over prompts. Edited and
unedited texts get the same weights for the same prompts, so their comparisons are paired.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from scipy.stats import hypergeom
from torch import Tensor

from geomhooks.data.tokenization import ContextEncoder
from geomhooks.experiment.generation.decoding import NO_TOKEN, Continuations
from geomhooks.results.schema import (
    COLUMNS,
    EXPECTED_HI_SHARE,
    HI_SHARE,
    NET_GAIN,
    ON_TARGET,
    WORD_SHARES,
)
from geomhooks.stats.bootstrap import RESAMPLE_COUNT, compute_interval, create_rng

_MIN_LOOP_COPIES = 4
# Diversity falls as texts are added, so it is defined on groups of a fixed size.
_DIVERSITY_GROUP_SIZE = 10

# An estimate, its low bound and its high bound.
Interval = Float[Tensor, " 3"]


def build_text_table(
    texts: Continuations, encoder: ContextEncoder, eos_ids: frozenset[int]
) -> pd.DataFrame:
    """The `texts` table without scorers, with perplexities under the unedited model."""
    held_out = {
        condition: [set(side.tolist()) for side in condition.held_out_tokens]
        for condition in {request.condition for request in texts.requests}
    }
    rows = []
    for (prompt, condition), padded, (kl, nll, lo_prob, hi_prob) in zip(
        texts.requests, texts.tokens.tolist(), texts.sums.tolist(), strict=True
    ):
        sampled = [token for token in padded if token != NO_TOKEN]
        tokens = sampled[:-1] if sampled[-1] in eos_ids else sampled
        lo_tokens, hi_tokens = held_out[condition]
        # A word list has no lo words, so its share is of all tokens.
        total_prob = lo_prob + hi_prob if lo_tokens else len(sampled)
        rows.append(
            {
                "concept": condition.split.name,
                "method": condition.method,
                "shift": condition.shift,
                "prompt_id": prompt.index,
                "copy": prompt.copy_index,
                "half": prompt.half,
                "fold": condition.fold,
                "prompt": encoder.decode_text((prompt.original or prompt).token_ids),
                "text": encoder.decode(tokens),
                "token_ids": " ".join(map(str, tokens)),
                "ended": len(tokens) < len(sampled),
                "length": len(tokens),
                "hi_words": sum(token in hi_tokens for token in tokens),
                "lo_words": sum(token in lo_tokens for token in tokens),
                EXPECTED_HI_SHARE: hi_prob / total_prob if hi_tokens and total_prob else np.nan,
                "kl": kl / len(sampled),
                "perplexity": np.exp(nll / len(sampled)),
                "judged": len(sampled),
                "repetition": count_repeats(tokens) / len(tokens) if tokens else np.nan,
                "loops": has_loop(tokens),
            }
        )
    return pd.DataFrame(rows)


def count_repeats(tokens: Sequence[int]) -> int:
    """The number of tokens that occurred earlier in the text.

    >>> count_repeats([7, 8, 7, 7])
    2
    """
    return len(tokens) - len(set(tokens))


def has_loop(tokens: Sequence[int]) -> bool:
    """Whether some phrase occurs `_MIN_LOOP_COPIES` times in a row.

    >>> has_loop([1, 7, 8, 7, 8, 7, 8, 7, 8, 2]), has_loop([7, 8, 7, 8, 7, 8, 7])
    (True, False)
    """
    array = np.asarray(tokens)
    for period in range(1, len(tokens) // _MIN_LOOP_COPIES + 1):
        is_periodic = array[period:] == array[:-period]
        if b"\x01" * (period * (_MIN_LOOP_COPIES - 1)) in is_periodic.tobytes():
            return True
    return False


def jackknife_distinct_bigrams(texts: Sequence[Sequence[int]]) -> np.ndarray:
    """Pseudo-values of the expected distinct bigrams per text, in a random group of texts.

    They can be resampled like independent measurements. They are NaN if leaving one text out
    leaves less than a group.
    """
    count = len(texts)
    if count <= _DIVERSITY_GROUP_SIZE:
        return np.full(count, np.nan)
    bigram_sets = [set(pairwise(text)) for text in texts]
    frequencies = Counter(bigram for bigrams in bigram_sets for bigram in bigrams)
    histogram = np.bincount(list(frequencies.values()), minlength=count + 1)
    # By frequency, the probability that a group has a bigram: from all texts, and from one fewer.
    full_probs, reduced_probs = (
        1 - hypergeom.pmf(0, size, np.arange(count + 1).clip(max=size), _DIVERSITY_GROUP_SIZE)
        for size in (count, count - 1)
    )
    decrements = np.diff(reduced_probs, prepend=0)
    losses = np.array([sum(decrements[frequencies[b]] for b in bigrams) for bigrams in bigram_sets])
    leave_one_out = histogram @ reduced_probs - losses
    return (count * (histogram @ full_probs) - (count - 1) * leave_one_out) / _DIVERSITY_GROUP_SIZE


class _Prior(NamedTuple):
    """A pseudo-text at each end of a column's range, which adds `size` to the denominator.

    Each has the weight of half a prompt in the resamples, as in Jeffreys's interval for a
    proportion. Without them, 5 hi words out of 5 would give the interval [1, 1].
    """

    size: float = 1.0
    minimum: float = 0.0
    maximum: float = 1.0


class _Resampled(NamedTuple):
    """A column in each resample, and the number of prompts that contribute to it."""

    values: Float[Tensor, " resample"]
    prompt_count: int


@dataclass(frozen=True)
class _Bootstrap:
    """Resamples rows of the `texts` table that have one method and one shift."""

    texts: pd.DataFrame
    weights: Float[Tensor, "resample prompt"]
    prior_weights: Float[Tensor, "resample 2"]

    def resample_columns(self, new_tokens: int, sign: int) -> dict[str, _Resampled]:
        texts, resample = self.texts, self.resample_ratio
        words, margin = texts.hi_words + texts.lo_words, sign * (texts.hi_words - texts.lo_words)
        # Held-out words cluster in texts, so a pseudo-text has the size-weighted mean count.
        cluster_size = (words**2).sum() / max(1, words.sum())
        expected, step_counts = texts[EXPECTED_HI_SHARE], texts.length + texts.ended
        # An empty text has a mean of NaN, and adds nothing to either sum.
        nll = (np.log(texts.perplexity) * texts.judged).fillna(0)
        repeats = (texts.repetition * texts.length).fillna(0)
        mean_nll = resample(nll, texts.judged)
        return {
            ON_TARGET: resample(margin > 0, 1, _Prior()),
            "opposite": resample(margin < 0, 1),
            HI_SHARE: resample(texts.hi_words, words, _Prior(cluster_size)),
            EXPECTED_HI_SHARE: resample(expected.fillna(0), expected.notna(), _Prior()),
            "word_rate": resample(words, texts.length, _Prior()),
            "kl": resample(texts.kl * step_counts, step_counts),
            "perplexity": mean_nll._replace(values=mean_nll.values.exp()),
            "repetition": resample(repeats, texts.length, _Prior(new_tokens)),
            "loops": resample(texts.loops, 1, _Prior()),
            "diversity": self._resample_diversity(),
            "length": resample(texts.length, 1, _Prior(maximum=new_tokens)),
        }

    def resample_ratio(
        self, numerators: Any, denominators: Any, prior: _Prior | None = None
    ) -> _Resampled:
        sizes = self._sum_by_prompt(denominators)
        numerator = self.weights @ self._sum_by_prompt(numerators)
        denominator = self.weights @ sizes
        if prior is not None:
            extremes = numerator.new_tensor([prior.minimum, prior.maximum])
            numerator += prior.size * (self.prior_weights @ extremes)
            denominator += prior.size * self.prior_weights.sum(-1)
        return _Resampled(numerator / denominator, int(sizes.count_nonzero()))

    def _sum_by_prompt(self, values: Any) -> Float[Tensor, " prompt"]:
        by_text = np.full(len(self.texts), np.asarray(values, dtype=float))
        sums = np.bincount(self.texts.prompt_id.to_numpy(), by_text, self.weights.shape[1])
        return torch.from_numpy(sums)

    def _resample_diversity(self) -> _Resampled:
        """Uses one text for each prompt, since the texts of duplicates would be similar."""
        is_first = (self.texts["copy"] == 0).to_numpy()
        tokens = [list(map(int, ids.split())) for ids in self.texts.token_ids[is_first]]
        distinct = np.zeros(len(is_first))
        distinct[is_first] = jackknife_distinct_bigrams(tokens)
        return self.resample_ratio(distinct, (self.texts.length - 1).clip(lower=0) * is_first)


@dataclass(frozen=True)
class Estimator:
    """Estimates the columns of `text_summary`. `weights` has a column for each `prompt_id`."""

    weights: Float[Tensor, "resample prompt"]
    seed: int
    new_tokens: int

    def estimate(
        self, texts: pd.DataFrame, unedited: pd.DataFrame, sign: int = 1
    ) -> dict[str, Interval]:
        """Every column of `texts`, and its comparisons with the same prompts' unedited texts.

        The target is the hi side if `sign` is 1, and the lo side if it is -1.
        """
        is_edited = bool(texts.kl.any()) or list(texts.token_ids) != list(unedited.token_ids)
        bootstraps = (
            _Bootstrap(texts, self.weights, _draw_prior_weights(self.seed, is_edited)),
            _Bootstrap(unedited, self.weights, _draw_prior_weights(self.seed, False)),
        )
        edited, baseline = (b.resample_columns(self.new_tokens, sign) for b in bootstraps)
        intervals = {name: _estimate_positive(edited[name]) for name in ("kl", "perplexity")}
        for name in (*WORD_SHARES, "word_rate", "repetition", "loops", "diversity"):
            intervals[name] = compute_interval(*edited[name]).clamp(0, 1)
        intervals["length"] = compute_interval(*edited["length"]).clamp(0, self.new_tokens)
        for name in (*WORD_SHARES, "repetition", "loops"):
            change = _estimate_change(edited[name], baseline[name])
            intervals[f"{name}_change"] = change.clamp(-1, 1)
        for name in ("perplexity", "diversity", "length"):
            intervals[f"{name}_ratio"] = _estimate_ratio(edited[name], baseline[name])

        # An edit that only makes the words of both sides more frequent has no net gain.
        penalty = (edited["opposite"].values - baseline["opposite"].values).clamp(min=0)
        net = edited[ON_TARGET]._replace(values=edited[ON_TARGET].values - penalty)
        intervals[NET_GAIN] = _estimate_change(net, baseline[ON_TARGET]).clamp(-1, 1)

        for name in texts.columns.drop(list(COLUMNS["texts"])):  # The scorers.
            scores = [*texts[name], *unedited[name]]
            prior = _Prior(minimum=min(scores, default=0.0), maximum=max(scores, default=0.0))
            score, baseline_score = (b.resample_ratio(b.texts[name], 1, prior) for b in bootstraps)
            intervals[name] = compute_interval(*score)
            intervals[f"{name}_change"] = _estimate_change(score, baseline_score)
        return intervals


@cache
def _draw_prior_weights(seed: int, is_edited: bool) -> Float[Tensor, "resample 2"]:
    """Independent for edited and unedited texts. Row 0, the point estimate, has no prior."""
    weights = create_rng(seed, "unseen", is_edited).gamma(0.5, size=(RESAMPLE_COUNT, 2))
    return torch.cat([torch.zeros(1, 2), torch.from_numpy(weights)])


def _estimate_positive(column: _Resampled) -> Interval:
    """Uses a log scale, which suits a skewed column, if every resample is above 0."""
    if (column.values > 0).all():
        return compute_interval(column.values.log(), column.prompt_count).exp()
    return compute_interval(*column).clamp(min=0)


def _estimate_change(edited: _Resampled, baseline: _Resampled) -> Interval:
    prompt_count = min(edited.prompt_count, baseline.prompt_count)
    return compute_interval(edited.values - baseline.values, prompt_count)


def _estimate_ratio(edited: _Resampled, baseline: _Resampled) -> Interval:
    prompt_count = min(edited.prompt_count, baseline.prompt_count)
    return _estimate_positive(_Resampled(edited.values / baseline.values, prompt_count))
