"""Generates and judges one model's texts, keeping each condition's on disk."""

import hashlib
import sys
import time
from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path

import pandas as pd

from experiments.steering.decoding import Batch
from experiments.steering.judges import Judges
from experiments.steering.methods import GUIDE, Condition, Subject
from experiments.steering.protocol import NEW_TOKENS, Prompts
from geomhooks.hooks import guide as guidance

PROMPTS_AT_ONCE = 128
judges = cache(Judges)


class Bench:
    def __init__(self, model: str, reference: Path, work: Path) -> None:
        self.model, self.reference, self.work = model, reference, work
        self._prepared: dict[Prompts, list[Batch]] = {}

    @cached_property
    def subject(self) -> Subject:
        return Subject(self.model)

    def texts(self, prompts: Prompts, condition: Condition) -> pd.DataFrame:
        """A row for each prompt, in one order for all conditions: its text and the judges' view."""
        return self.kept(prompts, condition, lambda: self.measure(prompts, condition))

    def kept(
        self, prompts: object, condition: Condition, measure: Callable[[], pd.DataFrame]
    ) -> pd.DataFrame:
        """Measures once. `Guide` is measured again when its parameters change."""
        label = f"{self.model}, {prompts}, {condition}"
        rule = guidance.DEFAULT_PARAMETERS if condition.method == GUIDE else None
        path = self.work / f"{hashlib.sha256(f'{label}{rule}'.encode()).hexdigest()[:24]}.parquet"
        if not path.exists():
            start = time.perf_counter()
            self.work.mkdir(parents=True, exist_ok=True)
            measure().to_parquet(path.with_suffix(".part"))
            path.with_suffix(".part").replace(path)
            took = f"{time.perf_counter() - start:.0f} s"
            print(self.model, condition.method, condition.settings(), took, file=sys.stderr)
        return pd.read_parquet(path)

    def measure(self, prompts: Prompts, condition: Condition) -> pd.DataFrame:
        edits_the_prompt = condition.layer is not None
        if not edits_the_prompt and prompts not in self._prepared:
            self._prepared = {}  # Only one set's keys and values are held at a time.
            self._prepared[prompts] = self._batches(prompts)
        processor = self.subject.processor(condition)
        with self.subject.inner_edit(condition):
            batches = self._batches(prompts) if edits_the_prompt else self._prepared[prompts]
            tokens = [text for batch in batches for text in batch.continuations(processor)]
        openings = [prompt for batch in batches for prompt in batch.prompts]
        texts = [self.subject.tokenizer.decode(text) for text in tokens]
        table = pd.DataFrame(
            judges().compute_surprisal(openings, texts), columns=["nats", "judged_tokens"]
        )
        log_odds = judges().log_odds(openings, texts)
        return table.assign(prompt=openings, text=texts, tokens=tokens, log_odds=log_odds)

    def _batches(self, prompts: Prompts) -> list[Batch]:
        model, tokenizer = self.subject.model, self.subject.tokenizer
        texts = sorted(prompts.read(self.reference), key=lambda text: len(tokenizer.encode(text)))
        return [
            Batch(model, tokenizer, texts[start : start + PROMPTS_AT_ONCE], NEW_TOKENS)
            for start in range(0, len(texts), PROMPTS_AT_ONCE)
        ]
