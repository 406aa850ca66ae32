"""Tokens and counterfactual token pairs, as users pass them."""

from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any, Self, cast

from geomhooks.core.errors import GeometryError

Token = str | int
Pairs = Sequence[Sequence[Token]]

HEADER_ADVICE = "Pass header=True (--header) if it is one, and header=False (--no-header) if not"
NOT_ONE_TOKEN_MESSAGE = "is not one known token"


class AnnotatedPair(tuple[Token, ...]):
    """A pair with metadata about its source.

    Attributes:
        origin: Its file and line, for error messages.
        may_be_header: Whether it is the first row of a table that has no recognized header.
        is_found: Whether `expand` found it, in which case it must not be held out.
    """

    origin: str
    may_be_header: bool
    is_found: bool

    def __new__(
        cls,
        tokens: Sequence[Token],
        origin: str = "",
        may_be_header: bool = False,
        is_found: bool = False,
    ) -> Self:
        self = super().__new__(cls, tokens)
        self.origin, self.may_be_header, self.is_found = origin, may_be_header, is_found
        return self


def is_found_pair(pair: object) -> bool:
    return getattr(pair, "is_found", False)


def mark_found[Pair: tuple](pair: Pair, is_found: bool) -> Pair:
    """Returns `pair`, annotated as found if `is_found`."""
    return cast(Pair, AnnotatedPair(pair, is_found=True)) if is_found else pair


def to_token_id(token: Any) -> int:
    """Converts a Python, NumPy or PyTorch integer to an `int`.

    >>> import torch
    >>> [to_token_id(token) for token in torch.tensor([673, 2])]
    [673, 2]
    """
    if type(token) is int:
        return token
    is_scalar_array = hasattr(token, "item") and all(size == 1 for size in token.shape)
    value = token.item() if is_scalar_array else token
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise GeometryError(f"{token!r:.80} is not a token ID, which is a single integer")
    return int(value)


def to_token_ids(tokens: Iterable[Any]) -> list[int]:
    """Applies `to_token_id` to each element of a list, an array or a tensor."""
    return list(map(to_token_id, tokens.tolist() if hasattr(tokens, "tolist") else tokens))
