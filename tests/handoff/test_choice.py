"""What `select` chooses, with and without the page's marks."""

import csv
import shutil
import tracemalloc
from itertools import pairwise

import numpy as np
import pytest

import seg_uncertainty as su
from seg_uncertainty.cli import main
from tests.handoff.made_up import blocks, picture, results_of
from tests.results.folders import geotiff, rows


def names(chosen):
    return [row["name"] for row in chosen]


@pytest.mark.parametrize("calibrated", [True, False])
def test_unlike_images_come_by_their_expected_count_of_wrong_pixels(tmp_path, calibrated):
    shapes = [(32, 48), (64, 48), (40, 40), (32, 48), (48, 72), (32, 32)]
    errors = [blocks(10 + seed, shape) * (0.9 - seed / 10) for seed, shape in enumerate(shapes)]
    errors[3][...] = np.nan
    inputs = [(picture(tmp_path, f"{i}", blocks(i, e.shape)), e) for i, e in enumerate(errors)]
    results = results_of(tmp_path / "results", inputs, calibrated=calibrated)
    with pytest.warns(su.SegUncertaintyWarning, match="only 5 to choose from"):
        chosen = su.select(results, count=9, out=tmp_path / "out")
    assert names(chosen) == [str(i) for i in np.argsort([-e.sum() for e in errors])[:5]]
    assert rows(tmp_path / "out/selected.csv") == [{k: str(v) for k, v in row.items()} for row in chosen]
    assert list(chosen[0]) == ["rank", "name", "file", "reason"]
    mean = errors[int(chosen[0]["name"])].mean()
    assert (f"{mean:.1%} expected" if calibrated else f"confidence of {1 - mean:.3g}") in chosen[0]["reason"]


@pytest.mark.parametrize("calibrated", [True, False])
def test_without_a_calibration_outlines_count_as_much_as_doubt(tmp_path, calibrated):
    # Shares of the doubt: 0.2, 0.26 and 0.54. Of the outlines: 0.8, 0.2 and none.
    stripes = [np.tile(np.arange(48) * parts // 48 % 2, (32, 1)) for parts in (5, 2, 1)]
    inputs = [
        (picture(tmp_path, f"{i}", blocks(i)), error, labels)
        for i, (error, labels) in enumerate(zip((0.1, 0.13, 0.27), stripes, strict=True))
    ]
    results = results_of(tmp_path / "results", inputs, calibrated=calibrated)
    chosen = su.select(results, count=3, out=tmp_path / "out")
    assert names(chosen) == (["2", "1", "0"] if calibrated else ["0", "2", "1"])
    assert calibrated or "128 pixels of outline" in chosen[0]["reason"]


def test_an_outline_is_counted_across_blocks_and_not_beside_missing_data(tmp_path, monkeypatch):
    monkeypatch.setattr("seg_uncertainty.data.formats.source._BLOCK_VALUES", 30_000)
    error, labels = np.full((600, 600), 0.1), np.indices((600, 600)).sum(axis=0) % 2
    error[:100] = np.nan
    inputs = [(geotiff(tmp_path, "map", error.shape), error, labels)]
    [chosen] = su.select(results_of(tmp_path / "results", inputs, calibrated=False), count=1, out=tmp_path)
    assert f"{499 * 600 + 500 * 599:,} pixels of outline" in chosen["reason"]


def test_one_moment_is_taken_once_but_a_fixed_camera_is_no_moment(tmp_path):
    def frame(name, scene, doubt, level, seed):
        noise = np.random.default_rng(seed).random((2, 32, 48)) / 20
        return picture(tmp_path, name, 0.9 * blocks(scene) + noise[0]), level * blocks(doubt) + noise[1]

    # More than half of the folder, and not neighbours by name.
    inputs = [frame(f"{i}-moment", 0, 100, 0.9, i) for i in range(6)]
    inputs += [frame("2-later", 0, 101, 0.6, 7), frame("4-elsewhere", 1, 100, 0.4, 8)]
    chosen = su.select(results_of(tmp_path / "results", inputs), count=4, out=tmp_path / "out")
    assert [name[2:] for name in names(chosen)] == ["moment", "later", "elsewhere", "moment"]
    assert ["much like" in row["reason"] for row in chosen] == [False, False, False, True]


def test_unfamiliar_images_get_their_share_of_the_places_whatever_their_scores(tmp_path):
    inputs = [(picture(tmp_path, f"{i}", blocks(i)), 0.9 - i / 10) for i in range(8)]
    results = results_of(tmp_path / "results", inputs)
    results.folder.write_listing(
        record.replace(columns=record.columns.updated({"unfamiliar": record.name in "567"})).to_json()
        for record in results.records()
    )
    chosen = su.select(results, count=4, out=tmp_path)
    assert names(chosen) == ["5", "6", "0", "1"] and chosen[0]["reason"].startswith("unlike")


def test_a_large_raster_gives_its_worst_tiles(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "seg_uncertainty.data.formats.source._BLOCK_VALUES", 30_000
    )  # blocks cut through tiles
    error = blocks(0, (250, 330), 5) * blocks(1, (250, 330), 60)
    error[:70, :100] = np.nan
    inputs = [(geotiff(tmp_path, "map", error.shape), error), (picture(tmp_path, "small", blocks(2)), 0.01)]
    results = results_of(tmp_path / "results", inputs)
    chosen = su.select(results, count=6, tile=64, out=tmp_path / "out")
    down, across = [0, 62, 125, 187, 250], range(0, 331, 55)
    tiles = [(x, y, 55, end - y) for y, end in pairwise(down) for x in across[:-1]]
    tiles.sort(key=lambda t: -np.nansum(error[t[1] : t[1] + t[3], t[0] : t[0] + t[2]]))
    assert [(row["x"], row["y"], row["width"], row["height"]) for row in chosen] == tiles[:6]
    assert "x" not in su.select(results, count=2, out=tmp_path / "out")[0]

    region = results.regions[-1]
    (marks := tmp_path / "marks.csv").write_text(f"name,region,mark\nmap,{region['region']},fix\nmap,,fine")
    first, second = su.select(results, count=2, tile=64, marks=marks, out=tmp_path / "out")
    for corner, extent in (("x", "width"), ("y", "height")):
        assert -first[extent] < first[corner] - region[corner] < region[extent]
    assert first["reason"].startswith("marked 'fix'") and (second["name"], second["x"]) == ("small", None)


@pytest.mark.slow
def test_arrays_do_not_grow_with_the_raster(tmp_path, monkeypatch):
    monkeypatch.setattr("seg_uncertainty.data.formats.source._BLOCK_VALUES", 30_000)
    peaks = []
    for side in (256, 512, 1536):  # the first loads the libraries
        results = results_of(tmp_path / f"{side}", [(geotiff(tmp_path, f"r{side}", (side, side)), 0.1)])
        tracemalloc.start()
        su.select(results, count=1, tile=128, to="geojson", out=tmp_path / f"next{side}")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < min(2 * peaks[1], 1536**2)


def test_a_raster_without_doubt_is_taken_when_it_is_marked(tmp_path):
    results = results_of(tmp_path / "results", [(geotiff(tmp_path, "map", (40, 120)), 0.0)])
    (marks := tmp_path / "marks.csv").write_text("name,mark\nmap,fix")
    assert names(su.select(results, count=1, tile=64, marks=marks, out=tmp_path)) == ["map"]


@pytest.fixture(scope="module")
def reviewed(tmp_path_factory):
    """The images fall in worth, and each has one doubtful square."""
    folder, inputs = tmp_path_factory.mktemp("reviewed"), []
    for index, name in enumerate(["a", "b", "c", "#1", "=2;x", "007", "7"]):
        error = np.full((32, 48), 0.01)
        error[8:20, 5 * index :][:, :12] = 0.9 - index / 20
        inputs.append((picture(folder, name, blocks(index)), error))
    return results_of(folder / "results", inputs)


@pytest.mark.parametrize("spreadsheet", [False, True])
def test_marks_put_images_first_or_leave_them_out(reviewed, tmp_path, spreadsheet):
    files = {row["name"]: row["file"] for row in reviewed.images}
    marks = [("a", "", "fine"), ("b", 1, "fine"), ("#1", "", "fix"), ("=2;x", 1, "wrong label")]
    marks += [("007", "", "fix"), ("c", "", "")]
    with (tmp_path / "marks.csv").open("w", encoding="utf-8-sig" if spreadsheet else "utf-8") as file:
        style = {"delimiter": ";"} if spreadsheet else {"quoting": csv.QUOTE_NONNUMERIC}
        (writer := csv.writer(file, **style)).writerow(["name", "file", "region", "mark"])
        for name, region, mark in marks:
            shown = name.lstrip("0") if spreadsheet else name.replace("=", "'=")
            cells = (region and "1.0", mark.title()) if spreadsheet else (region, mark)
            writer.writerow([shown, files[name], *cells])
    chosen = su.select(reviewed, count=6, marks=tmp_path / "marks.csv", out=tmp_path)
    assert names(chosen) == ["#1", "=2;x", "007", "c", "7", "b"]
    assert chosen[1]["reason"].startswith("marked 'wrong label'")
    with pytest.warns(su.SegUncertaintyWarning, match="3 are marked for correction"):
        su.select(reviewed, count=2, marks=tmp_path / "marks.csv", out=tmp_path)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("rank,name\n1,a", "lacks the header"),
        ('{"a": "fix"}', "lacks the header"),
        ("name,mark\na,bad", "line 2 has the mark 'bad'"),
        ("name,file,mark\nz,,fix", "line 2 marks 'z', which is not in"),
        ("name,file,mark\na,june/a.png,fine", "has results of another file"),
        ("name,mark,picture\na,fine,p0123456789abcdef", "on another picture"),
        ("name,region,mark\na,9,fix", "a has no such region"),
        ("name,region,mark\na,top,fix", "a has no such region"),
        ("name,region,mark,pixels\na,1,fix,9", "of another run or ranking"),
        ("name,mark\n7,fix", "could be 007, 7"),
        ("name,mark\na,fix\nname,mark\na,fine", "line 4 marks a 'fine', and an earlier line 'fix'"),
        ("name,region,mark\na,1,fine\na,1,fix", "line 3 marks region 1 of a 'fix'"),
    ],
)
def test_marks_that_do_not_fit_are_refused(reviewed, tmp_path, capsys, text, cause):
    (marks := tmp_path / "marks.csv").write_text(text)
    assert main(["select", reviewed.path, "--count", 1, "--marks", marks, "--out", tmp_path / "out"]) == 1
    assert cause in capsys.readouterr().err and not (tmp_path / "out").exists()


@pytest.mark.parametrize("rows", ["", "a,\nb,"])
def test_a_file_without_a_mark_gets_a_warning(reviewed, tmp_path, rows):
    (marks := tmp_path / "marks.csv").write_text(f"name,mark\n{rows}")
    with pytest.warns(su.SegUncertaintyWarning, match="no row with a mark"):
        assert names(su.select(reviewed, count=1, marks=marks, out=tmp_path)) == ["a"]


def test_marks_of_copied_files_go_by_name_also_without_its_zeros(tmp_path):
    error = np.full((60, 60), 0.01)
    error[5:45, 5:45] = 0.6
    inputs = [(picture(tmp_path, name, blocks(int(name), (60, 60))), error) for name in ("001", "020")]
    results = results_of(tmp_path / "results", inputs)
    copy = shutil.copy(tmp_path / "in/020.png", tmp_path)
    row = f"20;{copy};1;Fix;{results.regions[0]['pixels']:,}\n"
    (marks := tmp_path / "marks.csv").write_text(
        f"Monday;;;;\nName;File;Region;Mark;Pixels\n{row};;;;\n{row}"
    )
    su.select(results, count=1, marks=marks, to="geojson", out=tmp_path)
    assert "," in row and (tmp_path / "geojson/020.geojson").read_text().count("marked 'fix'") == 1


def test_a_copy_without_its_hidden_state_gives_the_same_choice(reviewed, tmp_path):
    copy = shutil.copytree(reviewed.path, tmp_path / "copy", ignore=shutil.ignore_patterns(".*"))
    assert su.select(copy, count=3, out=tmp_path) == su.select(reviewed, count=3, out=tmp_path)
