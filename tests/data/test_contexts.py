"""Reading context files and data sets with `read_contexts`."""

import csv
import gzip
import json
import os
import tracemalloc
from pathlib import Path

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from geomhooks import Experiment, GeometryError, read_contexts
from geomhooks.data import read_hub_contexts
from tests import tiny
from tests.data.folders import two_configurations

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
TEXTS = ["Long live the", "Well, she said "]
SAMPLES = Path(__file__).with_name("contexts")


@pytest.fixture
def read(tmp_path):
    def read(name, text, **options):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return read_contexts(tmp_path / name, **options)

    return read


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "\ufeffLong live the\r\n\r\nWell, she said \r\n"),
        ("a.csv", 'text\nLong live the\n\n"Well, she said "\n'),
        ("a.csv", "Prompt\nLong live the\nWell, she said \n"),
        ("a.csv", "My list\n\ntext\nLong live the\nWell, she said \n"),
        ("a.csv", "sep=;\nExport;\nid; TEXT \n1; Long live the\n;\n3; Well, she said \n"),
        ("a.csv", ',context,\n,Long live the,\n,"Well, she said ",\n'),
        ("a.csv", 'id, text\n1, Long live the\nid, text\n2, "Well, she said "\n'),
        ("a.TSV", "sentence\tid\nLong live the\t1\nWell, she said \t2"),
        ("a.conllu", "#text=Long live the\r\n1\tL\r\n\r\n# text =\xa0Well, she said \r\n1\tW"),
        ("a.jsonl", '"Long live the"\nnull\n\n"Well, she said "\n'),
        ("a.jsonl", '{"q": ["Long live the", null, "Well, she said "]}\n{"q": NaN}\n'),
        ("a.json", '{"id": 1, "text": "Long live the"}\n{"Text": "Well, she said "}\n'),
        ("a.txt.gz", gzip.compress("Long live the\rWell, she said ".encode("utf-16"))),
        ("a.csv", 'Prompts\nid,text\n1,Long live the\n2,"Well, she said "\n'),
        ("a.json", '["Long live the", null, "Well, she said "]'),
        ("a.json", '[\n{"text": "Long live the"},\n{"text": "Well, she said "}\n]'),
        ("a.json", '{"id": [1, 2], "prompts": ["Long live the", "Well, she said "]}'),
    ],
)
def test_file_layouts_give_same_contexts(read, name, text):
    stream = read(name, text)
    assert list(stream) == list(stream) == TEXTS


def test_text_lines_are_unmodified(read):
    texts = ["text", "null", ' "NA",\t007', " \t", "# a\u2028b"]
    assert list(read("a.txt", "\n".join(texts))) == texts


def test_column_is_selected_by_name(read):
    assert list(read("a.csv", "text,Body\na,b\n", column="body")) == ["b"]
    assert list(read("a.txt", "text\tbody\na\tb\n", column="body")) == ["b"]
    assert list(read("a.csv", "My list\na, b\nc, d\n", column="My list")) == ["a, b", "c, d"]


@pytest.mark.parametrize(("first", "role"), [("question\n", "the header"), ("", "a context")])
def test_unrecognized_single_column_warns(read, first, role):
    with pytest.warns(UserWarning, match=f"is read as {role}"):
        assert list(read("a.csv", first + "\n".join(TEXTS))) == TEXTS


@pytest.mark.parametrize(
    ("name", "text", "column", "message"),
    [
        ("a.csv", "id,body\n1,a\n", None, "columns 'id', 'body'.*--column"),
        ("a.csv", "text,prompt\na,b\n", None, "columns 'text', 'prompt'"),
        ("a.csv", "text\na\n", "body", "columns 'text'"),
        ("a.csv", "Well, she said\nNo, he said\n", None, r"end in \.txt"),
        ("a.csv", "id,text\n1,Well, she said\n", None, "line 2 .*cells.*Quote any ','"),
        ("a.csv", "text,,\nWell, she said,\n", None, "line 2 .*cells.*Quote any ','"),
        ("a.csv", 'text\n"Well," she said\n', None, "line 2 has unbalanced quotes"),
        ("a.csv", "text\n", None, "it has none"),
        ("a.csv", "", None, "it has none"),
        ("a.txt", "café".encode("cp1252"), None, "--text-encoding"),
        ("a.jsonl", '```json\n"Long live the"\n```\n', None, "line 1, at '```json"),
        ("a.csv", "Prompt_ID,text\n1,\n2,\n", None, "it has none"),
        ("a.txt", "id,body\n1,Long live the\n", None, "not plain text.*--column"),
        ("a.txt", '[\n "Long live the"\n]\n', None, "not plain text"),
        ("a.csv", "Exported,today\nid,text\n1,a\n", None, "'Exported', 'today'.*--column"),
        ("a.csv", "1,Long live the\n2,She said\n", None, "--column"),
        ("a.jsonl", '{"text": "a"}\n{"text": \n', None, "line 2, at .* not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b"}\n', None, "line 2 has the columns 'body'"),
        ("a.jsonl", '{"id": 1, "text": "a"}\n', "id", "line 1 .* 1, not text"),
        ("a.parquet", "text\na\n", None, "Parquet"),
        ("a.txt", "```text\nLong live the\n```\n", None, "not plain text"),
        ("a.txt", "Long live".encode("utf-16-le"), None, "not plain text.*--text-encoding"),
        ("a.json", '{"0": {"0": "q1"}, "1": {"0": "a"}}', None, "columns '0', '1'"),
        ("a.csv", "```csv\ntext\nLong live the\n```\n", None, "line 4 is a Markdown fence"),
        ("a.csv", "id\nq1\nq2\n", None, "columns 'id'"),
        ("a.conllu", "# text = A\n1\tA\n\n1\tB\n", None, "line 4 has no '# text = '"),
        ("a.docx", "", None, "not supported"),
    ],
)
def test_invalid_file_is_rejected_eagerly(read, name, text, column, message):
    with pytest.raises(GeometryError, match=f"Can't read contexts from .*{name}: .*{message}"):
        read(name, text, column=column)


def test_missing_and_oversized_files_are_rejected(read, tmp_path):
    with pytest.raises(GeometryError, match="no such file"):
        read_contexts(tmp_path / "absent.txt")
    with pytest.raises(GeometryError, match="line 1 has 1,000,001 characters"):
        read("a.txt", "a" * 1_000_001)
    assert list(read("a.csv", "text\n" + "a" * 1_000_000)) == ["a" * 1_000_000]


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.jsonl"])
def test_files_are_streamed(read, name):
    text = ("text\n" * (name == "a.csv") + f'"{"a" * 10_000}"\n' * 5000).encode()
    tracemalloc.start()
    try:
        assert sum(1 for _ in read(name, text)) == 5000
        assert tracemalloc.get_traced_memory()[1] < len(text) / 3
    finally:
        tracemalloc.stop()


def test_late_error_is_raised_during_iteration(read):
    stream = read("a.jsonl", '"a"\n' * 100 + "{\n")
    with pytest.raises(GeometryError, match="a.jsonl: line 101"):
        list(stream)


def test_datasets_are_read_as_streams():
    columns = {"id": [1, 2, 3], "text": [TEXTS[0], None, TEXTS[1]]}
    data = datasets.Dataset.from_dict(columns)
    untyped = datasets.IterableDataset.from_generator(lambda: iter(data))
    for source in (data, data.with_format("numpy"), data.to_iterable_dataset(), untyped):
        stream = read_contexts(source)
        assert list(stream) == list(stream) == TEXTS
        with pytest.raises(GeometryError, match="columns 'id', 'text'"):
            read_contexts(source, column="body")
    with pytest.raises(GeometryError, match="DatasetDict.*one split"):
        read_contexts(datasets.DatasetDict(train=data))


def test_hub_reader_selects_config_and_split(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    directory = str(two_configurations(tmp_path / "data", small=TEXTS[:1], large=TEXTS))
    assert list(read_hub_contexts(directory, "small", "train", "body")) == TEXTS[:1]
    stream = read_hub_contexts(directory, "large", "train", "body")
    assert list(stream) == list(stream) == TEXTS
    for config in (None, "absent"):
        with pytest.raises(GeometryError, match="(?s)--config.*'small', 'large'"):
            read_hub_contexts(directory, config, "train", "body")
    with pytest.raises(GeometryError, match="--split validation.*train"):
        read_hub_contexts(directory, "small", "validation", "body")
    with pytest.raises(GeometryError, match="columns 'id', 'body'"):
        read_hub_contexts(directory, "small", "train", None)


@pytest.mark.parametrize(
    ("name", "column", "expected"),
    [
        ("excel_tab.txt", "text", ["At the café, she", "Long live the"]),
        ("pandas_ctx.json", None, ["a b", "c d"]),
        ("treebank.conllu", None, ["Rain fell"]),
    ],
)
def test_sample_files_give_expected_contexts(name, column, expected):
    assert list(read_contexts(SAMPLES / name, column=column)) == expected


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("half_emoji.jsonl", "line 2 .*ud83d"),
        ("excel_tab.txt", "not plain text.*--column"),
        ("jsonl_as.txt", r"save it as \.jsonl"),
    ],
)
def test_invalid_sample_files_are_rejected(name, message):
    with pytest.raises(GeometryError, match=message):
        read_contexts(SAMPLES / name)


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_unnamed_json_columns_require_column(read, name):
    frame = pd.DataFrame(zip(TEXTS, ["positive", "negative"], strict=True))
    records = frame.to_json(orient="records", lines=name == "a.jsonl")
    assert list(read(name, records, column="0")) == TEXTS
    with pytest.raises(GeometryError, match="columns '0', '1'"):
        read(name, records)
    rows = frame.values.tolist()
    with pytest.raises(GeometryError, match="no column names"):
        read(name, json.dumps(rows) if name == "a.json" else "\n".join(map(json.dumps, rows)))


def test_options_resolve_ambiguous_files(read):
    assert list(read("a.txt", "```\n1\n", header=False)) == ["```", "1"]
    assert list(read("a.csv", "one\ntwo\n", header=False)) == ["one", "two"]
    assert list(read("a.csv", "my texts\ntwo\n", header=True)) == ["two"]
    assert list(read("a.csv", "Exported,today\nid,text\n1,a\n", column="text")) == ["a"]
    assert list(read("a.txt", "café".encode("cp1252"), encoding="cp1252")) == ["café"]
    with pytest.raises(GeometryError, match="unknown encoding: klingon"):
        read("a.txt", "a", encoding="klingon")


@pytest.mark.parametrize(
    "data",
    [
        pd.DataFrame({"n": [5, 6], "text": TEXTS}),
        pd.DataFrame({"body": TEXTS}),
        pd.DataFrame(TEXTS),
        pd.Series(TEXTS),
    ],
)
def test_pandas_exports_give_same_contexts(tmp_path, data):
    data.to_csv(tmp_path / "a.csv")
    data.to_csv(tmp_path / "a.csv.gz")
    data.to_excel(tmp_path / "a.xlsx")
    data.to_json(tmp_path / "a.json")
    for file in tmp_path.iterdir():
        assert list(read_contexts(file)) == TEXTS, file.name


def test_line_limit_applies_after_decompression(read):
    with pytest.raises(GeometryError, match="line has over 32,000,000 characters"):
        read("a.txt.gz", gzip.compress(b"a" * 32_000_001, 1))


def test_lines_span_read_chunks(read):
    texts = ["a" * (2**19 - 2), "b" * (2**19 - 1), "é" * 2**19, "c"]
    assert list(read("a.txt", "\r\n".join(texts))) == texts


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(
    st.lists(st.text('aé ,;|\t\r\n"#', max_size=8)).map(lambda texts: [*texts, "a\r\n"]),
    st.sampled_from(",;\t|"),
)
def test_all_formats_round_trip(tmp_path_factory, texts, separator):
    directory = tmp_path_factory.mktemp("contexts")
    with (directory / "a.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([("id", "text"), *enumerate(texts)])
    with (directory / "b.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([text] for text in ["text", *texts])
    (directory / "a.json").write_text(json.dumps(texts))
    (directory / "a.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    pq.write_table(pa.table({"text": texts, "id": range(len(texts))}), directory / "a.parquet", 2)
    for file in directory.iterdir():
        assert list(read_contexts(file)) == texts
    assert list(read_contexts(datasets.Dataset.from_dict({"text": texts}))) == texts


def test_file_and_list_are_encoded_identically(read):
    lines = (SAMPLES / "newline.jsonl").read_text().splitlines()
    texts = [json.loads(line)["text"] for line in lines] + ["", " ", "\n", "a cat "]
    stream = read("a.jsonl", "\n".join(json.dumps({"text": text}) for text in texts))
    from_file, from_list = (
        Experiment({"gender": tiny.GENDER}, contexts, methods=["metric"], shifts=[1])
        .run(tiny.model("llama"), tiny.tokenizer())
        .manifest["contexts"]
        for contexts in (stream, texts)
    )
    assert from_file == from_list
    assert list(stream)[3].endswith("assistant\n")
    assert from_file.items() >= {"used": 5, "empty": 3, "stripped": 1, "truncated": 0}.items()


@pytest.mark.reference
@pytest.mark.parametrize("name", ["en-fr", "es-de", "fr-de", "fr-es"])
def test_reference_contexts_load_with_every_row(name):
    file = Path(os.environ["GEOMHOOKS_REFERENCE"], "linear_rep_geometry", "paired_contexts", name)
    file = file.with_suffix(".jsonl")
    texts = [t for line in file.read_text().splitlines() for t in json.loads(line)["contexts0"]]
    assert list(read_contexts(file, column="contexts0")) == texts
