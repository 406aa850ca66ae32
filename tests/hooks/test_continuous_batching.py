import pytest
import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

from geomhooks import Clamp, GeometryError, Guide, Record, Steer, attach
from tests import tiny

PROMPTS = [[5, 6, 7, 8], [9, 10]]


def generate_batch(rig, hook):
    with attach(rig.model, hook):
        outputs = rig.model.generate_batch(
            PROMPTS,
            generation_config=GenerationConfig(max_new_tokens=3, eos_token_id=2, pad_token_id=0),
            continuous_batching_config=ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=64),
            progress_bar=False,
        )
    return list(outputs.values())


def test_position_independent_edits_give_tokens_of_generate():
    rig = tiny.Rig("llama", "hf")
    for hook in (Steer(rig.vector), Clamp(rig.gender, 4.0, where=rig.gender.below(4))):
        with attach(rig.model, hook):
            expected = [rig.generate(torch.tensor([ids]), n=3)[0].tolist() for ids in PROMPTS]
        assert [output.generated_tokens for output in generate_batch(rig, hook)] == expected


@pytest.mark.parametrize(
    "build_hook",
    [
        Guide,
        lambda vector: Steer(vector, where="last"),
        lambda vector: Steer(vector, where=torch.ones(6, dtype=torch.bool)),
        lambda vector: Steer(vector, strength=[1.0, 2.0]),
    ],
)
def test_position_dependent_edits_raise_naming_generate_batch(build_hook):
    rig = tiny.Rig("llama", "hf")
    try:
        messages = [output.error for output in generate_batch(rig, build_hook(rig.vector))]
    except GeometryError as error:  # Newer releases of transformers propagate the error.
        messages = [str(error)]
    assert messages
    assert all("generate_batch" in text and "model.generate" in text for text in messages)


def test_record_frame_raises_naming_generate_batch():
    rig = tiny.Rig("llama", "hf")
    record = Record(rig.gender)
    assert all(output.error is None for output in generate_batch(rig, record))
    with pytest.raises(GeometryError, match="generate_batch"):
        record.frame()
