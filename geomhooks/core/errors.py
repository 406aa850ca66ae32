"""Exception types, helpers for their messages, and validation of numeric arguments.

A message names the operation, the offending value and the remedy.
"""

import math
from collections.abc import Callable, Iterable
from numbers import Integral
from typing import Any

_MAX_LISTED_ITEMS = 20
_MAX_ITEM_LENGTH = 500
_MAX_SUMMARY_LENGTH = 300


class GeometryError(ValueError):
    """An input for which geomhooks can't compute a correct result."""


class UnsupportedModelError(GeometryError):
    """A model whose head is not a plain linear map of its final norm's output."""


def summarize_error(error: BaseException) -> str:
    """The first line of another library's error message, or the error's type if it has none."""
    return str(error).strip().split("\n")[0][:_MAX_SUMMARY_LENGTH] or type(error).__name__


def format_list(
    items: Iterable[Any], separator: str = ", ", show: Callable[[Any], str] = repr
) -> str:
    """Joins the first items for an error message, and counts the rest.

    >>> format_list(range(1000)).endswith("18, 19, and 980 more")
    True
    """
    items = list(items)
    texts = [
        text if len(text) <= _MAX_ITEM_LENGTH else f"{text[:_MAX_ITEM_LENGTH]}..."
        for text in map(show, items[:_MAX_LISTED_ITEMS])
    ]
    if len(items) > len(texts):
        texts.append(f"and {len(items) - len(texts):,} more")
    return separator.join(texts)


def require_finite_number(value: Any, name: str) -> float:
    """Returns `value` as a float, or raises an error that names the argument."""
    try:
        if not isinstance(value, str | bool) and math.isfinite(value):
            return float(value)
    except (TypeError, ValueError, RuntimeError):  # fmt: skip
        pass
    raise GeometryError(f"{name} must be a finite number, not {value!r:.80}.")


def require_integer(value: Any, name: str, minimum: int, maximum: int | None = None) -> int:
    """Returns `value` as an int within the bounds, or raises an error that names the argument."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise GeometryError(f"{name} must be an integer of at least {minimum}, not {value!r:.80}.")
    if maximum is not None and int(value) > maximum:
        raise GeometryError(f"{name} may be at most {maximum:,}, not {value!r:.80}.")
    return int(value)


def validate_ridge(ridge: float | None) -> float | None:
    """Returns `ridge` as a positive float, or None for an exact fit."""
    if ridge is not None and require_finite_number(ridge, "ridge") <= 0:
        raise GeometryError(f"ridge must be positive, not {ridge}. Leave it out for an exact fit.")
    return None if ridge is None else float(ridge)
