"""Continues one batch of prompts under many conditions, reading the prompts only once."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import Cache
from transformers.cache_utils import DynamicLayer

from experiments.steering.loading import on_onednn
from experiments.steering.sampling import sample

# A transformers logits processor: from the tokens so far and the logits, to new logits.
Processor = Callable[[Tensor, Tensor], Tensor]
# So few rows of logits stay in the CPU's cache between passes.
ROWS_AT_ONCE = 4


class RewindableLayer(DynamicLayer):
    """A layer's keys and values, written in place so that a step copies nothing."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.capacity, self.length = capacity, 0
        self.stores: list[Tensor] = []

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        rows, heads, added, width = key_states.shape
        if not self.stores:
            self.stores = list(key_states.new_empty(2, rows, heads, self.capacity, width))
        start, self.length = self.length, self.length + added
        for store, new in zip(self.stores, (key_states, value_states), strict=True):
            store[:, :, start : self.length] = new
        return self.stores[0][:, :, : self.length], self.stores[1][:, :, : self.length]

    def get_seq_length(self) -> int:
        return self.length


class Batch:
    """Left-padded prompts, with all but their last token already in the model's cache."""

    def __init__(self, model: Any, tokenizer: Any, prompts: Sequence[str], new_tokens: int) -> None:
        self.model, self.prompts, self.end = model, prompts, tokenizer.eos_token_id
        encoded = tokenizer(list(prompts), padding=True, padding_side="left", return_tensors="pt")
        self.width = encoded["input_ids"].shape[1]
        self.tokens = torch.nn.functional.pad(encoded["input_ids"], (0, new_tokens))
        self.mask = torch.nn.functional.pad(encoded["attention_mask"], (0, new_tokens), value=1)
        self.positions = (self.mask.cumsum(1) - 1).clamp(min=0)
        depth = model.config.num_hidden_layers
        self.layers = [RewindableLayer(self.width + new_tokens) for _ in range(depth)]
        self.cache = Cache(layers=list(self.layers))
        self._read(0, self.width - 1)

    def _read(self, start: int, stop: int) -> Tensor:
        """The head's input at column `stop - 1`, given a cache that is right up to `start`."""
        for layer in self.layers:
            layer.length = start
        return self.model.base_model(
            input_ids=self.tokens[:, start:stop],
            attention_mask=self.mask[:, :stop],
            position_ids=self.positions[:, start:stop],
            past_key_values=self.cache,
            use_cache=True,
        ).last_hidden_state[:, -1]

    def _equally_padded(self) -> list[tuple[int, list[int]]]:
        """Runs of rows with the same padding, which can then be cut off for a processor."""
        padding = (self.mask == 0).sum(1).tolist()
        runs = [
            (pad, list(rows)) for pad, rows in groupby(range(len(padding)), padding.__getitem__)
        ]
        return [
            (pad, rows[start : start + ROWS_AT_ONCE])
            for pad, rows in runs
            for start in range(0, len(rows), ROWS_AT_ONCE)
        ]

    def continuations(self, processor: Processor, greedy: bool = False) -> list[list[int]]:
        """Each prompt's new tokens, up to and without the token that ends a text.

        Afterwards, `nats` has each text's negative log-probability under the unedited logits.
        """
        self.nats = torch.zeros(len(self.prompts))
        runs, head = self._equally_padded(), on_onednn(self.model.get_output_embeddings())
        for step, column in enumerate(range(self.width, self.tokens.shape[1])):
            logits = head(self._read(column - 1, column))
            chosen = []
            for pad, rows in runs:
                run = slice(rows[0], rows[-1] + 1)
                edited = processor(self.tokens[run, pad:column], logits[run])
                for row, scores in zip(rows, edited, strict=True):
                    prompt = self.prompts[row]
                    chosen.append(int(scores.argmax()) if greedy else sample(scores, prompt, step))
            self.tokens[:, column] = torch.tensor(chosen)
            is_active = (self.tokens[:, self.width : column] != self.end).all(1)
            self.nats += is_active * cross_entropy(logits, self.tokens[:, column], reduction="none")
        texts = self.tokens[:, self.width :].tolist()
        return [text[: text.index(self.end)] if self.end in text else text for text in texts]
