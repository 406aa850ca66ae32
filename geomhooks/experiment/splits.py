"""Splits each concept's pairs or words into training and test sets that share no token."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property
from typing import Self

import torch
from jaxtyping import Bool, Int
from scipy.cluster.hierarchy import DisjointSet
from torch import Tensor

from geomhooks.core.directions import Concept
from geomhooks.core.errors import GeometryError, format_list
from geomhooks.core.pairs import Pairs
from geomhooks.core.screening import RejectedPair, raise_for_rejected
from geomhooks.core.words import WordDirection
from geomhooks.experiment.fold import ConceptKind
from geomhooks.geometry import RepresentationGeometry
from geomhooks.stats.bootstrap import create_rng

# Each pair that screening dropped, with its concept's name.
type DroppedPairs = list[tuple[str, RejectedPair]]
type WordTokens = dict[str, tuple[int, ...]]


class SplitScheme(StrEnum):
    """The values of the `split` column."""

    CROSS_VALIDATION = "cross-validation"
    GIVEN = "given"
    NONE = "none"
    CONTRAST = "contrast"
    WORDS = "words"


@dataclass(frozen=True, eq=False)
class Split:
    """A concept's `pairs`, with masks of each fold's `train` and `test` pairs.

    A contrast or a word list has no pairs. It has each fold's training concept in `concepts`, and
    a word list has the tokens of each fold's held-out words in `test_words`.
    """

    name: str
    pairs: Int[Tensor, "pair 2"]
    train: Bool[Tensor, "fold pair"]
    test: Bool[Tensor, "fold pair"]
    concepts: tuple[Concept, ...] = ()
    test_words: tuple[WordTokens, ...] = ()

    @classmethod
    def from_concepts(
        cls, name: str, concepts: Sequence[Concept], test_words: Sequence[WordTokens] = ()
    ) -> Self:
        pairs, empty = torch.zeros(0, 2).long(), torch.zeros(len(concepts), 0).bool()
        named = tuple(replace(concept, name=name) for concept in concepts)
        return cls(name, pairs, empty, empty, named, tuple(test_words))

    @classmethod
    def from_pairs(cls, name: str, train: Pairs, test: Pairs) -> Self:
        is_test = torch.arange(len(train) + len(test))[None] >= len(train)
        return cls(name, torch.tensor([*train, *test]), ~is_test, is_test)

    @property
    def concept_kind(self) -> ConceptKind:
        if self.test_words:
            return ConceptKind.WORDS
        return ConceptKind.CONTRAST if self.concepts else ConceptKind.PAIRS

    @property
    def held_out_count(self) -> int:
        """The number of pairs or words that any fold tests."""
        return int(self.test.sum()) + sum(map(len, self.test_words))

    def get_held_out_tokens(self, fold: int) -> list[Int[Tensor, " token"]]:
        """The lo tokens and the hi tokens that `fold` is fitted without. Either may be empty."""
        lo, hi = (side.unique() for side in self.pairs[self.test[fold]].T)
        if self.test_words:
            hi = hi.new_tensor([token for ids in self.test_words[fold].values() for token in ids])
        return [lo, hi]

    @property
    def scheme(self) -> SplitScheme:
        if self.concepts:
            return SplitScheme.WORDS if self.test_words else SplitScheme.CONTRAST
        if len(self.test) > 1:
            return SplitScheme.CROSS_VALIDATION
        return SplitScheme.GIVEN if self.test.any() else SplitScheme.NONE

    @cached_property
    def group_indices(self) -> Int[Tensor, " pair"]:
        """Each pair's group. Pairs that are linked by tokens are one statistical unit."""
        indices = torch.empty(len(self.pairs), dtype=torch.long)
        for index, group in enumerate(group_linked_pairs(self.pairs.tolist())):
            indices[group] = index
        return indices

    @property
    def is_measured(self) -> Bool[Tensor, " pair"]:
        """The pairs on which effects are measured: those that any fold tests, or else all."""
        return (self.test if self.test.any() else self.train).any(0)


def group_linked_pairs(pairs: Sequence[Sequence[int]]) -> list[list[int]]:
    """Indices of `pairs`, grouped so that no token appears in two groups.

    >>> group_linked_pairs([(1, 2), (3, 4), (2, 5)])
    [[0, 2], [1]]
    """
    tokens = DisjointSet(token for pair in pairs for token in pair)
    for lo, hi in pairs:
        tokens.merge(lo, hi)
    groups: dict[int, list[int]] = {}
    for index, (lo, _) in enumerate(pairs):
        groups.setdefault(tokens[lo], []).append(index)
    return list(groups.values())


def split_concepts(
    geometry: RepresentationGeometry,
    concepts: Mapping[str, Pairs],
    held_out: Mapping[str, Pairs],
    folds: int,
    seed: int,
    screen: bool,
) -> tuple[list[Split], DroppedPairs]:
    """The split of each concept that has usable pairs, and the pairs that screening dropped."""
    splits, dropped = [], []
    for name, pairs in concepts.items():
        train, rejected_train = geometry.screen(pairs)
        test, rejected_test = geometry.screen(held_out.get(name, ()))
        dropped += [(name, pair) for pair in rejected_train + rejected_test]
        # Sorting makes the results independent of the order of the input.
        train, test = sorted(train), sorted(test)
        if shared := {i for pair in train for i in pair} & {i for pair in test for i in pair}:
            raise GeometryError(
                f"The test pairs of {name!r} share [{format_list(map(geometry.spell, shared))}] "
                "with its training pairs. Keep each token on one side."
            )
        if train and name in held_out:
            splits.append(Split.from_pairs(name, train, test))
        elif train:
            splits.append(_assign_folds(name, train, folds, seed))
    if not (screen and splits):
        rejected = [pair._replace(origin=f"{name!r}, {pair.origin}") for name, pair in dropped]
        remedy = "No other is left." if screen else "Fix them, or pass screen=True (--screen)."
        raise_for_rejected(rejected, "Experiment", remedy)
    return splits, dropped


def split_words(
    geometry: RepresentationGeometry,
    name: str,
    words: Sequence[str],
    held_out: Sequence[str] | None,
    seed: int,
) -> Split:
    """Tests on `held_out`, or else on each half of `words` in turn.

    Texts are searched for tokens, so only a word that is one token of its own can be held out.
    There are two folds, since a text rarely has one of only a few held-out words.
    """
    concept = geometry.concept_from_words(sorted(words))  # Independent of the input's order.
    if held_out is not None:
        test = geometry.concept_from_words(sorted(held_out))
        countable = _select_countable_words(test, concept.measurement.tokens)
        if unusable := [word for word in test.words if word not in countable]:
            raise GeometryError(
                f"The held-out words [{format_list(unusable)}] of {name!r} are not single tokens, "
                "or are tokens of other words of it. Leave them out."
            )
        return Split.from_concepts(name, [concept], [countable])
    entries = list(_select_countable_words(concept, frozenset()).items())
    if not entries or len(concept.words) == 1:
        return Split.from_concepts(name, [concept], [{}])
    shuffled = [entries[i] for i in create_rng(seed, "folds", name).permutation(len(entries))]
    halves = [dict(half) for half in (shuffled[::2], shuffled[1::2]) if half]
    trained = ([word for word in concept.words if word not in half] for half in halves)
    return Split.from_concepts(name, list(map(geometry.concept_from_words, trained)), halves)


def _select_countable_words(concept: WordDirection, excluded: frozenset[int]) -> WordTokens:
    """The tokens of each word whose spellings are single tokens that occur nowhere else."""
    counts = Counter(token for ids in (*concept.token_ids, excluded) for token in set(ids))
    return {
        word: ids
        for word, ids, texts in zip(
            concept.words, concept.token_ids, concept.token_texts, strict=True
        )
        if all(text.strip().casefold() == word.strip().casefold() for text in texts)
        and all(counts[token] == 1 for token in ids)
    }


def _assign_folds(name: str, pairs: list[tuple[int, int]], fold_count: int, seed: int) -> Split:
    """Assigns the groups, largest first, to the smallest fold. A single group is not held out."""
    groups = group_linked_pairs(pairs)
    test = torch.zeros(min(fold_count, len(groups)), len(pairs), dtype=torch.bool)
    if len(groups) > 1:
        shuffled = [groups[i] for i in create_rng(seed, "folds", name).permutation(len(groups))]
        sizes = [0] * len(test)
        for group in sorted(shuffled, key=len, reverse=True):
            fold = sizes.index(min(sizes))
            test[fold, group] = True
            sizes[fold] += len(group)
    return Split(name, torch.tensor(pairs), ~test, test)
