"""Continues prompts under edits, with one of two decoders.

The shared decoder takes edits at the head, which never reach the KV cache. Conditions share a
prompt's row of the batch until their texts diverge, and that row also gives the unedited logits.
It also takes vectors at layers, for which each text has a second, edited row in a shared batch.

The separate decoder takes every other edit. It runs the edited model, and then the unedited model
on the same tokens. Its batches have no padding and keep their rows to the end, so that a hook may
ignore the attention mask and may keep state for each row.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple, Self

import torch
from einops import rearrange
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from geomhooks.core.errors import GeometryError
from geomhooks.experiment.conditions import Condition, apply_edit
from geomhooks.experiment.evaluators.context import EvaluationContext
from geomhooks.experiment.generation.edits import (
    DecoderKind,
    DecodingState,
    HeadEditor,
    SteeredDecoder,
    select_decoder,
)
from geomhooks.experiment.generation.sampling import Prompt
from geomhooks.experiment.generation.verification import (
    DecodingTrace,
    EditCacheCheck,
    create_ambiguous_edit_error,
    get_declared_use_cache,
)
from geomhooks.hooks.base import forbid_edits
from geomhooks.models.decoding import Decoder, can_share_batch, require_standard_cache
from geomhooks.models.inference import apply_head, iter_batches, require_finite_activations
from geomhooks.stats.token_sampling import TokenSampler

NO_TOKEN = -1
# A step reads one token of each text, so a batch may have this many texts for each context that
# `batch_size` allows. Texts of more than `_NOMINAL_LENGTH` tokens count as proportionally more.
_TEXTS_PER_CONTEXT, _NOMINAL_LENGTH = 8, 64
# The shared decoder edits this many logits in one call. A CPU is fastest if they fit in its cache.
_CPU_LOGIT_CHUNK_SIZE, _ACCELERATOR_LOGIT_CHUNK_SIZE = 2**19, 2**25
# The separate decoder keeps each step's logits for the unedited pass: 512 MB at batch_size=32.
_MAX_LOGITS_PER_CONTEXT = 2**22


@dataclass(frozen=True)
class DecodingConfig:
    """The model and the settings that every text is decoded with."""

    eval_context: EvaluationContext
    sampler: TokenSampler
    new_tokens: int
    eos_ids: frozenset[int]

    def get_max_batch_size(self, prompt_length: int) -> int:
        length = max(_NOMINAL_LENGTH, prompt_length + self.new_tokens)
        return max(1, _TEXTS_PER_CONTEXT * self.eval_context.batch_size * _NOMINAL_LENGTH // length)

    def is_eos(self, tokens: Int[Tensor, " text"]) -> Bool[Tensor, " text"]:
        return torch.isin(tokens, torch.tensor(list(self.eos_ids)).to(tokens))


class Request(NamedTuple):
    """One text to generate."""

    prompt: Prompt
    condition: Condition


class Continuations:
    """A text for each request. It is empty until a decoder or `update` fills it in.

    Attributes:
        tokens: The new tokens. An EOS token is included, and is followed by `NO_TOKEN`.
        sums: Over a text's steps: the KL, the unedited model's negative log-likelihood, and the
            edited model's probabilities of a held-out lo token and of a held-out hi token.
    """

    def __init__(self, requests: Sequence[Request], new_tokens: int) -> None:
        self.requests = requests
        self.tokens = torch.full((len(requests), new_tokens), NO_TOKEN)
        self.sums = torch.zeros(len(requests), 4, dtype=torch.float64)
        self._indices = {request: index for index, request in enumerate(requests)}

    def update(self, subset: Self) -> None:
        indices = [self._indices[request] for request in subset.requests]
        self.tokens[indices], self.sums[indices] = subset.tokens, subset.sums


def decode_requests(
    config: DecodingConfig, edits: HeadEditor, requests: Sequence[Request]
) -> Iterator[Continuations]:
    """Yields the texts batch by batch. Requests with the same prompt must be adjacent."""
    by_kind = defaultdict(list)
    for request in requests:
        by_kind[select_decoder(request.condition)].append(request)
    for batch in _batch_shared(config, by_kind[DecoderKind.HEAD]):
        # Texts of one condition are edited in one call if they are adjacent.
        batch.sort(key=lambda request: edits.get_index(request.condition))
        yield _decode_shared(config, edits, batch)
    for batch in _batch_shared(config, by_kind[DecoderKind.LAYERS], rows_per_text=2):
        conditions, prompts = [r.condition for r in batch], [r.prompt.token_ids for r in batch]
        steered = SteeredDecoder(config.eval_context, conditions, prompts, config.new_tokens)
        yield _decode_shared(config, steered, batch)
    if remaining := by_kind[DecoderKind.SEPARATE]:
        for batch in _batch_separate(config, remaining):
            yield _decode_separate(config, batch)
        eval_context, methods = config.eval_context, list({r.condition.method for r in remaining})
        eval_context.require_restored(
            eval_context.run_initial_probe(), eval_context.run_probe(), methods
        )


def _batch_shared(
    config: DecodingConfig, requests: list[Request], rows_per_text: int = 1
) -> Iterator[list[Request]]:
    """Longest prompts first. A prompt's requests are split only if they exceed a whole batch."""
    adapter = config.eval_context.adapter
    longest_first = sorted(requests, key=_get_length, reverse=True)
    batch: list[Request] = []

    def get_max_size() -> int:
        return max(1, config.get_max_batch_size(_get_length(batch[0])) // rows_per_text)

    for _, group in groupby(longest_first, key=lambda request: request.prompt):
        added = list(group)
        if batch:
            length, width = _get_length(added[0]), _get_length(batch[0])
            has_room = len(batch) + len(added) <= get_max_size()
            if not (has_room and can_share_batch(adapter, length, width, config.new_tokens)):
                yield batch
                batch = []
        batch += added
        while len(batch) > (max_size := get_max_size()):
            yield batch[:max_size]
            batch = batch[max_size:]
    if batch:
        yield batch


def _decode_shared(
    config: DecodingConfig, editor: HeadEditor | SteeredDecoder, requests: list[Request]
) -> Continuations:
    eval_context, sampler = config.eval_context, config.sampler
    indices = {prompt: i for i, prompt in enumerate(dict.fromkeys(r.prompt for r in requests))}
    prompt_indices = torch.tensor([indices[request.prompt] for request in requests])
    prompt_keys, prompt_ids = [p.key for p in indices], [p.token_ids for p in indices]
    decoder = Decoder(eval_context.adapter, prompt_ids, config.new_tokens, max_rows=len(requests))
    held_out = _stack_held_out_tokens(requests, eval_context.device)
    output = Continuations(requests, config.new_tokens)
    is_cpu = eval_context.device.type == "cpu"
    logit_count = _CPU_LOGIT_CHUNK_SIZE if is_cpu else _ACCELERATOR_LOGIT_CHUNK_SIZE
    chunk_size = max(1, logit_count // len(eval_context.weight))

    # The texts that have not ended, and the row of each in the decoder.
    active, rows = torch.arange(len(requests)), prompt_indices
    for step in range(config.new_tokens):
        state = _run_unedited_step(eval_context, decoder)
        noise = sampler.create_noise(prompt_keys, step)
        results = []
        for texts, text_rows in zip(active.split(chunk_size), rows.split(chunk_size), strict=True):
            conditions = [requests[index].condition for index in texts.tolist()]
            chunk = DecodingState(*(tensor[text_rows] for tensor in state))
            unedited = chunk.logits.log_softmax(-1)
            edited = editor.apply(conditions, chunk).log_softmax(-1)
            _require_finite_logits(edited, conditions)
            tokens = sampler.sample(edited, noise[prompt_indices[texts]])
            results.append((tokens, _compute_step_sums(edited, unedited, tokens, held_out[texts])))
        tokens, sums = (torch.cat(chunks).cpu() for chunks in zip(*results, strict=True))
        output.tokens[active, step] = tokens
        output.sums[active] += sums

        continues = ~config.is_eos(tokens)
        if step == config.new_tokens - 1 or not continues.any():
            break
        editor.extend(tokens, continues)
        active, rows = active[continues], _branch_rows(decoder, rows[continues], tokens[continues])
    return output


def _run_unedited_step(eval_context: EvaluationContext, decoder: Decoder) -> DecodingState:
    with forbid_edits("Experiment.generate"):
        h = decoder.compute_head_input().to(eval_context.device)
    require_finite_activations(eval_context.adapter, h)
    tensors = (h, apply_head(eval_context.adapter.head, h), decoder.tokens, decoder.mask)
    return DecodingState(*(tensor.to(eval_context.device) for tensor in tensors))


def _branch_rows(
    decoder: Decoder, rows: Int[Tensor, " text"], tokens: Int[Tensor, " text"]
) -> Int[Tensor, " text"]:
    """Extends `decoder` with a row for each distinct (row, token). Returns each text's new row."""
    branches, branch_indices = torch.stack([rows, tokens]).unique(dim=1, return_inverse=True)
    branch_rows = _assign_rows(parents=branches[0])
    parents, new_tokens = branches[:, branch_rows.argsort()]
    decoder.extend(new_tokens, parents)
    return branch_rows[branch_indices]


def _assign_rows(parents: Int[Tensor, " branch"]) -> Int[Tensor, " branch"]:
    """A row for each branch, given its parent's, with few moves. Each move copies the cache.

    `parents` must be sorted.

    >>> _assign_rows(torch.tensor([0, 0, 1, 3, 7])).tolist()
    [0, 2, 1, 3, 4]
    """
    all_rows = torch.arange(len(parents))
    is_first_child = parents.diff(prepend=torch.tensor([-1])) > 0
    keeps_row = is_first_child & (parents < len(parents))
    rows = parents.clone()
    rows[~keeps_row] = all_rows[~torch.isin(all_rows, parents[keeps_row])]
    return rows


def _batch_separate(config: DecodingConfig, requests: list[Request]) -> Iterator[list[Request]]:
    """Each batch has one condition and one prompt length."""
    logits_per_text = config.new_tokens * len(config.eval_context.weight)
    memory_limit = max(
        1, config.eval_context.batch_size * _MAX_LOGITS_PER_CONTEXT // logits_per_text
    )
    groups = defaultdict(list)
    for request in sorted(requests, key=lambda r: (r.condition.fold, _get_length(r))):
        groups[request.condition, _get_length(request)].append(request)
    for (_, length), group in groups.items():
        size = min(memory_limit, config.get_max_batch_size(length))
        yield from (group[start : start + size] for start in range(0, len(group), size))


def _decode_separate(config: DecodingConfig, requests: list[Request]) -> Continuations:
    """Uses the cache, unless the edit's `use_cache` attribute or `EditCacheCheck` rules it out."""
    eval_context, condition = config.eval_context, requests[0].condition
    use_cache = get_declared_use_cache(condition)
    if use_cache:
        require_standard_cache(eval_context.adapter, f"The edit {condition.method!r}")
        return _sample_and_replay(config, requests, use_cache=True)[0]
    if use_cache is None:
        try:
            output, trace = _sample_and_replay(config, requests, use_cache=True)
            if EditCacheCheck(eval_context, condition, trace).allows_cache():
                return output
        except IndexError as error:  # An index such as `x[:, 3]` is out of range in a cached step.
            raise create_ambiguous_edit_error(condition) from error

    # Without a cache every position gets logits, so batches have the size that `run` uses.
    output = Continuations(requests, config.new_tokens)
    rows = [request.prompt.token_ids + [0] * config.new_tokens for request in requests]
    for indices in iter_batches(eval_context.adapter, rows, eval_context.batch_size, padded=False):
        batch = [requests[index] for index in indices]
        output.update(_sample_and_replay(config, batch, use_cache=False)[0])
    return output


def _sample_and_replay(
    config: DecodingConfig, requests: list[Request], use_cache: bool
) -> tuple[Continuations, DecodingTrace]:
    """Samples under the edit, then replays the tokens without it. The trace is the first text's."""
    eval_context = config.eval_context
    sampler = config.sampler
    conditions = [r.condition for r in requests]
    prompt_keys = [request.prompt.key for request in requests]
    prompt_ids = [request.prompt.token_ids for request in requests]
    create_decoder = partial(
        Decoder, eval_context.adapter, prompt_ids, config.new_tokens, use_cache=use_cache
    )
    edit: Any = conditions[0].edit
    steps: list[tuple[Tensor, Tensor, Tensor]] = []
    with apply_edit(edit, eval_context):
        decoder, is_active = create_decoder(), torch.ones(len(requests), dtype=torch.bool)
        while len(steps) < config.new_tokens and is_active.any():
            edited = decoder.compute_logits().to(eval_context.device).log_softmax(-1)
            _require_finite_logits(edited, conditions)
            tokens = sampler.sample(edited, sampler.create_noise(prompt_keys, len(steps)))
            steps.append((edited, tokens, is_active))
            is_active = is_active & ~config.is_eos(tokens.cpu())
            decoder.extend(tokens)

    # The same batch rounds in the same way, so an edit that does nothing has a KL of exactly 0.
    decoder, output = create_decoder(), Continuations(requests, config.new_tokens)
    held_out = _stack_held_out_tokens(requests, eval_context.device)
    first_edited = torch.stack([edited[0] for edited, _, _ in steps])
    first_unedited = torch.empty_like(first_edited)
    for step, (edited, tokens, is_active) in enumerate(steps):
        with forbid_edits("Experiment.generate"):
            unedited = decoder.compute_logits().to(eval_context.device).log_softmax(-1)
        first_unedited[step] = unedited[0]
        sums = _compute_step_sums(edited, unedited, tokens, held_out)
        output.tokens[is_active, step] = tokens.cpu()[is_active]
        output.sums[is_active] += sums.cpu()[is_active]
        decoder.extend(tokens)
    return output, DecodingTrace(decoder.tokens[0, :-1].tolist(), first_edited, first_unedited)


def _get_length(request: Request) -> int:
    return len(request.prompt.token_ids)


def _stack_held_out_tokens(
    requests: Sequence[Request], device: torch.device
) -> Int[Tensor, "text 2 token"]:
    sides = [side for request in requests for side in request.condition.held_out_tokens]
    padded = pad_sequence(sides, batch_first=True, padding_value=NO_TOKEN)
    return rearrange(padded, "(text side) token -> text side token", side=2).to(device)


def _compute_step_sums(
    edited: Float[Tensor, "text vocab"],
    unedited: Float[Tensor, "text vocab"],
    tokens: Int[Tensor, " text"],
    held_out: Int[Tensor, "text 2 token"],
) -> Float[Tensor, "text 4"]:
    """One step's terms of `Continuations.sums`, from log-probabilities."""
    # A token that the edit bans gives 0 * inf, which `nansum` skips.
    kl = (edited - unedited).mul_(edited.exp()).nansum(-1).clamp(min=0)
    nll = -unedited.gather(1, tokens[:, None])
    token_probs = edited[:, None].take_along_dim(held_out.clamp(min=0), -1).double().exp()
    side_probs = token_probs.where(held_out != NO_TOKEN, 0).sum(-1)
    return torch.cat([kl[:, None], nll, side_probs], -1)


def _require_finite_logits(
    log_probs: Float[Tensor, "text vocab"], conditions: Sequence[Condition]
) -> None:
    # One NaN or +inf among a row's logits makes all of its log-probabilities NaN.
    is_invalid = log_probs[:, 0].isnan()
    if is_invalid.any():
        condition = conditions[int(is_invalid.nonzero()[0])]
        raise GeometryError(
            f"Can't continue a text under {condition.method!r} at a shift of {condition.shift:g}: "
            "the logits are not finite. Use smaller shifts, or a model in float32 or bfloat16."
        )
