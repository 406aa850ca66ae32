"""The expansion benchmark's own arithmetic, against independent oracles."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch

from experiments.expansion import protocol, shares, tables
from experiments.expansion.texts import Merged, Tally
from tests.experiment import oracle


def test_a_tally_has_the_off_target_kl_and_the_share_of_the_experiments():
    logits, change = torch.randn(2, 3, 20, dtype=torch.float64, generator=torch.manual_seed(0))
    listed = [(0, 1), (2, 1), (4, 5), (6, 7)]
    tally = Tally(partial(torch.add, change), [Merged(listed)], held_out=listed[:3])
    tally(None, logits)
    for row, (off_target_kl, on_lo, on_hi) in enumerate(tally.notes[0].tolist()):
        expected = oracle.columns(logits[row].numpy(), change[row].numpy(), listed, listed[:3])
        assert [off_target_kl, on_hi / (on_lo + on_hi)] == pytest.approx(expected[1:3])


def test_the_spelling_rule_takes_regular_forms_alone():
    right = "walk walks, fix fixes, try tries, go goes, run running, make making, easy easiest"
    wrong = "walk walkes, fix fixs, have has, walk Walks, try triing, make taking, good best"
    for cases, expected in ((right, True), (wrong, False)):
        for word, form in map(str.split, cases.split(",")):
            found = any(protocol.is_regular(word, form, suffix) for suffix in ("s", "ing", "est"))
            assert found == expected, form


def test_swap_and_metric_are_compared_at_an_equal_share_and_not_an_equal_shift():
    """Each KL is a constant times the squared gain in share, and Swap stops short of 0.9."""
    conditions = [("unedited", 0, 0.0, 0), ("metric", 2, 0.1, 8), ("metric", 4, 0.5, 8)]
    conditions += [("swap", 2, 0.05, 2), ("swap", 4, 0.3, 2)]
    texts = pd.DataFrame(
        {"concept": name, "method": method, "shift": shift, "prompt": prompt, "steps": 3}
        | {"on_lo": 0.5 - gain, "on_hi": 0.5 + gain}
        | dict.fromkeys(shares.KLS, cost * gain**2)
        for name in protocol.WITH_COUNTERPARTS
        for method, shift, gain, cost in conditions
        for prompt in range(2)
    )
    medians = shares.equal_share(texts).query("concept == 'median'")
    assert medians.ratio.tolist() == pytest.approx([0.25, np.inf] * 2)


def test_a_method_that_was_not_matched_loses_and_two_such_tie():
    kls = {"a": (6, 2), "b": (np.nan, 2), "c": (6, np.nan), "d": (np.nan, np.nan)}
    directions = pd.DataFrame(
        {"model": "m", "given": 1, "draw": 0, "concept": name, "method": m, "off_target_kl": kl}
        for name, both in kls.items()
        for m, kl in zip(("metric", "expanded"), both, strict=True)
    )
    assert tables.gains(directions).tolist() == [3, np.inf, 0, 1]
