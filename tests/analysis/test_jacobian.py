from functools import partial

import peft
import pytest
import torch
import transformers
from torch.nn.functional import cosine_similarity, normalize
from torch.testing import assert_close

from geomhooks import (
    GeometryError,
    Record,
    RepresentationGeometry,
    Steer,
    activations,
    attach,
    fit_layer_vectors,
)
from tests import tiny
from tests.hooks.layered import (
    BLOCK_COUNT,
    CONTEXTS,
    DeepRig,
    build_model,
    capture_blocks,
    get_blocks,
    hook_outputs,
)
from tests.models import variants

fit = partial(fit_layer_vectors, layers="all", contexts=CONTEXTS)


def build_gender(model):
    return RepresentationGeometry.from_hf(model, tiny.tokenizer()).concept(tiny.GENDER)


def sum_readings(model, concept, layer, offset):
    """The readings after each context's first position, with `offset` added at those positions."""
    inputs = []
    with model.get_output_embeddings().register_forward_pre_hook(lambda _, a: inputs.append(a[0])):
        for row in CONTEXTS:

            def add_offset(h, row=row):
                count = len(row) - 1
                return torch.cat([h[:, :-count], (h[:, -count:] + offset).to(h.dtype)], 1)

            with hook_outputs({get_blocks(model)[layer]: add_offset}):
                model(torch.tensor([row]))
    used = [h[0, 1 - len(row) :] for h, row in zip(inputs, CONTEXTS, strict=True)]
    return (torch.cat(used).double() @ concept.measurement.raw).sum()


def compute_gradients(model, concept):
    offsets = torch.zeros(BLOCK_COUNT, concept.basis.d_model, requires_grad=True)
    total = sum(sum_readings(model, concept, i, offset) for i, offset in enumerate(offsets))
    return torch.autograd.grad(total, offsets)[0].double()


def assert_parallel(actual, expected, min_cosine=1 - 1e-6):
    assert cosine_similarity(actual, expected.double(), dim=-1).min() > min_cosine


@pytest.mark.parametrize("kind", ["pairs", "words", "contrast"])
@torch.no_grad()
def test_direction_equals_finite_differences(kind):
    rig = DeepRig("gpt2", dtype=torch.float64)
    h = activations(rig.model, rig.geometry, [[5, 6], [7, 8], [9, 3], [4, 12]])
    concept = {
        "pairs": rig.gender,
        "words": rig.geometry.concept_from_words(["cat", "the dogs"]),
        "contrast": rig.geometry.contrast(h[:2], h[2:]),
    }[kind]
    evaluate = partial(sum_readings, rig.twin, concept, 1)
    steps = 1e-5 * torch.eye(32, dtype=torch.float64)
    expected = torch.stack([evaluate(step) - evaluate(-step) for step in steps])
    actual = fit(rig.model, concept).directions[1]
    assert_close(normalize(actual, dim=0), normalize(expected, dim=0), atol=1e-7, rtol=0)


def test_direction_equals_jacobian_lens_by_chain_rule():
    from transformer_lens.tools.analysis import JacobianLens

    rig, text = DeepRig("llama", "bridge"), tiny.TEXTS[0]
    lens = JacobianLens.fit(
        rig.model, [text], corpus="tiny", skip_first_positions=1, show_progress=False
    )
    # The lens ends at the last block's output. A huge epsilon makes the final norm linear.
    norm = rig.model.ln_final.original_component
    norm.variance_epsilon = 1e12
    covector = norm.weight.detach().double() * rig.gender.measurement.raw
    expected = torch.stack([covector @ lens.jacobians[i].double() for i in range(3)])
    row = rig.model.to_tokens(text)[0, :-1].tolist()  # The lens omits the last position.
    assert_parallel(fit(rig.model, rig.gender, contexts=[row]).directions[:3], expected)


@pytest.mark.parametrize(
    ("name", "backend"),
    [(name, "hf") for name in tiny.SUPPORTED | tiny.MULTIMODAL]
    + [(name, "bridge") for name in tiny.SUPPORTED],
)
def test_every_family_gives_oracles_vectors_and_edit(name, backend):
    twin, hf = build_model(name), build_model(name)
    model = tiny.bridge(hf) if backend == "bridge" else hf
    concept = build_gender(model)
    vectors = fit(model, concept)
    assert_parallel(vectors.directions, compute_gradients(twin, concept))
    h = torch.cat([capture_blocks(twin, row)[:, 1:] for row in CONTEXTS], 1)
    scales = (h - h.mean(1, keepdim=True)).norm(dim=-1).median(1).values
    assert_close(vectors.directions.norm(dim=1), scales, atol=0, rtol=1e-4)
    assert_close(vectors.origins, h.mean(1), atol=1e-3, rtol=1e-4)

    ids, edits = torch.tensor(CONTEXTS[:1]), (0.5 * vectors.directions / BLOCK_COUNT).float()
    additions = {block: edit.add for block, edit in zip(get_blocks(twin), edits, strict=True)}
    with attach(model, Steer(vectors, 0.5)), hook_outputs(additions):
        output = model(ids)
        assert_close(getattr(output, "logits", output), twin(ids).logits, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["llama", "gpt2", "mamba"])
def test_half_precision_agrees_with_float32_and_shares_vectors(name, dtype):
    full, half = build_model(name), build_model(name).to(dtype)
    concept = build_gender(full)
    expected, actual = fit(full, concept), fit(half, concept)
    assert_parallel(actual.directions, expected.directions, 0.98)
    attach(half, Steer(expected)).remove()
    attach(full, Steer(actual)).remove()


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(task_type="CAUSAL_LM", **variants.LORA),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
        peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    ],
    ids=["LoRA", "prompt tuning", "prefix tuning"],
)
def test_adapter_is_part_of_jacobian(config):
    torch.manual_seed(0)
    model = peft.get_peft_model(build_model(), config).eval()
    concept = build_gender(model)
    assert_parallel(fit(model, concept).directions, compute_gradients(model, concept))


@pytest.mark.parametrize("bits", ["load_in_4bit", "load_in_8bit"])
def test_quantized_layers_pass_gradients(bits, tmp_path):
    full = build_model(hidden_size=64, intermediate_size=64, head_dim=16)
    with torch.no_grad():  # Large random weights would amplify the quantization error.
        for weight in get_blocks(full).parameters():
            weight.mul_(0.5 if weight.ndim == 2 else 1)
    full.save_pretrained(tmp_path)
    config = transformers.BitsAndBytesConfig(**{bits: True})
    model = type(full).from_pretrained(tmp_path, quantization_config=config, device_map="cpu")
    concept, ids = build_gender(full), torch.tensor(CONTEXTS[:1])
    vectors = fit(model, concept)
    assert_parallel(vectors.directions, compute_gradients(model, concept), 0.99)
    assert_parallel(vectors.directions, fit(full, concept).directions, 0.7)
    with torch.no_grad():
        unedited = model(ids).logits
        with attach(model, Steer(vectors)):
            assert not torch.equal(model(ids).logits, unedited)
    assert_parallel(fit(model, concept).directions, vectors.directions, 0.99)


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_fit_leaves_training_model_as_it_was(mode, backend):
    rig = DeepRig("gpt2", backend)  # It has dropout.
    expected = compute_gradients(rig.twin, rig.gender)
    if backend == "hf":
        rig.hf.gradient_checkpointing_enable()
    rig.model.train()
    get_blocks(rig.hf)[1].eval().requires_grad_(False)
    weights = list(rig.hf.parameters())
    weights[0].grad = torch.ones_like(weights[0])

    def get_state():
        return (
            [(w.tolist(), w.requires_grad, w.grad is None or w.grad.tolist()) for w in weights],
            [module.training for module in rig.hf.modules()],
            tiny.hooks_of(rig.hf),
            torch.get_rng_state().tolist(),
            torch.is_grad_enabled(),
        )

    reader = Record(rig.gender)
    with mode(), attach(rig.model, reader):
        state = get_state()
        assert_parallel(fit(rig.model, rig.gender).directions, expected)
        assert get_state() == state and not reader.values


def test_batches_do_not_change_direction_or_origin():
    rig = DeepRig()
    once, repeated = (fit(rig.model, rig.gender, contexts=CONTEXTS * n) for n in (1, 100))
    assert_parallel(repeated.directions, once.directions)
    assert_close(repeated.origins, once.origins, atol=1e-4, rtol=1e-4)
    # Lengths are measured from a running mean, which 11 distinct tokens estimate poorly.
    assert_close(repeated.directions, once.directions, atol=0, rtol=0.15)


def test_defaults_need_no_data_and_select_equals_fit():
    rig = DeepRig()
    default = fit_layer_vectors(rig.model, rig.gender)
    selected = fit_layer_vectors(rig.model, rig.gender, layers=[-2, 0]).select(2)
    assert default.layers == (2,) and default.tokens == rig.gender.measurement.tokens
    assert_close(selected[2], default[2])


def test_invalid_input_is_refused():
    rig = DeepRig()
    for options, message in [
        ({"layers": 4}, "4 blocks"),
        ({"layers": []}, "empty"),
        ({"layers": "middle"}, "4 blocks"),
        ({"contexts": [[5], [6]]}, "longer texts"),
    ]:
        with pytest.raises(GeometryError, match=message):
            fit(rig.model, rig.gender, **options)
    with pytest.raises(GeometryError):
        fit(build_model(seed=1), rig.gender)
    for source in rig.vectors, rig.gender.intervention(1.0):
        with attach(rig.model, Steer(source)), pytest.raises(GeometryError, match="still attached"):
            fit(rig.model, rig.gender)
    with torch.inference_mode():
        model = build_model()
    with pytest.raises(GeometryError, match="inference_mode"):
        fit(model, rig.gender)
