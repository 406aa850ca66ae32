"""Applies a tokenizer's chat template with a fixed date, up to the start of the answer."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import cache, cached_property
from typing import Any

from geomhooks.core.errors import GeometryError
from geomhooks.data.contexts import Conversation, ends_in_reply, validate_unicode
from geomhooks.models.tokenizer import Affixes, apply_chat_template, has_chat_template

_TEMPLATE_DATE = datetime(2026, 1, 15, 12)
_THINKING_ARG = "enable_thinking"
# Parameters of `apply_chat_template` that a template may also mention.
_RESERVED_ARGS = ("messages", "add_generation_prompt", "continue_final_message", "strftime_now")
_MISTRAL_COMMON_ARGS = {"reasoning_effort", "tools"}
# A final tag such as <think> or [THINK], but not </think>, <|END_THINKING|> or <no_think>.
_OPEN_REASONING_TAG = re.compile(r"[<\[](?!\|?(end|no))[\w|:]*(think|thought)[\w|]*[>\]]\s*$", re.I)
_PROBE_ANSWER = "GEOMHOOKS_ANSWER"


@dataclass(frozen=True)
class ChatOptions:
    """The validated `system_prompt` and `template_args`. It is falsy if neither is given."""

    system_prompt: str | None = None
    template_args: Mapping[str, Any] | None = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.system_prompt, str | None):
            raise GeometryError(f"system_prompt must be text, not {self.system_prompt!r:.80}.")
        validate_unicode(self.system_prompt or "", "system_prompt")
        try:  # A deep copy, in the form that the manifest stores.
            arguments = json.loads(json.dumps({**(self.template_args or {})}, sort_keys=True))
        except (TypeError, ValueError) as error:
            raise GeometryError(
                f"template_args must map names to JSON values, not {self.template_args!r:.80}."
            ) from error
        object.__setattr__(self, "template_args", arguments)

    def __bool__(self) -> bool:
        return self.system_prompt is not None or bool(self.template_args)


def create_user_turn(text: str) -> Conversation:
    return [{"role": "user", "content": text}]


class ChatTemplate:
    """Encodes conversations so that the assistant starts a reply or continues its last one.

    Args:
        tokenizer: The tokenizer. It needs a template only once something is encoded.
        is_complete: Whether to encode conversations as complete instead, for a reward model.
        options: The system prompt and the template's arguments.
    """

    def __init__(self, tokenizer: Any, is_complete: bool, options: ChatOptions | None) -> None:
        self._tokenizer, self._is_complete = tokenizer, is_complete
        self.options = options or ChatOptions()

    @cached_property
    def affixes(self) -> Affixes:
        """The tokens that the template puts around a single user message."""
        return Affixes.from_examples(self.encode_prompt("a"), self.encode_prompt("he"))

    def encode_prompt(self, text: str) -> list[int]:
        """Encodes `text` as a single user message."""
        if not has_chat_template(self._tokenizer):
            raise GeometryError(
                "This tokenizer has no chat template. Leave out chat=True (--chat)."
            )
        return self.encode(create_user_turn(text))

    def encode(self, messages: Conversation) -> list[int]:
        messages = self._add_system_prompt(messages)
        if self._is_complete or ends_in_reply(messages) or not self._get_source():
            return self._render(messages, **self._arguments)
        prompt = self._render(messages, tokenize=False, **self._arguments) + self._answer_prefix
        tag = _OPEN_REASONING_TAG.search(prompt[-99:])
        if tag and not self._arguments.get(_THINKING_ARG):
            raise GeometryError(
                f"The chat template ends the prompt in {tag[0].strip()!r} even with "
                f"{_THINKING_ARG} off, so the next token is reasoning, not the answer. To measure "
                """the reasoning, pass template_args={"enable_thinking": True} """
                """(--template-args '{"enable_thinking": true}'). To measure the answer, use """
                "conversations that end in the first words of the assistant's reply."
            )
        return self._tokenizer.encode(prompt, add_special_tokens=False)

    def encode_canonical_forms(self, messages: Conversation) -> list[list[int]]:
        """Encodes `messages` with the template's defaults, without and with the system prompt.

        These forms identify a conversation under any options. The result is empty if `encode`
        uses the defaults too.
        """
        if self._is_complete:
            return []
        forms = []
        if self.options or self._answer_prefix or _THINKING_ARG in self._get_source():
            for form in (messages, self._add_system_prompt(messages)):
                with suppress(GeometryError):  # The template may require one of the options.
                    forms.append(self._render(form))
        return forms

    def describe(self) -> dict[str, Any]:
        """Returns the effective settings, for the manifest."""
        return {
            "date": _TEMPLATE_DATE.isoformat(),
            "system_prompt": self.options.system_prompt,
            "template_args": self._arguments,
            "answer_prefix": self._answer_prefix,
        }

    @cached_property
    def _arguments(self) -> dict[str, Any]:
        """`template_args`, with thinking disabled by default if the template supports that."""
        arguments = dict(self.options.template_args or {})
        source = self._get_source(arguments.get("tools"))
        supported = {*re.findall(r"\w+", source), _THINKING_ARG} if source else _MISTRAL_COMMON_ARGS
        for name in arguments if has_chat_template(self._tokenizer) else ():
            if name in _RESERVED_ARGS or name not in supported:
                raise GeometryError(
                    f"The chat template takes no argument {name!r}. Remove it from template_args."
                )
        if re.search(rf"\b{_THINKING_ARG}\b", source) and not self._is_complete:
            arguments.setdefault(_THINKING_ARG, False)
        return arguments

    @cached_property
    def _answer_prefix(self) -> str:
        """The text between the template's generation prompt and the first word of an answer.

        For gpt-oss it is the final channel's header, and for some others an empty <think> block.
        """
        if self._is_complete or self._arguments.get(_THINKING_ARG) or not self._get_source():
            return ""
        answer = {"role": "assistant", "content": _PROBE_ANSWER}
        for system in ([], [{"role": "system", "content": "a"}]):  # Some templates require one.
            with suppress(GeometryError):
                question = [*system, *create_user_turn("a")]
                prompt = self._render(question, tokenize=False, **self._arguments)
                answered = self._render([*question, answer], tokenize=False, **self._arguments)
                prefix = answered.partition(_PROBE_ANSWER)[0].removeprefix(prompt)
                # A trailing space belongs to the answer's first token.
                return prefix.rstrip(" ") if answered.startswith(prompt) and prefix.strip() else ""
        return ""

    def _add_system_prompt(self, messages: Conversation) -> Conversation:
        if self.options.system_prompt is None or messages[0]["role"] in ("system", "developer"):
            return messages
        return [{"role": "system", "content": self.options.system_prompt}, *messages]

    def _get_source(self, tools: Any = None) -> str:
        """Returns the Jinja source, or "" for mistral-common's tokenizers, which have none."""
        if getattr(self._tokenizer, "chat_template", None):
            with suppress(ValueError):  # Several templates and no default, which `_render` reports.
                return self._tokenizer.get_chat_template(tools=tools)
        return ""

    def _render(self, messages: Conversation, **options: Any) -> Any:
        if "strftime_now" in (source := self._get_source(options.get("tools"))):
            options["chat_template"] = _build_date_macro() + source
        return apply_chat_template(
            self._tokenizer,
            messages,
            add_generation_prompt=not self._is_complete and not ends_in_reply(messages),
            continue_final_message=not self._is_complete and ends_in_reply(messages),
            **options,
        )


@cache
def _build_date_macro() -> str:
    """Builds a Jinja macro that shadows `strftime_now`, as templates can't be passed functions."""
    values = {f"%{c}": _TEMPLATE_DATE.strftime(f"%{c}") for c in "aAbBcdDeFHIjmMpRSTuUwWxXyYzZ"}
    values |= {f"%-{c}": str(int(values[f"%{c}"])) for c in "dHIjmMS"}
    filters = "".join(f" | replace({code!r}, {value!r})" for code, value in values.items())
    # trim_blocks removes the final newline, so the template still starts a line.
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n"
