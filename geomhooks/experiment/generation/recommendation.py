"""Chooses a shift on one half of the prompts, and tests it on the other half.

The split corrects for the number of shifts, and Bonferroni's correction for the number of methods.
Fluency is not a hypothesis under test, so it is measured on all prompts, where it is least noisy.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.special import bdtrc, ndtri, stdtrit

from geomhooks.core.vectors import Intervention
from geomhooks.experiment.conditions import ConditionGroup, HookEdit
from geomhooks.experiment.generation.config import GenerationConfig
from geomhooks.experiment.generation.metrics import Estimator, Interval
from geomhooks.experiment.methods import PROMPT, REGISTRY, FitResult
from geomhooks.hooks.steer import Steer
from geomhooks.results.schema import (
    CHOOSING,
    COLUMNS,
    EXPECTED_HI_SHARE,
    FLUENCY_COLUMNS,
    LIMITS,
    NET_GAIN,
    ON_TARGET,
    REPORTING,
    VERSUS_PROMPT,
    VIOLATION_COLUMNS,
    WORD_EFFECTS,
    Role,
    TextReason,
    TextVerdict,
)
from geomhooks.stats.bootstrap import create_rng, to_interval_columns

NULL_VECTOR_COUNT = 10
_LAYER_PILOT_COUNT = 3  # The blocks are not linear, so one rescaling may miss the KL.
# The one-sided error rate of each of the two tests, shared among a concept's methods.
_ALPHA = 0.025
# With fewer than 11 distinct prompts in each half, no interval is narrow enough to be useful.
_MIN_PROMPT_COUNT = 22
# Effects saturate, and a larger shift then only costs fluency. So this fraction of the best gain
# counts as equal to it.
_EQUIVALENT_GAIN = 0.95

Row = dict[str, Any]
Estimates = dict[str, Interval]
# Each group's rows of the `texts` table.
GroupTexts = dict[ConditionGroup, pd.DataFrame]
# Continues and scores the prompts of the reporting half, under each group.
GenerateTexts = Callable[[list[ConditionGroup]], GroupTexts]


def recommend_shifts(
    texts: GroupTexts, config: GenerationConfig, estimator: Estimator, generate: GenerateTexts
) -> Iterator[Row]:
    """A row for each method and sign. `texts` has one concept, and the unedited model first."""
    sweeps = defaultdict(list)
    for group in sorted(texts, key=lambda group: abs(group.shift)):
        sweeps[group.fitted, np.sign(group.shift)].append(group)
    fitted_methods = dict.fromkeys(group.fitted for group in texts)
    tests = [(f, sign) for f in fitted_methods for sign in (1, -1) if (f, sign) in sweeps]
    alpha = _ALPHA / max(1, sum(fitted.method.role is not Role.CONTROL for fitted, _ in tests))
    unedited = next(iter(texts.values()))
    prompted = next((texts[g] for g in texts if g.fitted.method is REGISTRY[PROMPT]), None)
    for fitted, sign in tests:
        recommender = _Recommender(config, estimator, generate, unedited, prompted, sign, alpha)
        yield {
            **dict.fromkeys(COLUMNS["recommendations"], math.nan),
            "concept": fitted.split.name,
            "method": fitted.method.name,
            "role": str(fitted.method.role),
            "towards": "hi" if sign > 0 else "lo",
            "measure": config.effect,
            "detail": "",
            **recommender.recommend({group: texts[group] for group in sweeps[fitted, sign]}),
        }


@dataclass(frozen=True)
class _Recommender:
    """The decision rule for one method and sign: 1 is towards hi, and -1 is towards lo."""

    config: GenerationConfig
    estimator: Estimator
    generate: GenerateTexts
    unedited: pd.DataFrame
    prompted: pd.DataFrame | None
    sign: int
    alpha: float

    @property
    def _direction(self) -> int:
        """1 if the effect should rise, and -1 if it should fall. `on_target` includes the sign."""
        return 1 if self.config.effect == ON_TARGET else self.sign

    def recommend(self, texts: GroupTexts) -> Row:
        """`texts` is ordered by the size of the shift, so that a tie goes to the smaller."""
        if verdict := self._check_sample_size(next(iter(texts))):
            return verdict
        choosing = {group: _select_half(table, CHOOSING) for group, table in texts.items()}
        estimates = {group: self._estimate(table) for group, table in choosing.items()}
        effective = [group for group in texts if self._is_large(choosing[group], estimates[group])]
        if not effective:
            no_effect = _create_verdict(TextVerdict.NONE_WORKS, TextReason.NO_EFFECTIVE_SHIFT)
            return self._check_word_counts(choosing, estimates) or no_effect

        fluency = {group: self._estimate(texts[group]) for group in effective}
        fluent = [group for group in effective if not self._find_violations(fluency[group])]
        if not fluent:
            return _create_verdict(
                TextVerdict.NONE_WORKS,
                TextReason.LIMITS_VIOLATED,
                rejected_shift=effective[0].shift,
                **self._find_violations(fluency[effective[0]]),
            )
        gains = {group: self._get_gain(estimates[group]) for group in fluent}
        chosen = next(g for g in fluent if gains[g] >= _EQUIVALENT_GAIN * max(gains.values()))
        row = self._test_shift(chosen, _select_half(texts[chosen], REPORTING))
        for name in FLUENCY_COLUMNS:
            row |= to_interval_columns(name, fluency[chosen][name])
        return row

    def _test_shift(self, group: ConditionGroup, texts: pd.DataFrame) -> Row:
        """The verdict on the chosen shift, from its texts in the reporting half."""
        estimates = self._estimate(texts)
        baseline = self._estimate(_select_half(self.unedited, REPORTING))
        row: Row = {
            "shift": group.shift,
            "prompts": float(texts.prompt_id.nunique()),
            **to_interval_columns("unedited_effect", baseline[self.config.effect]),
            **to_interval_columns("effect", estimates[self.config.effect]),
            **to_interval_columns("effect_change", self._get_change(estimates)),
        }
        is_prompt_alone = group.fitted.method is REGISTRY[PROMPT]
        if self.prompted is not None and not is_prompt_alone:
            paired = self.estimator.estimate(
                texts, _select_half(self.prompted, REPORTING), self.sign
            )
            row |= to_interval_columns(VERSUS_PROMPT, paired[f"{self.config.effect}_change"])
        if not self._is_large(texts, estimates):
            return row | _create_verdict(TextVerdict.NOT_CONFIRMED, TextReason.EFFECT_TOO_SMALL)
        if not self._is_significant(estimates):
            return row | _create_verdict(TextVerdict.NOT_CONFIRMED, TextReason.EFFECT_UNCLEAR)
        if is_prompt_alone:  # It has no vector that random ones could be matched with.
            return row | _create_verdict(TextVerdict.WORKS)
        # This test is last because it generates more texts.
        chance_limit = self._measure_chance_limit(group, texts.kl.mean())
        row["chance_limit"] = self._direction * chance_limit
        if self._get_gain(estimates) > chance_limit:
            return row | _create_verdict(TextVerdict.WORKS)
        return row | _create_verdict(TextVerdict.NOT_CONFIRMED, TextReason.WITHIN_CHANCE)

    def _estimate(self, texts: pd.DataFrame) -> Estimates:
        """Compares `texts` with the unedited texts of the same prompts."""
        unedited = self.unedited[self.unedited.prompt_id.isin(texts.prompt_id)]
        return self.estimator.estimate(texts, unedited, self.sign)

    def _get_change(self, estimates: Estimates) -> Interval:
        effect = self.config.effect
        return estimates[NET_GAIN if effect == ON_TARGET else f"{effect}_change"]

    def _get_gain(self, estimates: Estimates) -> float:
        return self._direction * self._get_change(estimates)[0].item()

    def _is_large(self, texts: pd.DataFrame, estimates: Estimates) -> bool:
        """Whether the change is `min_effect` of the texts, or of the range of a scorer's values."""
        effect, gain = self.config.effect, self._get_gain(estimates)
        if not gain > 0:
            return False
        if effect in WORD_EFFECTS:
            size = estimates[NET_GAIN][0].item()
        else:
            scores = np.array([*texts[effect], *self.unedited[effect]])
            is_probability = scores.min() >= 0 and scores.max() <= 1
            size = gain if is_probability else gain / np.ptp(scores)
        return size >= self.config.limits["min_effect"]

    def _is_significant(self, estimates: Estimates) -> bool:
        """Whether the change's 95% interval excludes 0, once it is widened to `alpha`."""
        gain, *bounds = (self._direction * self._get_change(estimates)).tolist()
        return gain > (gain - min(bounds)) * ndtri(self.alpha) / ndtri(0.025)

    def _measure_chance_limit(self, group: ConditionGroup, kl: float) -> float:
        """The gain that one more null vector exceeds with probability `alpha`.

        It is Student's prediction limit, and at least the largest observed gain.
        """
        null_texts = _generate_null_texts(self.generate, group, kl, self.estimator.seed)
        # `hi_share` is NaN if no held-out word was generated.
        gains = np.nan_to_num([self._get_gain(self._estimate(t)) for t in null_texts.values()])
        quantile = stdtrit(len(gains) - 1, 1 - self.alpha) * math.sqrt(1 + 1 / len(gains))
        return max(gains.mean() + quantile * gains.std(ddof=1), gains.max())

    def _find_violations(self, estimates: Estimates) -> dict[str, float]:
        """The values that violate a limit, by their column in `recommendations`."""
        violations = {}
        for name, limit in LIMITS.items():
            if name not in self.config.limits:
                continue
            value, bound = estimates[limit.column][0].item(), self.config.limits[name]
            if value > bound if limit.is_upper_bound else value < bound:
                violations[VIOLATION_COLUMNS[name]] = value
        return violations

    def _check_sample_size(self, group: ConditionGroup) -> Row | None:
        if self.config.effect in WORD_EFFECTS and not group.split.held_out_count:
            return _create_verdict(TextVerdict.TOO_LITTLE_EVIDENCE, TextReason.NO_HELD_OUT_PAIRS)
        if (prompt_count := self.unedited.prompt_id.nunique()) < _MIN_PROMPT_COUNT:
            return _create_verdict(
                TextVerdict.TOO_LITTLE_EVIDENCE,
                TextReason.TOO_FEW_PROMPTS,
                observed_count=prompt_count,
                required_count=_MIN_PROMPT_COUNT,
            )
        return None

    def _check_word_counts(
        self, texts: GroupTexts, estimates: dict[ConditionGroup, Estimates]
    ) -> Row | None:
        """A verdict if the probabilities move as intended, but few texts have a held-out word."""
        for group, table in reversed(texts.items()):
            has_word = table.hi_words + table.lo_words > 0
            _, *bounds = self.sign * estimates[group][f"{EXPECTED_HI_SHARE}_change"]
            has_moved = all(bound > 0 for bound in bounds)
            if group.split.test_words:  # Its shares are too small for that interval's prior.
                unedited = _select_half(self.unedited, CHOOSING)[EXPECTED_HI_SHARE].to_numpy()
                rise_count = (table[EXPECTED_HI_SHARE].to_numpy() > unedited).sum()
                has_moved = bdtrc(rise_count - 1, len(table), 0.5) < _ALPHA  # A sign test.
            is_rare = has_word.mean() < 2 * self.config.limits["min_effect"]
            if self.config.effect in WORD_EFFECTS and is_rare and has_moved:
                return _create_verdict(
                    TextVerdict.TOO_LITTLE_EVIDENCE,
                    TextReason.TOO_FEW_WORDS,
                    rejected_shift=group.shift,
                    observed_count=has_word.sum(),
                    total_count=len(table),
                )
        return None


def _select_half(texts: pd.DataFrame, half: str) -> pd.DataFrame:
    return texts[texts.half == half]


def _create_verdict(verdict: TextVerdict, reason: TextReason | None = None, **values: float) -> Row:
    return {"verdict": str(verdict), "reason": str(reason or ""), **values}


def _generate_null_texts(
    generate: GenerateTexts, group: ConditionGroup, target_kl: float, seed: int
) -> GroupTexts:
    """Texts under single random vectors, scaled to a mean KL of `target_kl`.

    Each vector steers all prompts, as a method's does, and at the same layers. The `random` control
    can't serve as the null distribution, because it mixes several vectors, whose effects cancel.
    """
    fitted = replace(group.fitted, method=REGISTRY["random"])
    geometry, edit = fitted.folds[0].geometry, group.conditions[0].edit
    rng = create_rng(seed, "null vectors", fitted.split.name)

    def create_group(draws: FitResult, scale: float) -> ConditionGroup:
        return replace(fitted, fits=[draws] * len(fitted.folds)).create_group(scale)

    draws: Any
    hooks: Any = edit.hooks if isinstance(edit, HookEdit) else ()
    if hook := next((hook for hook in hooks if hook.is_edit and hook.layers), None):
        vectors = (hook.layer_vectors[0].randomize(rng) for _ in range(NULL_VECTOR_COUNT))
        draws = [partial(Steer, vector, where=hook.where) for vector in vectors]
        scale, pilot_count = abs(float(hook.strength)), _LAYER_PILOT_COUNT
    else:
        noise = rng.standard_normal((NULL_VECTOR_COUNT, geometry.basis.d_model))
        whitened = torch.nn.functional.normalize(geometry.covariance.new_tensor(noise))
        draws = geometry.unwhiten(whitened, Intervention).raw
        # A logit bias with standard deviation `scale` gives a KL of at most about scale² / 2.
        scale, pilot_count = math.sqrt(2 * target_kl), 1

    # The KL is about quadratic in the scale, and pilot runs measure the factor.
    for _ in range(pilot_count):
        (pilot,) = generate([create_group(draws, scale)]).values()
        if (pilot_kl := pilot.kl.mean()) > 0:
            scale *= math.sqrt(target_kl / pilot_kl)
    return generate([create_group(draws[i : i + 1], scale) for i in range(NULL_VECTOR_COUNT)])
