"""The steering benchmark's own machinery, against independent oracles."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import chisquare
from transformers import TopPLogitsWarper

from experiments.guide import tasks
from experiments.steering import chat, protocol, sampling, scores, tuning
from experiments.steering.decoding import Batch
from experiments.steering.judges import FLUENCY, Judges
from experiments.steering.loading import load
from experiments.steering.methods import GUIDE, STEER, Condition, Subject
from geomhooks import Guide, Steer, attach, builtin_concepts


def texts(tokens, log_odds=1.0, nats=3.0):
    columns = {"log_odds": log_odds, "nats": nats, "judged_tokens": 1}
    return pd.DataFrame({"tokens": list(map(np.array, tokens))}).assign(**columns)


def test_sampling_follows_the_nucleus_of_transformers():
    logits = torch.randn(12, generator=torch.Generator().manual_seed(0))
    expected = TopPLogitsWarper(sampling.TOP_P)(None, logits[None].double())[0].softmax(0).numpy()
    counts = np.bincount([sampling.sample(logits, "a", step) for step in range(4000)], minlength=12)
    assert 0 in expected
    assert np.array_equal(counts > 0, expected > 0)
    assert chisquare(counts[counts > 0], 4000 * expected[expected > 0]).pvalue > 0.01


def test_fluency_is_pooled_over_texts():
    found = scores.fluency(texts([[1, 2, 1, 2], [1, 2, 3], [4]], nats=[1.0, 2.0, 6.0]))
    assert found == pytest.approx((np.exp(3), 2 / 8, 3 / 5))


def test_a_repeated_passage_is_found_though_it_is_no_loop():
    passage = list(range(chat.PASSAGE))
    assert chat.repeats_a_passage([*passage, 99, *passage])
    assert not chat.repeats_a_passage([*passage, 99, *passage[:-1]])


@pytest.mark.parametrize("start", [5, 7.5, 14])
@pytest.mark.parametrize("target", [1, -1])
def test_the_search_finds_the_strongest_strength_within_the_limits(start, target):
    class Planted:
        """Diversity is always at its aim, and perplexity reaches its own at a strength of 8."""

        def texts(self, _, condition):
            size = abs(condition.strength)
            if size == 0:
                return texts([[row] * 3 for row in range(100)])
            tokens = [[row % 91, row % 91] for row in range(200)]
            nats = 3 + np.log(tuning.AIMS.perplexity) + np.log(size / 8)
            return texts(tokens, np.sign(condition.strength) * np.log(size), nats)

    found = tuning.Search(Planted(), target).limit(Condition(STEER, target * start))
    assert found.condition.strength == pytest.approx(target * 8, abs=0.02)
    assert found.condition.temperature == 1
    assert found.log_odds == pytest.approx(np.log(8))


@pytest.mark.reference
def test_no_reported_prompt_was_set_aside_for_tuning(reference):
    set_aside = set(protocol.Prompts("neutral", 0, protocol.SET_ASIDE).read(reference))
    assert set(protocol.TUNING_PROMPTS.read(reference)) < set_aside
    assert tasks.FIRST_PROMPT + 12 * tasks.PROMPT_COUNT <= protocol.SET_ASIDE
    prompts = set(protocol.REPORTED_PROMPTS.read(reference))
    assert len(prompts) == 500
    assert not prompts & set_aside


@pytest.mark.pretrained
@pytest.mark.parametrize(("method", "hook"), [(GUIDE, Guide), (STEER, Steer)])
def test_the_benchmark_writes_what_generate_does_with_the_hook_attached(method, hook):
    subject = Subject("distilbert/distilgpt2")
    model, tokenizer, geometry = subject.model, subject.tokenizer, subject.geometry
    prompts = ["Today the", "The new bridge over the river is", "We thought that it"]
    batch = Batch(model, tokenizer, prompts, 12)
    unedited = batch.continuations(subject.processor(Condition()), greedy=True)
    ours = batch.continuations(subject.processor(Condition(method, -15)), greedy=True)

    concept = geometry.concept(geometry.screen(builtin_concepts()["sentiment"])[0])
    inputs = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
    with attach(model, hook(concept.intervention(-15))):
        theirs = model.generate(**inputs, max_new_tokens=12, do_sample=False)
    assert ours == theirs[:, -12:].tolist() != unedited


@pytest.mark.pretrained
def test_the_fluency_judge_gives_the_loss_of_transformers():
    prompts, continuations = ["It was", "On the last day of the year"], [" a fine day.", " we left"]
    model, tokenizer = load(FLUENCY)
    with torch.no_grad():
        found = Judges().compute_surprisal(prompts, continuations)
        for prompt, text, (nats, count) in zip(prompts, continuations, found, strict=True):
            tokens = tokenizer(prompt + text, return_tensors="pt").input_ids
            labels = tokens.clone()
            labels[:, : len(tokenizer.encode(prompt))] = -100
            assert nats / count == pytest.approx(model(tokens, labels=labels).loss.item(), abs=1e-3)
