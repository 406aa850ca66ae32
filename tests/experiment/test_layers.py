"""Layer methods and the layer sweep, against plain PyTorch hooks on one context at a time."""

import re
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch

from geomhooks import (
    Clamp,
    Experiment,
    GeometryError,
    LayerVectors,
    RepresentationGeometry,
    Results,
    Steer,
    attach,
    fit_layer_vectors,
)
from geomhooks.data import read_builtin_passages
from geomhooks.report import layer_sweep, write_report
from tests import tiny
from tests.generation.common import HELD_OUT_PAIRS, TRAIN_PAIRS, ids, prompts
from tests.models import variants

LAYER_COUNT = 4
RULES = ["all", "last", "prompt", "generated", (0, -1), slice(1, None), slice(-3, None, 2)]


def create_model(name="llama"):
    return tiny.model(name, num_hidden_layers=LAYER_COUNT)


def create_vectors(model, layers=(1, 2), width=32):
    generator = torch.Generator().manual_seed(0)
    tensors = {layer: torch.randn(width, generator=generator) for layer in layers}
    return LayerVectors.from_tensors(model, tensors)


def create_experiment(contexts=None, **options):
    defaults = {"held_out": {"c": HELD_OUT_PAIRS}, "shifts": [2], "matched_effect": 0}
    return Experiment({"c": TRAIN_PAIRS}, contexts or prompts(11), **defaults | options)


@contextmanager
def add_after_first(model, tensors):
    def add(vector, _module, _args, h):
        return torch.cat([h[:, :1], h[:, 1:] + vector.to(h)], 1)

    with ExitStack() as handles:
        for layer, vector in tensors.items():
            block = model.model.layers[layer]
            handles.enter_context(block.register_forward_hook(partial(add, vector)))
        yield


@torch.no_grad()
def compute_log_probs(model, contexts):
    logits = [model(torch.tensor([row])) for row in contexts]
    return torch.stack([getattr(x, "logits", x)[0, -1] for x in logits]).double().log_softmax(-1)


def measure_effects(model, edit, contexts):
    """The mean change of the held-out gaps and the mean KL, inside the context manager `edit`."""
    before = compute_log_probs(model, contexts)
    with edit():
        change = compute_log_probs(model, contexts) - before
    lo, hi = torch.tensor(HELD_OUT_PAIRS).T
    kl = -(before.exp() * change).sum(-1)
    return [(change[:, hi] - change[:, lo]).mean().item(), kl.mean().item()]


def get_effects(table, method):
    (row,) = table[table.method == method].itertuples()
    return [row.target, row.kl]


def fit_training_vectors(model, layers):
    concept = RepresentationGeometry.from_hf(model, tiny.tokenizer()).concept(TRAIN_PAIRS)
    return fit_layer_vectors(model, concept, layers=layers)


def test_jacobian_is_the_training_concepts_vectors_at_a_twentieth_of_the_shift():
    model = create_model()
    experiment = create_experiment(methods=["jacobian", "random"], layers=[0, 2], shifts=[10])
    results = experiment.run(model, tiny.tokenizer())
    vectors = fit_training_vectors(model, [0, 2])
    edit = partial(add_after_first, model, {i: 0.5 * vectors[i] for i in (0, 2)})
    expected = measure_effects(model, edit, prompts(11))
    assert get_effects(results.summary, "jacobian") == pytest.approx(expected, rel=1e-3)
    sites = {row["method"]: row["sites"] for row in results.manifest["sites"]}
    assert sites == {"jacobian": [0, 2], "random": ["head"], "random_layers": [0, 2]}
    assert results.methods.evaluator.tolist() == ["layers", "constant", "layers"]
    assert results.manifest["live_check"]["evaluators"] == ["constant", "layers"]


def test_difference_of_means_has_the_jacobians_length():
    model, tokenizer = create_model(), tiny.tokenizer()
    experiment = Experiment(
        {"c": tiny.GENDER[:1]},
        prompts(11),
        held_out={"c": HELD_OUT_PAIRS[-4:]},
        methods=["difference_of_means"],
        layers=1,
        shifts=[20],
        matched_effect=0,
    )
    difference = 0
    for length in (6, 12):
        for passage in read_builtin_passages():
            for sign, word in zip((-1, 1), tiny.GENDER[0], strict=True):
                row = tokenizer(passage).input_ids[-64:][:length] + tokenizer(word).input_ids
                states = model(torch.tensor([row]), output_hidden_states=True).hidden_states
                difference += sign * states[2][0, -1].detach()
    concept = RepresentationGeometry.from_hf(model, tokenizer).concept(tiny.GENDER[:1])
    length = fit_layer_vectors(model, concept, layers=1)[1].norm()
    edit = partial(add_after_first, model, {1: length * difference / difference.norm()})
    _, expected_kl = measure_effects(model, edit, prompts(11))
    assert experiment.run(model, tokenizer).summary.kl.item() == pytest.approx(expected_kl, 1e-3)


@pytest.mark.parametrize("name", [*tiny.SUPPORTED, *tiny.MULTIMODAL])
def test_skipping_lower_blocks_is_exact_in_each_family(name):
    model = create_model(name)
    vectors = create_vectors(model)
    results = create_experiment(methods=["noop"], interventions={"own": {"c": vectors}}).run(model)
    edit = partial(attach, model, Steer(vectors, 0.1, where=slice(1, None)))
    expected = measure_effects(model, edit, prompts(11))
    assert get_effects(results.summary, "own") == pytest.approx(expected, rel=1e-3, abs=1e-6)
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("where", RULES, ids=repr)
def test_each_position_rule_gives_the_hooks_effect(where, backend):
    hf = create_model()
    model = tiny.bridge(hf) if backend == "bridge" else hf
    vectors, concept = (
        create_vectors(model),
        RepresentationGeometry.from_hf(model).concept([(4, 5)]),
    )
    edits = {
        "steer": lambda _, shift: Steer(vectors, shift, where=where),
        "clamp": lambda _, shift: Clamp(vectors, shift, where=where),
        "head": lambda _, shift: Steer(concept.intervention(shift), where=where),
    }
    results = create_experiment(methods=["noop"], edits=edits).run(model)
    for name, create_hook in edits.items():
        expected = measure_effects(model, partial(attach, model, create_hook(None, 2)), prompts(11))
        assert get_effects(results.summary, name) == pytest.approx(expected, rel=1e-3, abs=1e-6)


@pytest.mark.parametrize("variant", ["bfloat16", "LoRA", "8-bit"])
def test_layer_methods_pass_the_live_check_on_variants(variant, tmp_path):
    model = {
        "bfloat16": lambda: create_model().bfloat16(),
        "LoRA": lambda: variants.lora(tmp_path / "model"),
        "8-bit": lambda: variants.save_quantized(tmp_path / "model", load_in_8bit=True),
    }[variant]()
    experiment = create_experiment(methods=["jacobian"], shifts=[0, 16])
    results = experiment.generate(model, tiny.tokenizer(), new_tokens=2)
    assert results.summary.kl[0] == 0 < results.summary.kl[1]
    assert results.manifest["generation"]["live_check"]["methods"] == ["jacobian"]


def test_blocks_that_pass_other_state_are_not_skipped():
    model, state = create_model(), {}
    first, last = model.model.layers[0].mlp, model.model.layers[3].mlp
    first.register_forward_hook(lambda _module, _args, h: state.update(h=h))
    last.register_forward_hook(lambda _module, _args, h: h + state.pop("h", 0))
    vectors = create_vectors(model, [2])
    results = create_experiment(methods=["noop"], interventions={"own": {"c": vectors}}).run(model)
    expected = measure_effects(
        model, partial(add_after_first, model, {2: 0.1 * vectors[2]}), prompts(11)
    )
    assert get_effects(results.summary, "own") == pytest.approx(expected, rel=1e-3)


def test_blocks_below_the_first_edit_run_once_for_all_conditions():
    def count_rows(shifts):
        model, counts = create_model(), [0] * LAYER_COUNT

        def add_rows(index, _module, _args, h):
            counts[index] += len(h)

        for index, block in enumerate(model.model.layers):
            block.mlp.register_forward_hook(partial(add_rows, index))
        own = {"own": {"c": create_vectors(model, [2])}}
        create_experiment(methods=["noop"], interventions=own, shifts=shifts).run(model)
        return np.array(counts)

    assert (count_rows([2, 3, 4]) - count_rows([2])).tolist() == [0, 0, 0, 2 * 11]


def test_vectors_of_held_out_tokens_or_another_model_are_refused():
    model, tokenizer = create_model(), tiny.tokenizer()
    concept = RepresentationGeometry.from_hf(model, tokenizer).concept(HELD_OUT_PAIRS)
    leaked = {"own": {"c": fit_layer_vectors(model, concept)}}
    with pytest.raises(GeometryError, match="held out"):
        create_experiment(interventions=leaked).run(model)
    foreign = {"own": {"c": create_vectors(model)}}
    model.model.layers[0].mlp.down_proj.weight.data.neg_()
    with pytest.raises(GeometryError, match="another model"):
        create_experiment(interventions=foreign).run(create_fine_tune(model))


def create_fine_tune(model):
    copy = create_model()
    copy.load_state_dict(model.state_dict())
    return copy


@pytest.mark.parametrize("name", ["llama", "gpt2", "mamba"])
def test_shared_batches_generate_what_each_hook_does_alone(name):
    model = create_model(name)
    vectors = create_vectors(model)
    edits = {repr(r): lambda _, shift, r=r: Steer(vectors, shift, where=r) for r in RULES}
    edits["clamp"] = lambda _, shift: Clamp(vectors, shift, where="generated")
    if name == "mamba":  # A recurrent state has no positions.
        edits = {key: edit for key, edit in edits.items() if key[0] in "'c"}
    experiment = create_experiment(prompts(5), methods=["unedited"], edits=edits, shifts=[-1, 2])
    texts = experiment.generate(model, new_tokens=4, temperature=0).texts
    assert texts.token_ids.nunique() > 15
    for row in texts[texts.method != "unedited"].itertuples():
        prompt = torch.tensor([list(map(int, re.findall(r"\d+", row.prompt)))])
        with attach(model, edits[row.method](None, row.shift)):
            output = model.generate(prompt, max_new_tokens=4, do_sample=False)
        expected = [token for token in output[0, prompt.shape[1] :].tolist() if token != 2]
        assert ids(row) == expected, row


def test_sweep_measures_each_layer_alone(set_chunk_size):
    set_chunk_size(4)
    model = create_model()
    table = create_experiment().sweep_layers(model, tiny.tokenizer(), shift=5)
    assert table.groupby("method", sort=False).layer.agg(list).to_dict() == dict.fromkeys(
        ["jacobian", "difference_of_means", "random_layers"], list(range(LAYER_COUNT))
    )
    for layer, rows in table.groupby("layer"):
        edit = partial(
            add_after_first, model, {layer: fit_training_vectors(model, layer)[layer] / 4}
        )
        expected = measure_effects(model, edit, prompts(11))
        assert get_effects(rows, "jacobian") == pytest.approx(expected, rel=1e-3)
    assert ((table.target_low < table.target) & (table.target < table.target_high)).all()
    ax = layer_sweep(table, "kl").axes[0]
    (line,) = (line for line in ax.lines if line.get_label() == "jacobian")
    assert np.array_equal(line.get_ydata(), table.kl[:LAYER_COUNT])


def test_sweep_of_words_measures_held_out_log_probabilities():
    model, tokenizer = create_model(), tiny.tokenizer()
    experiment = Experiment(
        {"pets": ["cat", "dog"]}, prompts(11), held_out={"pets": ["cats", "dogs"]}, layers=2
    )
    table = experiment.sweep_layers(model, tokenizer, shift=10, methods=["jacobian"])
    geometry = RepresentationGeometry.from_hf(model, tokenizer)
    vectors = fit_layer_vectors(model, geometry.concept_from_words(["cat", "dog"]), layers=2)
    before = compute_log_probs(model, prompts(11))
    with add_after_first(model, {2: vectors[2] / 2}):
        change = compute_log_probs(model, prompts(11)) - before
    tokens = [geometry.token_id(" cats"), geometry.token_id(" dogs")]
    assert table.target.item() == pytest.approx(change[:, tokens].mean().item(), rel=1e-3)


@pytest.mark.parametrize(
    ("concept", "methods", "cause"),
    [
        (TRAIN_PAIRS, ["metric"], "'metric' is not"),
        (["cat"], None, "'c' has none"),
        (["cat", "dog"], ["shuffled"], "'shuffled'] has an edit"),
    ],
)
def test_sweep_refuses_what_it_cannot_measure(concept, methods, cause):
    with pytest.raises(GeometryError, match=cause):
        Experiment({"c": concept}, prompts()).sweep_layers(
            create_model(), tiny.tokenizer(), methods=methods
        )


def test_results_at_layers_are_stored_and_name_their_site(tmp_path):
    experiment = create_experiment(methods=["jacobian", "random"], draws=2)
    results = experiment.generate(
        create_model(), tiny.tokenizer(), new_tokens=2, out=tmp_path / "r"
    )
    loaded = Results.load(tmp_path / "r")
    pd.testing.assert_frame_equal(loaded.text_summary, results.text_summary)
    write_report(loaded, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "jacobian and random_layers, on c: Edited the outputs of blocks 2." in page


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_cuda_matches_cpu_at_layers():
    experiment, tables = create_experiment(methods=["jacobian", "difference_of_means"]), []
    for model in (create_model(), create_model().cuda()):
        results = experiment.generate(model, tiny.tokenizer(), new_tokens=3)
        sweep = experiment.sweep_layers(model, tiny.tokenizer())
        tables.append(pd.concat([results.summary.kl, results.texts.kl, sweep.target]))
    pd.testing.assert_series_equal(*tables, rtol=1e-2, atol=1e-5)
