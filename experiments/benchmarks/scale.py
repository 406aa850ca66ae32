"""Time and peak memory as the number of contexts grows."""

from collections.abc import Iterator

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from experiments.benchmarks.sweep import SETTINGS
from experiments.benchmarks.timing import Row, apart, contexts, memory, race
from geomhooks import Experiment, builtin_concepts

MODEL = "EleutherAI/pythia-70m"


def measure(count: int) -> Row:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    experiment = Experiment(builtin_concepts(), contexts(tokenizer, count), **SETTINGS)
    seconds = race({"run": lambda: experiment.run(model, tokenizer)}, 1)["run"]
    return {
        "contexts": f"{count:,}",
        "seconds": seconds,
        "ms a context": 1e3 * seconds / count,
        "peak memory (GB)": memory("VmHWM"),
    }


def rows() -> Iterator[Row]:
    return (apart(measure, count) for count in (2_000, 20_000))
