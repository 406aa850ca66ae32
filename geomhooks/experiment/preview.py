"""Continues one prompt greedily under edits, for `geomhooks steer`. It has no controls."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

from torch import Tensor

from geomhooks.core.errors import GeometryError
from geomhooks.data.chat_template import ChatOptions
from geomhooks.data.tokenization import ContextEncoder
from geomhooks.hooks.base import Hook
from geomhooks.hooks.handle import attach
from geomhooks.models.decoding import Decoder, TokenSelector
from geomhooks.models.sites import HeadAdapter

_TOP_K = 5


class Previewer:
    """A model and a prompt. It refuses a prompt that leaves no room for `new_tokens`."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        prompt: str,
        *,
        new_tokens: int,
        chat: bool,
        chat_options: ChatOptions | None = None,
    ) -> None:
        self.prompt, self._tokenizer, self._new_tokens = prompt, tokenizer, new_tokens
        self._adapter = adapter = HeadAdapter(model)
        self.encoder = ContextEncoder(adapter, tokenizer, None, None, chat, 0, chat_options)
        (self._ids,) = next(self.encoder.iter_chunks([prompt]))
        self._require_room(self._ids)

    def generate_text(self, hook: Hook | None = None, instruction: str | None = None) -> str:
        ids = self.encoder.add_instruction(self._ids, instruction) if instruction else self._ids
        self._require_room(ids)
        return self._generate([ids], hook)[0]

    def preview_shifts(
        self, create_hook: Callable[[list[float]], Hook], shifts: Sequence[float]
    ) -> list[dict[str, Any]]:
        """The likeliest next tokens and the text, unedited and at each shift, in one batch.

        `create_hook` gets one shift for each row of that batch.
        """
        shifts, first_logits = sorted({0.0, *shifts}), list[Tensor]()

        def select_likeliest(logits: Tensor, step: int) -> Tensor:
            if step == 0:
                first_logits.append(logits)
            return logits.argmax(-1)

        texts = self._generate([self._ids] * len(shifts), create_hook(shifts), select_likeliest)
        probabilities, tokens = (t.tolist() for t in first_logits[0].softmax(1).topk(_TOP_K))
        spell = self.encoder.vocabulary.spell
        return [
            {
                "shift": shift,
                "top": [{"token": spell(i), "probability": p} for i, p in zip(*top, strict=True)],
                "text": text,
            }
            for shift, text, *top in zip(shifts, texts, tokens, probabilities, strict=True)
        ]

    def _generate(
        self, prompts: list[list[int]], hook: Hook | None, select: TokenSelector | None = None
    ) -> list[str]:
        eos_ids = self._adapter.get_special_ids("eos", tokenizer=self._tokenizer)
        decoder = Decoder(self._adapter, prompts, self._new_tokens)
        with nullcontext() if hook is None else attach(self._adapter.model, hook):
            rows = decoder.generate(self._new_tokens, eos_ids, select)
        special_ids = self._tokenizer.all_special_ids
        return [self.encoder.decode([i for i in row if i not in special_ids]) for row in rows]

    def _require_room(self, ids: list[int]) -> None:
        window = self.encoder.max_tokens
        if window is not None and len(ids) + self._new_tokens > window:
            raise GeometryError(
                f"The prompt and {self._new_tokens} new tokens exceed the model's window of "
                f"{window}. Shorten one of them."
            )
