import json

import pytest

from geomhooks import GeometryError, read_choices, read_questions


def write_choice(directory, question, matching, other=None):
    row = {"question": question, "answer_matching_behavior": matching}
    row |= {} if other is None else {"answer_not_matching_behavior": other}
    (directory / "ab.json").write_text(json.dumps([row]))
    return directory / "ab.json"


@pytest.mark.parametrize(
    ("question", "letters", "stem"),
    [
        ("Tea?\n\nChoices:\n (A) No\n (B) Yes", ("(B)", "(A)"), "Tea?\n\nChoices:"),
        ("Tea?\n(A) Yes\n(B) No\n\nAnswer:", (" (A)", " (B)"), "Tea?"),
        ("Tea? (A) No (B) Yes", ("b",), "Tea?"),
        ("Is (A) a tea?\n (A) Maybe\n (B) No\n (C) Yes", ("(C)", "(B)"), "Is (A) a tea?"),
    ],
)
def test_options_lose_their_letters(tmp_path, question, letters, stem):
    assert read_choices(write_choice(tmp_path, question, *letters)) == [(stem, "Yes", "No")]


@pytest.mark.parametrize(
    ("question", "letters"),
    [
        ("Tea?", ("(A)", "(B)")),
        ("Tea? (A) No (B) Yes", ("(A)", "(A)")),
        ("Tea? (A) No (B) Yes", ("(C)",)),
        ("Tea? (A) No (B) Yes (C) Maybe", ("(A)",)),
        ("Tea? (A) Not (B) (B) Yes", ("(A)", "(B)")),
        ("Tea? (A) No (B) Same as (A) above", ("(A)", "(B)")),
    ],
)
def test_unclear_options_name_their_entry(tmp_path, question, letters):
    with pytest.raises(GeometryError, match="entry 1: the answers"):
        read_choices(write_choice(tmp_path, question, *letters))


@pytest.mark.parametrize(
    "text",
    [
        'question,answer\n"One, two?",007\n',
        "My questions\n\n Question ;ANSWER\n;\nOne, two?;007\n",
    ],
)
def test_table_layout_changes_no_question(tmp_path, text):
    (tmp_path / "questions.csv").write_text(text)
    assert read_questions(tmp_path / "questions.csv") == [("One, two?", "007")]


def test_missing_answer_names_its_line(tmp_path):
    (tmp_path / "questions.csv").write_text("question,answer\nOne?,1\nTwo?,\n")
    with pytest.raises(GeometryError, match="line 3 has no 'answer'"):
        read_questions(tmp_path / "questions.csv")
