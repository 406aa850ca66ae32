"""FP8 checkpoints, which transformers dequantizes on hardware without FP8 support."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from geomhooks import RepresentationGeometry
from geomhooks.models.loading import load_model
from tests import tiny


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU may keep the weights in FP8")
@pytest.mark.filterwarnings("ignore:float16 is slow")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_fp8_checkpoint_loads_in_requested_dtype(tmp_path, dtype):
    model = tiny.model("llama").bfloat16()
    model.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    dequantized = dict(tensors)
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        tensors[name] = (2 * tensors[name]).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = torch.full([n // 16 for n in tensors[name].shape], 0.5)
        dequantized[name] = tensors[name].float() / 2
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    model.config.quantization_config = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    model.config.save_pretrained(tmp_path)
    reference = tiny.model("llama")
    reference.load_state_dict(dequantized)

    loaded, _ = load_model(str(tmp_path), None, "cpu", dtype)
    assert {parameter.dtype for parameter in loaded.parameters()} == {getattr(torch, dtype)}
    ids, tolerance = torch.tensor([[5, 6, 7]]), 1e-5 if dtype == "float32" else 0.1
    assert (loaded(ids).logits - reference(ids).logits).abs().max() < tolerance
    expected_basis = RepresentationGeometry.from_hf(reference).basis
    assert RepresentationGeometry.from_checkpoint(str(tmp_path)).basis == expected_basis
