"""Yang and Klein's topic benchmark on GPT-2: held-out topic words against perplexity."""

import string
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from experiments.prompting.generation import Job
from experiments.prompting.study import CALIBRATED, UNEDITED, Study
from geomhooks import Guide
from geomhooks.hooks.base import Edit
from geomhooks.models.scorers import PerplexityScorer

MODEL, JUDGE = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"
MAX_PERPLEXITY_RATIO = 1.3
_NEW_TOKENS, _TOP_K = 80, 10
STRENGTHS = {CALIBRATED: (0.6, 1.0, 1.5), "Guide": (6.0, 10.0, 15.0)}

type Topics = dict[str, tuple[list[str], list[str]]]  # Each topic's given and held-out words


def read_topics(directory: Path, split: str) -> Topics:
    """The benchmark's one tuning list has no held-out words, so every other word is held out."""
    if split == "tuning":
        words = (directory / "val_wordlists/fantasy.txt").read_text("utf-8").split()
        return {"fantasy": (words[::2], words[1::2])}
    return {
        path.stem: (
            path.read_text("utf-8").split(),
            (directory / "test_wordlists" / path.name).read_text("utf-8").split(),
        )
        for path in sorted((directory / "wordlists").glob("*.txt"))
    }


def count_words(text: str, words: Sequence[str]) -> int:
    """The number of distinct `words` in `text`, in any case and without punctuation.

    >>> count_words("Orbit, orbit and Mars.", ["orbit", "mars", "moon"])
    2
    """
    written = {word.strip(string.punctuation) for word in text.lower().split()}
    return len(written & {word.lower() for word in words})


def measure_topics(
    study: Study, directory: Path, split: str, method: str, strength: float
) -> pd.DataFrame:
    """One text for each topic and prefix. Unedited texts are shared by the topics."""
    topics = read_topics(directory, split)
    prefixes = (directory / "topic_prefixes.txt").read_text("utf-8").splitlines()

    def create_jobs(name: str, words: list[str]) -> list[Job]:
        edit: Edit
        if method == CALIBRATED:
            edit = study.calibrate(name, words)
        else:
            edit = Guide(study.subject.geometry.concept_from_words(words).intervention(shift=1.0))
        return [Job(prefix, edit, strength) for prefix in prefixes]

    def compute() -> pd.DataFrame:
        generator = torch.Generator().manual_seed(0)

        def sample_top_k(logits: Tensor, _step: int) -> Tensor:
            values, tokens = logits.cpu().topk(_TOP_K)
            return tokens.gather(1, values.softmax(1).multinomial(1, generator=generator))[:, 0]

        if method == UNEDITED:
            jobs = list(map(Job, prefixes * 3))
        else:
            jobs = [job for name, (words, _) in topics.items() for job in create_jobs(name, words)]
        texts = study.subject.generate(jobs, _NEW_TOKENS, sample_top_k)
        passages = [(job.prompt, text) for job, text in zip(jobs, texts, strict=True)]
        judge = PerplexityScorer(JUDGE, torch.device("cpu"))
        scores = pd.DataFrame(judge.compute_surprisal(passages, 32))
        return scores.assign(prefix=[job.prompt for job in jobs], text=texts)

    if method == UNEDITED:
        table = study.load_or_compute(UNEDITED, compute).merge(
            pd.DataFrame({"topic": list(topics)}), how="cross"
        )
    else:
        table = study.load_or_compute(f"{split} {method} {strength:g}", compute)
        table["topic"] = np.repeat(list(topics), len(prefixes))
    words = [count_words(row.text, topics[row.topic][1]) for row in table.itertuples()]
    return table.assign(method=method, strength=strength, words=words)


def compute_perplexity_ratio(table: pd.DataFrame, unedited: pd.DataFrame) -> float:
    return np.exp(
        table.nats.sum() / table.tokens.sum() - unedited.nats.sum() / unedited.tokens.sum()
    )


def compare_methods(directory: Path) -> Iterator[dict[str, object]]:
    """Each method at its largest strength that keeps to the perplexity limit on the tuning list."""
    measure = partial(measure_topics, Study(MODEL), directory)
    unedited = measure("report", UNEDITED, 0)
    tables = [unedited]
    for method, strengths in STRENGTHS.items():
        ratios = {
            s: compute_perplexity_ratio(measure("tuning", method, s), unedited) for s in strengths
        }
        allowed = [s for s in strengths if ratios[s] <= MAX_PERPLEXITY_RATIO]
        tables.append(measure("report", method, max(allowed, default=min(strengths))))
    for table in tables:
        words = table.groupby("prefix").words.mean()
        yield {
            "method": table.method[0],
            "strength": table.strength[0],
            "held-out words a text": f"{words.mean():.2f} ± {2.09 * words.sem():.2f}",
            "perplexity ratio": compute_perplexity_ratio(table, unedited),
        }
