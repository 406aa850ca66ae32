"""The effects of pushing a reward head's objectives, compared with a no-op and random controls.

The head is linear, so each edit adds a constant to the scores. Every condition is therefore
evaluated on one set of unedited scores, and a sample of them is checked on the live model.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import numpy as np
import pandas as pd
import torch
from einops import rearrange, reduce
from jaxtyping import Bool, Float
from torch import Tensor

from geomhooks.analysis.reward_scores import PredictedEdit, RewardScorer, RewardScores
from geomhooks.core.directions import Direction
from geomhooks.core.errors import GeometryError, require_finite_number, require_integer
from geomhooks.data.tokenization import Contexts
from geomhooks.rewards import MultiObjectiveGeometry
from geomhooks.stats.bootstrap import (
    Interval,
    add_unseen_unit,
    compute_interval,
    compute_percentile_interval,
    create_rng,
    create_unbounded_interval,
)

NOOP, PUSH, RANDOM, RANDOM_IN_HEAD = "noop", "push", "random", "random_in_head"
_CONTROL_DIRECTION_COUNT = 100  # Each is used with both signs.
_VERIFIED_PUSH_COUNT = 3
_MAX_BATCH_ELEMENTS = 2**19
# By transformers' `problem_type`. As in its pipelines, the default is a softmax.
_RULE_BY_PROBLEM_TYPE = {"regression": "none", "multi_label_classification": "sigmoid"}

ObjectiveSelection = str | Direction | Iterable[str | Direction]
Scores = Float[Tensor, "... objective"]
# The change of each score under each of a condition's vectors. A push has one, a control many.
ScoreChanges = Float[Tensor, "draw objective"]
Columns = dict[str, list]


@dataclass(frozen=True)
class Push:
    """The least-norm vector that moves one score by `shift`, and no `held` score."""

    name: str
    shift: float
    held: tuple[str, ...]
    vector: Float[Tensor, " d"]

    def get_role(self, objective: str) -> str:
        if objective == self.name:
            return "pushed"
        return "held" if objective in self.held else "free"


def push_effects(
    model: Any,
    geometry: MultiObjectiveGeometry,
    texts: Contexts,
    tokenizer: Any,
    *,
    push: ObjectiveSelection | None = None,
    shifts: float | Iterable[float] = 1.0,
    hold: ObjectiveSelection = (),
    probability: str = "auto",
    batch_size: int = 32,
    seed: int = 0,
) -> pd.DataFrame:
    """Every objective's score and probability under a push, a no-op and random controls.

    A push is `Steer(objective.intervention(shift, hold))`. The head is linear, so its change of
    each score is true by construction, and the same on every text. Only what it does to
    probabilities and choices depends on the texts. One pass over them serves all conditions, and
    a sample of those is checked against the live hook. It refuses a model with an active edit.

    Args:
        model: The classifier or reward model.
        geometry: The `MultiObjectiveGeometry` of its head.
        texts: Texts, lists of token IDs, a file or a data set. One that is too long keeps its end.
        tokenizer: The model's tokenizer.
        push: Objectives or their names, which are pushed one at a time. None takes each that is
            not held.
        shifts: How far to move the pushed score: a number, or several.
        hold: Objectives or their names, whose scores must stay as they are.
        probability: "softmax", "sigmoid" or "none". "auto" goes by the configuration's
            `problem_type`, takes a softmax if there is none, and knows that ArmoRM has only scores.
        batch_size: Texts in a forward pass.
        seed: Seeds the controls and the intervals.

    Returns:
        A row for each `push`, `shift`, `method` and `objective`. The methods are `noop`, `push`
        and two controls of the push's length: `random`, and `random_in_head` in the span of the
        head's rows. The measures are `score`, `probability`, `confidence` (the probability where
        the unedited model chose the objective) and `share` (how often it is chosen). Each has a
        95% interval over texts, a `_change` from the no-op, and for a control a `_reach`: the
        size of change that 95% of its vectors stay under. `attrs` has the rule for probabilities,
        the counts of texts and the live check.

    Example:
        >>> from transformers import BertConfig, BertForSequenceClassification
        >>> from geomhooks import MultiObjectiveGeometry
        >>> config = BertConfig(vocab_size=9, hidden_size=12, num_hidden_layers=1, num_labels=3)
        >>> model = BertForSequenceClassification(config)
        >>> head, texts = MultiObjectiveGeometry.from_hf(model), [[1, 2], [3, 4], [5, 6]]
        >>> table = push_effects(model, head, texts, None, push="LABEL_0", hold=head.names[1:])
        >>> held = table.query("method == 'push' and role == 'held'")
        >>> held.score_change.tolist(), (held.probability_change < 0).tolist()
        ([0.0, 0.0], [True, True])
    """
    seed = require_integer(seed, "seed", 0)
    scorer = RewardScorer(model, geometry, tokenizer, "push_effects")
    pushes = plan_pushes(geometry, push, shifts, hold)
    _resolve_rule(probability, scorer)  # Validates the name before the pass over the texts.
    return tabulate_push_effects(pushes, scorer, scorer.score(texts, batch_size), probability, seed)


def plan_pushes(
    geometry: MultiObjectiveGeometry,
    push: ObjectiveSelection | None,
    shifts: float | Iterable[float],
    hold: ObjectiveSelection,
) -> list[Push]:
    """Validates the arguments of `push_effects`, and computes their vectors without the model."""
    held = _resolve_names(geometry, hold, "hold")
    free = tuple(name for name in geometry.names if name not in held)
    pushed = free if push is None else _resolve_names(geometry, push, "push")
    shifts = dict.fromkeys(require_finite_number(shift, "A shift") for shift in _to_list(shifts))
    if not pushed or not shifts:
        raise GeometryError("There is no push to test. Pass a shift, and an objective not held.")
    for name in pushed:
        if name in held:
            raise GeometryError(f"{name!r} can't be both pushed and held. Remove it from one.")
    objectives = [geometry.objective(name) for name in held]
    return [
        Push(name, shift, held, geometry.objective(name).intervention(shift, objectives).raw.cpu())
        for name in pushed
        for shift in shifts
    ]


def tabulate_push_effects(
    pushes: Sequence[Push], scorer: RewardScorer, scores: RewardScores, probability: str, seed: int
) -> pd.DataFrame:
    """The table of `push_effects`, from existing scores."""
    names, rule = scorer.geometry.names, _resolve_rule(probability, scorer)
    if not len(scores.values):
        raise GeometryError("The texts contain only special tokens, so there is nothing to score.")
    conditions = _Conditions(scorer.geometry, seed)
    live_check = scorer.verify_edits(list(conditions.sample_edits(pushes)), scores.sample_rows)
    estimator = EffectEstimator(scores, rule, seed)
    unedited = estimator.estimate(scores.values.new_zeros(1, len(names)))
    frames = []
    for push in pushes:
        changes = conditions.compute_changes(push)
        edited = {method: estimator.estimate(changes[method]) for method in changes}
        objectives = {"objective": names, "role": [push.get_role(name) for name in names]}
        for method, columns in ({NOOP: unedited} | edited).items():
            keys = {"push": push.name, "shift": push.shift, "method": method}
            frames.append(pd.DataFrame(keys | objectives | columns))
    table = pd.concat(frames, ignore_index=True)
    table.attrs = {
        "probability": "none" if rule is None else rule.value,
        "scored": "token" if scorer.scores_tokens else "text",
        "texts": scorer.get_text_counts(scores),
        "live_check": live_check,
    }
    return table


class _Conditions:
    """The score changes of a push and of its controls, computed from the head's weights."""

    def __init__(self, geometry: MultiObjectiveGeometry, seed: int) -> None:
        self._names, self._seed = geometry.names, seed
        self._weight = weight = geometry.weight.raw.cpu()
        shape = (_CONTROL_DIRECTION_COUNT, weight.shape[1])
        noise = torch.from_numpy(create_rng(seed, "push controls").standard_normal(shape))
        # In a wide head, a random vector is mostly orthogonal to the rows. A push lies in their
        # span, so a random vector in that span is the stricter control.
        controls = {RANDOM: noise, RANDOM_IN_HEAD: noise @ torch.linalg.pinv(weight) @ weight}
        units = {method: x / x.norm(dim=1, keepdim=True) for method, x in controls.items()}
        # With both signs, a control's mean score change is zero, which is its expectation.
        self._controls = {method: torch.cat([x, -x]) for method, x in units.items()}

    def compute_changes(self, push: Push) -> dict[str, ScoreChanges]:
        """The score changes by method. The controls have the norm of the push."""
        push_change = self._weight @ push.vector
        # Exact values, so that rounding can't give a held score a sign. The live check tests them.
        push_change[self._names.index(push.name)] = push.shift
        push_change[[self._names.index(name) for name in push.held]] = 0
        changes = {PUSH: push_change[None]}
        for method, units in self._controls.items():
            changes[method] = push.vector.norm() * units @ self._weight.T
        return changes

    def sample_edits(self, pushes: Sequence[Push]) -> Iterator[PredictedEdit]:
        """Yields a few of the pushes, and one vector of each control for the last of those."""
        order = create_rng(self._seed, "live").permutation(len(pushes)).tolist()
        for push in (pushes[i] for i in order[:_VERIFIED_PUSH_COUNT]):
            changes = self.compute_changes(push)
            yield PredictedEdit(f"the push of {push.name!r}", push.vector, changes[PUSH][0])
        for method, units in self._controls.items():
            vector = push.vector.norm() * units[0]
            yield PredictedEdit(f"the control {method!r}", vector, changes[method][0])


class ProbabilityRule(StrEnum):
    """How scores become probabilities, and which objectives the model chooses."""

    SOFTMAX = "softmax"  # The objectives compete, and the highest score is chosen.
    SIGMOID = "sigmoid"  # Each objective is chosen if its own probability exceeds one half.

    def compute_probabilities(self, scores: Scores) -> Scores:
        if self is ProbabilityRule.SIGMOID:
            return scores.sigmoid()
        return scores.mT.softmax(-2).mT  # Over a short last axis it is several times slower.

    def choose_objectives(self, scores: Scores) -> Bool[Tensor, "... objective"]:
        if self is ProbabilityRule.SIGMOID:
            return scores > 0
        return torch.arange(scores.shape[-1]) == scores.argmax(-1, keepdim=True)

    def bound_log_odds_change(self, changes: Scores) -> Float[Tensor, "2 ... objective"]:
        """The minimum and maximum that these score changes add to the log-odds, on any text."""
        if self is ProbabilityRule.SIGMOID:
            return torch.stack([changes, changes])
        # At the extremes, one other objective has all of the remaining probability.
        return torch.stack([changes - _max_of_others(changes), changes + _max_of_others(-changes)])


class EffectEstimator:
    """Estimates the effects of constant score changes, with intervals over the texts."""

    def __init__(self, scores: RewardScores, rule: ProbabilityRule | None, seed: int) -> None:
        self._scores, self._rule, self._seed = scores, rule, seed
        means = scores.bootstrap_means(scores.values, seed)
        self._unedited_scores = compute_interval(means, len(scores.digests))

    def estimate(self, changes: ScoreChanges) -> Columns:
        """One condition's columns, each with a value for every objective."""
        mean_change = changes.mean(0)
        columns = _to_columns("score", self._unedited_scores + mean_change)
        columns |= {"score_change": mean_change.tolist(), "score_reach": _compute_reach(changes)}
        if self._rule is not None:
            columns |= self._estimate_probabilities(self._rule, changes)
        return columns

    def _estimate_probabilities(self, rule: ProbabilityRule, changes: ScoreChanges) -> Columns:
        values = self._scores.values
        probabilities, chosen = rule.compute_probabilities(values), rule.choose_objectives(values)
        log_odds_bounds = rule.bound_log_odds_change(changes)
        # Adding t to the log-odds moves a probability by at most tanh(t / 4), and a choice by 1.
        probability_bounds, choice_bounds = (log_odds_bounds / 4).tanh(), log_odds_bounds.sign()
        probability = _MeanAccumulator(probabilities, torch.ones_like(chosen), probability_bounds)
        confidence = _MeanAccumulator(probabilities, chosen, probability_bounds)
        share = _MeanAccumulator(chosen.double(), torch.ones_like(chosen), choice_bounds)
        for batch in changes.split(max(1, _MAX_BATCH_ELEMENTS // values.numel())):
            edited = values + rearrange(batch, "draw objective -> draw 1 objective")
            edited_probabilities = rule.compute_probabilities(edited)
            probability.add(edited_probabilities)
            confidence.add(edited_probabilities)
            share.add(rule.choose_objectives(edited).double())
        has_fixed_sign = (log_odds_bounds[0].amin(0) >= 0) | (log_odds_bounds[1].amax(0) <= 0)
        return {
            **probability.summarize("probability", self._scores, self._seed),
            **confidence.summarize("confidence", self._scores, self._seed),
            **share.summarize("share", self._scores, self._seed),
            "sign_by_construction": has_fixed_sign.tolist(),
            "texts_chosen": self._scores.count_texts(chosen).tolist(),
        }


class _MeanAccumulator:
    """The mean over positions of a value in [0, 1], accumulated over a condition's draws.

    Args:
        unedited: The values without an edit.
        mask: The positions that count for each objective.
        bounds: For each draw, the minimum and maximum possible change of a value.
    """

    def __init__(
        self,
        unedited: Float[Tensor, "position objective"],
        mask: Bool[Tensor, "position objective"],
        bounds: Float[Tensor, "2 draw objective"],
    ) -> None:
        self._unedited, self._mask = unedited, mask
        # The range includes zero, since a value that is already 0 or 1 may not change.
        self._change_range = bounds[0].clamp(max=0).mean(0), bounds[1].clamp(min=0).mean(0)
        self._total_change = torch.zeros_like(unedited)
        self._draw_changes: list[Tensor] = []

    def add(self, edited: Float[Tensor, "draw position objective"]) -> None:
        change = (edited - self._unedited).mul_(self._mask)
        self._total_change += reduce(change, "draw position k -> position k", "sum")
        totals = reduce(change, "draw position k -> draw k", "sum")
        self._draw_changes.append(totals / self._mask.sum(0))

    def summarize(self, name: str, scores: RewardScores, seed: int) -> Columns:
        """The columns of the mean, of its change and of its reach."""
        draw_changes = torch.cat(self._draw_changes)
        change = self._total_change / len(draw_changes)
        text_counts = scores.count_texts(self._mask).double()

        def compute_gaffke_interval(values: Tensor, low: Any, high: Any) -> Interval:
            """As in `bootstrap`, but each objective has its own range and number of texts."""
            means = scores.bootstrap_means(values, seed, self._mask)
            extremes = (add_unseen_unit(means, text_counts, limit) for limit in (low, high))
            interval = compute_percentile_interval(means[0], *extremes)
            return interval.where(text_counts >= 2, create_unbounded_interval(means[0]))

        return {
            **_to_columns(name, compute_gaffke_interval(self._unedited + change, 0, 1)),
            **_to_columns(f"{name}_change", compute_gaffke_interval(change, *self._change_range)),
            f"{name}_reach": _compute_reach(draw_changes),
        }


def _resolve_rule(probability: str, scorer: RewardScorer) -> ProbabilityRule | None:
    """The rule that `probability` names, or for "auto" the model's own. None is no rule."""
    if probability not in ("auto", "none", *ProbabilityRule):
        raise GeometryError(
            f"probability must be 'auto', 'softmax', 'sigmoid' or 'none', not {probability!r:.80}."
        )
    if probability == "auto":
        # ArmoRM's transform mixes scores that were fitted by regression.
        problem_type = "regression" if scorer.geometry.transformed else scorer.adapter.problem_type
        probability = _RULE_BY_PROBLEM_TYPE.get(str(problem_type), "softmax")
    return None if probability == "none" else ProbabilityRule(probability)


def _resolve_names(
    geometry: MultiObjectiveGeometry, selection: ObjectiveSelection, argument: str
) -> tuple[str, ...]:
    """The distinct names of the selected objectives, which must belong to `geometry`."""
    names = []
    for item in _to_list(selection):
        if isinstance(item, Direction):
            geometry.basis.require_equal(item.basis, argument)
        names.append(geometry.objective(item.name if isinstance(item, Direction) else item).name)
    return tuple(dict.fromkeys(names))


def _to_list(value: Any) -> list[Any]:
    return list(value) if np.iterable(value) and not isinstance(value, str) else [value]


def _max_of_others(values: Scores) -> Scores:
    """For each objective, the maximum over the other objectives."""
    first, second = values.topk(2).values.split(1, -1)
    return torch.where(values == first, second, first)


def _compute_reach(changes: ScoreChanges) -> list[float]:
    """The 95th percentile of the absolute change over draws. It is NaN for a single draw."""
    if len(changes) == 1:
        return [torch.nan] * changes.shape[1]
    return changes.abs().quantile(0.95, dim=0).tolist()


def _to_columns(name: str, interval: Interval) -> Columns:
    return dict(zip((name, f"{name}_low", f"{name}_high"), interval.tolist(), strict=True))
