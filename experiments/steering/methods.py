"""The conditions that are compared, and how each one edits a model."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass

import torch
from torch import Tensor

from experiments.steering import contrast
from experiments.steering.decoding import Processor
from experiments.steering.loading import load
from experiments.steering.protocol import NEGATIVE, POSITIVE
from geomhooks import Guide, RepresentationGeometry, builtin_concepts

UNEDITED, GUIDE, STEER, MEANS = "unedited", "Guide", "Steer", "difference of means"


@dataclass(frozen=True)
class Condition:
    """A method with all its settings. A negative strength steers to the concept's `lo` side."""

    method: str = UNEDITED
    strength: float = 0.0
    concept: str = "sentiment"
    # Aids that a sampler can give any method.
    temperature: float = 1.0
    penalty: float = 0.0  # nats, for each token already in the text
    trim_from: float = 0.0  # the surprise, in nats, where the unlikely tail starts
    trimming: float = 0.0  # nats taken off for each nat of surprise beyond that
    layer: int | None = None  # for the difference of means

    def settings(self) -> str:
        """The settings that differ from the defaults, in words."""
        plain = asdict(Condition(self.method))
        changed = {name: value for name, value in asdict(self).items() if value != plain[name]}
        return ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in changed.items())


# The baselines at the strength, temperature and layer that `tuning.Search` chose for them, and
# where `Guide`'s search starts. It borrows the penalty and trimming of the difference of means.
TUNED = {
    POSITIVE: (
        Condition(GUIDE, 14, temperature=1.035, penalty=1.45, trim_from=6.6, trimming=0.83),
        Condition(STEER, 7.1, temperature=1.024, penalty=2.3, trim_from=6.95, trimming=0.91),
        Condition(
            MEANS, 0.58, temperature=1.035, penalty=1.45, trim_from=6.6, trimming=0.83, layer=9
        ),
    ),
    NEGATIVE: (
        Condition(GUIDE, -14, temperature=0.97, penalty=1.45, trim_from=7.2, trimming=0.84),
        Condition(STEER, -8.25, temperature=0.949, penalty=2.1, trim_from=6.6, trimming=0.85),
        Condition(
            MEANS, -0.683, temperature=0.97, penalty=1.45, trim_from=7.2, trimming=0.84, layer=9
        ),
    ),
}


class Subject:
    """A model that is steered, with its tokenizer and geometry."""

    def __init__(self, name: str) -> None:
        self.model, self.tokenizer = load(name)
        self.geometry = RepresentationGeometry.from_hf(self.model, self.tokenizer)

    def inner_edit(self, condition: Condition) -> AbstractContextManager[None]:
        """What the condition does inside the model, while it is entered."""
        if condition.layer is None:
            return nullcontext()
        vector = contrast.direction(self.model, self.tokenizer, condition.layer)
        return contrast.added(self.model, condition.layer, condition.strength * vector)

    def processor(self, condition: Condition) -> Processor:
        """What the condition does to the logits."""
        pairs, _ = self.geometry.screen(builtin_concepts()[condition.concept])
        intervention = self.geometry.concept(pairs).intervention(shift=condition.strength)
        bias = self.geometry.logit_bias(intervention).float()
        no_padding = torch.ones(1, 1)  # `Batch` cuts it off.
        guide = Guide(intervention).logits_processor(self.model, no_padding)

        def aided(tokens: Tensor, logits: Tensor) -> Tensor:
            if condition.method == GUIDE:
                logits = guide(tokens, logits)
            elif condition.method == STEER:
                logits = logits + bias  # `Steer` adds exactly this.
            log_p = logits.log_softmax(1)
            log_p.add_((log_p + condition.trim_from).clamp_(max=0), alpha=condition.trimming)
            log_p.scatter_(1, tokens, log_p.gather(1, tokens) - condition.penalty)
            return log_p.div_(condition.temperature)

        return aided
