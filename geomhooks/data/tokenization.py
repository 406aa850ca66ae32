"""Encodes contexts as chunks of token IDs, and counts those that are skipped or modified."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import batched
from typing import Any

import numpy as np

from geomhooks.core.errors import GeometryError
from geomhooks.core.pairs import to_token_ids
from geomhooks.data.chat_template import ChatOptions, ChatTemplate, create_user_turn
from geomhooks.data.contexts import (
    Context,
    Conversation,
    ends_in_reply,
    is_conversation,
    normalize_message,
    read_contexts,
    validate_unicode,
)
from geomhooks.data.digests import ContextHasher, hash_row
from geomhooks.models.forward_context import looks_padded
from geomhooks.models.inference import get_context_length, get_special_affixes
from geomhooks.models.sites import HeadAdapter
from geomhooks.models.tokenizer import (
    Affixes,
    Vocabulary,
    decode_tokens,
    has_chat_template,
    load_vocabulary,
    serialize_tokenizer,
)

CHUNK_SIZE = 256
# A trailing space is a token of its own, after which no " word" token can follow.
_TRAILING_SPACES = " \t\N{NO-BREAK SPACE}"
_MAX_DISTINCT_COUNT = 10_000

Contexts = Iterable[Context | Sequence[int]] | str | os.PathLike[str]
TokenRows = list[list[int]]


def open_contexts(contexts: Any) -> Iterable[Any]:
    """Returns a stream for a path or a data set, and any other iterable unchanged."""
    if isinstance(contexts, str | os.PathLike) or hasattr(contexts, "column_names"):
        return read_contexts(contexts)
    if isinstance(contexts, Mapping) or hasattr(contexts, "columns") or not np.iterable(contexts):
        raise GeometryError(
            f"contexts can't be a {type(contexts).__name__}. Pass a file, a data set, or a list of "
            "texts or of token IDs, such as one column of a table."
        )
    return contexts


class ContextEncoder:
    """Converts texts, conversations and token IDs to rows that fit the model's context window.

    Args:
        site: The model.
        tokenizer: Its tokenizer. None uses a Bridge's own.
        prepend_bos: Whether texts start with BOS. None follows the model's convention.
        max_tokens: A limit on the length of a row, in addition to the model's.
        chat: Whether each text is a user message in the tokenizer's chat template.
        new_tokens: The number of tokens that will be generated after each row.
        chat_options: The system prompt and the template's arguments.

    Attributes:
        max_tokens: The effective limit on the length of a row, or None.
        counts: The numbers of contexts so far that were used, empty, stripped and truncated.
        hasher: Computes the digests of this encoder's rows.
    """

    def __init__(
        self,
        adapter: HeadAdapter,
        tokenizer: Any,
        prepend_bos: bool | None,
        max_tokens: int | None,
        chat: bool = False,
        new_tokens: int = 0,
        chat_options: ChatOptions | None = None,
    ) -> None:
        self._tokenizer = tokenizer = adapter.get_tokenizer(tokenizer)
        self._tokenizer_json = serialize_tokenizer(tokenizer)
        self._template = ChatTemplate(tokenizer, adapter.is_reward, chat_options)
        self.chat, self._prepend_bos, self._new_tokens = chat, prepend_bos, new_tokens
        self._is_reward = adapter.is_reward
        self._vocab_size = None if adapter.is_reward else adapter.head.out_features
        self._pad_ids = adapter.get_special_ids("pad", tokenizer=tokenizer)
        self._bos_ids = adapter.get_special_ids("bos", tokenizer=tokenizer)
        self._eos_ids = adapter.get_special_ids("eos", tokenizer=tokenizer)

        text_affixes = Affixes([], [])
        if self._tokenizer_json:
            text_affixes = Affixes(*get_special_affixes(adapter, tokenizer, prepend_bos))
        if chat:
            self._require_default_bos()
        self._affixes = self._template.affixes if chat else text_affixes
        self.max_tokens = self._compute_max_tokens(adapter, max_tokens)
        self.hasher = ContextHasher(
            self._tokenizer_json, self._template, text_affixes, self._bos_ids
        )

        self.counts = dict.fromkeys(("used", "empty", "stripped", "truncated"), 0)
        self._has_texts = self._has_conversations = False
        self._hash_sum = 0
        self._distinct_hashes: set[int] = set()

    @property
    def distinct_count(self) -> int:
        """The number of distinct rows so far, capped at 10,000 to bound the memory."""
        return len(self._distinct_hashes)

    @property
    def vocabulary(self) -> Vocabulary:
        if self._tokenizer_json is None:
            raise GeometryError("Text contexts need a tokenizer: pass one, or use token IDs.")
        return load_vocabulary(self._tokenizer_json)

    def iter_chunks(self, contexts: Contexts, size: int = CHUNK_SIZE) -> Iterator[TokenRows]:
        """Yields the rows of each `size` contexts, omitting empty contexts."""
        for chunk in batched(open_contexts(contexts), size):  # noqa: B911 (Python 3.12 has no strict=)
            if rows := self._encode_chunk(chunk):
                if self._template.options and not self.uses_template:
                    raise GeometryError(
                        "system_prompt and template_args need the chat template, but the contexts "
                        "are plain texts. Use conversations, or an experiment's chat=True (--chat)."
                    )
                yield rows
        if not self.counts["used"]:
            raise GeometryError("There are no contexts. (A generator can be read only once.)")

    def decode(self, ids: Sequence[int]) -> str:
        return decode_tokens(self._tokenizer_json, *ids)

    def decode_text(self, row: list[int]) -> str:
        """Decodes a row without the special tokens around its text."""
        if self._has_conversations:
            return self._tokenizer.decode(row, skip_special_tokens=True)
        return self.decode(row[self.find_text_span(row)])

    def find_text_span(self, row: list[int]) -> slice:
        """Returns the positions of a row's text. Rows given as token IDs may have no affixes."""
        prefix, ids, _ = self._affixes.split(row)
        return slice(len(prefix), len(prefix) + len(ids))

    @property
    def uses_template(self) -> bool:
        """Whether any context so far is in the chat template."""
        return self.chat or self._has_conversations

    def add_instruction(self, row: list[int], instruction: str) -> list[int]:
        """The row with `instruction` after the user's last message, or before a plain text."""
        start = self.find_text_span(row).start
        index, text = start, f"{instruction}\n\n"
        if self.uses_template:
            suffix = self._template.affixes.suffix
            index, text = len(row) - len(suffix), f" {instruction}"
            if row[index:] != suffix:
                raise GeometryError(
                    "The method 'prompt' adds its instruction to the user's last message, and the "
                    f"context {self.decode_text(row)[-60:]!r} does not end in one. Remove final "
                    "replies (--drop-replies), or name the other methods with methods=."
                )
        (ids,) = self.vocabulary.encode([validate_unicode(text, "The instruction")])
        # As for any long context, the start of its text is dropped.
        end = start + max(0, len(row) + len(ids) - (self.max_tokens or 2**63))
        if end >= self.find_text_span(row).stop or end > index > start:
            raise GeometryError(
                f"The instruction's {len(ids)} tokens leave no room for a context, which may have "
                f"{self.max_tokens}. Shorten it."
            )
        return [*row[:start], *row[end:index], *ids, *row[max(end, index) :]]

    def describe(self) -> dict[str, Any]:
        """Returns the counts, the settings and an order-independent hash, for the manifest."""
        settings: dict[str, Any] = {
            "prepended_ids": self._affixes.prefix if self._has_texts else [],
            "max_tokens": self.max_tokens,
        }
        if self.uses_template:
            settings["chat_template"] = self._template.describe()
        return self.counts | settings | {"hash": f"{self._hash_sum % 2**128:032x}"}

    def _compute_max_tokens(self, adapter: HeadAdapter, requested: int | None) -> int | None:
        affix_count = len(self._affixes.prefix) + len(self._affixes.suffix)
        limits = [requested]
        if (window := get_context_length(adapter)) is not None:
            if self._new_tokens and window - self._new_tokens <= affix_count:
                raise GeometryError(
                    f"new_tokens={self._new_tokens} leaves no room for a prompt in the model's "
                    f"window of {window} tokens. Use {window - affix_count - 1} at most."
                )
            limits.append(window - self._new_tokens)
        if adapter.is_reward:
            limits.append(getattr(self._tokenizer, "model_max_length", None))
        max_tokens = min((limit for limit in limits if limit is not None), default=None)
        if max_tokens is not None and max_tokens <= affix_count:
            raise GeometryError(f"max_tokens={max_tokens} leaves no room for a context.")
        return max_tokens

    def _encode_chunk(self, chunk: Sequence[Any]) -> TokenRows:
        # One call of the tokenizer for all texts is much faster than one for each.
        texts = [
            validate_unicode(text, f"The context {text!r:.60}").rstrip(_TRAILING_SPACES)
            for text in chunk
            if isinstance(text, str)
        ]
        encoded_texts = iter(self.vocabulary.encode(texts) if texts else [])
        rows = []
        for context in chunk:
            if isinstance(context, np.ndarray) and context.dtype == object:  # A pandas cell.
                context = context.tolist()
            if isinstance(context, str):
                row = self._encode_text(context, next(encoded_texts))
            elif is_conversation(context):
                messages = [normalize_message(message, "A conversation") for message in context]
                row = self._encode_conversation(messages)
            else:
                row = self._build_row([], self._validate_token_ids(context), [])
            self.counts["used" if row else "empty"] += 1
            if row:
                rows.append(row)
                self._hash_sum += (row_hash := hash_row(row))
                if len(self._distinct_hashes) < _MAX_DISTINCT_COUNT:
                    self._distinct_hashes.add(row_hash)
        return rows

    def _encode_text(self, text: str, ids: list[int]) -> list[int]:
        """Returns the row for `text`, whose tokens without trailing spaces are `ids`."""
        self._has_texts = True
        if not ids or not text.strip():
            return []
        if self.chat:
            row = self._build_row(*self._affixes.split(self._template.encode_prompt(text)))
            if self._template.options.system_prompt is not None:
                self.hasher.register_conversation(row, create_user_turn(text))
            return row
        if text != text.rstrip(_TRAILING_SPACES):
            self.counts["stripped"] += 1
        # A text that was rendered by a chat template may already start with BOS.
        prefix, suffix = self._affixes
        if ids == prefix:
            return self._build_row([], ids, suffix)
        if ids[: len(prefix)] == prefix:
            ids = ids[len(prefix) :]
        return self._build_row(prefix, ids, suffix)

    def _encode_conversation(self, messages: Conversation) -> list[int]:
        self._require_default_bos()
        if not self._is_reward and messages[-1].get("tool_calls") and not messages[-1]["content"]:
            raise GeometryError(
                "A conversation ends in a tool call, which has no text to continue. Append the "
                "tool's result, or remove that message, as geomhooks run --drop-replies does."
            )
        if self._new_tokens and ends_in_reply(messages):
            warnings.warn(
                "A conversation that ends in the assistant's reply is continued from the end of "
                "that reply. For a new reply, remove the last one (--drop-replies).",
                stacklevel=1,
            )
        self._has_conversations = True
        ids = self._template.encode(messages)
        bos_count = 1 if ids[0] in self._bos_ids else 0
        row = self._build_row(ids[:bos_count], ids[bos_count:], [])
        self.hasher.register_conversation(row, messages)
        return row

    def _validate_token_ids(self, context: Any) -> list[int]:
        if not isinstance(context, list | tuple) and getattr(context, "ndim", None) != 1:
            raise _create_type_error(context)
        try:
            ids = to_token_ids(context)
        except GeometryError as error:
            raise _create_type_error(context) from error
        if min(ids, default=0) < 0:
            raise _create_type_error(context)
        # Chat models often pad with their end-of-turn token, but a single one is not padding.
        ends_turn = len(ids) > 1 and ids[-1] in self._eos_ids and has_chat_template(self._tokenizer)
        if looks_padded(ids[:-1] if ends_turn else ids, self._pad_ids, self._bos_ids):
            raise GeometryError(
                f"The context {ids!r:.80} is padded. Pass each row without padding."
            )
        if self._prepend_bos or self.chat:
            argument = "prepend_bos" if self._prepend_bos else "chat"
            raise GeometryError(f"Token IDs are used as they are. Leave out {argument}=True.")
        return ids

    def _build_row(self, prefix: list[int], ids: list[int], suffix: list[int]) -> list[int]:
        """Concatenates the parts, truncating `ids` from the left to fit `max_tokens`."""
        if ids and self._vocab_size is not None and max(ids) >= self._vocab_size:
            raise GeometryError(
                f"A context has token ID {max(ids)}, and the model has {self._vocab_size} tokens. "
                "Use the model's own tokenizer."
            )
        if self.max_tokens is not None:
            max_length = self.max_tokens - len(prefix) - len(suffix)
            if len(ids) > max_length:
                self.counts["truncated"] += 1
                ids = ids[-max_length:]
        return [*prefix, *ids, *suffix]

    def _require_default_bos(self) -> None:
        if self._prepend_bos is not None:
            raise GeometryError(
                "The chat template determines whether a text starts with BOS. Leave out "
                "prepend_bos (--bos or --no-bos)."
            )


def _create_type_error(context: object) -> GeometryError:
    return GeometryError(
        f"A context is a text or a list of token IDs or messages, not {context!r:.80}."
    )
