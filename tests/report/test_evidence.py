"""What the viewer gives to judge a finding by: crops, coordinates, a CT's window, and objects."""

import numpy as np
import pytest
from PIL import Image

import seg_uncertainty as su
from tests.report.browsing import IN_BROWSER, at, color_at, expect, press

pytestmark = IN_BROWSER


def folders(root):
    made = {part: root / part for part in ("images", "probabilities")}
    for folder in made.values():
        folder.mkdir()
    return made


def test_a_small_finding_on_a_large_raster_shows_its_own_pixels_and_its_place(page, tmp_path):
    """Stripes of one pixel are an even grey in any reduced copy."""
    rasterio = pytest.importorskip("rasterio")
    given, shape = folders(tmp_path), (160, 4096)
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 5e5, 0, -10, 4e6)}
    with rasterio.open(
        given["images"] / "a.tif", "w", "GTiff", *shape[::-1], 1, dtype="uint8", **place
    ) as file:
        file.write(np.broadcast_to(np.arange(shape[1]) % 2 * 200 + 20, (1, *shape)).astype(np.uint8))
    roof = np.full(shape, 0.01, np.float32)
    for number in range(40):
        roof[70:82, 2000 + 30 * number : 2012 + 30 * number] = 0.51 + number / 200
    np.save(given["probabilities"] / "a", np.stack([1 - roof, roof]))
    results = su.predict(**given, classes="background,roof", out=tmp_path / "out")

    page.goto((results.path / "report.html").as_uri() + "#image=a")
    expect(page.locator("#map-pane .box")).to_have_count(40)
    numbers = sorted(each.bounding_box()["x"] for each in page.locator("#map-pane .box b:visible").all())
    assert len(numbers) > 1 and np.diff(numbers).min() > 20
    press(page, "r")
    expect(page.locator("#where")).to_contain_text("x 2006, y 76 · map 520065, 3999235 · lat, lon 36.13")
    expect(page.locator("#compare-pane .crop path")).to_have_count(1)
    # The crop is 128 pixels a side, and starts at an even column.
    greys = [color_at(page, at(page, (x + 0.5) / 128, 0.2, "#compare-pane .crop"))[0] for x in (10, 11)]
    assert greys == pytest.approx([20, 220], abs=15)
    for column, name in ((57.5, "background"), (58.5, "roof")):
        page.mouse.move(*at(page, column / 128, 0.5, "#compare-pane .crop"))
        expect(page.locator("#pointed")).to_have_text(f"Predicted {name}")


def test_a_ct_opens_in_its_own_window_and_takes_others(page, tmp_path):
    nibabel = pytest.importorskip("nibabel")
    given = folders(tmp_path)
    units = np.full((30, 30, 3), -1000, np.int16)
    units[10:] = [-600, 60, 90]
    scan = nibabel.Nifti1Image(units, np.diag([2, 2, 2, 1]))
    scan.header["cal_min"], scan.header["cal_max"] = 0, 100
    nibabel.save(scan, given["images"] / "a.nii")
    organ = np.full(units.shape, 0.01, np.float32)
    organ[12:18, 2:8, 1] = 0.55
    np.save(given["probabilities"] / "a", np.stack([1 - organ, organ]))
    results = su.predict(**given, axes="kxyz", classes="background,organ", out=tmp_path / "out")

    page.goto((results.path / "report.html").as_uri())
    expect(page.locator("#top-regions td")).to_contain_text(["a", "1", "organ"])
    page.click(".thumb")
    expect(page.locator("#windows output")).to_have_text(["50", "100"])

    def assert_grey(value, level, width):
        expected = np.clip(255 * (0.5 + (value - level) / width), 0, 255)
        assert color_at(page, at(page, 0.8, 0.4, "#compare-pane .sheet"))[0] == pytest.approx(
            expected, abs=1.5
        )

    assert_grey(60, 50, 100)
    press(page, "w")
    expect(page.locator("#compare-pane .windowed")).to_be_visible()
    assert_grey(60, 40, 400)
    page.fill("#level", "-500")
    page.click("#slice-back")
    page.reload()
    expect(page.locator("#compare-pane .windowed")).to_be_visible()
    assert_grey(-600, -500, 400)


def test_objects_are_counted_and_listed_and_a_list_says_what_it_leaves_out(page, tmp_path):
    given = folders(tmp_path) | {"masks": tmp_path / "masks"}
    given["masks"].mkdir()
    cell, mask = np.full((40, 200), 0.01, np.float32), np.zeros((40, 200), np.uint8)
    cell[25:35, 10:20], mask[25:35, 10:20] = 0.99, 1
    for left in range(4, 196, 8):
        cell[4:9, left : left + 5] = 0.55
    for part in ("images", "masks"):
        Image.fromarray(mask).save(given[part] / "a.png")
    np.save(given["probabilities"] / "a", np.stack([1 - cell, cell]))
    results = su.evaluate(**given, classes="background,cell", objects=True, out=tmp_path / "out")

    page.goto((results.path / "report.html").as_uri())
    expect(page.locator("#objects")).to_contain_text("It finds 25 objects, and the masks have 1")
    expect(page.locator("#counts td")).to_contain_text(["cell", "25", "4.0%", "100.0%"])
    more = 24 - page.locator("#top-regions tr").count()
    expect(page.locator(".card:has(#top-regions) .cut-short")).to_have_text(
        f"At least {more} more are not listed."
    )
    page.locator("#top-objects button").first.click()
    expect(page.locator("#question")).to_contain_text("says cell, and this object may be false")
    press(page, "0")
    expect(page.locator("#question")).to_contain_text("cell: 25 found")
