"""Each claim's effect and interval for one model, and the verdict that the protocol gives it."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from experiments.reproduction import protocol

Effect = tuple[float, float, float]  # estimate, low, high
Tables = Mapping[str, pd.DataFrame]
_RESAMPLES = 2000


def _bounded(estimate: float, draws: Any) -> Effect:
    low, high = np.quantile(draws, [0.025, 0.975], method="nearest")
    return float(estimate), low, high


def median(values: Any) -> Effect:
    values = np.asarray(values, float)
    values = values[~np.isnan(values)]
    if len(values) < 3:
        return np.nan, np.nan, np.nan
    draws = np.random.default_rng(protocol.SEED).choice(values, (_RESAMPLES, len(values)))
    return _bounded(np.median(values), np.median(draws, 1))


def _orthogonality(table: pd.DataFrame) -> dict[str, Effect]:
    """Concepts are resampled, so a cosine's weight is the product of its two concepts'."""
    codes, names = pd.factorize(pd.concat([table.concept, table.other]))
    weights = np.random.default_rng(protocol.SEED).standard_exponential((_RESAMPLES, len(names)))
    weights[0] = 1
    weights = weights[:, codes.reshape(2, -1)].prod(1)
    overlap = (table.concept.map(protocol.family) == table.other.map(protocol.family)).to_numpy()

    def mean(kind: str, among: np.ndarray) -> np.ndarray:
        return weights @ (table[kind].abs().to_numpy() * among) / (weights @ among)

    causal = mean("causal", ~overlap)
    against = {"2a": "euclidean", "2b": "rotated", "2c": "random_causal"}
    ratios = {key: causal / mean(kind, ~overlap) for key, kind in against.items()}
    ratios["2d"] = mean("causal", overlap) / causal
    return {key: _bounded(ratio[0], ratio[1:]) for key, ratio in ratios.items()}


def _measurement(table: pd.DataFrame) -> dict[str, Effect]:
    own = table[table.matching]
    mean, reach = own.auroc.mean(), np.linalg.norm(own.auroc_high - own.auroc_low) / 2 / len(own)
    unrelated = table[table.concept.map(protocol.family) != "language"]
    others = ((unrelated.auroc - 0.5).abs() + 0.5).groupby(unrelated.concept).mean()
    lead, wider = mean - others.mean(), np.hypot(reach, 1.96 * others.sem())
    return {
        "3a": (mean, mean - reach, min(1, mean + reach)),
        "3b": (lead, lead - wider, lead + wider),
    }


def at_target_ratio(table: pd.DataFrame) -> pd.DataFrame:
    """Off-target KL where the mean target ratio first reaches the protocol's, by interpolation."""

    def interpolated(curve: pd.DataFrame) -> pd.Series:
        ratio = curve.target_ratio.cummax()
        return curve.filter(like="off_target_kl").apply(
            lambda kl: np.exp(np.interp(protocol.TARGET_RATIO, ratio, np.log(kl), np.nan, np.nan))
        )

    edited = table.query("method in ('metric', 'raw')").sort_values("shift")
    return edited.groupby(["method", "concept"]).apply(interpolated)


def _verbs(table: pd.DataFrame) -> Effect:
    """The bounds divide one method's by the other's opposite one, which is conservative."""
    kl = at_target_ratio(table)
    ratios = kl.loc["metric"].to_numpy() / kl.loc["raw"].to_numpy()[:, [0, 2, 1]]
    estimate, low, high = np.exp(np.log(ratios).mean(0))
    return estimate, low, high


def _size(row: Any) -> Effect:
    low, high = sorted([abs(row.spearman_low), abs(row.spearman_high)])
    return abs(row.spearman), low * (row.spearman_low * row.spearman_high > 0), high


def effects(tables: Tables) -> dict[str, Effect]:
    arrows = tables["arrows"].set_index(["method", "quadruple"])
    # An edit that misses its target counts as all leakage.
    leak = (arrows.off_target.abs() / arrows.target.clip(lower=1e-9)).clip(upper=10)
    controlled = tables["controlled"].query(f"pairs >= {protocol.LEAST_PAIRS}")
    change = controlled.pivot(index="concept", columns="method", values="change")
    variants = tables["sensitivity"].query("factor in ('default', 'ridge', 'population')")
    kl = variants.pivot(index="concept", columns="level", values="off_target_kl")
    relative = [median(kl[level] / kl["default"]) for level in kl.columns.drop("default")]
    separable, overlapping = tables["assumption"].itertuples()
    return {
        "1": median(tables["subspace"].query(f"pairs >= {protocol.LEAST_PAIRS}").auroc),
        **_orthogonality(tables["orthogonality"]),
        **_measurement(tables["measurement"]),
        "4a": median(leak["metric"]),
        "4b": median(leak["metric"] - leak["raw"]),
        "4c": median(change.metric - change[["random", "shuffled", "rotated"]].max(axis=1)),
        "4d": median(controlled.query("method == 'metric'").off_target_kl_vs_raw),
        "4e": _verbs(tables["verbs"]),
        "5a": _size(separable),
        "5b": _size(overlapping),
        "6": min(relative, key=lambda effect: np.nan_to_num(effect[0], nan=np.inf)),
        "7": median(tables["categories"].spread / tables["categories"].null_spread),
    }


def verdict(claim: protocol.Claim, low: float, high: float) -> str:
    above, below = low > claim.threshold, high < claim.threshold
    if not (above or below):
        return "inconclusive"
    return "holds" if above == (claim.side == ">") else "fails"


def judged(tables: Tables) -> Iterator[dict[str, Any]]:
    for key, (effect, low, high) in effects(tables).items():
        found = verdict(protocol.CLAIMS[key], low, high)
        yield {"claim": key, "verdict": found, "effect": effect, "low": low, "high": high}
