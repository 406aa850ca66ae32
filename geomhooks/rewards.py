"""`MultiObjectiveGeometry`: the objectives of a reward head, and the cosines between them."""

__lazy_modules__ = [
    "geomhooks.models.checkpoint",
    "geomhooks.models.loading",
    "geomhooks.models.repository",
]

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Any, Self

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from geomhooks.core.basis import REWARD_HEAD, create_basis
from geomhooks.core.directions import Direction
from geomhooks.core.display import Describable
from geomhooks.core.errors import GeometryError, format_list, require_finite_number
from geomhooks.core.files import PathLike
from geomhooks.core.tensors import compute_cosine, to_float64
from geomhooks.core.vectors import Intervention, Measurement
from geomhooks.models.checkpoint import Checkpoint
from geomhooks.models.loading import get_revision
from geomhooks.models.repository import StoredTokenizer
from geomhooks.models.reward_heads import get_active_tensors, read_reward_head
from geomhooks.models.sites import HeadAdapter
from geomhooks.models.tokenizer import serialize_tokenizer

# A serialized tokenizer, or a function that loads one on demand. Only `Record.frame` needs it.
TokenizerSource = str | Callable[[], str | None] | None


@dataclass(frozen=True, eq=False, repr=False)
class Objective(Direction):
    """One row of a reward head. Its reading is the head's score."""

    tokenizer: TokenizerSource = None

    @property
    def tokenizer_json(self) -> str | None:
        return self.tokenizer() if callable(self.tokenizer) else self.tokenizer


class MultiObjectiveGeometry(Describable):
    """The cosines between the rows of a reward head, in its raw basis.

    They are observational and exploratory, and not comparable between models.

    Args:
        weight: The head, `[objectives, d_model]`.
        names: One name for each row.
        bias: The head's bias, which readings include.
        transform: ArmoRM's matrix `T`. With it, the rows are those of `T^T weight`.
        threshold: Two objectives count as conflicting if their cosine is below this.
        source: A name for the weights, shown in messages.

    Example:
        >>> rows = [[1.0, 0], [1, 1], [-1, 1]]
        >>> geometry = MultiObjectiveGeometry(rows, ["helpful", "honest", "brief"])
        >>> geometry.n_conflicting_pairs, geometry.most_opposed
        (1, ('helpful', 'brief'))
    """

    caveat = (
        "Raw-basis, observational and exploratory: these cosines describe this head's weights. "
        "They are not comparable between models, and a negative one is a lead to test, not a "
        "trade-off."
    )
    _tokenizer: TokenizerSource = None

    def __init__(
        self,
        weight: Float[Tensor, "objective d"],
        names: Sequence[str] | None = None,
        *,
        bias: Float[Tensor, " objective"] | None = None,
        transform: Float[Tensor, "objective objective"] | None = None,
        threshold: float = 0.0,
        source: str = "tensor",
    ) -> None:
        rows = to_float64(torch.as_tensor(weight).detach()).clone()
        if rows.ndim != 2 or len(rows) < 2:
            raise GeometryError(
                "MultiObjectiveGeometry needs a head of at least two objectives, as [objectives, "
                f"d_model], not {list(rows.shape)}. A scalar head has no objective geometry."
            )
        k = len(rows)
        self.names = tuple(f"objective {i}" for i in range(k)) if names is None else tuple(names)
        if len(self.names) != k or len(set(self.names)) != k:
            raise GeometryError(
                f"The head needs {k} distinct names, not [{format_list(self.names)}]."
            )
        self.threshold = require_finite_number(threshold, "threshold")
        offsets = rows.new_zeros(k) if bias is None else _copy_argument(bias, "bias", [k], rows)
        self.basis = create_basis(rows, offsets, source, REWARD_HEAD)
        self.transform, self.transformed = None, transform is not None
        if transform is not None:
            self.transform = _copy_argument(transform, "transform", [k, k], rows)
            rows, offsets = self.transform.T @ rows, self.transform.T @ offsets
        _validate_rows(rows, self.names)
        self.weight, self._offsets = Measurement(rows, self.basis), offsets.tolist()
        cosines = compute_cosine(rearrange(rows, "objective d -> objective 1 d"), rows)
        self.cosine_matrix = ((cosines + cosines.T) / 2).fill_diagonal_(1)
        self._pairs = torch.triu_indices(k, k, 1)
        self._cosines = self.cosine_matrix[self._pairs[0], self._pairs[1]]

    @classmethod
    def from_hf(
        cls,
        model: Any,
        tokenizer: Any = None,
        *,
        tensor: str | None = None,
        effective: bool = False,
        threshold: float = 0,
    ) -> Self:
        """Reads the head of a loaded classifier or reward model.

        Args:
            model: The Hugging Face model, or a PEFT model around one.
            tokenizer: Decodes the tokens of a `Record`. By default, the one that is stored where
                the model was loaded from.
            tensor: The name of the head's weight, if it has none of the usual ones or there are
                several.
            effective: Whether to take the directions after ArmoRM's transform, in place of its raw
                rows.
            threshold: Two objectives count as conflicting if their cosine is below this.

        Returns:
            The geometry, with the objectives' names from the model's configuration.

        Example:
            >>> from transformers import BertConfig, BertForSequenceClassification
            >>> config = BertConfig(hidden_size=12, num_hidden_layers=1, num_labels=3)
            >>> MultiObjectiveGeometry.from_hf(BertForSequenceClassification(config)).names
            ('LABEL_0', 'LABEL_1', 'LABEL_2')
        """
        adapter = HeadAdapter(model)
        tensors, config = get_active_tensors(adapter.decoder), adapter.config
        head = read_reward_head(tensors, getattr(config, "__dict__", {}), tensor, effective)
        geometry = cls(**head, threshold=threshold, source=adapter.source)
        if tokenizer is not None:
            geometry._tokenizer = serialize_tokenizer(tokenizer)
        elif name_or_path := getattr(config, "name_or_path", ""):
            geometry._tokenizer = StoredTokenizer([(name_or_path, get_revision(config))])
        return geometry

    @classmethod
    def from_checkpoint(
        cls,
        name_or_folder: PathLike,
        *,
        tensor: str | None = None,
        effective: bool = False,
        threshold: float = 0,
        revision: str | None = None,
    ) -> Self:
        """Reads a checkpoint's head, without loading the model or running remote code.

        Args:
            name_or_folder: A safetensors checkpoint or PEFT adapter, on the Hugging Face Hub or in
                a directory. Only the shard that holds the head is downloaded, and the tokenizer
                when a `Record` needs it.
            tensor: As in `from_hf`.
            effective: As in `from_hf`.
            threshold: As in `from_hf`.
            revision: A branch, tag or commit on the Hub.

        Returns:
            The geometry.

        Example:
            >>> from tempfile import TemporaryDirectory
            >>> from transformers import BertConfig, BertForSequenceClassification
            >>> config = BertConfig(hidden_size=12, num_hidden_layers=1, num_labels=3)
            >>> with TemporaryDirectory() as directory:
            ...     BertForSequenceClassification(config).save_pretrained(directory)
            ...     MultiObjectiveGeometry.from_checkpoint(directory).n_objectives
            3
        """
        checkpoint = Checkpoint(name_or_folder, revision)
        head = read_reward_head(checkpoint, checkpoint.config, tensor, effective)
        geometry = cls(**head, threshold=threshold, source=checkpoint.source)
        locations = [(r.source, r.commit) for r in checkpoint.repositories]
        geometry._tokenizer = StoredTokenizer(locations)
        return geometry

    @property
    def n_objectives(self) -> int:
        """The number of readouts."""
        return len(self.names)

    @property
    def mean_offdiagonal_cosine(self) -> float:
        """The mean cosine over pairs of objectives."""
        return self._cosines.mean().item()

    @property
    def min_cosine(self) -> float:
        """The cosine of `most_opposed`."""
        return self._cosines.min().item()

    @property
    def max_offdiagonal_cosine(self) -> float:
        """The cosine of `most_aligned`."""
        return self._cosines.max().item()

    @property
    def n_conflicting_pairs(self) -> int:
        """Unordered pairs whose cosine is below `threshold`."""
        return int((self._cosines < self.threshold).sum())

    @property
    def most_opposed(self) -> tuple[str, ...]:
        """The names of the pair with the lowest cosine."""
        return tuple(self.names[i] for i in self._pairs[:, int(self._cosines.argmin())])

    @property
    def most_aligned(self) -> tuple[str, ...]:
        """The names of the pair with the highest cosine."""
        return tuple(self.names[i] for i in self._pairs[:, int(self._cosines.argmax())])

    @property
    def null_std(self) -> float:
        """The standard deviation of the cosine of two random directions of this width."""
        return self.basis.d_model**-0.5

    @property
    def z_matrix(self) -> Float[Tensor, "objective objective"]:
        """Each cosine in units of `null_std`, with NaN on the diagonal."""
        return (self.cosine_matrix / self.null_std).fill_diagonal_(torch.nan)

    @property
    def null_limit(self) -> float:
        """The magnitude that no cosine exceeds in at least 95% of random heads of this shape."""
        # The 5% is divided among the pairs (Bonferroni).
        return NormalDist().inv_cdf(1 - 0.025 / len(self._cosines)) * self.null_std

    @property
    def pairs_beyond_null(self) -> tuple[tuple[str, str], ...]:
        """The pairs whose absolute cosine exceeds `null_limit`, the largest first."""
        magnitudes, order = self._cosines.abs().cpu().sort(descending=True, stable=True)
        pairs = self._pairs[:, order[magnitudes > self.null_limit]]
        return tuple((self.names[i], self.names[j]) for i, j in pairs.T.tolist())

    @property
    def mean_cosine_z(self) -> float:
        """The z-score of the mean cosine against random heads. It detects a shared component."""
        # Between random directions, the cosines of any two pairs are uncorrelated.
        return self.mean_offdiagonal_cosine * len(self._cosines) ** 0.5 / self.null_std

    @property
    def verdict(self) -> str:
        """In words, whether any cosine, or their mean, stands out from those of random rows."""
        outliers, pair_count = self.pairs_beyond_null, len(self._cosines)
        null = f"the null (±{self.null_limit:.2g} for random rows)"
        if outliers:
            first, second = outliers[0]
            return (
                f"Beyond {null}: {len(outliers)} of {pair_count} cosines, most of all that of "
                f"{first!r} and {second!r}."
            )
        if abs(self.mean_cosine_z) > NormalDist().inv_cdf(0.975):
            return (
                f"No single cosine stands out from {null}, but their mean does "
                f"(z = {self.mean_cosine_z:.1f})."
            )
        return f"No cosine stands out from {null}, nor does their mean."

    def objective(self, name: str) -> Objective:
        """One objective, for `Record`, `Clamp` and `.intervention(shift, hold)`.

        Args:
            name: One of `names`.

        Returns:
            A direction whose reading is the head's score. Its interventions have the least
            Euclidean norm.

        Example:
            >>> from geomhooks import MultiObjectiveGeometry
            >>> head = MultiObjectiveGeometry([[2.0, 0], [1, 1]], ["helpful", "honest"])
            >>> head.objective("helpful").intervention(shift=1.0).raw.tolist()
            [0.5, 0.0]
        """
        if name not in self.names:
            raise GeometryError(
                f"There is no objective {name!r}. Choose from {format_list(self.names)}."
            )
        index = self.names.index(name)
        row = replace(self.weight, raw=self.weight.raw[index].clone())
        dual = Intervention(row.raw, self.basis)
        return Objective(name, row, dual, self._offsets[index], self._tokenizer)

    @property
    def objectives(self) -> tuple[Objective, ...]:
        """Every objective, in the head's order."""
        return tuple(map(self.objective, self.names))

    def describe(self) -> dict[str, object]:
        return {
            "source": self.basis.source,
            "rows": "effective, after the transform" if self.transformed else "raw",
            "n_objectives": self.n_objectives,
            "d_model": self.basis.d_model,
            "mean_offdiagonal_cosine": self.mean_offdiagonal_cosine,
            "mean_cosine_z": self.mean_cosine_z,
            "min_cosine": self.min_cosine,
            "min_cosine_z": self.min_cosine / self.null_std,
            "most_opposed": self.most_opposed,
            "max_offdiagonal_cosine": self.max_offdiagonal_cosine,
            "max_offdiagonal_cosine_z": self.max_offdiagonal_cosine / self.null_std,
            "most_aligned": self.most_aligned,
            "n_conflicting_pairs": self.n_conflicting_pairs,
            "threshold": self.threshold,
            "null_std": self.null_std,
            "null_limit": self.null_limit,
            "n_pairs_beyond_null": len(self.pairs_beyond_null),
            "verdict": self.verdict,
            "caveat": self.caveat,
        }

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({self.n_objectives} objectives, cosines {self.min_cosine:.4f} "
            f"to {self.max_offdiagonal_cosine:.4f}, mean {self.mean_offdiagonal_cosine:.4f}; "
            f"{len(self.pairs_beyond_null) or 'none'} beyond the null; raw basis, exploratory)"
        )


def _copy_argument(value: Any, name: str, shape: list[int], rows: Tensor) -> Tensor:
    """Validates the shape of `value`, and copies it in float64 to the device of `rows`."""
    tensor = torch.as_tensor(value).detach()
    if list(tensor.shape) != shape:
        raise GeometryError(f"{name} must be {shape}, not {list(tensor.shape)}.")
    return to_float64(tensor, device_of=rows).clone()


def _validate_rows(rows: Float[Tensor, "objective d"], names: Sequence[str]) -> None:
    masks = {"non-finite": ~rows.isfinite().all(-1), "zero": (rows == 0).all(-1)}
    for violation, mask in masks.items():
        if mask.any():
            listing = format_list(names[i] for i in mask.nonzero())
            raise GeometryError(
                f"The head's weights for the objectives [{listing}] are {violation}, so they have "
                "no direction. Check that the head was trained and loaded."
            )
