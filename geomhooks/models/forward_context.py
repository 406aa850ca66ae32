"""Which tokens an activation stands for in one forward pass.

Its shape does not determine that: generation passes one position, several or all. So the model's
arguments are read, and whatever they leave ambiguous is an error.
"""

__lazy_modules__ = ["geomhooks.models.cache"]

import sys
from functools import cached_property
from typing import Any, NamedTuple, NoReturn, Self

import torch
from jaxtyping import Bool, Int
from torch import Tensor, nn

from geomhooks.core.errors import GeometryError
from geomhooks.models import private_api
from geomhooks.models.cache import (
    count_cached_tokens,
    find_cache,
    find_custom_state,
    find_output_cache,
    get_cache_metadata,
    read_row_data,
    write_row_data,
)
from geomhooks.models.sites import HeadAdapter
from geomhooks.models.threads import THREAD_STATE

HISTORY = "the text so far, which Guide needs,"
_PROCESSOR_ADVICE = "use guide.logits_processor(model, attention_mask) in place of attach"


class TokenColumns(NamedTuple):
    """What each column of an activation stands for. An unknown token ID is -1."""

    is_real: Bool[Tensor, "batch width"]
    positions: Int[Tensor, "batch width"]
    ids: Int[Tensor, "batch width"]


class TokenHistory(NamedTuple):
    """Each row's tokens so far, oldest first, and which of them are not padding."""

    ids: Int[Tensor, "row length"]
    is_real: Bool[Tensor, "row length"]

    def unfold(self, width: int, length: int) -> "TokenHistory":
        """A row of the latest `length` real tokens for each of the last `width` columns."""
        real_first = (~self.is_real).argsort(dim=1, stable=True)
        unpadded_ids = self.ids.gather(1, real_first)
        counts = self.is_real.cumsum(1)[:, -width:]
        counts = nn.functional.pad(counts, (width - counts.shape[1], 0))  # Virtual tokens
        index = counts[..., None] + torch.arange(-length, 0, device=counts.device)
        ids = unpadded_ids.gather(1, index.clamp(min=0).flatten(1))
        return TokenHistory(ids.view(-1, length), (index >= 0).view(-1, length))


class ForwardContext:
    """The arguments of one forward pass.

    Attributes:
        input_ids: The new tokens, or None if the model was given embeddings.
        shape: The number of rows, and of new tokens in each.
        past_length: The number of tokens in the cache, or None if a recurrent state hides it.
        includes_virtual_tokens: Whether these sizes may include a PEFT adapter's learned tokens.
        cache_metadata: What hooks store with the cache, for the passes that continue it.
        history: The cached tokens and the new ones, once `load_history` has been called.
        hook_states: By hook, what it computes at one site and uses again at a later one.
    """

    def __init__(
        self, adapter: HeadAdapter, input_ids: Tensor | None, arguments: dict[str, Any]
    ) -> None:
        self.adapter, self.input_ids, self._arguments = adapter, input_ids, arguments
        self.shape = (arguments["inputs_embeds"] if input_ids is None else input_ids).shape[:2]
        self._mask = arguments.get("attention_mask")
        self._logits_to_keep = arguments.get("logits_to_keep", 0)
        self._cache = find_cache(arguments)
        self.past_length = count_cached_tokens(arguments)
        self.includes_virtual_tokens = False
        self.cache_metadata = {} if self._cache is None else get_cache_metadata(self._cache)
        self.history: TokenHistory | None = None
        self.hook_states: dict[object, Any] = {}

    @classmethod
    def _parse(cls, adapter: HeadAdapter, args: tuple, kwargs: dict[str, Any]) -> Self | None:
        input_ids = args[0] if args else kwargs.get("input_ids")
        if len(args) > 1 or (input_ids is None and kwargs.get("inputs_embeds") is None):
            return None
        return cls(adapter, input_ids, kwargs)

    @classmethod
    def from_call(
        cls, adapter: HeadAdapter, module: nn.Module, args: tuple, kwargs: dict[str, Any]
    ) -> Self | None:
        """The pass that `module`, the adapter's `inner` or `decoder`, is about to run."""
        if not adapter.has_virtual_tokens:
            return cls._parse(adapter, args, kwargs)
        # Only the PEFT model's arguments are free of virtual tokens, and generation bypasses it.
        is_outer = module is adapter.inner
        outer = (args, kwargs) if is_outer else private_api.get_call_arguments(adapter.inner)
        if outer is not None and find_cache(outer[1]) is None:
            return cls._parse(adapter, *outer)
        if (context := cls._parse(adapter, args, kwargs)) is not None:
            context.includes_virtual_tokens = True
        return context

    @classmethod
    def from_stack(cls, adapter: HeadAdapter) -> Self | None:
        """The pass that this thread is in, after its blocks have run."""
        arguments = private_api.get_call_arguments(adapter.inner)
        if arguments is None or (context := cls._parse(adapter, *arguments)) is None:
            return None
        if context.past_length:  # The blocks have added the new tokens.
            context.past_length -= context.shape[1]
        if context._cache is None:
            cache = find_output_cache(private_api.get_forward_variables(adapter.inner))
            context.cache_metadata = {} if cache is None else get_cache_metadata(cache)
        return context

    def finish(self, output: Any) -> None:
        """Stores the metadata and the history with the cache in the model's `output`."""
        has_data = self.cache_metadata or self.history is not None
        if has_data and (cache := find_output_cache([output])) is not None:
            get_cache_metadata(cache).update(self.cache_metadata)
            if self.history is not None:
                write_row_data(cache, self.history)

    @property
    def custom_state_name(self) -> str | None:
        """The argument that holds earlier tokens in something other than a `Cache`, if any."""
        return find_custom_state(self._arguments)

    @cached_property
    def is_real(self) -> Bool[Tensor, "batch length"]:
        """Which columns, cached ones included, are not padding."""
        row_count, new_count = self.shape
        if not isinstance(self._logits_to_keep, int):
            raise_ambiguous("the positions", "logits_to_keep is a tensor. Pass a number.")
        length = (self.past_length or 0) + new_count
        if isinstance(self._mask, Tensor) and self._mask.ndim == 2:
            return self._mask.cpu() != 0
        if self._mask is not None:  # A static cache's. `generate` still has the prompt's own.
            if (prompt := private_api.find_generation_prompt(self.adapter.decoder)) is None:
                raise_ambiguous("the padding", "the mask is not 2-D. Use a dynamic cache.")
            if (mask := prompt[1]) is not None:
                return nn.functional.pad(mask.cpu() != 0, (0, length - prompt[0]), value=True)
        if self.past_length == 0 and self._logits_to_keep == 0 and self.input_ids is not None:
            pad_ids = self.adapter.get_special_ids("pad")
            bos_ids = self.adapter.get_special_ids("bos")
            if any(looks_padded(row, pad_ids, bos_ids) for row in self.input_ids.tolist()):
                return self._infer_bridge_padding(self.input_ids.cpu(), pad_ids)
        return torch.ones(row_count, length, dtype=torch.bool)

    def _infer_bridge_padding(self, ids: Tensor, pad_ids: set[int]) -> Bool[Tensor, "batch new"]:
        """A Bridge pads the strings that it is given, on either side, and passes no mask."""
        lengths = private_api.get_text_lengths(self.adapter.model)
        if lengths is None or max(lengths) != ids.shape[1]:
            raise_ambiguous("the padding", "a row may be padded. Pass attention_mask.")
        is_real = torch.arange(ids.shape[1]) < torch.tensor(lengths)[:, None]
        is_right_padded = set(ids[~is_real].tolist()) <= pad_ids
        return is_real if is_right_padded else is_real.flip(1)

    def get_prompt(self) -> tuple[Tensor | None, Tensor]:
        """The IDs that an empty cache is being filled with, and which of them are not padding."""
        if (prompt := private_api.find_chunked_prompt(self.adapter.decoder)) is None:
            return self.input_ids, self.is_real
        ids, mask = prompt
        return ids, torch.ones(ids.shape, dtype=torch.bool) if mask is None else mask.cpu() != 0

    def _align(self, columns: Tensor, width: int, fill: int = 0) -> Tensor:
        """The last `width` columns. Virtual tokens before the text get `fill`."""
        virtual_count = width - columns.shape[1]
        if virtual_count <= 0:
            return columns[:, -width:]
        if not self.adapter.has_virtual_tokens:
            raise_ambiguous(
                "the positions",
                f"the model was given {columns.shape[1]} tokens a row, and the hook got {width}. "
                "Attach to the model that is inside the wrapper.",
            )
        return nn.functional.pad(columns, (virtual_count, 0), value=fill)

    def _reject_virtual_tokens(self, subject: str, remedy: str) -> None:
        if self.includes_virtual_tokens:
            raise_ambiguous(
                subject,
                "during generation, a prompt-learning adapter mixes its virtual tokens with the "
                f"text's. {remedy}",
            )

    def select_last(self, width: int) -> Bool[Tensor, "batch width"]:
        """Each row's last real token, among an activation's `width` columns."""
        is_real, kept_count = self.is_real, self._logits_to_keep
        may_have_candidates = width > 1 and (kept_count > 1 or self.past_length != 0)
        if may_have_candidates and private_api.find_chunked_prompt(self.adapter.decoder) is None:
            raise_ambiguous(
                "the last token",
                "it checks several candidate tokens at once, as prompt-lookup decoding does. "
                "Use where='generated', which generates the same text.",
            )
        is_last = self._align(is_real & (is_real.cumsum(1) == is_real.sum(1, keepdim=True)), width)
        # A hook at the final norm also sees the columns that are dropped before the head.
        reaches_head = is_last[:, -kept_count:].any(1)
        # In an early chunk of a left-padded prompt, a row may have no real token yet.
        if (is_real.any(1) & ~reaches_head).any():
            raise_ambiguous("the last token", "it does not reach the head. Pad on the left.")
        return is_last

    def align_mask(self, mask: Tensor, width: int) -> Bool[Tensor, "batch width"]:
        """The part of a mask over the whole sequence that covers an activation's columns."""
        self._reject_virtual_tokens("where to edit", "Use where='all' or where='last'.")
        if self.past_length is None:
            reason = "a recurrent cache hides the positions. Use where='last'."
            raise_ambiguous("where to edit", reason)
        shape = (self.shape[0], self.past_length + self.shape[1])
        if mask.shape not in (shape, shape[1:]):
            raise_ambiguous(
                "where to edit",
                f"the mask is {list(mask.shape)}, and the sequence so far is {list(shape)}. "
                "Give a mask of that shape; in generation, use where='last'.",
            )
        return self._align(mask.expand(shape), width)

    @property
    def is_recurrent_step(self) -> bool:
        """Whether this is a decoding step whose state does not record the number of tokens."""
        is_step = self.past_length is None and self.shape[1] == 1
        return is_step and private_api.find_chunked_prompt(self.adapter.decoder) is None

    @cached_property
    def generation_prompt_width(self) -> int | None:
        """The padded length of the prompts, if this pass is part of a generation."""
        if THREAD_STATE.prompt_width is not None:
            return THREAD_STATE.prompt_width
        prompt = private_api.find_generation_prompt(self.adapter.decoder)
        return None if prompt is None else prompt[0]

    @cached_property
    def prompt_width(self) -> int:
        """Outside a generation, the prompt is the first pass of a cache."""
        if self.generation_prompt_width is not None:
            return self.generation_prompt_width
        if self.past_length == 0:
            self.cache_metadata["prompt_width"] = self.shape[1]
        if "prompt_width" not in self.cache_metadata:
            reason = "the cache was filled without this hook. Attach it first, or use where='all'."
            raise_ambiguous("where the prompt ends", reason)
        return self.cache_metadata["prompt_width"]

    def get_positions(
        self, width: int
    ) -> tuple[Int[Tensor, "batch width"], Int[Tensor, "batch 1"]]:
        """Each column's index among its row's real tokens, or -1, and each prompt's length."""
        self._reject_virtual_tokens("the positions", "Use where='all'.")
        is_real = self.is_real
        if self.past_length is None and is_real.shape[1] == self.shape[1]:
            reason = "a recurrent cache hides them. Use where='all', 'prompt' or 'generated'."
            raise_ambiguous("the positions", reason)
        unseen_count = max(0, self.prompt_width - is_real.shape[1])  # In chunked prefill
        prompt_lengths = is_real[:, : self.prompt_width].sum(1, keepdim=True) + unseen_count
        return self._align(is_real.cumsum(1) * is_real - 1, width, fill=-1), prompt_lengths

    def get_columns(self, width: int) -> TokenColumns:
        """The tokens behind an activation's `width` columns."""
        remedy = "Use Record.values, or record a forward pass over the finished text."
        self._reject_virtual_tokens("the positions", remedy)
        row_count, new_count = self.shape
        if self.past_length is None and self.is_real.shape[1] == new_count:
            raise_ambiguous("the positions", "a recurrent cache hides them. Use Record.values.")
        ids = torch.full(self.shape, -1) if self.input_ids is None else self.input_ids.cpu()
        ids = self._align(ids, width, fill=-1)
        if self.past_length != 0 and new_count == 1 and row_count > 1:
            # Batched generation gives finished rows a pad or EOS token, and marks it as real.
            filler_ids = self.adapter.get_special_ids("pad", "eos")
        else:
            filler_ids = self.adapter.get_special_ids("pad") - self.adapter.get_special_ids(
                "bos", "eos"
            )
        is_filler = torch.isin(ids, torch.tensor(list(filler_ids)))
        positions = self._align(self.is_real.cumsum(1), width) - 1
        return TokenColumns(self._align(self.is_real, width) & ~is_filler, positions, ids)

    def load_history(self) -> None:
        """Sets `history` to all that the model attends to. Call it before the blocks run."""
        self._reject_virtual_tokens(HISTORY, f"To generate, {_PROCESSOR_ADVICE}.")
        if self.input_ids is None:
            raise_ambiguous(HISTORY, "the model was given embeddings. Pass input_ids.")
        if not isinstance(self._logits_to_keep, int):
            raise_ambiguous(HISTORY, "logits_to_keep is a tensor. Pass a number.")
        if name := self.custom_state_name:
            raise_ambiguous(
                HISTORY,
                f"a cache passed as `{name}` does not say which tokens it holds. "
                f"Pass use_cache=False, or {_PROCESSOR_ADVICE}.",
            )
        device, past = self.input_ids.device, self._read_cached_history()
        ids = torch.cat([past.ids.to(device), self.input_ids.long()], 1)
        if isinstance(self._mask, Tensor) and self._mask.shape == ids.shape:
            is_real = self._mask.to(device) != 0
        else:
            is_new_real = self._decode_mask(past.ids.shape[1]).to(device)
            is_real = torch.cat([past.is_real.to(device), is_new_real], 1)
        self.history = TokenHistory(ids, is_real)

    def _read_cached_history(self) -> TokenHistory:
        if self.past_length == 0:
            empty = torch.zeros(self.shape[0], 0, dtype=torch.long)
            return TokenHistory(empty, empty.bool())
        stored = read_row_data(self._cache)
        row_count, length = (None, None) if stored is None else stored[0].shape
        if stored is None or row_count != self.shape[0] or self.past_length not in (None, length):
            raise_ambiguous(
                HISTORY,
                "the cache was filled or changed while no Guide was attached, or other than "
                "through its own methods, such as crop and reorder_cache. Attach the Guide before "
                f"filling it (a strength of 0 will do), or {_PROCESSOR_ADVICE}.",
            )
        return TokenHistory(*stored)

    def _decode_mask(self, past_length: int) -> Bool[Tensor, "row new"]:
        """Which new tokens are not padding, from a mask that does not have the history's shape."""
        mask, (row_count, new_count) = self._mask, self.shape
        if isinstance(mask, dict):  # One for each layer type. They agree about padding.
            mask = next((value for value in mask.values() if value is not None), None)
        if mask is None:
            # With no mask, transformers starts another text wherever the positions restart.
            positions = self._arguments.get("position_ids") if past_length == 0 else None
            if (
                isinstance(positions, Tensor)
                and positions.ndim == 2
                and (positions.diff() < 0).any()
            ):
                raise_ambiguous(HISTORY, "position_ids pack several texts into one row.")
            return torch.ones(row_count, new_count, dtype=torch.bool)
        if not isinstance(mask, Tensor) or mask.ndim not in (2, 4) or mask.shape[-1] < new_count:
            raise_ambiguous(HISTORY, "the attention mask is of an unknown kind. Pass a 2-D one.")
        # A static cache's mask extends past the text, and a sliding window's starts within it.
        start = min(past_length, mask.shape[-1] - new_count)
        mask = mask[..., start : start + new_count]
        if mask.ndim == 2:
            return mask != 0
        attends = mask[:, 0] == 0 if mask.is_floating_point() else mask[:, 0] != 0
        is_real, attends_to_previous = attends.diagonal(0, 1, 2), attends.diagonal(-1, 1, 2)
        if (is_real[:, 1:] & is_real[:, :-1] & ~attends_to_previous).any():
            raise_ambiguous(HISTORY, "the attention mask packs several texts into one row.")
        return is_real.expand(row_count, new_count)


def require_context(context: ForwardContext | None, subject: str) -> ForwardContext:
    if context is None:
        raise_ambiguous(
            subject,
            "the model's arguments were not seen. Call the model itself rather than its forward, "
            "and pass attention_mask by name.",
        )
    return context


def raise_ambiguous(subject: str, reason: str) -> NoReturn:
    batching = sys.modules.get("transformers.generation.continuous_batching")
    manager_type = () if batching is None else batching.ContinuousBatchingManager
    if private_api.find_caller(lambda caller: isinstance(caller, manager_type)) is not None:
        # The arguments that `reason` names are then not the user's.
        reason = (
            "generate_batch (continuous batching) packs all requests into one row. Use "
            "model.generate with a left-padded batch."
        )
    raise GeometryError(f"Can't determine {subject} in this call: {reason}")


def looks_padded(row: list[int], pad_ids: set[int], bos_ids: set[int]) -> bool:
    """Whether a row that has no mask starts or ends with what may be padding."""
    if len(row) < 2:
        return False
    # If the pad token is also BOS, only two of them in a row count as padding.
    starts_padded = row[0] in pad_ids and (row[0] not in bos_ids or row[1] in pad_ids)
    return starts_padded or row[-1] in pad_ids
