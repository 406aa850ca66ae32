import copy
import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from transformers import (
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    AutoTokenizer,
    LlamaConfig,
    LlamaForSequenceClassification,
)

from geomhooks import (
    Clamp,
    GeometryError,
    Guide,
    MultiObjectiveGeometry,
    Record,
    Steer,
    Swap,
    attach,
    score_correlation,
)
from tests import tiny

NAMES = ["helpful", "honest", "brief"]
HEADS = [
    ("llama", AutoModelForSequenceClassification),
    ("bert", AutoModelForSequenceClassification),
    ("bert", AutoModelForTokenClassification),
]


def create_classifier(name, loader, names=NAMES):
    return tiny.model(name, loader=loader, id2label=dict(enumerate(names)))


def test_cosines_match_worked_example():
    torch.manual_seed(2)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "max_position_embeddings": 256}
    config = LlamaConfig(vocab_size=50257, pad_token_id=0, num_labels=19, **sizes, **heads)
    head = MultiObjectiveGeometry.from_hf(LlamaForSequenceClassification(config))
    actual = (head.min_cosine, head.max_offdiagonal_cosine, head.mean_offdiagonal_cosine)
    assert [round(x, 4) for x in actual] == [-0.4213, 0.4963, 0.0048]
    assert (head.n_objectives, head.n_conflicting_pairs) == (19, 88)


def test_summaries_match_closed_form():
    rows = torch.tensor([[3.0, 0], [1, 1], [-1, 2]])
    head = MultiObjectiveGeometry(rows, NAMES)
    assert head.cosine_matrix[0].tolist() == pytest.approx([1, 2**-0.5, -(5**-0.5)])
    assert (head.most_aligned, head.most_opposed) == (("helpful", "honest"), ("helpful", "brief"))
    assert head.n_conflicting_pairs == 1
    assert MultiObjectiveGeometry(rows, threshold=0.5).n_conflicting_pairs == 2
    assert "not comparable between models" in head._repr_html_() and "exploratory" in repr(head)


def test_random_rows_have_standard_z_scores():
    z = MultiObjectiveGeometry(torch.randn(200, 50, generator=torch.manual_seed(0))).z_matrix
    assert np.nanstd(z) == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("shape", [(2, 768), (9, 768), (19, 32)])
def test_null_limit_controls_false_positive_rate(shape):
    rows = np.random.default_rng(0).standard_normal((600, *shape))
    units = rows / np.linalg.norm(rows, axis=-1, keepdims=True)
    cosines = (units @ units.swapaxes(1, 2))[:, *np.triu_indices(shape[0], 1)]
    head = MultiObjectiveGeometry(rows[0])
    false_positive_rate = (np.abs(cosines).max(1) > head.null_limit).mean()
    assert (0.02 if shape[1] > 100 else 0) < false_positive_rate < 0.075
    assert head.mean_cosine_z == pytest.approx(cosines[0].mean() / cosines.mean(1).std(), rel=0.1)


def test_verdict_reports_outliers_and_mean():
    rows = torch.eye(10, 400)
    assert MultiObjectiveGeometry(rows).verdict.startswith("No cosine stands out")
    assert "none beyond the null" in repr(MultiObjectiveGeometry(rows))
    rows[:, -1] = 0.25  # Every cosine is 0.06, under the limit of 0.16.
    assert "but their mean does" in MultiObjectiveGeometry(rows).verdict
    rows[2, 5], rows[0, 1] = -2.0, 0.5
    head = MultiObjectiveGeometry(rows, list("abcdefghij"))
    assert head.pairs_beyond_null == (("c", "f"), ("a", "b"))
    assert "2 of 45 cosines, most of all that of 'c' and 'f'" in head.describe()["verdict"]


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda head: Record(head), "unpack *head.objectives"),
        (lambda head: Record(head.objectives), "unpack *head.objectives"),
        (lambda head: Record("brief"), "head.objective('brief')"),
        (lambda head: Clamp(head.objectives[0].dual, 1), "head.objective(name)"),
        (lambda head: head.objectives[0].intervention(1, hold="brief"), "head.objective('brief')"),
        (lambda head: head.objectives[0].intervention(1, hold=[1]), "head.objective(name)"),
        (lambda head: Steer(head.objectives[0]), "head.objective(name).intervention(shift)"),
        (lambda head: Swap(head.objectives[0], 1), "Steer(objective.intervention(shift))"),
        (lambda head: Guide(head.objectives[0].dual), "Steer(objective.intervention(shift))"),
    ],
)
def test_errors_for_objectives_suggest_objective_calls(call, advice):
    with pytest.raises(GeometryError) as error:
        call(MultiObjectiveGeometry(torch.eye(3), NAMES))
    assert advice in str(error.value) and "geometry." not in str(error.value)


def record_forward_pass(model, geometry, ids):
    record = Record(geometry.objectives[0])
    with attach(model, record):
        model(torch.tensor([ids]))
    return copy.deepcopy(record)


def test_record_decodes_tokens_with_given_or_stored_tokenizer(tmp_path):
    model, ids = create_classifier(*HEADS[2]), [2, 5, 6, 7, 3]
    model.save_pretrained(tmp_path)
    plain = MultiObjectiveGeometry.from_checkpoint(tmp_path)
    assert record_forward_pass(model, plain, ids).frame().token[1] == "<id 5>"

    # As in most BERT classifiers, there is no tokenizer.json.
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\nlove\n##ly\n")
    given = MultiObjectiveGeometry.from_hf(model, AutoTokenizer.from_pretrained(tmp_path))
    loaded = MultiObjectiveGeometry.from_hf(type(model).from_pretrained(tmp_path))
    for geometry in (given, loaded, MultiObjectiveGeometry.from_checkpoint(tmp_path)):
        tokens = record_forward_pass(model, geometry, ids).frame().token.tolist()
        assert tokens[1:4] == [" a", " love", "ly"]

    (tmp_path / "tokenizer.json").write_text("damaged")
    record = record_forward_pass(model, MultiObjectiveGeometry.from_checkpoint(tmp_path), ids)
    with pytest.warns(UserWarning, match="shown by ID"):
        assert record.frame().token[1] == "<id 5>"


def test_record_of_pooled_head_has_text():
    model, tokenizer = create_classifier(*HEADS[1]), tiny.tokenizer()
    geometry, ids = MultiObjectiveGeometry.from_hf(model, tokenizer), tokenizer("a cat").input_ids
    record = record_forward_pass(model, geometry, ids)
    assert record.frame().text.tolist() == ["a cat"] and ">a cat<" in record._repr_html_()
    # With no mask, padding is indistinguishable from text. The reading is still recorded.
    assert record_forward_pass(model, geometry, [*ids, 0]).frame().text.tolist() == [""]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([[1.0, 2]], "scalar head"),
        ([1.0, 2], "scalar head"),
        ([[1.0, 2], [0, 0]], r"objective 1'\] are zero"),
        ([[1.0, np.nan], [1, 0]], r"objective 0'\] are non-finite"),
    ],
)
def test_invalid_heads_are_rejected(rows, cause):
    with pytest.raises(GeometryError, match=cause):
        MultiObjectiveGeometry(torch.tensor(rows))


@pytest.mark.parametrize(("name", "loader"), HEADS)
def test_hooks_read_push_and_hold_objectives(name, loader, tmp_path):
    model, ids = create_classifier(name, loader), torch.tensor([[5, 6, 7], [8, 9, 10]])
    model.save_pretrained(tmp_path)
    head = MultiObjectiveGeometry.from_checkpoint(tmp_path)
    assert head.names == tuple(NAMES) and head.basis == MultiObjectiveGeometry.from_hf(model).basis
    helpful, *others = head.objectives
    before, record = model(ids).logits, Record(*head.objectives)
    with attach(model, record, Steer(helpful.intervention(2.0, hold=others))):
        change = model(ids).logits - before
    readings = record.values[0][:, -1] if name == "llama" else record.values[0]
    torch.testing.assert_close(readings.float(), before)
    torch.testing.assert_close(change, torch.tensor([2.0, 0, 0]).expand_as(change))
    assert set(record.frame().concept) == set(NAMES)
    with attach(model, Clamp(helpful, 5.0)):
        assert torch.allclose(model(ids).logits[..., 0], torch.tensor(5.0))
    with pytest.raises(GeometryError, match="reward head"):
        attach(tiny.model("llama"), record)


@pytest.mark.parametrize(("name", "loader"), HEADS)
def test_score_correlation_matches_model_scores(name, loader):
    model, tokenizer = create_classifier(name, loader), tiny.tokenizer()
    misleading = "MyScorer" if "Token" in loader.__name__ else "NotForTokenClassification"
    model.__class__ = type(misleading, (type(model),), {})
    texts = ["a cat<pad>", *tiny.TEXTS, "so she saw cats", "the Queen", "dogs saw the man"]
    scores = [model(tokenizer(t, return_tensors="pt").input_ids).logits.view(-1, 3) for t in texts]
    head = MultiObjectiveGeometry.from_hf(model)
    table = score_correlation(model, head, texts, tokenizer)
    upper = np.triu_indices(3, 1)
    np.testing.assert_allclose(
        table.correlation, torch.cat(scores).detach().T.corrcoef()[upper], atol=1e-4
    )
    np.testing.assert_allclose(table.cosine, head.cosine_matrix[upper])


def test_score_correlation_rejects_active_edit():
    model = create_classifier(*HEADS[0])
    head = MultiObjectiveGeometry.from_hf(model)
    edit = Steer(head.objectives[0].intervention(1))
    with attach(model, edit), pytest.raises(GeometryError, match="still attached"):
        score_correlation(model, head, tiny.TEXTS, tiny.tokenizer())


def write_checkpoint(directory, config=None, **tensors):
    (directory / "config.json").write_text(json.dumps({"model_type": "llama"} | (config or {})))
    save_file(
        {name.replace("__", "."): t for name, t in tensors.items()}, directory / "model.safetensors"
    )
    return directory


def test_armorm_raw_and_effective_rows(tmp_path):
    torch.manual_seed(0)
    W, T, h = torch.randn(19, 32), torch.randn(19, 19), torch.randn(4, 32)
    (tmp_path / "custom.py").write_text("raise SystemExit")
    write_checkpoint(
        tmp_path,
        {"auto_map": {"AutoModelForSequenceClassification": "custom.Model"}},
        regression_layer__weight=W,
        reward_transform_matrix=T,
        gating__layers__3__weight=torch.randn(19, 8),
    )
    raw = MultiObjectiveGeometry.from_checkpoint(tmp_path)
    effective = MultiObjectiveGeometry.from_checkpoint(tmp_path, effective=True)
    assert (raw.names[4], raw.names[10]) == ("helpsteer-verbosity", "beavertails-is_safe")
    assert torch.equal(raw.weight.raw, W.double())
    model, record = nn.Sequential(), Record(*effective.objectives)
    model.regression_layer = nn.Linear(32, 19, bias=False)
    model.regression_layer.weight.data = W
    with attach(model, record):
        scores = model(h) @ T
    torch.testing.assert_close(record.values[0].float(), scores, atol=1e-4, rtol=0)


def test_ambiguous_checkpoint_error_lists_candidates(tmp_path):
    write_checkpoint(tmp_path, score__weight=torch.eye(2), classifier__weight=torch.eye(3))
    with pytest.raises(GeometryError, match="ambiguous.*classifier.weight, score.weight"):
        MultiObjectiveGeometry.from_checkpoint(tmp_path)
    named = MultiObjectiveGeometry.from_checkpoint(tmp_path, tensor="classifier.weight")
    assert named.n_objectives == 3


def test_quantile_head_is_rejected(tmp_path):
    write_checkpoint(tmp_path, {"num_objectives": 5}, regression_layer__weight=torch.ones(95, 4))
    with pytest.raises(GeometryError, match="quantile"):
        MultiObjectiveGeometry.from_checkpoint(tmp_path)


@pytest.mark.pretrained
def test_pretrained_heads():
    head = MultiObjectiveGeometry.from_checkpoint("dslim/bert-base-NER")
    assert (head.n_objectives, head.names[:2]) == (9, ("O", "B-MISC"))
    assert (round(head.min_cosine, 4), round(head.max_offdiagonal_cosine, 4)) == (-0.0676, 0.0560)
    with pytest.raises(GeometryError, match="scalar"):
        MultiObjectiveGeometry.from_checkpoint("cross-encoder/ms-marco-MiniLM-L6-v2")


def test_score_correlation_skips_only_present_special_tokens(tmp_path):
    model = create_classifier(*HEADS[2])
    model.save_pretrained(tmp_path)
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\nlove\n##ly\n")
    geometry, rows = MultiObjectiveGeometry.from_hf(model), [[2, 5, 6, 7, 3], [6, 7, 5], [5]]
    table = score_correlation(model, geometry, rows, AutoTokenizer.from_pretrained(tmp_path))
    with_special_tokens, *plain = (model(torch.tensor([row])).logits[0].detach() for row in rows)
    expected = np.corrcoef(torch.cat([with_special_tokens[1:-1], *plain]).T)[np.triu_indices(3, 1)]
    np.testing.assert_allclose(table.correlation, expected, atol=1e-5)
    assert (table.n[0], table.attrs["texts"]["used"]) == (7, 3)
