"""The choice of a shift, and the verdict on it."""

from contextlib import contextmanager

import pytest
import torch

from geomhooks import Experiment, GeometryError, Intervention, RepresentationGeometry
from geomhooks.models.synthetic import planted
from geomhooks.report.summary import describe_recommendations
from tests import tiny
from tests.generation.common import EOS_ID, HELD_OUT_PAIRS, experiment, prompts

NO_PERPLEXITY_LIMIT = {"perplexity_ratio": 1e9}
NO_LIMITS = NO_PERPLEXITY_LIMIT | {"repetition_change": 1, "loops_change": 1, "diversity_ratio": 0}


@pytest.fixture(scope="module")
def generate():
    model, concepts, contexts = planted()

    def generate(shifts, count=60, methods=("metric",), pairs=30, **options):
        plural = {"plural": concepts["plural"][:pairs]}
        study = Experiment(plural, contexts[:count], methods=methods, shifts=shifts, folds=2)
        return study.generate(model, **{"new_tokens": 16} | options)

    return generate


def score_plurals(texts):
    """The synthetic model's plurals end in s."""
    return [sum(word.endswith("s") for word in text.split()) / 16 for text in texts]


PLURAL_EFFECT = {"scorers": {"plurals": score_plurals}, "effect": "plurals"}


def test_strongest_fluent_shift_is_chosen_and_tested_on_reporting_half(generate):
    results = generate([0.5, 2, 3000, -2], **PLURAL_EFFECT, limits=NO_PERPLEXITY_LIMIT)
    up, down = results.recommendations.itertuples()
    assert (up.towards, up.shift, up.verdict) == ("hi", 2, "works")
    assert (down.towards, down.shift, down.verdict) == ("lo", -2, "works")
    assert down.effect_change_high < 0 < up.effect_change_low
    by_shift = results.texts.query("half == 'reporting'").groupby("shift").plurals.mean()
    assert (up.effect, up.unedited_effect) == pytest.approx((by_shift[2], by_shift[0]))
    assert by_shift[3000] > by_shift[2]
    assert up.prompts == 30


def test_default_effect_is_share_of_texts_on_target(generate):
    results = generate([4, -4], 200, new_tokens=32, limits=NO_LIMITS)
    texts = results.texts.query("half == 'reporting'")
    margin = (texts.hi_words - texts.lo_words).groupby(texts["shift"])
    up, down = results.recommendations.itertuples()
    assert up.verdict == "works" and up.effect_change > up.chance_limit > 0
    for row, sign in ((up, 1), (down, -1)):
        before, after = ((sign * margin.get_group(shift) > 0).mean() for shift in (0, row.shift))
        assert (row.unedited_effect, row.effect) == pytest.approx((before, after))


def test_smaller_shift_wins_when_gains_are_equivalent(generate):
    results = generate([0.5, 4, 4.3], limits=NO_LIMITS, **PLURAL_EFFECT)
    _, _, score_at_4, score_at_4_3 = (
        results.texts.query("half == 'choosing'").groupby("shift").plurals.mean()
    )
    assert score_at_4 < score_at_4_3
    assert list(results.recommendations["shift"]) == [4]


def test_zero_shift_gives_an_empty_table_with_columns(generate):
    recommendations = generate([0], count=4, new_tokens=1).recommendations
    assert recommendations.empty and "verdict" in recommendations


def test_probability_change_alone_is_not_recommended(generate):
    results = generate([1e-4], temperature=0, limits=NO_LIMITS)
    unedited, edited = (list(texts.text) for _, texts in results.texts.groupby("shift"))
    assert unedited == edited
    assert results.text_summary.expected_hi_share_change[1] > 0
    assert results.recommendations.verdict[0] != "works"
    with pytest.raises(GeometryError, match="expected_hi_share"):
        generate([1], effect="expected_hi_share")


def test_significant_effect_must_reach_min_effect(generate):
    (passed,) = generate([2], limits=NO_LIMITS, **PLURAL_EFFECT).recommendations.itertuples()
    assert passed.verdict == "works" and passed.effect_change < 0.9
    limits = NO_LIMITS | {"min_effect": 0.9}
    (failed,) = generate([2], limits=limits, **PLURAL_EFFECT).recommendations.itertuples()
    assert failed.verdict == "none works"


def test_chance_limit_rejects_random_vectors():
    """Any vector changes how often the most frequent word occurs, by far more than the noise."""
    model, concepts, contexts = planted()
    geometry = RepresentationGeometry.from_bridge(model)
    noise = torch.randn(30, geometry.basis.d_model, generator=torch.Generator().manual_seed(0))
    vectors = geometry.unwhiten(noise.double() / noise.norm(dim=1, keepdim=True), Intervention)
    names = [f"copy {index}" for index in range(len(noise))]
    by_concept = dict(zip(names, map(geometry.intervention, vectors.raw), strict=True))
    study = Experiment(
        dict.fromkeys(names, concepts["plural"]),
        contexts[:120],
        methods=["unedited"],
        interventions={"noise": by_concept},
        shifts=[2],
        folds=2,
    )
    results = study.generate(
        model, new_tokens=8, limits=NO_LIMITS | {"min_effect": 0}, **PLURAL_EFFECT
    )
    rows = results.recommendations
    passed_all_other_tests = rows.chance_limit.notna()
    assert passed_all_other_tests.sum() >= 3
    assert (rows.verdict == "works").sum() < passed_all_other_tests.sum() / 2


def test_raising_both_sides_is_not_recommended():
    model = tiny.model("llama")
    is_held_out = torch.isin(torch.arange(tiny.VOCAB), torch.tensor(HELD_OUT_PAIRS))

    def raise_both(_concept, _shift):
        return model.lm_head.register_forward_hook(lambda _module, _args, x: x + 3 * is_held_out)

    study = experiment(prompts(200), methods=["both"], edits={"both": raise_both}, shifts=[1, -1])
    results = study.generate(model, new_tokens=1, limits=NO_LIMITS)
    assert (results.text_summary.on_target_change[1:] > 0.2).all()
    assert "works" not in set(results.recommendations.verdict)


def test_tiny_probability_score_change_is_not_recommended(generate):
    scorers = {"tiny": lambda texts: [score / 1000 for score in score_plurals(texts)]}
    results = generate([2], scorers=scorers, effect="tiny", limits=NO_LIMITS)
    assert results.text_summary.tiny_change_low[1] > 0
    assert results.recommendations.verdict[0] == "none works"


def test_chance_limit_rises_with_method_count(generate):
    def get_limit(methods):
        rows = generate([4], methods=methods, limits=NO_LIMITS, **PLURAL_EFFECT).recommendations
        return rows.set_index("method").chance_limit["metric"]

    assert get_limit(["metric"]) == get_limit(["metric", "random"])
    assert get_limit(["metric"]) < get_limit(["metric", "raw", "clamp"])


def test_advice_reports_generated_word_counts(generate):
    results = generate([4, -4], limits=NO_LIMITS)
    by_shift = results.texts.query("half == 'reporting'").groupby("shift")
    hi, lo = by_shift.hi_words.sum(), by_shift.lo_words.sum()
    up, down = describe_recommendations(results)
    assert hi[4] > hi[0] and f"hi words in the texts goes from {hi[0]} to {hi[4]}." in up.text
    assert lo[-4] > lo[0] and down.words == f"{lo[0]} to {lo[-4]}"


def test_looping_text_is_not_recommended(generate):
    results = generate([3000], **PLURAL_EFFECT, limits=NO_PERPLEXITY_LIMIT)
    (row,) = results.recommendations.itertuples()
    assert results.text_summary.loops.iloc[-1] > 0.9
    assert row.verdict == "none works"
    assert (row.reason, row.rejected_shift) == ("limits_violated", 3000)
    assert 0.9 <= row.repetition_change_violation < 1
    assert "At 3000, repetition is up by 0.9" in describe_recommendations(results)[0].reason


def test_reporting_half_does_not_affect_the_choice(generate):
    texts = generate([1, 2], **PLURAL_EFFECT).texts
    inputs = texts.prompt + texts.text
    # On the choosing half shift 1 scores best. On the other, shift 2 does and shift 1 does harm.
    score = {"choosing": {0: 0, 1: 2, 2: 1}, "reporting": {0: 0, 1: -1, 2: 9}}
    lookup = {p: score[h][s] for p, h, s in zip(inputs, texts.half, texts["shift"], strict=True)}
    scorers = {"lookup": lambda batch: [lookup.get(text, 0) for text in batch]}
    results = generate(
        [1, 2], scorers=scorers, score_prompt=True, effect="lookup", limits=NO_PERPLEXITY_LIMIT
    )
    (row,) = results.recommendations.itertuples()
    assert (row.shift, row.verdict) == (1, "not confirmed")
    assert row.effect == pytest.approx(
        results.texts.query("half == 'reporting' and shift == 1").lookup.mean()
    )
    assert row.reason == "effect_too_small"


def test_forcing_eos_violates_length_ratio():
    model = tiny.model("llama")

    @contextmanager
    def force_eos(_concept, shift):
        to_eos = 50 * shift * (torch.arange(tiny.VOCAB) == EOS_ID)
        with model.lm_head.register_forward_hook(lambda _module, _args, logits: logits + to_eos):
            yield

    scorers = {"is_empty": lambda texts: [not text for text in texts]}
    options = {
        "methods": ["force_eos"],
        "scorers": scorers,
        "effect": "is_empty",
        "limits": NO_PERPLEXITY_LIMIT,
    }
    study = experiment(prompts(24), edits={"force_eos": force_eos})
    results = study.generate(model, tiny.tokenizer(), new_tokens=4, **options)
    assert results.recommendations.length_ratio_violation[0] == 0
    assert describe_recommendations(results)[0].reason.endswith(
        "texts are 0.00 times as long (limit 0.5)."
    )
    assert results.text_summary.length_ratio_low[1] == 0


def test_banning_eos_violates_max_length_ratio():
    model = tiny.model("llama")
    is_eos = torch.arange(tiny.VOCAB) == EOS_ID
    model.generation_config.eos_token_id = [EOS_ID, *range(100, 160)]
    is_eos[100:] = True

    @contextmanager
    def ban_eos(_concept, shift):
        with model.lm_head.register_forward_hook(lambda _module, _args, x: x - 50 * shift * is_eos):
            yield

    scorers = {"size": lambda texts: [len(text) for text in texts]}
    options = {"methods": ["ban_eos"], "scorers": scorers, "effect": "size", "limits": NO_LIMITS}
    study = experiment(prompts(24), edits={"ban_eos": ban_eos})
    results = study.generate(model, tiny.tokenizer(), new_tokens=12, **options)
    assert results.recommendations.verdict[0] == "none works"
    assert results.recommendations.max_length_ratio_violation[0] > 2
    assert describe_recommendations(results)[0].reason.endswith("times as long (limit 2).")


@pytest.mark.parametrize("options", [{}, {"effect": "hi_share"}])
def test_word_effects_accept_metric_and_reject_control(generate, options):
    results = generate([4], 200, ["metric", "random"], limits=NO_PERPLEXITY_LIMIT, **options)
    rows = results.recommendations.set_index("method")
    assert rows.verdict.to_dict() == {"metric": "works", "random": "none works"}
    assert rows.reason["random"] == "no_effective_shift"


@pytest.mark.parametrize(
    ("options", "verdict", "reason", "message"),
    [
        (
            {"count": 21, **PLURAL_EFFECT},
            "too little evidence",
            "too_few_prompts",
            "22 distinct prompts, and there are 21",
        ),
        (
            {"pairs": 1},
            "too little evidence",
            "no_held_out_pairs",
            "There are no held-out pairs",
        ),
        (
            {"pairs": 2, "new_tokens": 1},
            "too little evidence",
            "too_few_words",
            "texts have a held-out word",
        ),
        (
            {"limits": {"perplexity_ratio": 0.5}, **PLURAL_EFFECT},
            "none works",
            "limits_violated",
            "unedited (limit 0.5)",
        ),
    ],
)
def test_failed_verdict_has_reason_and_message(generate, options, verdict, reason, message):
    (entry,) = describe_recommendations(generate([2], **options))
    assert (entry.row.verdict, entry.row.reason) == (verdict, reason)
    assert message in entry.reason
