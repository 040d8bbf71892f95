"""Stepping through a volume."""

import shutil

import numpy as np
import pytest
from PIL import Image

from seg_uncertainty.cli import main
from seg_uncertainty.data.items import Item
from seg_uncertainty.drawing.scales import Scale, color_table
from tests.promises.examples import STORED
from tests.report.browsing import (
    IN_BROWSER,
    assert_in_sight,
    assert_pictures_load,
    at,
    color_at,
    expect,
    press,
)
from tests.results.folders import complete

nibabel = pytest.importorskip("nibabel")
pytestmark = IN_BROWSER
# Its slices fill one tall picture and a part of another.
SHAPE, ORGAN = (60, 120, 40), np.s_[6:24, 84:108, 33:38]


def write_scan(root, steps):
    """Each slice is brighter than the last, and the organ is doubtful and missing from the mask."""
    voxels = np.broadcast_to(np.arange(SHAPE[2], dtype=np.float32), SHAPE)
    nibabel.save(nibabel.Nifti1Image(voxels, np.diag([*steps, 1])), root / "scan.nii")
    labels = np.zeros(SHAPE, int)
    labels[ORGAN] = 2
    made = {"labels": labels, "variance": labels / 10, "target": labels * 0}
    complete(root / "out", [Item("scan", root / "scan.nii")], results={"scan": made})
    return root / "out"


@pytest.mark.parametrize(
    ("steps", "letters", "down"), [((2, 1, 1), "ARPL", 0.2), ((-2, -1, 1), "ALPR", 0.8)], ids=["RAS", "LPS"]
)
def test_slices_come_in_order_with_their_outline_box_and_letters(page, tmp_path, steps, letters, down):
    out = write_scan(tmp_path, steps)
    assert main(["heatmaps", str(out), "--colormap", "viridis", "--opacity", "0.9"]) == 0
    # The overlay's first slice is the same way up.
    first = np.asarray(Image.open(out / "overlays" / "scan.png").convert("L"))[:240, :240]
    assert first[round(240 * down), 60] > first[round(240 * (1 - down)), 60] + 30
    page.goto((out / "report.html").as_uri() + "#image=scan&opacity=100")
    expect(page.locator("#map-pane .letters b")).to_have_text(list(letters))
    expect(page.locator("#slice-place")).to_have_text("Slice 33 (I → S)")
    sheet = page.locator("#map-pane .sheet").bounding_box()
    assert sheet["width"] == pytest.approx(sheet["height"], abs=1)

    organ = at(page, 0.25, down)
    doubtful, sure = color_table("viridis")[Scale.of("variance").levels(np.array([0.2, 0]))].tolist()
    page.mouse.move(organ[0] + 20, organ[1])
    greys = []
    for slice in range(33, 40):
        inside = slice < ORGAN[2].stop
        expect(page.locator("#pointed")).to_contain_text(f"Predicted {'car' if inside else 'road'}")
        expect(page.locator("#map-pane :is(path, .box)")).to_have_count(2 * inside)
        for part in ("#map-pane path", "#map-pane .box")[: 2 * inside]:
            assert at(page, 0.5, 0.5, part) == pytest.approx(organ, abs=2)
        assert list(color_at(page, organ)) == (doubtful if inside else sure)
        greys.append(color_at(page, at(page, 0.7, 0.4, "#compare-pane .sheet"))[0])
        press(page, ".")
    assert greys == pytest.approx(np.arange(33, 40) * 255 / 39, abs=2)

    page.mouse.wheel(0, 100)
    expect(page.locator("#slice")).to_have_value("38")
    press(page, "r")
    expect(page.locator("#slice")).to_have_value("33")
    press(page, ",")
    page.reload()
    expect(page.locator("#slice")).to_have_value("32")


@pytest.mark.parametrize("page", [(390, 800), (800, 390)], indirect=True)
def test_a_phone_shows_the_slider_under_the_panes(page, tmp_path):
    page.goto((write_scan(tmp_path, (1, 1, 1)) / "report.html").as_uri() + "#image=scan")
    assert_in_sight(page, "#map-pane", "#compare-pane", "#slice", "#slice-place")


def test_a_volume_of_release_0_1_shows_its_six_slices(page, tmp_path):
    shutil.unpack_archive(STORED / "0.1.0-runs" / "runs.tar.xz", tmp_path, filter="data")
    out = tmp_path / "finished" / "3d"
    assert main(["heatmaps", str(out)]) == 0
    page.goto((out / "report.html").as_uri())
    page.fill("#filter", "cedar.nii.gz")
    page.click(".thumb")
    press(page, "r", "2")
    expect(page.locator("#map-pane .box.chosen")).to_have_text("1 fix")
    expect(page.locator("#slices")).to_be_hidden()
    assert_pictures_load(page)
