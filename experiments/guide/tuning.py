"""A coordinate search for the parameters of `Guide`, over all tasks at once."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pandas as pd

from experiments.guide.tasks import Task
from experiments.steering import scores
from geomhooks.hooks.guide import GuideParameters

# Where the search starts. Four trials by hand on the same tasks chose it, and the rule's form.
START = GuideParameters(
    z_threshold=2.0,
    boost=18.0,
    suppression=4.0,
    min_probability=3e-4,
    feedback=1.0,
    half_life=6.0,
)
# What each step multiplies or divides a parameter by. `max_confidence` is a guarantee and stays.
STEP_FACTORS = {
    "min_probability": 3.0,
    "z_threshold": 1.25,
    "feedback": 2.0,
    "half_life": 2.0,
    "boost": 1.5,
    "suppression": 2.0,
}
ROUND_COUNT = 2
# A smaller gain is about the noise between two settings, which share their random numbers.
MIN_GAIN = 0.01
# As multiples of the unedited model's figures, in the geometric mean over the tasks.
LIMITS = scores.Fluency(perplexity=1.1, repetition=1.0, diversity=0.95)
PENALTY_WEIGHT = 2.0

Trial = dict[str, Any]


def run_trial(tasks: Sequence[Task], parameters: GuideParameters) -> Trial:
    """The objective is the share of texts on target, less a penalty for passing the limits."""
    tables = [task.generate(parameters) for task in tasks]
    ratios = [scores.relative(t, task.unedited) for t, task in zip(tables, tasks, strict=True)]
    fluency = scores.Fluency(*np.exp(np.log(ratios).mean(0)))
    excess = np.log(np.divide(fluency, LIMITS)) * [1, 1, -1]
    by_task = pd.concat(tables).groupby("task", sort=False).on_target.mean()
    objective = by_task.mean() - PENALTY_WEIGHT * excess.clip(min=0).sum()
    trial = asdict(parameters) | {"objective": objective, "on_target": by_task.mean()}
    trial |= fluency._asdict()
    print({name: round(float(value), 5) for name, value in trial.items()}, file=sys.stderr)
    return trial | by_task.to_dict()


def search(evaluate: Callable[[GuideParameters], Trial]) -> tuple[GuideParameters, pd.DataFrame]:
    """The best parameters, and every trial in the order in which it ran."""
    best, trials = START, {START: evaluate(START)}
    for name, factor in ROUND_COUNT * list(STEP_FACTORS.items()):
        for step in (1 / factor, factor):
            candidate = replace(best, **{name: float(f"{getattr(best, name) * step:.3g}")})
            if candidate not in trials:
                trials[candidate] = evaluate(candidate)
            if trials[candidate]["objective"] > trials[best]["objective"] + MIN_GAIN:
                best = candidate
                break
    return best, pd.DataFrame(trials.values())
