"""What the rule of Guide promises, on random logits and on a small language that invites loops."""

import math
from dataclasses import astuple
from statistics import mean, stdev

import pytest
import torch

from geomhooks.hooks.guide import DEFAULT_PARAMETERS, HISTORY_LENGTH
from tests.hooks.guided import guided_logits

VOCAB = 4000
HI, OTHER_HI, LO = 2800, 2801, 2802
# Ten equally likely tokens that the concept does not touch.
NEUTRAL = list(range(10))


def random_case(seed, rows=4, length=20, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    logits = 2 * torch.randn(rows, VOCAB, generator=generator, dtype=dtype)
    bias = torch.randn(VOCAB, generator=generator, dtype=dtype) ** 3 / 3
    strength = 2 * torch.randn(rows, generator=generator, dtype=dtype)
    bias[:30] *= 10  # The text's tokens belong to the concept.
    return logits, bias, strength, torch.randint(30, (rows, length), generator=generator)


def concept_bias():
    bias = torch.zeros(VOCAB, dtype=torch.float64)
    bias[[HI, OTHER_HI]], bias[LO] = 50.0, -50.0
    return bias


def gains(history, gaps=None, strength=1.0, bias=None):
    """What each token gains on a neutral one, where a few are on top but for the given gaps."""
    logits = torch.full((1, VOCAB), -30.0, dtype=torch.float64)
    logits[0, [HI, OTHER_HI, LO, *NEUTRAL]] = 0
    for token, gap in (gaps or {}).items():
        logits[0, token] = -gap
    tokens = torch.tensor([history], dtype=torch.long)
    bias = concept_bias() if bias is None else bias
    edit = (guided_logits(logits, bias, torch.tensor([strength]), tokens) - logits)[0]
    return edit - edit[NEUTRAL[0]]


def filler(count):
    return list(range(100, 100 + count))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_zero_strength_returns_row_bit_for_bit(dtype):
    logits, bias, strength, tokens = random_case(0)
    logits, strength[1] = logits.to(dtype), 0
    guided = guided_logits(logits, bias, strength, tokens)
    assert guided.dtype == dtype
    assert (guided == logits).all(1).tolist() == [False, True, False, False]


@pytest.mark.parametrize("scale", [0, 1e-9])
def test_vanishing_bias_changes_nothing(scale):
    logits, bias, strength, tokens = random_case(0)
    torch.testing.assert_close(guided_logits(logits, bias * scale, strength, tokens), logits)


@pytest.mark.parametrize("seed", range(5))
def test_invariant_to_constant_offsets(seed):
    logits, bias, strength, tokens = random_case(seed)
    moved = guided_logits(logits + 1000, bias - 50, strength, tokens)
    torch.testing.assert_close(moved - 1000, guided_logits(logits, bias, strength, tokens))


@pytest.mark.parametrize("factor", [-1, 0.1, -7])
def test_only_product_of_strength_and_bias_matters(factor):
    logits, bias, strength, tokens = random_case(1)
    traded = guided_logits(logits, bias * factor, strength / factor, tokens)
    torch.testing.assert_close(traded, guided_logits(logits, bias, strength, tokens))


@pytest.mark.parametrize("length", [1, 20, 3 * HISTORY_LENGTH])
def test_rows_are_independent_of_batch_and_padding(length):
    logits, bias, strength, tokens = random_case(2, rows=8, length=length)
    mask = torch.rand(tokens.shape, generator=torch.Generator().manual_seed(0)) < 0.6
    mask[0] = False
    together = guided_logits(logits, bias, strength, tokens.masked_fill(~mask, -100), mask)
    for row in range(8):
        alone = guided_logits(logits[[row]], bias, strength[[row]], tokens[row, mask[row]][None])
        torch.testing.assert_close(together[[row]], alone)


def test_only_window_is_read():
    logits, bias, strength, tokens = random_case(3, length=HISTORY_LENGTH + 30)
    whole = guided_logits(logits, bias, strength, tokens)
    assert torch.equal(whole, guided_logits(logits, bias, strength, tokens[:, -HISTORY_LENGTH:]))


def test_masked_tokens_stay_masked_without_nan():
    logits, bias, strength, tokens = random_case(4)
    logits[:, ::2], logits[0], strength[1] = -math.inf, -math.inf, 0
    guided = guided_logits(logits, bias, strength, tokens)
    assert torch.equal(guided.isneginf(), logits.isneginf())
    assert torch.equal(guided.isfinite(), logits.isfinite())


def test_arguments_are_not_modified():
    given = random_case(5)
    guided_logits(*given)
    assert all(map(torch.equal, given, random_case(5)))


def test_rounding_error_is_not_amplified():
    """A hard cut would let a cached and an uncached pass disagree by a whole lift."""
    lifts = torch.stack([gains(filler(5), {HI: gap / 100})[HI] for gap in range(1500)])
    assert lifts.diff().abs().max() < 0.02 * lifts.max()


def test_gradients_match_finite_differences():
    logits, bias, strength, tokens = random_case(6, rows=2)
    inputs = [x.requires_grad_() for x in (logits, bias, strength)]
    assert torch.autograd.gradcheck(lambda *x: guided_logits(*x, tokens), inputs, fast_mode=True)


def compute_edit_by_definition(logits, bias, strength, text):
    """The equation of docs/steering.md, one token at a time."""
    threshold, boost, suppression, floor, upper_bound, feedback, half_life = astuple(
        DEFAULT_PARAMETERS
    )
    total = sum(map(math.exp, logits))
    p = [math.exp(logit) / total for logit in logits]
    centre, spread = mean(bias), stdev(bias)
    z = [math.copysign(1, strength) * (b - centre) / spread for b in bias]
    threshold = min(threshold, max(map(abs, z)) / 2)
    hi, lo = ([min(max(sign * x / threshold - 1, 0), 1) for x in z] for sign in (1, -1))
    vocabulary, latest = range(len(p)), text[::-1][:HISTORY_LENGTH]
    gate = max(0, 1 - max(p[v] * (1 - lo[v]) for v in vocabulary) / upper_bound)
    d = max(p[v] * lo[v] for v in vocabulary)
    count = sum((hi[v] - lo[v]) / 2 ** (i / half_life) for i, v in enumerate(latest))
    demand = math.exp(-feedback * max(0, count))
    for v in vocabulary:
        fit = max(0, 1 - floor / p[v]) * math.log(p[v]) / math.log(floor)
        age = latest.index(v) / HISTORY_LENGTH if v in latest else 1
        raised = boost * hi[v] * fit * (d + (1 - d) * demand * age)
        yield abs(strength) * spread * gate * (raised - suppression * lo[v] * (1 - p[v]))


@pytest.mark.parametrize("seed", range(4))
def test_rule_matches_its_equation(seed):
    logits, bias, strength, tokens = random_case(seed, rows=2, length=40 * seed + 1)
    logits[:, :30] += 3
    for row, guided in enumerate(guided_logits(logits, bias, strength, tokens)):
        arguments = (part.tolist() for part in (logits[row], bias, strength[row], tokens[row]))
        expected = list(compute_edit_by_definition(*arguments))
        assert any(expected)
        assert (guided - logits[row]).tolist() == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("seed", range(5))
def test_majority_for_token_outside_opposite_side_leaves_step_unedited(seed):
    logits, bias, strength, tokens = random_case(seed)
    favourite = (strength[:, None] * bias).argsort(1)[:, VOCAB // 2 + 490 * seed, None]
    logits.scatter_(1, favourite, logits.logsumexp(1, keepdim=True) + 0.01)
    assert torch.equal(guided_logits(logits, bias, 1000 * strength, tokens), logits)


def test_equivariant_to_token_permutation():
    logits, bias, strength, tokens = random_case(7)
    order = torch.randperm(VOCAB, generator=torch.Generator().manual_seed(0))
    renumbered = guided_logits(logits[:, order], bias[order], strength, order.argsort()[tokens])
    torch.testing.assert_close(renumbered, guided_logits(logits, bias, strength, tokens)[:, order])


def test_tokens_outside_concept_keep_their_logits_even_if_they_repeat():
    gained = gains([*NEUTRAL, *NEUTRAL[:3]] * 3)
    assert gained.nonzero().flatten().tolist() == [HI, OTHER_HI, LO]


def test_only_plausible_token_is_boosted():
    gained = gains(filler(5), {HI: 3, OTHER_HI: 15})
    assert gained[HI] > 5
    assert gained[OTHER_HI] == 0
    assert gained[LO] < -3


def test_certain_token_of_opposite_side_yields_only_to_plausible_counterpart():
    assert gains(filler(5), {LO: -6, HI: -1})[HI] > 5 + gains(filler(5), {LO: -6, HI: -1})[LO]
    assert gains(filler(5), {LO: -12}).abs().max() < 0.01


def test_concept_that_splits_vocabulary_in_two_is_applied():
    bias = torch.arange(VOCAB, dtype=torch.float64) % 2
    gained = gains(filler(5), bias=bias)
    assert gained[NEUTRAL[1]] > 1 and gained[NEUTRAL[2]] == 0


def test_negative_strength_swaps_sides():
    gained = gains(filler(5), strength=-1)
    assert gained[LO] > 5
    assert gained[HI] < -3


def test_boost_recovers_with_distance():
    lifts = [
        gains([*[50] * 30, HI, *filler(age)])[HI].item() for age in (0, 20, 40, HISTORY_LENGTH)
    ]
    assert lifts == sorted(lifts)
    assert lifts[0] < 0.1 * lifts[-1]
    assert lifts[-1] == pytest.approx(gains(filler(HISTORY_LENGTH))[HI].item())


def test_repeated_token_still_outranks_its_opposite():
    gained = gains([*filler(10), HI, 50, 51], {LO: -4})
    assert gained[HI] - gained[LO] > 5


def test_feedback_reduces_boost():
    assert gains([*filler(20), OTHER_HI])[HI] < gains([*filler(20), 50])[HI]


@pytest.mark.parametrize("strength", [1.0, 2.0, 100.0])
def test_greedy_text_takes_concept_without_looping_where_plain_bias_loops(strength):
    """The language counts from 100 up, with a slot for LO or HI in every tenth place."""

    def write(edit):
        text = filler(1)
        for place in range(1, 200):
            logits = torch.full((1, VOCAB), -20.0, dtype=torch.float64)
            logits[0, [100 + place, HI]] = torch.tensor([0.0, -14.0], dtype=torch.float64)
            if place % 10 == 0:
                logits[0, [LO, HI]] = torch.tensor([12.0, 9.0], dtype=torch.float64)
            text.append(int(edit(logits, torch.tensor([text])).argmax()))
        return text

    bias, strengths = concept_bias(), torch.tensor([strength])
    plain = write(lambda logits, _: logits + strength * bias)
    guided = write(lambda logits, tokens: guided_logits(logits, bias, strengths, tokens))
    assert plain[1:] == [HI] * 199
    assert guided[1:] == [100 + place if place % 10 else HI for place in range(1, 200)]
