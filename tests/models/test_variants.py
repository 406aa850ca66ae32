"""Each kind of model through the API, the commands and `from_checkpoint`."""

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from geomhooks import (
    Experiment,
    GeometryError,
    Guide,
    MultiObjectiveGeometry,
    Record,
    RepresentationGeometry,
    Steer,
    UnsupportedModelError,
    attach,
)
from tests import tiny
from tests.models import variants

pytestmark = pytest.mark.filterwarnings("ignore:MatMul8bitLt")
EXPERIMENT = Experiment(
    {"gender": tiny.GENDER}, tiny.TEXTS, methods=["metric", "guide"], shifts=[2]
)


@pytest.fixture(scope="module", params=variants.LANGUAGE_MODELS)
def variant(request, tmp_path_factory):
    """A model, its checkpoint directory, and its logits for the first text."""
    directory = tmp_path_factory.mktemp("variant") / "model"
    model = variants.LANGUAGE_MODELS[request.param](directory)
    with torch.no_grad():
        return model, directory, model(encode_prompt()).logits[0]


def encode_prompt():
    return tiny.tokenizer()(tiny.TEXTS[:1], return_tensors="pt").input_ids


def fit_gender(model):
    return RepresentationGeometry.from_hf(model, tiny.tokenizer()).concept(tiny.GENDER)


def compute_gap(logits, concept):
    lo, hi = torch.tensor(concept.pairs).T
    return (logits[..., hi].double() - logits[..., lo]).mean(-1)


@torch.no_grad()
def test_hooks_read_and_shift_model_logits(variant):
    model, _, unedited = variant
    concept = fit_gender(model)
    recorder, vector = Record(concept), concept.intervention(shift=3.0)
    with attach(model, recorder, Steer(vector, where="last")):
        gap_changes = compute_gap(model(encode_prompt()).logits[0] - unedited, concept)
    assert gap_changes.tolist() == pytest.approx([0] * (len(gap_changes) - 1) + [3], abs=1e-4)
    readings = recorder.frame().reading.tolist()
    assert readings == pytest.approx(compute_gap(unedited, concept).tolist(), abs=1e-4)

    ids = encode_prompt().expand(2, -1)
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 3, "eos_token_id": None}
    plain = model.generate(input_ids=ids, **options)
    for hook in (Steer(vector, [0, 20], where="last"), Guide(vector, [0, 20])):
        with attach(model, hook):
            edited = model.generate(input_ids=ids, **options)
        assert edited[0, ids.shape[1]] == plain[0, ids.shape[1]]
        assert not torch.equal(edited[1], plain[1])


def test_checkpoint_head_matches_live_model(variant):
    model, directory, _ = variant
    stored, live = (
        RepresentationGeometry.from_checkpoint(directory).concept(tiny.GENDER),
        fit_gender(model),
    )
    assert stored.basis == live.basis
    assert_close(stored.dual.raw, live.dual.raw)


def test_steer_command_matches_live_model(variant, tmp_path):
    _, directory, unedited = variant
    rows = variants.steer_command(directory, tmp_path)["shifts"]
    expected = unedited[-1].softmax(0).topk(5).values.tolist()
    assert [top["probability"] for top in rows[0]["top"]] == pytest.approx(expected, abs=1e-4)
    assert rows[1]["top"] != rows[0]["top"]


@pytest.mark.package
def test_run_command_matches_live_experiment(variant, tmp_path):
    model, directory, _ = variant
    (tmp_path / "gender.csv").write_text("lo,hi\nking,queen\nman,woman\nhe,she\n")
    (tmp_path / "contexts.txt").write_text("\n".join(tiny.TEXTS))
    inputs = ["--concepts", tmp_path / "gender.csv", "--contexts", tmp_path / "contexts.txt"]
    options = ["--methods", "metric,guide", "--shifts", 2, "--generate", "--new-tokens", 2]
    output = variants.command("run", directory, *inputs, *options, "--out", tmp_path / "out")
    live = EXPERIMENT.generate(model, tiny.tokenizer(), new_tokens=2)
    kl = [row["kl"] for row in output["summary"] if row["method"] in ("metric", "guide")]
    assert kl == pytest.approx(live.summary.kl.tolist())
    assert output["manifest"]["model"]["name"] == str(directory)


def test_experiment_runs_when_8_bit_layers_couple_positions(tmp_path):
    model = variants.WRAPPED["8-bit"](tmp_path / "model")
    one, other = (model(torch.tensor([[3, 4, *end]])).logits[0, :2] for end in ([5, 8], [6, 7]))
    assert (one - other).abs().max() > 1e-3
    results = EXPERIMENT.generate(model, tiny.tokenizer(), new_tokens=2, batch_size=2)
    assert results.manifest["live_check"]["conditions"] > 0


def create_readers(model, directory):
    """Returns functions that read the model through the API, `from_checkpoint` and a command."""
    return (
        lambda: RepresentationGeometry.from_hf(model),
        lambda: RepresentationGeometry.from_checkpoint(directory),
        lambda: variants.steer_command(directory, directory),
    )


@pytest.mark.parametrize("name", tiny.REFUSED_TEXT_SIDES)
def test_soft_capped_text_model_is_rejected(name, tmp_path):
    for read in create_readers(variants.saved(tiny.model(name), tmp_path), tmp_path):
        with pytest.raises(UnsupportedModelError, match="soft cap"):
            read()


def test_gemma_3n_error_names_soft_cap_not_vision_library(tmp_path):
    text = variants.saved(tiny.model("gemma3n"), tmp_path).config.to_dict()
    transformers.AutoConfig.for_model("gemma3n", text_config=text).save_pretrained(tmp_path)
    for read in create_readers(None, tmp_path)[1:]:
        with pytest.raises(UnsupportedModelError, match="soft cap"):
            read()


class AllocationLimit(TorchDispatchMode):
    """Fails if an operation allocates more than 100 MB."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not result.is_meta:
            assert result.untyped_storage().nbytes() < 1e8
        return result


def test_gemma_4_default_config_is_verified_in_bounded_memory(tmp_path):
    config = transformers.AutoConfig.for_model("gemma4")
    text = config.text_config
    embedding_width = text.num_hidden_layers * text.hidden_size_per_layer_input
    assert 4 * text.vocab_size_per_layer_input * embedding_width > 8e9
    config.save_pretrained(tmp_path)
    save_file({"unused": torch.zeros(1)}, tmp_path / "model.safetensors")
    # The head is looked up only after the architecture has passed verification.
    with AllocationLimit(), pytest.raises(GeometryError, match="no vocabulary head"):
        RepresentationGeometry.from_checkpoint(tmp_path)


def test_head_with_adapter_is_rejected(tmp_path):
    with pytest.warns(UserWarning, match="save_embedding_layers"):
        model = variants.lora(tmp_path / "model", target_modules=["lm_head"])
    for read in create_readers(model, tmp_path / "model"):
        with pytest.raises(UnsupportedModelError, match="merg"):
            read()


def test_classifier_with_tied_embeddings_is_rejected(tmp_path):
    loader = transformers.AutoModelForSequenceClassification
    model = variants.saved(tiny.model("llama", loader=loader, tie_word_embeddings=True), tmp_path)
    for read in (*create_readers(model, tmp_path), lambda: EXPERIMENT.run(model, tiny.tokenizer())):
        with pytest.raises(UnsupportedModelError, match="not a causal decoder"):
            read()


def test_pickled_weights_are_rejected(tmp_path):
    model = variants.saved(tiny.model("llama"), tmp_path)
    (tmp_path / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    for read in create_readers(model, tmp_path)[1:]:
        with pytest.raises(GeometryError, match="only as pytorch_model.bin.*pickle"):
            read()


@pytest.mark.parametrize("name", variants.REWARD_MODELS)
def test_reward_head_readings_match_model_scores(name, tmp_path):
    directory, tokenizer = tmp_path / "model", tiny.tokenizer()
    model = variants.REWARD_MODELS[name](directory)
    geometry = MultiObjectiveGeometry.from_checkpoint(directory)
    assert geometry.basis == MultiObjectiveGeometry.from_hf(model).basis

    texts, recorder = [*tiny.TEXTS, "so she saw cats"], Record(*geometry.objectives)
    with torch.no_grad(), attach(model, recorder):
        rows = [tokenizer(text, return_tensors="pt").input_ids for text in texts]
        scores = torch.cat([model(input_ids=ids).logits for ids in rows])
    readings = [values.view(-1, geometry.n_objectives)[-1] for values in recorder.values]
    assert_close(torch.stack(readings).float(), scores)

    (tmp_path / "texts.txt").write_text("\n".join(texts))
    options = ["--texts", tmp_path / "texts.txt", "--out", tmp_path / "heatmap.svg"]
    output = variants.command("objectives", directory, *options, "--push", geometry.names[0])
    assert output["about_pushes"]["probability"] == ("none" if "ArmoRM" in name else "softmax")
    assert recorder.frame().text[0] == texts[0]
    measured = output["measured"]
    expected = scores.T.corrcoef()[np.triu_indices(geometry.n_objectives, 1)]
    assert [row["correlation"] for row in measured] == pytest.approx(expected.tolist(), abs=1e-4)
