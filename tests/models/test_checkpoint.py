"""`from_checkpoint` on local directories."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from geomhooks import GeometryError, RepresentationGeometry, Steer, UnsupportedModelError, attach
from tests import tiny

from_checkpoint = RepresentationGeometry.from_checkpoint


@pytest.mark.parametrize("name", tiny.SUPPORTED)
def test_checkpoint_geometry_matches_loaded_model(name, tmp_path):
    hf = tiny.model(name)
    hf.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    state = torch.get_rng_state()
    stored, live = from_checkpoint(tmp_path), RepresentationGeometry.from_hf(hf, tiny.tokenizer())
    assert torch.equal(torch.get_rng_state(), state)
    assert (stored.basis, stored.diagnostics) == (live.basis, live.diagnostics)
    assert stored.concept(tiny.GENDER).offset == live.concept(tiny.GENDER).offset


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("tied", [True, False])
def test_only_head_shard_is_required(tied, dtype, tmp_path):
    hf = tiny.model("llama", tie_word_embeddings=tied).to(dtype)
    hf.save_pretrained(tmp_path, max_shard_size="8KB")
    shards = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    head_shard = shards["model.embed_tokens.weight" if tied else "lm_head.weight"]
    assert len(set(shards.values())) > 2
    for shard in set(shards.values()) - {head_shard}:
        (tmp_path / shard).unlink()
    geometry = from_checkpoint(tmp_path)
    assert geometry.weight.dtype == dtype
    assert geometry.basis == RepresentationGeometry.from_hf(hf.float()).basis
    attach(hf, Steer(geometry.concept([(4, 5)]).intervention())).remove()


@pytest.mark.parametrize("name", tiny.REFUSED)
def test_unsupported_architecture_is_rejected(name, tmp_path):
    tiny.model(name).save_pretrained(tmp_path)
    with pytest.raises(UnsupportedModelError, match=f"{tiny.REFUSED[name][2]}|causal decoder"):
        from_checkpoint(tmp_path)


def test_missing_and_damaged_weights_are_reported(tmp_path):
    tiny.model("llama").save_pretrained(tmp_path)
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4])
    with pytest.raises(GeometryError, match="damaged"):
        from_checkpoint(tmp_path)
    weights.unlink()
    with pytest.raises(GeometryError, match="no model.safetensors"):
        from_checkpoint(tmp_path)


def test_remote_code_is_never_run(tmp_path):
    tiny.model("llama").save_pretrained(tmp_path)
    (tmp_path / "custom.py").write_text("raise SystemExit")
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UnsupportedModelError, match="does not know 'custom'"):
        from_checkpoint(tmp_path)


def edit_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def edit_tensors(path, **tensors):
    stored = {name: t.clone() for name, t in load_file(path).items()}
    save_file(stored | tensors, path, {"format": "pt"})


def save_other_weights(directory, **options):
    tiny.model("llama", seed=1, tie_word_embeddings=True).save_pretrained(directory, **options)


def save_shards_over_file(directory):
    save_other_weights(directory, max_shard_size="24KB")


def save_file_over_shards(directory):
    tiny.model("llama", seed=2).save_pretrained(directory, max_shard_size="24KB")
    save_other_weights(directory)


def name_weights_file(directory):
    save_other_weights(directory / "inner")
    edit_json(directory / "config.json", transformers_weights="inner/model.safetensors")


def name_index_file(directory):
    save_shards_over_file(directory)
    edit_json(directory / "config.json", transformers_weights="model.safetensors.index.json")


def add_versioned_config(directory):
    (directory / "config.4.0.0.json").write_text((directory / "config.json").read_text())
    save_other_weights(directory / "inner")
    edit_json(directory / "config.4.0.0.json", transformers_weights="inner/model.safetensors")
    edit_json(directory / "config.json", configuration_files=["config.4.0.0.json"])


def declare_bfloat16(directory):
    edit_json(directory / "config.json", dtype="bfloat16")


def create_head():
    return torch.randn(tiny.VOCAB, 32, generator=torch.Generator().manual_seed(0))


def store_untied_head(directory):
    edit_tensors(directory / "model.safetensors", **{"lm_head.weight": create_head()})


def store_head_under_base_prefix(directory):
    edit_tensors(directory / "model.safetensors", **{"model.lm_head.weight": create_head()})


def store_head_missing_from_index(directory):
    save_shards_over_file(directory)
    (directory / "model.safetensors").unlink(missing_ok=True)
    edit_tensors(max(directory.glob("*.safetensors")), **{"lm_head.weight": create_head()})


def declare_classifier_name(directory):
    edit_json(directory / "config.json", architectures=["ClassificationTunedLlama"])


@pytest.mark.parametrize(
    "change",
    [
        save_shards_over_file,
        save_file_over_shards,
        name_weights_file,
        name_index_file,
        add_versioned_config,
        declare_bfloat16,
        store_untied_head,
        store_head_under_base_prefix,
        store_head_missing_from_index,
        declare_classifier_name,
    ],
)
def test_head_matches_from_pretrained(change, tmp_path):
    tiny.model("llama", tie_word_embeddings=True).save_pretrained(tmp_path)
    change(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(from_checkpoint(tmp_path).weight, loaded.lm_head.weight)


def test_classifier_is_rejected_under_any_class_name(tmp_path):
    loader = transformers.AutoModelForSequenceClassification
    tiny.model("llama", loader=loader, tie_word_embeddings=True).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", architectures=["MyScorer"])
    with pytest.raises(UnsupportedModelError, match="is a classifier"):
        from_checkpoint(tmp_path)


def test_weights_outside_directory_are_rejected(tmp_path):
    tiny.model("llama").save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", transformers_weights="../model.safetensors")
    with pytest.raises(GeometryError, match="../model.safetensors.*outside"):
        from_checkpoint(tmp_path)
