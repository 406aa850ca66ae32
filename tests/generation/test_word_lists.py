"""Word lists as the concepts of an experiment."""

import pandas as pd
import pytest

from geomhooks import Experiment, GeometryError, RepresentationGeometry, Results, Steer
from geomhooks.report import write_report
from tests import tiny
from tests.generation.common import ids, prompts

WORDS = ["cat", "cats", "dog", "dogs", "woman", "the man"]


def generate_texts(words=WORDS, prompt_count=8, options=None, **experiment_options):
    model = tiny.model("llama", num_hidden_layers=3)
    experiment = Experiment({"pets": words}, prompts(prompt_count), **experiment_options)
    return experiment.generate(model, tiny.tokenizer(), new_tokens=8, **options or {})


def test_each_fold_counts_the_words_that_it_was_not_fitted_on():
    trained = []

    def create_edit(concept, shift):
        trained.append(set(concept.words))
        return Steer(concept.intervention(shift))

    results = generate_texts(
        methods=["unedited"], edits={"own": create_edit}, shifts=[0.5], prompt_count=40
    )
    held_out = [set(WORDS) - words for words in trained]
    assert sorted([*held_out[0], *held_out[1]]) == sorted(set(WORDS) - {"the man"})
    tokenizer = tiny.tokenizer()
    for row in results.texts.itertuples():
        tokens = tokenizer([f" {word}" for word in held_out[row.fold]]).input_ids
        assert (row.hi_words, row.lo_words) == (sum([i] in tokens for i in ids(row)), 0)
    assert results.texts.hi_words.sum() > 5
    assert results.concepts[["split", "held_out"]].values.tolist() == [["words", 5]]


def test_default_methods_and_report(tmp_path):
    results = generate_texts(shifts=[8], options={"out": tmp_path / "results"})
    methods = ["unedited", "guide", "jacobian", "prompt", "random", "random_layers"]
    assert results.text_summary.method.tolist() == methods
    assert results.text_summary.filter(like="hi_share").isna().all(axis=None)
    record = results.manifest["word_lists"]["pets"]
    assert record["words"] == WORDS and list(map(len, record["held_out"])) == [3, 2]
    write_report(Results.load(tmp_path / "results"), tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "not a counterfactual direction" in page
    assert "<dt><em>jacobian<" in page and "<dt><em>shuffled<" not in page


def test_order_and_type_of_the_words_change_no_text():
    geometry = RepresentationGeometry.from_hf(tiny.model("llama"), tiny.tokenizer())
    expected, *others = (
        generate_texts(words, methods=["metric"], shifts=[4]).texts
        for words in (WORDS, WORDS[::-1], pd.Series(WORDS), geometry.concept_from_words(WORDS))
    )
    for texts in others:
        pd.testing.assert_frame_equal(texts, expected)


def test_words_that_differ_in_case_count_once():
    results = generate_texts(["King", "king", "cat"], methods=["metric"], shifts=[4])
    assert sorted(results.manifest["word_lists"]["pets"]["held_out"]) == [["King"], ["cat"]]


def test_rare_words_with_rising_probabilities_are_too_little_evidence():
    model, tokenizer = tiny.model("llama", vocab_size=4000), tiny.tokenizer()
    geometry = RepresentationGeometry.from_hf(model, tokenizer)
    vector = geometry.intervention(geometry.concept_from_words("cat").intervention(1.0).raw + 0)
    experiment = Experiment(
        {"pets": ["dog"]},
        prompts(60),
        held_out={"pets": ["cat"]},
        methods=["unedited"],
        interventions={"up": {"pets": vector}, "down": {"pets": -1 * vector}},
        shifts=[1],
    )
    results = experiment.generate(model, tokenizer, new_tokens=2)
    assert results.recommendations.reason.tolist() == ["too_few_words", "no_effective_shift"]
    # The addition lost the vector's tokens, so its use of the held-out word can't be ruled out.
    assert {"concept": "pets", "method": "up"} in results.manifest["unchecked_splits"]


def test_default_methods_do_not_depend_on_other_concepts():
    concepts = {"pets": WORDS, "gender": tiny.GENDER}
    experiment = Experiment(concepts, prompts(3), shifts=[4], matched_effect=0, folds=2, draws=1)
    results = experiment.generate(tiny.model("llama"), tiny.tokenizer(), new_tokens=1)
    assert results.text_summary.groupby("concept").method.agg(set).to_dict() == {
        "gender": {"unedited", "guide", "metric", "random"},
        "pets": {"unedited", "guide", "jacobian", "prompt", "random", "random_layers"},
    }


def test_one_word_gets_no_verdict_without_a_scorer():
    results = generate_texts(["cat"], methods=["metric"], shifts=[4])
    assert results.recommendations.reason.tolist() == ["no_held_out_pairs"]


def test_layer_method_works_beyond_random_vectors():
    model, tokenizer = tiny.model("llama", num_hidden_layers=3), tiny.tokenizer()
    words = ["cat", "dog"]
    experiment = Experiment({"pets": words}, prompts(60), methods=["jacobian"], shifts=[20])

    def score_texts(texts):
        return [any(f" {word}" in text for word in words) for text in texts]

    results = experiment.generate(
        model,
        tokenizer,
        new_tokens=6,
        scorers={"pets": score_texts},
        effect="pets",
        limits={"perplexity_ratio": 1e9, "repetition_change": 1, "loops_change": 1},
    )
    (row,) = results.recommendations.itertuples()
    assert row.verdict == "works" and 0 <= row.chance_limit < row.effect_change


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"shifts": [-4]}, "no lo words"),
        ({"options": {"effect": "hi_share"}}, "no lo words"),
        ({"methods": ["swap"]}, "'swap' needs token pairs"),
        ({"held_out": {"pets": ["Cat"]}}, r"\['Cat'\] of 'pets'"),
        ({"held_out": {"pets": ["he saw"]}}, "not single tokens"),
        ({"held_out": {"pets": [(4, 5)]}}, "must be a word"),
        ({"quadruples": {"pets": [(4, 5, 6, 7)]}}, "no quadruples"),
        ({"words": ["cat", " "]}, r"words\[1\]"),
    ],
)
def test_invalid_arguments_are_refused(arguments, cause):
    with pytest.raises(GeometryError, match=cause):
        generate_texts(**arguments)


def test_run_refers_word_lists_to_generate():
    with pytest.raises(GeometryError, match=r"word lists with Experiment\.generate"):
        Experiment({"pets": WORDS}, prompts()).run(tiny.model("llama"), tiny.tokenizer())
