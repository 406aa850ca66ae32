import copy

import pytest
import torch

from geomhooks import (
    ConceptDirection,
    Experiment,
    GeometryError,
    Intervention,
    Measurement,
    RepresentationGeometry,
)
from tests import tiny

PAIRS = [(4, 5), (6, 7)]
DERIVATIONS = {
    "unwhiten": lambda g, c: g.unwhiten(g.whiten(c.dual), "intervention"),
    "whitened": lambda g, c: g.unwhiten(c.whitened, "intervention"),
    "a whitened pair": lambda g, c: g.unwhiten(c.whitened_differences[0], Intervention),
    "raw": lambda g, c: g.intervention(c.measurement.raw),
    "raw of a temporary": lambda g, c: g.intervention((2 * c.intervention(1)).raw.detach()),
    "raw as a measurement": lambda g, c: g.dual(g.measurement(c.differences.raw[1])),
    "raw of a copy": lambda g, c: g.intervention(copy.deepcopy(c).dual.raw),
    "whitened of a copy": lambda g, c: g.unwhiten(copy.deepcopy(c).whitened, Intervention),
    "constructor": lambda g, c: Intervention(c.dual.raw, g.basis),
    "parameter": lambda g, c: g.intervention(torch.nn.Parameter(c.intervention(1).raw)),
    "declared": lambda g, c: g.intervention(c.dual.raw.sign(), tokens=c.dual.tokens),
    "unembeddings": lambda g, c: g.dual(g.unembeddings([5, 7])[0] - g.unembeddings([4, 6])[0]),
    "centroid": lambda g, c: g.dual(g.categorical(g.unembeddings([4, 5, 6, 7])).centroid),
    "hold": lambda g, c: g.concept(PAIRS[:1]).intervention(1, hold=[g.concept(PAIRS[1:])]),
    "stack": lambda g, c: g.dual(Measurement.stack([g.concept([p]).measurement for p in PAIRS])[0]),
}


@pytest.mark.parametrize("derivation", DERIVATIONS)
def test_tokens_propagate_to_derived_vectors(derivation, geometry):
    assert DERIVATIONS[derivation](geometry, geometry.concept(PAIRS)).tokens == {4, 5, 6, 7}


def test_tokens_survive_files_and_do_not_leak_to_other_tensors(geometry, tmp_path):
    concept = geometry.concept(PAIRS)
    concept.save(tmp_path / "concept")
    concept.dual.save(tmp_path / "vector")
    loaded = ConceptDirection.load(tmp_path / "concept")
    for raw in (loaded.whitened, loaded.dual.raw, Intervention.load(tmp_path / "vector").raw):
        assert type(raw) is torch.Tensor and geometry.intervention(raw).tokens == {4, 5, 6, 7}
    parameter = torch.nn.Parameter(torch.ones(8, dtype=torch.float64))
    assert (geometry.intervention(parameter) + concept.dual).tokens == {4, 5, 6, 7}
    assert (
        not geometry.intervention(parameter).tokens
        and not geometry.measurement(geometry.mean).tokens
    )


def test_experiment_rejects_rewrapped_vector_of_held_out_pairs():
    model, pairs = tiny.model("llama"), [(i, 40 + i) for i in range(4, 10)]
    geometry = RepresentationGeometry.from_hf(model)
    leaked = geometry.unwhiten(geometry.concept(pairs).whitened, "intervention")
    with pytest.raises(GeometryError, match="held out"):
        Experiment({"a": pairs}, [[5, 6]], interventions={"mine": {"a": leaked}}).run(model)


def test_token_ids_accept_any_integer_type():
    geometry = RepresentationGeometry.from_hf(tiny.model("llama"), tiny.tokenizer())
    ids = torch.tensor([geometry.token_id(" king"), geometry.token_id(" queen")])
    for form in (ids, ids.numpy(), ids.int()[:, None], [i.numpy() for i in ids]):
        assert geometry.spell(*form) == " king queen"
        assert [geometry.token_id(i) for i in form] == ids.tolist()
        assert geometry.concept([tuple(form)]).name == "king->queen"
    for invalid in (ids, 1.0, torch.tensor(True), "king"):
        with pytest.raises(GeometryError, match="not a token ID"):
            geometry.spell(invalid)
