"""A reward head's scores on texts: their computation, their live check and their correlations.

A position is an output that the model scores: one for each text, or one for each token.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import cycle
from typing import Any, NamedTuple

import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from scipy.special import ndtri
from torch import Tensor

from geomhooks.core.errors import GeometryError, require_integer
from geomhooks.core.tensors import get_matmul_error, to_float64
from geomhooks.core.vectors import Intervention
from geomhooks.data.tokenization import ContextEncoder, Contexts, TokenRows
from geomhooks.hooks.base import forbid_edits
from geomhooks.hooks.handle import attach_thread_local
from geomhooks.hooks.steer import Steer
from geomhooks.models import inference
from geomhooks.models.sites import HeadAdapter
from geomhooks.rewards import MultiObjectiveGeometry
from geomhooks.stats.bootstrap import (
    RESAMPLE_COUNT,
    Interval,
    compute_student_factor,
    create_unbounded_interval,
    draw_weights,
    to_interval_columns,
)

_SAMPLE_ROW_COUNT = 8
_TEXT_BATCH_SIZE = 2048
# A text's bootstrap weights take 8 kB. Every statistic needs them, so up to 256 MB are cached.
_MAX_CACHED_TEXTS = 32_768
_MIN_TEXTS_FOR_INTERVAL = 8
_MAX_CORRELATION = 1 - 1e-15  # Fisher's transform is infinite at 1.


@dataclass(frozen=True)
class RewardScores:
    """The unedited scores at each position.

    Attributes:
        values: The scores, the head's bias included.
        text_indices: Each position's index into `digests`. Identical texts share an index.
        digests: A hash of each distinct text.
        sample_rows: The token IDs of the first few texts, for the live check.
    """

    values: Float[Tensor, "position objective"]
    text_indices: Int[Tensor, " position"]
    digests: tuple[int, ...]
    sample_rows: TokenRows
    _weight_cache: dict[tuple[int, int], Tensor] = field(default_factory=dict, repr=False)

    def sum_by_text(self, values: Float[Tensor, "position k"]) -> Float[Tensor, "text k"]:
        totals = torch.zeros(len(self.digests), values.shape[1], dtype=torch.float64)
        return totals.index_add_(0, self.text_indices, values.double())

    def count_texts(self, mask: Bool[Tensor, "position k"]) -> Int[Tensor, " k"]:
        """For each column of `mask`, the number of distinct texts that have a position in it."""
        return self.sum_by_text(mask).count_nonzero(0)

    def bootstrap_means(
        self,
        values: Float[Tensor, "position k"],
        seed: int,
        mask: Bool[Tensor, "position k"] | None = None,
    ) -> Float[Tensor, "resample k"]:
        """Means over the positions in `mask`. A text's positions are resampled together."""
        mask = torch.ones_like(values[:, :1]) if mask is None else mask
        text_sums = self.sum_by_text(torch.cat([values * mask, mask], 1))
        sums = text_sums.new_zeros(1 + RESAMPLE_COUNT, text_sums.shape[1])
        for start in range(0, len(text_sums), _TEXT_BATCH_SIZE):
            batch = slice(start, start + _TEXT_BATCH_SIZE)
            if (weights := self._weight_cache.get((seed, start))) is None:
                weights = draw_weights(seed, self.digests[batch])
            if start < _MAX_CACHED_TEXTS:
                self._weight_cache[seed, start] = weights
            sums += weights @ text_sums[batch]
        return sums[:, : values.shape[1]] / sums[:, values.shape[1] :]


class PredictedEdit(NamedTuple):
    """A vector to add to the head's input, and the change of the scores that it should cause."""

    label: str
    vector: Float[Tensor, " d"]
    change: Float[Tensor, " objective"]


class RewardScorer:
    """Computes scores from a reward head's inputs, and checks them against the live model."""

    def __init__(
        self, model: Any, geometry: MultiObjectiveGeometry, tokenizer: Any, operation: str
    ) -> None:
        if not isinstance(geometry, MultiObjectiveGeometry):
            raise GeometryError(
                f"{operation} takes a reward head's geometry, not a {type(geometry).__name__}. "
                "Use MultiObjectiveGeometry.from_hf(model)."
            )
        self.geometry, self.operation = geometry, operation
        self.adapter = HeadAdapter(model, geometry.basis)
        self.adapter.require_bases([(geometry.basis, True)], operation)
        self.encoder = ContextEncoder(self.adapter, tokenizer, None, None)
        self.scores_tokens = False  # `score` detects this on the first text.
        self._weight = geometry.weight.raw.cpu()
        self._bias = self._weight.new_tensor([x.offset for x in geometry.objectives])

    def score(self, texts: Contexts, batch_size: int = 32) -> RewardScores:
        """Runs the unedited model once over `texts`."""
        batch_size = require_integer(batch_size, "batch_size", 1)
        index_by_digest: dict[int, int] = {}
        sample_rows: TokenRows = []
        chunks, text_indices = [], []
        with forbid_edits(self.operation):
            for rows in self.encoder.iter_chunks(texts):
                if not sample_rows:
                    sample_rows = rows[:_SAMPLE_ROW_COUNT]
                    self.scores_tokens = inference.scores_tokens(self.adapter, rows[0])
                row_scores = []
                for index, h in inference.iter_head_inputs(self.adapter, rows, batch_size):
                    row_scores.append(self._apply_head(self._select_positions(rows[index], h)))
                    digest = self.encoder.hasher.compute_digest(rows[index])
                    text_index = index_by_digest.setdefault(digest, len(index_by_digest))
                    text_indices += [text_index] * len(row_scores[-1])
                chunks.append(torch.cat(row_scores))
                inference.require_finite_activations(self.adapter, chunks[-1])
        indices = torch.tensor(text_indices, dtype=torch.long)
        return RewardScores(torch.cat(chunks), indices, tuple(index_by_digest), sample_rows)

    def get_text_counts(self, scores: RewardScores) -> dict[str, int]:
        """The numbers of used, empty, stripped, truncated and distinct texts."""
        return self.encoder.counts | {"distinct": len(scores.digests)}

    def verify_edits(self, edits: Sequence[PredictedEdit], rows: TokenRows) -> dict[str, Any]:
        """The live check: runs each edit on one of `rows`, and a zero edit on the first."""
        errors, tolerances = [], []
        for index, (edit, row) in enumerate(zip(edits, cycle(rows))):
            h, before = self._run_model(row)
            if index == 0 and not torch.equal(self._run_model(row, 0 * edit.vector)[1], before):
                raise self._create_check_error("an edit of zero changed the scores")
            _, after = self._run_model(row, edit.vector)
            # A model may upcast scores that its head computed in half precision.
            eps = max(torch.finfo(h.dtype).eps, torch.finfo(after.dtype).eps)
            magnitudes = to_float64(h, device_of=edit.vector).abs() + edit.vector.abs()
            tolerance, unedited = self._bound_rounding_error(magnitudes, eps), self._apply_head(h)
            for condition, actual, expected in [
                ("with no edit", before, unedited),
                (f"under {edit.label}", after, unedited + edit.change),
            ]:
                actual = to_float64(actual, device_of=expected)
                if self.geometry.transform is not None:
                    actual = actual @ self.geometry.transform.cpu()
                error = (actual - expected).abs()
                if not (error <= tolerance).all():
                    raise self._create_check_error(
                        f"{condition}, the model's scores differ from the computed ones by "
                        f"{error.max():.3g}"
                    )
                errors += error.flatten().tolist()
            tolerances += tolerance.flatten().tolist()
        return {
            "conditions": len(edits),
            "noop_identical": True,
            "max_difference": max(errors, default=0.0),
            "tolerance": max(tolerances, default=0.0),
        }

    def _apply_head(self, h: Float[Tensor, "position d"]) -> Float[Tensor, "position objective"]:
        return to_float64(h, device_of=self._weight) @ self._weight.T + self._bias

    def _select_positions(
        self, row: list[int], values: Float[Tensor, "token k"]
    ) -> Float[Tensor, "position k"]:
        """Of the head's inputs or outputs for one row, those that the model's scores use."""
        if self.scores_tokens:
            return values[self.encoder.find_text_span(row)]
        if len(values) == 1:  # The model has pooled the tokens.
            return values
        # A decoder scores its last token that is not padding, which may be its EOS.
        pad_id = getattr(self.adapter.config, "pad_token_id", None)
        return values[[max((i for i, token in enumerate(row) if token != pad_id), default=0)]]

    def _run_model(self, row: list[int], vector: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The head's inputs and the model's own scores, with `vector` added by a live `Steer`."""
        context: AbstractContextManager = forbid_edits(self.operation)
        if vector is not None:
            steer = Steer(Intervention(vector, self.geometry.basis))
            context = attach_thread_local(self.adapter.model, steer)
        with context:
            h, scores = inference.run_reward_model(self.adapter, row)
        return self._select_positions(row, h), self._select_positions(row, scores)

    def _bound_rounding_error(
        self, magnitudes: Float[Tensor, "position d"], eps: float
    ) -> Float[Tensor, "position objective"]:
        """The maximum error of the model's head at precision `eps`, for inputs of this size."""
        head, transform = self.adapter.head, self.geometry.transform
        relative_error = 2 * eps + get_matmul_error(head.weight.device)
        (fingerprint, *_), _ = self.adapter.latest_snapshot.fingerprints
        if fingerprint != self.geometry.basis.fingerprint:  # One is a half-precision copy.
            relative_error += torch.finfo(torch.bfloat16).eps
        bound = magnitudes @ to_float64(head.weight.detach(), device_of=magnitudes).abs().T
        if head.bias is not None:
            bound += to_float64(head.bias.detach(), device_of=magnitudes).abs()
        return relative_error * (bound if transform is None else bound @ transform.cpu().abs())

    def _create_check_error(self, cause: str) -> GeometryError:
        return GeometryError(
            f"{self.operation}: the live check failed: {cause}. The model must return its head's "
            "scores unchanged. Remove any hook that changes them or makes the model random."
        )


def score_correlation(
    model: Any,
    geometry: MultiObjectiveGeometry,
    texts: Contexts,
    tokenizer: Any,
    *,
    batch_size: int = 32,
) -> pd.DataFrame:
    """For each pair of objectives, the weights' cosine beside the correlation of the scores.

    It refuses a model with an active edit.

    Args:
        model: The classifier or reward model.
        geometry: The `MultiObjectiveGeometry` of its head.
        texts: Texts, lists of token IDs, a file or a data set. One that is too long keeps its end.
        tokenizer: The model's tokenizer.
        batch_size: Texts in a forward pass.

    Returns:
        A row for each pair, with `objective`, `other`, `cosine`, `z` (the cosine in standard
        deviations of that of random directions), `correlation` and `n`. `n` counts the scores:
        one a text, or one a token if the model scores every token. `correlation_low` and
        `correlation_high` are a 95% interval over texts, which needs 8 different ones. `attrs` has
        the counts of texts.

    Example:
        >>> from transformers import BertConfig, BertForSequenceClassification
        >>> from geomhooks import MultiObjectiveGeometry
        >>> config = BertConfig(vocab_size=9, hidden_size=12, num_hidden_layers=1, num_labels=3)
        >>> model = BertForSequenceClassification(config)
        >>> head = MultiObjectiveGeometry.from_hf(model)
        >>> score_correlation(model, head, [[1, 2], [3, 4], [5, 6], [7, 8]], None).n.tolist()
        [4, 4, 4]
    """
    scorer = RewardScorer(model, geometry, tokenizer, "score_correlation")
    scores = scorer.score(texts, batch_size)
    table = tabulate_correlations(geometry, scores)
    table.attrs = {"texts": scorer.get_text_counts(scores)}
    return table


def tabulate_correlations(geometry: MultiObjectiveGeometry, scores: RewardScores) -> pd.DataFrame:
    """The table of `score_correlation`, from existing scores."""
    count, names = len(scores.values), geometry.names
    if count < 3:
        raise GeometryError(f"A correlation needs at least 3 scores, not {count}. Add texts.")
    cosines, z = geometry.cosine_matrix.tolist(), geometry.z_matrix.tolist()
    centred = scores.values - scores.values.mean(0)  # Large means would lose precision.
    position_counts = _compute_jackknife_sums(scores, torch.ones(count, 1))

    def average(values: Float[Tensor, "position k"]) -> Float[Tensor, "subset k"]:
        return _compute_jackknife_sums(scores, values) / position_counts

    means = average(centred)
    stds = (average(centred**2) - means**2).sqrt()
    rows = []
    for i in range(len(names) - 1):
        this, later = slice(i, i + 1), slice(i + 1, None)
        products = average(centred[:, this] * centred[:, later])
        covariances = products - means[:, this] * means[:, later]
        intervals = _compute_jackknife_interval(covariances / (stds[:, this] * stds[:, later]))
        for j, interval in enumerate(intervals.T.tolist(), i + 1):
            pair = {"objective": names[i], "other": names[j], "cosine": cosines[i][j], "z": z[i][j]}
            rows.append(pair | to_interval_columns("correlation", interval) | {"n": count})
    return pd.DataFrame(rows)


def _compute_jackknife_sums(
    scores: RewardScores, values: Float[Tensor, "position k"]
) -> Float[Tensor, "subset k"]:
    """The sum over all texts, followed by the sum without each text in turn."""
    text_sums = scores.sum_by_text(values)
    total = text_sums.sum(0, keepdim=True)
    return torch.cat([total, total - text_sums])


def _compute_jackknife_interval(correlations: Float[Tensor, "subset pair"]) -> Interval:
    """The jackknife interval on Fisher's scale, where a correlation is unbounded.

    A few texts with a rare label can dominate a correlation, and bootstrap percentiles are then
    far too narrow. Satterthwaite's degrees of freedom give such a sample a wide interval.
    """
    fisher_z = correlations.clamp(-_MAX_CORRELATION, _MAX_CORRELATION).atanh()
    estimate, leave_one_out = fisher_z[0], fisher_z[1:]
    text_count = len(leave_one_out)
    if text_count < _MIN_TEXTS_FOR_INTERVAL:
        return create_unbounded_interval(estimate.tanh())
    squares = (leave_one_out - leave_one_out.mean(0)) ** 2
    standard_error = (squares.sum(0) * (text_count - 1) / text_count).sqrt()
    degrees_of_freedom = squares.sum(0) ** 2 / (squares**2).sum(0)
    margin = ndtri(0.975) * standard_error * compute_student_factor(degrees_of_freedom)
    margin = torch.where(standard_error == 0, 0, margin)
    return torch.stack([estimate, estimate - margin, estimate + margin]).tanh()
