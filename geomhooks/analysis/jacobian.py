"""A concept's covector, pulled back from the head's input to the outputs of blocks."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from geomhooks.core.directions import Direction, reject_objectives, require_directions
from geomhooks.core.errors import GeometryError
from geomhooks.core.tensors import move_to_device
from geomhooks.data import read_builtin_passages
from geomhooks.data.tokenization import ContextEncoder, Contexts, TokenRows
from geomhooks.hooks.base import forbid_edits
from geomhooks.layers import LayerMethod, LayerVectors
from geomhooks.models.blocks import BlockSite, Layers, find_block_sites
from geomhooks.models.inference import compute_head_input, iter_batches, pad_right
from geomhooks.models.sites import HeadAdapter
from geomhooks.models.threads import THREAD_STATE
from geomhooks.models.tokenizer import deserialize_tokenizer, serialize_tokenizer

# A backward pass keeps every block's activations, so these bound its memory.
_MAX_BATCH_TOKENS, _MAX_CONTEXT_TOKENS = 1024, 256


class _LayerTotals:
    """One layer's sums over the tokens so far, and each token's distance from their mean.

    That is the mean up to the token's own batch, so that no activation has to be kept.
    """

    def __init__(self, width: int) -> None:
        self.gradient, self.activation = torch.zeros(2, width, dtype=torch.float64)
        self.distances = torch.empty(0)

    def add_activations(self, h: Float[Tensor, "token d"]) -> None:
        self.activation += h.sum(0).cpu()
        mean = self.activation / (len(self.distances) + len(h))
        distances = (h - move_to_device(mean, h.device, h.dtype)).norm(dim=1)
        self.distances = torch.cat([self.distances, distances.float().cpu()])


@torch.inference_mode(False)
def fit_layer_vectors(
    model: Any,
    concept: Direction,
    tokenizer: Any = None,
    *,
    layers: Layers = None,
    contexts: Contexts | None = None,
) -> LayerVectors:
    """The direction at each layer that most raises a concept's reading at the head: `J^T g`.

    `J` is the mean Jacobian from a block's output to the head's input, over every position of the
    contexts but the first. One backward pass gives all layers. Each direction has the length of
    that layer's median `|x - mean(x)|`, and `Steer` divides it by the number of layers, so try
    strengths of 0.3 to 0.5 first. A reading is in that unit too, and is 0 at `mean(x)`.

    Args:
        model: A Bridge or a Hugging Face causal model, with no edit active. It is not changed.
        concept: A concept of words or of pairs, or a contrast.
        tokenizer: The model's. The default is a Bridge's own, or else the concept's.
        layers: Zero-based blocks, or "all". The default is from 45% to 85% of the depth.
        contexts: Texts, conversations, token IDs, a file or a data set. Each keeps its last 256
            tokens. The default is 16 built-in English passages.

    Returns:
        The vectors.

    Example:
        >>> from geomhooks import RepresentationGeometry
        >>> from geomhooks.models.synthetic import planted
        >>> model, concepts, contexts = planted()
        >>> plural = RepresentationGeometry.from_bridge(model).concept(concepts["plural"], "plural")
        >>> fit_layer_vectors(model, plural, contexts=contexts[:16])
        LayerVectors('plural', jacobian, layers 0, 'synthetic')
    """
    reject_objectives(concept, "fit_layer_vectors")
    require_directions([concept], "fit_layer_vectors")
    adapter = HeadAdapter(model)
    adapter.require_bases([(concept.basis, False)], "fit_layer_vectors")
    if any(weight.is_inference() for weight in adapter.decoder.parameters()):
        raise GeometryError(
            "fit_layer_vectors needs a backward pass, and the model's weights were created under "
            "torch.inference_mode(). Load the model outside it."
        )
    sites = find_block_sites(adapter, layers)
    tokenizer = resolve_tokenizer(adapter, tokenizer, concept)

    encoder = ContextEncoder(adapter, tokenizer, None, _MAX_CONTEXT_TOKENS)
    totals = [_LayerTotals(concept.basis.d_model) for _ in sites]
    digests = set(concept.measurement.contexts)
    for rows in encoder.iter_chunks(read_builtin_passages() if contexts is None else contexts):
        digests.update(map(encoder.hasher.compute_canonical_digest, rows))
        rows = [row for row in rows if len(row) > 1]
        for batch in iter_batches(adapter, rows, _MAX_BATCH_TOKENS, True, _MAX_BATCH_TOKENS):
            _accumulate(adapter, sites, [rows[i] for i in batch], concept.measurement.raw, totals)
    if (token_count := len(totals[0].distances)) < 2:
        raise GeometryError(
            "fit_layer_vectors leaves out each context's first position, and contexts has "
            f"{token_count} others. Give longer texts."
        )

    gradients = torch.stack([total.gradient for total in totals])
    scales = torch.stack([total.distances.median() for total in totals])
    return LayerVectors.create(
        adapter,
        concept.name,
        LayerMethod.JACOBIAN,
        tuple(site.layer for site in sites),
        directions=gradients * (scales / gradients.norm(dim=1))[:, None],
        origins=torch.stack([total.activation for total in totals]) / token_count,
        is_averaged=True,
        tokens=concept.measurement.tokens,
        contexts=frozenset(digests),
        tokenizer_json=serialize_tokenizer(tokenizer),
    )


def resolve_tokenizer(adapter: HeadAdapter, tokenizer: Any, concept: Direction) -> Any:
    """The given tokenizer, or a Bridge's own, or the concept's, or None."""
    tokenizer = adapter.get_tokenizer(tokenizer)
    if tokenizer is None and (stored := getattr(concept, "tokenizer_json", None)):
        tokenizer = deserialize_tokenizer(stored)
    return tokenizer


def _accumulate(
    adapter: HeadAdapter,
    sites: list[BlockSite],
    rows: TokenRows,
    covector: Float[Tensor, " d"],
    totals: list[_LayerTotals],
) -> None:
    """Adds the gradient of `sum(covector . h)` with respect to a zero vector added at each site."""
    ids = pad_right(rows)
    width = ids.shape[1]
    columns = torch.arange(width)
    # The first position is an attention sink, whose activations are far larger than the others.
    is_used = (columns > 0) & (columns < torch.tensor([len(row) for row in rows])[:, None])
    offsets: list[Tensor] = []

    def get_mask(h: Tensor) -> Bool[Tensor, "row position"]:
        virtual_count = h.shape[1] - width  # Prompt tuning puts virtual tokens before the text.
        return torch.nn.functional.pad(is_used, (virtual_count, 0)).to(h.device)

    def add_offset(total: _LayerTotals, h: Tensor) -> Tensor:
        mask, dtype = get_mask(h), torch.promote_types(h.dtype, torch.float32)
        total.add_activations(h.detach()[mask].to(dtype))
        torch.set_grad_enabled(True)  # The blocks below the first site need no graph.
        offsets.append(torch.zeros(h.shape[-1], dtype=dtype, device=h.device, requires_grad=True))
        return h + (mask[..., None] * offsets[-1]).to(h.dtype)

    with (
        forbid_edits("fit_layer_vectors"),
        THREAD_STATE.override("is_probing", True),
        ExitStack() as handles,
    ):
        for site, total in zip(sites, totals, strict=True):
            handles.enter_context(site.register(partial(add_offset, total), thread_local=True))
        h = compute_head_input(adapter, ids, use_cache=False)
    # Entries of size 1 keep the gradients within the range of float16.
    covector = move_to_device(covector / covector.square().mean().sqrt(), h.device, h.dtype)
    gradients = torch.autograd.grad(h, offsets, get_mask(h)[..., None] * covector)
    for total, gradient in zip(totals, gradients, strict=True):
        total.gradient += gradient.cpu()
