"""Each column, recomputed from the stored texts by its definition."""

from itertools import combinations, pairwise
from math import exp
from statistics import mean

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import entropy

from geomhooks import Experiment, RepresentationGeometry
from geomhooks.experiment.generation.metrics import has_loop, jackknife_distinct_bigrams
from tests.generation.common import (
    HELD_OUT_PAIRS,
    applied,
    create_early_ending_model,
    edits,
    experiment,
    ids,
    prompt_ids,
    prompts,
)

LO_TOKENS, HI_TOKENS = map(set, zip(*HELD_OUT_PAIRS, strict=True))
CHANGE_COLUMNS = ("on_target", "hi_share", "expected_hi_share", "repetition", "loops")


def search_for_loop(text):
    spans = combinations(range(len(text) + 1), 2)
    return any(text[a : a + 4 * (b - a)] == text[a:b] * 4 for a, b in spans)


def count_bigrams_per_group(texts):
    groups = combinations(texts, 10)
    return mean(len({bigram for text in group for bigram in pairwise(text)}) for group in groups)


def compute_columns(model, rows):
    texts = [ids(row) for row in rows]
    kls, nlls, shares = [], [], []
    for row, text in zip(rows, texts, strict=True):
        input_ids, start = torch.tensor([prompt_ids(row) + text]), len(prompt_ids(row)) - 1
        steps = slice(start, start + len(text) + row.ended)
        with torch.no_grad():
            unedited = model(input_ids).logits[0, steps].double().softmax(-1)
            with applied(model, row.method, row.shift):
                edited = model(input_ids).logits[0, steps].double().softmax(-1)
        kls += list(entropy(edited, unedited, axis=-1))
        shares.append(
            (edited[:, list(HI_TOKENS)].sum() / edited[:, list(LO_TOKENS | HI_TOKENS)].sum()).item()
        )
        nlls += [-unedited[i, token].log().item() for i, token in enumerate(text + [2] * row.ended)]
    tokens = [token for text in texts for token in text]
    words = [token for token in tokens if token in LO_TOKENS | HI_TOKENS]
    bigrams = mean(max(0, len(text) - 1) for text in texts)
    return {
        "on_target": mean(
            sum((t in HI_TOKENS) - (t in LO_TOKENS) for t in text) > 0 for text in texts
        ),
        "opposite": mean(
            sum((t in HI_TOKENS) - (t in LO_TOKENS) for t in text) < 0 for text in texts
        ),
        "hi_share": mean(word in HI_TOKENS for word in words),
        "expected_hi_share": mean(shares),
        "word_rate": len(words) / len(tokens),
        "kl": mean(kls),
        "perplexity": exp(mean(nlls)),
        "repetition": mean(t in text[:i] for text in texts for i, t in enumerate(text)),
        "loops": mean(map(search_for_loop, texts)),
        "diversity": count_bigrams_per_group(texts) / (10 * bigrams),
        "length": len(tokens) / len(texts),
    }


def test_summary_columns_match_their_definitions():
    model = create_early_ending_model()
    model.generation_config.eos_token_id = 2
    model.lm_head.weight.data[2] *= 3
    study = experiment(prompts(12), shifts=[12], edits=edits(model, ["guided", "trunk"]))
    results = study.generate(model, new_tokens=12)
    assert results.texts.ended.any()
    assert results.texts.loops.any()
    by_method = results.texts.groupby("method")
    columns = {name: compute_columns(model, list(t.itertuples())) for name, t in by_method}
    unedited = columns["unedited"]
    for row in results.text_summary.to_dict("records"):
        expected = dict(columns[row["method"]])
        penalty = max(0, expected.pop("opposite") - unedited["opposite"])
        expected["net_gain"] = expected["on_target"] - unedited["on_target"] - penalty
        expected |= {
            f"{n}_ratio": expected[n] / unedited[n] for n in ("perplexity", "diversity", "length")
        }
        expected |= {f"{n}_change": expected[n] - unedited[n] for n in CHANGE_COLUMNS}
        assert {name: row[name] for name in expected} == pytest.approx(expected, rel=1e-4, abs=1e-6)
        assert all(row[f"{name}_low"] <= row[name] <= row[f"{name}_high"] for name in expected)


def test_text_uses_the_vector_and_held_out_words_of_its_fold():
    model = create_early_ending_model()
    geometry = RepresentationGeometry.from_hf(model)
    study = Experiment({"c": HELD_OUT_PAIRS}, prompts(20), methods=["metric"], shifts=[2], folds=3)
    results = study.generate(model, new_tokens=1, temperature=0)
    longer = study.generate(model, new_tokens=12).texts
    assert set(longer.fold) == {0, 1, 2}
    assert min(longer.hi_words.sum(), longer.lo_words.sum()) > 0
    for fold, held_out in results.pairs.groupby("fold"):
        lo, hi = ({int(word[4:-1]) for word in held_out[side]} for side in ("lo", "hi"))
        for row in longer[longer.fold == fold].itertuples():
            assert row.hi_words == sum(token in hi for token in ids(row))
            assert row.lo_words == sum(token in lo for token in ids(row))
        vector = geometry.concept(
            [pair for pair in HELD_OUT_PAIRS if pair[0] not in lo]
        ).intervention(2)
        for row in results.texts.query("method == 'metric' and fold == @fold").itertuples():
            logits = model(torch.tensor([prompt_ids(row)])).logits[0, -1].detach()
            edited = logits + model.lm_head.weight.detach().double() @ vector.raw
            assert row.kl == pytest.approx(entropy(edited.softmax(0), logits.softmax(0)), rel=1e-3)
            share = edited[list(hi)].exp().sum() / edited[list(lo | hi)].exp().sum()
            assert row.expected_hi_share == pytest.approx(share.item(), rel=1e-3)


@given(st.lists(st.integers(0, 1), max_size=16))
def test_has_loop_matches_exhaustive_search(text):
    assert has_loop(text) == search_for_loop(text)


@given(st.lists(st.lists(st.integers(0, 3), max_size=5), min_size=11, max_size=12))
def test_distinct_bigrams_match_explicit_jackknife(texts):
    count = len(texts)
    leave_one_out = np.array(
        [count_bigrams_per_group(texts[:i] + texts[i + 1 :]) for i in range(count)]
    )
    expected = (count * count_bigrams_per_group(texts) - (count - 1) * leave_one_out) / 10
    assert jackknife_distinct_bigrams(texts) == pytest.approx(expected)


def test_diversity_is_independent_of_text_count():
    texts = np.random.default_rng(0).integers(0, 12, (2000, 10)).tolist()
    few, many = (jackknife_distinct_bigrams(texts[:count]).mean() for count in (50, 2000))
    assert few == pytest.approx(many, rel=0.03)
