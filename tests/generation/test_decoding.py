"""The texts equal those of transformers under the real hooks, however they are batched."""

import copy
from contextlib import contextmanager

import peft
import pytest
import torch

from geomhooks import GeometryError
from geomhooks.experiment.generation.decoding import _assign_rows
from geomhooks.experiment.generation.edits import HeadEditor
from tests import tiny
from tests.generation.common import (
    HOOKS,
    assert_matches_transformers,
    create_early_ending_model,
    edit_embeddings,
    edits,
    experiment,
    ids,
    prompt_ids,
    prompts,
)


def test_greedy_texts_match_transformers_for_every_edit_type(backend):
    hf_model = create_early_ending_model()
    reference_model = copy.deepcopy(hf_model)
    model = tiny.bridge(hf_model) if backend == "bridge" else hf_model
    study = experiment(edits=edits(model, [*HOOKS, "trunk"]))
    results = study.generate(model, new_tokens=8, temperature=0)
    if backend == "bridge":  # It has a tokenizer, which decodes the prompts.
        plain = (
            experiment().generate(reference_model, new_tokens=1).texts.set_index("prompt_id").prompt
        )
        results.texts["prompt"] = results.texts.prompt_id.map(plain.to_dict())
    assert_matches_transformers(results, reference_model, 8)
    assert 0 < results.texts.ended.mean() < 1
    by_method = results.texts.groupby("method").token_ids.agg(tuple)
    assert by_method.nunique() == len(by_method) - 1  # Only "steer" and "metric" are the same.


@pytest.mark.parametrize("name", ["gpt2", "gpt_neox", "bloom", "opt", "gemma3", "mamba"])
def test_greedy_texts_match_transformers_for_other_architectures(name):
    model = tiny.model(name, **({"sliding_window": 4} if name == "gemma3" else {}))
    results = experiment(prompts(4), edits=edits(model, ["guided", "trunk"])).generate(
        model, new_tokens=6, temperature=0
    )
    assert_matches_transformers(results, model, 6)


def test_lora_is_supported_and_prompt_tuning_is_refused():
    lora = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    model = peft.get_peft_model(tiny.model("llama"), lora).eval()
    results = experiment(edits=edits(model, ["guided", "trunk"])).generate(
        model, new_tokens=4, temperature=0
    )
    assert_matches_transformers(results, model, 4)
    tuning = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    with pytest.raises(GeometryError, match="prompt-learning"):
        experiment().generate(peft.get_peft_model(tiny.model("llama"), tuning))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_cuda_matches_cpu(dtype):
    on_cpu, model = create_early_ending_model(), create_early_ending_model().to("cuda", dtype)
    actual, expected = (
        experiment(edits=edits(m, [*HOOKS, "trunk"])).generate(m, new_tokens=8)
        for m in (model, on_cpu)
    )
    agreement = (actual.texts.token_ids == expected.texts.token_ids).mean()
    assert agreement >= (0.95 if dtype == torch.float32 else 0.3)
    if dtype == torch.float32:
        study = experiment(edits=edits(model, [*HOOKS, "trunk"]))
        assert_matches_transformers(study.generate(model, new_tokens=8, temperature=0), model, 8)


def test_texts_are_independent_of_batch_size_order_and_other_conditions():
    model = create_early_ending_model()

    def generate_texts(contexts, names, **options):
        study = experiment(contexts, held_out=None, methods=["random"], edits=edits(model, names))
        return study.generate(model, new_tokens=8, **options).texts

    baseline = generate_texts(prompts(12), ["guided", "trunk"])
    reordered = generate_texts(prompts(12)[::-1], ["guided", "trunk"], batch_size=1)
    assert baseline.token_ids.equals(reordered.token_ids)
    assert reordered.kl.to_numpy() == pytest.approx(baseline.kl.to_numpy(), abs=1e-4)
    subset = generate_texts(prompts(5), ["guided"]).merge(baseline, on=["method", "prompt"])
    assert len(subset) == 15
    assert subset.token_ids_x.equals(subset.token_ids_y)
    assert baseline.fold.nunique() > 2


def test_noop_edits_reproduce_unedited_texts_of_the_same_seed():
    model = create_early_ending_model()
    options = {"methods": ["noop"], "shifts": [0], "edits": edits(model, ["guided", "trunk"])}
    results = experiment(**options).generate(model, new_tokens=8)
    assert results.texts.groupby("prompt_id").token_ids.nunique().eq(1).all()
    assert results.text_summary.filter(regex="^kl").eq(0).all(axis=None)
    reseeded = experiment(seed=1).generate(model, new_tokens=8).texts
    assert set(reseeded.token_ids).isdisjoint(results.texts.query("length > 2").token_ids)


def test_duplicate_prompts_are_sampled_separately_but_form_one_unit():
    model = tiny.model("llama")
    results = experiment(prompts(1) * 4).generate(model, new_tokens=6)
    unedited = results.texts.query("method == 'unedited'")
    assert unedited.token_ids.nunique() == 4
    assert list(unedited["copy"]) == [0, 1, 2, 3]
    assert unedited.half.nunique() == unedited.prompt_id.nunique() == 1
    assert results.text_summary.perplexity_low.isna().all()


def test_identical_texts_share_forward_passes():
    model, shapes = tiny.model("llama"), []
    model.model.norm.register_forward_hook(lambda _module, _args, h: shapes.append(h.shape[:2]))
    experiment(shifts=[1e-4, 2e-4, 3e-4]).generate(model, new_tokens=3, temperature=0)
    assert shapes[-3:] == [(6, 6), (6, 1), (6, 1)]


def test_long_prompt_is_truncated_on_the_left():
    model, long_prompt = tiny.model("gpt2"), list(range(4, 104))
    results = experiment([long_prompt]).generate(model, new_tokens=10)
    assert prompt_ids(next(results.texts.itertuples())) == long_prompt[-54:]
    assert results.manifest["contexts"]["truncated"] == 1
    with pytest.raises(GeometryError, match="no room.*63"):
        experiment().generate(model, new_tokens=64)


def test_half_precision_logits_are_not_rounded():
    """Logits near 1,000 are rounded to steps of 4 in bfloat16, which no edit of 0.01 survives."""
    model = tiny.model("gptj")
    model.lm_head.bias.data += 1000
    model = model.bfloat16()
    study = experiment(shifts=[0.01], edits=edits(model, ["set", "guided", "trunk"]))
    results = study.generate(model, new_tokens=1)
    for row in results.texts.query("method == 'unedited'").itertuples():
        h = model.transformer(torch.tensor([prompt_ids(row)])).last_hidden_state[0, -1]
        logits = model.lm_head.weight.double() @ h.double() + model.lm_head.bias
        expected = (-logits.log_softmax(-1)[ids(row)[0]]).exp().item()
        assert row.perplexity == pytest.approx(expected, rel=0.1)
    assert 0 < results.text_summary.set_index("method").kl["metric"] < 1e-3


@pytest.mark.filterwarnings("ignore:The method .fill. changed no logit")
def test_banned_tokens_are_allowed_and_nan_logits_are_refused():
    model = tiny.model("llama")

    def create_experiment(value, first_call):
        @contextmanager
        def edit(_concept, _shift):
            calls = []

            def fill(_module, _args, logits):
                calls.append(None)
                return (
                    logits.index_fill(-1, torch.arange(80), value) if calls[first_call:] else logits
                )

            with model.lm_head.register_forward_hook(fill):
                yield

        return experiment(prompts(1), edits={"fill": edit})

    texts = create_experiment(-torch.inf, first_call=1).generate(model).texts
    (banned,) = texts.query("method == 'fill'").itertuples()
    assert min(ids(banned)[1:]) >= 80
    assert 0 < banned.kl < 5
    with pytest.raises(GeometryError, match="'fill'.*shift of 3.*not finite"):
        create_experiment(torch.nan, first_call=5).generate(model)


def test_live_check_detects_wrong_computed_edit(monkeypatch):
    model, apply = tiny.model("llama"), HeadEditor.apply
    monkeypatch.setattr(HeadEditor, "apply", lambda *arguments: 1.02 * apply(*arguments))
    with pytest.raises(GeometryError, match="in generation.*'guide'"):
        experiment(methods=["guide"]).generate(model)


def test_live_check_detects_cache_dependent_model():
    model = tiny.model("llama")
    model.model.embed_tokens.register_forward_hook(lambda _module, _args, x: x.cumsum(1))
    with pytest.raises(GeometryError, match="without a cache"):
        experiment().generate(model)


def test_generate_removes_its_hooks():
    model = tiny.model("llama")
    before = tiny.hooks_of(model)
    experiment(edits={"t": lambda _concept, shift: edit_embeddings(model, shift)}).generate(model)
    assert tiny.hooks_of(model) == before


@pytest.mark.parametrize("seed", range(10))
def test_assign_rows_is_a_permutation_that_moves_the_fewest_rows(seed):
    parents = torch.randint(12, (8,), generator=torch.Generator().manual_seed(seed)).sort().values
    rows = _assign_rows(parents)
    assert sorted(rows.tolist()) == list(range(8))
    assert (rows == parents).sum() == len({parent for parent in parents.tolist() if parent < 8})
