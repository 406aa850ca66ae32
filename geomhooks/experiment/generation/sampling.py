"""Samples prompts, with random numbers that depend only on the seed and the prompt.

Results are therefore independent of order, batch size, device and process count.
"""

import heapq
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from geomhooks.data.digests import hash_row
from geomhooks.data.tokenization import ContextEncoder
from geomhooks.experiment.conditions import Condition, ConditionGroup
from geomhooks.results.schema import CHOOSING, REPORTING
from geomhooks.stats.bootstrap import create_rng


@dataclass(frozen=True, eq=False)
class Prompt:
    """A context to continue. Duplicates are sampled separately, but are one statistical unit.

    Attributes:
        token_ids: The context.
        index: Its index among the distinct prompts, which are in a random order.
        key: The hash of `token_ids`, and its index among its duplicates. It seeds the sampling.
        fold_quantile: A uniform random number that selects the fold.
        draw_quantile: Another one, which selects among the random vectors of a control.
        original: The prompt without an instruction, if `token_ids` has one.
        instructed: By instruction, the prompt that has it. It is sampled with the same noise.
    """

    token_ids: list[int]
    index: int
    key: tuple[int, int]
    fold_quantile: float
    draw_quantile: float
    original: "Prompt | None" = None
    instructed: dict[str, "Prompt"] = field(default_factory=dict)

    def add_instruction(self, instruction: str, encoder: ContextEncoder) -> None:
        token_ids = encoder.add_instruction(self.token_ids, instruction)
        self.instructed[instruction] = replace(self, token_ids=token_ids, original=self)

    @property
    def copy_index(self) -> int:
        return self.key[1]

    @property
    def half(self) -> str:
        return REPORTING if self.index % 2 else CHOOSING

    def select_condition(self, group: ConditionGroup) -> Condition:
        """The fold, and the draw of a control, that this prompt is continued under."""
        fold_count = len(group.split.test)
        draw_count = len(group.conditions) // fold_count
        fold, draw = int(self.fold_quantile * fold_count), int(self.draw_quantile * draw_count)
        return group.conditions[fold * draw_count + draw]


def sample_prompts(contexts: Iterable[list[int]], max_count: int | None, seed: int) -> list[Prompt]:
    """All `contexts` in a random order, or the first `max_count` in that order."""

    def get_sort_key(token_ids: list[int]) -> int:
        return hash_row([seed, *token_ids])

    if max_count is None:
        shuffled = sorted(contexts, key=get_sort_key)
    else:
        shuffled = heapq.nsmallest(max_count, contexts, key=get_sort_key)
    copy_counts: Counter[int] = Counter()
    prompts = []
    for token_ids in shuffled:
        digest = hash_row(token_ids)
        key = (digest, copy_counts[digest])
        copy_counts[digest] += 1
        fold_quantile, draw_quantile = create_rng(seed, "lots", key).random(2).tolist()
        prompts.append(Prompt(token_ids, len(copy_counts) - 1, key, fold_quantile, draw_quantile))
    return prompts
