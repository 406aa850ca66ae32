"""The methods `expanded` and `swap`, and `found_share`, against the columns' definitions."""

import re
from functools import cache

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from geomhooks import Experiment, GeometryError, RepresentationGeometry, Steer, Swap, attach
from geomhooks.cli.report import present_results
from geomhooks.core.display import format_value
from tests import tiny
from tests.core.test_expansion import with_pairs
from tests.experiment import oracle
from tests.experiment.test_edits import scale_computed_changes
from tests.generation.common import ids, prompt_ids, prompts
from tests.hooks.test_swap import compute_expected

# The head has 60 planted pairs. The list has 15 of them, and one that no search will find.
TRAIN = [(2 * i, 2 * i + 1) for i in range(2, 5)]
HELD_OUT = [*((2 * i, 2 * i + 1) for i in range(5, 17)), (300, 301)]
CONTEXTS = prompts(8)


@cache
def model():
    hf = tiny.model("llama", hidden_size=96, vocab_size=1000)
    hf.lm_head.weight.data = with_pairs(60, vocab=1000) / 8
    return hf.requires_grad_(False)


@cache
def geometry():
    return RepresentationGeometry.from_hf(model())


def create_experiment(contexts=CONTEXTS, **options):
    usual = {"held_out": {"c": HELD_OUT}, "methods": ["metric", "expanded", "swap"], "shifts": [3]}
    return Experiment({"c": TRAIN}, contexts, **usual | options)


def run(**options):
    return create_experiment(**options).run(model(), geometry=geometry())


@cache
def results():
    return run(contexts=iter(CONTEXTS))


def expanded(excluded=()):
    return geometry().expand(geometry().concept(TRAIN), exclude=[i for p in excluded for i in p])


def test_found_pairs_are_rejected_as_test_pairs():
    with pytest.raises(GeometryError, match="found pairs of 'c'"):
        Experiment({"c": expanded()}, CONTEXTS)
    concept = expanded(excluded=HELD_OUT)
    experiment = Experiment({"c": concept}, CONTEXTS, held_out={"c": HELD_OUT})
    assert experiment.concepts == {"c": list(concept.pairs)}


def compute_reference_columns(method, shift, listed):
    """The mean of each column of `oracle.columns`, and the held-out pairs' mean gap change."""
    logits = torch.stack([model()(torch.tensor([row])).logits[0, -1] for row in CONTEXTS]).double()
    if method == "swap":
        changes = compute_expected(logits, shift, expanded().pairs) - logits
    else:
        concept = expanded(excluded=HELD_OUT) if method == "expanded" else geometry().concept(TRAIN)
        changes = geometry().logit_bias(concept.intervention(shift)).expand_as(logits)
    both = zip(logits.numpy(), changes.numpy(), strict=True)
    lo, hi = np.transpose(HELD_OUT)
    target = (changes[:, hi] - changes[:, lo]).mean().item()
    return [*np.mean([oracle.columns(*own, listed, HELD_OUT) for own in both], 0), target]


@pytest.mark.parametrize(("method", "evaluator"), [("expanded", "constant"), ("swap", "logits")])
def test_columns_use_the_expansion_of_each_fold(method, evaluator):
    assert set(HELD_OUT[:-1]) <= set(expanded().found) and not set(HELD_OUT) & set(
        expanded(HELD_OUT).pairs
    )
    row = results().summary.set_index("method").loc[method]
    names = ["kl", "off_target_kl", "target_ratio", "mass", "flip_rate", "target"]
    assert row[names].tolist() == pytest.approx(
        compute_reference_columns(method, 3.0, TRAIN + HELD_OUT), rel=1e-4
    )
    assert results().methods.set_index("method").evaluator[method] == evaluator
    assert evaluator in results().manifest["live_check"]["evaluators"]


def test_swap_does_not_receive_held_out_pairs():
    changes = results().pairs.query("method == 'swap'").change.tolist()
    assert changes == pytest.approx([1.0] * 12 + [0.0], abs=1e-6)


def test_found_share_matches_definition():
    every_pair = [*TRAIN, *HELD_OUT, *expanded().found, *expanded(HELD_OUT).found]
    for row in results().matched.itertuples():
        whole, left = (
            compute_reference_columns(row.method, row.shift, p)[1]
            for p in (TRAIN + HELD_OUT, every_pair)
        )
        assert row.found_share == pytest.approx(1 - left / whole, abs=1e-4)
    shares = results().matched.set_index("method").found_share
    assert 0 < shares.metric < shares.expanded < shares.swap
    assert "found_share" not in run(methods=["metric"]).matched


def test_terminal_and_report_show_found_share(tmp_path, capsys):
    present_results(results(), tmp_path, as_json=False)
    terminal, page = capsys.readouterr().out, (tmp_path / "report.html").read_text("utf-8")
    for row in results().matched.itertuples():
        assert re.search(rf" {row.method} .* {row.found_share:.0%} *\n", terminal)
        assert f"<td>{format_value(row.found_share)}</td>" in page
    assert all("counts a wanted change as damage" in text for text in (terminal, page))


def test_each_fold_expands_its_training_pairs():
    crossed = Experiment({"c": TRAIN + HELD_OUT[:5]}, iter(CONTEXTS), methods=["expanded"], folds=2)
    found = crossed.run(model(), geometry=geometry())
    for _, rows in found.pairs.groupby("fold"):
        held = [(int(row.lo[4:-1]), int(row.hi[4:-1])) for row in rows.itertuples()]
        concept = geometry().concept(sorted({*TRAIN, *HELD_OUT[:5]} - set(held)))
        v = geometry().expand(concept, exclude=np.ravel(held)).intervention(shift=1.0)
        expected = geometry().concept(held).differences @ v
        assert rows.change.tolist() == pytest.approx(expected.tolist())
    assert 0 < found.matched.found_share.item() < 1


def test_only_swap_may_use_found_held_out_pairs():
    def on_expanded(make):
        return run(methods=["mine"], edits={"mine": lambda c, s: make(geometry().expand(c), s)})

    select_all = on_expanded(lambda c, s: Swap(c, s, where=c.above(-1e9)))
    assert select_all.methods.evaluator.item() == "forward"
    own, built_in = select_all.summary.iloc[-1], results().summary.iloc[-1]
    assert own.off_target_kl == pytest.approx(built_in.off_target_kl, rel=1e-3)
    for make in (
        lambda c, s: Steer(c.intervention(s)),
        lambda _, s: Swap(geometry().concept(HELD_OUT), s),
    ):
        with pytest.raises(GeometryError, match="held out"):
            on_expanded(make)


def test_live_check_detects_wrong_swap(monkeypatch):
    scale_computed_changes(monkeypatch, 0.0)
    with pytest.raises(GeometryError, match="live effect of 'swap'"):
        run(methods=["swap"])


def test_generated_text_matches_live_hooks():
    experiment = create_experiment(methods=["expanded", "swap"], shifts=[-8])
    generated = experiment.generate(model(), geometry=geometry(), new_tokens=6, temperature=0)
    assert generated.manifest["generation"]["live_check"]["methods"] == ["expanded", "swap"]
    hooks = {"expanded": Steer(expanded(HELD_OUT).intervention(-8)), "swap": Swap(expanded(), -8)}
    texts = dict(list(generated.texts.groupby("method")))
    for method, hook in hooks.items():
        assert texts[method].token_ids.tolist() != texts["unedited"].token_ids.tolist()
        for row in texts[method].itertuples():
            prompt = torch.tensor([prompt_ids(row)])
            with attach(model(), hook):
                live = model().generate(prompt, max_new_tokens=6, do_sample=False)
            assert live[0, prompt.shape[1] :][: row.length].tolist() == ids(row)


@pytest.mark.pretrained
def test_swap_changes_pronouns_on_pretrained_model():
    hf = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    real = RepresentationGeometry.from_hf(hf, tokenizer)
    given = [(" king", " queen"), (" man", " woman"), (" boy", " girl")]
    held_out = {"gender": [(" he", " she"), (" his", " her")]}
    starts = ["The senator told reporters that", "The coach shook", "Water boils when"]
    experiment = Experiment(
        {"gender": given}, starts, held_out=held_out, methods=["swap"], shifts=[8]
    )
    texts = experiment.generate(hf, tokenizer, geometry=real, new_tokens=10, temperature=0).texts
    unedited, swapped = (texts[texts.method == method] for method in ("unedited", "swap"))
    assert unedited.lo_words.sum() >= 2 and swapped.hi_words.sum() >= 2
    assert unedited.hi_words.sum() == swapped.lo_words.sum() == 0
    assert [a == b for a, b in zip(unedited.text, swapped.text, strict=True)] == [
        prompt == starts[-1] for prompt in unedited.prompt
    ]
    with attach(hf, Swap(real.expand(real.concept(given)), 8.0)):
        for row in swapped.itertuples():
            live = hf.generate(**tokenizer(row.prompt, return_tensors="pt"), max_new_tokens=10)
            assert live[0, -10:].tolist() == ids(row)


def test_off_target_includes_found_pairs():
    """The search picks tokens for their large changes, so leaving those out would flatter it."""
    v, other = expanded(HELD_OUT).intervention(3.0), [(40, 400), (402, 403)]
    assert (40, 41) in expanded(HELD_OUT).found
    experiment = Experiment(
        {"c": TRAIN, "other": [*other, (TRAIN[0][0], 405)]},
        CONTEXTS[:2],
        held_out={"c": HELD_OUT},
        methods=["expanded"],
        shifts=[3],
    )
    with pytest.warns(UserWarning, match="found no other pairs of 'other'"):
        row = experiment.run(model(), geometry=geometry()).summary.query("concept == 'c'").iloc[-1]
    assert row.off_target == pytest.approx(abs(geometry().concept(other).measurement @ v).item())
