"""calibrate_steering and suggest_words."""

import warnings

import pytest
import torch

from geomhooks import (
    GeometryError,
    RepresentationGeometry,
    Steer,
    activations,
    attach,
    calibrate_steering,
    suggest_words,
)
from geomhooks.models.decoding import Decoder, compute_surprisal
from geomhooks.models.loading import load_model
from geomhooks.models.sites import HeadAdapter
from tests import tiny
from tests.hooks.layered import DeepRig

pytestmark = pytest.mark.filterwarnings("ignore:No edit for")


def calibrate(rig, words="cat", **options):
    concept = rig.geometry.concept_from_words(words)
    return calibrate_steering(rig.model, concept, **{"prompts": tiny.TEXTS} | options)


def test_choice_is_repeatable_and_leaves_the_model_alone(backend):
    rig = DeepRig(backend=backend)
    hooks, rng_state = tiny.hooks_of(rig.model), torch.get_rng_state()
    first, second, other = calibrate(rig), calibrate(rig), calibrate(rig, seed=1)
    assert first.table() == second.table() != other.table()
    assert {trial.edit for trial in first.table()} == {"layers", "head", "both"}
    assert tiny.hooks_of(rig.model) == hooks and torch.equal(torch.get_rng_state(), rng_state)


@pytest.mark.parametrize("suppress", [False, True])
def test_result_writes_the_text_of_the_trial_that_was_chosen(suppress):
    rig = DeepRig()
    edit = calibrate(rig, ["cat", "dog"], temperature=0, suppress=suppress)
    trials = [trial for trial in edit.table() if trial.fluent >= 0.75] or edit.table()
    chosen = next(t for t in trials if t.score >= 0.9 * max(trial.score for trial in trials))
    with attach(rig.model, edit):
        reply = rig.generate(rig.batch(["a cat"])[0], n=40)[0].tolist()
    reply = reply[: reply.index(2)] if 2 in reply else reply
    assert chosen.example == rig.geometry.spell(*reply)[:100]


def test_failure_is_reported():
    rig = DeepRig()
    with torch.no_grad():  # Every reply is now one repeated token.
        rig.model.lm_head.bias = torch.nn.Parameter(1e4 * (torch.arange(tiny.VOCAB) == 50))
    concept = RepresentationGeometry.from_hf(rig.model, rig.tokenizer).concept_from_words("cat")
    with pytest.warns(UserWarning, match="No edit for 'cat' worked"):
        assert not calibrate_steering(rig.model, concept, prompts=tiny.TEXTS).works


def test_suppression_of_what_never_appears_is_no_success():
    rig = DeepRig()
    with torch.no_grad():
        rig.model.lm_head.bias = torch.nn.Parameter(-1e4 * (torch.arange(tiny.VOCAB) < 60))
    concept = RepresentationGeometry.from_hf(rig.model, rig.tokenizer).concept_from_words("woman")
    with pytest.warns(UserWarning, match="prompts that bring the concept up"):
        assert not calibrate_steering(rig.model, concept, suppress=True, prompts=tiny.TEXTS).works


@pytest.mark.parametrize("kind", ["pairs", "contrast"])
def test_other_concepts_raise_their_hi_side(kind):
    rig = DeepRig()
    h = activations(rig.model, rig.geometry, [*tiny.TEXTS, "she saw"], rig.tokenizer)
    concept = rig.gender if kind == "pairs" else rig.geometry.contrast(h[:2], h[2:])
    edit = calibrate_steering(rig.model, concept, rig.tokenizer, prompts=tiny.TEXTS[:2])
    assert edit.token_weights[rig.geometry.logit_bias(concept.dual).argmax()] == 1
    assert edit.token_weights.count_nonzero() < tiny.VOCAB / 2


@pytest.mark.parametrize("name", ["llama", "gpt2", "mamba"])
def test_branched_prompts_get_the_surprisal_of_whole_texts(name):
    model = tiny.model(name)
    prompts = [[1, 9, 14], [1, 25, 8]] if name == "mamba" else [[1, 9, 14, 7], [5]]
    parents, replies = [1, 0, 1], [[4, 5, 6], [7], [8, 9]]
    actual = compute_surprisal(HeadAdapter(model), prompts, parents, replies)
    for parent, reply, nats in zip(parents, replies, actual, strict=True):
        logits = model(torch.tensor([prompts[parent] + reply])).logits[0, -len(reply) - 1 : -1]
        expected = -logits.log_softmax(1)[range(len(reply)), reply]
        torch.testing.assert_close(nats, expected, atol=1e-4, rtol=0)


def test_recurrent_model_is_calibrated():
    model = tiny.model("mamba")
    concept = RepresentationGeometry.from_hf(model, tiny.tokenizer()).concept_from_words("cat")
    edit = calibrate_steering(model, concept, prompts=["a cat", "he saw a"], temperature=0)
    with attach(model, edit):
        (cached,) = Decoder(HeadAdapter(model), [[5, 6]], 8).generate(8, set())
        (uncached,) = Decoder(HeadAdapter(model), [[5, 6]], 8, use_cache=False).generate(8, set())
    assert cached == uncached


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"prompts": ["a cat"]}, "from 2 to 256"),
        ({"prompts": ["a cat"] * 10**6}, "from 2 to 256"),
        ({"temperature": -1}, "temperature"),
        ({"chat": True}, "no chat template"),
        ({"layers": 9}, "4 blocks"),
    ],
)
def test_invalid_options_name_their_cause(options, cause):
    with pytest.raises(GeometryError, match=cause):
        calibrate(DeepRig(), **options)


def test_attached_edit_and_wrong_concept_are_refused():
    rig = DeepRig()
    with attach(rig.model, Steer(rig.gender.dual)), pytest.raises(GeometryError, match="attached"):
        calibrate(rig)
    with pytest.raises(GeometryError, match="calibrate_steering"):
        calibrate_steering(rig.model, ["cat"])
    with pytest.raises(GeometryError, match="description must"):
        suggest_words(rig.model, " ", rig.tokenizer)


@pytest.mark.pretrained
def test_real_model_mentions_a_name_and_avoids_a_word():
    model, tokenizer = load_model("HuggingFaceTB/SmolLM2-135M-Instruct", None, "cpu", "float32")
    geometry = RepresentationGeometry.from_hf(model, tokenizer)

    def reply(request):
        messages = [{"role": "user", "content": request}]
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        ids = model.generate(**inputs, max_new_tokens=40)
        return tokenizer.decode(ids[0, inputs.input_ids.shape[1] :])

    with warnings.catch_warnings(action="error", category=UserWarning):
        name = calibrate_steering(model, geometry.concept_from_words("Sherlock Holmes"), tokenizer)
        dog = geometry.concept_from_words(["dog", "puppy"])
        no_dogs = calibrate_steering(model, dog, tokenizer, suppress=True)
    with attach(model, name):
        text = reply("How do I save money?")
    assert 1 <= text.count("Sherlock Holmes") <= 3 and "money" in text
    requests = ["How do I train a dog?", "How do I save money?"]
    unedited = list(map(reply, requests))
    no_dogs.strength = 3  # The request has the word, and the model copies it with confidence.
    with attach(model, no_dogs):
        pets, money = map(reply, requests)
    assert "dog" in unedited[0].lower() and "dog" not in pets.lower() and money == unedited[1]
    assert "waves" in suggest_words(model, "the ocean", tokenizer)
