"""How often the intervals about generated text hold the value of a much larger set of prompts."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from experiments.benchmarks.timing import Row
from geomhooks import Experiment, builtin_concepts, builtin_contexts
from geomhooks.experiment.generation.metrics import Estimator
from geomhooks.models.loading import load_model
from geomhooks.stats.bootstrap import draw_weights

SIZES, SAMPLES, NEW_TOKENS = (20, 100), 200, 16


def population() -> pd.DataFrame:
    """Every built-in context, continued under an edit that stays fluent and one that does not."""
    model, tokenizer = load_model("HuggingFaceTB/SmolLM2-135M", None, "auto", "float32")
    past = {"past": builtin_concepts()["past"]}
    methods = ["guide", "metric"]
    experiment = Experiment(past, builtin_contexts(), methods=methods, shifts=[8], screen=True)
    scorers = {"scorer": lambda texts: [" was" in text for text in texts]}
    return experiment.generate(model, tokenizer, new_tokens=NEW_TOKENS, scorers=scorers).texts


def estimates(texts: pd.DataFrame, picked: np.ndarray, seed: int) -> dict[tuple[str, str], list]:
    """By edit and column, the estimate and its bounds from the picked prompts."""
    numbers = range(len(picked))
    estimator = Estimator(draw_weights(seed, numbers), seed, NEW_TOKENS)
    edits = {m: own.iloc[picked].assign(prompt_id=numbers) for m, own in texts.groupby("method")}
    unedited = edits.pop("unedited")
    return {
        (method, column): bounds.tolist()
        for method, edited in edits.items()
        for column, bounds in estimator.estimate(edited, unedited).items()
    }


def coverage(texts: pd.DataFrame, prompts: int) -> pd.Series:
    """By column, the share of intervals that hold the population's value, of those given."""
    total, rng, cases = (texts.method == "unedited").sum(), np.random.default_rng(0), []
    truth = estimates(texts, np.arange(total), 0)
    # Sampling without replacement comes closer to the whole than fresh prompts would.
    widen = (1 - prompts / total) ** -0.5
    for seed in range(SAMPLES):
        found = estimates(texts, rng.choice(total, prompts, replace=False), seed)
        for (method, column), (estimate, low, high) in found.items():
            if not np.isnan(low):
                target = estimate + widen * (truth[method, column][0] - estimate)
                cases.append({"column": column, "holds": low <= target <= high})
    return pd.DataFrame(cases).groupby("column", sort=False).holds.mean()


def rows() -> Iterator[Row]:
    texts = population()
    table = pd.DataFrame({f"{size} prompts (%)": 100 * coverage(texts, size) for size in SIZES})
    yield from table.reset_index().to_dict("records")
