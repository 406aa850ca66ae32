"""What the benchmarks share."""

import multiprocessing
import re
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch

from geomhooks import attach, builtin_contexts

Row = dict[str, Any]


def race(entrants: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Each entrant's median seconds. They alternate, so that drift affects all alike."""
    times: dict[str, list[float]] = {name: [] for name in entrants}
    for _ in range(rounds):
        for name, job in entrants.items():
            start = time.perf_counter()
            job()
            times[name].append(time.perf_counter() - start)
    return {name: median(seconds) for name, seconds in times.items()}


def added_to_a_step(model: Any, hook: Any, past: int = 16) -> tuple[float, float]:
    """The median seconds that the hook adds to a decode step, and those of a bare step."""
    ids = torch.arange(past + 1)[None]
    bare_cache = model(ids[:, :-1]).past_key_values
    with attach(model, hook):  # Guide keeps the text with the cache.
        hooked_cache = model(ids[:, :-1]).past_key_values

    def step(cache: Any) -> None:
        model(ids[:, -1:], past_key_values=cache)
        cache.crop(-1)

    bare, added = [], []
    for _ in range(300):
        bare.append(race({"": lambda: step(bare_cache)}, 3)[""])
        with attach(model, hook):
            added.append(race({"": lambda: step(hooked_cache)}, 3)[""] - bare[-1])
    return median(added), median(bare)


def memory(field: str) -> float:
    """This process's resident gigabytes on Linux: VmRSS now, or VmHWM at the peak."""
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024e-9


def apart(job: Callable[..., Row], *arguments: object) -> Row:
    """Runs `job` in a new process, whose peak memory is then its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(job, *arguments).result()


def contexts(tokenizer: Any, count: int, length: int = 24) -> list[list[int]]:
    """Distinct contexts of equal length: the ends of random runs of the built-in ones."""
    rng, texts = np.random.default_rng(0), builtin_contexts()
    runs = [". ".join(rng.choice(texts, 6)) for _ in range(count)]
    return [ids[-length:] for ids in tokenizer(runs, add_special_tokens=False).input_ids]
