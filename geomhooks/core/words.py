"""A concept from a list of words or phrases, which need no counterparts."""

import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from geomhooks.core.concepts import classify_agreement, compute_agreement
from geomhooks.core.directions import Concept
from geomhooks.core.display import Table
from geomhooks.core.errors import GeometryError
from geomhooks.core.metric import Metric
from geomhooks.core.vectors import Measurement, add_provenance, require_intervention

MAX_WORD_COUNT, _MAX_WORD_LENGTH = 10_000, 200


class ScoredWord(NamedTuple):
    """A row of `WordDirection.table`."""

    word: str
    tokens: tuple[str, ...]
    score: float
    verdict: str


@dataclass(frozen=True, eq=False, repr=False)
class WordDirection(Concept):
    """The mean unembedding of some words, less the vocabulary's. See `concept_from_words`.

    It is not a counterfactual direction: it also holds whatever else the words have in common,
    such as being nouns. Its reading is their mean logit less the vocabulary's, in nats.

    Attributes:
        name: The concept's name.
        measurement: That mean, `g`. Each word weighs the same, and its tokens by their length.
        dual: `M^-1 g`.
        offset: The same mean of the head's bias, which readings include.
        words: The words as they were given, without duplicates.
        token_ids: The tokens that each word became.
        token_texts: The text of those tokens.
        whitened_words: Each word's own centred unembedding, whitened.
        tokenizer_json: The tokenizer, as text.
    """

    words: tuple[str, ...]
    token_ids: tuple[tuple[int, ...], ...]
    token_texts: tuple[tuple[str, ...], ...]
    whitened_words: Float[Tensor, "word d"]
    tokenizer_json: str

    @property
    def whitened(self) -> Float[Tensor, " d"]:
        """The measurement, whitened."""
        return add_provenance(self.whitened_words.mean(0), self.measurement.tokens, frozenset())

    def table(self) -> Table[ScoredWord]:
        """What each word became, and whether it agrees with the others.

        Returns:
            A list that prints as a table, and that `pandas.DataFrame` takes. Each row has `word`,
            `tokens`, and a `score` and `verdict` as in `ConceptDirection.table`. The verdict is
            "bytes" if some tokens are parts of a character, which many other words share.

        Example:
            >>> from geomhooks import RepresentationGeometry
            >>> from geomhooks.models.synthetic import planted
            >>> geometry = RepresentationGeometry.from_bridge(planted().model)
            >>> geometry.concept_from_words(["BAPO", "bapos"]).table()[0].tokens
            (' bapo',)
        """
        scores = compute_agreement(self.whitened_words).tolist()
        rows = []
        for word, tokens, score in zip(self.words, self.token_texts, scores, strict=True):
            has_bytes = "\N{REPLACEMENT CHARACTER}" in "".join(tokens)
            verdict = "bytes" if has_bytes else classify_agreement(score, self.basis.d_model)
            rows.append(ScoredWord(word, tokens, score, verdict))
        return Table(rows, quoted=("word", "tokens"))

    def describe(self) -> dict[str, object]:
        return {
            "name": self.name,
            "kind": "a word list, not a counterfactual direction",
            "words": len(self.words),
            "whitened norm": self.whitened.norm().item(),
            "metric": self.metric,
            "basis": self.basis,
        }

    def __repr__(self) -> str:
        origin = f"{len(self.words)} words, not counterfactual"
        return f"WordDirection({self.name!r}, {origin}, {self.basis.source!r})"

    def _repr_html_(self) -> str:
        return super()._repr_html_() + self.table()._repr_html_()


def validate_words(words: str | Iterable[str]) -> list[str]:
    """One word or several, as a list."""
    is_single = isinstance(words, str) or not isinstance(words, Iterable)
    items: list = [words] if is_single else list(islice(words, MAX_WORD_COUNT + 1))
    if not 0 < len(items) <= MAX_WORD_COUNT:
        raise GeometryError(f"words must have from 1 to {MAX_WORD_COUNT:,} words or phrases.")
    for index, word in enumerate(items):
        if not isinstance(word, str) or not 0 < len(word.strip()) <= _MAX_WORD_LENGTH:
            raise GeometryError(
                f"words[{index}] must be a word or a phrase of 1 to {_MAX_WORD_LENGTH} characters, "
                f"not {word!r:.80}."
            )
    if is_single and "," in items[0]:
        raise GeometryError(f"words is the one string {words!r:.80}. Pass a list of words.")
    return items


def tokenize_word(word: str, encode: Callable[[str], list[int] | None]) -> list[tuple[int, ...]]:
    """The tokens of each of a word's shortest spellings in mid-sentence.

    The spellings are as typed and in lower case, or in title case if that is shorter than both.
    A word that starts with a space is taken as typed. `encode` returns None for unknown text.
    """
    text = " ".join(unicodedata.normalize("NFC", word).split())
    spellings = [f" {text}"]
    if text.lower() == text.upper():  # A script without case may also be written without spaces.
        spellings.append(text)
    elif not word.startswith(" "):
        spellings += [f" {text.lower()}", f" {text.title()}"]
    encodings = {spelling: ids for spelling in spellings if (ids := encode(spelling))}
    if not encodings:
        raise GeometryError(f"The tokenizer has no tokens for the word {word!r}. Leave it out.")
    length = min(map(len, encodings.values()))
    shortest = [spelling for spelling, ids in encodings.items() if len(ids) == length]
    chosen = [spelling for spelling in shortest if spelling in spellings[:2]] or shortest
    return list(dict.fromkeys(tuple(encodings[spelling]) for spelling in chosen))


def build_word_concept(
    metric: Metric,
    words: dict[tuple[int, ...], str],
    name: str,
    tokenizer_json: str,
    spell: Callable[[int], str],
) -> WordDirection:
    """`words` maps each word's token IDs to the word."""
    texts = tuple(tuple(map(spell, ids)) for ids in words)
    rows, biases = zip(
        *(_average_tokens(metric, *item) for item in zip(words, texts, strict=True)), strict=True
    )
    token_ids = frozenset(token for ids in words for token in ids)
    centred = Measurement(torch.stack(rows) - metric.mean, metric.basis, tokens=token_ids)
    measurement = centred.mean(0)
    return WordDirection(
        name=name,
        measurement=measurement,
        dual=require_intervention(metric.dual(measurement), "concept_from_words"),
        offset=(torch.stack(biases).mean() - metric.bias[metric.population].mean()).item(),
        words=tuple(words.values()),
        token_ids=tuple(words),
        token_texts=texts,
        whitened_words=metric.whiten(centred),
        tokenizer_json=tokenizer_json,
    )


def _average_tokens(
    metric: Metric, ids: Sequence[int], texts: Sequence[str]
) -> tuple[Tensor, Tensor]:
    """A word's unembedding and bias. Weights by length keep suffixes and particles small."""
    weights = metric.mean.new_tensor([len(text.strip()) for text in texts])
    weights /= weights.sum()
    return weights @ metric.weight[list(ids)].double(), weights @ metric.bias[list(ids)]
