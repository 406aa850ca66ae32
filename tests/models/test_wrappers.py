import peft
import pytest
import torch
from torch import distributed, nn
from torch.testing import assert_close
from transformers import AutoModelForSequenceClassification

from geomhooks import (
    Experiment,
    GeometryError,
    MultiObjectiveGeometry,
    Record,
    RepresentationGeometry,
    Steer,
    UnsupportedModelError,
    attach,
)
from geomhooks.models.loading import load_model
from tests import tiny
from tests.models import variants


@pytest.fixture
def process_group():
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


@pytest.mark.parametrize("wrap", [nn.parallel.DistributedDataParallel, nn.DataParallel])
def test_single_device_data_parallel_is_unwrapped(wrap, process_group):
    rig = tiny.Rig("llama", "hf")
    wrapped = wrap(rig.hf)
    assert RepresentationGeometry.from_hf(wrapped).basis == rig.geometry.basis
    strength = nn.Parameter(torch.tensor(2.0))
    with attach(wrapped, Steer(rig.vector, strength, where="last")):
        change = wrapped(rig.ids).logits - rig.twin(rig.ids).logits
    assert_close(change[0, -1].double(), 2 * rig.bias, atol=1e-4, rtol=0)
    change[0, -1, 5].backward()
    assert strength.grad.item() == pytest.approx(rig.bias[5].item(), abs=1e-4)
    experiment = Experiment({"g": tiny.GENDER}, tiny.TEXTS, methods=["metric"], shifts=[2])
    summaries = [experiment.run(model, rig.tokenizer).summary for model in (wrapped, rig.twin)]
    assert summaries[0].equals(summaries[1])


def test_data_parallel_over_several_gpus_gets_remedy():
    rig = tiny.Rig("llama", "hf")
    wrapped = nn.DataParallel(rig.hf)
    wrapped.device_ids = [0, 1]
    with pytest.raises(UnsupportedModelError, match=r"wrapper's \.module"):
        attach(wrapped, Steer(rig.vector))
    # A trainer wraps the model after the hooks were attached, and then calls such copies.
    with attach(rig.hf, Steer(rig.vector)), pytest.raises(GeometryError, match="DataParallel"):
        rig.hf._replicate_for_data_parallel()(rig.ids)


def test_beams_under_lora_keep_their_prompts_strengths_and_positions(tmp_path):
    model, tokenizer = variants.lora(tmp_path / "model"), tiny.tokenizer()
    concept = RepresentationGeometry.from_hf(model, tokenizer).concept(tiny.GENDER)
    vector, strengths = concept.intervention(shift=3.0), [0.0, 4.0, -4.0]
    inputs = tokenizer(tiny.TEXTS, padding=True, padding_side="left", return_tensors="pt")
    options = {"max_new_tokens": 3, "eos_token_id": None, "num_beams": 2}
    head, reader = model.get_output_embeddings(), Record(concept)
    bias = torch.outer(torch.tensor(strengths), head.weight @ vector.raw.float())
    with head.register_forward_hook(lambda *a: a[2] + bias.repeat_interleave(2, 0)[:, None]):
        expected = model.generate(**inputs, **options)
    with attach(model, Steer(vector, strengths, where="last"), reader):
        assert torch.equal(model.generate(**inputs, **options), expected)
    lengths = inputs.attention_mask.sum(1).repeat_interleave(2)
    assert reader.frame().query("step == 0").position.tolist() == (lengths - 1).tolist()


def test_head_is_active_adapters_copy(tmp_path):
    model = variants.lora_reward_model(tmp_path / "model")
    score = model.get_base_model().score
    trained = MultiObjectiveGeometry.from_hf(model)
    assert torch.equal(trained.weight.raw.float(), score.modules_to_save["default"].weight)
    with attach(model, Record(*trained.objectives)), model.disable_adapter():
        original = MultiObjectiveGeometry.from_hf(model)
        with pytest.raises(GeometryError, match="head was replaced"):
            model(torch.tensor([[5, 6]]))
    assert torch.equal(original.weight.raw.float(), score.original_module.weight)


def test_reward_head_with_adapter_on_raises(tmp_path):
    base = tiny.model("llama", loader=AutoModelForSequenceClassification)
    config, folder = peft.LoraConfig(target_modules=["score"]), tmp_path / "model"
    model = variants.adapted(config, folder, base, AutoModelForSequenceClassification)
    with pytest.raises(UnsupportedModelError, match="merge_and_unload"):
        MultiObjectiveGeometry.from_hf(model)
    with pytest.raises(UnsupportedModelError, match="merge_and_unload"):
        MultiObjectiveGeometry.from_checkpoint(folder)


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings=True`")
def test_trained_copy_of_tied_embedding_is_not_taken_for_head(tmp_path):
    config = peft.LoraConfig(**variants.LORA, modules_to_save=["embed_tokens"])
    variants.adapted(config, tmp_path / "model", tiny.model("llama", tie_word_embeddings=True))
    with pytest.raises(UnsupportedModelError, match="embedding that is tied"):
        RepresentationGeometry.from_checkpoint(tmp_path / "model")


@pytest.mark.parametrize("size", [None, tiny.VOCAB - 10, tiny.VOCAB + 32])
def test_adapter_is_loaded_with_its_own_vocabulary_size_whatever_tokenizers(size, tmp_path):
    folder, tokenizer = tmp_path / "model", tiny.tokenizer()
    model = variants.lora(folder)
    if size is not None:
        model.resize_token_embeddings(size, mean_resizing=False)
        model.save_pretrained(folder, save_embedding_layers=True)
    # Gemma 3's small models have such a token, with no row.
    tokenizer.add_tokens([f"<{i}>" for i in range(len(tokenizer), tiny.VOCAB + 1)])
    tokenizer.save_pretrained(folder)
    loaded, _ = load_model(str(folder), None, "cpu", "float32")
    ids = torch.tensor([[3, 4, 5]])
    torch.testing.assert_close(loaded(ids).logits, model(ids).logits)
