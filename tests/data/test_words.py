"""Reading word lists with `read_words` and `parse_words`."""

import csv
import gzip
import json

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from geomhooks import GeometryError
from geomhooks.data.words import parse_words, read_words

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
WORDS = ["ocean", "coral reef", "C#", "Café"]


@pytest.fixture
def read_file(tmp_path):
    def read_file(name, content, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_words(tmp_path / name, **options)

    return read_file


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\ufeffocean  \r\ncoral reef\r\n\r\n C#\r\nCafe\u0301"),
        ("a.txt", '# A, "b\n#my list\n;;;\n; c\n\nocean # d, e\ncoral reef\nC#\nCafé\n'),
        ("a.txt", "# a, b\nocean; coral reef;C#; Café;\n"),
        ("a.txt", "ocean\tcoral reef\tC#\tCafé"),
        ("a.txt", "ocean、coral reef、C#、Café"),
        ("a.txt", "- ocean\n* coral reef\n•\tC#\n•Café"),
        ("a.txt", "1. ocean\n2) coral reef\n(3) C#\n4.\tCafé"),
        ("a.txt", "Words:\nocean,\ncoral reef,\nC#,\nCafé"),
        ("a.txt", "| word |\n|---|\n| ocean |\n| coral reef |\n| C# |\n| Café |"),
        ("a.csv", "My list\n\nTERM\nocean\ncoral reef\nC#\nCafé"),
        ("a.csv", "Export;\n#;Word;p\n1;ocean;0,5\n;;\n2;coral reef;1\n3;C#;1\n4;Café;1"),
        ("a.json", json.dumps(WORDS, indent=1)),
        ("a.jsonl", "\n".join(map(json.dumps, WORDS))),
        ("a.txt.gz", gzip.compress("\n".join(WORDS).encode("utf-16"))),
    ],
)
def test_file_layouts_give_same_words(read_file, name, content):
    assert read_file(name, content) == WORDS


def test_workbook_with_index_is_read(tmp_path):
    pd.DataFrame({"Keyword": WORDS}).to_excel(tmp_path / "a.xlsx", startrow=2)
    assert read_words(tmp_path / "a.xlsx") == WORDS


def test_encoding_is_applied(read_file):
    assert read_file("a.txt", "Café".encode("cp1252"), encoding="cp1252") == ["Café"]


def test_header_keeps_ambiguous_entries(read_file):
    content = 'word\n#hashtag\n1. FC Köln\n"Washington, D.C."\nterm\n'
    assert read_file("a.txt", content) == ["#hashtag", "1. FC Köln", "Washington, D.C.", "term"]


@pytest.mark.parametrize("separator", ["\n", ", "])
def test_entries_that_resemble_syntax_are_kept(read_file, separator):
    words = ["law", "term", "-ing", "3.14", "null", "law"]
    assert read_file("a.txt", separator.join(words)) == words


def test_text_header_that_may_be_entry_warns(read_file):
    with pytest.warns(UserWarning, match="'term' is read as the header"):
        assert read_file("a.txt", "term\nlaw") == ["law"]


def test_headerless_table_warns(read_file):
    with pytest.warns(UserWarning, match="line 1, 'ocean', may be a title"):
        assert read_file("a.csv", "\n".join(WORDS)) == WORDS


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", "# comment\n", "no words"),
        ("a.txt", "sea\n#ocean\n", "line 2, '#ocean', may be a comment"),
        ("a.txt", "ocean\n\nsea\nreef\n", "line 1, 'ocean', may be a title"),
        ("a.txt", "Ocean words\nsea\nreef\n", "line 1.*title"),
        ("a.csv", "Animal\ncat\ndog\n", "line 1.*title"),
        ("a.txt", '[\n"sea",\n"reef"\n]', "line 1.*JSON"),
        ("a.csv", "sea,noun\nterm,noun\nlaw,noun", "line 1 has several cells"),
        ("a.csv", "Vocabulary\nword\nsea", "line 2 may be a header"),
        ("a.txt", "Paris\nWashington, D.C.\n", "line 2 has several cells"),
        ("a.txt", "Washington, D.C.; Paris", "line 1 mixes separators"),
        ("a.txt", "- sea\nfish\n- cod\n", "line 2, 'fish', has no bullet"),
        ("a.csv", "name,count\nsea,1\n", "line 1 has several cells"),
        ("a.csv", "id,word,count\n", "line 1 is a header with no words"),
        ("a.csv", "word,term\nsea,reef\n", "several word columns"),
        ("a.csv", "word\nsea, reef\n", "line 2 has an extra cell"),
        ("a.csv", "id,word\n1,sea\n2,\n", "line 3 has ''"),
        ("a.json", '["sea", 3]', "entry 2 has 3"),
        ("a.txt", b"Caf\xe9\n", "encoding="),
        pytest.param("a.txt", "sea\n" * 20_000 + '"', "over 10,000", id="many lines"),
        pytest.param("a.txt", "sea," * 10_001, "over 10,000", id="many cells"),
    ],
)
def test_ambiguous_or_invalid_file_is_refused(read_file, name, content, expected):
    with pytest.raises(GeometryError, match=f"{name}: .*{expected}"):
        read_file(name, content)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.lists(st.from_regex(r"[a-cЯé海]([a-c海 ,;#\"'-]{0,8}[a-c#])?", fullmatch=True), min_size=1),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_written_words_are_read_back(tmp_path_factory, words, separator, encoding):
    path = tmp_path_factory.mktemp("words") / "a.csv"
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=separator).writerows([("id", "word"), *enumerate(words)])
    path.with_suffix(".json").write_text(json.dumps(words), encoding=encoding)
    assert read_words(path) == read_words(path.with_suffix(".json")) == words


def test_parse_words_reads_existing_file(tmp_path):
    (tmp_path / "a,b").write_text("sea\nreef")
    assert parse_words(str(tmp_path / "a,b")) == ["sea", "reef"]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ('#sea, km/h,"a, b"', ["#sea", "km/h", "a, b"]),
        ("node.js,", ["node.js"]),
        ("sea," * 2000, ["sea"] * 2000),
    ],
    ids=["quoted", "final comma", "longer than a path"],
)
def test_parse_words_splits_list(value, expected):
    assert parse_words(value) == expected


@pytest.mark.parametrize("value", ["sea.txt", "sea.tx", "lists/sea", r"C:\sea", "a.csv, b.csv"])
def test_parse_words_refuses_missing_file(value):
    with pytest.raises(GeometryError, match="no such file"):
        parse_words(value)
