"""Peak memory of a fit at Llama-3-8B's size, on generated bfloat16 weights."""

from collections.abc import Iterator

import torch

from experiments.benchmarks.fit import recipe
from experiments.benchmarks.timing import Row, apart, memory, race
from geomhooks import RepresentationGeometry


def measure(way: str) -> Row:
    weight = torch.empty(128_256, 4096, dtype=torch.bfloat16).normal_(
        generator=torch.manual_seed(0)
    )
    jobs = {
        "`fit`": lambda: RepresentationGeometry.fit(weight.T),
        "recipe in float64": lambda: recipe(weight, torch.float64),
    }
    before, seconds = memory("VmRSS"), race({way: jobs[way]}, 1)[way]
    return {"": way, "seconds": seconds, "peak beyond the input (GB)": memory("VmHWM") - before}


def rows() -> Iterator[Row]:
    return (apart(measure, way) for way in ("`fit`", "recipe in float64"))
