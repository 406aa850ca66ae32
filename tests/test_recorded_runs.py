"""Seeded runs against the tables that they gave earlier, so that no number changes unnoticed.

After an intended change, `python -m tests.test_recorded_runs` records them again. The models are
in float64, so that another processor samples the same texts.
"""

from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import pytest
import torch
import transformers

import geomhooks as gh
from geomhooks.models.synthetic import planted
from tests import tiny

DIRECTORY = Path(__file__).parent / "stored" / "recorded-runs"
METHODS = "unedited noop metric raw random shuffled rotated clamp guide expanded swap"
NEXT_TOKEN_TABLES = "summary matched concepts matrix pairs quadruples cosines examples methods"
TEXT_TABLES = "texts text_summary recommendations"
LABEL_COLUMNS = {"concept", "method", "objective", "measured", "token", "text", "verdict"}


def load_model():
    bridge, concepts, contexts = planted()
    model = transformers.LlamaForCausalLM(bridge.original_model.config).double().eval()
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(0.2 * torch.randn(parameter.shape, generator=generator))
        model.model.norm.weight.add_(1)
        model.lm_head.weight.copy_(bridge.W_U.T)
    return model, bridge.tokenizer, concepts, contexts


def create_layer_edit(model):
    @contextmanager
    def edit(concept, shift):
        vector = shift * concept.intervention(shift=1.0).raw
        with model.model.layers[0].register_forward_hook(lambda _, args, output: output + vector):
            yield

    return edit


def get_tables(results, names):
    return {name: getattr(results, name) for name in names.split()}


def run_next_token():
    model, tokenizer, concepts, contexts = load_model()
    experiment = gh.Experiment(
        {name: concepts[name][:12] for name in ("gender", "plural")},
        contexts[:24],
        methods=METHODS.split(),
        shifts=[-1, 4],
        folds=2,
        edits={
            "layer": create_layer_edit(model),
            "both": lambda c, s: [gh.Steer(c.intervention(s)), gh.Guide(c.intervention(s))],
            "gated": lambda c, s: gh.Steer(c.intervention(s), where=c.below(0)),
        },
        quadruples={"gender": [(" bapo", " bapa", " bapos", " bapas")]},
    )
    return get_tables(experiment.run(model, tokenizer), NEXT_TOKEN_TABLES)


def run_generation():
    model, tokenizer, concepts, contexts = load_model()
    geometry = gh.RepresentationGeometry.from_hf(model, tokenizer)
    h = gh.activations(model, geometry, contexts[100:120], tokenizer, pool="mean")
    experiment = gh.Experiment(
        {"plural": concepts["plural"], "halves": geometry.contrast(h[:10], h[10:])},
        contexts[:40],
        shifts=[2, 8],
        folds=2,
        draws=1,
        edits={"layer": create_layer_edit(model)},
    )
    scorers = {"s_count": lambda texts: [text.count("s") for text in texts]}
    results = experiment.generate(model, tokenizer, new_tokens=6, scorers=scorers, effect="s_count")
    return get_tables(results, TEXT_TABLES)


def run_analysis():
    model, tokenizer, concepts, contexts = load_model()
    geometry = gh.RepresentationGeometry.from_hf(model, tokenizer)
    plural = geometry.concept(concepts["plural"][:3], "plural")
    h = gh.activations(model, geometry, contexts[:40], tokenizer)
    record = gh.Record(plural)
    with gh.attach(model, gh.Guide(plural.intervention(8.0)), gh.Clamp(plural, 1.0, 0.5), record):
        model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=8, do_sample=False)

    loader = transformers.AutoModelForSequenceClassification
    classifier = tiny.model("llama", loader=loader, num_labels=3).double()
    arguments = (classifier, gh.MultiObjectiveGeometry.from_hf(classifier))
    texts = torch.randint(4, tiny.VOCAB, (24, 5), generator=torch.Generator().manual_seed(0))
    return {
        "separation": gh.separation(geometry, [plural], h[:20], h[20:]),
        "expanded": pd.DataFrame(geometry.expand(plural).table()).score.describe().to_frame(),
        "record": record.frame(),
        "score_correlation": gh.score_correlation(*arguments, texts.tolist(), None),
        "push_effects": gh.push_effects(*arguments, texts.tolist(), None, probability="softmax"),
    }


RUNS = (run_next_token, run_generation, run_analysis)


@pytest.mark.parametrize("run", RUNS)
def test_run_reproduces_recorded_tables(run):
    for name, table in run().items():
        expected = pd.read_parquet(DIRECTORY / f"{name}.parquet")
        assert len(expected) > 0
        pd.testing.assert_frame_equal(
            table[expected.columns], expected, rtol=1e-4, atol=1e-6, check_dtype=False, obj=name
        )


if __name__ == "__main__":
    DIRECTORY.mkdir(exist_ok=True)
    for run in RUNS:
        for name, table in run().items():
            columns = [c for c in table if c in LABEL_COLUMNS or table[c].dtype.kind in "fib"]
            table[columns].to_parquet(DIRECTORY / f"{name}.parquet", compression="zstd")
