"""With mistral-common installed, AutoTokenizer returns a MistralCommonBackend."""

import base64
import json

import pytest
from mistral_common.tokens.tokenizers.tekken import Tekkenizer
from transformers import AutoTokenizer

from geomhooks import Experiment, RepresentationGeometry, activations
from tests import tiny
from tests.models import variants

SPECIAL_TOKEN_COUNT = 20


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """A tiny Mistral with a tekken.json and no other tokenizer file."""
    words = [word.encode() for pair in tiny.GENDER for word in pair]
    pieces = [bytes([byte]) for byte in range(256)]
    pieces += dict.fromkeys(word[:end] for word in words for end in range(2, len(word) + 1))
    tekken = {
        "config": {
            "pattern": r" ?\p{L}+|\s+|[^\s\p{L}]+",
            "num_vocab_tokens": len(pieces),
            "default_vocab_size": SPECIAL_TOKEN_COUNT + len(pieces),
            "default_num_special_tokens": SPECIAL_TOKEN_COUNT,
            "version": "v3",
        },
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(piece).decode(), "token_str": None}
            for rank, piece in enumerate(pieces)
        ],
    }
    directory = tmp_path_factory.mktemp("mistral")
    tiny.model("mistral", vocab_size=SPECIAL_TOKEN_COUNT + len(pieces)).save_pretrained(directory)
    (directory / "tekken.json").write_text(json.dumps(tekken))
    return directory


@pytest.fixture(scope="module")
def model_and_tokenizer(directory):
    tokenizer = AutoTokenizer.from_pretrained(directory)
    assert type(tokenizer).__name__ == "MistralCommonBackend"
    return tiny.model("mistral", vocab_size=len(tokenizer)), tokenizer


def test_token_ids_match_tekkenizer(directory, model_and_tokenizer):
    model, tokenizer = model_and_tokenizer
    tekkenizer = Tekkenizer.from_file(directory / "tekken.json")
    pairs = tuple(
        tuple(tekkenizer.encode(word, False, False)[0] for word in p) for p in tiny.GENDER
    )
    geometry = RepresentationGeometry.from_hf(model, tokenizer)
    assert geometry.concept(tiny.GENDER).pairs == pairs
    assert RepresentationGeometry.from_checkpoint(directory).concept(tiny.GENDER).pairs == pairs
    texts = [*tiny.TEXTS, "naïve 王 🙂\n"]
    rows = [tekkenizer.encode(text, bos=True, eos=False) for text in texts]
    from_texts = activations(model, geometry, texts, tokenizer)
    assert from_texts.raw.equal(activations(model, geometry, rows).raw)


def test_experiment_uses_mistral_chat_format(model_and_tokenizer):
    model, tokenizer = model_and_tokenizer
    experiment = Experiment(
        {"g": tiny.GENDER}, tiny.TEXTS, methods=["metric"], shifts=[2], chat=True
    )
    results = experiment.generate(model, tokenizer, new_tokens=2, judge=model_and_tokenizer)
    assert results.manifest["contexts"]["prepended_ids"] == tokenizer.convert_tokens_to_ids(
        ["<s>", "[INST]"]
    )


@pytest.mark.parametrize("is_chat", [False, True])
def test_steer_command_uses_mistral_token_ids(directory, model_and_tokenizer, tmp_path, is_chat):
    model, tokenizer = model_and_tokenizer
    if is_chat:
        message = {"role": "user", "content": tiny.TEXTS[0]}
        ids = tokenizer.apply_chat_template([message], return_tensors="pt").input_ids
    else:
        ids = tokenizer(tiny.TEXTS[:1], return_tensors="pt").input_ids
    unedited, _ = variants.steer_command(directory, tmp_path, *["--chat"] * is_chat)["shifts"]
    expected = model(ids).logits[0, -1].softmax(0).max().item()
    assert unedited["top"][0]["probability"] == pytest.approx(expected, abs=1e-5)
