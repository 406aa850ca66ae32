"""Swap against plain arithmetic on an untouched twin's probabilities."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from geomhooks import GeometryError, Record, RepresentationGeometry, Steer, Swap, attach
from tests import tiny
from tests.experiment.oracle import merged

# Half of the vocabulary, so that generated text is sure to meet them.
PAIRS = [(i, i + 40) for i in range(10, 50)]
GEOMETRY = RepresentationGeometry.fit(tiny.unembedding())


def compute_expected(logits, shift, pairs=PAIRS):
    """Log-probabilities, for pairs that share no token. `shift` has one number a position."""
    p, (lo, hi) = logits.detach().double().softmax(-1), torch.tensor(pairs).T
    odds = p[..., hi] / p[..., lo] * torch.as_tensor(shift).double().exp()[..., None]
    total = p[..., lo] + p[..., hi]
    p[..., lo], p[..., hi] = total / (1 + odds), total * odds / (1 + odds)
    return p.log()


def assert_same(logits, log_p):
    torch.testing.assert_close(logits.double().log_softmax(-1), log_p, atol=2e-5, rtol=0)


def test_moves_odds_inside_each_pair_and_no_other_logit(rig):
    before, hooks = rig.logits(), tiny.hooks_of(rig.model)
    with attach(rig.model, Swap(rig.geometry.concept(PAIRS), 1.5, strength=2)):
        after = rig.logits()
    assert_same(after, compute_expected(rig.twin(rig.ids).logits, 3.0))
    assert torch.equal(after[..., 90:], before[..., 90:])
    assert torch.equal(rig.logits(), before) and tiny.hooks_of(rig.model) == hooks


@given(st.lists(st.integers(0, 99), min_size=1, max_size=9), st.floats(-30, 30), st.randoms())
def test_pairs_that_share_tokens_each_move_by_shift_and_keep_their_total(parents, shift, rng):
    links = [(parent % new, new) for new, parent in enumerate(parents, 1)]  # A tree has no loop.
    pairs = [link if rng.random() < 0.5 else link[::-1] for link in links] + [(11, 12)]
    before = 5 * torch.randn(2, 14, generator=torch.manual_seed(len(parents))).double()
    after = Swap(GEOMETRY.concept(pairs), 1).apply_shifts(before, shift)
    change = after - before
    for lo, hi in pairs:
        assert (change[:, hi] - change[:, lo]).tolist() == pytest.approx([shift] * 2, abs=1e-9)
    for group in [*merged(pairs), [13]]:
        torch.testing.assert_close(after[:, group].logsumexp(1), before[:, group].logsumexp(1))


def test_banned_tokens_stay_banned_and_huge_shift_stays_finite():
    logits = torch.tensor([-torch.inf, -torch.inf, 1.0, -torch.inf, 2.0, 0.0])
    swapped = Swap(GEOMETRY.concept([(0, 1), (2, 3), (4, 5)]), 1).apply_shifts(logits, 1e4)
    assert swapped[:4].tolist() == logits[:4].tolist()
    assert swapped[5] == pytest.approx(logits[4:].logsumexp(0)) and swapped[4].isfinite()


def test_each_row_has_its_own_strength_and_zero_changes_nothing(llama):
    ids, mask = llama.batch()
    before, swap = llama.logits(ids, mask), Swap(llama.geometry.concept(PAIRS), 2.0, [1, 0, -2])
    with attach(llama.model, swap):
        after = llama.logits(ids, mask)
        swap.strength = 0
        assert torch.equal(llama.logits(ids, mask), before)
    assert_same(after, compute_expected(before, [[2.0], [0.0], [-4.0]]))


def test_positions_are_chosen_as_for_steer(llama):
    (ids, mask), concept = llama.batch(side="right"), llama.geometry.concept(PAIRS)
    before = llama.logits(ids, mask)
    gaps = llama.gap(before, llama.gender)
    middle = gaps.flatten().sort().values[7:9].mean().item()
    every_other = (torch.arange(ids.numel()) % 2 == 0).view_as(ids)
    is_last = torch.arange(ids.shape[1]) == mask.sum(1, keepdim=True) - 1
    for where, chosen in [
        ("last", is_last),
        (every_other, every_other),
        (llama.gender.above(middle), gaps > middle),
    ]:
        with attach(llama.model, Swap(concept, 2.0, where=where)):
            after = llama.logits(ids, mask)
        assert_same(after, compute_expected(before, 2.0 * chosen))
        assert torch.equal(after[~chosen], before[~chosen])


def decode_swapped(rig, text, shift):
    ids = rig.batch([text])[0]
    for _ in range(5):
        token = compute_expected(rig.twin(ids).logits[:, -1], shift).argmax(-1, keepdim=True)
        ids = torch.cat([ids, token], 1)
    return ids[0, -5:].tolist()


@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize("where", ["all", "last"])
def test_generation_is_that_of_plain_loop(llama, cache, where):
    shifts = [6.0, -6.0, 6.0]
    with attach(llama.model, Swap(llama.geometry.concept(PAIRS), 1.0, shifts, where=where)):
        texts = llama.generate(*llama.batch(), cache=cache).tolist()
    assert texts == [decode_swapped(llama, *own) for own in zip(tiny.TEXTS, shifts, strict=True)]
    assert texts != llama.generate(*llama.batch()).tolist()


def test_beam_search_gives_each_prompt_its_strength():
    rig = tiny.Rig("llama", "hf")
    (ids, mask), shifts = rig.batch(), torch.tensor([6.0, -6.0, 3.0])
    options = {"attention_mask": mask, "num_beams": 3, "max_new_tokens": 4, "eos_token_id": None}
    with attach(rig.model, Swap(rig.geometry.concept(PAIRS), 1.0, shifts)):
        texts = rig.model.generate(ids, **options)
    processors = [lambda _, scores: compute_expected(scores, shifts.repeat_interleave(3)).float()]
    assert torch.equal(texts, rig.twin.generate(ids, logits_processor=processors, **options))


def test_acts_after_steer_whatever_order(llama):
    swap, steer = Swap(llama.geometry.concept(PAIRS), 2.0), Steer(llama.vector)
    expected = compute_expected(llama.logits() + llama.bias, 2.0)
    for hooks in [(swap, steer), (steer, Record(llama.gender), swap)]:
        with attach(llama.model, *hooks):
            assert_same(llama.logits(), expected)


def test_is_exact_on_half_precision_model(backend):
    rig = tiny.Rig("llama", backend, torch.bfloat16)
    before = rig.logits()
    with attach(rig.model, Swap(rig.geometry.concept(PAIRS), 0.01, where=lambda h: h[..., 0] < 99)):
        assert_same(rig.logits(), compute_expected(before, 0.01))


def test_strength_can_be_learned(llama):
    strength = torch.nn.Parameter(torch.tensor(0.5))
    swap = Swap(llama.geometry.concept([(10, 11), (12, 11), (14, 15)]), 3.0, strength)
    with attach(llama.model, swap):
        logits = llama.logits()[0, -1]
    (logits[15] - logits[14]).backward()
    assert strength.grad == pytest.approx(3.0)


def test_copy_and_state_dict_keep_pairs_and_shift(llama):
    concept = llama.geometry.concept(PAIRS)
    other = Swap(llama.geometry.concept([pair[::-1] for pair in PAIRS]), 9.0)
    other.load_state_dict(copy.deepcopy(Swap(concept, 2.0).half()).state_dict())
    with attach(llama.model, other):
        assert_same(llama.logits(), compute_expected(llama.twin(llama.ids).logits, 2.0))


def test_invalid_input_names_its_remedy(llama):
    loop = llama.geometry.concept([(10, 11), (11, 12), (10, 12)], "degree")
    for call, message in [
        (lambda: Swap(llama.vector, 2.0), "token pairs, not a Intervention"),
        (lambda: Swap(llama.gender, float("nan")), "finite"),
        (lambda: Swap(llama.gender, 2.0, where="first"), "where must be"),
        (lambda: Swap(loop, 2.0), "'degree'.*cycle"),
        (lambda: Swap(llama.gender, 2.0)(torch.zeros(32)), "attach"),
        (lambda: attach(tiny.model("gpt2"), Swap(llama.gender, 2.0)), "not the basis"),
    ]:
        with pytest.raises(GeometryError, match=message):
            call()
