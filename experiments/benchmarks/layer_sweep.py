"""Experiment.sweep_layers against a loop that reruns the model under a hook for each condition."""

from collections.abc import Iterator

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from experiments.benchmarks.sweep import MODELS, padded_batches
from experiments.benchmarks.timing import Row, race
from geomhooks import (
    Experiment,
    RepresentationGeometry,
    builtin_concepts,
    builtin_contexts,
    fit_layer_vectors,
)

SAMPLE_COUNT = 6  # Every condition costs the loop the same, so it is timed on this many.


def compare(name: str, context_count: int, concept_count: int) -> Row:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    geometry = RepresentationGeometry.from_hf(model, tokenizer)
    by_name = dict(list(builtin_concepts().items())[:concept_count])
    usable = {key: geometry.screen(pairs)[0] for key, pairs in by_name.items()}
    train, test = ({key: pairs[i::2] for key, pairs in usable.items()} for i in (0, 1))
    vectors = {
        key: fit_layer_vectors(model, geometry.concept(pairs), layers="all")
        for key, pairs in train.items()
    }
    ids = sorted(tokenizer(builtin_contexts()[::3][:context_count]).input_ids, key=len)[::-1]
    experiment = Experiment(train, ids, held_out=test, interventions={"given": vectors})

    batches, last_indices = padded_batches(ids), torch.tensor([len(row) - 1 for row in ids])
    block = next(m for m in model.modules() if isinstance(m, torch.nn.ModuleList))[3]
    first = next(iter(by_name))
    vector, (lo, hi) = vectors[first][3].float(), torch.tensor(test[first]).T

    def compute_log_probs() -> Tensor:
        states = [
            model.base_model(batch, use_cache=False).last_hidden_state[range(len(batch)), last]
            for batch, last in zip(batches, last_indices.split(32), strict=True)
        ]
        return model.lm_head(torch.cat(states)).log_softmax(-1)

    def add_vector(_module: object, _args: object, h: Tensor) -> None:
        h[:, 1:] += vector

    @torch.no_grad()
    def run_loop() -> None:
        before = compute_log_probs()
        probs = before.exp()
        for _ in range(SAMPLE_COUNT - 1):
            with block.register_forward_hook(add_vector):
                change = compute_log_probs() - before
            torch.linalg.vecdot(probs, change).mean(), (change[:, hi] - change[:, lo]).mean()

    def run_sweep() -> None:
        experiment.sweep_layers(model, tokenizer, shift=10, methods=["given"], geometry=geometry)

    times = race({"sweep": run_sweep, "loop": run_loop}, rounds=1 if concept_count > 1 else 3)
    condition_count = sum(len(by_layer.layers) for by_layer in vectors.values())
    return {
        "model": name.split("/")[1],
        "conditions × contexts": f"{condition_count} × {len(ids)}",
        "sweep (s)": times["sweep"],
        "loop / sweep": times["loop"] / SAMPLE_COUNT * (condition_count + 1) / times["sweep"],
    }


def rows() -> Iterator[Row]:
    for name in MODELS:
        yield compare(name, context_count=16, concept_count=1)
        yield compare(name, context_count=64, concept_count=3)
