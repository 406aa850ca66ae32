"""The `expand` command and the pair file that it writes."""

import json
import pickle
from pathlib import Path

import pandas as pd
import pytest

from geomhooks import (
    ConceptDirection,
    Experiment,
    GeometryError,
    RepresentationGeometry,
    Results,
    read_concepts,
)


def test_output_is_readable_by_other_commands(run_command, planted_pairs):
    words, bare = planted_pairs
    code, out, err = run_command("expand paired --concept few.json")
    assert (code, err) == (0, "") and "3 given and 17 found" in out and "Left out 6 pairs" in out
    ((name, pairs),) = read_concepts("expanded.csv").items()
    assert (name, pairs[:3], set(pairs)) == ('my, "few"', words[:3], set(words))
    assert run_command("steer paired --concept expanded.csv --prompt the --new-tokens 1")[0] == 0

    printed = json.loads(
        run_command("expand paired --concept few.json --exact --json --out x.csv")[1]
    )
    (pairs,) = read_concepts("x.csv", exact=True).values()
    assert set(pairs) == {*words, *bare} and printed["left_out"] == 2
    assert [(row["lo"], row["hi"]) for row in printed["pairs"]] == pairs
    assert not RepresentationGeometry.from_checkpoint("paired").screen(pairs)[1]


def test_failure_writes_and_replaces_no_file(run_command, planted_pairs, tmp_path):
    words, _ = planted_pairs
    before = (tmp_path / "pairs.csv").read_bytes()
    code, _, err = run_command("expand paired --concept few.json --out pairs.csv")
    assert code == 1 and "exists" in err and (tmp_path / "pairs.csv").read_bytes() == before
    assert "must end in .csv" in run_command("expand paired --concept few.json --out few.txt")[2]

    (tmp_path / "odd.json").write_text(
        json.dumps([[words[i][0], words[i + 9][0]] for i in range(3)])
    )
    code, out, err = run_command("expand paired --concept odd.json")
    assert code == 1 and "Found no other pairs of 'odd'" in err and "unrelated" in out
    assert not (tmp_path / "expanded.csv").exists()


def test_found_pairs_are_never_held_out(run_command, planted_pairs, tmp_path):
    assert run_command("expand paired --concept few.json")[0] == 0
    code, _, error = run_command("run paired --concepts expanded.csv --contexts contexts.txt")
    assert code == 1 and "expanded.csv, line 5" in error and "--methods expanded" in error

    geometry = RepresentationGeometry.from_checkpoint("paired")
    (pairs,) = read_concepts("expanded.csv").values()
    concept = geometry.concept(pairs)
    assert len(concept.pairs) == 20
    concept.save("concept.safetensors")
    expanded = geometry.expand(geometry.concept(pairs[:3]))
    pd.DataFrame(expanded.table()[:6]).to_csv("table.csv")
    for source in (
        pairs,
        concept,
        geometry.screen(pairs)[0],
        ConceptDirection.load("concept.safetensors"),
        pickle.loads(pickle.dumps(concept)),
        expanded.pairs,
        expanded.words,
        read_concepts("table.csv", columns="lo,hi", exact=True)["table"],
    ):
        with pytest.raises(GeometryError, match="found pairs.*'c'"):
            Experiment({"c": source}, ["a"])
    with pytest.raises(GeometryError, match="held_out.*expand"):
        Experiment({"c": pairs[:3]}, ["a"], held_out={"c": pairs[3:]})
    Experiment({"c": pairs[:3]}, ["a"])
    Experiment({"c": pairs}, ["a"], held_out={"c": [(900, 901)]})


def test_second_expansion_keeps_found_marks(run_command, planted_pairs):
    run_command("expand paired --concept few.json")
    pd.read_csv("expanded.csv")[:6].to_csv("edited.csv", index=False)
    assert run_command("expand paired --concept edited.csv --out again.csv")[0] == 0
    assert pd.read_csv("again.csv").note.tolist() == ["given"] * 3 + ["found"] * 17


def test_token_found_is_not_a_source_mark(tmp_path):
    (tmp_path / "verbs.csv").write_text("base,past,participle\nfind,found,found\ngo,went,gone\n")
    Experiment(read_concepts(tmp_path / "verbs.csv", columns="base,past"), ["a"])


@pytest.mark.parametrize("name", ["=1+1", "'@a"])
def test_formulas_are_escaped_and_read_back(run_command, planted_pairs, tmp_path, name):
    words, bare = planted_pairs
    (tmp_path / "named.json").write_text(json.dumps({name: words[:3]}))
    assert run_command("expand paired --concept named.json --exact")[0] == 0
    table = pd.read_csv("expanded.csv")
    assert set(table.concept) == {f"'{name}"} and "'=" in set(table.hi)
    concepts = read_concepts("expanded.csv", exact=True)
    assert list(concepts) == [name] and set(concepts[name]) == {*words, *bare}


def test_other_pair_files_keep_their_apostrophes(tmp_path):
    (tmp_path / "signs.csv").write_text("lo,hi\n'-,'+\n")
    assert read_concepts(tmp_path / "signs.csv", exact=True) == {"signs": [("'-", "'+")]}


def test_results_escape_column_names(tmp_path):
    results = Results.load(Path(__file__).parents[1] / "stored/results-v2")
    results.texts["=1+1"] = 0.0  # A scorer's name is a column name.
    results.save(tmp_path / "saved")
    assert pd.read_csv(tmp_path / "saved/tables/texts.csv").columns[-1] == "'=1+1"
