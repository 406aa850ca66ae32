"""CalibratedEdit: steers at layers and at the head, and backs off as the concept appears."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from geomhooks.calibration.tokens import NO_TOKEN
from geomhooks.core.display import Describable, Table, format_layers
from geomhooks.core.errors import GeometryError
from geomhooks.core.serialization import Serializable, State
from geomhooks.core.tensors import move_to_device
from geomhooks.core.vectors import Intervention
from geomhooks.hooks.base import Edit, abbreviate
from geomhooks.hooks.guide import HISTORY_LENGTH, Guide
from geomhooks.layers import LayerVectors
from geomhooks.models.forward_context import (
    HISTORY,
    ForwardContext,
    TokenHistory,
    raise_ambiguous,
    require_context,
)
from geomhooks.models.sites import Activation

MIN_SCORE = 0.4  # Below this, a calibration has failed.
_EQUIVALENT_SCORE = 0.9  # As a fraction of the best
_MIN_FLUENCY = 0.75


@dataclass(frozen=True)
class EditParameters:
    """The numbers in `CalibratedEdit`'s rule. Calibration chooses the first three.

    Attributes:
        layer_strength: What multiplies the layer vectors, as in `Steer`.
        head_strength: `Guide`'s strength, for a bias whose standard deviation is 1.
        suppression: How far a concept token is lowered, in nats.
        feedback: How fast the edit at layers shrinks as concept tokens accumulate in the reply.
        half_life: The number of tokens after which a concept token counts half.
        ramp_length: The number of tokens over which the edit at layers grows to its full size.
            A reply's start mostly has the answer, which a full edit would replace.
        repetition_penalty: How far a concept token is lowered just after its use, in nats.
        phrase_bonus: How far the next token of a started phrase is raised, in nats.
    """

    layer_strength: float = 0.0
    head_strength: float = 0.0
    suppression: float = 0.0
    feedback: float = 1.8
    half_life: float = 16.0
    ramp_length: float = 24.0
    repetition_penalty: float = 6.0
    phrase_bonus: float = 8.0

    def adapt_feedback(self, word_count: float) -> Self:
        """Weaker feedback for more words: one should appear about once, and a list more often."""
        return replace(self, feedback=self.feedback / math.sqrt(min(word_count, 10)))

    def scale(self, factor: float) -> Self:
        """The parameters with the three strengths multiplied by `factor`."""
        names = ("layer_strength", "head_strength", "suppression")
        return replace(self, **{name: factor * getattr(self, name) for name in names})


class Trial(NamedTuple):
    """A row of `CalibratedEdit.table`."""

    edit: str
    strength: float
    shown: float
    relevant: float
    fluent: float
    score: float
    example: str


def select_trial(trials: Sequence[Trial]) -> int:
    """The index of the first fluent trial that is about as good as any. Weaker ones come first."""
    fluent = [trial for trial in trials if trial.fluent >= _MIN_FLUENCY] or trials
    min_score = _EQUIVALENT_SCORE * max(trial.score for trial in fluent)
    return trials.index(next(trial for trial in fluent if trial.score >= min_score))


class _Reply(NamedTuple):
    """At each new position, the latest tokens of the reply, and what the rule reads from them."""

    ids: Int[Tensor, "row width history"]  # `NO_TOKEN` before the reply's start
    counts: Float[Tensor, "row width history"]  # Each token's weight, decayed by its distance
    is_generated: Bool[Tensor, "row width 1"]
    gain: Float[Tensor, "row width 1"]


class CalibratedEdit(Edit, Serializable, Describable):
    """The result of `calibrate_steering`, for `attach`. docs/calibration.md has its equations.

    It edits only the positions that predict new tokens, so it leaves a prompt's meaning alone.

    Attributes:
        name: The concept's name.
        strength: What multiplies the whole edit: 1 is as calibrated, and 0 changes nothing. It is
            a number, or one number a batch row, and can be set while the edit is attached.
        settings: The chosen strengths, and the other numbers of the rule.
        layers: The blocks whose outputs it edits, if any.
    """

    edits_logits = needs_history = needs_context = True
    token_weights: Float[Tensor, " vocab"]
    phrase_steps: Int[Tensor, "step length"]
    vectors: Float[Tensor, "layer d"]

    def __init__(
        self,
        name: str,
        intervention: Intervention,
        token_weights: Float[Tensor, " vocab"],
        phrase_steps: Int[Tensor, "step length"],
        layer_vectors: LayerVectors | None,
        settings: EditParameters,
        trials: Sequence[Trial] = (),
    ) -> None:
        layer_sources = [] if layer_vectors is None else [layer_vectors]
        super().__init__([intervention, *layer_sources], repr(name), 1.0, "generated")
        self.name, self.settings, self._trials = name, settings, list(trials)
        self._intervention, self._guide = intervention, Guide(intervention)
        self.register_buffer("token_weights", token_weights.float())
        self.register_buffer("phrase_steps", phrase_steps)
        if layer_vectors is not None:
            self.register_buffer("vectors", torch.stack([layer_vectors[i] for i in self.layers]))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "where" and not (isinstance(value, str) and value == "generated"):
            raise GeometryError("A CalibratedEdit's where is always 'generated'.")
        previous = getattr(self, name, None)
        super().__setattr__(name, value)
        if name == "strength" and (torch.as_tensor(self.strength) < 0).any():
            super().__setattr__(name, previous)
            raise GeometryError(
                f"A CalibratedEdit's strength must be at least 0, not {value}. For the opposite "
                "effect, calibrate with suppress=True."
            )

    @property
    def works(self) -> bool:
        """Whether its trial scored at least 0.4, on calibration's own prompts and measures."""
        return bool(self._trials) and self._trials[select_trial(self._trials)].score >= MIN_SCORE

    def table(self) -> Table[Trial]:
        """Every edit that calibration tried. It chose among those with `fluent` of 0.75 or more.

        Returns:
            A list that prints as a table. `shown`, `relevant` and `fluent` are means from 0 to 1
            over the prompts, and `score` is the mean of their product. `example` is the start of
            one reply. These numbers chose the edit, so they are not evidence for it.
        """
        return Table(self._trials, quoted=("example",))

    def run(self, activation: Activation, context: ForwardContext | None) -> None:
        context = require_context(context, HISTORY)
        if self not in context.hook_states:
            context.hook_states[self] = self._read_reply(context)
        h = activation.value
        if h.ndim != 3 or h.shape[1] > context.shape[1]:
            raise_ambiguous("the reply", "the model adds tokens of its own before the text.")
        scale = self.expand_strength(h, context)
        reply = _Reply(*(t[:, -h.shape[1] :].to(scale.device) for t in context.hook_states[self]))
        scale = scale * reply.is_generated
        if activation.layer is not None:
            vector = self.vectors[self.layers.index(activation.layer)]
            activation.add(scale * self.settings.layer_strength * reply.gain, vector)
            return
        if self.settings.head_strength and context.history is not None:
            head_scale = scale * self.settings.head_strength
            activation.logit_edits.append(
                partial(self._guide.edit_logits, context.adapter, head_scale, context.history)
            )
        activation.logit_edits.append(partial(self._edit_logits, reply, scale))

    def _read_reply(self, context: ForwardContext) -> _Reply:
        assert context.history is not None
        settings, (ids, is_real) = self.settings, context.history
        row_count, width = context.shape
        unread_count = max(0, context.prompt_width - ids.shape[1])  # In chunked prefill
        prompt_lengths = is_real[:, : context.prompt_width].sum(1, keepdim=True) + unread_count
        # The number of the reply's tokens so far, which is 0 at the prompt's last token.
        steps = (is_real.cumsum(1) - prompt_lengths).where(is_real, -1)
        window = TokenHistory(ids, steps > 0).unfold(width, HISTORY_LENGTH)
        window_ids, is_reply = (t.view(row_count, width, HISTORY_LENGTH) for t in window)
        distances = torch.arange(HISTORY_LENGTH - 1, -1, -1, device=ids.device)
        weights = self.token_weights.to(ids.device)[window_ids * is_reply] * is_reply
        counts = weights * 0.5 ** (distances / settings.half_life)
        steps = steps[:, -width:, None]
        ramp = ((steps + 1) / settings.ramp_length).clamp(0, 1)
        gain = ramp * (-settings.feedback * counts.sum(2, keepdim=True)).exp()
        return _Reply(window_ids.where(is_reply, NO_TOKEN), counts, steps >= 0, gain)

    def _edit_logits(
        self, reply: _Reply, scale: Tensor, logits: Float[Tensor, "row width vocab"]
    ) -> Float[Tensor, "row width vocab"]:
        settings, scale = self.settings, move_to_device(scale, logits.device, logits.dtype)
        reply = _Reply(*(tensor.to(logits.device) for tensor in reply))
        steps = self.phrase_steps.to(logits.device)
        prefixes, next_tokens = steps[:, :-1], steps[:, -1]
        latest = reply.ids[:, :, None, -prefixes.shape[1] :]
        is_started = ((latest == prefixes) | (prefixes == NO_TOKEN)).all(3)
        # A token that continues several of the prefixes is still edited only once.
        tokens, groups = next_tokens.unique(return_inverse=True)
        is_next = scale.new_zeros(*is_started.shape[:2], len(tokens))
        is_next = is_next.index_add(2, groups, is_started.to(scale.dtype)).clamp(max=1)
        if settings.suppression:
            nats = scale * settings.suppression
            edited = logits - nats * self.token_weights.to(logits)
            return edited.index_add_(2, tokens, -nats * is_next)
        scale = scale.clamp(max=1)  # A larger bonus would complete phrases that were not meant.
        penalties = scale * settings.repetition_penalty * reply.counts.to(logits.dtype)
        edited = logits.scatter_add(2, reply.ids.clamp(min=0), -penalties)
        return edited.index_add_(2, tokens, scale * settings.phrase_bonus * is_next)

    def _to_state(self) -> State:
        parts = {"intervention": self._intervention, "layers": next(iter(self.layer_vectors), None)}
        state = {
            f"{prefix}.{key}": value
            for prefix, part in parts.items()
            if part is not None
            for key, value in part._to_state().items()
        }
        return state | {
            "name": self.name,
            "token_weights": self.token_weights,
            "phrase_steps": self.phrase_steps,
            "settings": asdict(self.settings),
            "trials": self._trials,
            "strength": self.strength,
        }

    @classmethod
    def _from_state(cls, state: State) -> Self:
        def select_part(prefix: str) -> State:
            return {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}

        layers = select_part("layers.")
        edit = cls(
            state["name"],
            Intervention._from_state(select_part("intervention.")),
            state["token_weights"],
            state["phrase_steps"],
            LayerVectors._from_state(layers) if layers else None,
            EditParameters(**state["settings"]),
            [Trial(*row) for row in state["trials"]],
        )
        edit.strength = state["strength"]
        return edit

    @property
    def summary(self) -> str:
        """The sites and their strengths, in a phrase."""
        settings = self.settings
        parts = {
            f"layers {format_layers(self.layers)} at": settings.layer_strength,
            "the head at": settings.head_strength,
            "suppression at the head by": settings.suppression,
        }
        phrases = [f"{site} {strength:.2g}" for site, strength in parts.items() if strength]
        return " and ".join(phrases)

    def describe(self) -> dict[str, object]:
        model = self._intervention.basis.source
        return {"name": self.name, "edit": self.summary, "works": self.works, "model": model}

    def __repr__(self) -> str:
        return (
            f"CalibratedEdit({self.name!r}, {self.summary}, strength={abbreviate(self.strength)})"
        )
