"""Readers for users' files, and the built-in data.

The readers import no torch, so an invalid file is reported before a model is loaded.
"""

import os
from pathlib import Path

from geomhooks.core.pairs import AnnotatedPair
from geomhooks.data.contexts import read_contexts, read_hub_contexts
from geomhooks.data.contrast import read_contrast
from geomhooks.data.pairs import read_concepts
from geomhooks.data.questions import Question, read_choices, read_questions
from geomhooks.data.words import read_words

__all__ = [
    "builtin_concepts",
    "builtin_contexts",
    "read_choices",
    "read_concepts",
    "read_contexts",
    "read_contrast",
    "read_hub_contexts",
    "read_questions",
    "read_words",
]

_BUILTIN_DIRECTORY = Path(__file__).parent / "builtin"


def builtin_concepts() -> dict[str, list[AnnotatedPair]]:
    """The pairs that ship with geomhooks.

    Returns:
        Each concept's `(lo, hi)` pairs, by its name. Words have their leading space.

    Example:
        >>> (" king", " queen") in builtin_concepts()["gender"]
        True
    """
    # Origins are stored in published results, so they must not contain the installation path.
    prefix = f"{_BUILTIN_DIRECTORY}{os.sep}"
    return {
        name: [AnnotatedPair(pair, pair.origin.replace(prefix, "built-in ")) for pair in pairs]
        for name, pairs in read_concepts(_BUILTIN_DIRECTORY / "concepts.csv").items()
    }


def read_builtin_passages() -> list[str]:
    """Passages on no particular topic, over which `fit_layer_vectors` averages by default."""
    return (_BUILTIN_DIRECTORY / "passages.txt").read_text("utf-8").splitlines()


def read_builtin_prompts(chat: bool) -> list[str]:
    """The prompts of `calibrate_steering`: requests for a chat model, or else openings of texts."""
    name = "requests.txt" if chat else "openings.txt"
    return (_BUILTIN_DIRECTORY / name).read_text("utf-8").splitlines()


def read_builtin_questions() -> list[Question]:
    """The facts and copying tasks of `measure_capability`."""
    return read_questions(_BUILTIN_DIRECTORY / "questions.csv")


def builtin_contexts() -> list[str]:
    """The contexts that ship with geomhooks.

    Returns:
        The texts.

    Example:
        >>> len(builtin_contexts()) > 200
        True
    """
    return list(map(str, read_contexts(_BUILTIN_DIRECTORY / "contexts.csv")))
