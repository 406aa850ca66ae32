"""Models that do not accept the standard cache of transformers."""

import pytest
import torch
import transformers

from geomhooks import Guide, RepresentationGeometry, attach
from tests.generation.common import (
    TRAIN_PAIRS,
    applied,
    edits,
    experiment,
    ids,
    prompt_ids,
    prompts,
)
from tests.generation.oracle import decode_without_cache

CONFIGS = {
    "minimax": {
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "num_local_experts": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "initializer_range": 0.2,
    },
    "rwkv": {},
}


def build_model(model_type):
    torch.manual_seed(0)
    sizes = {"vocab_size": 160, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    config = transformers.AutoConfig.for_model(
        model_type, eos_token_id=None, **sizes | CONFIGS[model_type]
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize("model_type", CONFIGS)
def test_generate_matches_uncached_loop(model_type):
    model = build_model(model_type)
    study = experiment(prompts(3), edits=edits(model, ["guided", "trunk"]))
    for row in study.generate(model, new_tokens=4, temperature=0).texts.itertuples():
        with applied(model, row.method, row.shift):
            assert ids(row) == decode_without_cache(model, prompt_ids(row), 4)


def test_guide_sees_cached_tokens_when_first_layer_is_linear():
    model = build_model("minimax")
    vector = RepresentationGeometry.from_hf(model).concept(TRAIN_PAIRS).intervention(shift=8.0)
    input_ids = torch.tensor([[5, 50, 51, 52]])
    with attach(model, Guide(vector)), torch.no_grad():
        expected = model(input_ids, use_cache=False).logits[:, -1]
        cache = model(input_ids[:, :-1], use_cache=True).past_key_values
        actual = model(
            input_ids[:, -1:], past_key_values=cache, position_ids=torch.tensor([[3]])
        ).logits
    torch.testing.assert_close(actual[:, -1], expected, atol=1e-3, rtol=0)
