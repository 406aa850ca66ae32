from unittest.mock import patch

import numpy as np
import pytest
import torch
from scipy.stats import ks_2samp, ortho_group

from geomhooks import Clamp, Experiment, GeometryError
from geomhooks.experiment.methods import REGISTRY, Fold, Method, built_in
from geomhooks.models.synthetic import planted
from geomhooks.report import write_report
from geomhooks.results.schema import Role
from tests import tiny

CONTROLS = ("random", "shuffled", "rotated")


def draw_vectors(geometry, method, pairs=((0, 1), (2, 3), (4, 5))):
    concept = geometry.concept(pairs)
    fold = Fold(None, None, geometry, concept, frozenset(), 2000, np.random.default_rng(0))
    vectors = REGISTRY[method].fit(fold)
    return concept, geometry.intervention(vectors)


@pytest.mark.parametrize("method", CONTROLS)
def test_controls_have_the_metric_vectors_m_norm(geometry, method):
    concept, vectors = draw_vectors(geometry, method)
    v = concept.intervention(shift=1).raw
    norms = (vectors.raw @ geometry.covariance * vectors.raw).sum(1)
    torch.testing.assert_close(norms, (v @ geometry.covariance @ v).expand(2000))


def test_random_is_isotropic_when_whitened(geometry):
    spectrum = torch.linalg.eigvalsh(geometry.whiten(draw_vectors(geometry, "random")[1]).T.cov())
    assert spectrum[-1] / spectrum[0] < 1.3


def test_shuffled_flips_each_pair(geometry):
    _, vectors = draw_vectors(geometry, "shuffled", [(0, 1), (2, 3)])
    flips = [[(0, 1), (2, 3)], [(1, 0), (2, 3)], [(0, 1), (3, 2)], [(1, 0), (3, 2)]]
    cosines = torch.stack([geometry.cosine(vectors, geometry.concept(p).dual) for p in flips])
    assert (cosines.amax(0) > 1 - 1e-12).all() and cosines.argmax(0).bincount().min() > 400


def test_rotated_is_distributed_as_an_explicit_rotation_of_the_metric(geometry):
    concept, vectors = draw_vectors(geometry, "rotated")
    Q = torch.tensor(ortho_group.rvs(8, 2000, random_state=0))
    explicit = torch.linalg.inv(Q @ geometry.covariance @ Q.mT) @ concept.measurement.raw
    for axis in (concept.measurement.raw, geometry.eigenvectors[:, 0]):
        samples = (torch.cosine_similarity(v, axis, dim=1) for v in (vectors.raw, explicit))
        assert ks_2samp(*samples).pvalue > 0.01


def test_registered_method_runs_by_name_and_receives_the_model():
    model, tokenizer, received = tiny.model("llama"), tiny.tokenizer(), []

    def doubled(fold):
        received.append((fold.model, fold.tokenizer))
        return fold.concept.intervention(shift=2.0).raw[None]

    with patch.dict(REGISTRY):
        built_in(Role.CANDIDATE, "twice the metric's vector")(doubled)
        experiment = Experiment({"g": tiny.GENDER}, tiny.TEXTS, methods=["metric", "doubled"])
    targets = experiment.run(model, tokenizer).methods.set_index("method").target
    assert targets["doubled"] == pytest.approx(2 * targets["metric"])
    assert received and all(m is model and t is tokenizer for m, t in received)


@pytest.mark.parametrize("result", [torch.zeros(48).double(), torch.zeros(1, 48), "hook", None])
def test_invalid_fit_result_names_the_method(result, monkeypatch):
    monkeypatch.setitem(REGISTRY, "toy", Method("toy", Role.CANDIDATE, lambda fold: result))
    model, concepts, contexts = planted()
    with pytest.raises(GeometryError, match="'toy'"):
        Experiment(concepts, contexts[:4], methods=["toy"]).run(model)


def test_users_method_does_not_get_a_built_ins_description(tmp_path):
    model, concepts, contexts = planted()
    options = {"methods": ["noop"], "edits": {"guide": Clamp}, "shifts": [1], "matched_effect": 0}
    write_report(Experiment(concepts, contexts[:4], **options).run(model), tmp_path / "page")
    assert REGISTRY["guide"].description not in (tmp_path / "page").read_text("utf-8")
    with pytest.raises(GeometryError, match="another name"):
        Experiment(concepts, contexts, edits={"random_layers": Clamp})
