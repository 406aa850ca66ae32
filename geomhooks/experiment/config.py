"""Validates and normalizes an experiment's arguments, before any model is loaded."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict
from itertools import chain, islice
from typing import Any

import numpy as np

from geomhooks.core.contrast import ContrastDirection
from geomhooks.core.errors import GeometryError, format_list, require_finite_number, require_integer
from geomhooks.core.pairs import Pairs, is_found_pair
from geomhooks.core.vectors import Vector
from geomhooks.core.words import WordDirection, validate_words
from geomhooks.data.chat_template import ChatOptions
from geomhooks.data.tokenization import Contexts, open_contexts
from geomhooks.experiment.fold import ConceptKind
from geomhooks.experiment.methods import (
    DEFAULT_TEXT_NAMES,
    PROMPT_PREFIX,
    REGISTRY,
    UNEDITED,
    Method,
    UserEdit,
    UserVectors,
    add_prompt,
    create_edit_method,
    create_vector_method,
)
from geomhooks.experiment.splits import DroppedPairs, Split, split_concepts, split_words
from geomhooks.geometry import RepresentationGeometry
from geomhooks.hooks.base import Hook
from geomhooks.layers import LayerVectors
from geomhooks.models.blocks import Layers
from geomhooks.results.schema import Role

MAX_SHIFT = 1e6
# Every edit is measured on every concept, so the cost is quadratic in their count.
MAX_CONCEPT_COUNT = 1000
# Each draw, shift and ridge adds conditions that are evaluated on every context.
MAX_CONTROL_DRAWS = MAX_SWEEP_LENGTH = 10_000
DEFAULT_METHOD_NAMES = tuple(name for name, method in REGISTRY.items() if method.is_default)
# A user's method may have the name of any other built-in, which it then replaces.
_RESERVED_NAMES = (*DEFAULT_METHOD_NAMES, "random_layers")
DEFAULT_SHIFTS = (1.0, 2.0, 4.0, 8.0)
# Changing a text takes a larger shift than changing the next token.
DEFAULT_TEXT_SHIFTS = (4.0, 8.0, 12.0, 16.0)
_MANIFEST_SETTINGS = "shifts methods seed folds draws matched_effect screen prepend_bos chat"


class ExperimentConfig:
    """The arguments of `Experiment`, which documents them.

    `concepts` keeps the concepts of token pairs, `word_lists` those of words, and `contrasts` the
    others.
    """

    def __init__(
        self,
        concepts: Mapping[str, Pairs | Sequence[str] | WordDirection | ContrastDirection],
        contexts: Contexts,
        *,
        held_out: Mapping[str, Pairs | Sequence[str]] | None = None,
        shifts: Iterable[float] | None = None,
        methods: Sequence[str] | None = None,
        layers: Layers = None,
        prepend_bos: bool | None = None,
        seed: int = 0,
        interventions: Mapping[str, UserVectors] | None = None,
        edits: Mapping[str, UserEdit] | None = None,
        quadruples: Mapping[str, Pairs] | None = None,
        folds: int = 5,
        draws: int = 3,
        matched_effect: float = 2.0,
        max_tokens: int | None = None,
        screen: bool = False,
        chat: bool = False,
        system_prompt: str | None = None,
        template_args: Mapping[str, Any] | None = None,
    ) -> None:
        self.concepts, self.word_lists, self.contrasts = _parse_concepts(concepts)
        self.concept_names = list(concepts)
        self.held_out = _parse_pairs(held_out or {}, "held_out")
        self.held_out_words = {
            name: validate_words(self.held_out.pop(name))
            for name in self.word_lists.keys() & self.held_out
        }
        self.quadruples = _parse_pairs(quadruples or {}, "quadruples")
        self.user_methods = _parse_user_methods(interventions or {}, edits or {})
        self._require_known_concepts((interventions or {}).values())
        self._reject_found_test_pairs()

        self.has_default_methods = methods is None
        names = DEFAULT_METHOD_NAMES if methods is None else to_list(methods, "methods")
        self.named_methods = self._resolve_methods([*names, *self.user_methods])
        token_methods = tuple(method for method in self.named_methods if not method.is_text_only)
        self.method_objects = token_methods or (REGISTRY[UNEDITED],)
        self.methods = tuple(method.name for method in self.method_objects)
        self.layers = list(layers) if isinstance(layers, Iterator) else layers

        self.shifts = DEFAULT_SHIFTS if shifts is None else _parse_shifts(shifts)
        self.text_shifts = DEFAULT_TEXT_SHIFTS if shifts is None else self.shifts
        self.matched_effect = parse_shift(matched_effect, "matched_effect")

        self.contexts = open_contexts(contexts)
        self.prepend_bos, self.screen, self.chat = prepend_bos, screen, bool(chat)
        self.chat_options = ChatOptions(system_prompt, template_args)
        self.seed = require_integer(seed, "seed", 0)
        self.folds = require_integer(folds, "folds", 2)
        self.draws = require_integer(draws, "draws", 1, MAX_CONTROL_DRAWS)
        self.max_tokens = (
            None if max_tokens is None else require_integer(max_tokens, "max_tokens", 1)
        )

    @property
    def settings(self) -> dict[str, Any]:
        """The manifest's `settings`."""
        values = {name: getattr(self, name) for name in _MANIFEST_SETTINGS.split()}
        return values | asdict(self.chat_options)

    def create_splits(
        self, geometry: RepresentationGeometry, folds: int | None = None
    ) -> tuple[list[Split], DroppedPairs]:
        """Each concept's split, with those of pairs first, and the pairs that were dropped."""
        splits, dropped = split_concepts(
            geometry, self.concepts, self.held_out, folds or self.folds, self.seed, self.screen
        )
        for name, words in self.word_lists.items():
            held_out = self.held_out_words.get(name)
            splits.append(split_words(geometry, name, words, held_out, self.seed))
        return splits + [Split.from_concepts(n, [c]) for n, c in self.contrasts.items()], dropped

    def select_text_methods(
        self, names: Sequence[str] | None, only: list[str]
    ) -> tuple[Method, ...]:
        """The methods that generate text for the concepts `only`. The first is `unedited`."""
        kinds = self._get_concept_kinds(only)
        if names is None and self.has_default_methods:
            defaults = (DEFAULT_TEXT_NAMES[kind] for kind in DEFAULT_TEXT_NAMES if kind in kinds)
            names = [*chain(*defaults), *self.user_methods]
        names = [m.name for m in self.named_methods] if names is None else to_list(names, "methods")
        methods = self._resolve_methods([UNEDITED, *names])
        for method in methods:
            if kinds.isdisjoint(method.concept_kinds):
                raise GeometryError(
                    f"The method {method.name!r} needs {' or '.join(method.concept_kinds)}, unlike "
                    f"the concepts {only}. Choose from {tuple(_filter_built_in(kinds))}."
                )
        return methods

    def _get_concept_kinds(self, names: Iterable[str]) -> set[ConceptKind]:
        kinds = dict.fromkeys(self.word_lists, ConceptKind.WORDS)
        kinds |= dict.fromkeys(self.contrasts, ConceptKind.CONTRAST)
        return {kinds.get(name, ConceptKind.PAIRS) for name in names}

    def _resolve_methods(self, names: list[Any]) -> tuple[Method, ...]:
        # The default names are those for pairs, so they are valid for any concepts.
        kinds = {ConceptKind.PAIRS, *self._get_concept_kinds(self.concept_names)}
        available = _filter_built_in(kinds) | self.user_methods
        choices = tuple(available)
        editing = [m for m in available.values() if m.role is not Role.BASELINE]
        available = {
            m.name: m for m in (add_prompt(m) for m in editing if not m.is_prompted)
        } | available
        if any(not isinstance(name, str) or name not in available for name in names):
            raise GeometryError(
                f"methods must be a list drawn from {choices}, not {names!r:.200}. For an edit "
                f"with the prompt, write {PROMPT_PREFIX!r} before its name."
            )
        if "random" in names and any(available[name].edits_layers for name in names):
            names = [*names, "random_layers"]
        return tuple(available[name] for name in dict.fromkeys(names))

    def _require_known_concepts(self, interventions: Iterable[UserVectors]) -> None:
        arguments = (self.held_out, self.quadruples, *interventions)
        names = {
            name for argument in arguments if isinstance(argument, Mapping) for name in argument
        }
        if unknown := names.difference(self.concept_names):
            raise GeometryError(
                f"[{format_list(sorted(unknown))}] are not among the concepts "
                f"[{format_list(self.concept_names)}]."
            )
        if word_lists := sorted(self.word_lists.keys() & self.quadruples):
            raise GeometryError(f"{word_lists} are word lists, which take no quadruples.")
        if contrasts := sorted(self.contrasts.keys() & {*self.held_out, *self.quadruples}):
            raise GeometryError(
                f"{contrasts} are contrasts, which take no held_out or quadruples. To test one on "
                "token pairs, make the pairs the concept, and pass the contrast's vector in "
                "interventions=."
            )

    def _reject_found_test_pairs(self) -> None:
        """Raises if `expand` found a test pair. Under cross-validation, every pair is one."""
        for name, pairs in (self.concepts | self.held_out).items():
            if (pair := next(filter(is_found_pair, pairs), None)) is None:
                continue
            if name in self.held_out:
                remedy = "Pass held_out pairs that expand did not select."
            elif origin := getattr(pair, "origin", ""):
                remedy = (
                    f"Remove the rows marked 'found' (the first is {origin}), and pass "
                    "methods=['expanded'] (--methods expanded) to repeat the search in each fold."
                )
            else:
                remedy = (
                    "Pass only its given pairs with methods=['expanded'], or others as held_out."
                )
            raise GeometryError(
                f"The found pairs of {name!r} were chosen for lying along its direction, so "
                f"holding them out would test nothing. {remedy}"
            )


def to_list(values: Any, parameter: str, max_length: int | None = None) -> list[Any]:
    """A single value or a non-empty iterable, as a list. Errors name the `parameter`."""
    is_iterable = np.iterable(values) and not isinstance(values, str)
    items = list(islice(values, max_length and max_length + 1)) if is_iterable else [values]
    if max_length is not None and len(items) > max_length:
        raise GeometryError(f"{parameter} may have at most {max_length:,} values.")
    if not items:
        raise GeometryError(f"{parameter} is empty. Give at least one.")
    return items


def _filter_built_in(kinds: set[ConceptKind]) -> dict[str, Method]:
    return {name: m for name, m in REGISTRY.items() if kinds.intersection(m.concept_kinds)}


def _has_string_keys(value: Any) -> bool:
    return isinstance(value, Mapping) and all(isinstance(key, str) for key in value)


def parse_shift(value: Any, parameter: str) -> float:
    shift = require_finite_number(value, parameter)
    if abs(shift) > MAX_SHIFT:
        raise GeometryError(f"{parameter} may be a million nats at most, not {shift:g}.")
    return shift


def _parse_shifts(shifts: Any) -> tuple[float, ...]:
    values = to_list(shifts, "shifts", MAX_SWEEP_LENGTH)
    return tuple(dict.fromkeys(parse_shift(value, "A shift") for value in values))


def _parse_concepts(
    concepts: Any,
) -> tuple[dict[str, list[Any]], dict[str, list[str]], dict[str, ContrastDirection]]:
    """The concepts of token pairs, the word lists, and the contrasts."""
    if not _has_string_keys(concepts) or not concepts:
        raise GeometryError(
            f"concepts must map each concept's name to a list, not {concepts!r:.80}."
        )
    if len(concepts) > MAX_CONCEPT_COUNT:
        raise GeometryError(
            f"An experiment takes at most {MAX_CONCEPT_COUNT:,} concepts, not {len(concepts):,}, "
            "since each is measured against every other. Run them in groups."
        )
    contrasts = {name: c for name, c in concepts.items() if isinstance(c, ContrastDirection)}
    word_lists = {
        name: validate_words(getattr(concept, "words", concept))
        for name, concept in concepts.items()
        if isinstance(concept, WordDirection) or _is_word_list(concept)
    }
    pairs = {n: c for n, c in concepts.items() if n not in contrasts and n not in word_lists}
    return _parse_pairs(pairs, "concepts"), word_lists, contrasts


def _is_word_list(value: Any) -> bool:
    is_collection = isinstance(value, Collection) and not isinstance(value, str | Mapping)
    return is_collection and {isinstance(item, str) for item in value} == {True}


def _parse_pairs(by_concept: Any, parameter: str) -> dict[str, list[Any]]:
    if not _has_string_keys(by_concept):
        raise GeometryError(
            f"{parameter} must map each concept's name to a list, not {by_concept!r:.80}."
        )
    parsed = {}
    for name, value in by_concept.items():
        if isinstance(value, Vector | LayerVectors | Hook):
            example = "edits={'mine': lambda concept, shift: hook}"
            if not isinstance(value, Hook):
                example = f"interventions={{'mine': {{{name!r}: intervention}}}}"
            raise GeometryError(
                f"{parameter}[{name!r}] must be a list of token pairs, but its type is "
                f"{type(value).__name__}. To test it, pass the pairs that it should move as the "
                f"concept, and add {example}."
            )
        parsed[name] = to_list(getattr(value, "pairs", value), f"{parameter}[{name!r}]")
    return parsed


def _parse_user_methods(interventions: Any, edits: Any) -> dict[str, Method]:
    _require_unused_names(interventions, "interventions", _RESERVED_NAMES)
    _require_unused_names(edits, "edits", [*_RESERVED_NAMES, *interventions])
    methods = {}
    for name, source in interventions.items():
        if not (isinstance(source, Mapping) or callable(source)):
            raise GeometryError(
                f"interventions[{name!r}] must map concepts to Interventions, or be a function "
                f"of a concept, not {source!r:.80}."
            )
        methods[name] = create_vector_method(name, source)
    for name, function in edits.items():
        # Hooks and some context managers are callable too, but not with a concept and a shift.
        if not callable(function) or isinstance(function, Hook | AbstractContextManager):
            raise GeometryError(
                f"edits[{name!r}] must be a function that returns the edit, such as "
                f"lambda concept, shift: Clamp(concept, shift), not {function!r:.80}."
            )
        methods[name] = create_edit_method(name, function)
    return methods


def _require_unused_names(by_method: Any, parameter: str, used_names: Iterable[str]) -> None:
    if not _has_string_keys(by_method):
        raise GeometryError(
            f"{parameter} must be a dict keyed by method name, not {by_method!r:.80}."
        )
    if duplicates := sorted(set(by_method).intersection(used_names)):
        raise GeometryError(
            f"{parameter}[{duplicates[0]!r}] needs another name: that method already exists."
        )
