"""Swap: moves probability inside each of a concept's pairs, and changes nothing else."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from geomhooks.core.concepts import ConceptDirection
from geomhooks.core.directions import reject_objectives
from geomhooks.core.errors import GeometryError, require_finite_number
from geomhooks.core.tensors import move_to_device
from geomhooks.hooks.base import Edit, Strength
from geomhooks.hooks.positions import Where
from geomhooks.models.forward_context import ForwardContext
from geomhooks.models.sites import Activation


class Swap(Edit):
    """Moves the log-odds inside each of a concept's pairs by `strength` times `shift`.

    Each pair's total probability stays as it was, and so does every other token's. So the text is
    the same until the concept comes up. Pairs that share a token keep their joint total.

    Args:
        concept: A concept of token pairs. Only its own pairs move, so use `geometry.expand` first.
        shift: The change of `logit(hi) - logit(lo)`, in nats.
        strength: As in `Steer`.
        where: As in `Steer`.

    Example:
        >>> from geomhooks import RepresentationGeometry, attach
        >>> from geomhooks.models.synthetic import planted
        >>> model, concepts, contexts = planted()
        >>> plural = RepresentationGeometry.from_bridge(model).concept(concepts["plural"])
        >>> with attach(model, Swap(plural, 3.0)):
        ...     swapped = model(contexts[0])[0, -1]
        >>> change = swapped.log_softmax(0) - model(contexts[0])[0, -1].log_softmax(0)
        >>> lo, hi = plural.pairs[0]
        >>> round((change[hi] - change[lo]).item(), 3), int((change.abs() > 1e-4).sum())
        (3.0, 60)
    """

    edits_logits = True
    shift: Tensor
    # These are [member, group]. A group is a set of tokens that pairs link.
    tokens: Tensor  # A short group is padded with its first member.
    levels: Tensor  # How many shifts a member's logit gains. A pair's hi is one above its lo.
    padding: Tensor  # -inf at padding, and 0 elsewhere.

    def __init__(
        self,
        concept: ConceptDirection,
        shift: float,
        strength: Strength = 1.0,
        *,
        where: Where = "all",
    ) -> None:
        reject_objectives(concept, "Swap")
        if not isinstance(concept, ConceptDirection):
            raise GeometryError(
                f"Swap takes a concept of token pairs, not a {type(concept).__name__}. Build one "
                "with geometry.concept(pairs), or use Steer or Guide, which take any vector."
            )
        shift = require_finite_number(shift, "Swap's shift")
        super().__init__(concept.dual, f"{concept!r}, shift={shift:g}", strength, where)
        # An experiment tests whether the search finds held-out pairs, so found ones don't count.
        self.source_tokens = frozenset(token for pair in concept.given for token in pair)
        self._checked_tokens = frozenset()  # It reads no row of the head.

        groups = compute_group_levels(concept.pairs)
        _require_consistent_levels(concept, groups)
        size = max(map(len, groups))
        rows = {
            "tokens": [[*group, *[next(iter(group))] * size][:size] for group in groups],
            "levels": [[*group.values(), *[0] * size][:size] for group in groups],
            "padding": [([0.0] * len(group) + [-torch.inf] * size)[:size] for group in groups],
        }
        for name, values in rows.items():
            self.register_buffer(
                name, torch.tensor(values).T.contiguous().to(concept.dual.raw.device)
            )
        self.register_buffer("shift", torch.tensor(shift, dtype=torch.float64))

    def run(self, activation: Activation, context: ForwardContext | None) -> None:
        shifts = self.compute_scale(activation, context) * self.shift.item()
        activation.logit_edits.append(partial(self.apply_shifts, shifts=shifts))

    def apply_shifts(
        self, logits: Float[Tensor, "... vocab"], shifts: float | Float[Tensor, "... 1"]
    ) -> Float[Tensor, "... vocab"]:
        """Adds `log_softmax(z + shifts * levels) - log_softmax(z)` to each group's logits `z`."""
        if logits.dtype.itemsize < 4:
            logits = logits.float()
        tokens, levels, padding = self.tokens, self.levels, self.padding
        if tokens.device != logits.device:
            tokens, levels, padding = (t.to(logits.device) for t in (tokens, levels, padding))
        batch_shape = logits.shape[:-1]
        index = tokens.view(-1).expand(*batch_shape, -1)
        members = logits.gather(-1, index).view(*batch_shape, *tokens.shape) + padding
        if isinstance(shifts, Tensor):
            shifted = (
                members + move_to_device(shifts, logits.device, logits.dtype)[..., None] * levels
            )
        else:
            shifted = members.add(levels, alpha=shifts)
        change = shifted.log_softmax(-2) - members.log_softmax(-2)
        # Padding, and a token that another hook has banned, give NaN. They stay unchanged.
        return logits.scatter_add(-1, index, change.nan_to_num_(0.0).view(index.shape))


def compute_group_levels(pairs: Sequence[tuple[int, int]]) -> list[dict[int, int]]:
    """For each group of linked tokens, each token's level above the first, by breadth-first search.

    >>> compute_group_levels([(1, 2), (3, 2), (2, 4), (7, 8)])
    [{1: 0, 2: 1, 3: 0, 4: 2}, {7: 0, 8: 1}]
    """
    edges: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
    for lo, hi in pairs:
        edges[lo].append((hi, 1))
        edges[hi].append((lo, -1))
    groups = []
    while edges:
        root = next(iter(edges))
        levels, queue = {root: 0}, [root]
        for token in queue:
            for neighbour, step in edges.pop(token):
                if neighbour not in levels:
                    levels[neighbour] = levels[token] + step
                    queue.append(neighbour)
        groups.append(levels)
    return groups


def _require_consistent_levels(concept: ConceptDirection, groups: list[dict[int, int]]) -> None:
    """The pairs (a, b), (b, c) and (a, c) would need c to be both one and two shifts above a."""
    levels = {token: level for group in groups for token, level in group.items()}
    for index, (lo, hi) in enumerate(concept.pairs):
        if levels[hi] - levels[lo] != 1:
            row = concept.table()[index]
            raise GeometryError(
                f"Swap can't move every pair of {concept.name!r} by the same shift: "
                f"({row.lo!r}, {row.hi!r}) closes a cycle of pairs that share tokens. Leave it out."
            )
