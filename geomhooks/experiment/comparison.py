"""Runs the same questions under each of a user's edits, for the choice and capability checks."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from os import PathLike
from typing import Any, NamedTuple

from scipy.stats import binomtest

from geomhooks.core.errors import GeometryError, require_integer
from geomhooks.data.chat_template import ChatOptions
from geomhooks.data.tokenization import ContextEncoder, TokenRows
from geomhooks.experiment.methods import UNEDITED
from geomhooks.hooks.base import Hook, require_unedited
from geomhooks.hooks.handle import attach_thread_local
from geomhooks.models.decoding import Decoder, iter_prompt_batches
from geomhooks.models.sites import HeadAdapter
from geomhooks.models.tokenizer import has_chat_template
from geomhooks.stats.bootstrap import to_interval_columns

type Edits = Mapping[str, Hook | str | Sequence[Hook | str]]


class Treatment(NamedTuple):
    """An entry of `edits`. Its instruction is empty, or starts with a space."""

    name: str
    hooks: list[Hook]
    instruction: str


class Comparison:
    """A model, and the `treatments` to compare on it. The first is the unedited model."""

    def __init__(
        self,
        operation: str,
        model: Any,
        edits: Edits,
        tokenizer: Any,
        chat: bool | None,
        chat_options: ChatOptions,
        batch_size: int,
        new_tokens: int = 0,
    ) -> None:
        self.treatments = [Treatment(UNEDITED, [], ""), *_parse_edits(edits)]
        self._batch_size, self._new_tokens = (
            require_integer(batch_size, "batch_size", 1),
            new_tokens,
        )
        self.adapter = adapter = HeadAdapter(model)
        require_unedited(adapter, operation)
        self.tokenizer = adapter.get_tokenizer(tokenizer)
        self.chat = has_chat_template(self.tokenizer) if chat is None else chat
        self.encoder = ContextEncoder(
            adapter, tokenizer, None, None, False, new_tokens, chat_options
        )

    def encode(self, contexts: Iterable[Any]) -> TokenRows:
        rows = [row for chunk in self.encoder.iter_chunks(contexts) for row in chunk]
        if self.encoder.counts["truncated"]:
            raise GeometryError(
                f"A question is longer than the model's {self.encoder.max_tokens} tokens."
            )
        return rows

    def map_batches[T](
        self,
        treatment: Treatment,
        rows: TokenRows,
        function: Callable[[Decoder, list[int]], Iterable[T]],
    ) -> list[T]:
        """A value for each of `rows`. `function` gets a batch of them, and their indices."""
        values: dict[int, T] = {}
        model, hooks = self.adapter.model, treatment.hooks
        with attach_thread_local(model, *hooks) if hooks else nullcontext():
            for batch in iter_prompt_batches(self.adapter, rows, self._batch_size):
                decoder = Decoder(self.adapter, [rows[i] for i in batch], self._new_tokens)
                values.update(zip(batch, function(decoder, batch), strict=True))
        return [values[index] for index in range(len(rows))]


def load_items[T](source: Any, item_type: type[T], read: Callable[[Any], list[T]]) -> list[T]:
    """Reads a file or a data set, or validates a list of tuples. Duplicates count once."""
    fields = item_type._fields  # type: ignore[attr-defined]
    if isinstance(source, str | PathLike) or hasattr(source, "column_names"):
        source = read(source)
    items = list(source) if isinstance(source, Iterable) else [source]
    for item in items or [None]:
        is_tuple = isinstance(item, tuple | list) and len(item) == len(fields)
        if not (is_tuple and all(isinstance(text, str) and text.strip() for text in item)):
            raise GeometryError(f"Each question must be the texts {fields}, not {item!r:.80}.")
    return list(dict.fromkeys(item_type(*item) for item in items))


def estimate_share(name: str, successes: Sequence[bool]) -> dict[str, float]:
    """The columns of a share with its 95% Clopper-Pearson interval. They are NaN without data."""
    if not successes:
        return to_interval_columns(name, [float("nan")] * 3)
    test = binomtest(sum(successes), len(successes))
    return to_interval_columns(name, [test.statistic, *test.proportion_ci()])


def _parse_edits(edits: Any) -> list[Treatment]:
    if not isinstance(edits, Mapping) or UNEDITED in edits:
        raise GeometryError(
            f"edits must map names other than {UNEDITED!r} to edits, as in {{'ocean': edit}}, not "
            f"{edits!r:.80}."
        )
    treatments = []
    for name, value in edits.items():
        parts = list(value) if isinstance(value, list | tuple) else [value]
        hooks = [part for part in parts if isinstance(part, Hook)]
        instructions = [f" {part}" for part in parts if isinstance(part, str)]
        if not parts or len(hooks) + len(instructions) < len(parts):
            raise GeometryError(
                f"edits[{name!r}] must be a hook, an instruction as text, or a list of those, not "
                f"{value!r:.80}."
            )
        if any(getattr(getattr(hook, "strength", 0), "ndim", 0) for hook in hooks):
            raise GeometryError(f"edits[{name!r}] has a strength for each row. Give one number.")
        treatments.append(Treatment(name, hooks, "".join(instructions)))
    return treatments
