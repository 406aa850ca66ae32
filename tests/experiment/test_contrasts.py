"""Contrasts as methods on pairs, and as concepts that only text can judge."""

import numpy as np
import pytest

from geomhooks import (
    Clamp,
    Experiment,
    GeometryError,
    Guide,
    Intervention,
    RepresentationGeometry,
    Results,
    Steer,
    activations,
    attach,
)
from geomhooks.cli.report import present_results
from geomhooks.report import verdicts
from geomhooks.report.messages import describe_notes
from geomhooks.results.schema import UnmatchedReason
from tests import tiny
from tests.core.test_contrast import HI, LO, OTHERS, contrast_in
from tests.generation import common

PAIRS = {"gender": tiny.GENDER}
SCORED = {"scorers": {"size": lambda texts: [len(text) for text in texts]}, "effect": "size"}


@pytest.fixture(scope="module")
def rig():
    return tiny.Rig("llama", "hf")


@pytest.fixture(scope="module")
def contrast(rig):
    return contrast_in(rig)


def test_contrast_vector_is_labelled_in_methods_table(rig, contrast):
    vector = contrast.intervention(shift=1)
    own = {"texts": {"gender": vector}}
    experiment = Experiment(
        PAIRS, OTHERS, held_out={"gender": tiny.PLURAL}, methods=["metric"], interventions=own
    )
    rows = experiment.run(rig.model, rig.tokenizer).methods.set_index("method")
    assert rows.target["texts"] == pytest.approx((rig.plural.measurement @ vector).item())
    assert rows.source_context_count["texts"] == 5
    assert "estimated from contexts (5), not metric-derived" in describe_notes(rows.loc["texts"])
    assert describe_notes(rows.loc["metric"]) == ""


def iter_usages(rig, contrast, directory):
    vector = contrast.intervention(shift=1)
    (vector * 2 - vector / 3).save(directory / "vector")
    yield {"interventions": {"own": {"gender": Intervention.load(directory / "vector")}}}
    yield {"interventions": {"own": lambda concept: concept.intervention(1, hold=[contrast])}}
    for edit in (
        lambda concept, shift: Steer(vector, shift),
        lambda concept, shift: Guide(vector, shift),
        lambda concept, shift: Clamp([concept, contrast], shift),
        lambda concept, shift: Clamp(concept, shift, where=contrast.above(0)),
        lambda concept, shift: attach(rig.model, Steer(vector, shift)),
    ):
        yield {"edits": {"own": edit}}


def test_source_context_of_method_is_rejected(rig, contrast, tmp_path):
    for own in iter_usages(rig, contrast, tmp_path):
        experiment = Experiment(PAIRS, iter([*OTHERS, HI[1]]), methods=["metric"], **own)
        with pytest.raises(GeometryError, match=f"'own' was built from the context '{HI[1]}'"):
            experiment.run(rig.model, rig.tokenizer)


@pytest.mark.parametrize("form", ["text", "bos", "ids", "chat"])
def test_source_context_of_contrast_is_rejected_in_any_form(rig, contrast, form):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "<s></s>{{ messages[0].content }}</s> so"
    prompt = tokenizer(LO[0]).input_ids if form == "ids" else LO[0]
    options = {"bos": {"prepend_bos": True}, "chat": {"chat": True}}.get(form, {})
    experiment = Experiment({"royal": contrast}, [*OTHERS, prompt], **options)
    with pytest.raises(GeometryError, match=f"contrast 'royal'.* the context '{LO[0]}'"):
        experiment.generate(rig.model, tokenizer, **SCORED)


def as_message(text):
    return [{"role": "user", "content": text}]


@pytest.mark.parametrize("source_tokens", [str, as_message])
@pytest.mark.parametrize(("tested_on", "chat"), [(str, False), (str, True), (as_message, False)])
def test_source_context_is_detected_across_chat_templates(rig, source_tokens, tested_on, chat):
    tokenizer = tiny.tokenizer()
    # Its space becomes part of the text's first token.
    tokenizer.chat_template = "<s>so {{ messages[0].content }}</s>"
    lo, hi = (
        activations(rig.model, rig.geometry, map(source_tokens, side), tokenizer, pool="mean")
        for side in (LO, HI)
    )
    concepts = {"royal": rig.geometry.contrast(lo, hi)}
    unseen = Experiment(concepts, map(tested_on, OTHERS), shifts=[2], chat=chat)
    unseen.generate(rig.model, tokenizer, new_tokens=1, methods=["guide"], **SCORED)
    seen = Experiment(concepts, map(tested_on, [*OTHERS, LO[0]]), chat=chat)
    with pytest.raises(GeometryError, match=f"contrast 'royal'.* the context .*{LO[0]}"):
        seen.generate(rig.model, tokenizer, **SCORED)


def test_contrast_texts_match_live_hooks(rig, contrast):
    def clamp(concept, shift):
        return Clamp(concept, -shift)

    experiment = Experiment({"royal": contrast}, OTHERS, shifts=[9], edits={"down": clamp})
    results = experiment.generate(rig.model, rig.tokenizer, new_tokens=4, temperature=0, **SCORED)
    vector = contrast.intervention(shift=9)
    hooks = {"guide": Guide(vector), "difference": Steer(vector), "down": clamp(contrast, 9)}
    hooks |= dict.fromkeys(("unedited", "noop"), Steer(vector, 0))
    assert set(results.texts.method) == {*hooks, "random"}
    for row in results.texts.query("method != 'random'").itertuples():
        with attach(rig.model, hooks[row.method]):
            expected = rig.generate(*rig.batch([row.prompt]), n=4)[0].tolist()
        assert common.ids(row) == expected[: row.length]
    assert results.texts.text.nunique() > 5


def test_effective_contrast_is_recommended_and_control_is_not(rig, contrast, tmp_path):
    promoted = rig.geometry.logit_bias(contrast.intervention()).topk(40).indices.tolist()
    spelled = [rig.geometry.spell(i) for i in promoted if i >= len(rig.tokenizer)]

    def score(texts):
        return [sum(text.count(word) for word in spelled) for text in texts]

    anything = dict.fromkeys(("perplexity_ratio", "repetition_change", "loops_change"), 99)
    results = Experiment({"royal": contrast}, common.prompts(120), shifts=[2]).generate(
        rig.model,
        rig.tokenizer,
        new_tokens=8,
        scorers={"royal": score},
        effect="royal",
        limits=anything | {"diversity_ratio": 0},
        out=tmp_path,
    )
    advice = results.recommendations.set_index("method")
    assert (advice.verdict["difference"], advice.verdict["random"]) == ("works", "none works")
    reported = results.texts.query("method == 'difference' and half == 'reporting'")
    assert advice.effect["difference"] == pytest.approx(np.mean(score(reported.text)))
    assert results.text_summary.expected_hi_share.isna().all()

    loaded = Results.load(tmp_path)
    assert loaded.manifest == results.manifest and loaded.summary.empty
    assert loaded.concepts[["concept", "split"]].values.tolist() == [["royal", "contrast"]]
    assert (loaded.unmatched.reason == UnmatchedReason.NO_PAIRS).all()
    assert "difference" in loaded._repr_html_()
    present_results(loaded, tmp_path, as_json=False)
    page = (tmp_path / "report.html").read_text()
    assert "estimated from contexts, and not metric-derived" in page and "works at 2" in page


def test_contrasts_and_pairs_share_a_run(rig, contrast, tmp_path, capsys):
    def generate(concepts):
        experiment = Experiment(concepts, OTHERS, shifts=[3])
        return experiment.generate(rig.model, rig.tokenizer, new_tokens=2, **SCORED)

    both, alone = generate({"royal": contrast} | PAIRS), generate(PAIRS)
    assert both.summary.equals(alone.summary)
    methods = both.texts.groupby("concept").method.agg(set)
    assert methods["royal"] - methods["gender"] == {"difference"}
    assert methods["gender"] - methods["royal"] == {"metric"}
    assert "no token pairs" in verdicts(both).set_index("concept").text["royal"]
    present_results(both, tmp_path, as_json=False)
    assert "royal: The concept is a contrast" in capsys.readouterr().out


def test_unsupported_contrast_usage_names_the_cause(rig, contrast):
    concepts, model = {"royal": contrast}, (rig.model, rig.tokenizer)
    experiment, mixed = Experiment(concepts, OTHERS), Experiment(concepts | PAIRS, OTHERS)
    other = tiny.Rig("phi", "hf")
    for attempt, cause in [
        (lambda: experiment.run(*model), "Experiment.run.*token pairs"),
        (lambda: experiment.sensitivity(*model), "Experiment.sensitivity.*token pairs"),
        (lambda: experiment.generate(*model), "counts held-out words"),
        (lambda: experiment.generate(*model, methods=["raw"], **SCORED), "needs token pairs"),
        (lambda: mixed.generate(*model, only="gender", methods="difference"), "needs a contrast"),
        (lambda: Experiment(concepts, OTHERS, held_out={"royal": tiny.GENDER}), "take no held_out"),
        (lambda: experiment.generate(other.model, other.tokenizer, **SCORED), "don't carry over"),
        (
            lambda: experiment.generate(*model, geometry=rig.geometry.refit(ridge=1), **SCORED),
            "another metric",
        ),
    ]:
        with pytest.raises(GeometryError, match=cause):
            attempt()


def test_source_context_is_detected_when_template_requires_system_message():
    model, tokenizer = tiny.model("llama"), tiny.tokenizer()
    tokenizer.chat_template = "{{ raise_exception('Start with a system message.') }}"
    geometry = RepresentationGeometry.from_hf(model, tokenizer)
    h = activations(model, geometry, tiny.TEXTS[:2], tokenizer)
    vector = geometry.contrast(h[:1], h[1:]).intervention(1)
    experiment = Experiment({"g": tiny.GENDER}, tiny.TEXTS, interventions={"c": {"g": vector}})
    with pytest.raises(GeometryError, match="was built from the context"):
        experiment.run(model, tokenizer)
