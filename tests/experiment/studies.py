"""Three small experiments on a tiny real model, and their inputs as plain NumPy arrays.

Between them they take every route through the tables. Only random choices are read back from the
results: which pairs share a fold, and the vectors that the controls drew.
"""

import re
from dataclasses import dataclass, field
from functools import cache, cached_property

import numpy as np
import torch

from geomhooks import Experiment, RepresentationGeometry, Steer
from tests import tiny

WIDTH, VOCAB = 8, 200


def block(start, count):
    return [(i, i + 1) for i in range(start, start + 2 * count, 2)]


# Some pairs are linked, token 70 is both a lo and a hi, and token 12 is in two concepts.
CROSSED = [*block(10, 27), (10, 70), (70, 71)]
GIVEN, GIVEN_HELD_OUT = block(72, 7), [*block(86, 9), (86, 104), (12, 105)]
NOISE, NOISE_HELD_OUT = block(106, 5), block(116, 10)
FEW = block(136, 4)
PLANTED = [CROSSED, GIVEN + GIVEN_HELD_OUT, FEW]
CONTEXTS = [np.random.default_rng(i).integers(4, VOCAB, 1 + i % 3).tolist() for i in range(24)]
CONTEXTS.append(CONTEXTS[0])  # Identical contexts are one unit of evidence.


@cache
def model():
    """Its head has a bias, skewed axes, a mean far from 0, and three concepts."""
    options = {"hidden_size": WIDTH, "num_attention_heads": 2, "vocab_size": VOCAB}
    hf, rng = (
        tiny.model("phi", head_dim=4, num_key_value_heads=2, **options).double(),
        np.random.default_rng(0),
    )
    head = rng.normal(0, 0.6, (VOCAB, WIDTH))
    for pairs in PLANTED:
        direction = rng.normal(0, 0.5, WIDTH)
        for lo, hi in pairs:
            head[hi] = head[lo] + direction + rng.normal(0, 0.3, WIDTH)
    rotation = np.linalg.qr(rng.normal(size=(WIDTH, WIDTH))).Q
    hf.lm_head.weight.data = torch.tensor(head * np.geomspace(0.3, 2.5, WIDTH) @ rotation + 1)
    return hf


@cache
def last_hidden_state(context):
    with torch.no_grad():
        return model().model(torch.tensor([context])).last_hidden_state[0, -1].numpy()


def ids(spelled):
    return [int(number) for number in re.findall(r"<id (\d+)>", spelled)]


@dataclass(frozen=True, eq=False)
class Study:
    concepts: dict
    methods: tuple
    contexts: list
    shifts: tuple
    held_out: dict = field(default_factory=dict)
    quadruples: dict = field(default_factory=dict)
    # Unusable pairs, by concept, each with words of its reason. They come after the others.
    unusable: dict = field(default_factory=dict)
    draws: int = 1
    goal: float = 2.0
    seed: int = 0
    ridge: float | None = None
    population: range = range(VOCAB)

    @cached_property
    def geometry(self):
        return RepresentationGeometry.from_hf(model(), ridge=self.ridge, tokens=self.population)

    def run(self, **changes):
        vectors = {"mine": {"given": self.geometry.intervention(self.mine)}}
        edits = {"curved": lambda concept, s: Steer(concept.intervention(s * abs(s) / 5))}
        options = {
            "held_out": self.held_out,
            "methods": self.methods,
            "interventions": {name: vectors[name] for name in self.methods if name in vectors},
            "edits": {name: edits[name] for name in self.methods if name in edits},
            "shifts": self.shifts,
            "quadruples": self.quadruples,
            "draws": self.draws,
            "matched_effect": self.goal,
            "seed": self.seed,
        }
        concepts = {
            name: [*pairs, *self.unusable.get(name, ())] for name, pairs in self.concepts.items()
        }
        experiment = Experiment(concepts, self.contexts, folds=3, screen=True, **options | changes)
        return experiment.run(model(), geometry=self.geometry)

    @cached_property
    def results(self):
        return self.run()

    @cached_property
    def weight(self):
        return model().lm_head.weight.detach().numpy()

    @cached_property
    def bias(self):
        return model().lm_head.bias.detach().numpy()

    @cached_property
    def h(self):
        return np.array([last_hidden_state(tuple(context)) for context in self.contexts])

    @cached_property
    def logits(self):
        return self.h @ self.weight.T + self.bias

    @cached_property
    def mine(self):
        """A user's own vector, in units of its own."""
        return self.differences(GIVEN[:2]).mean(0) / 40

    @cached_property
    def metric(self):
        covariance = np.cov(self.weight[self.population].T, bias=True)
        return covariance + (self.ridge or 0) * np.eye(WIDTH)

    def differences(self, pairs):
        return np.array([self.weight[hi] - self.weight[lo] for lo, hi in pairs])

    def all_pairs(self, concept):
        return self.concepts[concept] + self.held_out.get(concept, [])

    @cached_property
    def folds(self):
        """For each concept, a list of (training pairs, held-out pairs)."""
        table, folds = self.results.pairs, {}
        for concept, pairs in self.concepts.items():
            rows = table[table.concept == concept]
            tests = [
                sorted({tuple(ids(lo + hi)) for lo, hi in zip(own.lo, own.hi, strict=True)})
                for _, own in rows.groupby("fold")
            ]
            if concept in self.held_out:
                tests = [sorted(self.held_out[concept])]
            folds[concept] = [(sorted(set(pairs) - set(test)), test) for test in tests or [[]]]
        return folds

    @cached_property
    def _pairs_tables(self):
        """By the number of draws. A further draw leaves the earlier ones as they were."""
        controls = [name for name in self.methods if name in ("random", "shuffled", "rotated")]
        options = {"methods": controls, "shifts": [1], "interventions": {}, "edits": {}}
        fewer = [self.run(draws=draws, **options) for draws in range(1, self.draws)]
        return [results.pairs for results in (*fewer, self.results)]

    @cache  # noqa: B019 (the three studies are never freed)
    def drawn(self, concept, method, fold):
        """A control's vectors. A fold holds out more pairs than the model has dimensions."""
        differences, sums = self.differences(self.folds[concept][fold][1]), [np.zeros(WIDTH)]
        for draws, table in enumerate(self._pairs_tables, 1):
            is_own = (table.concept == concept) & (table.method == method) & (table.fold == fold)
            mean, (residual,), *_ = np.linalg.lstsq(differences, table.change[is_own])
            assert residual < 1e-18
            sums.append(draws * mean)
        return np.diff(sums, axis=0)


STUDIES = {
    "usual": Study(
        concepts={"crossed": CROSSED, "given": GIVEN, "noise": NOISE},
        held_out={"given": GIVEN_HELD_OUT, "noise": NOISE_HELD_OUT},
        methods=("unedited", "noop", "metric", "raw", "random", "shuffled", "clamp", "mine"),
        contexts=CONTEXTS,
        shifts=(0.5, 3.0),
        quadruples={"crossed": [(10, 11, 14, 15), (150, 151, 152, 153)]},
        draws=3,
    ),
    "another metric": Study(
        concepts={"given": GIVEN, "crossed": CROSSED},
        held_out={"given": GIVEN_HELD_OUT},
        methods=("raw", "curved", "metric", "rotated", "random"),
        contexts=CONTEXTS[4:14],
        shifts=(-2.0, 0.7),
        quadruples={"given": [(72, 73, 86, 87)]},
        goal=1.2,
        seed=5,
        ridge=0.05,
        population=range(10, 64),
    ),
    "too little": Study(
        concepts={"few": FEW, "chain": [(150, 151), (151, 152)], "given": GIVEN},
        held_out={"given": GIVEN_HELD_OUT[:3]},
        unusable={"few": {(7, 7): "same token", (137, 136): "reversed duplicate of pair 0"}},
        methods=("raw", "unedited"),
        contexts=[*CONTEXTS[:2], list(range(4, 49))],
        shifts=(2.0,),
    ),
}
