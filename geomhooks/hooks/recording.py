"""What a `Record` stores of each forward pass, and which text each of its rows belongs to."""

import math
from array import array
from contextlib import suppress
from typing import Any, NamedTuple
from uuid import uuid4

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from geomhooks.core.errors import GeometryError
from geomhooks.models.forward_context import (
    ForwardContext,
    TokenColumns,
    raise_ambiguous,
    require_context,
)

KEY_COLUMNS = ("step", "row", "position", "token_id", "text_id")
_UNKNOWN_TEXT = torch.empty(0, dtype=torch.long)


class _PackedTensors:
    """Many small tensors in one buffer.

    Generation frees a slightly larger block at every step. Small allocations that outlive it would
    fragment the heap, and memory would grow quadratically.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        self._buffer: array[Any] = array("d" if dtype.is_floating_point else "q")
        self._offsets_and_shapes: list[tuple[int, tuple[int, ...]]] = []

    def __len__(self) -> int:
        return len(self._offsets_and_shapes)

    def append(self, tensor: Tensor) -> None:
        self._offsets_and_shapes.append((len(self._buffer), tuple(tensor.shape)))
        self._buffer.fromlist(tensor.flatten().tolist())

    def __getitem__(self, index: int) -> Tensor:
        offset, shape = self._offsets_and_shapes[index]
        values = self._buffer[offset : offset + math.prod(shape)]
        return torch.from_numpy(np.array(values)).view(shape)


class _CachedBatch(NamedTuple):
    """The texts in a cache, as of the latest recorded pass."""

    first_text_id: int
    row_count: int
    length: int


class Recording:
    """Passes in order of arrival. It is not thread-safe.

    Attributes:
        readings: Each pass's `[batch, position, concept]` values.
        texts: The token IDs that each text began with.
        token_error: Why the tokens of some pass are unknown, if they are. Only a frame needs them.
    """

    def __init__(self) -> None:
        self.readings, self.texts = _PackedTensors(torch.float64), _PackedTensors(torch.long)
        self.token_error: str | None = None
        self._columns = _PackedTensors(torch.long)
        self._first_text_ids: list[int] = []
        self._uuid = uuid4()

    def __len__(self) -> int:
        return len(self.readings)

    def add(self, values: Tensor, context: ForwardContext | None) -> None:
        if self.token_error is None:
            try:
                self._add_tokens(values, context)
            except GeometryError as error:
                self.token_error = f"step {len(self)}: {error}"
        self.readings.append(values)

    def _add_tokens(self, values: Tensor, context: ForwardContext | None) -> None:
        if values.ndim == 2:  # A classifier has pooled each row into one vector.
            zeros = torch.zeros(len(values), 1, dtype=torch.long)
            columns = TokenColumns(is_real=zeros == 0, positions=zeros, ids=zeros - 1)
            first_text_id = self._add_texts(_get_pooled_texts(context, len(values)))
        else:
            context = require_context(context, "the tokens")
            columns = context.get_columns(values.shape[1])
            first_text_id = self._assign_text_ids(context)
        self._columns.append(torch.stack(columns))
        self._first_text_ids.append(first_text_id)

    def _assign_text_ids(self, context: ForwardContext) -> int:
        """Returns the first row's ID. A pass with a cache continues the texts that filled it."""
        row_count, length = context.is_real.shape
        past_length = length - context.shape[1]
        key = (self._uuid, id(self))  # A copy of this recording numbers its texts separately.
        batch = context.cache_metadata.get(key)
        if past_length == 0:
            first_text_id = self._add_texts(_get_prompt_texts(context))
        elif context.past_length is None and context.custom_state_name:
            raise_ambiguous(
                "the texts", "its state is not a transformers Cache. Use Record.values."
            )
        # Assisted decoding crops the candidates that it rejects, so the cache may be shorter.
        elif batch is not None and batch.row_count == row_count and past_length <= batch.length:
            first_text_id = batch.first_text_id
        else:
            first_text_id = self._add_texts([_UNKNOWN_TEXT] * row_count)
        context.cache_metadata[key] = _CachedBatch(first_text_id, row_count, length)
        return first_text_id

    def _add_texts(self, texts: list[Int[Tensor, " token"]]) -> int:
        first_text_id = len(self.texts)
        for ids in texts:
            self.texts.append(ids)
        return first_text_id

    def get_rows(
        self, concept_count: int
    ) -> tuple[Int[Tensor, "token key"], Float[Tensor, "token concept"]]:
        """The `KEY_COLUMNS` and the readings of each real token."""
        keys = [torch.empty(0, len(KEY_COLUMNS), dtype=torch.long)]
        readings = [torch.empty(0, concept_count, dtype=torch.float64)]
        for step, first_text_id in enumerate(self._first_text_ids):
            is_real, positions, ids = self._columns[step]
            is_real = is_real.bool()
            rows = is_real.nonzero()[:, 0]
            steps, text_ids = torch.full_like(rows, step), first_text_id + rows
            keys.append(torch.stack([steps, rows, positions[is_real], ids[is_real], text_ids], 1))
            readings.append(self.readings[step].reshape(*is_real.shape, concept_count)[is_real])
        return torch.cat(keys), torch.cat(readings)


def _get_pooled_texts(context: ForwardContext | None, row_count: int) -> list[Tensor]:
    """A pooled reading needs no tokens, so its text is omitted where it is ambiguous."""
    # A user's own model may take features, or several rows for each score.
    ids = None if context is None else context.input_ids
    has_token_ids = (
        ids is not None and not ids.is_floating_point() and ids.shape[:-1] == (row_count,)
    )
    if context is not None and has_token_ids:
        with suppress(GeometryError):
            return _get_prompt_texts(context)
    return [_UNKNOWN_TEXT] * row_count


def _get_prompt_texts(context: ForwardContext) -> list[Int[Tensor, " token"]]:
    """Each row without its padding or BOS."""
    prompt_ids, is_real = context.get_prompt()
    if prompt_ids is None:
        return [_UNKNOWN_TEXT] * context.shape[0]
    bos_ids = context.adapter.get_special_ids("bos")
    texts = (ids[mask] for ids, mask in zip(prompt_ids.cpu(), is_real, strict=True))
    return [text[1:] if len(text) and text[0].item() in bos_ids else text for text in texts]
