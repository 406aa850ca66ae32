"""The `steer` command."""

import json
from functools import partial

import pytest

from geomhooks import RepresentationGeometry, Steer, activations
from geomhooks.experiment.preview import Previewer
from tests import tiny
from tests.hooks import guided

STEER = "steer model --lo lo.txt --hi hi.txt --prompt the --new-tokens 1"


@pytest.mark.parametrize(("flag", "text"), [("", "a cat"), ("--chat", "<s>a cat so")])
def test_unguarded_matches_logit_bias_decoding(run_command, flag, text):
    rig = tiny.Rig("llama", "hf")
    vector = rig.geometry.concept(tiny.GENDER + tiny.PLURAL).intervention(shift=1)
    rig.bias = rig.geometry.logit_bias(vector)
    arguments = f"steer model --concept pairs.csv --shifts 5,-5 --new-tokens 3 --unguarded {flag}"
    rows = json.loads(run_command(arguments, "--json", "--prompt", "a cat")[1])["shifts"]
    assert [row["shift"] for row in rows] == [-5, 0, 5]
    for row in rows:
        ids = rig.decode_greedily(text, row["shift"], 3).tolist()
        assert row["top"][0]["token"] == rig.geometry.spell(ids[0])
        assert row["text"] == rig.geometry.spell(*(i for i in ids if i > 3))
    assert "unedited" in run_command(arguments, "--prompt", "a cat")[1]


def test_guide_is_the_default(run_command):
    rig = tiny.Rig("llama", "hf")
    vector = rig.geometry.concept(tiny.GENDER + tiny.PLURAL).intervention(shift=1)
    rig.bias, (prompt,) = rig.geometry.logit_bias(vector), rig.batch(["a cat"])[0]
    arguments = "steer model --concept pairs.csv --new-tokens 3 --json"
    output = json.loads(run_command(arguments, "--prompt", "a cat")[1])
    assert [row["shift"] for row in output["shifts"]] == [-15, -8, 0, 8, 15]
    assert output["edit"] == "Guide" and len({row["text"] for row in output["shifts"]}) > 1
    for row in output["shifts"]:
        ids = guided.greedy(rig, prompt, row["shift"], 3).tolist()
        assert row["top"][0]["token"] == rig.geometry.spell(ids[0])
        assert row["text"] == rig.geometry.spell(*(i for i in ids if i > 3))


def test_contrast_from_two_text_files(run_command, tmp_path):
    rig, hi_texts = tiny.Rig("llama", "hf"), ["she saw the queen", "a woman saw cats"]
    (tmp_path / "hers.txt").write_text("\n\n".join(hi_texts))

    def compute_mean_logits(texts):
        return sum(rig.logits(rig.batch([text])[0])[0, 1:].mean(0) for text in texts) / len(texts)

    bias = (compute_mean_logits(hi_texts) - compute_mean_logits(tiny.TEXTS)).detach()
    rig.bias = bias / (bias.topk(32).values.mean() + (-bias).topk(32).values.mean())
    arguments = "steer model --lo contexts.txt --hi hers.txt --new-tokens 3 --unguarded --prompt he"
    output = json.loads(run_command(arguments, "--json")[1])
    assert output["estimated_from_contexts"] == {"lo": 3, "hi": 2}
    assert len({row["text"] for row in output["shifts"]}) > 1
    for row in output["shifts"]:
        ids = rig.decode_greedily("he", row["shift"], 3).tolist()
        assert row["text"] == rig.geometry.spell(*(i for i in ids if i > 3))
    assert "'contexts->hers', estimated from 3 + 2 contexts" in run_command(arguments)[1]


def test_single_token_texts_get_bos(run_command, tmp_path):
    sides = [" king", "the man"], [" queen", "the woman"]
    for name, texts in zip(("lo.txt", "hi.txt"), sides, strict=True):
        (tmp_path / name).write_text("\n".join(texts))
    model, tokenizer = tiny.model("llama"), tiny.tokenizer()
    geometry = RepresentationGeometry.from_hf(model, tokenizer)
    lo, hi = (
        activations(model, geometry, texts, tokenizer, pool="mean", prepend_bos=True)
        for texts in sides
    )
    create_hook = partial(Steer, geometry.contrast(lo, hi).intervention(shift=1.0))
    rows = Previewer(model, tokenizer, "the", new_tokens=1, chat=False).preview_shifts(
        create_hook, [4.0]
    )
    assert json.loads(run_command(f"{STEER} --json --unguarded --shifts 4")[1])["shifts"] == rows

    tokenizer.bos_token = None
    tokenizer.save_pretrained("model")
    code, _, error = run_command(STEER)
    assert code == 1 and "' king', ' queen'" in error and "bos" not in error


def test_error_lists_texts_on_both_sides(run_command, tmp_path):
    (tmp_path / "lo.txt").write_text("the king saw\n\na cat\nthe man\n")
    (tmp_path / "hi.txt").write_text("a cat \nthe queen\nthe king saw\n")
    code, _, error = run_command(STEER)
    assert code == 1 and error.endswith("\n  'the king saw'\n  'a cat'\n")
