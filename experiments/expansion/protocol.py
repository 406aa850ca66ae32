"""What was fixed before the benchmark ran: its concepts, sizes and spelling rules."""

import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from experiments.reproduction import reference
from experiments.reproduction.study import Study

Pair = tuple[int, int]
Rows = Iterator[dict[str, Any]]

# The search's settings were chosen on the built-in concepts past, comparative, agent,
# capital-city, british-spelling, nationality and sentiment. These are the same concepts.
TUNED_ON = (
    "verb - Ved",
    "3pSg - Ved",
    "Ving - Ved",
    "adj - comparative",
    "verb - V + er",
    "country - capital",
)
LEAST_PAIRS = 12
VERB_SETS = ("mapping_verb_third", "mapping_verb_ing")
# The regular inflections, with their suffixes.
INFLECTIONS = {
    "mapping_verb_third": "s",
    "mapping_verb_ing": "ing",
    "noun - plural": "s",
    "adj - superlative": "est",
}
WITH_COUNTERPARTS = (*INFLECTIONS, "male - female", "lower - upper", "adj - adj + ly")

SEARCH_PAIRS, SEARCH_DRAWS = 3, 5
RANDOM_DRAWS, MIXED_DRAWS = 20, 10
PAIR_COUNTS, DIRECTION_DRAWS, MOST_HELD_OUT = (1, 3, 8, 24), 3, 16
TEXT_PAIRS, PROMPTS, NEW_TOKENS, SHIFTS = 8, 32, 24, (2, 4, 8, 16)


def reported(study: Study) -> dict[str, Sequence[Pair]]:
    """The usable pairs of the paper's concepts, but for small ones and those tuned on."""
    return {
        name: concept.pairs
        for name, concept in study.concepts.items()
        if name not in TUNED_ON and len(concept.pairs) >= LEAST_PAIRS
    }


def pairs_of(study: Study, name: str) -> Sequence[Pair]:
    if name in VERB_SETS:
        return study.geometry.screen(reference.concepts(study.folder, "dual_steering")[name])[0]
    return study.concepts[name].pairs


def generator(*labels: object) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(repr(labels).encode()))


def shuffled(pairs: Sequence[Pair], *labels: object) -> list[Pair]:
    return [pairs[index] for index in generator(*labels).permutation(len(pairs)).tolist()]


def apart_from(others: Sequence[Pair], pairs: Sequence[Pair]) -> list[Pair]:
    """Those of `pairs` that share no token with `others`."""
    taken = {token for pair in others for token in pair}
    return [pair for pair in pairs if taken.isdisjoint(pair)]


def is_regular(word: str, form: str, suffix: str) -> bool:
    """Whether English spelling makes `form` of `word`. Irregular forms fail, though right."""
    if suffix == "s":
        if word.endswith(("s", "x", "z", "ch", "sh")):
            return form == word + "es"
        others = {"o": word + "es", "y": word[:-1] + "ies"}
        return form in (word + "s", others.get(word[-1:]))
    stems = [word, word + word[-1:], word.removesuffix("e")]
    if suffix != "ing" and word.endswith("y"):
        stems.append(word[:-1] + "i")
    return form in [stem + suffix for stem in stems]
