"""The distribution of sampled tokens."""

import pytest
import torch
from scipy.stats import chisquare
from transformers import TemperatureLogitsWarper, TopPLogitsWarper

from geomhooks.stats.token_sampling import TokenSampler
from tests import tiny
from tests.generation.common import assert_matches_transformers, experiment

VOCAB_SIZE, SAMPLE_COUNT = 40, 20_000
LOGITS = 1.5 * torch.randn(1, VOCAB_SIZE, generator=torch.Generator().manual_seed(0))


def sample_tokens(sampler, step=0, logits=LOGITS):
    noise = sampler.create_noise(range(SAMPLE_COUNT), step)
    return sampler.sample(logits.log_softmax(-1).expand(SAMPLE_COUNT, -1), noise)


@pytest.mark.parametrize(
    ("temperature", "top_p"), [(1, 1), (1, 0.9), (0.5, 0.9), (2, 0.3), (1, 1e-6), (1e-30, 0.9)]
)
def test_token_frequencies_match_transformers_warpers(temperature, top_p):
    warped = TemperatureLogitsWarper(float(temperature))(None, LOGITS.double())
    expected = TopPLogitsWarper(top_p)(None, warped).softmax(-1)[0]
    counts = sample_tokens(TokenSampler(0, temperature, top_p, VOCAB_SIZE, "cpu")).bincount(
        minlength=VOCAB_SIZE
    )
    assert torch.equal(counts > 0, expected > 0)
    if (expected > 0).sum() > 1:
        assert chisquare(counts[expected > 0], SAMPLE_COUNT * expected[expected > 0]).pvalue > 1e-3


def test_steps_are_independent_and_similar_logits_give_equal_tokens():
    sampler = TokenSampler(0, 1, 1, VOCAB_SIZE, "cpu")
    collision_rate = LOGITS.softmax(-1).square().sum().item()
    agreement = (sample_tokens(sampler) == sample_tokens(sampler, step=1)).double().mean()
    assert agreement == pytest.approx(collision_rate, abs=0.01)
    perturbed = LOGITS + 0.02 * torch.linspace(-1, 1, VOCAB_SIZE)
    assert (
        sample_tokens(sampler) == sample_tokens(sampler, logits=perturbed)
    ).double().mean() > 0.98


@pytest.mark.parametrize("options", [{"temperature": 1e-50}, {"top_p": 1e-50}])
def test_parameter_below_float32_range_gives_greedy_text(options):
    model = tiny.model("llama")
    assert_matches_transformers(experiment().generate(model, new_tokens=4, **options), model, 4)


def test_temperature_above_float32_range_is_uniform_over_allowed_tokens():
    logits = LOGITS.index_fill(1, torch.tensor([0]), -torch.inf)
    counts = sample_tokens(TokenSampler(0, 1e50, 1, VOCAB_SIZE, "cpu"), logits=logits).bincount(
        minlength=VOCAB_SIZE
    )
    assert counts[0] == 0 and chisquare(counts[1:]).pvalue > 1e-3
