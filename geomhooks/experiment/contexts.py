"""Streams a run's contexts as chunks of token IDs, in one or more passes."""

import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

from geomhooks.core.errors import GeometryError
from geomhooks.data.tokenization import CHUNK_SIZE, ContextEncoder, TokenRows
from geomhooks.experiment import distributed
from geomhooks.experiment.conditions import FittedMethod
from geomhooks.experiment.fold import ConceptKind

# The iterators that a run started and did not exhaust, by id. Most have no weak references.
_PARTLY_READ: dict[int, Iterator[Any]] = {}


class ContextStream:
    """Chunks of token IDs, identical in every process.

    The source is read once, so it may be a generator. `enable_replay` enables further passes.
    """

    def __init__(
        self,
        contexts: Iterable[Any],
        encoder: ContextEncoder,
        progress: Callable[[int], object] | None = None,
    ) -> None:
        self.encoder = encoder
        self.is_single_use = isinstance(contexts, Iterator)
        self.has_partial_chunk = False
        self._contexts, self._progress = contexts, progress
        self._is_first_pass, self._completed_count = True, 0
        self._cache: TemporaryDirectory[str] | None = None
        self._fitted_methods: list[FittedMethod] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._cache is not None:
            self._cache.cleanup()

    def enable_replay(self) -> None:
        """Caches the first pass in a temporary directory. Call it before that pass."""
        self._cache = self._cache or TemporaryDirectory(prefix="geomhooks-")

    def get_cache_path(self, filename: str) -> Path | None:
        """A path that lasts as long as the stream, or None if the stream has a single pass."""
        return None if self._cache is None else Path(self._cache.name, filename)

    def exclude_source_contexts(self, fitted_methods: Iterable[FittedMethod]) -> None:
        """Makes later passes raise on any context that built one of `fitted_methods`."""
        self._fitted_methods += fitted_methods

    def advance_progress(self) -> None:
        """Reports one more context in each process, assuming that they run at the same speed."""
        if self._is_first_pass:
            estimate = self._completed_count + distributed.get_process_count()
            self._report_progress(min(estimate, self.encoder.counts["used"]))

    def __iter__(self) -> Iterator[TokenRows]:
        sources = {digest: f for f in self._fitted_methods for digest in f.source_contexts}
        for rows in self._iter_chunks():
            if sources:
                self._reject_source_contexts(rows, sources)
            yield rows
        self._is_first_pass = False

    def _iter_chunks(self) -> Iterator[TokenRows]:
        if (path := self.get_cache_path("contexts.jsonl")) is None:
            yield from self._read_source()
        elif self._is_first_pass:
            with path.open("w") as file:
                for rows in self._read_source():
                    print(json.dumps(rows), file=file)
                    yield rows
        else:
            with path.open() as file:
                yield from map(json.loads, file)

    def _read_source(self) -> Iterator[TokenRows]:
        subject = "contexts in the same order"
        chunk_size = CHUNK_SIZE * distributed.get_process_count()
        for rows in self.encoder.iter_chunks(_iter_from_start(self._contexts), chunk_size):
            self.has_partial_chunk = len(rows) < chunk_size
            distributed.require_same(subject, rows)
            yield rows
            self._report_progress(self.encoder.counts["used"])
        distributed.require_same(subject, "end of stream")

    def _reject_source_contexts(self, rows: TokenRows, sources: dict[int, FittedMethod]) -> None:
        for row in rows:
            if leaked := self.encoder.hasher.compute_equivalent_digests(row) & sources.keys():
                fitted = sources[min(leaked)]
                subject = f"Method {fitted.method.name!r}"
                if fitted.split.concept_kind is ConceptKind.CONTRAST:
                    subject = f"The contrast {fitted.split.name!r}, or an edit of it,"
                raise GeometryError(
                    f"{subject} was built from the context {self.encoder.decode_text(row)!r:.80}, "
                    "so it can't be tested there. Remove its source texts from the contexts."
                )

    def _report_progress(self, completed_count: int) -> None:
        self._completed_count = completed_count
        if self._progress is not None:
            self._progress(completed_count)


def create_partly_read_error(evidence: str) -> GeometryError:
    return GeometryError(
        f"The contexts are a generator or iterator, which can be read only once, and {evidence}. "
        "The run would cover only the remainder. Pass a new iterator, or a list."
    )


def _iter_from_start(contexts: Iterable[Any]) -> Iterator[Any]:
    iterator = iter(contexts)
    if id(iterator) in _PARTLY_READ:
        raise create_partly_read_error("an earlier run has read part of it")
    if iterator is contexts:
        _PARTLY_READ[id(iterator)] = iterator
    # `yield from` would close the user's generator when this one is garbage-collected.
    for context in iterator:  # noqa: UP028
        yield context
    _PARTLY_READ.pop(id(iterator), None)
