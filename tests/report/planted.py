"""Real results from a tiny model whose head has concepts planted in it."""

from contextlib import contextmanager, nullcontext
from functools import cache

import torch

from geomhooks import Clamp, Experiment
from tests import tiny

SPECIAL_NAMES = [
    "<script>alert(1)</script>",
    "$x$ $\\bad$",
    "[red] =1+1",
    "_hidden",
    "two\nlines",
    "性别 हिंदी عربي",
]


def pairs(index, count=12):
    """Returns the token IDs of the first `count` pairs in block `index`."""
    start = 40 + 24 * index
    return [(start + 2 * i, start + 2 * i + 1) for i in range(count)]


def run_experiment(concepts, planted_count=None, contexts=16, edits=lambda model: {}, **options):
    """The first `planted_count` blocks of pairs each share a direction. The rest are noise."""
    model = tiny.model("llama", vocab_size=200 + 24 * len(concepts))
    head, generator = model.lm_head.weight.data, torch.Generator().manual_seed(0)
    for index in range(len(concepts) if planted_count is None else planted_count):
        lo, hi = torch.tensor(pairs(index)).T
        direction, noise = (torch.randn(n, 32, generator=generator) for n in (1, 12))
        head[hi] = head[lo] + 0.2 * direction + 0.1 * noise
    head *= torch.logspace(-0.7, 0.3, 32)  # Skewed, so that the metric matters.
    if isinstance(contexts, int):
        contexts = torch.randint(3, 40, (contexts, 5), generator=generator).tolist()
    return Experiment(concepts, contexts, edits=edits(model), **options).run(model)


@cache
def run_standard():
    return run_experiment(
        {"first": pairs(0), "second": pairs(1), "noise": pairs(2)}, planted_count=2
    )


@contextmanager
def add_to_output(module, vector):
    with module.register_forward_hook(lambda _, __, out: out + vector.to(out)):
        yield


def create_custom_edits(model):
    return {
        "half-way": lambda concept, shift: Clamp(concept, shift, 0.5),
        "idle": lambda concept, shift: nullcontext(),
        "broken": lambda concept, shift: add_to_output(
            model.model.layers[0].mlp, torch.tensor(torch.nan)
        ),
    }


@cache
def run_mixed_methods():
    """Candidates of every kind, on a planted concept, a small one and noise."""
    return run_experiment(
        {"real": pairs(0), "four": pairs(1, 4), "noise": pairs(2)},
        planted_count=2,
        contexts=48,
        shifts=[2],
        folds=3,
        methods=["unedited", "metric", "clamp", "raw", "random", "shuffled", "rotated"],
        interventions={
            "faint": lambda concept: concept.intervention(1e-6),
            "backwards": lambda concept: concept.intervention(-1),
            "absent": {},
        },
        edits=create_custom_edits,
    )


@cache
def run_special_names():
    """Names that need escaping, shifts of both signs, and concepts with few held-out pairs."""
    concepts = {name: pairs(n, (12, 12, 12, 12, 2, 1)[n]) for n, name in enumerate(SPECIAL_NAMES)}
    concepts[SPECIAL_NAMES[0]].append((7, 7))
    return run_experiment(
        concepts,
        shifts=(2, -1, 1),
        screen=True,
        interventions={
            name: lambda c: c.intervention(0.5)
            for name in (SPECIAL_NAMES[0], SPECIAL_NAMES[1], SPECIAL_NAMES[3])
        },
        quadruples={SPECIAL_NAMES[1]: [(*pairs(1)[0], *pairs(1)[1])]},
    )
