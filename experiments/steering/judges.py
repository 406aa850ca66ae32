"""The two models that judge a continuation: one for sentiment and one for fluency."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from transformers import AutoModelForSequenceClassification

from experiments.steering.loading import load, on_onednn

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
FLUENCY = "HuggingFaceTB/SmolLM2-135M"
TEXTS_AT_ONCE = 16


def _by_length(texts: Sequence[list[int]]) -> Iterator[tuple[list[int], Tensor, Tensor]]:
    """Batches of texts of like length: their indices, right-padded tokens and mask."""
    order = sorted(range(len(texts)), key=lambda index: len(texts[index]))
    for start in range(0, len(order), TEXTS_AT_ONCE):
        indices = order[start : start + TEXTS_AT_ONCE]
        rows = [torch.tensor(texts[index]) for index in indices]
        tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1)
        yield indices, tokens.clamp(min=0), tokens >= 0


class Judges:
    def __init__(self) -> None:
        kind = AutoModelForSequenceClassification
        self.classifier, self.classifier_tokenizer = load(SENTIMENT, kind)
        self.reader, self.reader_tokenizer = load(FLUENCY)

    def log_odds(self, prompts: Sequence[str], texts: Sequence[str]) -> list[float]:
        """The log-odds that each prompt and its continuation, taken together, are positive."""
        whole = [prompt + text for prompt, text in zip(prompts, texts, strict=True)]
        odds = torch.zeros(len(whole))
        for indices, tokens, mask in _by_length(self.classifier_tokenizer(whole)["input_ids"]):
            negative, positive = self.classifier(tokens, attention_mask=mask).logits.float().T
            odds[indices] = positive - negative
        return odds.tolist()

    def compute_surprisal(
        self, prompts: Sequence[str], texts: Sequence[str]
    ) -> list[tuple[float, int]]:
        """Each continuation's negative log-probability after its prompt, and its token count."""
        heads, tails = (self.reader_tokenizer(list(x))["input_ids"] for x in (prompts, texts))
        whole = [head + tail for head, tail in zip(heads, tails, strict=True)]
        totals = torch.zeros(len(whole))
        for indices, tokens, mask in _by_length(whole):
            # Padding is on the right, where a causal model needs no mask.
            hidden = self.reader.base_model(tokens[:, :-1], use_cache=False).last_hidden_state
            starts = torch.tensor([len(heads[index]) for index in indices])
            scored = (mask & (torch.arange(mask.shape[1]) >= starts[:, None]))[:, 1:]
            logits = on_onednn(self.reader.lm_head)(hidden[scored])
            losses = torch.zeros(scored.shape)
            losses[scored] = torch.nn.functional.cross_entropy(
                logits, tokens[:, 1:][scored], reduction="none"
            )
            totals[indices] = losses.sum(1)
        return list(zip(totals.tolist(), map(len, tails), strict=True))
