"""From the results to the tables of README.md and docs/benchmarks.md."""

import numpy as np
import pandas as pd

from experiments.expansion import protocol
from experiments.expansion.shares import KLS, LEVELS, MEDIAN, RESAMPLES

NAMES = {
    "mapping_verb_third": "third person",
    "mapping_verb_ing": "-ing",
    "noun - plural": "plural",
    "adj - superlative": "superlative",
    "male - female": "gender",
    "lower - upper": "capitalized",
    "adj - adj + ly": "adverb",
}


def _ratio(estimate: float, low: float, high: float) -> str:
    return f"{estimate:.2f} [{low:.2f}, {high:.2f}]".replace("inf", "∞")


def _search(inflections: pd.DataFrame) -> pd.DataFrame:
    def row(own: pd.DataFrame) -> pd.Series:
        draws, cells = dict(list(own.groupby("concept"))), {}
        for name in protocol.VERB_SETS:
            recall = draws[name].recall
            cells[f"recall: {NAMES[name]}"] = f"{recall.median():.0%} ({recall.min():.0%})"
        for name in protocol.INFLECTIONS:
            cells[f"precision: {NAMES[name]}"] = f"{draws[name].precision.median():.0%}"
        return pd.Series(cells)

    return inflections.groupby("model", sort=False).apply(row).reset_index()


def _meaningless(searches: pd.DataFrame) -> pd.DataFrame:
    found = searches.groupby("kind", sort=False).found
    counts = found.agg(lambda own: f"{(own > 0).sum()} of {len(own)}")
    return counts.rename_axis("given").reset_index(name="searches that found anything")


def gains(directions: pd.DataFrame) -> pd.Series:
    """Each concept's off-target KL under `metric` over that under `expanded`: the median draw's.

    A method that could not be matched loses to one that could. If neither could, it is a tie.
    """
    keys = ["model", "given", "concept", "draw"]
    kl = directions.pivot(index=keys, columns="method", values="off_target_kl").fillna(np.inf)
    return (kl.metric / kl.expanded).fillna(1.0).groupby(keys[:-1]).median()


def _directions(directions: pd.DataFrame) -> pd.DataFrame:
    def over_concepts(own: pd.Series) -> str:
        resamples = protocol.generator("concepts").choice(own, (RESAMPLES, len(own)))
        low, high = np.quantile(np.median(resamples, 1), [0.025, 0.975], method="nearest")
        return _ratio(own.median(), low, high)

    by_concept = gains(directions)
    table = by_concept.groupby(["model", "given"]).agg(over_concepts).unstack()
    table = table.loc[directions.model.unique()]
    is_worse = (by_concept < 0.95).groupby("given")
    table.loc["cases over 5% worse"] = is_worse.agg(lambda own: f"{own.sum()} of {len(own)}")
    return table.rename(columns="{} given".format).reset_index()


def _swap(equal_share: pd.DataFrame) -> pd.DataFrame:
    medians = equal_share[equal_share.concept == MEDIAN]
    columns = {
        "halfway": (KLS[0], LEVELS[0]),
        "80% of the way": (KLS[0], LEVELS[1]),
        "halfway, all regular pairs listed": (KLS[1], LEVELS[0]),
    }
    table = {"model": medians.model.unique().tolist()}
    for name, (kl, level) in columns.items():
        own = medians[(medians.kl == kl) & (medians.level == level)]
        table[name] = list(map(_ratio, own.ratio, own.ratio_low, own.ratio_high))
    return pd.DataFrame(table)


def _ceilings(curves: pd.DataFrame, equal_share: pd.DataFrame) -> pd.DataFrame:
    highest = curves.sort_values("share").groupby(["concept", "model", "method"]).last()
    medians = highest.groupby(["concept", "method"])[["share", "repetition"]].median().unstack()
    halfway = equal_share[(equal_share.kl == KLS[0]) & (equal_share.level == LEVELS[0])]
    table = pd.DataFrame({"KL ratio, halfway": halfway.groupby("concept").ratio.median()})
    table = table.map("{:.2f}".format)
    for method, name in (("unedited", "unedited"), ("swap", "`swap`"), ("metric", "`metric`")):
        both = medians.share[method], medians.repetition[method]
        table[name] = both[0].combine(both[1], "{:.2f} ({:.2f})".format)
    return table.loc[list(NAMES)].rename(index=NAMES).reset_index()


def _found_share(sentiment: pd.DataFrame, directions: pd.DataFrame) -> pd.DataFrame:
    eight = directions[directions.given == protocol.TEXT_PAIRS]
    shown = eight[eight.concept.isin(["verb - Ving", "noun - plural", "male - female"])]
    rows = pd.concat([sentiment, shown]).query("method == 'metric'")
    rows["off_target"] = rows.off_target_kl / rows.kl
    medians = rows.groupby("concept", sort=False)[["off_target", "found_share"]].median()
    names = {"off_target": "`off_target_kl` / `kl`", "found_share": "`found_share`"}
    return medians.map("{:.0%}".format).rename(columns=names).reset_index()


def for_the_manual(results: dict[str, pd.DataFrame]) -> dict[str, pd.DataFrame]:
    return {
        "search": _search(results["inflections"]),
        "meaningless": _meaningless(results["meaningless"]),
        "directions": _directions(results["directions"]),
        "swap": _swap(results["equal_share"]),
        "ceilings": _ceilings(results["curves"], results["equal_share"]),
        "found share": _found_share(results["sentiment"], results["directions"]),
    }
