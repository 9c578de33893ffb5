import numpy as np
import pytest

from tests.specifications import BY_STRING, INT64, INTEGERS, STRINGS, model, optional, predictor

NAN = float("nan")
SIMILARITY = np.array([[0, 0.5, 0.1, 0], [0.3, 0, 0, 0.9], [0.2, 0, 0, 0.4], [0, 0.6, 0.7, 0]])  # From, to.
SHIFTS = np.array([0, 0.5, -1, 0.25])
LINKS = [
    {
        "itemId": item,
        "itemScoreAdjustment": SHIFTS[item],
        "similarItemList": [{"itemId": other, "similarityScore": x} for other, x in enumerate(row) if x],
    }
    for item, row in enumerate(SIMILARITY)
]
NAMES = {"itemInputFeatureName": "items", "recommendedItemListOutputFeatureName": "best"}


@pytest.fixture(scope="module")
def recommend():
    return predictor(
        model(
            "itemSimilarityRecommender",
            {"items": BY_STRING, "k": INT64, "only": STRINGS, "never": STRINGS},
            {"scores": BY_STRING, "best": STRINGS},
            itemItemSimilarities=LINKS,
            itemStringIds={"vector": list("abcd")},
            numRecommendationsInputFeatureName="k",
            itemRestrictionInputFeatureName="only",
            itemExclusionInputFeatureName="never",
            recommendedItemScoreOutputFeatureName="scores",
            **NAMES,
        )
    )


@pytest.mark.parametrize(
    ("k", "only", "never", "expected"),
    [
        (9, "", "", "bd"),
        (1, "", "", "b"),
        (0, "", "", ""),
        (9, "dz", "", "d"),
        (9, "", "d", "bca"),
        (9, "a", "", ""),
    ],
)
def test_ratings_give_scores_and_a_ranking(recommend, k, only, never, expected):
    scores = SIMILARITY[0] * (4 - SHIFTS) + SIMILARITY[2] * (0 - SHIFTS)
    outputs = recommend(items=[4, NAN, 0, NAN], k=k, only=list(only), never=list(never))
    assert "".join(outputs["best"]) == expected
    np.testing.assert_allclose(outputs["scores"], np.where([x in expected for x in "abcd"], scores, NAN))


def test_a_list_of_numbered_items_with_every_option_left_out():
    inputs = {"items": INTEGERS, "k": optional(INT64), "only": optional(INTEGERS)}
    names = {"numRecommendationsInputFeatureName": "k", "itemRestrictionInputFeatureName": "only", **NAMES}
    predict = predictor(
        model("itemSimilarityRecommender", inputs, {"best": INTEGERS}, itemItemSimilarities=LINKS, **names)
    )
    assert predict(items=[1, 77])["best"].tolist() == [3, 0, 2]
