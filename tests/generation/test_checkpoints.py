"""Saving and resuming a generation."""

from pathlib import Path

import pytest
from pandas.testing import assert_frame_equal

from geomhooks import Results
from tests import tiny
from tests.generation.common import edits, experiment, prompts

TEXT_TABLES = ("texts", "text_summary", "recommendations")


@pytest.fixture
def small_jobs(monkeypatch):
    """A real job has 1,024 texts."""
    monkeypatch.setattr("geomhooks.experiment.generation.jobs._MAX_JOB_SIZE", 4)


def assert_tables_close(actual, expected, names=TEXT_TABLES):
    for name in names:
        assert_frame_equal(getattr(actual, name), getattr(expected, name), rtol=1e-4, atol=1e-6)


def test_generate_adds_text_tables_that_round_trip(tmp_path):
    model = tiny.model("llama")
    study = experiment(methods=None, shifts=None, matched_effect=2)
    next_token, generated = study.run(model), study.generate(model, new_tokens=3, out=tmp_path)
    assert_tables_close(generated, next_token, ["summary", "matched", "methods"])
    shifts = generated.text_summary.groupby("method", sort=False)["shift"].agg(list).to_dict()
    assert shifts == {"unedited": [0]} | dict.fromkeys(
        ["guide", "metric", "random"], [4, 8, 12, 16]
    )
    loaded = Results.load(tmp_path)
    assert_tables_close(loaded, generated)
    assert loaded.manifest == generated.manifest
    assert not (tmp_path / ".chunks").exists()
    old = Results.load(Path(__file__).parents[1] / "stored/results-v1")
    for name in TEXT_TABLES:
        for results in (next_token, old):
            assert getattr(results, name).empty
            assert list(getattr(results, name)) == list(getattr(generated, name))


@pytest.mark.parametrize(
    ("settings", "options", "resumed_count"),
    [
        ({}, {"batch_size": 1}, 8),
        ({}, {"scorers": {"score": lambda texts: [2.0] * len(texts)}}, 8),
        ({}, {"judge": (tiny.model("gpt2"), tiny.tokenizer())}, 8),
        ({}, {"temperature": 0.9}, 0),
        ({}, {"top_p": 0.8}, 0),
        ({}, {"new_tokens": 4}, 0),
        ({"shifts": [4]}, {}, 0),
        ({"seed": 1}, {}, 0),
    ],
)
def test_resumed_run_reuses_unchanged_texts_but_not_scores(
    settings, options, resumed_count, tmp_path, small_jobs
):
    model, reported = tiny.model("llama"), []
    defaults = {"new_tokens": 3, "scorers": {"score": lambda texts: [1.0] * len(texts)}}

    def generate(settings, **options):
        study = experiment(prompts(6), edits=edits(model, ["trunk"]), **settings)
        return study.generate(model, tiny.tokenizer(), **defaults | options)

    def interrupt(done_count):
        if done_count >= 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        generate({}, out=tmp_path, progress=interrupt)
    results = generate(settings, out=tmp_path, progress=reported.append, **options)
    assert results.manifest["generation"]["resumed"] == resumed_count
    assert (reported[-1], reported) == (6, sorted(reported))
    assert_tables_close(results, generate(settings, **options))
