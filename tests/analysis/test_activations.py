import copy

import peft
import pytest
import torch

from geomhooks import (
    Experiment,
    GeometryError,
    RepresentationGeometry,
    Steer,
    activations,
    attach,
)
from tests import tiny

PEFT_CONFIG_TYPES = [peft.PromptTuningConfig, peft.PromptEncoderConfig, peft.PrefixTuningConfig]


def test_activations_are_last_hidden_states_in_order(rig):
    actual = activations(rig.model, rig.geometry, tiny.TEXTS, rig.tokenizer, prepend_bos=False)
    expected = [rig.twin.base_model(rig.batch([t])[0]).last_hidden_state[0, -1] for t in tiny.TEXTS]
    torch.testing.assert_close(actual.raw.float(), torch.stack(expected))


def test_activations_accept_token_ids_of_any_integer_type(llama):
    ids = torch.tensor([5, 6, 7])
    forms = [ids.tolist(), ids, list(ids), ids.numpy(), tuple(ids.numpy())]
    actual = activations(llama.model, llama.geometry, forms).raw
    torch.testing.assert_close(actual, actual[:1].expand_as(actual))
    for invalid in ([5.0], [True], [[5, 6]], [-1], 5, ids[0]):
        with pytest.raises(GeometryError, match="token IDs"):
            activations(llama.model, llama.geometry, [invalid])


def test_activations_reject_active_edit(llama):
    with attach(llama.model, Steer(llama.vector)), pytest.raises(GeometryError, match="attached"):
        activations(llama.model, llama.geometry, tiny.TEXTS, llama.tokenizer)


def create_tuned_model(config_type):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        config = config_type(task_type="CAUSAL_LM", num_virtual_tokens=3)
        return peft.get_peft_model(tiny.model("gpt2"), config).eval()


def compute_last_logits(model, rows):
    ids = [torch.tensor([row]) for row in rows]
    actual = [model(i, attention_mask=torch.ones_like(i)).logits[0, -1] for i in ids]
    return torch.stack(actual).detach().double()


@pytest.mark.parametrize("config_type", PEFT_CONFIG_TYPES)
def test_virtual_tokens_preserve_position_and_window(config_type):
    model, rows = (
        create_tuned_model(config_type),
        [[5, 6, 7, 8, 9], [10], [11, 12], list(range(4, 70))],
    )
    geometry = RepresentationGeometry.from_hf(model)
    actual = activations(model, geometry, rows).raw @ geometry.weight.double().T
    expected = compute_last_logits(model, [row[-61:] for row in rows])
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("config_type", PEFT_CONFIG_TYPES)
def test_experiment_with_prompt_tuning_measures_last_token(config_type):
    model, rows = create_tuned_model(config_type), [[5, 6, 7, 8, 9], [10], [11, 12]]
    pairs, held_out = [(20, 21), (22, 23)], [(24, 25), (26, 27)]
    experiment = Experiment({"a": pairs}, rows, held_out={"a": held_out}, shifts=[2])
    summary = experiment.run(copy.deepcopy(model)).summary
    geometry = RepresentationGeometry.from_hf(model)
    before = compute_last_logits(model, rows)
    after = before + geometry.logit_bias(geometry.concept(pairs).intervention(2))
    log_p, log_q = before.log_softmax(-1), after.log_softmax(-1)
    kl = (log_p.exp() * (log_p - log_q)).sum(-1).mean().item()
    assert summary.query("method == 'metric'").kl.item() == pytest.approx(kl, rel=1e-4)


def test_mean_pool_excludes_first_position_and_padding(rig):
    actual = activations(
        rig.model, rig.geometry, tiny.TEXTS, rig.tokenizer, pool="mean", prepend_bos=False
    )
    for row, text in zip(actual.raw, tiny.TEXTS, strict=True):
        h = rig.twin.base_model(rig.batch([text])[0]).last_hidden_state[0]
        torch.testing.assert_close(row.float(), h[1:].mean(0), atol=1e-5, rtol=0)
    torch.testing.assert_close(actual.mean(0).raw, sum(actual.raw) / 3)


def test_invalid_pool_and_mean_axis_are_rejected(llama):
    arguments = (llama.model, llama.geometry, [[5]])
    with pytest.raises(GeometryError, match="pool='mean'.*first position"):
        activations(*arguments, pool="mean")
    with pytest.raises(GeometryError, match="'last' or 'mean'"):
        activations(*arguments, pool="max")
    actual = activations(*arguments)
    for vectors, axis in [(actual, 1), (actual, -1), (actual[0], 0), (actual[:0], 0)]:
        with pytest.raises(GeometryError, match="mean.*axis"):
            vectors.mean(axis)
