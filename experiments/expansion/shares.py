"""From each text's sums to curves of KL against share, and the comparison at an equal share."""

from itertools import product

import numpy as np
import pandas as pd

from experiments.expansion import protocol

RESAMPLES = 1000
MEDIAN = "median"
# How far the compared share lies from the unedited one, on the way to 1.
LEVELS = (0.5, 0.8)
KLS = ("off_target_kl", "beyond_regular_kl")
_SUMS = [*KLS, "steps", "on_lo", "on_hi", "lo_words", "hi_words", "repeats"]


def curves(texts: pd.DataFrame) -> pd.DataFrame:
    sums = texts.groupby(["concept", "method", "shift"], sort=False)[_SUMS].sum()
    words = sums.lo_words + sums.hi_words
    columns = {
        "share": sums.on_hi / (sums.on_lo + sums.on_hi),
        "counted_share": sums.hi_words / words,
        "words": words,
        **{name: sums[name] / sums.steps for name in KLS},
        "repetition": sums.repeats / sums.steps,
    }
    return pd.DataFrame(columns).reset_index()


def kl_at(shares: np.ndarray, kls: np.ndarray, share: float) -> float:
    """The KL where a curve first reaches `share`, or infinity. Its first point is the unedited.

    A small edit's KL grows as the square of its effect, so the root is interpolated.
    """
    reached = np.flatnonzero(shares >= share)
    if not len(reached):
        return np.inf
    around = slice(max(reached[0] - 1, 0), reached[0] + 1)
    return np.interp(share, shares[around], np.sqrt(kls[around].clip(0))) ** 2


def _kls_at(
    texts: pd.DataFrame, method: str, column: str, level: float, weights: np.ndarray
) -> np.ndarray:
    """One concept's KL at the level, for each row of `weights` over the prompts."""
    own = texts[texts.method.isin(["unedited", method])]
    kl, steps, on_lo, on_hi = (
        weights @ own.pivot(index="prompt", columns="shift", values=name).to_numpy()
        for name in (column, "steps", "on_lo", "on_hi")
    )
    resampled = zip(on_hi / (on_lo + on_hi), kl / steps, strict=True)
    return np.array([kl_at(s, k, s[0] + level * (1 - s[0])) for s, k in resampled])


def _with_interval(values: np.ndarray) -> dict[str, float]:
    """From the estimate, followed by its resamples."""
    low, high = np.quantile(values[1:], [0.025, 0.975], method="nearest")
    return {"ratio": values[0], "ratio_low": low, "ratio_high": high}


def equal_share(texts: pd.DataFrame) -> pd.DataFrame:
    """Swap's off-target KL over the metric's. It is infinite if Swap can't reach the share."""
    prompts, rng = texts.prompt.nunique(), protocol.generator("resamples")
    resamples = rng.multinomial(prompts, np.full(prompts, 1 / prompts), RESAMPLES)
    weights, rows = np.vstack([np.ones(prompts), resamples]), []
    for column, level in product(KLS, LEVELS):
        concepts = protocol.WITH_COUNTERPARTS if column == KLS[0] else protocol.INFLECTIONS
        ratios = {}
        for name in concepts:
            own = texts[texts.concept == name]
            swap, metric = (_kls_at(own, m, column, level, weights) for m in ("swap", "metric"))
            ratios[name] = swap / np.where(np.isinf(swap), 1, metric)
        ratios[MEDIAN] = np.median(list(ratios.values()), 0)
        for name, values in ratios.items():
            rows.append({"kl": column, "level": level, "concept": name} | _with_interval(values))
    return pd.DataFrame(rows)
