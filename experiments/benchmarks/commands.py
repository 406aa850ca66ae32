"""Whole commands, from start to exit, with the models already downloaded."""

import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from experiments.benchmarks.timing import Row, race
from geomhooks import builtin_contexts

# Each command, and how often it is timed.
ROUNDS = {
    "--version": 3,
    "--help": 3,
    "demo": 3,
    "run": 3,
    "report results": 3,
    "steer openai-community/gpt2 --concept gender --prompt 'Long live the'": 3,
    "expand openai-community/gpt2 --concept gender": 1,  # It never replaces its file.
    "objectives dslim/bert-base-NER --overwrite": 3,
    "objectives dslim/bert-base-NER --texts contexts.txt --overwrite": 1,
}


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "contexts.txt").write_text("\n".join(builtin_contexts()), "utf-8")
        for line, rounds in ROUNDS.items():
            words = [sys.executable, "-m", "geomhooks", *shlex.split(line)]
            job = partial(subprocess.run, words, cwd=folder, check=True, capture_output=True)
            yield {"command": f"`geomhooks {line}`", "seconds": race({line: job}, rounds)[line]}
