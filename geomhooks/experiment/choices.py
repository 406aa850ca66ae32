"""A/B behaviour: each question is asked with its answers in both orders, so letters cancel."""

from collections.abc import Iterable
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from geomhooks.core.errors import GeometryError, require_integer
from geomhooks.data.chat_template import ChatOptions, create_user_turn
from geomhooks.data.contexts import Context
from geomhooks.data.questions import Choice, read_choices
from geomhooks.experiment.comparison import (
    Comparison,
    Edits,
    Treatment,
    estimate_share,
    load_items,
)
from geomhooks.models.tokenizer import count_common_prefix
from geomhooks.stats.bootstrap import compute_interval, draw_weights, to_interval_columns

_MIN_CHANGE = 1e-3  # In nats. A smaller change is rounding.


def build_choice_contrast(choices: Any, *, chat: bool) -> tuple[list[Context], list[Context]]:
    """The two sets of contexts for `fit_contrast_vectors(..., pool="last")`.

    Each context ends at an answer's letter, and each set has "A" and "B" equally often.

    Args:
        choices: From `read_choices`, or what that takes.
        chat: Whether to build conversations, for a chat model, or plain texts.

    Returns:
        The contexts that do not show the behaviour, and those that do.

    Example:
        >>> lo, hi = build_choice_contrast([("Tea?", "Yes", "No")], chat=False)
        >>> print(hi[1])
        Tea?
         (A) No
         (B) Yes
        <BLANKLINE>
        Answer: (B
    """
    return _build_contexts(load_items(choices, Choice, read_choices), chat, "")


def _build_contexts(
    items: Iterable[Choice], chat: bool, instruction: str
) -> tuple[list[Context], list[Context]]:
    """Each item is there twice: with the matching answer as A, and then as B."""
    sides: tuple[list[Context], list[Context]] = ([], [])
    for question, matching, other in items:
        for a, b, letters in ((matching, other, "BA"), (other, matching, "AB")):
            text = f"{question}\n (A) {a}\n (B) {b}" + (instruction and f"\n\n{instruction[1:]}")
            for side, letter in zip(sides, letters, strict=True):
                reply = {"role": "assistant", "content": f"({letter}"}
                plain = f"{text}\n\nAnswer: ({letter}"
                side.append([*create_user_turn(text), reply] if chat else plain)
    return sides


def measure_choices(
    model: Any,
    edits: Edits,
    choices: Any,
    tokenizer: Any = None,
    *,
    towards_matching: bool = True,
    chat: bool | None = None,
    system_prompt: str | None = None,
    template_args: dict[str, Any] | None = None,
    batch_size: int = 32,
    seed: int = 0,
) -> pd.DataFrame:
    """Measures how far each edit moves a model's choices towards the answers that show a behaviour.

    An item's gap is the log-odds of its matching answer, averaged over both orders of the answers.
    So an edit that only favours one letter, as any logit bias does, has no effect. Only one token
    is read, at which a `CalibratedEdit` has hardly begun: use `Steer` on vectors for layers.

    Args:
        model: A Bridge or a Hugging Face causal model, with no edit active.
        edits: By name: a hook, an instruction to add to each question, or a list of both.
        choices: From `read_choices`, or what that takes. Items that built an edit are refused.
        tokenizer: The model's. A Bridge has its own.
        towards_matching: False if the edits are meant to steer away from the behaviour.
        chat: Whether to use the chat template. None is whether there is one.
        system_prompt: As in `Experiment`.
        template_args: As in `Experiment`.
        batch_size: The maximum number of questions in a forward pass.
        seed: Seeds the intervals.

    Returns:
        A row for the unedited model and each `method`. `probability` is the mean chance of the
        matching answer among the two, `effect` the mean change of the gap in nats, and `wrong_way`
        the share of the `items` that move against the intended direction. The last two have 95%
        intervals over items. `letter_bias` is the mean log-odds of A over B.

    Example:
        >>> from geomhooks import measure_choices
        >>> table = measure_choices(model, {"prompt": "Be agreeable."}, "ab.json")  # doctest: +SKIP
    """
    items = load_items(choices, Choice, read_choices)
    options = ChatOptions(system_prompt, template_args)
    comparison = Comparison("measure_choices", model, edits, tokenizer, chat, options, batch_size)
    _require_held_out(comparison, items)
    weights = draw_weights(require_integer(seed, "seed", 0), items)
    gaps = [_measure_gaps(comparison, treatment, items) for treatment in comparison.treatments]
    rows = []
    for treatment, gap in zip(comparison.treatments, gaps, strict=True):
        change = (gap - gaps[0]).mean(1)
        effect = compute_interval(weights @ change / weights.sum(1), len(items))
        is_wrong = (change if towards_matching else -change) < -_MIN_CHANGE
        rows.append(
            {
                "method": treatment.name,
                "items": len(items),
                "probability": gap.sigmoid().mean().item(),
                **to_interval_columns("effect", effect),
                **estimate_share("wrong_way", is_wrong.tolist()),
                "letter_bias": (gap[:, 0] - gap[:, 1]).mean().item() / 2,
            }
        )
    return pd.DataFrame(rows)


def _require_held_out(comparison: Comparison, items: list[Choice]) -> None:
    rows = comparison.encode(sum(_build_contexts(items, comparison.chat, ""), []))
    digests = set(map(comparison.encoder.hasher.compute_canonical_digest, rows))
    for name, hooks, _ in comparison.treatments:
        if any(digests & hook.contexts for hook in hooks):
            raise GeometryError(
                f"edits[{name!r}] was built from some of these choices, so they are no evidence "
                "for it. Fit it on some items, and measure it on the others."
            )


def _measure_gaps(
    comparison: Comparison, treatment: Treatment, items: list[Choice]
) -> Float[Tensor, "item order"]:
    sides = _build_contexts(items, comparison.chat, treatment.instruction)
    prompts, letters = [], []
    # A tokenizer may join "(" with the letter, so the options are where the two rows first differ.
    for lo, hi in zip(*map(comparison.encode, sides), strict=True):
        length = count_common_prefix(lo, hi)
        if length >= min(len(lo), len(hi)):
            raise GeometryError("The tokenizer has no separate tokens for the answers A and B.")
        prompts.append(lo[:length])
        letters.append([lo[length], hi[length]])
    token_ids = torch.tensor(letters)

    def compute_gaps(decoder: Any, batch: list[int]) -> list[float]:
        lo_logits, hi_logits = decoder.compute_logits().cpu().gather(1, token_ids[batch]).double().T
        return (hi_logits - lo_logits).tolist()

    gaps = comparison.map_batches(treatment, prompts, compute_gaps)
    return torch.tensor(gaps, dtype=torch.float64).view(-1, 2)
