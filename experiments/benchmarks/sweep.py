"""Experiment.run against one trunk pass, and against loops over the conditions."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

from experiments.benchmarks.timing import Row, contexts, race
from geomhooks import Experiment, RepresentationGeometry, builtin_concepts, builtin_contexts

MODELS = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M")
SETTINGS: dict[str, Any] = {"shifts": (2, 4), "draws": 1, "screen": True}
SAMPLED, ROUNDS = 10, 3


def columns(log_p: Tensor, p: Tensor, top: Tensor, logits: Tensor, pairs: Tensor) -> Tensor:
    """Every context column for one condition, in float32, as a careful user would write them."""
    log_q = logits.log_softmax(1)
    kl = torch.linalg.vecdot(p, log_p - log_q)
    before, after = log_p[:, pairs], log_q[:, pairs]
    within = (before.exp() * (before.log_softmax(2) - after.log_softmax(2))).sum((1, 2))
    lo, hi = after.exp().sum(1).T
    return torch.stack([kl, kl - within, hi / (lo + hi), lo + hi, log_q.argmax(1) != top])


def padded_batches(rows: list[list[int]]) -> list[Tensor]:
    """Sorted by length, and padded on the right, which a causal model can't see."""
    rows = sorted(rows, key=len, reverse=True)
    groups = (rows[start : start + 32] for start in range(0, len(rows), 32))
    return [
        pad_sequence([torch.tensor(row) for row in group], batch_first=True) for group in groups
    ]


def compare(name: str, concepts: dict, count: int | None, settings: dict[str, Any]) -> Row:
    """With no `count`, the contexts are the built-in ones."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    ids = contexts(tokenizer, count) if count else tokenizer(builtin_contexts()).input_ids
    batches, experiment = padded_batches(ids), Experiment(concepts, ids, **settings)
    conditions = experiment.run(model, tokenizer).manifest["conditions"]
    geometry = RepresentationGeometry.from_hf(model, tokenizer)
    pairs = torch.tensor(geometry.screen(concepts["gender"])[0])
    v = geometry.concept(pairs.tolist()).intervention(shift=2).raw.float()

    def trunk() -> Tensor:
        outputs = (model.base_model(batch, use_cache=False) for batch in batches)
        return torch.cat([output.last_hidden_state[:, -1] for output in outputs])

    h = trunk()
    logits = model.lm_head(h)
    base, bias = (logits.log_softmax(1), logits.softmax(1), logits.argmax(1)), model.lm_head(v)

    # A model's first run probes it and fits its geometry. Later ones don't.
    unseen = [copy.deepcopy(model) for _ in range(ROUNDS)]
    entrants: dict[str, Callable[[], object]] = {
        "run": lambda: experiment.run(unseen.pop(), tokenizer),
        "again": lambda: experiment.run(model, tokenizer, geometry=geometry),
    }
    baselines: dict[str, Callable[[], object]] = {
        "trunk": trunk,
        "activations": lambda: [
            columns(*base, model.lm_head(h + v), pairs) for _ in range(SAMPLED)
        ],
        "logits": lambda: [columns(*base, logits + bias, pairs) for _ in range(SAMPLED)],
    }
    t = race(entrants | baselines, ROUNDS)
    loops = {k: t["trunk"] + t[k] / SAMPLED * conditions for k in ("activations", "logits")}
    return {
        "model": name.split("/")[1],
        "conditions × contexts": f"{conditions:,} × {len(ids)}",
        "`run` (s)": t["run"],
        "`run` / trunk pass": t["run"] / t["trunk"],
        "the same, given its geometry": t["again"] / t["trunk"],
        "cached activations / `run`": loops["activations"] / t["run"],
        "cached logits / `run`": loops["logits"] / t["run"],
        "hook loop / `run`": (t["trunk"] + t["activations"] / SAMPLED) * conditions / t["run"],
    }


def rows() -> Iterator[Row]:
    concepts = builtin_concepts()
    small = SETTINGS | {"shifts": [2], "methods": ["unedited", "metric", "raw"]}
    with torch.no_grad():
        for name in MODELS:
            yield compare(name, concepts, 256, SETTINGS)
            yield compare(name, {"gender": concepts["gender"]}, 16, small)
        yield compare(MODELS[0], concepts, None, {"screen": True})
