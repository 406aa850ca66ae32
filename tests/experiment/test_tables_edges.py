"""The tables at their thresholds, and for inputs that the three studies don't have."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from geomhooks import Experiment, GeometryError, RepresentationGeometry, Steer
from geomhooks.models.synthetic import planted
from geomhooks.report.messages import describe_notes, describe_unmatched
from geomhooks.results.schema import MethodNote, UnmatchedReason
from tests import tiny
from tests.experiment import oracle_tables, studies
from tests.experiment.studies import CONTEXTS, GIVEN, GIVEN_HELD_OUT, NOISE, NOISE_HELD_OUT, Study

SMALL = Study({"given": GIVEN}, ("metric",), CONTEXTS[:3], (1.0,), {"given": GIVEN_HELD_OUT})


def run_edit(response, shifts=(1.0, 4.0), **options):
    """The metric's vector at `response(shift)`."""
    edits = {"edit": lambda concept, shift: Steer(concept.intervention(response(shift)))}
    return SMALL.run(methods=["edit"], edits=edits, shifts=shifts, **options)


@pytest.mark.parametrize("count", [1, 9])
def test_examples_are_selected_across_chunks(count, set_chunk_size):
    set_chunk_size(1)
    contexts = [list(range(5, 5 + length)) for length in (2, 7, 1, 12, 3, 41, 5, 4, 9)]
    for order in (contexts[:count], contexts[:count][::-1]):
        assert not oracle_tables.list_mismatches(replace(SMALL, contexts=order), "examples")


@pytest.mark.parametrize(
    ("quadruple", "cause"),
    [
        ((4, 5, 6, 4), r"\(4, 5, 6, 4\) must be four different tokens"),
        ((4, 5, 6, 7, 4), "must be four different tokens"),
        ((72, 5, 6, 75), r"Every pair of 'given' shares a token with .*'<id 72>', '<id 5>'"),
    ],
)
def test_invalid_quadruple_is_rejected(quadruple, cause):
    study = replace(SMALL, concepts={"given": GIVEN[:2]}, quadruples={"given": [quadruple]})
    with pytest.raises(GeometryError, match=cause):
        study.run()


def test_controls_are_redrawn_for_each_quadruple():
    four, names = (150, 151, 152, 153), []

    def named(concept):
        names.append(concept.name)
        return concept.intervention()

    options = {"methods": ["random"], "interventions": {"named": named}}
    table = SMALL.run(quadruples={"given": [four, (*four[:3], 154)]}, **options).quadruples
    assert table.groupby("method").target.nunique().to_dict() == {"named": 1, "random": 2}
    assert set(names) == {"given"}


def test_p_value_depends_only_on_seed():
    def p_value(seed, **others):
        study = replace(
            SMALL, concepts=others | {"noise": NOISE}, held_out={"noise": NOISE_HELD_OUT}
        )
        return study.run(seed=seed).concepts.p_value.iloc[-1]

    assert p_value(0) == p_value(0, given=GIVEN) != p_value(1)


def test_overfit_threshold_is_one_twentieth():
    model, pairs = tiny.model("llama"), studies.block(10, 8)
    geometry, (lo, hi) = RepresentationGeometry.from_hf(model), torch.tensor(pairs).T
    differences = (model.lm_head.weight[hi].double() - model.lm_head.weight[lo]).detach()

    def carrying(share):
        def vector(concept):
            trained = [tuple(pair) for pair in concept.pairs]
            changes = [3.0 if pair in trained else 3.0 * share for pair in pairs]
            return geometry.intervention(np.linalg.lstsq(differences, changes)[0])

        return vector

    vectors = {"enough": carrying(1 / 19), "too little": carrying(1 / 21)}
    experiment = Experiment({"a": pairs}, [[5]], methods=list(vectors), interventions=vectors)
    results = experiment.run(model, geometry=geometry)
    assert results.matched["shift"].tolist() == pytest.approx([2 * 19 / 3])
    assert results.unmatched.reason.tolist() == [UnmatchedReason.OVERFIT]


def test_failing_search_stops_after_twelve_trials():
    asked = set()

    def jump(shift):
        asked.add(shift)
        return 1 if shift < 2.2 else 5

    assert run_edit(jump).unmatched.reason[0] == UnmatchedReason.GOAL_SKIPPED
    assert len(asked - {1, 4}) == 12


def test_edit_may_reject_searched_shift():
    def limited(shift):
        if shift not in (1, 4):
            raise ValueError("Only 1 or 4.\nSecond line.")
        return shift

    matched_shift = 2 / oracle_tables.get_cell(SMALL, "given", "metric", 1.0).target
    ((_, row),) = run_edit(limited).unmatched.iterrows()
    assert (row.reason, row.detail) == (UnmatchedReason.SHIFT_REFUSED, "Only 1 or 4.")
    assert row.refused_shift == pytest.approx(matched_shift, rel=1e-4)
    assert describe_unmatched(row) == f"It refused a shift of {matched_shift:.4g}: Only 1 or 4."


def test_no_effect_is_distinguished_from_small_effect():
    with pytest.warns(UserWarning, match="changed no logit"):
        unchanged = run_edit(lambda _: 0)
    assert unchanged.unmatched.reason.tolist() == [UnmatchedReason.CHANGES_NOTHING]
    assert unchanged.methods.note.tolist() == [MethodNote.CHANGES_NOTHING]
    for results in (
        run_edit(lambda shift: 1e-6 * shift, shifts=[0]),
        SMALL.run(methods=["random"], shifts=[0]),
    ):
        assert results.methods.note.tolist() == [""]
    assert math.isnan(results.methods["size"][0])


@pytest.mark.parametrize(
    ("response", "shifts", "goal", "judged_at"),
    [
        (lambda shift: shift, (1, 4), 0.5, None),
        (lambda shift: shift, (1, 4), -2, 4),
        (lambda shift: shift, (1, 4), 0, 4),
        (lambda shift: -shift, (3, 2), 2, 3),
        (lambda shift: -shift, (-0.5, 0.5), 2, 1),
    ],
)
def test_verdict_uses_matched_or_largest_shift(response, shifts, goal, judged_at):
    at_1 = oracle_tables.get_cell(SMALL, "given", "metric", 1.0)
    shift = judged_at or goal / at_1.target
    row = run_edit(response, shifts, matched_effect=goal).methods.iloc[0]
    expected = shift, response(shift) * at_1.target, abs(shift) * at_1.size
    assert (row["shift"], row.target, row["size"]) == pytest.approx(expected)


def test_ratios_are_nan_without_reference():
    matched = SMALL.results.matched
    assert len(matched) == 1 and matched.filter(like="_vs_raw").shape == (1, 6)
    assert matched.filter(like="_vs_raw").isna().all(axis=None)


def test_verdict_uses_matched_shift_without_bounds():
    results = run_edit(lambda shift: shift, held_out={"given": GIVEN_HELD_OUT[:1]})
    assert results.methods.target[0] == pytest.approx(2) and math.isnan(
        results.methods.target_low[0]
    )


@pytest.mark.parametrize(
    ("shifts", "concepts", "control"),
    [
        ((0, -2), {"given": GIVEN}, "random"),
        ((0,), {"given": GIVEN}, ""),
        ((1,), {"a": [(4, 5)]}, ""),
    ],
)
def test_control_requires_size_and_effect(shifts, concepts, control):
    study = Study(concepts, ("metric", "random"), CONTEXTS[:1], shifts)
    assert study.results.methods.control.tolist() == [control] * 2


def test_mixed_edit_lists_all_evaluators_and_notes():
    def mixed(concept, shift):
        if shift == 4:
            return studies.model().lm_head.register_forward_hook(lambda *call: call[2] * math.nan)
        return Steer(concept.intervention(shift))

    options = {"edits": {"mixed": mixed}, "quadruples": {"given": [(150, 151, 152, 153)]}}
    row = SMALL.run(methods=["mixed"], shifts=[1, 4], **options).methods.iloc[0]
    assert row.evaluator == "constant, forward"
    assert row.note == MethodNote.NOT_FINITE and row.lacks_quadruples
    assert describe_notes(row) == (
        "Its logits were not finite at the shifts [4.0]. "
        "It is not in the quadruples table, which is for constant vectors."
    )


@pytest.mark.parametrize("chunk", [2, 256])
def test_duplicate_context_is_one_example(chunk, set_chunk_size):
    set_chunk_size(chunk)
    model, concepts, contexts = planted()
    once, thrice = (
        Experiment(concepts, contexts[:5] * copies, methods=["metric"]).run(model).examples
        for copies in (1, 3)
    )
    assert once.groupby("concept").context.nunique().eq(2).all()
    assert list(thrice.context) == list(once.context)


def test_excessive_concept_count_is_rejected():
    concepts = {f"concept {number}": [(1, 2)] for number in range(1001)}
    with pytest.raises(GeometryError, match="at most 1,000 concepts, not 1,001"):
        Experiment(concepts, ["a context"])
    assert Experiment(dict(list(concepts.items())[1:]), ["a context"])
