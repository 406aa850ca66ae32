"""Models that score generated text: a language model, sequence classifiers and an encoder."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from geomhooks.core.errors import GeometryError
from geomhooks.core.tensors import to_float64
from geomhooks.models.inference import (
    compute_float32_logits,
    get_rope_thresholds,
    get_special_affixes,
    iter_batches,
)
from geomhooks.models.loading import get_revision, load_model
from geomhooks.models.sites import HeadAdapter
from geomhooks.models.threads import use_eval_mode
from geomhooks.models.tokenizer import load_vocabulary, serialize_tokenizer

_MAX_BATCH_TOKENS = 1024  # Each token has a row of logits.


class Surprisal(NamedTuple):
    nats: float
    tokens: int


class PerplexityScorer:
    """Scores continuations with a causal model. It takes text, so any tokenizer will do.

    Args:
        judge: The model's name, or a Hugging Face `(model, tokenizer)`.
        device: The device for a model that is loaded by name.
        dtype: The dtype for a model that is loaded by name.
    """

    def __init__(self, judge: Any, device: torch.device, dtype: str = "float32") -> None:
        if isinstance(judge, str):
            judge = load_model(judge, None, str(device), dtype)
        if not (isinstance(judge, tuple) and len(judge) == 2 and hasattr(judge[0], "config")):
            raise GeometryError(
                "judge must be the name of a causal model, or a Hugging Face (model, tokenizer), "
                f"not {judge!r:.80}."
            )
        self._model, tokenizer = judge
        if (tokenizer_json := serialize_tokenizer(tokenizer)) is None:
            raise GeometryError("The judge needs a fast tokenizer. Load it with AutoTokenizer.")
        self._vocabulary = load_vocabulary(tokenizer_json)
        self._site = HeadAdapter(self._model)
        self._prefix, _ = get_special_affixes(self._site, tokenizer, None)
        self._max_length = _get_max_length(self._model, tokenizer)

    def describe(self) -> dict[str, Any]:
        return _describe_model(self._model)

    def compute_surprisal(
        self, texts: Sequence[tuple[str, str]], batch_size: int
    ) -> list[Surprisal]:
        """Computes the continuation's negative log-probability for each (prompt, continuation)."""
        results = [Surprisal(0.0, 0)] * len(texts)
        encoded = [self._encode(prompt, continuation) for prompt, continuation in texts]
        indices = [index for index, (_, token_count) in enumerate(encoded) if token_count]
        rows = [encoded[index][0] for index in indices]
        for batch in iter_batches(self._site, rows, batch_size, True, _MAX_BATCH_TOKENS):
            # Right padding does not affect a causal model's earlier positions.
            width = len(rows[batch[0]])
            ids = torch.tensor([rows[i] + rows[i][-1:] * (width - len(rows[i])) for i in batch])
            batch_logits = compute_float32_logits(self._site, ids, use_cache=False)
            for logits, index in zip(batch_logits, (indices[i] for i in batch), strict=True):
                row, token_count = encoded[index]
                predictions = logits[len(row) - token_count - 1 : len(row) - 1]
                targets = torch.tensor(row[-token_count:], device=logits.device)
                nats = cross_entropy(predictions, targets, reduction="sum").item()
                results[index] = Surprisal(nats, token_count)
        return results

    def _encode(self, prompt: str, continuation: str) -> tuple[list[int], int]:
        """Returns the joined text's tokens, and how many of them overlap the continuation."""
        ids, end_offsets = self._vocabulary.encode_with_offsets(prompt + continuation)
        ids = (self._prefix + ids)[-self._max_length :]
        token_count = sum(offset > len(prompt) for offset in end_offsets)
        return ids, max(0, min(token_count, len(ids) - 1))  # The first token has no prediction.


class ClassifierScorer:
    """A sequence classifier as a function from texts to one label's probability.

    `name` is `model` or `model:LABEL`. With two labels, the second is the default. A model with
    one output, such as a reward model, gives that output instead of a probability.
    """

    def __init__(self, name: str, device: torch.device) -> None:
        match = re.fullmatch(r"(.{2,}):([^:/\\]+)", name)
        name, label = match.groups() if match else (name, None)
        self._model, self._tokenizer = load_model(
            name, None, str(device), "float32", classifier=True
        )
        if not type(self._model).__name__.endswith("ForSequenceClassification"):
            raise GeometryError(
                f"The scorer {name!r} is a {type(self._model).__name__}, not a classifier of "
                "texts. Name a sequence classifier, or pass a function of a list of texts."
            )
        self._tokenizer.truncation_side = "left"  # The continuation is at the end.
        self._tokenizer.padding_side = "right"
        config = self._model.config
        self._labels = [config.id2label[index] for index in range(config.num_labels)]
        self._label_index = self._find_label_index(name, label)

    def __call__(self, texts: list[str]) -> list[float]:
        pad_id = self._tokenizer.pad_token_id
        # A causal classifier locates the end of a text by the pad token in its configuration.
        can_pad = pad_id is not None and pad_id == self._model.config.pad_token_id
        if can_pad and not get_rope_thresholds(HeadAdapter(self._model)):
            return self._score_batch(texts)
        return [score for text in texts for score in self._score_batch([text])]

    def describe(self) -> dict[str, Any]:
        return _describe_model(self._model) | {"label": self._labels[self._label_index]}

    def _find_label_index(self, name: str, label: str | None) -> int:
        if label is None and len(self._labels) <= 2:
            return len(self._labels) - 1
        folded_labels = list(map(str.casefold, self._labels))
        if label is None or label.casefold() not in folded_labels:
            raise GeometryError(
                f"The scorer {name!r} has the labels {self._labels!r:.200}. Choose one of them, "
                f"as in '{name}:{self._labels[-1]}'."
            )
        return folded_labels.index(label.casefold())

    def _score_batch(self, texts: list[str]) -> list[float]:
        model, tokenizer = self._model, self._tokenizer
        inputs = tokenizer(
            [text or " " for text in texts],  # The model needs at least one token.
            padding=len(texts) > 1,
            truncation=True,
            max_length=_get_max_length(model, tokenizer),
            return_token_type_ids=False,
            return_tensors="pt",
        )
        with use_eval_mode(model):
            scores = to_float64(model(**inputs.to(model.device)).logits)
        if len(self._labels) > 1:
            is_multi_label = model.config.problem_type == "multi_label_classification"
            scores = scores.sigmoid() if is_multi_label else scores.softmax(-1)
        return scores[:, self._label_index].tolist()


class TextEmbedder:
    """A sentence encoder by name. An embedding is its mean output over a text, at unit length."""

    def __init__(self, name: str, device: torch.device) -> None:
        self._model, self._tokenizer = load_model(
            name, None, str(device), "float32", classifier=True
        )
        if self._model.base_model is not self._model or self._tokenizer.pad_token_id is None:
            raise GeometryError(
                f"{name!r} is a {type(self._model).__name__}, not a sentence encoder. Name one "
                "that uses mean pooling, such as 'sentence-transformers/all-MiniLM-L6-v2'."
            )
        self._tokenizer.padding_side = "right"

    def __call__(self, texts: Sequence[str]) -> Float[Tensor, "text d"]:
        model, tokenizer = self._model, self._tokenizer
        inputs = tokenizer(
            [text or " " for text in texts],
            padding=True,
            truncation=True,
            max_length=_get_max_length(model, tokenizer),
            return_tensors="pt",
        ).to(model.device)
        with use_eval_mode(model):
            outputs = model(**inputs).last_hidden_state
        return normalize((outputs * inputs.attention_mask[..., None]).sum(1), dim=1).cpu()

    def describe(self) -> dict[str, Any]:
        return _describe_model(self._model)


def _get_max_length(model: Any, tokenizer: Any) -> int:
    window = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return min(window or 2**31, tokenizer.model_max_length)


def _describe_model(model: Any) -> dict[str, Any]:
    name = model.config.name_or_path or type(model).__name__
    return {"name": name, "revision": get_revision(model.config)}
