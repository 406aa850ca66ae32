"""Steering methods. To add a built-in one, write its `fit` function here, under `@built_in`.

`geomhooks --help` lists the methods, so modules that load torch are imported lazily.
"""

__lazy_modules__ = [
    "geomhooks.analysis.word_means",
    "geomhooks.calibration.search",
    "geomhooks.core.concepts",
    "geomhooks.core.vectors",
    "geomhooks.hooks.clamp",
    "geomhooks.hooks.guide",
    "geomhooks.hooks.positions",
    "geomhooks.hooks.steer",
    "geomhooks.hooks.swap",
    "geomhooks.layers",
    "jaxtyping",
    "numpy",
    "torch",
]

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from jaxtyping import Float
from torch import Tensor

from geomhooks.analysis.word_means import compute_word_differences
from geomhooks.calibration.search import calibrate_steering
from geomhooks.core.concepts import ConceptDirection
from geomhooks.core.errors import GeometryError
from geomhooks.core.vectors import Intervention, require_intervention
from geomhooks.experiment.fold import ConceptKind, Fold
from geomhooks.hooks.clamp import Clamp
from geomhooks.hooks.guide import Guide
from geomhooks.hooks.positions import AFTER_FIRST
from geomhooks.hooks.steer import Steer
from geomhooks.hooks.swap import Swap
from geomhooks.layers import LayerMethod, LayerVectors
from geomhooks.results.schema import Role

type Vectors = Float[Tensor, "draw d"]
# Maps a shift to a hook, a list of hooks or a context manager.
type EditFactory = Callable[[float], Any]
type FitResult = Vectors | EditFactory | list[EditFactory]
type Fit = Callable[[Fold], FitResult | None]
type UserVector = Intervention | LayerVectors
type UserVectors = Mapping[str, UserVector] | Callable[[ConceptDirection], UserVector]
type UserEdit = Callable[[ConceptDirection, float], Any]

# The shift at which layer vectors have a strength of 1. The default shifts for text are
# then strengths of 0.2 to 0.8.
LAYER_SHIFT_UNIT = 20
# The same for a calibrated edit, whose default strengths are then 0.5 to 2.
CALIBRATED_SHIFT_UNIT = 8


@dataclass(frozen=True)
class Method:
    """A way to edit the model, given a concept.

    Attributes:
        name: Its name in tables, which also seeds its random numbers.
        role: How tables, verdicts and figures treat it.
        fit: Returns vectors, which are multiplied by the shift; or a function from the shift to
            an edit, or a list with one for each draw; or None to skip the concept.
        description: What the report says that it is.
        concept_kinds: The kinds of concept that `fit` accepts.
        aimed: False if any effect on the concept is due to chance.
        is_default: Whether it runs on the next token when `methods` is None.
        edits_layers: Whether it edits at `Fold.layers`. `random` then brings `random_layers`.
        is_prompted: Whether the concept's instruction is added to each context.
        is_text_only: Whether it is judged only on generated text, and not on the next token.
    """

    name: str
    role: Role
    fit: Fit
    description: str = ""
    concept_kinds: tuple[ConceptKind, ...] = (ConceptKind.PAIRS,)
    aimed: bool = True
    is_default: bool = False
    edits_layers: bool = False
    is_prompted: bool = False
    is_text_only: bool = False


ANY_CONCEPT = tuple(ConceptKind)
PAIRS_OR_WORDS = (ConceptKind.PAIRS, ConceptKind.WORDS)
UNEDITED, PROMPT = "unedited", "prompt"
PROMPT_PREFIX = f"{PROMPT}+"  # Before a method's name, for that method and the prompt together
# The methods that generate text when `methods` is None, in the order of the tables.
DEFAULT_TEXT_NAMES = {
    ConceptKind.CONTRAST: ("noop", "guide", "difference", "random"),
    ConceptKind.PAIRS: ("guide", "metric", "random"),
    ConceptKind.WORDS: ("guide", "jacobian", PROMPT, "random"),
}
REGISTRY: dict[str, Method] = {}


def create_vector_method(name: str, source: UserVectors) -> Method:
    """The method for an entry of `interventions=`."""

    def fit(fold: Fold) -> Vectors | EditFactory | None:
        concept, label = fold.concept, f"Method {name!r}"
        given = source.get(concept.name) if isinstance(source, Mapping) else source(concept)
        if given is None and isinstance(source, Mapping):
            return None
        if isinstance(given, LayerVectors):
            return partial(create_layer_edit, given)
        vector = require_intervention(given, label)
        fold.geometry.basis.require_equal(vector.basis, label)
        if vector.raw.ndim != 1:
            raise GeometryError(f"{label} must give one vector for each concept, not {vector}.")
        fold.check_source(vector, vector.tokens, name)
        return vector.raw.detach().to(concept.measurement.raw, copy=True)[None]

    return Method(name, Role.CANDIDATE, fit, concept_kinds=ANY_CONCEPT)


def create_edit_method(name: str, function: UserEdit) -> Method:
    """The method for an entry of `edits=`."""
    return Method(
        name, Role.CANDIDATE, lambda f: partial(function, f.concept), concept_kinds=ANY_CONCEPT
    )


def add_prompt(method: Method) -> Method:
    """The method that makes the same edit, and also gives the model the concept's instruction."""
    return replace(method, name=PROMPT_PREFIX + method.name, is_prompted=True, is_text_only=True)


def built_in(role: Role, description: str, **options: Any) -> Callable[[Fit], Fit]:
    """Registers a `fit` function as the method of the same name. `options` are `Method` fields."""

    def register(fit: Fit) -> Fit:
        REGISTRY[fit.__name__] = Method(fit.__name__, role, fit, description, **options)
        return fit

    return register


@built_in(
    Role.BASELINE, "the model as it is", concept_kinds=ANY_CONCEPT, aimed=False, is_default=True
)
def unedited(fold: Fold) -> Vectors:
    return _create_zero_vector(fold)


@built_in(
    Role.BASELINE,
    "a hook that adds nothing",
    concept_kinds=ANY_CONCEPT,
    aimed=False,
    is_default=True,
)
def noop(fold: Fold) -> Vectors:
    return _create_zero_vector(fold)


@built_in(
    Role.CANDIDATE,
    "the concept's direction, corrected for how words vary",
    concept_kinds=PAIRS_OR_WORDS,
    is_default=True,
)
def metric(fold: Fold) -> Vectors:
    g, dual = fold.concept.measurement.raw, fold.concept.dual.raw
    return (dual / (g @ dual))[None]


@built_in(
    Role.REFERENCE,
    "the pairs' plain mean difference, uncorrected",
    concept_kinds=PAIRS_OR_WORDS,
    is_default=True,
)
def raw(fold: Fold) -> Vectors:
    g = fold.concept.measurement.raw
    return (g / (g @ g))[None]


@built_in(
    Role.CONTROL, "a random direction", concept_kinds=ANY_CONCEPT, aimed=False, is_default=True
)
def random(fold: Fold) -> Vectors:
    return _scale_control(fold, _draw_normal(fold))


@built_in(Role.CONTROL, "the direction of pairs flipped at random", aimed=False, is_default=True)
def shuffled(fold: Fold) -> Vectors:
    differences = fold.concept.whitened_differences
    signs = fold.rng.choice([-1.0, 1.0], (fold.draws, len(differences)))
    return _scale_control(fold, differences.new_tensor(signs) @ differences)


@built_in(Role.CONTROL, "the pairs' direction under a correction turned at random", is_default=True)
def rotated(fold: Fold) -> Vectors:
    """`Q L^-1 Q^T g` for the metric's eigenvalues `L` and a random rotation `Q`, without forming Q.

    `u = Q^T g` is uniform on the sphere. `Q` maps the component of `L^-1 u` that is orthogonal to
    `u` to a uniform direction orthogonal to `g`.
    """
    geometry, g = fold.geometry, _normalize(fold.concept.measurement.raw)
    u, noise = _normalize(_draw_normal(fold)), _draw_normal(fold)
    orthogonal = _normalize(noise - (noise @ g).outer(g))
    image = u / (geometry.eigenvalues + (geometry.ridge or 0))
    parallel_norm = (u * image).sum(-1, keepdim=True)
    orthogonal_norm = (image - parallel_norm * u).norm(dim=-1, keepdim=True)
    vectors = geometry.intervention(parallel_norm * g + orthogonal_norm * orthogonal)
    return _scale_control(fold, geometry.whiten(vectors))


@built_in(Role.CANDIDATE, "the concept's reading, set to the shift", concept_kinds=ANY_CONCEPT)
def clamp(fold: Fold) -> EditFactory:
    return partial(Clamp, fold.concept)


@built_in(
    Role.CANDIDATE,
    "the corrected direction, applied only where the text stays fluent",
    concept_kinds=ANY_CONCEPT,
)
def guide(fold: Fold) -> EditFactory:
    return partial(Guide, fold.concept.intervention(shift=1.0))


@built_in(Role.CANDIDATE, "the direction of the pairs and those found with them in the vocabulary")
def expanded(fold: Fold) -> Vectors:
    return fold.expand(exclude=fold.held_out).intervention(shift=1.0).raw[None]


@built_in(Role.CANDIDATE, "a move inside each of the pairs and those found with them")
def swap(fold: Fold) -> EditFactory:
    return partial(Swap, fold.expand())


@built_in(Role.CANDIDATE, "the difference of means", concept_kinds=(ConceptKind.CONTRAST,))
def difference(fold: Fold) -> Vectors:
    """The counterpart of `metric` for a contrast, whose vector is not derived from the metric."""
    return fold.concept.intervention(shift=1.0).raw[None]


@built_in(
    Role.CANDIDATE,
    "the direction at each edited layer that most raises the concept's reading",
    concept_kinds=ANY_CONCEPT,
    edits_layers=True,
)
def jacobian(fold: Fold) -> EditFactory:
    return partial(create_layer_edit, fold.fit_layer_vectors())


@built_in(
    Role.CANDIDATE,
    "the mean change of layers' activations when a text ends in one of the concept's words",
    concept_kinds=PAIRS_OR_WORDS,
    edits_layers=True,
)
def difference_of_means(fold: Fold) -> EditFactory:
    vectors = fold.fit_layer_vectors()
    differences = compute_word_differences(fold.model, fold.tokenizer, fold.concept, vectors.layers)
    return partial(
        create_layer_edit, vectors.redirect(differences, LayerMethod.DIFFERENCE_OF_MEANS)
    )


@built_in(
    Role.CONTROL,
    "a random direction at each edited layer",
    concept_kinds=ANY_CONCEPT,
    aimed=False,
    edits_layers=True,
)
def random_layers(fold: Fold) -> list[EditFactory]:
    draws = (fold.fit_layer_vectors().randomize(fold.rng) for _ in range(fold.draws))
    return [partial(create_layer_edit, vectors) for vectors in draws]


@built_in(
    Role.CANDIDATE,
    "the edit that calibrate_steering chooses, which a shift of 8 applies as it is",
    concept_kinds=ANY_CONCEPT,
    edits_layers=True,
    is_text_only=True,
)
def calibrated(fold: Fold) -> EditFactory:
    if "calibrated" not in fold.cache:
        fold.cache["calibrated"] = calibrate_steering(
            fold.model, fold.concept, fold.tokenizer, layers=fold.layers, **fold.chat_arguments
        )
    edit = fold.cache["calibrated"]

    def scale_edit(shift: float) -> Any:
        edit.strength = shift / CALIBRATED_SHIFT_UNIT
        return edit

    return scale_edit


@built_in(
    Role.REFERENCE,
    "an instruction in the prompt, with no edit",
    concept_kinds=ANY_CONCEPT,
    is_prompted=True,
    is_text_only=True,
)
def prompt(fold: Fold) -> Vectors:
    return _create_zero_vector(fold)


def create_layer_edit(vectors: LayerVectors, shift: float | list[float]) -> Steer:
    """Steers with layer vectors. `shift` may have one value for each batch row."""
    return Steer(vectors, np.divide(shift, LAYER_SHIFT_UNIT).tolist(), where=AFTER_FIRST)


def _create_zero_vector(fold: Fold) -> Vectors:
    g = fold.concept.measurement.raw
    return g.new_zeros(1, len(g))


def _normalize(x: Tensor) -> Tensor:
    return x / x.norm(dim=-1, keepdim=True).clamp_min(1e-300)


def _draw_normal(fold: Fold) -> Vectors:
    g = fold.concept.measurement.raw
    return g.new_tensor(fold.rng.standard_normal((fold.draws, len(g))))


def _scale_control(fold: Fold, whitened: Vectors) -> Vectors:
    """Unwhitens directions, at the `M`-norm of `metric`'s vector, which is 1 / |W g|."""
    scaled = _normalize(whitened) / fold.concept.whitened.norm()
    return fold.geometry.unwhiten(scaled, Intervention).raw
