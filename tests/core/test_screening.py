from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from geomhooks import GeometryError, RepresentationGeometry, read_concepts
from geomhooks.core.pairs import AnnotatedPair

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
SAMPLES = Path(__file__).parents[1] / "data" / "pairs"
PLANTED = [(2 * i, 2 * i + 1) for i in range(6)]
FIRST_RANDOM_ID = 14  # Tokens with this ID or a higher one are unrelated.


@pytest.fixture(scope="module")
def geometry():
    """The pairs up to token 13 differ by one vector, and by noise."""
    weight = torch.randn(2000, 256, generator=torch.Generator().manual_seed(0))
    weight[1:FIRST_RANDOM_ID:2] += 2 * weight[-1]
    return RepresentationGeometry.fit(weight.T)


def create_first_row(lo, hi):
    return AnnotatedPair((lo, hi), "a.csv, line 1", may_be_header=True)


def test_outlier_first_row_is_rejected_as_header(geometry):
    pairs = [create_first_row(FIRST_RANDOM_ID, FIRST_RANDOM_ID + 1), *PLANTED]
    with pytest.raises(GeometryError, match="a.csv, line 1: .*disagrees.*--no-header"):
        geometry.concept(pairs)
    assert geometry.screen(pairs)[0] == PLANTED
    assert geometry.screen([(FIRST_RANDOM_ID, FIRST_RANDOM_ID + 1), *PLANTED])[1] == []


@pytest.mark.parametrize(
    ("first", "others"),
    [((12, 13), PLANTED), ((FIRST_RANDOM_ID, FIRST_RANDOM_ID + 1), PLANTED[:1]), ((0, 1), [])],
    ids=["agrees", "too few to judge", "alone"],
)
def test_accepted_first_row_warns(geometry, first, others):
    with pytest.warns(UserWarning, match="a.csv, line 1: .* used as a pair.*--no-header"):
        assert geometry.screen([create_first_row(*first), *others]) == ([first, *others], [])


def screen_first_row(geometry, words):
    """The rejected pairs of a file whose first row has `words`, which name unrelated tokens."""
    ids = {word: FIRST_RANDOM_ID + index for index, word in enumerate(words)}
    with patch.object(geometry, "token_id", lambda token: ids.get(token, token)):
        return geometry.screen([create_first_row(*words), *PLANTED])[1]


@pytest.mark.parametrize("words", ["according accordingly", "happy unhappy", "march March"])
def test_outlier_first_row_of_word_forms_is_accepted(geometry, words):
    with pytest.warns(UserWarning, match="used as a pair"):
        assert not screen_first_row(geometry, words.split())


def test_male_female_is_rejected_as_header(geometry):
    assert screen_first_row(geometry, ("male", "female"))


@pytest.mark.parametrize("single_order_pairs", [[], PLANTED[3:]])
def test_reversed_duplicates_keep_one_orientation(geometry, single_order_pairs):
    usable, rejected = geometry.screen(
        [(0, 1), (3, 2), (2, 3), (1, 0), (5, 4), (4, 5), *single_order_pairs]
    )
    assert usable == PLANTED[:3] + single_order_pairs
    assert [str(pair) for pair in rejected] == [
        "pair 1: (3, 2): reversed duplicate of pair 2",
        "pair 3: (1, 0): reversed duplicate of pair 0",
        "pair 4: (5, 4): reversed duplicate of pair 5",
    ]


def test_errors_count_omitted_items(geometry):
    with pytest.raises(GeometryError, match="(?s)5000 pairs.*and 4,980 more$"):
        geometry.concept([(0, 0)] * 5000)
    with pytest.raises(GeometryError, match="and 4,980 more$"):
        geometry.unembeddings(range(2000, 7000))


@pytest.mark.pretrained
def test_headers_and_orientations_on_pretrained_model(tmp_path):
    geometry = RepresentationGeometry.from_checkpoint("distilbert/distilgpt2")

    def read_usable_pairs(path, **options):
        (pairs,) = read_concepts(path, **options).values()
        return [geometry.spell(*pair) for pair in geometry.screen(pairs)[0]]

    oriented = [" king queen", " husband wife", " boy girl"]
    assert read_usable_pairs(SAMPLES / "both_directions.txt", header=False) == oriented
    assert read_usable_pairs(SAMPLES / "unknown_header.csv")[:2] == [" king queen", " man woman"]
    (tmp_path / "a.csv").write_text("male,female\nking,queen\nman,woman\n")
    with pytest.warns(UserWarning, match="used as a pair"):
        assert len(read_usable_pairs(tmp_path / "a.csv")) == 3
