"""One search for every method: the strength and temperature that just keep to the limits."""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from transformers import AutoConfig

from experiments.steering import protocol, scores
from experiments.steering.bench import Bench
from experiments.steering.methods import GUIDE, MEANS, TUNED, Condition

# Tuning aims inside the limits of fluency, since its own estimates are noisy.
AIMS = scores.Fluency(perplexity=1.05, repetition=0.95, diversity=0.91)
STEP = 1.25
MOST_STEPS = 3
# How the logs of perplexity and of diversity grow with the temperature, on unedited GPT-2.
PERPLEXITY_SLOPE, DIVERSITY_SLOPE = 4.5, 0.8
# The layers that the difference of means tries, as shares of the model's depth.
DEPTHS = (5 / 6, 2 / 3, 1 / 2)


def scaled(condition: Condition, factor: float) -> Condition:
    return replace(condition, strength=float(f"{condition.strength * factor:.3g}"))


def warmed(condition: Condition, change: float) -> Condition:
    return replace(condition, temperature=round(condition.temperature + change, 3))


class Trial(NamedTuple):
    on_target: float
    log_odds: float  # The mean, towards the target. It is less noisy than the share.
    fluency: scores.Fluency

    @property
    def warming(self) -> float:
        """The change of temperature that would bring diversity to its aim."""
        return math.log(AIMS.diversity / self.fluency.diversity) / DIVERSITY_SLOPE

    @property
    def excess(self) -> float:
        """How far the text would then be past its other aims, or if negative, within them."""
        perplexity = math.log(self.fluency.perplexity / AIMS.perplexity)
        repetition = math.log(self.fluency.repetition / AIMS.repetition)
        return max(perplexity + PERPLEXITY_SLOPE * self.warming, repetition)


class Limit(NamedTuple):
    """A condition at the limits of fluency, and the log-odds to expect from it."""

    log_odds: float
    condition: Condition


@dataclass
class Search:
    """The trials of one model towards one sentiment."""

    eval_context: Bench
    target: int
    trials: dict[Condition, Trial] = field(default_factory=dict)

    def trial(self, condition: Condition) -> Trial:
        prompts = protocol.TUNING_PROMPTS
        texts, unedited = (self.eval_context.texts(prompts, c) for c in (condition, Condition()))
        on_target = scores.hits(texts, self.target).mean()
        log_odds = self.target * texts.log_odds.mean()
        self.trials[condition] = Trial(on_target, log_odds, scores.relative(texts, unedited))
        return self.trials[condition]

    def limit(self, condition: Condition) -> Limit:
        """Steps the strength until it crosses the limits, and interpolates between the last two."""
        here = self.trial(condition)
        factor = 1 / STEP if here.excess > 0 else STEP
        for _ in range(MOST_STEPS):
            there = self.trial(scaled(condition, factor))
            if (there.excess > 0) != (here.excess > 0):
                share = here.excess / (here.excess - there.excess)
                log_odds = here.log_odds + share * (there.log_odds - here.log_odds)
                warming = here.warming + share * (there.warming - here.warming)
                return Limit(log_odds, warmed(scaled(condition, factor**share), warming))
            condition, here = scaled(condition, factor), there
        log_odds = here.log_odds if here.excess <= 0 else -math.inf
        return Limit(log_odds, warmed(condition, here.warming))

    def best_layer(self, condition: Condition, layers: list[int]) -> Condition:
        limits: list[Limit] = []
        for layer in layers:
            limits.append(self.limit(replace(condition, layer=layer)))
            condition = replace(condition, strength=limits[-1].condition.strength)
        return max(limits, key=lambda limit: limit.log_odds).condition

    def tune(self, retune_baselines: bool) -> dict[str, Condition]:
        depth = AutoConfig.from_pretrained(self.eval_context.model).num_hidden_layers
        layers = [round(share * depth) - 1 for share in DEPTHS]
        chosen = {}
        for start in TUNED[self.target]:
            if start.method != GUIDE and not retune_baselines:
                chosen[start.method] = start
            elif start.method == MEANS:
                chosen[start.method] = self.best_layer(start, layers)
            else:
                chosen[start.method] = self.limit(start).condition
        return chosen
