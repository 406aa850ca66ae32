"""Models that cast the logits of a bfloat16 head to float32."""

import pytest
import torch
import transformers

from geomhooks import GeometryError
from tests.generation.common import experiment

SIZES = {"vocab_size": 160, "hidden_size": 32, "pad_token_id": 0, "initializer_range": 0.2}
MAMBA = {"num_hidden_layers": 1, "state_size": 4}
CONFIGS = {
    "mamba": MAMBA,
    "falcon_mamba": MAMBA,
    "mamba2": MAMBA | {"num_heads": 8, "head_dim": 8, "n_groups": 1, "chunk_size": 4},
    "nemotron_h": {
        "layers_block_type": ["mamba", "attention"],
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "head_dim": 8,
        "mamba_num_heads": 8,
        "mamba_head_dim": 8,
        "ssm_state_size": 4,
        "n_groups": 1,
        "chunk_size": 4,
    },
}


def build_model(model_type):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES | CONFIGS[model_type])
    return transformers.AutoModelForCausalLM.from_config(config).eval().bfloat16()


@pytest.mark.parametrize("model_type", CONFIGS)
def test_bfloat16_effects_match_float32(model_type):
    model, design = build_model(model_type), experiment(methods=["metric", "guide"])
    actual = design.generate(model, new_tokens=2).summary
    expected = design.run(model.float()).summary
    assert actual.kl.tolist() == pytest.approx(expected.kl.tolist(), rel=0.1)


def test_live_check_still_detects_modified_logits():
    model = build_model("mamba")
    model.lm_head.register_forward_hook(lambda _module, _args, logits: 1.1 * logits)
    with pytest.raises(GeometryError, match="unedited logits differ"):
        experiment().run(model)
