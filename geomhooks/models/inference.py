"""Running a model on token IDs: to its logits, or only as far as the hook site."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from geomhooks.core.errors import GeometryError
from geomhooks.core.tensors import get_float64_device, iter_row_chunks, move_to_device, to_float64
from geomhooks.models.sites import HeadAdapter, Site
from geomhooks.models.threads import restrict_to_thread, use_eval_mode
from geomhooks.models.validation import get_input_device

_MAX_BATCH_TOKENS = 8192


class _StopForward(Exception):
    """Ends a forward pass at the site, before the head makes logits for every position."""


def run_model(adapter: HeadAdapter, ids: Tensor, **options: Any) -> Tensor:
    with use_eval_mode(adapter.inner):
        output = adapter.model(ids.to(get_input_device(adapter.inner)), **options)
    return getattr(output, "logits", output)


def apply_head(
    head: nn.Linear, h: Float[Tensor, "... d"], use_bias: bool = True
) -> Float[Tensor, "... vocab"]:
    """The head's output in at least float32, with none of the model's hooks."""
    bias = head.bias if use_bias else None
    with torch.no_grad(), torch.autocast(h.device.type, enabled=False):
        if head.weight.dtype.itemsize >= 4:
            return nn.functional.linear(
                move_to_device(h, head.weight.device, head.weight.dtype), head.weight, bias
            )
        h = move_to_device(h, head.weight.device, torch.float32)
        logits = torch.cat([h @ rows.T for rows in iter_row_chunks(head.weight, torch.float32)], -1)
        return logits if bias is None else logits.add_(bias)


def _recompute_in_float32(head: nn.Linear, args: tuple[Tensor], output: Tensor) -> Tensor:
    return output if output.dtype.itemsize >= 4 else apply_head(head, args[0])


def compute_float32_logits(adapter: HeadAdapter, ids: Tensor, **options: Any) -> Tensor:
    """As `run_model`, but a head that works in half precision is computed again in float32."""
    with adapter.head.register_forward_hook(
        restrict_to_thread(_recompute_in_float32), prepend=True
    ):
        return run_model(adapter, ids, **options)


def compute_activations(
    adapter: HeadAdapter, sites: Sequence[Site], ids: Tensor, **options: Any
) -> list[Tensor]:
    """The activation at each of `sites`, which are in order. The pass stops at the last."""
    captured: list[Tensor] = []

    def capture(h: Tensor) -> Tensor:
        if len(captured) == len(sites) - 1:
            captured.append(h)
            raise _StopForward
        captured.append(h.clone())  # A later block may modify it in place.
        return h

    with ExitStack() as handles, suppress(_StopForward):
        for site in sites:
            handles.enter_context(site.register(capture, thread_local=True))
        run_model(adapter, ids, **options)
    return captured


def compute_head_input(adapter: HeadAdapter, ids: Tensor, **options: Any) -> Tensor:
    """Runs the model only as far as its head."""
    return compute_activations(adapter, [adapter], ids, **options).pop()


def compute_last_logits(
    adapter: HeadAdapter, ids: Tensor, last_only: bool = True
) -> Float[Tensor, "row vocab"]:
    """Next-token logits of unpadded rows, in at least float32, through every hook of the model.

    With `last_only`, the head is given no other position, as in generation.
    """
    return compute_uncached_logits(adapter, ids, last_only)[:, -1]


def compute_uncached_logits(
    adapter: HeadAdapter, ids: Tensor, last_only: bool
) -> Float[Tensor, "row position vocab"]:
    """As `compute_last_logits`, at every position that reaches the head."""
    mask = torch.ones_like(ids, device=get_input_device(adapter.inner))
    options: dict[str, Any] = {"attention_mask": mask, "use_cache": False}
    if last_only and "logits_to_keep" in inspect.signature(adapter.inner.forward).parameters:
        options["logits_to_keep"] = 1
    return compute_float32_logits(adapter, ids, **options)


def get_rope_thresholds(adapter: HeadAdapter) -> list[int]:
    """The lengths above which longrope uses other frequencies, at every position of every row."""
    if not hasattr(adapter.config, "get_text_config"):
        return []
    config = adapter.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    key = "original_max_position_embeddings"
    return sorted(
        (parameters.get(key) or getattr(config, key)) - _count_virtual_tokens(adapter)
        for parameters in (rope, *rope.values())  # Each layer type may have its own.
        if isinstance(parameters, dict) and parameters.get("rope_type") == "longrope"
    )


def crosses_rope_threshold(thresholds: list[int], shortest: int, longest: int) -> bool:
    """Whether texts of these lengths get different frequencies, so they can't share a pass."""
    return any(shortest <= threshold < longest for threshold in thresholds)


def iter_batches(
    adapter: HeadAdapter,
    rows: list[list[int]],
    size: int,
    padded: bool,
    max_tokens: int = _MAX_BATCH_TOKENS,
) -> Iterator[list[int]]:
    """Indices in batches of similar length, or of equal length if they can't be `padded`."""
    order = sorted(range(len(rows)), key=lambda i: -len(rows[i]))
    thresholds = get_rope_thresholds(adapter)
    while order:
        width = len(rows[order[0]])
        batch = order[: max(1, min(size, max_tokens // width))]
        batch = [i for i in batch if padded or len(rows[i]) == width]
        batch = [i for i in batch if not crosses_rope_threshold(thresholds, len(rows[i]), width)]
        yield batch
        del order[: len(batch)]


def iter_activations(
    adapter: HeadAdapter, sites: Sequence[Site], rows: list[list[int]], batch_size: int
) -> Iterator[tuple[int, list[Float[Tensor, "position d"]]]]:
    """Each row's index and its activation at each of `sites`, in no particular order."""
    # A causal model can't see padding on the right, so it needs no mask or position IDs. Reward
    # models find a row's end in ways of their own, so they get no padding.
    options = {} if adapter.is_reward else {"use_cache": False}
    for batch in iter_batches(adapter, rows, batch_size, padded=not adapter.is_reward):
        ids = pad_right([rows[i] for i in batch])
        by_site = compute_activations(adapter, sites, ids, **options)
        # A classifier may have pooled the positions, and prompt tuning prepends virtual tokens.
        by_site = [h[:, -ids.shape[1] :] if h.ndim == 3 else h[:, None] for h in by_site]
        for row, i in enumerate(batch):
            yield i, [h[row, : len(rows[i])] for h in by_site]


def pad_right(rows: list[list[int]]) -> Tensor:
    """Repeats each row's last token, up to the length of the longest."""
    width = max(map(len, rows))
    return torch.tensor([[*row, *row[-1:] * (width - len(row))] for row in rows])


def iter_head_inputs(
    adapter: HeadAdapter, rows: list[list[int]], batch_size: int
) -> Iterator[tuple[int, Float[Tensor, "position d"]]]:
    return ((i, h) for i, (h,) in iter_activations(adapter, [adapter], rows, batch_size))


def compute_last_head_inputs(
    adapter: HeadAdapter, rows: list[list[int]], batch_size: int
) -> Float[Tensor, "row d"]:
    """The head's input at each row's last token, in float64."""
    device = get_float64_device(adapter.head.weight.device)
    inputs = torch.empty(len(rows), adapter.head.in_features, dtype=torch.float64, device=device)
    for i, h in iter_head_inputs(adapter, rows, batch_size):
        inputs[i] = to_float64(h[-1], device_of=inputs)
    require_finite_activations(adapter, inputs)
    return inputs


def require_finite_activations(adapter: HeadAdapter, activations: Tensor) -> None:
    if not activations.isfinite().all():
        raise GeometryError(
            f"The model's activations are not finite in {adapter.head.weight.dtype}. "
            "Load it in float32 or bfloat16."
        )


def get_context_length(adapter: HeadAdapter) -> int | None:
    """The most tokens that the model takes, if it has a limit."""
    if adapter.bridge is not None and not hasattr(adapter.config, "get_text_config"):
        return adapter.bridge.cfg.n_ctx
    config = adapter.config.get_text_config() if adapter.config is not None else None
    size = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    return None if size is None else size - _count_virtual_tokens(adapter)


def _count_virtual_tokens(adapter: HeadAdapter) -> int:
    return getattr(getattr(adapter.inner, "active_peft_config", None), "num_virtual_tokens", 0)


def get_special_affixes(
    adapter: HeadAdapter, tokenizer: Any, prepend_bos: bool | None
) -> tuple[list[int], list[int]]:
    """The special tokens before and after a text. None follows the model's own convention."""
    marked = tokenizer("a", return_special_tokens_mask=True)
    ids, special = marked["input_ids"], marked["special_tokens_mask"]
    start = special.index(0) if 0 in special else len(ids)
    if adapter.is_reward:
        return ids[:start], [i for i, s in zip(ids[start:], special[start:], strict=True) if s]
    if prepend_bos is None:
        if adapter.bridge is None:
            return ids[:start], []
        prepend_bos = adapter.bridge.cfg.default_prepend_bos and tokenizer.bos_token_id is not None
    if prepend_bos and tokenizer.bos_token_id is None:
        raise GeometryError(
            "The tokenizer has no BOS token to prepend. Pass prepend_bos=False (--no-bos)."
        )
    return [tokenizer.bos_token_id] if prepend_bos else [], []


def scores_tokens(adapter: HeadAdapter, row: list[int]) -> bool:
    """Whether a reward model returns a score for each token of `row`, not one for all of it."""
    probe = row if len(row) > 1 else row * 2  # One position would look like a pooled text.
    _, h = next(iter_head_inputs(adapter, [probe], 1))
    if len(h) == 1:
        return False
    output = run_model(adapter, torch.tensor([probe]))
    scores = output[0] if isinstance(output, tuple) else output
    return isinstance(scores, Tensor) and scores.ndim == 3 and scores.shape[1] > 1


def run_reward_model(
    adapter: HeadAdapter, row: list[int]
) -> tuple[Float[Tensor, "position d"], Float[Tensor, "position objective"]]:
    """A whole pass of a reward model: its head's input, and the scores that it returns.

    A model that returns something else, as ArmoRM returns its gate's mixture, gives its head's.
    """
    captured: list[Tensor] = []

    def capture(_head: nn.Module, args: tuple[Tensor], output: Tensor) -> None:
        captured[:] = args[0], output

    with adapter.head.register_forward_hook(restrict_to_thread(capture)):
        output = run_model(adapter, torch.tensor([row]))
    h, scores = captured
    returned = output[0] if isinstance(output, tuple) else output
    if isinstance(returned, Tensor) and returned.shape[-1:] == scores.shape[-1:]:
        scores = returned
    # Prompt tuning puts virtual tokens before the text.
    return h.flatten(end_dim=-2)[-len(row) :], scores.flatten(end_dim=-2)[-len(row) :]
