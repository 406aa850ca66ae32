"""`expand`, `table` and `top_tokens`. The oracle is the spelling of the planted model's words."""

from pathlib import Path

import pandas as pd
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from geomhooks import ConceptDirection, GeometryError, RepresentationGeometry
from geomhooks.models.synthetic import planted
from tests import tiny

IS_PAIR = {
    "plural": lambda lo, hi: hi == lo + "s",
    "gender": lambda lo, hi: hi == lo[:4] + "a" + lo[5:] != lo,
    "capitalized": lambda lo, hi: hi == lo.title() != lo,
}


@pytest.fixture(scope="module")
def synthetic():
    model, concepts, _ = planted()
    return RepresentationGeometry.from_bridge(model), concepts


def with_pairs(count, vocab=3000, d=96, seed=0):
    """Random rows, of which `2i` and `2i + 1` are a pair along one axis for each `i < count`."""
    rows = torch.randn(vocab, d, generator=torch.manual_seed(seed))
    rows[1 : 2 * count : 2] = rows[0 : 2 * count : 2] + 0.4 * torch.randn(count, d)
    rows[: 2 * count, 0] = torch.tensor([-4.0, 4.0]).repeat(count)
    return rows


@pytest.mark.parametrize("name", IS_PAIR)
@pytest.mark.parametrize("count", [1, 3])
def test_expand_finds_exactly_the_planted_pairs(synthetic, name, count):
    geometry, concepts = synthetic
    concept = geometry.concept(concepts[name][:count], name)
    expanded = geometry.expand(concept)
    assert (expanded.given, len(expanded.found)) == (concept.pairs, 800 - count)
    table = pd.DataFrame(expanded.table())
    assert all(map(IS_PAIR[name], table.lo, table.hi))
    assert table.source.tolist() == ["given"] * count + ["found"] * (800 - count)
    assert (table.score.diff()[count + 1 :] < 1e-5).all()


@pytest.mark.parametrize("count", [12, 40, 150])
def test_found_count_scales_with_planted_count(count):
    geometry = RepresentationGeometry.fit(with_pairs(count).T)
    found = set(geometry.expand(geometry.concept([(0, 1), (2, 3), (4, 5)])).found)
    planted_pairs = {(2 * i, 2 * i + 1) for i in range(3, count)}
    assert found >= planted_pairs
    assert len(found - planted_pairs) <= 1 + 0.1 * count


def test_expand_warns_for_meaningless_pairs(synthetic):
    geometry, concepts = synthetic
    mixed = [concepts[name][0] for name in IS_PAIR] + [concepts["plural"][1][::-1]]
    for pairs, reason in [
        (concepts["unrelated"][:1], "no more alike than random"),
        (concepts["unrelated"][:5], "no more alike than random"),
        (mixed, "too little in common"),
    ]:
        concept = geometry.concept(pairs, "odd")
        with pytest.warns(UserWarning, match=f"no other pairs of 'odd'.*{reason}"):
            expanded = geometry.expand(concept)
        assert not expanded.found and reason in expanded.describe()["found"]
        torch.testing.assert_close(expanded.dual.raw, concept.dual.raw)


@pytest.mark.parametrize("seed", range(4))
def test_expand_finds_nothing_for_isolated_pair(seed):
    geometry = RepresentationGeometry.fit(with_pairs(1, seed=seed).T)
    with pytest.warns(UserWarning, match="no other pairs"):
        assert not geometry.expand(geometry.concept([(0, 1)])).found


def test_token_can_be_in_two_pairs():
    rows = with_pairs(40)
    rows[[0, 1, 20, 21], 0] *= 1.5
    rows[[500, 501]] = rows[[0, 20]] + 0.1 * torch.randn(2, 96)  # Like "him" and "his".
    geometry = RepresentationGeometry.fit(rows.T)
    expanded = geometry.expand(geometry.concept([(0, 1), (2, 3), (4, 5)]))
    assert {(500, 1), (20, 21), (501, 21)} <= set(expanded.found)


def test_expand_rejects_near_duplicate_rows():
    rows = with_pairs(40)
    rows[501:521:2] = rows[500:520:2] + 0.7 * torch.randn(10, 96)
    rows[500:520, 0] = torch.tensor([-1.2, 1.2]).repeat(10)
    geometry = RepresentationGeometry.fit(rows.T)
    expanded = geometry.expand(geometry.concept([(0, 1), (2, 3), (4, 5)]))
    assert set(expanded.pairs) == {(2 * i, 2 * i + 1) for i in range(40)}


def test_excluded_tokens_do_not_enter_direction():
    geometry = RepresentationGeometry.fit(with_pairs(40).T)
    concept, excluded = geometry.concept([(0, 1), (2, 3)]), range(10, 31)
    assert set(excluded) <= geometry.expand(concept).dual.tokens
    expanded = geometry.expand(concept, exclude=excluded)
    assert expanded.dual.tokens == {i for pair in expanded.pairs for i in pair}
    assert not expanded.dual.tokens & set(excluded) and (32, 33) in expanded.found


def test_expanded_direction_is_weighted_mean_and_closer_to_planted_axis():
    rows, bias = with_pairs(150).double(), torch.arange(3000.0) % 7
    geometry = RepresentationGeometry.fit(rows.T, bias=bias)
    concept = geometry.concept([(0, 1)])
    expanded = geometry.expand(concept)
    weights = torch.tensor(expanded.expansion.weights, dtype=torch.float64)
    assert weights[0] == 1 and weights[1:].sum() == pytest.approx(24)
    (lo, hi), h = torch.tensor(expanded.pairs).T, torch.randn(96, dtype=torch.float64)
    logits = rows @ h + bias
    assert expanded.read(h) == pytest.approx(weights @ (logits[hi] - logits[lo]) / weights.sum())
    torch.testing.assert_close(expanded.whitened, geometry.whiten(expanded.measurement))
    on_axis = [c.measurement.raw[0] / c.measurement.raw.norm() for c in (concept, expanded)]
    assert on_axis[0] < 0.95 and on_axis[1] > 0.995
    assert geometry.expand(expanded).pairs == expanded.pairs


def test_expanded_concept_round_trips(synthetic, tmp_path):
    geometry, concepts = synthetic
    expanded = geometry.expand(geometry.concept(concepts["plural"][:3], "plural"))
    expanded.save(tmp_path / "file")
    loaded = ConceptDirection.load(tmp_path / "file")
    assert (loaded.given, loaded.found) == (expanded.given, expanded.found)
    assert (loaded.table(), loaded.describe()) == (expanded.table(), expanded.describe())
    assert torch.equal(loaded.whitened, expanded.whitened)


def test_stored_concepts_of_both_versions_have_tables():
    stored = Path(__file__).parents[1] / "stored"
    old, new = (ConceptDirection.load(stored / f"concept-v{n}.safetensors") for n in (1, 2))
    assert (len(old.table()), old.found) == (3, ())
    assert (new.given, len(new.found)) == (((0, 1), (2, 3)), 10)
    assert new.table()[2].source == "found"


class MaxTensorSize(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.size = max(self.size, result.numel())
        return result


def test_expand_allocates_no_tensor_larger_than_head():
    geometry = RepresentationGeometry.fit(with_pairs(150, vocab=12_000).T)
    with MaxTensorSize() as tracker:
        assert geometry.expand(geometry.concept([(0, 1), (2, 3)])).found
    assert tracker.size <= geometry.weight.numel()


def test_table_flags_reversed_and_unrelated_pairs(synthetic):
    geometry, concepts = synthetic
    plural, unrelated = concepts["plural"][:5], concepts["gender"][0]
    concept = geometry.concept([*plural[:4], plural[4][::-1], unrelated])
    expected = [*["agrees"] * 4, "reversed", "unrelated"]
    assert [row.verdict for row in concept.table()] == expected
    assert [row.verdict for row in geometry.expand(concept).table()[:6]] == expected


def test_table_escapes_tokens_and_truncates_rows(synthetic):
    geometry, concepts = synthetic
    expanded = geometry.expand(geometry.concept(concepts["plural"][:3]))
    lines = str(expanded.table()).splitlines()
    assert lines[0].split() == ["lo", "hi", "source", "score", "verdict"]
    assert len(lines) == 62 and "(740 more)" in lines and repr(concepts["plural"][0][1]) in lines[1]
    with_tokenizer = RepresentationGeometry.from_hf(tiny.model("gpt2"), tiny.tokenizer())
    html = with_tokenizer.concept([(1, 2)])._repr_html_()
    assert "&lt;s&gt;" in html and "<s>" not in html


def test_top_tokens_are_extremes_of_centred_logit_change():
    model, tokenizer = tiny.model("llama"), tiny.tokenizer()
    geometry = RepresentationGeometry.from_hf(model, tokenizer)
    v = geometry.concept(tiny.GENDER).intervention(shift=2.0)
    change = model.lm_head.weight.detach().double() @ v.raw
    change = (change - change.mean())[: len(tokenizer)]  # The other columns have no token.
    order = change.argsort(descending=True).tolist()
    top = pd.DataFrame(geometry.top_tokens(v, k=4))
    assert top.id.tolist() == order[:4] + order[-4:]
    assert top.change.tolist() == pytest.approx(change[top.id.tolist()].tolist())
    assert top.token.tolist() == [tokenizer.decode([i]) for i in top.id]
    assert [row.id for row in geometry.top_tokens(v, k=10_000)] == order


def test_expand_and_top_tokens_reject_invalid_arguments(geometry, synthetic):
    concept = geometry.concept([(0, 1)])
    for call, message in [
        (lambda: geometry.expand([(0, 1)]), "geometry.concept"),
        (lambda: synthetic[0].expand(concept), "expand"),
        (lambda: geometry.expand(concept, exclude=" king"), "list of tokens"),
        (lambda: geometry.top_tokens(concept), "concept.intervention"),
        (lambda: geometry.top_tokens(concept.dual[None]), "one vector"),
        (lambda: geometry.top_tokens(concept.dual, k=0), "at least 1"),
    ]:
        with pytest.raises(GeometryError, match=message):
            call()
    with pytest.warns(UserWarning, match="no other pairs"):
        geometry.expand(concept, exclude=range(60))
