"""Scores replies with the model alone: for the concept, for relevance and for fluency."""

import re
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize

from geomhooks.core.directions import Direction
from geomhooks.core.words import WordDirection
from geomhooks.data.tokenization import ContextEncoder, TokenRows
from geomhooks.models.decoding import compute_surprisal
from geomhooks.models.sites import HeadAdapter

# A reply shows a list of words fully with this many distinct concept tokens.
_MAX_TOKEN_TARGET = 3
# A measure scores 1 up to the first value of its range, and 0 from the second.
_REPEATED_TRIGRAM_RANGE = (0.05, 0.15)
_EXCESS_SURPRISAL_RANGE = (0.4, 1.2)  # In nats a token, over that of the unedited replies
_SHORTNESS_RANGE = (0.5, 0.8)  # The missing share of the unedited reply's length


class ReplyScores(NamedTuple):
    """Values from 0 to 1."""

    shown: Float[Tensor, "edit prompt"]
    relevant: Float[Tensor, "edit prompt"]
    fluent: Float[Tensor, "edit prompt"]


class ReplyScorer:
    """Compares replies with the unedited replies to the same prompts."""

    def __init__(
        self,
        adapter: HeadAdapter,
        encoder: ContextEncoder,
        concept: Direction,
        token_weights: Float[Tensor, " vocab"],
        suppress: bool,
    ) -> None:
        self._adapter, self._encoder, self._suppress = adapter, encoder, suppress
        self._token_weights = token_weights
        self._mean_row = adapter.head.weight.detach().mean(0).float().cpu()
        words = concept.words if isinstance(concept, WordDirection) else ()
        self._words = [word.strip().casefold() for word in words]
        self._token_target = min(len(words) or _MAX_TOKEN_TARGET, _MAX_TOKEN_TARGET)

    def score(self, prompts: TokenRows, replies: list[TokenRows]) -> ReplyScores:
        """`replies` is by edit and then by prompt. Its first entry is from the unedited model."""
        shown = torch.tensor([list(map(self._measure_concept, row)) for row in replies])
        if self._suppress and shown[0].all():  # There was nothing to suppress, so no evidence.
            shown.zero_()
        relevant = self._measure_relevance(prompts, replies)
        lengths = torch.tensor([list(map(len, row)) for row in replies])
        repeats = torch.tensor([list(map(_measure_repeats, row)) for row in replies])
        fluent = (
            _score_range(repeats, *_REPEATED_TRIGRAM_RANGE)
            * _score_range(1 - lengths / lengths[0].clamp(min=1), *_SHORTNESS_RANGE)
            * (lengths > 0)
        )
        # The forward pass is the expensive measure, so replies that score 0 anyway skip it.
        is_needed = shown * relevant * fluent > 0
        is_needed[0] = lengths[0] > 0
        surprisal = self._measure_surprisal(prompts, replies, is_needed)
        excess = (surprisal - surprisal[0].nanmean()).nan_to_num(0)
        return ReplyScores(shown, relevant, fluent * _score_range(excess, *_EXCESS_SURPRISAL_RANGE))

    def _measure_concept(self, reply: list[int]) -> float:
        text = self._encoder.decode(reply).casefold()
        has_word = any(re.search(rf"(?<![a-z]){re.escape(word)}", text) for word in self._words)
        weights = self._token_weights[list(set(reply))]
        if self._suppress:
            return float(not has_word and not (weights == 1).any())
        return min(1, weights.sum().item() / self._token_target) * (has_word or not self._words)

    def _measure_relevance(self, prompts: TokenRows, replies: list[TokenRows]) -> Tensor:
        """Whether a reply's tokens are nearest to those of its own prompt and unedited reply."""
        if not self._encoder.chat or self._suppress:  # A continuation may go anywhere.
            return torch.ones(len(replies), len(prompts))
        requests = [prompt[self._encoder.find_text_span(prompt)] for prompt in prompts]
        references = torch.stack(
            [self._embed(a) + self._embed(b) for a, b in zip(requests, replies[0], strict=True)]
        )
        references = normalize(references - references.mean(0), dim=1)
        embedded = torch.stack([torch.stack(list(map(self._embed, row))) for row in replies])
        embedded -= embedded.mean(1, keepdim=True)  # An edit's replies share the concept's tokens.
        nearest = (embedded @ references.T).argmax(2)
        return (nearest == torch.arange(len(prompts))).float()

    def _embed(self, ids: list[int]) -> Float[Tensor, " d"]:
        """The mean direction of the distinct tokens' centred unembeddings."""
        rows = self._adapter.head.weight.detach()[list(set(ids))].float().cpu()
        return normalize(normalize(rows - self._mean_row, dim=1).sum(0), dim=0)

    def _measure_surprisal(
        self, prompts: TokenRows, replies: list[TokenRows], is_needed: Tensor
    ) -> Float[Tensor, "edit prompt"]:
        """The unedited model's nats a token, or NaN. Concept tokens are meant, and don't count."""
        means = torch.full(is_needed.shape, torch.nan)
        if indices := is_needed.nonzero().tolist():
            needed = [replies[edit][prompt] for edit, prompt in indices]
            parents = [prompt for _, prompt in indices]
            surprisals = compute_surprisal(self._adapter, prompts, parents, needed)
            for (edit, prompt), reply, nats in zip(indices, needed, surprisals, strict=True):
                means[edit, prompt] = (nats * (1 - self._token_weights[reply])).mean()
        return means


def _measure_repeats(reply: list[int]) -> float:
    """The share of a reply's trigrams that occurred earlier in it."""
    trigrams = list(zip(reply, reply[1:], reply[2:], strict=False))
    return 1 - len(set(trigrams)) / len(trigrams) if trigrams else 0.0


def _score_range(values: Tensor, good: float, bad: float) -> Tensor:
    return ((bad - values) / (bad - good)).clamp(0, 1)
