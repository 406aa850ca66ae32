"""Reading both sides of a contrast with `read_contrast`."""

import json

import pandas as pd
import pytest
from datasets import ClassLabel, Dataset
from hypothesis import given, settings
from hypothesis import strategies as st

from geomhooks import GeometryError
from geomhooks.data.contrast import read_contrast

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
EXPECTED = (["Bad, cold", "Stale"], ["Good"])
COLUMNS = {"text": ["Bad, cold", "Good", "Stale"], "label": [0, 1, 0]}
TEXT_LISTS = st.lists(st.from_regex(r'[a-cé海][a-c ,;|\t\n"#]{0,9}', fullmatch=True), min_size=1)


@pytest.fixture
def read_file(tmp_path):
    def read_file(name, content, **options):
        (tmp_path / name).write_text(content)
        return read_contrast(tmp_path / name, **options)

    return read_file


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.csv", 'text,label\n"Bad, cold",0\nGood,1.0\nStale,0.00e+00', {}),
        ("a.csv", "Export;\n\nLabel;Review\nNO;Bad, cold\n;\nYes;Good\nno ;Stale", {}),
        ("a.csv", 'label, text\n-1, "Bad, cold"\nlabel, text\n+1, Good\n-1, Stale', {}),
        ("a.csv", "text;y\nBad, cold;B\nGood;a\nStale;b", {"label": "Y", "lo": "b", "hi": "A"}),
        ("a.csv", "text;label\nBad, cold;1\nGood;0\nStale;1", {"lo": 1, "hi": 0}),
        ("a.tsv", "Bad, cold\t0\nGood\t1\nStale\t0", {"label": "2", "header": False}),
        ("a.csv", 'Chosen,Rejected\nGood,"Bad, cold"\n,Stale', {}),
        ("a.txt", "sad\tglad\nBad, cold\tGood\nStale", {"lo": "sad", "hi": "glad"}),
        ("a.json", '{"positive": ["Good"], "negative": ["Bad, cold", "Stale"]}', {}),
        ("a.json", pd.DataFrame(COLUMNS).to_json(), {}),
        ("a.json", pd.DataFrame(COLUMNS).to_json(orient="index"), {}),
        ("a.jsonl", '{"lo": "Bad, cold", "hi": "Good"}\n{"LO": "Stale"}', {}),
    ],
)
def test_file_layouts_give_same_contrast(read_file, name, content, options):
    assert read_file(name, content, **options) == EXPECTED


def test_workbook_with_boolean_labels_is_read(tmp_path):
    pd.DataFrame(COLUMNS).astype({"label": bool}).to_excel(tmp_path / "a.xlsx")
    assert read_contrast(tmp_path / "a.xlsx") == EXPECTED


def test_lines_of_quoted_cell_do_not_determine_separator(read_file):
    text = "a;b\nc;d\ne;f\ng"
    assert read_file("a.csv", f'lo,hi\nh,"{text}"') == (["h"], [text])


def test_class_names_determine_sign(tmp_path):
    dataset = Dataset.from_dict(COLUMNS).cast_column("label", ClassLabel(names=["pos", "neg"]))
    dataset.to_parquet(tmp_path / "a.parquet")
    for source in (dataset, dataset.to_iterable_dataset(), tmp_path / "a.parquet"):
        assert read_contrast(source) == EXPECTED[::-1]


def test_conversations_are_contexts(read_file):
    lo, hi = ([{"role": "user", "content": text}] for text in ("No", "Yes"))
    assert read_file("a.jsonl", json.dumps({"chosen": hi, "rejected": lo})) == ([lo], [hi])
    columns = {"messages": [lo, hi], "label": [False, True]}
    assert read_file("a.json", json.dumps(columns)) == ([lo], [hi])


def test_other_labels_are_skipped_with_warning(read_file):
    with pytest.warns(UserWarning, match="1 of '1'"):
        assert read_file("a.csv", "text,label\na,0\nb,1\nc,2", lo=0, hi=2) == (["a"], ["c"])


@pytest.mark.parametrize(
    ("name", "content", "options", "expected"),
    [
        ("a.csv", "", {}, "no rows"),
        ("a.csv", "text,label\na,1\nb,2", {}, "labels '1', '2'.*lo= and hi="),
        ("a.csv", "text,label\na,0\nb,1\nc,2", {}, "labels '0', '1', '2'"),
        ("a.csv", "text,label\na,0\nb,1", {"lo": 0, "hi": 2}, "labels '0', '1'"),
        ("a.csv", "text,label\na,0\nb,1", {"lo": 0}, "hi=None"),
        ("a.csv", "text,label\na,0\n\nb\nc,1", {}, "line 4 has no 'label'"),
        ("a.jsonl", '{"text": "a", "label": 0}\n{"label": 1}', {}, "line 2 has no 'text'"),
        ("a.csv", "text,label\na, b,0", {}, "line 2 has 3 cells"),
        ("a.csv", "text,label,negative,positive\na,0,b,c", {}, "unclear"),
        ("a.csv", "lo,hi,hi\na,b,c", {}, "line 1 repeats a column name"),
        ("a.csv", "lo,hi\na,", {}, "no hi texts"),
        ("a.tsv", "Good\t1\nBad\t0", {}, "header=False"),
        ("a.json", '[["a", 0]]', {}, "entry 1.*record"),
        ("a.jsonl", '{"lo": 1, "hi": "a"}', {}, "line 1 is 1, not text"),
    ],
)
def test_ambiguous_or_invalid_file_is_refused(read_file, name, content, options, expected):
    with pytest.raises(GeometryError, match=f"{name}: .*{expected}"):
        read_file(name, content, **options)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(TEXT_LISTS, TEXT_LISTS, st.sampled_from(",;\t"))
def test_written_texts_are_read_back(tmp_path_factory, lo, hi, separator):
    path = tmp_path_factory.mktemp("contrast") / "a.csv"
    labeled = {"text": hi + lo, "label": [1] * len(hi) + [0] * len(lo)}
    for columns in (labeled, {"hi": pd.Series(hi), "lo": pd.Series(lo)}):
        pd.DataFrame(columns).to_csv(path, sep=separator)
        assert read_contrast(path) == (lo, hi)
