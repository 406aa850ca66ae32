import numpy as np
import pytest
import torch
from scipy.stats import binomtest, mannwhitneyu

from geomhooks import GeometryError, RepresentationGeometry, activations, separation
from tests import tiny
from tests.core.test_contrast import HI, LO, OTHERS


def test_separation_detects_only_the_shifted_concept():
    geometry = RepresentationGeometry.fit(tiny.unembedding(64, 900))
    shifted, held = (geometry.concept([pair]) for pair in [(0, 1), (2, 3)])
    noise = torch.randn(2, 150, 64, generator=torch.manual_seed(0))
    lo, hi = (geometry.unwhiten(side, "intervention") for side in noise)
    hi = hi + shifted.intervention(2 * shifted.whitened.norm(), hold=[held])
    hi = geometry.intervention(torch.cat([hi.raw, lo.raw[:9]]))  # Adds ties.
    table = separation(geometry, [shifted, held], lo, hi)
    for row, concept in zip(table.itertuples(), (shifted, held), strict=True):
        u_statistic = mannwhitneyu(concept.read(hi), concept.read(lo)).statistic
        assert row.auroc == pytest.approx(u_statistic / (150 * 159), abs=2e-4)
    assert table.auroc_low[0] > table.null_high[0] > 0.55
    assert table.auroc_low[1] < 0.5 < table.auroc_high[1]
    assert np.array_equal(table.p_value < 0.05, [True, False])


def test_perfect_separation_has_clopper_pearson_interval():
    geometry = RepresentationGeometry.fit(tiny.unembedding(8, 50))
    concept = geometry.concept([(0, 1)])
    noise = torch.randn(22, 8, generator=torch.manual_seed(0))
    lo = geometry.intervention(noise[:10].repeat(3, 1))  # Ten distinct rows.
    hi = geometry.intervention(noise[10:]) + concept.intervention(1e3)
    row = separation(geometry, [concept], lo, hi).iloc[0]
    exact = binomtest(10, 10).proportion_ci()
    assert [row.auroc, row.auroc_low, row.auroc_high] == pytest.approx([1, *exact])


def test_interval_is_independent_of_context_order():
    geometry = RepresentationGeometry.fit(tiny.unembedding(8, 50))
    sides = torch.randn(2, 12, 8, generator=torch.manual_seed(0))
    forwards, backwards = (
        separation(geometry, [geometry.concept([(0, 1)])], *map(geometry.intervention, rows))
        for rows in (sides, sides.flip(1))
    )
    assert forwards.auroc_low[0] == pytest.approx(backwards.auroc_low[0], rel=1e-12)


@pytest.mark.parametrize("template", ["<s>so {}</s>", "<s></s>{}</s> so"])
@pytest.mark.parametrize("built_from_messages", [True, False])
def test_context_is_recognized_with_and_without_chat_template(template, built_from_messages):
    rig, tokenizer = tiny.Rig("llama", "hf"), tiny.tokenizer()
    tokenizer.chat_template = template.format("{{ messages[0].content }}")

    def compute_activations(texts, as_messages):
        contexts = [[{"role": "user", "content": text}] if as_messages else text for text in texts]
        return activations(rig.model, rig.geometry, contexts, tokenizer)

    contrast = rig.geometry.contrast(
        compute_activations(LO, built_from_messages), compute_activations(HI, built_from_messages)
    )
    tested = compute_activations([*OTHERS, LO[0]], not built_from_messages)
    assert len(separation(rig.geometry, [contrast], tested[:1], tested[1:-1])) == 1
    with pytest.raises(GeometryError, match="built from 1 of these contexts"):
        separation(rig.geometry, [contrast], tested[:1], tested[1:])


def test_null_uses_pair_count_of_each_concept():
    geometry = RepresentationGeometry.fit(tiny.unembedding(8, 50))
    concepts = [geometry.concept(pairs) for pairs in ([(0, 1)], [(2, 3), (4, 5)], [(6, 7)])]
    lo, hi = map(geometry.intervention, torch.randn(2, 30, 8, generator=torch.manual_seed(0)))
    table = separation(geometry, concepts, lo, hi)
    for concept, null_high in zip(concepts, table.null_high, strict=True):
        random = geometry.random_concepts(len(concept.pairs)).raw
        aurocs = mannwhitneyu(hi.raw @ random.T, lo.raw @ random.T).statistic / 30**2
        assert null_high == pytest.approx(0.5 + np.quantile(abs(aurocs - 0.5), 0.95))
