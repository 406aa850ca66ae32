"""Digests of encoded contexts, which show whether a vector is tested on its training contexts.

The same text has different tokens with or without BOS, as a chat message, and under other chat
options. None of these differences may hide a match.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import xxhash

from geomhooks.core.errors import GeometryError
from geomhooks.core.serialization import hash_array
from geomhooks.data.chat_template import ChatTemplate
from geomhooks.data.contexts import Conversation
from geomhooks.models.tokenizer import Affixes, Vocabulary, load_vocabulary


def hash_row(row: Sequence[int]) -> int:
    """Returns a 128-bit hash of the exact token IDs."""
    return xxhash.xxh3_128_intdigest(str(row).encode())


class ContextHasher:
    """Computes digests of the rows of one `ContextEncoder`.

    Args:
        tokenizer_json: The serialized tokenizer, if there is one.
        template: The encoder's chat template.
        text_affixes: The special tokens around a plain text.
        bos_ids: The IDs that the model or its tokenizer uses for BOS.
    """

    def __init__(
        self,
        tokenizer_json: str | None,
        template: ChatTemplate,
        text_affixes: Affixes,
        bos_ids: set[int],
    ) -> None:
        self._tokenizer_json, self._template = tokenizer_json, template
        self._text_affixes, self._bos_ids = text_affixes, bos_ids
        self._canonical_digests: dict[int, list[int]] = {}  # Keyed by `hash_row`.

    def register_conversation(self, row: list[int], messages: Conversation) -> None:
        """Associates `row` with the digests of `messages` under the template's default options."""
        if forms := self._template.encode_canonical_forms(messages):
            self._canonical_digests[hash_row(row)] = list(map(self.compute_digest, forms))

    def compute_digest(self, row: list[int]) -> int:
        """Hashes the row without its BOS and the other special tokens around a plain text."""
        _, ids, _ = self._text_affixes.split(row)
        if ids and ids[0] in self._bos_ids:
            ids = ids[1:]
        return hash_array(np.array(ids, np.int64))

    def compute_canonical_digest(self, row: list[int]) -> int:
        """Returns the digest to store with a vector. A user message has that of its plain text."""
        if vocabulary := self._chat_vocabulary:
            affixes = self._template.affixes
            prefix, ids, suffix = affixes.split(row)
            # The last token of the prefix may have merged with the first token of the text.
            is_message = len(prefix) >= len(affixes.prefix) - 1 and suffix == affixes.suffix
            if is_message and (text := vocabulary.spell(*ids).strip()):
                return self.compute_digest(*vocabulary.encode([text]))
        return self._canonical_digests.get(hash_row(row), [self.compute_digest(row)])[0]

    def compute_equivalent_digests(self, row: list[int]) -> set[int]:
        """Returns the digests of the row and of its text, both plain and as a user message."""
        forms = [row]
        if vocabulary := self._chat_vocabulary:
            bodies = [self._text_affixes.split(row)[1], self._template.affixes.split(row)[1]]
            # A template can change how the first word is tokenized, so the text is re-encoded.
            texts = list({vocabulary.spell(*ids).strip() for ids in bodies} - {""})
            forms += [*bodies, *vocabulary.encode(texts), *map(self._template.encode_prompt, texts)]
        return {*map(self.compute_digest, forms), *self._canonical_digests.get(hash_row(row), ())}

    @cached_property
    def _chat_vocabulary(self) -> Vocabulary | None:
        """The vocabulary, or None if a text can't be encoded as a single user message."""
        if self._tokenizer_json is None:
            return None
        try:
            self._template.encode_prompt("a")
        except GeometryError:  # There is no template, or it requires a system message.
            return None
        return load_vocabulary(self._tokenizer_json)
