"""A batch of texts that grow one token at a time on the cache, and may branch or be dropped."""

import inspect
from collections.abc import Callable, Iterator
from itertools import takewhile
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers.cache_utils import DynamicCache, DynamicLayer

from geomhooks.core.errors import GeometryError
from geomhooks.models import inference
from geomhooks.models.cache import find_cache_parameter, is_recurrent
from geomhooks.models.inference import compute_float32_logits, compute_head_input
from geomhooks.models.sites import HeadAdapter
from geomhooks.models.threads import THREAD_STATE
from geomhooks.models.validation import get_input_device

KeyValueStates = Float[Tensor, "row head position width"]
# Maps the logits of a step, and that step's index, to a token for each text.
TokenSelector = Callable[[Tensor, int], Tensor]


class _PreallocatedLayer(DynamicLayer):
    """Its `keys` and `values` are views of buffers for `max_rows` and `max_length`.

    A `DynamicLayer` copies all its contents at every step, and again whenever a row branches.
    """

    def __init__(self, max_rows: int, max_length: int) -> None:
        super().__init__()
        self._max_rows, self._max_length = max_rows, max_length
        self._storage: list[KeyValueStates] = []

    def _resize_views(self, row_count: int, length: int) -> tuple[KeyValueStates, KeyValueStates]:
        keys, values = (buffer[:row_count, :, :length] for buffer in self._storage)
        self.keys, self.values = keys, values
        return keys, values

    def update(
        self, key_states: KeyValueStates, value_states: KeyValueStates, *args: Any, **kwargs: Any
    ) -> tuple[KeyValueStates, KeyValueStates]:
        new_states, start = (key_states, value_states), self.get_seq_length()
        if not self.is_initialized:
            self.lazy_initialization(*new_states)
            self._storage = [
                s.new_empty(self._max_rows, s.shape[1], self._max_length, s.shape[3])
                for s in new_states
            ]
        keys, values = self._resize_views(len(key_states), start + key_states.shape[2])
        keys[:, :, start:], values[:, :, start:] = new_states
        return keys, values

    def reorder_cache(self, beam_idx: Int[Tensor, " row"]) -> None:
        """Row `i` becomes a copy of row `beam_idx[i]`. A row that keeps its index is not copied."""
        if length := self.get_seq_length():
            parents = beam_idx.to(self.device)
            (changed,) = torch.where(parents != torch.arange(len(parents), device=self.device))
            for buffer in self._storage:
                buffer[changed, :, :length] = buffer[parents[changed], :, :length]
            self._resize_views(len(parents), length)


def create_preallocated_cache(config: Any, max_rows: int, max_length: int) -> DynamicCache:
    """The model's usual cache, with its plain attention layers written in place."""
    cache = DynamicCache(config=config)
    for index, layer in enumerate(cache.layers):
        if type(layer) is DynamicLayer:
            cache.layers[index] = _PreallocatedLayer(max_rows, max_length)
    return cache


def require_decodable(adapter: HeadAdapter) -> None:
    if adapter.has_virtual_tokens:
        raise GeometryError(
            "Experiment.generate can't continue texts under a prompt-learning adapter, which "
            "keeps its virtual tokens in a cache of its own. Use Experiment.run."
        )


def _find_usable_cache_parameter(adapter: HeadAdapter) -> str | None:
    return None if adapter.has_virtual_tokens else find_cache_parameter(adapter.decoder)


def require_standard_cache(adapter: HeadAdapter, subject: str) -> None:
    if _find_usable_cache_parameter(adapter) is None:
        raise GeometryError(
            f"{subject} has use_cache = True, but {type(adapter.decoder).__name__} does not take "
            "transformers' standard cache. Write it for whole texts, and set use_cache = False."
        )


def _accepts_padding(adapter: HeadAdapter) -> bool:
    """A recurrent layer would read padding as text, so its batches hold prompts of one length."""
    if _find_usable_cache_parameter(adapter) is None:
        return False
    layers = getattr(adapter.config.get_text_config(), "layer_types", None) or ()
    return all(kind in ("full_attention", "sliding_attention") for kind in layers)


def can_share_batch(adapter: HeadAdapter, length: int, longest: int, new_tokens: int) -> bool:
    """Whether a prompt of `length`, padded to `longest`, gets at each step what it would alone."""
    if length == longest:
        return True
    thresholds = inference.get_rope_thresholds(adapter)
    crosses = inference.crosses_rope_threshold(thresholds, length, longest + new_tokens)
    return _accepts_padding(adapter) and not crosses


class Decoder:
    """A batch of texts. Call a `compute_` method once for each position, then `extend`.

    There is room for `new_tokens` more in each text, and for branching into `max_rows`.
    If the model takes no standard cache, each pass reads the whole texts, which can't be padded.
    `use_cache=False` does the same, and also sends every position to the head.

    Attributes:
        tokens: Each text so far, padded on the left.
        mask: False at padding.
    """

    def __init__(
        self,
        adapter: HeadAdapter,
        prompts: list[list[int]],
        new_tokens: int = 0,
        max_rows: int = 0,
        use_cache: bool = True,
    ) -> None:
        self._adapter = adapter
        self._forward_parameters = inspect.signature(adapter.decoder.forward).parameters
        self._cache_parameter = _find_usable_cache_parameter(adapter) if use_cache else None
        self._last_only = use_cache
        device, width = get_input_device(adapter.inner), max(map(len, prompts))
        self._prompt_width = width
        self._capacity = (max(max_rows, len(prompts)), width + new_tokens)
        padded = [row[:1] * (width - len(row)) + row for row in prompts]
        padding = torch.tensor([width - len(row) for row in prompts], device=device)
        self.tokens: Int[Tensor, "text length"] = torch.tensor(padded, device=device)
        self.mask: Bool[Tensor, "text length"] = (
            torch.arange(width, device=device) >= padding[:, None]
        )
        self._rope_thresholds = inference.get_rope_thresholds(adapter)
        self._reset_cache()

    def _reset_cache(self) -> None:
        """Makes the next pass read the whole texts."""
        self._new_count = self.tokens.shape[1]
        self._cache: Any = None
        if self._cache_parameter is not None:
            self._cache = create_preallocated_cache(self._adapter.config, *self._capacity)

    def _take_new_tokens(self, width: int) -> tuple[Int[Tensor, "text new"], dict[str, Any]]:
        """The tokens that no pass has read, and the model's other arguments for them."""
        options: dict[str, Any] = {"use_cache": self._cache is not None}
        if self._cache_parameter is not None:
            options[self._cache_parameter] = self._cache
        if self._cache is None or not is_recurrent(self._cache):
            options["attention_mask"] = self.mask.long()
        if self._cache is not None and "position_ids" in self._forward_parameters:
            positions = (self.mask.cumsum(1) - 1).clamp(min=0)
            options["position_ids"] = positions[:, -self._new_count :]
        if self._last_only and "logits_to_keep" in self._forward_parameters:
            options["logits_to_keep"] = width
        new, self._new_count = self.tokens[:, -self._new_count :], 0
        return new, options

    def compute_head_input(self) -> Float[Tensor, "text d"]:
        """The head's input for each text's next token. The head itself is not run."""
        return self.compute_head_inputs(1)[:, 0]

    def compute_head_inputs(self, width: int) -> Float[Tensor, "text width d"]:
        """The head's input at the last `width` positions, which no earlier pass may have read."""
        new, arguments = self._take_new_tokens(width)
        with THREAD_STATE.override("prompt_width", self._prompt_width):
            return compute_head_input(self._adapter, new, **arguments)[:, -width:]

    def compute_logits(self) -> Float[Tensor, "text vocab"]:
        """The next token's logits in at least float32, through every hook of the model."""
        new, arguments = self._take_new_tokens(1)
        with THREAD_STATE.override("prompt_width", self._prompt_width):
            return compute_float32_logits(self._adapter, new, **arguments)[:, -1]

    def extend(
        self, tokens: Int[Tensor, "new *width"], parents: Int[Tensor, " new"] | None = None
    ) -> None:
        """Adds tokens to each text. With `parents`, the batch becomes copies of those texts."""
        if parents is not None and parents.tolist() != list(range(len(self.tokens))):
            parents = parents.to(self.tokens.device)
            if self._cache is not None:
                self._cache.reorder_cache(parents)
            self.tokens, self.mask = self.tokens[parents], self.mask[parents]
        tokens, old_length = (tokens if tokens.ndim == 2 else tokens[:, None]), self.mask.shape[1]
        self.tokens = torch.cat([self.tokens, tokens.to(self.tokens.device)], 1)
        self.mask = torch.nn.functional.pad(self.mask, (0, tokens.shape[1]), value=True)
        self._new_count += tokens.shape[1]
        # Past a threshold, the cached keys have the wrong rotary frequencies.
        lengths = old_length, self.mask.shape[1]
        if self._cache is None or inference.crosses_rope_threshold(self._rope_thresholds, *lengths):
            self._reset_cache()

    def generate(
        self, new_tokens: int, eos_ids: set[int], select: TokenSelector | None = None
    ) -> list[list[int]]:
        """Each text's new tokens before any EOS. They are the likeliest, or those of `select`.

        `model.generate` would also apply every setting in the checkpoint's `generation_config`.
        """
        start = self.tokens.shape[1]
        for step in range(new_tokens):
            logits = self.compute_logits()
            self.extend(logits.argmax(-1) if select is None else select(logits, step))
            rows = self.tokens[:, start:].tolist()
            if all(eos_ids.intersection(row) for row in rows):
                break
        return [list(takewhile(lambda token: token not in eos_ids, row)) for row in rows]

    def branch(self, parents: Int[Tensor, " new"]) -> None:
        """The batch becomes copies of the prompts `parents`. Call it before any other method.

        Each prompt is read once, except its last token, which every copy reads under its own edit.
        """
        self.tokens, last_tokens = self.tokens[:, :-1], self.tokens[:, -1]
        self.mask = self.mask[:, :-1]
        self._new_count -= 1
        if self._cache is not None and self._new_count:
            self.compute_logits()  # Hooks store their history with the cache when a pass ends.
        self.extend(last_tokens[parents.to(last_tokens.device)], parents)


def iter_prompt_batches(
    adapter: HeadAdapter, prompts: list[list[int]], batch_size: int
) -> Iterator[list[int]]:
    """The indices of prompts that can share a `Decoder`."""
    return inference.iter_batches(adapter, prompts, batch_size, _accepts_padding(adapter))


def compute_surprisal(
    adapter: HeadAdapter, prompts: list[list[int]], parents: list[int], replies: list[list[int]]
) -> list[Float[Tensor, " token"]]:
    """The negative log-probability of each token of each reply, after its prompt in `parents`."""
    ids = inference.pad_right(replies)
    # Some recurrent caches can be extended by only one token at a time.
    decoder = Decoder(adapter, prompts, ids.shape[1], len(replies), _accepts_padding(adapter))
    decoder.branch(torch.tensor(parents))
    decoder.extend(ids[:, :-1])
    surprisals = []
    for h, reply in zip(decoder.compute_head_inputs(ids.shape[1]), replies, strict=True):
        logits = inference.apply_head(adapter.head, h[: len(reply)])
        targets = torch.tensor(reply, device=logits.device)
        surprisals.append(cross_entropy(logits, targets, reduction="none").cpu())
    return surprisals
