"""Validation and defaults of an experiment's inputs."""

import pytest

from geomhooks import Experiment, GeometryError, Steer
from tests import tiny

PAIRS = {"concept": [(4, 5), (6, 7)]}


def test_docstring_lists_default_shifts():
    experiment, docstring = Experiment(PAIRS, ["a"]), " ".join(Experiment.__doc__.split())
    defaults = {"the next token": experiment.shifts, "generated text": experiment.text_shifts}
    for purpose, shifts in defaults.items():
        *initial, last = (f"{shift:g}" for shift in shifts)
        assert f"{', '.join(initial)} and {last} for {purpose}" in docstring


def test_vector_or_hook_as_concept_names_the_correct_argument(geometry):
    concept = geometry.concept(PAIRS["concept"])
    vector = concept.intervention(shift=1.0)
    for value, expected in [
        (vector, "type is Intervention.*interventions="),
        (concept.differences, "type is Measurement.*interventions="),
        (Steer(vector), "type is Steer.*edits="),
    ]:
        with pytest.raises(GeometryError, match=rf"concepts\['f'\].*{expected}"):
            Experiment({"f": value}, ["a"])


def test_excessive_counts_are_rejected_with_their_limit(geometry):
    assert Experiment(PAIRS, ["a"], draws=10_000).draws == 10_000
    with pytest.raises(GeometryError, match="draws may be at most 10,000, not 100000000"):
        Experiment(PAIRS, ["a"], draws=10**8)
    with pytest.raises(GeometryError, match="shifts may have at most 10,000 values"):
        Experiment(PAIRS, ["a"], shifts=range(10**12))
    with pytest.raises(GeometryError, match="ridges may have at most 10,000 values"):
        Experiment(PAIRS, ["a"]).sensitivity(None, ridges=range(1, 10**12))
    for sample_null in (geometry.random_concepts, geometry.categorical_null):
        with pytest.raises(GeometryError, match="draws may be at most 100,000"):
            sample_null(3, draws=10**8)


def test_fold_count_is_capped_at_the_pair_count():
    experiment = Experiment(PAIRS, [[8]], folds=10**8, methods=["metric"], shifts=[1])
    assert sorted(experiment.run(tiny.model("llama")).pairs.fold) == [0, 1]
