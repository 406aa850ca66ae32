"""Longrope changes its frequencies for a whole batch when the longest row passes a threshold."""

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from geomhooks import RepresentationGeometry, activations
from geomhooks.models.scorers import ClassifierScorer, PerplexityScorer
from tests import tiny
from tests.generation.common import applied, edits, experiment, ids, prompt_ids
from tests.generation.oracle import decode_without_cache

THRESHOLD = 8
CONTEXTS = [list(range(10 + length, 10 + 2 * length)) for length in (2, 3, 6, 7, 8, 9, 12)]
TEXTS = ["a cat saw a dog", "so the king saw a queen so he saw a cat so she saw a dog"]


def build_model(**options):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
    return tiny.model(
        "phi3", original_max_position_embeddings=THRESHOLD, rope_parameters=rope, **options
    )


def test_activations_do_not_depend_on_batch():
    model = build_model()
    actual = activations(model, RepresentationGeometry.from_hf(model), CONTEXTS).raw
    expected = [model.model(torch.tensor([row])).last_hidden_state[0, -1] for row in CONTEXTS]
    torch.testing.assert_close(actual, torch.stack(expected).double(), atol=1e-4, rtol=0)


def test_generated_texts_do_not_depend_on_batch():
    model = build_model()
    design = experiment(CONTEXTS, edits=edits(model, ["trunk"]))
    for row in design.generate(model, new_tokens=5, temperature=0).texts.itertuples():
        with applied(model, row.method, row.shift):
            assert ids(row) == decode_without_cache(model, prompt_ids(row), 5, eos_ids={2})


def test_judge_does_not_depend_on_batch():
    judge = PerplexityScorer((build_model(), tiny.tokenizer()), torch.device("cpu"))
    texts = [("", text) for text in TEXTS]
    expected = [judge.compute_surprisal([text], 1)[0].nats for text in texts]
    assert [result.nats for result in judge.compute_surprisal(texts, 2)] == pytest.approx(
        expected, abs=1e-4
    )


def test_classifier_does_not_depend_on_batch(tmp_path):
    for part in (build_model(loader=AutoModelForSequenceClassification), tiny.tokenizer()):
        part.save_pretrained(tmp_path)
    classifier = ClassifierScorer(str(tmp_path), torch.device("cpu"))
    assert classifier(TEXTS) == pytest.approx([classifier([text])[0] for text in TEXTS], abs=1e-5)
