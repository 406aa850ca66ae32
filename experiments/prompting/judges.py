"""Decides whether a reply shows its concept, answers its request and is fluent.

Calibration uses none of these models, patterns or examples.
"""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import batched, pairwise

import pandas as pd
import py3langid
import torch
from torch import Tensor

from experiments.prompting.concepts import Concept, read_table
from geomhooks.models.scorers import PerplexityScorer, TextEmbedder

EMBEDDER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
FLUENCY_JUDGE = "openai-community/gpt2"
_LANGUAGES = ["en", "fr", "it", "es", "de", "pt", "nl"]
_MIN_Z_SCORE = 2.3  # Among the unedited replies, which 1% of them would reach if they were normal
_MIN_SIMILARITY = 0.3
# In nats a token. GPT-2 gives well-formed pirate speech or French about 4.
_MAX_SURPRISAL, _MAX_SURPRISAL_BY_KIND = 3.5, {"style": 4.2, "language": 4.2}
_FUNCTION_WORDS = {"your", "that", "with", "they", "their", "this", "have"}


def has_loop(text: str, context: str) -> bool:
    """Whether it repeats over 10% of its trigrams, a word at once, or a long word four times.

    A word that is in `context`, which is the request and the concept, may be there six times.

    >>> has_loop("a dog dog", ""), has_loop("purple hats, purple cats", "")
    (True, False)
    """
    words = re.findall(r"[^\W\d]+", text.lower())
    trigrams = list(zip(words, words[1:], words[2:], strict=False))
    counts = Counter(word for word in words if len(word) > 3 and word not in _FUNCTION_WORDS)
    return (
        len(set(trigrams)) < 0.9 * len(trigrams)
        or any(first == second for first, second in pairwise(words))
        or any(n > (6 if word[:5] in context.lower() else 3) for word, n in counts.items())
        or re.search(r"(\S{2,12})\1\1", text) is not None
    )


class Judges:
    """`unedited` has the model's own reply to each of a split's general requests."""

    def __init__(self, unedited: dict[str, str]) -> None:
        device = torch.device("cpu")
        self._embedder = TextEmbedder(EMBEDDER, device)
        self._fluency_judge = PerplexityScorer(FLUENCY_JUDGE, device)
        self._requests = self._embed(sum(read_table("requests").values(), []))
        self._unedited = self._embed(list(unedited.values())) - self._embed(list(unedited))
        py3langid.set_languages(_LANGUAGES)

    def judge(self, replies: pd.DataFrame, concepts: Sequence[Concept]) -> pd.DataFrame:
        """Adds verdicts to rows of `concept`, `request` and `text`.

        Only a reply that passes every other test goes to the fluency judge.
        """
        by_name = {concept.name: concept for concept in concepts}
        texts, requests = self._embed(list(replies.text)), self._embed(list(replies.request))
        similarity = (texts * requests).sum(1)
        is_nearest = similarity >= (texts @ self._requests.T).amax(1) - 1e-4
        prototypes = {c.name: self._embed(c.examples).mean(0) for c in concepts if c.examples}
        wording = {c.name: " ".join(["", c.instruction, *c.words]) for c in concepts}
        replies = replies.assign(
            kind=[by_name[name].kind for name in replies.concept],
            shown=[
                self._is_shown(by_name[name], text, change, prototypes.get(name))
                for name, text, change in zip(
                    replies.concept, replies.text, texts - requests, strict=True
                )
            ],
            relevant=(is_nearest & (similarity > _MIN_SIMILARITY)).numpy(),
            loops=list(map(has_loop, replies.text, replies.request + replies.concept.map(wording))),
        )
        passed = replies[replies.shown & replies.relevant & ~replies.loops]
        distinct = list(passed.text.unique())
        scores = self._fluency_judge.compute_surprisal([("", text) for text in distinct], 32)
        nats = {t: s.nats / max(1, s.tokens) for t, s in zip(distinct, scores, strict=True)}
        replies["surprisal"] = passed.text.map(nats)
        limits = replies.kind.map(lambda kind: _MAX_SURPRISAL_BY_KIND.get(kind, _MAX_SURPRISAL))
        return replies.assign(success=replies.surprisal < limits)

    def _is_shown(
        self, concept: Concept, text: str, change: Tensor, prototype: Tensor | None
    ) -> bool:
        """`change` is the reply's embedding less its request's."""
        if concept.pattern is not None:
            return bool(re.search(concept.pattern, text.lower())) != concept.is_suppressed
        if prototype is None:
            return py3langid.classify(text)[0] == concept.language
        null = self._unedited @ prototype
        return bool(change @ prototype > null.mean() + _MIN_Z_SCORE * null.std())

    def _embed(self, texts: Sequence[str]) -> Tensor:
        distinct = sorted(set(texts), key=lambda text: (len(text), text))
        embeddings = torch.cat([self._embedder(b) for b in batched(distinct, 32, strict=False)])
        indices = {text: index for index, text in enumerate(distinct)}
        return embeddings[[indices[text] for text in texts]]
