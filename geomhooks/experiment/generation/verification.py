"""Checks the shortcuts of decoding, the KV cache and computed edits, against plain passes."""

from bisect import bisect_left
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from geomhooks.core.errors import GeometryError
from geomhooks.experiment.conditions import (
    Condition,
    ConstantEdit,
    ExternalEdit,
    HookEdit,
    LayerEdit,
    apply_edit,
)
from geomhooks.experiment.evaluators.context import (
    LOGIT_TOLERANCE,
    EvaluationContext,
    compute_max_difference,
)
from geomhooks.experiment.generation.edits import (
    DecoderKind,
    DecodingState,
    HeadEditor,
    SteeredDecoder,
    select_decoder,
)
from geomhooks.experiment.generation.sampling import Prompt
from geomhooks.experiment.verification import LiveCheck
from geomhooks.hooks.steer import Steer
from geomhooks.models import inference
from geomhooks.models.decoding import Decoder, can_share_batch
from geomhooks.models.threads import THREAD_STATE

_MAX_PROMPT_LENGTH = 12
# How far the head's input may differ with and without a cache, relative to its norm.
_CACHE_TOLERANCE, _LOW_PRECISION_CACHE_TOLERANCE = 0.01, 0.15

LogProbs = Float[Tensor, "step vocab"]


def verify_decoding(
    live_check: LiveCheck,
    edits: HeadEditor,
    conditions: Sequence[Condition],
    prompts: Sequence[Prompt],
) -> dict[str, Any]:
    """Checks the model's cache, and each method at its largest shift. Returns a manifest entry."""
    token_ids = max((prompt.token_ids for prompt in prompts), key=len)[-_MAX_PROMPT_LENGTH:]
    computed = (c for c in conditions if select_decoder(c) is not DecoderKind.SEPARATE)
    by_shift = sorted(computed, key=lambda condition: abs(condition.shift))
    strongest = {condition.method: condition for condition in by_shift if condition.shift}
    cache_difference = _verify_model_cache(live_check.eval_context, token_ids)
    differences = _verify_edits(live_check, edits, list(strongest.values()), token_ids)
    return {
        "methods": list(strongest),
        "max_difference": max(differences, default=0.0),
        "cache_difference": cache_difference,
    }


def _verify_model_cache(eval_context: EvaluationContext, token_ids: list[int]) -> float:
    """Pads, branches and extends a batch, and compares the result with uncached passes."""
    adapter, (first, second, *_) = eval_context.adapter, eval_context.probe[0]
    prefix = token_ids[: (len(token_ids) + 1) // 2]
    can_pad = can_share_batch(adapter, len(prefix), len(token_ids), new_tokens=1)
    other_ids = prefix if can_pad else token_ids[::-1]
    decoder = Decoder(adapter, [token_ids, other_ids], new_tokens=1, max_rows=3)
    decoder.compute_head_input()
    decoder.extend(torch.tensor([first, second, first]), parents=torch.tensor([1, 1, 0]))
    cached = decoder.compute_head_input().to(eval_context.device).double()
    texts = [[*other_ids, first], [*other_ids, second], [*token_ids, first]]
    uncached = inference.compute_last_head_inputs(adapter, texts, len(texts))

    difference = ((cached - uncached).norm(dim=-1) / uncached.norm(dim=-1)).max().item()
    tolerance = (
        _LOW_PRECISION_CACHE_TOLERANCE if eval_context.is_low_precision else _CACHE_TOLERANCE
    )
    if not difference <= tolerance:
        raise GeometryError(
            f"Experiment.generate can't continue texts with {adapter.source!r}: its activations "
            f"differ by {difference:.0%} with and without a cache. Remove any hook that depends "
            "on positions or is random, or load the model in float32."
        )
    return difference


def _verify_edits(
    live_check: LiveCheck, edits: HeadEditor, conditions: list[Condition], token_ids: list[int]
) -> list[float]:
    """For each condition, the difference in nats between its computed edit and its hooks."""
    eval_context, adapter = live_check.eval_context, live_check.eval_context.adapter
    decoder = Decoder(adapter, [token_ids])
    h = decoder.compute_head_input().to(eval_context.device)
    logits = inference.apply_head(adapter.head, h).to(eval_context.device)
    tokens, mask = decoder.tokens.to(eval_context.device), decoder.mask.to(eval_context.device)
    # Guide can amplify a rounding error of the logits several times.
    base_tolerance = LOGIT_TOLERANCE + 10 * live_check.compute_matmul_error(h.double())
    differences = []
    for condition in conditions:
        edit: Any = condition.edit
        state = DecodingState(h, logits.clone(), tokens, mask)
        if isinstance(edit, LayerEdit):
            computed = SteeredDecoder(eval_context, [condition], [token_ids], 0).apply(
                [condition], state
            )
            rounding = live_check.compute_block_rounding_error(computed)
        else:
            computed = edits.apply([condition], state)
            rounding = 1e-5 * computed.abs().max().item() + edits.compute_rounding_error(condition)
        if isinstance(edit, ConstantEdit):
            edit = HookEdit((Steer(live_check.geometry.intervention(edit.scale * edit.vector)),))
        with apply_edit(edit, eval_context):
            difference = compute_max_difference(
                computed, Decoder(adapter, [token_ids]).compute_logits()
            )
        if not difference <= (tolerance := base_tolerance + rounding):
            raise GeometryError(
                f"The live check failed: in generation, the real effect of {condition.method!r} "
                f"differs from the computed one by {difference:.3g} nats (tolerance "
                f"{tolerance:.3g}). Remove any hook that changes the logits."
            )
        differences.append(difference)
    return differences


def get_declared_use_cache(condition: Condition) -> bool | None:
    """The `use_cache` attribute of the function in `edits=`, or None if it has none."""
    function: Any = condition.edit.create if isinstance(condition.edit, ExternalEdit) else None
    while isinstance(function, partial) and not hasattr(function, "use_cache"):
        function = function.func
    declared = getattr(function, "use_cache", None)
    return None if declared is None else bool(declared)


def create_ambiguous_edit_error(condition: Condition) -> GeometryError:
    return GeometryError(
        f"The edit {condition.method!r} gives other results with a cache than without one, and "
        "depends on a pass's length or on earlier passes, as `x[:, -1] += v` does. Choose with an "
        "attribute of its function, which must return a context manager: `f.use_cache = True` "
        "shows its hooks the prompt and then one token at a time, as model.generate does, and "
        "`f.use_cache = False` shows them the whole text at each step."
    )


class DecodingTrace(NamedTuple):
    """One text's tokens before its last step, and the log-probabilities of each step."""

    token_ids: list[int]
    edited: LogProbs
    unedited: LogProbs


class EditCacheCheck:
    """Decides whether a user's edit may use the cache, from one text that was decoded with it.

    A cached step shows a hook one token, at index 0, so `x[:, 1:]` selects other tokens than it
    does in a whole text. Other hooks are written for cached steps, and are wrong without them.
    """

    def __init__(
        self, eval_context: EvaluationContext, condition: Condition, trace: DecodingTrace
    ) -> None:
        self._eval_context, self._condition, self._trace = eval_context, condition, trace
        self._edit: Any = condition.edit
        length = len(trace.token_ids)
        self._step_lengths = range(length - len(trace.edited) + 1, length + 1)

    def allows_cache(self) -> bool:
        """False if the edit needs uncached decoding. Raises if either mode could be intended."""
        cached, tolerance = self._trace.edited, self._measure_tolerance()
        whole_text = self._run_whole_text(is_edited=True)
        if self._compute_difference(cached, whole_text) <= tolerance:
            return True
        with apply_edit(self._edit, self._eval_context):
            stepwise = torch.cat([self._run_prefix(length, [-1]) for length in self._step_lengths])
        if self._compute_difference(cached, stepwise) <= tolerance:
            return True
        # If each position is edited alike in passes of any length, the edit has only one meaning.
        is_causal = self._compute_difference(stepwise, whole_text) <= tolerance
        if is_causal and not self._distinguishes_one_token_passes():
            return False
        raise create_ambiguous_edit_error(self._condition)

    def _measure_tolerance(self) -> float:
        """The unedited model shows how much rounding alone differs with and without a cache."""
        cached = self._trace.unedited
        noise = self._compute_difference(cached, self._run_whole_text(is_edited=False))
        logit_range = (cached.amax(-1) - cached.mean(-1)).max().item()
        epsilon = torch.finfo(self._eval_context.adapter.compute_dtype).eps
        return LOGIT_TOLERANCE + 3 * noise + epsilon * logit_range

    def _run_prefix(self, length: int, positions: list[int]) -> LogProbs:
        """One uncached pass over the first `length` tokens, under any edit that is active."""
        token_ids = torch.tensor([self._trace.token_ids[:length]])
        with THREAD_STATE.override("prompt_width", min(length, self._step_lengths[0])):
            logits = inference.compute_uncached_logits(self._eval_context.adapter, token_ids, False)
        return logits[0, positions].to(self._eval_context.device).log_softmax(-1)

    def _run_isolated(self, length: int, positions: list[int], is_edited: bool) -> LogProbs:
        """As `_run_prefix`, with the edit applied anew, so that a hook has no earlier state."""
        with apply_edit(self._edit, self._eval_context) if is_edited else nullcontext():
            return self._run_prefix(length, positions)

    def _run_whole_text(self, is_edited: bool) -> LogProbs:
        """All steps from one pass, or from one on each side of a longrope threshold."""
        thresholds = inference.get_rope_thresholds(self._eval_context.adapter)
        groups = groupby(self._step_lengths, key=partial(bisect_left, thresholds))
        passes = ([length - 1 for length in lengths] for _, lengths in groups)
        return torch.cat([self._run_isolated(p[-1] + 1, p, is_edited) for p in passes])

    def _distinguishes_one_token_passes(self) -> bool:
        """Whether the first token is edited only alone, or only in a longer pass.

        Hooks for cached generation detect the prompt that way. The comparison is exact, since a
        large first activation can reduce an edit's effect to less than the tolerance.
        """
        is_unedited_alone, is_unedited_in_text = (
            torch.equal(*(self._run_isolated(length, [0], edited) for edited in (True, False)))
            for length in (1, len(self._trace.token_ids))
        )
        return is_unedited_alone != is_unedited_in_text

    def _compute_difference(self, a: LogProbs, b: LogProbs) -> float:
        """In nats. In low precision, rounding can flip a router or a threshold at a few steps."""
        by_step = torch.tensor(list(map(compute_max_difference, a.split(1), b.split(1))))
        outlier_count = len(by_step) // 4 if self._eval_context.is_low_precision else 0
        return by_step.nan_to_num(torch.inf).sort().values[-1 - outlier_count].item()
