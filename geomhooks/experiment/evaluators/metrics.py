"""The effects of a logit change on next-token distributions, in float64.

The fast formulas are differences of sums. Entries that lose too many digits to cancellation, or
that overflow, are recomputed by `compute_stable_effects`.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from einops import einsum, reduce
from jaxtyping import Bool, Float, Int
from torch import Tensor

from geomhooks.experiment.splits import group_linked_pairs

MAX_RANK = 513
# A float64 difference that is at least this fraction of its terms has about seven correct digits.
_MIN_RELATIVE_DIFFERENCE = 1e-9
_GROUP_BATCH_SIZE = 64
_STABLE_BATCH_SIZE = 16
# Logits per block of rows. On a CPU, a block fits in the cache.
_CPU_BLOCK_SIZE, _ACCELERATOR_BLOCK_SIZE = 2**17, 2**24


class Effects(NamedTuple):
    """An edit's effects in each context. docs/statistics.md defines the first five."""

    kl: Tensor
    off_target_kl: Tensor
    target_ratio: Tensor
    mass: Tensor
    flip_rate: Tensor
    # log(P(lo) + P(hi)), which weights each fold's `target_ratio`.
    log_lo_plus_hi: Tensor
    # The variance of the logit change over the vocabulary, which is the square of `size`.
    variance: Tensor

    def stack(self) -> Float[Tensor, "... field"]:
        return torch.stack(self, -1)

    @classmethod
    def unstack(cls, stacked: Float[Tensor, "... field"]) -> Self:
        return cls(*stacked.unbind(-1))


class Distributions:
    """Next-token distributions. The constructor overwrites `logits`.

    Sums over the vocabulary exclude the top token, whose term would otherwise dominate the
    rounding error of a peaked distribution's KL.

    Attributes:
        log_p: The log-probabilities.
        ranked: The `MAX_RANK` likeliest tokens, in descending order.
        top: The likeliest token.
        rest: The probabilities, with 0 for the top token.
        rest_mass: The sum of `rest`.
    """

    def __init__(self, logits: Float[Tensor, "context vocab"]) -> None:
        self.ranked = rank_tokens(logits)
        self.top = self.ranked[:, 0]
        logits -= logits.gather(-1, self.top[:, None])
        self.rest = logits.exp().scatter_(-1, self.top[:, None], 0)
        odds = self.rest.sum(-1, keepdim=True)
        self.log_p = logits.sub_(odds.log1p())
        self.rest /= 1 + odds
        self.rest_mass = odds / (1 + odds)


class ConceptTokens:
    """A concept's distinct `tokens`, and the `groups` that its pairs link, batched by size."""

    def __init__(self, pairs: Int[Tensor, "pair 2"], device: torch.device) -> None:
        self.tokens, self._pair_indices = pairs.to(device).unique(return_inverse=True)
        by_size: dict[int, list[Tensor]] = {}
        for group in group_linked_pairs(pairs.tolist()):
            members = pairs[group].unique()
            by_size.setdefault(len(members), []).append(members)
        self.groups: list[Int[Tensor, "group member"]] = [
            batch
            for same_size in by_size.values()
            for batch in torch.stack(same_size).to(device).split(_GROUP_BATCH_SIZE)
        ]

    def compute_side_masks(self, test: Bool[Tensor, "row pair"]) -> Bool[Tensor, "3 row token"]:
        """Which of `tokens` are a held-out lo, a held-out hi, and either."""
        test = test.to(self.tokens.device, torch.float64)
        lo, hi = (
            test.new_zeros(len(test), len(self.tokens)).index_add_(-1, indices, test) > 0
            for indices in self._pair_indices.T
        )
        return torch.stack([lo, hi, lo | hi])


@dataclass(frozen=True)
class LowRankChange:
    """The matrix `coefficients @ basis_changes`. Indexing computes only the selected entries.

    Each row of `basis_changes` is the logit change of a unit vector at the head's input.
    """

    coefficients: Float[Tensor, "context k"]
    basis_changes: Float[Tensor, "k vocab"]

    def __getitem__(self, index: tuple[Tensor | slice, Tensor | slice]) -> Tensor:
        coefficients, changes = self.coefficients[index[0]], self.basis_changes[:, index[1]]
        return einsum(coefficients, changes, "context k, k ... -> context ...")


type LogitChange = Float[Tensor, "context vocab"] | LowRankChange


def rank_tokens(scores: Float[Tensor, "row vocab"], largest: bool = True) -> Int[Tensor, "row k"]:
    return scores.topk(min(MAX_RANK, scores.shape[-1]), largest=largest).indices


def is_accurate(kl: Tensor, within_kl: Tensor, magnitude: Tensor) -> Tensor:
    """Whether `kl - within_kl` is finite and accurate, given the `magnitude` of its terms."""
    return (kl - within_kl >= _MIN_RELATIVE_DIFFERENCE * magnitude) & (kl + within_kl).isfinite()


def batch_indices(mask: Bool[Tensor, "..."]) -> list[Int[Tensor, "axis entry"]]:
    """The indices of the true entries, in batches small enough for whole-vocabulary rows."""
    return [batch.T for batch in mask.nonzero().split(_STABLE_BATCH_SIZE) if len(batch)]


def compute_effects(
    change: LogitChange, p: Distributions, concept: ConceptTokens, test: Bool[Tensor, " pair"]
) -> Effects:
    """The effects of a context-dependent `change`, where `test` marks the held-out pairs."""
    top_change, mean_change, growth, max_edited, mean, mean_square = _reduce_vocabulary(p, change)
    log_z = growth.log1p()
    kl = log_z - mean_change
    within_kl, within_magnitude = _compute_within_group_kl(p, change, concept)
    edited = p.log_p[:, concept.tokens] + change[:, concept.tokens] - top_change[:, None]
    stacked = Effects(
        kl=kl,
        off_target_kl=kl - within_kl,
        flip_rate=(max_edited > p.log_p.gather(-1, p.top[:, None])[:, 0]).double(),
        variance=(mean_square - mean.square()).clamp_min(0),
        **_compute_held_out_columns(edited, log_z, concept.compute_side_masks(test[None])),
    ).stack()
    magnitude = log_z.abs() + mean_change.abs() + p.rest_mass[:, 0] * mean_square.sqrt()
    for (rows,) in batch_indices(~is_accurate(kl, within_kl, magnitude + within_magnitude)):
        stable = compute_stable_effects(change[rows, :].double(), p, rows, concept, test[None])
        stacked[rows] = stable.stack()
    return Effects.unstack(stacked)


def compute_stable_effects(
    change: Float[Tensor, "row vocab"],
    p: Distributions,
    contexts: Int[Tensor, " row"],
    concept: ConceptTokens,
    test: Bool[Tensor, "row pair"],
) -> Effects:
    """The effects in the given `contexts` of `p`, slowly but with no cancellation or overflow."""
    log_p, top = p.log_p[contexts], p.top[contexts, None]
    change = change - change.gather(-1, top)
    edited = log_p + change
    kl, variance = _compute_stable_kl(log_p, change), change.var(-1, correction=0)
    for members in concept.groups:  # Merge each group into its first member.
        merged = log_p[:, members].logsumexp(-1)
        change[:, members[:, 0]] = edited[:, members].logsumexp(-1) - merged
        log_p[:, members[:, 1:]] = -torch.inf
        log_p[:, members[:, 0]] = merged
    sides = concept.compute_side_masks(test)
    return Effects(
        kl=kl,
        off_target_kl=_compute_stable_kl(log_p, change),
        flip_rate=(edited.amax(-1) > edited.gather(-1, top)[:, 0]).double(),
        variance=variance,
        **_compute_held_out_columns(edited[:, concept.tokens], edited.logsumexp(-1), sides),
    )


def _reduce_vocabulary(p: Distributions, change: LogitChange) -> list[Float[Tensor, " context"]]:
    """Reductions of `s`, which is `change` minus the top token's change.

    Returns the top token's change, E_p[s], E_p[expm1(s)], max(log_p + s), mean(s) and mean(s²).
    """
    context_count, vocab_size = p.log_p.shape
    block_size = _CPU_BLOCK_SIZE if p.log_p.is_cpu else _ACCELERATOR_BLOCK_SIZE
    step, blocks = max(1, block_size // vocab_size), []
    for start in range(0, context_count, step):
        rows = slice(start, start + step)
        s, rest = change[rows, :].double(), p.rest[rows]
        top_change = s.gather(-1, p.top[rows, None])
        s = s - top_change
        mean_change, max_edited = torch.linalg.vecdot(rest, s), (p.log_p[rows] + s).amax(-1)
        mean, mean_square = s.mean(-1), torch.linalg.vector_norm(s, dim=-1).square() / vocab_size
        growth = s.expm1_().mul_(rest).sum(-1)
        blocks.append((top_change[:, 0], mean_change, growth, max_edited, mean, mean_square))
    return [torch.cat(parts) for parts in zip(*blocks, strict=True)]


def _compute_within_group_kl(
    p: Distributions, change: LogitChange, concept: ConceptTokens
) -> tuple[Tensor, Tensor]:
    """The KL inside the linked groups, which merging them removes, and its terms' magnitude."""
    log_mean, mean = p.log_p.new_zeros(2, len(p.top))
    for members in concept.groups:
        s, log_p = change[:, members].double(), p.log_p[:, members]
        s = s - s.amin(-1, keepdim=True)
        log_z = (log_p.softmax(-1) * s.expm1()).sum(-1, keepdim=True).log1p()
        log_mean += reduce(log_p.exp() * log_z, "context group member -> context", "sum")
        mean += reduce(log_p.exp() * s, "context group member -> context", "sum")
    return log_mean - mean, log_mean + mean


def _compute_held_out_columns(
    edited: Float[Tensor, "row token"], log_z: Tensor, sides: Bool[Tensor, "3 row token"]
) -> dict[str, Tensor]:
    """`edited` has the concept tokens' log-probabilities, before normalization by `log_z`."""
    lo, hi, either = edited.where(sides, -torch.inf).logsumexp(-1)
    has_held_out = reduce(sides, "side row token -> row", "any")
    return {
        "target_ratio": (hi - lo).sigmoid(),
        "mass": (either - log_z).exp().where(has_held_out, torch.nan),
        "log_lo_plus_hi": lo.logaddexp(hi) - log_z,
    }


def _compute_stable_kl(log_p: Float[Tensor, "row vocab"], change: Tensor) -> Float[Tensor, " row"]:
    """The KL as log1p of a sum of non-negative terms, or as logsumexp if that overflows."""
    p = log_p.exp()
    x = change - change.gather(-1, log_p.argmax(-1, keepdim=True))
    x -= (p * x).sum(-1, keepdim=True)
    terms = torch.where(x < 1, p * (x.expm1() - x), (log_p + x).exp() - p * (1 + x))
    kl = terms.sum(-1).log1p()
    return kl.where(kl.isfinite(), (log_p + x).logsumexp(-1))
