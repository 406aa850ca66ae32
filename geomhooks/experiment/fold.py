"""What a method is fitted on: one fold of one concept."""

__lazy_modules__ = [
    "geomhooks.analysis.jacobian",
    "geomhooks.core.concepts",
    "geomhooks.core.vectors",
    "geomhooks.geometry",
    "geomhooks.hooks.base",
    "geomhooks.layers",
    "geomhooks.models.blocks",
    "numpy.random",
]

from collections.abc import Collection, Iterable
from enum import StrEnum
from typing import Any

from numpy.random import Generator

from geomhooks.analysis.jacobian import fit_layer_vectors
from geomhooks.core.concepts import ConceptDirection
from geomhooks.core.errors import GeometryError
from geomhooks.core.vectors import Vector
from geomhooks.geometry import RepresentationGeometry
from geomhooks.hooks.base import Hook
from geomhooks.layers import LayerVectors
from geomhooks.models.blocks import Layers


class ConceptKind(StrEnum):
    """What a concept is defined by. Error messages quote the values."""

    PAIRS = "token pairs"
    WORDS = "a word list"
    CONTRAST = "a contrast"


# A dataclass would resolve the lazy imports in its annotations, even quoted ones.
class Fold:
    """The input of a method's `fit` function, and a record of the data that the method used.

    Attributes:
        model: The unedited model, for methods that fit at a site other than the head.
        tokenizer: The tokenizer that was passed with `model`, if any.
        geometry: The run's geometry.
        concept: Built from the training pairs or words only, or else the `ContrastDirection`.
        held_out: The token IDs of the test pairs or words.
        draws: How many vectors a control returns.
        rng: Seeded by the experiment's seed, the method, the concept and the fold.
        layers: The experiment's `layers`.
        chat_arguments: The experiment's `chat`, `system_prompt` and `template_args`.
        cache: What all methods share on this fold.
        source_contexts: Digests of the contexts that built the edits. The run refuses them.
        expansions: The pairs that each call of `expand` found.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        geometry: RepresentationGeometry,
        concept: ConceptDirection,
        held_out: frozenset[int],
        draws: int,
        rng: Generator,
        layers: Layers = None,
        cache: dict[str, Any] | None = None,
        chat_arguments: dict[str, Any] | None = None,
    ) -> None:
        self.chat_arguments = chat_arguments or {}
        self.layers, self.cache = layers, {} if cache is None else cache
        self.model, self.tokenizer, self.geometry = model, tokenizer, geometry
        self.concept, self.held_out, self.draws, self.rng = concept, held_out, draws, rng
        self.source_contexts = set(concept.measurement.contexts)
        self.expansions: list[tuple[tuple[int, int], ...]] = []
        self._source_count = self._tracked_count = 0  # A tracked source has a known origin.

    @property
    def is_split_checked(self) -> bool:
        """Whether every source of a user-defined method was compared with the held-out data."""
        return 0 < self._source_count == self._tracked_count

    def expand(self, exclude: Iterable[int] = ()) -> ConceptDirection:
        """Calls `geometry.expand`, and records the found pairs for the `found_share` column."""
        concept = self.geometry.expand(self.concept, exclude=exclude)
        self.expansions.append(concept.found)
        return concept

    def fit_layer_vectors(self) -> LayerVectors:
        """The concept's Jacobian vectors, which are fitted once for all methods."""
        if "jacobian" not in self.cache:
            self.cache["jacobian"] = fit_layer_vectors(
                self.model, self.concept, self.tokenizer, layers=self.layers
            )
        return self.cache["jacobian"]

    def check_source(self, source: Vector | Hook, tokens: Collection[int], method: str) -> None:
        """Records the provenance of `source`, and raises if any of its `tokens` is held out."""
        self.source_contexts.update(source.contexts)
        self._source_count += 1
        self._tracked_count += bool(tokens or source.contexts) and not source.has_untracked_term
        if leaked := self.held_out.intersection(tokens):
            raise GeometryError(
                f"Method {method!r} was built from tokens that are held out for "
                f"{self.concept.name!r}, such as {self.geometry.spell(min(leaked))!r}. Pass "
                "held_out pairs without them, or a function of each fold's concept."
            )
