"""Validation of a concept's token pairs."""

import math
import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize

from geomhooks.core.concepts import compute_agreement, compute_differences, get_chance_cosine
from geomhooks.core.errors import GeometryError, format_list
from geomhooks.core.metric import Metric
from geomhooks.core.pairs import (
    HEADER_ADVICE,
    NOT_ONE_TOKEN_MESSAGE,
    Token,
    is_found_pair,
    mark_found,
)

IdPair = tuple[int, int]

_MIN_STEM_LENGTH = 3
_MULTI_TOKEN_ADVICE = (
    "For words of several tokens, use geometry.concept_from_words (--words), or write a few "
    "sentences for each side, and pass their activations to geometry.contrast(lo, hi), or their "
    "files to geomhooks steer --lo and --hi."
)


class RejectedPair(NamedTuple):
    """An unusable pair, with its location and the reason."""

    pair: Any
    origin: str
    reason: str

    def __str__(self) -> str:
        return f"{self.origin}: {self.pair!r}: {self.reason}"


def screen_pairs(
    pairs: Iterable[Any], resolve_token: Callable[[Token], int], metric: Metric
) -> tuple[list[IdPair], list[RejectedPair]]:
    """Returns the token IDs of the usable pairs, and every other pair with its reason."""
    if isinstance(pairs, str | os.PathLike):
        raise GeometryError(
            f"Expected a list of (lo, hi) pairs, such as [(' king', ' queen')], not {pairs!r:.80}. "
            "For a file, geomhooks.read_concepts(path) gives each concept's pairs by its name."
        )
    # Rows of a tensor or an array become tuples.
    rows = [tuple(row.tolist()) if getattr(row, "ndim", None) == 1 else row for row in pairs]
    origins = [getattr(row, "origin", "") or f"pair {index}" for index, row in enumerate(rows)]
    indices: dict[IdPair, int] = {}  # The row index of each pair that is usable so far.
    reasons: dict[int, str] = {}
    for index, row in enumerate(rows):
        try:
            ids = _resolve_pair(row, resolve_token, metric.weight)
        except GeometryError as error:
            reasons[index] = str(error)
            continue
        if indices.setdefault(ids, index) != index:
            reasons[index] = f"duplicate of {origins[indices[ids]]}"
    for lo, hi in _find_reversed_duplicates(list(indices), metric):
        reasons[indices.pop((lo, hi))] = f"reversed duplicate of {origins[indices[hi, lo]]}"
    for ids, index in list(indices.items()):
        if not getattr(rows[index], "may_be_header", False):
            continue
        if _is_outlier(ids, indices, metric) and not _are_word_forms(rows[index]):
            del indices[ids]
            reasons[index] = f"it disagrees with the rows below, as a header would. {HEADER_ADVICE}"
        else:  # A header such as singular,plural can agree with its pairs.
            message = f"{origins[index]}: {tuple(rows[index])} is used as a pair, not as a header."
            warnings.warn(f"{message} {HEADER_ADVICE}.", stacklevel=1)
    usable = [mark_found(ids, is_found_pair(rows[index])) for ids, index in indices.items()]
    return usable, [RejectedPair(rows[i], origins[i], reasons[i]) for i in sorted(reasons)]


def raise_for_rejected(rejected: Sequence[RejectedPair], operation: str, remedy: str) -> None:
    """Raises one error that lists the rejected pairs, if there are any."""
    if rejected:
        listing = format_list(rejected, "\n  ", str)
        if any(NOT_ONE_TOKEN_MESSAGE in pair.reason for pair in rejected):
            listing += f"\n{_MULTI_TOKEN_ADVICE}"
        count = "1 pair" if len(rejected) == 1 else f"{len(rejected)} pairs"
        raise GeometryError(f"{operation}: {count} can't be used. {remedy}\n  {listing}")


def resolve_token_ids(tokens: Iterable[Token], resolve_token: Callable[[Token], int]) -> list[int]:
    """Returns each token's ID, or raises one error that lists every invalid token."""
    if isinstance(tokens, str):
        raise GeometryError(f"Expected a list of tokens, not the string {tokens!r}.")
    ids, messages = [], []
    for token in tokens.tolist() if isinstance(tokens, Tensor) else tokens:
        try:
            ids.append(resolve_token(token))
        except GeometryError as error:
            messages.append(str(error))
    if messages:
        raise GeometryError(format_list(dict.fromkeys(messages), "; ", str))
    return ids


def _resolve_pair(
    pair: Any, resolve_token: Callable[[Token], int], weight: Float[Tensor, "vocab d"]
) -> IdPair:
    if not isinstance(pair, Sequence) or isinstance(pair, str) or len(pair) != 2:
        advice = " (for single words, use concept_from_words)" if isinstance(pair, str) else ""
        raise GeometryError(f"not a (lo, hi) pair{advice}")
    lo, hi = resolve_token_ids(pair, resolve_token)
    if lo == hi:
        raise GeometryError("both words are the same token")
    distance = torch.dist(weight[hi].double(), weight[lo].double(), math.inf).item()
    if not math.isfinite(distance):
        raise GeometryError("the head's weights for these tokens are not finite")
    if distance == 0:
        raise GeometryError("both tokens have the same unembedding, so no edit can separate them")
    return lo, hi


def _compute_unit_differences(pairs: list[IdPair], metric: Metric) -> Float[Tensor, "pair d"]:
    return normalize(metric.whiten(compute_differences(metric, pairs)), dim=-1)


def _find_reversed_duplicates(pairs: list[IdPair], metric: Metric) -> list[IdPair]:
    """For each pair that is given in both orders, the order that opposes the other pairs.

    If every pair is given in both orders, the first one sets the direction.
    """
    ambiguous = set(pairs) & {(hi, lo) for lo, hi in pairs}
    if not ambiguous:
        return []
    units = _compute_unit_differences(pairs, metric)
    direction = units[[pair not in ambiguous for pair in pairs]].sum(0)
    duplicates = []
    for (lo, hi), unit in zip(pairs, units, strict=True):
        if (lo, hi) in ambiguous:
            ambiguous -= {(lo, hi), (hi, lo)}
            agrees = bool(unit @ direction >= 0)
            direction += unit if agrees else -unit
            duplicates.append((hi, lo) if agrees else (lo, hi))
    return duplicates


def _is_outlier(pair: IdPair, pairs: Iterable[IdPair], metric: Metric) -> bool:
    """Whether `pair` disagrees with the rest of `pairs`, and those agree with each other."""
    others = [other for other in pairs if other != pair]
    units = _compute_unit_differences([pair, *others], metric)
    median_score = compute_agreement(units[1:]).median().item() if others else math.nan
    score = compute_agreement(units)[0].item()
    return score <= get_chance_cosine(metric.basis.d_model) < median_score


def _are_word_forms(pair: Sequence[Token]) -> bool:
    """Whether the words share a stem, as "carry" and "carried" or "happy" and "unhappy" do.

    Most real pairs that are outliers share one, and headers other than "male,female" rarely do.
    """
    words = (word.strip().casefold() if isinstance(word, str) else "" for word in pair)
    short, long = sorted(words, key=len)
    if len(short) < _MIN_STEM_LENGTH or (short, long) == ("male", "female"):
        return False
    return long.startswith(short[:_MIN_STEM_LENGTH]) or long.endswith(short)
