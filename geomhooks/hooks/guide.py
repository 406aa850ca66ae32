"""Guide: applies an intervention's logit bias only to plausible tokens at uncertain steps."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from geomhooks.core.directions import reject_objectives
from geomhooks.core.errors import GeometryError
from geomhooks.core.tensors import move_to_device
from geomhooks.core.vectors import Intervention, require_intervention
from geomhooks.hooks.base import Edit, Strength, require_one_vector
from geomhooks.hooks.logits_processor import GuideProcessor
from geomhooks.models.forward_context import (
    HISTORY,
    ForwardContext,
    TokenHistory,
    raise_ambiguous,
    require_context,
)
from geomhooks.models.sites import Activation, HeadAdapter

# The rule reads this many of a row's latest tokens, padding aside.
HISTORY_LENGTH = 64
# How many logits it gets at once. On a CPU, its temporary tensors then fit in the cache.
_MAX_CPU_BATCH_LOGITS, _MAX_GPU_BATCH_LOGITS = 2**18, 2**24


@dataclass(frozen=True)
class GuideParameters:
    """The parameters of `GuideRule` other than `HISTORY_LENGTH`. `experiments.guide` tunes them.

    Attributes:
        z_threshold: A token whose bias is within this many standard deviations of the mean is not
            edited, since so small a bias is mostly noise.
        boost: How far a token of the concept is raised, in standard deviations of the bias.
        suppression: How far a token of the opposite side is lowered, in the same unit.
        min_probability: A token less likely than this is not raised, as it would not fit there.
        max_confidence: A step is not edited if the model gives this probability to one token,
            unless that token is of the opposite side. This protects copies, code and EOS.
        feedback: How fast the boost shrinks as concept tokens accumulate in the text.
        half_life: The number of tokens after which a concept token counts half in that feedback.
    """

    z_threshold: float = 1.6
    boost: float = 18.0
    suppression: float = 4.0
    min_probability: float = 3e-4
    max_confidence: float = 0.5
    feedback: float = 0.5
    half_life: float = 6.0


DEFAULT_PARAMETERS = GuideParameters()


class GuideRule:
    """The edit for one logit bias `b`. With `p` the model's probabilities, token `v` gains

        scale * gate * (boost * hi[v] * weight[v] * (d + (1 - d) * gain * age[v])
                        - suppression * lo[v] * (1 - p[v]))

    nats, where `z` is `b` standardised over the vocabulary, times the sign of the strength, and

        scale  = |strength| * std(b)
        hi, lo = clip(z / min(z_threshold, max|z| / 2) - 1, 0, 1), and the same for -z
        gate   = max(0, 1 - max(p * (1 - lo)) / max_confidence)
        weight = max(0, 1 - min_probability / p) * log(p) / log(min_probability)
        d      = max(p * lo), which is near 1 if the model is about to write the opposite side
        gain   = exp(-feedback * max(0, sum over the text of (hi - lo) / 2^(distance / half_life)))
        age    = the distance to the token's last use over HISTORY_LENGTH, at most 1

    Args:
        bias: An intervention's logit bias, in the dtype and on the device to compute in.
        parameters: For tuning and ablations. The defaults serve every model and concept.

    Token 0 is raised past token 2. Token 1 has the same bias, but is too unlikely here:

    >>> logits, bias = torch.zeros(1, 100), torch.zeros(100)
    >>> logits[0, :6] = torch.tensor([18.0, 5.0, 20.0, 19.5, 19.5, 19.5])
    >>> bias[:2] = 10.0
    >>> guided = GuideRule(bias)(logits, torch.ones(1), torch.tensor([[7, 8, 9]]))
    >>> guided.argmax().item(), guided[0, 1].item()
    (0, 5.0)
    """

    MAX_VOCAB_TENSOR_COUNT = 4  # For estimates of its memory.

    def __init__(
        self, bias: Float[Tensor, " vocab"], parameters: GuideParameters = DEFAULT_PARAMETERS
    ) -> None:
        self.bias, self.parameters = bias, parameters
        self._bias_std = bias.std().clamp(min=torch.finfo(bias.dtype).tiny)
        z = (bias - bias.mean()) / self._bias_std
        # A concept that splits the whole vocabulary in two has no outliers.
        threshold = (z.abs().max() / 2).clamp(torch.finfo(z.dtype).tiny, parameters.z_threshold)
        # `hi - lo` at a positive strength.
        self._weights = z.sign() * (z.abs() / threshold - 1).clamp(0, 1)
        # Usually a few percent of the vocabulary can change. The largest keeps the set non-empty.
        (self._token_ids,) = torch.where((self._weights != 0) | (z == z.max()))
        self._token_weights = self._weights[self._token_ids]
        distance = torch.arange(HISTORY_LENGTH - 1, -1, -1, device=bias.device, dtype=bias.dtype)
        self._decay, self._age = 0.5 ** (distance / parameters.half_life), distance / HISTORY_LENGTH

    def __call__(
        self,
        logits: Float[Tensor, "row vocab"],
        strength: Float[Tensor, " row"],
        tokens: Int[Tensor, "row length"],
        mask: Bool[Tensor, "row length"] | None = None,
    ) -> Float[Tensor, "row vocab"]:
        """One position's edited logits, in the dtype of `logits`.

        Args:
            logits: The unedited logits for the next token. They may hold `-inf`.
            strength: What multiplies the bias in each row. At zero the row is returned as it is.
            tokens: The token IDs so far, prompt included, oldest first.
            mask: False at padding, wherever it lies. Without it, every token counts.
        """
        parameters, token_ids = self.parameters, self._token_ids
        strength = strength.to(self.bias.dtype)[:, None]
        sides = self._token_weights * strength.sign()
        hi, lo = sides.clamp(min=0), (-sides).clamp(min=0)

        all_p = logits.softmax(1, dtype=self.bias.dtype)
        p = all_p[:, token_ids]
        opposite_p = p * lo
        confidence = all_p.index_add(1, token_ids, opposite_p, alpha=-1).amax(1, keepdim=True)
        gate = (1 - confidence / parameters.max_confidence).clamp(min=0)

        floored_p = p.clamp(min=parameters.min_probability)
        relative_surprisal = floored_p.log() / math.log(parameters.min_probability)
        weight = (1 - parameters.min_probability / floored_p) * relative_surprisal
        gain, age = self._read_history(tokens, mask, strength.sign())
        d = opposite_p.amax(1, keepdim=True)
        boost_scale = (gain * age).lerp(all_p.new_ones(()), d)

        edit = parameters.boost * hi * weight * boost_scale - parameters.suppression * lo * (1 - p)
        # A row with no finite logit has no probabilities.
        edit = (edit * (strength.abs() * self._bias_std * gate)).nan_to_num(0)
        return logits.index_add(1, token_ids, edit.to(logits.dtype))

    def _read_history(
        self, tokens: Tensor, mask: Tensor | None, sign: Float[Tensor, "row 1"]
    ) -> tuple[Float[Tensor, "row 1"], Float[Tensor, "row concept_token"]]:
        """`gain`, and each concept token's `age`."""
        tokens, is_real = _select_window(tokens, mask)
        columns = slice(HISTORY_LENGTH - tokens.shape[1], None)
        count = (self._weights[tokens] * is_real * self._decay[columns]).sum(1, keepdim=True)
        gain = (-self.parameters.feedback * (count * sign).clamp(min=0)).exp()
        age = gain.new_ones(len(tokens), len(self.bias))
        age.scatter_reduce_(1, tokens, self._age[columns].where(is_real, 1), "amin")
        return gain, age[:, self._token_ids]


def _select_window(tokens: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """The last `HISTORY_LENGTH` real tokens, padded on the left, and which of them are real."""
    if mask is None:
        tokens = tokens[:, -HISTORY_LENGTH:]
        return tokens, torch.ones_like(tokens, dtype=torch.bool)
    mask = mask.bool()
    padding_first = mask.argsort(dim=1, stable=True)[:, -HISTORY_LENGTH:]
    is_real = mask.gather(1, padding_first)
    return tokens.gather(1, padding_first) * is_real, is_real  # Padding need not be a valid ID.


def apply_guide_rule(
    logits: Float[Tensor, "row width vocab"],
    rule: GuideRule,
    strength: float | Float[Tensor, "#row #width 1"],
    history: TokenHistory,
) -> Float[Tensor, "row width vocab"]:
    """Applies `rule` at each position, with the history up to it, in time linear in `width`.

    `logits` follow the last `width` columns of `history`. The result is in at least float32.
    """
    if torch.is_autocast_enabled(logits.device.type):
        with torch.autocast(logits.device.type, enabled=False):
            return apply_guide_rule(logits, rule, strength, history)
    row_count, width, vocab_size = logits.shape
    if logits.dtype.itemsize < 4:
        logits = logits.float()
    if isinstance(strength, Tensor):
        strength = move_to_device(strength, logits.device, logits.dtype)
        strength = strength.expand(row_count, width, 1).flatten()
    else:
        strength = logits.new_full((row_count * width,), strength)
    if history.ids.device != logits.device:
        history = TokenHistory(*(part.to(logits.device) for part in history))
    if width > 1:  # Each position becomes a row.
        history = history.unfold(width, HISTORY_LENGTH)

    arguments = (logits.reshape(-1, vocab_size), strength, *history)
    max_logits = _MAX_CPU_BATCH_LOGITS if logits.is_cpu else _MAX_GPU_BATCH_LOGITS
    if logits.numel() <= max_logits:  # Most decoding steps, where each operation counts.
        return rule(*arguments).view(logits.shape)
    batches = zip(*(t.split(max(1, max_logits // vocab_size)) for t in arguments), strict=True)
    return torch.cat([rule(*batch) for batch in batches]).view(logits.shape)


class Guide(Edit):
    """Moves the logits towards an intervention as far as the text so far allows.

    `Steer` raises the same logits at every step, so a strong one makes the text loop. `Guide`
    raises only tokens above `min_probability` that were not just used, and skips a step whose top
    probability exceeds `max_confidence`. docs/steering.md has its equation.

    Args:
        intervention: One vector, such as `concept.intervention(shift=12.0)`.
        strength: What multiplies it: a number, or one number a batch row. It can be set while the
            hook is attached. Zero changes nothing.

    Example:
        >>> from geomhooks import RepresentationGeometry, attach
        >>> from geomhooks.models.synthetic import planted
        >>> model, concepts, contexts = planted()
        >>> plural = RepresentationGeometry.from_bridge(model).concept(concepts["plural"])
        >>> guide, unedited = Guide(plural.intervention(shift=4.0)), model(contexts[0])
        >>> with attach(model, guide):
        ...     guided = model(contexts[0])
        ...     guide.strength = 0
        ...     torch.equal(guided, unedited), torch.equal(model(contexts[0]), unedited)
        (False, True)
    """

    edits_logits = needs_history = needs_context = True
    vector: Tensor

    def __init__(self, intervention: Intervention, strength: Strength = 1.0) -> None:
        reject_objectives(intervention, "Guide")
        vector = require_one_vector(require_intervention(intervention, "Guide"), "Guide")
        if vector.requires_grad:
            raise GeometryError(
                "Guide passes no gradient to its vector, and this one requires one. Learn it with "
                "Steer, then give Guide geometry.intervention(vector.detach())."
            )
        super().__init__(intervention, repr(intervention), strength)
        self.register_buffer("vector", vector.clone())
        self._cached_rule: tuple[Tensor, GuideRule] | None = None

    def run(self, activation: Activation, context: ForwardContext | None) -> None:
        context, shape = require_context(context, HISTORY), activation.value.shape
        is_too_wide = shape[1] > context.shape[1] and not context.adapter.has_virtual_tokens
        if len(shape) != 3 or is_too_wide or context.history is None:
            raise_ambiguous(
                "which tokens Guide's logits follow",
                f"the model was given {list(context.shape)} tokens, and its head got "
                f"{list(shape[:-1])}. Attach to the model that is inside the wrapper.",
            )
        scale = self.compute_scale(activation, context)
        activation.logit_edits.append(
            partial(self.edit_logits, context.adapter, scale, context.history)
        )

    def edit_logits(
        self,
        adapter: HeadAdapter,
        scale: float | Tensor,
        history: TokenHistory,
        logits: Float[Tensor, "row width vocab"],
    ) -> Float[Tensor, "row width vocab"]:
        """Applies the rule, which is cached until the bias changes. The head must be verified."""
        effects = adapter.latest_snapshot.get_logit_effects(self.vector)
        device, dtype = logits.device, torch.promote_types(logits.dtype, torch.float32)
        cached_effects, rule = self._cached_rule or (None, None)
        is_current = cached_effects is effects
        if not (rule and is_current and (rule.bias.device, rule.bias.dtype) == (device, dtype)):
            with torch.inference_mode(False):  # A later pass may need gradients.
                rule = GuideRule(move_to_device(effects[0], device, dtype).clone())
            self._cached_rule = effects, rule
        return apply_guide_rule(logits, rule, scale, history)

    def logits_processor(
        self, model: Any, attention_mask: Int[Tensor, "prompt length"] | None = None
    ) -> GuideProcessor:
        """The same edit as a transformers logits processor, for one `generate` and no other call.

        Args:
            model: The Hugging Face model or Bridge that will generate. Nothing is attached to it.
            attention_mask: The prompts' mask, as given to `generate`, which does not show it to a
                processor. One prompt with no padding needs none.

        Returns:
            A processor for `generate(..., logits_processor=[processor])`. It follows this
            module's strength.

        Example:
            >>> from geomhooks import RepresentationGeometry
            >>> from geomhooks.models.synthetic import planted
            >>> model, concepts, contexts = planted()
            >>> plural = RepresentationGeometry.from_bridge(model).concept(concepts["plural"])
            >>> processor = Guide(plural.intervention(shift=4.0)).logits_processor(model)
            >>> ids = model.to_tokens(contexts[0])
            >>> text = model.hf_generate(ids, logits_processor=[processor], max_new_tokens=3)
        """
        return GuideProcessor(self, HeadAdapter(model), attention_mask)
