"""Does greedy text from a chat model loop? The prompts in chat_prompts.csv are model-written."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pandas as pd

from experiments.steering.bench import Bench, judges
from experiments.steering.decoding import Batch
from experiments.steering.methods import GUIDE, Condition
from experiments.steering.protocol import SHIFT
from geomhooks import builtin_concepts
from geomhooks.experiment.generation.metrics import count_repeats, has_loop

NEW_TOKENS, SAMPLE_COUNT = 200, 4
# A loop of whole sentences has no room for four copies, so a long repeat is counted as well.
PASSAGE = 12
KEYS = ["concept", "method", "shift"]


def _conditions(concept: str) -> list[Condition]:
    shifts = (SHIFT, -SHIFT) if concept == "sentiment" else (SHIFT,)
    return [Condition(concept=concept), *(Condition(GUIDE, shift, concept) for shift in shifts)]


def _replies(bench: Bench, prompts: list[str], condition: Condition) -> pd.DataFrame:
    subject = bench.subject
    turns = [[{"role": "user", "content": prompt}] for prompt in prompts]
    asked = subject.tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    batch = Batch(subject.model, subject.tokenizer, asked, NEW_TOKENS)
    tokens = batch.continuations(subject.processor(condition), greedy=True)
    texts = [subject.tokenizer.decode(text) for text in tokens]
    pairs, _ = subject.geometry.screen(builtin_concepts()[condition.concept])
    lo, hi = map(set, zip(*pairs, strict=True))
    return pd.DataFrame({"prompt": prompts, "text": texts, "tokens": tokens}).assign(
        lo_words=[sum(token in lo for token in text) for text in tokens],
        hi_words=[sum(token in hi for token in text) for text in tokens],
        log_odds=judges().log_odds([""] * len(texts), texts),
    )


def replies(bench: Bench) -> Iterator[pd.DataFrame]:
    """The replies to each concept's prompts, under each condition."""
    table = pd.read_csv(Path(__file__).with_name("chat_prompts.csv"))
    for concept, rows in table.groupby("concept", sort=False):
        prompts = rows.prompt.tolist()
        for condition in _conditions(concept):
            measure = partial(_replies, bench, prompts, condition)
            found = bench.kept((prompts, NEW_TOKENS), condition, measure)
            yield found.assign(concept=concept, method=condition.method, shift=condition.strength)


def repeats_a_passage(text: list[int]) -> bool:
    passages = [tuple(text[start : start + PASSAGE]) for start in range(len(text) - PASSAGE + 1)]
    return len(set(passages)) < len(passages)


def summary(texts: pd.DataFrame) -> pd.DataFrame:
    rows = []
    for labels, found in texts.groupby(KEYS, sort=False):
        tokens = [text.tolist() for text in found.tokens]
        row = dict(zip(KEYS, labels, strict=True))
        rows.append(
            row
            | {
                "texts": len(tokens),
                "loops": sum(map(has_loop, tokens)),
                "repeated_passages": sum(map(repeats_a_passage, tokens)),
                "ended": sum(len(text) < NEW_TOKENS for text in tokens),
                "repetition": sum(map(count_repeats, tokens)) / sum(map(len, tokens)),
                "lo_words": found.lo_words.sum(),
                "hi_words": found.hi_words.sum(),
                "positive": (found.log_odds > 0).sum(),
            }
        )
    return pd.DataFrame(rows)


def samples(texts: pd.DataFrame) -> pd.DataFrame:
    """The replies to each concept's first prompts."""
    return texts.groupby(KEYS, sort=False).head(SAMPLE_COUNT)[[*KEYS, "prompt", "text"]]
