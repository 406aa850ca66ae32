"""The tuning tasks: one direction on one model, with its prompts and its test of success."""

import tomllib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from experiments.contrast import __main__ as contrast_study
from experiments.steering.decoding import Batch, Processor
from experiments.steering.loading import load
from experiments.steering.protocol import NEW_TOKENS, Prompts
from geomhooks import RepresentationGeometry, activations, builtin_concepts
from geomhooks.hooks.guide import GuideParameters, GuideRule

# No reported figure comes from these models or these prompts.
MODELS = ("distilbert/distilgpt2", "EleutherAI/pythia-70m")
FIRST_PROMPT, PROMPT_COUNT = 1000, 48
SHIFT = 12
# Concepts of pairs, with the sign of the shift: an attitude, an attribute and an inflection.
PAIR_TASKS = (("sentiment", 1), ("sentiment", -1), ("gender", 1), ("past", 1))
# Concepts from two sets of texts: a topic and a sentence type.
CONTRAST_TASKS = ("medicine", "questions")


@dataclass
class Task:
    name: str
    batch: Batch
    bias: Tensor
    is_on_target: Callable[[list[int]], bool]

    def _generate(self, processor: Processor) -> pd.DataFrame:
        texts = self.batch.continuations(processor)
        table = pd.DataFrame({"tokens": texts, "nats": self.batch.nats})
        table["judged_tokens"] = [min(len(text) + 1, NEW_TOKENS) for text in texts]
        return table.assign(task=self.name, on_target=list(map(self.is_on_target, texts)))

    @cached_property
    def unedited(self) -> pd.DataFrame:
        return self._generate(lambda _, logits: logits)

    def generate(self, parameters: GuideParameters) -> pd.DataFrame:
        rule = GuideRule(self.bias, parameters)
        return self._generate(lambda ids, logits: rule(logits, torch.ones(len(ids)), ids))


def create_tasks(reference: Path) -> list[Task]:
    """Each task has prompts of its own."""
    tasks: list[Task] = []
    for model_name in MODELS:
        model, tokenizer = load(model_name)
        geometry = RepresentationGeometry.from_hf(model, tokenizer)
        directions = [*_fit_pairs(geometry), *_fit_contrasts(geometry, model, tokenizer)]
        for name, vector, is_on_target in directions:
            prompts = Prompts("neutral", FIRST_PROMPT + len(tasks) * PROMPT_COUNT, PROMPT_COUNT)
            texts = sorted(prompts.read(reference), key=lambda text: len(tokenizer.encode(text)))
            batch = Batch(model, tokenizer, texts, NEW_TOKENS)
            label = f"{Path(model_name).name} {name}"
            tasks.append(Task(label, batch, geometry.logit_bias(vector).float(), is_on_target))
    return tasks


def _fit_pairs(geometry: RepresentationGeometry) -> Iterator[tuple[str, Any, Callable]]:
    """Half of the pairs give the vector, and the other half's words show whether it worked."""
    for name, sign in PAIR_TASKS:
        pairs, _ = geometry.screen(builtin_concepts()[name])
        away, towards = list(map(set, zip(*pairs[1::2], strict=True)))[::sign]
        vector = geometry.concept(pairs[::2]).intervention(sign * SHIFT)
        yield f"{name} {sign:+}", vector, partial(_has_majority, towards, away)


def _has_majority(towards: set[int], away: set[int], text: list[int]) -> bool:
    return sum((token in towards) - (token in away) for token in text) > 0


def _fit_contrasts(
    geometry: RepresentationGeometry, model: Any, tokenizer: Any
) -> Iterator[tuple[str, Any, Callable]]:
    path = Path(contrast_study.__file__).with_name("texts.toml")
    texts = tomllib.loads(path.read_text("utf-8"))
    for name in CONTRAST_TASKS:
        *sides, scorer = contrast_study.CONTRASTS[name]
        lo, hi = (
            activations(
                model, geometry, texts[side][: contrast_study.BUILDING], tokenizer, pool="mean"
            )
            for side in sides
        )
        vector = geometry.contrast(lo, hi).intervention(SHIFT)
        yield name, vector, partial(_score_text, scorer, tokenizer)


def _score_text(scorer: Any, tokenizer: Any, text: list[int]) -> bool:
    return scorer([tokenizer.decode(text)])[0]
