"""One activation for each context, and the difference of two sets' means at layers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from geomhooks.core.errors import GeometryError, require_integer
from geomhooks.core.vectors import Intervention
from geomhooks.data.chat_template import ChatOptions
from geomhooks.data.tokenization import ContextEncoder, Contexts, TokenRows
from geomhooks.geometry import RepresentationGeometry
from geomhooks.hooks.base import forbid_edits
from geomhooks.layers import LayerMethod, LayerVectors
from geomhooks.models.blocks import Layers, find_block_sites
from geomhooks.models.inference import iter_activations, require_finite_activations
from geomhooks.models.sites import HeadAdapter, Site
from geomhooks.models.tokenizer import serialize_tokenizer


def activations(
    model: Any,
    geometry: RepresentationGeometry,
    contexts: Contexts,
    tokenizer: Any = None,
    *,
    layer: int | None = None,
    pool: Literal["last", "mean"] = "last",
    prepend_bos: bool | None = None,
    max_tokens: int | None = None,
    batch_size: int = 32,
    template_args: Mapping[str, Any] | None = None,
) -> Intervention:
    """The unedited model's input to its head, or a block's output, as one vector a context.

    It refuses a model with an active edit. To read edited activations, attach a `Record`.

    Args:
        model: A Bridge or a Hugging Face causal model.
        geometry: The model's geometry.
        contexts: Texts, lists of token IDs, a file or a data set. None of them may be blank.
        tokenizer: Needed for texts, unless the model is a Bridge.
        layer: A zero-based block, or None for the head's input. A block's activations are for
            `LayerVectors.read` and `LayerVectors.from_tensors`, and the geometry refuses them.
        pool: "last" takes the last token's, which is about the token that follows. "mean"
            averages over every position but the first, which describes the text as a whole.
        prepend_bos: Whether texts start with BOS. None follows the model's own convention.
        max_tokens: Keeps only the end of a longer context.
        batch_size: Contexts in a forward pass.
        template_args: Variables for the chat template of conversations, as in `Experiment`.

    Returns:
        The activations as `[context, d_model]`, in the contexts' order. Each row records its
        context, so that what is built from it is not tested on it.

    Example:
        >>> from geomhooks.models.synthetic import planted
        >>> model, _, contexts = planted()
        >>> activations(model, RepresentationGeometry.from_bridge(model), contexts[:3])
        Intervention([3, 48], 'synthetic')
    """
    batch_size = require_integer(batch_size, "batch_size", 1)
    adapter = HeadAdapter(model)
    adapter.require_bases([(geometry.basis, layer is None)], "activations")
    site: Site = adapter if layer is None else find_block_sites(adapter, [layer])[0]
    chat_options = ChatOptions(template_args=template_args)
    encoder = ContextEncoder(adapter, tokenizer, prepend_bos, max_tokens, chat_options=chat_options)
    chunks: list[Tensor] = []
    digests: list[int] = []
    for rows in encoder.iter_chunks(contexts):
        by_index = dict(_iter_pooled(adapter, [site], rows, pool, batch_size, "activations"))
        chunks.append(torch.cat([by_index[index] for index in range(len(rows))]))
        digests += map(encoder.hasher.compute_canonical_digest, rows)
    if encoder.counts["empty"]:
        raise GeometryError(
            f"activations: {encoder.counts['empty']} contexts are empty, so the rows would not "
            "correspond to the contexts. Leave them out."
        )
    h = geometry.intervention(torch.cat(chunks))
    basis = h.basis if site.layer is None else h.basis.at_layer(site.layer)
    row_contexts = torch.tensor(digests, device=h.raw.device)
    return replace(h, basis=basis, row_contexts=row_contexts, pool=pool)


def fit_contrast_vectors(
    model: Any,
    lo: Contexts,
    hi: Contexts,
    tokenizer: Any = None,
    *,
    layers: Layers = None,
    pool: Literal["last", "mean"] = "mean",
    name: str = "contrast",
    prepend_bos: bool | None = None,
    batch_size: int = 32,
    template_args: Mapping[str, Any] | None = None,
) -> LayerVectors:
    """The mean activation of `hi` less that of `lo`, at each of some blocks' outputs.

    At strength 1, `Steer` adds each layer's whole difference, so several layers add up. A reading
    is -0.5 at the mean of `lo` and 0.5 at that of `hi`. The difference takes in whatever else the
    two sets differ in, and a negative strength steers towards `lo`.

    Args:
        model: A Bridge or a Hugging Face causal model, with no edit active.
        lo: Texts, conversations, token IDs, a file or a data set.
        hi: Other texts. `read_contrast` gives both sides from one file.
        tokenizer: Needed for texts, unless the model is a Bridge.
        layers: Zero-based blocks, or "all". The default is the middle block.
        pool: As in `activations`. "last" suits texts that differ only in a final answer.
        name: What tables call the vectors.
        prepend_bos: As in `activations`.
        batch_size: As in `activations`.
        template_args: As in `activations`.

    Returns:
        The vectors.

    Example:
        >>> from geomhooks.models.synthetic import planted
        >>> model, _, texts = planted()
        >>> fit_contrast_vectors(model, texts[:3], texts[3:7])
        LayerVectors('contrast', difference_of_means, layers 0, 'synthetic')
    """
    operation, adapter = "fit_contrast_vectors", HeadAdapter(model)
    batch_size = require_integer(batch_size, "batch_size", 1)
    adapter.verify()
    middle = (len(find_block_sites(adapter)) - 1) // 2
    sites = find_block_sites(adapter, middle if layers is None else layers)
    chat_options = ChatOptions(template_args=template_args)
    lo_mean, hi_mean = (
        compute_mean_activations(
            ContextEncoder(adapter, tokenizer, prepend_bos, None, chat_options=chat_options),
            adapter,
            sites,
            contexts,
            pool,
            batch_size,
        )
        for contexts in (lo, hi)
    )
    if shared := lo_mean.digests & hi_mean.digests:
        raise GeometryError(
            f"{operation}: {len(shared)} context(s) are in both lo and hi. Keep each on one side."
        )
    return LayerVectors.create(
        adapter,
        name,
        LayerMethod.DIFFERENCE_OF_MEANS,
        tuple(site.layer for site in sites),
        directions=hi_mean.value - lo_mean.value,
        origins=(lo_mean.value + hi_mean.value) / 2,
        contexts=lo_mean.digests | hi_mean.digests,
        tokenizer_json=serialize_tokenizer(adapter.get_tokenizer(tokenizer)),
    )


class MeanActivations(NamedTuple):
    """The mean over some contexts, and those contexts' digests."""

    value: Float[Tensor, "site d"]
    digests: frozenset[int]


def compute_mean_activations(
    encoder: ContextEncoder,
    adapter: HeadAdapter,
    sites: Sequence[Site],
    contexts: Contexts,
    pool: str,
    batch_size: int = 32,
) -> MeanActivations:
    total = torch.zeros(len(sites), adapter.head.in_features, dtype=torch.float64)
    digests: set[int] = set()
    for rows in encoder.iter_chunks(contexts):
        digests.update(map(encoder.hasher.compute_canonical_digest, rows))
        for _, h in _iter_pooled(adapter, sites, rows, pool, batch_size, "fit_contrast_vectors"):
            total += h
    return MeanActivations(total / encoder.counts["used"], frozenset(digests))


def _iter_pooled(
    adapter: HeadAdapter,
    sites: Sequence[Site],
    rows: TokenRows,
    pool: str,
    batch_size: int,
    operation: str,
) -> Iterator[tuple[int, Float[Tensor, "site d"]]]:
    """Each row's index, and its pooled activations under the unedited model, on the CPU."""
    if pool not in ("last", "mean"):
        raise GeometryError(f"{operation}: pool must be 'last' or 'mean', not {pool!r}.")
    if pool == "mean" and any(len(row) < 2 for row in rows):
        raise GeometryError(
            f"{operation}: pool='mean' excludes the first position, and a context has only one "
            "token. Use longer texts, or prepend_bos=True."
        )
    start = 1 if pool == "mean" else -1  # The first position's norm is an outlier in many models.
    with forbid_edits(operation):
        for index, by_site in iter_activations(adapter, sites, rows, batch_size):
            pooled = torch.stack([h[start:].cpu().double().mean(0) for h in by_site])
            require_finite_activations(adapter, pooled)
            yield index, pooled
