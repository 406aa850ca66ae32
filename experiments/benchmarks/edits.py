"""Experiments with edits that depend on the context, against loops that a skilled user writes."""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from experiments.benchmarks.sweep import SAMPLED, columns
from experiments.benchmarks.timing import Row, contexts, race
from geomhooks import Experiment, RepresentationGeometry, builtin_concepts, builtin_contexts

MODEL, LAYER, BATCH = "openai-community/gpt2", 6, 32


class ByHand:
    """The user's side: length-sorted batches, no cache, and the head at the last position only."""

    def __init__(self, model: Any, rows: list[list[int]], pairs: Tensor, others: Tensor) -> None:
        self.model, self.pairs, self.others = model, pairs, others
        rows = sorted(rows, key=len)
        self.batches = []
        for start in range(0, len(rows), BATCH):
            batch = rows[start : start + BATCH]
            padded = [row + [0] * (len(batch[-1]) - len(row)) for row in batch]
            self.batches.append((torch.tensor(padded), [len(row) - 1 for row in batch]))
        self.h = self.trunk()
        self.logits = model.lm_head(self.h)
        self.unedited = (self.logits.log_softmax(1), self.logits.softmax(1), self.logits.argmax(1))

    def trunk(self) -> Tensor:
        return torch.cat(
            [
                self.model.base_model(ids, use_cache=False).last_hidden_state[range(len(ids)), last]
                for ids, last in self.batches
            ]
        )

    def measure(self, h: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.model.lm_head(h)
        changes = logits[:, self.others] - self.logits[:, self.others]
        return columns(*self.unedited, logits, self.pairs), changes.diff().mean(0)


def race_against(
    run: Callable[[], Any], by_hand: ByHand, one: Callable[[], Any], timed: int
) -> Row:
    """The loop is timed on `timed` conditions, and scaled to as many as the run evaluated."""
    counts = []
    entrants = {
        "run": lambda: counts.append(run().manifest["conditions"]),
        "trunk": by_hand.trunk,
        "loop": lambda: [one() for _ in range(timed)],
    }
    seconds = race(entrants, 1)
    loop = seconds["trunk"] + seconds["loop"] / timed * counts[0]
    return {
        "conditions × contexts": f"{counts[0]} × {len(by_hand.h)}",
        "`run` (s)": seconds["run"],
        "loop / `run`": loop / seconds["run"],
    }


def compare(model: Any, tokenizer: Any, rows: list[list[int]], kind: str) -> Iterator[Row]:
    geometry = RepresentationGeometry.from_hf(model, tokenizer)
    concepts = {name: geometry.screen(pairs)[0] for name, pairs in builtin_concepts().items()}
    gender = geometry.concept(concepts["gender"])
    g, v = gender.measurement.raw.float(), gender.intervention(shift=1).raw.float()

    def hands_for(chosen: dict[str, Any]) -> ByHand:
        others = torch.tensor(list(chain(*chosen.values())))
        return ByHand(model, rows, torch.tensor(gender.pairs), others)

    def running(chosen: dict[str, Any], **options: Any) -> Callable[[], Any]:
        experiment = Experiment(chosen, rows, **options)
        return lambda: experiment.run(model, geometry=geometry)

    four = {name: concepts[name] for name in ("gender", "plural", "past", "comparative")}
    by_hand = hands_for(four)
    yield {"edit": "`clamp`", "contexts": kind} | race_against(
        running(four, methods=["clamp"]),
        by_hand,
        lambda: by_hand.measure(by_hand.h + torch.outer(2 - by_hand.h @ g, v)),
        SAMPLED,
    )

    def at_layer(concept: Any, shift: float) -> Any:
        vector = 10 * shift * concept.measurement.raw.float()
        block = model.transformer.h[LAYER]
        return block.register_forward_hook(lambda *call: call[2] + vector)

    def hooked() -> Any:
        with at_layer(gender, 2):
            return by_hand.measure(by_hand.trunk())

    one = {"gender": concepts["gender"]}
    by_hand = hands_for(one)
    run = running(one, methods=["layer"], edits={"layer": at_layer}, folds=2)
    yield {"edit": f"a hook at layer {LAYER}", "contexts": kind} | race_against(
        run, by_hand, hooked, 2
    )


def rows() -> Iterator[Row]:
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(MODEL),
        AutoTokenizer.from_pretrained(MODEL),
    )
    with torch.no_grad():
        yield from compare(model, tokenizer, tokenizer(builtin_contexts()).input_ids, "built-in")
        yield from compare(model, tokenizer, contexts(tokenizer, 96), "24 tokens")
