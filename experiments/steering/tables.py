"""The benchmark's tables of figures. Texts come from a `Bench`, which makes each only once."""

from collections.abc import Iterator
from typing import Any

from experiments.steering import protocol, scores
from experiments.steering.bench import Bench
from experiments.steering.methods import GUIDE, MEANS, STEER, Condition
from experiments.steering.protocol import REPORTED_PROMPTS, SIDES
from experiments.steering.tuning import Search

Rows = Iterator[dict[str, Any]]
# For each target, each method's chosen condition.
Chosen = dict[int, dict[str, Condition]]
SAMPLE_COUNT = 8


def _list_conditions(chosen: Chosen) -> Iterator[tuple[int, Condition, dict[str, str]]]:
    """Each reported target and condition, with its labels. The last `Guide` has no sampler aids."""
    for target, tuned in chosen.items():
        for condition in (Condition(), *tuned.values(), Condition(GUIDE, target * protocol.SHIFT)):
            yield target, condition, _get_labels(target, condition)


def _get_labels(target: int, condition: Condition) -> dict[str, str]:
    return {"target": SIDES[target], "method": condition.method, "settings": condition.settings()}


def tabulate_sentiment(bench: Bench, chosen: Chosen) -> Rows:
    unedited = bench.texts(REPORTED_PROMPTS, Condition())
    for target, condition, labels in _list_conditions(chosen):
        texts = bench.texts(REPORTED_PROMPTS, condition)
        within_limits = scores.relative(texts, unedited).within_limits()
        yield (
            labels
            | scores.with_intervals(texts, unedited, target)
            | {"within_limits": within_limits}
        )


def tabulate_misses(bench: Bench, chosen: Chosen) -> Rows:
    """`Guide` against whichever baseline did better on the reported prompts."""
    for target, tuned in chosen.items():
        hits = {m: scores.hits(bench.texts(REPORTED_PROMPTS, c), target) for m, c in tuned.items()}
        best = STEER if hits[STEER].sum() > hits[MEANS].sum() else MEANS
        ratio, low, high = scores.miss_ratio(hits[GUIDE], hits[best])
        yield {"target": SIDES[target], "baseline": best, "ratio": ratio, "low": low, "high": high}


def tabulate_samples(bench: Bench, chosen: Chosen) -> Rows:
    """The first continuations. Their prompts are not ours to commit, so they are numbered."""
    first = REPORTED_PROMPTS.read(bench.reference)[:SAMPLE_COUNT]
    for _, condition, labels in _list_conditions(chosen):
        found = bench.texts(REPORTED_PROMPTS, condition).set_index("prompt").loc[first]
        for number, row in enumerate(found.itertuples(), REPORTED_PROMPTS.start):
            yield labels | {"prompt": number, "text": row.text, "log_odds": row.log_odds}


def tabulate_trials(*searches: Search) -> Rows:
    for search in searches:
        for condition, trial in search.trials.items():
            ratios = {f"{name}_ratio": value for name, value in trial.fluency._asdict().items()}
            yield _get_labels(search.target, condition) | {"on_target": trial.on_target} | ratios
