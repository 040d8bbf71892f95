import json
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
from sklearn import metrics

import seg_uncertainty as su
from seg_uncertainty.cli import main
from seg_uncertainty.core.errors import InputError
from tests.spot_check.scenes import CLASSES, NAMES, read_rows, true_answers, write_rows

ENDS = ("value", "low", "high")


def assessed(*people, **options):
    return su.assess(
        "check", answers=[write_rows(f"{at}.csv", rows) for at, rows in enumerate(people)], **options
    )


def test_the_figures_are_those_of_the_answers_weighed_by_their_chances(here):
    found = su.assess("check", masks="masks")
    assert found == json.loads(Path("check/assessment.json").read_text())
    rows, results = [row for row in true_answers() if row["answer"] != 255], su.open_results("results")
    labels = {name: results.labels(name) for name in NAMES}
    mapped = [labels[row["name"].lstrip("'")][int(row["y"]), int(row["x"])] for row in rows]
    pair, weights = ([row["answer"] for row in rows], mapped), [1 / float(row["chance"]) for row in rows]

    def expected(score, **options):
        return pytest.approx(
            score(*pair, sample_weight=weights, **options), rel=1e-4, abs=0.01 * (not options)
        )

    assert found["void"] == 120 - len(rows) > 0
    assert found["pixel_accuracy"]["value"] == expected(metrics.accuracy_score, normalize=True)
    assert found["miou"]["value"] == expected(metrics.jaccard_score, average="macro")
    assert found["mean_dice"]["value"] == expected(metrics.f1_score, average="macro")
    assert found["foreground_dice"]["value"] == expected(metrics.f1_score, average="macro", labels=[3, 7])
    scores = {
        "iou": metrics.jaccard_score,
        "precision": metrics.precision_score,
        "recall": metrics.recall_score,
    }
    for name, score in scores.items():
        assert [row[name]["value"] for row in found["classes"]] == expected(score, average=None)
    assert np.array(found["confusion"]["value"]) == expected(metrics.confusion_matrix)
    areas = [row["area"]["value"] for row in found["classes"]]
    assert areas == pytest.approx(np.sum(found["confusion"]["value"], axis=1), abs=0.02)
    assert su.assess("check", answers="check/answers.csv")["miou"] == found["miou"]


def test_a_file_that_has_been_through_a_spreadsheet_gives_the_same(here):
    rows = true_answers()
    saved = [
        row | {"name": row["name"].lstrip("0"), "chance": "0,01", "id": row["id"].upper()} for row in rows
    ]
    write_rows("saved.csv", sorted(saved, key=lambda row: row["x"]), delimiter=";")
    assert su.assess("check", answers="saved.csv")["classes"] == assessed(rows)["classes"]


def test_answers_to_other_questions_are_refused(here):
    su.ask("results", count=120, seed=1, out="other")
    with pytest.raises(InputError, match=r"0.csv: line 2: its id .* is from other questions"):
        assessed(true_answers("other"))
    rows = true_answers()
    with pytest.raises(InputError, match="is at another pixel"):
        assessed([rows[0] | {"id": rows[1]["id"]}])
    with pytest.raises(InputError, match="drawn with chances of their own"):
        su.assess("results", points=write_rows("points.csv", rows), out="points")


def test_stopping_widens_the_interval_and_skipping_allows_for_any_answer(here):
    rows = true_answers()
    results = su.open_results("results")
    labels = {name: results.labels(name) for name in NAMES}
    mapped = [labels[row["name"].lstrip("'")][int(row["y"]), int(row["x"])] for row in rows]
    agreeing = [row | {"answer": label} for row, label in zip(rows, mapped, strict=True)]
    stopped = assessed(agreeing[:60])
    assert (stopped["answered"], stopped["unsure"]) == (60, 0)
    assert stopped["miou"]["low"] < assessed(agreeing)["miou"]["low"] < 1

    whole = assessed(rows)
    easy = [
        row
        for row, label in zip(rows, mapped, strict=True)
        if row["answer"] in (label, 255) or row is rows[-1]
    ]
    skipped = assessed(easy)
    assert skipped["unsure"] == skipped["skipped"] == 120 - len(easy) > 2
    assert skipped["pixel_accuracy"]["value"] > whole["pixel_accuracy"]["high"]
    assert skipped["pixel_accuracy"]["low"] == pytest.approx(whole["pixel_accuracy"]["low"], abs=0.005)


def test_the_majority_of_several_people_decides_and_a_tie_is_unsure(here):
    rows = true_answers()
    other = [
        rows[0] | {"answer": "dog" if rows[0]["answer"] != 7 else 0},
        rows[1] | {"answer": "unsure"},
        *rows[2:50],
    ]
    two = assessed(rows, other)
    assert (two["answered"], two["unsure"], two["people"]["compared"]) == (119, 1, 49)
    assert [row["id"] for row in two["people"]["differences"]] == [rows[0]["id"]]
    assert rows[0]["id"] in Path("check/assessment.html").read_text("utf-8")
    assert assessed(rows[:70], other, [rows[0], *rows[70:]])["miou"] == assessed(rows)["miou"]


def test_a_requirement_must_hold_at_the_cautious_end(here, capsys):
    miou = assessed(true_answers())["miou"]
    command = ["assess", "check", "--answers", "0.csv", "--require"]
    assert main([*command, f"miou>={miou['low'] - 0.001}"]) == 0
    assert main([*command, f"miou>={(miou['low'] + miou['value']) / 2}"]) == 4
    assert "NOT MET" in capsys.readouterr().out
    assert main([*command, "ece<=0.1"]) == 2


@pytest.mark.slow
def test_the_review_page_leads_with_the_figures_until_the_labels_change(here):
    first = assessed(true_answers())
    su.heatmaps("results", map="confidence")
    assert "From a spot check" in Path("results/report.html").read_text("utf-8")
    assert str(here) not in Path("check/assessment.html").read_text("utf-8")

    np.save("probabilities/007.npy", np.load("probabilities/007.npy")[::-1])
    su.predict(probabilities="probabilities", images="images", classes=CLASSES, out="results", overwrite=True)
    assert "From a spot check" not in Path("results/report.html").read_text("utf-8")
    with pytest.warns(su.SegUncertaintyWarning, match="describe the earlier ones"):
        assert su.assess("check", masks="masks")["miou"] == first["miou"]
    assert not Path("results/spot_check.json").exists()
    with pytest.raises(InputError, match="a check of other labels"):
        su.ask("results", count=200, out="check")


def test_unsure_answers_alone_give_no_figures(here):
    with pytest.raises(InputError, match="every answer is unsure"):
        assessed([row | {"answer": "unsure"} for row in true_answers()])


def test_an_interval_that_reaches_zero_has_no_minus_sign(here, capsys):
    assessed(true_answers()[:1])
    assert "(0 to " in (printed := capsys.readouterr().out)
    assert "(-0" not in printed


def test_a_check_finds_the_results_that_moved_with_it_and_says_when_they_are_gone(here, capsys):
    Path("moved").mkdir()
    shutil.move("results", "moved")
    shutil.move("check", "moved")
    su.assess("moved/check", masks="masks")
    assert Path("moved/results/spot_check.json").is_file()

    shutil.rmtree("moved/results")
    su.assess("moved/check", answers="moved/check/answers.csv")
    assert "has moved or cannot be read" in capsys.readouterr().err
    with pytest.raises(InputError, match="--masks needs the result folder"):
        su.assess("moved/check", masks="masks")


def test_the_masks_of_other_images_raise_no_warning(here):
    shutil.copy("masks/007.png", "masks/other.png")
    with warnings.catch_warnings(action="error"):
        su.assess("check", masks="masks")


def test_masks_never_replace_the_answers_of_a_person(here):
    write_rows("check/answers.csv", true_answers()[:5])
    with pytest.raises(InputError, match=r"answers\.csv exists, was not written by this command"):
        su.assess("check", masks="masks")
    assert len(read_rows("check/answers.csv")) == 5


@pytest.mark.slow
def test_neither_command_imports_torch(here):
    program = (
        "import sys, seg_uncertainty as su\n"
        "su.ask('results', count=20, out='new')\n"
        "su.assess('new', masks='masks')\n"
        "assert 'torch' not in sys.modules"
    )
    root = Path(su.__file__).parents[1]
    subprocess.run([sys.executable, "-c", f"import sys; sys.path[0] = {str(root)!r}\n{program}"], check=True)
