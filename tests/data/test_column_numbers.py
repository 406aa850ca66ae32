"""Selecting a context table's column by number."""

import pytest

from geomhooks import GeometryError, read_contexts

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
TEXTS = ["The soup was hot.", "We left early.", "The menu is new.", "The bread was stale."]
REVIEWS = "".join(f"{i}\t0.{i}\t{text}\n" for i, text in enumerate(TEXTS, 1))
LABELS = "".join(f"{text}\t{i % 2}\n" for i, text in enumerate(TEXTS, 1))


@pytest.fixture
def read_table(tmp_path):
    def read_table(content, column, header=None):
        (tmp_path / "table.tsv").write_text(content)
        return list(read_contexts(tmp_path / "table.tsv", column=column, header=header))

    return read_table


@pytest.mark.parametrize(
    ("content", "column", "header"),
    [
        (REVIEWS, "3", False),
        (LABELS, "1", False),
        (LABELS.replace("\t1", "\t", 1), "1", False),
        (f"id\tscore\tbody\n{REVIEWS}", "3", True),
        (f"id\tscore\ttext\n{REVIEWS}", "3", None),
        (f"0\t1\t2\n{REVIEWS}", "2", None),
        (f"id\t2023\t2024\n{REVIEWS}", "2024", None),
        (f"id\t0\t1\n{REVIEWS}", "1", True),
    ],
)
def test_numeric_column_selects_texts(read_table, content, column, header):
    assert read_table(content, column, header) == TEXTS


def test_inferred_absence_of_header_warns(read_table):
    with pytest.warns(UserWarning, match="'The soup was hot.' is read as a context"):
        assert read_table(REVIEWS, "3") == TEXTS


def test_header_false_keeps_first_row_with_empty_first_cell(read_table):
    assert read_table(REVIEWS.removeprefix("1"), "3", header=False) == TEXTS


@pytest.mark.parametrize(
    ("content", "column", "header", "expected"),
    [
        (LABELS, "1", None, "both a column number and a cell.*header="),
        (REVIEWS, "4", None, "no column 4.*from 1 to 3"),
        (REVIEWS, "0", False, "no column 0"),
        ("a b\tgood\nc d\tbad\n", "good", False, "no column named 'good'"),
        ("body\tkind\na b\ttext\nc d\ttext\n", "text", None, "columns 'body', 'kind'"),
        ("id\tkind\n1\ttext\n2\timage\n", "text", None, "columns 'id', 'kind'"),
    ],
)
def test_data_cell_is_never_a_column_name(read_table, content, column, header, expected):
    with pytest.raises(GeometryError, match=expected):
        read_table(content, column, header)
