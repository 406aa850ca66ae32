"""A short version on one model, and the tolerances within which it must repeat."""

from pathlib import Path

import pandas as pd
import torch

from experiments.reproduction.steering import compared
from experiments.reproduction.study import Study

MODEL = "EleutherAI/pythia-70m"
SEEDS = range(1, 9)


def figures(study: Study, seed: int = 0, dtype: str = "float32") -> pd.Series:
    """Medians over concepts for the metric."""
    results = study.light(seed=seed).run(study.load(getattr(torch, dtype)), study.tokenizer)
    table = compared(results).query("method == 'metric'")
    return table[["change", "off_target", "off_target_kl", "off_target_kl_vs_raw"]].median()


def tolerances(folder: Path) -> pd.DataFrame:
    """Relative tolerances: three times the largest deviation that each source of spread caused."""
    study, threads = Study(MODEL, folder), torch.get_num_threads()
    value = figures(study)
    torch.set_num_threads(1 if threads > 1 else 2)
    rounding = [figures(study)]
    torch.set_num_threads(threads)
    runs = {
        "threads and float64": [*rounding, figures(study, dtype="float64")],
        "bfloat16": [figures(study, dtype="bfloat16")],
        "seeds": [figures(study, seed) for seed in SEEDS],
    }
    # Runs that agree to the last bit here need not on another processor.
    spread = {
        k: (3 * (pd.DataFrame(v) / value - 1).abs().max()).clip(lower=1e-5) for k, v in runs.items()
    }
    return pd.DataFrame({"value": value, **spread}).rename_axis("figure").reset_index()
