"""A concept from counterfactual token pairs, and the agreement of its pairs with each other."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from einops import reduce
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize

from geomhooks.core.directions import Concept
from geomhooks.core.display import Table
from geomhooks.core.errors import GeometryError
from geomhooks.core.metric import Metric
from geomhooks.core.pairs import is_found_pair, mark_found
from geomhooks.core.serialization import State
from geomhooks.core.vectors import Measurement, add_provenance, require_intervention


class Expansion(NamedTuple):
    """The result of `geometry.expand`.

    Attributes:
        given: The number of given pairs. They precede the found ones.
        weights: Each pair's weight in the concept's mean. A given pair's is 1.
        reason: Why no pairs were found, if none were.
    """

    given: int
    weights: Sequence[float]
    reason: str = ""


class ScoredPair(NamedTuple):
    """A row of `ConceptDirection.table`."""

    lo: str
    hi: str
    source: str
    score: float
    verdict: str


@dataclass(frozen=True, eq=False, repr=False)
class ConceptDirection(Concept):
    """The mean of `W_U[:, hi] - W_U[:, lo]` over pairs. Build it with `geometry.concept`.

    The mean is unweighted, except after `geometry.expand`, where found pairs weigh less.

    Attributes:
        name: The concept's name.
        measurement: That mean, `g`. It is not normalized.
        dual: `M^-1 g`.
        offset: The mean gap of the head's bias, which readings include.
        pairs: The token IDs of each `(lo, hi)` pair.
        differences: Each pair's own difference.
        whitened_differences: Those differences, whitened.
        tokenizer_json: The tokenizer, as text, if the geometry had one.
        words: The text of each pair's tokens. A file of format version 1 has none.
        expansion: The number of given pairs and each pair's weight, if it was expanded.
    """

    pairs: tuple[tuple[int, int], ...]
    differences: Measurement
    whitened_differences: Float[Tensor, "pair d"]
    tokenizer_json: str | None = None
    words: tuple[tuple[str, str], ...] = ()
    expansion: Expansion | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        # Each pair has its own flag, so that the flag survives in any list made from the pairs.
        given_count = len(self.given)
        flags = [i >= given_count or is_found_pair(pair) for i, pair in enumerate(self.pairs)]
        for name in ("pairs", "words"):
            object.__setattr__(self, name, tuple(map(mark_found, getattr(self, name), flags)))

    @property
    def whitened(self) -> Float[Tensor, " d"]:
        """The mean of the whitened differences."""
        mean = _average_pairs(self.whitened_differences, self.expansion)
        return add_provenance(mean, self.measurement.tokens, self.measurement.contexts)

    @property
    def given(self) -> tuple[tuple[int, int], ...]:
        """The pairs that the concept was built from, before any `geometry.expand`."""
        return self.pairs if self.expansion is None else self.pairs[: self.expansion.given]

    @property
    def found(self) -> tuple[tuple[int, int], ...]:
        """The pairs that `geometry.expand` added, by descending score."""
        return self.pairs[len(self.given) :]

    @property
    def scores(self) -> Float[Tensor, " pair"]:
        """Each pair's cosine with the other pairs, under the metric. A single pair's is NaN."""
        return compute_agreement(self.whitened_differences)

    @property
    def dispersion(self) -> float:
        """The root mean square distance of the whitened differences from their mean.

        It is a population statistic: a single pair has zero dispersion, which guarantees nothing.
        """
        return _compute_dispersion(self.whitened_differences)

    @property
    def raw_dispersion(self) -> float:
        """As `dispersion`, for the raw differences."""
        return _compute_dispersion(self.differences.raw)

    def table(self) -> Table[ScoredPair]:
        """The pairs with their scores, to see which disagree with the rest.

        Returns:
            A list that prints as a table, and that `pandas.DataFrame` takes. Each row has `lo`,
            `hi`, `source` ("given" or "found"), `score` and `verdict`. That is "unrelated" if the
            score is within chance of zero, and otherwise "agrees" or "reversed".

        Example:
            >>> from geomhooks import RepresentationGeometry
            >>> from geomhooks.models.synthetic import planted
            >>> geometry = RepresentationGeometry.from_bridge(planted().model)
            >>> pairs = [(" bapo", " bapos"), (" faro", " faros"), (" mitos", " mito")]
            >>> [row.verdict for row in geometry.concept(pairs).table()]
            ['agrees', 'agrees', 'reversed']
        """
        words = self.words or [(f"<id {lo}>", f"<id {hi}>") for lo, hi in self.pairs]
        sources = ["found" if is_found_pair(pair) else "given" for pair in self.pairs]
        rows = [
            ScoredPair(lo, hi, source, score, classify_agreement(score, self.basis.d_model))
            for (lo, hi), source, score in zip(words, sources, self.scores.tolist(), strict=True)
        ]
        return Table(rows, quoted=("lo", "hi"))

    def describe(self) -> dict[str, object]:
        summary: dict[str, object] = {"name": self.name, "pairs": len(self.pairs)}
        if self.expansion is not None:
            summary["found"] = len(self.found) or f"none: {self.expansion.reason}"
        return summary | {
            "whitened norm": self.whitened.norm().item(),
            "whitened dispersion": self.dispersion,
            "raw norm": self.measurement.raw.norm().item(),
            "raw dispersion": self.raw_dispersion,
            "metric": self.metric,
            "basis": self.basis,
        }

    def _to_state(self) -> State:
        return super()._to_state() | {
            "pairs": torch.tensor(self.pairs),
            "found_indices": [i for i, pair in enumerate(self.pairs) if is_found_pair(pair)],
        }

    @classmethod
    def _from_state(cls, state: State) -> Self:
        pairs, found_indices = state["pairs"].tolist(), set(state.get("found_indices", ()))
        state["pairs"] = [mark_found(tuple(p), i in found_indices) for i, p in enumerate(pairs)]
        state.setdefault("tokens", [i for pair in pairs for i in pair])  # Version 1 has none.
        if state.get("expansion"):
            state["expansion"] = Expansion(*state["expansion"])
        return super()._from_state(state)

    def __repr__(self) -> str:
        pairs = f"{len(self.pairs)} pairs"
        if self.expansion is not None:
            pairs = f"{len(self.given)} given and {len(self.found)} found pairs"
        return f"ConceptDirection({self.name!r}, {pairs}, {self.basis.source!r})"

    def _repr_html_(self) -> str:
        return super()._repr_html_() + self.table()._repr_html_()


def build_concept(
    metric: Metric,
    pairs: Sequence[tuple[int, int]],
    name: str,
    tokenizer_json: str | None,
    spell: Callable[[int], str],
    expansion: Expansion | None = None,
) -> ConceptDirection:
    """Builds a concept from pairs that `screen_pairs` has accepted."""
    differences = compute_differences(metric, pairs)
    mean = replace(differences, raw=_average_pairs(differences.raw, expansion))
    if mean.raw.abs().max() <= 1e-12 * differences.raw.abs().max():
        raise GeometryError(
            f"concept {name!r}: its pairs cancel each other, so it has no direction. Write every "
            "pair in the same order, as (lo, hi)."
        )
    lo, hi = torch.tensor(pairs, device=metric.bias.device).T
    return ConceptDirection(
        name=name,
        measurement=mean,
        dual=require_intervention(metric.dual(mean), "concept"),
        offset=_average_pairs(metric.bias[hi] - metric.bias[lo], expansion).item(),
        pairs=tuple(pairs),
        differences=differences,
        whitened_differences=metric.whiten(differences),
        tokenizer_json=tokenizer_json,
        words=tuple((spell(lo), spell(hi)) for lo, hi in pairs),
        expansion=expansion,
    )


def compute_differences(metric: Metric, pairs: Sequence[tuple[int, int]]) -> Measurement:
    """`W_U[:, hi] - W_U[:, lo]` for each pair, in float64."""
    lo, hi = torch.tensor(pairs, device=metric.weight.device).T
    tokens = frozenset(i for pair in pairs for i in pair)
    return Measurement(metric.weight[hi].double() - metric.weight[lo], metric.basis, tokens=tokens)


def get_chance_cosine(d_model: int) -> float:
    """The absolute cosine that two unrelated whitened directions exceed with probability 5%."""
    return 2 / math.sqrt(d_model)


def compute_agreement(whitened_differences: Float[Tensor, "pair d"]) -> Float[Tensor, " pair"]:
    """Each pair's cosine with the mean direction of the other pairs. A single pair gets NaN.

    A pair that scores below `-get_chance_cosine(d_model)` is reversed. Reversed pairs are removed
    from the mean, the lowest first, so that they don't cancel the others.

    >>> compute_agreement(torch.tensor([[1.0] * 9, [2.0] * 9, [-1.0] * 9])).round().tolist()
    [1.0, 1.0, -1.0]
    """
    units = normalize(whitened_differences, dim=-1)
    pair_count, d_model = units.shape
    if pair_count == 1:
        return units.new_full((1,), torch.nan)
    weights = units.new_ones(pair_count)  # 1 for the pairs in the mean, and 0 for the others.
    while True:
        total = weights @ units
        products = units @ total
        # Expanding |total - unit|^2 leaves out each pair without a [pair, d] temporary.
        squared_norms = total @ total - 2 * weights * products + weights
        scores = (products - weights) / squared_norms.clamp_min(1e-12).sqrt()
        min_score, min_index = scores.where(weights > 0, torch.inf).min(0)
        if weights.sum() == 2 or min_score >= -get_chance_cosine(d_model):
            return scores
        weights[min_index] = 0


def classify_agreement(score: float, d_model: int) -> str:
    if math.isnan(score):
        return ""
    if abs(score) <= get_chance_cosine(d_model):
        return "unrelated"
    return "agrees" if score > 0 else "reversed"


def _average_pairs(values: Float[Tensor, "pair ..."], expansion: Expansion | None) -> Tensor:
    if expansion is None:
        return reduce(values, "pair ... -> ...", "mean")
    weights = values.new_tensor(expansion.weights)
    return weights @ values / weights.sum()


def _compute_dispersion(rows: Float[Tensor, "pair d"]) -> float:
    centred = rows - reduce(rows, "pair d -> d", "mean")
    return reduce(centred.square(), "pair d -> pair", "sum").mean().sqrt().item()
