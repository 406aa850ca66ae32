"""How often the text verdict is `works` for edits that mean nothing, and for real ones."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import pandas as pd
import torch
from scipy.stats import binomtest

from experiments.benchmarks.timing import Row
from geomhooks import (
    Experiment,
    Guide,
    Intervention,
    RepresentationGeometry,
    Steer,
    builtin_concepts,
    builtin_contexts,
)
from geomhooks.models.loading import load_model
from geomhooks.stats.bootstrap import create_rng

MODELS = ("distilbert/distilgpt2", "EleutherAI/pythia-70m")
# Those whose words are commonest, and so easiest to move by chance.
CONCEPTS = ("gender", "past", "plural", "sentiment")
DRAW_COUNT, PROMPT_COUNT, NEW_TOKENS, SHIFTS = 13, 80, 16, (6, 12)


def generate(model: Any, tokenizer: Any, concepts: dict, shifts: Any, **method: Any) -> Any:
    """With two folds half of the words count, which makes up for the short texts."""
    contexts = builtin_contexts()[1::3][:PROMPT_COUNT]
    settings: Any = {"shifts": shifts, "folds": 2, "matched_effect": 0, "screen": True}
    experiment = Experiment(concepts, contexts, **settings, **method)
    return experiment.generate(model, tokenizer, new_tokens=NEW_TOKENS)


def judge_null_edits(model: Any, tokenizer: Any, hook: type) -> pd.Series:
    """Each vector is the only method of its own copy of a concept, so no correction helps."""
    geometry = RepresentationGeometry.from_hf(model, tokenizer)
    concepts, vectors = {}, {}
    for name, draw in product(CONCEPTS, range(DRAW_COUNT)):
        label, pairs = f"{name} {draw}", geometry.screen(builtin_concepts()[name])[0]
        rng = create_rng(0, "verdict benchmark", hook.__name__, label)
        noise = torch.from_numpy(rng.standard_normal(geometry.basis.d_model))
        # As long under the metric as the concept's own vector.
        whitened = noise / noise.norm() / geometry.concept(pairs).whitened.norm()
        concepts[label], vectors[label] = pairs, geometry.unwhiten(whitened, Intervention)
    edits = {"noise": lambda concept, shift: hook(vectors[concept.name], shift)}
    results = generate(model, tokenizer, concepts, SHIFTS, methods=["noise"], edits=edits)
    return results.recommendations.verdict


def judge_real_edits(model: Any, tokenizer: Any) -> pd.Series:
    """`guide` on each concept, in both directions."""
    concepts = {name: builtin_concepts()[name] for name in CONCEPTS}
    shifts = [sign * shift for sign in (1, -1) for shift in SHIFTS]
    return generate(model, tokenizer, concepts, shifts, methods=["guide"]).recommendations.verdict


def summarize(model_name: str, edit: str, verdicts: pd.Series) -> Row:
    works = int((verdicts == "works").sum())
    low, high = binomtest(works, len(verdicts)).proportion_ci()
    return {
        "model": model_name.split("/")[1],
        "edit": edit,
        "edits": len(verdicts),
        "not confirmed": int((verdicts == "not confirmed").sum()),
        "works": works,
        "works (%)": f"{100 * works / len(verdicts):.0f} [{100 * low:.0f}, {100 * high:.0f}]",
    }


def rows() -> Iterator[Row]:
    for name in MODELS:
        model, tokenizer = load_model(name, None, "auto", "float32")
        yield summarize(name, "`guide` on the concept", judge_real_edits(model, tokenizer))
        for hook in (Steer, Guide):
            verdicts = judge_null_edits(model, tokenizer, hook)
            yield summarize(name, f"a random vector in `{hook.__name__}`", verdicts)
