"""A concept from the activations of two sets of texts. docs/concepts.md has its assumptions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from jaxtyping import Float
from torch import Tensor

from geomhooks.core.basis import GeometryBasis
from geomhooks.core.directions import Concept, Direction
from geomhooks.core.errors import GeometryError, format_list
from geomhooks.core.metric import Metric
from geomhooks.core.serialization import State, hash_array
from geomhooks.core.tensors import to_float64
from geomhooks.core.vectors import ESTIMATED_LABEL, Intervention, Measurement

NOT_DERIVED_LABEL = f"{ESTIMATED_LABEL}, not metric-derived"
# A contrast's unit is the logit gap between this many tokens at each end. That is comparable to
# the unit of a concept of token pairs, which has a few dozen.
UNIT_TOKEN_COUNT = 32
# Means that are equal within this relative tolerance differ only by float32 rounding.
_EQUAL_MEANS_RTOL = 1e-6


@dataclass(frozen=True, eq=False, repr=False)
class ContrastDirection(Concept):
    """The difference of two sets of texts' mean activations. Build it with `geometry.contrast`.

    Its intervention is estimated from contexts, and is not metric-derived. Its measurement is.

    Shifts and readings are in nats. A shift of 1 adds 1 to the mean logit gap between the 32
    tokens that the difference promotes most and the 32 that it suppresses most. It also adds 1 to
    the reading, which is 0 midway between the two means.

    Attributes:
        name: The concept's name.
        measurement: `M difference`, scaled to that unit.
        dual: `M^-1 measurement`, which is a multiple of `difference`.
        offset: The constant that makes the reading zero midway between the means.
        difference: The mean of `hi` minus the mean of `lo`.
        counts: The numbers of activations in `lo` and in `hi`.
        whitened: The measurement, whitened.
        tokenizer_json: The tokenizer, as text, if the geometry had one.
    """

    difference: Intervention
    counts: tuple[int, int]
    whitened: Float[Tensor, " d"]
    tokenizer_json: str | None = None

    _derived_field = "measurement"

    @property
    def gap(self) -> float:
        """How much higher the mean of `hi` reads than that of `lo`: the shift of `difference`."""
        return (self.measurement @ self.difference).item()

    def intervention(
        self, shift: float | None = None, hold: Sequence[Direction] = ()
    ) -> Intervention:
        """The difference of means, scaled to move this reading.

        That it moves this reading is true by construction. Only other texts are evidence.

        Args:
            shift: How far to move the reading. None leaves the difference unscaled.
            hold: Other directions, whose readings must stay as they are.

        Returns:
            The vector to add to the head's input.

        Example:
            >>> from geomhooks import RepresentationGeometry
            >>> geometry = RepresentationGeometry.fit([[0.0, 2, 0, 2], [0, 0, 1, 1]])
            >>> lo, hi = geometry.intervention([[0.0, 1]]), geometry.intervention([[3.0, 1]])
            >>> geometry.contrast(lo, hi).intervention(shift=2.0)
            Intervention([2], estimated from contexts, 'tensor')
        """
        if shift is not None:
            return super().intervention(shift, hold)
        if not hold:
            return self.difference
        return super().intervention(None, hold) * (self.gap / (self.measurement @ self.dual))

    def describe(self) -> dict[str, object]:
        return {
            "name": self.name,
            "lo contexts": self.counts[0],
            "hi contexts": self.counts[1],
            "intervention": f"the difference of means: {NOT_DERIVED_LABEL}",
            "unit": "nats of logit gap between its most promoted and most suppressed tokens",
            "gap between the means": self.gap,
            "metric of the reading": self.metric,
            "basis": self.basis,
        }

    def _to_state(self) -> State:
        return super()._to_state() | {"intervention": NOT_DERIVED_LABEL}

    def __repr__(self) -> str:
        origin = f"estimated from {self.counts[0]} + {self.counts[1]} contexts"
        return f"ContrastDirection({self.name!r}, {origin}, {self.basis.source!r})"


def build_contrast(
    metric: Metric, lo: object, hi: object, name: str | None, tokenizer_json: str | None
) -> ContrastDirection:
    """Builds the contrast from the activations `lo` to the activations `hi`."""
    operation = f"contrast {name!r}" if name else "contrast"
    lo, hi = require_comparable_activations(lo, hi, metric.basis, operation)
    require_disjoint_contexts(lo, hi, operation)
    lo_mean, hi_mean = lo.mean(0), hi.mean(0)
    difference = replace(hi_mean - lo_mean, metric=None, pool=None)
    if difference.raw.norm() <= _EQUAL_MEANS_RTOL * hi_mean.raw.norm():
        raise GeometryError(
            f"{operation}: lo and hi have the same mean, so there is no direction between them. "
            "Pass two sets of texts that differ in the concept."
        )
    logit_changes = metric.logit_bias(difference).sort().values
    count = min(UNIT_TOKEN_COUNT, len(logit_changes) // 2)
    gap = (logit_changes[-count:].mean() - logit_changes[:count].mean()).item()
    if not gap > 0:
        raise GeometryError(
            f"{operation}: the difference of means changes no token's probability. "
            "Pass two sets of texts that the model continues differently."
        )
    scale = gap / metric.inner(difference, difference)
    measurement = metric.dual(difference) * scale
    assert isinstance(measurement, Measurement)
    return ContrastDirection(
        name=name or "contrast",
        measurement=measurement,
        dual=difference * scale,
        offset=-(measurement @ (lo_mean + hi_mean)).item() / 2,
        difference=difference,
        counts=(len(lo.raw), len(hi.raw)),
        whitened=metric.whiten(measurement),
        tokenizer_json=tokenizer_json,
    )


def require_disjoint_contexts(
    lo: Intervention, hi: Intervention, operation: str, lo_contexts: Sequence[object] = ()
) -> None:
    """Raises an error that lists shared contexts, from `lo_contexts` or else as row indices."""
    if not (shared := lo.contexts & hi.contexts):
        return
    digests = [] if lo.row_contexts is None else lo.row_contexts.tolist()
    indices = {digest: index for index, digest in enumerate(digests) if digest in shared}.values()
    labels = [repr(lo_contexts[index]) if lo_contexts else f"lo[{index}]" for index in indices]
    listing = format_list(labels, "\n  ", str)
    raise GeometryError(
        f"{operation}: {len(shared)} context(s) went into both lo and hi. "
        f"Keep each text on one side.\n  {listing}".rstrip()
    )


def require_comparable_activations(
    lo: object, hi: object, basis: GeometryBasis, operation: str
) -> tuple[Intervention, Intervention]:
    """Validates two sets of activations. Different pooling would by itself separate them."""
    lo, hi = (_require_activations(side, basis, operation) for side in (lo, hi))
    if lo.pool and hi.pool and lo.pool != hi.pool:
        raise GeometryError(
            f"{operation}: lo has pool={lo.pool!r} and hi has pool={hi.pool!r}, so they differ "
            "whatever their texts are. Call activations with the same pool for both."
        )
    return lo, hi


def _require_activations(value: object, basis: GeometryBasis, operation: str) -> Intervention:
    """Returns a detached float64 copy of `[context, d_model]` activations, with `contexts` set."""
    if not isinstance(value, Intervention):
        raise GeometryError(
            f"{operation} takes activations, not a {type(value).__name__}. For texts, pass "
            "activations(model, geometry, texts, tokenizer, pool='mean'). For a tensor of the "
            "head's inputs, pass geometry.intervention(t)."
        )
    basis.require_equal(value.basis, operation)
    if value.raw.ndim != 2 or not len(value.raw):
        raise GeometryError(
            f"{operation} takes [context, d_model] activations of at least one context, "
            f"not {value}."
        )
    # A copy, so that the contexts are not added to the provenance of the caller's tensor.
    raw = to_float64(value.raw.detach()).clone()
    # Rows that did not come from `activations` are identified by their values.
    contexts = value.contexts or frozenset(map(hash_array, raw.cpu().numpy()))
    return replace(value, raw=raw, contexts=contexts)
