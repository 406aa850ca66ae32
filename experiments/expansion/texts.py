"""`Swap` and the metric's vector in generated text: sums over each text's steps."""

import json
import re
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product

import torch
from scipy.cluster.hierarchy import DisjointSet
from torch import Tensor

from experiments.expansion import protocol
from experiments.expansion.protocol import Pair, Rows
from experiments.reproduction.study import Study
from experiments.steering.decoding import Batch
from geomhooks import Swap

Edit = Callable[[Tensor], Tensor]
SUMS = ("off_target_kl", "beyond_regular_kl", "on_lo", "on_hi")


class Merged:
    """Pairs that count as one outcome each. Those that share a token merge together."""

    def __init__(self, pairs: Sequence[Pair]) -> None:
        linked = DisjointSet(token for pair in pairs for token in pair)
        for lo, hi in pairs:
            linked.merge(lo, hi)
        self.tokens = torch.tensor(list(linked))
        roots = torch.tensor([linked[token] for token in linked])
        self.groups = roots.unique(return_inverse=True)[1]

    def kl_inside(self, log_p: Tensor, log_q: Tensor) -> Tensor:
        """What merging takes from each row's KL."""
        tokens, groups = (index.expand(len(log_p), -1) for index in (self.tokens, self.groups))
        p, q = (values.gather(1, tokens).double().exp() for values in (log_p, log_q))
        merged_p, merged_q = (torch.zeros_like(x).scatter_add(1, groups, x) for x in (p, q))
        return (p * (p / q * (merged_q / merged_p).gather(1, groups)).log()).sum(1)


class Tally:
    """A logits processor that makes an edit, and notes each row's `SUMS`."""

    def __init__(self, edit: Edit, mergings: Sequence[Merged], held_out: Sequence[Pair]) -> None:
        self.edit, self.mergings = edit, mergings
        self.lo, self.hi = (side.unique() for side in torch.tensor(held_out).T)
        self.notes: list[Tensor] = []

    def __call__(self, _tokens: Tensor, logits: Tensor) -> Tensor:
        log_p = logits.log_softmax(-1)
        log_q = self.edit(log_p).log_softmax(-1)
        kl = torch.linalg.vecdot(log_p.exp(), log_p - log_q)
        left = [kl - merged.kl_inside(log_p, log_q) for merged in self.mergings]
        on_sides = [log_q[:, side].double().exp().sum(1) for side in (self.lo, self.hi)]
        self.notes.append(torch.stack([*left, *on_sides], 1))
        return log_q


def _regular_pairs(study: Study, suffix: str) -> list[Pair]:
    """All pairs of whole words in the vocabulary that the spelling rule makes, with no search."""
    spelled = {study.geometry.spell(i): i for i in range(study.geometry.basis.d_vocab)}
    words = {word: i for word, i in spelled.items() if re.fullmatch(" [A-Za-z]{3,}", word)}
    forms = [word for word in words if word.endswith(suffix)]
    pairs = set()
    for form, cut, ending in product(forms, range(1, 5), ("", "e", "y")):
        word = form[:-cut] + ending
        if word in words and protocol.is_regular(word, form, suffix):
            pairs.add((words[word], words[form]))
    return sorted(pairs)


def _prompts(study: Study) -> list[str]:
    path = study.folder / "sentiment_prompts" / "neutral_prompts.jsonl"
    texts = [json.loads(line)["prompt"]["text"] for line in path.read_text("utf-8").splitlines()]
    short = sorted({text for text in texts if len(text.split()) <= 12})
    chosen = protocol.generator("prompts").permutation(short)[: protocol.PROMPTS].tolist()
    return sorted(chosen, key=len)  # Adjacent rows of one length are edited together.


def _edits(study: Study, given: Sequence[Pair]) -> dict[tuple[str, int], Edit]:
    concept = study.geometry.concept(given)
    bias = study.geometry.logit_bias(concept.intervention(shift=1.0))
    bias = (bias - bias.mean()).float()
    swap = Swap(study.geometry.expand(concept), 1.0)
    edits: dict[tuple[str, int], Edit] = {("unedited", 0): torch.clone}
    for shift in protocol.SHIFTS:
        edits["metric", shift] = partial(torch.add, shift * bias)
        edits["swap", shift] = partial(swap.apply_shifts, shifts=shift)
    return edits


def _written(batch: Batch, tally: Tally) -> Rows:
    texts = batch.continuations(tally)
    notes = torch.cat(tally.notes).view(protocol.NEW_TOKENS, len(texts), len(SUMS))
    for prompt, text in enumerate(texts):
        steps = notes[: len(text) + 1, prompt]  # The step that ended the text counts too.
        yield dict(zip(SUMS, steps.sum(0).tolist(), strict=True)) | {
            "prompt": prompt,
            "steps": len(steps),
            "lo_words": sum(token in tally.lo for token in text),
            "hi_words": sum(token in tally.hi for token in text),
            "repeats": len(text) - len(set(text)),
            "tokens": text,
        }


def texts(study: Study, name: str) -> Rows:
    listed = protocol.shuffled(protocol.pairs_of(study, name), "texts", name)
    given = listed[: protocol.TEXT_PAIRS]
    held_out, edits = protocol.apart_from(given, listed), _edits(study, given)
    regular = (
        _regular_pairs(study, protocol.INFLECTIONS[name]) if name in protocol.INFLECTIONS else []
    )
    mergings = [Merged(listed), Merged([*listed, *regular])]
    study.tokenizer.pad_token = study.tokenizer.eos_token
    rows = []
    with torch.no_grad():
        batch = Batch(study.model, study.tokenizer, _prompts(study), protocol.NEW_TOKENS)
        for (method, shift), edit in edits.items():
            condition = {"concept": name, "method": method, "shift": shift}
            rows += [condition | row for row in _written(batch, Tally(edit, mergings, held_out))]
    for row in rows:
        yield row | {"text": study.tokenizer.decode(row["tokens"])}
