import string
from functools import cache

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch.testing import assert_close

from geomhooks import (
    Clamp,
    GeometryError,
    Guide,
    Record,
    RepresentationGeometry,
    Steer,
    Swap,
    WordDirection,
    attach,
)
from tests import tiny

WORDS = ["cat", "dogs", "the queen"]
# What each token of WORDS weighs: a third for each word, shared by the tokens' lengths.
WEIGHTS = {" cat": 1 / 3, " dogs": 1 / 3, " the": 3 / 8 / 3, " queen": 5 / 8 / 3}


@cache
def get_byte_geometry():
    """Its tokenizer encodes any text, as GPT-2's does."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    backend.train_from_iterator(["海洋, a sea море été Paris NASA Golden Gate"] * 5, trainer)
    model = tiny.model("llama", vocab_size=backend.get_vocab_size())
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    return RepresentationGeometry.from_hf(model, tokenizer)


@pytest.mark.parametrize("kind", ["byte-level", "metaspace", "prepending"])
def test_table_shows_mid_sentence_tokens_under_each_kind_of_tokenizer(kind):
    geometry = RepresentationGeometry.from_hf(tiny.model("llama"), tiny.tokenizer(kind))
    concept = geometry.concept_from_words(["cat", "King", " Queen", "the  woman", "cat "])
    assert {row.word: row.tokens for row in concept.table()} == {
        "cat": (" cat",),
        "King": (" King", " king"),
        " Queen": (" Queen",),
        "the  woman": (" the", " woman"),
    }


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("SEA", (" sea",)),
        ("paris", (" Paris",)),
        ("NASA", (" NASA",)),
        ("golden gate", (" Golden", " Gate")),
        ("seas", (" sea", "s")),
        ("Море", (" море",)),
        ("e\u0301te\u0301", (" été",)),
        ("海洋", ("海洋",)),
        ("42", ("4", "2")),
    ],
)
def test_word_becomes_its_shortest_spelling(word, expected):
    (row,) = get_byte_geometry().concept_from_words(word).table()
    assert row.tokens == expected


def test_table_marks_words_that_split_inside_characters():
    table = get_byte_geometry().concept_from_words(["🌊", "바다", "海洋", "sea"]).table()
    assert [row.verdict == "bytes" for row in table] == [True, True, False, False]


words = st.text(string.ascii_letters + "éж海🌊'-7", min_size=1, max_size=8)


@given(st.lists(words, min_size=1, max_size=6))
def test_any_words_give_unit_shift_whatever_their_order_and_repeats(words):
    geometry = get_byte_geometry()
    concept, repeated = map(geometry.concept_from_words, (words, words[::-1] * 2))
    assert_close(repeated.measurement.raw, concept.measurement.raw)
    assert concept.measurement @ concept.intervention(1.0) == pytest.approx(1.0)


def test_hundreds_of_words_come_from_any_iterable():
    words = (a + b for a in string.ascii_lowercase for b in string.ascii_lowercase)
    assert len(get_byte_geometry().concept_from_words(words, "all").table()) == 26 * 26


def test_reading_is_centred_logit_and_dual_goes_through_covariance():
    model = tiny.model("phi")  # Its head has a bias.
    tokenizer = tiny.tokenizer()
    population = list(range(4, len(tokenizer)))
    geometry = RepresentationGeometry.from_hf(model, tokenizer, tokens=population)
    concept, h = geometry.concept_from_words(WORDS), torch.randn(3, 32).double()
    head = model.lm_head.double().requires_grad_(False)

    def centre(rows):
        mean = sum(weight * rows[geometry.token_id(text)] for text, weight in WEIGHTS.items())
        return mean - rows[population].mean(0)

    assert_close(concept.read(h), centre(head(h).T))
    covariance = head.weight[population].T.cov(correction=0)
    assert_close(covariance @ concept.intervention().raw, centre(head.weight))


def test_concept_works_in_every_hook_and_in_hold(llama):
    concept = llama.geometry.concept_from_words(WORDS)

    def read(*hooks):
        reader = Record(concept, llama.gender)
        with attach(llama.model, *hooks, reader):
            llama.logits()
        return reader.values[0][0].T

    unedited = read()
    for hook, shifts in [
        (Steer(concept.intervention(2.0, hold=[llama.gender])), [[2.0], [0.0]]),
        (Steer(llama.gender.intervention(2.0, hold=[concept])), [[0.0], [2.0]]),
    ]:
        assert_close(read(hook), unedited + torch.tensor(shifts), atol=1e-4, rtol=0)
    assert (read(Clamp(concept, 3.0))[0] - 3).abs().max() < 1e-4
    with attach(llama.model, Guide(concept.intervention(12.0))):
        guided = llama.logits()
    change = (guided - llama.logits())[..., list(concept.measurement.tokens)]
    assert change.min() >= 0 and change.max() > 0.1


def test_concept_round_trips_and_is_labelled(tmp_path):
    concept = get_byte_geometry().concept_from_words(["sea", "海洋", "<b>🌊"])
    concept.save(tmp_path / "file")
    loaded = WordDirection.load(tmp_path / "file")
    assert (loaded.table(), loaded.token_ids) == (concept.table(), concept.token_ids)
    assert torch.equal(loaded.intervention(2.0).raw, concept.intervention(2.0).raw)
    assert loaded.dual.metric_derived and loaded.dual.tokens == concept.measurement.tokens
    assert "not counterfactual" in repr(loaded) and "not a counterfactual" in loaded._repr_html_()
    assert "&lt;b&gt;" in loaded._repr_html_()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "from 1 to"),
        (["cat"] * 10_001, "from 1 to"),
        (["cat", " "], r"words\[1\]"),
        (tiny.GENDER, r"words\[0\]"),
        (None, r"words\[0\]"),
        ("cat,dog", "Pass a list"),
        (["cat", "海"], "no tokens for the word '海'"),
    ],
)
def test_invalid_words_are_refused(words, message):
    geometry = RepresentationGeometry.from_hf(tiny.model("llama"), tiny.tokenizer())
    with pytest.raises(GeometryError, match=message):
        geometry.concept_from_words(words)


def test_words_are_refused_where_pairs_or_tokenizer_are_needed(geometry):
    with pytest.raises(GeometryError, match="tokenizer"):
        geometry.concept_from_words("cat")
    geometry = get_byte_geometry()
    concept = geometry.concept_from_words(["sea", "Paris"])
    for call in (
        lambda: geometry.concept(["sea", "Paris"]),
        lambda: geometry.concept([(" sea", " Golden Gate")]),
        lambda: geometry.expand(concept),
        lambda: Swap(concept, 1.0),
    ):
        with pytest.raises(GeometryError):
            call()
