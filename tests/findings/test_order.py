import pytest

from seg_uncertainty.findings.order import Order, choose_order
from tests.results.folders import complete, picture, rows

SAMPLED = ("variance", "entropy", "confidence")
CALIBRATED = (*SAMPLED, "error_probability")


@pytest.mark.parametrize(
    ("rank_by", "maps", "prefers_dice", "images", "regions"),
    [
        (None, SAMPLED, False, "confidence", "confidence"),
        (None, CALIBRATED, False, "error_probability", "error_probability"),
        (None, CALIBRATED, True, "predicted_dice", "error_probability"),
        ("entropy", CALIBRATED, True, "entropy", "entropy"),
        ("predicted_dice", CALIBRATED, False, "predicted_dice", "error_probability"),
    ],
)
def test_the_best_known_order_is_taken_unless_one_is_asked_for(rank_by, maps, prefers_dice, images, regions):
    assert choose_order(rank_by, maps, prefers_dice=prefers_dice) == Order(images, regions)


def test_the_score_of_confidence_rises_with_doubt(tmp_path):
    items = [picture(tmp_path, name) for name in "ab"]
    complete(tmp_path / "out", items, results={"a": {"variance": 0.125}, "b": {"variance": 0.25}})
    found = [(row["name"], row["score"], row["mean_confidence"]) for row in rows(tmp_path / "out/images.csv")]
    assert found == [("b", "0.25", "0.75"), ("a", "0.125", "0.875")]
