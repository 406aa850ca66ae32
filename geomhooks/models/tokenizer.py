"""One interface to tokenizers: serialization, encoding, token lookup and chat templates."""

__lazy_modules__ = ["jinja2", "transformers", "transformers.integrations.mistral"]

import sys
from collections.abc import Sequence
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

from jinja2 import TemplateError
from tokenizers import Tokenizer
from transformers import TokenizersBackend
from transformers.integrations.mistral import MistralConverter

from geomhooks.core.errors import GeometryError, format_list, summarize_error
from geomhooks.core.pairs import NOT_ONE_TOKEN_MESSAGE, to_token_ids
from geomhooks.core.words import WordDirection, tokenize_word


def serialize_tokenizer(tokenizer: Any) -> str | None:
    """Returns the tokenizer in the JSON format of `tokenizers`, or None if it has no such form."""
    if isinstance(tokenizer, str):
        raise GeometryError(
            f"Pass a tokenizer, not its name: AutoTokenizer.from_pretrained({tokenizer!r})."
        )
    if is_mistral_common(tokenizer):
        path = tokenizer.tokenizer.instruct_tokenizer.tokenizer.file_path
        if path.suffix != ".json":
            raise GeometryError(
                f"Can't use mistral-common's tokenizer from {path.name}, a SentencePiece file. "
                "Load it with AutoTokenizer.from_pretrained(name, mistral_format=False)."
            )
        return _serialize_tekken(str(path), path.stat().st_mtime_ns)
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    # Interned, so that `load_vocabulary` need not compare megabytes of text on each call.
    return sys.intern(backend.to_str()) if isinstance(backend, Tokenizer) else None


def deserialize_tokenizer(tokenizer_json: str) -> Any:
    """A tokenizer of transformers. It adds the same special tokens, but has no chat template."""
    return TokenizersBackend(tokenizer_object=Tokenizer.from_str(tokenizer_json))


def is_mistral_common(tokenizer: Any) -> bool:
    """Whether it is the backend that transformers prefers when mistral-common is installed."""
    module = sys.modules.get("transformers.tokenization_mistral_common")
    return module is not None and isinstance(tokenizer, module.MistralCommonBackend)


def load_tekken(path: str) -> Tokenizer:
    """Converts Mistral's tekken.json, which takes seconds."""
    return MistralConverter(path).converted()


@lru_cache(maxsize=2)
def _serialize_tekken(path: str, _mtime_ns: int) -> str:
    return sys.intern(load_tekken(path).to_str())


def has_chat_template(tokenizer: Any) -> bool:
    return bool(getattr(tokenizer, "chat_template", None)) or is_mistral_common(tokenizer)


def apply_chat_template(tokenizer: Any, messages: list[dict[str, Any]], **options: Any) -> Any:
    """Calls the tokenizer's method. Use it through `ChatTemplate`, which also fixes the date."""
    if not has_chat_template(tokenizer):
        raise GeometryError(
            "Conversations need a chat template, and this tokenizer has none. Use a chat model, "
            "or plain texts."
        )
    try:
        return tokenizer.apply_chat_template(messages, return_dict=False, **options)
    except (TemplateError, TypeError, ValueError) as error:
        raise GeometryError(
            f"The chat template rejects the messages {messages!r:.200}: {summarize_error(error)}"
        ) from error


class Affixes(NamedTuple):
    """The tokens that a tokenizer or a chat template puts before and after a text."""

    prefix: list[int]
    suffix: list[int]

    @classmethod
    def from_examples(cls, first: list[int], second: list[int]) -> "Affixes":
        """Returns the common prefix and suffix of the rows of two different texts."""
        start = count_common_prefix(first, second)
        end = len(first) - count_common_prefix(first[start:][::-1], second[start:][::-1])
        return cls(first[:start], first[end:])

    def split(self, row: list[int]) -> tuple[list[int], list[int], list[int]]:
        """Returns the prefix, text and suffix. A token that spans a boundary counts as text."""
        start = count_common_prefix(row, self.prefix)
        end = len(row) - count_common_prefix(row[start:][::-1], self.suffix[::-1])
        return row[:start], row[start:end], row[end:]


def count_common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    mismatches = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(mismatches, min(len(first), len(second)))


class Vocabulary:
    """A private copy of a tokenizer, unaffected by later changes to the original."""

    def __init__(self, tokenizer_json: str) -> None:
        self._tokenizer = Tokenizer.from_str(tokenizer_json)
        # transformers leaves the settings of its last call on the backend.
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()

    @cached_property
    def ids(self) -> frozenset[int]:
        return frozenset(self._tokenizer.get_vocab().values())

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Returns each text's token IDs, without BOS or EOS."""
        encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def encode_with_offsets(self, text: str) -> tuple[list[int], list[int]]:
        """Returns one text's token IDs, and the character offset at which each token ends."""
        encoding = self._tokenizer.encode(text, add_special_tokens=False)
        return encoding.ids, [end for _, end in encoding.offsets]

    def encode_word(self, d_vocab: int, text: str) -> list[int] | None:
        """The tokens of `text` other than whitespace, or None if one is unknown to the head."""
        ids = self._encode_text(text)
        unknown_token = getattr(self._tokenizer.model, "unk_token", None)
        if any(i >= d_vocab or self._tokenizer.id_to_token(i) == unknown_token for i in ids):
            return None
        return [i for i in ids if self.spell(i).strip()]

    def spell_words(self, concept: WordDirection) -> list[list[tuple[int, ...]]]:
        """For each of the concept's words, the tokens of each spelling that it was built from."""
        encode = partial(self.encode_word, concept.basis.d_vocab)
        return [tokenize_word(word, encode) for word in concept.words]

    def spell(self, *tokens: int) -> str:
        """Decodes the tokens as they read in mid-sentence, including a leading space."""
        ids = to_token_ids(tokens)
        if not self.ids.issuperset(ids):
            return "".join(self.spell(i) if i in self.ids else f"<id {i}>" for i in ids)
        start = len(self._tokenizer.decode([self._anchor_id], skip_special_tokens=False))
        return self._tokenizer.decode([self._anchor_id, *ids], skip_special_tokens=False)[start:]

    def token_id(self, text: str) -> int:
        """Returns the token that decodes to `text`. The error shows how `text` is tokenized."""
        token = self._find_token(text)
        unknown_token = getattr(self._tokenizer.model, "unk_token", None)
        if token is not None and self._tokenizer.id_to_token(token) != unknown_token:
            return token
        pieces = [self.spell(piece) for piece in self._encode_text(text)]
        variant = text.removeprefix(" ") if text.startswith(" ") else f" {text}"
        hint = f"; {variant!r} is one" if text and self._find_token(variant) is not None else ""
        raise GeometryError(
            f"{text!r:.80} {NOT_ONE_TOKEN_MESSAGE}: it encodes as [{format_list(pieces)}]{hint}"
        )

    @cached_property
    def _anchor_id(self) -> int:
        """An alphanumeric token to decode first, as some decoders drop a text's leading space."""
        candidates = (i for i in sorted(self.ids) if self._tokenizer.decode([i]).isalnum())
        return next(candidates, min(self.ids))

    def _encode_text(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def _find_token(self, text: str) -> int | None:
        # A tokenizer that prepends a space marker encodes "king" as the token for " king", and
        # " king" as two tokens. Encoding therefore only gives candidates, which decoding verifies.
        encoded, entry = self._encode_text(text), self._tokenizer.token_to_id(text)
        for ids in (encoded, self._encode_text(text.removeprefix(" ")), [entry]):
            if len(ids) == 1 and ids[0] is not None and self.spell(ids[0]) == text:
                return ids[0]
        return entry if encoded == [entry] else None


@lru_cache(maxsize=4)
def load_vocabulary(tokenizer_json: str) -> Vocabulary:
    return Vocabulary(tokenizer_json)


def decode_tokens(tokenizer_json: str | None, *ids: int) -> str:
    """As `Vocabulary.spell`, with `<id N>` for each token if there is no tokenizer."""
    if tokenizer_json is None:
        return "".join(f"<id {i}>" for i in to_token_ids(ids))
    return load_vocabulary(tokenizer_json).spell(*ids)
