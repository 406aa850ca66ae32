"""The `examples` and `quadruples` tables, which illustrate methods that are refitted for them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from heapq import nlargest
from itertools import chain
from typing import Any, NamedTuple

import torch

from geomhooks.core.errors import GeometryError
from geomhooks.core.pairs import Pairs, Token
from geomhooks.core.screening import resolve_token_ids
from geomhooks.data.tokenization import TokenRows
from geomhooks.experiment.checkpointing import Checkpoint
from geomhooks.experiment.conditions import Condition, ConstantEdit, MethodFitter
from geomhooks.experiment.distributed import all_gather
from geomhooks.experiment.evaluators.context import ContextChunk
from geomhooks.experiment.evaluators.metrics import Distributions
from geomhooks.experiment.evaluators.routing import classify_edit, create_evaluators
from geomhooks.experiment.methods import UNEDITED
from geomhooks.experiment.splits import Split
from geomhooks.geometry import RepresentationGeometry
from geomhooks.results.schema import Role

_EXAMPLES_PER_CONCEPT = 2
_MAX_DISPLAYED_TOKENS = 40
_TOP_K = 5
_QUADRUPLE_COLUMNS = ("lo", "hi", "other_lo", "other_hi")


class Example(NamedTuple):
    """A context. `score` is the log-probability of a concept's lo tokens in the unedited model."""

    score: float
    row: list[int]
    h: list[float]


class ExampleSelector:
    """Tracks the distinct contexts with the highest scores for each concept."""

    def __init__(self, splits: Sequence[Split]) -> None:
        self._splits = splits
        self._examples: list[list[Example]] = [[] for _ in splits]

    def select(self, chunk: ContextChunk) -> Checkpoint:
        """The best contexts of `chunk`, as tensors with the leading axes `[concept, rank]`."""
        log_p = chunk.unedited.log_p
        by_concept = [log_p[:, split.pairs[:, 0].unique()].logsumexp(-1) for split in self._splits]
        distinct = torch.tensor(list({tuple(row): i for i, row in enumerate(chunk.rows)}.values()))
        scores = torch.stack(by_concept).cpu()[:, distinct]
        scores, best = scores.topk(min(_EXAMPLES_PER_CONCEPT, len(distinct)))
        return {"scores": scores, "indices": distinct[best], "h": chunk.h.cpu()[distinct[best]]}

    def add(self, rows: TokenRows, selection: Checkpoint) -> None:
        """Merges the result of `select` for the chunk with these `rows`."""
        for concept, examples in enumerate(self._examples):
            scores, indices, hs = (selection[name][concept] for name in ("scores", "indices", "h"))
            candidates = [
                Example(score, rows[index], h.tolist())
                for score, index, h in zip(scores.tolist(), indices.tolist(), hs, strict=True)
            ]
            examples[:] = _keep_best(examples, candidates)

    def gather(self) -> dict[Split, list[Example]]:
        """Each concept's best contexts over all processes."""
        return dict(zip(self._splits, map(_keep_best, *all_gather(self._examples)), strict=True))


def _keep_best(*lists: list[Example]) -> list[Example]:
    distinct: dict[tuple[int, ...], Example] = {}
    for example in map(Example._make, chain(*lists)):  # Those of other processes are plain lists.
        distinct.setdefault(tuple(example.row), example)
    return nlargest(_EXAMPLES_PER_CONCEPT, distinct.values(), key=lambda example: example.score)


def build_example_rows(
    examples: Mapping[Split, list[Example]], fitter: MethodFitter, shift: float
) -> Iterator[dict[str, Any]]:
    """The likeliest tokens with no edit, and with each candidate fitted on all training pairs.

    If no candidate was run, the reference is shown.
    """
    eval_context, spell = fitter.eval_context, fitter.geometry.spell
    by_role = {role: [m for m in fitter.methods if m.role is role] for role in Role}
    fitter = replace(fitter, methods=by_role[Role.CANDIDATE] or by_role[Role.REFERENCE])
    conditions = {split: _fit_on_all_folds(fitter, split, shift) for split in examples}
    evaluators = create_evaluators(eval_context, chain(*conditions.values()))

    # The head is applied to the stored activations of all concepts in one product.
    inputs = [example.h for example in chain(*examples.values())]
    all_h = torch.tensor(inputs, dtype=torch.float64, device=eval_context.device)
    sizes, all_logits = list(map(len, examples.values())), eval_context.compute_logits(all_h)
    for split, h, logits in zip(examples, all_h.split(sizes), all_logits.split(sizes), strict=True):
        rows = [example.row for example in examples[split]]
        chunk = ContextChunk(rows, h, Distributions(logits))
        if any(evaluator.needs_sequences for evaluator in evaluators.values()):
            rerun = eval_context.run_chunk(rows, with_sequences=True)
            chunk = replace(rerun, unedited=chunk.unedited)
        variants = {(UNEDITED, 0.0): chunk.unedited.log_p}
        for condition in conditions[split]:
            (change,) = evaluators[classify_edit(condition.edit)].compute_changes(
                chunk, [condition]
            )
            variants[condition.method, shift] = chunk.unedited.log_p + change[:, :]
        for index, row in enumerate(rows):
            ellipsis = "..." if len(row) > _MAX_DISPLAYED_TOKENS else ""
            context = ellipsis + spell(*row[-_MAX_DISPLAYED_TOKENS:])
            for (method, method_shift), variant in variants.items():
                probabilities, tokens = variant[index].softmax(-1).topk(min(_TOP_K, len(logits.T)))
                for rank, token in enumerate(tokens.tolist()):
                    yield {
                        "concept": split.name,
                        "context": context,
                        "method": method,
                        "shift": method_shift,
                        "rank": rank + 1,
                        "token": spell(token),
                        "probability": probabilities[rank].item(),
                    }


def _fit_on_all_folds(fitter: MethodFitter, split: Split, shift: float) -> list[Condition]:
    train = split.train.any(0, keepdim=True)
    merged = replace(split, train=train, test=~train)
    return [fitted.create_group(shift).conditions[0] for fitted in fitter.fit(merged)]


def build_quadruple_rows(
    quadruples: Mapping[str, Pairs], fitter: MethodFitter, splits: Sequence[Split]
) -> Iterator[dict[str, Any]]:
    """The gap changes inside each quadruple, under constant edits. A control is its first draw."""
    geometry = fitter.geometry
    for split in splits:
        for quadruple in quadruples.get(split.name, ()):
            ids, quadruple_split = _hold_out_quadruple(geometry, split, quadruple)
            tokens = dict(zip(_QUADRUPLE_COLUMNS, map(geometry.spell, ids), strict=True))
            for fitted in fitter.fit(quadruple_split, rng_label=ids):
                edit = fitted.create_group(1.0).conditions[0].edit
                if fitted.method.role is Role.BASELINE or not isinstance(edit, ConstantEdit):
                    continue
                changes = geometry.unembeddings(ids).raw.cpu() @ edit.vector.cpu()
                lo, hi, other_lo, other_hi = changes.tolist()
                yield {
                    "concept": split.name,
                    "method": fitted.method.name,
                    **tokens,
                    "target": hi - lo,
                    "off_target": other_lo - lo,
                    "other_target": other_hi - other_lo,
                    "other_off_target": other_hi - hi,
                }


def _hold_out_quadruple(
    geometry: RepresentationGeometry, split: Split, quadruple: Sequence[Token]
) -> tuple[list[int], Split]:
    """The quadruple's token IDs, and a split that trains on the pairs that have none of them."""
    ids = [int(token) for token in resolve_token_ids(quadruple, geometry.token_id)]
    if len(ids) != 4 or len(set(ids)) != 4:
        raise GeometryError(
            f"{quadruple!r:.200} must be four different tokens, such as "
            "(' king', ' queen', ' King', ' Queen')."
        )
    shares_token = torch.isin(split.pairs, torch.tensor(ids)).any(-1)
    if not (train := split.pairs[split.train.any(0) & ~shares_token].tolist()):
        raise GeometryError(
            f"Every pair of {split.name!r} shares a token with the quadruple "
            f"{tuple(map(geometry.spell, ids))}. Add pairs, so that it can be held out."
        )
    return ids, Split.from_pairs(split.name, train, [ids[:2], ids[2:]])
