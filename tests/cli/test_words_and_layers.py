import json

import pytest
import torch

from geomhooks import (
    CalibratedEdit,
    RepresentationGeometry,
    Results,
    Steer,
    attach,
    fit_contrast_vectors,
    fit_layer_vectors,
)
from tests import tiny
from tests.generation.oracle import decode_without_cache

STEER = "steer model --prompt kingdog --new-tokens 3 --json"
SIDES = ["the king saw", "a man saw"], ["the queen saw", "a woman saw"]


@pytest.fixture
def model(run_command):
    model = tiny.model("llama", num_hidden_layers=4)
    model.save_pretrained("model")
    return model


def assert_top_probabilities(row, model, vectors, strength):
    ids = tiny.tokenizer()("kingdog", return_tensors="pt").input_ids
    with attach(model, Steer(vectors, strength, where=slice(1, None))):
        expected = model(ids).logits[0, -1].softmax(0).topk(5).values
    assert torch.tensor([top["probability"] for top in row["top"]]).allclose(expected, atol=1e-5)


@pytest.mark.parametrize("words", ["Cat,dogs", "pets.txt"])
def test_steer_edits_layers_for_words(run_command, model, tmp_path, words):
    (tmp_path / "pets.txt").write_text("# Pets\nCat\n\ndogs\n")
    printed = json.loads(run_command(f"{STEER} --words {words} --site layers --layers 1-2")[1])
    assert printed["words"] == {"Cat": [" cat"], "dogs": [" dogs"]}
    assert (printed["site"], printed["layers"]) == ("layers", [1, 2])
    geometry = RepresentationGeometry.from_hf(model, tiny.tokenizer())
    vectors = fit_layer_vectors(model, geometry.concept_from_words(["cat", "dogs"]), layers=[1, 2])
    assert [row["shift"] for row in printed["shifts"]] == [0, 6, 8, 10, 12]
    assert printed["shifts"][0]["top"] != printed["shifts"][3]["top"]
    assert_top_probabilities(printed["shifts"][3], model, vectors, 0.5)


def test_steer_takes_either_site_for_any_concept(run_command, model):
    assert json.loads(run_command(f"{STEER} --words cat --site head")[1])["edit"] == "Guide"
    _, output, error = run_command(
        "steer model --prompt the --concept bad.csv --screen --site layers --new-tokens 1"
    )
    assert "Steer at layers 2 along" in output, error


def test_steer_reads_both_sides_from_one_file(run_command, model, tmp_path):
    rows = [f"{text},{name}\n" for name, side in zip("mf", SIDES, strict=True) for text in side]
    (tmp_path / "sides.csv").write_text("".join(["text,sex\n", *rows]))
    command = f"{STEER} --contrast sides.csv --label sex --lo m --hi f --layers 1 --shifts 40"
    printed = json.loads(run_command(command)[1])
    vectors = fit_contrast_vectors(model, *SIDES, tiny.tokenizer(), layers=1)
    assert_top_probabilities(printed["shifts"][1], model, vectors, 2)


def test_run_judges_words_on_generated_text(run_command, model):
    options = "--contexts contexts.txt --layers 1 --shifts 8 --new-tokens 2 --out results"
    code, output, _ = run_command(f"run model --words cat,dog {options}")
    assert code == 0 and "not a counterfactual direction" in output
    sites = Results.load("results").manifest["sites"]
    assert {"concept": "cat", "method": "jacobian", "sites": [1]} in sites


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (f"{STEER} --words cat --concept gender", "Give either"),
        (f"{STEER} --words absent.txt", "no such file"),
        (f"{STEER} --words cat --layers 3-1", "--layers takes"),
        (f"{STEER} --words cat --layers 4", "4 blocks"),
        (f"{STEER} --words cat --unguarded", "--site head"),
        (f"{STEER} --words cat --layers 1 --site head", "--site layers"),
        (f"{STEER} --words cat --about cats", "Give either"),
        (f"{STEER} --words cat --shifts 1 --suppress", "for a calibrated edit"),
        ("run model --concepts pairs.csv --screen --methods prompt", "run --generate"),
        (f"{STEER} --words cat --columns 1,2", "file of pairs"),
        ("run model --words cat --methods guide --layers 1", "--methods jacobian"),
        ("run model --words cat --concepts pairs.csv", "not both"),
        ("run model --concepts pairs.csv --layers 1", "--methods jacobian"),
    ],
)
def test_invalid_options_print_their_cause(run_command, model, arguments, cause):
    code, _, error = run_command(arguments)
    assert code == 1 and cause in error and "Traceback" not in error


def test_long_word_list_is_not_taken_for_a_path(run_command, model):
    assert run_command(f"{STEER} --words {'cat,dog,' * 100}")[0] == 0


def test_steer_compares_a_calibrated_edit_with_a_prompt(run_command, model, tmp_path):
    command = "steer model --prompt kingdog --new-tokens 30 --words cat,dog --strength 2 --out edit"
    printed = json.loads(run_command(f"{command} --json")[1])
    edit, tokenizer = CalibratedEdit.load("edit"), tiny.tokenizer()
    assert edit.strength == 2 and printed["edit"] == edit.summary

    def generate_text(prompt):
        ids = decode_without_cache(model, tokenizer(prompt).input_ids, 30, eos_ids={2})
        return RepresentationGeometry.from_hf(model, tokenizer).spell(*(i for i in ids if i > 3))

    assert printed["texts"]["unedited"] == generate_text("kingdog")
    instruction = "The following text is about cat, dog.\n\n"
    assert printed["texts"]["prompted"] == generate_text(f"{instruction}kingdog")
    assert printed["texts"]["steered"] != printed["texts"]["unedited"]
    saved = (tmp_path / "edit").read_bytes()
    assert "--overwrite" in run_command(command)[2] and (tmp_path / "edit").read_bytes() == saved
    _, output, error = run_command(f"{command} --overwrite --suppress --instruction so")
    assert output.split()[:3] == ["unedited", "prompted", "steered"], error
    assert "suppression" in output


def test_steer_takes_the_words_for_a_description_from_the_model(run_command, model, monkeypatch):
    monkeypatch.setattr("geomhooks.cli.steer.suggest_words", lambda _, about, __: [about, "dog"])
    assert list(json.loads(run_command(f"{STEER} --about cats")[1])["words"]) == ["cats", "dog"]


def test_run_takes_an_instruction(run_command, model):
    options = "--contexts contexts.txt --shifts 8 --new-tokens 2 --out results --instruction so"
    assert run_command(f"run model --words cat,dog --methods prompt,prompt+guide {options}")[0] == 0
    results = Results.load("results")
    assert results.text_summary.method.tolist() == ["unedited", "prompt", "prompt+guide", "random"]
    assert results.manifest["generation"]["instructions"] == [{"concept": "cat", "text": "so"}]
