"""Per-model caches are reused, and invalidated when the model changes."""

import pytest
import torch
from pandas.testing import assert_frame_equal

from geomhooks import Experiment, GeometryError, RepresentationGeometry, UnsupportedModelError
from geomhooks.core import covariance
from geomhooks.models import sites
from tests import tiny


def run(model, **options):
    experiment = Experiment({"g": tiny.GENDER}, tiny.TEXTS, methods=["metric"], shifts=[2])
    return experiment.run(model, tiny.tokenizer(), **options)


def record_calls(module, name, monkeypatch):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: calls.append(args) or function(*args))
    return calls


def test_repeated_run_reuses_probe_and_fit(monkeypatch):
    probes = record_calls(sites, "probe_model", monkeypatch)
    fits = record_calls(covariance, "compute_moments", monkeypatch)
    model = tiny.model("llama")
    first, second = run(model), run(model)
    assert (len(probes), len(fits)) == (1, 1)
    assert_frame_equal(first.summary, second.summary, check_exact=True)


def test_weight_change_invalidates_fit_and_geometry():
    model = tiny.model("llama")
    old = RepresentationGeometry.from_hf(model, tiny.tokenizer())
    run(model, geometry=old)
    model.lm_head.weight.data[1, 7] += 1  # No concept uses this row, and no sample this entry.
    with pytest.raises(GeometryError, match="weights have changed"):
        run(model, geometry=old)
    expected = model.lm_head.weight.detach().double().T.cov(correction=0)
    torch.testing.assert_close(RepresentationGeometry.from_hf(model).covariance, expected)


def test_cached_fit_ignores_population_and_mutation():
    model = tiny.model("llama")
    expected = model.lm_head.weight.detach().double().T.cov(correction=0)
    RepresentationGeometry.from_hf(model, tokens=range(100))
    for _ in range(3):
        geometry = RepresentationGeometry.from_hf(model)
        torch.testing.assert_close(geometry.covariance, expected)
        geometry.covariance.zero_()
    assert RepresentationGeometry.from_hf(model, tokens=range(100)).population.sum() == 100


def test_soft_cap_set_between_runs_is_rejected():
    model = tiny.model("gemma2", final_logit_softcapping=None)
    run(model)
    model.config.final_logit_softcapping = 30.0
    with pytest.raises(UnsupportedModelError, match="soft cap"):
        run(model)


def test_non_json_config_is_cached(monkeypatch):
    probes, model = record_calls(sites, "probe_model", monkeypatch), tiny.model("llama")
    model.config.layers_to_watch = {1}
    run(model)
    run(model)
    assert len(probes) == 1
