"""measure_capability: whether a model still answers questions correctly under an edit."""

import re
from itertools import compress
from typing import Any

import pandas as pd

from geomhooks.core.errors import require_integer
from geomhooks.data import read_builtin_questions
from geomhooks.data.chat_template import ChatOptions, create_user_turn
from geomhooks.data.questions import Question, read_questions
from geomhooks.experiment.comparison import Comparison, Edits, estimate_share, load_items


def measure_capability(
    model: Any,
    edits: Edits,
    tokenizer: Any = None,
    *,
    questions: Any = None,
    new_tokens: int = 24,
    chat: bool | None = None,
    system_prompt: str | None = None,
    template_args: dict[str, Any] | None = None,
    batch_size: int = 32,
) -> pd.DataFrame:
    """Asks questions under each edit. A greedy reply is correct if it has the answer, in any case.

    Args:
        model: A Bridge or a Hugging Face causal model, with no edit active.
        edits: By name: a hook, an instruction to add to each question, or a list of both.
        tokenizer: The model's. A Bridge has its own.
        questions: `(question, answer)` pairs, or what `read_questions` takes. The default is 32
            built-in ones, half of them facts and half copying.
        new_tokens: The maximum length of a reply.
        chat: Whether to use the chat template. None is whether there is one.
        system_prompt: As in `Experiment`.
        template_args: As in `Experiment`.
        batch_size: The maximum number of questions in a forward pass.

    Returns:
        A row for the unedited model and each `method`: its `accuracy`, and the share `kept` of the
        `known` questions, which are those that the unedited model gets right. Both have 95%
        intervals. `lost` has the replies to the other known questions, by question.

    Example:
        >>> from geomhooks.models.synthetic import planted
        >>> questions = [("bapo faro", "mitos")]
        >>> measure_capability(planted().model, {"prompt": "bapa"}, questions=questions).method[1]
        'prompt'
    """
    source = read_builtin_questions() if questions is None else questions
    items = load_items(source, Question, read_questions)
    new_tokens = require_integer(new_tokens, "new_tokens", 1)
    options = ChatOptions(system_prompt, template_args)
    comparison = Comparison(
        "measure_capability", model, edits, tokenizer, chat, options, batch_size, new_tokens
    )
    eos_ids = comparison.adapter.get_special_ids("eos", tokenizer=tokenizer)
    rows, is_known = [], list[bool]()
    for treatment in comparison.treatments:
        texts = (item.question + treatment.instruction for item in items)
        prompts = comparison.encode(
            create_user_turn(text) if comparison.chat else f"Question: {text}\nAnswer:"
            for text in texts
        )
        tokens = comparison.map_batches(
            treatment, prompts, lambda decoder, _: decoder.generate(new_tokens, eos_ids)
        )
        replies = list(map(comparison.encoder.decode, tokens))
        is_correct = [has_answer(r, item.answer) for r, item in zip(replies, items, strict=True)]
        is_known = is_known or is_correct
        known = compress(zip(items, replies, is_correct, strict=True), is_known)
        rows.append(
            {
                "method": treatment.name,
                **estimate_share("accuracy", is_correct),
                **estimate_share("kept", list(compress(is_correct, is_known))),
                "known": sum(is_known),
                "lost": {item.question: reply for item, reply, is_kept in known if not is_kept},
            }
        )
    return pd.DataFrame(rows)


def has_answer(reply: str, answer: str) -> bool:
    """Whether `answer` is in `reply`, and not inside a longer number or word of Latin letters.

    >>> has_answer("It is PARIS.", "Paris"), has_answer("It is 14, 2.4 or 4,000.", "4")
    (True, False)
    """
    pattern = rf"(?<![a-z0-9])(?<!\d[.,]){re.escape(answer.strip())}(?![a-z0-9]|(?<=\d)[.,]\d)"
    return re.search(pattern, reply, re.IGNORECASE) is not None
