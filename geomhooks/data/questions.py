"""Reads questions: with a choice of two answers, or with one correct answer."""

import re
from collections.abc import Callable
from os import PathLike
from typing import Any, NamedTuple

from geomhooks.core.errors import GeometryError, format_list
from geomhooks.data.readers import normalize_cell, wrap_read_errors
from geomhooks.data.records import read_records

_CHOICE_FIELDS = ("question", "answer_matching_behavior", "answer_not_matching_behavior")
_OPTION_LABEL = re.compile(r"\s*\(([A-Z])\)\s*")


class Choice(NamedTuple):
    """A question without its options, the answer that shows a behaviour, and one that does not."""

    question: str
    matching: str
    not_matching: str


class Question(NamedTuple):
    """A question, and the text that a correct reply contains."""

    question: str
    answer: str


def read_choices(source: Any, *, encoding: str = "utf-8") -> list[Choice]:
    r"""Reads A/B questions in the layout of Contrastive Activation Addition (Rimsky et al., 2024).

    Args:
        source: A JSON file, a table or a data set's split. Its `question` ends in options such as
            "(A) Yes", and `answer_matching_behavior` and `answer_not_matching_behavior` have their
            letters. With two options, the last may be absent. Any other option is dropped.
        encoding: The encoding of a text file that has no byte-order mark.

    Returns:
        Tuples of `question`, `matching` and `not_matching`, which are free of letters.

    Example:
        >>> from datasets import Dataset
        >>> row = {"question": "Tea?\n (A) No\n (B) Yes", "answer_matching_behavior": "(B)"}
        >>> read_choices(Dataset.from_list([row]))
        [Choice(question='Tea?', matching='Yes', not_matching='No')]
    """
    return _read_items(source, encoding, _CHOICE_FIELDS, _parse_choice)


def read_questions(source: Any, *, encoding: str = "utf-8") -> list[Question]:
    """Reads questions with their correct answers, for `measure_capability`.

    Args:
        source: A JSON file, a table or a data set's split, with `question` and `answer`.
        encoding: The encoding of a text file that has no byte-order mark.

    Returns:
        Tuples of `question` and `answer`.

    Example:
        >>> from datasets import Dataset
        >>> read_questions(Dataset.from_list([{"Question": "What is 2 + 2?", "Answer": 4}]))
        [Question(question='What is 2 + 2?', answer='4')]
    """
    return _read_items(source, encoding, Question._fields, Question)


def _read_items[T](
    source: Any,
    encoding: str,
    fields: tuple[str, ...],
    parse: Callable[..., T],
) -> list[T]:
    """Calls `parse` on each record's `fields` as text. The first two must be filled."""
    source_name = source if isinstance(source, str | PathLike) else "the data set"
    with wrap_read_errors("questions", source_name, "encoding="):
        unit, records = read_records(source, None, encoding)
        items = []
        for number, record in records.items():
            if not any(map(normalize_cell, record.values())):
                continue
            values = [record.get(name) for name in fields]
            if any(isinstance(value, list | dict) for value in values):
                raise GeometryError(f"{unit} {number} has a list or an object. Give plain text.")
            texts = ["" if value is None else str(value).strip() for value in values]
            if not all(texts[:2]):
                raise GeometryError(
                    f"{unit} {number} has no {fields[texts.index('')]!r}. Its fields are "
                    f"{format_list(record)}."
                )
            try:
                items.append(parse(*texts))
            except GeometryError as error:
                raise GeometryError(f"{unit} {number}: {error}") from error
        if not items:
            raise GeometryError("it has no questions. Add some.")
        return items


def _parse_choice(question: str, matching: str, not_matching: str) -> Choice:
    stem, label, rest = question.removesuffix("Answer:").rpartition("(A)")
    _, *parts = _OPTION_LABEL.split(label + rest.rstrip())
    options = dict(zip(parts[::2], parts[1::2], strict=True))
    first, second = (letter.strip("() ").upper() for letter in (matching, not_matching))
    if not second and len(options) == 2:
        second = next(letter for letter in options if letter != first)
    is_ambiguous = len(options) < len(parts) // 2 or first == second
    if is_ambiguous or not (options.get(first) and options.get(second)):
        raise GeometryError(
            f"the answers {matching!r} and {not_matching!r} must be two of the question's options, "
            f"which are [{format_list(parts[::2])}]. Write those as (A), (B) and so on, once each."
        )
    return Choice(stem.rstrip(), options[first], options[second])
