"""The model under evaluation: its forward passes, and its head in float64."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from safetensors.torch import load_file, save_file
from torch import Tensor

from geomhooks.core.errors import GeometryError
from geomhooks.core.tensors import (
    compute_centred_logits,
    get_float64_device,
    iter_row_chunks,
    require_memory,
    to_float64,
)
from geomhooks.data.tokenization import TokenRows
from geomhooks.experiment.evaluators.metrics import Distributions
from geomhooks.hooks.base import forbid_edits
from geomhooks.models.inference import (
    compute_last_logits,
    iter_batches,
    iter_head_inputs,
    require_finite_activations,
)
from geomhooks.models.sites import HeadAdapter

# Two passes of one model differ by less than this many nats, even after a weight edit has been
# added and subtracted again in float32.
LOGIT_TOLERANCE = 5e-3
# Every trial of the shift search needs the same baselines, so they are cached up to this size.
_MAX_BASELINE_CACHE_BYTES = 300e6


class Baseline(NamedTuple):
    """The unedited model's own next-token logits, and the head's input that produced them."""

    logits: Float[Tensor, "context vocab"]
    h: Float[Tensor, "context d"]


@dataclass(frozen=True)
class ContextChunk:
    """The unedited model's outputs for a chunk of contexts.

    Attributes:
        rows: Each context's token IDs.
        h: The head's input at each context's last token.
        unedited: The next-token distributions.
        sequences: The head's input at every position of each context, if it was requested.
        baselines: The results of `run_baseline` so far, by `last_only`.
    """

    rows: TokenRows
    h: Float[Tensor, "context d"]
    unedited: Distributions
    sequences: Sequence[Float[Tensor, "position d"]] = ()
    baselines: dict[bool, Baseline] = field(default_factory=dict)


class EvaluationContext:
    """Runs the model for the evaluators.

    Logits are recomputed from the head's input in float64, without the offset that all tokens
    share. The model's own logits can be wrong by several nats in half precision.
    """

    def __init__(self, adapter: HeadAdapter, tokenizer: Any, batch_size: int) -> None:
        self.adapter, self.tokenizer, self.batch_size = adapter, tokenizer, batch_size
        # MPS has no float64, so there effects are computed on a CPU copy of the head.
        self.device = get_float64_device(adapter.head.weight.device)
        self.weight = adapter.head.weight.detach().to(self.device)
        # A fixed context on which models and edits are compared.
        self.probe: TokenRows = [[i % len(self.weight) for i in range(3, 7)]]
        self._initial_probe_logits: Tensor | None = None
        self._baselines: dict[str, Baseline] = {}

    @property
    def is_low_precision(self) -> bool:
        return self.adapter.compute_dtype.itemsize < 4 or self.adapter.is_quantized

    @cached_property
    def _mean_row(self) -> Float[Tensor, " d"]:
        # A sample suffices, since the row only subtracts a constant from every logit.
        sample = self.weight[:: max(1, len(self.weight) // 1024)]
        return next(iter_row_chunks(sample)).mean(0)

    def compute_logit_changes(self, vectors: Float[Tensor, "n d"]) -> Float[Tensor, "n vocab"]:
        return compute_centred_logits(vectors, self.weight, self._mean_row)

    def compute_logits(self, h: Float[Tensor, "context d"]) -> Float[Tensor, "context vocab"]:
        logits, bias = self.compute_logit_changes(h), self.adapter.head.bias
        return logits if bias is None else logits.add_(bias.detach().to(self.device))

    def compute_differences(self, pairs: Int[Tensor, "pair 2"]) -> Float[Tensor, "pair d"]:
        lo, hi = pairs.T
        return (self.weight[hi].double() - self.weight[lo]).cpu()

    def project_vectors[Key](
        self,
        vectors: Mapping[Key, Float[Tensor, "k d"]],
        convert: Callable[[Float[Tensor, "k vocab"]], Any] = lambda changes: changes,
        bytes_per_logit: int = 8,
    ) -> dict[Key, Any]:
        """Maps each key to `convert` of its vectors' logit changes, in one product with the head.

        Equal values, such as a method's vectors at several shifts, share one result.
        `bytes_per_logit` is the peak memory use, including the results of `convert`.
        """
        if not vectors:
            return {}
        blocks = {key: block.detach().cpu().double() for key, block in vectors.items()}
        contents = {key: block.numpy().tobytes() for key, block in blocks.items()}
        distinct = {contents[key]: block for key, block in blocks.items()}
        sizes = [len(block) for block in distinct.values()]
        require_memory(
            bytes_per_logit * sum(sizes) * len(self.weight),
            self.device,
            f"Evaluating {sum(sizes):,} vectors",
            "Use fewer concepts, folds, draws or shifts",
        )
        changes = self.compute_logit_changes(torch.cat(list(distinct.values())))
        converted = dict(zip(distinct, map(convert, changes.split(sizes)), strict=True))
        return {key: converted[content] for key, content in contents.items()}

    def run_model(self, rows: TokenRows, last_only: bool) -> Float[Tensor, "context vocab"]:
        """The model's own next-token logits, under whatever edit is active.

        With `last_only`, the head receives only the last position, as in generation.
        """
        output = None
        for batch in self._list_batches(rows):
            ids = torch.tensor([rows[index] for index in batch])
            logits = compute_last_logits(self.adapter, ids, last_only).to(self.device)
            if output is None:
                output = logits.new_empty(len(rows), logits.shape[-1])
            output[batch] = logits
        assert output is not None
        return output

    def _list_batches(self, rows: TokenRows) -> list[list[int]]:
        """Unpadded batches, so that hooks that ignore the attention mask are correct."""
        return list(iter_batches(self.adapter, rows, self.batch_size, padded=False))

    def run_baseline(self, rows: TokenRows, last_only: bool) -> Baseline:
        """`run_model` with no edit. Equal batches make it round as an edited pass does."""
        key = repr((rows, last_only))
        if key in self._baselines:
            return self._baselines[key]
        inputs = []

        def record_input(h: Tensor) -> Tensor:
            inputs.append(h[:, -1].clone())
            return h

        with forbid_edits("Experiment"), self.adapter.register(record_input, thread_local=True):
            logits = self.run_model(rows, last_only)
        order = torch.tensor([index for batch in self._list_batches(rows) for index in batch])
        baseline = Baseline(logits, torch.cat(inputs)[order.argsort()])
        cached_bytes = sum(cached.logits.nbytes for cached in self._baselines.values())
        if cached_bytes < _MAX_BASELINE_CACHE_BYTES:
            self._baselines[key] = baseline
        return baseline

    def run_chunk(
        self,
        rows: TokenRows,
        *,
        with_sequences: bool = False,
        with_baseline: bool = False,
        batch_size: int | None = None,
        cache_path: Path | None = None,
        on_context: Callable[[], object] = lambda: None,
    ) -> ContextChunk:
        """Runs the unedited model on `rows` once, or loads their activations from `cache_path`.

        Args:
            rows: Each context's token IDs.
            with_sequences: Whether to keep the head's input at every position.
            with_baseline: Whether `run_baseline` is needed anyway, and so can supply `h`.
            batch_size: Overrides the default.
            cache_path: The file that holds the activations between passes over the contexts.
            on_context: Called after each context that the model runs.
        """
        tensors = load_file(cache_path) if cache_path and cache_path.exists() else {}
        baselines = {}
        if ("sequences" if with_sequences else "h") not in tensors:
            inputs: Iterable[tuple[int, Tensor]]
            if with_baseline and not with_sequences:
                baselines[True] = self.run_baseline(rows, last_only=True)
                inputs = enumerate(baselines[True].h.split(1))
            else:
                inputs = iter_head_inputs(self.adapter, rows, batch_size or self.batch_size)
            tensors = self._collect_activations(inputs, with_sequences, on_context)
            if cache_path is not None:
                save_file(tensors, cache_path)
        h, sequences = tensors["h"].to(self.device), ()
        if with_sequences:
            sequences = tensors["sequences"].to(self.device).split([len(row) for row in rows])
        return ContextChunk(rows, h, Distributions(self.compute_logits(h)), sequences, baselines)

    def _collect_activations(
        self,
        inputs: Iterable[tuple[int, Float[Tensor, "position d"]]],
        with_sequences: bool,
        on_context: Callable[[], object],
    ) -> dict[str, Tensor]:
        by_index = {}
        with forbid_edits("Experiment"):
            for index, h in inputs:
                by_index[index] = h if with_sequences else h[-1:].clone()
                on_context()
        ordered = [by_index[index] for index in range(len(by_index))]
        tensors = {"h": to_float64(torch.stack([h[-1] for h in ordered]), device_of=self.weight)}
        require_finite_activations(self.adapter, tensors["h"])
        if with_sequences:
            tensors["sequences"] = torch.cat(ordered).to(self.device)
        return tensors

    def run_probe(self) -> Float[Tensor, "1 vocab"]:
        """Runs the model on `probe`."""
        return compute_last_logits(self.adapter, torch.tensor(self.probe))

    def run_initial_probe(self) -> Float[Tensor, "1 vocab"]:
        """The probe's logits at the first call, which must precede any user-defined edit."""
        if self._initial_probe_logits is None:
            self._initial_probe_logits = self.run_probe()
        return self._initial_probe_logits

    def require_restored(self, before: Tensor, after: Tensor, methods: list[str]) -> None:
        """Raises if the logits `before` and `after` the edits of `methods` differ."""
        if not (difference := compute_max_difference(before, after)) <= LOGIT_TOLERANCE:
            raise GeometryError(
                f"The edit {' or '.join(map(repr, methods))} left the model changed after its "
                f"context manager exited: logits differ by {difference:.3g} nats. Undo the edit "
                "in a `finally` block, and load the model again."
            )


def compute_max_difference(a: Float[Tensor, "row vocab"], b: Float[Tensor, "row vocab"]) -> float:
    """The largest difference between two sets of logits, ignoring each row's mean difference."""
    a, b = to_float64(a), to_float64(b, device_of=a)
    difference = (a - b).where(a != b, 0)
    return (difference - difference.mean(-1, keepdim=True)).abs().max().item()
