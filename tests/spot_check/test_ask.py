import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import seg_uncertainty as su
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.windows import grid
from seg_uncertainty.spot_check.design import CellSums, Design, RankFinder
from seg_uncertainty.spot_check.guide import LEVELS, Rating
from tests.spot_check.scenes import NAMES, read_rows, true_answers, write_rows


def test_each_pixel_with_data_is_drawn_with_its_stated_chance():
    cell = np.random.default_rng(0).choice([-1, 3, 30, 40, LEVELS + 35], (8, 10), p=[0.1, 0.5, 0.1, 0.1, 0.2])
    windows = list(grid(cell.shape, (5, 6)))
    blocks = [Rating(cell[window], np.zeros(cell[window].shape)) for window in windows]
    sums = CellSums(2)
    for block in blocks:
        sums.add(block)
    design = Design.of(sums, "guided", 24)
    weights = np.zeros(cell.shape)
    for seed in range(400):
        strata, ranks = design.draw(24, seed)
        assert len(set(zip(strata, ranks, strict=True))) == 24
        finder = RankFinder(design, strata, ranks)
        for window, block in zip(windows, blocks, strict=True):
            numbers, index = finder.find(block)
            assert (design.stratum_of_cell[block.cell[index]] == strata[numbers]).all()
            weights[window][index] += (design.pixels / np.bincount(strata))[strata[numbers]] / 400
    assert not weights[cell == -1].any()
    assert weights[cell != -1] == pytest.approx(1, abs=0.6)
    assert weights.sum() == pytest.approx((cell != -1).sum())


def test_the_chances_weigh_the_points_up_to_each_mapped_class(made):
    results, found = su.open_results(made / "results"), Counter()
    labels = {name: results.labels(name) for name in NAMES}
    for row in read_rows(made / "check" / "questions.csv"):
        found[labels[row["name"].lstrip("'")][int(row["y"]), int(row["x"])]] += 1 / float(row["chance"])
    assert found == pytest.approx(Counter(np.concatenate(list(labels.values())).ravel()), rel=1e-5)


def test_the_page_holds_neither_labels_nor_paths(made):
    page = (made / "check" / "questions.html").read_text("utf-8")
    data = json.loads(page.split('<script id="data" type="application/json">')[1].split("</script>")[0])
    assert {key for row in data["questions"] for key in row} == {"id", "name", "x", "y", "chance"}
    assert str(made) not in page
    assert "<b>" not in page


def test_a_higher_count_adds_questions_and_keeps_the_answers(here):
    earlier = true_answers()
    write_rows("check/questions.csv", earlier)
    for count in (130, 150):
        su.ask("results", count=count, out="check")
        rows = read_rows("check/questions.csv")
        assert len({(row["name"], row["x"], row["y"]) for row in rows}) == count
        kept = [(row["id"], row["x"], row["y"], row["answer"]) for row in rows[:120]]
        assert kept == [(row["id"], row["x"], row["y"], str(row["answer"])) for row in earlier]
    assert len(read_rows("check/questions-earlier-1.csv")) == 120
    assert su.assess("check", answers="check/questions.csv")["answered"] == 120


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"count": 60}, "already holds 120 questions"),
        ({"seed": 1}, "drawn with --seed 0"),
        ({"design": "stratified"}, "drawn with --design guided"),
        ({"out": "mine"}, "questions.csv exists, was not written by this command"),
    ],
)
def test_nothing_is_drawn_over_other_questions(here, options, message):
    Path("mine").mkdir()
    Path("mine/questions.csv").write_text("mine")
    before = {path: path.read_bytes() for path in here.glob("[cm]*/*")}
    with pytest.raises(InputError, match=message):
        su.ask("results", **{"count": 200, "out": "check"} | options)
    assert {path: path.read_bytes() for path in here.glob("[cm]*/*")} == before
