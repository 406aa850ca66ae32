"""The columns by their definitions, in NumPy and SciPy. Nothing here calls geomhooks."""

from decimal import Decimal, localcontext
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax, rel_entr, softmax

CONTROLS = ("random", "shuffled", "rotated")


def merged(pairs):
    groups = []
    for pair in map(set, pairs):
        touching = [group for group in groups if group & pair]
        groups = [group for group in groups if not group & pair] + [pair.union(*touching)]
    return [sorted(group) for group in groups]


def columns(logits, change, pairs, held_out):
    """In plain float64."""
    before, after = log_softmax(logits), log_softmax(logits + change)
    groups = merged(pairs)
    alone = np.setdiff1d(np.arange(len(logits)), np.concatenate(groups))
    log_sum = np.logaddexp.reduce  # On a few numbers, SciPy's logsumexp is many times slower.
    p, q = (np.r_[x[alone], [log_sum(x[group]) for group in groups]] for x in (before, after))
    lo, hi = (sorted(set(side)) for side in zip(*held_out, strict=True))
    return [
        np.exp(before) @ (before - after),
        np.exp(p) @ (p - q),
        np.exp(log_sum(after[hi]) - log_sum(after[lo + hi])),
        np.exp(after[sorted({*lo, *hi})]).sum(),
        float(before.argmax() != after.argmax()),
    ]


def compute_exact_kls(logits, change, pairs):
    """With 80 digits, where float64's own definition loses a small KL to cancellation."""
    with localcontext(prec=80):
        p = [Decimal(x).exp() for x in logits]
        q = [x * Decimal(s).exp() for x, s in zip(p, change, strict=True)]
        singles = [[i] for i in range(len(p))]
        groups = merged([*pairs, *singles])

        def kl(outcomes):
            a, b = ([sum(x[i] for i in group) for group in outcomes] for x in (p, q))
            total, scale = sum(a), sum(b) / sum(a)
            return float(sum(x * (x / y * scale).ln() for x, y in zip(a, b, strict=True)) / total)

        return [kl(singles), kl(groups)]


def get_tokens(pairs):
    return {token for pair in pairs for token in pair}


def get_unit_indices(pairs, among):
    """For each of `pairs`, the number of its group of linked pairs `among` a concept's."""
    groups = merged(among)
    return np.array([next(n for n, g in enumerate(groups) if lo in g) for lo, _ in pairs], int)


def compute_unit_vectors(study, concept, method, train, fold=None):
    """The method's vectors at a shift of 1."""
    g = study.differences(train).mean(0)
    if method in ("unedited", "noop"):
        return [0 * g]
    if method == "mine":
        return [study.mine]
    if method == "raw":
        return [g / (g @ g)]
    if method in CONTROLS:
        return study.drawn(concept, method, fold)
    dual = np.linalg.solve(study.metric, g)
    return [dual / (g @ dual)]


def logit_changes(study, concept, method, train, shift, fold=None):
    """For each of the method's vectors, a matrix [context, token]."""
    amounts = np.full(len(study.h), shift * abs(shift) / 5 if method == "curved" else shift)
    if method == "clamp":
        lo, hi = np.transpose(train)
        amounts = shift - (study.logits[:, hi] - study.logits[:, lo]).mean(1)
    vectors = compute_unit_vectors(study, concept, method, train, fold)
    return [np.outer(amounts, study.weight @ vector) for vector in vectors]


class Condition(NamedTuple):
    train: list
    test: list
    change: np.ndarray  # [context, token]


class Gaps(NamedTuple):
    """What a cell's conditions do to one concept's pairs."""

    pairs: list
    changes: np.ndarray  # [condition, context, pair], 0 where the pair does not count
    counts: np.ndarray  # [condition, pair]

    @property
    def sums(self):
        return self.changes.mean(1).sum(1)

    @property
    def mean(self):
        return self.sums.sum() / self.counts.sum() if self.counts.any() else np.nan

    @property
    def mean_size(self):
        return abs(self.sums).sum() / self.counts.sum()


class Cell:
    """One method on one concept at one shift: a condition for each fold and draw."""

    def __init__(self, study, concept, method, shift):
        self.study, self.concept, self.method, self.shift = study, concept, method, shift
        self.by_fold = [
            [
                Condition(*pairs, c)
                for c in logit_changes(study, concept, method, pairs[0], shift, n)
            ]
            for n, pairs in enumerate(study.folds[concept])
        ]
        self.conditions = [condition for fold in self.by_fold for condition in fold]

    def gaps(self, concept):
        """A pair counts if it shares no token with those that built the edit."""
        pairs = self.study.held_out.get(concept, self.study.concepts[concept])
        lo, hi = np.transpose(pairs)
        source_tokens = [get_tokens(condition.train) for condition in self.conditions]
        counts = np.array([[seen.isdisjoint(pair) for pair in pairs] for seen in source_tokens])
        changes = np.array([c.change[:, hi] - c.change[:, lo] for c in self.conditions])
        return Gaps(pairs, changes * counts[:, None], counts)

    @property
    def others(self):
        others = (other for other in self.study.concepts if other != self.concept)
        return [other for other in others if self.gaps(other).counts.any()]

    @cached_property
    def target(self):
        return self.gaps(self.concept).mean

    @property
    def off_target(self):
        return np.mean([self.gaps(other).mean_size for other in self.others])

    @property
    def size(self):
        return np.mean([condition.change.var(1) for condition in self.conditions]) ** 0.5

    def _under(self, condition):
        """Each context's KLs and flip, then the held-out tokens' P(lo), P(hi) and P(either)."""
        p, q = softmax(self.study.logits, 1), softmax(self.study.logits + condition.change, 1)
        outcomes = build_outcome_matrix(tuple(self.study.all_pairs(self.concept)), p.shape[1])
        lo, hi = ({pair[end] for pair in condition.test} for end in (0, 1))
        return [
            rel_entr(p, q).sum(1),
            rel_entr(p @ outcomes, q @ outcomes).sum(1),
            p.argmax(1) != q.argmax(1),
            *(q[:, list(side)].sum(1) if side else q[:, 0] * np.nan for side in (lo, hi, lo | hi)),
        ]

    @cached_property
    def by_context(self):
        values = np.array([[self._under(c) for c in fold] for fold in self.by_fold])
        kl, off_target_kl, flipped, lo, hi, either = np.moveaxis(values, 2, 0)
        # Each is [fold, draw, context]. The held-out tokens are those of all folds together.
        return {
            "kl": kl.mean((0, 1)),
            "off_target_kl": off_target_kl.mean((0, 1)),
            "target_ratio": (hi.sum(0) / (lo + hi).sum(0)).mean(0),
            "mass": either.sum(0).mean(0),
            "flip_rate": flipped.mean((0, 1)),
        }


@cache
def build_outcome_matrix(pairs, vocab):
    """[token, outcome]: each group of linked pairs is one outcome, and so is any other token."""
    first = {token: group[0] for group in merged(pairs) for token in group}
    return np.eye(vocab)[[first.get(token, token) for token in range(vocab)]]


def agreement(study, concept, signs):
    """For each row of `signs` (one a pair), how far the held-out pairs lean the training way."""
    pairs = study.all_pairs(concept)
    differences, total = study.differences(pairs), 0
    products = differences @ np.linalg.solve(study.metric, differences.T)
    for train, test in study.folds[concept]:
        built, tested = ([pairs.index(pair) for pair in side] for side in (train, test))
        carried = signs[:, built] @ products[np.ix_(built, tested)] / len(built)
        total = total + (carried * signs[:, tested]).sum(1)
    return total


def random_concepts(weight, pairs, draws, rng):
    """The mean differences of concepts made of different random tokens."""
    tokens = rng.random((draws, len(weight))).argsort(1)
    return (weight[tokens[:, :pairs]] - weight[tokens[:, pairs : 2 * pairs]]).mean(1)


def cosines(a, b, inner):
    """Of each row of `a` with the same row of `b`, under the matrix `inner`."""

    def product(x, y):
        return (x @ inner * y).sum(-1)

    return product(a, b) / np.sqrt(product(a, a) * product(b, b))
