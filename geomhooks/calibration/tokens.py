"""Which tokens express a concept, and how they join into its words."""

from dataclasses import replace

import torch
from jaxtyping import Float, Int
from torch import Tensor

from geomhooks.core.directions import Direction
from geomhooks.core.vectors import Measurement
from geomhooks.core.words import WordDirection
from geomhooks.models.tokenizer import load_vocabulary

NO_TOKEN = -1
MAX_PHRASE_LENGTH = 16
# A token starts to count, and counts fully, at these fractions of a typical concept token's bias.
_MIN_RELATIVE_BIAS, _FULL_RELATIVE_BIAS = 0.3, 0.7
_CONTRAST_TOKEN_COUNT = 16  # A contrast has no tokens of its own.
_LATER_TOKEN_WEIGHT = 0.3
_MIN_FRAGMENT_BYTES = 3


def compute_token_weights(
    concept: Direction, bias: Float[Tensor, " vocab"]
) -> Float[Tensor, " vocab"]:
    """From 0 to 1, how far each token is one of the concept's, by its logit `bias` under `dual`."""
    centred = bias - bias.mean()
    count = min(len(concept.measurement.tokens) or _CONTRAST_TOKEN_COUNT, len(bias) // 2)
    relative = centred / centred.topk(count).values.median()
    span = _FULL_RELATIVE_BIAS - _MIN_RELATIVE_BIAS
    weights = ((relative - _MIN_RELATIVE_BIAS) / span).clamp(0, 1)
    if isinstance(concept, WordDirection):
        # A short first token, such as " a" in " a|ye", is mostly another word or its start.
        vocabulary = load_vocabulary(concept.tokenizer_json)
        spellings = [ids for word in vocabulary.spell_words(concept) for ids in word]
        whole_words = {ids[0] for ids in spellings if len(ids) == 1}
        for token in {ids[0] for ids in spellings} - whole_words:
            weights[token] *= len(vocabulary.spell(token).strip().encode()) >= _MIN_FRAGMENT_BYTES
    return weights


def list_phrase_steps(concept: Direction) -> Int[Tensor, "step length"]:
    """Each prefix of two or more tokens of a word or a phrase, padded on the left.

    "Golden Gate Bridge" gives "Golden Gate" and itself, in each case and with and without a space.
    """
    steps: set[tuple[int, ...]] = set()
    if isinstance(concept, WordDirection):
        vocabulary = load_vocabulary(concept.tokenizer_json)
        words = (word.strip() for word in concept.words)
        cases = {case for word in words for case in (word, word.lower(), word.title())}
        for text in cases | {f" {case}" for case in cases}:
            ids = vocabulary.encode_word(concept.basis.d_vocab, text) or []
            steps.update(tuple(ids[:end][-MAX_PHRASE_LENGTH:]) for end in range(2, len(ids) + 1))
    length = max(map(len, steps), default=2)
    padded = [[NO_TOKEN] * (length - len(step)) + [*step] for step in sorted(steps)]
    return torch.tensor(padded, dtype=torch.long).view(-1, length)


def emphasize_first_tokens(concept: Direction, unembedding: Float[Tensor, "vocab d"]) -> Direction:
    """The concept with a measurement in which each word's later tokens weigh less.

    Steering towards "Gate" and "Bridge" makes a model write them alone. The edit only has to start
    a phrase, since its rule at the head completes it.
    """
    if not isinstance(concept, WordDirection):
        return concept
    vocabulary, mean = load_vocabulary(concept.tokenizer_json), unembedding.mean(0).cpu().double()
    rows = []
    for ids, *_ in vocabulary.spell_words(concept):
        weights = mean.new_tensor([len(vocabulary.spell(token).strip()) for token in ids])
        weights /= weights.sum()
        weights[1:] *= _LATER_TOKEN_WEIGHT
        rows.append(weights @ (unembedding[list(ids)].cpu().double() - mean))
    covector = torch.stack(rows).mean(0)
    measurement = Measurement(covector, concept.basis, tokens=concept.measurement.tokens)
    return replace(concept, measurement=measurement)
