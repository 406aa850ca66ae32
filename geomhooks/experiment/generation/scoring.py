"""Runs the judge and the user's scorers on generated texts. Their output is never checkpointed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from geomhooks.core.errors import GeometryError
from geomhooks.experiment.distributed import all_reduce_sum, get_process_count, get_rank
from geomhooks.experiment.evaluators.context import EvaluationContext
from geomhooks.experiment.generation.config import GenerationConfig
from geomhooks.experiment.generation.decoding import NO_TOKEN, Continuations
from geomhooks.models.decoding import compute_surprisal, iter_prompt_batches
from geomhooks.models.scorers import ClassifierScorer, PerplexityScorer, TextEmbedder
from geomhooks.results.schema import RELEVANCE

# Each is a prompt and its continuation.
Passages = list[tuple[str, str]]


class TextScorers:
    """Loads the judge and the scorers, and calls each scorer once, so that an error comes early."""

    def __init__(
        self, config: GenerationConfig, eval_context: EvaluationContext, is_chat: bool
    ) -> None:
        self._batch_size, self._score_prompt = eval_context.batch_size, config.score_prompt
        # Another model does not know this one's chat template, so a reply is a new paragraph.
        self._prompt_suffix = "\n\n" if is_chat else ""
        judge, adapter = config.judge, eval_context.adapter
        reads_text = judge is not None or config.scorers or config.relevance
        if reads_text and adapter.get_tokenizer(eval_context.tokenizer) is None:
            raise GeometryError("judge and scorers read text, so pass the model's tokenizer.")
        device = adapter.head.weight.device
        dtype = str(eval_context.weight.dtype).removeprefix("torch.")
        self._judge = None if judge is None else PerplexityScorer(judge, device, dtype)
        self._embedder = config.relevance and TextEmbedder(config.relevance, device)
        self._scorers: dict[str, Any] = {
            name: ClassifierScorer(scorer, device) if isinstance(scorer, str) else scorer
            for name, scorer in config.scorers.items()
        }
        for name in self._scorers:
            self._call_scorer(name, [("It was", " a trial."), ("This is", " another one.")])

    def describe(self) -> dict[str, Any]:
        """The judge and the scorers as the manifest records them."""
        return {
            "judge": None if self._judge is None else self._judge.describe(),
            RELEVANCE: self._embedder.describe() if self._embedder else None,
            "scorers": {name: _describe_scorer(scorer) for name, scorer in self._scorers.items()},
        }

    def apply_judge(self, texts: pd.DataFrame) -> None:
        """If there is a judge, replaces the columns `perplexity` and `judged` with its values."""
        if self._judge is not None:
            judge = partial(self._judge.compute_surprisal, batch_size=self._batch_size)
            nll, token_counts = self._map_passages(judge, texts, output_count=2).T
            texts["perplexity"] = (nll / token_counts).exp().numpy()
            texts["judged"] = token_counts.long().numpy()

    def apply_relevance(self, texts: pd.DataFrame) -> None:
        """If there is an encoder, adds the cosine of each text with its prompt."""
        if embed := self._embedder:

            def compute_cosines(passages: Passages) -> np.ndarray:
                prompts, replies = map(embed, zip(*passages, strict=True))
                return (prompts * replies).sum(1).double().numpy()

            texts[RELEVANCE] = self._map_passages(compute_cosines, texts, 1)[:, 0].numpy()

    def apply_scorers(self, texts: pd.DataFrame) -> None:
        """Adds a column for each scorer."""
        for name in self._scorers:
            scorer = partial(self._call_scorer, name)
            texts[name] = self._map_passages(scorer, texts, output_count=1)[:, 0].numpy()

    def _call_scorer(self, name: str, passages: Passages) -> np.ndarray:
        texts = [prompt + text if self._score_prompt else text for prompt, text in passages]
        output = self._scorers[name](texts)
        try:
            scores = np.array(output.tolist() if isinstance(output, Tensor) else [*output], float)
        except (TypeError, ValueError):  # fmt: skip
            scores = np.empty(0)
        if scores.shape != (len(texts),) or not np.isfinite(scores).all():
            raise GeometryError(
                f"scorers[{name!r}] got a list of {len(texts)} texts and returned "
                f"{output!r:.80}. It must return one finite number for each, even an empty one."
            )
        return scores

    def _map_passages(
        self, function: Callable[[Passages], Any], texts: pd.DataFrame, output_count: int
    ) -> Float[Tensor, "text output"]:
        """Evaluates each distinct passage once, in one process, in batches of similar length."""
        passages = list(zip(texts.prompt + self._prompt_suffix, texts.text, strict=True))
        distinct = sorted(set(passages), key=lambda passage: (len("".join(passage)), passage))
        outputs = torch.zeros(len(distinct), output_count, dtype=torch.float64)
        for start in range(0, len(distinct), self._batch_size)[get_rank() :: get_process_count()]:
            batch = slice(start, start + self._batch_size)
            values = np.array(function(distinct[batch]))
            outputs[batch] = torch.from_numpy(values).view(-1, output_count)
        indices = {passage: index for index, passage in enumerate(distinct)}
        return all_reduce_sum(outputs)[[indices[passage] for passage in passages]]


def rescore_prompted_texts(eval_context: EvaluationContext, texts: Continuations) -> None:
    """Replaces their likelihood with that after the context alone, as other methods' texts have."""
    originals = [request.prompt.original for request in texts.requests]
    prompts = {i: prompt.token_ids for i, prompt in enumerate(originals) if prompt is not None}
    adapter, indices = eval_context.adapter, list(prompts)
    for batch in iter_prompt_batches(adapter, list(prompts.values()), eval_context.batch_size):
        rows = [indices[i] for i in batch]
        replies = [tokens[tokens != NO_TOKEN].tolist() for tokens in texts.tokens[rows]]
        parents = list(range(len(rows)))
        surprisals = compute_surprisal(adapter, [prompts[row] for row in rows], parents, replies)
        texts.sums[rows, 1] = torch.stack([nats.double().sum() for nats in surprisals])


def _describe_scorer(scorer: Any) -> dict[str, Any]:
    if isinstance(scorer, ClassifierScorer):
        return scorer.describe()
    return {"name": getattr(scorer, "__qualname__", type(scorer).__name__)}
