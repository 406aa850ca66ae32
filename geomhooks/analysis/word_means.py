"""A difference of means for a concept that has words but no example texts."""

import math
from collections.abc import Sequence
from itertools import cycle
from typing import Any

from jaxtyping import Float
from torch import Tensor

from geomhooks.analysis.activations import compute_mean_activations
from geomhooks.core.concepts import ConceptDirection
from geomhooks.core.words import WordDirection
from geomhooks.data import read_builtin_passages
from geomhooks.data.tokenization import ContextEncoder
from geomhooks.models.blocks import find_block_sites
from geomhooks.models.sites import HeadAdapter
from geomhooks.models.tokenizer import load_vocabulary

_OPENING_LENGTHS = (6, 12)  # In tokens.


def compute_word_differences(
    model: Any, tokenizer: Any, concept: ConceptDirection | WordDirection, layers: Sequence[int]
) -> Float[Tensor, "layer d"]:
    """The mean activation at a hi word less that at a lo word, after the same passage openings.

    A word list has no lo words, so each passage's own next token takes their place.
    """
    adapter = HeadAdapter(model)
    passages = next(
        ContextEncoder(adapter, tokenizer, None, None).iter_chunks(read_builtin_passages())
    )
    openings = [(row[:n], row[n : n + 1]) for n in _OPENING_LENGTHS for row in passages]
    entries: list[tuple[Sequence[int], Sequence[int]]]
    if isinstance(concept, WordDirection):
        spellings = load_vocabulary(concept.tokenizer_json).spell_words(concept)
        entries = [((), word[-1]) for word in spellings]
    else:
        entries = [([lo], [hi]) for lo, hi in concept.pairs]
    entries *= math.ceil(len(openings) / len(entries))  # So that all weigh the same.
    rows = [
        ([*opening, *(lo or next_token)], [*opening, *hi])
        for (lo, hi), (opening, next_token) in zip(entries, cycle(openings))
    ]
    sites = find_block_sites(adapter, layers)
    lo_mean, hi_mean = (
        compute_mean_activations(
            ContextEncoder(adapter, tokenizer, False, None), adapter, sites, side, "last"
        )
        for side in zip(*rows, strict=True)
    )
    return hi_mean.value - lo_mean.value
