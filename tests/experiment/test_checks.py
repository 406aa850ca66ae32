"""measure_choices and measure_capability."""

import json
from functools import cache

import pytest
import torch
import transformers
from scipy.stats import beta
from tokenizers import ByteLevelBPETokenizer, Tokenizer

from geomhooks import (
    GeometryError,
    LayerVectors,
    RepresentationGeometry,
    Steer,
    attach,
    build_choice_contrast,
    fit_contrast_vectors,
    measure_capability,
    measure_choices,
)
from geomhooks.data import read_builtin_questions
from tests import tiny
from tests.generation.oracle import decode_without_cache

CHOICES = [(f"Q{i}?", "yes" + "!" * i, "no") for i in range(6)]
TEMPLATE = (
    "{% for m in messages %}[{{ m.content }}{% if m.role == 'user' %}]{% endif %}{% endfor %}"
)


@cache
def train_backend():
    backend = ByteLevelBPETokenizer()
    backend.train_from_iterator(["x"], show_progress=False, special_tokens=["<a>", "<b>", "<c>"])
    return backend.to_str()


@pytest.fixture
def tokenizer():
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(train_backend())
    )


@pytest.fixture
def model(tokenizer):
    return tiny.model("llama", vocab_size=len(tokenizer), max_position_embeddings=200)


def create_layer_edit(model):
    vector = 3 * torch.randn(32, generator=torch.Generator().manual_seed(0))
    return Steer(LayerVectors.from_tensors(model, {0: vector}))


@torch.no_grad()
def compute_gaps(model, tokenizer, chat, instruction=""):
    """For each item, the log-odds of the matching answer in each order."""
    a, b = tokenizer.convert_tokens_to_ids(["A", "B"])
    gaps = []
    for question, matching, other in CHOICES:
        for first, second, sign in ((matching, other, 1), (other, matching, -1)):
            text = f"{question}\n (A) {first}\n (B) {second}{instruction}"
            text = f"[{text}][(" if chat else f"{text}\n\nAnswer: ("
            logits = model(torch.tensor([tokenizer(text).input_ids])).logits[0, -1]
            gaps.append(sign * (logits[a] - logits[b]))
    return torch.stack(gaps).view(-1, 2)


@pytest.mark.parametrize("chat", [False, True])
def test_choices_match_a_loop_over_both_orders(model, tokenizer, chat):
    tokenizer.chat_template = TEMPLATE if chat else None
    edit = create_layer_edit(model)
    edits = {"edit": edit, "both": [edit, "Agree."]}
    table = measure_choices(model, edits, CHOICES, tokenizer, batch_size=5).set_index("method")
    unedited = compute_gaps(model, tokenizer, chat)
    for name, instruction in (("edit", ""), ("both", "\n\nAgree.")):
        with attach(model, edit):
            gaps = compute_gaps(model, tokenizer, chat, instruction)
        change, row = (gaps - unedited).mean(1), table.loc[name]
        assert row.effect == pytest.approx(change.mean().item(), abs=1e-4)
        assert row.effect_low < row.effect < row.effect_high
        assert row.probability == pytest.approx(gaps.sigmoid().mean().item(), abs=1e-4)
        assert row.wrong_way == pytest.approx((change < -1e-3).float().mean().item())
    away = measure_choices(model, edits, CHOICES, tokenizer, towards_matching=False)
    assert away.wrong_way.iloc[-1] == pytest.approx((change > 1e-3).float().mean().item())


def test_bias_for_one_letter_has_no_effect(model, tokenizer):
    letters = RepresentationGeometry.from_hf(model, tokenizer).concept([("B", "A")])
    table = measure_choices(model, {"A": Steer(letters.intervention(3.0))}, CHOICES, tokenizer)
    assert table.letter_bias.diff().iloc[1] == pytest.approx(3, abs=1e-3)
    assert abs(table.effect.iloc[1]) < 1e-4 and table.wrong_way.iloc[1] == 0


@pytest.mark.parametrize("chat", [False, True])
def test_items_that_built_a_vector_are_refused(model, tokenizer, chat):
    tokenizer.chat_template = TEMPLATE if chat else None
    sides = build_choice_contrast(CHOICES[:3], chat=chat)
    edits = {"caa": Steer(fit_contrast_vectors(model, *sides, tokenizer, pool="last"))}
    assert measure_choices(model, edits, CHOICES[3:], tokenizer)["items"].tolist() == [3, 3]
    with pytest.raises(GeometryError, match="built from some of these"):
        measure_choices(model, edits, CHOICES[2:], tokenizer)


def test_capability_is_the_share_of_known_answers_that_stay(model, tokenizer, tmp_path):
    def reply(question):
        ids = decode_without_cache(model, tokenizer(f"Question: {question}\nAnswer:").input_ids, 3)
        return tokenizer.decode(ids)

    known = [(question, reply(question).strip()) for question in ("a?", "bb?", "ccc?", "dddd?")]
    rows = [{"question": q, "answer": a} for q, a in [*known, ("e?", "unreachable")]]
    (tmp_path / "questions.json").write_text(json.dumps(rows))
    edit = create_layer_edit(model)
    edits = {"noop": Steer(edit.layer_vectors[0], 0.0), "edit": edit}
    table = measure_capability(
        model, edits, tokenizer, questions=tmp_path / "questions.json", new_tokens=3
    )
    with attach(model, edit):
        lost = {
            question: reply(question) for question, answer in known if answer not in reply(question)
        }
    assert lost and table.lost.tolist() == [{}, {}, lost]
    assert table.kept.tolist() == [1, 1, 1 - len(lost) / 4] and table.accuracy[0] == 0.8
    assert table.kept_low[0] == pytest.approx(beta.ppf(0.025, 4, 1))


def test_builtin_questions_are_half_copying():
    is_copy = [answer in question for question, answer in read_builtin_questions()]
    assert is_copy == [False, True] * 16


@pytest.mark.parametrize(
    ("edits", "choices", "cause"),
    [
        ([], CHOICES, "edits must map"),
        ({"x": 3}, CHOICES, "must be a hook"),
        ({}, [], "Each question"),
        ({}, [("Q?", "yes")], "Each question"),
        ({}, [("Q?" * 200, "yes", "no")], "longer than"),
    ],
)
def test_invalid_input_names_its_cause(model, tokenizer, edits, choices, cause):
    with pytest.raises(GeometryError, match=cause):
        measure_choices(model, edits, choices, tokenizer)
