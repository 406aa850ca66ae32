"""Reading pair files with `read_concepts`."""

import csv
import gzip
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import geomhooks
from geomhooks import GeometryError, builtin_concepts, builtin_contexts, read_concepts

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
PAIRS = [(" king", " queen"), (" man", " woman")]
THREE_PAIRS = "king>queen man>woman boy>girl"
SAMPLES = Path(__file__).with_name("pairs")
MAX_FILE_BYTES = 32_000_000


@pytest.fixture
def read(tmp_path):
    def read(text, name="gender.csv", **options):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return read_concepts(tmp_path / name, **options)

    return read


@pytest.mark.parametrize("name", ["gender.csv", "gender.TSV", "[gender].txt"])
@pytest.mark.parametrize(
    "text",
    [
        "king,queen\nman,woman",
        "king\tqueen\rman\twoman\r",
        "# my list\nking  queen\nman woman \n",
        "▁king | ▁queen\n man|woman\u00a0\n",
        "\ufeffLo;Hi\r\nking;queen\r\n;\r\n\r\nman;woman\r\n",
        "sep=;\nking;queen\nman;woman\n",
        '# by hand, in a hurry\n"king", "queen"\n"man", "woman"\n',
        ",king,,queen,\n,man,,woman,\n",
        "My pairs,\n\nsource,target\nking,queen\nman,woman\n",
        "Word 2,Word 1\nqueen,king\nwoman,man\n",
        ",lo,hi,notes\n0,king,queen,royal\n1,man,woman\n",
        "gender,king,queen\nGender ,man,woman\n",
        "hi,Concept,lo,checked\nqueen,gender,king,yes\nwoman,gender,man,\n",
        "concept,positive,negative\ngender,queen,king\ngender,woman,man\n",
        "concept,male,female\ngender,king,queen\ngender,man,woman\n",
    ],
)
def test_table_layouts_give_same_pairs(read, text, name):
    assert read(text, name) == {"gender": PAIRS}


@pytest.mark.parametrize(
    "text",
    [
        '[["king", "queen"], ["man", "woman"]]',
        '[["lo", "hi"], ["king", "queen"], ["man", "woman"]]',
        '[\n{"hi": "queen", "lo": "king"},\n{"lo": "man", "hi": "woman", "id": 2}\n]',
        '{\n"\\u2581king": "\\u2581queen",\n"man": "woman"\n}',
        '{"gender": {"lo": "king", "hi": "queen"}, "Gender": {"man": "woman"}}',
        '{"gender": [["king", "queen"]], "Gender": {"man": "woman"}}',
        '{"gender": [{"source": "king", "target": "queen"}, {"source": "man", "target": "woman"}]}',
        '["king", "queen"]\n\n{"concept": "gender", "lo": "man", "hi": "woman"}\n',
    ],
)
def test_json_layouts_give_same_pairs(read, text):
    assert read(text, "gender.json") == {"gender": PAIRS}
    if text.startswith("["):  # A lone object in JSON Lines is a record.
        assert read(text, "gender.jsonl") == {"gender": PAIRS}


@pytest.mark.parametrize("columns", ["source target", "source target name", "lo hi group"])
def test_mapping_keeps_keys_that_match_column_names(read, columns):
    plurals = {word: word + "s" for word in f"cat dog {columns} car hat cup".split()}
    expected = {"plural": [(f" {lo}", f" {hi}") for lo, hi in plurals.items()]}
    assert read(json.dumps(plurals), "plural.json") == expected
    assert read(json.dumps({"plural": plurals}), "a.json") == expected


def test_records_are_not_read_as_mappings(read):
    assert read('{"word1": "king", "word2": "queen"}', "a.jsonl") == {"a": PAIRS[:1]}
    assert read('{"m": "king", "f": "queen"}', "a.jsonl", columns="m,f") == {"a": PAIRS[:1]}
    by_row = pd.DataFrame({"m": ["king", "man"], "f": ["queen", "woman"]}).to_json(orient="index")
    assert read(by_row, "a.json", columns="m,f") == {"a": PAIRS}
    with pytest.raises(GeometryError, match="roles of 'm', 'f' are unclear"):
        read(by_row, "a.json")


def test_duplicates_are_kept_with_their_origins(read, tmp_path):
    for name, text, locations in [
        ("a.csv", "lo,hi\nking,queen\n\nking,queen\n", ["line 2", "line 4"]),
        ("a.json", '[["king", "queen"], ["king", "queen"]]', ["entry 1", "entry 2"]),
        ("a.jsonl", '["king", "queen"]\n\n["king", "queen"]', ["line 1", "line 3"]),
    ]:
        pairs = read(text, name)["a"]
        assert pairs == [PAIRS[0]] * 2
        assert [pair.origin for pair in pairs] == [f"{tmp_path / name}, {p}" for p in locations]


def test_words_are_nfc_normalized_unless_exact(read):
    assert read("the,the\u0301\n")["gender"] == [(" the", " th\u00e9")]
    assert read("the,the\u0301\n", exact=True)["gender"] == [("the", "the\u0301")]


def test_concept_names_are_nfc_normalized(read):
    text = "concept,lo,hi\ncafe\u0301,king,queen\ncaf\u00e9,man,woman\n"
    assert read(text) == {"caf\u00e9": PAIRS}


def test_analogies_are_split_only_at_spaces(read):
    text = "# mine\n: big numbers\n1,000 thousand 100 hundred\n: big cats\ncub lion cub tiger\n"
    assert format_pairs(read(text, "a.txt")) == {
        "big numbers": "1,000>thousand 100>hundred",
        "big cats": "cub>lion cub>tiger",
    }


def test_cells_are_not_type_converted(read):
    assert read("null,NA\ntrue,007\n#,$\n")["gender"] == [
        (" null", " NA"),
        (" true", " 007"),
        (" #", " $"),
    ]
    assert read("king, queen\n▁man,woman \n", exact=True)["gender"] == [
        ("king", " queen"),
        ("▁man", "woman "),
    ]


@pytest.mark.parametrize("row", ["male,female", "key,value", "low,high", "1,2", "$1,$2"])
def test_ambiguous_first_row_is_kept_and_flagged(read, row):
    expected = [tuple(" " + word for word in row.split(",")), PAIRS[0]]
    for preamble, header, is_flagged in [
        ("", None, True),
        ("lo,hi\n", None, False),
        ("", False, False),
    ]:
        pairs = read(f"{preamble}{row}\nking,queen\n", header=header)["gender"]
        assert pairs == expected
        assert [pair.may_be_header for pair in pairs] == [is_flagged, False]
    assert read(f"A title\n{row}\nking,queen\n", header=True) == {"gender": PAIRS[:1]}


@pytest.mark.parametrize(("tags", "columns"), [("V;PST", ()), ("past", "3,1,2")])
def test_unknown_header_does_not_become_concept(read, tags, columns):
    text = "lemma\tform\ttags\n" + f"walk\twalked\t{tags}\n" * 12
    with pytest.raises(GeometryError, match="line 1: .*no other row.*--no-header"):
        read(text, columns=columns)
    assert list(read(text, columns=columns, header=False)) == ["tags", tags]
    assert list(read(text, columns="3,1,2", header=True)) == [tags]


def test_malformed_rows_are_reported_together(read):
    with pytest.raises(GeometryError) as error:
        read("king,queen\nman\nhe,she\nboy,girl,child\n,aunt\nson,daughter\n")
    assert re.findall(r"gender.csv, line (\d): .*(hi is|extra|lo is)", str(error.value)) == [
        ("2", "hi is"),
        ("4", "extra"),
        ("5", "lo is"),
    ]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "lo,hi\n", "no pairs"),
        ("a.csv", "king\nqueen\n", "unclear"),
        ("a.csv", "Pairs, final\nlo,hi\nking,queen\n", "line 2: a header"),
        ("a.csv", "king,queen\nlo,hi\nman,woman\n", "line 2: a header"),
        ("a.csv", "lo,hi\nking,queen\nlo,hi\n", "line 3: a header"),
        ("a.csv", "lo,hi\nking,queen,x\n", "line 2: .* extra cell"),
        ("a.csv", ",lo,hi\nsex,king,queen\nage,boy,man\n", "line 2: .* extra cell"),
        ("a.csv", "topic,lo,hi\ngender,king,queen\n", "'topic'.* unclear.*--columns"),
        ("a.csv", "concept,hi\ngender,queen\n", "unclear"),
        ("a.csv", "id,concept,hi\n1,gender,queen\n", "unclear"),
        ("a.csv", "king,queen,gender\ncat,cats,number\n", "unclear"),
        ("a.csv", "1,king,queen\n2,man,woman\n3,he,she\n", "--columns"),
        ("a.csv", "man,men,number\nman,woman,sex\ncat,cats,number\nhe,she,sex\n", "--columns"),
        ("a.csv", "kind,one,other\ngender,king,queen\ngender,man,woman\n", "--header"),
        ("a.csv", "```csv\nlo,hi\nking,queen\n```\n", "line 4 is a Markdown fence"),
        ("a.csv", 'king,queen\n"man,woman\nhe,she\n', "line 2 has unbalanced quotes"),
        ("a.csv", 'he,she\n"king,queen\nman",woman\n', "line 2: .* not one line"),
        ("a.txt", "king\tqueen\n".encode("utf-16-le"), "check quotes and encoding"),
        ("a.txt", ": past\ngo went do did\ngo went be\n", "line 3: hi is missing"),
        ("a.txt", ": past\ngo went be\ngo went do did\n", "line 2: hi is missing"),
        ("a.txt", ": past\ngo went, do did it\n", "line 2: .* extra cell"),
        ("a.txt", ": past\ngo went\n", "line 2: lo is missing"),
        ("a.csv", "# only a comment\n", "no pairs"),
        ("a.csv", "", "no pairs"),
        ("a.jsonl", '{"gender": [["king", "queen"]]}', "'gender' are unclear"),
        ("a.xlsx", "", "not a zip file"),
        ("a.csv.gz", gzip.compress(b"king,queen")[:-9], "ended before"),
        ("a.docx", "", r"\.docx files are not supported"),
        ("a.json", '[\n["king", "queen"],\n]', "line [23], at .* not valid JSON"),
        ("a.json", '[["six", 7], [null, "a"]]', "entry 1: hi is 7.*\n.*entry 2: lo is missing"),
        ("a.json", '[["a", "\\ud83d"]]', "not one line of text"),
        ("a.json", '{"king": "queen", "king": "empress"}', "repeats a key.*'king'"),
        ("a.json", '{"king": ["queen", "empress"]}', "pair or record"),
        ("a.json", '{"a": [], "b": [["he", "she"]]}', r"'a' \w+ \[\]"),
        ("a.json", '[{"female": "she", "male": "he"}]', "unclear.*--columns"),
        ("a.jsonl", '{"lo": "he", "hi": "she"}\n{"lo": "man"}', "line 2: hi is missing"),
    ],
)
def test_error_names_file_and_cause(read, name, text, message):
    with pytest.raises(GeometryError, match=f"(?s)Can't read pairs from .*{name}.*{message}"):
        read(text, name)


def test_missing_empty_and_oversized_files_are_rejected(read, tmp_path):
    with pytest.raises(GeometryError, match="no such file"):
        read_concepts(tmp_path / "absent.csv")
    with pytest.raises(GeometryError, match="no files"):
        read_concepts(tmp_path)
    with pytest.raises(GeometryError, match="over 32,000,000 bytes"):
        read(bytes(MAX_FILE_BYTES + 1))


def format_pairs(concepts):
    return {
        name: " ".join(">".join(pair).replace(" ", "") for pair in pairs)
        for name, pairs in concepts.items()
    }


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("alternatives.txt", {}, "burn>burned learn>learned walk>walked"),
        (
            "analogy_sections.txt",
            {},
            {"plural": "cup>cups hat>hats", "past": "jump>jumped call>called"},
        ),
        ("arrow.txt", {"columns": "1,3"}, "king>queen man>woman"),
        ("columns.json", {}, "king>queen man>woman"),
        ("concept_last.csv", {}, {"gender": "king>queen man>woman", "number": "man>men cat>cats"}),
        ("cp1252.csv", {"encoding": "cp1252"}, "fiancé>fiancée"),
        (
            "lemma_form_tags.tsv",
            {},
            {"V;PST": "paint>painted climb>climbed", "V;3;SG;PRS": "paint>paints climb>climbs"},
        ),
        ("pandas_concepts.json", {}, {"gender": "king>queen man>woman"}),
        ("pandas_default.json", {}, THREE_PAIRS),
        ("pandas_index.csv", {}, THREE_PAIRS),
        ("pandas_named.csv", {}, THREE_PAIRS),
        ("relation.csv", {}, {"past": "walk>walked run>ran", "plural": "cat>cats"}),
        ("utf16.txt", {}, "fiancé>fiancée"),
    ],
)
def test_sample_files_give_expected_pairs(name, options, expected):
    expected = {Path(name).stem: expected} if isinstance(expected, str) else expected
    assert format_pairs(read_concepts(SAMPLES / name, **options)) == expected


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("cp1252.csv", r"encoding='cp1252' \(--encoding\)"),
        ("arrow.txt", "unclear.*--columns"),
        ("merged_cells.csv", "line 3: concept is missing.*merged"),
        ("with_meta.json", "'name' .* 'gender', not .*pairs"),
    ],
)
def test_invalid_sample_files_are_rejected(name, message):
    with pytest.raises(GeometryError, match=message):
        read_concepts(SAMPLES / name)


@pytest.mark.parametrize(
    ("name", "text", "columns"),
    [
        ("a.csv", "king,queen,gender\nman,woman,gender\n", [3, 1, 2]),
        ("gender.csv", ",m,f\nroyal,king,queen\nplain,man,woman\n", "m,f"),
        ("gender.csv", "1,queen,king,x\n2,woman,man,y\n", "3,2"),
        ("gender.csv", "Exported,today\nF,n,M\nqueen,1,king\nwoman,2,man\n", "m, f"),
        ("gender.json", '[{"f": "queen", "m": "king"}, {"m": "man", "f": "woman"}]', ["m", "f"]),
        ("gender.json", '{"f": ["queen", "woman"], "m": ["king", "man"]}', "m,f"),
    ],
)
def test_columns_argument_assigns_roles(read, name, text, columns):
    assert read(text, name, columns=columns) == {"gender": PAIRS}
    for invalid in ("lo,hi", [0, 1], "1", "1,1"):
        with pytest.raises(GeometryError, match="2 or 3 .*columns"):
            read(text, name, columns=invalid)


def test_words_that_resemble_syntax_are_preserved(read):
    assert format_pairs(read("plural,group,groups\nplural,cat,cats\n")) == {
        "plural": "group>groups cat>cats"
    }
    assert format_pairs(read("? what\n: colon\n", "a.txt")) == {"a": "?>what :>colon"}
    assert format_pairs(read("speed,km/h\n")) == {"gender": "speed>km/h"}
    assert format_pairs(read("half\t1/2\nslash\t/\n", "a.txt")) == {"a": "half>1/2 slash>/"}
    assert format_pairs(read('{"en": {"1": "one"}, "fr": {"2": "deux"}}', "a.json")) == {
        "en": "1>one",
        "fr": "2>deux",
    }
    with pytest.raises(GeometryError, match="line 4: concept is missing"):
        read("concept,lo,hi\nsex,king,queen\nsex,man,woman\n,cat,cats\n")


@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize("names", [["lo", "hi"], ["concept", "lo", "hi"]])
def test_pandas_exports_give_same_pairs(tmp_path, names, index):
    frame = pd.DataFrame({"concept": "a", "lo": ["null", "007"], "hi": ["NA", "fiancé"]})[names]
    frame.to_csv(tmp_path / "a.csv", index=index)
    frame.to_csv(tmp_path / "a.tsv.gz", sep="\t", index=index)
    frame.to_excel(tmp_path / "a.xlsx", index=index)
    frame.to_json(tmp_path / "a.json")
    frame.to_json(tmp_path / "a.jsonl.gz", orient="records", lines=True)
    frame.to_json(tmp_path / "a.json.gz", orient="index" if index else "records")
    for file in tmp_path.iterdir():
        assert format_pairs(read_concepts(file)) == {"a": "null>NA 007>fiancé"}, file.name


def test_pandas_json_keeps_numeric_row_order(read):
    frame = pd.DataFrame({"lo": list("abcdefghijkl"), "hi": list("ABCDEFGHIJKL")})
    assert read(frame.to_json(), "a.json", exact=True) == {"a": list(map(tuple, frame.values))}


def test_workbook_cells_and_sheets_are_validated(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "a.xlsx"
    for row in (["A title"], [], [None, "Lo", "Hi"], [None, "one", 1]):
        book.active.append(row)
    book.create_sheet("more")
    book.save(path)
    assert format_pairs(read_concepts(path)) == {"a": "one>1"}
    book.active.append([None, False, True])  # Excel's reading of false and true.
    book.save(path)
    with pytest.raises(GeometryError, match="row 5: lo is False, not text"):
        read_concepts(path)
    book["more"].append(["king", "queen"])
    book.save(path)
    with pytest.raises(GeometryError, match="2 sheets with cells"):
        read_concepts(path)


def test_size_limits_apply_after_decompression(read, tmp_path):
    with pytest.raises(GeometryError, match="over 32,000,000 bytes"):
        read(gzip.compress(bytes(MAX_FILE_BYTES + 1), 1), "a.csv.gz")
    book, path = openpyxl.Workbook(), tmp_path / "a.xlsx"
    book.active["A1"] = book.active["XFD2000"] = "a"
    book.save(path)
    with pytest.raises(GeometryError, match="over 32,000,000 cells"):
        read_concepts(path)


def test_error_list_is_truncated(read):
    with pytest.raises(GeometryError, match="and 4,980 more$") as error:
        read("lo,hi\n" + "king,\n" * 5000)
    assert len(str(error.value)) < 5000


def test_directories_are_read_recursively(read, tmp_path):
    for directory in ("1_Inflection", "2_Meaning/deep", ".git"):
        (tmp_path / directory).mkdir(parents=True)
    read("burn\tburned/burnt\n", "1_Inflection/I07 [verb - Ved].txt")
    read("king\tqueen\n", "2_Meaning/deep/sex.txt")
    for skipped in (".git/index", "metadata.json"):
        (tmp_path / skipped).write_bytes(b"\xff")
    assert format_pairs(read_concepts(tmp_path)) == {
        "I07 [verb - Ved]": "burn>burned",
        "sex": "king>queen",
    }


def test_directory_requires_one_file_per_concept(read, tmp_path):
    for name in [".DS_Store", "~$a.csv", "#a.csv#", "a.csv~", "README.md", "LICENSE", "Thumbs.db"]:
        (tmp_path / name).write_bytes(b"\xff")
    read('{"cat": "cats"}', "number.json")
    read("king\tqueen\n", "[male - female].txt")
    assert read_concepts(tmp_path) == {"male - female": PAIRS[:1], "number": [(" cat", " cats")]}
    read("dog,dogs\n", "number.csv")
    with pytest.raises(GeometryError, match="number.json, entry 1: .*also in .*number.csv"):
        read_concepts(tmp_path)


WORDS = st.text("aZé7 ,;|\"'#王", min_size=1, max_size=5).filter(str.strip)


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(
    st.dictionaries(
        st.sampled_from(["gender", "a, b", "007"]),
        st.lists(st.tuples(WORDS, WORDS), min_size=1, max_size=4),
        min_size=1,
    ),
    st.sampled_from(",;\t|"),
)
def test_csv_and_json_round_trip(tmp_path_factory, concepts, separator):
    directory = tmp_path_factory.mktemp("pairs")
    rows = [(name, *pair) for name, pairs in concepts.items() for pair in pairs]
    with (directory / "a.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([("concept", "lo", "hi"), *rows])
    (directory / "a.json").write_text(json.dumps(concepts))
    assert read_concepts(directory / "a.csv", exact=True) == concepts
    assert read_concepts(directory / "a.json", exact=True) == concepts


def test_builtin_data_loads_with_every_row():
    data = Path(geomhooks.__file__).parent / "data" / "builtin"
    concepts, contexts = (
        list(csv.DictReader((data / name).read_text(encoding="utf-8").splitlines(keepends=True)))
        for name in ("concepts.csv", "contexts.csv")
    )
    assert sorted(
        (name, *p) for name, pairs in builtin_concepts().items() for p in pairs
    ) == sorted((row["concept"], " " + row["lo"], " " + row["hi"]) for row in concepts)
    assert builtin_contexts() == [row["text"] for row in contexts]


def test_readers_do_not_import_torch_or_datasets():
    code = (
        "import sys, geomhooks;"
        "geomhooks.builtin_concepts(); geomhooks.builtin_contexts();"
        "print({'torch', 'datasets'} & set(sys.modules))"
    )
    root = Path(__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-c", code], cwd=root).strip() == b"set()"


@pytest.mark.reference
def test_reference_word_pairs_load_with_every_row():
    directory = Path(os.environ["GEOMHOOKS_REFERENCE"], "linear_rep_geometry", "word_pairs")
    concepts = read_concepts(directory)
    assert len(concepts) == 27
    for file in directory.iterdir():
        rows = [line.split("\t") for line in file.read_text(encoding="utf-8").splitlines()]
        pairs = [(" " + lo.strip(), " " + hi.strip().split("/")[0]) for lo, hi in rows]
        assert concepts[file.stem[1:-1]] == pairs
        assert read_concepts(file) == {file.stem[1:-1]: pairs}


@pytest.mark.reference
def test_reference_verb_mappings_load_with_every_row():
    directory = Path(os.environ["GEOMHOOKS_REFERENCE"], "dual_steering")
    expected = {
        file.stem: [(" " + lo[1:], " " + hi[1:]) for lo, hi in json.loads(file.read_text()).items()]
        for file in directory.glob("*.json")
    }
    assert sorted(map(len, expected.values())) == [1045, 1050]
    assert read_concepts(directory) == expected


@pytest.mark.parametrize(
    "text",
    [
        "Source:,Target:\nking,queen\nman,woman",
        "word #1,word #2\nking,queen\nman,woman",
        "hi (word),lo (word)\nqueen,king\nwoman,man",
    ],
)
def test_header_punctuation_is_ignored(read, text):
    assert read(text) == {"gender": PAIRS}


@pytest.mark.parametrize("word", ["source", "concept"])
def test_identical_words_are_not_a_header(read, word):
    assert read(f"dog,chien\n{word},{word}")["gender"][1] == (f" {word}", f" {word}")


def test_concept_names_may_match_column_names(read):
    text = json.dumps({"source": [["king", "queen"]], "target": [["man", "woman"]]})
    assert read(text, "pairs.json") == {"source": PAIRS[:1], "target": PAIRS[1:]}
