"""Read and steer language models in the geometry of their unembedding, with controls."""

# Imported on first use, so that `geomhooks --help` loads no torch.
__lazy_modules__ = [
    "geomhooks.analysis.activations",
    "geomhooks.analysis.jacobian",
    "geomhooks.analysis.reward_scores",
    "geomhooks.analysis.reward_interventions",
    "geomhooks.analysis.separation",
    "geomhooks.calibration.edit",
    "geomhooks.calibration.search",
    "geomhooks.calibration.suggestions",
    "geomhooks.core.basis",
    "geomhooks.core.categorical",
    "geomhooks.core.concepts",
    "geomhooks.core.contrast",
    "geomhooks.core.errors",
    "geomhooks.core.vectors",
    "geomhooks.core.words",
    "geomhooks.data",
    "geomhooks.experiment.capability",
    "geomhooks.experiment.choices",
    "geomhooks.experiment.experiment",
    "geomhooks.results.results",
    "geomhooks.geometry",
    "geomhooks.hooks.handle",
    "geomhooks.hooks.clamp",
    "geomhooks.hooks.guide",
    "geomhooks.hooks.record",
    "geomhooks.hooks.steer",
    "geomhooks.hooks.swap",
    "geomhooks.layers",
    "geomhooks.rewards",
]

from geomhooks.analysis.activations import activations, fit_contrast_vectors
from geomhooks.analysis.jacobian import fit_layer_vectors
from geomhooks.analysis.reward_interventions import push_effects
from geomhooks.analysis.reward_scores import score_correlation
from geomhooks.analysis.separation import separation
from geomhooks.calibration.edit import CalibratedEdit
from geomhooks.calibration.search import calibrate_steering
from geomhooks.calibration.suggestions import suggest_words
from geomhooks.core.basis import GeometryBasis
from geomhooks.core.categorical import CategoricalGeometry
from geomhooks.core.concepts import ConceptDirection
from geomhooks.core.contrast import ContrastDirection
from geomhooks.core.errors import GeometryError, UnsupportedModelError
from geomhooks.core.vectors import Intervention, Measurement
from geomhooks.core.words import WordDirection
from geomhooks.data import (
    builtin_concepts,
    builtin_contexts,
    read_choices,
    read_concepts,
    read_contexts,
    read_contrast,
    read_questions,
    read_words,
)
from geomhooks.experiment.capability import measure_capability
from geomhooks.experiment.choices import build_choice_contrast, measure_choices
from geomhooks.experiment.experiment import Experiment
from geomhooks.geometry import RepresentationGeometry
from geomhooks.hooks.clamp import Clamp
from geomhooks.hooks.guide import Guide
from geomhooks.hooks.handle import attach
from geomhooks.hooks.record import Record
from geomhooks.hooks.steer import Steer
from geomhooks.hooks.swap import Swap
from geomhooks.layers import LayerVectors
from geomhooks.results.results import Results
from geomhooks.rewards import MultiObjectiveGeometry

# In the order of docs/api.md.
__all__ = [
    "RepresentationGeometry",
    "GeometryBasis",
    "Measurement",
    "Intervention",
    "ConceptDirection",
    "WordDirection",
    "ContrastDirection",
    "CategoricalGeometry",
    "MultiObjectiveGeometry",
    "LayerVectors",
    "fit_layer_vectors",
    "fit_contrast_vectors",
    "calibrate_steering",
    "CalibratedEdit",
    "suggest_words",
    "Steer",
    "Guide",
    "Swap",
    "Clamp",
    "Record",
    "attach",
    "Experiment",
    "Results",
    "measure_capability",
    "measure_choices",
    "build_choice_contrast",
    "activations",
    "separation",
    "score_correlation",
    "push_effects",
    "read_concepts",
    "read_contexts",
    "read_words",
    "read_contrast",
    "read_choices",
    "read_questions",
    "builtin_concepts",
    "builtin_contexts",
    "GeometryError",
    "UnsupportedModelError",
]
