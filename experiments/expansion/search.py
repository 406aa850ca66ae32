"""What the search finds from a few pairs, and from pairs that mean nothing."""

import re
from statistics import fmean

from experiments.expansion import protocol
from experiments.expansion.protocol import Pair, Rows
from experiments.reproduction.protocol import family
from experiments.reproduction.study import Study


def inflections(study: Study) -> Rows:
    geometry = study.geometry
    for name, suffix in protocol.INFLECTIONS.items():
        for draw in range(protocol.SEARCH_DRAWS):
            pairs = protocol.shuffled(protocol.pairs_of(study, name), "search", name, draw)
            given, others = pairs[: protocol.SEARCH_PAIRS], pairs[protocol.SEARCH_PAIRS :]
            expanded = geometry.expand(geometry.concept(given))
            found = set(expanded.found)
            words = expanded.words[len(given) :]
            regular = [protocol.is_regular(lo, hi, suffix) for lo, hi in words]
            yield {
                "concept": name,
                "given": ", ".join(lo.strip() for lo, _ in expanded.words[: len(given)]),
                "listed": len(pairs),
                "found": len(found),
                "recall": fmean(pair in found for pair in others),
                "precision": fmean(regular) if found else None,
                "precision_of_top_half": fmean(regular[: len(found) // 2]) if found else None,
            }


def _random_words(study: Study, count: int) -> list[list[Pair]]:
    tokens = range(study.geometry.basis.d_vocab)
    words = [i for i in tokens if re.fullmatch(" [a-z]{3,}", study.geometry.spell(i))]
    rng = protocol.generator("random", count)
    draws = (rng.choice(words, (count, 2), replace=False) for _ in range(protocol.RANDOM_DRAWS))
    return [[(lo, hi) for lo, hi in drawn.tolist()] for drawn in draws]


def _mixed_concepts(study: Study) -> list[list[Pair]]:
    """One real pair from each of three unrelated families of concepts."""
    families: dict[str, list[Pair]] = {}
    for name, pairs in protocol.reported(study).items():
        families.setdefault(family(name), []).extend(pairs)
    rng = protocol.generator("mixed")
    return [
        [rng.choice(families[name]).tolist() for name in rng.permutation(list(families))[:3]]
        for _ in range(protocol.MIXED_DRAWS)
    ]


def meaningless(study: Study) -> Rows:
    kinds = {
        "1 random pair": _random_words(study, 1),
        "3 random pairs": _random_words(study, 3),
        "pairs of 3 concepts": _mixed_concepts(study),
    }
    for kind, draws in kinds.items():
        for pairs in draws:
            expanded = study.geometry.expand(study.geometry.concept(pairs))
            given = ",".join(lo + hi for lo, hi in expanded.words[: len(pairs)]).strip()
            yield {"kind": kind, "given": given, "found": len(expanded.found)}
