"""The script that test_processes.py launches. It records the outcome of each case."""

import json
import os
import sys
from pathlib import Path

import torch

from geomhooks import Experiment, GeometryError, Steer
from geomhooks.experiment import contexts
from tests import tiny
from tests.experiment.plain_loop import add_to_output
from tests.experiment.test_edits import HELD_OUT, NOISE, TRAIN, create_planted_model
from tests.experiment.test_experiment import CONTEXTS


def create_experiment(model, has_user_code=True):
    """With chunks of 4 a process, 17 contexts leave one process none of the last."""
    edits = {"layer": lambda c, s: add_to_output(model.model.layers[0], c.intervention(s).raw)}
    methods, edits = ["metric", "raw", "clamp"], edits if has_user_code else {}
    return Experiment(
        TRAIN, CONTEXTS[:17], held_out=HELD_OUT, shifts=[3], methods=methods, edits=edits
    )


def run_generation(model, **options):
    scorers = {"letters": lambda texts: [len(text) for text in texts]}
    tokenizer, judge = tiny.tokenizer(), (tiny.model("gpt2"), tiny.tokenizer())
    options |= {"new_tokens": 4, "scorers": scorers, "judge": judge, "prompts": 7, "batch_size": 4}
    return create_experiment(model).generate(model, tokenizer, **options)


def create_mismatched_options(model, rank):
    return {
        "order": {"contexts": CONTEXTS[::-1] if rank else CONTEXTS},
        "length": {"contexts": CONTEXTS[: 8 + 8 * rank]},
        "seed": {"seed": rank},
        "pairs": {"concepts": {"a": TRAIN["a"][rank:]}},
        "vector": {"interventions": {"v": lambda c: c.intervention(1 + rank)}},
        "hook": {"edits": {"e": lambda c, s: Steer(c.dual, s + rank, where=c.above(-99))}},
        "layer": {
            "edits": {"e": lambda c, s: add_to_output(model.model.layers[0], NOISE.roll(rank))}
        },
    }


def main(directory, rank):
    contexts.CHUNK_SIZE, model, outcomes = 4, create_planted_model(), {}

    def attempt(name, **options):
        try:
            Experiment(**{"concepts": TRAIN, "contexts": CONTEXTS} | options).run(model)
            outcomes[name] = "finished"
        except GeometryError as error:
            outcomes[name] = str(error)

    def iter_until_interrupt():
        yield from CONTEXTS[:16]
        raise KeyboardInterrupt

    for name, has_user_code in (("shared", True), ("built-in", False)):
        experiment = create_experiment(model, has_user_code)
        experiment.contexts = iter_until_interrupt()
        try:
            experiment.run(model, out=directory / name)
        except KeyboardInterrupt:
            results = create_experiment(model, has_user_code).run(model, out=directory / name)
            results.save(directory / f"{name}-{rank}")
    run_generation(model, out=directory / "generated").save(directory / f"generated-{rank}")
    for name, options in create_mismatched_options(model, rank).items():
        attempt(name, **options)
    with torch.no_grad():
        model.model.embed_tokens.weight[9] += rank
    attempt("weights")
    (directory / f"outcomes-{rank}.json").write_text(json.dumps(outcomes))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(os.environ["RANK"]))
