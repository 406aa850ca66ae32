"""Record: the readings of concepts, as tensors, a table or coloured text."""

__lazy_modules__ = ["geomhooks.hooks.record_html", "pandas"]

import threading
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from geomhooks.core.directions import Direction, require_directions
from geomhooks.core.errors import GeometryError, format_list
from geomhooks.core.files import PathLike, write_atomically
from geomhooks.core.tensors import to_float64
from geomhooks.core.vectors import Measurement
from geomhooks.hooks.base import Hook, are_layer_vectors
from geomhooks.hooks.record_html import pivot_layers, render_recording
from geomhooks.hooks.recording import KEY_COLUMNS, Recording
from geomhooks.layers import LayerVectors
from geomhooks.models.forward_context import ForwardContext
from geomhooks.models.sites import Activation, BasisUse
from geomhooks.models.threads import ThreadLocal
from geomhooks.models.tokenizer import decode_tokens

_COLUMNS = ["step", "row", "position", "token_id", "token", "concept", "reading", "text_id", "text"]
_LOCK = threading.Lock()  # Keeps each pass's values with its tokens when threads record at once.


class _PassState(ThreadLocal):
    values: Tensor | None = None  # Each layer fills in its own columns.


class Record(Hook):
    """Takes each concept's reading: for pairs, their mean logit gap in nats, head bias included.

    Attached after an edit, it reads the edited activation.

    Args:
        *concepts: The concepts to read at the head, or `LayerVectors` to read at their layers.
        detach: False keeps the values' graph and device.

    Example:
        >>> from geomhooks import RepresentationGeometry, attach
        >>> from geomhooks.models.synthetic import planted
        >>> model, concepts, contexts = planted()
        >>> plural = RepresentationGeometry.from_bridge(model).concept(concepts["plural"])
        >>> reader = Record(plural)
        >>> with attach(model, reader):
        ...     logits = model(torch.tensor([[5, 6, 7]]))
        >>> reader.values[0].shape
        torch.Size([1, 3, 1])
        >>> reader.frame().token_id.tolist()
        [5, 6, 7]
    """

    readers: Tensor  # [column, d]. A column is a concept, or a concept at one of its layers.
    offsets: Tensor

    def __init__(self, *concepts: Direction | LayerVectors, detach: bool = True) -> None:
        sources: tuple[Any, ...] = concepts
        if are_layer_vectors(concepts, "Record"):
            super().__init__(sources, takes_readings=True)
            readers = torch.cat([vectors.readers for vectors in sources])
            offsets = torch.cat([vectors.offsets for vectors in sources])
            self._columns = [(c.name, layer) for c in sources for layer in c.layers]
            if len(set(self._columns)) < len(self._columns):
                raise GeometryError(
                    f"Record: some of {format_list(concepts)} share a name and a layer, so a "
                    "table can't tell them apart. Give each its own name, or its own Record."
                )
        else:
            require_directions(concepts, "Record")
            measurements = Measurement.stack([c.measurement for c in sources])
            super().__init__(measurements, takes_readings=True)
            readers = measurements.raw
            offsets = readers.new_tensor([c.offset for c in sources])
            self._columns = [(c.name, None) for c in sources]
        self.register_buffer("readers", readers)
        self.register_buffer("offsets", offsets)
        self.concepts, self.detach, self._pass = concepts, detach, _PassState()
        self.clear()

    @property
    def bases(self) -> list[BasisUse]:
        return [BasisUse(concept.basis, not self.layers) for concept in self.concepts]

    @property
    def values(self) -> list[Tensor]:
        """One float64 tensor `[batch, position, concept]` for each forward pass.

        For `LayerVectors`, the last axis has each concept's layers in turn.
        They are on the CPU and have no graph, unless `detach=False`.
        """
        with _LOCK:
            self._materialize_values()
            return self._values

    def _materialize_values(self) -> None:
        """Tensors are created only on request, which keeps a long recording's memory compact."""
        steps = range(self._materialized_count, len(self._recording))
        self._values += [self._recording.readings[step] for step in steps]
        self._materialized_count: int = len(self._recording)

    def run(self, activation: Activation, context: ForwardContext | None) -> None:
        h = to_float64(activation.value.detach() if self.detach else activation.value)
        layer = activation.layer
        values = self._read(h, slice(None)) if layer is None else self._read_layer(h, layer)
        if values is None:
            return
        with _LOCK:
            self._recording.add(values, context)
            if not self.detach:
                self._materialize_values()
                self._values[-1] = values

    def _read(self, h: Tensor, columns: slice | list[int]) -> Float[Tensor, "... column"]:
        readers = to_float64(self.readers[columns], device_of=h)
        return h @ readers.T + to_float64(self.offsets[columns], device_of=h)

    def _read_layer(self, h: Tensor, layer: int) -> Float[Tensor, "... column"] | None:
        """Returns the readings of the whole pass at its last layer, and None at the others."""
        if layer == self.layers[0]:
            self._pass.values = h.new_empty(*h.shape[:-1], len(self._columns))
        if (values := self._pass.values) is None:  # It was attached during this pass.
            return None
        columns = [index for index, column in enumerate(self._columns) if column[1] == layer]
        values[..., columns] = self._read(h, columns).to(values.device)
        if layer != self.layers[-1]:
            return None
        self._pass.values = None
        return values

    def clear(self) -> None:
        """Discards everything recorded so far."""
        with _LOCK:
            self._recording, self._materialized_count = Recording(), 0
            self._values: list[Tensor] = []

    def frame(self) -> pd.DataFrame:
        """One row for each step (forward pass), batch row, real token and concept.

        `position` counts a row's real tokens from 0, so padding does not change it. The reading
        at a token is about the token that follows. `text_id` numbers the rows of all batches from
        0, and stays the same while a cache continues a row. `text` is what that row began with.

        Returns:
            The columns `step`, `row`, `position`, `token_id`, `token`, `concept`, `reading`,
            `text_id` and `text`, and for `LayerVectors`, `layer`.
        """
        tokens, readings = self._tabulate_tokens()
        token_count, column_count = readings.shape
        names, layers = zip(*self._columns, strict=True)
        columns = np.tile(np.arange(column_count), token_count)
        frame = tokens.take(np.arange(token_count).repeat(column_count)).reset_index(drop=True)
        frame["concept"] = pd.Series(names).array.take(columns)
        frame["reading"] = readings.ravel()
        frame = frame[_COLUMNS]
        if self.layers:
            frame.insert(_COLUMNS.index("reading"), "layer", np.take(layers, columns))
        return frame

    def table(self, concept: str | None = None, text_id: int = 0) -> pd.DataFrame:
        """One concept's readings of one text, by layer and token. It needs `LayerVectors`.

        Args:
            concept: The concept's name. The default is the first.
            text_id: The text, as in `frame`.

        Returns:
            A row for each layer, and a column for each `(position, token)`.
        """
        if not self.layers:
            raise GeometryError("Record.table needs LayerVectors. At the head, use Record.frame.")
        frame, concept = self.frame(), concept or self.concepts[0].name
        rows = frame[(frame.concept == concept) & (frame.text_id == text_id)]
        if rows.empty:
            raise GeometryError(
                f"Record.table: there is no reading of concept={concept!r} for text_id={text_id}. "
                f"It has {frame.text_id.nunique()} texts of {format_list(frame.concept.unique())}."
            )
        return pivot_layers(rows)

    def save_html(self, path: PathLike) -> None:
        """Writes what a notebook shows as a self-contained page: for layers, a heat map.

        Args:
            path: The file to write.
        """
        page = render_recording(self.frame(), as_page=True)
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(page, "utf-8")

    def _tabulate_tokens(self) -> tuple["pd.DataFrame", Float[np.ndarray, "token concept"]]:
        """The columns of `frame` that all concepts share, and the readings."""
        with _LOCK:
            recording = self._recording
            if len(self._values) != self._materialized_count:
                raise GeometryError("Record.values was modified. Use clear() to empty it.")
            if recording.token_error is not None:
                raise GeometryError(f"Record.frame, {recording.token_error}")
            keys, readings = recording.get_rows(len(self._columns))
            text_ids = [recording.texts[index].tolist() for index in range(len(recording.texts))]
        table = pd.DataFrame(keys.numpy(), columns=KEY_COLUMNS)
        tokenizer = getattr(self.concepts[0], "tokenizer_json", None)
        tokens = {i: decode_tokens(tokenizer, i) if i >= 0 else "" for i in table.token_id.unique()}
        # With dtype=object, a text's rows share one string. pandas' string dtype would copy it.
        texts = pd.Series([decode_tokens(tokenizer, *ids) for ids in text_ids], dtype=object)
        table["token"] = table.token_id.map(tokens)
        table["text"] = texts.take(table.text_id).set_axis(table.index)
        return table, readings.numpy()

    def _repr_html_(self) -> str | None:
        if not self._recording or self._recording.token_error is not None:
            return None
        return render_recording(self.frame())

    def extra_repr(self) -> str:
        return f"{', '.join(repr(c.name) for c in self.concepts)}; {len(self._recording)} passes"
