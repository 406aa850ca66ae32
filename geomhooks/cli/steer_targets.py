"""What `steer` can steer towards. Each target is read before the model loads, and built after."""

__lazy_modules__ = [
    "geomhooks",
    "geomhooks.core.contrast",
    "geomhooks.core.directions",
    "geomhooks.data.tokenization",
    "geomhooks.models.blocks",
    "geomhooks.models.sites",
]

from typing import Any, Literal

from geomhooks import (
    LayerVectors,
    RepresentationGeometry,
    WordDirection,
    activations,
    fit_contrast_vectors,
    fit_layer_vectors,
)
from geomhooks.cli.options import NamedPairs
from geomhooks.core.contrast import require_disjoint_contexts
from geomhooks.core.directions import Direction
from geomhooks.core.errors import GeometryError, format_list
from geomhooks.data.contexts import Context, is_blank, is_conversation
from geomhooks.data.tokenization import ContextEncoder
from geomhooks.models.blocks import Layers
from geomhooks.models.sites import HeadAdapter


class Target:
    """A concept. Building it also sets `provenance` for the caption, and `json_fields`."""

    name: str
    provenance: str
    json_fields: dict[str, Any]
    layer_shifts = "6,8,10,12"

    def build_direction(
        self, model: Any, tokenizer: Any, geometry: RepresentationGeometry
    ) -> Direction:
        raise NotImplementedError

    def fit_layers(
        self, model: Any, tokenizer: Any, geometry: RepresentationGeometry, layers: Layers
    ) -> LayerVectors:
        direction = self.build_direction(model, tokenizer, geometry)
        return fit_layer_vectors(model, direction, tokenizer, layers=layers)


class PairTarget(Target):
    layer_shifts = "-10,-5,5,10"

    def __init__(self, source: NamedPairs, screen: bool) -> None:
        self.name, self._source, self._screen = source.name, source, screen

    def build_direction(
        self, model: Any, tokenizer: Any, geometry: RepresentationGeometry
    ) -> Direction:
        concept = self._source.build_concept(geometry, self._screen)
        lo, hi = concept.words[0]
        self.provenance = (
            f"from {len(concept.pairs)} usable pairs of {len(self._source.pairs)}.\n"
            f"A positive shift steers towards each pair's second word, as from {lo!r} to {hi!r}.\n"
            "One prompt is only an illustration. For a test with controls, use geomhooks run."
        )
        self.json_fields = {"pairs": len(concept.pairs)}
        return concept


class WordTarget(Target):
    def __init__(self, name: str, words: list[str]) -> None:
        self.name, self._words = name, words

    def build_direction(
        self, model: Any, tokenizer: Any, geometry: RepresentationGeometry
    ) -> WordDirection:
        concept = geometry.concept_from_words(self._words, self.name)
        self.provenance = (
            "a word list and not a counterfactual direction.\n"
            f"Its tokens: {format_list(map('|'.join, concept.token_texts))}.\n"
            "One prompt is only an illustration. For a test with controls, use geomhooks run."
        )
        self.json_fields = {"words": dict(zip(concept.words, concept.token_texts, strict=True))}
        return concept


class ContrastTarget(Target):
    layer_shifts = "-40,-20,20,40"

    def __init__(
        self,
        name: str,
        sides: tuple[list[Context], ...],
        template_args: dict[str, Any],
        pool: Literal["last", "mean"],
    ) -> None:
        self.name = name
        self._lo, self._hi = ([text for text in side if not is_blank(text)] for side in sides)
        self.has_conversations = any(map(is_conversation, self._lo + self._hi))
        self._template_args, self._pool = template_args, pool
        self.provenance = (
            f"estimated from {len(self._lo)} + {len(self._hi)} contexts and not metric-derived.\n"
            "A positive shift steers towards the texts of --hi.\n"
            "One prompt is only an illustration. For a test with controls, use Experiment.generate."
        )
        self.json_fields = {"estimated_from_contexts": {"lo": len(self._lo), "hi": len(self._hi)}}

    def build_direction(
        self, model: Any, tokenizer: Any, geometry: RepresentationGeometry
    ) -> Direction:
        prepend_bos = _choose_prepend_bos(self._lo + self._hi, model, tokenizer)
        lo, hi = (
            activations(
                model,
                geometry,
                side,
                tokenizer,
                pool=self._pool,
                prepend_bos=prepend_bos,
                template_args=self._template_args if any(map(is_conversation, side)) else None,
            )
            for side in (self._lo, self._hi)
        )
        require_disjoint_contexts(lo, hi, f"contrast {self.name!r}", self._lo)
        return geometry.contrast(lo, hi, self.name)

    def fit_layers(
        self, model: Any, tokenizer: Any, geometry: RepresentationGeometry, layers: Layers
    ) -> LayerVectors:
        return fit_contrast_vectors(
            model,
            self._lo,
            self._hi,
            tokenizer,
            layers=layers,
            pool=self._pool,
            name=self.name,
            prepend_bos=_choose_prepend_bos(self._lo + self._hi, model, tokenizer),
            template_args=self._template_args if self.has_conversations else None,
        )


def _choose_prepend_bos(contexts: list[Context], model: Any, tokenizer: Any) -> bool | None:
    """Mean pooling skips the first position, so a text of one token needs BOS before it."""
    texts = [context for context in contexts if isinstance(context, str)]
    chunks = (
        ContextEncoder(HeadAdapter(model), tokenizer, None, None).iter_chunks(texts)
        if texts
        else ()
    )
    # Lengths line up with texts unless one has no token, which `activations` refuses.
    lengths = (len(row) for rows in chunks for row in rows)
    short_texts = [text for text, length in zip(texts, lengths, strict=False) if length < 2]
    if short_texts and (tokenizer.bos_token_id is None or len(texts) < len(contexts)):
        raise GeometryError(
            "A text's first token is not read, and these have no other: "
            f"{format_list(short_texts)}. Put each in a phrase or a sentence."
        )
    return True if short_texts else None
