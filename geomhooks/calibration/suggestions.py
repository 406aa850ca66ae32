"""suggest_words: a model lists words for a description, from which a concept can be built."""

import re
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from geomhooks.core.errors import GeometryError, require_integer
from geomhooks.data.tokenization import ContextEncoder
from geomhooks.hooks.base import forbid_edits
from geomhooks.models.decoding import Decoder
from geomhooks.models.sites import HeadAdapter
from geomhooks.stats.token_sampling import TokenSampler

# Plain text with examples, which base models and small chat models both continue well.
_TEMPLATE = """Typical words for each kind of text.

Text: gardening
Words: garden, flowers, soil, seeds, plants, roses

Text: a bored tone
Words: boring, dull, whatever, yawn, tedious, meh

Text: the way a cowboy talks
Words: howdy, partner, y'all, reckon, yonder, saddle

Text: mathematics
Words: equation, theorem, algebra, numbers, proof, geometry

Text: {}
Words:"""
_SAMPLE_COUNT, _NEW_TOKENS, _TEMPERATURE = 16, 16, 0.8
_MAX_DESCRIPTION_LENGTH = 200
_SEPARATOR, _WORD = re.compile("[,，、،]"), re.compile(r'[^\W\d_][^:;"()\ufffd]{0,30}')


def suggest_words(
    model: Any, description: str, tokenizer: Any = None, *, count: int = 8, seed: int = 0
) -> list[str]:
    """Asks a model for words that are typical of a description, for `concept_from_words`.

    It samples 16 lists, and keeps the commonest of the words that are in at least two. Read them:
    a small model gives good words for a topic, and poorer ones for a style or a language.

    Args:
        model: A Bridge or a Hugging Face causal model, with no edit active.
        description: Up to 200 characters, such as "the ocean" or "an angry tone".
        tokenizer: The model's. A Bridge has its own.
        count: The most words to return.
        seed: Seeds the sampling.

    Returns:
        The words, the commonest first.
    """
    length = len(description.strip()) if isinstance(description, str) else 0
    if not 0 < length <= _MAX_DESCRIPTION_LENGTH:
        raise GeometryError(
            f"description must have 1 to {_MAX_DESCRIPTION_LENGTH} characters, not "
            f"{description!r:.80}."
        )
    count, adapter = require_integer(count, "count", 1), HeadAdapter(model)
    encoder = ContextEncoder(adapter, tokenizer, None, None, new_tokens=_NEW_TOKENS)
    prompts = next(encoder.iter_chunks([_TEMPLATE.format(" ".join(description.split()))]))
    weight = adapter.head.weight
    sampler = TokenSampler(
        require_integer(seed, "seed", 0), _TEMPERATURE, 1.0, len(weight), weight.device
    )

    def sample_tokens(logits: Tensor, step: int) -> Tensor:
        noise = sampler.create_noise(range(_SAMPLE_COUNT), step)
        return sampler.sample(logits.to(noise.device).log_softmax(-1), noise)

    decoder = Decoder(adapter, prompts, _NEW_TOKENS, _SAMPLE_COUNT)
    with forbid_edits("suggest_words"):
        decoder.branch(torch.zeros(_SAMPLE_COUNT, dtype=torch.long))
        eos_ids = adapter.get_special_ids("eos", tokenizer=tokenizer)
        samples = decoder.generate(_NEW_TOKENS, eos_ids, sample_tokens)
    votes = Counter(word for ids in samples for word in _parse_list(encoder.decode(ids)))
    if not (words := [word for word, vote_count in votes.most_common(count) if vote_count > 1]):
        raise GeometryError(
            f"The model's lists of words for {description!r} have none in common. Describe it "
            "differently, or give the words yourself."
        )
    return words


def _parse_list(text: str) -> list[str]:
    r"""The distinct entries of the first line. Without a line break, the last may be cut off.

    >>> _parse_list(" sea, coral reef, sea, 42, wav")
    ['sea', 'coral reef']
    >>> _parse_list("海，समुद्र\n")
    ['海', 'समुद्र']
    """
    line, line_break, _ = text.partition("\n")
    entries = [entry.strip(" .") for entry in _SEPARATOR.split(line)][: None if line_break else -1]
    return list(dict.fromkeys(filter(_WORD.fullmatch, entries)))
