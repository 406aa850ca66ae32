"""The search of the vocabulary for a concept's other pairs. docs/benchmarks.md evaluates it.

All vectors here are whitened. The candidates are the tokens at the two ends of the direction, and
an edge joins a low candidate to a high one that is similar in every other way. Each iteration:

1. scores the edges along the direction, and matches the tokens greedily;
2. keeps the matched edges that are stronger than those along a random direction (the null);
3. fits the direction again, to the given pairs and those edges.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from einops import einsum, rearrange, repeat
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import cosine_similarity, linear, normalize

from geomhooks.core.concepts import compute_agreement, get_chance_cosine
from geomhooks.core.metric import Metric
from geomhooks.core.serialization import hash_tensors
from geomhooks.core.tensors import compute_centred_logits, iter_row_chunks

NO_PAIRS_FOUND_ADVICE = (
    "The search works best where the two words of a pair differ in one way only, as in walk and "
    "walked. You can still steer with the given pairs."
)
_DISSIMILAR_TOKENS = "the two tokens of a given pair are mostly no more alike than random tokens"
_NOT_SIGNIFICANT = "the best candidates fit it no better than they would fit a random direction"
_DIFFERENT_CONCEPT = "the pairs along its direction have too little in common with the given ones"

_ROW_BATCH_SIZE = 512
_MIN_CANDIDATES, _MAX_CANDIDATES = 1000, 8192  # At each end of the direction.
_EDGES_PER_CANDIDATE = 4
# A direction from a few pairs is too noisy to beat the null, so the first ones go untested.
_WARMUP_PAIR_COUNTS = (8, 16)
# For each selection of candidates, the maximum pair count of each iteration. None is no limit.
_SCHEDULE = ((32, 64, 128, 256, None, None, None), (None, None, None))

_FALSE_DISCOVERY_RATE = 0.05
# Up to a dozen chance pairs can reinforce each other, and reach twice the null's maximum. So a
# result needs either this many pairs, or one whose strength is this multiple of that maximum.
_MIN_PAIR_COUNT, _MIN_RATIO_TO_NULL = 32, 2.2
# Relative to the typical strength. Weak pairs of related concepts also beat the null.
_MIN_RELATIVE_STRENGTH = 0.25
# Relative to the typical agreement. Near-duplicate rows, such as "series" with and without a
# space, make a strong edge along any direction, but have a low agreement.
_MIN_RELATIVE_AGREEMENT = 0.5
# The given pairs' median strength, relative to that of the weakest found pair.
_MIN_GIVEN_STRENGTH = 0.5
# The strength of a token's second pair, relative to that of its first.
_MIN_SECOND_PAIR_STRENGTH = 0.8
# The total weight of the found pairs. A given pair's weight is 1.
_MAX_FOUND_WEIGHT = 24
# How far the direction moves away from competing edges, such as walk-walks beside walk-walked.
_COMPETITOR_WEIGHT = 0.6

# Every search needs the null, and an experiment repeats each fold's search.
_CACHE: WeakKeyDictionary[Metric, dict[tuple, Any]] = WeakKeyDictionary()


class SearchResult(NamedTuple):
    """The found pairs and their weights, or the `reason` why there are none."""

    pairs: tuple[tuple[int, int], ...] = ()
    weights: tuple[float, ...] = ()
    reason: str = ""


class _WhitenedRows:
    """A head's centred and whitened rows, computed on demand in float32."""

    def __init__(self, metric: Metric) -> None:
        self.metric = metric
        self._whitening = metric.eigenvectors * (metric.eigenvalues + (metric.ridge or 0)).rsqrt()
        self._linear_weight = self._whitening.T.float().contiguous()

    def __getitem__(self, tokens: Int[Tensor, "..."]) -> Float[Tensor, "... d"]:
        chunks = iter_row_chunks(self.metric.weight, rows=tokens.flatten(), size=_ROW_BATCH_SIZE)
        centred = (chunk.sub_(self.metric.mean).float() for chunk in chunks)
        rows = torch.cat([linear(chunk, self._linear_weight) for chunk in centred])
        return rows.unflatten(0, tokens.shape)

    def project(self, direction: Float[Tensor, " d"]) -> Float[Tensor, " vocab"]:
        """Every row's dot product with `direction`."""
        unwhitened = self._whitening @ direction.double()
        return compute_centred_logits(unwhitened[None], self.metric.weight, self.metric.mean)[0]


class _Edges(NamedTuple):
    """Pairs of indices into `_Candidates.tokens`, strongest first."""

    indices: Int[Tensor, "edge 2"]
    strengths: Float[Tensor, " edge"]

    def select(self, index: Tensor | slice | list[int]) -> "_Edges":
        return _Edges(self.indices[index], self.strengths[index])


class _Candidates:
    """The `count` allowed tokens at each end of a direction, and the edges between them.

    Finding the edges is the expensive step. Scoring them along a nearby direction needs no matrix
    product.
    """

    def __init__(
        self,
        rows: _WhitenedRows,
        direction: Float[Tensor, " d"],
        count: int,
        allowed: Bool[Tensor, " vocab"],
    ) -> None:
        unit, ids = normalize(direction, dim=0), allowed.nonzero()[:, 0]
        sorted_ids, count = ids[rows.project(unit)[ids].argsort()], min(count, len(ids) // 2)
        self.tokens = torch.cat([sorted_ids[:count], sorted_ids[-count:]])
        self.rows = rows[self.tokens]
        self._squared_norms = self.rows.norm(dim=-1).square()

        projections = self.rows @ unit
        residuals = torch.addr(self.rows, projections, unit, alpha=-1)
        norms = residuals.norm(dim=-1).clamp(min=1e-6)
        lo_units, hi_units = residuals.div_(norms[:, None]).split(count)
        k = min(_EDGES_PER_CANDIDATE, count)
        nearest = [linear(batch, hi_units).topk(k) for batch in lo_units.split(_ROW_BATCH_SIZE)]
        lo = repeat(torch.arange(count, device=ids.device), "lo -> (lo k)", k=k)
        hi = count + torch.cat([batch.indices for batch in nearest]).flatten()
        cosines = torch.cat([batch.values for batch in nearest]).flatten()
        self._indices = torch.stack([lo, hi], 1)
        self._products = cosines * norms[lo] * norms[hi] + projections[lo] * projections[hi]

    def score_edges(
        self,
        direction: Float[Tensor, " d"],
        fitted_pairs: Int[Tensor, "pair 2"] | None = None,
        contributions: Float[Tensor, "pair d"] | None = None,
    ) -> _Edges:
        """Every edge, with its strength along `direction`.

        Each of `fitted_pairs` has added its row of `contributions` to the direction. Its tokens
        are projected on the direction without that row, or every pair would confirm itself.
        """
        projections = self.rows @ normalize(direction, dim=0)
        unbiased = projections.clone()
        if fitted_pairs is not None and contributions is not None:
            pair, _, index = (fitted_pairs[..., None] == self.tokens).nonzero().T
            leave_one_out = normalize(direction - contributions[pair], dim=-1)
            unbiased[index] = einsum(self.rows[index], leave_one_out, "token d, token d -> token")
        by_edge = (x[self._indices] for x in (self._squared_norms, projections, unbiased))
        edges = _Edges(self._indices, _compute_strengths(self._products, *by_edge))
        return edges.select(edges.strengths.argsort(descending=True, stable=True))

    def match_greedily(self, edges: _Edges, excluded_tokens: Int[Tensor, "..."]) -> _Edges:
        """Keeps each edge that shares no token with a stronger kept one."""
        used = set(torch.isin(self.tokens, excluded_tokens).nonzero()[:, 0].tolist())
        kept = []
        lo_indices, hi_indices = edges.indices[edges.strengths > 0].T.tolist()
        for index, (lo, hi) in enumerate(zip(lo_indices, hi_indices, strict=True)):
            if lo not in used and hi not in used:
                used.update((lo, hi))
                kept.append(index)
        return edges.select(kept)

    def find_second_pairs(
        self, edges: _Edges, paired_tokens: Int[Tensor, "..."]
    ) -> Int[Tensor, "pair 2"]:
        """Strong pairs of a free token with a paired one, such as him-her beside his-her."""
        is_paired = torch.isin(self.tokens, paired_tokens).tolist()
        max_strengths: dict[int, float] = {}
        kept = []
        for index, (ends, strength) in enumerate(zip(*(x.tolist() for x in edges), strict=True)):
            free, other = sorted(ends, key=is_paired.__getitem__)
            is_best_for_free = not is_paired[free] and free not in max_strengths
            for end in ends:
                max_strengths.setdefault(end, strength)
            is_strong_for_other = strength >= _MIN_SECOND_PAIR_STRENGTH * max_strengths[other]
            if is_best_for_free and is_paired[other] and is_strong_for_other:
                kept.append(index)
        return self.tokens[edges.indices[kept]]

    def compute_competitor_gaps(self, kept: _Edges, edges: _Edges) -> Float[Tensor, "pair d"]:
        """Each kept difference minus those of the strong edges that lost a token to it, summed."""
        pair_by_token = torch.full_like(self.tokens, -1)
        pair_indices = torch.arange(len(kept.indices), device=self.tokens.device)
        pair_by_token[kept.indices] = pair_indices[:, None]
        strong = edges.indices[edges.strengths >= kept.strengths[-1]]
        # A kept edge also competes with itself, which adds zero.
        edge, end = (pair_by_token[strong] >= 0).nonzero().T
        winners = pair_by_token[strong[edge, end]]
        differences = _subtract_ends(self.rows[kept.indices])
        gaps = differences[winners] - _subtract_ends(self.rows[strong[edge]])
        return torch.zeros_like(differences).index_put_((winners,), gaps, accumulate=True)


class _DirectionFit:
    """`direction` is the sum of `given_differences` and of the `found` pairs' `contributions`."""

    def __init__(self, given: Int[Tensor, "pair 2"], differences: Float[Tensor, "pair d"]) -> None:
        self.given, self.given_differences = given, differences
        self.found, self.contributions = given[:0], differences[:0]
        self.direction = differences.sum(0)

    def match_edges(self, candidates: _Candidates) -> tuple[_Edges, _Edges]:
        """All edges along the direction, and their greedy matching."""
        edges = candidates.score_edges(self.direction, self.found, self.contributions)
        return edges, candidates.match_greedily(edges, excluded_tokens=self.given)

    def update(self, candidates: _Candidates, kept: _Edges, edges: _Edges | None = None) -> None:
        """Fits the direction to `kept`, and away from their competitors among `edges`."""
        differences = _subtract_ends(candidates.rows[kept.indices])
        # The weights are flatter than the final ones, so that the search reaches atypical pairs.
        weights = _compute_weights(self.given_differences, differences, power=0.5)
        self.found = candidates.tokens[kept.indices]
        self.contributions = weights[:, None] * differences
        if edges is not None:
            gaps = candidates.compute_competitor_gaps(kept, edges)
            self.contributions += _COMPETITOR_WEIGHT * weights.mean() * gaps
        self.direction = self.given_differences.sum(0) + self.contributions.sum(0)


@torch.no_grad()
def find_pairs(
    metric: Metric, pairs: Sequence[tuple[int, int]], allowed: Bool[Tensor, " vocab"]
) -> SearchResult:
    """Finds other pairs of the same concept as `pairs`, among the `allowed` tokens."""
    given = torch.tensor(pairs, device=allowed.device)
    key = hash_tensors({"given": given, "allowed": allowed})
    with torch.autocast(given.device.type, enabled=False):
        return _get_cached(metric, key, lambda: _run_search(_WhitenedRows(metric), given, allowed))


def _run_search(
    rows: _WhitenedRows, given: Int[Tensor, "pair 2"], allowed: Bool[Tensor, " vocab"]
) -> SearchResult:
    if allowed.sum() < 2:
        return SearchResult(reason=_NOT_SIGNIFICANT)
    given_rows = rows[given]
    # Unrelated words would find their own variants: "Jump, Provider" for "jump, provider".
    similarity = cosine_similarity(given_rows[:, 0], given_rows[:, 1], dim=-1).median()
    if similarity <= get_chance_cosine(rows.metric.basis.d_model):
        return SearchResult(reason=_DISSIMILAR_TOKENS)

    null = _get_cached(rows.metric, "null", lambda: _compute_null_strengths(rows))
    fit = _DirectionFit(given, _subtract_ends(given_rows))
    candidates = _Candidates(rows, fit.direction, _MIN_CANDIDATES, allowed)
    for pair_count in _WARMUP_PAIR_COUNTS:
        _, matched = fit.match_edges(candidates)
        fit.update(candidates, matched.select(slice(pair_count)))
    for max_pair_counts in _SCHEDULE:
        candidates = _Candidates(rows, fit.direction, _get_candidate_count(len(allowed)), allowed)
        for max_pair_count in max_pair_counts:
            edges, matched = fit.match_edges(candidates)
            kept = _select_significant(matched, null).select(slice(max_pair_count))
            if not len(kept.indices):
                return SearchResult(reason=_NOT_SIGNIFICANT)
            fit.update(candidates, kept, edges)

    exceeds_null = kept.strengths[0] >= _MIN_RATIO_TO_NULL * max(null.tolist(), default=0)
    if len(kept.indices) < _MIN_PAIR_COUNT and not exceeds_null:
        return SearchResult(reason=_NOT_SIGNIFICANT)
    # The iterations converge to some concept from any start. The given pairs must belong to it.
    projections = given_rows @ normalize(fit.contributions.sum(0), dim=0)
    products, squared_norms = given_rows.prod(1).sum(-1), given_rows.square().sum(-1)
    given_strengths = _compute_strengths(products, squared_norms, projections, projections)
    if given_strengths.median() < _MIN_GIVEN_STRENGTH * kept.strengths[-1]:
        return SearchResult(reason=_DIFFERENT_CONCEPT)

    strong_edges = edges.select(edges.strengths >= _compute_typical_value(kept.strengths))
    second_pairs = candidates.find_second_pairs(strong_edges, torch.cat([given, fit.found]))
    return _rank_pairs(rows, torch.cat([fit.found, second_pairs]), fit.given_differences)


def _rank_pairs(
    rows: _WhitenedRows, pairs: Int[Tensor, "pair 2"], given_differences: Float[Tensor, "given d"]
) -> SearchResult:
    """Drops the pairs of low agreement, and sorts and weights the others."""

    def score_pairs(differences: Tensor) -> Tensor:
        scores = compute_agreement(torch.cat([given_differences, differences]))
        return scores[len(given_differences) :]

    differences = _subtract_ends(rows[pairs])
    scores = score_pairs(differences)
    (kept,) = torch.where(scores >= _MIN_RELATIVE_AGREEMENT * _compute_typical_value(scores))
    order = kept[score_pairs(differences[kept]).argsort(descending=True, stable=True)]
    weights = _compute_weights(given_differences, differences[order])
    return SearchResult(tuple(map(tuple, pairs[order].tolist())), tuple(weights.tolist()))


def _compute_strengths(
    products: Float[Tensor, " pair"],
    squared_norms: Float[Tensor, "pair 2"],
    projections: Float[Tensor, "pair 2"],
    unbiased_projections: Float[Tensor, "pair 2"],
) -> Float[Tensor, " pair"]:
    """The similarity of a pair's rows orthogonal to a direction, times its alignment with it.

    Both factors are cosines. A pair is weak if either of its projections is near zero.
    """
    squared_residuals = (squared_norms - projections.square()).clamp(min=1e-12)
    similarity = (products - projections.prod(-1)) / squared_residuals.prod(-1).sqrt()
    lo, hi = rearrange(unbiased_projections, "pair end -> end pair")
    projected_distance = 2 * ((-lo).clamp(min=0) * hi.clamp(min=0)).sqrt()
    distance = (squared_norms.sum(-1) - 2 * products).clamp(min=1e-12).sqrt()
    return similarity * projected_distance / distance


def _compute_null_strengths(rows: _WhitenedRows) -> Float[Tensor, " pair"]:
    """The strengths of the matched edges along a random direction."""
    metric, (d_vocab, d_model) = rows.metric, rows.metric.weight.shape
    noise = torch.randn(d_model, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    # Rotated into the eigenbasis, so that the direction is independent of the eigenvectors' signs.
    direction = (noise.to(metric.mean) @ metric.eigenvectors).float()
    allowed = torch.ones_like(metric.population)
    candidates = _Candidates(rows, direction, _get_candidate_count(d_vocab), allowed)
    edges = candidates.score_edges(direction)
    return candidates.match_greedily(edges, excluded_tokens=candidates.tokens[:0]).strengths


def _select_significant(edges: _Edges, null: Float[Tensor, " pair"]) -> _Edges:
    """The longest prefix within the false discovery rate, without its relatively weak edges."""
    null_counts = torch.searchsorted(-null, -edges.strengths, right=True)
    counts = torch.arange(1, len(null_counts) + 1, device=null.device)
    significant_counts = counts[null_counts <= _FALSE_DISCOVERY_RATE * counts]
    edges = edges.select(slice(max(significant_counts.tolist(), default=0)))
    min_strength = _MIN_RELATIVE_STRENGTH * _compute_typical_value(edges.strengths)
    return edges.select(edges.strengths >= min_strength)


def _compute_weights(
    given: Float[Tensor, "given d"], found: Float[Tensor, "found d"], power: float = 1.0
) -> Float[Tensor, " found"]:
    """Weights the found differences by similarity to the given ones, which limits drift."""
    similarities = cosine_similarity(found, given.sum(0), dim=-1).clamp(min=1e-3) ** power
    return similarities / similarities.sum() * min(len(found) / 2, _MAX_FOUND_WEIGHT)


def _compute_typical_value(values: Float[Tensor, " pair"]) -> Tensor:
    """The contraharmonic mean, which a tail of small values hardly lowers."""
    return values.square().sum() / values.sum()


def _subtract_ends(rows: Float[Tensor, "pair 2 d"]) -> Float[Tensor, "pair d"]:
    return rows[:, 1] - rows[:, 0]


def _get_candidate_count(d_vocab: int) -> int:
    """A twelfth of the vocabulary at each end contains nearly all of even the largest concepts."""
    return min(max(d_vocab // 12, _MIN_CANDIDATES), _MAX_CANDIDATES)


def _get_cached[T](metric: Metric, name: str, compute: Callable[[], T]) -> T:
    cache = _CACHE.setdefault(metric, {})
    # `load_state_dict` and `to` change a metric in place.
    key = (name, metric.basis.fingerprint, metric.label, metric.mean.device)
    if key not in cache:
        cache[key] = compute()
    return cache[key]
