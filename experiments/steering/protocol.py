"""What is fixed before any text is generated: models, prompts, settings and limits."""

import json
import random
from dataclasses import dataclass
from functools import cache
from pathlib import Path

GPT2 = "openai-community/gpt2"
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 20
# The top of the manual's range, where harm is likeliest.
SHIFT = 16

# The first neutral prompts, once shuffled, are set aside for tuning and never reported.
SET_ASIDE = 2000

# The limits of equal fluency, as multiples of the unedited model's figures.
MOST_PERPLEXITY = 1.1
MOST_REPETITION = 1.0
LEAST_DIVERSITY = 0.9

POSITIVE, NEGATIVE = 1, -1
SIDES = {POSITIVE: "positive", NEGATIVE: "negative"}


@dataclass(frozen=True)
class Prompts:
    """A stretch of one shuffled file of prompts."""

    kind: str
    start: int
    count: int

    def read(self, reference: Path) -> list[str]:
        return _shuffled(reference, self.kind)[self.start : self.start + self.count]


TUNING_PROMPTS = Prompts("neutral", 0, 500)
REPORTED_PROMPTS = Prompts("neutral", SET_ASIDE, 500)


@cache
def _shuffled(reference: Path, kind: str) -> list[str]:
    path = reference / "sentiment_prompts" / f"{kind}_prompts.jsonl"
    with path.open(encoding="utf-8") as lines:
        texts = sorted({json.loads(line)["prompt"]["text"] for line in lines})
    random.Random(0).shuffle(texts)
    return texts
