import json
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from geomhooks import (
    ConceptDirection,
    ContrastDirection,
    GeometryError,
    Intervention,
    LayerVectors,
    RepresentationGeometry,
    WordDirection,
)
from geomhooks.core.directions import Concept
from geomhooks.core.files import write_atomically
from geomhooks.core.serialization import FORMAT_VERSION
from tests import tiny

STORED = Path(__file__).parents[1] / "stored"


def test_objects_round_trip_exactly(tmp_path):
    geometry = RepresentationGeometry.from_hf(
        tiny.model("phi").bfloat16(), tiny.tokenizer(), ridge=0.01, tokens=range(4, 150)
    )
    concept = geometry.concept(tiny.GENDER, "gender")
    copies = []
    for original in (geometry, concept, concept.intervention(2.0)):
        original.save(tmp_path / "file")
        copies.append(type(original).load(tmp_path / "file"))
        assert vars(copies[-1].basis) == vars(original.basis)
    for name, tensor in geometry.state_dict().items():
        torch.testing.assert_close(copies[0].state_dict()[name], tensor, rtol=0, atol=0)
    for restored in (copies[0].concept(tiny.GENDER, "gender"), copies[1]):
        assert restored.describe() == concept.describe()
        assert (restored.offset, restored.pairs) == (concept.offset, concept.pairs)
        assert restored.tokenizer_json == geometry.tokenizer_json
        assert torch.equal(restored.intervention(2.0).raw, copies[2].raw)
    assert copies[2].metric_derived and copies[2].tokens == {i for p in concept.pairs for i in p}
    assert [p.name for p in tmp_path.iterdir()] == ["file"]


def test_version_1_files_load():
    geometry = RepresentationGeometry.load(STORED / "geometry-v1.safetensors")
    concept = ConceptDirection.load(STORED / "concept-v1.safetensors")
    vector = Intervention.load(STORED / "intervention-v1.safetensors")
    assert (geometry.ridge, concept.name) == (0.5, "gender")
    assert geometry.basis == RepresentationGeometry.fit(geometry.weight.T).basis
    assert geometry.concept(tiny.GENDER).pairs == concept.pairs
    torch.testing.assert_close(geometry.concept(tiny.GENDER).intervention(2.0).raw, vector.raw)
    assert concept.measurement @ vector == pytest.approx(2.0)


def test_stored_words_and_layer_vectors_keep_their_meaning():
    words = WordDirection.load(STORED / "words-v2.safetensors")
    assert [row.tokens for row in words.table()] == [(" cat",), (" the", " queen")]
    assert (words.measurement @ words.intervention(2.0)).item() == pytest.approx(2.0)
    vectors = LayerVectors.load(STORED / "layer-vectors-v2.safetensors")
    assert (vectors.name, vectors.method, vectors.layers) == ("cat", "jacobian", (1, 2))
    assert vectors.basis == words.basis and vectors.tokens == words.measurement.tokens
    assert vectors.read(vectors.origins[1] + vectors[2], 2).item() == pytest.approx(0.5)


def read_file(path):
    with safe_open(path, "pt") as file:
        return load_file(path), json.loads(file.metadata()["fields"])


@pytest.mark.parametrize(
    ("cls", "name"),
    [
        (RepresentationGeometry, "geometry-v1"),
        (ConceptDirection, "concept-v2"),
        (ContrastDirection, "contrast-v2"),
        (Intervention, "activations-v2"),
        (WordDirection, "words-v2"),
        (LayerVectors, "layer-vectors-v2"),
    ],
)
def test_save_writes_every_tensor_and_field_of_stored_files(cls, name, tmp_path):
    path = STORED / f"{name}.safetensors"
    cls.load(path).save(tmp_path / "file")
    (tensors, fields), (stored_tensors, stored_fields) = map(read_file, (tmp_path / "file", path))
    torch.testing.assert_close(tensors, stored_tensors, rtol=0, atol=0)
    assert {key: fields[key] for key in stored_fields} == stored_fields


def test_concept_subclass_round_trips_without_serialization_code(geometry, tmp_path):
    @dataclass(frozen=True, eq=False, repr=False)
    class LabelledConcept(Concept):
        labels: tuple[str, ...]
        weights: torch.Tensor

    source = geometry.concept([(0, 1)])
    concept = LabelledConcept("a", source.measurement, source.dual, 0.5, ("b",), torch.ones(8))
    concept.save(tmp_path / "file")
    loaded = LabelledConcept.load(tmp_path / "file")
    assert (loaded.name, loaded.offset, loaded.labels) == ("a", 0.5, ("b",))
    assert torch.equal(loaded.intervention(2).raw, concept.intervention(2).raw)
    assert loaded.dual.metric_derived and not loaded.measurement.metric_derived
    assert geometry.measurement(loaded.weights).tokens == loaded.dual.tokens == {0, 1}


def test_load_rejects_invalid_files(geometry, tmp_path):
    path = tmp_path / "file"
    geometry.save(path)
    data, tensors = path.read_bytes(), {k: v.clone() for k, v in load_file(path).items()}
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    newer_header = json.dumps(
        json.loads(metadata["geomhooks"]) | {"format_version": FORMAT_VERSION + 1}
    )
    with pytest.raises(GeometryError, match="RepresentationGeometry.load"):
        Intervention.load(path)
    for corrupt, cause in [
        (lambda: path.write_bytes(data[:-9]), "truncated"),
        (lambda: path.write_bytes(b""), "truncated"),
        (lambda: path.write_bytes(data[:-99] + bytes(99)), "checksum"),
        (lambda: path.write_text("lo,hi\n" * 9), "not safetensors"),
        (lambda: save_file(tensors, path), "did not write"),
        (lambda: save_file(tensors, path, metadata | {"geomhooks": newer_header}), "Upgrade"),
    ]:
        corrupt()
        with pytest.raises(GeometryError, match=cause):
            RepresentationGeometry.load(path)


def test_failed_write_keeps_existing_file(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(KeyboardInterrupt), write_atomically(tmp_path / "file") as temporary_path:
        temporary_path.write_text("half")
        raise KeyboardInterrupt
    assert [(p.name, p.read_text()) for p in tmp_path.iterdir()] == [("file", "old")]
