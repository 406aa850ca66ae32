"""PEFT wraps the model, and its prompt-learning adapters put virtual tokens before the text."""

import peft
import pytest
import torch
from torch.testing import assert_close

from geomhooks import GeometryError, Record, RepresentationGeometry, Steer, attach
from tests import tiny

VIRTUAL = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3}
ADAPTERS = {
    "prompt tuning": lambda: peft.PromptTuningConfig(**VIRTUAL),
    "prefix tuning": lambda: peft.PrefixTuningConfig(**VIRTUAL),
    "p-tuning": lambda: peft.PromptEncoderConfig(**VIRTUAL, encoder_hidden_size=8),
    "LoRA": lambda: peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False),
}
pytestmark = pytest.mark.filterwarnings("ignore:Position ids are not supported")


@pytest.fixture(params=ADAPTERS)
def adapted(request):
    rig = tiny.Rig("llama", "hf")
    torch.manual_seed(0)
    rig.model = peft.get_peft_model(rig.hf, ADAPTERS[request.param]()).eval()
    assert RepresentationGeometry.from_hf(rig.model).basis == rig.geometry.basis
    return rig


@pytest.mark.parametrize("side", ["left", "right"])
def test_forward_pass_edits_and_records_texts_own_positions(adapted, side):
    ids, mask = adapted.batch(side=side)
    before, width = adapted.model(ids, attention_mask=mask).logits, ids.shape[1]
    last = (mask == 1) & (mask.cumsum(1) == mask.sum(1, keepdim=True))
    for where, expected in [("last", last), (ids % 2 == 0, ids % 2 == 0)]:
        reader = Record(adapted.gender)
        with attach(adapted.model, reader, Steer(adapted.vector, where=where)):
            moved = (adapted.model(ids, attention_mask=mask).logits != before).any(-1)
        assert torch.equal(moved[:, -width:], expected) and not moved[:, :-width].any()
    frame, real = reader.frame(), mask == 1
    assert frame.token_id.tolist() == ids[real].tolist()
    assert frame.position.tolist() == (mask.cumsum(1) - 1)[real].tolist()
    gaps = adapted.gap(before, adapted.gender)[:, -width:][real]
    assert frame.reading.tolist() == pytest.approx(gaps.tolist(), abs=1e-4)


def test_padding_without_mask_raises(adapted):
    steer = Steer(adapted.vector, where="last")
    with attach(adapted.model, steer), pytest.raises(GeometryError, match="Pass attention_mask"):
        adapted.model(adapted.batch(side="right")[0])


def test_disabled_adapter_has_no_virtual_tokens(adapted):
    reader = Record(adapted.gender)
    with attach(adapted.model, reader), adapted.model.disable_adapter():
        adapted.model(adapted.ids)
    gaps = adapted.gap(adapted.twin(adapted.ids).logits, adapted.gender)[0]
    assert reader.frame().reading.tolist() == pytest.approx(gaps.tolist(), abs=1e-4)


def test_generation_is_steered_and_positions_are_right_or_refused(adapted):
    ids, mask = adapted.batch()

    def generate():
        options = {"max_new_tokens": 3, "eos_token_id": None, "attention_mask": mask}
        return adapted.model.generate(input_ids=ids, **options)

    unedited, reader = generate(), Record(adapted.gender)
    with adapted.head.register_forward_hook(lambda *a: a[2] + 4 * adapted.bias.float()):
        expected = generate()
    with attach(adapted.model, Steer(adapted.vector, 4, where="last"), reader):
        assert_close(generate(), expected)
    assert not torch.equal(expected, unedited)

    if not adapted.model.active_peft_config.is_prompt_learning:
        first = reader.frame().query("step == 0")
        assert first.position.tolist() == (mask.sum(1) - 1).tolist()
        return
    with pytest.raises(GeometryError, match="virtual tokens"):
        reader.frame()
    masked = Steer(adapted.vector, where=mask == 1)
    with attach(adapted.model, masked), pytest.raises(GeometryError, match="virtual tokens"):
        generate()
