"""Token lookup for each kind of space handling in tokenizers."""

import pytest
from tokenizers import processors

from geomhooks import GeometryError, RepresentationGeometry
from tests import tiny


@pytest.fixture(params=["byte-level", "metaspace", "prepending"])
def geometry_and_backend(request):
    tokenizer = tiny.tokenizer(request.param)
    backend = tokenizer.backend_tokenizer
    backend.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    tokenizer(["a", "a cat"], padding="max_length", max_length=9)  # Leaves padding enabled.
    return RepresentationGeometry.fit(tiny.unembedding(8, tiny.VOCAB), tokenizer=tokenizer), backend


def test_token_id_matches_decoded_text(geometry_and_backend):
    geometry, backend = geometry_and_backend
    assert backend.id_to_token(geometry.token_id(" queen")) in ("Ġqueen", "▁queen")
    assert backend.id_to_token(geometry.token_id("a")) == "a"
    assert geometry.token_id("a") != geometry.token_id(" a")
    assert geometry.spell(geometry.token_id(" a")) == " a"
    assert geometry.token_id("</s>") == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dogs", "' dogs' is one"),
        (" g", "'g' is one"),
        (" king queen", r"encodes as \[.*' king', ' queen'\]"),
        ("z", "<unk>"),
        ("<unk>", "not one known token"),
        ("", "not one known token"),
        ("Ġking", "not one known token"),
    ],
)
def test_non_token_error_shows_tokenization(geometry_and_backend, text, message):
    with pytest.raises(GeometryError, match=message):
        geometry_and_backend[0].token_id(text)
