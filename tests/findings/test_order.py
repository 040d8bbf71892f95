import numpy as np
import pytest

import seg_uncertainty as su
from seg_uncertainty.core.classes import ClassTable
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


def test_beside_a_background_a_small_doubtful_object_comes_first_and_a_sure_empty_image_last(tmp_path):
    def with_object(rows, doubt):
        labels = np.zeros((24, 32), int)
        labels[:rows] = 1
        return {"labels": labels, "variance": np.where(labels, doubt, 1 / 128)}

    results = {"empty": with_object(0, 0), "large": with_object(20, 0.125), "small": with_object(1, 0.25)}
    items = [picture(tmp_path, name) for name in results]
    complete(tmp_path / "out", items, results=results, classes=ClassTable.of(2), ignore=None)
    found = {row["name"]: float(row["soft_dice"]) for row in rows(tmp_path / "out/images.csv")}
    assert list(found) == ["small", "large", "empty"]
    [chosen] = su.select(tmp_path / "out", count=1, out=tmp_path / "chosen")
    assert (chosen["name"], chosen["reason"]) == ("small", "soft Dice of 0.78")
    # Twice the true positives, over that and the false positives and false negatives.
    assert list(found.values()) == pytest.approx([48 / (48 + 8 + 5.75), 1120 / (1120 + 80 + 1), 127 / 128])


def test_soft_dice_can_be_asked_for_where_there_is_a_background(tmp_path):
    items, two = [picture(tmp_path, "a")], {"classes": ClassTable.of(2), "ignore": None}
    complete(tmp_path / "out", items, rank_by="entropy", **two)
    assert complete(tmp_path / "out", items, rank_by="soft_dice", **two) == []
    assert su.open_results(tmp_path / "out").run["ranked_by"] == "soft_dice"
    with pytest.raises(
        su.SegUncertaintyError, match="soft_dice needs a background class; name it with --background"
    ):
        complete(tmp_path / "other", items, rank_by="soft_dice", classes=ClassTable.of(3), ignore=None)
