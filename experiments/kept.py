"""Keeps each finished table of a long study, so that a stopped run resumes."""

import hashlib
import sys
import time
from collections.abc import Callable, Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd


def kept(
    work: Path, scripts: Iterable[Path], label: str, measure: Callable[[], Iterable[Any]]
) -> pd.DataFrame:
    """Measures once. A table is reused only for the same scripts, versions and label."""
    code = "".join(script.read_text("utf-8") for script in scripts)
    versions = [version(package) for package in ("geomhooks", "torch", "transformers")]
    path = work / f"{hashlib.sha256(f'{code}{versions}{label}'.encode()).hexdigest()[:24]}.parquet"
    if not path.exists():
        start = time.perf_counter()
        work.mkdir(parents=True, exist_ok=True)
        pd.DataFrame(measure()).to_parquet(path.with_suffix(".part"))
        path.with_suffix(".part").replace(path)
        print(f"{label}: {time.perf_counter() - start:.0f} s", file=sys.stderr)
    return pd.read_parquet(path)
