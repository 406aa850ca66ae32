"""Guide as a logits processor of transformers."""

from typing import TYPE_CHECKING

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from geomhooks.core.errors import GeometryError
from geomhooks.hooks.base import abbreviate, require_edits_allowed
from geomhooks.models.forward_context import TokenHistory, looks_padded, raise_ambiguous
from geomhooks.models.sites import HeadAdapter

if TYPE_CHECKING:
    from geomhooks.hooks.guide import Guide


class GuideProcessor:
    """What `Guide.logits_processor` returns. It keeps no state between steps."""

    supports_continuous_batching = False  # That passes only the latest tokens.

    def __init__(self, guide: "Guide", adapter: HeadAdapter, attention_mask: Tensor | None) -> None:
        is_mask = isinstance(attention_mask, Tensor) and attention_mask.ndim == 2
        if attention_mask is not None and not is_mask:
            raise GeometryError(
                "logits_processor takes the prompts' attention mask as a [prompt, token] tensor, "
                f"not {abbreviate(attention_mask)[:60]}. Pass inputs.attention_mask."
            )
        self.guide, self._adapter = guide, adapter
        self._mask = None if attention_mask is None else attention_mask != 0
        self._require_head(every_row=True)

    def _require_head(self, every_row: bool) -> None:
        guide = self.guide
        self._adapter.require_same_head()
        self._adapter.require_bases(guide.bases, "logits_processor", every_row, guide.token_sets)

    def __call__(
        self, input_ids: Int[Tensor, "row length"], scores: Float[Tensor, "row vocab"]
    ) -> Float[Tensor, "row vocab"]:
        require_edits_allowed([self.guide])
        self._require_head(every_row=False)
        if scores.shape[1:] != (vocab_size := self._adapter.head.out_features,):
            raise GeometryError(
                f"Guide's logits processor is for a model with {vocab_size} tokens, and got "
                f"scores of {list(scores.shape)}. Make it from the model that generates."
            )
        history = TokenHistory(input_ids, self._find_real_tokens(input_ids))
        scale = self._get_scale(len(scores))
        guided = self.guide.edit_logits(self._adapter, scale, history, scores[:, None])[:, 0]
        # Beam search passes log-probabilities and sums them, so their normalizer must not change.
        excess = guided.logsumexp(1, keepdim=True) - scores.to(guided).logsumexp(1, keepdim=True)
        return guided - excess.nan_to_num()

    def _find_real_tokens(self, ids: Tensor) -> Bool[Tensor, "row length"]:
        row_count, length = ids.shape
        if length == 0:
            raise_ambiguous("the text so far", "generate was given embeddings. Pass input_ids.")
        if self._mask is None:
            # Any token can serve as padding, so rows that start differently may have some.
            pad_ids = self._adapter.get_special_ids("pad", "eos")
            bos_ids = self._adapter.get_special_ids("bos")
            starts_padded = looks_padded([*ids[0, :2].tolist(), -1], pad_ids, bos_ids)
            if starts_padded or (ids[:, 0] != ids[0, 0]).any():
                raise_ambiguous(
                    "the padding",
                    "generate does not pass its mask to a processor. "
                    "Use guide.logits_processor(model, inputs.attention_mask).",
                )
            return torch.ones_like(ids, dtype=torch.bool)
        prompt_count, prompt_length = self._mask.shape
        if row_count % prompt_count != 0 or length < prompt_length:
            raise_ambiguous(
                "the padding",
                f"the processor's mask is {list(self._mask.shape)}, and the text is "
                f"{list(ids.shape)}. Make a processor for each batch, with that batch's mask.",
            )
        # A prompt's beams or samples are adjacent rows.
        is_real = self._mask.to(ids.device).repeat_interleave(row_count // prompt_count, 0)
        return torch.nn.functional.pad(is_real, (0, length - prompt_length), value=True)

    def _get_scale(self, row_count: int) -> float | Float[Tensor, "row 1 1"]:
        strength = self.guide.strength
        if isinstance(strength, float):
            return strength
        if strength.ndim == 1 and len(strength) != row_count:
            prompt_count = 1 if self._mask is None else len(self._mask)
            if len(strength) != prompt_count:
                raise_ambiguous(
                    "each row's strength",
                    f"there are {len(strength)} strengths, and the processor's attention_mask is "
                    f"for {prompt_count} prompts. Give one number, or the mask and one number for "
                    "each prompt.",
                )
            strength = strength.repeat_interleave(row_count // prompt_count)
        return strength.view(-1, 1, 1)

    def __repr__(self) -> str:
        return f"GuideProcessor({self.guide!r}, {self._adapter.source!r})"
