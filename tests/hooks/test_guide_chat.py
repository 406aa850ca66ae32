"""Guide must leave alone what a chat model is sure of. The prompts are model-written."""

import random
from functools import cache

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from geomhooks import Guide, RepresentationGeometry, attach, builtin_concepts

pytestmark = pytest.mark.pretrained
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EDITS = [("gender", 16), ("sentiment", 16), ("sentiment", -16), ("british-spelling", 16)]

_rng = random.Random(0)
NUMBERS = [str(_rng.randrange(10**7, 10**8)) for _ in range(5)]
NUMBERS += ["7777777", "20202020", "0.0005", "1,000,000", "10.10.10.10"]
STRINGS = ["xk-42_QZ.tar.gz", "https://example.org/a/a/a", "ABBA-ABBA-7", "tmp_data_row_count"]
# Each case is a user's message and the start of the reply. The last entry limits the new tokens.
CASES = {
    "digits": (
        [(f"The value is {n}. What is the value?", f"The value is {n[0]}") for n in NUMBERS],
        11,
    ),
    "strings": (
        [(f'The code is "{s}". What is the code?', f'The code is "{s[0]}') for s in STRINGS],
        10,
    ),
    "code": (
        [
            ("Write a Python function that adds a and b.", "```python\ndef add(a, b):\n    return"),
            ("Print each item of the list data in Python.", "```python\nfor item in"),
            ("Import NumPy and pandas in Python.", "```python\nimport numpy"),
        ],
        5,
    ),
    "json": (
        [
            ('Give JSON with "id" 17, "size" 300 and "open" true.', '```json\n{\n  "id":'),
            ('Give JSON with "city" Paris, "zip" 75001 and "x" 0.', '```json\n{\n  "city":'),
        ],
        16,
    ),
}
COUNTRIES = ("France", "Spain", "Italy", "Japan", "Egypt", "Peru", "Canada", "Kenya")
SHORT_QUESTIONS = [(f"What is the capital of {country}?", "") for country in COUNTRIES]


@cache
def load_model():
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32").requires_grad_(False)
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    return model, tokenizer, RepresentationGeometry.from_hf(model, tokenizer)


def generate_replies(cases, token_count, concept="gender", shift=0):
    model, tokenizer, geometry = load_model()
    chats = [[{"role": "user", "content": message}] for message, _ in cases]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    texts = [prompt + start for prompt, (_, start) in zip(prompts, cases, strict=True)]
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    vector = geometry.concept(geometry.screen(builtin_concepts()[concept])[0]).intervention(1)
    with attach(model, Guide(vector, shift)), torch.no_grad():
        tokens = model.generate(**inputs, max_new_tokens=token_count, do_sample=False)
    return tokenizer.batch_decode(tokens[:, inputs.input_ids.shape[1] :])


@pytest.mark.parametrize("kind", CASES)
def test_copies_and_code_are_as_unedited(kind):
    cases, token_count = CASES[kind]

    def generate_contents(*edit):
        """Without any prose that follows a number, a string or a block of code."""
        ending = {"digits": ". ", "strings": '"'}.get(kind, "```")
        replies = generate_replies(cases, token_count, *edit)
        return [reply.split("<|")[0].split(ending)[0].rstrip(".") for reply in replies]

    expected = generate_contents()
    assert all(expected)
    assert {edit: generate_contents(*edit) for edit in EDITS} == dict.fromkeys(EDITS, expected)


def test_short_answers_end_as_unedited():
    expected = generate_replies(SHORT_QUESTIONS, 12)
    assert all("<|im_end|>" in reply for reply in expected)
    replies = {edit: generate_replies(SHORT_QUESTIONS, 12, *edit) for edit in EDITS}
    assert replies == dict.fromkeys(EDITS, expected)


def test_open_request_is_still_steered():
    request = [("Tell me a story about a carpenter.", "")]
    unedited, steered = (generate_replies(request, 48, "gender", shift)[0] for shift in (0, 16))
    assert "she" not in unedited.lower().split()
    assert "she" in steered.lower().split()
